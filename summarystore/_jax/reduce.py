"""Shrinks arrays on the device, so that little has to cross to the host.

This has the check for NaN and Inf, the statistics of `stats_every`, and the running of a kind's own
`reduce`. Nothing is flattened, so a sharded array is never gathered.

An array's statistics leave the device as seven *words*, which are unsigned integers: the bits of
its least and greatest finite value, of their scaled sum and sum of squares, and the counts of
zeros, NaNs and Infs. Being of one type, the words of many arrays travel as one array, and
`WordDecoder` turns them into numbers on the host. With `stats_axis`, an array has a line of words
for each index of that axis.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from summarystore._arrays import is_tracer
from summarystore._format import dtypes
from summarystore._format.boxes import Shape
from summarystore._format.records import Row
from summarystore._jax.detached import DetachedSpec, DeviceValue
from summarystore._write.model import Flag

WORDS = 7

_INTEGER_SCALE = 2.0**-32  # With this factor, float32 holds the square of any 64-bit integer.


def branch(condition: Flag, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Run `then` if the condition holds in any lane. Stage a `cond` only if it is traced."""
    if not isinstance(condition, bool):
        condition = jnp.any(condition)
    if is_tracer(condition):
        return lax.cond(condition, then, otherwise)
    return then() if condition else otherwise()


def or_zeros(condition: Flag, compute: Callable[[], Any]) -> Any:
    """Return what `compute` gives, or zeros without its work if the condition holds in no lane."""
    return branch(
        condition, compute, lambda: jax.tree.map(lambda x: zeros_of(jax.typeof(x)), compute())
    )


def zeros_of(aval: Any) -> jax.Array:
    """Return zeros of a type, with its sharding and the mesh axes along which it varies."""
    return ad.instantiate_zeros(ad.Zero(aval))


def in_device_memory(array: jax.Array) -> jax.Array:
    """Fetch a traced array that is offloaded to the host, where no operation can take it."""
    if jax.typeof(array).memory_space == jax.memory.Space.Host:
        return jax.device_put(array, jax.memory.Space.Device)
    return array


def _as_stored(array: jax.Array) -> jax.Array:
    """Return an array that is about to be reduced, with the values that storing it would give."""
    array = in_device_memory(array)
    if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
        # XLA computes narrow floats in float32, and skips the rounding if it fuses the reduction
        # with that computation. A value that overflows only when it is rounded would seem finite.
        return lax.optimization_barrier(array)
    return array


