"""The names and fields of many items, from the index: no item's own data is read."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError
from summarystore._format import codecs, dtypes, records
from summarystore._format.tables import FOREIGN, Tables
from summarystore._kinds.members import FIELDS
from summarystore._read import chunked, grouping
from summarystore._read.catalog import Catalog
from summarystore._read.layout import ChunkRef
from summarystore._read.rows import CHUNKS, Rows
from summarystore._read.summary import body_of
from summarystore._read.vocabulary import Numbering

_PADDING = records.to_json(codecs.PADDING)
"""A box's line without this is surely not padding."""
_CHUNKS_AT_ONCE = 1 << 14
_ITEMS_ALWAYS_ALLOWED = 1 << 20

_Values = tuple[str, int, np.ndarray]
"""A field's name, the number of an item, and the values from there on."""


class _Chunks(NamedTuple):
    """The chunks of some entries, and for each the position of its entry among all."""

    refs: np.ndarray
    owner: np.ndarray
    series: np.ndarray
    is_main: np.ndarray


class ItemColumns:
    """The items of these entries, one entry's after another's.

    Whole batches of ours without padding are read from the tables in bulk. The rest are few, and
    are asked as summaries.
    """

    def __init__(self, catalog: Catalog, numbers: np.ndarray) -> None:
        self._catalog, self._numbers = catalog, numbers
        self._entries = catalog.entries.take(numbers)
        self.counts = np.ones(len(numbers), np.int64)
        self._is_plain = self._entries["complete"].copy()
        for chunks in self._chunks(np.flatnonzero(self._is_plain)):
            self._survey(chunks)
        for position in np.flatnonzero(~self._is_plain).tolist():
            self.counts[position] = self._count(position)
        self._firsts = np.cumsum(self.counts) - self.counts

    def _chunks(self, positions: np.ndarray) -> Iterator[_Chunks]:
        catalog, words = self._catalog, self._catalog.words
        positions = positions[self._entries["chunks"][positions] > 0]
        for at in _turns(self._entries["chunks"][positions]):
            entries = self._entries[positions[at]]
            refs, owner = catalog.chunks_of(entries), np.repeat(positions[at], entries["chunks"])
            series = self._rows(refs).numbered(
                "series", lambda of_file, line: words.series.numbers[of_file.series(line)]
            )
            yield _Chunks(refs, owner, series, words.member_of[series] == 0)

    def _rows(self, refs: np.ndarray) -> Rows:
        return Rows.at(self._catalog.files, CHUNKS, refs)

    def _survey(self, chunks: _Chunks) -> None:
        """Counts the items of each entry, or finds that it is not plain."""
        counts: Numbering[int] = Numbering([-1])

        def count(of_file: Tables, row: int) -> int:
            with contextlib.suppress(CorruptDataError):
                if of_file.chunks["seq"][row] != FOREIGN:
                    array = of_file.entry(row).array()
                    if all(array.shape):
                        return counts.add(array.shape[0] if array.batch else 1)
            return 0

        leads = grouping.starts([chunks.owner])
        owners, numbers = (
            chunks.owner[leads],
            self._rows(chunks.refs[leads]).described("array", count),
        )
        found = self.counts[owners] = np.array(counts.values)[numbers]
        self._is_plain[owners] = (found > 0) & (found <= self._entries["size"][owners])
        main = np.flatnonzero(chunks.is_main & self._is_plain[chunks.owner])
        rows = self._rows(chunks.refs[main])
        is_padding = rows.numbered("box", lambda of_file, line: _PADDING in of_file.lines[line])
        self._is_plain[chunks.owner[main][is_padding > 0]] = False

    def _count(self, position: int) -> int:
        """A summary whose header makes no sense has no items."""
        with contextlib.suppress(CorruptDataError):
            count = self._catalog.summary(self._numbers.item(position)).count
            if count <= _ITEMS_ALWAYS_ALLOWED + self._entries["size"][position]:
                return count
        return 0

    def _others(self) -> Iterator[tuple[int, int]]:
        """The number and the first item of each entry that is not plain."""
        others = ~self._is_plain & (self.counts > 0)
        return zip(self._numbers[others].tolist(), self._firsts[others].tolist(), strict=True)

    @cached_property
    def total(self) -> int:
        return int(self.counts.sum())

    def names(self) -> list[str | None]:
        names: list[str | None] = [None] * self.total
        for chunks in self._chunks(np.flatnonzero(self._is_plain)):
            rows, owner = self._rows(chunks.refs[chunks.is_main]), chunks.owner[chunks.is_main]
            first = rows["position"] // np.maximum(1, rows["total"] // self.counts[owner])
            room, first = self.counts[owner] - first, self._firsts[owner] + first
            for at, most, found in zip(first.tolist(), room.tolist(), rows.names(), strict=True):
                if found and len(found) <= most:
                    names[at : at + len(found)] = found
        for number, at in self._others():
            with contextlib.suppress(CorruptDataError):
                known = self._catalog.summary(number).names or ()
                names[at : at + len(known)] = known
        return names

    def fields(self) -> dict[str, np.ndarray]:
        """Where an item lacks a field, a number is NaN and a string is None."""
        words = self._catalog.words
        columns: dict[str, _Column] = {}
        for series in np.unique(self._entries["series"]).tolist():
            for name in words.series.values[series].members:
                if name.startswith(FIELDS) and name not in columns:
                    columns[name] = _Column(self.total)
        for name, at, values in itertools.chain(self._plain_values(), self._other_values()):
            if name not in columns:  # Another writer's, which no series lists.
                columns[name] = _Column(self.total)
            columns[name].put(at, values)
        return {name.removeprefix(FIELDS): column.finish() for name, column in columns.items()}

    def _plain_values(self) -> Iterator[_Values]:
        files, series = self._catalog.files, self._catalog.words.series.values
        is_field = self._catalog.words.is_field
        for chunks in self._chunks(np.flatnonzero(self._is_plain)):
            refs, owner, numbers, _ = (column[is_field[chunks.series]] for column in chunks)
            rows, items = self._rows(refs), self.counts[owner]
            position, count = rows["position"], rows["count"]
            fits = (rows["total"] == items) & (position >= 0) & (position + count <= items)
            columns = refs, numbers, self._firsts[owner] + position, count
            for (file, row), number, at, size in zip(
                *(c[fits].tolist() for c in columns), strict=True
            ):
                tag, _, dtype_name, name, *_ = series[number]
                ref, dtype = (
                    ChunkRef(files[file].file, files[file].tables.entry(row)),
                    dtypes.from_name(dtype_name),
                )
                try:
                    codec = codecs.STRINGS if dtype.hasobject else codecs.RAW
                    yield name, at, codecs.decode(codec, chunked.fetch(ref), (size,), dtype)
                except CorruptDataError as error:
                    ref.file.damaged(*ref.span[1:], str(error), tag, ref.entry.call().step)

    def _other_values(self) -> Iterator[_Values]:
        for number, first in self._others():
            summary = self._catalog.summary(number)
            for name in (name for name in summary.arrays if name.startswith(FIELDS)):
                with contextlib.suppress(CorruptDataError):
                    member = body_of(summary).member(name)
                    if member.shape == (summary.count,)[: summary.batch]:
                        values, intact = map(np.ravel, member.read_intact(...))
                        if intact.all():
                            yield name, first, values
                            continue
                        for item in np.flatnonzero(intact).tolist():
                            yield name, first + item, values[item : item + 1]


