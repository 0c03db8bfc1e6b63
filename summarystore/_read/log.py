"""Keeps a `RunIndex` of each run under a path up to date.

`OpenLog.refresh` is the first half of every read: it lists the files (discovery.py), indexes those
that are new or have changed (file_index.py), and extends each run's index (run_index.py). A
`Reader` answers users from the result. The commands also use it directly, as `reader.log`.
"""

import itertools
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._read import discovery, file_index, lookup, losses
from summarystore._read.file_index import FileIndex
from summarystore._read.files import map_files
from summarystore._read.losses import Loss
from summarystore._read.patterns import require_matches
from summarystore._read.rows import SelectedRows, select
from summarystore._read.run_index import RunIndex
from summarystore._read.selection import Selection, relevant
from summarystore._read.sidecars import Sidecar
from summarystore._storage import Location


class OpenLog:
    """The files under one path, and the runs that they make.

    Attributes:
        runs: The runs' indexes, sorted by name. A refresh replaces the dict and never changes it,
            so threads read it without the lock.
        grew_at: The `time.monotonic()` at which a refresh last saw each run grow.
    """

    def __init__(self, root: Location, *, live: bool) -> None:
        self.root, self.live = root, live
        self.runs: dict[str, RunIndex] = {}
        self._finder, self._listing = discovery.Finder(root), discovery.FoundFiles()
        self._files: dict[str, FileIndex] = {}
        self.grew_at: dict[str, float] = {}
        self._lock = threading.Lock()
        self.refresh()

    def refresh(self) -> bool:
        """Take in what was written since the last time, and return whether anything changed."""
        with self._lock:
            listing = self._finder.find(may_be_missing=self.live)
            if listing is self._listing and not any(each.error for each in self._files.values()):
                return False
            files = file_index.index_files(self.root, listing.files, self._files)
            if listing.is_one_file and files[0].is_other_format:
                raise SummaryStoreError(
                    f"{self.root} is not an event file. Pass an event file, a folder or a URL."
                )
            changed = self._join_runs(files)
            self._listing = listing
            return changed

    def _join_runs(self, everything: list[FileIndex]) -> bool:
        """Group the files into runs and extend each one's index. Return whether any changed."""
        found = [indexed for indexed in everything if not indexed.is_other_format]
        if found and (error := found[0].error) and all(indexed.error for indexed in found):
            raise error  # Not one file could be read.
        found.sort(key=lambda indexed: indexed.file.run)
        by_run = itertools.groupby(found, lambda indexed: indexed.file.run)
        runs = {name: self._extended(name, list(files)) for name, files in by_run}
        changed = runs != self.runs
        self.grew_at = {name: at for name, at in self.grew_at.items() if name in runs}
        self._files, self.runs = {indexed.file.name: indexed for indexed in everything}, runs
        return changed

    def _extended(self, name: str, files: list[FileIndex]) -> RunIndex:
        old = self.runs.get(name) or RunIndex(name)
        if [indexed.tables for indexed in old.files] == [indexed.tables for indexed in files]:
            return old
        if old.files and size_bytes(files) > size_bytes(old.files):
            self.grew_at[name] = time.monotonic()
        # A live run hides its incomplete summaries, since their chunks may still come. If a file is
        # damaged they may be gone for good, so then they are shown.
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
        """Return what a command's filters select of each selected run.

        Raises:
            SummaryStoreError: One of the filters matches nothing. A typo must not pass for an empty
                result, so the error says what exists.
        """
        runs = self.runs
        selection = lookup.with_exact_names(runs, selection)
        chosen = [runs[name] for name in sorted(require_matches("run", selection.runs, runs))]
        lookup.check_selection(selection, chosen)
        return {index.name: select(index, selection) for index in chosen}

    def losses(self, selection: Selection | None = None) -> list[Loss]:
        """Return the damage that is known so far, less what lies outside the selection."""
        of_runs = (self.losses_of(index, live=self.live) for index in self.runs.values())
        found = list(itertools.chain(self._listing.losses, *of_runs))
        if selection is None:
            return found
        return relevant(lookup.with_exact_names(self.runs, selection), found)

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
            self._join_runs(map_files(self.root, check, list(self._files.values())))


def size_bytes(files: Sequence[FileIndex]) -> int:
    """Return what the files take in storage."""
    return sum(indexed.listed.size_bytes for indexed in files)
