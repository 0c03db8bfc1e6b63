"""The summaries of one run, as columns: a million of them cost no million objects."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from summarystore._cached import cached_property
from summarystore._format import tables
from summarystore._read import blocks, entries, foreign, grouping, rows
from summarystore._read.body import Body, ScalarBody
from summarystore._read.chunked import ChunkedBody
from summarystore._read.foreign_body import ValueRef
from summarystore._read.indexing import FileIndex
from summarystore._read.layout import ChunkRef, ItemRefs
from summarystore._read.rows import BLOCKS, CHUNKS, REF, SCALARS, Part, Rows
from summarystore._read.summary import Summary
from summarystore._read.vocabulary import Vocabulary

_CHUNK_SERIES = (tables.CHUNK_ROW.names or ()).index("series")
_MANY_CHUNKS = 16


class Catalog:
    """What a run's files held at one refresh. Never changes.

    Given the `previous` one, only the steps that have new rows are gone through again.

    Attributes:
        entries: A row for each summary, by step and then order of writing.
        all_entries: The same, with what is held back or has lost its main array.
        chunks: Where the entries of arrays point.
        blocks: A row for each block of statistics.
    """

    def __init__(
        self,
        run: str,
        files: Sequence[FileIndex],
        previous: "Catalog | None" = None,
        *,
        hide_incomplete: bool = False,
    ) -> None:
        self.run, self.files, self.hides_incomplete = run, files, hide_incomplete
        self.words = Vocabulary()
        self.all_entries, self.chunks = np.zeros(0, entries.ENTRY), np.zeros(0, REF)
        self.blocks = np.zeros(0, blocks.BLOCK)
        self._add(self._inherit(previous) if previous else {})
        shown = self.words.member_of[self.all_entries["series"]] == 0
        if hide_incomplete:
            shown &= self.all_entries["complete"]
        self.entries = self.all_entries if shown.all() else self.all_entries.compress(shown)

    def _inherit(self, previous: "Catalog") -> dict[int, FileIndex]:
        """Takes over what `previous` has, if all its files are still there and have only grown."""
        numbers = {each.file.name: number for number, each in enumerate(self.files)}
        moved = [numbers.get(each.file.name, -1) for each in previous.files]
        seen = dict(zip(moved, previous.files, strict=True))
        if -1 in seen or not all(_continues(self.files[n], old) for n, old in seen.items()):
            return {}
        self.words = previous.words.fork()
        inherited = [previous.all_entries, previous.chunks, previous.blocks]
        if moved != list(range(len(moved))):
            inherited = [table.copy() for table in inherited]
            for table in inherited:
                table["file"] = np.array(moved)[table["file"]]
        self.all_entries, self.chunks, self.blocks = inherited
        return seen

    def _add(self, seen: dict[int, FileIndex]) -> None:
        new: tuple[list[Part], ...] = [], [], []
        for number, each in enumerate(self.files):
            old = seen.get(number)
            if old is None or old.tables is not each.tables:
                for table, now in enumerate(each.tables.rows):
                    if len(now) > (before := len(old.tables.rows[table]) if old else 0):
                        new[table].append((number, slice(before, len(now))))
        if new[BLOCKS]:
            added = blocks.describe(Rows(self.files, BLOCKS, new[BLOCKS]), self.words)
            self.blocks = np.concatenate([self.blocks, added])
        for step, scalars, chunks in rows.by_steps(self.files, new[SCALARS], new[CHUNKS]):
            self._join_from(step, scalars, chunks)

    def _join_from(self, step: int, scalars: list[Part], chunks: list[Part]) -> None:
        """A summary and a call lie within one step, so earlier steps stand as they are."""
        kept, again = np.split(self.all_entries, [self.all_entries["step"].searchsorted(step)])
        kept_chunks = len(self.chunks) - int(again["chunks"].sum())
        scalars = sorted([*rows.parts_of(again[again["chunks"] == 0]), *scalars], key=_file)
        chunks = sorted([*rows.parts_of(self.chunks[kept_chunks:]), *chunks], key=_file)
        of_files = Rows(self.files, SCALARS, scalars), Rows(self.files, CHUNKS, chunks)
        self.words = self.words.fork()  # Without the columns of an earlier batch.
        joined, refs = entries.join(self.files, *of_files, self.words)
        joined["row"][joined["chunks"] > 0] += kept_chunks
        self.all_entries = grouping.joined([kept, joined]) if len(kept) else joined
        self.chunks = grouping.joined([self.chunks[:kept_chunks], refs])

    @cached_property
    def statistics(self) -> blocks.BlockIndex:
        return blocks.BlockIndex(self.blocks, self.words)

    @cached_property
    def used_series(self) -> list[int]:
        is_used = np.zeros(len(self.words.series), bool)
        is_used[self.entries["series"]] = True
        return np.flatnonzero(is_used).tolist()

    @cached_property
    def tags(self) -> frozenset[str]:
        stored = (self.words.series.values[number].tag for number in self.used_series)
        return frozenset(itertools.chain(stored, *self.words.tag_lists.values))

    @cached_property
    def _by_tag(self) -> tuple[np.ndarray, np.ndarray]:
        tags = self.words.tag_of[self.entries["series"]]
        bounds = np.append(0, np.cumsum(np.bincount(tags, minlength=len(self.words.tags))))
        return grouping.order_by(tags).astype(np.int32), bounds

    def of_tags(self, tags: np.ndarray | None) -> np.ndarray:
        """The numbers of the entries that have these tags, in order."""
        if tags is None:
            return np.arange(len(self.entries), dtype=np.int32)
        order, bounds = self._by_tag
        if len(tags) == 1:
            return order[bounds[tags[0]] : bounds[tags[0] + 1]]
        return np.sort(order[grouping.ranges(bounds[tags], bounds[tags + 1] - bounds[tags])])

    def chunks_of(self, chosen: np.ndarray) -> np.ndarray:
        """The chunks of these entries, one entry's after another's."""
        return self.chunks[grouping.ranges(chosen["row"], chosen["chunks"])]

    def columns(self, chosen: np.ndarray, *names: str) -> list[np.ndarray]:
        """Columns of the tables, from the first row of each of these entries."""
        is_array = chosen["chunks"] > 0
        of_scalars = chosen.compress(~is_array) if is_array.any() else chosen
        scalars = Rows.at(self.files, SCALARS, of_scalars)
        arrays = Rows.at(self.files, CHUNKS, self.chunks[chosen["row"][is_array]])
        found = [np.zeros(len(chosen), tables.SCALAR_ROW[name]) for name in names]
        for name, column in zip(names, found, strict=True):
            column[~is_array] = scalars[name]
            if name in (tables.CHUNK_ROW.names or ()):
                column[is_array] = arrays[name]
        return found

    def are_intact(self, numbers: np.ndarray) -> np.ndarray:
        """Whether each entry's call is whole, and no read has found damage in it."""
        intact, damaged = self.entries["intact"][numbers], set()
        for each in self.files:
            if offsets := [loss.start or 0 for loss in tuple(each.file.noticed)]:
                found = each.tables.chunks[np.isin(each.tables.chunks["offset"], offsets)]
                damaged.update(found["call"].tolist())
        if damaged:
            (calls,) = self.columns(self.entries.take(numbers), "call")
            intact &= ~np.isin(calls, np.array(list(damaged), np.uint64))
        return intact

    def summary(self, number: int) -> Summary:
        entry: Any = self.entries.item(number)
        step, series, context, file, row, chunks, complete, *_ = entry
        tag, kind, dtype, *_ = self.words.series.values[series]
        indexed = self.files[file]
        refs = self.chunks[row : row + chunks]
        stored = (
            indexed.tables.chunks.item(refs.item(0)[1])
            if chunks
            else indexed.tables.scalars.item(row)
        )
        offset, _, seq, _, slot, _, wall_time, clock, call_id, order, *_ = stored
        call = self.words.contexts.values[context].call(call_id, step, wall_time, clock, order)
        if seq == tables.FOREIGN:  # Each of their events is a call.
            call = call._replace(id=int(call.job, 16) ^ offset, count=1)
        body: Body
        if not chunks:
            body = ScalarBody(dtype, stored[-1])
        elif seq == tables.FOREIGN:
            values = [self._value_ref(*ref) for ref in refs.tolist()]
            body = foreign.body(step, (tag, kind, dtype), values, complete)
        else:
            body = self._chunked(series, refs, complete)
        place = tables.place(offset, slot)
        return Summary(self.run, tag, step, wall_time, kind, indexed.file.name, place, body, call)

    def _chunked(self, series: int, refs: np.ndarray, complete: bool) -> ChunkedBody:
        described = self.words.series.values[series]
        arrays: dict[str, list[ChunkRef]] = {name: [] for name in ("", *described.members)}
        items = self._item_refs(refs) if complete and len(refs) >= _MANY_CHUNKS else None
        for file, row in (refs[len(items) :] if items else refs).tolist():
            indexed, member = self.files[file], ""
            if described.members:
                line = indexed.tables.chunks.item(row)[_CHUNK_SERIES]
                member = indexed.tables.series(line).member
            arrays.get(member, []).append(ChunkRef(indexed.file, indexed.tables.entry(row)))
        main = arrays.pop("")
        return ChunkedBody(items or main, complete, arrays)

    def _item_refs(self, refs: np.ndarray) -> ItemRefs | None:
        """Of the main array, whose chunks come first."""
        indexed = self.files[refs["file"][0]]
        if (refs["file"] != refs["file"][0]).any():
            return None
        series = indexed.tables.chunks["series"][refs["row"]]
        return ItemRefs.of(indexed.file, indexed.tables, refs["row"][series == series[0]])

    def _value_ref(self, file: int, row: int) -> ValueRef:
        indexed = self.files[file]
        offset, size, slot, line = indexed.tables.chunks[["offset", "size", "slot", "array"]][row]
        described = indexed.tables.lines[int(line)]
        return ValueRef(indexed.file, int(offset), int(size), int(slot), described)


def _file(part: Part) -> int:
    return part[0]


def _continues(now: FileIndex, old: FileIndex) -> bool:
    """Whether the tables of `now` start with those of `old`."""
    return now.tables is old.tables or (now.scanner is not None and now.scanner is old.scanner)
