"""The tables that say what a file holds, and the record that stores them at its end.

A scan fills the same tables from the records' own headers, so readers have one kind of index.
"""

import dataclasses
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from isal import isal_zlib

from summarystore._errors import CorruptDataError
from summarystore._format import boxes, events, framing, png, records
from summarystore._format.framing import Buffer
from summarystore._format.records import Array, Box, Scalar

# `series`, `order`, `array` and `box` are numbers of lines of JSON.
_SHARED = [
    ("offset", "<i8"),
    ("seq", "<i8"),
    ("step", "<i8"),
    ("wall_time", "<f8"),
    ("series", "<u4"),
    ("nonfinite", "u1"),
]
SCALAR_ROW = np.dtype([*_SHARED, ("order", "<u4"), ("bits", "<u8")])
CHUNK_ROW = np.dtype(
    [
        *_SHARED,
        ("size", "<u4"),
        ("array", "<u4"),
        ("box", "<u4"),
        ("group", "<u8"),
        ("position", "<i8"),
        ("count", "<i8"),
        ("total", "<i8"),
    ]
)

MAX_INDEX_BYTES = 256 << 20

_TRAILER = struct.Struct("<Q8s")
_MAGIC = b"SSINDEX1"
_TAIL_BYTES = 16 << 10
_HEAD_BYTES = 512
_PACK_ROWS = 4096


class Lines:
    """Numbered lines in one buffer: a tenth of the memory of a list of them."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self._ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, number: int) -> bytes:
        return self.text[self._ends.item(number - 1) + 1 if number else 0 : self._ends.item(number)]


@dataclasses.dataclass(frozen=True)
class Tables:
    scalars: np.ndarray
    chunks: np.ndarray
    lines: Lines
    notes: Sequence[Mapping[str, Any]]

    def series(self, line: int) -> tuple[str, str, str]:
        """The tag, kind and dtype on a line."""
        return records.parse_series(self.lines[line])


class _Rows:
    """A growing table that packs its rows every so often."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._parts: list[np.ndarray] = []
        self._packed_rows = 0
        self._loose: list[tuple[Any, ...]] = []

    def extend(self, rows: Sequence[tuple[Any, ...]]) -> None:
        self._loose += rows
        if len(self._loose) >= _PACK_ROWS:
            self._pack()

    def extend_packed(self, rows: np.ndarray) -> None:
        self._parts.append(rows)
        self._packed_rows += len(rows)

    def _pack(self) -> None:
        self.extend_packed(np.array(self._loose, self._dtype))
        self._loose.clear()

    @property
    def size_bytes(self) -> int:
        return (self._packed_rows + len(self._loose)) * self._dtype.itemsize

    def to_array(self) -> np.ndarray:
        """All rows so far. They are shared with the caller, so a scanner keeps no second copy."""
        self._pack()
        self._parts = [np.frombuffer(b"".join(part.data for part in self._parts), self._dtype)]
        return self._parts[0]


class TableBuilder:
    """Collects the rows of one file, as it is written or scanned."""

    def __init__(self) -> None:
        self.scalars = _Rows(SCALAR_ROW)
        self.chunks = _Rows(CHUNK_ROW)
        self.notes: list[Mapping[str, Any]] = []
        self._text = bytearray()
        self._line_count = 0
        self._series: dict[tuple[str, str, str], int] = {}
        self._last_array = b"", 0

    @property
    def size_bytes(self) -> int:
        return self.scalars.size_bytes + self.chunks.size_bytes + len(self._text)

    def add_lines(self, *lines: bytes) -> int:
        """Appends lines, and returns the number of the first."""
        self._text += b"\n".join((*lines, b""))
        self._line_count += len(lines)
        return self._line_count - len(lines)

    def series(self, tag: str, kind: str, dtype: str) -> int:
        key = tag, kind, dtype
        if key not in self._series:
            self._series[key] = self.add_lines(records.series_json(*key))
        return self._series[key]

    def has_tag(self, tag: str) -> bool:
        return any(tag == key[0] for key in self._series)

    def add_scalars(
        self,
        offsets: Sequence[int],
        first_seq: int,
        batch: Sequence[Scalar],
        orders: Sequence[bytes],
    ) -> None:
        first_line = self.add_lines(*orders)
        series, finite, number = self.series, math.isfinite, int.from_bytes
        self.scalars.extend(
            [
                (
                    offsets[i],
                    first_seq + i,
                    step,
                    wall_time,
                    series(tag, "scalar", dtype),
                    not finite(value),
                    first_line + i,
                    number(bits, "little"),
                )
                for i, (step, wall_time, _, tag, dtype, bits, value) in enumerate(batch)
            ]
        )

    def add_chunk(self, offset: int, size: int, seq: int, array: Array, box: Box) -> None:
        if self._last_array[0] != array.json:
            self._last_array = array.json, self.add_lines(array.json)
        row = (
            offset,
            seq,
            array.step,
            array.wall_time,
            self.series(array.tag, array.kind, array.dtype),
            box.stats is not None and box.stats.first_nonfinite is not None,
            size,
            self._last_array[1],
            self.add_lines(box.json),
            array.group,
            boxes.flat_position(box.start, array.shape),
            math.prod(box.size),
            math.prod(array.shape),
        )
        self.chunks.extend([row])

    def build(self) -> Tables:
        lines = Lines(bytes(self._text))
        return Tables(self.scalars.to_array(), self.chunks.to_array(), lines, tuple(self.notes))


