"""A histogram counts exactly, wherever its data lives, and tells the truth about that data."""

import csv
import io
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import summarystore as ss
from support import command, internals
from support.ways import devices

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=(16, 24, 5)).astype(np.float32)
F32 = np.finfo(np.float32)
CASES = {
    "normal": NORMAL,
    "bfloat16": NORMAL.astype(ml_dtypes.bfloat16),
    "float16": (NORMAL * 1e4).astype(np.float16),
    "float8": NORMAL.astype(ml_dtypes.float8_e4m3fn),
    "constant": np.full((3, 4), 2.5, np.float32),
    "zeros": np.array([0.0, -0.0], np.float32),
    "number": np.array(7, np.float32),
    "empty": np.zeros((3, 0), np.float32),
    "huge": np.array([F32.min, -1, 0, 1e30, F32.max, F32.max], np.float32),
    "narrow": np.float32(1) + F32.eps * np.arange(5, dtype=np.float32),
    "subnormal": F32.smallest_subnormal * np.arange(-3, 90, dtype=np.float32),
    "on_edges": np.arange(-15, 16, dtype=np.float32),
    "nonfinite": np.array([[1, 2, 3], [4, -np.inf, np.nan], [np.inf, -np.nan, -5]], np.float32),
    "all_nan": np.full(4, np.nan, np.float32),
    "nan_number": np.array(np.nan, np.float32),
    "labels": RNG.integers(0, 10, 500).astype(np.int32),
    "int8": np.arange(-128, 128).astype(np.int8),
    "int4": np.arange(-8, 8).astype(ml_dtypes.int4),
    "int32": np.array([-(2**31), -1, 0, 2**31 - 1], np.int32),
    "beyond_float32": (2**30 + np.arange(61)).astype(np.int32),
    "uint32": np.array([1, 2**31, 2**32 - 1], np.uint32),
    "constant_int": np.full(5, -3, np.int16),
    "bool": np.array([True, False, True]),
}
WIDE_CASES = {
    "float64": RNG.normal(size=100) * 1e-200,
    "huge64": np.array([np.finfo(float).min, np.nan, 1e300, np.finfo(float).max]),
    "int64": np.array([-(2**63), 2**40, 2**63 - 1]),
    "uint64": np.array([0, 2**63 + 2**60, 2**64 - 1], np.uint64),
}


def check(summary, data, count=30):
    assert (summary.kind, summary.dtype, summary.shape) == ("histogram", np.float64, (count, 3))
    assert summary.attrs == {"source_shape": list(data.shape), "source_dtype": data.dtype.name}
    check_table(summary.read(), data)
    check_stats(summary.stats, data)


def check_table(table, data):
    values = data.astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    left, right, counts = table.T
    assert np.isfinite(table).all() and (left <= right).all() and (left[1:] == right[:-1]).all()
    assert counts.tolist() == np.histogram(finite, [*left, right[-1]])[0].tolist()
    if finite.size:
        assert (left[0], right[-1]) == (finite.min(), finite.max())
    if finite.size and np.ptp(finite / 2) > max(1e-3 * np.abs(finite).max(), 1e-30):
        np.testing.assert_allclose(right - left, np.ptp(finite / 2) / len(left) * 2, rtol=1e-3)


def check_stats(stats, data):
    values = data.astype(np.float64)
    finite, bad = values[np.isfinite(values)], np.argwhere(~np.isfinite(values))
    assert (stats.nan_count, stats.inf_count) == (np.isnan(values).sum(), np.isinf(values).sum())
    assert stats.first_nonfinite == (tuple(bad[0]) if len(bad) else None)
    if not finite.size:
        assert (stats.min, stats.max, stats.mean) == (None, None, None)
    elif data.dtype.kind in "iu":
        assert (stats.min, stats.max) == (int(data.min()), int(data.max()))
    else:
        assert (stats.min, stats.max) == (finite.min(), finite.max())
    if finite.size:
        margin = max(1e-6 * np.abs(finite).max(), float(F32.tiny) * (data.itemsize < 8))
        assert stats.mean == pytest.approx((finite / finite.size).sum(), abs=margin)


def mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((4, 2), ("a", "b"), axis_types=(axis_type,) * 2, devices=devices(8))


