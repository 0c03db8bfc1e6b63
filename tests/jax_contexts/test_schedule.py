"""`every`, `when` and `on_nonfinite` mean the same on the host, on a device and under jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

import summarystore as ss
from support import ways
from support.ways import as_outputs, jit

everywhere = ways.cases("where", both={"jit": "jit"}, once={"numpy": "numpy", "device": "device"})


@pytest.fixture
def run(where, mesh):
    """Turns a function of arrays into one that runs on numpy, on devices or under jit."""
    replicated = NamedSharding(mesh, PartitionSpec())
    return {
        "numpy": lambda f: lambda *args: f(*map(np.asarray, args)),
        "device": lambda f: lambda *args: f(*jax.device_put(args, replicated)),
        "jit": jit,
    }[where]


@everywhere
def test_every_and_when_must_both_hold(writer, read, run):
    f = run(lambda step: writer.write(step, {"x": step * 1.0}, every=3, when=step != 6))
    for step in range(-3, 10):
        f(step)

    assert read().steps().tolist() == [-3, 0, 3, 9]


@everywhere
def test_a_nonfinite_leaf_makes_the_whole_write_due(writer, read, run):
    def f(step, x):
        values = {"x": x, "clean": jnp.arange(2), "note": "hi"}
        writer.write(step, values, every=10, when=step != 1, on_nonfinite=True)

    f, bad = run(f), {1: np.nan, 2: np.nan, 3: np.inf, 4: -np.inf}
    for step in range(11):
        f(step, np.array([1.0, bad.get(step, 2.0)]))

    for tag in ("x", "clean", "note"):
        assert read().steps(tag).tolist() == [0, 2, 3, 4, 10]


@everywhere
def test_each_call_site_keeps_max_nonfinite_extra_steps(tmp_path, run):
    def f(step):
        first, second = (jnp.where(step >= start, jnp.nan, jnp.ones(2)) for start in (1, 6))
        writer.write(step, {"x": first}, every=4, on_nonfinite=True)
        writer.write(step, {"x": second + 0}, every=100, on_nonfinite=True)

    with ss.Writer(tmp_path, max_nonfinite=2) as writer:
        f = run(f)
        for step in range(1, 10):
            f(step)

    assert [s.step for s in ss.Reader(tmp_path).summaries()] == [1, 2, 4, 6, 7, 8]


def test_max_nonfinite_counts_steps_and_not_loop_iterations(tmp_path):
    @jit
    def f(step, x):
        lax.map(lambda x: writer.write(step, {"x": x}, every=100, on_nonfinite=True), x)

    with ss.Writer(tmp_path, max_nonfinite=2) as writer:
        for step in range(1, 6):
            f(step, jnp.full(4, jnp.nan))

    assert [s.step for s in ss.Reader(tmp_path).summaries()] == [1] * 4 + [2] * 4


def test_a_nan_in_one_lane_keeps_the_stack_or_its_own_step(writer, stored):
    def f(step, x):
        writer.write(1, {"stack": x}, every=100, on_nonfinite=True)
        writer.write(step, {"each": x}, every=100, on_nonfinite=True)

    jit(jax.vmap(f))(jnp.array([1, 2, 3]), jnp.array([0, jnp.inf, 0]))

    assert stored("stack") == [(1, [0, np.inf, 0])]
    assert stored("each") == [(2, np.inf)]


def test_a_nonfinite_constant_counts_under_jit(writer, stored):
    jit(lambda step: writer.write(step, {"x": np.inf}, every=9, on_nonfinite=True))(1)

    assert stored("x") == [(1, np.inf)]


def test_no_array_leaves_the_device_at_a_step_that_is_not_kept(tmp_path, monkeypatch):
    """Watches the two doors to the host: a callback's arguments, and numpy's view of an array."""
    crossed, emit, asarray = [], mlir.emit_python_callback, np.asarray

    def emit_watched(context, callback, *args, **kwargs):
        def watched(*arrays):
            crossed.append(sum(array.nbytes for array in arrays))
            return callback(*arrays)

        return emit(context, watched, *args, **kwargs)

    def asarray_watched(array, *args, **kwargs):
        # The few bytes that say whether a step is kept must reach the host at every step.
        if isinstance(array, jax.Array) and array.nbytes >= 100:
            crossed.append(array.nbytes)
        return asarray(array, *args, **kwargs)

    monkeypatch.setattr(mlir, "emit_python_callback", emit_watched)
    monkeypatch.setattr(np, "asarray", asarray_watched)
    with ss.Writer(tmp_path, max_nonfinite=0) as writer:
        f = jit(jax.vmap(lambda s, x: writer.write(s, {"x": x}, every=9, on_nonfinite=True)))
        f(jnp.array([1, 2]), jnp.ones((2, 1000)))
        writer.flush()
        assert crossed == []
        f(jnp.array([1, 2]), jnp.full((2, 1000), jnp.nan))
        writer.flush()
        assert sum(crossed) < 100
        assert crossed or as_outputs(), "A callback asks the host whether to keep the step."
        f(jnp.array([9, 9]), jnp.ones((2, 1000)))
        writer.flush()
        assert sum(crossed) >= 8000


@pytest.mark.parametrize(
    ("step", "every", "due"),
    [
        (np.int8(100), 1000, False),
        (np.uint8(200), 100, True),
        (np.int32(0), 2**40, True),
        (np.int32(5), 2**40, False),
        (np.uint32(2**32 - 2), 2, True),
    ],
)
def test_every_need_not_fit_the_type_of_the_step(writer, read, step, every, due):
    jit(lambda step: writer.write(step, {"x": 1}, every=every))(step)

    assert read().steps().tolist() == [step] * due


def test_every_can_be_traced(writer, read):
    for step in (4, 5, 3 * 2**40, 3 * 2**40 + 1):
        jit(lambda every, step=step: writer.write(step, {"x": 1}, every=every))(3)
    for step in range(7, 10):
        jit(writer.write)(step, {"x": 1}, every=3, when=True, on_nonfinite=False)

    assert read().steps().tolist() == [9, 3 * 2**40]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w, x: w.write(x.sum() / 2, {"x": x}), TypeError, "step for 'x'"),
        (lambda w, x: w.write(x.astype(int), {"x": x}), TypeError, "step for 'x'"),
        (lambda w, x: w.write(0, {"x": x}, every=0), ValueError, "`every` for 'x' is 0"),
        (lambda w, x: w.write(0, {"x": 1.0}, every=1.0), TypeError, "`every` for 'x'"),
        (lambda w, x: w.write(0, {"x": x}, when=x > 0), TypeError, "`when` for 'x'.*one bool"),
        (lambda w, x: w.write(0, {"x": x}, when=lambda: 1), TypeError, "`when` for 'x'"),
        (lambda w, x: w.write(0, {"x": x}, on_nonfinite="y"), TypeError, "`on_nonfinite` for 'x'"),
        (lambda w, x: w.write(1, {"x": ss.Image(x)}, every=2), ValueError, "Image 'x' has shape"),
        (lambda w, x: w.write(0, {"a/b": x, "a": {"b": x}}), ValueError, "tag 'a/b'"),
        (lambda w, x: w.write(0, {"x": ss.Sharded(object())}), TypeError, "'x' is of type object"),
    ],
)
@everywhere
def test_a_wrong_call_raises_at_once(writer, run, call, error, message):
    with pytest.raises(error, match=message):
        run(lambda x: call(writer, x))(np.ones(3, np.float32))


def test_names_need_ids_under_a_trace(writer):
    with pytest.raises(ValueError, match="'x' has names but no ids"):
        jit(lambda x: writer.write(0, {"x": ss.Image(x, names=["a"])}))(np.ones((1, 2, 2, 3)))
