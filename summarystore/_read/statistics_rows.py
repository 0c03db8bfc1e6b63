"""Reads rows of statistics from their blocks."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from summarystore import _kinds
from summarystore._errors import CorruptDataError
from summarystore._format import statistics
from summarystore._format.records import Call, Row
from summarystore._format.statistics import Block
from summarystore._read import grouping, readahead
from summarystore._read.body import StatisticsBody
from summarystore._read.files import EventFile
from summarystore._read.filters import Filter
from summarystore._read.run import Run
from summarystore._read.summary import Summary
from summarystore._read.vocabulary import Numbering
from summarystore._threads import Pool

_FROM_BLOCK: list[Any] = [
    ("step", "i8"),
    ("wall_time", "f8"),
    ("clock", "f8"),
    ("call", "u8"),
    ("order", "i8"),
    ("nonfinite", "?"),
    ("values", "f8", 7),
]
_NUMBERS = ["tag", "at", "array", "job", "block", "position"]
ROW = np.dtype([*_FROM_BLOCK, ("host", "u4"), *((name, "i4") for name in _NUMBERS)], align=True)
"""`position` is the row's in its block. `at` and `array` are numbered by the `RowReader`."""

_REMOTE_THREADS = 16
_BLOCKS_AT_ONCE = 256
_WINDOW_ROWS = 1 << 17


