"""What `summarystore.jit` makes of a step that the device computes, or that a loop counts."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import summarystore as ss


@pytest.fixture
def way():
    """These tests say for themselves how they compile."""


@pytest.fixture
def placed(read):
    return lambda tag: [(s.step, s.at) for s in read().summaries(tag=tag)]


COMPUTED = {
    "plus one": lambda write, step: write(step + 1),
    "scanned": lambda write, step: lax.map(write, step[None]),
    "in a while_loop": lambda write, step: lax.while_loop(
        lambda i: i < 1, lambda i: (write(step), i + 1)[1], 0
    ),
}


@pytest.mark.parametrize("use", COMPUTED.values(), ids=COMPUTED)
def test_a_step_from_an_argument_that_jax_would_narrow_is_refused(writer, read, use):
    @ss.jit
    def f(inputs):
        use(lambda step: writer.write(step, {"x": inputs["hash"] * 0}), inputs["step"])

    with pytest.raises(OverflowError, match=r"step of 'x'.*5000000000.*unchanged"):
        f({"step": np.int64(5_000_000_000), "hash": np.int64(0)})
    f({"step": np.int64(7), "hash": np.int64(0)})
    with jax.enable_x64(True):
        f({"step": np.int64(5_000_000_000), "hash": np.int64(0)})

    assert np.diff(read().steps()).tolist() == [5_000_000_000 - 7]


@pytest.mark.parametrize("static", [{"static_argnums": 0}, {"static_argnames": "tag"}])
def test_a_program_compiled_ahead_of_time_refuses_a_wide_step(writer, placed, static):
    f = ss.jit(lambda tag, step, x: writer.write(step, {tag: x * 0}), **static)
    compiled = f.lower("x", np.int64(0), np.int64(0)).compile()

    with pytest.raises(OverflowError, match=r"step of 'x'.*without lower"):
        compiled(np.int64(2**33), np.int64(0))
    compiled(np.int64(7), np.int64(2**33))

    assert placed("x") == [(7, ())]


def test_a_wide_argument_that_is_no_step_passes_as_in_jax(writer, placed):
    ss.jit(lambda step, ids: writer.write(step + 1, {"x": ids % 2}))(3, np.array([2**40]))

    assert placed("x") == [(4, ())]


def layers(writer, step, x):
    def layer(x, _):
        return writer.tap(step, "h", x + 1, stats_every=1, grad=True), None

    return lax.scan(layer, x, length=2)[0]


TRAINING = {
    "one step": (1, lambda f, x: lax.scan(lambda x, i: (f(i, x), None), x, jnp.arange(1))[0]),
    "short": (3, lambda f, x: lax.fori_loop(0, 3, f, x)),
    "long": (101, lambda f, x: lax.fori_loop(0, 101, f, x)),
    "epochs": (
        120,
        lambda f, x: lax.fori_loop(0, 3, lambda e, x: lax.fori_loop(0, 40, f_at(f, e), x), x),
    ),
    "while": (3, lambda f, x: lax.fori_loop(0, jnp.int32(3) + x.astype(int), f, x)),
}


def f_at(f, epoch):
    return lambda i, x: f(40 * epoch + i, x)


@pytest.mark.parametrize(("count", "loop"), TRAINING.values(), ids=TRAINING)
def test_the_loop_of_steps_adds_nothing_to_at_and_layers_do(writer, read, placed, count, loop):
    def train_step(step, x):
        writer.write(step, {"loss": x})
        return x + jax.grad(lambda x: layers(writer, step, x))(x)

    assert ss.jit(lambda x: loop(train_step, x))(0.0) == count

    assert placed("loss") == [(step, ()) for step in range(count)]
    assert placed("h") == [(step, (i,)) for step in range(count) for i in (0, 1)]
    assert placed("h/grad") == [(step, (i,)) for step in range(count) for i in (1, 0)]
    assert read().statistics("h")["at"].tolist() == [[0], [1]] * count


def test_layers_that_hand_the_step_on_are_still_layers(writer, placed):
    def layer(step, _):
        writer.write(step, {"h": 1.0})
        return jax.jit(lambda step: step + 0)(step), None

    ss.jit(lambda step: lax.scan(layer, step, length=2))(5)

    assert placed("h") == [(5, (0,)), (5, (1,))]


def test_a_scan_of_steps_around_collect_is_no_layer(writer, placed):
    step = ss.collect(lambda x, i: writer.tap(i, "x", x))
    jax.jit(lambda: lax.scan(step, 0.0, jnp.arange(2)))()[1].store()

    assert placed("x") == [(0, ()), (1, ())]


@pytest.mark.parametrize(("length", "reserved"), [(100, 100), (101, 0)])
def test_a_long_loop_of_steps_reserves_nothing(writer, placed, caplog, length, reserved):
    def train_step(step, x):
        return writer.tap(step, "x", x, every=100) + 1

    x = jnp.zeros(1000)
    compiled = ss.jit(lambda x: lax.fori_loop(0, length, train_step, x)).lower(x).compile()
    compiled(x)

    assert compiled.memory_analysis().output_size_in_bytes // x.nbytes == 1 + reserved
    assert (placed("x")[0], caplog.messages) == ((0, ()), [])


def test_writes_with_one_schedule_share_a_branch(writer, read):
    def f(step, x):
        for layer in range(4):
            x = writer.tap(step, f"h{layer}", x + 1, every=None, stats_every=2)
            writer.write(step, {f"other{layer}": x}, every=None, stats_every=3)
            writer.write(step, {f"buckets{layer}": ss.Histogram(x)}, every=2)

    lowered = ss.jit(f).lower(jnp.int32(0), jnp.zeros(8))
    compiled = lowered.compile()
    for step in range(1, 5):
        compiled(jnp.int32(step), jnp.full(8, step, jnp.float32))

    assert compiled.as_text().count(" conditional(") == 2
    assert read().statistics("h3")["max"].tolist() == [6, 8]
    assert read().statistics("other1")["max"].tolist() == [5]
    assert read().steps("buckets2").tolist() == [2, 4]


def test_an_nnx_step_that_would_never_train_is_refused(writer, stored):
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.125), wrt=nnx.Param)
    gradient = nnx.value_and_grad(lambda model: (model(jnp.ones(2)) ** 2).sum())

    def train_step(step, model, optimizer):
        loss, grads = gradient(model)
        optimizer.update(model, grads)
        writer.write(step, {"loss": loss})
        return model, optimizer

    with pytest.raises(TypeError, match=r"never train.*nnx\.jit\(summarystore.collect"):
        ss.jit(lambda *args: (train_step(*args), None)[1])(0, model, optimizer)
    first, _ = ss.jit(gradient)(model)  # Only reading the model is fine.
    for step in range(2):
        model, optimizer = ss.jit(train_step)(step, model, optimizer)

    np.testing.assert_allclose([x for _, x in stored("loss")], [first, first / 16], 1e-4)


@pytest.mark.parametrize("outer", [jax.jit, nnx.jit, lambda f: f], ids=["jit", "nnx", "eager"])
def test_collected_writes_that_are_dropped_are_an_error(writer, stored, outer):
    f = outer(ss.collect(lambda step: writer.write(step, {"x": 1.0})))
    f(jnp.int32(0))[1].store()
    jax.device_get(f(jnp.int32(1)))[1].store()
    f(jnp.int32(2))[1].discard()
    gc.collect()
    writer.flush()

    f(jnp.int32(3))
    gc.collect()
    with pytest.raises(ss.SummaryStoreError, match=r"never stored: 'x'.*pending\.store\(\)"):
        writer.flush()
    assert stored("x") == [(0, 1), (1, 1)]


@pytest.mark.parametrize("step_of", [int, jnp.int32], ids=["host step", "device step"])
def test_devices_combine_the_statistics_of_layers_after_the_loop(writer, read, mesh, step_of):
    scales = np.ones((5, 8, 1), np.float32)
    scales[1, :4], scales[2, 3], scales[3], scales[4, :7] = 2.0**31, 1e30, 1e-30, np.nan
    rng = np.random.default_rng(0)
    floats = rng.normal(size=(5, 8, 6)).astype(np.float32) * scales
    floats[0, 0, :2] = 0, np.inf
    arrays = {"float": floats, "int": rng.integers(-99, 99, (5, 8, 6), np.int32)}
    sharded = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P(None, "data")))
    options = {"every": None, "stats_every": 2}

    f = ss.jit(lambda step, xs: lax.map(lambda x: writer.write(step, {"got": x}, **options), xs))
    f(step_of(2), sharded)
    for layer in range(5):
        writer.write(2, {"want": jax.tree.map(lambda x, i=layer: x[i], arrays)}, **options)

    in_loops = f.lower(step_of(2), sharded).compile().as_text().partition("\nENTRY")[0]
    assert " all-reduce(" not in in_loops and " all-gather(" not in in_loops
    for tag in arrays:
        got, want = (read().statistics(f"{side}/{tag}") for side in ("got", "want"))
        for name in ("min", "max", "mean", "rms", "zero_fraction", "nan_count", "inf_count"):
            np.testing.assert_allclose(got[name], want[name], rtol=1e-4, err_msg=name)
