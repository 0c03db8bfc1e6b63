"""Cuts an array into tasks that each make a few records, and can run side by side."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from summarystore._errors import warn
from summarystore._format import boxes, codecs, dtypes, events, framing
from summarystore._format.boxes import Shape
from summarystore._format.records import Array, Box, Chunk, StockCopy
from summarystore._format.stats import Measures
from summarystore._kinds import Kind, Preview

_IMAGE_TASK_BYTES = 1 << 20
_CHECKSUM_BYTES = 1 << 20  # Below this, joining two checksums saves too little.

Records = list[Chunk | StockCopy]


class Task(NamedTuple):
    run: Callable[[], Records]
    size_bytes: int


def items(
    data: np.ndarray, batch: bool, extents: np.ndarray | None, first: int, count: int
) -> list[np.ndarray]:
    """Read-only views of some items, each cropped to its extent."""
    found = [data[i, ...] for i in range(len(data))[first : first + count]] if batch else [data]
    if extents is not None:
        lengths = (extents[first : first + count] if batch else extents[None]).tolist()
        corners = [tuple(slice(max(0, int(n))) for n in each) for each in lengths]
        found = [item[corner] for item, corner in zip(found, corners, strict=True)]
    return [np.broadcast_to(item, item.shape) for item in found]


def stock_copies(array: Array, previews: Iterable[Preview]) -> Records:
    values = [
        events.stock_value(p.tag or array.tag, p.plugin, p.content, p.tensor) for p in previews
    ]
    return [StockCopy(array.call, array.tag, array.kind, value) for value in values]


@dataclasses.dataclass
class Cutter:
    array: Array
    data: np.ndarray
    #: Where `data` starts in the array.
    origin: Shape
    #: Each item's name, or None for padding.
    labels: Sequence[str | None] | None
    #: Each item's true lengths along its first axes.
    extents: np.ndarray | None
    codec: str
    #: Takes a box's elements, and where they start in `data`.
    measure: Callable[[np.ndarray, Shape], Measures | None] | None = None
    #: The kind whose preview the first items get, and the summary's other arrays.
    shown: type[Kind] | None = None
    members: Sequence["Cutter"] = ()

    def tasks(self) -> Iterator[Task]:
        batch, shown = self.array.batch, self.shown is not None
        item_shape = self.data.shape[batch:]
        item_bytes = math.prod(item_shape) * self.data.itemsize
        is_whole = self.codec != codecs.RAW and item_shape == self.array.shape[batch:]
        are_images = is_whole and codecs.can_hold(self.codec, item_shape, self.data.dtype)
        for is_padding, first, count in self._stretches():
            if is_padding:
                yield Task(functools.partial(self._padding, first, count), 0)
            elif are_images and count:
                stride, end = max(1, _IMAGE_TASK_BYTES // item_bytes), first + count
                while first < end:
                    count = min(max(stride, self._previewed * shown), end - first)
                    run = functools.partial(self._images, first, count, shown)
                    yield Task(run, count * item_bytes)
                    first, shown = first + count, False
            else:
                for start, size in self._boxes(first, count):
                    size_bytes = math.prod(size) * self.data.itemsize
                    yield Task(functools.partial(self._raw, start, size), size_bytes)
                if shown:
                    size_bytes = item_bytes * min(count, self._previewed)
                    yield Task(functools.partial(self._previews, first, count, []), size_bytes)
                shown = False

    @property
    def _previewed(self) -> int:
        return (self.shown and self.shown.preview_items) or (
            len(self.data) if self.array.batch else 1
        )

    def _stretches(self) -> Iterator[tuple[bool, int, int]]:
        """Stretches of items: whether they are padding, the first, and how many."""
        if not self.labels:
            yield False, 0, len(self.data) if self.array.batch else 1
            return
        first = 0
        for is_padding, stretch in itertools.groupby(self.labels, lambda name: name is None):
            count = len(list(stretch))
            yield is_padding, first, count
            first += count

    def _boxes(self, first: int, count: int) -> Iterator[tuple[Shape, Shape]]:
        if not self.array.batch:
            yield from boxes.split(self.data.shape, self.data.itemsize)
            return
        # A cropped box never spans two items.
        alone = self.extents is not None and count
        for item, length in (
            [(i, 1) for i in range(first, first + count)] if alone else [(first, count)]
        ):
            for start, size in boxes.split((length, *self.data.shape[1:]), self.data.itemsize):
                yield (start[0] + item, *start[1:]), size

    def _raw(self, start: Shape, size: Shape) -> Records:
        batch, data = self.array.batch, self.data
        if self.extents is not None and all(size[:batch]):
            (item,) = self._items(start[0] if batch else 0, 1)
            part = item[boxes.slices(start[batch:], size[batch:])][(None,) * batch]
        else:
            part = data if size == data.shape else data[boxes.slices(start, size)]
        part = dtypes.packed(part)
        codec = self.codec if self.codec == codecs.STRINGS else codecs.RAW
        measured = self.measure(part, start) if self.measure else None
        box = self._box(start, size, codec, part.shape, measured)
        encoded = codecs.encode(codec, part)
        checksum = framing.checksum(encoded) if len(encoded) >= _CHECKSUM_BYTES else None
        return [Chunk(self.array, box, encoded, checksum)]

    def _images(self, first: int, count: int, shown: bool) -> Records:
        records: Records = []
        files = []
        for number, item in enumerate(self._items(first, count), first):
            start, size = self._item_box(number, 1)
            if not item.size:
                records += self._raw(start, size)
                continue
            files.append(bytes(codecs.encode(self.codec, item)))
            box = self._box(start, size, self.codec, size[: self.array.batch] + item.shape)
            records.append(Chunk(self.array, box, files[-1]))
        return (
            records + self._previews(first, count, files * (len(files) == count))
            if shown
            else records
        )

    def _padding(self, first: int, count: int) -> Records:
        start, size = self._item_box(first, count)
        return [Chunk(self.array, Box(self._in_array(start), size, codecs.PADDING), b"")]

    def _previews(self, first: int, count: int, files: Sequence[bytes]) -> Records:
        assert self.shown is not None
        array, count, more = self.array, min(count, self._previewed), {}
        if self.shown.preview_arrays:
            more["arrays"] = {m.array.member: m._items(first, count) for m in self.members}
        try:
            found = self.shown.preview(
                self._items(first, count), array.attrs, files[:count], **more
            )
            return stock_copies(array, found)
        except (Exception, SystemExit) as error:  # An outside kind's fault must not cost the data.
            warn(f"{array.tag!r} is stored, but the {array.kind} preview failed: {error!r}")
            return []

    def _items(self, first: int, count: int) -> list[np.ndarray]:
        return items(self.data, self.array.batch, self.extents, first, count)

    def _item_box(self, first: int, count: int) -> tuple[Shape, Shape]:
        if not self.array.batch:
            return (0,) * self.data.ndim, self.data.shape
        return (first, *[0] * (self.data.ndim - 1)), (count, *self.data.shape[1:])

    def _in_array(self, start: Shape) -> Shape:
        return tuple([a + b for a, b in zip(self.origin, start, strict=True)])

    def _box(
        self, start: Shape, size: Shape, codec: str, stored: Shape, measured: Measures | None = None
    ) -> Box:
        names = None
        if self.labels is not None and not self.array.member:
            mine = self.labels[start[0] : start[0] + size[0]] if self.array.batch else self.labels
            names = tuple(filter(None, mine))
        extent = None if stored == size else stored
        return Box(self._in_array(start), size, codec, names, measured, extent)