def order_json(order: tuple[int, ...]) -> bytes:
    return b"[%d]" % order if len(order) == 1 else b"[%b]" % ",".join(map(str, order)).encode()


@dataclasses.dataclass(frozen=True)
class Index:
    """The last record of a finished file."""

    writer: str
    first_seq: int
    seq: int
    offset: int
    """Where the writer put this record. In a spliced file it is elsewhere."""
    closed: bool
    """Whether the writer ended with this file."""
    tables: Tables


def encode(index: Index, wall_time: float) -> list[Buffer]:
    tables = index.tables
    body = b"".join((tables.scalars.tobytes(), tables.chunks.tobytes(), tables.lines.text))
    fields = events.members(
        first_seq=index.first_seq,
        closed=index.closed,
        scalars=len(tables.scalars),
        chunks=len(tables.chunks),
        text_bytes=len(tables.lines.text),
        notes=tables.notes,
    )
    data = isal_zlib.compress(body, 1) + _TRAILER.pack(index.offset, _MAGIC)
    return events.carrier(
        wall_time, 0, events.header(index.writer, index.seq, "index", fields), data
    )


def decode(payload: Buffer) -> Index:
    content, data = events.carried(payload)
    fields = events.parse_header(content)
    try:
        scalars, chunks, text_bytes, first_seq = records.integers(
            [fields[key] for key in ("scalars", "chunks", "text_bytes", "first_seq")]
        )
        chunks_at = scalars * SCALAR_ROW.itemsize
        text_at = chunks_at + chunks * CHUNK_ROW.itemsize
        size = text_at + text_bytes
        if min(scalars, chunks, text_bytes, first_seq) < 0 or size > MAX_INDEX_BYTES:
            raise ValueError("its counts are out of range")
        offset, _ = _TRAILER.unpack(data[-_TRAILER.size :])
        body = isal_zlib.decompressobj().decompress(data[: -_TRAILER.size], size + 1)
        if len(body) != size:
            raise ValueError("its tables do not match its counts")
        tables = Tables(
            np.frombuffer(body[:chunks_at], SCALAR_ROW),
            np.frombuffer(body[chunks_at:text_at], CHUNK_ROW),
            Lines(body[text_at:]),
            tuple(dict(note) for note in fields["notes"]),
        )
        _check_rows(tables, offset)
        return Index(fields["writer"], first_seq, fields["seq"], offset, fields["closed"], tables)
    except (KeyError, TypeError, ValueError, png.INFLATE_ERROR, struct.error) as error:
        raise CorruptDataError(f"the index is malformed ({error!r})") from None


def _check_rows(tables: Tables, end: int) -> None:
    scalars, chunks = tables.scalars, tables.chunks
    numbers = scalars["series"], scalars["order"], chunks["series"], chunks["array"], chunks["box"]
    if any(len(column) and column.max() >= len(tables.lines) for column in numbers):
        raise ValueError("a row names a line that is not there")
    if (scalars["seq"] < 0).any() or (chunks["seq"] < 0).any():
        raise ValueError("a row has a negative number")
    offsets = chunks["offset"]
    if ((offsets < 0) | (offsets > end) | (offsets + chunks["size"] > end)).any():
        raise ValueError("a row lies outside the file")


def find(read: Callable[[int, int], bytes], size: int) -> Index | None:
    """The index of a file, if it ends with one that fits the file. Reads only both ends."""
    tail_at = max(0, size - _TAIL_BYTES)
    tail = read(tail_at, size - tail_at)
    trailer = tail[-_TRAILER.size - framing.FOOTER_BYTES : -framing.FOOTER_BYTES]
    if len(trailer) != _TRAILER.size or not trailer.endswith(_MAGIC):
        return None
    offset, _ = _TRAILER.unpack(trailer)
    if not 0 < size - offset <= MAX_INDEX_BYTES:
        return None
    record = (
        tail[offset - tail_at :] if offset >= tail_at else read(offset, tail_at - offset) + tail
    )
    try:
        index = decode(framing.unframe(record))
    except CorruptDataError:
        return None
    head = read(0, _HEAD_BYTES) if tail_at else tail[:_HEAD_BYTES]
    return index if events.header(index.writer, index.first_seq, "marker") in head else None
