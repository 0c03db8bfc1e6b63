"""One run as of one refresh, with what is worked out about it on first use."""

import time

from summarystore._cached import cached_property
from summarystore._read.catalog import Catalog
from summarystore._read.restarts import Restarts
from summarystore._read.run_losses import RunLosses
from summarystore._read.scalars import Curves
from summarystore._read.tag_info import TagInfo


class Run:
    """`is_whole` says that the reader has the run's folder, and not just one of its files."""

    def __init__(self, catalog: Catalog, *, is_whole: bool, has_grown: bool) -> None:
        self.catalog, self.name = catalog, catalog.run
        self.losses = RunLosses(catalog, is_whole=is_whole)
        self.grew_at = time.monotonic() if has_grown else None
        """When a refresh saw it grow."""
        self.infos: list[TagInfo] | None = None
        """Kept here by whoever first describes the whole run."""

        self.files, self.tags = catalog.files, catalog.tags

    def notes(self) -> list:
        return [note.fields for file in self.files for note in file.tables.notes]

    @cached_property
    def restarts(self) -> Restarts:
        return Restarts(self.catalog)

    @cached_property
    def curves(self) -> Curves:
        return Curves(self.catalog)
