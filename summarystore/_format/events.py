"""Our records as `Event` messages: each encoder stands beside its decoder."""

import binascii
import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._format import codecs, dtypes, framing, records
from summarystore._format.framing import Buffer
from summarystore._format.records import Array, Box, Chunk, Content, Note, Scalar, StockCopy
from summarystore._format.wire import field, submessage, varint

# Field numbers of Event, Summary, Summary.Value, SummaryMetadata, PluginData and TensorProto.
_FILE_VERSION, _SUMMARY = 3, 5
_VALUE = 1
_TAG, _TENSOR, _METADATA = 1, 8, 9
_PLUGIN_DATA = 1
_PLUGIN_NAME, _CONTENT = 1, 2
_TENSOR_SHAPE, _TENSOR_CONTENT, _STRING_VAL = 2, 4, 8

_SIMPLE_VALUE_KEY = b"\x15"
_DATA_CLASS_TENSOR = b"\x20\x02"
_DT_FLOAT, _DT_UINT8, _DT_STRING = 1, 4, 7

_PLUGIN_FIELD = field(_PLUGIN_NAME, records.PLUGIN.encode())
_DATA_TAG_FIELD = field(_TAG, records.DATA_TAG.encode())
_TIME = struct.Struct("<Bd")
_FLOAT32 = struct.Struct("<f")


class Decoded(NamedTuple):
    """One of our records. `content` is None for a marker, an index or a later release's type."""

    writer: str
    seq: int
    type: str
    content: Content | None


def header(writer: str, seq: int, record_type: str, members: bytes = b"") -> bytes:
    """A record's JSON header. `members` are further members, each led by a comma."""
    return b'{"v":%d,"writer":"%b","seq":%d,"type":"%b"%b}' % (
        records.VERSION,
        writer.encode(),
        seq,
        record_type.encode(),
        members,
    )


def members(**fields: Any) -> bytes:
    return b"," + records.to_json(fields)[1:-1]


def _stamp(wall_time: float, step: int) -> bytes:
    return _TIME.pack(0x09, wall_time) + b"\x10" + varint(step)


def _metadata(content: bytes, extra: bytes = b"") -> bytes:
    return field(_METADATA, field(_PLUGIN_DATA, _PLUGIN_FIELD + field(_CONTENT, content)) + extra)


@functools.lru_cache(maxsize=4096)
def _tensor_start(data_type: int, shape: tuple[int, ...]) -> bytes:
    dimensions = b"".join(field(2, b"\x08" + varint(length)) for length in shape)
    return bytes((0x08, data_type)) + field(_TENSOR_SHAPE, dimensions)


_EMPTY_TENSOR = field(_TENSOR, _tensor_start(_DT_FLOAT, (0,)))


def file_version(wall_time: float) -> list[Buffer]:
    return framing.frame(_TIME.pack(0x09, wall_time) + field(_FILE_VERSION, b"brain.Event:2"))


def marker(wall_time: float, content: bytes) -> list[Buffer]:
    """The one value that TensorBoard's loaders keep, so that they light our tab."""
    value = field(_TAG, records.MARKER_TAG.encode())
    value += _metadata(content, _DATA_CLASS_TENSOR) + _EMPTY_TENSOR
    return framing.frame(_stamp(wall_time, 0) + field(_SUMMARY, field(_VALUE, value)))


def carrier(
    wall_time: float, step: int, content: bytes, data: Buffer = b"", tensor: bytes | None = None
) -> list[Buffer]:
    """A record under the data tag that ends in `data`, which is not copied."""
    before, after = _carrier_layout(len(content), len(data), tensor)
    return framing.frame(b"".join((_stamp(wall_time, step), before, content, after)), data)


@functools.lru_cache(maxsize=4096)
def _carrier_layout(content_bytes: int, size: int, tensor: bytes | None) -> tuple[bytes, bytes]:
    """The bytes before and after the header, which do not depend on what it says."""
    if size:
        tensor = tensor or _tensor_start(_DT_UINT8, (size,))
        after = field(_TENSOR, tensor + field(_TENSOR_CONTENT, b"", size), size)
    else:
        after = _EMPTY_TENSOR
    value = field(_VALUE, _DATA_TAG_FIELD + _metadata(bytes(content_bytes)) + after, size)
    return field(_SUMMARY, value, size)[: -content_bytes - len(after)], after


