"""The tables that say what a file holds, whether they come from its index or from a scan.

There is a row for each scalar, chunk and block of statistics. Rows have fixed sizes, so that numpy
can select among millions. What has no fixed size is a **line** of JSON, which rows refer to by its
number. `Tables` reads both, and `TableBuilder` fills them.
"""

import base64
import dataclasses
import functools
import hashlib
import itertools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._format import boxes, headers, wire
from summarystore._format.framing import Buffer
from summarystore._format.headers import (
    ArrayHeader,
    BoxHeader,
    ChunkHeader,
    ChunkLines,
    HexId,
    Host,
    Int64,
    Series,
    SummaryCount,
)
from summarystore._format.records import (
    UNCOUNTED,
    Array,
    Box,
    Call,
    Chunk,
    Frozen,
    Note,
    Scalars,
    StockCopy,
)
from summarystore._format.statistics import TALLY, Block

_T = TypeVar("_T")

FOREIGN = -1
"""The `seq` of another writer's value."""

NO_LINE = 0
"""The number of the line `null`."""

_RECORD = [("offset", "<i8"), ("size", "<u4"), ("seq", "<i8"), ("context", "<u4")]
_VALUE = [
    *_RECORD,
    ("slot", "<i4"),  # The value's position in its event.
    ("step", "<i8"),
    ("wall_time", "<f8"),
    ("clock", "<f8"),
    ("call", "<u8"),
    ("order", "<i8"),
    ("series", "<u4"),
    ("nonfinite", "u1"),
]
SCALAR_ROW = np.dtype([*_VALUE, ("bits", "<u8")])
CHUNK_ROW = np.dtype(
    [
        *_VALUE,
        ("array", "<u4"),
        ("box", "<u4"),
        ("names", "<u4"),
        ("position", "<i8"),
        ("count", "<i8"),
        ("total", "<i8"),
    ]
)
BLOCK_ROW = np.dtype(
    [
        *_RECORD,
        ("tags", "<u4"),
        ("tally", "<u4"),
        ("first_step", "<i8"),
        ("last_step", "<i8"),
        ("first_clock", "<f8"),
        ("last_clock", "<f8"),
        ("nonfinite", "u1"),
        ("nonfinite_step", "<i8"),
    ]
)
ROWS = SCALAR_ROW, CHUNK_ROW, BLOCK_ROW
_CHUNK_COLUMNS = CHUNK_ROW.names or ()
_LINE_COLUMNS = "context", "series", "array", "box", "names", "tags", "tally"


def line_columns(rows: np.ndarray) -> list[str]:
    """Return the columns that hold numbers of lines."""
    return [name for name in _LINE_COLUMNS if name in (rows.dtype.names or ())]


def is_foreign(rows: np.ndarray) -> np.ndarray:
    return rows["seq"] == FOREIGN


def place(offset: int, slot: int) -> int:
    """Return a number for a row that is unique within the file, and sorts by order of writing."""
    return offset + max(0, slot)


def places(rows: np.ndarray) -> np.ndarray:
    """Return the `place` of each row."""
    return rows["offset"] + np.maximum(0, rows["slot"])


class Context(Frozen, frozen=True, kw_only=True, array_like=True):
    """The line that holds the fields which many calls have in common. The rest are columns."""

    job: HexId
    host: Host = 0
    count: SummaryCount = UNCOUNTED
    at: tuple[Int64, ...] = ()
    suborder: tuple[Int64, ...] | None = None
    """The order after its first number, which is a column. It is None for an empty order."""
    ignores_inf: bool = False

    def call(self, number: int, step: int, wall_time: float, clock: float, first: int) -> Call:
        """Return the call of a row, given its columns `call`, `step`, and so on to `order`."""
        return Call(
            job=self.job,
            id=number,
            count=self.count,
            step=step,
            wall_time=wall_time,
            clock=clock,
            order=() if self.suborder is None else (first, *self.suborder),
            at=self.at,
            host=self.host,
            ignores_inf=self.ignores_inf,
        )


def _parse_line(line: bytes, expected: type[_T]) -> _T:
    with headers.parsing("the index"):
        return headers.parse(line, expected)


# The files of a log repeat each other's series and contexts.
_context = functools.lru_cache(maxsize=1 << 14)(functools.partial(_parse_line, expected=Context))
_series = functools.lru_cache(maxsize=1 << 14)(functools.partial(_parse_line, expected=Series))


@functools.lru_cache(maxsize=1024)
def _tags(line: bytes) -> tuple[str, ...]:
    return _parse_line(line, tuple[str, ...])


