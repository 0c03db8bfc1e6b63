"""`keep` stores the arrays at the steps where a flag is true, besides those of the schedule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import summarystore as ss
from support import ways
from support.ways import as_outputs, jit

everywhere = ways.cases("where", both={"jit": "jit"}, once={"numpy": "numpy", "device": "device"})


@pytest.fixture
def run(where, mesh):
    """Turns a function of arrays into one that runs on numpy, on devices or under jit."""
    return {
        "numpy": lambda f: lambda *args: f(*map(np.asarray, args)),
        "device": lambda f: (
            lambda *args: f(*jax.device_put(args, jax.NamedSharding(mesh, jax.P())))
        ),
        "jit": jit,
    }[where]


@everywhere
def test_kept_steps_come_beside_the_schedule_and_need_when(writer, stored, read, run):
    def f(step, x, is_bad):
        options = {"every": 5, "stats_every": 4, "when": step != 8}
        writer.write(step, {"x": x, "note": "hi"}, keep=is_bad, **options)

    f = run(f)
    for step in range(1, 10):
        f(step, 10 * step, step in (2, 5, 8))

    assert (stored("x"), stored("note")) == ([(2, 20), (5, 50)], [(2, "hi"), (5, "hi")])
    assert read().statistics("x")["step"].tolist() == [2, 4, 5]  # Stored arrays have them too.


@everywhere
def test_keep_and_on_nonfinite_share_max_nonfinite(tmp_path, run):
    with ss.Writer(tmp_path, max_nonfinite=2) as writer:
        f = run(lambda i, x: writer.write(i, {"x": x}, every=None, keep=x > 9, on_nonfinite="nan"))
        for step, x in enumerate([1.0, 10.0, np.nan, 10.0, np.nan]):
            f(step, x)

    assert ss.Reader(tmp_path).steps("x").tolist() == [1, 2]


@pytest.mark.parametrize("donated", [(), (1, 2)], ids=["not donated", "donated"])
def test_a_failing_step_keeps_what_it_was_given(writer, read, donated):
    def train_step(step, params, batch):
        loss = jnp.log(batch).sum() * params["w"].sum()
        writer.write(step, {"inputs": (params, batch)}, every=None, keep=~jnp.isfinite(loss))
        return {"w": params["w"] + 1}, batch + 1

    f, params = jit(train_step, donate_argnums=donated), {"w": jnp.ones(2)}
    for step in range(4):
        params, _ = f(step, params, jnp.array([1.0, -1.0 if step == 2 else 1.0]))

    found = {(s.tag, s.step): s.read().tolist() for s in read().summaries()}
    assert found == {("inputs/0/w", 2): [3, 3], ("inputs/1", 2): [1, -1]}


@ways.once
def test_an_eager_write_keeps_arrays_that_go_afterwards_and_refuses_donated_ones(writer, stored):
    @jax.jit
    def slow_flag(x):
        square = lax.fori_loop(0, 20, lambda _, y: jnp.cos(y @ y), jnp.full((256, 256), x[0]))
        return square[0, 0] < 2

    x = jnp.zeros(2)
    writer.write(1, {"x": x}, every=None, keep=slow_flag(x))
    x.delete()

    assert stored("x") == [(1, [0, 0])]
    with pytest.raises(ValueError, match="donated"):
        writer.write(2, {"x": x}, every=None, keep=jnp.array(False).block_until_ready())


def test_a_capture_keeps_every_layer_and_gradient_of_a_step(writer, read):
    def model(x):
        return lax.scan(lambda x, _: (ss.tap("h", 2 * x), None), x, length=2)[0]

    def f(step, x):
        return jax.grad(writer.capture(step, model, every=None, keep=x > 5, grad=True))(x)

    f = jit(f)
    for step, x in enumerate([1.0, 6.0, 1.0]):
        f(step, x)

    found = [(s.tag, s.step, s.read()) for s in read().summaries()]
    assert sorted(found) == [
        *[("act/h", 1, x) for x in (12, 24)],
        *[("act/h/grad", 1, x) for x in (1, 2)],
    ]


def test_one_lane_or_device_keeps_the_whole_stack(writer, stored, mesh):
    def f(tag):
        return lambda step, x: writer.write(step, {tag: x.sum()}, every=None, keep=x.sum() > 5)

    def both(step, x):
        jax.vmap(f("lanes"), (None, 0))(step, x)
        specs = {"in_specs": (jax.P(), jax.P(("data", "model"))), "out_specs": None}
        jax.shard_map(f("devices"), mesh=mesh, **specs)(step, x)

    both = jit(both)
    both(0, jnp.arange(8) % 5)
    both(1, jnp.arange(8))

    assert stored("lanes") == stored("devices") == [(1, list(range(8)))]


def test_only_the_flag_leaves_the_device_at_a_step_that_is_not_kept(writer, read, monkeypatch):
    crossed, asarray = [], np.asarray

    def watched(array, *args, **kwargs):
        if isinstance(array, jax.Array):
            crossed.append(array.nbytes)
        return asarray(array, *args, **kwargs)

    f = jit(lambda w, step, x: w.write(step, {"x": x}, every=None, keep=x[0] > 0))
    zeros, ones = jnp.zeros(1000), jnp.ones(1000)
    f(writer, 0, zeros)
    writer.flush()
    monkeypatch.setattr(np, "asarray", watched)
    f(writer, 1, zeros)
    writer.flush()
    assert crossed == [1] * as_outputs()
    f(writer, 2, ones)

    assert read().steps().tolist() == [2]


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (lambda x: x.sum(), r"dtype float32 and shape \(\)"),
        (lambda x: (x > 0).sum(), "dtype int"),
        (lambda x: x > 0, r"dtype bool and shape \(3,\)"),
        (lambda x: 3, "is 3"),
        (lambda x: "nan", "is 'nan'"),
    ],
)
@everywhere
def test_a_keep_that_is_not_one_bool_is_refused(writer, run, keep, message):
    with pytest.raises(TypeError, match=f"`keep` for 'x'.*{message}.*Pass one bool"):
        run(lambda x: writer.write(0, {"x": 1.0}, keep=keep(x)))(np.ones(3, np.float32))


TOKENS = np.random.default_rng(0).integers(100, 9000, 120).cumsum().tolist()


@everywhere
def test_a_lasting_failure_is_bounded_when_steps_count_tokens_unevenly(tmp_path, run, where):
    with ss.Writer(tmp_path) as writer:
        f = run(lambda step, is_bad: writer.write(step, {"x": step}, every=None, keep=is_bad))
        for number, step in enumerate(TOKENS):
            f(step, number >= 10)

    # A callback, and a `keep` that is False on the host, leave the good steps uncounted.
    is_counted = where == "device" or (where == "jit" and as_outputs())
    assert ss.Reader(tmp_path).steps("x").tolist() == TOKENS[10 : 13 if is_counted else 25]


@ways.listed(["outer"], [("outputs", jit), ("outputs", lambda f: f)])
def test_overflows_do_not_hide_a_lasting_nan_when_steps_count_tokens(writer, read, outer):
    f = outer(lambda step, x: writer.write(step, {"x": x}, every=None, on_nonfinite=True))
    for number, step in enumerate(TOKENS):
        f(step, np.float32(np.nan if number % 4 == 1 or number >= 113 else 1))

    kept = read().steps("x").tolist()
    assert len(kept) <= 20
    assert TOKENS[114] in kept  # From here on it outlasts every overflow.
