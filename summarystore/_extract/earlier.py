"""Finds what earlier extractions put into DEST, so that a table that is written again keeps it.

An item has a file of its own, which a later extraction with other filters leaves alone. A table,
such as scalars.csv or metadata.csv, is one file for many values, and is written whole. The plan
asks here which rows it must have besides the selected ones.
"""

import collections
import csv
from collections.abc import Container, Iterable, Iterator

from summarystore._cached import cached_property
from summarystore._extract import formats
from summarystore._extract.destination import Destination
from summarystore._extract.manifest import Manifest, ManifestLine, split_lines
from summarystore._read.summary import Summary

_ItemKey = tuple[str, str | None, int | None]  # An item's source, call and place in its batch.


class EarlierFiles:
    """The files in DEST that came from this log.

    Args:
        sources: The names of the log's event files.
        planned: The paths of the items that the present extraction has dealt with.
    """

    def __init__(
        self,
        destination: Destination,
        manifest: Manifest,
        sources: Container[str],
        planned: Container[str],
    ) -> None:
        self._destination, self._manifest = destination, manifest
        self._sources, self._planned = sources, planned

    def table(self, path: str, unless_id: str = "") -> ManifestLine | None:
        """Return the line of the table at `path`, if it is ours, unchanged and not `unless_id`."""
        line = self._manifest.get(path)
        if line is None or line["id"] == unless_id or line["source"] not in self._sources:
            return None
        return line if self._destination.sha256(path) == line["sha256"] else None

    def read(self, path: str) -> Iterable[bytes]:
        return self._destination.read(path) or ()

    def columns(self, path: str, names: Iterable[str]) -> Iterator[tuple[str, ...]]:
        """Yield these cells of each row of a table. A column that it lacks has empty cells."""
        rows = (row.decode() for row in csv_rows(self.read(path) if self.table(path) else ()))
        # `csv` refuses very long cells, and the columns that tell rows apart come first.
        for row in csv.DictReader(row[: csv.field_size_limit()] for row in rows):
            yield tuple(row.get(name) or "" for name in names)

    def has_items(self, run: str, tag: str) -> bool:
        return (run, tag) in self._item_paths

    def item_path(self, summary: Summary, item: int) -> str | None:
        """Return the path that an item got earlier, if the file is still there."""
        key = summary.source, summary.call, item if summary.batch else None
        paths = self._item_paths.get((summary.run, summary.tag), {}).get(key, ())
        # A float image or clip has two files, and the one to list is not the exact array.
        exact = ".npy", formats.SAFETENSORS
        in_order = sorted(paths, key=lambda path: path.lower().endswith(exact))
        return next(filter(self._destination.find, in_order), None)

    @cached_property
    def _item_paths(self) -> dict[tuple[str, str | None], dict[_ItemKey, list[str]]]:
        found: dict[tuple[str, str | None], dict[_ItemKey, list[str]]]
        found = collections.defaultdict(dict)
        unplanned = (path for path in self._manifest.texts if path not in self._planned)
        for line in filter(None, map(self._manifest.get, unplanned)):
            if "item" in line and "array" not in line and "partial" not in line:
                key = line["source"], line.get("call"), line["item"]
                found[line["run"], line["tag"]].setdefault(key, []).append(line["path"])
        return found


def csv_rows(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each row of a CSV file, with its line end. A quoted cell may hold line ends too."""
    parts, quotes = [], 0
    for line in split_lines(blocks):
        parts.append(line + b"\n")
        quotes += line.count(b'"')
        if line and not quotes % 2:
            yield b"".join(parts)
            parts = []
