"""The record that ends a finished file and holds its tables, so that a reader need not scan it.

On a bucket a log is thousands of small segments, and a request for each would be slow. So an index
may also **roll up** the segments before its own. A reader fetches the index of a writer's last
segment, then that of the last segment which it still lacks, and so on. `Rollup` keeps that chain
short, while it repeats each table only a few times.
"""

import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._format import columns, events, framing, headers, tables, version_1, wire
from summarystore._format.framing import Buffer
from summarystore._format.headers import Count, Header, HexId
from summarystore._format.records import Frozen, Note
from summarystore._format.tables import Lines, Tables

TAIL_BYTES = 16 << 10
"""How much of a file's end is read first, in the hope that it holds the whole index."""

_HEAD_BYTES = 512
_TRAILER = struct.Struct("<Q8s")  # The offset of the index's own frame, and `_MAGIC`.
_MAGIC = b"SSINDEX1"
_TABLES = "scalars", "chunks", "blocks"
_FILE_ROW = np.dtype([(n, "<i8") for n in ("number", "size", "first_seq", "last_seq", *_TABLES)])


class Indexed(Frozen, frozen=True, kw_only=True):
    """One file that an index describes."""

    number: int
    """Its number among the writer's files, or -1 where the index does not say."""
    size_bytes: int
    """The file's size. For the index's own file this stops before the index."""
    first_seq: int
    """The number of its marker."""
    last_seq: int
    """The number of its index."""
    tables: Tables


class Index(Frozen, frozen=True, kw_only=True):
    writer: str
    closed: bool
    """Whether the writer ended with this file."""
    own: Indexed
    earlier: Sequence[Indexed] = ()
    """The segments before this one that the index rolls up. They share its lines."""


class _IndexHeader(Frozen, frozen=True, kw_only=True):
    closed: bool
    lengths: list[Count]


def encode(index: Index, wall_time: float, version: int) -> list[Buffer]:
    files = [*index.earlier, index.own]
    file_rows = [
        (file.number, file.size_bytes, file.first_seq, file.last_seq, *map(len, file.tables.rows))
        for file in files
    ]
    # Bytes are joined because `np.concatenate` compares the dtypes of all parts, field by field.
    rows = [
        np.frombuffer(b"".join([file.tables.rows[table].tobytes() for file in files]), dtype)
        for table, dtype in enumerate(tables.ROWS)
    ]
    notes = [
        [position, note.wall_time, note.job, note.fields]
        for position, file in enumerate(files)
        for note in file.tables.notes
    ]
    text = index.own.tables.lines.text + headers.to_json(notes)
    lengths, data = columns.pack([np.array(file_rows, _FILE_ROW), *rows], text)
    members = headers.dump(_IndexHeader(closed=index.closed, lengths=lengths))
    header = headers.header(index.writer, index.own.last_seq, "index", members, version)
    return wire.carrier(wall_time, 0, header, data + _TRAILER.pack(index.own.size_bytes, _MAGIC))


def find(
    read: Callable[[int, int], bytes], size: int, *, tail_bytes: int | None = None
) -> Index | None:
    """Return the index of a file, if it ends with one that fits it. Reads only the file's ends.

    Args:
        read: Gives the file's bytes, from an offset and of a size.
        size: The file's size.
        tail_bytes: How much to read first. If it is given, the file's start is taken on trust, so
            an index of up to this size costs one read.
    """
    tail_at = max(0, size - (tail_bytes or TAIL_BYTES))
    tail = read(tail_at, size - tail_at)
    trailer = tail[-_TRAILER.size - framing.FOOTER_BYTES : -framing.FOOTER_BYTES]
    if len(trailer) != _TRAILER.size or not trailer.endswith(_MAGIC):
        return None
    offset, _ = _TRAILER.unpack(trailer)
    if not 0 < size - offset <= columns.MAX_BYTES:
        return None
    frame = tail[offset - tail_at :] if offset >= tail_at else read(offset, tail_at - offset) + tail
    try:
        index = decode(framing.unframe(frame))
    except CorruptDataError:
        return None
    if tail_at and tail_bytes:
        return index
    # A file that was spliced from two may end in an index whose offset happens to be right. So the
    # file must also start with that index's marker, whose header is known but for the version.
    head = read(0, _HEAD_BYTES) if tail_at else tail[:_HEAD_BYTES]
    _, _, marker = headers.header(index.writer, index.own.first_seq, "marker").partition(b",")
    return index if marker[:-1] in head else None


def decode(payload: Buffer) -> Index:
    """Return the index in a record's payload, or raise `CorruptDataError`."""
    content, data = wire.carried(payload)
    header = events.parse_header(content)
    with headers.parsing("the index"):
        offset, _ = _TRAILER.unpack(data[-_TRAILER.size :])
        packed = data[: -_TRAILER.size]
        if header.v == version_1.VERSION:
            return _decode_version_1(content, packed, offset)
        index = _decode(header, headers.parse(content, _IndexHeader), packed)
        if (index.own.size_bytes, index.own.last_seq) != (offset, header.seq):
            raise ValueError("it is that of another file")
        return index


