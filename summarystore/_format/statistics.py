"""The record that holds what `stats_every` measured: a block of a few tags and many steps.

A training step gives a row for each of perhaps hundreds of tags, and a reader usually wants one
tag over all steps. So `Gatherer` collects some steps and cuts them into blocks by tag, and the
reader fetches only the blocks whose tags, as the index lists them, include its own.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Self

import msgspec
import numpy as np

from summarystore._format import columns, headers, wire
from summarystore._format.framing import Buffer
from summarystore._format.headers import Count, HexId, Host, Int64, Lengths
from summarystore._format.records import Call, Frozen, Row, StepStatistics

_CALL = np.dtype(
    [("step", "<i8"), ("wall_time", "<f8"), ("clock", "<f8"), ("id", "<u8"), ("order", "<i8")]
)
_CELL = np.dtype([("call", "<u4"), ("row", "<u4"), ("values", "<f8", 7)])
TALLY = np.dtype(
    [
        ("count", "<i8"),
        ("steps", "<i8"),  # Distinct ones.
        ("first_step", "<i8"),
        ("last_step", "<i8"),
        ("stride", "<i8"),  # The greatest common divisor of the steps' differences.
        ("repeated", "<i8"),  # Rows with the step and `at` of another.
        ("nonfinite", "<i8"),
        ("at_ndim", "<i8"),  # The longest `at`.
        ("ignores_inf", "<i8"),  # 1 if any row does.
    ]
)
"""What the index says of one tag in a block."""

_ZERO_COUNT, _NAN_COUNT, _INF_COUNT = 4, 5, 6  # Positions in a line of `values`.
# What is gathered becomes up to this many blocks, if each is still worth its header.
_BLOCKS = 64
_LEAST_CELLS = 512


class Block(Frozen, frozen=True, kw_only=True, eq=False):
    """The rows of statistics of one job, in order of writing. Each property is a column of them."""

    job: str
    host: int
    rows: tuple[Row, ...]
    """The arrays that were measured, each with its whole `at`. The column `row` points here."""
    calls: np.ndarray
    """The step, times, id and order of each call."""
    cells: np.ndarray
    """For each row of statistics, its values and its positions in `calls` and `rows`."""

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def row(self) -> np.ndarray:
        return self.cells["row"]

    @property
    def values(self) -> np.ndarray:
        """A line for each row, as `stats.row` gives it."""
        return self.cells["values"]

    @property
    def step(self) -> np.ndarray:
        return self._of_calls("step")

    @property
    def wall_time(self) -> np.ndarray:
        return self._of_calls("wall_time")

    @property
    def clock(self) -> np.ndarray:
        return self._of_calls("clock")

    @property
    def call(self) -> np.ndarray:
        """The id of each row's call."""
        return self._of_calls("id") + self._offsets().view(np.uint64)

    @property
    def order(self) -> np.ndarray:
        return self._of_calls("order") + self._offsets()

    @property
    def nonfinite(self) -> np.ndarray:
        """Whether there was a NaN, or an Inf that was not to be ignored."""
        minds_inf = np.array([not row.ignores_inf for row in self.rows], bool)[self.row]
        return (self.values[:, _NAN_COUNT] > 0) | ((self.values[:, _INF_COUNT] > 0) & minds_inf)

    def _of_calls(self, name: str) -> np.ndarray:
        return self.calls[name][self.cells["call"]]

    def _offsets(self) -> np.ndarray:
        return np.array([row.offset for row in self.rows], np.int64)[self.row]

    def take(self, chosen: np.ndarray) -> Self:
        """Return the block with only the rows that a mask, or an array of positions, selects."""
        return self.replace(cells=self.cells[chosen])

    def of_tags(self, tags: Collection[str]) -> Self:
        return self.take(np.array([row.tag in tags for row in self.rows], bool)[self.row])

    def call_of(self, position: int) -> Call:
        """Return the call behind one row. A block does not know its `count`."""
        step, wall_time, clock, first_id, order = self.calls.item(self.cells["call"][position])
        row = self.rows[self.row[position]]
        return Call(
            job=self.job,
            id=(first_id + row.offset) % (1 << 64),
            count=0,
            step=step,
            wall_time=wall_time,
            clock=clock,
            order=(order + row.offset,),
            at=row.at,
            host=self.host,
            ignores_inf=row.ignores_inf,
        )

    def compact(self) -> Self:
        """Return the same block without the calls and arrays that no row refers to."""
        cells = self.cells.copy()
        calls, cells["call"] = np.unique(cells["call"], return_inverse=True)
        used, cells["row"] = np.unique(cells["row"], return_inverse=True)
        rows = tuple([self.rows[number] for number in used.tolist()])
        return self.replace(rows=rows, calls=self.calls[calls], cells=cells)

    def tag_numbers(self) -> tuple[list[str], np.ndarray]:
        """Return the tags, and the number among them of each row's."""
        numbers: dict[str, int] = {}
        of_rows = [numbers.setdefault(row.tag, len(numbers)) for row in self.rows]
        return list(numbers), np.array(of_rows, np.intp)[self.row]

    def tally(self) -> tuple[list[str], np.ndarray]:
        """Return the tags that have rows, and a `TALLY` of each."""
        (tags, numbers), steps = self.tag_numbers(), self.step
        places: dict[tuple[int, ...], int] = {}
        described = [
            (places.setdefault(row.at, len(places)), len(row.at), row.ignores_inf)
            for row in self.rows
        ]
        at, at_ndim, ignores_inf = np.array(described, np.int64).T
        # Sorted like this, the rows of a tag lie together and a repeat follows its original.
        order = np.lexsort((at[self.row], steps, numbers))
        numbers, steps, rows = numbers[order], steps[order], self.row[order]
        is_first = np.diff(numbers, prepend=-1) != 0
        gaps = np.where(is_first, 0, np.diff(steps, prepend=0))
        is_new_step, firsts = is_first | (gaps != 0), np.flatnonzero(is_first)
        is_repeat = ~is_new_step & (np.diff(at[rows], prepend=-1) == 0)
        tally = np.zeros(len(firsts), TALLY)
        tally["count"] = np.diff(firsts, append=len(order))
        tally["first_step"], tally["last_step"] = steps[firsts], steps[firsts + tally["count"] - 1]
        for name, reduction, column in (
            ("steps", np.add, is_new_step),
            ("stride", np.gcd, gaps),
            ("repeated", np.add, is_repeat),
            ("nonfinite", np.add, self.nonfinite[order]),
            ("at_ndim", np.maximum, at_ndim[rows]),
            ("ignores_inf", np.maximum, ignores_inf[rows]),
        ):
            tally[name] = reduction.reduceat(column, firsts)
        return [tags[number] for number in numbers[firsts].tolist()], tally


