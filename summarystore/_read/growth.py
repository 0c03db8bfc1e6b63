"""Finds where magnitudes began to grow before a run's first NaN or Inf, from statistics alone.

A probe is a tag and an `at`. `find_growth` takes each probe's largest magnitudes over the last
steps before the failure, and looks for a change point: where they left their usual level for good.
Of the probes that have one it keeps the plausible causes, and gives the one that rose first.

The second half of the file finds the change point of one series. A series is the logarithms of the
magnitudes, in order of step. A rise counts if it never comes back, stands out of the noise and of
earlier spikes, and either has a steady stretch before it or keeps its pace. That leaves out
warm-ups, counters and parameters that start from zero, which all rise quickly at first and then
ever more slowly.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from summarystore._read import contents
from summarystore._read.grouping import LAST_STEP, Columns
from summarystore._read.measures import NO_POSITION, statistics_blocks
from summarystore._read.selection import SelectedRows
from summarystore._read.summary import Summary

# A window of steps is reduced to so many bins, and is widened by this factor while it is too short.
_BINS = 256
_WIDENING = 4
_ENOUGH_POINTS = 48
_WORTH_FOLLOWING = math.log(1.5)
# Factors of growth, and a magnitude, by which `_suspects` judges.
_STEEP = 100
_MARKED = 12
_LARGE = 10

Probe = tuple[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Growth:
    """Says which values began to grow first before a NaN or Inf, and when.

    Attributes:
        tag: The tag of those values.
        at: Their positions in the loops around the write, such as a layer.
        step: The step at which they began to grow.
        before: Their usual largest magnitude until then.
        after: The largest magnitude that they reached while they were finite.
    """

    tag: str
    at: tuple[int, ...]
    step: int
    before: float
    after: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Rise:
    growth: Growth
    certain_step: int
    """From here on, noise does not explain it."""
    first_rise: float
    """How far above the usual level it was at that step, as a logarithm."""
    lasts: bool
    """It is more than a spike."""

    @property
    def factor(self) -> float:
        return self.growth.after / self.growth.before


def find_growth(rows: SelectedRows, culprits: list[Summary]) -> Growth | None:
    """Return the growth that led up to these NaNs or Infs, or None if there is none.

    It reads the last steps before that, and earlier ones only of the tags that need them.
    """
    steps = contents.distinct_steps(rows)
    steps = steps[steps <= culprits[0].step]
    failed = {(summary.tag, summary.at) for summary in culprits}
    # A value that is still finite can make its own gradient overflow.
    failed |= {(tag.removesuffix("/grad"), at) for tag, at in failed}
    rises: list[_Rise] = []
    settled: set[Probe] = set()
    tags = {info.tag for info in contents.describe(rows) if info.first_step <= steps[-1]}
    width = 1
    while tags:
        is_all = width * _BINS >= len(steps)
        window = _Window(rows.narrow(tags), steps[-width * _BINS :], width)
        open_tags = set() if is_all else tags - window.tags
        for probe, at_steps, series, is_sparse in window.series():
            if probe in settled:
                continue
            start = _change_point(series)
            if not start and is_all and _grows_throughout(series):
                start = _ChangePoint(earliest=0, certain=0, usual=series[0])
            if not start and is_all and probe in failed:  # Its failure shows that a rise mattered.
                start = _from_lowest(series)
            # A rise near the window's start, or a series with too few points, needs earlier steps.
            is_open = not is_all and (
                start.certain < _ENOUGH_POINTS // 2
                if start
                else is_sparse or (len(series) > 1 and _is_rising(series, _WORTH_FOLLOWING))
            )
            if is_open:
                open_tags.add(probe[0])
                continue
            settled.add(probe)
            if start:
                rises.append(_rise(probe, at_steps, series, start))
        tags, width = open_tags, width * _WIDENING
    suspects = _suspects(rises, failed, culprits[0].step)
    return _first(rows, suspects) if suspects else None


def _rise(probe: Probe, steps: np.ndarray, series: np.ndarray, start: "_ChangePoint") -> _Rise:
    tag, at = probe
    before, after = math.exp(start.usual), math.exp(series[start.certain :].max())
    return _Rise(
        growth=Growth(tag=tag, at=at, step=int(steps[start.earliest]), before=before, after=after),
        certain_step=int(steps[start.certain]),
        first_rise=series[start.certain] - start.usual,
        lasts=len(series) - start.certain > 2,
    )


def _suspects(rises: list[_Rise], failed: set[Probe], last_step: int) -> list[_Rise]:
    """Leave out what grew by chance or by learning, as some of thousands of probes do."""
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


def _first(rows: SelectedRows, rises: list[_Rise]) -> Growth:
    """Of those that may have been growing when one surely was, the first to be computed."""
    step = min(rise.certain_step for rise in rises)
    candidates = {(r.growth.tag, r.growth.at): r for r in rises if r.growth.step <= step}
    orders: dict[Probe, list[int]] = {}
    for block in statistics_blocks(rows.narrow({tag for tag, _ in candidates}, step)):
        for probe, order in zip(_probes(block), block["order"].tolist(), strict=True):
            orders.setdefault(probe, order)

    def rank(probe: Probe) -> tuple[object, ...]:
        rise = candidates[probe]
        return probe not in orders, orders.get(probe), rise.certain_step, -rise.first_rise

    return candidates[min(candidates, key=rank)].growth


def _probes(block: Columns) -> Iterator[Probe]:
    for tag, at in zip(block["tag"].tolist(), block["at"].tolist(), strict=True):
        yield tag, tuple(position for position in at if position != NO_POSITION)


class _Window:
    """The largest magnitude of each probe in bins of `width` of the `steps`, the last bin full."""

    def __init__(self, rows: SelectedRows, steps: np.ndarray, width: int) -> None:
        self._probes: dict[Probe, int] = {}
        self._largest = np.zeros((0, _BINS))
        self._first_steps = np.zeros((0, _BINS), np.int64)
        for block in statistics_blocks(rows.narrow(steps=range(steps[0], int(steps[-1]) + 1))):
            bins = _BINS - 1 - (len(steps) - 1 - np.searchsorted(steps, block["step"])) // width
            cells = self._numbers(block) * _BINS + bins
            is_finite = (block["nan_count"] == 0) & (
                (block["inf_count"] == 0) | block["ignores_inf"]
            )
            magnitudes = np.where(is_finite, np.fmax(-block["min"], block["max"]), 0)
            np.maximum.at(self._largest.reshape(-1), cells, np.nan_to_num(magnitudes))
            np.minimum.at(self._first_steps.reshape(-1), cells, block["step"])
        self.tags = {tag for tag, _ in self._probes}

    def _numbers(self, block: Columns) -> np.ndarray:
        """The number of each row's probe, after making room for the new ones."""
        keys = list(zip(block["tag"].tolist(), *block["at"].T.tolist(), strict=True))
        numbers = {
            key: self._probes.setdefault(
                (key[0], tuple(position for position in key[1:] if position != NO_POSITION)),
                len(self._probes),
            )
            for key in dict.fromkeys(keys)
        }
        if more := len(self._probes) - len(self._largest):
            self._largest = np.pad(self._largest, ((0, more), (0, 0)))
            unseen = np.full((more, _BINS), LAST_STEP)
            self._first_steps = np.concatenate([self._first_steps, unseen])
        return np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))

    def series(self) -> Iterator[tuple[Probe, np.ndarray, np.ndarray, bool]]:
        """Yield each probe, its steps, its series, and whether it was written too seldom to judge.

        Magnitudes of zero are left out. A probe that had stopped being written has no points.
        """
        for probe, largest, steps in zip(
            self._probes, self._largest, self._first_steps, strict=True
        ):
            written = np.flatnonzero(steps < LAST_STEP)
            bins = written[largest[written] > 0]
            if len(written) > 1 and _BINS - written[-1] > 2 * np.diff(written).max() + 2:
                yield probe, steps[:0], largest[:0], False
            else:
                yield probe, steps[bins], np.log(largest[bins]), len(written) < _ENOUGH_POINTS


