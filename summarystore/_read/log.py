"""The files under a reader's path and the runs that they make, kept up to date."""

import itertools
import threading
from collections.abc import Callable

from summarystore._errors import SummaryStoreError
from summarystore._read import discovery, indexing, missing
from summarystore._read.catalog import Catalog
from summarystore._read.indexing import FileIndex
from summarystore._read.interim import check_selection
from summarystore._read.loss import Loss
from summarystore._read.run import Run
from summarystore._read.selection import Selection, require_matches
from summarystore._storage import Location


class OpenLog:
    """`runs` is replaced and never changed, so threads read it without the lock."""

    def __init__(self, root: Location, *, live: bool) -> None:
        self.root, self.live = root, live
        self.runs: dict[str, Run] = {}
        self._files: dict[str, FileIndex] = {}
        self.listing = discovery.Listing()
        self._finder = discovery.Finder(root)
        self._lock = threading.Lock()
        self._is_settled = False
        """Whether every file of `listing` has been taken in."""

    def refresh(self) -> bool:
        with self._lock:
            listing = self._finder.find(may_be_missing=self.live)
            if listing is self.listing and self._is_settled:
                return False
            self.listing, self._is_settled = listing, False
            changed = self._update(indexing.index_files(self.root, listing.files, self._files))
            self._is_settled = not any(each.error for each in self._files.values())
            return changed

    def files(self) -> list[FileIndex]:
        return [file for run in self.runs.values() for file in run.files]

    @property
    def sidecars(self) -> list:
        return list(self.listing.sidecars)

    def select(self, selection: Selection) -> dict:
        require_matches("run", selection.runs, self.runs)
        runs = [run for run in self.runs.values() if selection.has_run(run.name)]
        check_selection(selection, runs)
        return {run.name: selection.rows(run) for run in runs}

    def check(self, *, payloads: bool) -> None:
        self._check(indexing.checked if payloads else indexing.check_between_chunks)

    def _check(self, check: Callable[[FileIndex], FileIndex]) -> None:
        with self._lock:
            self._update(discovery.each(self.root, check, list(self._files.values())))

    def verify(self, progress: Callable[[int, int], None] | None) -> None:
        total = sum(each.file.size_bytes for each in self._files.values() if not each.checked)
        done, counting = 0, threading.Lock()

        def advance(size_bytes: int) -> None:
            nonlocal done
            with counting:
                done += size_bytes
                if progress:
                    progress(done, total)

        self._check(lambda each: indexing.checked(each, advance))

    def losses(self) -> list[Loss]:
        of_runs = (run.losses.known(live=self.live) for run in self.runs.values())
        return list(itertools.chain(self.listing.losses, *of_runs))

    def _update(self, everything: list[FileIndex]) -> bool:
        indexed = [each for each in everything if not each.is_decoy]
        if indexed and (error := indexed[0].error) and all(each.error for each in indexed):
            raise error
        if self.listing.is_one_file and not indexed:
            raise SummaryStoreError(
                f"{self.root} is not an event file. Pass an event file, a folder or a URL."
            )
        by_name, runs = {each.file.name: each for each in everything}, {}
        indexed.sort(key=lambda each: each.file.run)
        for name, group in itertools.groupby(indexed, lambda each: each.file.run):
            files = list(indexing.with_inherited_plugins(group))
            by_name.update((each.file.name, each) for each in files)
            runs[name] = self._run(name, files)
        changed = runs != self.runs
        self._files, self.runs = by_name, runs
        return changed

    def _run(self, name: str, files: list[FileIndex]) -> Run:
        old = self.runs.get(name)
        before = old.catalog.files if old else ()
        if old and [each.tables for each in before] == [each.tables for each in files]:
            return old
        # Chunks still to come cannot be told from lost ones, so damage shows them all.
        hide = self.live and missing.is_being_written(files) and not any(f.losses for f in files)
        catalog = Catalog(name, files, old.catalog if old else None, hide_incomplete=hide)
        sizes = [sum(each.listed.size_bytes for each in some) for some in (before, files)]
        has_grown = old is not None and sizes[1] > sizes[0]
        return Run(catalog, is_whole=not self.listing.is_one_file, has_grown=has_grown)
