"""The work that goes to an executor: read items from the log and write their files.

A task needs nothing but its arguments, and running it twice does no harm, as happens when a
cluster loses a worker.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from summarystore._errors import CorruptDataError, warn
from summarystore._extract import naming, safetensors, tfrecord
from summarystore._extract.destination import Destination, Outcome
from summarystore._extract.manifest import Line
from summarystore._extract.planned import PlannedFile, Span, spans_of
from summarystore._format import npy
from summarystore._kinds import ExportError, members, registry
from summarystore._read import Loss, Summary, body_of, expecting
from summarystore._storage import Buffer, Location


class Done(NamedTuple):
    line: Line
    outcome: Outcome


class TaskResult(NamedTuple):
    files: list[Done]
    failed: list[str]  # The paths that got no file.
    losses: set[Loss]


def run_task(root: Location, files: Sequence[PlannedFile], reads_gaps: bool) -> TaskResult:
    task = _Task(Destination(root))
    with expecting((span for planned in files for span in _spans(planned)), gaps=reads_gaps):
        for planned in files:
            task.write(planned)
    return TaskResult(task.files, task.failed, task.losses)


def _spans(planned: PlannedFile) -> Iterator[Span]:
    for summary, item in planned.items:
        stored = body_of(summary).members
        if planned.extension is None:
            yield from spans_of(summary, item, ["", *stored])
        else:
            yield from spans_of(summary, item, {planned.member, *{members.IDS} & {*stored}})


class _Task:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self.files: list[Done] = []
        self.failed: list[str] = []
        self.losses: set[Loss] = set()
        self._ids: tuple[Summary, list[int] | None] | None = None

    def write(self, planned: PlannedFile) -> None:
        line = dict(planned.line)
        summary, item = planned.items[0]
        try:
            content = self._content(planned, line)
            if content is None:
                return
            outcome = self._destination.put(
                line["path"],
                content,
                occupied=planned.occupied,
                replaces=planned.replaces,
            )
        except CorruptDataError as error:
            self.failed.append(line["path"])
            # Of a float image's two files, only the exact one leaves pieces.
            if (
                not (summary.batch or planned.member)
                and planned.extension not in body_of(summary).files(0)[:-1]
            ):
                self._write_pieces(summary, line)
            self._note(error, summary, item)
        except ExportError as error:
            self.failed.append(line["path"])
            warn(str(error))  # The .npy is planned by itself.
        else:
            if planned.extension is not None and (ids := self._ids_of(summary)):
                line["item_id"] = ids[item]
            self.files.append(Done(line, outcome))

    def _content(self, planned: PlannedFile, line: Line) -> Callable[[], Iterable[Buffer]] | None:
        """Returns None if the data shows that the file is not needed."""
        summary, item = planned.items[0]
        body, extension, member = body_of(summary), planned.extension, planned.member
        if extension is None:
            return functools.partial(self._examples, planned, line)
        if member:
            array = np.asarray(summary.arrays.read(member, item if summary.batch else ...))
            if extension not in registry.array_extensions(summary.kind, member, array.dtype, array):
                return None
            return lambda: [
                registry.export_array(summary.kind, member, extension, array, body.attrs)
            ]
        if extension == safetensors.EXTENSION and extension not in body.files(item):
            return functools.partial(safetensors.stream, summary, item)
        return functools.partial(body.stream, item, extension)

    def _ids_of(self, summary: Summary) -> list[int] | None:
        if members.IDS not in body_of(summary).members:
            return None
        if self._ids is None or self._ids[0] is not summary:
            try:
                self._ids = summary, summary.arrays[members.IDS].reshape(-1).tolist()
            except CorruptDataError as error:
                self._note(error, summary, 0)
                self._ids = summary, None
        return self._ids[1]

    def _examples(self, planned: PlannedFile, line: Line) -> Iterator[Buffer]:
        line["count"] = 0
        for summary, item in planned.items:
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
        for start, piece in body_of(summary).intact_pieces():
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
        for file in {file for file, _, _ in body_of(summary).spans(item)}:
            self.losses.update(x for x in tuple(file.noticed) if (x.tag, x.step) == (tag, step))
