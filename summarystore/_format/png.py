"""PNG with the Up filter on every row: twenty times Pillow's speed, in a tenth more bytes."""

import itertools
import struct
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from isal import isal_zlib

from summarystore._errors import CorruptDataError
from summarystore._format.framing import Buffer

INFLATE_ERROR: type[Exception] = isal_zlib.error  # type: ignore[assignment]

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_UP = 2
_IDAT_BYTES = 1 << 30
_MAX_DELAY = 0xFFFF


def encode(image: np.ndarray) -> bytes:
    """Encodes a non-empty uint8 or uint16 image of shape HW or HWC."""
    parts = _start(image)
    for piece in _compress(image):
        parts += _section(b"IDAT", piece)
    return b"".join(parts + _section(b"IEND", b""))


def animate(frames: Iterable[np.ndarray], count: int, fps: float) -> bytes:
    """An animated PNG that loops over `count` frames, one at least, each fit for `encode`."""
    ratio = Fraction(min(fps, 1 / fps)).limit_denominator(_MAX_DELAY).as_integer_ratio()
    delay = ratio if fps > 1 else ratio[::-1]
    parts: list[Buffer] = []
    numbers = (struct.pack(">I", number) for number in itertools.count())
    for position, frame in enumerate(frames):
        if not position:
            parts += _start(frame) + _section(b"acTL", struct.pack(">II", count, 0))
        control = struct.pack(">II8xHH2x", frame.shape[1], frame.shape[0], *delay)
        parts += _section(b"fcTL", next(numbers) + control)
        for piece in _compress(frame):
            parts += (
                _section(b"fdAT", next(numbers) + piece) if position else _section(b"IDAT", piece)
            )
    return b"".join(parts + _section(b"IEND", b""))


def _start(image: np.ndarray) -> list[Buffer]:
    height, width = image.shape[:2]
    channels = image.shape[2] if image.ndim == 3 else 1
    header = struct.pack(">IIBB3x", width, height, 8 * image.itemsize, _COLOUR_TYPES[channels])
    return [_SIGNATURE, *_section(b"IHDR", header)]


def _compress(image: np.ndarray) -> list[memoryview]:
    height = len(image)
    big_endian = np.ascontiguousarray(image, image.dtype.newbyteorder(">"))
    rows = big_endian.reshape(height, -1).view(np.uint8)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = _UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    deflated = memoryview(isal_zlib.compress(filtered.data, 1))
    return [deflated[first : first + _IDAT_BYTES] for first in range(0, len(deflated), _IDAT_BYTES)]


def _section(name: bytes, content: Buffer) -> list[Buffer]:
    crc = isal_zlib.crc32(content, isal_zlib.crc32(name))
    return [struct.pack(">I", len(content)), name, content, struct.pack(">I", crc)]


def decode(data: Buffer, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Decodes what `encode` made of an image of this shape. Pillow would narrow 16-bit colour."""
    row_bytes = 1 + int(np.prod(shape[1:])) * dtype.itemsize
    try:
        inflated = isal_zlib.decompressobj().decompress(_deflated(data), shape[0] * row_bytes + 1)
    except INFLATE_ERROR as error:
        raise CorruptDataError(f"the PNG does not inflate ({error})") from None
    if len(inflated) != shape[0] * row_bytes:
        raise CorruptDataError(f"the PNG does not hold an image of shape {shape}")
    filtered = np.frombuffer(inflated, np.uint8).reshape(shape[0], row_bytes)
    if (filtered[:, 0] != _UP).any():
        raise CorruptDataError("the PNG uses a filter other than Up")
    rows = np.add.accumulate(filtered[:, 1:], axis=0, dtype=np.uint8)
    return rows.view(dtype.newbyteorder(">")).astype(dtype, copy=False).reshape(shape)


def _deflated(data: Buffer) -> bytes:
    view, position, parts = memoryview(data), len(_SIGNATURE), []
    while position + 12 <= len(view):
        length, name = struct.unpack_from(">I4s", view, position)
        if name == b"IDAT":
            parts.append(view[position + 8 : position + 8 + length])
        position += 12 + length
    return b"".join(parts)
