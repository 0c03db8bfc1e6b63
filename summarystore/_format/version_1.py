"""Reads what format version 1 stored differently, as the types of today.

Version 1 has no calls, so each summary gets a call of its own. Its scalars have JSON headers, and
its index has other columns. Every function here raises one of `headers.MALFORMED` on bad input.
"""

import functools
import hashlib
import re
import struct
from typing import TYPE_CHECKING, Any

import numpy as np

from summarystore._format import columns, headers, scalars, tables
from summarystore._format.framing import Buffer
from summarystore._format.headers import Count, Header, Int64, Seq
from summarystore._format.records import UNCOUNTED, Call, Frozen, Scalars
from summarystore._format.tables import Context, Lines, Tables

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

VERSION = 1


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()


@functools.lru_cache(maxsize=256)
def job(writer: str) -> str:
    """Return the writer id, or a stand-in of the right form if it is not 16 hex digits."""
    return writer if re.fullmatch("[0-9a-f]{16}", writer) else _digest(writer).hex()


def _first_scalar_id(writer: str) -> int:
    """A scalar's call has this id plus the number of its record."""
    return int(job(writer), 16)


def call_of(event: "Event", header: Header, *, call_id: int, order: tuple[int, ...]) -> Call:
    return Call(
        job=job(header.writer),
        id=call_id,
        count=UNCOUNTED,
        step=event.step,
        wall_time=event.wall_time,
        clock=event.wall_time,
        order=order,
    )


class _Ordered(Frozen, frozen=True, kw_only=True):
    order: tuple[Int64, ...]


class _ScalarHeader(_Ordered, frozen=True, kw_only=True):
    dtype: str
    bits: str | None = None
    """The value's bytes in hex, unless it is the float32 that the event holds anyway."""


def decode_scalar(event: "Event", header: Header, content: bytes) -> Scalars:
    members, stock = headers.parse(content, _ScalarHeader), event.summary.value[0]
    if members.bits is None and members.dtype == "float32":
        bits = struct.pack("<f", stock.simple_value)
    else:
        bits = bytes.fromhex(members.bits or "")
    call_id = (_first_scalar_id(header.writer) + header.seq) % (1 << 64)
    return Scalars(
        call=call_of(event, header, call_id=call_id, order=members.order),
        values=[scalars.value(stock.tag, members.dtype, bits)],
    )


class _ArrayIdentity(_Ordered, frozen=True, kw_only=True):
    """Chunks of one tag and step are one summary if they agree on these."""

    job: str
    site: str
    occurrence: int


class _ChunkIdentity(Frozen, frozen=True, kw_only=True):
    array: _ArrayIdentity


def call_of_chunk(event: "Event", header: Header, content: bytes) -> Call:
    array = headers.parse(content, _ChunkIdentity).array
    digest = _digest("\0".join([array.job, array.site, str(array.occurrence)]))
    return call_of(event, header, call_id=int.from_bytes(digest, "little"), order=array.order)


class Version1IndexHeader(Header, frozen=True, kw_only=True):
    closed: bool
    first_seq: Seq
    scalars: Count
    chunks: Count
    text_bytes: Count
    notes: list[dict[str, Any]]


_SHARED_COLUMNS = [
    ("offset", "<i8"),
    ("seq", "<i8"),
    ("step", "<i8"),
    ("wall_time", "<f8"),
    ("series", "<u4"),
    ("nonfinite", "u1"),
]
_SCALAR_ROW = np.dtype([*_SHARED_COLUMNS, ("order_line", "<u4"), ("bits", "<u8")])
_CHUNK_ROW = np.dtype(
    [
        *_SHARED_COLUMNS,
        *[(name, "<u4") for name in ("size", "array", "box")],
        ("call", "<u8"),
        *[(name, "<i8") for name in ("position", "count", "total")],
    ]
)
_LINES_AT_ONCE = 1 << 14  # Bounds the Python objects that exist at a time.


def decode_tables(header: Version1IndexHeader, data: Buffer) -> Tables:
    """Return today's tables for an index, whose data is its rows and lines in one zlib stream."""
    scalar_bytes = header.scalars * _SCALAR_ROW.itemsize
    chunk_bytes = header.chunks * _CHUNK_ROW.itemsize
    stream = columns.Inflater(data, [scalar_bytes, chunk_bytes, header.text_bytes])
    scalars = _columns(stream.read(scalar_bytes), _SCALAR_ROW)
    chunks = _columns(stream.read(chunk_bytes), _CHUNK_ROW)
    lines = Lines(b"null\n" + stream.read(header.text_bytes))

    scalars["call"] = scalars["seq"].view("<u8") + np.uint64(_first_scalar_id(header.writer))
    scalars["size"] = _scalar_sizes(scalars["offset"], scalars["seq"])
    chunks["names"] = chunks["box"]

    # Each distinct rest of an order becomes a line of context, after the index's own lines.
    suborders: dict[tuple[int, ...] | None, int] = {}
    scalars["order"], scalars["context"] = _orders(scalars["order_line"] + 1, lines, suborders)
    chunks["order"], chunks["context"] = _orders(chunks["array"], lines, suborders)
    own_job = job(header.writer)
    contexts = [headers.dump(Context(job=own_job, suborder=each)) + b"\n" for each in suborders]
    whole_lines = lines.text[: lines.text.rindex(b"\n") + 1]
    return Tables(
        scalars=columns.as_rows(tables.SCALAR_ROW, header.scalars, scalars),
        chunks=columns.as_rows(tables.CHUNK_ROW, header.chunks, chunks),
        blocks=np.zeros(0, tables.BLOCK_ROW),
        lines=Lines(b"".join([whole_lines, *contexts])),
        notes=[headers.checked_note(wall_time=0.0, job=own_job, fields=n) for n in header.notes],
    )


def _columns(data: bytes, dtype: np.dtype) -> dict[str, np.ndarray]:
    """Split rows into columns. Lines are numbered one higher, since today's start with `null`."""
    rows = np.frombuffer(data, dtype)
    found = {name: rows[name] for name in dtype.names or ()} | {"clock": rows["wall_time"]}
    return found | {name: rows[name] + 1 for name in tables.line_columns(rows)}


def _scalar_sizes(offsets: np.ndarray, seqs: np.ndarray) -> np.ndarray:
    """Work out the sizes of the records, which the index lacks, from their offsets.

    A record that no scalar follows counts as the smallest of the others.
    """
    sizes, is_known = np.diff(offsets, append=0), np.diff(seqs, append=0) == 1
    return np.where(is_known, sizes, sizes[is_known].min() if is_known.any() else 0)


def _orders(
    numbers: np.ndarray, lines: Lines, suborders: dict[tuple[int, ...] | None, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns `order` and `context`, given each row's line of an order or an array."""
    firsts, contexts = np.zeros(len(lines), np.int64), np.zeros(len(lines), np.uint32)
    is_used = np.zeros(len(lines), bool)
    is_used[numbers] = True
    distinct = np.flatnonzero(is_used)
    for start in range(0, len(distinct), _LINES_AT_ONCE):
        part = distinct[start : start + _LINES_AT_ONCE]
        parsed = lines.parse_as(part, list[tuple[Int64, ...] | _Ordered])
        orders = [each.order if isinstance(each, _Ordered) else each for each in parsed]
        firsts[part] = [order[0] if order else 0 for order in orders]
        contexts[part] = [
            suborders.setdefault(order[1:] if order else None, len(suborders)) for order in orders
        ]
    return firsts.take(numbers), len(lines) + contexts.take(numbers)