def _decode(header: Header, members: _IndexHeader, packed: Buffer) -> Index:
    (file_rows, *rows), text = columns.unpack([_FILE_ROW, *tables.ROWS], members.lengths, packed)
    counts = np.stack([file_rows[table] for table in _TABLES], axis=1)
    if (
        file_rows.view("<i8").min() < 0
        or counts.max() > max(members.lengths)  # Or their sum could overflow.
        or counts.sum(axis=0).tolist() != list(map(len, rows))
    ):
        raise ValueError("its files do not match its rows")
    end_of_lines = text.rindex(b"\n") + 1
    lines = Lines(text[:end_of_lines])
    _check_rows(rows, lines, file_rows["size"], counts)

    notes: list[list[Note]] = [[] for _ in range(len(file_rows))]
    listed = headers.parse(text[end_of_lines:], list[tuple[Count, float, HexId, dict[str, Any]]])
    for position, wall_time, job, fields in listed:
        notes[position].append(headers.checked_note(wall_time=wall_time, job=job, fields=fields))

    ends = np.cumsum(counts, axis=0)
    files = []
    for row, firsts, lasts, own_notes in zip(
        file_rows.tolist(), (ends - counts).tolist(), ends.tolist(), notes, strict=True
    ):
        number, size, first_seq, last_seq, *_ = row
        scalars, chunks, blocks = (t[a:b] for t, a, b in zip(rows, firsts, lasts, strict=True))
        own = Tables(scalars=scalars, chunks=chunks, blocks=blocks, lines=lines, notes=own_notes)
        files.append(
            Indexed(
                number=number, size_bytes=size, first_seq=first_seq, last_seq=last_seq, tables=own
            )
        )
    return Index(writer=header.writer, closed=members.closed, own=files[-1], earlier=files[:-1])


def _decode_version_1(content: Buffer, packed: Buffer, offset: int) -> Index:
    header = headers.parse(content, version_1.Version1IndexHeader)
    found = version_1.decode_tables(header, packed)
    _check_rows(found.rows, found.lines, np.array([offset]), np.array([[*map(len, found.rows)]]))
    own = Indexed(
        number=-1, size_bytes=offset, first_seq=header.first_seq, last_seq=header.seq, tables=found
    )
    return Index(writer=header.writer, closed=header.closed, own=own)


def _check_rows(
    all_rows: Sequence[np.ndarray], lines: Lines, sizes: np.ndarray, counts: np.ndarray
) -> None:
    """Refuse rows that point nowhere, given each file's size and its number of rows per table."""
    for rows, of_files in zip(all_rows, counts.T, strict=True):
        if not len(rows):
            continue
        if any(rows[name].max() >= len(lines) for name in tables.line_columns(rows)):
            raise ValueError("a row names a line that is not there")
        if min(rows["seq"].min(), rows["offset"].min()) < 0:
            raise ValueError("a row has a negative number")
        if (rows["offset"] > np.repeat(sizes, of_files) - rows["size"]).any():
            raise ValueError("a row lies outside the file")


_NAME = re.compile(r"(.*events\.out\.tfevents\.\d+\.\d{6}\.[0-9a-f]{16}\.)(\d{8})", re.DOTALL)


def file_name(opened: float, writer: str, number: int) -> str:
    """Return a name that sorts after those of every earlier writer and file."""
    return f"events.out.tfevents.{opened:.6f}.{writer}.{number:08d}"


def parse_name(path: str) -> tuple[str, int] | None:
    """Return the part of a path that one writer's files have in common, and the file's number."""
    found = _NAME.fullmatch(path)
    return (found[1], int(found[2])) if found else None


ROUND = 64
"""Segments are rolled up in rounds of this many. The last of a round rolls up all of it."""

MAX_LINKS = 12
"""The most indexes that a reader needs for an unfinished round."""

# A writer's chain has two links, and one more for this many segments.
_SEGMENTS_PER_LINK = 28
_MAX_HELD_BYTES = 16 << 20
# Tables that are larger than this, and than this share of their segment, are costly to repeat.
_CHEAP_BYTES = 16 << 10
_CHEAP_SHARE = 0.05


class Rollup:
    """Holds the tables of the current round, and chooses which of them each index repeats."""

    def __init__(self) -> None:
        self._held: list[Indexed] = []
        self._links: list[int] = []
        """How many segments each index of the chain covers."""

    def extend(self, own: Indexed) -> list[Indexed]:
        """Return the segments for the index of `own`, which comes last, with shared lines."""
        self._held.append(own)
        while len(self._held) > 1 and self._table_bytes() > _MAX_HELD_BYTES:
            del self._held[0]
        files = self._held[-self._next_link(own.number + 1) :]
        if len(files) == 1:
            return files
        shared = tables.share_lines([file.tables for file in files])
        return [file.replace(tables=each) for file, each in zip(files, shared, strict=True)]

    def finish(self, size_bytes: int) -> None:
        """Note the whole size, with its index, of the segment that `extend` was last given."""
        self._held[-1] = self._held[-1].replace(size_bytes=size_bytes)
        if (self._held[-1].number + 1) % ROUND == 0:
            self._held, self._links = [], []

    def _table_bytes(self) -> int:
        return sum(file.tables.size_bytes for file in self._held)

    def _next_link(self, count: int) -> int:
        """Return how many segments the index of the writer's `count`-th segment covers."""
        if count % ROUND == 0:
            return ROUND
        stored = sum(file.size_bytes for file in self._held)
        most = MAX_LINKS
        if self._table_bytes() <= max(_CHEAP_BYTES * len(self._held), _CHEAP_SHARE * stored):
            most = min(most, 2 + count // _SEGMENTS_PER_LINK - count // ROUND)
        links, link = self._links, 1
        if len(links) >= most:
            # The fewer links there may be, the sooner a long one has to be taken in again.
            while links and (
                len(links) >= most or links[-1] == 1 or 2 * links[-1] * (most - 1) ** 2 <= link**2
            ):
                link += links.pop()
        links.append(link)
        return link
