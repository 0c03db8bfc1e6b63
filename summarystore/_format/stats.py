"""The statistics that every chunk carries, so that finding a NaN reads no payloads."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from summarystore._format import dtypes


@dataclasses.dataclass(frozen=True)
class Stats:
    """What an array holds, in brief.

    `min`, `max` and `mean` cover the finite values, and are None if there are none. For
    complex numbers they cover the magnitudes. `first_nonfinite` gives the coordinates of
    the first NaN or Inf in row-major order.
    """

    min: float | int | None
    max: float | int | None
    mean: float | None
    nan_count: int = 0
    inf_count: int = 0
    first_nonfinite: tuple[int, ...] | None = None


_EMPTY = Stats(None, None, None)
_ROW = 512
_LARGEST = float(np.finfo(np.float64).max)


def measure(array: np.ndarray) -> Stats:
    """The statistics of `array`, with temporaries of a few times its size at worst."""
    if not array.size:
        return _EMPTY
    flat = array.reshape(-1)
    with np.errstate(all="ignore"):
        if dtypes.widened(flat.dtype).kind in "biu":
            flat = dtypes.widen(flat)
            mean = float(np.add.reduce(flat, dtype=np.float64)) / flat.size
            return Stats(int(flat.min()), int(flat.max()), mean)
        if dtypes.widened(flat.dtype).kind == "f":
            lows, highs, sums = zip(*map(_bounds_and_sum, _as_floats(flat)), strict=True)
            mean = sum(sums) / flat.size
            if math.isfinite(mean + sum(lows) + sum(highs)):
                return Stats(min(lows), max(highs), mean)
        return _measure_with_care(dtypes.widen(flat), array.shape)


def _as_floats(flat: np.ndarray) -> Iterator[np.ndarray]:
    """The values in any order, in a dtype that numpy reduces with vector instructions."""
    if flat.itemsize > 2:
        yield flat
    elif flat.size % _ROW or not flat.flags.c_contiguous or flat.dtype.name != "bfloat16":
        yield flat.astype(np.float32)
    else:
        # A bfloat16 is the upper half of a float32, and shifting is far quicker than a cast.
        pairs = flat.view(np.uint32)
        halves = pairs << 16
        yield halves.view(np.float32)
        yield np.bitwise_and(pairs, 0xFFFF0000, out=halves).view(np.float32)


def _bounds_and_sum(values: np.ndarray) -> tuple[float, float, float]:
    low, high = float(np.minimum.reduce(values)), float(np.maximum.reduce(values))
    if values.size > 16 * _ROW:
        # Short rows are summed in their own dtype: five times quicker, and as good to 7 digits.
        whole = values.size - values.size % _ROW
        values = np.append(np.einsum("ij->i", values[:whole].reshape(-1, _ROW)), values[whole:])
    return low, high, float(np.add.reduce(values, dtype=np.float64))


def _mean(finite: np.ndarray) -> float:
    mean = float(np.add.reduce(finite, dtype=np.float64)) / finite.size
    if not math.isfinite(mean):
        mean = float(np.add.reduce(finite.astype(np.float64) / finite.size))
    return _clip(mean)


def _clip(value: float) -> float:
    return max(-_LARGEST, min(_LARGEST, value))


def _measure_with_care(values: np.ndarray, shape: tuple[int, ...]) -> Stats:
    is_finite = np.isfinite(values)
    finite = values[is_finite]
    nan_count = int(np.count_nonzero(np.isnan(values)))
    inf_count = values.size - finite.size - nan_count
    first = None
    if finite.size < values.size:
        first = tuple(int(i) for i in np.unravel_index(np.argmin(is_finite), shape))
    if not finite.size:
        return Stats(None, None, None, nan_count, inf_count, first)
    if finite.dtype.kind == "c":
        finite = np.abs(finite.astype(np.promote_types(finite.dtype, np.complex128)))
    if finite.itemsize >= 8:  # A magnitude or a long double can be beyond float64.
        finite = finite.clip(-_LARGEST, _LARGEST)
    return Stats(
        float(finite.min()), float(finite.max()), _mean(finite), nan_count, inf_count, first
    )


def merge(parts: Sequence[tuple[Stats, tuple[int, ...], int]]) -> Stats:
    """Joins the statistics of boxes, each given with its first corner and element count."""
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
        min((stats.min for stats, _, _ in parts if stats.min is not None), default=None),
        max((stats.max for stats, _, _ in parts if stats.max is not None), default=None),
        _clip(sum(mean * (count / finite) for mean, count in weighted)) if finite > 0 else None,
        sum(stats.nan_count for stats, _, _ in parts),
        sum(stats.inf_count for stats, _, _ in parts),
        min(firsts, default=None),
    )


def _then_zeros(start: tuple[int, ...]) -> Iterator[int]:
    """The source of a reduced array can have more axes than its boxes."""
    return itertools.chain(start, itertools.repeat(0))


def stack(items: Sequence[Stats], item_shape: Sequence[int]) -> Stats:
    """The statistics of a batch, given those of its items."""
    parts = []
    for number, stats in enumerate(items):
        if stats.first_nonfinite is not None:
            stats = dataclasses.replace(stats, first_nonfinite=(number, *stats.first_nonfinite))
        parts.append((stats, (), math.prod(item_shape)))
    return merge(parts)


def to_json(stats: Stats) -> bytes:
    """Integer bounds become strings, which JavaScript does not round."""
    members = []
    if stats.mean is not None:
        quote = '"' if isinstance(stats.min, int) else ""
        members.append(f'"min":{quote}{stats.min}{quote},"max":{quote}{stats.max}{quote}')
        members.append(f'"mean":{stats.mean}')
    if stats.first_nonfinite is not None:
        first = ",".join(map(str, stats.first_nonfinite))
        members.append(f'"nan":{stats.nan_count},"inf":{stats.inf_count},"first":[{first}]')
    return f"{{{','.join(members)}}}".encode()


def from_json(fields: dict[str, Any]) -> Stats:
    low, high, first = fields.get("min"), fields.get("max"), fields.get("first")
    counts = fields.get("nan", 0), fields.get("inf", 0), *(first or ())
    if any(type(count) is not int or not 0 <= count < 1 << 63 for count in counts):
        raise ValueError("the statistics' counts are not counts")
    if fields.keys() & {"min", "max", "mean"}:
        bounds = (int(b) if isinstance(b, str) else b for b in (fields["min"], fields["max"]))
        if not all(abs(number) <= _LARGEST for number in (*bounds, fields["mean"])):
            raise ValueError("the statistics are not finite")
    return Stats(
        int(low) if isinstance(low, str) else low,
        int(high) if isinstance(high, str) else high,
        fields.get("mean"),
        fields.get("nan", 0),
        fields.get("inf", 0),
        None if first is None else tuple(first),
    )
