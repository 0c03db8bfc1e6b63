"""Reads an array of ours from its chunks.

A writer cuts each array into boxes, and stores each box as one record: a chunk. A read finds the
chunks that its numpy index overlaps (`ChunkMap.overlapping`), fetches them (`fetch`) and
decodes them into the result (`ChunkedBody._decode`). Damage to a chunk therefore costs only the
reads that touch it. Headers may come from anyone, so each size is checked before it is allocated.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
import math
import operator
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError
from summarystore._format import boxes, codecs, dtypes, stats
from summarystore._format.boxes import Shape
from summarystore._format.framing import Buffer
from summarystore._format.records import Array, Box, Source
from summarystore._format.stats import Measures, Stats
from summarystore._format.tables import ChunkRow
from summarystore._kinds import registry
from summarystore._read import slicing
from summarystore._read.body import Body
from summarystore._read.file_index import FileIndex
from summarystore._read.files import EventFile
from summarystore._read.losses import INCOMPLETE, error_for

_BLOCK_BYTES = 64 << 20
# A header can claim any shape. These bound what is made up for parts that are not there.
_MAX_MISSING_ITEMS = 1 << 20
_MAX_MISSING_BYTES = 1 << 30


class ChunkedBody(Body):
    """An array that is stored in chunks. Its headers are parsed when they are first needed.

    Args:
        chunks: The array's chunks, in row-major order of their first corners.
        complete: Whether no chunk of the summary is missing.
        members: The chunks of each of the summary's other arrays.
        main: For one of those other arrays, the map of the main one.
    """

    def __init__(
        self,
        chunks: Sequence[StoredChunk],
        *,
        complete: bool,
        members: Mapping[str, Sequence[StoredChunk]],
        main: ChunkMap | None = None,
    ) -> None:
        self._chunks, self.complete, self._main = chunks, complete, main
        self.members, self._member_chunks = tuple(members), members
        self._member_bodies: dict[str, ChunkedBody] = {}

    @classmethod
    def of(
        cls,
        chunks: Iterable[tuple[FileIndex, list[int]]],
        members: Sequence[str],
        *,
        complete: bool,
    ) -> ChunkedBody:
        """Return the body of the summary whose `chunks` are these rows of these files' tables."""
        arrays: dict[str, list[StoredChunk]] = {name: [] for name in ("", *members)}
        for indexed, rows in chunks:
            found = indexed.tables.chunks.take(rows)
            series, positions, box_lines = (
                found[name].tolist() for name in ("series", "position", "box")
            )
            member_of = {line: indexed.tables.series(line).member for line in set(series)}
            for row, line, position, box in zip(rows, series, positions, box_lines, strict=True):
                if member_of[line] in arrays:  # Only the main array can declare a member.
                    arrays[member_of[line]].append(StoredChunk(indexed, row, position, box))
        return cls(arrays.pop(""), complete=complete, members=arrays)

    def read(self, index: Any) -> Any:
        if self._is_text:
            return registry.decode_text(self._read(...))
        return self._read(index)

    def _read(self, index: Any) -> np.ndarray:
        axes, final_index = slicing.plan(index, self._shape_for(index))
        shape, overlaps = tuple(map(len, axes)), self._map.overlapping(axes)
        if sum(overlap.size for overlap in overlaps) != math.prod(shape):
            raise self._missing()
        for overlap in overlaps:
            self._check_size(overlap.chunk)
        out = np.zeros(shape, self._element)
        for overlap in overlaps:
            out[overlap.target] = overlap.take(self._decode(overlap.chunk))
        return out[final_index]

    def _decode(self, chunk: StoredChunk) -> np.ndarray:
        box = chunk.box
        # An image file holds one item, without the batch's axis.
        shape = box.stored[1:] if self.batch and box.codec in codecs.EXTENSIONS else box.stored
        with self._reporting_damage(chunk):
            data = fetch(chunk.file, chunk.row)
            if math.prod(shape) != math.prod(box.stored):
                raise CorruptDataError("an image chunk claims several items")
            return codecs.decode(box.codec, data, shape, self._element).reshape(box.stored)

    def _check_size(self, chunk: StoredChunk) -> None:
        """Refuse a box that claims more elements than its record could hold."""
        with self._reporting_damage(chunk):
            codecs.check_size(chunk.box.codec, chunk.box.stored, self._element, chunk.row.size)

    def read_intact(self, index: Any) -> tuple[Any, np.ndarray]:
        if self._is_text:
            return super().read_intact(index)
        axes, final_index = slicing.plan(index, self._shape_for(index))
        shape, pieces = tuple(map(len, axes)), []
        for overlap in self._map.overlapping(axes):
            with contextlib.suppress(CorruptDataError):
                pieces.append((overlap.target, overlap.take(self._decode(overlap.chunk))))
        missing = math.prod(shape) - sum(piece.size for _, piece in pieces)
        if missing * self._element.itemsize > _MAX_MISSING_BYTES:
            raise self._missing()
        out, intact = np.zeros(shape, self._element), np.zeros(shape, bool)
        for target, piece in pieces:
            out[target], intact[target] = piece, True
        return out[final_index], intact[final_index]

    def _shape_for(self, index: Any) -> Shape:
        """The array's shape, with the own size of the items that `index` picks."""
        padded = self._map.shape
        if not (self.batch and self._map.is_cropped) or self._map.common_shape != padded:
            return self._map.common_shape
        shapes = {self.item_shape(item) for item in slicing.first_axis(index, padded)}
        if len(shapes) > 1:
            tag, step = self._header.tag, self._header.call.step
            raise ValueError(
                f"The items of {tag!r} at step {step} differ in size, from {min(shapes)} to "
                f"{max(shapes)}, so they are no one array. Read them one at a time, with read(i)."
            )
        return (padded[0], *shapes.pop()) if shapes else padded

    # What the headers say.

    @cached_property
    def _header(self) -> Array:
        return self._chunks[0].row.header()

    @cached_property
    def _map(self) -> ChunkMap:
        return ChunkMap(self._header, self._chunks, self._main)

    @property
    def _is_text(self) -> bool:
        return self._header.dtype == dtypes.TEXT

    @property
    def _element(self) -> np.dtype:
        """The dtype in the chunks, which for text is bytes."""
        return dtypes.from_name(self._header.dtype)

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(str) if self._is_text else self._element

    @cached_property
    def shape(self) -> Shape:
        return () if self._is_text else self._map.common_shape

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        if (source := self.source) is None:
            return self._header.attrs
        return {**self._header.attrs, "source_shape": [*source.shape], "source_dtype": source.dtype}

    @cached_property
    def source(self) -> Source | None:
        return self._header.source

    @cached_property
    def batch(self) -> bool:
        return self._header.batch

    @cached_property
    def names(self) -> tuple[str | None, ...] | None:
        if self._main or not (named := self._map.named_items()):
            return None
        count = self._map.shape[0] if self.batch else 1
        if count > _MAX_MISSING_ITEMS and count > sum(chunk.row.size for chunk in self._chunks):
            raise self._damaged(self._chunks[0], f"it claims {count} items")
        return tuple(map(named.get, range(count)))

    @cached_property
    def measures(self) -> tuple[Measures | None, int]:
        found = [chunk.box for chunk in self._map.everything()]
        counts = [math.prod(self._header.measured(box.stored)) for box in found]
        parts = [(b.stats, b.start, n) for b, n in zip(found, counts, strict=True) if b.stats]
        if len(parts) == 1 and not any(parts[0][1]):
            return parts[0][0], sum(counts)  # Merging could round the mean.
        return stats.merge_measures(parts) if parts else None, sum(counts)

    @cached_property
    def stats(self) -> Stats | None:
        measures = self.measures[0] if self._map.is_measured else None
        return None if measures is None else measures.stats

    def member(self, name: str) -> Body:
        if name not in self._member_bodies:
            if not (chunks := self._member_chunks[name]):
                raise self._missing()
            body = ChunkedBody(chunks, complete=self.complete, members={}, main=self._map)
            self._member_bodies[name] = body
        return self._member_bodies[name]

    def item_shape(self, item: int) -> Shape:
        return () if self._is_text else self._stored_shape(item)

    def _stored_shape(self, item: int) -> Shape:
        shape = self._map.item_shape(item)
        return self._map.shape[self.batch :] if shape is None else shape

    # Items as files.

    def files(self, item: int) -> tuple[str, ...]:
        if chunk := self._stored_file(item):
            return (codecs.EXTENSIONS[chunk.box.codec],)
        shape = self.item_shape(item)
        with self._reporting_a_false_header():
            return registry.extensions(self._header.kind, shape, self._element, self.attrs)

    def stream(self, item: int, extension: str) -> Iterator[Buffer]:
        kind = self._header.kind
        if extension == ".npy":
            yield from codecs.stream_npy(self._stored_shape(item), self._element, self.blocks(item))
        elif chunk := self._stored_file(item):
            with self._reporting_damage(chunk):
                data = fetch(chunk.file, chunk.row)
            yield data
        elif registry.is_verbatim(kind):
            yield from map(dtypes.as_bytes, self.blocks(item))  # It may not fit in memory.
        else:
            with self._reporting_damage(self._chunks[0]):
                codecs.check_rows(self.item_shape(item))
            index = item if self.batch else ...
            names = [name for name in registry.exported_arrays(kind) if name in self.members]
            array, others = self._read(index), {n: self.member(n).read(index) for n in names}
            with self._reporting_a_false_header():
                data = registry.export(kind, extension, array, self.attrs, **others)
            yield data

    def _stored_file(self, item: int) -> StoredChunk | None:
        """The chunk whose bytes already are the item's ordinary file."""
        chunks = self._map.of_item(item)
        if len(chunks) == 1 and chunks[0].box.codec in codecs.EXTENSIONS:
            return chunks[0] if all(chunks[0].box.stored) else None
        return None

    def blocks(self, item: int) -> Iterator[np.ndarray]:
        shape, chunks = self._stored_shape(item), self._map.of_item(item)
        if not self._map.has_item(item):
            raise self._missing()
        if not self.batch and all(_is_contiguous(chunk.box.stored, shape) for chunk in chunks):
            yield from map(self._decode, chunks)
            return
        # A false shape must fail here, before it is cut into more blocks than memory can list.
        for chunk in chunks:
            self._check_size(chunk)
        lead = (item,) if self.batch else ()
        for start, size in boxes.split(shape, self._element.itemsize, _BLOCK_BYTES):
            yield self._read((*lead, *boxes.slices(start, size)))

    def spans(self, item: int) -> list[tuple[EventFile, int, int]]:
        return [(c.file, c.row.offset, c.row.size) for c in self._map.of_item(item)]

    def uncompressed_bytes(self, item: int) -> int:
        return sum(
            math.prod(chunk.box.stored) * self._element.itemsize
            if chunk.box.codec == codecs.PLANES
            else chunk.row.size
            for chunk in self._map.of_item(item)
        )

    def intact_pieces(self) -> Iterator[tuple[Shape, np.ndarray]]:
        for chunk in self._map.everything():
            with contextlib.suppress(CorruptDataError):
                yield chunk.box.start, self._decode(chunk)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves the files' tables behind, so the names are taken from them first."""
        with contextlib.suppress(CorruptDataError):
            return vars(self) | {"names": self.names}
        return vars(self)

    # Errors.

    def _missing(self) -> CorruptDataError:
        file, tag, step = self._chunks[0].file, self._header.tag, self._header.call.step
        return error_for(file.loss(INCOMPLETE, tag=tag, step=step))

    def _damaged(self, chunk: StoredChunk, reason: str) -> CorruptDataError:
        row, array = chunk.row, self._header
        return chunk.file.damaged(row.offset, row.size, reason, array.tag, array.call.step)

    @contextlib.contextmanager
    def _reporting_damage(self, chunk: StoredChunk) -> Iterator[None]:
        """Add to a `CorruptDataError` where the damage is, and note it for `Reader.losses`."""
        try:
            yield
        except CorruptDataError as error:
            raise self._damaged(chunk, str(error)) from None

    @contextlib.contextmanager
    def _reporting_a_false_header(self) -> Iterator[None]:
        """A kind checks its shape and attributes as they are written, and trusts them after."""
        try:
            yield
        except (ArithmeticError, LookupError, TypeError, ValueError, struct.error) as error:
            reason = f"the header does not describe a value of its kind ({error!r:.200})"
            raise self._damaged(self._chunks[0], reason) from error


