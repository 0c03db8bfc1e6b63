"""`ss.tap` in plain functions, and what `capture` does whatever the model."""

import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import summarystore as ss
from support.ways import devices

X = np.array([1.0, 2.0, 3.0], np.float32)


def square(x):
    return ss.tap("square", x * x)


def two_taps(x):
    return ss.tap("block/mlp", ss.tap("block/attention", x + 1) * 2)


def test_without_a_capture_a_tap_is_nothing():
    assert ss.tap("x", X) is X
    assert str(jax.make_jaxpr(square)(X)) == str(jax.make_jaxpr(lambda x: x * x)(X))


def test_tapping_imports_no_library():
    code = "import sys, summarystore as ss; ss.tap('x', 1); print({'jax', 'flax'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_tap_is_recorded_with_its_gradient(writer, recorded, compile):
    def loss(step, x):
        return 3 * writer.capture(step, square, prefix="f", grad=True)(x).sum()

    assert_array_equal(compile(jax.grad(loss, 1))(7, X), 6 * X)
    assert_array_equal(recorded()["f/square"], [X * X])
    assert_array_equal(recorded()["f/square/grad"], [[3, 3, 3]])


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_an_earlier_trace_hides_no_tap_and_a_later_call_records_none(writer, recorded, wrap):
    inner = wrap(square)
    inner(X)
    for step in range(2):
        writer.capture(step, inner)(X + step)
        inner(X)
    assert_array_equal(recorded()["act/square"], [X**2, (X + 1) ** 2])
    assert "summarystore" not in str(jax.make_jaxpr(inner)(X))


def test_a_step_with_a_capture_is_traced_once(writer):
    traces = []

    @jax.jit
    def step(number, x):
        traces.append(number)
        return writer.capture(number, jax.jit(square))(x)

    for number in range(3):
        step(number, X)
    assert len(traces) == 1


@jax.custom_vjp
def reversing(x):
    return square(x)


reversing.defvjp(lambda x: (reversing(x), None), lambda _, g: (-g,))


def on_devices(x):
    mesh = jax.sharding.Mesh(devices(3), ("data",))
    return jax.shard_map(square, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))(x)


NESTINGS = {
    "scan": (lambda x: lax.scan(lambda c, y: (square(c), c * y), x, x[:2])[0], [X**2, X**4]),
    "reverse scan": (
        lambda x: lax.scan(lambda c, y: (c, square(y)), 0, x, reverse=True)[1],
        [9, 4, 1],
    ),
    "cond": (lambda x: lax.cond(x[0] > 0, square, lambda x: square(2 * x), x), [X**2]),
    "remat": (jax.checkpoint(lambda x: jnp.sin(square(x))), [X**2]),
    "vmap": (lambda x: jax.vmap(square, 1)(jnp.stack([x, 2 * x])), [np.c_[X**2, 4 * X**2]]),
    "grad of remat": (jax.grad(jax.checkpoint(lambda x: jnp.sin(square(x)).sum())), [X**2]),
    "custom_vjp": (reversing, [X**2]),
    "shard_map": (on_devices, [X[:, None] ** 2]),
    "unused": (jax.jit(lambda x: (square(x), x)[1]), [X**2]),
}


@pytest.mark.parametrize("name", NESTINGS)
def test_taps_inside_a_transformation_change_no_result(writer, recorded, name):
    function, expected = NESTINGS[name]

    def both(function):
        return jax.value_and_grad(lambda x: function(x).sum())

    found = ss.jit(lambda x: both(writer.capture(0, function))(x))(X)
    for ours, plain in zip(found, jax.jit(both(function))(X), strict=True):
        assert_allclose(ours, plain, rtol=1e-6)
    assert_array_equal(recorded()["act/square"], expected)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, jax.vmap])
