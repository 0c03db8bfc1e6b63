"""What the rest of the package reads a log with."""

from collections.abc import Mapping, Sequence
from typing import Any

from summarystore._read.filters import Filter, Names, Steps
from summarystore._read.indexing import FileIndex
from summarystore._read.reader import Reader
from summarystore._read.sidecars import Sidecar
from summarystore._read.view import View


class LogReader(Reader):
    """A `Reader` that also shows its files and notes, and selects views to stream."""

    def files(self, run: str | None = None) -> list[FileIndex]:
        return [file for each in self._runs(run) for file in each.catalog.files]

    @property
    def sidecars(self) -> Sequence[Sidecar]:
        """What lies beside the event files."""
        return self._log.listing.sidecars

    def check(self, *, payloads: bool) -> None:
        """Without `payloads`, skips the records that reading the summaries will check."""
        self._log.check(payloads=payloads)

    def notes(self, run: str) -> list[Mapping[str, Any]]:
        return [note.fields for file in self.files(run) for note in file.tables.notes]

    def select(
        self,
        run: str,
        tags: Names = None,
        steps: Steps = None,
        kinds: Names = None,
        *,
        latest: bool = False,
        current: bool = False,
        at_most: int | None = None,
    ) -> View:
        """The part of a run with these exact names, and at most so many steps of each tag."""
        view = View(self._only(run), Filter.of(tags, steps, kinds, latest=latest, current=current))
        return view if at_most is None else view.thinned(at_most)


def log_of(reader: Reader) -> LogReader:
    """The same open log, with the package's own methods."""
    found = LogReader.__new__(LogReader)
    found.log = found._log = reader._log
    return found
