"""Reads an array of ours from its chunks."""

import contextlib
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError
from summarystore._format import boxes, codecs, dtypes, npy, stats
from summarystore._format.boxes import Shape
from summarystore._format.framing import Buffer
from summarystore._format.records import Array, Source
from summarystore._format.stats import Measures, Stats
from summarystore._kinds import registry
from summarystore._read import slicing
from summarystore._read.body import Body
from summarystore._read.files import EventFile
from summarystore._read.layout import ChunkRef, ItemRefs, Layout, Placed
from summarystore._read.loss import INCOMPLETE, Loss, error_for

_BLOCK_BYTES = 64 << 20
_MAX_LOST_ITEMS = 1 << 20
_MAX_LOST_BYTES = 1 << 30


class ChunkedBody(Body):
    """Parses its headers on first use. `members` has the chunks of the summary's other arrays."""

    def __init__(
        self,
        refs: Sequence[ChunkRef],
        complete: bool,
        members: Mapping[str, Sequence[ChunkRef]],
        main: Layout | None = None,
    ) -> None:
        self._refs, self.complete, self._main = refs, complete, main
        self.members, self._member_refs = tuple(members), members
        self._member_bodies: dict[str, ChunkedBody] = {}

    @cached_property
    def _array(self) -> Array:
        return self._refs[0].entry.array()

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._array, self._refs, self._main)

    @property
    def _is_text(self) -> bool:
        return self._array.dtype == dtypes.TEXT

    @property
    def _element(self) -> np.dtype:
        return dtypes.from_name(self._array.dtype)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return np.dtype(str) if self._is_text else self._element

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return () if self._is_text else self._layout.common_shape

    @property
    def attrs(self) -> Mapping[str, Any]:  # type: ignore[override]
        if (source := self.source) is None:
            return self._array.attrs
        return {**self._array.attrs, "source_shape": [*source.shape], "source_dtype": source.dtype}

    @property
    def source(self) -> Source | None:  # type: ignore[override]
        return self._array.source

    @property
    def batch(self) -> bool:  # type: ignore[override]
        return self._array.batch

    @cached_property
    def names(self) -> tuple[str | None, ...] | None:
        if isinstance(self._refs, ItemRefs):
            return self._refs.names()
        shape, chunks = self._layout.shape, self._layout.chunks
        if all(box.names is None for _, box in chunks):
            return None
        if self.batch and shape[0] > _MAX_LOST_ITEMS + sum(ref.entry.size for ref in self._refs):
            raise self._damaged(self._refs[0], CorruptDataError(f"it claims {shape[0]} items"))
        names: list[str | None] = [None] * (shape[0] if self.batch else 1)
        for _, box in chunks:
            first = box.start[0] if self.batch else 0
            names[first : first + len(box.names or ())] = box.names or ()
        return tuple(names)

    @cached_property
    def measures(self) -> tuple[Measures | None, int]:
        chunks, measured = self._layout.chunks, self._array.measured
        parts = [(b.stats, b.start, math.prod(measured(b.stored))) for _, b in chunks if b.stats]
        count = sum(math.prod(measured(box.stored)) for _, box in chunks)
        if len(parts) == 1 and not any(parts[0][1]):
            return parts[0][0], count
        return stats.merge_measures(parts) if parts else None, count

    @property
    def stats(self) -> Stats | None:  # type: ignore[override]
        if isinstance(self._refs, ItemRefs) and not self._refs.is_measured:
            return None
        return (found := self.measures[0]) and found.stats

    def member(self, name: str) -> Body:
        if name not in self._member_bodies:
            if not (refs := self._member_refs[name]):
                raise self._missing()
            self._member_bodies[name] = ChunkedBody(refs, self.complete, {}, self._layout)
        return self._member_bodies[name]

    def item_shape(self, item: int) -> Shape:
        if self._is_text:
            return ()
        shape = self._layout.item_shape(item)
        return self._layout.shape[self.batch :] if shape is None else shape

    def read(self, index: Any) -> Any:
        if self._is_text:
            return registry.decode_text(self._read(...))
        return self._read(index)

    def _read(self, index: Any) -> np.ndarray:
        axes, rest = slicing.plan(index, self._shape_under(index))
        wanted, hits = tuple(map(len, axes)), self._hits(axes)
        covered = sum(math.prod(s.stop - s.start for s in target) for _, (target, _) in hits)
        if covered != math.prod(wanted):
            raise self._missing()
        for chunk, _ in hits:
            self._check_size(chunk)
        out = np.zeros(wanted, self._element)
        for chunk, (target, source) in hits:
            out[target] = slicing.take(self._decode(chunk), source)
        return out[rest]

    def read_intact(self, index: Any) -> tuple[Any, np.ndarray]:
        if self._is_text:
            return super().read_intact(index)
        axes, rest = slicing.plan(index, self._shape_under(index))
        wanted, pieces = tuple(map(len, axes)), []
        for chunk, (target, source) in self._hits(axes):
            with contextlib.suppress(CorruptDataError):
                pieces.append((target, slicing.take(self._decode(chunk), source)))
        lost = math.prod(wanted) - sum(piece.size for _, piece in pieces)
        if lost * self._element.itemsize > _MAX_LOST_BYTES:
            raise self._missing()
        out, intact = np.zeros(wanted, self._element), np.zeros(wanted, bool)
        for target, piece in pieces:
            out[target], intact[target] = piece, True
        return out[rest], intact[rest]

    def _shape_under(self, index: Any) -> Shape:
        """The array's shape, with the own size of the items that `index` picks."""
        layout = self._layout
        if not layout.is_cropped or layout.common_shape != layout.shape or not self.batch:
            return layout.common_shape
        items = slicing.first_axis(index, layout.shape)
        shapes = {self.item_shape(item) for item in items}
        if len(shapes) > 1:
            raise ValueError(
                f"The items of {self._array.tag!r} at step {self._array.call.step} differ in size, "
                f"from {min(shapes)} to {max(shapes)}, so they are no one array. Read them one at "
                "a time, with read(i)."
            )
        return (layout.shape[0], *shapes.pop()) if shapes else layout.shape

    def _hits(self, axes: list[slicing.Axis]) -> list[tuple[Placed, Any]]:
        return [
            (chunk, found)
            for chunk in self._layout.near(axes[0] if axes else None)
            if (found := slicing.overlap(axes, chunk.box.start, chunk.box.stored))
        ]

    def _missing(self) -> CorruptDataError:
        file, array = self._refs[0].file, self._array
        return error_for(
            Loss(file.run, file.name, None, None, INCOMPLETE, array.tag, array.call.step)
        )

    def _damaged(self, ref: ChunkRef, error: CorruptDataError) -> CorruptDataError:
        return ref.file.damaged(*ref.span[1:], str(error), self._array.tag, self._array.call.step)

    def _check_size(self, chunk: Placed) -> None:
        ref, box = chunk
        try:
            codecs.check_size(box.codec, box.stored, self._element, ref.entry.size)
        except CorruptDataError as error:
            raise self._damaged(ref, error) from None

    def _fetch(self, ref: ChunkRef) -> Buffer:
        try:
            return fetch(ref)
        except CorruptDataError as error:
            raise self._damaged(ref, error) from None

    def _decode(self, chunk: Placed) -> np.ndarray:
        ref, box = chunk
        data = self._fetch(ref)
        shape = box.stored[self.batch and box.codec in codecs.EXTENSIONS :]
        try:
            if math.prod(shape) != math.prod(box.stored):
                raise CorruptDataError("an image chunk claims several items")
            return codecs.decode(box.codec, data, shape, self._element).reshape(box.stored)
        except CorruptDataError as error:
            raise self._damaged(ref, error) from None

    def _stored_file(self, item: int) -> Placed | None:
        """The chunk whose bytes already are the item's ordinary file."""
        chunks = self._layout.of_item(item)
        if len(chunks) == 1 and chunks[0].box.codec in codecs.EXTENSIONS:
            return chunks[0] if all(chunks[0].box.stored) else None
        return None

    def files(self, item: int) -> tuple[str, ...]:
        if chunk := self._stored_file(item):
            return (codecs.EXTENSIONS[chunk.box.codec],)
        shape = self.item_shape(item)
        with self._blaming_the_header():
            return registry.extensions(self._array.kind, shape, self._element, self.attrs)

    def stream(self, item: int, extension: str) -> Iterator[Buffer]:
        if extension == ".npy":
            yield from npy.stream(self._stored_shape(item), self._element, self.blocks(item))
        elif chunk := self._stored_file(item):
            yield self._fetch(chunk.ref)
        elif registry.is_verbatim(self._array.kind):
            yield from map(dtypes.as_bytes, self.blocks(item))  # It may not fit in memory.
        else:
            try:
                codecs.check_rows(self.item_shape(item))
            except CorruptDataError as error:
                raise self._damaged(self._refs[0], error) from None
            kind, index = self._array.kind, item if self.batch else ...
            names = [name for name in registry.exported_arrays(kind) if name in self.members]
            array, others = self._read(index), {n: self.member(n).read(index) for n in names}
            with self._blaming_the_header():
                data = registry.export(kind, extension, array, self.attrs, **others)
            yield data

    @contextlib.contextmanager
    def _blaming_the_header(self) -> Iterator[None]:
        """A kind checks its shape and attributes as they are written, and trusts them after."""
        try:
            yield
        except (ArithmeticError, LookupError, TypeError, ValueError, struct.error) as error:
            reason = f"the header does not describe a value of its kind ({error!r:.200})"
            raise self._damaged(self._refs[0], CorruptDataError(reason)) from error

    def _stored_shape(self, item: int) -> Shape:
        return self._layout.shape if self._is_text else self.item_shape(item)

    def blocks(self, item: int) -> Iterator[np.ndarray]:
        shape, chunks = self._stored_shape(item), self._layout.of_item(item)
        if not self._layout.has_item(item):
            raise self._missing()
        if not self.batch and all(_is_one_stretch(box.stored, shape) for _, box in chunks):
            yield from map(self._decode, chunks)
            return
        # A false shape must fail here, before it is cut into more blocks than memory can list.
        for chunk in chunks:
            self._check_size(chunk)
        lead = (item,) if self.batch else ()
        for start, size in boxes.split(shape, self._element.itemsize, _BLOCK_BYTES):
            yield self._read((*lead, *boxes.slices(start, size)))

    def spans(self, item: int) -> list[tuple[EventFile, int, int]]:
        return [ref.span for ref, _ in self._layout.of_item(item)]

    def intact_pieces(self) -> Iterator[tuple[Shape, np.ndarray]]:
        for chunk in self._layout.chunks:
            with contextlib.suppress(CorruptDataError):
                yield chunk.box.start, self._decode(chunk)


def fetch(ref: ChunkRef) -> Buffer:
    """A chunk's data: the index's copy, or else the record's once its checksum holds."""
    file, entry = ref
    data = entry.inline()
    return entry.data(file.payload(entry.offset, entry.size)) if data is None else data


def _is_one_stretch(size: Shape, shape: Shape) -> bool:
    """Whether a box of this size is contiguous in the row-major array."""
    axis = next((number for number, length in enumerate(size) if length != 1), len(size))
    return size[axis + 1 :] == shape[axis + 1 :]