# The change point of one series.

_LEAST_GROWTH = math.log(8)
_ABOVE_SPIKES = math.log(3)
_BEYOND_DOUBT = math.log(1e4)
_DEVIATIONS = 3
_LEAST_BASELINE = 3
# How many points give the usual level, and the least rise above it.
_SUDDEN = 4, math.log(1.5)
_GRADUAL = (32, math.log(1.1)), (96, math.log(1.1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ChangePoint:
    """Positions in a series. Noise hides how much earlier than `certain` the rise began."""

    earliest: int
    certain: int
    usual: float


def _change_point(series: np.ndarray) -> _ChangePoint | None:
    """The start of a rise from a steady level that lasts until about the end of the series."""
    if len(series) < 2 or series[-1] - series.min() < _LEAST_GROWTH / 2:
        return None
    sudden = _at_scale(series, *_SUDDEN)
    gradual = next(filter(None, (_at_scale(series, *scale) for scale in _GRADUAL)), None)
    if not (sudden and gradual):
        return sudden or gradual
    # Values grow while a model learns. If that was long and slight beside the rest, it is no part.
    is_long = sudden.certain - gradual.certain > len(series) - sudden.certain
    is_slight = 3 * (sudden.usual - gradual.usual) < series[sudden.certain :].max() - sudden.usual
    return sudden if is_long and is_slight else gradual


def _is_rising(series: np.ndarray, by: float) -> bool:
    """Whether the end lies `by` above the start, beyond what noise explains."""
    ends = max(1, len(series) // 8)
    return bool(series[-ends:].min() - np.median(series[:ends]) >= by)


def _grows_throughout(series: np.ndarray) -> bool:
    """Whether both halves grow, which sets exponential growth apart from a start near zero."""
    half = len(series) // 2
    parts = series[: half + 1], series[half:]
    return half > 0 and all(_is_rising(part, _LEAST_GROWTH) for part in parts)


def _from_lowest(series: np.ndarray) -> _ChangePoint | None:
    """Where a series that ends far above its lowest level left that level, steady or not."""
    window, margin = _SUDDEN
    if len(series) <= 2 * window:
        return None
    lowest = float(_trailing_median(series, window)[window:].min())
    if series[-window:].min() - lowest < _LEAST_GROWTH:
        return None
    start = int(np.flatnonzero(series <= lowest + margin)[-1]) + 1
    return _ChangePoint(earliest=start, certain=start, usual=lowest)


def _at_scale(series: np.ndarray, window: int, least: float) -> _ChangePoint | None:
    """The change point, if the usual level is the median of the `window` points before it."""
    usual = _trailing_median(series, window)
    noise = _trailing_median(np.abs(np.diff(series, prepend=np.nan)), max(window, 16))
    margin = np.fmax(least, _DEVIATIONS * noise)
    lowest_from = np.minimum.accumulate(series[::-1])[::-1]
    above = np.flatnonzero(lowest_from > usual + margin)
    # Noise and pauses break a rise into pieces.
    stretches = np.split(above, np.flatnonzero(np.diff(above) > window // 2) + 1)
    found, reach = None, len(series)
    for stretch in reversed(stretches) if len(above) else ():
        start, end = int(stretch[0]), int(stretch[-1]) + 1
        peak = series[start:end].max()
        rise = peak - usual[start]
        is_late = reach - end <= max(window, 32) or rise >= _BEYOND_DOUBT
        is_large = rise >= max(_LEAST_GROWTH, 2 * margin[start])
        before = series[max(0, start - 2 * max(window, 32)) : start]
        stands_out = peak >= min(before.max() + _ABOVE_SPIKES, usual[start] + _BEYOND_DOUBT)
        if not (is_late and is_large and stands_out):
            continue
        rises = series[:end] - usual[start]
        # A level counts as usual only if it held for a good part of the time that the rise took.
        is_settled = 3 * start >= _first_above(rises, start, _LEAST_GROWTH) - start
        if is_settled and _is_steady(series[max(0, start - window) : start], margin[start], rise):
            certain = _first_above(rises, start, 2 * margin[start])
            earliest = _earliest(rises, certain, 2 * margin[start])
            found = _ChangePoint(earliest=earliest, certain=certain, usual=float(usual[start]))
            reach = start
    return found


def _trailing_median(values: np.ndarray, window: int) -> np.ndarray:
    """For each position, the median of the numbers among the `window` values before it."""
    padded = np.concatenate([np.full(window, np.nan), values[:-1]])
    rows = np.sort(np.lib.stride_tricks.sliding_window_view(padded, window), axis=1)
    return rows[np.arange(len(rows)), (np.count_nonzero(rows == rows, axis=1) - 1) // 2]


def _is_steady(baseline: np.ndarray, margin: float, rise: float) -> bool:
    if len(baseline) < _LEAST_BASELINE:
        return len(baseline) > 1 and rise >= _BEYOND_DOUBT and abs(baseline[1] - baseline[0]) < 0.1
    half = len(baseline) // 2
    drift = np.median(baseline[half:]) - np.median(baseline[:half])
    return bool(drift <= min(margin, math.log(2)))


def _first_above(rises: np.ndarray, start: int, level: float) -> int:
    return start + int(np.argmax(rises[start:] >= min(level, rises[start:].max())))


def _earliest(rises: np.ndarray, certain: int, hidden: float) -> int:
    """Follow the rise's pace backwards, through the `hidden` part that noise could explain."""
    later = _first_above(rises, certain, rises[certain] + max(2 * hidden, math.log(2)))
    if later == certain or rises[certain] > 3 * hidden:
        return certain
    pace = (rises[later] - rises[certain]) / (later - certain)
    limit = max(1, certain - round(min(rises[certain] / pace - 1, hidden / pace)))
    while certain > limit and rises[certain - 1] > -hidden / 8:
        certain -= 1
    # Only points above the usual level belong to the rise.
    return _first_above(rises, certain, np.finfo(float).eps)
