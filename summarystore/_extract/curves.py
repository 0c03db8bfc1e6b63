"""Makes the two tables that span a run's tags: scalars.csv and statistics.csv.

If DEST already has one, the new file keeps the rows that other filters selected, and any that the
log has lost since. Both tables are sorted by step, so files are joined one step at a time.
"""

import dataclasses
import functools
import hashlib
import heapq
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from summarystore._extract import csv_text
from summarystore._extract.destination import Content
from summarystore._extract.earlier import csv_rows
from summarystore._read.rows import SelectedRows, select

_TAG_AND_STEP = re.compile(rb'(?:(?:"[^"]*")+|[^,]*),(-?\d+),')
# The cells that say which write a row is of: the tag, the step, and a scalar's time or else `at`.
_WRITE = re.compile(rb'(?:(?:(?:"[^"]*")+|[^,]*),){0,3}')


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurveTable:
    """The content of one of the tables, a text that changes when that does, and its row count."""

    content: Content
    fingerprint: str
    count: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurveFormat:
    """How one of the two tables is made.

    Attributes:
        write, fingerprint: Its functions in `csv_text`.
    """

    write: Callable[[SelectedRows], Iterable[bytes]]
    fingerprint: Callable[[SelectedRows], tuple[str, int]]

    def table(self, rows: SelectedRows) -> CurveTable:
        """Return the table of the selected rows."""
        fingerprint, count = self.fingerprint(rows)
        content = functools.partial(self.write, rows)
        return CurveTable(content=content, fingerprint=fingerprint, count=count)

    def joined(
        self, rows: SelectedRows, earlier: Callable[[], Iterable[bytes]]
    ) -> CurveTable | None:
        """Return the table of the selected rows and an earlier file's, or None if that adds none.

        An earlier row goes only if the filters select it and `latest` or `current` leaves it out.
        """
        scope = select(rows.index, dataclasses.replace(rows.selection, latest=False, current=False))
        header = next(iter(self.write(rows)))
        steps = _by_step(_with_columns(header, earlier()), self.write(scope))
        if all(old == new or Counter(old) <= Counter(new) for old, new in steps):
            return None

        # The content is kept in memory, as the earlier file cannot be read while it is replaced.
        whole = select(rows.index)
        content, count, is_whole = bytearray(header), 0, True
        files = _with_columns(header, earlier()), *map(self.write, (scope, rows, whole))
        for old, in_scope, selected, everything in _by_step(*files):
            wanted = _in_order_of(everything, selected + self._outside(old, in_scope, everything))
            content += b"".join(wanted)
            count += len(wanted)
            is_whole &= wanted == everything
        if is_whole:  # The manifest is then the same as after one extraction without filters.
            return self.table(whole)
        fingerprint = hashlib.sha256(content).hexdigest()
        return CurveTable(
            content=lambda: [memoryview(content)], fingerprint=fingerprint, count=count
        )

    def _outside(
        self, old: list[bytes], in_scope: list[bytes], everything: list[bytes]
    ) -> list[bytes]:
        """Return the old rows of other writes than those in scope.

        Two jobs or layers can have rows that differ only in their values, so a row that the log
        still gives is judged whole. Any other is judged without its values: a live log may give an
        array's own statistics at first, and later the row that was measured on the device.
        """
        left = Counter(old) - Counter(in_scope)
        writes, known = {_write_of(row) for row in in_scope}, set(everything)
        return [r for r in left.elements() if r in known or _write_of(r) not in writes]


def _write_of(row: bytes) -> bytes:
    return _WRITE.findall(row)[0]


def _with_columns(header: bytes, file: Iterable[bytes]) -> Iterator[bytes]:
    """Yield a file's rows, with an empty `at` if the run has gained that column since."""
    rows = csv_rows(file)
    missing = b"," * (header.count(b",") - next(rows, header).count(b","))
    yield header
    yield from (row[:-1] + missing + b"\n" for row in rows)


def _by_step(*files: Iterable[bytes]) -> Iterator[list[list[bytes]]]:
    """Yield, for each step that any of these tables has, the rows that each has there."""

    def steps(number: int) -> Iterator[tuple[int, int, list[bytes]]]:
        after_header = itertools.islice(csv_rows(files[number]), 1, None)
        for step, rows in itertools.groupby(after_header, _step_of):
            yield step, number, list(rows)

    merged = heapq.merge(*map(steps, range(len(files))))
    for _, parts in itertools.groupby(merged, operator.itemgetter(0)):
        found = {number: rows for _, number, rows in parts}
        yield [found.get(number, []) for number in range(len(files))]


def _step_of(row: bytes) -> int:
    match = _TAG_AND_STEP.match(row)
    return int(match[1]) if match else 0


def _in_order_of(everything: list[bytes], rows: list[bytes]) -> list[bytes]:
    """Put one step's rows in the order of writing. Those that the log has lost come last."""
    waiting, found = Counter(rows), []
    for row in everything:
        if waiting[row]:
            waiting[row] -= 1
            found.append(row)
    return [*found, *waiting.elements()]


SCALARS = CurveFormat(
    write=csv_text.scalars,
    fingerprint=csv_text.scalars_fingerprint,
)
STATISTICS = CurveFormat(
    write=csv_text.statistics,
    fingerprint=csv_text.statistics_fingerprint,
)