def _turns(chunk_counts: np.ndarray) -> list[np.ndarray]:
    """The positions of entries, so few at a time that their chunks take little memory."""
    return [at for _, at in grouping.groups(np.cumsum(chunk_counts) // _CHUNKS_AT_ONCE)]


def distinct_names(catalog: Catalog, numbers: np.ndarray) -> set[str]:
    found: set[Any] = set()
    for at in _turns(catalog.entries["chunks"][numbers]):
        found.update(ItemColumns(catalog, numbers[at]).names())
    found.discard(None)
    return found


class _Column:
    """One field of all items, in a dtype that holds all its values."""

    def __init__(self, length: int) -> None:
        self._values: np.ndarray | None = None
        self._is_filled = np.zeros(length, bool)

    def put(self, at: int, values: np.ndarray) -> None:
        if self._values is None or self._values.dtype != values.dtype:
            values = values.astype(object) if values.dtype.kind in "OSU" else dtypes.widen(values)
            known = (
                np.zeros(len(self._is_filled), values.dtype)
                if self._values is None
                else self._values
            )
            self._values = known.astype(np.promote_types(known.dtype, values.dtype), copy=False)
        self._values[at : at + len(values)] = values
        self._is_filled[at : at + len(values)] = True

    def finish(self) -> np.ndarray:
        values = np.zeros(len(self._is_filled)) if self._values is None else self._values
        if not self._is_filled.all():
            values = values.astype(np.float64) if values.dtype.kind in "biu" else values
            values[~self._is_filled] = None if values.dtype.hasobject else np.nan
        return values
