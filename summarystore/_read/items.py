"""Lists a tag's items over all its steps: the images of its batches, or the rows of its tables.

`Items` is the sequence that users get. `ItemColumns` finds the items' counts, names and fields in
the index, so that choosing among a million images reads none of their pixels.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from summarystore import _kinds
from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError
from summarystore._format import codecs, dtypes
from summarystore._format.tables import FOREIGN, Tables
from summarystore._read import grouping
from summarystore._read.chunks import fetch
from summarystore._read.grouping import Columns
from summarystore._read.run_index import RunIndex, TableRows
from summarystore._read.summary import Summaries, Summary, body_of, checked_index, summary_at

if TYPE_CHECKING:  # A selection needs `ItemColumns` to tell which items a restart replaced.
    from summarystore._read.rows import SelectedRows

_CHUNKS_AT_ONCE = 1 << 14
# A header can claim any number of items. Beyond this, each needs a byte in the log.
_ITEMS_ALWAYS_ALLOWED = 1 << 20


def intact_names(rows: SelectedRows) -> set[str]:
    """Return the names of the selected items whose whole call is intact."""
    index, found = rows.index, set[str | None]()
    for entries in _in_batches(index, rows.entries[index.are_intact(rows.entries)]):
        found.update(ItemColumns(index, entries).names())
    return {name for name in found if name is not None}


class Items(Sequence[Any]):
    """The items of a tag over all its steps. `items[i]` reads one, as an array.

    It can be pickled and survives a fork, so a data loader's worker processes can share it.

    Attributes:
        summaries: The summaries that hold the items.

    Example:
        ```python
        items = ss.Reader("runs/eval").items("out")
        worst = items[items.fields["psnr"].argmin()]
        ```
    """

    def __init__(self, rows: SelectedRows) -> None:
        self.entries = rows.entries
        self.summaries: Sequence[Summary] = Summaries.of(rows.index, rows.entries)
        self._columns = ItemColumns(rows.index, rows.entries)
        self._steps, self._intact = rows.column("step"), rows.index.are_intact(rows.entries)
        self._ats = rows.index.at_matrix(rows.column("at"))
        self._tags = np.array(rows.index.tag_names.values, object)[rows.column("tag")]
        self._counts = self._columns.counts
        self._starts = np.append(0, np.cumsum(self._counts))
        self._recent: tuple[int, Summary] | None = None
        # Which of all the summaries' items stay, if `current` leaves some out.
        self._kept: np.ndarray | None = None
        replaced = rows.replaced_items
        if partly := np.flatnonzero(np.isin(rows.entries, list(replaced))).tolist():
            gone = [self._starts[n] + item for n in partly for item in replaced[rows.entries[n]]]
            self._kept = np.delete(np.arange(self._starts[-1]), gone)

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._kept is None else len(self._kept)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        summary, item = self.locate(index)
        return summary.read(item) if summary.batch else summary.read()

    def locate(self, index: int) -> tuple[Summary, int]:
        """Return the summary that holds an item, and the item's position in it.

        Args:
            index: The item's position in this sequence.

        Example:
            ```python
            summary, position = items.locate(0)
            png = summary.encoded(position)
            ```
        """
        index = checked_index(index, len(self))
        index = index if self._kept is None else self._kept.item(index)
        number = int(self._starts.searchsorted(index, "right")) - 1
        recent = self._recent  # Neighbours share a summary, whose headers are then parsed once.
        if recent is None or recent[0] != number:
            recent = self._recent = number, self.summaries[number]
        return recent[1], index - self._starts.item(number)

    def table(self) -> Columns:
        """Return the columns "name", "step" and "item", one for each loop, and one for each field.

        The loops' columns are "at0", "at1" and so on. A field of such a name takes its place.
        """
        own = {"name": np.array(self.names, object), "step": self.steps, "item": self.positions}
        fields = {name: values for name, values in self.fields.items() if name not in own}
        return own | grouping.at_columns(self.at) | fields

    @cached_property
    def names(self) -> list[str | None]:
        """Each item's name, or None."""
        names = self._columns.names()
        return names if self._kept is None else [names[at] for at in self._kept.tolist()]

    @cached_property
    def fields(self) -> Columns:
        """An array for each field. Where an item lacks one, a number is NaN and a string None."""
        return {name: self._only_kept(values) for name, values in self._columns.fields().items()}

    @cached_property
    def tags(self) -> np.ndarray:
        """Each item's tag."""
        return self._tags[self.numbers]

    @cached_property
    def steps(self) -> np.ndarray:
        """Each item's step."""
        return self._only_kept(np.repeat(self._steps, self._counts))

    @cached_property
    def at(self) -> np.ndarray:
        """A row for each item with its positions in the loops around its write, padded with -1."""
        return self._ats[self.numbers]

    @cached_property
    def numbers(self) -> np.ndarray:
        """For each item, which of `summaries` holds it."""
        return self._only_kept(np.repeat(np.arange(len(self._counts)), self._counts))

    @cached_property
    def positions(self) -> np.ndarray:
        """Each item's position in its summary."""
        return self._only_kept(grouping.ranges(np.zeros_like(self._counts), self._counts))

    @cached_property
    def intact(self) -> np.ndarray:
        """For each item, whether all that its call wrote is there."""
        return self._only_kept(np.repeat(self._intact, self._counts))

    def _only_kept(self, column: np.ndarray) -> np.ndarray:
        return column if self._kept is None else column[self._kept]

    def __getstate__(self) -> dict[str, Any]:
        """A pickle takes what it needs of the run's index along, and leaves the rest behind."""
        columns = {"names": self.names, "fields": self.fields, "_columns": None}
        return {**vars(self), **columns, "summaries": list(self.summaries), "_recent": None}

    def __repr__(self) -> str:
        return f"<{len(self)} items of {len(self.summaries)} summaries>"