def chunk(writer: str, seq: int, record: Chunk) -> list[Buffer]:
    array, box, data = record
    fields = b',%b,"array":%b,"box":%b' % (array.series_json[1:-1], array.json, box.json)
    data_type, same_elements = dtypes.carrier(array.dtype)
    typed = box.codec == codecs.RAW and same_elements
    tensor = _tensor_start(data_type, box.size) if typed else None
    return carrier(array.wall_time, array.step, header(writer, seq, "chunk", fields), data, tensor)


def carried(payload: Buffer) -> tuple[memoryview, memoryview]:
    """The header and the data of a carrier, as views into its payload."""
    value = submessage(payload, _SUMMARY, _VALUE) or b""
    content = submessage(value, _METADATA, _PLUGIN_DATA, _CONTENT)
    tensor = submessage(value, _TENSOR)
    if content is None or tensor is None:
        raise CorruptDataError("the record is not one of summarystore's")
    return content, submessage(tensor, _TENSOR_CONTENT) or memoryview(b"")


def stock_value(tag: str, plugin: str, content: bytes, tensor: np.ndarray) -> bytes:
    """A `Summary.Value` for a stock dashboard. An array of objects holds `bytes`."""
    if tensor.dtype == object:
        proto = _tensor_start(_DT_STRING, tensor.shape)
        proto += b"".join(field(_STRING_VAL, item) for item in tensor.flat)
    else:
        proto = _tensor_start(dtypes.carrier(tensor.dtype.name)[0], tensor.shape)
        proto += field(_TENSOR_CONTENT, bytes(dtypes.as_bytes(tensor)))
    plugin_data = field(_PLUGIN_NAME, plugin.encode()) + field(_CONTENT, content)
    metadata = field(_METADATA, field(_PLUGIN_DATA, plugin_data))
    return field(_TAG, tag.encode()) + metadata + field(_TENSOR, proto)


def preview(writer: str, seq: int, record: StockCopy) -> list[Buffer]:
    content = header(writer, seq, "preview", members(tag=record.tag, kind=record.kind))
    mark = field(_VALUE, _DATA_TAG_FIELD + _metadata(content) + _EMPTY_TENSOR)
    summary = field(_SUMMARY, mark + field(_VALUE, record.value))
    return framing.frame(_stamp(record.wall_time, record.step) + summary)


def note(writer: str, seq: int, record: Note) -> list[Buffer]:
    return carrier(record.wall_time, 0, header(writer, seq, "note", members(note=record.fields)))


@functools.lru_cache(maxsize=1 << 14)
def _scalar_layout(tag: str, content_bytes: int, stamp_bytes: int) -> tuple[bytes, bytes, bytes]:
    """The frame's header, and the bytes before and after the float, which only lengths decide."""
    metadata = _metadata(bytes(content_bytes))
    value = field(_TAG, tag.encode()) + _SIMPLE_VALUE_KEY
    before = field(_SUMMARY, field(_VALUE, value, 4 + len(metadata)), 4 + len(metadata))
    size = stamp_bytes + len(before) + 4 + len(metadata)
    return framing.frame_header(size), before, metadata[:-content_bytes]


def scalars(
    writer: str, first_seq: int, batch: Iterable[Scalar], orders: Sequence[bytes]
) -> list[bytes]:
    """One framed record for each scalar, numbered from `first_seq`. `orders` are in JSON."""
    start = header(writer, 0, "scalar", b',"dtype":"%b","order":%b').replace(b":0,", b":%d,")
    plain, exact = start, start[:-1] + b',"bits":"%b"}'
    frame_headers, payloads = [], []
    for seq, (scalar, order) in enumerate(zip(batch, orders, strict=True), first_seq):
        step, wall_time, _, tag, dtype, bits, value = scalar
        # Protobuf libraries pass a float32 through a double, which can change a NaN's bits.
        if dtype == "float32" and value == value:
            content, rounded = plain % (seq, b"float32", order), bits
        else:
            content = exact % (seq, dtype.encode(), order, binascii.hexlify(bits))
            try:
                rounded = _FLOAT32.pack(value)
            except OverflowError:
                rounded = _FLOAT32.pack(math.copysign(math.inf, value))
        stamp = _stamp(wall_time, step)
        frame_header, before, after = _scalar_layout(tag, len(content), len(stamp))
        frame_headers.append(frame_header)
        payloads.append(b"".join((stamp, before, rounded, after, content)))
    footers = framing.frame_footers(payloads)
    return list(map(b"".join, zip(frame_headers, payloads, footers, strict=True)))


