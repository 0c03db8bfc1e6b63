"""Measures how far apart two writes are, for `comparison`.

Where both writes kept their arrays, the elements are compared, a bounded piece at a time. Where
either kept only statistics, those are compared, with room for the rounding of their sums.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from summarystore import _kinds
from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._format import dtypes
from summarystore._read import Body, Columns, Summary, body_of

_PIECE_ELEMENTS = 1 << 18
_MEASURES = ("min", "max", "mean", "rms", "zero_fraction")
_COUNTS = ("nan_count", "inf_count", "size")
# A stored array is summed on the host, and statistics alone on the device, in another order.
_SUMMING_ERROR = 1e-5

_Sizes = list[list[int]] | None
"""The height and width of each item, where a batch is padded."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tolerance:
    """As in `numpy.isclose`, `a` may be `atol + rtol * abs(b)` away from `b`."""

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} is {value!r}. Pass a finite number, 0 or above.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gap:
    """The members of a `Difference` that come from comparing its values."""

    count: int
    max_abs: float = math.inf
    index: tuple[int, ...] | None = None
    detail: str = ""


def between_summaries(a: Summary, b: Summary, tolerance: Tolerance) -> Gap | None:
    """Return the first of these that differs: items' sizes, shape, elements, names, other arrays.

    Raises:
        CorruptDataError: One of the two is damaged.
    """
    sizes = None
    if (_kinds.SIZES in a.arrays) != (_kinds.SIZES in b.arrays):
        return Gap(count=1, detail=f"{_kinds.SIZES}, which only one has")
    if _kinds.SIZES in a.arrays:
        if gap := _between_members(a, b, _kinds.SIZES, Tolerance(), None):
            return gap
        sizes = a.arrays[_kinds.SIZES].reshape(-1, 2).tolist()
    if gap := _between_main_arrays(a, b, tolerance, sizes):
        return gap
    if a.names != b.names:
        pairs = itertools.zip_longest(a.names or (), b.names or ())
        items = [item for item, (first, second) in enumerate(pairs) if first != second]
        return Gap(count=len(items), index=tuple(items[:1]) if a.batch else None, detail="names")
    if names := sorted(set(a.arrays) ^ set(b.arrays)):
        return Gap(count=len(names), detail=f"{', '.join(names)}, which only one has")
    for name in a.arrays:
        allowed = Tolerance() if name in (_kinds.IDS, _kinds.SIZES) else tolerance
        cropped = sizes if name.startswith(_kinds.MASKS) else None
        if gap := _between_members(a, b, name, allowed, cropped):
            return gap
    return None


def _between_main_arrays(a: Summary, b: Summary, tolerance: Tolerance, sizes: _Sizes) -> Gap | None:
    try:
        gap = _between_arrays(body_of(a), body_of(b), tolerance, sizes)
        if gap or math.prod(a.shape) or not a.count or a.extension() == ".npy":
            return gap
    except CorruptDataError:
        raise
    except SummaryStoreError:
        pass
    # Another writer's media, in an encoding that we do not decode, have no elements to compare.
    count = sum(a.encoded(item) != b.encoded(item) for item in range(a.count))
    return Gap(count=count, detail="encoded files") if count else None


def _between_members(
    a: Summary, b: Summary, name: str, tolerance: Tolerance, sizes: _Sizes
) -> Gap | None:
    gap = _between_arrays(body_of(a).member(name), body_of(b).member(name), tolerance, sizes)
    return gap and dataclasses.replace(gap, detail=f"{name}: {gap.detail}" if gap.detail else name)


def _between_arrays(a: Body, b: Body, tolerance: Tolerance, sizes: _Sizes) -> Gap | None:
    """Compare elements. With `sizes`, only that much of each item counts, however it is padded."""
    channels = a.shape[a.batch + 2 :]
    if sizes is None:
        has_same_shape = a.shape == b.shape
    else:
        has_same_shape = (a.batch, channels) == (b.batch, b.shape[b.batch + 2 :])
    if not has_same_shape:
        count = max(math.prod(a.shape), math.prod(b.shape))
        return Gap(count=count, detail=f"shape {list(a.shape)} against {list(b.shape)}")
    if sizes is None:
        return _between_streams(_pieces(a), _pieces(b), a.shape, tolerance)
    found = {
        item: gap
        for item, size in enumerate(sizes)
        if (gap := _between_streams(a.blocks(item), b.blocks(item), (*size, *channels), tolerance))
    }
    if not found:
        return None
    worst = max(found, key=lambda item: found[item].max_abs)
    return Gap(
        count=sum(gap.count for gap in found.values()),
        max_abs=found[worst].max_abs,
        index=(worst,) * a.batch + (found[worst].index or ()),
    )


