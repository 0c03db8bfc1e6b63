"""Gives one row of statistics for each executed write, whatever that write stored.

A write may have stored a scalar, an array, a row of statistics, or both of the last two. The index
has the measures of scalars and arrays, and blocks.py reads the rows. This merges them in order
of writing, a bounded number of steps at a time, for `Reader.statistics`, `diff` and `extract`.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._format import codecs, dtypes, stats
from summarystore._format.stats import Measures
from summarystore._format.tables import FOREIGN, Tables
from summarystore._read import grouping, scalars
from summarystore._read.blocks import IDENTITY, StatisticsReader
from summarystore._read.grouping import NO_POSITION, Columns
from summarystore._read.rows import SelectedRows, select
from summarystore._read.run_index import RunIndex
from summarystore._read.summary import Summaries, Summary, body_of, summary_at

PUBLIC = "step", "at", "min", "max", "mean", "rms", "zero_fraction", "nan_count", "inf_count"
"""The columns of `Reader.statistics`."""

NO_ORDER = np.iinfo(np.int64).min
"""Pads the column "order"."""

_UNMEASURED = (math.nan,) * 5 + (0, 0)
_ENTRIES_AT_ONCE = 1 << 16


def statistics_blocks(rows: SelectedRows, *, every_entry: bool = False) -> Iterator[Columns]:
    """Yield a row for each selected write, a bounded number of whole steps at a time.

    Beside the `PUBLIC` columns there are "tag", "call", "order", "ignores_inf", "size" (the number
    of values, or -1), "scalar", and "alone": whether nothing but a row of statistics was stored.

    A write with `stats_axis` gives its rows along that axis, each alone, in place of a row for its
    array. With `every_entry` it gives both, so that the rows that are not alone are those of
    `rows.entries`, in that order.
    """
    return (merged.columns(every_entry) for merged in _merged(rows) if len(merged.order))


def statistics_columns(selected: Sequence[SelectedRows], labels: Sequence[str]) -> Columns:
    """Return the `labels` and the `PUBLIC` columns of these runs' `statistics_blocks`."""
    found: Columns = {}
    # With no run, an empty one gives the columns their dtypes.
    for rows in selected or [select(RunIndex("").extend([], hide_incomplete=False))]:
        for part in map(_Merged.columns, _merged(rows)):
            part["run"] = grouping.repeated(rows.run, len(part["step"]))
            _append(found, {name: part[name] for name in (*labels, *PUBLIC)})
            part.clear()  # Before the next one is made.
    return found


def _append(columns: Columns, more: Columns) -> None:
    """Grow the columns in place. Joining all the parts at the end would take twice the memory."""
    if not columns:
        columns.update({name: np.array(column) for name, column in more.items()})
        return
    grouping.same_width([columns, more], "at", NO_POSITION)
    for name, added in more.items():
        length = len(columns[name])
        # Nothing else refers to these arrays yet, but a profiler or debugger would fail the check.
        columns[name].resize((length + len(added), *added.shape[1:]), refcheck=False)
        columns[name][length:] = added


def list_summaries(rows: SelectedRows, *, statistics: bool = False) -> Summaries:
    """Return the selected summaries. With `statistics`, also the rows that have no array."""
    if statistics and len(rows.statistics_tags):
        return Summaries([(merged.summary, merged.order) for merged in _merged(rows)])
    return Summaries.of(rows.index, rows.entries)


def concatenate(parts: list[Columns]) -> Columns:
    """As `grouping.concatenate`, after padding "at" and "order" to the widest that there is."""
    for name, fill in ("at", NO_POSITION), ("order", NO_ORDER):
        if name in parts[0]:
            grouping.same_width(parts, name, fill)
    return grouping.concatenate(parts)


def _merged(selected: SelectedRows) -> Iterator["_Merged"]:
    """The selection, a bounded number of whole steps at a time, and at least once."""
    reader, entries, steps = StatisticsReader(selected), selected.entries, selected.column("step")
    for rows, horizon in reader.windows():
        count = len(steps) if horizon is None else steps.searchsorted(horizon)
        cuts = np.unique(steps[_ENTRIES_AT_ONCE:count:_ENTRIES_AT_ONCE])
        bounds = [0, *rows["step"].searchsorted(cuts).tolist(), None]
        for n, some in enumerate(np.split(entries[:count], steps[:count].searchsorted(cuts))):
            own_rows = grouping.take(rows, slice(bounds[n], bounds[n + 1]))
            yield _Merged(selected.index, some, reader, own_rows)
        entries, steps = entries[count:], steps[count:]