def parse_header(content: Buffer) -> dict[str, Any]:
    """Parses a record's header, and checks the members that every type has."""
    fields = records.parse_json(content)
    try:
        version = fields["v"]
        known = version == records.VERSION
        if known and (type(fields["writer"]), type(fields["type"])) != (str, str):
            raise TypeError("the writer and the type must be strings")
        if known and not fields["writer"].isascii():
            raise ValueError("the writer is not an id")
        if known and not (type(fields["seq"]) is int and 0 <= fields["seq"] < 1 << 62):
            raise ValueError("the sequence number is out of range")
    except (KeyError, TypeError, ValueError) as error:
        raise CorruptDataError(f"a record's header is malformed ({error!r})") from None
    if not known:
        raise SummaryStoreError(
            f"The log has format version {version!r:.20}, and this release reads version "
            f"{records.VERSION}. Upgrade summarystore."
        )
    return fields


def is_ours(event: Any) -> bool:
    values = event.summary.value
    return bool(values) and values[0].metadata.plugin_data.plugin_name == records.PLUGIN


def decode(event: Any) -> Decoded | None:
    """What a parsed `Event` of ours holds, or None if another writer made it."""
    values = event.summary.value
    if not values:
        return None
    first = values[0]
    plugin_data = first.metadata.plugin_data
    if plugin_data.plugin_name != records.PLUGIN:
        return None
    fields = parse_header(plugin_data.content)
    record_type = fields["type"]
    content: Content | None = None
    try:
        if record_type == "scalar":
            content = _decode_scalar(event, first, fields)
        elif record_type == "chunk":
            series = records.series_of(fields)
            array = Array.from_json(event.step, event.wall_time, series, fields["array"])
            content = Chunk(array, Box.from_json(fields["box"], array), first.tensor.tensor_content)
        elif record_type == "preview":
            tag, kind, value = str(fields["tag"]), str(fields["kind"]), values[1]
            content = StockCopy(event.step, event.wall_time, tag, kind, value.SerializeToString())
        elif record_type == "note":
            content = Note(event.wall_time, dict(fields["note"]))
    except (IndexError, KeyError, SummaryStoreError, TypeError, ValueError) as error:
        raise CorruptDataError(f"a {record_type} record is malformed ({error!r})") from None
    return Decoded(fields["writer"], fields["seq"], record_type, content)


def _decode_scalar(event: Any, value: Any, fields: dict[str, Any]) -> Scalar:
    dtype, order = fields["dtype"], records.integers(fields["order"])
    if "bits" in fields:
        bits = bytes.fromhex(fields["bits"])
        is_real = "complex" not in dtype and dtype != dtypes.TEXT
        if not (is_real and len(bits) == dtypes.from_name(dtype).itemsize <= 8):
            raise ValueError(f"{len(bits)} bytes are not one {dtype}")
        number = float(np.frombuffer(bits, np.uint8).view(dtypes.from_name(dtype))[0])
    elif dtype == "float32":
        number = value.simple_value
        bits = _FLOAT32.pack(number)
    else:
        raise KeyError("bits")
    return Scalar(event.step, event.wall_time, order, value.tag, dtype, bits, number)


def parse_event(payload: Buffer) -> Any:
    """Parses any writer's payload as an `Event`."""
    event_class, decode_error = _protobuf()
    try:
        return event_class.FromString(payload)
    except decode_error:
        raise CorruptDataError("the record is not an Event") from None


@functools.cache
def _protobuf() -> tuple[Any, type[Exception]]:
    # Writing needs neither, and importing them takes a fifth of a second.
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    return Event, DecodeError