def _pieces(body: Body) -> Iterator[np.ndarray]:
    """Yield all the elements in row-major order."""
    if not body.shape:
        value = body.read(...)
        yield np.array(value, object) if isinstance(value, str) else value
    elif not math.prod(body.shape):
        return
    elif body.batch and (together := _PIECE_ELEMENTS // math.prod(body.shape[1:])) > 1:
        for first in range(0, body.shape[0], together):
            yield body.read(slice(first, first + together))
    else:
        for item in range(body.shape[0] if body.batch else 1):
            yield from body.blocks(item)


def _between_streams(
    a: Iterable[np.ndarray], b: Iterable[np.ndarray], shape: tuple[int, ...], tolerance: Tolerance
) -> Gap | None:
    count = done = where = 0
    largest = 0.0
    for first, second in _cut_alike(a, b):
        positions, distances = _beyond(first, second, tolerance)
        if len(positions) and (not count or distances.max() > largest):
            largest, where = float(distances.max()), done + int(positions[distances.argmax()])
        count, done = count + len(positions), done + len(first)
    if not count:
        return None
    return Gap(count=count, max_abs=largest, index=tuple(map(int, np.unravel_index(where, shape))))


def _cut_alike(
    a: Iterable[np.ndarray], b: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Cut two streams of equal length, which were chunked differently, at the same places."""
    others = (block.reshape(-1) for block in b if block.size)
    second = np.zeros(0)
    for block in a:
        first = block.reshape(-1)
        while len(first):
            if not len(second):
                second = next(others)
            length = min(len(first), len(second), _PIECE_ELEMENTS)
            yield first[:length], second[:length]
            first, second = first[length:], second[length:]


def _beyond(a: np.ndarray, b: np.ndarray, tolerance: Tolerance) -> tuple[np.ndarray, np.ndarray]:
    """Return where two flat arrays of any dtypes differ beyond the tolerance, and by how much."""
    if a.dtype.kind in "OSU" or b.dtype.kind in "OSU":
        positions = np.flatnonzero(a.astype(object) != b.astype(object))
        return positions, np.full(len(positions), np.inf)
    a, b = dtypes.widen(a), dtypes.widen(b)
    has_int64 = any(array.dtype.kind in "iu" and array.itemsize == 8 for array in (a, b))
    wide = np.result_type(a, b, np.longdouble if has_int64 else np.float64)
    if (a.dtype.kind in "iu") != (b.dtype.kind in "iu"):
        # Left to itself, numpy would round a large integer to compare it with a float.
        a, b = a.astype(wide), b.astype(wide)
    with np.errstate(all="ignore"):
        positions = np.flatnonzero((a != b) & ((a == a) | (b == b)))
        a, b = a[positions].astype(wide), b[positions].astype(wide)
        distances = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
        # Where a long double is a double, large integers that differ can come out equal.
        distances[distances == 0] = 1
        beyond = np.isinf(distances) | (distances > tolerance.atol + tolerance.rtol * np.abs(b))
        return positions[beyond], distances[beyond].astype(np.float64)


def statistics_distances(a: Columns, b: Columns, tolerance: Tolerance) -> np.ndarray:
    """Return, for each pair of rows and each measure, their distance, or 0 within the tolerance."""
    found = np.zeros((len(a["step"]), len(_MEASURES) + len(_COUNTS)))
    # Arrays whose elements are close can have means near zero that are not. So a mean is held to
    # the size of a typical element, and not to its own.
    typical = np.where(np.isnan(b["rms"]), np.fmax(np.abs(b["min"]), np.abs(b["max"])), b["rms"])
    rounding = _SUMMING_ERROR * (a["alone"] != b["alone"])
    with np.errstate(all="ignore"):
        allowed = {
            "min": tolerance.rtol * np.abs(b["min"]),
            "max": tolerance.rtol * np.abs(b["max"]),
            "mean": (tolerance.rtol + rounding) * typical,
            "rms": (tolerance.rtol + rounding) * typical,
            "zero_fraction": tolerance.rtol,
        }
        for column, name in enumerate(_MEASURES):
            # A measure that one side lacks is NaN, and so is not beyond anything.
            distance = np.abs(a[name] - b[name])
            found[:, column] = np.where(distance > tolerance.atol + allowed[name], distance, 0)
    for column, name in enumerate(_COUNTS, len(_MEASURES)):
        # A count that one side lacks is -1.
        found[(a[name] != b[name]) & (a[name] >= 0) & (b[name] >= 0), column] = math.inf
    return found


def between_statistics(distances: np.ndarray) -> Gap | None:
    """Return what one row of `statistics_distances` comes to."""
    values = distances.tolist()
    if names := list(itertools.compress((*_MEASURES, *_COUNTS), values)):
        return Gap(count=len(names), max_abs=max(values), detail=f"statistics: {', '.join(names)}")
    return None
