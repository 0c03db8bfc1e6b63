"""The rules of `check`. Each is a pure function from one place's track to the signs in it.

Magnitudes are judged by their logarithms, so that no rule depends on a unit. `estimate` gives the
usual level and the noise before each point, and both `spikes` and `growth` measure against that.

A strong sign is enough for a finding. A weak one is not, since among thousands of places some
always move by chance. It can still be where an event began, if a strong sign elsewhere shows that
there was one. findings.py joins signs into events.
"""

import dataclasses
import math
from typing import Literal

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from summarystore._format import dtypes
from summarystore._read.places import SMALL_FLOATS, Place, Role, Track

Rule = Literal["nonfinite", "spike", "growth", "dead", "range"]

WINDOW = 32
"""How many points give a level. A place with fewer is too short to judge."""

LARGE = 10
"""A magnitude that values do not reach just by leaving a start near zero."""

_BLOCK = 8  # One estimate serves so many points, which makes it that many times cheaper.
_NEIGHBOURHOOD = 256  # How many points around a spike show what is usual, and may hold its end.

# The factors by which each role must move for a strong sign: in a spike, and in growth.
_STRONG = {
    Role.LOSS: (1.5, 3),
    Role.VALUES: (4, 16),
    Role.SHIFTING_LOSS: (20, 1000),
    Role.METRIC: (20, 1000),
    Role.GRADIENT: (20, 1000),
}
_WEAK_SPIKE, _WEAK_GROWTH = 1.5, 8
_EXPLOSION = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sign:
    """What one rule saw at one place.

    Attributes:
        step: The step at which it began.
        clear_step: The step by which it was beyond doubt. Noise hides when a slow rise begins.
        end: The step by which it was over, or None.
        stride: How many steps lie between two writes of the place.
        measure: The name of what `before` and `after` measure; empty for a curve's own values.
        before: The usual magnitude until then.
        after: The magnitude that it reached.
    """

    rule: Rule
    place: Place
    role: Role
    dtype: str
    measure: str
    is_strong: bool
    step: int
    clear_step: int
    end: int | None
    stride: int
    before: float
    after: float


def _sign(
    rule: Rule,
    track: Track,
    step: int,
    before: float,
    after: float,
    *,
    is_strong: bool = True,
    clear_step: int | None = None,
    end: int | None = None,
) -> Sign:
    return Sign(
        rule=rule,
        place=track.place,
        role=track.role,
        dtype=track.dtype,
        measure=_measure(rule, track),
        is_strong=bool(is_strong),
        step=step,
        clear_step=step if clear_step is None else clear_step,
        end=end,
        stride=(track.steps.item(-1) - track.steps.item(0)) // max(1, len(track.steps) - 1) or 1,
        before=float(before),
        after=float(after),
    )


def _measure(rule: Rule, track: Track) -> str:
    if track.is_curve:
        return "magnitude" if track.is_negative.any() else ""
    return "rms" if rule == "spike" and has_rms(track) else "largest magnitude"


def has_rms(track: Track) -> bool:
    """Return whether it has an rms beside its peak. Other writers' histograms may lack one."""
    return not track.is_curve and not (np.isnan(track.rms) & ~np.isnan(track.peak)).any()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Level:
    """The points of a track that are finite and not zero.

    Attributes:
        logs: The logarithms of the `magnitudes`.
        usual: For each point, the median of the `WINDOW` logarithms before it.
        noise: For each point, about the standard deviation of those.
    """

    steps: np.ndarray
    magnitudes: np.ndarray
    logs: np.ndarray
    usual: np.ndarray
    noise: np.ndarray

    def until(self, count: int) -> "Level":
        """Return the first points. No estimate looks ahead, so theirs stay as they are."""
        return Level(**{name: column[:count] for name, column in vars(self).items()})