class ItemColumns:
    """The counts, names and fields of the items of some entries, one entry's after another's.

    A plain entry is a complete array of ours without padding. Its items follow from the tables
    alone, for thousands of entries at once, which is over ten times quicker than making each a
    `Summary`. The other entries are few, and are asked as summaries.
    """

    def __init__(self, index: RunIndex, entries: np.ndarray) -> None:
        self._index, self._entries = index, entries
        self.counts = np.ones(len(entries), np.int64)
        is_array = index.column("chunk_count", entries) > 0
        is_ours = index.column("seq", entries) != FOREIGN
        self._is_plain = is_array & is_ours & index.column("complete", entries)
        for chunks, owner in self._plain_chunks():
            self._count_plain(chunks, owner)
        self._others = np.flatnonzero(is_array & ~self._is_plain)
        self.counts[self._others] = [self._count(e) for e in entries[self._others].tolist()]
        self._firsts, self._total = np.cumsum(self.counts) - self.counts, int(self.counts.sum())

    def _plain_chunks(self) -> Iterator[tuple[TableRows, np.ndarray]]:
        """The chunks of the plain entries, a bounded number at a time, with each one's owner.

        An owner is the position of an entry among `_entries`.
        """
        for entries in _in_batches(self._index, self._entries[self._is_plain]):
            counts = self._index.column("chunk_count", entries)
            yield self._index.chunks_of(entries), self._entries.searchsorted(entries).repeat(counts)

    def _count_plain(self, chunks: TableRows, owner: np.ndarray) -> None:
        """Count the items of each owner, or find that it is not plain after all."""

        def count(tables: Tables, line: int) -> int:
            with contextlib.suppress(CorruptDataError):
                array = tables.array(line)
                if all(array.shape):
                    return array.shape[0] if array.batch and array.shape else 1
            return 0

        def is_padding(tables: Tables, rows: np.ndarray) -> list[bool]:
            try:
                return [box.codec == codecs.PADDING for box in tables.boxes(rows["box"])]
            except CorruptDataError:
                return [True] * len(rows)  # As summaries, one malformed header hides no others.

        is_first = grouping.starts([owner])
        counts, position = chunks.take(is_first).lines("array", count)
        owners = owner[is_first]
        self.counts[owners] = found = np.array(counts)[position]
        sizes = self._index.column("size", self._entries[owners])
        self._is_plain[owners] = (found > 0) & (found <= sizes)

        is_main = chunks.are_main()
        paddings, position = chunks.take(is_main).parsed("box", is_padding)
        self._is_plain[owner[is_main][np.array(paddings, bool)[position]]] = False

    def _count(self, entry: int) -> int:
        """A summary whose header makes no sense has no items."""
        with contextlib.suppress(CorruptDataError):
            count = summary_at(self._index, entry).count
            if count <= _ITEMS_ALWAYS_ALLOWED + self._index.entries["size"][entry]:
                return count
        return 0

    def _other_summaries(self) -> Iterator[tuple[Summary, int]]:
        """Each summary that is not plain and has items, with the number of its first."""
        for position in self._others[self.counts[self._others] > 0].tolist():
            yield summary_at(self._index, self._entries.item(position)), self._firsts.item(position)

    def names(self) -> list[str | None]:
        """Return each item's name, or None."""
        names: list[str | None] = [None] * self._total
        for chunks, owner in self._plain_chunks():
            is_main = chunks.are_main()
            chunks, owner = chunks.take(is_main), owner[is_main]
            lists, position = chunks.parsed("names", Tables.names)
            item = chunks["position"] // np.maximum(1, chunks["total"] // self.counts[owner])
            firsts, left = (self._firsts[owner] + item).tolist(), self.counts[owner] - item
            for first, most, at in zip(firsts, left.tolist(), position.tolist(), strict=True):
                if (found := lists[at]) and len(found) <= most:
                    names[first : first + len(found)] = found
        for summary, first in self._other_summaries():
            with contextlib.suppress(CorruptDataError):
                known = summary.names or ()
                names[first : first + len(known)] = known
        return names

    def fields(self) -> Columns:
        """Return an array for each field. A missing number is NaN, and a missing string None."""
        # The series name their fields, so even one whose every value is damaged gets its column.
        series = np.unique(self._index.column("series", self._entries)).tolist()
        members = (name for number in series for name in self._index.series.values[number].members)
        fields = dict.fromkeys(name for name in members if name.startswith(_kinds.FIELDS))
        columns = {name: _FieldColumn(self._total) for name in fields}
        for name, first, values in itertools.chain(self._plain_values(), self._other_values()):
            if name not in columns:  # It is another writer's.
                columns[name] = _FieldColumn(self._total)
            columns[name].put(first, values)
        return {name.removeprefix(_kinds.FIELDS): each.finish() for name, each in columns.items()}

    def _plain_values(self) -> Iterator[tuple[str, int, np.ndarray]]:
        """A field's name, the number of an item, and the field's values from that item on."""
        for chunks, owner in self._plain_chunks():
            series, of_chunks = chunks.series()
            is_field = np.array([each.member.startswith(_kinds.FIELDS) for each in series])
            position, count, items = chunks["position"], chunks["count"], self.counts[owner]
            fits = (chunks["total"] == items) & (position >= 0) & (position + count <= items)
            firsts = self._firsts[owner] + position
            for at in np.flatnonzero(is_field[of_chunks] & fits).tolist():
                field, indexed = series[of_chunks[at]], self._index.files[chunks.file[at]]
                file, row = indexed.file, indexed.tables.chunk_row(chunks.row.item(at))
                dtype = dtypes.from_name(field.dtype)
                try:
                    data = fetch(file, row)
                    values = codecs.decode(row.codec(), data, (count.item(at),), dtype)
                except CorruptDataError as error:
                    file.damaged(row.offset, row.size, str(error), field.tag, row.step)
                else:
                    yield field.member, firsts.item(at), values

    def _other_values(self) -> Iterator[tuple[str, int, np.ndarray]]:
        for summary, first in self._other_summaries():
            for name in (name for name in summary.arrays if name.startswith(_kinds.FIELDS)):
                with contextlib.suppress(CorruptDataError):
                    member = body_of(summary).member(name)
                    if member.shape != ((summary.count,) if summary.batch else ()):
                        continue
                    values, intact = map(np.ravel, member.read_intact(...))
                    if intact.all():
                        yield name, first, values
                    else:
                        for item in np.flatnonzero(intact).tolist():
                            yield name, first + item, values[item : item + 1]