# Each case compiles a program of its own, so the quick tier has one for each way of counting.
QUICK = ("normal", "empty", "huge", "subnormal", "nonfinite", "int32", "bool")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_counts_and_statistics_are_exact_from_numpy_and_under_jit(tmp_path, name):
    data = CASES[name]
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"h": ss.Histogram(data)})
        jax.jit(writer.write)(1, {"h": ss.Histogram(jnp.asarray(data))})
    eager, compiled = ss.Reader(tmp_path).summaries()
    check(eager, data)
    check(compiled, data)
    if name != "subnormal":  # A device's arithmetic flushes the edges between them to zero.
        np.testing.assert_array_equal(eager.read(), compiled.read())


@pytest.mark.parametrize("name", WIDE_CASES)
def test_64_bit_data_is_not_narrowed(tmp_path, name):
    data = WIDE_CASES[name]
    with ss.Writer(tmp_path) as writer:
        jax.jit(lambda step: writer.write(step, {"h": ss.Histogram(data)}))(0)
        with jax.enable_x64():
            jax.jit(writer.write)(1, {"h": ss.Histogram(jnp.asarray(data))})
    on_host, on_device = ss.Reader(tmp_path).summaries()
    check(on_host, data)
    check(on_device, data)


@pytest.mark.parametrize(
    "data", [NORMAL.astype(">f4"), NORMAL.astype(np.longdouble), NORMAL.T[::2], [1, 2, 2]]
)
def test_any_real_numpy_array_or_list_will_do(tmp_path, data):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"h": ss.Histogram(data)})
    check(ss.Reader(tmp_path).get("h", 0), np.asarray(data))


@pytest.mark.parametrize("count", [1, 31, 32, 200])
def test_the_number_of_buckets_can_be_chosen(tmp_path, count):
    data = RNG.normal(size=(3, 70_000)).astype(np.float32)
    data[1, -3:] = np.inf, np.nan, -np.inf
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"h": ss.Histogram(data, buckets=count)})
        jax.jit(writer.write)(1, {"h": ss.Histogram(data, buckets=count)})
    eager, compiled = ss.Reader(tmp_path).summaries()
    check(eager, data, count)
    check(compiled, data, count)


@pytest.mark.slow
def test_a_count_that_float32_would_round_is_exact(tmp_path):
    size = 2**24 + 3
    with ss.Writer(tmp_path) as writer:
        jax.jit(writer.write)(0, {"h": ss.Histogram(jnp.ones(size, jnp.bfloat16), buckets=2)})
    assert ss.Reader(tmp_path).get("h", 0).read().tolist() == [[1, 1, 0], [1, 1, size]]


def test_an_array_too_large_for_one_counter_is_counted_in_parts(tmp_path, monkeypatch):
    internals.set_limit(monkeypatch, "values in a histogram's counter", 100_000)
    data = RNG.normal(size=(3, 90_000, 2)).astype(np.float32)
    with ss.Writer(tmp_path) as writer:
        jax.jit(writer.write)(0, {"h": ss.Histogram(jnp.asarray(data))})
    check(ss.Reader(tmp_path).get("h", 0), data)


@pytest.mark.parametrize(
    ("axis_type", "mark"),
    [
        (AxisType.Auto, lambda x: x),
        pytest.param(AxisType.Explicit, lambda x: x, marks=pytest.mark.slow),
        pytest.param(AxisType.Explicit, ss.Sharded, marks=pytest.mark.slow),
        pytest.param(AxisType.Auto, ss.Sharded, marks=pytest.mark.slow),
    ],
)
def test_only_buckets_leave_the_devices_of_a_sharded_array(tmp_path, axis_type, mark):
    data = RNG.normal(size=(64, 1024)).astype(np.float32)
    data[40, 700] = np.nan
    with ss.Writer(tmp_path) as writer, jax.set_mesh(devices := mesh(axis_type)):
        x = jax.device_put(data, NamedSharding(devices, P("a", "b")))
        step = jax.jit(lambda step, x: writer.write(step, {"h": mark(ss.Histogram(x))}))
        program = step.lower(0, x).compile().as_text()
        step(0, x)
        writer.write(1, {"h": ss.Histogram(mark(x))})
    assert "all-reduce" in program or "all-gather" in program
    assert not re.search(r"\[(64,1024|16,1024|64,512|65536)\]", program)
    compiled, eager = ss.Reader(tmp_path).summaries()
    check(compiled, data)
    check(eager, data)


