"""Our records as `Event` messages, and back.

The first half has a function for each type of record, which returns its framed bytes. The second
half is `decode`, which takes an event that protobuf has parsed. Scalars, blocks of statistics and
the index have layouts of their own, in the modules of those names.
"""

import functools
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import numpy as np

from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._format import (
    codecs,
    dtypes,
    framing,
    headers,
    records,
    scalars,
    statistics,
    version_1,
    wire,
)
from summarystore._format.framing import Buffer
from summarystore._format.headers import CallHeader, ChunkHeader, ChunkLines, Header, HexId
from summarystore._format.records import Chunk, Frozen, Note, Scalars, StockCopy
from summarystore._format.statistics import Block
from summarystore._format.wire import SUMMARY, TAG, TENSOR, VALUE, field, stamp

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

Record = Scalars | Chunk | StockCopy | Note | Block
"""What is in a file, between its marker and its index."""

_T = TypeVar("_T")

_DATA_CLASS_TENSOR = b"\x20\x02"
_DT_STRING = 7
_SESSION_START, _SESSION_MESSAGE = b"\x08\x01", 3


class _PreviewHeader(Frozen, frozen=True, kw_only=True):
    tag: str
    kind: str
    call: CallHeader | None = None  # Version 1 has none.


class _NoteHeader(Frozen, frozen=True, kw_only=True):
    job: HexId | None = None  # Version 1 has none.
    note: dict[str, Any]


def file_version(wall_time: float) -> list[Buffer]:
    """Return the stock event with which every event file starts."""
    return framing.frame(wire.time_field(wall_time) + field(wire.FILE_VERSION, b"brain.Event:2"))


def marker(writer: str, seq: int, wall_time: float, version: int) -> list[Buffer]:
    """Return the one value that TensorBoard's loaders keep, which makes it show our tab."""
    value = field(TAG, records.MARKER_TAG.encode())
    header = headers.header(writer, seq, "marker", version=version)
    value += wire.metadata(header, _DATA_CLASS_TENSOR)
    summary = field(SUMMARY, field(VALUE, value + wire.EMPTY_TENSOR))
    return framing.frame(stamp(wall_time, 0) + summary)


def chunk(writer: str, seq: int, record: Chunk, lines: ChunkLines, version: int) -> list[Buffer]:
    call, box = record.array.call, record.box
    header = headers.header(writer, seq, "chunk", lines.members(call, box.start), version)
    # Tools that know nothing of the header still get the array, if TensorFlow has its dtype.
    data_type, has_same_elements = dtypes.carrier(record.array.dtype)
    is_typed = box.codec == codecs.RAW and has_same_elements
    tensor = wire.tensor_start(data_type, box.stored) if is_typed else None
    return wire.carrier(
        call.wall_time, call.step, header, record.data, tensor=tensor, checksum=record.checksum
    )


def stock_value(tag: str, plugin: str, content: bytes, tensor: np.ndarray) -> bytes:
    """Return a `Summary.Value` for a stock dashboard. An array of objects must hold `bytes`."""
    if tensor.dtype == object:
        proto = wire.tensor_start(_DT_STRING, tensor.shape)
        proto += b"".join(field(wire.STRING_VAL, item) for item in tensor.flat)
    else:
        proto = wire.tensor_start(dtypes.carrier(tensor.dtype.name)[0], tensor.shape)
        proto += field(wire.TENSOR_CONTENT, bytes(dtypes.as_bytes(tensor)))
    return field(TAG, tag.encode()) + wire.metadata(content, plugin=plugin) + field(TENSOR, proto)


def preview(writer: str, seq: int, record: StockCopy) -> list[Buffer]:
    call = record.call
    members = _PreviewHeader(tag=record.tag, kind=record.kind, call=CallHeader.of(call))
    as_json = headers.to_json(msgspec.to_builtins(members, enc_hook=np.generic.item))
    values = wire.header_value(headers.header(writer, seq, "preview", as_json), wire.EMPTY_TENSOR)
    values += field(VALUE, record.value)
    return framing.frame(stamp(call.wall_time, call.step) + field(SUMMARY, values))


def note(writer: str, seq: int, record: Note) -> list[Buffer]:
    """Return a note, and after a restart the event that tells stock TensorBoard of it too.

    A note has no tensor, so tools that list a file's tensors pass over it.
    """
    members = headers.to_json({"job": record.job, "note": record.fields})
    value = wire.header_value(headers.header(writer, seq, "note", members))
    buffers = framing.frame(stamp(record.wall_time, 0) + field(SUMMARY, value))
    if record.event == records.RESTART and record.step is not None:
        session = _SESSION_START + field(_SESSION_MESSAGE, records.PLUGIN.encode())
        start = stamp(record.wall_time, record.step) + field(wire.SESSION_LOG, session)
        buffers += framing.frame(start)
    return buffers


