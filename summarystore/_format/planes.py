"""Compresses numbers without loss, by splitting their bytes into planes.

Plane `k` holds byte `k` of every element. In a model's weights and activations the exponents take
few values while the mantissas are noise, so one plane shrinks to a third and the others not at all.
Each plane is therefore compressed with zstd by itself, or left as it is.

The data is the stored size of each plane as a uint32, and then the planes. A plane is compressed
exactly if it is stored in fewer bytes than there are elements.
"""

import itertools
import struct

import numpy as np
import zstandard

from summarystore._errors import CorruptDataError
from summarystore._format import dtypes
from summarystore._format.framing import Buffer

# These all but switch off zstd's search for repeats, which finds little in numbers and takes most
# of its time. The gain comes from its entropy coder.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=6, chain_log=6, min_match=7, window_log=17
)
# The exponent of these has 8 bits, which lie across two bytes. Rotating each element left by one
# bit moves the sign out of their way, and gives them a plane of their own.
_ROTATED = "bfloat16", "float32"
_SAMPLE_ELEMENTS = 8192


def compress(elements: np.ndarray) -> Buffer | None:
    """Return the planes of a non-empty vector, or None if they would be no smaller than it is."""
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    # A sample tells which planes are noise. An odd stride keeps it from following one column.
    sample = _split(elements[:: len(elements) // _SAMPLE_ELEMENTS | 1].copy())
    shrinks = [len(compressor.compress(plane.data)) < len(plane) for plane in sample]
    if not any(shrinks):
        return None
    stored: list[Buffer] = []
    for plane, is_worth_it in zip(_split(elements), shrinks, strict=True):
        frame = compressor.compress(plane.data) if is_worth_it else None
        stored.append(frame if frame and len(frame) < len(plane) else plane.data)
    parts: list[Buffer] = [struct.pack(f"<{len(stored)}I", *map(len, stored)), *stored]
    if sum(map(len, parts)) >= elements.nbytes:
        return None
    # Unlike `bytes.join`, this releases the GIL.
    return np.concatenate([np.frombuffer(part, np.uint8) for part in parts]).data


def _split(elements: np.ndarray) -> list[np.ndarray]:
    size = elements.itemsize
    if size not in (2, 4, 8):
        return list(np.ascontiguousarray(elements.view(np.uint8).reshape(-1, size).T))
    # numpy shifts and narrows with vector instructions, but would copy every other byte one by one.
    bits = elements.view(f"<u{size}")
    if dtypes.name_of(elements.dtype) not in _ROTATED:
        return [_byte_at(bits, 8 * place) for place in range(size)]
    lowest = bits.astype(np.uint8)
    lowest += lowest
    lowest |= bits.view(f"<i{size}") < 0
    return [lowest, *[_byte_at(bits, 8 * place - 1) for place in range(1, size)]]


def _byte_at(bits: np.ndarray, first_bit: int) -> np.ndarray:
    return np.right_shift(bits, first_bit, out=np.empty(len(bits), np.uint8), casting="unsafe")


def decompress(data: Buffer, count: int, dtype: np.dtype) -> np.ndarray:
    """Return the vector that `compress` was given. The caller must have bounded `count`.

    Raises:
        CorruptDataError: `data` is not the planes of `count` elements of this dtype.
    """
    view, size = memoryview(data), dtype.itemsize
    lengths = struct.unpack_from(f"<{size}I", view) if len(view) >= 4 * size else ()
    bounds = list(itertools.accumulate(lengths, initial=4 * size))
    if bounds[-1] != len(view) or max(lengths) > count:
        raise CorruptDataError(f"the sizes of the planes do not fit {count} {dtype.name} values")
    out = np.empty((count, size), np.uint8)
    for place, (start, end) in enumerate(itertools.pairwise(bounds)):
        plane = view[start:end] if end - start == count else _inflate(view[start:end], count)
        out[:, place] = np.frombuffer(plane, np.uint8)
    if dtypes.name_of(dtype) in _ROTATED:
        bits = out.view(f"<u{size}")
        signs = bits << 8 * size - 1
        bits >>= 1
        bits |= signs
    return out.reshape(-1).view(dtype)


def _inflate(frame: memoryview, count: int) -> bytes:
    try:
        # zstd allocates the size that a frame claims, and refuses one that decodes to another.
        if (claimed := zstandard.frame_content_size(frame)) != count:
            raise CorruptDataError(f"a compressed plane of {count} bytes claims to hold {claimed}")
        return zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise CorruptDataError(f"a plane does not decompress ({error})") from None
