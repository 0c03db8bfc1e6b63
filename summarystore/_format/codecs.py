"""How the elements of a box become a chunk's bytes, and back.

`encode` and `decode` choose by the codec's name. To add a codec, give it a branch in each, and
bound in `check_size` what its data may claim to hold. `compressed` turns a raw chunk into one of
planes where that saves bytes. The PNG and `.npy` writers at the end also make the files of previews
and of extraction.
"""

import io
import itertools
import json
import math
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction

import numpy as np
from isal import isal_zlib

from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._format import boxes, columns, dtypes, planes
from summarystore._format.framing import Buffer
from summarystore._format.records import Chunk

RAW = "raw"
PLANES = "planes"
"""Compressed without loss. It is what format version 3 adds."""
PNG = "png"
JPEG = "jpeg"
STRINGS = "strings"
PADDING = "padding"
"""Marks items of a sharded batch that are not stored, and that readers leave out."""

EXTENSIONS = {PNG: ".png", JPEG: ".jpg"}

MAX_IMAGE_BYTES = 256 << 20
"""An image codec holds a whole item in one record. A larger item is stored raw."""

_WITH_DATA = RAW, PLANES, STRINGS, PNG, JPEG
_DTYPES = {PNG: ("uint8", "uint16"), JPEG: ("uint8",)}
_CHANNELS = {PNG: (1, 2, 3, 4), JPEG: (1, 3)}
_JPEG_QUALITY = 95
# Deflate cannot pass 1032 to 1, and baseline JPEG stays below that too.
_MAX_RATIO = 1100
_MAX_EMPTY_ROWS = 1 << 20
_SHORT_BATCH_ITEMS = 1 << 16
_MIN_COMPRESSED_BYTES = 4 << 10  # A smaller chunk would save about as much as its header takes.


