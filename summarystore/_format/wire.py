"""The little of protobuf's wire format that lets large payloads pass without a copy.

The protobuf library copies a bytes field on the way in and on the way out.
"""

from summarystore._errors import CorruptDataError
from summarystore._format.framing import Buffer

_FIXED_BYTES = {1: 8, 5: 4}


def varint(value: int) -> bytes:
    """Encodes an int64 or a uint64."""
    value &= 0xFFFFFFFFFFFFFFFF
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def field(number: int, content: bytes, following_bytes: int = 0) -> bytes:
    """A length-delimited field whose last `following_bytes` the caller appends."""
    return bytes((number << 3 | 2,)) + varint(len(content) + following_bytes) + content


def submessages(message: Buffer) -> dict[int, memoryview]:
    """The first length-delimited field of each number, as views into `message`."""
    view = memoryview(message)
    found: dict[int, memoryview] = {}
    position = 0
    while position < len(view):
        key, position = _read_varint(view, position)
        wire_type = key & 7
        if wire_type == 0:
            _, position = _read_varint(view, position)
        elif wire_type == 2:
            length, position = _read_varint(view, position)
            found.setdefault(key >> 3, view[position : position + length])
            position += length
        elif wire_type in _FIXED_BYTES:
            position += _FIXED_BYTES[wire_type]
        else:
            raise CorruptDataError("the record is not a protobuf message")
    if position > len(view):
        raise CorruptDataError("a field runs past the end of the record")
    return found


def _read_varint(view: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    for byte in view[position : position + 10]:
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise CorruptDataError("the record holds an unfinished number")