class Decoded(Frozen, frozen=True, kw_only=True):
    """One of our events, with its place in its writer's numbering."""

    writer: str
    seq: int
    type: str
    record: Record | None
    """None for a marker, an index, or a type that a later release added."""


def parse_event(payload: Buffer) -> "Event":
    """Parse any writer's payload as an `Event`, or raise `CorruptDataError`."""
    event_class, decode_error = _protobuf()
    try:
        return event_class.FromString(payload)
    except decode_error:
        raise CorruptDataError("the record is not an Event") from None


@functools.cache
def _protobuf() -> tuple[type["Event"], type[Exception]]:
    # Writing needs neither, and importing them takes a fifth of a second.
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    return Event, DecodeError


def is_ours(event: "Event") -> bool:
    """Return whether we wrote the event. One that follows a restart note has no header."""
    if values := event.summary.value:
        return values[0].metadata.plugin_data.plugin_name == records.PLUGIN
    return event.session_log.msg == records.PLUGIN


class _Versioned(Frozen, frozen=True, kw_only=True):
    """The one member that a header of a later format version is sure to have."""

    v: object


def parse_header(content: Buffer) -> Header:
    """Parse the members that the header of every type of record has.

    Raises:
        CorruptDataError: The header is malformed.
        SummaryStoreError: A later release wrote it.
    """
    with headers.parsing("a record's header"):
        if content[:1] == scalars.FIRST_BYTE:
            return scalars.parse_header(content)
        version = headers.parse(content, _Versioned).v
        if version in (records.COMPRESSED_VERSION, records.VERSION, version_1.VERSION):
            return headers.parse(content, Header)
    raise SummaryStoreError(
        f"The log has format version {version!r:.20}, and this release reads versions up to "
        f"{records.COMPRESSED_VERSION}. Upgrade summarystore."
    )


def decode(event: "Event") -> Decoded | None:
    """Return what an event holds, or None if it has no header of ours.

    Raises:
        CorruptDataError: The record is malformed.
        SummaryStoreError: A later release wrote it.
    """
    values = event.summary.value
    if not values or values[0].metadata.plugin_data.plugin_name != records.PLUGIN:
        return None
    content = values[0].metadata.plugin_data.content
    header = parse_header(content)
    record: Record | None = None
    with headers.parsing(f"a {header.type} record"):
        match header.type:
            case "scalars":
                record = scalars.decode(event, content)
            case "scalar":
                record = version_1.decode_scalar(event, header, content)
            case "chunk":
                record = _decode_chunk(event, header, content)
            case "statistics":
                record = statistics.decode(content, values[0].tensor.tensor_content)
            case "preview":
                record = _decode_preview(event, header, content)
            case "note":
                record = _decode_note(event, header, content)
    return Decoded(writer=header.writer, seq=header.seq, type=header.type, record=record)


def _decode_chunk(event: "Event", header: Header, content: bytes) -> Chunk:
    members = headers.parse(content, ChunkHeader)
    if header.v == version_1.VERSION:
        call = version_1.call_of_chunk(event, header, content)
        start, names = members.box.start, members.box.names
    else:
        call = _required(members.call).to_call(event.step, event.wall_time)
        start, names = members.start, members.names
    array = members.array.to_array(call, members)
    box = members.box.to_box(array, _required(start), names)
    return Chunk(array=array, box=box, data=event.summary.value[0].tensor.tensor_content)


def _decode_preview(event: "Event", header: Header, content: bytes) -> StockCopy:
    members = headers.parse(content, _PreviewHeader)
    if header.v == version_1.VERSION:
        call = version_1.call_of(event, header, call_id=0, order=())
    else:
        call = _required(members.call).to_call(event.step, event.wall_time)
    value = event.summary.value[1].SerializeToString()
    return StockCopy(call=call, tag=members.tag, kind=members.kind, value=value)


def _decode_note(event: "Event", header: Header, content: bytes) -> Note:
    members = headers.parse(content, _NoteHeader)
    job = members.job or version_1.job(header.writer)
    return headers.checked_note(wall_time=event.wall_time, job=job, fields=members.note)


def _required(member: _T | None) -> _T:
    """Return a member that is optional only because the other format version lacks it."""
    if member is None:
        raise ValueError("its call or its start is missing")
    return member