class Gatherer:
    """Holds the rows of one job and host until they are cut into blocks."""

    def __init__(self, job: str, host: int) -> None:
        self._job, self._host = job, host
        self._calls: list[tuple[int, float, float, int, int]] = []
        self._numbers: list[np.ndarray] = []
        self._values: list[np.ndarray] = []
        self._rows: dict[Row, int] = {}
        # A compiled step passes the same tuple of rows each time, so each row is looked up only
        # once. The key has the tuple's identity, so the value keeps the tuple alive.
        self._seen: dict[tuple[int, tuple[int, ...], bool], tuple[np.ndarray, tuple[Row, ...]]] = {}

    def add(self, statistics: StepStatistics) -> None:
        """Keep the rows of one step. Their `values` are not copied, and must not change."""
        call, rows = statistics.call, statistics.rows
        key = id(rows), call.at, call.ignores_inf
        if key not in self._seen:
            whole = [
                row.replace(at=call.at + row.at, ignores_inf=row.ignores_inf or call.ignores_inf)
                for row in rows
            ]
            numbers = [self._rows.setdefault(row, len(self._rows)) for row in whole]
            self._seen[key] = np.array(numbers, np.uint32), rows
        self._calls.append((call.step, call.wall_time, call.clock, call.id, (*call.order, 0)[0]))
        self._numbers.append(self._seen[key][0])
        self._values.append(statistics.values)

    def blocks(self) -> Iterator[Block]:
        """Cut what was added into blocks of similar size, with all rows of a tag in one."""
        counts = list(map(len, self._numbers))
        cells = np.empty(sum(counts), _CELL)
        cells["call"] = np.repeat(np.arange(len(counts)), counts)
        cells["row"], cells["values"] = np.concatenate(self._numbers), np.concatenate(self._values)
        whole = Block(
            job=self._job,
            host=self._host,
            rows=tuple(self._rows),
            calls=np.array(self._calls, _CALL),
            cells=cells,
        )
        _, tags = whole.tag_numbers()
        of_tags = np.bincount(tags)
        block_of_tag = (np.cumsum(of_tags) - of_tags) // max(_LEAST_CELLS, len(cells) // _BLOCKS)
        numbers = block_of_tag.astype(np.uint8)[tags]
        order = np.argsort(numbers, kind="stable")
        for part in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            yield whole.take(part)


class _BlockHeader(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    job: HexId
    lengths: list[Count]
    host: Host = 0


def encode(writer: str, seq: int, block: Block) -> list[Buffer]:
    """Return the framed record of a block, which must be compact and not empty."""
    text = headers.to_json([msgspec.structs.astuple(row) for row in block.rows])
    lengths, data = columns.pack([block.calls, block.cells], text)
    members = headers.dump(_BlockHeader(job=block.job, lengths=lengths, host=block.host))
    step, wall_time, *_ = block.calls.item(0)
    return wire.carrier(wall_time, step, headers.header(writer, seq, "statistics", members), data)


def read(payload: Buffer) -> Block:
    """Return the block in a payload that the index points to, or raise `CorruptDataError`."""
    header, data = wire.carried(payload)
    with headers.parsing("a record of statistics"):
        return decode(header, data)


def decode(header: Buffer, data: Buffer) -> Block:
    """Return the block with this header and data. Raises one of `headers.MALFORMED`."""
    members = headers.parse(header, _BlockHeader)
    (calls, cells), text = columns.unpack([_CALL, _CELL], members.lengths, data)
    rows = _parse_rows(text)
    if not len(cells) or cells["call"].max() >= len(calls) or cells["row"].max() >= len(rows):
        raise ValueError("a row names a call or an array that is not there")
    counts = cells["values"][:, _ZERO_COUNT:]
    if not ((counts >= 0) & (counts < 2.0**63)).all():
        raise ValueError("the statistics' counts are not counts")
    return Block(job=members.job, host=members.host, rows=rows, calls=calls, cells=cells)


@functools.lru_cache(maxsize=64)  # The blocks of some tags describe the same arrays each time.
def _parse_rows(text: bytes) -> tuple[Row, ...]:
    listed = headers.parse(text, list[tuple[str, str, Lengths, tuple[Int64, ...], Int64, bool]])
    return tuple(
        Row(
            tag=tag,
            dtype=dtype,
            shape=headers.check_shape(shape),
            at=at,
            offset=offset,
            ignores_inf=ignores_inf,
        )
        for tag, dtype, shape, at, offset, ignores_inf in listed
    )
