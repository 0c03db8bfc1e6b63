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
from summarystore._read.body import Body
from summarystore._read.grouping import Columns
from summarystore._read.summary import Summary, body_of

_PIECE_ELEMENTS = 1 << 18
_MEASURES = ("min", "max", "mean", "rms", "zero_fraction")
_COUNTS = ("nan_count", "inf_count", "size")
# A stored array is summed on the host, and statistics alone on the device, in another order.
_SUMMING_ERROR = 1e-5
_SMALLEST_SAFE_SQUARE = 1e-280
# These change what equal elements mean: the same samples at another rate are another sound.
_MEANINGFUL_ATTRS = ("sample_rate", "fps", "classes", "labels")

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
    """The members of a `Difference` that come from comparing its values.

    A `count` of 0 means that they agree within the tolerance. `relative` knows of no tolerance.
    """

    count: int
    max_abs: float = math.inf
    index: tuple[int, ...] | None = None
    detail: str = ""
    relative: float | None = None


def between_summaries(a: Summary, b: Summary, tolerance: Tolerance) -> Gap:
    """Return the first of these that differs: items' sizes, shape, elements, and all the rest.

    Raises:
        CorruptDataError: One of the two is damaged.
    """
    sizes = None
    if (_kinds.SIZES in a.arrays) != (_kinds.SIZES in b.arrays):
        return Gap(count=1, detail=f"{_kinds.SIZES}, which only one has")
    if _kinds.SIZES in a.arrays:
        if (gap := _between_members(a, b, _kinds.SIZES, Tolerance(), None)).count:
            return dataclasses.replace(gap, relative=math.inf)
        sizes = a.arrays[_kinds.SIZES].reshape(-1, 2).tolist()
    main = _between_main_arrays(a, b, tolerance, sizes)
    if not main.count:
        for gap in _beside_main_arrays(a, b, tolerance, sizes):
            if gap.count:
                return dataclasses.replace(gap, relative=main.relative)
    return main


def _between_main_arrays(a: Summary, b: Summary, tolerance: Tolerance, sizes: _Sizes) -> Gap:
    try:
        gap = _between_arrays(body_of(a), body_of(b), tolerance, sizes)
        if gap.count or math.prod(a.shape) or not a.count or a.extension() == ".npy":
            return gap
    except CorruptDataError:
        raise
    except SummaryStoreError:
        pass
    return _between_files(a, b)


def _between_files(a: Summary, b: Summary) -> Gap:
    """Compare media that the reader does not decode, for their encoding or for their size."""
    count = sum(a.encoded(item) != b.encoded(item) for item in range(a.count))
    return Gap(count=count, detail="encoded files")


def _beside_main_arrays(
    a: Summary, b: Summary, tolerance: Tolerance, sizes: _Sizes
) -> Iterator[Gap]:
    """Compare the names, the other arrays and the attributes, for as long as the caller asks."""
    if a.names != b.names:
        pairs = itertools.zip_longest(a.names or (), b.names or ())
        items = [item for item, (first, second) in enumerate(pairs) if first != second]
        yield Gap(count=len(items), index=tuple(items[:1]) if a.batch else None, detail="names")
    if names := sorted(set(a.arrays) ^ set(b.arrays)):
        yield Gap(count=len(names), detail=f"{', '.join(names)}, which only one has")
    for name in a.arrays:
        allowed = Tolerance() if name in (_kinds.IDS, _kinds.SIZES) else tolerance
        yield _between_members(
            a, b, name, allowed, sizes if name.startswith(_kinds.MASKS) else None
        )
    # Writers differ in which attributes they store, so one that a side lacks says nothing.
    ours, theirs = a.attrs, b.attrs
    names = [n for n in _MEANINGFUL_ATTRS if n in ours and n in theirs and ours[n] != theirs[n]]
    yield Gap(count=len(names), detail=f"attributes: {', '.join(names)}")


def _between_members(a: Summary, b: Summary, name: str, tolerance: Tolerance, sizes: _Sizes) -> Gap:
    try:
        gap = _between_arrays(body_of(a).member(name), body_of(b).member(name), tolerance, sizes)
    except CorruptDataError:
        raise
    except SummaryStoreError:
        if not (body_of(a).files_hold_members and body_of(b).files_hold_members):
            raise
        return _between_files(a, b)
    return dataclasses.replace(gap, detail=f"{name}: {gap.detail}" if gap.detail else name)


def _between_arrays(a: Body, b: Body, tolerance: Tolerance, sizes: _Sizes) -> Gap:
    """Compare elements. With `sizes`, only that much of each item counts, however it is padded."""
    channels = a.shape[a.batch + 2 :]
    if sizes is None:
        has_same_shape = a.shape == b.shape
    else:
        has_same_shape = (a.batch, channels) == (b.batch, b.shape[b.batch + 2 :])
    if not has_same_shape:
        return Gap(
            count=max(math.prod(a.shape), math.prod(b.shape), 1),
            detail=f"shape {list(a.shape)} against {list(b.shape)}",
            relative=math.inf,
        )
    total = _RunningGap(tolerance)
    if sizes is None:
        total.add(_pieces(a), _pieces(b), a.shape)
    for item, size in enumerate(sizes or ()):
        total.add(a.blocks(item), b.blocks(item), (*size, *channels), within=(item,) * a.batch)
    return total.gap()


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


