"""Finds the event files at a path."""

import dataclasses
import posixpath

from summarystore._errors import SummaryStoreError
from summarystore._storage import Location


@dataclasses.dataclass(frozen=True)
class EventFile:
    """An event file as it was when listed. `name` is relative to the reader's path."""

    location: Location
    name: str
    run: str
    size_bytes: int
    version: str

    def read(self, offset: int, size: int) -> bytes:
        """Every byte that a reader or a summary fetches passes through here."""
        return self.location.read(offset, size) if size > 0 else b""


def discover(root: Location, *, may_be_missing: bool) -> tuple[list[EventFile], bool]:
    """The event files at `root` in order of name, and whether `root` is itself a file."""
    found = root.stat()
    if found is None:
        if may_be_missing:
            return [], False
        raise SummaryStoreError(f"{root} does not exist. Pass an event file, a folder or a URL.")
    entries = (
        [e for e in root.walk() if "tfevents" in e.location.name] if found.is_folder else [found]
    )
    files = [
        EventFile(
            e.location, e.relative, posixpath.dirname(e.relative) or ".", e.size_bytes, e.version
        )
        for e in entries
    ]
    return sorted(files, key=lambda file: file.name), not found.is_folder
