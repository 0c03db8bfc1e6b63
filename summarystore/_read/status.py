"""How a run stands: its jobs, and whether it has ended."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Literal

from summarystore._read.filters import Filter
from summarystore._read.indexing import FileIndex
from summarystore._read.loss import Loss
from summarystore._read.run import Run
from summarystore._read.statistics_view import StatisticsView

End = Literal["finished", "writing", "broken", "unfinished"]

# Other writers flush every two minutes.
_QUIET_SECS = 150


@dataclasses.dataclass(frozen=True)
class RunStatus:
    """How a run stands.

    Attributes:
        jobs: As `Summary.job` gives them, oldest first.
        abandoned: How many summaries and rows of statistics `current=True` leaves out or trims.
        end: "writing" if a refresh has lately seen it grow; "unfinished" if a writer has not
            closed or a file ends within a record, and the log cannot tell whether more will come;
            "broken" if a job lost its end and a later one followed it; else "finished".
        held_back: The losses that `live=True` keeps out of `Reader.losses`.
        size_bytes: Of its event files.
        last_write: The time of its last write, by the writer's clock.
    """

    jobs: tuple[str, ...]
    abandoned: int
    end: End
    held_back: tuple[Loss, ...]
    size_bytes: int
    last_write: float | None


def of_run(run: Run, *, live: bool) -> RunStatus:
    restarts, files = run.restarts, run.catalog.files
    shown = set(run.losses.known(live=True))
    at_the_end = tuple(loss for loss in run.losses.known(live=False) if loss not in shown)
    size = sum(each.listed.size_bytes for each in files)
    end, held_back = _end(run, has_lost=bool(at_the_end)), at_the_end if live else ()
    return RunStatus(
        tuple(restarts.jobs), _abandoned(run), end, held_back, size, restarts.last_write
    )


def _abandoned(run: Run) -> int:
    if run.restarts.are_none:
        return 0
    mask, partly = run.restarts.abandoned
    every, current = (
        sum(info.count for info in StatisticsView(run, Filter(current=current)).infos)
        for current in (False, True)
    )
    return int(mask.sum()) + len(partly) + every - current


def _end(run: Run, *, has_lost: bool) -> End:
    files = [each for each in run.catalog.files if each.file.is_event_file]
    closed = {stretch.writer for each in files for stretch in each.stretches if stretch.closed}
    unfinished = [
        each
        for each in files
        if each.cut_off or any(s.writer not in closed for s in each.stretches)
    ]
    has_grown = run.grew_at is not None and time.monotonic() - run.grew_at < _QUIET_SECS
    if not all(map(run.restarts.is_followed, _jobs(unfinished))):
        return "writing" if has_grown else "unfinished"
    if has_grown and not all(each.stretches for each in files):
        return "writing"  # Other writers do not say when they close.
    return "broken" if has_lost else "finished"


def _jobs(files: Sequence[FileIndex]) -> set[str]:
    """The job that wrote last to each. One that has written nothing has no name."""
    jobs = {note.job for each in files for note in each.tables.notes[-1:]}
    for each in files:
        lines = [rows["context"].item(-1) for rows in each.tables.rows if len(rows)]
        jobs.update(each.tables.context(line).job for line in lines)
    return jobs or ({""} if files else set())
