"""The routes that show statistics over steps: the overview's grid, and the map of layers.

Each column of steps shows one real write, which is chosen so that no NaN, Inf or spike can hide.
Everything here comes from stored statistics and scalars, and no array is read.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from summarystore_tensorboard import arrays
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
from summarystore_tensorboard.steps import (
    Rows,
    StepColumns,
    first_best,
    step_texts,
    stretch_starts,
    take,
)
from summarystore_tensorboard.web import Json, Query

_MAX_TAGS = 64
_MAX_BANDS = 128
# A layer's median is taken from about this many of its writes.
_MEDIAN_SAMPLE = 500
_FIGURES = ("min", "max", "mean")
_MEASURES = ("magnitude", "rms", "mean", "min", "max", "zero_fraction")


# The overview's grid.


def serve_health(library: Library, query: Query) -> Json:
    """Give a row of cells for each of `tags`, with a cell for each column of steps.

    With `rise`, the cells of a tag that has layers also say which layer stands out most.
    """
    run = library.run(query.text("run"))
    tags = [run.tag(name) for name in query.strings("tags", _MAX_TAGS)]
    columns, layer = StepColumns.requested(run, query), query.layer("layer")
    grid = []
    for tag, rows in zip(tags, _statistics(run, tags, query), strict=True):
        chosen = _at_layer(rows, layer)
        cells = _cells(run, tag, chosen, columns, peak="peak" in query)
        if "rise" in query and tag.is_layered:
            for place, rise in _highest_rises(chosen, columns):
                cells[place] = {**(cells[place] or {}), "rise": rise}
        grid.append(cells)
    return {**columns.describe(), "rows": grid}


def serve_latest(library: Library, query: Query) -> Json:
    """Give each tag's shape, dtype and cell as of `step`. Before its first step it has no cell."""
    run, step = library.run(query.text("run")), query.integer("step")
    tags = [run.tag(name) for name in query.strings("tags", _MAX_TAGS)]
    answer = []
    for tag, rows in zip(tags, _statistics(run, tags, query), strict=True):
        last = rows["step"][: np.searchsorted(rows["step"], step, "right")][-1:]
        cells = _cells(run, tag, rows, StepColumns(first=last, last=last))
        if len(last):
            described = _shape_and_dtype(run, tag, int(last[0]), current=run.wants_current(query))
        else:
            described = _shape_and_dtype(run, tag, tag.first_step, current=False)
        answer.append({**described, "cell": cells[0] if cells else None})
    return answer


def _shape_and_dtype(
    run: RunSnapshot, tag: TagState, step: int, *, current: bool
) -> dict[str, object]:
    def read() -> dict[str, object]:
        writes, _ = run.writes(tag, step, current=current)
        return {"shape": writes[-1].shape, "dtype": arrays.dtype_name(writes[-1])}

    # Cached, because a single row of statistics costs the reading of its whole block.
    return run.remember(("shape", tag.name), read, (tag, step, current))


def _statistics(run: RunSnapshot, tags: Sequence[TagState], query: Query) -> list[Rows]:
    """Return each tag's `Reader.statistics`, with two more columns.

    "flags" has the marks of each write, and "is_latest" says that no later write repeats it.
    """
    current = run.wants_current(query)
    numbers = {tag.name: number for number, tag in enumerate(tags)}

    def read() -> list[Rows]:
        # Tags share the blocks that hold their statistics, so they are read in one pass.
        rows = run.reader.statistics(list(numbers), run.name, current=current)
        owners = np.fromiter(map(numbers.__getitem__, rows.pop("tag").tolist()), np.int16)
        return [_flagged(take(rows, np.flatnonzero(owners == numbers[t.name])), t) for t in tags]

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
    return take(rows, (rows["at"] == padded).all(axis=1) & (len(layer) <= depth))


def _cells(
    run: RunSnapshot, tag: TagState, rows: Rows, columns: StepColumns, *, peak: bool = False
) -> list[dict[str, object] | None]:
    """Give, for each column, a step that stands for it with that step's statistics.

    The step is the column's first non-finite one, or else its last, or with `peak` that of the
    largest magnitude. Its statistics cover all of its layers, and the flags cover every step of the
    column. A scalar's minimum, maximum and mean are those of the whole column. An empty column
    gets None.
    """
    cells: list[dict[str, object] | None] = [None] * len(columns)
    damaged = run.damaged_steps(tag.name)
    for place, step in zip(columns.of(damaged).tolist(), step_texts(damaged), strict=True):
        if place >= 0:
            cells[place] = cells[place] or {"step": step, "flags": DAMAGED}
    if (inside := np.flatnonzero(columns.of(rows["step"]) >= 0)).size:
        rows = take(rows, slice(inside[0], inside[-1] + 1))
        steps = rows if tag.kind == "scalar" else _join_layers(rows)
        places = columns.of(steps["step"])
        starts = stretch_starts(places)
        lateness = np.arange(len(places), dtype=float)
        # A step without statistics ranks below any magnitude, and among such the later is higher.
        magnitudes = np.where(np.isnan(steps["max"]), -1 / (1 + lateness), _magnitudes(steps))
        scores = np.where(steps["flags"] & (NAN | INF), np.inf, magnitudes if peak else lateness)
        chosen, merged = take(steps, first_best(scores, starts)), _merge(steps, starts)
        figures = merged if tag.kind == "scalar" else chosen
        for n, place in enumerate(places[starts].tolist()):
            values = {name: figures[name].item(n) for name in _FIGURES}
            cells[place] = {
                "step": str(chosen["step"].item(n)),
                "flags": merged["flags"].item(n) | (DAMAGED if cells[place] else 0),
                **{name: value for name, value in values.items() if math.isfinite(value)},
            }
    return cells


