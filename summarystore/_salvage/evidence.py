"""Reads what it can from bytes that no checksum vouches for: the evidence that `scan` weighs.

Protobuf refuses a message that is cut or damaged anywhere. `fields` instead walks as far as the
bytes make sense, and the functions after it use that to say where a broken record ended, what
surrounds a place in it, and which summary it held. A `Sample` says what some intact records are
about, so that two pieces of a file can be compared.
"""

import dataclasses
import json
import re
import struct
from collections.abc import Callable, Iterable, Iterator

from summarystore._errors import SummaryStoreError
from summarystore._format import events, records
from summarystore._format.framing import FOOTER_BYTES, HEADER_BYTES

Peek = Callable[[int, int], bytes]
"""Takes an offset and a size, and returns as many of those bytes as there are."""

# The wire types of protobuf.
VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
_EVENT_SUMMARY, _SUMMARY_VALUE, _VALUE_TENSOR, _TENSOR_DTYPE = 5, 1, 8, 1
_VALUE_HISTOGRAM = 5
_BYTE_DTYPES = (b"\x04", b"\x06", b"\x07")  # uint8, int8 and string
_MEDIA_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")
_MAX_FIELDS = 4096
_TEXT_BYTES = 512
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_CLOCK_SLACK_SECONDS = 1.0
# Our events open with a time, a step and the key of a summary.
_STAMP = re.compile(rb"\x09.{8}\x10([\x80-\xff]{0,9}[\x00-\x7f])(?=\x2a)", re.DOTALL)
_CHUNK_TAG = re.compile(rb'"type":"chunk","tag":("(?:[^"\\]|\\.)*")')


@dataclasses.dataclass(frozen=True, kw_only=True)
class WireField:
    """One protobuf field, whose value lies from `start` to `end`."""

    number: int
    wire_type: int
    start: int
    end: int


