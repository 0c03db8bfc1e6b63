"""Where JAX rewrites a branch or a loop, what is stored is still what the code says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import summarystore as ss
from support import ways
from support.ways import as_outputs, jit

X = np.array([1.0, -2.0, 3.0], np.float32)

AROUND = {
    "nothing": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x: lax.map(f, x[None])[0],
    "cond": lambda f: lambda x: lax.cond(x < 9, f, jnp.negative, x),
}


@ways.compiled_and_eager
def test_each_mapped_branch_stores_the_lanes_that_take_it(writer, read, stored, outer):
    def branch(tag):
        return lambda x: writer.tap(0, tag, x, stats_every=1, when=x != 3)

    f = jax.vmap(lambda i, x: lax.switch(i, list(map(branch, "abc")), x))
    result = outer(f)(jnp.array([0, 2, 0, 7]), jnp.arange(1.0, 5.0))

    assert result.tolist() == [1, 2, 3, 4]
    assert read().tags() == ["a", "c"]
    assert (stored("a"), stored("c")) == ([(0, [1])], [(0, [2, 4])])
    assert read().statistics("c")["mean"].tolist() == [3]


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_a_gradient_through_a_mapped_branch_has_only_its_lanes(writer, stored, around):
    taken = around(lambda x: writer.tap(0, "x", x, grad=True) ** 2)
    f = jax.vmap(lambda x: lax.cond(x > 0, taken, jnp.negative, x))

    assert jit(jax.grad(lambda x: f(x).sum()))(X).tolist() == [2, -1, 6]
    assert (stored("x"), stored("x/grad")) == ([(0, [1, 3])], [(0, [2, 6])])


def test_a_predicate_that_two_vmaps_map_picks_from_both(writer, stored):
    def f(x):
        lax.cond(x % 3 == 0, lambda: writer.write(0, {"x": x}), lambda: None)

    jit(jax.vmap(jax.vmap(f)))(jnp.arange(8).reshape(2, 4))

    assert stored("x") == [(0, [0, 3, 6])]


def test_a_mapped_loop_stores_nothing_for_lanes_that_have_finished(writer, stored):
    def count(tag, start, stop):
        return lax.while_loop(lambda i: i < stop, lambda i: writer.tap(0, tag, i) + 1, start)

    def f(starts):
        lockstep = jax.vmap(lambda x: (count("shared", 0, 1), x))(starts)
        return jax.vmap(lambda start: count("own", start, 2 * start))(starts), lockstep

    assert jit(f)(jnp.array([0, 1, 2]))[0].tolist() == [0, 2, 4]
    assert (stored("own"), stored("shared")) == ([(0, [1, 2]), (0, [3])], [(0, 0)])


@ways.once
def test_a_write_that_the_mapped_predicate_cannot_reach_is_refused(writer):
    taken = jax.custom_jvp(lambda x: writer.tap(0, "x", x))
    taken.defjvps(lambda tangent, *_: tangent)

    with pytest.raises(ValueError, match=r"'x' at .*custom_jvp.*predicate as `when`"):
        jax.vmap(lambda x: lax.cond(x > 0, taken, jnp.negative, x))(X)


@ways.once
def test_capture_refuses_a_branch_that_the_model_maps_and_records_one_mapped_around_it(
    writer, stored
):
    def lane(x):
        return lax.cond(x > 0, lambda x: ss.tap("taken", x), jnp.negative, ss.tap("all", x))

    with pytest.raises(ValueError, match=r"cannot record taken\..*inside that vmap"):
        writer.capture(0, jax.vmap(lane))(X)
    writer.capture(1, jax.vmap(lane), exclude="taken")(X)
    jax.vmap(writer.capture(2, lane, include="taken"))(X)

    assert (stored("act/all"), stored("act/taken")) == ([(1, [1, -2, 3])], [(2, [1, 3])])


DERIVATIVES = {
    "grad": jax.grad,
    "hessian": jax.hessian,
    "remat": lambda f: jax.grad(jax.checkpoint(f)),
    "vmap": lambda f: lambda x: jax.vmap(jax.grad(f))(x[None]),
}


@pytest.mark.parametrize(
    ("derivative", "around"),
    [*[(name, "nothing") for name in DERIVATIVES], *[("grad", name) for name in list(AROUND)[1:]]],
)
def test_a_write_that_is_the_same_in_each_iteration_is_stored_for_each(
    writer, read, derivative, around
):
    def f(step, x, gate):
        def layer(x, _):
            writer.write(step, {"constant": 1.0})
            return jnp.sin(x * AROUND[around](lambda g: writer.tap(step, "gate", g))(gate)), None

        return lax.scan(layer, x, length=3)[0]

    jit(lambda step, x, gate: DERIVATIVES[derivative](lambda x: f(step, x, gate))(x))(5, 1.0, 2.0)

    for tag, value in {"constant": 1, "gate": 2}.items():
        found = [(s.step, s.at[:1], s.read()) for s in read().summaries(tag=tag)]
        assert found == [(5, (i,) * as_outputs(), value) for i in range(3)]


@pytest.mark.parametrize("inside", ["cond", "while_loop", "shard_map"])
def test_a_write_that_yields_no_result_survives_the_gradient_of_its_scan(writer, stored, inside):
    line = jax.sharding.Mesh(jax.devices()[:1], "d")

    def f(x, step):
        def write(x):
            writer.write(step, {"x": x.sum()})

        def layer(x, _):
            y = lax.stop_gradient(x)
            if inside == "cond":
                lax.cond(step > 0, write, lambda _: None, y)
            elif inside == "while_loop":
                lax.while_loop(lambda i: i < step, lambda i: (write(y), i + 1)[1], 0)
            else:
                jax.shard_map(write, mesh=line, in_specs=jax.P(), out_specs=None)(y)
            return 2 * x, None

        return lax.scan(layer, x, length=3)[0]

    jit(jax.grad(f))(1.0, 1)

    assert np.ravel([x for _, x in stored("x")]).tolist() == [1, 2, 4]


@pytest.mark.parametrize("around", ["remat", "scan", "cond"])
def test_a_frozen_scan_inside_what_is_differentiated_keeps_its_writes(writer, stored, around):
    def f(x, step):
        def layer(y, _):
            writer.write(step, {"constant": 1.0})
            lax.cond(step > 0, lambda: writer.write(step, {"y": y}), lambda: None)
            return 2 * y, None

        return AROUND[around](lambda x: x * lax.scan(layer, 1.0, length=2)[0])(x)

    assert jit(jax.grad(f))(1.0, 1) == 4
    assert (stored("constant"), stored("y")) == ([(1, 1)] * 2, [(1, 1), (1, 2)])


@pytest.fixture
def new_remat():
    if "jax_remat3" not in jax.config.values:
        pytest.skip("This jax has only one remat.")
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    yield
    jax.config.update("jax_remat3", before)


@pytest.mark.parametrize("captured", [False, True], ids=["tap", "capture"])
def test_the_new_remat_stores_a_tap_and_its_gradient_once(writer, stored, new_remat, captured):
    def f(x):
        tap = ss.tap if captured else lambda tag, x: writer.tap(0, f"act/{tag}", x, grad=True)
        block = jax.checkpoint(lambda x: tap("h", 2 * x) ** 2)

        def model(x):
            return lax.scan(lambda x, _: (block(x), None), x, length=2)[0]

        return writer.capture(0, model, grad=True)(x) if captured else model(x)

    assert jit(jax.value_and_grad(f))(1.0) == (64, 256)
    assert stored("act/h") == [(0, 2), (0, 8)]
    assert stored("act/h/grad") == [(0, 16), (0, 128)]


def test_a_mapped_loop_may_stand_in_a_differentiated_scan(writer, stored):
    def count(stop):
        return lax.while_loop(lambda i: i < stop, lambda i: writer.tap(0, "i", i) + 1, 0)

    def layer(x, _):
        return x * jax.vmap(count)(jnp.array([1, 2])).sum(), None

    assert jit(jax.grad(lambda x: lax.scan(layer, x, length=2)[0]))(1.0) == 9
    assert stored("i") == [(0, [0, 0]), (0, [1])] * 2