def _highest_rises(rows: Rows, columns: StepColumns) -> Iterator[tuple[int, Json]]:
    """Yield, for each column, the write whose magnitude is furthest above its own layer's median.

    Layers can differ a thousandfold, so the largest value of a step says nothing of the others.
    """
    layers, numbers = _distinct_layers(rows["at"])
    magnitudes = _magnitudes(rows)
    positive = np.flatnonzero(magnitudes > 0)
    if len(positive) > _MEDIAN_SAMPLE * len(layers):
        # At random, since every n-th row could always be the same layer.
        positive = np.random.default_rng(0).choice(positive, _MEDIAN_SAMPLE * len(layers))
    medians = np.full(len(layers), np.nan)
    by_layer = positive[np.argsort(numbers[positive], kind="stable")]
    for own in np.split(by_layer, stretch_starts(numbers[by_layer]))[1:]:
        medians[numbers[own[0]]] = np.median(magnitudes[own])
    with np.errstate(over="ignore"):
        factors = np.where(rows["is_latest"], magnitudes / medians[numbers], np.nan)
    scores = np.where(rows["flags"] & (NAN | INF), np.inf, factors)
    places = columns.of(rows["step"])
    inside = np.flatnonzero(places >= 0)
    best = inside[first_best(scores[inside], stretch_starts(places[inside]))] if inside.size else ()
    for row in best:
        factor = float(np.nan_to_num(factors[row]))
        place = {"step": str(rows["step"][row]), "layer": layers[numbers[row]]}
        yield int(places[row]), {**place, "factor": factor}


def _join_layers(rows: Rows) -> Rows:
    """Make one row of each step. Of a write that was repeated, the last one's figures count."""
    starts = stretch_starts(rows["step"])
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
    bands = [layers[start : start + depth] for start in range(0, len(layers), depth)]
    grid: list[list[Json]] = [[None] * len(columns) for _ in bands]
    places = columns.of(rows["step"])
    cell_numbers = numbers // depth * len(columns) + places
    order = np.flatnonzero(places >= 0)
    order = order[np.argsort(cell_numbers[order], kind="stable")]
    if len(order):
        starts = stretch_starts(cell_numbers[order])
        scores = np.where(rows["is_latest"], np.abs(values), np.nan)
        scores[rows["flags"] & (NAN | INF) > 0] = np.inf
        chosen = order[first_best(scores[order], starts)]
        flags = np.bitwise_or.reduceat(rows["flags"][order], starts)
        for row, flag in zip(chosen.tolist(), flags.tolist(), strict=True):
            layer, value = numbers.item(row), values.item(row)
            figure = value if math.isfinite(value) else None
            cell = [str(rows["step"].item(row)), layers[layer], figure, flag]
            grid[layer // depth][places.item(row)] = cell
    described = [
        {"first": band[0], "last": band[-1], "cells": cells}
        for band, cells in zip(bands, grid, strict=True)
    ]
    return {**columns.describe(), "bands": described, "layers": layers}


def _distinct_layers(at: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the distinct rows of `at` in order, as text, and which of them each row is."""
    # An axis at a time, and without an argsort, because `np.unique(at, axis=0)` is 20 times slower.
    numbers = np.zeros(len(at), np.int64)
    layers: list[tuple[int, ...]] = [()] if len(at) else []
    for positions in at.T:
        values = np.unique(positions)
        codes = numbers * len(values) + values.searchsorted(positions)
        used = np.unique(codes)
        pairs = (divmod(code, len(values)) for code in used.tolist())
        layers = [(*layers[outer], values.item(inner)) for outer, inner in pairs]
        numbers = used.searchsorted(codes)
    return [layer_text(n for n in padded if n >= 0) for padded in layers], numbers


def _magnitudes(rows: Rows) -> np.ndarray:
    return np.fmax(-rows["min"], rows["max"])
