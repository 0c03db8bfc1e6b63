"""Finds where one series of magnitudes left its usual level for good.

A series is the logarithms of the magnitudes, in order of step. What makes a rise count is that it
never comes back, that it stands out of the noise and of earlier spikes, and that it either has a
steady stretch before it or keeps its pace. That leaves out warm-ups, counters and parameters that
start from zero, which all rise quickly at first and then ever more slowly.
"""

import math
from typing import NamedTuple

import numpy as np

LEAST_GROWTH = math.log(8)

_ABOVE_SPIKES = math.log(3)
_BEYOND_DOUBT = math.log(1e4)
_DEVIATIONS = 3
_LEAST_BASELINE = 3
# How many points give the usual level, and the least rise above it.
_SUDDEN = 4, math.log(1.5)
_GRADUAL = (32, math.log(1.1)), (96, math.log(1.1))


class Onset(NamedTuple):
    """Positions in a series. Noise hides how much earlier than `certain` the rise began."""

    earliest: int
    certain: int
    usual: float


def find(series: np.ndarray) -> Onset | None:
    """The start of a rise from a steady level that lasts until about the end of the series."""
    if len(series) < 2 or series[-1] - series.min() < LEAST_GROWTH / 2:
        return None
    sudden = _at_scale(series, *_SUDDEN)
    gradual = next(filter(None, (_at_scale(series, *scale) for scale in _GRADUAL)), None)
    if not (sudden and gradual):
        return sudden or gradual
    # Values grow while a model learns. If that was long and slight beside the rest, it is no part.
    is_long = sudden.certain - gradual.certain > len(series) - sudden.certain
    is_slight = 3 * (sudden.usual - gradual.usual) < series[sudden.certain :].max() - sudden.usual
    return sudden if is_long and is_slight else gradual


def is_rising(series: np.ndarray, by: float) -> bool:
    """Whether the end lies `by` above the start, beyond what noise explains."""
    ends = max(1, len(series) // 8)
    return bool(series[-ends:].min() - np.median(series[:ends]) >= by)


def grows_throughout(series: np.ndarray) -> bool:
    """Whether both halves grow, which sets exponential growth apart from a start near zero."""
    half = len(series) // 2
    parts = series[: half + 1], series[half:]
    return half > 0 and all(is_rising(part, LEAST_GROWTH) for part in parts)


def from_lowest(series: np.ndarray) -> Onset | None:
    """Where a series that ends far above its lowest level left that level, steady or not."""
    window, margin = _SUDDEN
    if len(series) <= 2 * window:
        return None
    lowest = float(_trailing_median(series, window)[window:].min())
    if series[-window:].min() - lowest < LEAST_GROWTH:
        return None
    start = int(np.flatnonzero(series <= lowest + margin)[-1]) + 1
    return Onset(start, start, lowest)


def _at_scale(series: np.ndarray, window: int, least: float) -> Onset | None:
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
        is_large = rise >= max(LEAST_GROWTH, 2 * margin[start])
        before = series[max(0, start - 2 * max(window, 32)) : start]
        stands_out = peak >= min(before.max() + _ABOVE_SPIKES, usual[start] + _BEYOND_DOUBT)
        if not (is_late and is_large and stands_out):
            continue
        rises = series[:end] - usual[start]
        # A level counts as usual only if it held for a good part of the time that the rise took.
        is_settled = 3 * start >= _first_above(rises, start, LEAST_GROWTH) - start
        if is_settled and _is_steady(series[max(0, start - window) : start], margin[start], rise):
            certain = _first_above(rises, start, 2 * margin[start])
            earliest = _earliest(rises, certain, 2 * margin[start])
            found, reach = Onset(earliest, certain, float(usual[start])), start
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
    """Follows the rise's pace backwards, through the `hidden` part that noise could explain."""
    later = _first_above(rises, certain, rises[certain] + max(2 * hidden, math.log(2)))
    if later == certain or rises[certain] > 3 * hidden:
        return certain
    pace = (rises[later] - rises[certain]) / (later - certain)
    limit = max(1, certain - round(min(rises[certain] / pace - 1, hidden / pace)))
    while certain > limit and rises[certain - 1] > -hidden / 8:
        certain -= 1
    # Only points above the usual level belong to the rise.
    return _first_above(rises, certain, np.finfo(float).eps)
