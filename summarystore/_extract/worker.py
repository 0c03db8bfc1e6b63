"""The work that goes to an executor: read items from the log and write their files.

A task needs nothing but its arguments, and running it twice does no harm, as happens when a
cluster loses a worker.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from summarystore._errors import CorruptDataError, warn
from summarystore._extract import naming, safetensors, tfrecord
from summarystore._extract.destination import Destination, Outcome
from summarystore._extract.manifest import Line
from summarystore._format import npy
from summarystore._kinds import ExportError
from summarystore._reader import Loss, Summary, readahead
from summarystore._storage import Buffer, Location


@dataclasses.dataclass
class Job:
    """One file to write. `line` is its line of the manifest, as far as it is known beforehand."""

    line: Line
    items: Sequence[tuple[Summary, int]]
    extension: str | None
    """Which of the one item's files this is; None for a shard of Examples."""
    log_bytes: float
    """About how much of the log it stands for."""
    occupied: bool = False
    replaces: str | None = None


class Done(NamedTuple):
    line: Line
    outcome: Outcome


class TaskResult(NamedTuple):
    files: list[Done]
    losses: set[Loss]


def run_task(root: Location, jobs: Sequence[Job]) -> TaskResult:
    task = _Task(Destination(root))
    items = (item for job in jobs for item in job.items)
    with readahead.expecting(span for summary, i in items for span in summary._body.spans(i)):
        for job in jobs:
            task.write(job)
    return TaskResult(task.files, task.losses)


class _Task:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self.files: list[Done] = []
        self.losses: set[Loss] = set()

    def write(self, job: Job) -> None:
        line = dict(job.line)
        try:
            outcome = self._destination.put(
                line["path"],
                lambda: self._content(job, line),
                occupied=job.occupied,
                replaces=job.replaces,
            )
        except CorruptDataError as error:
            summary, item = job.items[0]
            # Of a float image's two files, only the exact one leaves pieces.
            if not summary.batch and job.extension not in summary._files(0)[:-1]:
                self._write_pieces(summary, line)
            self._note(error, summary, item)
        except ExportError as error:
            warn(str(error))  # The .npy is a job of its own.
        else:
            self.files.append(Done(line, outcome))

    def _content(self, job: Job, line: Line) -> Iterator[Buffer]:
        if job.extension is None:
            return self._examples(job, line)
        summary, item = job.items[0]
        if job.extension == safetensors.EXTENSION and job.extension not in summary._files(item):
            return safetensors.stream(summary, item)
        return summary._stream(item, job.extension)

    def _examples(self, job: Job, line: Line) -> Iterator[Buffer]:
        line["count"] = 0
        for summary, item in job.items:
            try:
                record = tfrecord.record(summary, item)
            except CorruptDataError as error:
                line["incomplete"] = True
                self._note(error, summary, item)
            else:
                line["count"] += 1
                yield from record

    def _write_pieces(self, summary: Summary, whole: Line) -> None:
        """Saves what is left of a damaged array, as files that cannot be taken for all of it."""
        folder = naming.partial_folder(whole["path"])
        for start, piece in summary._intact_pieces():
            path = folder + naming.piece_name(start)
            content = functools.partial(npy.stream, piece.shape, piece.dtype, [piece])
            line = {
                **whole,
                "path": path,
                "shape": piece.shape,
                "partial": {"of": whole["path"], "start": start, "shape": whole["shape"]},
            }
            self.files.append(Done(line, self._destination.put(path, content)))

    def _note(self, error: CorruptDataError, summary: Summary, item: int) -> None:
        tag, step = summary.tag, summary.step
        self.losses.add(
            error.loss or Loss(summary.run, summary.source, None, None, str(error), tag, step)
        )
        # The error names the first damaged chunk. Saving the pieces may have met more.
        for file in {file for file, _, _ in summary._body.spans(item)}:
            self.losses.update(x for x in tuple(file.noticed) if (x.tag, x.step) == (tag, step))