class ChunkMap:
    """Knows where the chunks of one array lie in it, from their headers alone.

    A batch of images has a chunk for each item, and a data loader wants just one of them. So
    chunks with identical headers share one parse for their sizes, and the rest waits until needed.

    A batch may have padding: items that the writer was told to skip. The map leaves them out of
    `shape` and of the chunks' coordinates. A member follows the padding of its `main` array,
    because its own chunks of padding may be missing.

    Attributes:
        is_cropped: Whether some items are smaller than the batch's shape.
        is_measured: Whether some chunks have statistics.
    """

    def __init__(self, array: Array, chunks: Sequence[StoredChunk], main: ChunkMap | None) -> None:
        self._header, self._batch = array, array.batch
        samples = {chunk.header_key: chunk for chunk in chunks}
        box_of = {key: chunk.row.box(array) for key, chunk in samples.items()}
        self.is_cropped = any(box.extent is not None for box in box_of.values())
        self.is_measured = any(box.stats is not None for box in box_of.values())

        # Each chunk's start and length along the first axis. A 0-d array counts as one position.
        stride = math.prod(length or 1 for length in array.shape[1:])
        length_of = {key: box.size[0] if box.size else 1 for key, box in box_of.items()}
        pads = {key for key, box in box_of.items() if array.batch and box.codec == codecs.PADDING}
        self._chunks = [chunk for chunk in chunks if chunk.header_key not in pads]
        self._starts = [chunk.position // stride for chunk in self._chunks]
        self._lengths = [length_of[chunk.header_key] for chunk in self._chunks]

        self.shape = array.shape
        self._padding: list[tuple[int, int]] = []  # The first item and the count of each stretch.
        if main and array.batch:
            self._padding = main._padding
        elif pads:
            own = (chunk for chunk in chunks if chunk.header_key in pads)
            self._padding = sorted({(c.position // stride, length_of[c.header_key]) for c in own})
        if self._padding:
            self._leave_out_padding()
        else:  # The samples' boxes need no moving, and so no second parsing.
            for key, chunk in samples.items():
                chunk.box = box_of[key]

        # Shards may be cut differently, which puts the ends out of order. Their running maximum is
        # sorted, and so can be bisected.
        ends = map(operator.add, self._starts, self._lengths)
        self._reach = list(itertools.accumulate(ends, max))

    def _leave_out_padding(self) -> None:
        before = list(itertools.accumulate((count for _, count in self._padding), initial=0))
        self.shape = (self.shape[0] - before[-1], *self.shape[1:])
        self._starts = [n - before[bisect.bisect(self._padding, (n,))] for n in self._starts]

    def overlapping(self, axes: list[slicing.Axis]) -> list[Overlap]:
        """Return the chunks that hold some of these positions, and which part of each does."""
        near = self._near(axes[0]) if axes else self.everything()
        return [overlap for chunk in near if (overlap := Overlap.of(chunk, axes))]

    def everything(self) -> list[StoredChunk]:
        """Return all the chunks that hold data."""
        return self._placed(0, len(self._chunks))

    def of_item(self, item: int) -> list[StoredChunk]:
        """Return the chunks of one item, which is the whole array unless that is a batch."""
        return self._near(range(item, item + 1)) if self._batch else self.everything()

    def _near(self, rows: slicing.Axis) -> list[StoredChunk]:
        """The chunks that may touch these positions along the first axis."""
        if not len(rows):
            return []
        first = bisect.bisect_right(self._reach, rows[0])
        return self._placed(first, bisect.bisect_right(self._starts, rows[-1]))

    def _placed(self, first: int, end: int) -> list[StoredChunk]:
        """These chunks, each with its `box` parsed and moved past the padding."""
        chunks = self._chunks[first:end]
        for chunk, start in zip(chunks, self._starts[first:end], strict=True):
            if not hasattr(chunk, "box"):
                box = chunk.row.box(self._header)
                chunk.box = box.replace(start=(start, *box.start[1:])) if self._padding else box
        return chunks

    def named_items(self) -> dict[int, str]:
        """Return the names that the chunks give their items, by the item's position."""
        found: dict[int, str] = {}
        for n, names in enumerate(StoredChunk.names_of(self._chunks)):
            if names is not None:
                first, count = (self._starts[n], self._lengths[n]) if self._batch else (0, 1)
                if len(names) != count:
                    raise CorruptDataError("a chunk's header has names that do not match its items")
                found.update(enumerate(names, first))
        return found

    def has_item(self, item: int) -> bool:
        """Return whether none of the item's chunks is missing."""
        found = sum(math.prod(chunk.box.size[self._batch :]) for chunk in self.of_item(item))
        return found >= math.prod(self.shape[self._batch :])

    def item_shape(self, item: int) -> Shape | None:
        """Return an item's own shape, or None if the chunks that would tell are missing."""
        if not self.is_cropped:
            return self.shape[self._batch :]
        if not self.has_item(item):
            return None
        found = [chunk.box for chunk in self.of_item(item)]
        return tuple(
            max((b.start[axis] + b.stored[axis] for b in found if b.stored[axis]), default=0)
            for axis in range(self._batch, len(self.shape))
        )

    @cached_property
    def common_shape(self) -> Shape:
        """`shape`, with the items' own size if they are cropped and all have the same."""
        lead = self.shape[: self._batch]
        if not self.is_cropped or (first := self.item_shape(0)) is None:
            return self.shape
        are_alike = all(self.item_shape(item) == first for item in range(math.prod(lead)))
        return (*lead, *first) if are_alike else self.shape


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Overlap:
    """The part of one chunk that a read wants: `source` within it, and `target` in the result."""

    chunk: StoredChunk
    source: list[slice | np.ndarray]
    target: tuple[slice, ...]

    @classmethod
    def of(cls, chunk: StoredChunk, axes: list[slicing.Axis]) -> Overlap | None:
        """Return the chunk's share of the wanted positions, or None if it has none."""
        target: list[slice] = []
        source: list[slice | np.ndarray] = []
        for axis, first, length in zip(axes, chunk.box.start, chunk.box.stored, strict=True):
            low, high = bisect.bisect_left(axis, first), bisect.bisect_left(axis, first + length)
            if low == high:
                return None
            target.append(slice(low, high))
            inside = axis[low:high]
            if isinstance(inside, range):
                source.append(slice(inside[0] - first, inside[-1] - first + 1, inside.step))
            else:
                source.append(inside - first)
        return cls(chunk=chunk, source=source, target=tuple(target))

    @property
    def size(self) -> int:
        return math.prod(axis.stop - axis.start for axis in self.target)

    def take(self, decoded: np.ndarray) -> np.ndarray:
        """Return the wanted elements of the decoded chunk, taking one axis at a time."""
        for axis, positions in enumerate(self.source):
            decoded = decoded[(*[slice(None)] * axis, positions)]
        return decoded


class StoredChunk:
    """One row of a file's table of chunks.

    Attributes:
        position: The row-major position of its first element in the array.
        header_key: Equal for chunks whose headers differ only in their positions and names.
        box: The part of the array that it holds. `ChunkMap` sets this before it gives a chunk out.
    """

    __slots__ = ("_number", "_row", "_tables", "box", "file", "header_key", "position")
    box: Box

    def __init__(self, indexed: FileIndex, row: int, position: int, box_line: int) -> None:
        self.file, self._tables, self._number = indexed.file, indexed.tables, row
        self.position, self.header_key = position, (id(indexed.tables.lines), box_line)
        self._row: ChunkRow | None = None

    @property
    def row(self) -> ChunkRow:
        if self._row is None:
            self._row = self._tables.chunk_row(self._number)
        return self._row

    @staticmethod
    def names_of(chunks: Sequence[StoredChunk]) -> Iterator[list[str] | None]:
        """Yield the names in each chunk. Those of a file are parsed in one go."""
        for tables, group in itertools.groupby(chunks, lambda chunk: chunk._tables):
            if tables is None:  # They could not be parsed when the summary was pickled.
                raise CorruptDataError("a chunk's header has malformed names")
            yield from tables.names(tables.chunks.take([chunk._number for chunk in group]))

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A pickled summary takes its own rows along, and leaves the rest of the tables behind."""
        slots = {name: getattr(self, name) for name in self.__slots__ if hasattr(self, name)}
        return None, {**slots, "_row": self.row, "_tables": None}


def fetch(file: EventFile, row: ChunkRow) -> Buffer:
    """Return a chunk's data: the copy in the file's own index if there is one, or the record's.

    That index has copies only of numbers that are plotted as curves, and of members with up to 64
    bytes an item. For any other chunk, this is where a read reaches storage. The record's checksum
    is checked, and so is that it is the chunk that the index promised. Within `files.expecting`,
    neighbouring records share one request.
    """
    data = row.inline()
    return row.checked_data(file.payload(row.offset, row.size)) if data is None else data


def _is_contiguous(size: Shape, shape: Shape) -> bool:
    """Whether a box of this size is one unbroken stretch of the row-major array."""
    axis = next((number for number, length in enumerate(size) if length != 1), len(size))
    return size[axis + 1 :] == shape[axis + 1 :]
