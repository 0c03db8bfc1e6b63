"""Reduces an array to equal buckets, by the same steps in numpy and on a device.

Elements are compared as integer keys that sort as they do, so counts stay exact where a device
would round large integers or flush subnormal floats to zero. The result is one vector of unsigned
integers, in the order of `Tally`'s fields.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from summarystore._format import dtypes
from summarystore._format.stats import Stats

MAX_BUCKETS = 10_000
MAX_SIDE = (1 << 31) - 1
"""The most elements that one 32-bit counter takes, and so the longest axis on a device."""

_DIGIT_BITS = 16
_LARGEST = np.finfo(np.float64).max


class Tally(NamedTuple):
    edges: list[Any]
    """Exact Python numbers. For integers, only the first and the last are edges."""
    at_least: list[int]
    """How many finite elements lie in each bucket or a later one."""
    nan_count: int
    total: float
    """The sum of the finite elements, times `Buckets._tiny` if they are very large."""
    first_nonfinite: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The buckets of arrays of one shape and dtype. Equal instances share a compiled program."""

    count: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def _wide(self) -> np.dtype:
        """The dtype of 32 or 64 bits in which the work is done."""
        kind = dtypes.widened(self.dtype).kind
        return np.dtype(f"{'u' if kind == 'b' else kind}{8 if self.dtype.itemsize > 4 else 4}")

    @property
    def _unsigned(self) -> np.dtype:
        return np.dtype(f"u{self._wide.itemsize}")

    def __call__(self, data: Any) -> Any:
        """The vector for `data`. Nothing is reshaped, so a sharded array is never gathered."""
        xp = data.__array_namespace__()
        if not math.prod(self.shape):
            return xp.zeros(3 * self.count + 4 + len(self.shape), self._unsigned)
        with np.errstate(all="ignore"):
            if data.dtype.itemsize > 8:
                data = xp.where(xp.isfinite(data), data.clip(-_LARGEST, _LARGEST), data)
            values = data.astype(self._wide, copy=False).reshape(self.shape or (1,))
            if self._wide.kind == "f":
                parts = self._tally_floats(xp, values)
            else:
                parts = self._tally_integers(xp, values)
        return xp.concatenate([part.reshape(-1).astype(self._unsigned) for part in parts])

    def _tally_floats(self, xp: Any, values: Any) -> list[Any]:
        keys = _keys(xp, values)
        infinity = _keys(np, np.array([np.inf], self._wide))[0]
        finite = xp.abs(keys) < infinity
        # NaN sorts above everything and Inf below, so one more threshold tells them apart.
        is_nan = xp.abs(keys) > infinity
        lowest = xp.min(xp.where(finite, keys, infinity), keepdims=True).reshape(1)
        keys = xp.where(finite, keys, -infinity)
        highest = xp.max(keys, keepdims=True).reshape(1)
        lowest, highest = (xp.where(lowest > highest, 0, key) for key in (lowest, highest))

        low, high = _floats(xp, lowest), _floats(xp, highest)
        half = high * 0.5 - low * 0.5  # The whole range might overflow.
        fractions = (np.arange(1, self.count) / self.count).astype(self._wide)
        # `minimum` stops a fused multiply-add, which could give one edge two roundings.
        offsets = xp.minimum(half * fractions, half)
        inner = xp.clip(_keys(xp, low + offsets + offsets), lowest, highest)
        edges = xp.concatenate([lowest, inner, highest])

        thresholds = xp.concatenate([edges[:-1], xp.full(1, infinity)])
        counts = _at_least(xp, xp.where(is_nan, infinity, keys), thresholds)
        peak = xp.maximum(xp.abs(low), xp.abs(high))
        scale = xp.where(peak * self._tiny > 1, self._tiny, 1).astype(self._wide)
        total = xp.sum(xp.where(finite, values, 0) * scale[0], keepdims=True)
        first = _first(xp, ~finite)[: len(self.shape)]
        return [edges.view(self._unsigned), counts, total.view(self._unsigned), *first]

    def _tally_integers(self, xp: Any, values: Any) -> list[Any]:
        unsigned = self._unsigned
        low, high = (f(values, keepdims=True).reshape(1).view(unsigned) for f in (xp.min, xp.max))
        count, numbers = unsigned.type(self.count), np.arange(self.count + 1, dtype=unsigned)
        # The least integer in each bucket. Unsigned arithmetic wraps to the right answer.
        whole, rest = (high - low) // count, (high - low) % count
        edges = low + whole * numbers + (rest * numbers + (count - 1)) // count
        counts = _at_least(xp, values, edges.view(self._wide))
        total = xp.sum(values.astype(f"f{unsigned.itemsize}"), keepdims=True)
        return [edges, counts, total.view(unsigned), xp.zeros(len(self.shape), unsigned)]

    @property
    def _tiny(self) -> Any:
        """What very large floats are multiplied by, so that their sum does not overflow."""
        return self._wide.type(2.0 ** -(np.finfo(self._wide).maxexp // 2))

    def _unpack(self, vector: np.ndarray) -> Tally:
        size = self.count + 1
        edges, lows, highs, total, first = np.split(vector, np.cumsum([size, size, size, 1]))
        counts = [
            low + (high << _DIGIT_BITS)
            for low, high in zip(lows.tolist(), highs.tolist(), strict=True)
        ]
        nan_count = 0
        if self._wide.kind == "f":
            edges, nan_count = _floats(np, edges.view(f"i{edges.itemsize}")), counts[-1]
        return Tally(
            edges.view(self._wide).tolist(),
            [count - nan_count for count in counts[:-1]],
            nan_count,
            total.view(f"f{total.itemsize}").item(),
            tuple(first.tolist()),
        )

    def tables(self, vectors: np.ndarray) -> np.ndarray:
        """Rows of left edge, right edge and count for a vector, or for each of a batch of them."""
        tables = np.zeros((*vectors.shape[:-1], self.count, 3))
        for index in np.ndindex(vectors.shape[:-1]):
            edges, at_least, *_ = self._unpack(vectors[index])
            if self._wide.kind != "f":
                low, width = edges[0], Fraction(edges[-1] - edges[0], self.count)
                edges = [float(low + width * number) for number in range(self.count + 1)]
            counts = [a - b for a, b in itertools.pairwise([*at_least, 0])]
            tables[index] = np.transpose([edges[:-1], edges[1:], counts])
        return tables

    def stats(self, vector: np.ndarray) -> Stats:
        """The statistics of the array that `vector` came from."""
        edges, (finite, *_), nan_count, total, first = self._unpack(vector)
        inf_count = math.prod(self.shape) - finite - nan_count
        where = first if nan_count or inf_count else None
        if not finite:
            return Stats(None, None, None, nan_count, inf_count, where)
        low, high, mean = edges[0], edges[-1], total / finite
        if self._wide.kind == "f" and max(-low, high) * float(self._tiny) > 1:
            mean /= float(self._tiny)
        return Stats(low, high, float(min(max(mean, low), high)), nan_count, inf_count, where)


def _keys(xp: Any, floats: Any) -> Any:
    """Signed integers in the order of `floats`. Both zeros give 0."""
    bits = floats.view(f"i{floats.dtype.itemsize}")
    return xp.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


def _floats(xp: Any, keys: Any) -> Any:
    return xp.where(keys < 0, np.iinfo(keys.dtype).min - keys, keys).view(f"f{keys.dtype.itemsize}")


def _at_least(xp: Any, keys: Any, thresholds: Any) -> Any:
    """How many keys reach each threshold, as a row of low and a row of high digits."""
    if xp is np:
        partial = keys.size - np.searchsorted(np.sort(keys, axis=None), thresholds)
    else:
        from summarystore._jax import reduction

        partial = reduction.count_at_least(keys, thresholds, _axes_for_one_counter(keys.shape))
    rest = tuple(range(1, partial.ndim))
    digits = partial & ((1 << _DIGIT_BITS) - 1), partial >> _DIGIT_BITS
    return xp.stack([xp.sum(digit, axis=rest) for digit in digits])


def _axes_for_one_counter(shape: Sequence[int]) -> list[int]:
    """Axes that together hold nearly all that a 32-bit counter can count."""
    axes, size = [], 1
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        if size * shape[axis] <= MAX_SIDE:
            axes.append(axis)
            size *= shape[axis]
    return sorted(axes)


def _first(xp: Any, marked: Any) -> list[Any]:
    """The coordinates of the first marked element, if any. A flat index could pass 32 bits."""
    if xp is np:
        return [np.array(i) for i in np.unravel_index(np.argmax(marked), marked.shape)]
    coordinates = []
    for axis, length in enumerate(marked.shape):
        places = xp.arange(length, dtype=np.int32).reshape(-1, *[1] * (marked.ndim - 1 - axis))
        coordinates.append(xp.min(xp.where(marked, places, length)))
        marked = marked & (places == coordinates[-1])
    return coordinates