class _RunningGap:
    """Adds up a `Gap` over the pieces of two arrays."""

    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self._count, self._max_abs = 0, 0.0
        self._index: tuple[int, ...] | None = None
        self._error_norm, self._norm_of_b, self._is_text = 0.0, 0.0, False

    def add(
        self,
        a: Iterable[np.ndarray],
        b: Iterable[np.ndarray],
        shape: tuple[int, ...],
        within: tuple[int, ...] = (),
    ) -> None:
        """Compare two streams of the elements of `shape`, which lies at the index `within`."""
        done = 0
        for first, second in _cut_alike(a, b):
            if first.dtype.kind in "OSU" or second.dtype.kind in "OSU":
                self._is_text = True
                positions = np.flatnonzero(first.astype(object) != second.astype(object))
                distances = np.full(len(positions), np.inf)
            else:
                positions, distances = self._beyond(dtypes.widen(first), dtypes.widen(second))
            if len(positions) and (not self._count or distances.max() > self._max_abs):
                where = np.unravel_index(done + int(positions[distances.argmax()]), shape)
                self._max_abs, self._index = float(distances.max()), (*within, *map(int, where))
            self._count, done = self._count + len(positions), done + len(first)

    def _beyond(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add to the norms, and return where numbers differ beyond the tolerance, and how far."""
        has_int64 = any(array.dtype.kind in "iu" and array.itemsize == 8 for array in (a, b))
        wide = np.result_type(a, b, np.longdouble if has_int64 else np.float64)
        if (a.dtype.kind in "iu") != (b.dtype.kind in "iu"):
            # Left to itself, numpy would round a large integer to compare it with a float.
            a, b = a.astype(wide), b.astype(wide)
        with np.errstate(all="ignore"):
            self._norm_of_b = math.hypot(self._norm_of_b, _finite_norm(b))
            positions = np.flatnonzero((a != b) & ((a == a) | (b == b)))
            a, b = a[positions].astype(wide), b[positions].astype(wide)
            distances = np.abs(a - b)
            distances[np.isnan(distances)] = np.inf
            # Where a long double is a double, large integers that differ can come out equal.
            distances[distances == 0] = 1
            is_infinite = np.isinf(distances)
            error = math.inf if is_infinite.any() else _finite_norm(distances)
            self._error_norm = math.hypot(self._error_norm, error)
            allowed = self._tolerance.atol + self._tolerance.rtol * np.abs(b)
            beyond = is_infinite | (distances > allowed)
            return positions[beyond], distances[beyond].astype(np.float64)

    def gap(self) -> Gap:
        relative = 0.0
        if self._error_norm:
            is_measurable = self._norm_of_b and math.isfinite(self._error_norm)
            relative = self._error_norm / self._norm_of_b if is_measurable else math.inf
        return Gap(
            count=self._count,
            max_abs=self._max_abs,
            index=self._index,
            relative=None if self._is_text else relative,
        )


def _finite_norm(values: np.ndarray) -> float:
    """Return the Euclidean norm of the finite values, so that a mask's -inf hides no error."""
    values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64, copy=False)
    if _SMALLEST_SAFE_SQUARE < (squares := float(np.einsum("i,i", values, values))) < math.inf:
        return math.sqrt(squares)
    values = np.abs(values[np.isfinite(values)])
    scale = float(values.max(initial=0))
    return scale and scale * math.sqrt(np.square(values / scale).sum())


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


def least_relative_errors(a: Columns, b: Columns) -> np.ndarray:
    """Return, for each pair of rows, the smallest relative error that their statistics allow."""
    with np.errstate(all="ignore"):
        # Neither the mean nor the rms can move by more than the rms of the elements' errors, and
        # neither bound by more than the largest of them.
        moved = np.fmax(np.abs(a["mean"] - b["mean"]), np.abs(a["rms"] - b["rms"]))
        moved -= _SUMMING_ERROR * b["rms"]
        bounds = np.fmax(np.abs(a["min"] - b["min"]), np.abs(a["max"] - b["max"]))
        moved = np.fmax(moved, bounds / np.sqrt(b["size"]))
        found = np.where(moved > 0, moved / b["rms"], 0)
    for name in _COUNTS:
        found[(a[name] != b[name]) & (a[name] >= 0) & (b[name] >= 0)] = math.inf
    return found


def between_statistics(distances: np.ndarray) -> Gap:
    """Return what one row of `statistics_distances` comes to."""
    values = distances.tolist()
    names = list(itertools.compress((*_MEASURES, *_COUNTS), values))
    return Gap(count=len(names), max_abs=max(values), detail=f"statistics: {', '.join(names)}")
