"""The little of protobuf that is written and read by hand, so that large data is never copied.

The protobuf library copies a bytes field on the way in and on the way out, and takes a fifth of a
second to import. So writing never uses it, and reading does not use it to fetch a chunk.

The first half is the wire format itself. The second is the **carrier**: the `Event` in which most
of our records travel, with the header as its plugin data and the data as its tensor's content.
"""

import functools
import struct

from summarystore._errors import CorruptDataError
from summarystore._format import framing, records
from summarystore._format.framing import Buffer

_VARINT, _LENGTH_DELIMITED = 0, 2
_BYTES = [bytes([number]) for number in range(256)]
_BYTES_OF_FIXED_TYPES = {1: 8, 5: 4}


def varint(value: int) -> bytes:
    """Encode an int64 or a uint64."""
    if 0 <= value <= 0x7F:
        return _BYTES[value]
    return _BYTES[value & 0x7F | 0x80] + _higher_bytes(value >> 7)


@functools.lru_cache(maxsize=4096)
def _higher_bytes(value: int) -> bytes:
    """Encode all but the lowest 7 of 64 bits. Steps that follow each other share those."""
    return varint(value & (1 << 57) - 1)


def field(number: int, content: bytes, following_bytes: int = 0) -> bytes:
    """Encode a length-delimited field, whose last `following_bytes` the caller will append."""
    key = bytes((number << 3 | _LENGTH_DELIMITED,))
    return key + varint(len(content) + following_bytes) + content


def submessage(message: Buffer, *numbers: int) -> memoryview | None:
    """Follow the first length-delimited field of each number, and return a view of the last."""
    view = memoryview(message)
    position, end = 0, len(view)
    for number in numbers:
        key, wanted = None, number << 3 | _LENGTH_DELIMITED
        while key != wanted:
            if position == end:
                return None
            key, start = view[position], position + 1
            if key >= 0x80:
                key, start = _read_varint(view, position)
            if key & 7 == _LENGTH_DELIMITED:
                length, start = _read_varint(view, start)
                position = start + length
            elif key & 7 == _VARINT:
                _, position = _read_varint(view, start)
            elif key & 7 in _BYTES_OF_FIXED_TYPES:
                position = start + _BYTES_OF_FIXED_TYPES[key & 7]
            else:
                raise CorruptDataError("the record is not a protobuf message")
            if position > end:
                raise CorruptDataError("a field runs past the end of the record")
        position, end = start, position
    return view[position:end]


def _read_varint(view: memoryview, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    if position < len(view) and view[position] < 0x80:
        return view[position], position + 1
    value = shift = 0
    for byte in view[position : position + 10]:
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise CorruptDataError("the record holds an unfinished number")


# The numbers of the fields, a line for each message.
FILE_VERSION, SUMMARY, SESSION_LOG = 3, 5, 7  # Event
VALUE = 1  # Summary
TAG, TENSOR, _METADATA = 1, 8, 9  # Summary.Value
_PLUGIN_DATA = 1  # SummaryMetadata
_PLUGIN_NAME, _CONTENT = 1, 2  # PluginData
_TENSOR_SHAPE, TENSOR_CONTENT, STRING_VAL = 2, 4, 8  # TensorProto

WALL_TIME_KEY, STEP_KEY = 0x09, 0x10
_DT_FLOAT, _DT_UINT8 = 1, 4
_DATA_TAG_FIELD = field(TAG, records.DATA_TAG.encode())


def time_field(wall_time: float) -> bytes:
    return struct.pack("<Bd", WALL_TIME_KEY, wall_time)


def stamp(wall_time: float, step: int) -> bytes:
    """Return the fields with which an `Event` starts."""
    return time_field(wall_time) + _BYTES[STEP_KEY] + varint(step)


def metadata(content: bytes, extra: bytes = b"", plugin: str = records.PLUGIN) -> bytes:
    """Return a value's `metadata` field. `extra` holds further fields of `SummaryMetadata`."""
    plugin_data = field(_PLUGIN_NAME, plugin.encode()) + field(_CONTENT, content)
    return field(_METADATA, field(_PLUGIN_DATA, plugin_data) + extra)


@functools.lru_cache(maxsize=4096)
def tensor_start(data_type: int, shape: tuple[int, ...]) -> bytes:
    """Return the fields of a `TensorProto` that come before its elements."""
    dimensions = b"".join(field(2, b"\x08" + varint(length)) for length in shape)
    return bytes((0x08, data_type)) + field(_TENSOR_SHAPE, dimensions)


EMPTY_TENSOR = field(TENSOR, tensor_start(_DT_FLOAT, (0,)))


def header_value(header: bytes, tensor_field: bytes = b"", following_bytes: int = 0) -> bytes:
    """Return the `Summary.Value` field, under the data tag, that holds a header."""
    return field(VALUE, _DATA_TAG_FIELD + metadata(header) + tensor_field, following_bytes)


def carrier(
    wall_time: float,
    step: int,
    header: bytes,
    data: Buffer = b"",
    *,
    tensor: bytes | None = None,
    checksum: int | None = None,
) -> list[Buffer]:
    """Return the framed record that carries a header and its data, which is not copied.

    Args:
        wall_time: The event's time.
        step: The event's step.
        header: What `headers.header` gave.
        data: The tensor's content.
        tensor: The `tensor_start` that describes `data` to other tools. By default they see bytes.
        checksum: The CRC of `data`, if it is known.
    """
    before, after = _around_header(len(header), len(data), tensor)
    start = b"".join((stamp(wall_time, step), before, header, after))
    return framing.frame(start, data, last_checksum=checksum)


@functools.lru_cache(maxsize=4096)
def _around_header(header_bytes: int, data_bytes: int, tensor: bytes | None) -> tuple[bytes, bytes]:
    """Return a carrier's bytes before and after the header, which depend only on its length."""
    after = EMPTY_TENSOR
    if data_bytes:
        tensor = tensor or tensor_start(_DT_UINT8, (data_bytes,))
        after = field(TENSOR, tensor + field(TENSOR_CONTENT, b"", data_bytes), data_bytes)
    summary = field(SUMMARY, header_value(bytes(header_bytes), after, data_bytes), data_bytes)
    return summary[: -header_bytes - len(after)], after


def carried(payload: Buffer) -> tuple[memoryview, memoryview]:
    """Return the header and the data of a carrier, as views into its payload."""
    value = submessage(payload, SUMMARY, VALUE) or b""
    header = submessage(value, _METADATA, _PLUGIN_DATA, _CONTENT)
    tensor = submessage(value, TENSOR)
    if header is None or tensor is None:
        raise CorruptDataError("the record is not one of summarystore's")
    return header, submessage(tensor, TENSOR_CONTENT) or memoryview(b"")
