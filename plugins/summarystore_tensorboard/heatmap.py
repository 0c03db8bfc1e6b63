"""The routes behind the tensor view's heatmap, and the statistics beside it.

A slice of any size is shrunk to what a screen can show by keeping the most extreme value of each
block, so that a single NaN or Inf stays visible. The first look at a slice reads all of it once.
That gives its statistics, and a shrunken copy from which every zoomed-out window is cut.
"""

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from typing import TypeVar

import numpy as np
from werkzeug.wrappers import Response

from summarystore_tensorboard import arrays, web
from summarystore_tensorboard.arrays import MAX_BLOCK_ELEMENTS, Box, ShownArray, shape_of
from summarystore_tensorboard.library import Library
from summarystore_tensorboard.web import Json, Query, RequestError

T = TypeVar("T")

_MAX_PANELS = 1024
_MAX_WINDOW_CELLS = 2**22
_MAX_KEPT_CELLS = 2**21
_MAX_SAMPLE = 2**18
_BINS = 64
_OUTLIER_PERCENT = 0.5
_MASK_RATIO = 100

# Each thread holds a piece in memory, so having a fixed few is what bounds the server's memory.
_WORKERS = min(4, os.cpu_count() or 1)
_workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="summarystore-tab")


def serve_slice(library: Library, query: Query) -> Json:
    """Give a slice's statistics, histogram and colour limit."""
    _, facts = Heatmap.requested(library, query).first_look()
    return facts


def serve_window(library: Library, query: Query) -> Response:
    """Give a `region` of a slice as little-endian floats, one for each `block`."""
    heatmap = Heatmap.requested(library, query)
    region = arrays.box_of(query.index("region", heatmap.shape))
    down, across = query.integers("block", 2, range(1, MAX_BLOCK_ELEMENTS + 1))
    if down.bit_count() != 1 or across.bit_count() != 1:
        raise RequestError(400, "The sides of a block must be powers of two.")
    for part, side, size in zip(region[1:], (down, across), heatmap.shape[1:], strict=True):
        if part.start % side or (part.stop % side and part.stop != size):
            raise RequestError(
                400, "A region's edges must be multiples of the block, or the slice's."
            )
    _, rows, columns = shape_of(region)
    if min(down, rows) * min(across, columns) > MAX_BLOCK_ELEMENTS:
        raise RequestError(413, f"A block may hold at most {MAX_BLOCK_ELEMENTS} values.")
    block = (1, down, across)
    count = math.prod(_in_blocks(shape_of(region), block))
    if count > _MAX_WINDOW_CELLS:
        raise RequestError(
            413,
            f"That window has {count} cells and the limit is {_MAX_WINDOW_CELLS}. "
            "Ask for a smaller region or a larger block.",
        )
    cells = heatmap.window(region, block)
    body = cells.astype(cells.dtype.newbyteorder("<"), copy=False).tobytes()
    response = web.respond(body, web.BINARY)
    response.headers["X-Dtype"] = cells.dtype.name
    return response


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heatmap:
    """A box of an array, arranged as panels of rows and columns.

    Its shape, and each region and block of it, has those three axes. A block is one panel deep.

    Attributes:
        axes: The array's axes for the panels, rows and columns, with -1 for none. The box is one
            element long on any other axis.
    """

    shown: ShownArray
    box: Box
    axes: tuple[int, ...]

    @classmethod
    def requested(cls, library: Library, query: Query) -> "Heatmap":
        shown = ShownArray.requested(library, query)
        box = arrays.box_of(query.index("index", shown.shape))
        axes = query.integers("axes", 3, range(-1, len(box)))
        used = [axis for axis in axes if axis >= 0]
        if len(set(used)) < len(used):
            raise RequestError(400, "Panels, rows and columns need different axes.")
        for axis, size in enumerate(shape_of(box)):
            if size != 1 and axis not in used:
                raise RequestError(
                    400, f"Axis {axis} is not among the axes, so index must pick one place."
                )
        heatmap = cls(shown=shown, box=box, axes=axes)
        if (panels := heatmap.shape[0]) > _MAX_PANELS:
            raise RequestError(413, f"That is {panels} panels; ask for at most {_MAX_PANELS}.")
        return heatmap

    @property
    def shape(self) -> tuple[int, ...]:
        return self._arranged(shape_of(self.box), absent=1)

    def first_look(self) -> tuple[np.ndarray, Json]:
        """Return the whole slice shrunk to a bounded number of cells, and its statistics."""

        def make() -> tuple[np.ndarray, Json]:
            statistics = _SliceStatistics(math.prod(self.shape))
            cells = self._shrink(arrays.whole(self.shape), self._kept_block(), statistics)
            return cells, statistics.describe(cells)

        key = ("first look", self.shown.key(self.box), self.axes)
        return self.shown.stored.found.run.data_cache.get(key, make)

    def window(self, region: Box, block: Sequence[int]) -> np.ndarray:
        """Return a cell for each block of `region`, from the first look if that is fine enough."""
        base = self._kept_block()
        if any(size < least for size, least in zip(block, base, strict=True)):
            return self._shrink(region, block)
        cells, _ = self.first_look()
        starts = _in_blocks([part.start for part in region], base)
        stops = _in_blocks([part.stop for part in region], base)
        return _peaks(cells[tuple(map(slice, starts, stops))], _in_blocks(block, base))

    def _arranged(self, per_axis: Sequence[int], *, absent: int) -> tuple[int, ...]:
        return tuple(per_axis[axis] if axis >= 0 else absent for axis in self.axes)

    def _kept_block(self) -> tuple[int, ...]:
        """Return the smallest block that leaves the first look few enough cells to keep."""
        _, rows, columns = shape = self.shape
        down = across = 1
        while math.prod(_in_blocks(shape, (1, down, across))) > _MAX_KEPT_CELLS:
            if rows / down >= columns / across:
                down *= 2
            else:
                across *= 2
        return 1, down, across

    def _shrink(
        self, region: Box, block: Sequence[int], statistics: "_SliceStatistics | None" = None
    ) -> np.ndarray:
        """Read `region` a piece at a time, and keep the most extreme value of each block."""
        # Pieces are cut and shrunk along the array's own axes, and only then arranged, because
        # memory is fastest in the order of storage.
        box, stored_block = list(self.box), [1] * len(self.box)
        for axis, part, size in zip(self.axes, region, block, strict=True):
            if axis >= 0:
                box[axis] = slice(box[axis].start + part.start, box[axis].start + part.stop)
                stored_block[axis] = size
        used = [axis for axis in self.axes if axis >= 0]
        order = [axis for axis in range(len(box)) if axis not in used] + used

        def shrink(piece: Box) -> tuple[Box, np.ndarray]:
            array, holes = self.shown.read(piece)
            floats = self.shown.floats(array)
            if statistics:
                statistics.add(array, floats, holes)
            peaks = _peaks(floats, stored_block)
            peaks = peaks.transpose(order).reshape(self._arranged(peaks.shape, absent=1))
            offsets = [mine.start - whole.start for mine, whole in zip(piece, box, strict=True)]
            starts = _in_blocks(self._arranged(offsets, absent=0), block)
            place = (slice(at, at + n) for at, n in zip(starts, peaks.shape, strict=True))
            return tuple(place), peaks

        cells = None
        for place, peaks in _on_workers(shrink, arrays.pieces(tuple(box), stored_block)):
            if cells is None:
                cells = np.empty(_in_blocks(shape_of(region), block), peaks.dtype)
            cells[place] = peaks
        assert cells is not None  # Even an empty box has one piece.
        return cells


