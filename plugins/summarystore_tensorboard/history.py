"""The routes that show tags over steps: the overview's grid, the map of layers, and curves.

A run has more steps than a screen has pixels, so the steps are divided into `StepColumns`, and each
column shows one real write. That write is chosen so that no NaN, Inf or spike can hide. Everything
here comes from stored statistics and scalars, and no array is read.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from summarystore_tensorboard import arrays, gallery
from summarystore_tensorboard.library import (
    DAMAGED,
    INF,
    NAN,
    REPEATED,
    Library,
    RunSnapshot,
    TagState,
    layer_text,
)
from summarystore_tensorboard.web import Json, Query

Rows = dict[str, np.ndarray]
"""Arrays of equal length by name, as `Reader.statistics` and `Reader.scalars` give them."""

_COLUMN_COUNTS = range(1, 1025)
_MAX_TAGS = 64
_MAX_BANDS = 128
# Steps that go back more often than this are in no order, and not passes over the same ground.
_MAX_PASSES = 32
_FIGURES = ("min", "max", "mean")
_MEASURES = ("magnitude", "rms", "mean", "min", "max", "zero_fraction")


# Steps, and their division into columns.


def serve_steps(library: Library, query: Query) -> Json:
    """List steps as `[first, stride, count]` stretches, so a million regular ones take a line."""
    run = library.run(query.text("run"))
    if "name" in query:
        steps = gallery.steps_of_name(run, run.tag(query.text("tag")), query.text("name"))
    else:
        steps = _requested_steps(run, query)
    strides = _strides(steps)
    changes = np.flatnonzero(strides[1:] != strides[:-1]) + 2
    bounds = [0, *changes.tolist(), len(steps)] if len(steps) else []
    return [
        [str(steps[start]), str(strides[start]) if stop - start > 1 else "1", stop - start]
        for start, stop in itertools.pairwise(bounds)
    ]


def _requested_steps(run: RunSnapshot, query: Query) -> np.ndarray:
    current = _wants_current(run, query)
    if "tag" in query:
        tag = run.tag(query.text("tag"))
        steps = run.reader.steps(tag.name, run.name, current=current)
        return np.intersect1d(steps, run.stored_steps(tag)) if "stored" in query else steps
    if "gallery" in query:
        of_tags = (run.reader.steps(tag.name, run.name) for tag in gallery.picture_tags(run))
        return np.unique(np.concatenate([np.empty(0, np.int64), *of_tags]))
    # A step of which nothing is left still needs its column, to show the damage in.
    return run.remember(
        ("steps", current),
        lambda: np.union1d(run.reader.steps(run=run.name, current=current), run.damaged_steps()),
    )


def _wants_current(run: RunSnapshot, query: Query) -> bool:
    # Where nothing was abandoned, requests with and without `current` share what is cached.
    return "current" in query and bool(run.status.abandoned)


def _strides(steps: np.ndarray) -> np.ndarray:
    # Unsigned, because two int64 steps can be further apart than int64 holds.
    return np.diff(steps.astype(np.uint64))


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepColumns:
    """Ranges of steps, each from `first` to `last` with both ends included."""

    first: np.ndarray
    last: np.ndarray

    @classmethod
    def requested(cls, run: RunSnapshot, query: Query) -> "StepColumns":
        steps = _requested_steps(run, query)
        if "from" in query:
            steps = steps[steps >= query.integer("from")]
        if "to" in query:
            steps = steps[steps <= query.integer("to")]
        by_step = query.choice("spacing", ("position", "step")) == "step"
        divide = cls.by_step if by_step else cls.by_position
        return divide(steps, query.integer("columns", _COLUMN_COUNTS))

    @classmethod
    def by_position(cls, steps: np.ndarray, max_count: int) -> "StepColumns":
        """Give each column as many of the written steps as the next."""
        stride = _round_stride(len(steps), max_count)
        starts = np.arange(0, len(steps), stride)
        return cls(first=steps[starts], last=steps[np.minimum(starts + stride, len(steps)) - 1])

    @classmethod
    def by_step(cls, steps: np.ndarray, max_count: int) -> "StepColumns":
        """Make each column as many steps wide as the next, whether or not they were written."""
        if len(steps) < 2:
            return cls(first=steps, last=steps)
        unit = int(np.gcd.reduce(_strides(steps)))
        low, high = int(steps[0]), int(steps[-1])
        stride = unit * _round_stride((high - low) // unit + 1, max_count)
        first = range(low, high + 1, stride)
        last = [min(start + stride - unit, high) for start in first]
        return cls(first=np.array(first, np.int64), last=np.array(last, np.int64))

    def __len__(self) -> int:
        return len(self.first)

    def of(self, steps: np.ndarray) -> np.ndarray:
        """Return the column of each step, or -1 where it has none."""
        if not len(self):
            return np.full(len(steps), -1)
        columns = np.searchsorted(self.first, steps, "right") - 1
        return np.where(steps <= self.last[columns], columns, -1)

    def describe(self) -> dict[str, list[str]]:
        return {"first": _strings(self.first), "last": _strings(self.last)}


def _round_stride(count: int, max_count: int) -> int:
    # A round number suits tags written every so many steps, and keeps the columns still while a
    # run grows.
    strides = (factor * 10**power for power in itertools.count() for factor in (1, 2, 5))
    return next(stride for stride in strides if stride * max_count >= count)


# The overview's grid.


def serve_health(library: Library, query: Query) -> Json:
    """Give a row of cells for each of `tags`, with a cell for each column of steps."""
    run = library.run(query.text("run"))
    tags = [run.tag(name) for name in query.strings("tags", _MAX_TAGS)]
    columns, layer = StepColumns.requested(run, query), query.layer("layer")
    cells = [
        _cells(run, tag, _at_layer(rows, layer), columns, peak="peak" in query)
        for tag, rows in zip(tags, _statistics(run, tags, query), strict=True)
    ]
    return {**columns.describe(), "rows": cells}


def serve_latest(library: Library, query: Query) -> Json:
    """Give each tag's shape, dtype and cell as of `step`. Before its first step it has no cell."""
    run, step = library.run(query.text("run")), query.integer("step")
    tags = [run.tag(name) for name in query.strings("tags", _MAX_TAGS)]
    answer = []
    for tag, rows in zip(tags, _statistics(run, tags, query), strict=True):
        last = rows["step"][: np.searchsorted(rows["step"], step, "right")][-1:]
        cells = _cells(run, tag, rows, StepColumns(first=last, last=last))
        described = _shape_and_dtype(run, tag, int(last[0]) if len(last) else tag.first_step)
        answer.append({**described, "cell": cells[0] if cells else None})
    return answer


