"""Measures arrays on the host, and joins the measures of their parts.

Every chunk carries the statistics of its box, so that finding a NaN reads no data. Measuring must
keep up with the disk, so ordinary floats take a few quick passes, and only an array with NaN, Inf
or extreme magnitudes is measured again with care.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from summarystore._format import boxes, dtypes


@dataclasses.dataclass(frozen=True)
class Stats:
    """What an array holds, in brief.

    Attributes:
        min: The least finite value, or None if there is none. For complex numbers this, `max` and
            `mean` are those of the magnitudes.
        max: The greatest finite value, or None if there is none.
        mean: The mean of the finite values, or None if there are none.
        nan_count: How many values are NaN.
        inf_count: How many values are infinite.
        first_nonfinite: The coordinates of the first NaN or Inf in row-major order, or None.
    """

    min: float | int | None
    max: float | int | None
    mean: float | None
    nan_count: int = 0
    inf_count: int = 0
    first_nonfinite: tuple[int, ...] | None = None


class Measures(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """All that is stored of an array's values. Version 1 has only `stats`."""

    stats: Stats
    rms: float | None = None
    """The root mean square of the finite values, if there are any."""
    zero_count: int | None = None


_Reduced = tuple[float, float, float, float, int]
"""The bounds, the sum, the sum of squares and the number of zeros."""

_EMPTY = Measures(stats=Stats(min=None, max=None, mean=None), zero_count=0)
_ROW = 512
_FEW = 16 * _ROW
_CACHED_ELEMENTS = 1 << 17
_LARGEST = float(np.finfo(np.float64).max)
# Where the largest magnitude lies between these, float32 holds all squares that matter.
_SQUARES_FIT = 1e-12, 1e17


def measure(array: np.ndarray) -> Stats:
    return measures(array).stats


@np.errstate(all="ignore")
def measures(array: np.ndarray, *, ignores_inf: bool = False) -> Measures:
    """Measure `array`, with temporaries of a few times its size at worst.

    With `ignores_inf`, `first_nonfinite` is the first NaN.
    """
    if not array.size:
        return _EMPTY
    flat, kind = array.reshape(-1), dtypes.widened(array.dtype).kind
    if kind in "biu":
        return _measure_integers(dtypes.widen(flat))
    if kind == "f" and flat.itemsize <= 8:
        reduce = _reduce_few if flat.size <= _FEW else _reduce if flat.itemsize > 2 else _widening
        low, high, total, squares, zeros = reduce(flat)
        largest = max(-low, high)
        fits = _SQUARES_FIT[0] < largest < _SQUARES_FIT[1] or not largest
        if fits and math.isfinite(total + squares):  # Any NaN or Inf is in the sum.
            found = Stats(min=low, max=high, mean=total / flat.size)
            return Measures(stats=found, rms=math.sqrt(squares / flat.size), zero_count=zeros)
    return _measure_with_care(dtypes.widen(flat), array.shape, ignores_inf)


