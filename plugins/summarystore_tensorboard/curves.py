"""The route that gives a scalar's curves.

Every point that it gives was written, and nothing is smoothed or averaged. A long curve keeps the
first, last, least and greatest point of each column of steps, so no spike is lost.
"""

import functools
from collections.abc import Iterator

import numpy as np

from summarystore_tensorboard import arrays
from summarystore_tensorboard.library import Library, RunSnapshot
from summarystore_tensorboard.steps import (
    COLUMN_COUNTS,
    Rows,
    StepColumns,
    first_best,
    step_texts,
    stretch_starts,
    take,
)
from summarystore_tensorboard.web import Json, Query

# Steps that go back more often than this are in no order, and not passes over the same ground.
_MAX_PASSES = 32


def serve_curves(library: Library, query: Query) -> Json:
    """Give a line for each lane of a scalar, and where steps repeat, for each job and pass."""
    run, tag = library.run(query.text("run")), query.text("tag")
    count = query.integer("columns", COLUMN_COUNTS)
    # A lane's curve is named `<tag>/<lane>`, and may be asked for alone.
    owner = next((name for name in (tag, tag.rpartition("/")[0]) if name in run.tags()), None)
    if owner is None:
        return []
    lines = []
    for name in (name for name in run.reader.curves(owner, run.name) if tag in (owner, name)):
        times = run.reader.scalars(name, run.name)["wall_time"]
        start = np.nan_to_num(np.fmin.reduce(times, initial=np.inf))
        for abandoned in (False, True) if "abandoned" in query else (False,):
            for job, points in _lines(run, name, abandoned=abandoned):
                gaps = _after_damage(run, owner, points["step"])
                kept = _thinned(points, count, gaps)
                drawn = take(points, kept)
                lines.append(
                    {
                        "tag": owner,
                        "name": name,
                        "job": job,
                        "abandoned": abandoned,
                        "count": len(points["step"]),
                        "steps": step_texts(drawn["step"]),
                        "gaps": np.unique(kept.searchsorted(gaps)).tolist(),
                        "seconds": np.nan_to_num(drawn["wall_time"] - start).round(3).tolist(),
                        "values": arrays.spell(drawn["value"]),
                    }
                )
    return lines


def _lines(run: RunSnapshot, name: str, *, abandoned: bool) -> Iterator[tuple[int | None, Rows]]:
    """Yield the current or the abandoned points as lines, each with its job's number if needed."""
    read = functools.partial(run.reader.scalars, name, run.name)
    # Jobs that follow one another, with no step in common, make one line.
    if not abandoned and np.diff((points := read(current=True))["step"]).all():
        yield from ((None, part) for part in _passes(points))
        return
    for number, job in enumerate(run.status.jobs, 1):
        points = read(job=job, current=True)
        if abandoned:
            every = read(job=job)
            points = take(every, ~np.isin(_identities(every), _identities(points)))
        yield from (
            (number if len(run.status.jobs) > 1 else None, part) for part in _passes(points)
        )


def _identities(points: Rows) -> np.ndarray:
    # A job may write a step again after it went back to it, so a point is its step and its time.
    # A complex number holds both, for one `isin` to match.
    return points["step"] + 1j * np.nan_to_num(points["wall_time"])


def _passes(points: Rows) -> list[Rows]:
    """Cut a job's points, in order of time, wherever the step goes back."""
    if np.diff(points["step"]).all():
        return [points] if len(points["step"]) else []
    order = np.argsort(points["wall_time"], kind="stable")
    steps = points["step"][order]
    cuts = np.flatnonzero(steps[1:] < steps[:-1]) + 1
    if len(cuts) >= _MAX_PASSES:
        return [points]
    return [take(points, part) for part in np.split(order, cuts)]


def _after_damage(run: RunSnapshot, tag: str, steps: np.ndarray) -> np.ndarray:
    """Return the points that have damaged steps between them and the point before."""
    places = np.searchsorted(steps, np.setdiff1d(run.damaged_steps(tag), steps))
    gaps = places[(places > 0) & (places < len(steps))]
    # Where the damage took the steps' names too, it shows as a stride that is longer than usual.
    if len(steps) > 2 and any(loss.step is None and loss.tag in (None, tag) for loss in run.losses):
        strides = np.diff(steps.astype(np.float64))
        gaps = np.append(gaps, np.flatnonzero(strides > 1.5 * np.median(strides)) + 1)
    return np.unique(gaps)


def _thinned(points: Rows, count: int, gaps: np.ndarray) -> np.ndarray:
    """Pick the first, last, lowest, highest and first non-finite point of each column.

    The points on both sides of the first few gaps are kept too, so those have their true width.
    """
    steps = points["step"]
    if len(steps) <= 4 * count:
        return np.arange(len(steps))
    starts = stretch_starts(StepColumns.by_step(steps[stretch_starts(steps)], count).of(steps))
    values = points["value"].astype(np.float64)
    finite = np.where(np.isfinite(values), values, np.nan)
    extremes = [first_best(score, starts) for score in (finite, -finite, 1.0 * np.isnan(finite))]
    firsts = np.append(starts, gaps[:count])
    return np.unique(np.concatenate([firsts, (firsts - 1) % len(steps), *extremes]))