def _shape_and_dtype(run: RunSnapshot, tag: TagState, step: int) -> dict[str, object]:
    def read() -> dict[str, object]:
        writes, _ = run.writes(tag, step)
        return {"shape": writes[-1].shape, "dtype": arrays.dtype_name(writes[-1])}

    # Cached, because a single row of statistics costs the reading of its whole block.
    return run.remember(("shape", tag.name), read, (tag, step))


def _statistics(run: RunSnapshot, tags: Sequence[TagState], query: Query) -> list[Rows]:
    """Return each tag's `Reader.statistics`, with two more columns.

    "flags" has the marks of each write, and "is_latest" says that no later write repeats it.
    """
    current = _wants_current(run, query)
    numbers = {tag.name: number for number, tag in enumerate(tags)}

    def read() -> list[Rows]:
        # Tags share the blocks that hold their statistics, so they are read in one pass.
        rows = run.reader.statistics(list(numbers), run.name, current=current)
        owners = np.fromiter(map(numbers.__getitem__, rows.pop("tag").tolist()), np.int16)
        return [_flagged(_take(rows, np.flatnonzero(owners == numbers[t.name])), t) for t in tags]

    # A write to any tag of the run can change which steps are abandoned.
    stamp = run.version if current else tuple(tags)
    key = ("statistics", tuple(tag.name for tag in tags), current)
    return run.remember(key, read, stamp) if tags else []


def _flagged(rows: Rows, tag: TagState) -> Rows:
    flags = NAN * (rows["nan_count"] > 0) | INF * ((rows["inf_count"] > 0) & (not tag.ignores_inf))
    is_latest = np.ones(len(flags), bool)
    if tag.repeated:
        keys = np.column_stack([rows["at"], rows["step"]])
        order = np.lexsort(keys.T)
        is_latest[order[:-1]] = (keys[order[1:]] != keys[order[:-1]]).any(axis=1)
    flags |= REPEATED * ~is_latest
    return {**rows, "flags": flags.astype(np.uint8), "is_latest": is_latest}


def _at_layer(rows: Rows, layer: tuple[int, ...] | None) -> Rows:
    if layer is None:
        return rows
    depth = rows["at"].shape[1]
    padded = [*layer, *[-1] * depth][:depth]
    return _take(rows, (rows["at"] == padded).all(axis=1) & (len(layer) <= depth))