@functools.lru_cache(maxsize=1024)
def _tally(line: bytes) -> np.ndarray:
    with headers.parsing("the index"):
        return np.array(headers.parse(line, list[tuple[Int64, ...]]), TALLY)


class Lines:
    """Numbered lines in one buffer, which takes a tenth of the memory of a list of them."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
        self._ends = ends.astype(np.uint32) if len(text) < 1 << 32 else ends

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, number: int) -> bytes:
        return self.text[self._ends.item(number - 1) + 1 if number else 0 : self._ends.item(number)]

    def joined(self, numbers: np.ndarray) -> bytes:
        """Return these lines, with commas between them."""
        numbers = numbers.astype(np.intp)
        is_cut = np.ones(len(numbers) + 1, bool)  # Lines that follow each other stay together.
        is_cut[1:-1] = numbers[1:] != numbers[:-1] + 1
        firsts, lasts = numbers[is_cut[:-1]], numbers[is_cut[1:]]
        starts = np.where(firsts, self._ends[firsts - 1] + 1, 0)
        spans = map(slice, starts.tolist(), self._ends[lasts].tolist())
        return b",".join(map(self.text.__getitem__, spans)).replace(b"\n", b",")

    def parse_as(self, numbers: np.ndarray, expected: type[list[_T]]) -> list[_T]:
        """Parse many lines in one go, as a list of the type `expected`."""
        values = _parse_line(b"[%b]" % self.joined(numbers), expected)
        if len(values) != len(numbers):
            raise CorruptDataError("the index has a line that is not one value")
        return values


class ChunkRow(Frozen, frozen=True, kw_only=True):
    """All that the tables say of one chunk.

    It is pickled to the workers of an extraction without its tables, and parses only what it is
    asked for. Each method raises `CorruptDataError` if a line is malformed.
    """

    offset: int
    size: int
    seq: int
    position: int
    call_id: int
    step: int
    wall_time: float
    clock: float
    first_order: int
    context_line: bytes
    series_line: bytes
    array_line: bytes
    box_line: bytes
    names_line: bytes

    def call(self) -> Call:
        context = _context(self.context_line)
        return context.call(self.call_id, self.step, self.wall_time, self.clock, self.first_order)

    def header(self) -> Array:
        with headers.parsing("an array's header"):
            header = headers.parse(self.array_line, ArrayHeader)
            return header.to_array(self.call(), _series(self.series_line))

    def box(self, array: Array) -> Box:
        with headers.parsing("a chunk's header"):
            header = headers.parse(self.box_line, BoxHeader)
            if header.start is not None:  # Version 1 has everything on this line.
                return header.to_box(array, header.start, header.names)
            (names,) = headers.parse(b"[%b]" % self.names_line, list[tuple[str, ...] | None])
            return header.to_box(array, boxes.corner(self.position, array.shape), names)

    def codec(self) -> str:
        return _parse_line(self.box_line, BoxHeader).codec

    def inline(self) -> bytes | None:
        """Return the chunk's data, if the index holds a copy."""
        return _parse_line(self.box_line, BoxHeader).data

    def checked_data(self, payload: Buffer) -> Buffer:
        """Return the data in the payload at `offset`, if that is the chunk that was promised."""
        content, data = wire.carried(payload)
        with headers.parsing("a chunk's header"):
            stored = headers.parse(content, ChunkHeader)
            promised = headers.parse(self.box_line, BoxHeader)
            start = stored.start or stored.box.start or ()
            is_promised = (
                stored.seq == self.seq
                and (stored.call is None or int(stored.call.id, 16) == self.call_id)
                and boxes.flat_position(start, stored.array.shape) == self.position
                and (stored.box.size, stored.box.extent) == (promised.size, promised.extent)
                and (stored.box.codec, stored.box.stats) == (promised.codec, promised.stats)
            )
        if not is_promised:
            raise CorruptDataError("the file has changed, and another record is there now")
        return data


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Tables:
    """What one file holds. Several files may share `lines`.

    The methods that take the number of a line raise `CorruptDataError` if it is malformed.
    """

    scalars: np.ndarray
    chunks: np.ndarray
    blocks: np.ndarray
    lines: Lines
    notes: Sequence[Note]

    @property
    def rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.scalars, self.chunks, self.blocks

    @property
    def size_bytes(self) -> int:
        return self.scalars.nbytes + self.chunks.nbytes + self.blocks.nbytes + len(self.lines.text)

    def series(self, line: int) -> Series:
        return _series(self.lines[line])

    def context(self, line: int) -> Context:
        return _context(self.lines[line])

    def array(self, line: int) -> ArrayHeader:
        with headers.parsing("an array's header"):
            return headers.parse(self.lines[line], ArrayHeader).checked()

    def box(self, line: int) -> BoxHeader:
        return _parse_line(self.lines[line], BoxHeader)

    def boxes(self, lines: np.ndarray) -> list[BoxHeader]:
        return self.lines.parse_as(lines, list[BoxHeader])

    def names(self, rows: np.ndarray) -> list[list[str] | None]:
        """Return the names of the items that each of these rows of `chunks` touches."""
        found = self.lines.parse_as(rows["names"], list[list[str] | _Named | None])
        return [each.names if isinstance(each, _Named) else each for each in found]

    def call(self, row: np.void) -> Call:
        """Return the call of one row of `scalars` or `chunks`."""
        of = dict(zip(row.dtype.names or (), row.item(), strict=True))
        context = self.context(of["context"])
        return context.call(of["call"], of["step"], of["wall_time"], of["clock"], of["order"])

    def chunk_row(self, number: int) -> ChunkRow:
        """Return row `number` of `chunks`, which must be one of ours."""
        row = dict(zip(_CHUNK_COLUMNS, self.chunks.item(number), strict=True))
        return ChunkRow(
            offset=row["offset"],
            size=row["size"],
            seq=row["seq"],
            position=row["position"],
            call_id=row["call"],
            step=row["step"],
            wall_time=row["wall_time"],
            clock=row["clock"],
            first_order=row["order"],
            context_line=self.lines[row["context"]],
            series_line=self.lines[row["series"]],
            array_line=self.lines[row["array"]],
            box_line=self.lines[row["box"]],
            names_line=self.lines[row["names"]],
        )

    def tags(self, line: int) -> tuple[str, ...]:
        """Return the tags of a block."""
        return _tags(self.lines[line])

    def tally(self, block: np.void) -> np.ndarray:
        """Return a `statistics.TALLY` for each of the tags of one row of `blocks`."""
        tally = _tally(self.lines[block["tally"]]).copy()
        if tally.shape != (len(self.tags(block["tags"])),):
            raise CorruptDataError("the index has a tally that does not match its tags")
        tally["first_step"] += block["first_step"]
        tally["last_step"] += block["last_step"]
        return tally


