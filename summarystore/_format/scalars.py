"""The record of a call's scalars: stock values for TensorBoard, and a header with their bits.

The header is binary, since JSON would triple the size of the commonest record. Records with the
same tags differ only in a few fields at fixed places. So one `_ScalarLayout` packs each of them
with a single call.
"""

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._format import dtypes, records, wire
from summarystore._format.framing import Buffer
from summarystore._format.headers import Header
from summarystore._format.records import Call, Frozen, Scalars, ScalarValue

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

FIRST_BYTE = bytes([records.VERSION])
"""The header starts with this, where every other starts with a brace."""

# The version, flags, writer, job, count and host, and the lengths of `order` and `at`.
_FIXED = struct.Struct("<BB8s8siIHH")
# The record's number, the call's id and the clock.
_VARYING = struct.Struct("<QQd")
_IGNORES_INF = 1
_SIMPLE_VALUE_KEY = b"\x15"
_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # From here on a float rounds to infinity.

_tag_and_dtype = operator.attrgetter("tag", "dtype")


class _ScalarLayout(Frozen, frozen=True, kw_only=True):
    """The bytes that the records of one writer, job and set of tags have in common."""

    opening: bytes
    """What lies between the step and the first value's float32."""
    header_start: bytes
    """What lies between that float32 and the header's varying fields."""
    dtype_names: bytes
    value_starts: tuple[tuple[int, bytes], ...]
    """The position of each value after the first, and what precedes its float32."""
    pack: Callable[..., bytes]
    """Packs the whole payload from these parts and the varying ones, as `encode` lists them."""


@functools.lru_cache(maxsize=4096)
def _layout(
    writer: str,
    job: str,
    count: int,
    host: int,
    ignores_inf: bool,
    step_bytes: int,
    order_length: int,
    at_length: int,
    tags_and_dtypes: tuple[tuple[str, str], ...],
) -> _ScalarLayout:
    tags, types = zip(*tags_and_dtypes, strict=True)
    writer_id, job_id = bytes.fromhex(writer), bytes.fromhex(job)
    fixed = _FIXED.pack(
        records.VERSION, ignores_inf, writer_id, job_id, count, host, order_length, at_length
    )
    dtype_names = b"".join(  # A length of 0 repeats the name before.
        bytes([len(name)]) + name.encode() + bytes(len(list(repeats)) - 1)
        for name, repeats in itertools.groupby(types)
    )
    bits_bytes = sum(dtypes.from_name(name).itemsize for name in types)
    varying = (
        "Q",
        "Q",
        "d",
        f"{order_length + at_length}q",
        f"{len(dtype_names)}s",
        f"{bits_bytes}s",
    )
    varying_bytes = struct.calcsize("<" + "".join(varying))
    metadata = wire.metadata(fixed + bytes(varying_bytes))

    def value_start(tag: str, following_bytes: int) -> bytes:
        content = wire.field(wire.TAG, tag.encode()) + _SIMPLE_VALUE_KEY
        return wire.field(wire.VALUE, content, following_bytes)

    # Each value ends in a float32 of 4 bytes, and the first also in the metadata.
    value_starts = tuple(value_start(tag, 4) for tag in tags[1:])
    following_bytes = len(metadata) + 4 * len(tags) + sum(map(len, value_starts))
    opening = wire.field(wire.SUMMARY, value_start(tags[0], 4 + len(metadata)), following_bytes)
    header_start = metadata[:-varying_bytes]
    formats = ["B", "d", "B", f"{step_bytes}s", f"{len(opening)}s", "f", f"{len(header_start)}s"]
    formats += varying
    for start in value_starts:
        formats += [f"{len(start)}s", "f"]
    return _ScalarLayout(
        opening=opening,
        header_start=header_start,
        dtype_names=dtype_names,
        value_starts=tuple(enumerate(value_starts, 1)),
        pack=struct.Struct("<" + "".join(formats)).pack,
    )


