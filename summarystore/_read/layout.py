"""Where the chunks of one array lie in it, from their headers alone."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError
from summarystore._format import codecs
from summarystore._format.boxes import Shape
from summarystore._format.records import Array, Box
from summarystore._format.tables import ChunkEntry, Tables
from summarystore._read import slicing
from summarystore._read.files import EventFile

_T = TypeVar("_T")


class ChunkRef(NamedTuple):
    file: EventFile
    entry: ChunkEntry

    @property
    def span(self) -> tuple[EventFile, int, int]:
        return self.file, self.entry.offset, self.entry.size


class Placed(NamedTuple):
    ref: ChunkRef
    box: Box
    """With padding left out of its coordinates."""


class _Lazy(Sequence[_T]):
    """A list whose elements are made when they are first asked for. It pickles as a list."""

    def __init__(self, make: Callable[[int], _T], count: int) -> None:
        self._make, self._made = make, list[_T | None]([None]) * count

    def __len__(self) -> int:
        return len(self._made)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        if (made := self._made[index]) is None:
            made = self._made[index] = self._make(index)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class ItemRefs(_Lazy[ChunkRef]):
    """The chunks of a batch that has one for each item, so that one item costs no look at all."""

    def __init__(self, file: EventFile, tables: Tables, rows: np.ndarray, boxes: bytes) -> None:
        super().__init__(lambda item: ChunkRef(file, tables.entry(rows.item(item))), len(rows))
        self._tables, self._rows = tables, rows
        self.is_cropped, self.is_measured = b'"extent":' in boxes, b'"stats":' in boxes

    @classmethod
    def of(cls, file: EventFile, tables: Tables, rows: np.ndarray) -> "ItemRefs | None":
        """None unless these rows of `tables.chunks` are all of such a batch, without padding."""
        chunks = tables.chunks.take(rows)
        size, starts = chunks["count"], chunks["position"]
        if not size[0] or (size != size[0]).any() or (starts != size * np.arange(len(rows))).any():
            return None
        try:
            array = tables.entry(rows.item(0)).array()
        except CorruptDataError:
            return None  # Whoever reads the summary will be told.
        boxes = tables.lines.joined(np.unique(chunks["box"]))
        if not array.batch or array.shape[0] != len(rows) or codecs.PADDING.encode() in boxes:
            return None
        return cls(file, tables, rows, boxes)

    def names(self) -> tuple[str | None, ...] | None:
        found = self._tables.names(self._tables.chunks.take(self._rows))
        if any(each is not None and len(each) != 1 for each in found):
            raise CorruptDataError("a chunk's header has names that do not match its items")
        return tuple([each[0] if each else None for each in found]) if any(found) else None


class Layout:
    """`refs` are in row-major order of their first corners.

    A member is given its `main` array, whose padding it follows: its own may be lost.
    """

    def __init__(self, array: Array, refs: Sequence[ChunkRef], main: "Layout | None") -> None:
        self._batch, self.shape = array.batch, array.shape
        self._padding: list[tuple[int, int]] = []
        self.chunks: Sequence[Placed]
        if isinstance(refs, ItemRefs):
            self.chunks = _Lazy(lambda n: Placed(refs[n], refs[n].entry.box(array)), len(refs))
            self.is_cropped, self._has_a_chunk_each = refs.is_cropped, True
            return
        self.chunks = [Placed(ref, ref.entry.box(array)) for ref in refs]
        self.is_cropped = any(box.extent is not None for _, box in self.chunks)
        if array.batch:
            own = {(b.start[0], b.size[0]) for _, b in self.chunks if b.codec == codecs.PADDING}
            self._padding = main._padding if main else sorted(own)
            if own or self._padding:
                self._leave_out_padding()

    def _leave_out_padding(self) -> None:
        before = list(itertools.accumulate((count for _, count in self._padding), initial=0))
        kept = []
        for ref, box in self.chunks:
            if box.codec != codecs.PADDING:
                first = box.start[0] - before[bisect.bisect_left(self._padding, (box.start[0],))]
                kept.append(Placed(ref, dataclasses.replace(box, start=(first, *box.start[1:]))))
        self.shape, self.chunks = (self.shape[0] - before[-1], *self.shape[1:]), kept

    @cached_property
    def _reach(self) -> tuple[list[int], list[int]]:
        """Along the first axis: where each chunk starts, and how far any up to it extends."""
        ends = itertools.accumulate((box.start[0] + box.size[0] for _, box in self.chunks), max)
        return [box.start[0] for _, box in self.chunks], list(ends)

    def near(self, rows: slicing.Axis | None) -> Sequence[Placed]:
        """The chunks that may touch these positions along the first axis."""
        if rows is None or (len(self.chunks) == 1 and self.chunks[0].box.size == self.shape):
            return self.chunks
        if not len(rows):
            return []
        if self._has_a_chunk_each:
            return self.chunks[rows[0] : rows[-1] + 1]
        starts, ends = self._reach
        first, last = bisect.bisect_right(ends, rows[0]), bisect.bisect_right(starts, rows[-1])
        return self.chunks[first:last]

    @cached_property
    def _has_a_chunk_each(self) -> bool:
        """As a batch of image files has."""
        rows = ((box.start[:1], box.size[:1]) for _, box in self.chunks)
        return bool(self._batch) and all(row == ((n,), (1,)) for n, row in enumerate(rows))

    def of_item(self, item: int) -> Sequence[Placed]:
        return self.near(range(item, item + 1) if self._batch else None)

    def has_item(self, item: int) -> bool:
        """Whether none of the item's chunks is missing."""
        lead = self._batch
        found = sum(math.prod(box.size[lead:]) for _, box in self.of_item(item))
        return found >= math.prod(self.shape[lead:])

    def item_shape(self, item: int) -> Shape | None:
        """None for an item that may have been cropped, and has lost the chunks that would tell."""
        lead = self._batch
        if not self.is_cropped:
            return self.shape[lead:]
        if not self.has_item(item):
            return None
        found = [box for _, box in self.of_item(item)]
        return tuple(
            max((b.start[axis] + b.stored[axis] for b in found if b.stored[axis]), default=0)
            for axis in range(lead, len(self.shape))
        )

    @cached_property
    def common_shape(self) -> Shape:
        """`shape`, with the items' own size if they are cropped and all have the same."""
        lead = self.shape[: self._batch]
        if not self.is_cropped or (first := self.item_shape(0)) is None:
            return self.shape
        alike = all(self.item_shape(item) == first for item in range(math.prod(lead)))
        return (*lead, *first) if alike else self.shape