def test_a_step_that_is_not_due_counts_nothing(tmp_path):
    with ss.Writer(tmp_path) as writer:
        step = jax.jit(lambda step, x: writer.write(step, {"h": ss.Histogram(x)}, every=10))
        program = step.lower(0, NORMAL).compile().as_text()
    always = program[program.index("ENTRY") :]
    assert "conditional(" in always and "reduce" not in always


@pytest.mark.parametrize("compile", [jax.jit, lambda f: f])
def test_vmap_gives_a_histogram_for_each_element(tmp_path, compile):
    data = NORMAL[:6].copy()
    data[4, 7, 2], data[5, 0, 0] = np.inf, np.nan
    with ss.Writer(tmp_path) as writer:
        write = jax.vmap(jax.vmap(lambda x: writer.write(0, {"h": ss.Histogram(x)})))
        compile(write)(jnp.asarray(data.reshape(2, 3, 24, 5)))
    summary = ss.Reader(tmp_path).get("h", 0)
    assert summary.batch and summary.shape == (6, 30, 3)
    for table, item in zip(summary.read(), data, strict=True):
        check_table(table, item)
    check_stats(summary.stats, data)


@pytest.mark.parametrize("count", [30, pytest.param(40, marks=pytest.mark.slow)])
def test_shard_map_gives_a_histogram_for_each_device(tmp_path, count):
    data = NORMAL.copy()
    data[11, 3, 1] = data[14:, :20] = np.nan
    with ss.Writer(tmp_path) as writer:

        @jax.jit
        @jax.shard_map(mesh=mesh(), in_specs=P(("a", "b")), out_specs=None)
        def step(x):
            with pytest.raises(ValueError, match=r"'h'.*Write it outside"):
                writer.write(0, {"h": ss.Sharded(ss.Histogram(x), P(("a", "b")))})
            writer.write(0, {"h": ss.Histogram(x, buckets=count)})

        step(data)
    summary, parts = ss.Reader(tmp_path).get("h", 0), data.reshape(8, 2, 24, 5)
    for table, part in zip(summary.read(), parts, strict=True):
        check_table(table, part)
    check_stats(summary.stats, parts)


def test_a_tap_of_a_histogram_gives_a_histogram_of_the_gradient(tmp_path):
    with ss.Writer(tmp_path) as writer:

        def loss(x):
            return (writer.tap(0, "h", ss.Histogram(x), grad=True).data ** 2).sum()

        np.testing.assert_array_equal(jax.jit(jax.grad(loss))(NORMAL), 2 * NORMAL)
    reader = ss.Reader(tmp_path)
    check(reader.get("h", 0), NORMAL)
    check(reader.get("h/grad", 0), 2 * NORMAL)


@pytest.mark.parametrize("how", ["numpy", pytest.param("device", marks=pytest.mark.slow), "jit"])
def test_a_nan_in_the_data_makes_a_write_due_and_is_found(tmp_path, how):
    bad = NORMAL.copy()
    bad[9, 20, 3] = np.nan
    with ss.Writer(tmp_path) as writer:

        def step(number, x):
            writer.write(number, {"h": ss.Histogram(x)}, every=100, on_nonfinite=True)

        for number, x in enumerate([NORMAL, bad, NORMAL], 1):
            x = jax.device_put(x, NamedSharding(mesh(), P("a"))) if how == "device" else x
            (jax.jit(step) if how == "jit" else step)(number, x)
    reader = ss.Reader(tmp_path)
    assert reader.steps().tolist() == [2]
    check(*reader.first_nonfinite(), bad)
    assert "9, 20, 3" in command.run("nans", tmp_path).out


def test_the_csv_holds_every_digit(tmp_path):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"h": ss.Histogram(NORMAL)})
    summary = ss.Reader(tmp_path).get("h", 0)
    header, *rows = csv.reader(io.StringIO(summary.encoded().decode()))
    assert summary.extension() == ".csv" and header == ["left", "right", "count"]
    np.testing.assert_array_equal(np.array(rows, float), summary.read())