def encode(writer: str, first_seq: int, batch: Sequence[Scalars]) -> list[bytes]:
    """Return the payload of a record for each of the batch, numbered from `first_seq`."""
    payloads = []
    for seq, record in enumerate(batch, first_seq):
        call, values = record.call, record.values
        step = wire.varint(call.step)
        layout = _layout(
            writer,
            call.job,
            call.count,
            call.host,
            call.ignores_inf,
            len(step),
            len(call.order),
            len(call.at),
            tuple(map(_tag_and_dtype, values)),
        )
        bits = values[0].bits
        other_values: list[bytes | float] = []
        for number, start in layout.value_starts:
            bits += values[number].bits
            other_values += start, _within_float32(values[number].number)
        payload = layout.pack(
            wire.WALL_TIME_KEY,
            call.wall_time,
            wire.STEP_KEY,
            step,
            layout.opening,
            _within_float32(values[0].number),
            layout.header_start,
            seq,
            call.id,
            call.clock,
            *call.order,
            *call.at,
            layout.dtype_names,
            bits,
            *other_values,
        )
        payloads.append(payload)
    return payloads


def _within_float32(number: float) -> float:
    """Round to infinity what `struct` would refuse to pack."""
    return math.copysign(math.inf, number) if abs(number) >= _FLOAT32_LIMIT else number


def element(dtype: str) -> np.dtype:
    """Return the dtype of this name, or raise ValueError if a scalar cannot have it."""
    try:
        found = dtypes.from_name(dtype)
    except SummaryStoreError as error:
        raise ValueError(str(error)) from None
    if "complex" in dtype or dtype in (dtypes.TEXT, dtypes.STRINGS) or found.itemsize > 8:
        raise ValueError(f"a scalar cannot be {dtype}")
    return found


def value(tag: str, dtype: str, bits: bytes) -> ScalarValue:
    """Return the scalar with these bits, or raise ValueError if they are not one `dtype`."""
    (number,) = np.frombuffer(bits, np.uint8).view(element(dtype))
    with np.errstate(all="ignore"):  # Signalling NaNs are data too.
        return ScalarValue(tag=tag, dtype=dtype, bits=bits, number=float(number))


def parse_header(content: Buffer) -> Header:
    """Return the members that every type of record has. Raises one of `headers.MALFORMED`."""
    version, _, writer, *_ = _FIXED.unpack_from(content)
    seq, _, _ = _VARYING.unpack_from(content, _FIXED.size)
    if seq >= 1 << 62:
        raise ValueError("the record's number is out of range")
    return Header(v=version, writer=writer.hex(), seq=seq, type="scalars")


def decode(event: "Event", content: bytes) -> Scalars:
    """Return the scalars of an event with the header `content`. Raises `headers.MALFORMED`."""
    _, flags, _, job, count, host, order_length, at_length = _FIXED.unpack_from(content)
    _, call_id, clock = _VARYING.unpack_from(content, _FIXED.size)
    if count < records.UNCOUNTED:
        raise ValueError("the call's count is out of range")
    position = _FIXED.size + _VARYING.size
    order_and_at = struct.unpack_from(f"<{order_length + at_length}q", content, position)
    position += 8 * len(order_and_at)

    types, dtype = [], ""
    for _ in event.summary.value:
        start, position = position + 1, position + 1 + content[position]
        dtype = content[start:position].decode() or dtype
        types.append(dtype)
    values = []
    for stock, dtype in zip(event.summary.value, types, strict=True):
        start, position = position, position + element(dtype).itemsize
        values.append(value(stock.tag, dtype, content[start:position]))
    if position != len(content):
        raise ValueError("the header does not match the values")

    call = Call(
        job=job.hex(),
        id=call_id,
        count=count,
        step=event.step,
        wall_time=event.wall_time,
        clock=clock,
        order=order_and_at[:order_length],
        at=order_and_at[order_length:],
        host=host,
        ignores_inf=bool(flags & _IGNORES_INF),
    )
    return Scalars(call=call, values=values)