def test_a_gradient_that_the_captured_function_takes_is_recorded(writer, recorded, compile, wrap):
    def layer(x):
        return jnp.sin(ss.tap("both", {"count": jnp.int32(1), "square": square(x)})["square"])

    def loss(x):
        return lax.scan(lambda x, _: (wrap(layer)(x), None), x, length=2)[0].sum()

    found = compile(lambda x: writer.capture(0, jax.grad(loss), grad=True)(x))(X)
    assert_allclose(found, jax.grad(loss)(X), rtol=1e-5)
    values = recorded()
    assert_allclose(values["act/square"], [X**2, np.sin(X**2) ** 2], rtol=1e-5)
    expected = [np.cos(np.sin(X**2) ** 2), found / (2 * X)]
    assert_allclose(values["act/square/grad"], expected, rtol=1e-5)
    assert_allclose(values["act/both/grad/square"], expected, rtol=1e-5)


def test_each_turn_of_a_while_loop_is_recorded(writer, recorded):
    def grow(x):
        return lax.while_loop(lambda c: c < 100 * x, lambda c: square(c) + x, x)

    assert writer.capture(0, grow)(2.0) == 1446
    assert recorded()["act/square"] == [4, 36, 1444]


def test_a_wrapper_under_vmap_is_a_batch(writer, tmp_path, compile):
    def show(x):
        return ss.tap("seen", ss.Image(x, fields={"mean": x.mean()})).data

    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    assert_array_equal(compile(lambda x: writer.capture(0, jax.vmap(show))(x))(images), images)
    writer.flush()
    summary = ss.Reader(tmp_path).get("act/seen", 0)
    assert (summary.kind, summary.count) == ("image", 2)
    assert_array_equal(summary.read(), images)


def test_host_values_pass_through_at_full_width(writer, recorded):
    def function(x, *, name):
        return ss.tap("wide", x + 2**40), name

    wide, name = writer.capture(0, function)(np.arange(2), name="kept")
    assert (wide.tolist(), name) == ([2**40, 2**40 + 1], "kept")
    assert_array_equal(recorded()["act/wide"], [wide])


def test_another_thread_is_not_captured(writer, recorded):
    def function(x):
        thread = threading.Thread(target=ss.tap, args=("elsewhere", X))
        thread.start()
        thread.join()
        return square(x)

    writer.capture(0, function)(X)
    assert list(recorded()) == ["act/square"]


@pytest.mark.parametrize(
    ("globs", "tags"),
    [
        ({"include": "*/mlp"}, ["act/block/mlp"]),
        ({"exclude": ["*mlp"]}, ["act/block/attention"]),
        ({"include": ["*/mlp", "block/att*"]}, ["act/block/attention", "act/block/mlp"]),
    ],
)
def test_globs_choose_paths(writer, recorded, globs, tags):
    assert_array_equal(writer.capture(0, two_taps, **globs)(X), 2 * X + 2)
    assert list(recorded()) == tags


@pytest.mark.parametrize(
    "globs", [{"include": "mlp"}, {"include": ["*", "mpl"]}, {"exclude": "head"}, {"exclude": "*"}]
)
def test_a_glob_that_matches_nothing_lists_the_paths(writer, recorded, globs):
    with pytest.raises(ValueError, match=r"paths are: block/attention, block/mlp\."):
        writer.capture(0, two_taps, **globs)(X)
    assert recorded() == {}


def test_wrong_calls_name_their_remedy(writer):
    with pytest.raises(ValueError, match=r"no paths.*ss\.tap"):
        writer.capture(0, jnp.sin)(X)
    with pytest.raises(TypeError, match=r"model of type dict"):
        writer.capture(0, {"params": X})
    with pytest.raises(TypeError, match=r"include=3"):
        writer.capture(0, square, include=3)
    with pytest.raises(TypeError, match=r"tap\('name', x\)"):
        ss.tap(X, "swapped")


def test_a_model_that_raises_leaves_no_capture_behind(writer):
    with pytest.raises(ZeroDivisionError):
        writer.capture(0, lambda: 1 / 0)()
    assert ss.tap("x", X) is X
