"""Keeps a `RunIndex` of each run under a path, and says how each run stands.

`OpenLog.refresh` is the first half of every read: it lists the files (discovery.py), indexes those
that are new or have changed (file_index.py), and extends each run's index (run_index.py). A
`Reader` answers users from the result. The commands also use it directly, as `reader.log`.
"""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._kinds import SCALAR
from summarystore._read import contents, discovery, file_index, losses
from summarystore._read.file_index import FileIndex
from summarystore._read.files import map_files
from summarystore._read.losses import Loss
from summarystore._read.restarts import Restarts
from summarystore._read.run_index import RunIndex
from summarystore._read.selection import SelectedRows, Selection, require_matches
from summarystore._read.sidecars import Sidecar
from summarystore._storage import Location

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


class OpenLog:
    """The files under one path, and the runs that they make.

    Attributes:
        runs: The runs' indexes, sorted by name. A refresh replaces the dict and never changes it,
            so threads read it without the lock.
    """

    def __init__(self, root: Location, *, live: bool) -> None:
        self.root, self.live = root, live
        self.runs: dict[str, RunIndex] = {}
        self._finder, self._listing = discovery.Finder(root), discovery.Listing()
        self._files: dict[str, FileIndex] = {}
        self._is_settled = False  # Whether every file of the listing has been taken in.
        self._grew_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def refresh(self) -> bool:
        """Take in what was written since the last time, and return whether anything changed."""
        with self._lock:
            listing = self._finder.find(may_be_missing=self.live)
            if listing is self._listing and self._is_settled:
                return False
            self._listing, self._is_settled = listing, False
            changed = self._update(file_index.index_files(self.root, listing.files, self._files))
            self._is_settled = not any(indexed.error for indexed in self._files.values())
            return changed

    def _update(self, everything: list[FileIndex]) -> bool:
        found = [indexed for indexed in everything if not indexed.is_decoy]
        if found and (error := found[0].error) and all(indexed.error for indexed in found):
            raise error
        if self._listing.is_one_file and not found:
            raise SummaryStoreError(
                f"{self.root} is not an event file. Pass an event file, a folder or a URL."
            )
        found.sort(key=lambda indexed: indexed.file.run)
        by_run = itertools.groupby(found, lambda indexed: indexed.file.run)
        runs = {name: self._extended(name, list(files)) for name, files in by_run}
        changed = runs != self.runs
        self._files, self.runs = {indexed.file.name: indexed for indexed in everything}, runs
        return changed

    def _extended(self, name: str, files: list[FileIndex]) -> RunIndex:
        old = self.runs.get(name) or RunIndex(name)
        if [indexed.tables for indexed in old.files] == [indexed.tables for indexed in files]:
            return old
        if old.files and _size_bytes(files) > _size_bytes(old.files):
            self._grew_at[name] = time.monotonic()
        # Chunks that are still to come look like missing ones, so any damage shows them all.
        is_damaged = any(indexed.losses for indexed in files)
        hide = self.live and losses.is_being_written(files) and not is_damaged
        return old.extend(files, hide_incomplete=hide)

    def files(self) -> list[FileIndex]:
        """Return the files of all runs."""
        return [indexed for index in self.runs.values() for indexed in index.files]

    @property
    def sidecars(self) -> Sequence[Sidecar]:
        """What lies beside the event files."""
        return self._listing.sidecars

    def select(self, selection: Selection) -> dict[str, SelectedRows]:
        """Return what is selected of each selected run.

        Raises:
            SummaryStoreError: One of the filters matches nothing. A typo must not pass for an
                empty result, so the error says what exists.
        """
        runs = self.runs
        require_matches("run", selection.runs, runs)
        chosen = [index for name, index in runs.items() if selection.has_run(name)]
        check_selection(selection, chosen)
        return {index.name: selection.rows(index) for index in chosen}

    def losses(self) -> list[Loss]:
        """Return the damage that is known so far."""
        of_runs = (self.losses_of(index, live=self.live) for index in self.runs.values())
        return list(itertools.chain(self._listing.losses, *of_runs))

    def losses_of(self, index: RunIndex, *, live: bool) -> list[Loss]:
        """Return the known damage to one run. With `live`, leave out what may yet be written."""
        return losses.known_losses(index, live=live, is_whole=not self._listing.is_one_file)

    def check(self, *, payloads: bool) -> None:
        """Check the files' records. Without `payloads`, skip those that reading summaries will."""
        self._check(file_index.check_file if payloads else file_index.check_between_chunks)

    def check_writes(self, rows: SelectedRows) -> None:
        """Check the records of the selected summaries, and of all that was written with them."""
        calls = np.unique(rows.column("call"))
        self._check(lambda f: file_index.check_calls(f, calls) if f.file.run == rows.run else f)

    def verify(self, progress: Callable[[int, int], None] | None) -> None:
        """Check every record, telling `progress` the bytes done and the bytes to do in all."""
        total = sum(each.file.size_bytes for each in self._files.values() if not each.checked)
        done, counting = 0, threading.Lock()

        def advance(size_bytes: int) -> None:
            nonlocal done
            with counting:
                done += size_bytes
                if progress:
                    progress(done, total)

        self._check(lambda indexed: file_index.check_file(indexed, advance))

    def _check(self, check: Callable[[FileIndex], FileIndex]) -> None:
        with self._lock:
            self._update(map_files(self.root, check, list(self._files.values())))

    def status(self, index: RunIndex) -> RunStatus:
        """Return how a run stands."""
        restarts, shown = index.cached(Restarts), set(self.losses_of(index, live=True))
        at_the_end = tuple(x for x in self.losses_of(index, live=False) if x not in shown)
        grew_at = self._grew_at.get(index.name)
        is_growing = grew_at is not None and time.monotonic() - grew_at < _QUIET_SECS
        return RunStatus(
            jobs=tuple(restarts.jobs),
            abandoned=_count_abandoned(index),
            end=_end(index, is_growing=is_growing, has_lost_its_end=bool(at_the_end)),
            held_back=at_the_end if self.live else (),
            size_bytes=_size_bytes(index.files),
            last_write=restarts.last_write,
        )