def can_hold(codec: str, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Return whether `codec` is an image codec that can store one item of this shape and dtype."""
    return (
        dtype.name in _DTYPES.get(codec, ())
        and (len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNELS[codec]))
        and 0 < math.prod(shape) * dtype.itemsize <= MAX_IMAGE_BYTES
    )


def encode(codec: str, box: np.ndarray) -> Buffer:
    """Return a chunk's data. For an image codec, `box` is one image of shape HW or HWC."""
    if codec == RAW:
        return dtypes.as_bytes(box)
    if codec == STRINGS:
        return json.dumps(box.reshape(-1).tolist(), separators=(",", ":")).encode()
    if codec == PNG:
        return encode_png(box)
    from PIL import Image

    out = io.BytesIO()
    pixels = box[..., 0] if box.shape[2:] == (1,) else box
    Image.fromarray(np.ascontiguousarray(pixels)).save(out, "JPEG", quality=_JPEG_QUALITY)
    return out.getvalue()


def compressed(chunk: Chunk) -> Chunk:
    """Return a raw chunk as planes if that makes it smaller, and any other chunk as it is.

    Raises:
        CorruptDataError: The chunk's data does not match its box.
    """
    array, box = chunk.array, chunk.box
    is_in_range = _MIN_COMPRESSED_BYTES <= len(chunk.data) <= boxes.CHUNK_BYTES
    # The index has copies of curves, which plots use without decoding them.
    if box.codec != RAW or not is_in_range or array.curves:
        return chunk
    data = planes.compress(elements_of(chunk).reshape(-1))
    # Each item costs a reader work, so it takes a long batch with fewer bytes than items as damage.
    is_long = array.batch and array.shape[0] > _SHORT_BATCH_ITEMS
    if data is None or (is_long and len(data) < box.size[0]):
        return chunk
    return Chunk(array=array, box=box.replace(codec=PLANES), data=data)


def decompressed(chunk: Chunk) -> Chunk:
    """Undo `compressed`, or raise `CorruptDataError`."""
    if chunk.box.codec != PLANES:
        return chunk
    data = dtypes.as_bytes(elements_of(chunk))
    return Chunk(array=chunk.array, box=chunk.box.replace(codec=RAW), data=data)


def elements_of(chunk: Chunk) -> np.ndarray:
    """Decode a chunk whose codec is not one for images."""
    box = chunk.box
    return decode(box.codec, chunk.data, box.stored, dtypes.from_name(chunk.array.dtype))


def check_size(codec: str, shape: tuple[int, ...], dtype: np.dtype, stored_bytes: int) -> None:
    """Refuse a box that `stored_bytes` cannot hold, before anything is allocated for it."""
    claimed = math.prod(shape) * (1 if codec == STRINGS else dtype.itemsize)
    most = stored_bytes
    if codec == PLANES:  # Zeros shrink to almost nothing, so no ratio would be a bound.
        most = boxes.CHUNK_BYTES
    elif codec in EXTENSIONS:
        most = min(stored_bytes * _MAX_RATIO, MAX_IMAGE_BYTES)
    if claimed > most and codec in _WITH_DATA:
        raise CorruptDataError(f"a chunk of {stored_bytes} bytes claims to hold {claimed}")


def check_rows(shape: tuple[int, ...]) -> None:
    """Refuse an empty shape that is too long to walk through, as a kind's export may."""
    if not all(shape) and math.prod(filter(None, shape)) > _MAX_EMPTY_ROWS:
        raise CorruptDataError(f"an array without elements claims the shape {shape}")


def decode(codec: str, data: Buffer, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return the box that `encode` stored. A raw one is a read-only view of `data`.

    Raises:
        CorruptDataError: `data` is not a box of this shape and dtype.
        SummaryStoreError: A later release added the codec.
    """
    if codec not in _WITH_DATA:
        raise SummaryStoreError(f"The codec {codec!r} is unknown here. Upgrade summarystore.")
    check_size(codec, shape, dtype, len(data))
    if (codec == STRINGS) != dtype.hasobject:
        raise CorruptDataError(f"the codec {codec} cannot hold {dtype.name}")
    if codec == STRINGS:
        return _decode_strings(data, shape)
    if not len(data) and not math.prod(shape):
        return np.zeros(shape, dtype)
    if codec == RAW:
        if len(data) != math.prod(shape) * dtype.itemsize:
            raise CorruptDataError(f"{len(data)} bytes are not {dtype.name} of shape {shape}")
        return np.frombuffer(data, np.uint8).view(dtype).reshape(shape)
    if codec == PLANES:
        return planes.decompress(data, math.prod(shape), dtype).reshape(shape)
    if not can_hold(codec, shape, dtype):
        raise CorruptDataError(f"a {codec} image cannot be {dtype.name} of shape {shape}")
    return _decode_png(data, shape, dtype) if codec == PNG else _decode_jpeg(data, shape)


def _decode_strings(data: Buffer, shape: tuple[int, ...]) -> np.ndarray:
    try:
        found = json.loads(bytes(data))
        if type(found) is not list or any(type(each) is not str for each in found):
            raise ValueError("they are no list of strings")
        return np.array(found, object).reshape(shape)
    except (RecursionError, ValueError) as error:
        raise CorruptDataError(f"the data are not strings of shape {shape} ({error})") from None


def _decode_jpeg(data: Buffer, shape: tuple[int, ...]) -> np.ndarray:
    from PIL.JpegImagePlugin import JpegImageFile

    try:
        image = JpegImageFile(io.BytesIO(data))
        if image.size != (shape[1], shape[0]):
            raise ValueError(f"its size is {image.size}")
        return np.asarray(image).reshape(shape)
    except (OSError, SyntaxError, ValueError) as error:
        raise CorruptDataError(f"the JPEG is not an image of shape {shape} ({error})") from None


# Our PNGs use the Up filter on every row, which numpy applies in one operation. That is twenty
# times as fast as Pillow, for a tenth more bytes.
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_UP = 2
_IDAT_BYTES = 1 << 30
_MAX_DELAY = 0xFFFF


def encode_png(image: np.ndarray) -> bytes:
    """Encode a non-empty uint8 or uint16 image of shape HW or HWC."""
    parts = _png_start(image)
    for piece in _png_pixels(image):
        parts += _png_section(b"IDAT", piece)
    return b"".join(parts + _png_section(b"IEND", b""))


def animate_png(frames: Iterable[np.ndarray], count: int, fps: float) -> bytes:
    """Return an animated PNG that loops over `count` frames, of which there must be one."""
    ratio = Fraction(min(fps, 1 / fps)).limit_denominator(_MAX_DELAY).as_integer_ratio()
    delay = ratio if fps > 1 else ratio[::-1]
    parts: list[Buffer] = []
    numbers = (struct.pack(">I", number) for number in itertools.count())
    for position, frame in enumerate(frames):
        if not position:
            parts += _png_start(frame) + _png_section(b"acTL", struct.pack(">II", count, 0))
        control = struct.pack(">II8xHH2x", frame.shape[1], frame.shape[0], *delay)
        parts += _png_section(b"fcTL", next(numbers) + control)
        for piece in _png_pixels(frame):
            parts += (
                _png_section(b"fdAT", next(numbers) + piece)
                if position
                else _png_section(b"IDAT", piece)
            )
    return b"".join(parts + _png_section(b"IEND", b""))


def _png_start(image: np.ndarray) -> list[Buffer]:
    height, width = image.shape[:2]
    channels = image.shape[2] if image.ndim == 3 else 1
    header = struct.pack(">IIBB3x", width, height, 8 * image.itemsize, _COLOUR_TYPES[channels])
    return [_SIGNATURE, *_png_section(b"IHDR", header)]


def _png_pixels(image: np.ndarray) -> list[memoryview]:
    """Filter and deflate the rows, in pieces that each fit one section of the file."""
    height = len(image)
    big_endian = np.ascontiguousarray(image, image.dtype.newbyteorder(">"))
    rows = big_endian.reshape(height, -1).view(np.uint8)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = _UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    deflated = memoryview(isal_zlib.compress(filtered.data, 1))
    return [deflated[first : first + _IDAT_BYTES] for first in range(0, len(deflated), _IDAT_BYTES)]


def _png_section(name: bytes, content: Buffer) -> list[Buffer]:
    crc = isal_zlib.crc32(content, isal_zlib.crc32(name))
    return [struct.pack(">I", len(content)), name, content, struct.pack(">I", crc)]


def _decode_png(data: Buffer, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Decode what `encode_png` made. Pillow would narrow 16-bit colour to 8 bits."""
    row_bytes = 1 + int(np.prod(shape[1:])) * dtype.itemsize
    try:
        inflated = isal_zlib.decompressobj().decompress(_deflated(data), shape[0] * row_bytes + 1)
    except columns.INFLATE_ERROR as error:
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


def stream_npy(
    shape: tuple[int, ...], dtype: np.dtype, pieces: Iterable[np.ndarray]
) -> Iterator[Buffer]:
    """Yield the `.npy` file of the array whose elements `pieces` give in row-major order.

    The dtypes of ml_dtypes are widened, so that plain numpy can load the file.
    """
    header = io.BytesIO()
    descr = np.lib.format.dtype_to_descr(dtypes.widened(dtype))
    np.lib.format.write_array_header_1_0(
        header, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    yield header.getvalue()
    for piece in pieces:
        yield dtypes.as_bytes(dtypes.widen(piece))


def encode_npy(array: np.ndarray) -> bytes:
    return b"".join(stream_npy(array.shape, array.dtype, [array]))