class _Merged:
    """Entries and rows of statistics of the same steps, merged in order of writing.

    Attributes:
        order: For each write, the position of its entry. For a row that has no entry it is the
            complement (`~`) of the row's position, which is negative.
    """

    def __init__(
        self, index: RunIndex, entries: np.ndarray, reader: StatisticsReader, rows: Columns
    ) -> None:
        self._index, self._entries, self._reader, self._rows = index, entries, reader, rows
        call, clock, order = index.table_columns(entries, "call", "clock", "order")
        own = {name: index.column(name, entries) for name in ("step", "host", "tag")}
        self._own = own = own | {"call": call, "clock": clock, "order": order}

        # A write that stored both an array and a row gives one line. This finds each entry's row.
        near = np.flatnonzero(np.isin(rows["step"], own["step"]))
        found = grouping.matches([own[n] for n in IDENTITY], [rows[n][near] for n in IDENTITY])
        self._row_of_entry = np.append(near, -1)[found]
        # The rows that `stats_axis` makes have a longer `at` than their array, and stand alone.
        at_ndim = np.array([len(array.at) for array in reader.arrays.values], int)
        of_rows = np.append(at_ndim[rows["array"][near]], 0)[found]
        self._is_split = of_rows > index.column("at_ndim", entries)
        self._row_of_entry[self._is_split] = -1
        is_alone = np.ones(len(rows["step"]), bool)
        is_alone[self._row_of_entry[self._row_of_entry >= 0]] = False

        alone = np.flatnonzero(is_alone)
        self.order = np.append(np.arange(len(entries)), ~alone)
        if len(entries) and len(alone):
            keys = [np.append(own[name], rows[name][alone]) for name in ("step", "clock", "order")]
            self.order = self.order[grouping.order_by(*keys)]
            self.order[self.order >= 0] = np.arange(len(entries))  # Entries keep their own order.

    def summary(self, number: int) -> Summary:
        """Return the summary for one of the numbers in `order`."""
        if number < 0:
            return self._reader.summary(self._rows, ~number)
        return summary_at(self._index, self._entries.item(number))

    def columns(self, every_entry: bool = False) -> Columns:
        """Return the columns that `statistics_blocks` describes."""
        found, order = self._of_rows(), self.order
        if not every_entry:
            order = order[~np.isin(order, np.flatnonzero(self._is_split))]
        if len(self._entries):
            stored, has_row = self._of_entries(), self._row_of_entry >= 0
            for name in "values", "size":
                stored[name][has_row] = found[name][self._row_of_entry[has_row]]
            chosen = np.where(order < 0, len(self._entries) + ~order, order)
            found = grouping.take(concatenate([stored, found]), chosen)
        low, high, mean, rms, zeros, nans, infs = found.pop("values").T
        # Each column is a copy of its own, so that a caller can keep some and let the others go.
        return found | {
            "tag": np.array(self._index.tag_names.values, object)[found["tag"]],
            "min": low.copy(),
            "max": high.copy(),
            "mean": mean.copy(),
            "rms": rms.copy(),
            "zero_fraction": zeros / np.where(found["size"] > 0, found["size"], np.nan),
            "nan_count": nans.astype(np.int64),
            "inf_count": infs.astype(np.int64),
            "alone": order < 0,
        }

    def _of_rows(self) -> Columns:
        rows = self._rows
        used, array = grouping.distinct(rows["array"])
        arrays = [self._reader.arrays.values[number] for number in used.tolist()]
        return {
            "tag": rows["tag"],
            "step": rows["step"],
            "call": rows["call"],
            "at": grouping.padded([each.at for each in arrays], NO_POSITION)[array],
            "order": rows["order"][:, None],
            "ignores_inf": np.array([each.ignores_inf for each in arrays], bool)[array],
            "scalar": np.array([not each.shape for each in arrays], bool)[array],
            "values": rows["values"],
            "size": np.array([math.prod(each.shape) for each in arrays], np.int64)[array],
        }

    def _of_entries(self) -> Columns:
        index, entries = self._index, self._entries
        used, context = grouping.distinct(index.column("context", entries))
        contexts = [index.contexts.values[number] for number in used.tolist()]
        # The first number of an order is a column of the tables, and the rest is in the context.
        orders = [() if each.suborder is None else (0, *each.suborder) for each in contexts]
        order = grouping.padded(orders, NO_ORDER)[context]
        order[:, :1] += np.where(order[:, :1] == 0, self._own["order"][:, None], 0)
        is_scalar = index.column("is_scalar", entries)
        values, size = np.zeros((len(entries), len(_UNMEASURED))), np.ones(len(entries), np.int64)
        values[is_scalar] = _of_scalars(index, entries[is_scalar])
        values[~is_scalar], size[~is_scalar] = _of_arrays(index, entries[~is_scalar])
        return {
            "tag": self._own["tag"],
            "step": self._own["step"],
            "call": self._own["call"],
            "at": grouping.padded([each.at for each in contexts], NO_POSITION)[context],
            "order": order,
            "ignores_inf": index.column("ignores_inf", entries),
            "scalar": is_scalar,
            "values": values,
            "size": size,
        }