class _Named(Frozen, frozen=True, kw_only=True):
    """In version 1, a row's line of names is that of its box."""

    names: list[str] | None = None


def share_lines(parts: Sequence[Tables]) -> list[Tables]:
    """Return the same tables with one `Lines` for all, which has each line once."""
    numbers, renumbered = {b"null": NO_LINE}, {}
    for lines in dict.fromkeys(part.lines for part in parts):
        found = [numbers.setdefault(line, len(numbers)) for line in lines.text.split(b"\n")[:-1]]
        renumbered[lines] = np.array(found, np.uint32)
    shared, joined = Lines(b"\n".join([*numbers, b""])), []
    for part in parts:
        scalars, chunks, blocks = copies = [rows.copy() for rows in part.rows]
        for rows in filter(len, copies):
            for name in line_columns(rows):
                rows[name] = renumbered[part.lines][rows[name]]
        joined.append(
            dataclasses.replace(part, scalars=scalars, chunks=chunks, blocks=blocks, lines=shared)
        )
    return joined


_STRUCT_CODES = {"i8": "q", "u8": "Q", "i4": "i", "u4": "I", "u1": "B", "f8": "d"}
# So many lines are remembered, to be stored once. Those that never recur must not fill memory.
_SHARED_LINES = 1 << 16
# The index holds a copy of the data of curves and members, so that plots and tables read no chunks.
# These bound that copy for each element or item, and in all.
_INLINE_ITEM_BYTES = 64
_INLINE_BYTES = 1 << 20


class _GrowingTable:
    """Rows that are added one at a time. Packing one with `struct` is far quicker than numpy."""

    def __init__(self, dtype: np.dtype) -> None:
        codes = {name: _STRUCT_CODES[dtype[name].str[1:]] for name in dtype.names or ()}
        if "bits" in codes:
            codes["bits"] = "8s"
        self.pack = struct.Struct("<" + "".join(codes.values())).pack
        self.new = bytearray()
        self._built = np.zeros(0, dtype)

    @property
    def size_bytes(self) -> int:
        return self._built.nbytes + len(self.new)

    def build(self) -> np.ndarray:
        """Return all rows in file order. They are shared with the caller, and not copied."""
        if self.new:
            new: np.ndarray = np.frombuffer(self.new, self._built.dtype)
            self.new = bytearray()
            if (np.diff(new["offset"]) < 0).any():
                new = new[np.argsort(new["offset"], kind="stable")]
            self._built = np.concatenate([self._built, new]) if len(self._built) else new
        return self._built