def row(array: np.ndarray) -> np.ndarray:
    """Return the seven numbers of a row of statistics.

    They are the min, max, mean and rms, which are NaN if no value is finite, and the counts of
    zeros, NaNs and Infs.
    """
    flat, stride = array.reshape(-1), max(1, boxes.CHUNK_BYTES // array.itemsize)
    parts = [flat[first : first + stride] for first in range(0, flat.size or 1, stride)]
    measured = [(measures(part), (), part.size) for part in parts]
    whole = measured[0][0] if len(parts) == 1 else merge_measures(measured)
    found = whole.stats
    counts = whole.zero_count, found.nan_count, found.inf_count
    return np.array([found.min, found.max, found.mean, whole.rms, *counts], np.float64)


def _reduce_few(flat: np.ndarray) -> _Reduced:
    """With few elements the cost lies in the calls, and `argmin` is a cheaper one than `min`."""
    wide = flat.astype(np.float64)
    low, high = wide.item(wide.argmin()), wide.item(wide.argmax())
    return low, high, *_sums(wide), wide.size - int(np.count_nonzero(wide.astype(bool)))


def _widening(flat: np.ndarray) -> _Reduced:
    """Reduce small floats as float32, for which numpy has vector instructions."""
    if flat.size % _ROW or not flat.flags.c_contiguous or flat.dtype.name != "bfloat16":
        return _reduce(flat.astype(np.float32))
    # The extremes of the bits are the least and the greatest magnitude of each sign.
    bits = flat.view(np.uint16)
    found = [pick(each) for each in (bits, bits.view(np.int16)) for pick in (np.min, np.max)]
    ends = np.array(found).astype(np.uint16).view(flat.dtype).astype(np.float32)
    zeros = 0 if ends.all() else flat.size - int(np.count_nonzero(bits << 1))
    # A bfloat16 is the upper half of a float32, and shifting is far quicker than a cast.
    pairs = flat.view(np.uint32)
    halves = pairs << 16
    a = _sums(halves.view(np.float32))
    b = _sums(np.bitwise_and(pairs, 0xFFFF0000, out=halves).view(np.float32))
    return float(ends.min()), float(ends.max()), a[0] + b[0], a[1] + b[1], zeros


def _reduce(values: np.ndarray) -> _Reduced:
    low, high = float(np.minimum.reduce(values)), float(np.maximum.reduce(values))
    zeros = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
    return low, high, *_sums(values), zeros


def _sums(values: np.ndarray) -> tuple[float, float]:
    """Return the sum of the values, and of their squares."""
    if values.size <= _FEW:
        wide = values.astype(np.float64, copy=False)
        return float(np.add.reduce(wide)), float(wide.dot(wide))
    # Short rows are summed in their own dtype: five times quicker, and as good to 7 digits.
    whole = values.size - values.size % _ROW
    rows, (total, squares) = values[:whole].reshape(-1, _ROW), _sums(values[whole:])
    total += float(np.add.reduce(np.einsum("ij->i", rows), dtype=np.float64))
    return total, squares + float(np.add.reduce(np.vecdot(rows, rows), dtype=np.float64))


def _measure_integers(flat: np.ndarray) -> Measures:
    total = squares = 0.0
    for first in range(0, flat.size, _CACHED_ELEMENTS):
        sums = _sums(flat[first : first + _CACHED_ELEMENTS].astype(np.float64))
        total, squares = total + sums[0], squares + sums[1]
    found = Stats(min=int(flat.min()), max=int(flat.max()), mean=total / flat.size)
    zeros = flat.size - int(np.count_nonzero(flat))
    return Measures(stats=found, rms=math.sqrt(squares / flat.size), zero_count=zeros)


def _mean(finite: np.ndarray) -> float:
    mean = float(np.add.reduce(finite, dtype=np.float64)) / finite.size
    if not math.isfinite(mean):
        mean = float(np.add.reduce(finite.astype(np.float64) / finite.size))
    return _clip(mean)


def _clip(value: float) -> float:
    return max(-_LARGEST, min(_LARGEST, value))


def _rms(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the root mean square, scaling first so that no square overflows or vanishes."""
    scale = float(np.abs(values).max())
    squares = np.square(values.astype(np.float64) / (scale or 1))
    return _clip(scale * math.sqrt(np.average(squares, weights=weights)))


def _measure_with_care(values: np.ndarray, shape: tuple[int, ...], ignores_inf: bool) -> Measures:
    is_finite, is_nan = np.isfinite(values), np.isnan(values)
    finite = values[is_finite]
    nan_count, zeros = int(np.count_nonzero(is_nan)), int(np.count_nonzero(finite == 0))
    inf_count = values.size - finite.size - nan_count
    first = None
    if nan_count or (inf_count and not ignores_inf):
        position = np.argmax(is_nan) if ignores_inf else np.argmin(is_finite)
        first = tuple(int(i) for i in np.unravel_index(position, shape))
    found = dataclasses.replace(
        _EMPTY.stats, nan_count=nan_count, inf_count=inf_count, first_nonfinite=first
    )
    if not finite.size:
        return Measures(stats=found, zero_count=0)
    if finite.dtype.kind == "c":
        finite = np.abs(finite.astype(np.promote_types(finite.dtype, np.complex128)))
    if finite.itemsize >= 8:  # A magnitude or a long double can be beyond float64.
        finite = finite.clip(-_LARGEST, _LARGEST)
    found = dataclasses.replace(
        found, min=float(finite.min()), max=float(finite.max()), mean=_mean(finite)
    )
    return Measures(stats=found, rms=_rms(finite), zero_count=zeros)


def merge(parts: Sequence[tuple[Stats, tuple[int, ...], int]]) -> Stats:
    """Join the statistics of boxes, each given with its first corner and element count."""
    firsts = [
        tuple(a + b for a, b in zip(stats.first_nonfinite, _then_zeros(start), strict=False))
        for stats, start, _ in parts
        if stats.first_nonfinite is not None
    ]
    weighted = [
        (stats.mean, count - stats.nan_count - stats.inf_count)
        for stats, _, count in parts
        if stats.mean is not None
    ]
    finite = sum(count for _, count in weighted)
    return Stats(
        min=min((stats.min for stats, _, _ in parts if stats.min is not None), default=None),
        max=max((stats.max for stats, _, _ in parts if stats.max is not None), default=None),
        mean=_clip(sum(mean * (count / finite) for mean, count in weighted))
        if finite > 0
        else None,
        nan_count=sum(stats.nan_count for stats, _, _ in parts),
        inf_count=sum(stats.inf_count for stats, _, _ in parts),
        first_nonfinite=min(firsts, default=None),
    )


def merge_measures(parts: Sequence[tuple[Measures, tuple[int, ...], int]]) -> Measures:
    """Join measures as `merge` does. If one box lacks the rms and zeros, so does the whole."""
    merged = merge([(part.stats, start, count) for part, start, count in parts])
    if any(part.zero_count is None for part, _, _ in parts):
        return Measures(stats=merged)
    weighted = [
        (part.rms, finite)
        for part, _, count in parts
        if part.rms is not None
        and (finite := count - part.stats.nan_count - part.stats.inf_count) > 0
    ]
    rms = _rms(*np.array(weighted, np.float64).T) if weighted else None
    return Measures(
        stats=merged, rms=rms, zero_count=sum(part.zero_count or 0 for part, _, _ in parts)
    )


def _then_zeros(start: tuple[int, ...]) -> Iterator[int]:
    """The source of a reduced array can have more axes than its boxes."""
    return itertools.chain(start, itertools.repeat(0))


def stack(items: Sequence[Measures], item_shape: Sequence[int]) -> Measures:
    """Return the measures of a batch, given those of its items."""
    parts = []
    for number, item in enumerate(items):
        if (first := item.stats.first_nonfinite) is not None:
            within = dataclasses.replace(item.stats, first_nonfinite=(number, *first))
            item = msgspec.structs.replace(item, stats=within)
        parts.append((item, (), math.prod(item_shape)))
    return merge_measures(parts)