def _cells(
    run: RunSnapshot, tag: TagState, rows: Rows, columns: StepColumns, *, peak: bool = False
) -> list[dict[str, Any] | None]:
    """Give, for each column, a step that stands for it with that step's statistics.

    The step is the column's first non-finite one, or else its last, or with `peak` that of the
    largest magnitude. Its statistics cover all of its layers, and the flags cover every step of the
    column. A scalar's minimum, maximum and mean are those of the whole column. An empty column
    gets None.
    """
    cells: list[dict[str, Any] | None] = [None] * len(columns)
    if (inside := np.flatnonzero(columns.of(rows["step"]) >= 0)).size:
        rows = _take(rows, slice(inside[0], inside[-1] + 1))
        steps = rows if tag.kind == "scalar" else _join_layers(rows)
        places = columns.of(steps["step"])
        starts = _starts(places)
        lateness = np.arange(len(places), dtype=float)
        # A step without statistics ranks below any magnitude, and among such the later is higher.
        magnitudes = np.where(np.isnan(steps["max"]), -1 / (1 + lateness), _magnitudes(steps))
        scores = np.where(steps["flags"] & (NAN | INF), np.inf, magnitudes if peak else lateness)
        chosen, merged = _take(steps, _first_best(scores, starts)), _merge(steps, starts)
        figures = merged if tag.kind == "scalar" else chosen
        for n, place in enumerate(places[starts].tolist()):
            values = {name: figures[name].item(n) for name in _FIGURES}
            cells[place] = {
                "step": str(chosen["step"].item(n)),
                "flags": merged["flags"].item(n),
                **{name: value for name, value in values.items() if math.isfinite(value)},
            }
    damaged = run.damaged_steps(tag.name)
    for place, step in zip(columns.of(damaged).tolist(), _strings(damaged), strict=True):
        if place >= 0:
            cell = cells[place] = cells[place] or {"step": step, "flags": 0}
            cell["flags"] |= DAMAGED
    return cells


def _join_layers(rows: Rows) -> Rows:
    """Make one row of each step. Of a write that was repeated, the last one's figures count."""
    starts = _starts(rows["step"])
    if len(starts) == len(rows["step"]):
        return rows
    figures = {name: np.where(rows["is_latest"], rows[name], np.nan) for name in _FIGURES}
    return _merge(rows | figures, starts)


def _merge(rows: Rows, starts: np.ndarray) -> Rows:
    """Make one row of each stretch of rows."""
    known = ~np.isnan(rows["mean"])
    counts = np.add.reduceat(known, starts, dtype=np.int64)
    with np.errstate(all="ignore"):
        # Dividing first keeps the sum finite.
        shares = rows["mean"] / np.repeat(counts, np.diff(starts, append=len(known)))
        means = np.add.reduceat(np.where(known, shares, 0), starts)
    return {
        "step": rows["step"][starts],
        "flags": np.bitwise_or.reduceat(rows["flags"], starts),
        "min": np.fmin.reduceat(rows["min"], starts),
        "max": np.fmax.reduceat(rows["max"], starts),
        "mean": np.where(counts > 0, means, np.nan),
    }


# The map of a tag's layers and steps.