class TableBuilder:
    """Collects the tables of one file, as it is written or scanned.

    Attributes:
        foreign_job: Other writers name no job, so their values get one from the file's name.
    """

    def __init__(self, file_name: str = "") -> None:
        digest = hashlib.blake2b(file_name.encode(errors="surrogatepass"), digest_size=8)
        self.foreign_job = digest.hexdigest()
        self._scalars, self._chunks, self._blocks = map(_GrowingTable, ROWS)
        self._notes: list[Note] = []
        self._text = bytearray(b"null\n")
        self._line_count = 1
        self._shared: dict[bytes, int] = {}
        self._series: dict[Series, int] = {}
        self._scalar_series: dict[tuple[str, str], int] = {}
        self._contexts: dict[Context, int] = {}

    @property
    def size_bytes(self) -> int:
        rows = self._scalars.size_bytes + self._chunks.size_bytes + self._blocks.size_bytes
        return rows + len(self._text)

    def build(self) -> Tables:
        """Return the tables so far. More rows can be added afterwards."""
        return Tables(
            scalars=self._scalars.build(),
            chunks=self._chunks.build(),
            blocks=self._blocks.build(),
            lines=Lines(bytes(self._text)),
            notes=tuple(self._notes),
        )

    def line(self, text: bytes) -> int:
        """Return the number of a line with this text, which is added unless it recently was."""
        number = self._shared.get(text)
        if number is None:
            if len(self._shared) >= _SHARED_LINES:
                self._shared.clear()
            number = self._shared[text] = self._new_line(text)
        return number

    def _new_line(self, text: bytes) -> int:
        self._text += text + b"\n"
        self._line_count += 1
        return self._line_count - 1

    def series(self, series: Series) -> int:
        """Return the number of the line of `series`."""
        number = self._series.get(series)
        if number is None:
            number = self._series[series] = self.line(headers.series_json(series))
        return number

    def scalar_series(self, tag: str, dtype: str) -> int:
        number = self.series(Series(tag=tag, kind="scalar", dtype=dtype))
        self._scalar_series[tag, dtype] = number
        return number

    def has_tag(self, tag: str) -> bool:
        return any(tag == series.tag for series in self._series)

    def context_of(self, call: Call) -> int:
        """Return the number of the line of the call's `Context`."""
        context = Context(
            job=call.job,
            host=call.host,
            count=call.count,
            at=call.at,
            suborder=call.order[1:] if call.order else None,
            ignores_inf=bool(call.ignores_inf),
        )
        return self._contexts.get(context) or self.context(context)

    def context(self, context: Context) -> int:
        """Return the number of the line of `context`."""
        number = self._contexts.get(context)
        if number is None:
            number = self._contexts[context] = self.line(headers.dump(context))
        return number

    def add(
        self,
        record: Scalars | Chunk | StockCopy | Note | Block,
        *,
        offset: int,
        size: int,
        seq: int,
        lines: ChunkLines | None = None,
    ) -> None:
        """Add the rows of one of our records. A preview has none.

        Args:
            record: What the record says.
            offset: Where its frame starts in the file.
            size: The size of its frame.
            seq: Its number among its writer's records.
            lines: A chunk's JSON, if the caller has made it already.
        """
        if isinstance(record, Scalars):
            self.add_scalars([record], [size], offset, seq)
        elif isinstance(record, Chunk):
            lines = lines or ChunkLines.of(record.array, record.box)
            self._add_chunk(record, lines, offset, size, seq)
        elif isinstance(record, Block):
            self._add_block(record, offset, size, seq)
        elif isinstance(record, Note):
            self.add_note(record)

    def add_note(self, note: Note) -> None:
        self._notes.append(note)

    def add_scalars(
        self, batch: Iterable[Scalars], sizes: Iterable[int], offset: int, first_seq: int
    ) -> None:
        """Add the rows of records that follow each other from `offset`, given their sizes."""
        rows, pack, known = self._scalars.new, self._scalars.pack, self._scalar_series
        for seq, record, size in zip(itertools.count(first_seq), batch, sizes):
            call, context = record.call, self.context_of(record.call)
            for slot, value in enumerate(record.values):
                number = value.number
                rows += pack(  # The columns of `SCALAR_ROW`.
                    offset,
                    size,
                    seq,
                    context,
                    slot,
                    call.step,
                    call.wall_time,
                    call.clock,
                    call.id,
                    call.order[0] if call.order else 0,
                    known.get((value.tag, value.dtype))
                    or self.scalar_series(value.tag, value.dtype),
                    math.isnan(number) if call.ignores_inf else not math.isfinite(number),
                    value.bits,
                )
            offset += size

    def _add_chunk(self, chunk: Chunk, lines: ChunkLines, offset: int, size: int, seq: int) -> None:
        array, box, call = chunk.array, chunk.box, chunk.array.call
        box_line = lines.box
        if _is_copied_to_index(chunk):
            box_line = b'%b,"data":"%b"}' % (box_line[:-1], base64.b64encode(chunk.data))
        self._chunks.new += self._chunks.pack(  # The columns of `CHUNK_ROW`.
            offset,
            size,
            seq,
            self.context_of(call),
            0,
            call.step,
            call.wall_time,
            call.clock,
            call.id,
            call.order[0] if call.order else 0,
            self.series(lines.series),
            box.stats is not None and box.stats.stats.first_nonfinite is not None,
            self.line(lines.array),
            self.line(box_line),
            NO_LINE if lines.names is None else self._new_line(lines.names),
            boxes.flat_position(box.start, array.shape),
            math.prod(box.size),
            math.prod(array.shape),
        )

    def _add_block(self, block: Block, offset: int, size: int, seq: int) -> None:
        tags, tally = block.tally()
        first_step, last_step = tally["first_step"].min(), tally["last_step"].max()
        # Counted from the block's own range, the tallies of most blocks are the same line.
        tally["first_step"] -= first_step
        tally["last_step"] -= last_step
        nonfinite_steps = block.step[block.nonfinite]
        self._blocks.new += self._blocks.pack(  # The columns of `BLOCK_ROW`.
            offset,
            size,
            seq,
            self.context(Context(job=block.job, host=block.host, count=0, suborder=())),
            self.line(headers.to_json(tags)),
            self.line(headers.dump(tally.tolist())),
            first_step,
            last_step,
            block.calls["clock"].min(),
            block.calls["clock"].max(),
            len(nonfinite_steps) > 0,
            nonfinite_steps.min() if len(nonfinite_steps) else 0,
        )

    def add_scalar_rows(self, rows: np.ndarray) -> None:
        """Add rows of `SCALAR_ROW` that a scan has read in bulk."""
        self._scalars.new += rows.tobytes()

    def add_foreign_scalar(
        self,
        *,
        offset: int,
        slot: int,
        step: int,
        wall_time: float,
        series: int,
        nonfinite: bool,
        bits: int,
        size: int,
    ) -> None:
        """Add another writer's scalar. `size` is its share of its record."""
        self._scalars.new += self._scalars.pack(  # The columns of `SCALAR_ROW`.
            offset,
            size,
            FOREIGN,
            self._foreign_context(),
            slot,
            step,
            wall_time,
            wall_time,
            0,
            0,
            series,
            nonfinite,
            bits.to_bytes(8, "little"),
        )

    def add_foreign_value(
        self,
        *,
        offset: int,
        slot: int,
        step: int,
        wall_time: float,
        series: int,
        nonfinite: bool,
        size: int,
        line: int,
        group: int,
        part: int,
        count: int,
        total: int,
    ) -> None:
        """Add another writer's value that is not a scalar, and that `line` describes.

        The values of one `group` are the parts of a summary, which is complete once their
        counts add up to `total`.
        """
        self._chunks.new += self._chunks.pack(  # The columns of `CHUNK_ROW`.
            offset,
            size,
            FOREIGN,
            self._foreign_context(),
            slot,
            step,
            wall_time,
            wall_time,
            group,
            0,
            series,
            nonfinite,
            line,
            line,
            NO_LINE,
            part,
            count,
            total,
        )

    def _foreign_context(self) -> int:
        return self.context(Context(job=self.foreign_job))


def _is_copied_to_index(chunk: Chunk) -> bool:
    array, size = chunk.array, chunk.box.size
    if not (0 < array.curves <= headers.FEW_CURVES or array.member):
        return False
    items = math.prod(size) if array.curves else size[0] if array.batch else 1
    return len(chunk.data) <= min(_INLINE_BYTES, _INLINE_ITEM_BYTES * items)
