"""`Histogram`, which stores the distribution of an array's elements without the array.

`Buckets` reduces the array, where it lives, to one short vector of unsigned integers. Only that
vector leaves a device. On the host it becomes the stored table and the array's statistics. numpy
and a device count in different ways, and get the same edges and the same counts.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from summarystore._format import boxes, dtypes, stats
from summarystore._format.stats import Stats
from summarystore._kinds.arrays import as_array, is_real, whole_number
from summarystore._kinds.protocol import ArrayLike, Attrs, Content, Kind, Preview

_MAX_BUCKETS = 10_000
# Without x64 a device counts in 32 bits, so this is the longest axis that it can count along.
_MAX_COUNT = (1 << 31) - 1
_DIGIT_BITS = 16
_THRESHOLDS_PER_PASS = 32
_HOST_BLOCK_BYTES = 256 << 10


class Histogram(Kind):
    """Wraps an array to store only a count of its elements in equal buckets.

    The buckets run from the least finite element to the greatest. Each includes its left edge, and
    the last also its right. The counts are exact, also without x64. A JAX array is counted on its
    devices, without gathering its shards, and only when the write is due. A numpy array is counted
    in the background.

    It reads back as float64 rows of left edge, right edge and count, and extracts as CSV. Stock
    TensorBoard shows it under Histograms and Distributions. NaN and Inf are in no bucket, but
    `Summary.stats`, `on_nonfinite` and `summarystore nans` see them, since they describe `data`.
    With constant data the last bucket has the count, and with no finite data all is zero.

    Under `vmap`, `pmap` and `shard_map` it is a batch, with a histogram for each element or device.
    For one histogram of the whole, write it outside them.

    Args:
        data: An array of any shape and any real dtype.
        buckets: The number of buckets, as a Python int from 1 to 10,000.

    Example:
        ```python
        writer.write(step, {"params": jax.tree.map(ss.Histogram, params)}, every=100)
        ```
    """

    kind = "histogram"
    extension = ".csv"

    def __init__(self, data: ArrayLike, *, buckets: int = 30) -> None:
        self.data = data
        self.buckets = buckets

    def content(self, tag: str) -> Content:
        label = f"Histogram {tag!r}"
        data = as_array(self.data, tag)
        if not is_real(data.dtype):
            raise TypeError(f"{label} has dtype {data.dtype}. Pass abs(data), or its real part.")
        count = whole_number(self.buckets, 1, _MAX_BUCKETS)
        if count is None:
            raise ValueError(
                f"{label} has buckets={self.buckets!r}. Pass a Python int from 1 to {_MAX_BUCKETS}."
            )
        if not isinstance(data, np.ndarray) and max(data.shape, default=0) > _MAX_COUNT:
            raise ValueError(
                f"{label} has shape {data.shape}, with an axis too long for a device's 32-bit "
                "counters. Reshape it to two axes."
            )
        buckets = Buckets(count=count, shape=tuple(data.shape), dtype=np.dtype(data.dtype))
        return Content(data, reduce=buckets, stats=buckets.stats, finish=buckets.tables)

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        # The dashboard subtracts edges from each other, which must not overflow.
        largest = float(np.finfo(np.float32).max)
        return [Preview(plugin="histograms", tensor=items[0].clip(-largest, largest))]

    @classmethod
    def export(cls, item: np.ndarray, attrs: Attrs) -> bytes:
        rows = (",".join(map(repr, row)) for row in item.tolist())
        return "\n".join(["left,right,count", *rows, ""]).encode()

    @classmethod
    def exports_exactly(cls, dtype: np.dtype, attrs: Attrs) -> bool:
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BucketCounts:
    """What the vector of `Buckets` holds, as exact Python numbers.

    Attributes:
        edges: The edges. For integers, the least integer in each bucket, then the greatest of all.
        at_least: How many finite elements lie in each bucket or a later one.
        nan_count: How many elements are NaN.
        mean: The mean of the finite elements.
        first_nonfinite: The coordinates of the first NaN or Inf. They mean nothing without one.
    """

    edges: list[float]
    at_least: list[int]
    nan_count: int
    mean: float
    first_nonfinite: tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Buckets:
    """Counts arrays of one shape and dtype. Equal instances share a compiled program."""

    count: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def _wide(self) -> np.dtype:
        """The dtype of 32 or 64 bits in which the work is done."""
        kind = dtypes.widened(self.dtype).kind
        return self._wide_of("u" if kind == "b" else kind)

    @property
    def _real(self) -> np.dtype:
        """The dtype of the mean. A TPU has no float64, so integers do without it."""
        return self._wide if self._wide.kind == "f" else np.dtype(np.float32)

    def _wide_of(self, kind: str) -> np.dtype:
        return np.dtype(f"{kind}{8 if self.dtype.itemsize > 4 else 4}")

    def __call__(self, data: ArrayLike) -> ArrayLike:
        """Reduce a numpy array or a tracer to the vector that `_unpack` reads."""
        xp = data.__array_namespace__()
        if not math.prod(self.shape):
            return xp.zeros(3 * (self.count + 1) + 1 + len(self.shape), self._wide_of("u"))
        with np.errstate(all="ignore"):
            return self._on_host(data) if xp is np else self._on_device(data)

    def _edges(self, low: ArrayLike, high: ArrayLike) -> ArrayLike:
        """Space the edges from `low` to `high`, which are vectors of one element."""
        xp = low.__array_namespace__()
        if self._wide.kind != "f":
            unsigned = self._wide_of("u")  # Its arithmetic wraps to the right answer.
            count, numbers = unsigned.type(self.count), np.arange(self.count + 1, dtype=unsigned)
            whole, rest = divmod(high.view(unsigned) - low.view(unsigned), count)
            offsets = whole * numbers + (rest * numbers + (count - 1)) // count
            return (low.view(unsigned) + offsets).view(self._wide)
        half = high * 0.5 - low * 0.5  # The whole range might overflow.
        fractions = (np.arange(1, self.count) / self.count).astype(self._wide)
        # `minimum` stops a fused multiply-add, which would round an edge otherwise than numpy.
        offsets = xp.minimum(half * fractions, half)
        lowest, highest = _to_keys(low), _to_keys(high)
        inner = xp.clip(_to_keys(low + offsets + offsets), lowest, highest)
        return _from_keys(xp.concatenate([lowest, inner, highest]))

    def _on_host(self, data: np.ndarray) -> np.ndarray:
        """Go over the array twice, once for its range and once to count."""
        found = stats.merge([(stats.measure(b), start, b.size) for b, start in self._blocks(data)])
        low, high = np.array([[found.min or 0], [found.max or 0]], self._wide)
        edges = self._edges(low, high)
        counts = np.zeros(self.count + 1, np.int64)
        for block, _ in self._blocks(data):
            ordered = np.sort(block, axis=None)
            end = ordered.searchsorted(edges[-1], "right")  # Inf and NaN sort after it.
            counts[:-1] += end - ordered.searchsorted(edges[:-1])
        counts[-1] = found.nan_count
        mean = np.array([found.mean or 0], self._real)
        return self._pack(edges, counts, mean, found.first_nonfinite or ())

    def _blocks(self, data: np.ndarray) -> Iterator[tuple[np.ndarray, boxes.Shape]]:
        """Cut the array into blocks that fit a processor's cache, each with its first corner."""
        for start, size in boxes.split(data.shape, self._wide.itemsize, _HOST_BLOCK_BYTES):
            block = np.asarray(data[boxes.slices(start, size)])
            if block.itemsize > 8:  # A finite long double must stay finite as a float64.
                largest = np.finfo(np.float64).max
                block = np.where(np.isfinite(block), block.clip(-largest, largest), block)
            yield block.astype(self._wide, order="C", copy=False), start

    def _on_device(self, data: ArrayLike) -> ArrayLike:
        """Count without flattening the array, which would gather its shards."""
        xp, real = data.__array_namespace__(), self._real
        values = xp.atleast_1d(data.astype(self._wide))
        if self._wide.kind != "f":
            edges = self._edges(*_bounds(values, values))
            counts = _count_at_least(values, edges).at[-1].set(0)
            return self._pack(edges, counts, xp.mean(values.astype(real)), ())

        keys, infinity = _to_keys(values), _to_keys(np.array([np.inf], real))[0]
        finite, is_nan = abs(keys) < infinity, abs(keys) > infinity
        lowest, highest = _bounds(
            xp.where(finite, keys, infinity), xp.where(finite, keys, -infinity)
        )
        low, high = (_from_keys(xp.where(lowest > highest, 0, key)) for key in (lowest, highest))
        edges = self._edges(low, high)

        # With NaN above every edge and Inf below, one more threshold counts the NaN.
        keys = xp.where(finite, keys, xp.where(is_nan, infinity, -infinity))
        counts = _count_at_least(keys, _to_keys(edges).at[-1].set(infinity))
        counts = xp.concatenate([counts[:-1] - counts[-1], counts[-1:]])

        tiny = real.type(2.0 ** -(np.finfo(real).maxexp // 2))  # It keeps a huge sum finite.
        scale = xp.where(xp.maximum(-low, high)[0] * tiny > 1, tiny, real.type(1))
        total = xp.sum(xp.where(finite, values, 0) * scale)
        mean = total / (xp.sum(counts[0].astype(real)) * scale)
        return self._pack(edges, counts, mean, _first_marked(~finite)[: len(self.shape)])

    def _pack(
        self, edges: ArrayLike, counts: ArrayLike, mean: ArrayLike, first: Sequence[ArrayLike]
    ) -> ArrayLike:
        """Join the results into one vector, so that they leave a device together.

        The first axis of `counts` has `at_least` and then the count of NaN. Its other axes are yet
        to be summed. Their sum may pass 32 bits, so its low and high digits are summed apart.
        """
        xp, unsigned = edges.__array_namespace__(), self._wide_of("u")
        axes = tuple(range(1, counts.ndim))
        parts = [
            edges.view(unsigned),
            (counts & ((1 << _DIGIT_BITS) - 1)).sum(axes),
            (counts >> _DIGIT_BITS).sum(axes),
            mean.view(f"u{self._real.itemsize}"),
            *(first or [xp.zeros(len(self.shape), unsigned)]),
        ]
        return xp.concatenate([xp.asarray(part).reshape(-1).astype(unsigned) for part in parts])

    def _unpack(self, vector: np.ndarray) -> _BucketCounts:
        size = self.count + 1
        edges, lows, highs, mean, first = np.split(vector, np.cumsum([size, size, size, 1]))
        *at_least, nan_count = (lows + (highs.astype(np.uint64) << _DIGIT_BITS)).tolist()
        return _BucketCounts(
            edges=edges.view(self._wide).tolist(),
            at_least=at_least,
            nan_count=nan_count,
            mean=mean.astype(f"u{self._real.itemsize}").view(self._real).item(),
            first_nonfinite=tuple(first.tolist()),
        )

    def tables(self, vectors: np.ndarray) -> np.ndarray:
        """Make rows of left edge, right edge and count from a vector, or from each of a batch."""
        tables = np.zeros((*vectors.shape[:-1], self.count, 3))
        for index in np.ndindex(vectors.shape[:-1]):
            found = self._unpack(vectors[index])
            edges = found.edges
            if self._wide.kind != "f":  # The true edges may lie between the integers.
                low, width = int(edges[0]), Fraction(int(edges[-1] - edges[0]), self.count)
                edges = [float(low + width * number) for number in range(self.count + 1)]
            counts = [a - b for a, b in itertools.pairwise([*found.at_least, 0])]
            tables[index] = np.transpose([edges[:-1], edges[1:], counts])
        return tables

    def stats(self, vector: np.ndarray) -> Stats:
        """Return the statistics of the array that `vector` came from."""
        found = self._unpack(vector)
        size, finite = math.prod(self.shape), found.at_least[0]
        low, high = found.edges[0], found.edges[-1]
        return Stats(
            min=low if finite else None,
            max=high if finite else None,
            mean=float(min(max(found.mean, low), high)) if finite else None,
            nan_count=found.nan_count,
            inf_count=size - finite - found.nan_count,
            first_nonfinite=found.first_nonfinite if finite < size else None,
        )


def _to_keys(floats: ArrayLike) -> ArrayLike:
    """Map floats to signed integers that sort as they do. Both zeros give 0.

    A device may take subnormal floats for zero when it compares them. Integers it compares exactly.
    """
    return _mirrored(floats.view(f"i{floats.dtype.itemsize}"))


def _from_keys(keys: ArrayLike) -> ArrayLike:
    return _mirrored(keys).view(f"f{keys.dtype.itemsize}")


def _mirrored(bits: ArrayLike) -> ArrayLike:
    """Turn sign and magnitude into two's complement, or back."""
    return bits.__array_namespace__().where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


# The functions below get only tracers, so jax is loaded by then. They use `lax.reduce` with several
# results, which fuses with what feeds it and follows any sharding. On a CPU, XLA stores the whole
# input of an ordinary reduction, and a scatter takes several times as long.


def _bounds(lows: ArrayLike, highs: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
    """Find the least of the integers `lows` and the greatest of `highs`, as vectors of one."""
    from jax import lax

    limits, number = np.iinfo(lows.dtype), lows.dtype.type
    low, high = lax.reduce(
        (lows, highs),
        (number(limits.max), number(limits.min)),
        lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])),
        tuple(range(lows.ndim)),
    )
    return low[None], high[None]


