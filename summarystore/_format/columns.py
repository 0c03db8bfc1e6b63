"""Stores tables of numbers in few bytes, for the index and for blocks of statistics.

Each field becomes its difference from the row before, which for steps, offsets and ids is nearly
constant. The bytes are then sorted by their place in the row, so that deflate sees long runs.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from isal import isal_zlib

from summarystore._format.framing import Buffer

MAX_BYTES = 256 << 20
"""What the tables and text of one record may inflate to."""

INFLATE_ERROR: type[Exception] = isal_zlib.error  # type: ignore[assignment]

_MAX_RATIO = 1032  # Deflate's own limit.
_CACHED_ROWS = 4096
# These hold measured values, which do not resemble those of the row before.
_AS_THEY_ARE = frozenset({"bits", "values"})


def _unsigned(rows: np.ndarray, name: str) -> np.ndarray:
    return rows[name].view(f"<u{rows.dtype[name].base.itemsize}")


def _planes(rows: np.ndarray) -> bytes:
    """Return byte 0 of every row, then byte 1, and so on. Most such planes hardly vary."""
    planes, names = np.empty((rows.dtype.itemsize, len(rows)), np.uint8), rows.dtype.names or ()
    for part in _cached_parts(len(rows)):
        coded = rows[part].copy()
        since_last = rows[max(0, part.start - 1) : part.stop]
        for name in names:
            if name == "clock":
                _unsigned(coded, name)[:] -= _unsigned(rows[part], "wall_time")
            elif name not in _AS_THEY_ARE and len(since_last) > 1:
                column = _unsigned(since_last, name)
                _unsigned(coded, name)[1 - len(column) :] -= column[:-1]
        planes[:, part] = coded.view(np.uint8).reshape(len(coded), -1).T
    return planes.tobytes()


def _rows(stream: "Inflater", count: int, dtype: np.dtype) -> np.ndarray:
    """Undo `_planes`."""
    rows = np.empty(count, dtype)
    if not count:
        return rows
    planes = np.frombuffer(stream.read(rows.nbytes), np.uint8).reshape(-1, count)
    octets = rows.view(np.uint8).reshape(count, -1)
    columns = {name: _unsigned(rows, name) for name in dtype.names or ()}
    for part in _cached_parts(count):
        octets[part] = planes[:, part].T
        since_last = slice(max(0, part.start - 1), part.stop)
        for name, column in columns.items():
            if name == "clock":
                column[part] += columns["wall_time"][part]
            elif name not in _AS_THEY_ARE and count > 1:
                column[since_last] = np.add.accumulate(column[since_last], dtype=column.dtype)
    return rows


def _cached_parts(count: int) -> Iterator[slice]:
    """Cut rows into parts that stay in the processor's cache while each field is gone through."""
    return (slice(first, first + _CACHED_ROWS) for first in range(0, count, _CACHED_ROWS))


def as_rows(dtype: np.dtype, count: int, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a table of those of the columns that `dtype` has. Its other fields are zero."""
    rows = np.zeros(count, dtype)
    pairs = [(rows[name], columns[name]) for name in dtype.names or () if name in columns]
    for part in _cached_parts(count):
        for field, column in pairs:
            field[part] = column[part]
    return rows


def pack(tables: Sequence[np.ndarray], text: bytes) -> tuple[list[int], bytes]:
    """Return the length of each table and of the text, and their data."""
    data = isal_zlib.compress(b"".join([*map(_planes, tables), text]), 1)
    return [*map(len, tables), len(text)], data


def unpack(
    dtypes: Sequence[np.dtype], lengths: Sequence[int], data: Buffer
) -> tuple[list[np.ndarray], bytes]:
    """Undo `pack`, or raise ValueError. Impossible lengths are refused before any allocation."""
    counted = list(zip(lengths[:-1], dtypes, strict=True))
    stream = Inflater(data, [*[count * dtype.itemsize for count, dtype in counted], lengths[-1]])
    return [_rows(stream, count, dtype) for count, dtype in counted], stream.read(lengths[-1])


class Inflater:
    """Reads a zlib stream that claims to hold parts of these sizes. Raises ValueError."""

    def __init__(self, data: Buffer, sizes: Sequence[int]) -> None:
        self._left = sum(sizes)
        if min(sizes) < 0 or self._left > min(MAX_BYTES, _MAX_RATIO * len(data)):
            raise ValueError("its counts are out of range")
        self._data, self._stream = data, isal_zlib.decompressobj()

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        self._left -= size
        try:
            # A byte more than the last part shows whether the stream ends with it.
            piece = self._stream.decompress(self._data, size + (not self._left))
        except INFLATE_ERROR as error:
            raise ValueError(f"its tables do not inflate: {error}") from None
        self._data = self._stream.unconsumed_tail
        if len(piece) != size:
            raise ValueError("its tables do not match its counts")
        return piece
