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

from summarystore import _kinds
from summarystore._extract import csv_text, names
from summarystore._extract.destination import Content
from summarystore._extract.earlier import EarlierFiles, csv_rows
from summarystore._extract.planned import TableFile, new_line, short_hash
from summarystore._read.rows import SelectedRows, select
from summarystore._read.scalars import first_scalar

_TAG_AND_STEP = re.compile(rb'(?:(?:"[^"]*")+|[^,]*),(-?\d+),')
# The cells that say which write a row is of: the tag, the step, and a scalar's time or else `at`.
_WRITE = re.compile(rb'(?:(?:(?:"[^"]*")+|[^,]*),){0,3}')


def scalars_file(rows: SelectedRows, folder: str, earlier: EarlierFiles) -> TableFile | None:
    """Return the scalars.csv of a run that has this folder, or None if it would have no rows."""
    if (first := first_scalar(rows)) is None:
        return None
    return _SCALARS.file(rows, folder + names.SCALARS, first.source, earlier)


def statistics_file(rows: SelectedRows, folder: str, earlier: EarlierFiles) -> TableFile | None:
    """Return the run's statistics.csv, or None if it would have no rows."""
    return _STATISTICS.file(rows, folder + names.STATISTICS, rows.index.files[0].file.name, earlier)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CurveFormat:
    """How one of the two tables is made.

    Attributes:
        kind: Its kind in the manifest.
        write, fingerprint: Its functions in `csv_text`.
    """

    kind: str
    write: Callable[[SelectedRows], Iterable[bytes]]
    fingerprint: Callable[[SelectedRows], tuple[str, int]]

    def file(
        self, rows: SelectedRows, path: str, source: str, earlier: EarlierFiles
    ) -> TableFile | None:
        """Return the table of the selected rows, and of those that the file at `path` has."""
        content: Content = functools.partial(self.write, rows)
        identity, count = self.fingerprint(rows)
        if not count:
            return None
        listed = earlier.table(path, unless_id=short_hash(identity))
        if listed and not self._covers(rows, earlier.read(path)):
            source, whole = listed["source"], select(rows.index)
            if (joined := self._joined(rows, earlier.read(path))) is None:
                # The manifest is then the same as after one extraction without filters.
                content = functools.partial(self.write, whole)
                identity, count = self.fingerprint(whole)
            else:
                text, count = joined
                content, identity = lambda: [memoryview(text)], hashlib.sha256(text).hexdigest()
        line = new_line(path=path, run=rows.run, kind=self.kind, source=source, identity=identity)
        line["count"] = count
        return TableFile(line=line, content=content)

    def _covers(self, rows: SelectedRows, old_file: Iterable[bytes]) -> bool:
        """Tell whether the filters select every row of the earlier file, so that it adds none."""
        header = next(iter(self.write(rows)))
        steps = _by_step(_with_columns(header, old_file), self.write(_scope_of(rows)))
        return all(old == new or Counter(old) <= Counter(new) for old, new in steps)

    def _joined(
        self, rows: SelectedRows, old_file: Iterable[bytes]
    ) -> tuple[bytearray, int] | None:
        """Return the text and the row count of both together, or None if that is the whole run.

        The text is kept in memory, as the earlier file cannot be read while it is replaced.
        """
        header = next(iter(self.write(rows)))
        text, count, is_whole = bytearray(header), 0, True
        new_files = map(self.write, (_scope_of(rows), rows, select(rows.index)))
        steps = _by_step(_with_columns(header, old_file), *new_files)
        for old, in_scope, selected, everything in steps:
            wanted = _in_order_of(everything, selected + _outside(old, in_scope, everything))
            text += b"".join(wanted)
            count += len(wanted)
            is_whole &= wanted == everything
        return None if is_whole else (text, count)


_SCALARS = _CurveFormat(
    kind=_kinds.SCALAR, write=csv_text.scalars, fingerprint=csv_text.scalars_fingerprint
)
_STATISTICS = _CurveFormat(
    kind=_kinds.STATISTICS, write=csv_text.statistics, fingerprint=csv_text.statistics_fingerprint
)


def _scope_of(rows: SelectedRows) -> SelectedRows:
    """Return what the filters select without `latest` and `current`.

    An earlier row goes only if it is in this scope and one of those two leaves it out.
    """
    return select(rows.index, dataclasses.replace(rows.selection, latest=False, current=False))


def _outside(old: list[bytes], in_scope: list[bytes], everything: list[bytes]) -> list[bytes]:
    """Return the old rows of other writes than those in scope.

    Two jobs or layers can have rows that differ only in their values, so a row that the log still
    gives is judged whole. Any other is judged without its values: a live log may give an array's
    own statistics at first, and later the row that was measured on the device.
    """
    left = Counter(old) - Counter(in_scope)
    writes, known = {_write_of(row) for row in in_scope}, set(everything)
    return [row for row in left.elements() if row in known or _write_of(row) not in writes]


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
