"""Says how a run stands, for `Reader.status`: its jobs, what they abandoned, and how it ends."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Literal

from summarystore._read import contents
from summarystore._read.file_index import FileIndex
from summarystore._read.log import OpenLog, size_bytes
from summarystore._read.losses import Loss
from summarystore._read.restarts import Restarts
from summarystore._read.rows import select
from summarystore._read.run_index import RunIndex

End = Literal["finished", "writing", "broken", "unfinished"]

# Other writers flush every two minutes.
_QUIET_SECS = 150


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunStatus:
    """Says how a run stands.

    Attributes:
        jobs: Its jobs as `Summary.job` names them, oldest first.
        abandoned: How many summaries and rows of statistics `current=True` leaves out or trims.
        end: "writing" if a refresh has lately seen it grow; "unfinished" if a writer has not
            closed or a file ends within a record, and the log cannot tell whether more will come;
            "broken" if a job lost its end and a later one followed it; else "finished".
        held_back: The losses that `live=True` keeps out of `Reader.losses`.
        size_bytes: The size of its event files.
        last_write: The time of its last write, by the writer's clock.
    """

    jobs: tuple[str, ...]
    abandoned: int
    end: End
    held_back: tuple[Loss, ...]
    size_bytes: int
    last_write: float | None


def run_status(log: OpenLog, index: RunIndex) -> RunStatus:
    """Return how one of the log's runs stands."""
    restarts, grew_at = index.cached(Restarts), log.grew_at.get(index.name)
    is_growing = grew_at is not None and time.monotonic() - grew_at < _QUIET_SECS
    # This is the damage that further writing could make good.
    certain = set(log.losses_of(index, live=True))
    at_the_end = tuple(loss for loss in log.losses_of(index, live=False) if loss not in certain)
    return RunStatus(
        jobs=tuple(restarts.jobs),
        abandoned=_count_abandoned(index),
        end=_end(index, is_growing=is_growing, has_lost_its_end=bool(at_the_end)),
        held_back=at_the_end if log.live else (),
        size_bytes=size_bytes(index.files),
        last_write=restarts.last_write,
    )


def _count_abandoned(index: RunIndex) -> int:
    restarts = index.cached(Restarts)
    if not restarts.happened:
        return 0
    rows = select(index)
    every, current = (
        sum(info.count for info in contents.describe_statistics(each))
        for each in (rows, rows.current())
    )
    return int(restarts.is_abandoned.sum()) + len(restarts.replaced_items) + every - current


def _end(index: RunIndex, *, is_growing: bool, has_lost_its_end: bool) -> End:
    files = [indexed for indexed in index.files if indexed.file.is_event_file]
    closed = {s.writer for indexed in files for s in indexed.stretches if s.closed}
    unfinished = [
        indexed
        for indexed in files
        if indexed.cut_off or any(s.writer not in closed for s in indexed.stretches)
    ]
    if not all(map(index.cached(Restarts).is_followed, _last_jobs(unfinished))):
        return "writing" if is_growing else "unfinished"
    if is_growing and not all(indexed.stretches for indexed in files):
        return "writing"  # Other writers do not say when they close.
    return "broken" if has_lost_its_end else "finished"


def _last_jobs(files: Sequence[FileIndex]) -> set[str]:
    """The job that wrote last to each of the files. One that has written nothing has no name."""
    jobs = {note.job for indexed in files for note in indexed.tables.notes[-1:]}
    for tables in (indexed.tables for indexed in files):
        lines = [rows["context"].item(-1) for rows in tables.rows if len(rows)]
        jobs.update(tables.context(line).job for line in lines)
    return jobs or ({""} if files else set())