def serve_layers(library: Library, query: Query) -> Json:
    """Give, for each band of layers and column of steps, the write whose `measure` is most extreme.

    A write with NaN or Inf goes before any other. A band is one layer, unless there are too many.
    """
    run = library.run(query.text("run"))
    (rows,) = _statistics(run, [run.tag(query.text("tag"))], query)
    columns = StepColumns.requested(run, query)
    measure = query.choice("measure", _MEASURES)
    values = _magnitudes(rows) if measure == "magnitude" else rows[measure]
    layers, numbers = _distinct_layers(rows["at"])
    depth = max(1, math.ceil(len(layers) / _MAX_BANDS))
    bands: list[dict[str, Any]] = [
        {"first": band[0], "last": band[-1], "cells": [None] * len(columns)}
        for band in (layers[start : start + depth] for start in range(0, len(layers), depth))
    ]
    places = columns.of(rows["step"])
    cell_numbers = numbers // depth * len(columns) + places
    order = np.flatnonzero(places >= 0)
    order = order[np.argsort(cell_numbers[order], kind="stable")]
    if len(order):
        starts = _starts(cell_numbers[order])
        scores = np.where(rows["is_latest"], np.abs(values), np.nan)
        scores[rows["flags"] & (NAN | INF) > 0] = np.inf
        chosen = order[_first_best(scores[order], starts)]
        flags = np.bitwise_or.reduceat(rows["flags"][order], starts)
        for row, flag in zip(chosen.tolist(), flags.tolist(), strict=True):
            layer, value = numbers.item(row), values.item(row)
            figure = value if math.isfinite(value) else None
            cell = [str(rows["step"].item(row)), layers[layer], figure, flag]
            bands[layer // depth]["cells"][places.item(row)] = cell
    return {**columns.describe(), "bands": bands, "layers": layers}


def _distinct_layers(at: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the distinct rows of `at` in order, as text, and which of them each row is."""
    # An axis at a time, because `np.unique(at, axis=0)` is many times slower.
    numbers = np.zeros(len(at), np.int64)
    for positions in at.T:
        distinct, ranks = np.unique(positions, return_inverse=True)
        numbers = np.unique(numbers * len(distinct) + ranks, return_inverse=True)[1]
    layers = at[np.unique(numbers, return_index=True)[1]].tolist()
    return [layer_text(n for n in padded if n >= 0) for padded in layers], numbers


# Curves. Every point that they give was written: nothing is smoothed or averaged.


def serve_curves(library: Library, query: Query) -> Json:
    """Give a line for each lane of a scalar, and where steps repeat, for each job and pass."""
    run, tag = library.run(query.text("run")), query.text("tag")
    count = query.integer("columns", _COLUMN_COUNTS)
    # A lane's curve is named `<tag>/<lane>`, and may be asked for alone.
    owner = next((name for name in (tag, tag.rpartition("/")[0]) if name in run.tags()), None)
    if owner is None:
        return []
    lines = []
    for name in (name for name in run.reader.curves(owner, run.name) if tag in (owner, name)):
        every = run.reader.scalars(name, run.name)
        start = np.nan_to_num(np.fmin.reduce(every["wall_time"], initial=np.inf))
        for abandoned in (False, True) if "abandoned" in query else (False,):
            for job, points in _lines(run, name, every, abandoned=abandoned):
                drawn = _thinned(points, count)
                lines.append(
                    {
                        "tag": owner,
                        "name": name,
                        "job": job,
                        "abandoned": abandoned,
                        "count": len(points["step"]),
                        "steps": _strings(drawn["step"]),
                        "seconds": np.nan_to_num(drawn["wall_time"] - start).round(3).tolist(),
                        "values": arrays.spell(drawn["value"]),
                    }
                )
    return lines


def _lines(
    run: RunSnapshot, name: str, every: Rows, *, abandoned: bool
) -> Iterator[tuple[int | None, Rows]]:
    """Yield the current or the abandoned points as lines, each with its job's number if needed."""

    def identities(points: Rows) -> np.ndarray:
        # A complex number holds both, so that one `isin` can match points by step and time.
        return points["step"] + 1j * np.nan_to_num(points["wall_time"])

    current = run.reader.scalars(name, run.name, current=True) if run.status.abandoned else every
    if abandoned and len(current["step"]) == len(every["step"]):
        return
    if not abandoned and np.diff(current["step"]).all():
        yield from ((None, points) for points in _passes(current))
        return
    for number, job in enumerate(run.status.jobs, 1):
        points = run.reader.scalars(name, run.name, job=job)
        is_current = np.isin(identities(points), identities(current))
        for part in _passes(_take(points, is_current != abandoned)):
            yield (number if len(run.status.jobs) > 1 else None), part


def _passes(points: Rows) -> list[Rows]:
    """Cut a job's points, in order of time, wherever the step goes back."""
    if np.diff(points["step"]).all():
        return [points] if len(points["step"]) else []
    order = np.argsort(points["wall_time"], kind="stable")
    steps = points["step"][order]
    cuts = np.flatnonzero(steps[1:] < steps[:-1]) + 1
    if len(cuts) >= _MAX_PASSES:
        return [points]
    return [_take(points, part) for part in np.split(order, cuts)]


def _thinned(points: Rows, count: int) -> Rows:
    """Keep the first, last, lowest, highest and first non-finite point of each column."""
    steps = points["step"]
    if len(steps) <= 4 * count:
        return points
    starts = _starts(StepColumns.by_step(steps[_starts(steps)], count).of(steps))
    values = points["value"].astype(np.float64)
    finite = np.where(np.isfinite(values), values, np.nan)
    extremes = [_first_best(score, starts) for score in (finite, -finite, 1.0 * np.isnan(finite))]
    return _take(points, np.unique([starts, (starts - 1) % len(steps), *extremes]))


# Operations on rows.


def _take(rows: Rows, chosen: np.ndarray | slice) -> Rows:
    return {name: column[chosen] for name, column in rows.items()}


def _starts(values: np.ndarray) -> np.ndarray:
    """Return where each stretch of equal values starts."""
    return np.flatnonzero(np.append(True, values[1:] != values[:-1])[: len(values)])


def _first_best(scores: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the index of each stretch's first highest score. NaN is the lowest."""
    scores = np.where(np.isnan(scores), -np.inf, scores)
    best = np.repeat(np.maximum.reduceat(scores, starts), np.diff(starts, append=len(scores)))
    hits = np.flatnonzero(scores == best)
    return hits[np.searchsorted(hits, starts)]


def _magnitudes(rows: Rows) -> np.ndarray:
    return np.fmax(-rows["min"], rows["max"])


def _strings(steps: np.ndarray) -> list[str]:
    return [str(step) for step in steps.tolist()]