def estimate(track: Track, magnitudes: np.ndarray) -> Level:
    """Return the level and noise of a track's `rms` or `peak`."""
    is_usable = ~track.is_nonfinite & (magnitudes > 0) & (magnitudes < np.inf)
    magnitudes = magnitudes[is_usable]
    # A curve that crosses zero would seem to fall and rise without bound there.
    crosses = track.is_curve and 0 < track.is_negative[is_usable].sum() < len(magnitudes)
    logs = np.log(magnitudes + np.median(magnitudes) if crosses else magnitudes).astype(np.float32)
    return Level(
        steps=track.steps[is_usable],
        magnitudes=magnitudes,
        logs=logs,
        usual=_trailing_median(logs),
        # Differences, because a trend must not count as noise.
        noise=_trailing_median(np.abs(np.diff(logs, prepend=logs[:1]))),
    )


def _anchors(count: int) -> np.ndarray:
    """The points at which the level is worked out afresh."""
    return np.append(np.arange(min(count, WINDOW)), np.arange(WINDOW, count, _BLOCK))


def _trailing_median(values: np.ndarray) -> np.ndarray:
    count, anchors = len(values), _anchors(len(values))
    padded = np.append(np.full(WINDOW, np.inf, values.dtype), values)
    windows = np.sort(sliding_window_view(padded, WINDOW)[anchors], axis=1)
    medians = windows[np.arange(len(anchors)), (anchors.clip(1, WINDOW) - 1) // 2]
    medians[:1] = values[:1]
    return np.repeat(medians, np.diff(anchors, append=count))


def spikes(track: Track, level: Level) -> list[Sign]:
    """Find each sudden jump far out of the level and noise, from which the place comes back.

    A loss that jumps and stays up has diverged, which is a sign of growth.
    """
    logs = level.logs
    if len(logs) < WINDOW:
        return []
    # How far each point is above the level, as far as it got there within a few points.
    leaps = np.minimum(logs - level.usual, 2 * (logs - np.roll(logs, 4)))
    leaps[: WINDOW // 2] = 0
    jumps = np.flatnonzero(leaps >= np.maximum(math.log(_WEAK_SPIKE), 6 * level.noise))
    if not len(jumps):
        return []
    is_loss = track.role is Role.LOSS
    # Of a model's many gradients, one or another always goes further than their norm does.
    factor = _STRONG[track.role][0] * (
        5 if track.role is Role.GRADIENT and not track.is_curve else 1
    )
    found, stop = [], 0
    for start, least in zip(jumps.tolist(), _habit(leaps, jumps).tolist(), strict=True):
        if start < stop or 2 * leaps[start] < least:
            continue
        usual, noise = level.usual[start], level.noise[start]
        after = logs[start : None if is_loss else start + _NEIGHBOURHOOD]
        length = int(np.argmax(after <= usual + max(math.log(1.25), 3 * noise))) or len(after)
        end = level.steps.item(start + length) if length < len(after) else None
        leap = leaps[start : start + min(length, WINDOW // 2)].max()
        is_strong = leap >= max(math.log(factor), 10 * noise, least)
        stop = start + min(length, _NEIGHBOURHOOD if is_strong else _BLOCK)
        # The log may end within a spike. Anything else that stays up has found a new level.
        stays = end is None and length >= _BLOCK
        if stays and not (is_loss and is_strong):
            continue
        rule: Rule = "growth" if stays and logs[-_BLOCK:].min() - usual >= math.log(2) else "spike"
        before, peak = _usual_magnitude(level, start), level.magnitudes[start:stop].max()
        step = level.steps.item(start)
        found.append(_sign(rule, track, step, before, peak, is_strong=is_strong, end=end))
    return found


def _usual_magnitude(level: Level, point: int) -> float:
    return float(np.median(level.magnitudes[max(0, point - WINDOW) : max(1, point)]))


def _habit(leaps: np.ndarray, jumps: np.ndarray) -> np.ndarray:
    """For each jump, the height that sets it apart from what the place does all the time.

    A loss near zero has rare large values throughout, and many places jump at each epoch's end.
    """
    tops = np.maximum.reduceat(leaps, np.arange(0, len(leaps), _BLOCK)).clip(0)
    reach = _NEIGHBOURHOOD // _BLOCK
    around = sliding_window_view(np.pad(tops, reach), 2 * reach + 1)[jumps // _BLOCK]
    least = 3 * np.sort(around, axis=1)[:, -min(8, max(4, len(tops) // 8))]

    is_start = np.diff(jumps, prepend=-WINDOW) > _BLOCK
    starts, heights = jumps[is_start], np.maximum.reduceat(leaps[jumps], np.flatnonzero(is_start))
    is_frequent = len(starts) >= max(6, len(leaps) / _NEIGHBOURHOOD)
    is_usual = np.full(len(starts), True) if is_frequent else _are_periodic(starts)
    if is_usual.any():
        # The third highest, so that one or two real spikes among them still stand out.
        bar = 2 * np.sort(heights[is_usual])[-3]
        least = np.where(is_usual[np.cumsum(is_start) - 1], np.maximum(least, bar), least)
    return least


def _are_periodic(points: np.ndarray) -> np.ndarray:
    """A mask of the points that keep one beat, if at least four and most of them do."""
    for period in np.unique(np.diff(points))[:_BLOCK]:
        phases = points % period
        is_on_beat = phases == np.bincount(phases).argmax()
        if is_on_beat.sum() >= max(4, len(points) / 2):
            return is_on_beat
    return np.zeros(len(points), bool)


def growth(track: Track, level: Level, *, failed: bool = False) -> Sign | None:
    """Find where a place left its level for good.

    Args:
        track: The place.
        level: The estimate of its `peak`.
        failed: A NaN or Inf follows the last point, so even a rise of one step counts.
    """
    logs, is_loss = level.logs, track.role is Role.LOSS
    strong = math.log(_STRONG[track.role][1])
    least = min(math.log(_WEAK_GROWTH), strong)
    if len(logs) < (4 if failed else WINDOW) or logs[-1] - logs.min() < least:
        return None
    if track.is_scaled:  # It rises whenever the scale does.
        return None
    start = _departure(level, least) or 0
    if not start and not _keeps_pace(logs, least):
        return None
    after = float(level.magnitudes[start:].max())
    # A rise may pause. It then began with the earliest part that is an explosion by itself.
    earlier = growth(track, level.until(start)) if start else None
    if earlier and earlier.is_strong and earlier.after >= _EXPLOSION * earlier.before:
        return dataclasses.replace(earlier, after=max(after, earlier.after))

    prior, risen = logs[: max(1, start)], logs[start:]
    usual, noise = np.median(prior[-WINDOW:]), level.noise[start]
    top = risen.max() if failed else logs[-_BLOCK:].min()
    rise = top - usual
    if rise < max(least, 6 * noise):
        return None
    is_explosion, is_early = rise >= math.log(_EXPLOSION), start < 2 * WINDOW
    if not is_loss:
        # What only returns to where it was before, or to the height of its spikes, has not grown.
        known = max(level.usual[: start + 1].max(), prior[-2 * WINDOW :].max())
        is_new = top >= known + math.log(3) and (after >= LARGE or 4 * start >= len(logs))
        # Learning also takes values to a new level, but not in one leap, and not so far.
        is_rising = len(risen) < _BLOCK or 10 * _gain(risen[2 * len(risen) // 3 :]) >= rise
        is_leap = risen[:_BLOCK].max() - usual >= min(strong, math.log(_EXPLOSION))
        is_far = is_explosion and after >= (LARGE**4 if is_early else LARGE**2)
        if not (is_new and (is_rising or is_leap or is_far)):
            return None
    # Values grow most as a model begins to learn, so an early rise must be larger.
    is_strong = rise >= strong and (is_loss or is_explosion or not is_early)
    clear = start + np.argmax(risen >= min(top, usual + max(math.log(4), 4 * noise)))
    return _sign(
        "growth",
        track,
        level.steps.item(start),
        _usual_magnitude(level, start),
        after,
        is_strong=is_strong or (failed and is_explosion),
        clear_step=level.steps.item(clear),
    )


def _departure(level: Level, least: float) -> int | None:
    """The first point of the last rise by `least` that starts from a level and never comes back.

    A level counts if it rose by under a fifth of that, for a third of the time that the rise took.
    That leaves out warm-ups, counters and weights that start at zero, which rise fastest at first.
    """
    logs, usual = level.logs, level.usual
    earliest = min(WINDOW, max(3, len(logs) // 2))
    points = _anchors(len(logs))[earliest:]
    lowest_from = np.minimum.accumulate(logs[::-1])[::-1]
    reached = lowest_from.searchsorted(usual[points] + least)
    took = reached - points + points.clip(max=WINDOW) // 2  # A trailing median lags.
    earlier = points - (took // 3).clip(2)
    has_held = (earlier > 0) & (usual[points] - usual[earlier.clip(0)] <= least / 5)
    found = np.flatnonzero(has_held & (points <= reached) & (reached < len(logs)))
    if not len(found):
        return None
    stop = reached.item(found[-1]) + 1
    first = max(0, stop - 2 * took.item(found[-1]) - 2)
    start = first + _bend(logs[first:stop])
    # Few rises are straight, so fit again to only as much of this one as stands out of the noise.
    clear = usual[start] + max(least / 4, 8 * level.noise[start])
    stop = min(stop, max(start, int(lowest_from.searchsorted(clear))) + 1)
    first = max(first, 2 * start - stop - _BLOCK)
    start = first + _bend(logs[first:stop])
    return start if start >= earliest else None


def _bend(logs: np.ndarray) -> int:
    """Fit a flat line that turns into a rising one, and return the first point of the rise."""
    centred = logs.astype(np.float64) - logs.mean()
    lengths = np.arange(len(logs) - 1, 0, -1, dtype=np.float64)
    # For each bend: the sums of the ramp 1, 2, 3, ..., of its squares, and of it times the data.
    ramp, squares = lengths * (lengths + 1) / 2, lengths * (lengths + 1) * (2 * lengths + 1) / 6
    products = np.cumsum(np.cumsum(centred[::-1]))[::-1][1:]
    return 1 + int(np.argmax(products / np.sqrt(squares - ramp**2 / len(logs))))


def _keeps_pace(logs: np.ndarray, least: float) -> bool:
    """Whether it grows by a steady factor from its very start, and so never had a level."""
    half = len(logs) // 2
    first, second = _gain(logs[: half + 1]), _gain(logs[half:])
    noise = float(np.median(np.abs(np.diff(logs, 2)))) / 2  # Around that pace.
    return first + second >= max(least, 6 * noise) and 3 * second >= 2 * first > 0


def _gain(logs: np.ndarray) -> float:
    ends = max(1, len(logs) // 8)
    return float(np.median(logs[-ends:]) - np.median(logs[:ends]))


def dead(track: Track) -> Sign | None:
    """Find where a place became all zero for good. `before` is 0 for a gradient that always was."""
    is_usable = ~track.is_nonfinite & ~np.isnan(track.peak)
    steps, peak = track.steps[is_usable], track.peak[is_usable]
    if track.role not in (Role.VALUES, Role.GRADIENT) or len(peak) < WINDOW or peak[-1]:
        return None
    alive = np.flatnonzero(peak)
    if not len(alive):
        return _sign("dead", track, steps.item(0), 0, 0) if track.role is Role.GRADIENT else None
    # A sparse place, such as a rarely chosen expert, has been zero for long before.
    start, longest_pause = alive.item(-1) + 1, np.diff(alive, prepend=alive[0] - 1).max() - 1
    if len(peak) - start < max(WINDOW // 2, 4 * longest_pause):
        return None
    before = np.median(peak[alive[-WINDOW:]])
    return _sign("dead", track, steps.item(start), before, 0)


def near_limit(track: Track) -> Sign | None:
    """Find where float16 or float8 came within a factor of 2 of `before`, their largest value."""
    # A loss scaler pushes gradients to the limit on purpose.
    if not track.dtype.startswith(SMALL_FLOATS) or track.is_scaled:
        return None
    limit = float(ml_dtypes.finfo(dtypes.from_name(track.dtype)).max)
    near = np.flatnonzero(2 * track.peak >= limit)
    is_mask = (track.is_negative & (track.peak >= 0.99 * limit))[near].all()
    if not len(near) or is_mask:
        return None
    end = track.steps.item(near[-1] + 1) if near[-1] + 1 < len(track.steps) else None
    return _sign("range", track, track.steps.item(near[0]), limit, track.peak[near].max(), end=end)