def _count_at_least(values: ArrayLike, thresholds: ArrayLike) -> ArrayLike:
    """Count the values that reach each threshold, as uint32.

    The first axis of the result runs over the thresholds. If one counter could overflow, the
    shortest axes of `values` are not summed, and follow it.
    """
    import jax.numpy as jnp
    from jax import lax

    axes, size = [], 1
    for axis in sorted(range(values.ndim), key=lambda axis: -values.shape[axis]):
        if size * values.shape[axis] <= _MAX_COUNT:
            axes.append(axis)
            size *= values.shape[axis]

    def add(these: Sequence[ArrayLike], those: Sequence[ArrayLike]) -> tuple[ArrayLike, ...]:
        return tuple(a + b for a, b in zip(these, those, strict=True))

    def one_pass(group: ArrayLike) -> ArrayLike:
        reached = tuple((values >= group[i]).astype(np.uint32) for i in range(len(group)))
        return jnp.stack(lax.reduce(reached, (np.uint32(0),) * len(group), add, sorted(axes)))

    count = len(thresholds)
    if count <= _THRESHOLDS_PER_PASS:
        return one_pass(thresholds)
    # A loop of passes keeps the compiled program small, however many buckets there are.
    groups = jnp.pad(thresholds, (0, -count % _THRESHOLDS_PER_PASS))
    counts = lax.map(one_pass, groups.reshape(-1, _THRESHOLDS_PER_PASS))
    return counts.reshape(len(groups), *counts.shape[2:])[:count]


def _first_marked(marked: ArrayLike) -> list[ArrayLike]:
    """Find the coordinates of the first True, an axis at a time. A flat index could overflow."""
    import jax.numpy as jnp

    coordinates = []
    for axis, length in enumerate(marked.shape):
        places = jnp.arange(length, dtype=np.int32).reshape(-1, *[1] * (marked.ndim - 1 - axis))
        candidates = jnp.where(marked, places, length)
        first, _ = _bounds(candidates, candidates)
        coordinates.append(first)
        marked = marked & (places == first)
    return coordinates
