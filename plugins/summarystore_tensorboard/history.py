"""A tag's statistics over steps, in as many columns as a screen has room for. Reads no payloads."""

import dataclasses
import itertools
from typing import Any

import numpy as np

import summarystore as ss
from summarystore_tensorboard.library import Run, Tag

# A cell's flags. static/lib/format.js has the same numbers.
NAN, INF, REPEATED, DAMAGED = 1, 2, 4, 8


@dataclasses.dataclass(frozen=True)
class Columns:
    """Ranges of steps, both ends included."""

    first: np.ndarray
    last: np.ndarray

    @classmethod
    def over(cls, steps: np.ndarray, max_count: int) -> "Columns":
        # A round number of steps a column suits tags written every so many steps, and keeps the
        # columns still while a run grows.
        strides = (factor * 10**power for power in itertools.count() for factor in (1, 2, 5))
        stride = next(stride for stride in strides if stride * max_count >= len(steps))
        starts = np.arange(0, len(steps), stride)
        return cls(steps[starts], steps[np.minimum(starts + stride, len(steps)) - 1])

    def spans(self, steps: np.ndarray) -> list[tuple[int, int]]:
        """For each column, the part of the sorted `steps` that it covers."""
        starts = np.searchsorted(steps, self.first).tolist()
        return list(zip(starts, np.searchsorted(steps, self.last, "right").tolist(), strict=True))


def cells(run: Run, tag: Tag, columns: Columns) -> list[dict[str, Any] | None]:
    """For each column, a step that stands for it with that step's statistics; None if it is empty.

    The flags cover every step of the column. The step is the column's first non-finite one, or
    else its last. A scalar's minimum, maximum and mean are those of the whole column.
    """
    scalar = tag.kinds == ("scalar",)
    row = _scalar_cells(run, tag, columns) if scalar else _array_cells(run, tag, columns)
    for loss in run.losses:
        if loss.tag == tag.name and loss.step is not None:
            column = int(np.searchsorted(columns.last, loss.step))
            if column < len(row) and columns.first[column] <= loss.step:
                cell = row[column] = row[column] or {"step": str(loss.step), "flags": 0}
                cell["flags"] |= DAMAGED
    return row


def _scalar_cells(run: Run, tag: Tag, columns: Columns) -> list[dict[str, Any] | None]:
    points = run.reader.scalars(tag.name, run.name)
    steps, values = points["step"], np.asarray(points["value"], np.float64)
    finite = np.isfinite(values)
    row: list[dict[str, Any] | None] = []
    for start, stop in columns.spans(steps):
        if start == stop:
            row.append(None)
            continue
        shown, flags, good = stop - 1, 0, values[start:stop]
        if tag.nonfinite and not finite[start:stop].all():
            shown = start + int(finite[start:stop].argmin())
            flags = NAN * bool(np.isnan(good).any()) | INF * bool(np.isinf(good).any())
            good = good[finite[start:stop]]
        if tag.repeated and (np.diff(steps[start:stop]) == 0).any():
            flags |= REPEATED
        cell: dict[str, Any] = {"step": str(steps[shown]), "flags": flags}
        if len(good) == 1:
            cell["min"] = cell["max"] = cell["mean"] = float(good[0])
        elif len(good):
            # Dividing first keeps the sum finite.
            mean = float((good / len(good)).sum())
            cell.update(min=float(good.min()), max=float(good.max()), mean=mean)
        row.append(cell)
    return row


def _array_cells(run: Run, tag: Tag, columns: Columns) -> list[dict[str, Any] | None]:
    steps = run.reader.steps(tag.name, run.name)
    marked_steps, marks = _marks(run, tag)
    chosen: list[tuple[int, int] | None] = []
    for (start, stop), (low, high) in zip(
        columns.spans(steps), columns.spans(marked_steps), strict=True
    ):
        if start == stop:
            chosen.append(None)
        elif low == high:
            chosen.append((int(steps[stop - 1]), 0))
        else:
            bad = np.flatnonzero(marks[low:high] & (NAN | INF))
            step = marked_steps[low + bad[0]] if len(bad) else steps[stop - 1]
            chosen.append((int(step), int(np.bitwise_or.reduce(marks[low:high]))))
    if not tag.nonfinite and run.reader.get(tag.name, tag.last_step, run.name).stats is None:
        # Finding that a batch of images has no statistics would parse the header of every one.
        return [{"step": str(each[0]), "flags": each[1]} if each else None for each in chosen]
    wanted = [choice[0] for choice in chosen if choice]
    summaries = {s.step: s for s in run.reader.summaries(run.name, tag.name, wanted, latest=True)}
    return [cell_of(summaries[choice[0]], choice[1]) if choice else None for choice in chosen]


def cell_of(summary: ss.Summary, flags: int = 0) -> dict[str, Any]:
    cell: dict[str, Any] = {"step": str(summary.step), "flags": flags | flags_of(summary)}
    stats = summary.stats
    if stats is not None:
        for name, value in (("min", stats.min), ("max", stats.max), ("mean", stats.mean)):
            if value is not None and np.isfinite(float(value)):
                cell[name] = float(value)
    return cell


def flags_of(summary: ss.Summary) -> int:
    flags = 0 if summary.complete else DAMAGED
    if summary.stats is not None:
        flags |= NAN * bool(summary.stats.nan_count) | INF * bool(summary.stats.inf_count)
    return flags


def _marks(run: Run, tag: Tag) -> tuple[np.ndarray, np.ndarray]:
    """The steps that have flags, and those flags. Only a tag known to have some is gone through."""

    def find() -> tuple[np.ndarray, np.ndarray]:
        marks: dict[int, int] = {}
        previous = None
        for summary in run.reader.summaries(run.name, tag.name):
            flags = flags_of(summary) | REPEATED * (summary.step == previous)
            if flags:
                marks[summary.step] = marks.get(summary.step, 0) | flags
            previous = summary.step
        return np.array(list(marks), np.int64), np.array(list(marks.values()), np.uint8)

    if not tag.nonfinite and not tag.repeated:
        return np.empty(0, np.int64), np.empty(0, np.uint8)
    return run.indexes.get((run.label, "marks", tag.name), find, lambda m: 9 * len(m[0]), stamp=tag)
