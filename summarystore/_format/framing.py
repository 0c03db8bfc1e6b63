"""The frame around every record: a length, a payload, and a checksum of each."""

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


def _mask(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def masked_crc(data: Buffer) -> int:
    """The checksum as event files store it."""
    return _mask(crc32c(data))


def frame_header(payload_bytes: int) -> bytes:
    length = _LENGTH.pack(payload_bytes)
    return length + _CRC.pack(masked_crc(length))


def frame_footer(payload: Buffer) -> bytes:
    return _CRC.pack(_mask(crc32c(payload)))


def frame_footers(payloads: Sequence[bytes]) -> list[bytes]:
    """The footer of each of many short payloads, masked all at once."""
    crcs = np.fromiter(map(crc32c, payloads), np.uint32, len(payloads))
    masked = (crcs >> 15 | crcs << 17) + np.uint32(0xA282EAD8)
    return masked.astype("<u4").view("V4").tolist()


def frame(*parts: Buffer) -> list[Buffer]:
    """Frames the payload that `parts` make up, without copying them."""
    crc = 0
    for part in parts:
        crc = crc32c(part, crc)
    return [frame_header(sum(map(len, parts))), *parts, _CRC.pack(_mask(crc))]


def unframe(record: Buffer) -> memoryview:
    """The payload of exactly one framed record, once both checksums hold."""
    view = memoryview(record)
    payload = view[HEADER_BYTES:-FOOTER_BYTES]
    if view[:HEADER_BYTES] != frame_header(len(payload)):
        raise CorruptDataError("the record's length is damaged, or the record is cut short")
    if view[-FOOTER_BYTES:] != frame_footer(payload):
        raise CorruptDataError("the record fails its checksum")
    return payload


def payload_of(record: Buffer) -> memoryview:
    """The payload of a record whose size is known, once its own checksum holds.

    The header adds nothing here, and salvage keeps records whose header alone is damaged.
    """
    view = memoryview(record)
    payload = view[HEADER_BYTES:-FOOTER_BYTES]
    if view[-FOOTER_BYTES:] != frame_footer(payload):
        raise CorruptDataError("the record fails its checksum")
    return payload
