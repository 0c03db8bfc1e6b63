"""Statistics alone, reduced on the device, are those that float64 numpy gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import summarystore as ss
from support import ways
from support.ways import as_outputs, jit

ALONE = {"every": None, "stats_every": 1}
MEASURES = ["min", "max", "mean", "rms", "zero_fraction", "nan_count", "inf_count"]
DTYPES = [
    "bool", "int4", "int8", "uint8", "int32", "uint32", "float4_e2m1fn", "float8_e4m3fn",
    "float8_e5m2", "bfloat16", "float16", "float32", "complex64",
]  # fmt: skip
WIDE_DTYPES = ["int64", "uint64", "float64", "complex128", "float32"]


def expected(array):
    is_complex = array.dtype.kind == "c"
    flat = np.asarray(array).astype(np.complex128 if is_complex else np.float64).ravel()
    finite = flat[np.isfinite(flat)]
    finite, nans = abs(finite) if is_complex else finite, np.isnan(flat).sum()
    counts = [(flat == 0).sum() / flat.size, nans, flat.size - finite.size - nans]
    if not finite.size:
        return [np.nan] * 4 + counts
    peak = abs(finite).max() or 1
    mean, rms = (finite / peak).mean(), np.sqrt(((finite / peak) ** 2).mean())
    return [finite.min(), finite.max(), mean * peak, rms * peak, *counts]


def assert_rows(reader, tag, arrays):
    found = reader.statistics(tag)
    rows = np.transpose([found[name] for name in MEASURES])
    assert len(rows) == len(arrays)
    for row, array in zip(rows, arrays, strict=True):
        wanted = expected(array)
        np.testing.assert_allclose(row[[0, 1, 3]], np.take(wanted, [0, 1, 3]), 1e-5, err_msg=tag)
        np.testing.assert_allclose(row[2], wanted[2], atol=1e-5 * wanted[3], err_msg=tag)
        np.testing.assert_allclose(row[4:], wanted[4:], 1e-12, err_msg=tag)


def random_array(rng, name, shape=(7, 33)):
    """Of any magnitude that the dtype has, with zeros, and now and then NaN and Inf."""
    dtype = jnp.dtype(name)
    if name == "bool" or jnp.issubdtype(dtype, jnp.integer):
        low, high = (0, 1) if name == "bool" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        return rng.integers(low, high, shape, "u8" if low == 0 else "i8", True).astype(dtype)
    info = jnp.finfo(dtype)
    peak = rng.choice([float(info.max), 1, min(1, float(info.tiny) * 2**30)])
    values = rng.uniform(-1, 1, shape) * peak
    if dtype.kind == "c":
        values = values / 2 + 0.5j * rng.uniform(-1, 1, shape) * peak
    for special in [0, np.nan, np.inf, -np.inf]:
        values[rng.random(shape) < rng.choice([0, 0, 0.1, 1], p=[0.4, 0.2, 0.35, 0.05])] = special
    with np.errstate(all="ignore"):
        return values.astype(dtype)


@ways.cases("how", both={"jit": "jit"}, once={"numpy": "numpy", "device": "device"})
@pytest.mark.parametrize("names", [DTYPES, WIDE_DTYPES], ids=["narrow", "wide"])
def test_statistics_of_every_dtype_are_right(writer, read, how, names):
    def f(step, arrays):
        writer.write(step, arrays, **ALONE)

    rng = np.random.default_rng(0)
    steps = [{name: random_array(rng, name) for name in names} for _ in range(12)]
    two = NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "d"), P())
    with jax.enable_x64(names is WIDE_DTYPES):
        f = jit(f) if how == "jit" else f
        for step, arrays in enumerate(steps):
            f(step, jax.device_put(arrays, two) if how == "device" else arrays)

    reader = read()
    assert len(reader.summaries()) == 0
    for name in names:
        assert_rows(reader, name, [arrays[name] for arrays in steps])


@pytest.mark.parametrize("step_of", [int, jnp.int32], ids=["host step", "device step"])
def test_arrays_and_statistics_have_periods_of_their_own(writer, read, step_of):
    def f(step, x):
        values = {"x": x, "host": np.ones(2), "note": "hi"}
        writer.write(step, values, every=3, stats_every=2, when=step != 4)

    f = jit(f)
    for step in range(7):
        f(step_of(step), jnp.full(2, step))

    reader = read()
    assert [s.step for s in reader.summaries(tag="x")] == [0, 3, 6]
    assert reader.statistics("x")["max"].tolist() == [0, 2, 3, 6]
    assert reader.statistics("host")["step"].tolist() == [0, 2, 3, 6]
    assert reader.steps("note").tolist() == [0, 3, 6]


def test_scanned_layers_and_their_gradients_have_a_row_each(writer, read):
    def loss(x, step):
        def layer(x, scale):
            return writer.tap(step, "h", x * scale, grad=True, **ALONE), None

        return lax.scan(jax.checkpoint(layer), x, jnp.array([2.0, 3.0, np.inf]))[0].sum()

    jit(jax.grad(loss))(jnp.ones(2), 5)

    reader = read()
    assert_rows(reader, "h", [np.full(2, x) for x in (2, 6, np.inf)])
    assert_rows(reader, "h/grad", [np.full(2, x) for x in (1, np.inf, np.inf)])
    (first,) = reader.first_nonfinite()
    assert (first.tag, first.kind, first.at) == ("h", "statistics", (2,) if as_outputs() else ())
    if as_outputs():
        assert reader.statistics("h/grad")["at"].tolist() == [[2], [1], [0]]


def test_statistics_cover_what_the_array_would_have_been(writer, read, mesh):
    x = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)
    x[2, 1], x[5, :2] = np.nan, 0

    def lane(i, row):
        writer.write(0, {"stack": row}, **ALONE)
        writer.write(i, {"each": row}, **ALONE)
        writer.write(0, {"picked": row, "unmapped": jnp.asarray(x)}, when=i % 2 == 0, **ALONE)

    def shard(rows):
        writer.write(0, {"global": ss.Sharded(rows, P("data")), "devices": rows}, **ALONE)

    def f(x):
        jax.vmap(lane)(jnp.arange(8), x)
        jax.shard_map(shard, mesh=mesh, in_specs=P("data"), out_specs=None)(x)

    jit(f)(x)

    reader = read()
    wanted = {"stack": [x], "each": x, "picked": [x[::2]], "unmapped": [x], "global": [x]}
    for tag, arrays in (wanted | {"devices": [np.stack([x, x])]}).items():
        assert_rows(reader, tag, arrays)


def test_a_sharded_array_is_measured_without_a_gather(writer, read, mesh):
    x = jax.device_put(np.arange(64.0).reshape(8, 8), NamedSharding(mesh, P("data", "model")))
    f = jit(lambda x: writer.write(0, {"x": x}, **ALONE)).lower(x).compile()
    f(x)

    assert "all-gather" not in f.as_text()
    assert_rows(read(), "x", [x])


@ways.compiled_and_eager
def test_a_masks_infinities_do_not_use_up_on_nonfinite(writer, read, outer):
    f = outer(lambda step, x: writer.write(step, {"x": x}, on_nonfinite="nan", **ALONE))
    for step in range(6):
        f(step, jnp.array([-np.inf, np.nan if step == 5 else 0]))

    reader = read()
    assert [summary.step for summary in reader.summaries()] == [5]
    assert reader.statistics("x")["inf_count"].tolist() == [1] * 6
    (first,) = reader.first_nonfinite()
    assert (first.step, first.stats.first_nonfinite) == (5, (1,))


@pytest.mark.parametrize(("name", "addend"), [("bfloat16", 1.5 * 2.0**119), ("float16", 24)])
def test_a_value_that_overflows_only_when_rounded_is_seen_as_infinite(writer, read, name, addend):
    def f(a, b):
        writer.write(1, {"watched": a + b}, on_nonfinite=True, **ALONE)
        writer.write(1, {"buckets": ss.Histogram(a + b)})

    jit(f)(jnp.full(8, jnp.finfo(name).max, name), jnp.full(8, addend, name))

    reader = read()
    assert reader.statistics("watched")["inf_count"].tolist() == [8]
    assert reader.get("watched", 1).read().tolist() == [np.inf] * 8
    assert reader.get("buckets", 1).stats.inf_count == 8


def test_subnormal_numbers_are_measured_as_what_they_are(writer, read):
    counts = np.array([-3, 0, 1, 100])
    arrays = {
        name: (counts * float(jnp.finfo(name).smallest_subnormal)).astype(jnp.dtype(name))
        for name in ("bfloat16", "float16")
    }
    arrays["float32"] = np.array([-3e-40, 0, 1e-40, 2e-38], np.float32)
    arrays["many"] = np.tile(arrays["float32"], 1000)
    # The other tests leave out LLVM's optimisations, which make floats of some integers.
    optimised = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    jit(lambda arrays: writer.write(0, arrays, **ALONE), compiler_options=optimised)(arrays)

    for name, array in arrays.items():
        assert_rows(read(), name, [array])


@ways.once
def test_64_bit_integers_are_measured_without_float64_which_a_tpu_lacks(writer, read):
    with jax.enable_x64():
        state = {"w": jnp.ones(4, jnp.float32), "count": jnp.array([-(2**62), 3, 2**63 - 1])}

        @ss.jit
        def f(state):
            writer.write(0, state, **ALONE)
            writer.write(0, {"buckets": ss.Histogram(state["count"])})

        text = f.trace(state).lower(lowering_platforms=("tpu",)).as_text()
        f(state)

    assert not [line for line in text.splitlines() if "f64" in line and "xf64" in line]
    assert not [line for line in text.splitlines() if "f64" in line and "bitcast" in line]
    assert_rows(read(), "count", [state["count"]])
    assert read().get("buckets", 0).stats.mean == pytest.approx(2**62 / 3)


@ways.compiled_and_eager
def test_an_array_that_is_offloaded_to_the_host_is_stored_and_measured(writer, read, outer):
    def f(step, x):
        values = {"x": x, "marked": ss.Sharded(x), "buckets": ss.Histogram(x, buckets=2)}
        writer.write(step, values, every=2, stats_every=1, on_nonfinite=True)

    two = jax.sharding.Mesh(jax.devices()[:2], "d")
    x = jax.device_put(np.arange(8.0), NamedSharding(two, P("d"), memory_kind="pinned_host"))
    f = outer(f)
    for step in (1, 2):
        f(jnp.int32(step), x)

    reader = read()
    for tag in ("x", "marked"):
        assert reader.get(tag, 2).read().tolist() == list(range(8))
        assert_rows(reader, tag, [x, x])
    assert reader.get("buckets", 2).read()[:, 2].tolist() == [4, 4]


def test_a_step_that_keeps_its_state_on_the_host_can_write_anything_else(writer, stored):
    host = jnp.zeros(4).sharding.with_memory_kind("pinned_host")

    def f(moment, x):
        moment = jax.device_put(moment, jax.memory.Space.Device)
        return writer.tap(0, "loss", (moment * x).sum())

    assert jit(f)(jax.device_put(np.arange(4.0), host), 2.0) == 12
    assert stored("loss") == [(0, 12)]
