"""The files that a tag's items make together: a CSV of their fields, and those of their kind."""

import functools
import hashlib
import itertools
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._extract import csv_text, item_filter, naming
from summarystore._extract.planned import Aggregate, entries_of, kind_of_member, line_for, spans_of
from summarystore._kinds import members, registry
from summarystore._kinds.protocol import ExportedItem
from summarystore._read import Summary, body_of, expecting
from summarystore._read.sequences import Items

METADATA = "metadata.csv"
TABLE = "table.csv"  # For items that are nothing but fields.

_BLOCK_BYTES = 8 << 20
_ITEMS_AT_ONCE = 4096


def contents(summary: Summary) -> naming.TagContents:
    """Returns what a summary adds to its tag's folder, beside its items' own files."""
    body = body_of(summary)
    files = list(registry.collections(summary.kind, body.members))
    if any(member.startswith(members.FIELDS) for member in body.members):
        files.append(METADATA if has_files(summary) else TABLE)
    return naming.TagContents(files, list(member_extensions(summary)))


def has_files(summary: Summary) -> bool:
    body = body_of(summary)
    return not body.members or bool(registry.extensions(summary.kind, (), body.dtype, body.attrs))


def member_extensions(summary: Summary) -> dict[str, tuple[str, ...]]:
    """Returns the further arrays that have a file for each item. A lost one has none."""
    body, found = body_of(summary), {}
    for member in () if body.files_hold_members else body.members:
        try:
            found[member] = registry.array_extensions(
                summary.kind, member, body.member(member).dtype
            )
        except CorruptDataError:
            continue  # The reader lists it among its losses.
    return {member: extensions for member, extensions in found.items() if extensions}


class TagFiles:
    """Hears of each of a tag's items as it is planned, and then plans the files that list them."""

    def __init__(self, tag: str, names: naming.RunNames) -> None:
        self._tag, self._names = tag, names
        self._first: dict[str, Summary] = {}
        self._paths: dict[int, list[Sequence[str] | None]] = {}

    def expect(self, summary: Summary, files: Iterable[str]) -> None:
        """Notes that these files are to be written, be they without a row."""
        for name in files:
            self._first.setdefault(name, summary)

    def add(self, entry: int, summary: Summary, item: int, paths: Sequence[str]) -> None:
        if entry not in self._paths:
            self._paths[entry] = [None] * summary.count
        self._paths[entry][item] = paths

    def plan(
        self, items: Items, rows: np.ndarray, unwritten: Container[str]
    ) -> Iterator[Aggregate]:
        """Lists `rows` in their order, less those that have no file after all."""
        by_number = list(map(self._paths.get, entries_of(items.summaries).tolist()))
        folder = self._names.tag_folder(self._tag)
        file_names: dict[int, str] = {}
        bare = []
        places = zip(items.numbers[rows].tolist(), items.positions[rows].tolist(), strict=True)
        for row, (number, item) in zip(rows.tolist(), places, strict=True):
            paths = (of_summary := by_number[number]) and of_summary[item]
            if path := next((path for path in paths or () if path not in unwritten), None):
                file_names[row] = path.removeprefix(folder)
            elif paths == ():
                bare.append(row)
        for name, first in self._first.items():
            if name == TABLE:
                kind, count, content = first.kind, len(bare), _csv(item_filter.columns(items), bare)
            elif name == METADATA:
                kind, count = kind_of_member(members.FIELDS), len(file_names)
                content = _csv(items.fields, list(file_names), list(file_names.values()))
            else:
                exported = _ExportedItems(items, file_names, first.kind, name)
                kind, count = kind_of_member(name), len(file_names)
                content = registry.export_collection(first.kind, name, exported)
            # Only making it tells whether it has changed, so it is made once and kept on disk.
            with tempfile.SpooledTemporaryFile(_BLOCK_BYTES) as spool:
                digest = hashlib.sha256()
                for block in content:
                    digest.update(block)
                    spool.write(block)
                path = self._names.tag_file(self._tag, name)
                line = line_for(path, first.run, kind, first.source, digest.hexdigest())
                line.update(tag=self._tag, count=count)
                yield Aggregate(line, functools.partial(_blocks, spool))


def _blocks(spool: "tempfile.SpooledTemporaryFile[bytes]") -> Iterator[bytes]:
    spool.seek(0)
    return iter(functools.partial(spool.read, _BLOCK_BYTES), b"")


def _csv(
    columns: Mapping[str, np.ndarray], rows: list[int], file_names: list[str] | None = None
) -> Iterator[bytes]:
    yield csv_text.header(columns if file_names is None else ["file_name", *columns])
    for first in range(0, len(rows), csv_text.ROWS_PER_WRITE):
        part = slice(first, first + csv_text.ROWS_PER_WRITE)
        cells = [] if file_names is None else [list(map(csv_text.path, file_names[part]))]
        yield csv_text.rows(cells + [csv_text.cells(c[rows[part]]) for c in columns.values()])


class _ExportedItems(Iterable[ExportedItem]):
    """The items that have a part in one of a kind's collections, in the order of the log."""

    def __init__(self, items: Items, file_names: Mapping[int, str], kind: str, file: str) -> None:
        self._items, self._file_names, self._kind, self._file = items, file_names, kind, file

    def __iter__(self) -> Iterator[ExportedItem]:
        rows = iter(sorted(self._file_names))
        while part := list(itertools.islice(rows, _ITEMS_AT_ONCE)):
            found = [(row, *self._items.locate(row)) for row in part]
            spans = (x for _, s, i in found for x in spans_of(s, i, self._members(s)))
            with expecting(spans, gaps=False):
                exported = [self._export(*place) for place in found]
            yield from filter(None, exported)

    def _members(self, summary: Summary) -> Sequence[str]:
        return registry.collections(summary.kind, body_of(summary).members).get(self._file, ())

    def _export(self, row: int, summary: Summary, item: int) -> ExportedItem | None:
        index = item if summary.batch else ...
        try:
            arrays = {name: summary.arrays.read(name, index) for name in self._members(summary)}
        except CorruptDataError:
            return None  # The reader lists it among its losses.
        shape = body_of(summary).item_shape(item)
        return (self._file_names[row], shape, summary.attrs, arrays) if arrays else None