class RowReader:
    """One pass over the rows that a filter selects, or over the non-finite ones among them.

    A damaged block is noted as a loss.
    """

    def __init__(self, run: Run, wanted: Filter, *, only_nonfinite: bool = False) -> None:
        self._only_nonfinite = only_nonfinite
        self._run, self._catalog, self._wanted = run, run.catalog, wanted
        self.arrays: Numbering[Row] = Numbering()
        self.ats: Numbering[tuple[int, ...]] = Numbering()
        self._described: dict[tuple[Row, ...], np.ndarray] = {}

    def read(self, numbers: np.ndarray, tags: np.ndarray) -> np.ndarray:
        """The rows of these tags in these blocks: by step and order of writing, and each once."""
        return self._arranged(list(self._each(numbers, tags)))

    def windows(
        self, numbers: np.ndarray, tags: np.ndarray
    ) -> Iterator[tuple[np.ndarray, int | None]]:
        """The same a few steps at a time, each with the step that the next starts at."""
        numbers = numbers[grouping.order_by(self._catalog.blocks["first_step"][numbers])]
        after = [*self._catalog.blocks["first_step"][numbers[1:]].tolist(), None]
        waiting, held, new, lowest = [], 0, 0, None
        for part, horizon in zip(self._each(numbers, tags), after, strict=False):
            waiting.append(part)
            new += len(part)
            if len(part):
                lowest = min(part["step"].min(), part["step"].min() if lowest is None else lowest)
            # Waiting until as many are new as were held over keeps the sorting linear.
            if horizon is not None and new >= max(_WINDOW_ROWS, held) and lowest < horizon:
                rows, waiting = self._arranged(waiting), []
                rows, rest = np.split(rows, [rows["step"].searchsorted(horizon)])
                waiting, held, new, lowest = [rest.copy()], len(rest), 0, horizon
                yield rows, horizon
        yield self._arranged(waiting), None

    def _arranged(self, parts: list[np.ndarray]) -> np.ndarray:
        rows = np.concatenate([np.zeros(0, ROW), *parts])
        parts.clear()
        order = grouping.order_by(rows["step"], rows["clock"], rows["order"])
        files = self._catalog.blocks["file"][rows["block"]]
        if (files != files[:1]).any():  # Only then can a row be there twice.
            order = order[grouping.firsts(*identity(rows))[order]]
        if self._wanted.latest:
            order = order[grouping.lasts(*(rows[name][order] for name in ("step", "tag", "at")))]
        return rows.take(order)

    def _each(self, numbers: np.ndarray, tags: np.ndarray) -> Iterator[np.ndarray]:
        is_wanted = np.zeros(len(self._catalog.words.tags) + 1, bool)
        is_wanted[tags] = True
        for first in range(0, len(numbers), _BLOCKS_AT_ONCE):
            some = numbers[first : first + _BLOCKS_AT_ONCE].tolist()
            for number, block in zip(some, self._blocks(some), strict=True):
                yield self._rows(number, block, is_wanted) if block else np.zeros(0, ROW)

    def _blocks(self, numbers: list[int]) -> Iterator[Block | None]:
        """On a disk one at a time. In a bucket, neighbours together and files side by side."""
        by_file = collections.defaultdict(list)
        for number in numbers:
            by_file[self._catalog.blocks["file"].item(number)].append(number)
        if all(self._catalog.files[file].file.is_local for file in by_file):
            yield from map(self._block, numbers)
            return

        def fetch(of_file: list[int]) -> dict[int, Block | None]:
            with readahead.expecting(map(self._span, of_file)):
                return {number: self._block(number) for number in of_file}

        with Pool(_REMOTE_THREADS, "read") as pool:
            found = {n: b for each in pool.map(fetch, by_file.values()) for n, b in each.items()}
        yield from map(found.pop, numbers)

    def _span(self, number: int) -> tuple[EventFile, int, int]:
        block = self._catalog.blocks[number]
        return self._catalog.files[block["file"]].file, int(block["offset"]), int(block["size"])

    def _block(self, number: int) -> Block | None:
        file, offset, size = self._span(number)
        try:
            return statistics.read(file.payload(offset, size))
        except CorruptDataError as error:
            file.damaged(offset, size, f"rows of statistics are lost: {error}", None, None)
            return None

    def _rows(self, number: int, block: Block, is_wanted: np.ndarray) -> np.ndarray:
        wanted, (tag, at, array) = self._wanted, self._describe(block.rows)
        of_arrays = is_wanted[tag]
        if wanted.at is not None:
            of_arrays &= at == self.ats.numbers.get(wanted.at, -1)
        is_chosen = of_arrays[block.row] & wanted.has_steps(block.step)
        chosen = np.flatnonzero(is_chosen & block.nonfinite if self._only_nonfinite else is_chosen)
        block, rows = block.take(chosen), np.zeros(len(chosen), ROW)
        for name, *_ in _FROM_BLOCK:
            rows[name] = getattr(block, name)
        row = block.row.astype(np.intp)
        rows["tag"], rows["at"], rows["array"] = tag[row], at[row], array[row]
        rows["host"], rows["job"] = block.host, self._catalog.blocks["job"][number]
        rows["block"], rows["position"] = number, chosen
        if wanted.current and not self._run.restarts.are_none:
            kept = self._run.restarts.last_kept(rows["job"], rows["tag"], rows["clock"])
            rows = rows[rows["step"] <= kept]
        if wanted.thinned is not None:
            is_kept = np.zeros(len(rows), bool)
            for each, where in grouping.groups(rows["tag"]):
                is_kept[where] = np.isin(rows["step"][where], wanted.thinned.get(each, ()))
            rows = rows[is_kept]
        return rows

    def _describe(self, arrays: tuple[Row, ...]) -> np.ndarray:
        """The numbers of the tag, the `at` and the whole of each."""
        if arrays not in self._described:
            tags = [self._catalog.words.tags.numbers.get(array.tag, -1) for array in arrays]
            ats = self.ats.column(array.at for array in arrays)
            self._described[arrays] = np.array([tags, ats, self.arrays.column(arrays)], np.int32)
        return self._described[arrays]

    def summary(self, row: np.void) -> Summary:
        step, wall_time, clock, number, order, _, _, host, *numbers = row.item()
        _, _, array, job, block, position = numbers
        described, job = self.arrays.values[array], self._catalog.words.jobs.values[job]
        where = (order,), described.at, host, described.ignores_inf
        call = Call(job, number, 0, step, wall_time, clock, *where)
        (file, offset, _), body = (
            self._span(block),
            StatisticsBody(described, row["values"].tolist()),
        )
        what = self._run.name, described.tag, step, wall_time, _kinds.STATISTICS
        return Summary(*what, file.name, offset + position, body, call)


def identity(rows: np.ndarray) -> list[np.ndarray]:
    """The columns that tell one write of a tag from every other."""
    return [rows[name] for name in ("step", "call", "host", "tag")]