def _in_batches(index: RunIndex, entries: np.ndarray) -> list[np.ndarray]:
    """Cut entries into so few at a time that the columns of their chunks take little memory."""
    counts = index.column("chunk_count", entries)
    return [entries[part] for part in grouping.batches(counts, _CHUNKS_AT_ONCE)]


class _FieldColumn:
    """One field of all items. Its dtype widens as needed to hold all the values that are put."""

    def __init__(self, length: int) -> None:
        self._values: np.ndarray | None = None
        self._is_filled = np.zeros(length, bool)

    def put(self, first: int, values: np.ndarray) -> None:
        if self._values is None or self._values.dtype != values.dtype:
            values = values.astype(object) if values.dtype.kind in "OSU" else dtypes.widen(values)
            if self._values is None:
                self._values = np.zeros(len(self._is_filled), values.dtype)
            dtype = np.promote_types(self._values.dtype, values.dtype)
            self._values = self._values.astype(dtype, copy=False)
        self._values[first : first + len(values)] = values
        self._is_filled[first : first + len(values)] = True

    def finish(self) -> np.ndarray:
        values = np.zeros(len(self._is_filled)) if self._values is None else self._values
        if not self._is_filled.all():
            values = values.astype(np.float64) if values.dtype.kind in "biu" else values
            values[~self._is_filled] = None if values.dtype.hasobject else np.nan
        return values
