"""Rows of one table of many files, taken a column at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from summarystore._format import tables
from summarystore._format.tables import Tables
from summarystore._read import grouping
from summarystore._read.indexing import FileIndex

SCALARS, CHUNKS, BLOCKS = range(3)
"""The tables, as `Tables.rows` has them."""

REF = np.dtype([("file", "i4"), ("row", "i4")])
"""A row of a table of one of a run's files."""

_BATCH_ROWS, _MAX_BATCHES = 1 << 16, 16

Part = tuple[int, slice | np.ndarray]
"""The number of a file, and rows of it."""


def parts_of(refs: np.ndarray) -> list[Part]:
    """In order of file and row."""
    return [(file, np.sort(refs["row"][at])) for file, at in grouping.groups(refs["file"])]


class Rows:
    def __init__(self, files: Sequence[FileIndex], table: int, parts: Sequence[Part]) -> None:
        self._table, self._parts = table, parts
        self._tables = [files[file].tables for file, _ in parts]
        self._counts = [
            rows.stop - rows.start if isinstance(rows, slice) else len(rows) for _, rows in parts
        ]
        self._positions: np.ndarray | None = None

    @classmethod
    def at(cls, files: Sequence[FileIndex], table: int, refs: np.ndarray) -> "Rows":
        """The rows that `refs` name, in that order."""
        found = grouping.groups(refs["file"])
        rows = cls(files, table, [(file, refs["row"][at]) for file, at in found])
        if len(found) > 1:
            rows._positions = np.concatenate([at for _, at in found])
        return rows

    def __len__(self) -> int:
        return sum(self._counts)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arranged(self._column(name))

    def refs(self) -> np.ndarray:
        refs = np.zeros(len(self), REF)
        refs["file"] = np.repeat([file for file, _ in self._parts], self._counts)
        numbers = [
            np.arange(r.start, r.stop, dtype=np.int32) if isinstance(r, slice) else r
            for _, r in self._parts
        ]
        refs["row"] = np.concatenate([refs["row"][:0], *numbers])
        return self._arranged(refs)

    def places(self) -> np.ndarray:
        places = self["offset"]
        places += np.maximum(0, self["slot"])
        return places

    def numbered(self, name: str, number: Callable[[Tables, int], int]) -> np.ndarray:
        """Maps a column of lines, asking `number` once for each of them."""
        column = self._column(name)
        for of_file, part in self._by_lines():
            lines, inverse = grouping.distinct(column[part])
            column[part] = np.array([number(of_file, line) for line in lines.tolist()])[inverse]
        return self._arranged(column.view(np.int32))

    def described(self, name: str, describe: Callable[[Tables, int], int]) -> np.ndarray:
        """Like `numbered`, where `describe` is given a row that has the line."""
        rows, column = self._file_order(self.refs()), self._column(name)
        of_files = dict(zip((file for file, _ in self._parts), self._tables, strict=True))
        for _, part in self._by_lines():
            _, firsts, inverse = np.unique(column[part], return_index=True, return_inverse=True)
            found = [describe(of_files[file], row) for file, row in rows[part][firsts].tolist()]
            column[part] = np.array(found)[inverse]
        return self._arranged(column.view(np.int32))

    def parsed(self, name: str) -> tuple[list[Any], np.ndarray]:
        """The JSON on the distinct lines of a column, and which of them each row has."""
        column, values = self._column(name), list[Any]()
        for of_file, part in self._by_lines():
            lines, inverse = grouping.distinct(column[part])
            column[part] = len(values) + inverse
            values += of_file.lines.parse(lines)
        return values, self._arranged(column.view(np.int32))

    def names(self) -> list[list[str] | None]:
        """The names of the items in each chunk."""
        column = self._column("names").view([("names", "<u4")])
        return self._listed([of_file.names(column[at]) for of_file, at in self._by_lines()])

    def _column(self, name: str) -> np.ndarray:
        table, pairs = self._table, zip(self._tables, self._parts, strict=True)
        parts = [of_file.rows[table][name][rows] for of_file, (_, rows) in pairs]
        return np.concatenate([np.zeros(0, tables.ROWS[table][name]), *parts])

    def _by_lines(self) -> Iterator[tuple[Tables, slice]]:
        """The stretches of rows whose files share their lines."""
        first, pairs = 0, zip(self._tables, self._counts, strict=True)
        for _, group in itertools.groupby(pairs, lambda pair: pair[0].lines):
            of_files, counts = zip(*group, strict=True)
            yield of_files[0], slice(first, first := first + sum(counts))

    def _file_order(self, column: np.ndarray) -> np.ndarray:
        return column if self._positions is None else column[self._positions]

    def _arranged(self, column: np.ndarray) -> np.ndarray:
        if self._positions is None:
            return column
        arranged = np.empty_like(column)
        arranged[self._positions] = column
        return arranged

    def _listed(self, parts: list[list[Any]]) -> list[Any]:
        values = np.fromiter(itertools.chain.from_iterable(parts), object, len(self))
        return self._arranged(values).tolist()


def by_steps(
    files: Sequence[FileIndex], scalars: list[Part], chunks: list[Part]
) -> Iterator[tuple[int, list[Part], list[Part]]]:
    """Cuts many rows into batches that follow each other in steps, each with its first step.

    Sorting one batch at a time takes a fraction of the memory.
    """
    ranges: list[tuple[int, int, int, int, Part]] = []
    for table, parts in (SCALARS, scalars), (CHUNKS, chunks):
        rows = Rows(files, table, parts)
        steps, firsts = rows["step"], np.cumsum([0, *rows._counts])[:-1]
        lows, highs = (each.reduceat(steps, firsts).tolist() for each in (np.minimum, np.maximum))
        ranges += zip(lows, highs, rows._counts, itertools.repeat(table), parts)
    del steps
    ranges.sort(key=lambda each: each[0])
    least = max(_BATCH_ROWS, sum(count for _, _, count, _, _ in ranges) // _MAX_BATCHES)
    batch: tuple[list[Part], list[Part]] = [], []
    first = reach = size = 0
    for low, high, count, table, part in ranges:
        if size >= least and low >= reach:
            yield first, *batch
            batch, size = ([], []), 0
        first, reach = (first, max(reach, high)) if size else (low, high)
        batch[table].append(part)
        size += count
    if size:
        yield first, *batch