def check_selection(selection: Selection, indexes: Sequence[RunIndex]) -> None:
    """Raise SummaryStoreError if a filter on tags, kinds or steps matches in none of the runs."""
    tags = {tag for index in indexes for tag in index.tags}
    require_matches("tag", (*(selection.tags or ()), *selection.exclude), tags)
    if selection.exclude and not any(map(selection.has_tag, tags)):
        raise SummaryStoreError("Every selected tag is also excluded. Exclude less.")
    if selection.kinds is None and selection.steps is None:
        return
    infos = [info for index in indexes for info in index.cached(contents.describe_run)]
    infos = [info for info in infos if selection.has_tag(info.tag)]
    curves = {each.tag for index in indexes for each in index.series.values if each.curve_count}
    kinds = {info.kind for info in infos} | {SCALAR for info in infos if info.tag in curves}
    require_matches("kind", selection.kinds, kinds)
    curves = curves if selection.has_kind(SCALAR) else set()
    infos = [info for info in infos if selection.has_kind(info.kind) or info.tag in curves]
    if not infos or selection.steps is None:
        return
    if not any(contents.describe(selection.rows(index)) for index in indexes):
        first, last = min(info.first_step for info in infos), max(info.last_step for info in infos)
        abandoned = ", or a restart abandoned it" if selection.current else ""
        raise SummaryStoreError(
            f"Nothing was written at the selected steps{abandoned}. Steps run from {first} to "
            f"{last}, and a range leaves out its end."
        )


def _size_bytes(files: Sequence[FileIndex]) -> int:
    return sum(indexed.listed.size_bytes for indexed in files)


def _count_abandoned(index: RunIndex) -> int:
    restarts = index.cached(Restarts)
    if not restarts.happened:
        return 0
    rows = Selection().rows(index)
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
