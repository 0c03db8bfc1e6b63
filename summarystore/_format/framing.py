"""The frame around every record of an event file: a length, a payload, and a CRC-32C of each."""

import functools
import itertools
import struct
from collections.abc import Sequence

import numpy as np
from crc32c import crc32c

from summarystore._errors import CorruptDataError

Buffer = bytes | bytearray | memoryview

HEADER_BYTES = 12
FOOTER_BYTES = 4

_LENGTH = struct.Struct("<Q")
_CRC = struct.Struct("<I")
_MASK_DELTA = 0xA282EAD8
_POLYNOMIAL = 0x82F63B78  # The highest bit is the constant term.


def mask(crc: int) -> int:
    """Return a checksum as event files store it."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def masks(crcs: np.ndarray) -> np.ndarray:
    """Apply `mask` to an array of uint32."""
    return (crcs >> 15 | crcs << 17) + np.uint32(_MASK_DELTA)


def unmask(masked: int) -> int:
    rotated = (masked - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated << 15 | rotated >> 17) & 0xFFFFFFFF


@functools.lru_cache(maxsize=4096)
def frame_header(payload_bytes: int) -> bytes:
    length = _LENGTH.pack(payload_bytes)
    return length + _CRC.pack(mask(crc32c(length)))


def frame_footer(payload: Buffer) -> bytes:
    return _CRC.pack(mask(crc32c(payload)))


def frame_each(payloads: Sequence[bytes]) -> bytes:
    """Frame many small payloads, and return them as one."""
    footers = masks(np.fromiter(map(crc32c, payloads), "<u4")).view("V4").tolist()
    headers = map(frame_header, map(len, payloads))
    return b"".join(itertools.chain.from_iterable(zip(headers, payloads, footers, strict=True)))


def checksum(data: Buffer) -> int:
    return crc32c(data)


def frame(*parts: Buffer, last_checksum: int | None = None) -> list[Buffer]:
    """Frame the payload that `parts` make up, without copying them.

    Given `last_checksum`, the last part is not read at all. So a pool of threads can do that for
    large chunks, before the one thread that appends records knows their headers.
    """
    crc = 0
    for part in parts if last_checksum is None else parts[:-1]:
        crc = crc32c(part, crc)
    if last_checksum is not None:
        # A CRC is linear: appending n bits multiplies it by x**n, and adds their own CRC.
        crc = _product(crc, _power_of_x(8 * len(parts[-1]))) ^ last_checksum
    return [frame_header(sum(map(len, parts))), *parts, _CRC.pack(mask(crc))]


def _product(a: int, b: int) -> int:
    """Multiply two polynomials over GF(2), modulo that of the checksum."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product


@functools.lru_cache(maxsize=4096)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return 1 << 31 - exponent
    return _product(_power_of_x(exponent // 2), _power_of_x(exponent - exponent // 2))


def unframe(record: Buffer) -> memoryview:
    """Return the payload of exactly one framed record, once both checksums hold."""
    view = memoryview(record)
    if view[:HEADER_BYTES] != frame_header(len(view[HEADER_BYTES:-FOOTER_BYTES])):
        raise CorruptDataError("the record's length is damaged, or the record is cut short")
    return payload_of(view)


def payload_of(record: Buffer) -> memoryview:
    """Return the payload of a record whose size is known, once its own checksum holds.

    The header adds nothing here, and salvage keeps records whose header alone is damaged.
    """
    view = memoryview(record)
    payload = view[HEADER_BYTES:-FOOTER_BYTES]
    if view[-FOOTER_BYTES:] != frame_footer(payload):
        raise CorruptDataError("the record fails its checksum")
    return payload
