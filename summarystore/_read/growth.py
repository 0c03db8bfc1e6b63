"""Finds where magnitudes began to grow before a run's first NaN or Inf, from statistics alone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from summarystore._read import onset

if TYPE_CHECKING:
    from summarystore._read.view import View

_BINS = 256
_WIDENING = 4
_ENOUGH_POINTS = 48
_WORTH_FOLLOWING = math.log(1.5)
_STEEP = 100
_MARKED = 12
_LARGE = 10

Probe = tuple[str, tuple[int, ...]]
"""A tag and its `at`."""


@dataclasses.dataclass(frozen=True)
class Growth:
    """The tag and `at` whose values began to grow first, and the step at which they did.

    Its largest magnitude was usually `before`, and reached `after` while it was finite.
    """

    tag: str
    at: tuple[int, ...]
    step: int
    before: float
    after: float


class _Rise(NamedTuple):
    growth: Growth
    certain_step: int
    first_rise: float
    lasts: bool
    """It is more than a spike."""

    @property
    def factor(self) -> float:
        return self.growth.after / self.growth.before


def find(view: View) -> Growth | None:
    """None if nothing is NaN or Inf, or if no growth led up to the first that is.

    It reads the last steps before that, and earlier ones only of the tags that need them.
    """
    if not (culprits := view.first_nonfinite()):
        return None
    if not view.is_abandoned(culprits[0]):
        view = view.current()  # What an earlier job went on to do did not lead here.
    steps = view.steps()
    steps = steps[steps <= culprits[0].step]
    failed = {(summary.tag, summary.at) for summary in culprits}
    # A value that is still finite can make its own gradient overflow.
    failed |= {(tag.removesuffix("/grad"), at) for tag, at in failed}
    rises: list[_Rise] = []
    settled: set[Probe] = set()
    tags, width = {info.tag for info in view.infos if info.first_step <= steps[-1]}, 1
    while tags:
        is_all = width * _BINS >= len(steps)
        window = _Window(view.narrow(tags), steps[-width * _BINS :], width)
        open_tags = set() if is_all else tags - window.tags
        for probe, at_steps, series, is_sparse in window.series():
            if probe in settled:
                continue
            start = onset.find(series)
            if not start and is_all and onset.grows_throughout(series):
                start = onset.Onset(0, 0, series[0])
            if not start and is_all and probe in failed:  # Its failure shows that a rise mattered.
                start = onset.from_lowest(series)
            is_open = not is_all and (
                start.certain < _ENOUGH_POINTS // 2
                if start
                else is_sparse or (len(series) > 1 and onset.is_rising(series, _WORTH_FOLLOWING))
            )
            if is_open:
                open_tags.add(probe[0])
                continue
            settled.add(probe)
            if start:
                levels = math.exp(start.usual), math.exp(series[start.certain :].max())
                growth = Growth(*probe, int(at_steps[start.earliest]), *levels)
                first_rise = series[start.certain] - start.usual
                lasts = len(series) - start.certain > 2
                rises.append(_Rise(growth, int(at_steps[start.certain]), first_rise, lasts))
        tags, width = open_tags, width * _WIDENING
    suspects = _suspects(rises, failed, culprits[0].step)
    return _first(view, suspects) if suspects else None


def _suspects(rises: list[_Rise], failed: set[Probe], last_step: int) -> list[_Rise]:
    """Leaves out what grew by chance or by learning, as some of thousands of probes do."""
    large = [rise for rise in rises if rise.growth.after >= _LARGE]
    if steep := [rise for rise in rises if rise.factor >= _STEEP]:
        # A cause may grow less than what it drives, but not long before it.
        began = min(rise.growth.step for rise in steep)
        since = began - (last_step - began)
        return steep + [
            rise for rise in large if rise.factor < _STEEP and rise.growth.step >= since
        ]
    # Moderate values can overflow too: in an exponential, or in float16.
    large = [
        rise
        for rise in large
        if (rise.growth.tag, rise.growth.at) in failed or (rise.factor >= _MARKED and rise.lasts)
    ]
    most = max((rise.factor for rise in large), default=0)
    return [rise for rise in large if 2 * rise.factor >= most]


def _first(view: View, rises: list[_Rise]) -> Growth:
    """Of those that may have been growing when one surely was, the first to be computed."""
    step = min(rise.certain_step for rise in rises)
    rivals = {(r.growth.tag, r.growth.at): r for r in rises if r.growth.step <= step}
    orders: dict[Probe, list[int]] = {}
    for block in view.narrow({tag for tag, _ in rivals}, step).statistics_blocks():
        for probe, order in zip(_probes(block), block["order"].tolist(), strict=True):
            orders.setdefault(probe, order)

    def rank(probe: Probe) -> tuple[object, ...]:
        rise = rivals[probe]
        return probe not in orders, orders.get(probe), rise.certain_step, -rise.first_rise

    return rivals[min(rivals, key=rank)].growth


def _probes(block: dict[str, np.ndarray]) -> Iterator[Probe]:
    for tag, at in zip(block["tag"].tolist(), block["at"].tolist(), strict=True):
        yield tag, tuple(position for position in at if position != -1)


class _Window:
    """The largest magnitude of each probe in bins of `width` of the `steps`, the last bin full."""

    def __init__(self, view: View, steps: np.ndarray, width: int) -> None:
        self._probes: dict[Probe, int] = {}
        self._largest = np.zeros((0, _BINS))
        self._first_steps = np.zeros((0, _BINS), np.int64)
        for block in view.narrow(None, range(steps[0], int(steps[-1]) + 1)).statistics_blocks():
            bins = _BINS - 1 - (len(steps) - 1 - np.searchsorted(steps, block["step"])) // width
            cells = self._numbers(block) * _BINS + bins
            is_finite = (block["nan_count"] == 0) & (
                (block["inf_count"] == 0) | block["ignores_inf"]
            )
            magnitudes = np.where(is_finite, np.fmax(-block["min"], block["max"]), 0)
            np.maximum.at(self._largest.reshape(-1), cells, np.nan_to_num(magnitudes))
            np.minimum.at(self._first_steps.reshape(-1), cells, block["step"])
        self.tags = {tag for tag, _ in self._probes}

    def _numbers(self, block: dict[str, np.ndarray]) -> np.ndarray:
        """The number of each row's probe, after making room for the new ones."""
        keys = list(zip(block["tag"].tolist(), *block["at"].T.tolist(), strict=True))
        numbers = {
            key: self._probes.setdefault(
                (key[0], tuple(position for position in key[1:] if position != -1)),
                len(self._probes),
            )
            for key in dict.fromkeys(keys)
        }
        if more := len(self._probes) - len(self._largest):
            self._largest = np.pad(self._largest, ((0, more), (0, 0)))
            unseen = np.full((more, _BINS), np.iinfo(np.int64).max)
            self._first_steps = np.concatenate([self._first_steps, unseen])
        return np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))

    def series(self) -> Iterator[tuple[Probe, np.ndarray, np.ndarray, bool]]:
        """Each probe, with the steps and logarithms of its magnitudes above zero, and whether it
        was written too seldom to judge. A probe that was no longer being written has none.
        """
        for probe, largest, steps in zip(
            self._probes, self._largest, self._first_steps, strict=True
        ):
            written = np.flatnonzero(steps < np.iinfo(np.int64).max)
            bins = written[largest[written] > 0]
            if len(written) > 1 and _BINS - written[-1] > 2 * np.diff(written).max() + 2:
                yield probe, steps[:0], largest[:0], False
            else:
                yield probe, steps[bins], np.log(largest[bins]), len(written) < _ENOUGH_POINTS
