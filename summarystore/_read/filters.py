"""Which of a run's summaries and rows of statistics are wanted."""

import dataclasses
import operator
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from summarystore._read import grouping

Names = str | Iterable[str] | None
Steps = int | slice | range | Iterable[int | slice | range] | None
At = int | Iterable[int] | None

_FIRST, _PAST_LAST = -(1 << 63), 1 << 63


class StepSet:
    """A step, a range or slice, or several of them."""

    def __init__(self, steps: Steps) -> None:
        is_several = isinstance(steps, Iterable) and not isinstance(steps, range | str)
        parts = list(steps) if is_several and getattr(steps, "ndim", 1) else [steps]  # type: ignore[arg-type]
        self._ranges = [_range(part) for part in parts if isinstance(part, slice | range)]
        try:
            single = [_whole(part) for part in parts if not isinstance(part, slice | range)]
        except TypeError:
            raise TypeError(
                f"steps is {steps!r:.200}. Pass a step, a range or slice, or a list of them."
            ) from None
        self._single = np.unique(np.array([s for s in single if _FIRST <= s < _PAST_LAST], "i8"))

    def mask(self, steps: np.ndarray) -> np.ndarray:
        found = np.isin(steps, self._single)
        for start, stop, stride in self._ranges:
            inside = (steps >= start) & (steps <= stop - 1)
            found |= inside if stride == 1 else inside & (steps % stride == start % stride)
        return found

    def touches(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Whether each range from `first` to `last` may hold one of the steps."""
        found = self._single.searchsorted(first) < self._single.searchsorted(last, "right")
        for start, stop, _ in self._ranges:
            found |= (last >= start) & (first <= stop - 1)
        return found

    def covers(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Whether each range from `first` to `last` surely holds nothing else."""
        found = (first == last) & self.mask(first)
        for start, stop, stride in self._ranges:
            found |= (first >= start) & (last <= stop - 1) & (stride == 1)
        return found


def _whole(step: object) -> int:
    is_whole = isinstance(step, float | np.floating) and float(step).is_integer()
    return int(step) if is_whole else operator.index(step)  # type: ignore[arg-type, call-overload]


def _range(steps: slice | range) -> tuple[int, int, int]:
    """The start, stop and stride, with the first and last step within int64."""
    if isinstance(steps, range) and steps.step < 0:
        steps = steps[::-1]
    stride = 1 if steps.step is None else min(abs(steps.step) or 1, _PAST_LAST - 1)
    # With no start, a stride counts from step 0, as `every` does.
    phase = steps.start or 0
    start = max(_FIRST if steps.start is None else steps.start, _FIRST + (phase - _FIRST) % stride)
    stop = _PAST_LAST if steps.stop is None else min(steps.stop, _PAST_LAST)
    return (start, stop, stride) if start < stop else (0, 0, 1)


@dataclasses.dataclass(frozen=True)
class Filter:
    """What is None lets everything through. A step must be in each of `steps`."""

    tags: Collection[str] | None = None
    steps: tuple[StepSet, ...] = ()
    kinds: Collection[str] | None = None
    at: tuple[int, ...] | None = None
    job: str | None = None
    latest: bool = False
    current: bool = False
    thinned: Mapping[int, np.ndarray] | None = None
    """For statistics: by the number of a tag, the only steps that it keeps."""

    @classmethod
    def of(
        cls,
        tags: Names = None,
        steps: Steps = None,
        kinds: Names = None,
        *,
        at: At = None,
        job: str | None = None,
        latest: bool = False,
        current: bool = False,
    ) -> "Filter":
        return cls(names(tags), _step_sets(steps), names(kinds), _at(at), job, latest, current)

    def narrowed(self, tags: Names = None, steps: Steps = None) -> "Filter":
        wanted = names(tags)
        if wanted is None or self.tags is not None:
            wanted = self.tags if wanted is None else {t for t in wanted if t in (self.tags or ())}
        return dataclasses.replace(self, tags=wanted, steps=(*self.steps, *_step_sets(steps)))

    def has_kind(self, kind: str) -> bool:
        return self.kinds is None or kind in self.kinds

    def has_steps(self, steps: np.ndarray) -> np.ndarray:
        found = np.ones(len(steps), bool)
        for wanted in self.steps:
            found &= wanted.mask(steps)
        return found


def names(given: Names) -> Collection[str] | None:
    if given is None:
        return None
    return {given} if isinstance(given, str) else set(given)


def _step_sets(steps: Steps) -> tuple[StepSet, ...]:
    return () if steps is None else (StepSet(steps),)


def _at(at: At) -> tuple[int, ...] | None:
    if at is None:
        return None
    try:
        return tuple(map(operator.index, at if np.ndim(at) else [at]))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise TypeError(f"at is {at!r:.200}. Pass an integer, or a tuple of them.") from None


def spread(steps: np.ndarray, at_most: int) -> np.ndarray:
    """At most so many of these sorted steps, evenly spread, with the last and then the first."""
    steps = steps[grouping.starts([steps])]
    if len(steps) <= at_most or at_most == 1:
        return steps[-at_most:]
    return steps[np.rint(np.linspace(0, len(steps) - 1, at_most)).astype(np.intp)]