def _in_blocks(lengths: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """Return how many blocks it takes to cover each length."""
    return tuple(-(-length // size) for length, size in zip(lengths, block, strict=True))


def _on_workers(work: Callable[[Box], T], boxes: Iterable[Box]) -> Iterator[T]:
    """Submit only a few at a time, so that a small request never waits for all of a large one."""
    running: collections.deque[Future[T]] = collections.deque()
    for box in boxes:
        running.append(_workers.submit(work, box))
        if len(running) > _WORKERS:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def _peaks(cells: np.ndarray, block: Sequence[int]) -> np.ndarray:
    """Return each block's value of largest magnitude, or NaN if it has one."""
    if max(block, default=1) == 1:
        return cells
    lows, highs = _fold(cells, np.minimum, block), _fold(cells, np.maximum, block)
    return np.where(-lows > highs, lows, highs)


def _fold(cells: np.ndarray, pick: np.ufunc, block: Sequence[int]) -> np.ndarray:
    """Reduce each block, whose sides are powers of two. Halving is far faster than `reduceat`."""
    for axis, size in enumerate(block):
        cells = cells.swapaxes(0, axis)
        while size > 1 and len(cells) > 1:
            paired = pick(cells[:-1:2], cells[1::2])
            cells = np.concatenate([paired, cells[-1:]]) if len(cells) % 2 else paired
            size //= 2
        cells = cells.swapaxes(0, axis)
    return cells


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FinitePart:
    """The finite values of one piece. Fractions merge with no overflow and no cancellation."""

    size: int
    low: float
    high: float
    mean: Fraction
    variance: Fraction
    sample: np.ndarray


class _SliceStatistics:
    """Gathers the statistics of a slice from its pieces. Only the histogram is ever sampled."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._stride = -(-size // _MAX_SAMPLE)
        # Pieces come from several threads, and appending to a list needs no lock.
        self._counts: dict[str, list[int]] = {"nanCount": [], "infCount": [], "lostCount": []}
        self._parts: list[_FinitePart] = []

    def add(self, array: np.ndarray, floats: np.ndarray, holes: np.ndarray | None) -> None:
        """Take a piece as it is stored and as it is drawn."""
        flat = floats.ravel()
        integers = array.ravel() if array.dtype.kind in "iu" else None
        kept = np.isfinite(flat)
        if holes is not None:
            self._counts["lostCount"].append(int(np.count_nonzero(holes)))
            kept &= ~holes.ravel()
        if not kept.all():
            self._counts["nanCount"].append(int(np.count_nonzero(np.isnan(flat))))
            self._counts["infCount"].append(int(np.count_nonzero(np.isinf(flat))))
            flat, integers = flat[kept], None if integers is None else integers[kept]
        if not flat.size:
            return
        if integers is None:
            low, high = float(flat.min()), float(flat.max())
            mean, variance = _moments(flat, max(-low, high))
        else:
            # Integers are measured from the least, as floats cannot tell large neighbours apart.
            low, high = int(integers.min()), int(integers.max())
            above = integers.astype(np.uint64) - np.uint64(low % 2**64)
            _, variance = _moments(above.astype(np.float64), high - low)
            # Summed in halves, they neither round nor overflow.
            total = (int((above >> 32).sum()) << 32) + int((above & 0xFFFFFFFF).sum())
            mean = low + Fraction(total, above.size)
        sample = flat if self._stride == 1 else _sample(flat, -(-flat.size // self._stride))
        part = _FinitePart(
            size=flat.size, low=low, high=high, mean=mean, variance=variance, sample=sample
        )
        self._parts.append(part)

    def describe(self, cells: np.ndarray) -> Json:
        """Return the answer of the route `slice`. The colour limit comes from `cells`."""
        counts = {"size": self._size} | {name: sum(each) for name, each in self._counts.items()}
        if not (parts := self._parts):
            return {**counts, "finite": None}
        least, greatest = min(p.low for p in parts), max(p.high for p in parts)
        size = sum(p.size for p in parts)
        mean = Fraction(sum(p.size * p.mean for p in parts), size)
        variance = Fraction(sum(p.size * (p.variance + (p.mean - mean) ** 2) for p in parts), size)
        unit = float(max(-least, greatest)) or 1.0
        sample = np.concatenate([p.sample for p in parts], dtype=np.float64)
        exact = None
        if isinstance(least, int):
            exact = {"min": str(least), "max": str(greatest), "mean": _decimal(mean)}
        finite = {
            "min": float(least),
            "max": float(greatest),
            "mean": min(max(float(mean), float(least)), float(greatest)),
            "std": math.sqrt(min(1.0, float(variance / Fraction(unit) ** 2))) * unit,
            "exact": exact,
            "limit": _robust_limit(cells) or unit,
            "sampled": len(sample) if self._stride > 1 else None,
            "histogram": _histogram(sample / unit, least / unit, greatest / unit, unit),
        }
        return {**counts, "finite": finite}


def _moments(flat: np.ndarray, magnitude: float) -> tuple[Fraction, Fraction]:
    """Return the mean and variance of values whose largest magnitude is given."""
    unit = 1.0
    # Outside this range, the squares or their sum could overflow or vanish in float32.
    if magnitude and not 1e-12 < magnitude < 1e12:
        unit = float(magnitude)
        flat = flat.astype(np.float64) / unit
    mean = float(np.add.reduce(flat, dtype=np.float64)) / flat.size
    centre = flat.dtype.type(mean)
    deviations = flat - centre
    variance = float(np.dot(deviations, deviations)) / flat.size - (mean - float(centre)) ** 2
    return Fraction(mean) * Fraction(unit), Fraction(max(0.0, variance)) * Fraction(unit) ** 2


def _decimal(value: Fraction) -> str:
    whole, part = divmod(round(abs(value) * 10**4), 10**4)
    return f"{'-' * (value < 0)}{whole}.{part:04d}".rstrip("0").rstrip(".")


def _histogram(scaled: np.ndarray, least: float, greatest: float, unit: float) -> Json:
    """Bin values that are in units of the largest magnitude, so that no difference overflows."""
    low, high = np.percentile(scaled, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT])
    # Outliers go in the end bins, unless the full range leaves the rest enough room.
    margin = high - low or 2.0
    low, high = max(least, low - margin), min(greatest, high + margin)
    places = (scaled - low) / ((high - low) or 1.0) * _BINS
    counts = np.bincount(np.clip(places, 0, _BINS - 1).astype(np.intp), minlength=_BINS)
    return {"low": float(low) * unit, "high": float(high) * unit, "counts": counts.tolist()}


def _sample(flat: np.ndarray, count: int) -> np.ndarray:
    """Pick at random, because a fixed stride could fall on the same column every time."""
    return flat[np.random.default_rng(0).integers(flat.size, size=count)]


def _robust_limit(cells: np.ndarray) -> float:
    """Return a magnitude that all but a few of the non-zero cells stay within, or 0 for none."""
    flat = cells.ravel()
    if flat.size > _MAX_SAMPLE:
        flat = _sample(flat, _MAX_SAMPLE // 4)
    values = flat[np.isfinite(flat) & (flat != 0)]
    if not values.size:
        return 0.0
    # A mask puts one value, such as -1e9, in many cells. It must not flatten all the others.
    magnitudes, least = np.abs(values), values.min()
    others = magnitudes[values != least]
    if others.size and -float(least) > _MASK_RATIO * max(1.0, float(others.max())):
        magnitudes = others
    return float(np.percentile(magnitudes, 100 - _OUTLIER_PERCENT, method="lower"))
