"""What the bytes in and around damage say about where records start and whose they are."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, types_pb2

Peek = Callable[[int, int], bytes]

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_EVENT_SUMMARY, _SUMMARY_VALUE, _VALUE_TENSOR, _TENSOR_DTYPE = 5, 1, 8, 1
_BYTE_DTYPES = (types_pb2.DT_STRING, types_pb2.DT_UINT8, types_pb2.DT_INT8)
_MEDIA_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")
_MAX_FIELDS = 4096


@dataclass(frozen=True)
class Field:
    """One protobuf field, whose value lies from `start` to `end`."""

    number: int
    wire_type: int
    start: int
    end: int


def _varint(data: bytes, position: int) -> tuple[int, int] | None:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    return None


def fields(peek: Peek, start: int, end: int) -> Iterator[Field]:
    """Walks fields that start before `end`, and stops at the first thing that cannot be one."""
    for _ in range(_MAX_FIELDS):
        head = peek(start, 12) if start < end else b""
        key = _varint(head, 0)
        # No message in an event has a field number above 18.
        if key is None or not 1 <= key[0] >> 3 <= 18:
            return
        wire_type, first = key[0] & 7, key[1]
        if wire_type in (_FIXED64, _FIXED32):
            last = first + (8 if wire_type == _FIXED64 else 4)
        elif wire_type in (_VARINT, _BYTES) and (number := _varint(head, first)):
            last = number[1]
            if wire_type == _BYTES:
                first, last = last, last + number[0]
        else:
            return
        yield Field(key[0] >> 3, wire_type, start + first, start + last)
        start += last


def event_ends(peek: Peek, start: int, size: int) -> Iterator[int]:
    """Yields the offsets at which an event that begins at `start` could end."""
    previous = 0
    for field in fields(peek, start, size):
        expected = {1: _FIXED64, 2: _VARINT}.get(field.number, _BYTES)
        if not previous < field.number <= 10 or field.wire_type != expected:
            return
        previous = field.number
        yield field.end


def is_payload_tail(peek: Peek, start: int, end: int) -> bool:
    """Whether these bytes look like the end of a record: whole fields, then a checksum."""
    if end - start == 4:
        # Two zero bytes make it the start of a header, where a file was torn.
        return peek(start + 2, 2) != b"\0\0"
    return any(field.end == end - 4 for field in fields(peek, start, end - 4))


def opens_bytes_field(peek: Peek, offset: int, least_bytes: int) -> bool:
    """Whether the bytes before `offset` announce a field that holds `least_bytes` or more."""
    before = peek(max(0, offset - 6), min(offset, 6))
    for key in range(len(before) - 1):
        # Plugin content; tensor content, image, audio or graph; a string tensor's element.
        length = _varint(before, key + 1) if before[key] in b"\x12\x22\x42" else None
        if length and length[1] == len(before) and length[0] >= least_bytes:
            return True
    return False


@dataclass(frozen=True)
class Container:
    """The innermost field of a damaged event that spans some offset.

    `holds_bytes` is true where a user could have put a file of any sort.
    """

    start: int
    end: int
    holds_bytes: bool


def container_of(peek: Peek, start: int, offset: int) -> Container | None:
    """Follows the event that begins at `start` down to `offset`; None if its framing is gone."""
    found, dtype, in_tensor = None, None, False
    for depth in range(4):
        for field in fields(peek, start, offset):
            if in_tensor and (field.number, field.wire_type) == (_TENSOR_DTYPE, _VARINT):
                dtype = peek(field.start, 1)
            if field.wire_type == _BYTES and field.start <= offset < field.end:
                break
        else:
            break
        media = peek(field.start, 4).startswith(_MEDIA_MAGIC)
        holds_bytes = not media and dtype is not None and any(d in dtype for d in _BYTE_DTYPES)
        found, start = Container(field.start, field.end, holds_bytes), field.start
        if depth < 2 and field.number != (_EVENT_SUMMARY, _SUMMARY_VALUE)[depth]:
            break
        in_tensor = depth == 2 and field.number == _VALUE_TENSOR
    return found


def wall_time_at(peek: Peek, start: int) -> float | None:
    """The time of the event that begins at `start`, if it states one."""
    head = peek(start, 9)
    return struct.unpack_from("<d", head, 1)[0] if len(head) == 9 and head[0] == 0x09 else None


def starts_file(payload: bytes | memoryview) -> bool:
    """Whether this is the event that writers put first: a version, or a time alone."""
    if len(payload) == 9:
        return payload[0] == 0x09
    return bytes(payload[11:23]) == b"brain.Event:" or bytes(payload[2:14]) == b"brain.Event:"


@dataclass(frozen=True)
class Sample:
    """What a few consecutive records have in common. `writer` and `seq` are those of the last."""

    first_time: float
    last_time: float
    tags: frozenset[str | bytes]
    writer: str | None
    seq: int


def sample(payloads: Iterable[bytes | memoryview]) -> Sample | None:
    """Describes these records, or returns None if there is no event among them."""
    times, tags, header = [], set(), b""
    for payload in payloads:
        try:
            event = event_pb2.Event.FromString(payload)
        except DecodeError:
            continue
        times.append(event.wall_time)
        for value in event.summary.value:
            tags.add(value.tag)
            if value.metadata.plugin_data.plugin_name == "summarystore":
                header = value.metadata.plugin_data.content
    if not times:
        return None
    return Sample(times[0], times[-1], frozenset(tags), *_signature(header))


def _signature(header: bytes) -> tuple[str | None, int]:
    try:
        parsed = json.loads(header)
        return str(parsed["writer"]), int(parsed["seq"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None, 0
