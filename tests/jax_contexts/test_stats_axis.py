"""`stats_axis` gives a row of statistics for each index of an axis of the stored array."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import summarystore as ss
from support import command, ways
from support.ways import as_outputs, jit

ALONE = {"every": None, "stats_every": 1}
X = np.random.default_rng(0).normal(size=(4, 2, 6)).astype(np.float32).round(1)


def along(array, axis, before=()):
    """The rows that an array should get: each one's `at`, and what it covers."""
    return [((*before, i), part) for i, part in enumerate(np.moveaxis(array, axis, 0))]


def assert_rows(reader, tag, wanted):
    rows = reader.statistics(tag)
    assert [tuple(at) for at in rows["at"].tolist()] == [at for at, _ in wanted]
    found = np.transpose([rows[name] for name in ("min", "max", "mean", "rms", "zero_fraction")])
    parts = [np.asarray(part, float) for _, part in wanted]
    true = [[x.min(), x.max(), x.mean(), np.sqrt(np.mean(x * x)), np.mean(x == 0)] for x in parts]
    np.testing.assert_allclose(found, true, atol=1e-5)


@ways.compiled_and_eager
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_each_index_gets_a_row_and_the_array_is_stored_whole(writer, read, outer, axis):
    def f(x):
        values = {"x": x, "host": X, "buckets": ss.Histogram(x), "signs": x > 0, "sum": x.sum()}
        writer.write(0, values, at=7, stats_every=1, stats_axis=axis)

    outer(f)(jnp.asarray(X))

    reader = read()
    for tag in ("x", "host", "buckets"):
        assert_rows(reader, tag, along(X, axis, (7,)))
    assert_rows(reader, "signs", along(X > 0, axis, (7,)))
    assert_rows(reader, "sum", [((7,), X.sum())])
    assert reader.get("x", 0).at == (7,)
    np.testing.assert_array_equal(reader.get("x", 0).read(), X)


@ways.compiled_and_eager
def test_an_array_without_the_axis_or_without_any_index_gets_one_row(writer, read, outer):
    f = outer(lambda x: writer.write(0, {"flat": x[0, 0], "none": x[:, :0]}, stats_axis=1, **ALONE))
    f(jnp.asarray(X))

    assert_rows(read(), "flat", [((), X[0, 0])])
    assert read().statistics("none")["at"].tolist() == [[]]


def test_the_index_follows_the_layer_of_a_scan_forwards_and_backwards(writer, read):
    def layer(x, number):
        at = None if as_outputs() else number
        return 2 * writer.tap(0, "x", x, at=at, stats_axis=1, grad=True, **ALONE), None

    jit(jax.grad(lambda x: (lax.scan(layer, x, jnp.arange(2))[0] * X).sum()))(X)

    assert_rows(read(), "x", along(X, 1, (0,)) + along(2 * X, 1, (1,)))
    assert_rows(read(), "x/grad", along(2 * X, 1, (1,)) + along(4 * X, 1, (0,)))


@ways.compiled_and_eager
@pytest.mark.parametrize("mapped_step", [None, 0], ids=["one-step", "step-of-each-seed"])
def test_mapped_axes_come_first(writer, read, outer, mapped_step):
    def f(step, x):
        for axis in range(3):
            writer.write(step, {f"x{axis}": x}, stats_every=1, stats_axis=axis)

    steps = 0 if mapped_step is None else jnp.zeros(2, int)
    outer(jax.vmap(jax.vmap(f, (mapped_step, 0)), (None, 0)))(steps, jnp.asarray(X))

    reader = read()
    for axis in range(3):
        np.testing.assert_array_equal(reader.get(f"x{axis}", 0).read(), X)
        assert_rows(reader, f"x{axis}", along(X, axis))


def test_a_lane_keeps_its_number_when_others_are_left_out(writer, read):
    def f(x, chosen):
        writer.write(0, {"lanes": x}, when=chosen, stats_axis=0, **ALONE)
        writer.write(0, {"inner": x}, when=chosen, stats_axis=1, **ALONE)

    jit(jax.vmap(f))(X, np.array([False, True, False, True]))

    assert_rows(read(), "lanes", [((1,), X[1]), ((3,), X[3])])
    assert_rows(read(), "inner", along(X[1::2], 1))


@ways.compiled_and_eager
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_axis_gives_the_rows_of_the_global_array(writer, read, mesh, outer, axis_type):
    mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(axis_type,) * 2)

    def f(step, x):
        writer.write(step, {"x": x, "sum": x.sum()}, every=None, stats_every=2, stats_axis=0)

    outer(f)(jnp.int32(2), jax.device_put(X, NamedSharding(mesh, P("data", "model"))))

    assert_rows(read(), "x", along(X, 0))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_in_a_shard_map_the_axes_are_those_of_what_is_stored(writer, read, mesh, axis):
    spec = P("data", None, "model")

    def body(x):
        values = {"global": ss.Sharded(x, spec), "by_device": x[0]}
        writer.write(0, values, stats_every=1, stats_axis=axis)

    jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=None))(X)

    reader = read()
    assert_rows(reader, "global", along(X, axis))
    assert_rows(reader, "by_device", along(reader.get("by_device", 0).read(), axis))


def test_capture_names_the_examples_that_hold_the_first_nan(writer, read):
    def model(x):
        return ss.tap("root", jnp.sqrt(x))

    x = np.abs(X) * np.array([1, -1, 1, -1], np.float32)[:, None, None]
    jit(lambda x: writer.capture(0, model, stats_axis=0, **ALONE)(x))(x)

    assert [(row.tag, row.at) for row in read().first_nonfinite()] == [
        ("act/root", (1,)),
        ("act/root", (3,)),
    ]


@ways.once
def test_the_rows_survive_a_repair_and_a_second_copy_of_the_file(tmp_path):
    with ss.Writer(tmp_path / "a") as writer:
        writer.write(0, {"x": X}, stats_every=1, stats_axis=0)
    with ss.Writer(tmp_path / "a") as writer:
        writer.write(1, {"x": X}, stats_axis=0, **ALONE)
    command.run("repair", tmp_path / "a", tmp_path / "repaired")
    for path in list((tmp_path / "a").iterdir()):
        shutil.copy(path, f"{path}.copy")

    for log in ("a", "repaired"):
        assert_rows(ss.Reader(tmp_path / log), "x", along(X, 0) * 2)


@ways.once
def test_diff_compares_both_the_array_and_its_rows(tmp_path):
    changed = X.copy()
    changed[2, 1, 3] = 50
    for run, x in {"a": X, "b": changed}.items():
        with ss.Writer(tmp_path / run) as writer:
            writer.write(0, {"x": x}, stats_every=1, stats_axis=0)
            writer.write(0, {"after": x[2]})

    found = ss.diff(tmp_path / "a", tmp_path / "b")

    assert {(each.tag, each.at, each.index) for each in found} == {
        ("x", (), (2, 1, 3)),
        ("x", (2,), None),
        ("after", (), (1, 3)),
    }


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stats_axis": 0}, ValueError, "Pass `stats_every` too"),
        ({"stats_axis": (0, 1), "stats_every": 1}, TypeError, "Pass one axis"),
        ({"stats_axis": True, "stats_every": 1}, TypeError, "Pass one axis"),
    ],
)
@ways.once
def test_a_wrong_axis_raises_at_once(writer, options, error, message):
    with pytest.raises(error, match=f"'x'.*{message}"):
        writer.write(0, {"x": 1.0}, **options)
    with pytest.raises(error, match=message):
        writer.capture(0, jnp.sin, **options)