def to_send(value: DeviceValue, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Return what goes to the host for a value's arrays: themselves, unless its kind reduces."""
    if value.reduce is None:
        return arrays
    return [_reduce_each(value.reduce, sum(value.mapped), arrays[0]), *arrays[1:]]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reduce_each(reduce: Callable[[Any], Any], mapped_ndim: int, data: jax.Array) -> jax.Array:
    """Reduce each array behind the first `mapped_ndim` axes, which vmap has added."""
    for _ in range(mapped_ndim):
        reduce = jax.vmap(reduce)
    vectors = reduce(_as_stored(data))
    if vectors.ndim != mapped_ndim + 1:
        shape = vectors.shape[mapped_ndim:]
        raise ValueError(f"A kind's reduce returned shape {shape}. Return a vector.")
    return vectors


def measured_arrays(
    spec: DetachedSpec, arrays: Sequence[Sequence[jax.Array]]
) -> dict[int, jax.Array]:
    """Return the arrays that statistics and NaN checks cover, by their place in `device_values`."""
    return {i: arrays[i][0] for i, value in enumerate(spec.device_values) if value.is_measured}


def holds_nonfinite(spec: DetachedSpec, lanes: Shape, arrays: dict[int, jax.Array]) -> Flag:
    """Return whether each lane holds a NaN or Inf, or just False if none of the arrays can."""
    inexact = {i: x for i, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
    if not inexact:
        return False
    mapped = tuple(spec.device_values[i].mapped for i in inexact)
    return _any_nonfinite(spec.ignores_inf, spec.mapped, mapped, lanes, list(inexact.values()))


def words(spec: DetachedSpec, lanes: Shape, arrays: dict[int, jax.Array]) -> jax.Array:
    """Return the statistics of each lane, in the shape (*lanes, rows, WORDS)."""
    mapped = tuple(spec.device_values[i].mapped for i in arrays)
    axes = tuple(RowLayout.of(spec, i, x.shape).axis_in_lane for i, x in arrays.items())
    return _all_words(spec.mapped, mapped, axes, lanes, list(arrays.values()))


def words_by_block(spec: DetachedSpec, lanes: Shape, arrays: dict[int, jax.Array]) -> jax.Array:
    """Return `words`, but with a first axis over blocks of the batch if devices may share that.

    Statistics of a sharded array take several collectives. In a scan those would run for each
    layer. A block lies on one device, so it needs none, and `merge_blocks` runs after the loop.
    """
    mesh = jax.typeof(next(iter(arrays.values()))).sharding.mesh
    blocks = math.gcd(mesh.size or 1, *[x.shape[0] if x.ndim else 1 for x in arrays.values()])
    is_plain = not (lanes or spec.manual or mesh.explicit_axes) and spec.stats_axis is None
    if blocks == 1 or not is_plain or not all(0 < x.size < 1 << 32 for x in arrays.values()):
        return words(spec, lanes, arrays)
    cut = {i: x.reshape(blocks, x.shape[0] // blocks, *x.shape[1:]) for i, x in arrays.items()}
    return jax.vmap(functools.partial(words, spec, lanes))(cut)


def merge_blocks(by_block: jax.Array, rows: Sequence[Row]) -> jax.Array:
    """Return the words of whole arrays, from words in the shape (..., blocks, rows, WORDS)."""
    types = [dtypes.from_name(row.dtype) for row in rows]
    return jnp.stack([_merged(dtype, by_block[..., i, :]) for i, dtype in enumerate(types)], -2)


@functools.partial(jax.jit, static_argnums=0)
def _merged(dtype: np.dtype, lines: jax.Array) -> jax.Array:
    real, kind, word = _real(dtype), dtypes.widened(dtype).kind, lines.dtype

    def column(number: int, dtype: Any) -> jax.Array:
        bits = lines[..., number].astype(f"u{np.dtype(dtype).itemsize}")
        return lax.bitcast_convert_type(bits, np.dtype(dtype))

    total, squares = column(2, real), column(3, real)
    if kind in "biu":
        exact = f"{'i' if kind == 'i' else 'u'}{word.itemsize}"
        low, high = column(0, exact).min(-1), column(1, exact).max(-1)
    else:
        lows, highs = (_mirrored(column(number, f"i{real.itemsize}")) for number in (0, 1))
        low, high = _mirrored(lows.min(-1)), _mirrored(highs.max(-1))
        # Each block has scaled its sums by its own peak.
        peaks = jnp.maximum(-lows, highs)
        common, own = (
            _scale(lax.bitcast_convert_type(peak, real), real, jnp)
            for peak in (peaks.max(-1, keepdims=True), peaks)
        )
        ratio = common / own
        total, squares = total * ratio, squares * ratio * ratio
    numbers = [_bits(x).astype(word) for x in (low, high, total.sum(-1), squares.sum(-1))]
    return jnp.concatenate([jnp.stack(numbers, -1), lines[..., 4:].sum(-2, dtype=word)], -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowLayout:
    """How one array's rows of statistics lie in it.

    `stats_axis` counts the axes as they are stored: the devices of a shard_map, unless the value is
    `Sharded`, then the mapped axes, then the array's own. Devices and lanes have words of their own
    anyway, so the host tells those apart. Along any other axis, the device does.

    Attributes:
        shape: The array's shape on one device, with its mapped axes.
        lane_axes: Those of its axes that run over lanes.
        axis: The one that has a row for each index, if any.
        is_by_device: Whether each device has a row instead.
    """

    shape: Shape
    lane_axes: tuple[int, ...]
    axis: int | None
    is_by_device: bool

    @classmethod
    def of(cls, spec: DetachedSpec, number: int, shape: Shape) -> "RowLayout":
        """Return the layout for one of the spec's `device_values`."""
        value = spec.device_values[number]
        stacked = int(bool(spec.manual) and not value.is_sharded)
        axis = spec.statistics_axis((1,) * stacked + shape)
        return cls(
            shape=shape,
            lane_axes=tuple(_control_axes(spec.mapped, value.mapped)),
            axis=None if axis is None or axis < stacked else axis - stacked,
            is_by_device=axis is not None and axis < stacked,
        )

    @property
    def axis_in_lane(self) -> int | None:
        """The axis of one lane's part along which the device makes the rows, if it does."""
        if self.axis is None or self.axis in self.lane_axes:
            return None
        return self.axis - sum(other < self.axis for other in self.lane_axes)

    @property
    def reduced_axes(self) -> list[int]:
        """The axes that one line of words covers."""
        return [i for i in range(len(self.shape)) if i != self.axis and i not in self.lane_axes]


# These two are jitted, so that an eager write dispatches one program and not one for each
# operation. They take no spec, so that calls with the same shapes share that program.

_Mapped = tuple[bool, ...]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _any_nonfinite(
    ignores_inf: bool,
    controls: _Mapped,
    mapped: tuple[_Mapped, ...],
    lanes: Shape,
    arrays: list[jax.Array],
) -> jax.Array:
    def check(data: jax.Array) -> jax.Array:
        return jnp.any(jnp.isnan(data) if ignores_inf else ~jnp.isfinite(data))

    flags = [_by_lane(check, controls, m, x, lanes) for m, x in zip(mapped, arrays, strict=True)]
    return functools.reduce(jnp.logical_or, flags)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _all_words(
    controls: _Mapped,
    mapped: tuple[_Mapped, ...],
    axes: tuple[int | None, ...],
    lanes: Shape,
    arrays: list[jax.Array],
) -> jax.Array:
    is_wide = any(x.dtype.itemsize > (8 if x.dtype.kind == "c" else 4) for x in arrays)
    measure = functools.partial(_words, 8 if is_wide else 4)

    def lines(axis: int | None, data: jax.Array) -> jax.Array:
        return measure(data)[None] if axis is None else _along(measure, axis, data)

    found = [
        _by_lane(functools.partial(lines, axis), controls, m, x, lanes)
        for axis, m, x in zip(axes, mapped, arrays, strict=True)
    ]
    return jnp.concatenate(found, axis=-2)


def _along(function: Callable[[Any], Any], axis: int, data: jax.Array) -> jax.Array:
    """Return `function` of each index of an axis, as an array that no explicit mesh axis cuts."""
    sharding = jax.typeof(data).sharding
    if not sharding.spec[axis]:
        return jax.vmap(function, axis)(data)
    # JAX maps over such an axis only within its mesh, and joins only arrays that are cut alike.
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.reshard(jax.vmap(function, axis)(data), jax.P())


def _control_axes(controls: Sequence[bool], mapped: Sequence[bool]) -> list[int]:
    """Return which axes of a value come from a vmap that maps the controls too."""
    levels = [control for has, control in zip(mapped, controls, strict=True) if has]
    return [axis for axis, control in enumerate(levels) if control]


def _by_lane(
    function: Callable[[Any], Any],
    controls: Sequence[bool],
    mapped: Sequence[bool],
    data: Any,
    lanes: tuple[int, ...],
) -> Any:
    """Return `function` of each lane's part of `data`, also along the lanes that `data` lacks."""
    data = _as_stored(data)
    if not lanes:
        return function(data)
    axes = _control_axes(controls, mapped)
    for _ in axes:
        function = jax.vmap(function)
    result = function(jnp.moveaxis(data, axes, range(len(axes))))
    present = [has for has, control in zip(mapped, controls, strict=True) if control]
    result = jnp.expand_dims(result, [axis for axis, has in enumerate(present) if not has])
    return jnp.broadcast_to(result, lanes + result.shape[len(lanes) :])


def _real(dtype: np.dtype) -> np.dtype:
    """Return the float to sum in. A TPU has no float64, so only arrays of that type get it."""
    return np.dtype(np.float64 if dtype in (np.float64, np.complex128) else np.float32)


def _scale(peak: Any, real: np.dtype, xp: Any) -> Any:
    """Return a power of two that keeps the squares of values up to `peak` in range."""

    def power(share: float) -> Any:
        return real.type(2.0 ** (np.finfo(real).maxexp * share))

    scale = xp.where(peak > power(1 / 4), power(-5 / 8), power(0))
    scale = xp.where(peak < power(-1 / 4), power(5 / 8), scale)
    return xp.where(peak < power(-3 / 4), _largest_scale(real), scale)


def _largest_scale(real: np.dtype) -> Any:
    return real.type(2.0 ** (np.finfo(real).maxexp * 15 // 16))


def _bits(array: Any) -> Any:
    return lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))


def _is_zero(bits: Any) -> Any:
    """Return 1 for the bits of either zero, and 0 for those of any other float.

    Only a magnitude of zero borrows from the top bit. A comparison would be plainer, but LLVM turns
    it back into one of floats, which takes subnormal numbers for zero.
    """
    return ((bits << 1 >> 1) - 1) >> (8 * bits.dtype.itemsize - 1)


@functools.partial(jax.jit, static_argnums=0)
def _words(width: int, data: Any) -> Any:
    """Return the seven words of one array, each of `width` bytes."""
    real, word = _real(data.dtype), np.dtype(f"u{width}")
    kind = dtypes.widened(np.dtype(data.dtype)).kind
    if not data.size:
        return jnp.zeros(WORDS, word)

    def count(marked: Any) -> Any:
        if data.size <= np.iinfo(word).max:
            return jnp.sum(marked, dtype=word)
        # The count might overflow a word, so it travels as the bits of a float.
        return _bits(jnp.sum(marked, dtype=real))

    if kind in "biu":
        exact = data.astype(f"{'i' if kind == 'i' else 'u'}{width}")
        low, high = (lax.bitcast_convert_type(pick(exact), word) for pick in (jnp.min, jnp.max))
        scaled = exact.astype(real) * _INTEGER_SCALE
        counts = [count(exact == 0), word.type(0), word.type(0)]
    else:
        # Half of a complex number has a magnitude that fits.
        values = jnp.abs(data * 0.5) if kind == "c" else data.astype(real)
        checked = data if kind == "c" else values
        finite, is_nan = jnp.isfinite(checked), jnp.isnan(checked)
        bits = _bits(data.real) | _bits(data.imag) if kind == "c" else _bits(values)
        counts = [count(_is_zero(bits)), count(is_nan), count(~(finite | is_nan))]
        low, high, scaled = _bounds_and_scaled(values, finite)
    sums = _bits(jnp.sum(scaled)), _bits(jnp.sum(scaled * scaled))
    return jnp.stack([each.astype(word) for each in (low, high, *sums, *counts)])


def _mirrored(bits: Any) -> Any:
    """Turn a float's sign and magnitude into two's complement, or back."""
    return jnp.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


def _bounds_and_scaled(values: Any, finite: Any) -> tuple[Any, Any, Any]:
    """Return the bits of the least and the greatest finite value, and those values times `_scale`.

    A device takes subnormal floats for zero when it compares or multiplies them. So this works on
    *keys*, which are signed integers that sort as the floats do.
    """
    real, signed = np.dtype(values.dtype), np.dtype(f"i{values.dtype.itemsize}")
    floats, integers = np.finfo(real), np.iinfo(signed)

    keys = _mirrored(lax.bitcast_convert_type(values, signed))
    lowest = jnp.min(jnp.where(finite, keys, integers.max))
    highest = jnp.max(jnp.where(finite, keys, -integers.max))
    scale = _scale(lax.bitcast_convert_type(jnp.maximum(-lowest, highest), real), real, jnp)

    # A subnormal's key says how many times it holds the least of them. Under any scale but the
    # largest, subnormals are too small beside the peak to change a sum.
    least = real.type(math.ldexp(_largest_scale(real), floats.minexp - floats.nmant))
    subnormal = keys.astype(real) * jnp.where(scale == _largest_scale(real), least, 0)
    scaled = jnp.where(abs(keys) < 1 << floats.nmant, subnormal, values * scale)
    return _bits(_mirrored(lowest)), _bits(_mirrored(highest)), jnp.where(finite, scaled, 0)


class WordDecoder:
    """Turns words into the numbers of `stats.row`. It runs on the host, and calls no jax.

    Args:
        rows: What each line of the words is about.
        order: For each row, which line of the words is its own, if they do not come in order.
        layouts: How each tag's rows lie in its array, for merging those of lanes and devices.
    """

    def __init__(
        self,
        rows: tuple[Row, ...],
        order: np.ndarray | None = None,
        layouts: Mapping[str, RowLayout] | None = None,
    ) -> None:
        self.rows, self._order, self.layouts = rows, order, layouts or {}
        types = [dtypes.from_name(row.dtype) for row in rows]
        kinds = np.array([dtypes.widened(dtype).kind for dtype in types])
        self._doubles = np.array([_real(dtype) == np.float64 for dtype in types], bool)
        self._signed, self._floats = kinds == "i", np.isin(kinds, ["f", "c"])
        self._factors = np.where(kinds == "c", 2.0, 1.0)[:, None]
        self.sizes = np.array([math.prod(row.shape) for row in rows], np.float64)

    @classmethod
    def of(cls, spec: DetachedSpec, arrays: dict[int, jax.Array]) -> "WordDecoder":
        """Return the decoder for the `words` of these arrays. Its rows are about one lane."""
        rows, layouts = [], {}
        for number, data in arrays.items():
            tag = spec.device_values[number].tag
            layout = layouts[tag] = RowLayout.of(spec, number, data.shape)
            shape = tuple(size for i, size in enumerate(data.shape) if i not in layout.lane_axes)
            rows += spec.rows(tag, data.dtype, shape, layout.axis_in_lane)
        return cls(tuple(rows), layouts=layouts)

    def decode(self, words: np.ndarray) -> np.ndarray:
        """Return float64 numbers in the shape of the words."""
        words = words if self._order is None else words[..., self._order, :]
        with np.errstate(all="ignore"):
            lines = _from_float32_bits(words.astype(np.uint32))
            if self._doubles.any():
                lines = np.where(self._doubles[:, None], words.view(np.float64), lines)
            if not self._floats.all():
                signed = words.view(f"i{words.itemsize}")[..., :2]
                integers = np.where(self._signed[:, None], signed, words[..., :2].astype(float))
                lines[..., :2] = np.where(self._floats[:, None], lines[..., :2], integers)
            is_counted = self.sizes[:, None] <= np.iinfo(words.dtype).max
            lines[..., 4:] = np.where(is_counted, words[..., 4:], lines[..., 4:])
            low, high, total, squares, _, nans, infs = np.moveaxis(lines, -1, 0)
            finite, peak = self.sizes - nans - infs, np.maximum(-low, high)
            single, double = (_scale(peak, np.dtype(name), np) for name in ("f4", "f8"))
            scale = np.where(self._floats, np.where(self._doubles, double, single), _INTEGER_SCALE)
            means = np.stack([total / finite, np.sqrt(squares / finite)]) / scale
            # They are rounded as the device would, which also halves what they take in the log.
            stays = self._doubles | (abs(means) < float(np.finfo(np.float32).tiny))
            mean, rms = np.where(stays, means, means.astype(np.float32))
            lines[..., 2], lines[..., 3] = mean.clip(low, high), np.minimum(rms, peak)
            lines[..., :4] = np.minimum(lines[..., :4] * self._factors, np.finfo(float).max)
            lines[finite <= 0, :4] = np.nan
        return lines


def _from_float32_bits(bits: np.ndarray) -> np.ndarray:
    """Widen to float64. On a callback's thread, a plain cast takes subnormal numbers for zero."""
    magnitude = bits & 0x7FFFFFFF
    subnormal = magnitude * np.where(bits == magnitude, 2.0**-149, -(2.0**-149))
    return np.where(magnitude < 1 << 23, subnormal, bits.view(np.float32))


def merge(lines: np.ndarray, size: float) -> np.ndarray:
    """Return one line of `stats.row` for several arrays of `size` elements each."""
    finite = size - lines[:, 5] - lines[:, 6]
    counts, kept = lines[:, 4:].sum(axis=0), lines[finite > 0]
    if not len(kept):
        return np.array([*[np.nan] * 4, *counts])
    shares, peak = finite[finite > 0] / finite.sum(), kept[:, 3].max() or 1.0
    rms = peak * math.sqrt(shares @ (kept[:, 3] / peak) ** 2)
    return np.array([kept[:, 0].min(), kept[:, 1].max(), shares @ kept[:, 2], rms, *counts])
