"""The route that lists steps, and the division of steps into the columns of a screen.

A run has more steps than a screen has pixels. `StepColumns` divides them, and the operations on
rows below pick one real write to stand for each column. `health` and `curves` build on both.
"""

import dataclasses
import itertools

import numpy as np

from summarystore_tensorboard import gallery
from summarystore_tensorboard.library import Library, RunSnapshot
from summarystore_tensorboard.web import Json, Query

Rows = dict[str, np.ndarray]
"""Arrays of equal length by name, as `Reader.statistics` and `Reader.scalars` give them."""

COLUMN_COUNTS = range(1, 1025)


def serve_steps(library: Library, query: Query) -> Json:
    """List steps as `[first, stride, count]` stretches, so a million regular ones take a line."""
    run = library.run(query.text("run"))
    if "name" in query:
        steps = gallery.Listing.of_tag(run, query.text("tag"), query).steps_of(query.text("name"))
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
    current = run.wants_current(query)
    if "tag" in query and "stored" in query:
        return run.stored_steps(run.tag(query.text("tag")), current=current)
    if "tag" in query or "gallery" in query:
        tags = [run.tag(query.text("tag")).name] if "tag" in query else gallery.picture_tags(run)
        return run.reader.steps(tags, run.name, current=current)
    # A step of which nothing is left still needs its column, to show the damage in.
    return run.remember(
        ("steps", current),
        lambda: np.union1d(run.reader.steps(run=run.name, current=current), run.damaged_steps()),
    )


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
        return divide(steps, query.integer("columns", COLUMN_COUNTS))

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
        return {"first": step_texts(self.first), "last": step_texts(self.last)}


def _round_stride(count: int, max_count: int) -> int:
    # A round number suits tags written every so many steps, and keeps the columns still while a
    # run grows.
    strides = (factor * 10**power for power in itertools.count() for factor in (1, 2, 5))
    return next(stride for stride in strides if stride * max_count >= count)


# Operations on rows.


def take(rows: Rows, chosen: np.ndarray | slice) -> Rows:
    return {name: column[chosen] for name, column in rows.items()}


def stretch_starts(values: np.ndarray) -> np.ndarray:
    """Return where each stretch of equal values starts."""
    return np.flatnonzero(np.append(True, values[1:] != values[:-1])[: len(values)])


def first_best(scores: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the index of each stretch's first highest score. NaN is the lowest."""
    scores = np.where(np.isnan(scores), -np.inf, scores)
    best = np.repeat(np.maximum.reduceat(scores, starts), np.diff(starts, append=len(scores)))
    hits = np.flatnonzero(scores == best)
    return hits[np.searchsorted(hits, starts)]


def step_texts(steps: np.ndarray) -> list[str]:
    return [str(step) for step in steps.tolist()]