def _of_scalars(index: RunIndex, entries: np.ndarray) -> np.ndarray:
    value = np.zeros(len(entries))
    with np.errstate(all="ignore"):
        for positions, column in scalars.points(index, entries).values if len(entries) else ():
            value[positions] = dtypes.widen(column)
    finite = np.where(np.isfinite(value), value, np.nan)
    counts = value == 0, np.isnan(value), np.isinf(value)
    return np.stack([finite, finite, finite, np.abs(finite), *counts], axis=1)


def _of_arrays(index: RunIndex, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stored measures of each of these arrays, and how many values they cover, or -1.

    Our own complete arrays are read from the tables in bulk, so that a batch of images costs no
    Python step for each. The rest are asked as summaries.
    """
    values, sizes = np.tile(_UNMEASURED, (len(entries), 1)), np.full(len(entries), -1.0)
    in_bulk = index.column("complete", entries) & (index.column("seq", entries) != FOREIGN)
    try:
        if in_bulk.any():
            values[in_bulk], sizes[in_bulk] = _from_the_tables(index, entries[in_bulk])
    except (CorruptDataError, OverflowError):
        in_bulk[:] = False  # One malformed header must not hide the others.
    for position in np.flatnonzero(~in_bulk).tolist():
        with contextlib.suppress(CorruptDataError):
            measures, sizes[position] = body_of(summary_at(index, entries.item(position))).measures
            values[position] = np.array(_as_values(measures), float)
    return values, sizes.astype(np.int64)


def _from_the_tables(index: RunIndex, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    chunks = index.chunks_of(entries)
    is_main = chunks.are_main()
    chunks = chunks.take(is_main)
    owner = np.repeat(np.arange(len(entries)), index.column("chunk_count", entries))[is_main]
    boxes, box = chunks.boxes()
    arrays, array = chunks.lines("array", Tables.array)

    # A chunk's measures cover its own elements, or those that its items were reduced from.
    shapes = [(0,) if b.codec == codecs.PADDING else b.extent or b.size for b in boxes]
    elements = np.array([math.prod(shape) for shape in shapes], np.int64)[box]
    items = np.array([shape[0] if shape else 1 for shape in shapes], np.int64)[box]
    source = np.array([math.prod(a.source.shape) if a.source else -1 for a in arrays], np.int64)
    is_batch = np.array([each.batch for each in arrays], bool)[array]
    counts = np.where(source[array] < 0, elements, source[array] * np.where(is_batch, items, 1))

    measures = [each.measures for each in boxes]
    measured = np.flatnonzero(np.array([each is not None for each in measures], bool)[box])
    values = np.tile(_UNMEASURED, (len(entries), 1))
    values[owner[measured]] = np.array(list(map(_as_values, measures)), float)[box[measured]]
    in_parts = measured[np.bincount(owner[measured])[owner[measured]] > 1]
    for position, own in grouping.groups(owner[in_parts]):
        parts = zip(box[in_parts[own]].tolist(), counts[in_parts[own]].tolist(), strict=True)
        merged = stats.merge_measures([(m, (), n) for at, n in parts if (m := measures[at])])
        values[position] = np.array(_as_values(merged), float)
    return values, np.bincount(owner, counts, len(entries))


def _as_values(measures: Measures | None) -> tuple[float | None, ...]:
    """In the order of a row of statistics. numpy turns a None into NaN."""
    if measures is None:
        return _UNMEASURED
    of = measures.stats
    return of.min, of.max, of.mean, measures.rms, measures.zero_count, of.nan_count, of.inf_count