def varint(data: bytes, position: int) -> tuple[int, int] | None:
    """Return the number at `position` and the position after it, or None if it does not end."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    return None


def fields(peek: Peek, start: int, end: int, limit: int = _MAX_FIELDS) -> Iterator[WireField]:
    """Yield the fields that start before `end`, up to the first thing that cannot be one."""
    for _ in range(limit):
        head = peek(start, 12) if start < end else b""
        key = varint(head, 0)
        # No message in an event has a field number above 18.
        if key is None or not 1 <= key[0] >> 3 <= 18:
            return
        wire_type, first = key[0] & 7, key[1]
        if wire_type in (FIXED64, FIXED32):
            last = first + (8 if wire_type == FIXED64 else 4)
        elif wire_type in (VARINT, BYTES) and (number := varint(head, first)):
            last = number[1]
            if wire_type == BYTES:
                first, last = last, last + number[0]
        else:
            return
        yield WireField(
            number=key[0] >> 3, wire_type=wire_type, start=start + first, end=start + last
        )
        start += last


def fields_in(
    data: bytes, start: int = 0, end: int | None = None, limit: int = _MAX_FIELDS
) -> Iterator[WireField]:
    """Yield the `fields` of bytes that are in memory."""
    end = len(data) if end is None else end
    return fields(lambda at, size: data[at : at + size], start, end, limit)


def event_ends(peek: Peek, start: int, size: int) -> Iterator[int]:
    """Yield the offsets at which an event that begins at `start` could end."""
    previous = 0
    for field in fields(peek, start, size):
        expected = {1: FIXED64, 2: VARINT}.get(field.number, BYTES)
        if not previous < field.number <= 10 or field.wire_type != expected:
            return
        previous = field.number
        yield field.end


def is_payload_tail(peek: Peek, start: int, end: int) -> bool:
    """Whether these bytes look like the end of a record: whole fields, then a checksum."""
    if end - start == FOOTER_BYTES:
        # Two zero bytes make it the start of a header, where a file was torn.
        return peek(start + 2, 2) != b"\0\0"
    # An empty field is more likely a length's low byte and the zero after it.
    return peek(start + 1, 1) != b"\0" and any(
        field.end == end - FOOTER_BYTES for field in fields(peek, start, end - FOOTER_BYTES)
    )


def announced_ends(peek: Peek, offset: int) -> Iterator[int]:
    """Yield where a field would end, for each way that the bytes before `offset` can open one."""
    before = peek(max(0, offset - 6), min(offset, 6))
    for key in range(len(before) - 1):
        # These are the keys of all the fields in which a writer stores bytes of any sort.
        length = varint(before, key + 1) if before[key] in b"\x12\x22\x42" else None
        if length and length[1] == len(before):
            yield offset + length[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnclosingField:
    """The innermost field of a damaged event that spans some offset."""

    start: int
    end: int
    holds_bytes: bool
    """Whether a user could have put a file of any sort there. Numbers, text and media are not."""


def enclosing_field(peek: Peek, start: int, offset: int) -> EnclosingField | None:
    """Follow the event that begins at `start` down to `offset`, unless its framing is gone."""
    path: list[int] = []
    found, numeric = None, False
    while len(path) < 4:
        for field in fields(peek, start, offset):
            if path[2:] == [_VALUE_TENSOR] and field.number == _TENSOR_DTYPE:
                numeric = peek(field.start, 1) not in _BYTE_DTYPES
            if field.wire_type == BYTES and field.start <= offset < field.end:
                break
        else:
            break
        path.append(field.number)
        start = field.start
        # A user's bytes lie four fields deep: the summary, a value, its tensor and the content.
        leaf = len(path) == 4 and path[2] != _VALUE_HISTOGRAM and not numeric
        head = peek(start, min(offset - start, _TEXT_BYTES))
        is_text = len(head) == _TEXT_BYTES and not _CONTROL.search(head)
        is_media = head.startswith(_MEDIA_MAGIC)
        found = EnclosingField(
            start=start, end=field.end, holds_bytes=leaf and not (is_text or is_media)
        )
        if path[:2] != [_EVENT_SUMMARY, _SUMMARY_VALUE][: len(path)]:
            break
    return found


def resembles_header(peek: Peek, offset: int) -> bool:
    """Whether the bytes at `offset` have the form of a length, right or wrong."""
    head = peek(offset, 8)
    return any(head[:4]) and not any(head[4:])


def wall_time_at(peek: Peek, start: int) -> float | None:
    """Return the time of the event that begins at `start`, if it states one."""
    head = peek(start, 9)
    return struct.unpack_from("<d", head, 1)[0] if len(head) == 9 and head[0] == 0x09 else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Remains:
    """What a damaged frame of ours still says of itself. None of it is verified."""

    tags: list[str]
    step: int
    size: int


def remains_of(frame: bytes) -> Remains | None:
    """Read the start of a damaged frame, if it held a chunk or scalars of ours."""
    stamp = _STAMP.match(frame, HEADER_BYTES)
    step = stamp and varint(stamp[1], 0)
    if not stamp or not step:
        return None
    size = int.from_bytes(frame[:4], "little") + HEADER_BYTES + FOOTER_BYTES
    # The tag of each of the summary's values is its first field.
    spelled = [
        frame[tag.start : tag.end]
        for summary in fields_in(frame, stamp.end(), size, limit=1)
        for value in fields_in(frame, summary.start, min(summary.end, size))
        for tag in fields_in(frame, value.start, value.end, limit=1)
        if tag.end <= len(frame)
    ]
    try:
        chunk = _CHUNK_TAG.search(frame, 0, size)
        first = json.loads(chunk[1]) if chunk else spelled[0].decode()
    except (IndexError, ValueError):
        return None
    if first in (records.DATA_TAG, records.MARKER_TAG):
        return None
    tags = [first, *(tag.decode(errors="replace") for tag in spelled[1:])]
    signed_step = (step[0] + (1 << 63)) % (1 << 64) - (1 << 63)
    return Remains(tags=tags, step=signed_step, size=size)


def starts_file(payload: bytes | memoryview) -> bool:
    """Whether this is the event that writers put first: a version, or a time alone."""
    if len(payload) == 9:
        return payload[0] == 0x09
    return bytes(payload[11:23]) == b"brain.Event:" or bytes(payload[2:14]) == b"brain.Event:"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample:
    """What a few records of one piece of a file say. `writer` and `seq` are those of our last."""

    first_time: float
    last_time: float
    steps: dict[str, list[int]]
    """The steps of each tag, in file order."""
    writer: str | None
    seq: int

    @property
    def is_periodic(self) -> bool:
        """Whether the tags come round again, so that the sample is likely to have them all."""
        return sum(map(len, self.steps.values())) >= 2 * len(self.steps) > 0

    def shares_tags_with(self, other: "Sample") -> bool:
        return not self.steps.keys().isdisjoint(other.steps)

    def is_continued_by(self, later: "Sample") -> bool:
        """Whether `later` positively reads as the same log, and not merely could be it."""
        return self.shares_tags_with(later) and self.leads_to(later)

    def precedes(self, later: "Sample") -> bool:
        return later.first_time >= max(self.first_time, self.last_time - _CLOCK_SLACK_SECONDS)

    def leads_to(self, later: "Sample") -> bool:
        """Whether `later` could be the same log further on, by its clock, tags and steps."""
        shared = self.steps.keys() & later.steps.keys()
        if not self.precedes(later):
            return False
        if not shared:
            return not (self.is_periodic and later.is_periodic)
        # The steps of some tag go forward, or were not in order to begin with.
        return any(
            self.steps[tag][-1] <= later.steps[tag][0] or self.steps[tag] != sorted(self.steps[tag])
            for tag in shared
        )


def sample(payloads: Iterable[bytes | memoryview]) -> Sample | None:
    """Describe these records, or return None if there is no event among them."""
    times, writer, seq = [], None, 0
    steps: dict[str, list[int]] = {}
    for payload in payloads:
        try:
            event = events.parse_event(payload)
            times.append(event.wall_time)
            for value in event.summary.value:
                steps.setdefault(value.tag, []).append(event.step)
                if value.metadata.plugin_data.plugin_name == records.PLUGIN:
                    header = events.parse_header(value.metadata.plugin_data.content)
                    writer, seq = header.writer, header.seq
        except SummaryStoreError:
            continue
    if not times:
        return None
    return Sample(first_time=times[0], last_time=times[-1], steps=steps, writer=writer, seq=seq)
