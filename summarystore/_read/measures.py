"""One row of statistics for each executed write, whether it stored the array or only those."""

import math
from collections.abc import Iterator

import numpy as np

from summarystore._format import dtypes
from summarystore._read import array_measures, grouping, scalars, statistics_rows
from summarystore._read.run import Run
from summarystore._read.statistics_rows import RowReader
from summarystore._read.statistics_view import StatisticsView
from summarystore._read.summary import Summary

Columns = dict[str, np.ndarray]

PUBLIC = "step", "at", "min", "max", "mean", "rms", "zero_fraction", "nan_count", "inf_count"
NO_POSITION, NO_ORDER = -1, np.iinfo(np.int64).min
"""What pads the columns "at" and "order"."""

_ENTRIES_AT_ONCE = 1 << 16


class Writes:
    """Entries and rows of statistics of the same steps, merged in order of writing.

    `order` has the position of an entry, or for a row that has none, the complement of its own.
    """

    def __init__(self, run: Run, numbers: np.ndarray, reader: RowReader, rows: np.ndarray) -> None:
        self._run, self._numbers, self._reader, self._rows = run, numbers, reader, rows
        words, entries = run.catalog.words, run.catalog.entries.take(numbers)
        self._entries = entries
        self._call, clock, self._first = run.catalog.columns(entries, "call", "clock", "order")
        host, tag = words.host_of[entries["context"]], words.tag_of[entries["series"]]
        self._twin, is_alone = np.full(len(entries), -1), np.ones(len(rows), bool)
        if len(entries) and len(rows):
            near = np.flatnonzero(np.isin(rows["step"], entries["step"]))
            keys = [key[near] for key in statistics_rows.identity(rows)]
            found = grouping.matches([entries["step"], self._call, host, tag], keys)
            self._twin = np.append(near, -1)[found]
            is_alone[self._twin[found >= 0]] = False
        alone = np.flatnonzero(is_alone)
        self.order = np.append(np.arange(len(entries)), ~alone)
        if len(entries) and len(alone):
            own = {"step": entries["step"], "clock": clock, "order": self._first}
            keys = [np.append(column, rows[name][alone]) for name, column in own.items()]
            self.order = self.order[grouping.order_by(*keys)]
            self.order[self.order >= 0] = np.arange(len(entries))  # They keep their own order.

    def summary(self, number: int) -> Summary:
        if number < 0:
            return self._reader.summary(self._rows[~number])
        return self._run.catalog.summary(self._numbers.item(number))

    def columns(self) -> Columns:
        found = self._of_rows()
        if len(self._entries):
            stored, has_twin = self._of_entries(), self._twin >= 0
            for name in "values", "size":
                stored[name][has_twin] = found[name][self._twin[has_twin]]
            chosen = np.where(self.order < 0, len(self._entries) + ~self.order, self.order)
            found = {name: column[chosen] for name, column in joined([stored, found]).items()}
        low, high, mean, rms, zeros, nans, infs = found.pop("values").T.copy()
        zero_fraction = zeros / np.where(found["size"] > 0, found["size"], np.nan)
        counts = nans.astype(np.int64), infs.astype(np.int64)
        found.update(zip(PUBLIC[2:], (low, high, mean, rms, zero_fraction, *counts), strict=True))
        found["tag"], found["alone"] = (
            self._run.catalog.words.tag_names[found["tag"]],
            self.order < 0,
        )
        return found

    def _of_entries(self) -> Columns:
        entries, words = self._entries, self._run.catalog.words
        used, context = grouping.distinct(entries["context"])
        contexts = [words.contexts.values[number] for number in used.tolist()]
        orders = [() if each.suborder is None else (0, *each.suborder) for each in contexts]
        order = grouping.padded(orders, NO_ORDER)[context]
        order[:, :1] += np.where(order[:, :1] == 0, self._first[:, None], 0)
        is_scalar = words.is_scalar[entries["series"]]
        measured = np.zeros((len(entries), array_measures.WIDTH))
        measured[is_scalar] = _of_scalars(self._run, self._numbers[is_scalar])
        measured[~is_scalar] = array_measures.of(self._run.catalog, self._numbers[~is_scalar])
        return {
            "tag": words.tag_of[entries["series"]],
            "step": entries["step"],
            "call": self._call,
            "at": grouping.padded([each.at for each in contexts], NO_POSITION)[context],
            "order": order,
            "ignores_inf": words.ignores_inf_of[entries["context"]],
            "scalar": is_scalar,
            "values": measured[:, :-1],
            "size": measured[:, -1].astype(np.int64),
        }

    def _of_rows(self) -> Columns:
        rows = self._rows
        used, array = grouping.distinct(rows["array"])
        arrays = [self._reader.arrays.values[number] for number in used.tolist()]
        return {
            **{name: rows[name].copy() for name in ("tag", "step", "call", "values")},
            "at": grouping.padded([each.at for each in arrays], NO_POSITION)[array],
            "order": rows["order"][:, None].copy(),
            "ignores_inf": np.array([each.ignores_inf for each in arrays], bool)[array],
            "scalar": np.array([not each.shape for each in arrays], bool)[array],
            "size": np.array([math.prod(each.shape) for each in arrays], np.int64)[array],
        }


def writes(run: Run, numbers: np.ndarray, statistics: StatisticsView) -> Iterator[Writes]:
    """These entries and rows, a bounded number of whole steps at a time; at least once."""
    reader, steps = statistics.reader(), run.catalog.entries["step"][numbers]
    for rows, horizon in reader.windows(statistics.blocks(), statistics.tags):
        count = len(steps) if horizon is None else steps.searchsorted(horizon)
        cuts = np.unique(steps[_ENTRIES_AT_ONCE:count:_ENTRIES_AT_ONCE])
        of_entries = np.split(numbers[:count], steps[:count].searchsorted(cuts))
        of_rows = np.split(rows, rows["step"].searchsorted(cuts))
        for some_entries, some_rows in zip(of_entries, of_rows, strict=True):
            yield Writes(run, some_entries, reader, some_rows)
        numbers, steps = numbers[count:], steps[count:]


def joined(parts: list[Columns]) -> Columns:
    """Columns one after the other, with "at" and "order" as wide as the widest."""
    fills = {"at": NO_POSITION, "order": NO_ORDER}
    columns = {name: [part[name] for part in parts] for name in parts[0]}
    return {
        name: grouping.stacked(found, fills[name]) if name in fills else np.concatenate(found)
        for name, found in columns.items()
    }


def _of_scalars(run: Run, numbers: np.ndarray) -> np.ndarray:
    value = np.zeros(len(numbers))
    with np.errstate(all="ignore"):
        for at, column in (
            scalars.block(run.catalog, run.curves, numbers).values if len(value) else ()
        ):
            value[at] = dtypes.widen(column)
    finite = np.where(np.isfinite(value), value, np.nan)
    counts = value == 0, np.isnan(value), np.isinf(value), np.ones(len(value))
    return np.stack([finite, finite, finite, np.abs(finite), *counts], axis=1)
