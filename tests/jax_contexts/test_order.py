"""The first NaN is the first in execution order, not by name, trace or arrival."""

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

WATCH = {"every": 100, "on_nonfinite": True}


@pytest.fixture
def executed(read):
    return lambda: [s.tag for s in sorted(read().summaries(), key=lambda s: s.order)]


@pytest.fixture
def first(read):
    return lambda: [summary.tag for summary in read().first_nonfinite()]


@jax.jit
def slowly(x):
    """`x`, a good while later."""
    busy = lax.fori_loop(0, 10, lambda _, m: jnp.tanh(m @ m), jnp.full((256, 256), x.size * 1.0))
    return x + 0 * busy.sum()


def test_writes_sort_around_and_through_nested_loops(writer, executed):
    def inner(_, x):
        writer.write(0, {"inner": x})
        return x + 1

    def outer(x, _):
        writer.write(0, {"z": slowly(x)})
        x = lax.fori_loop(0, 2, inner, x)
        writer.write(0, {"a": 1.0})
        return x, None

    @jit
    def f(x):
        writer.write(0, {"before": slowly(x)})
        lax.scan(outer, x, length=2)
        writer.write(0, {"after": 1.0})

    f(1.0)

    assert executed() == ["before", *["z", "inner", "inner", "a"] * 2, "after"]


@ways.listed(
    ["wrap", "mark"],
    [
        pytest.param("callbacks", lambda f: f, lambda x: x, id="callbacks-bare"),
        pytest.param("callbacks", jit, ss.Sharded, id="callbacks-jit-sharded"),
        pytest.param("callbacks", jax.checkpoint, ss.Sharded, id="callbacks-remat-sharded"),
        pytest.param("outputs", lambda f: f, ss.Sharded, id="outputs-sharded"),
        pytest.param("outputs", jit, lambda x: x, id="outputs-jit-bare"),
        pytest.param("outputs", jax.checkpoint, lambda x: x, id="outputs-remat-bare"),
    ],
)
def test_a_later_site_of_an_earlier_layer_comes_first(writer, first, mesh, wrap, mark):
    def layer(x, scale):
        x = writer.tap(1, "attention", x + 1, **WATCH)
        return writer.tap(1, "mlp", mark(x * scale), **WATCH), None

    x = jax.device_put(np.ones(8), NamedSharding(mesh, P("data")))
    jit(lambda x: lax.scan(wrap(layer), x, jnp.array([1, jnp.inf, 1])))(x)

    assert first() == ["mlp"]


@pytest.mark.parametrize("axes", [("data",), ("data", "model")])
def test_order_holds_inside_shard_map(writer, first, mesh, axes):
    def layer(x, scale):
        x = writer.tap(1, "attention", x + 1, **WATCH)
        return writer.tap(1, "mlp", x * scale, **WATCH), None

    def body(x):
        return lax.scan(layer, x, jnp.array([1, jnp.inf, 1]))[0]

    mesh = mesh if len(axes) == 2 else jax.sharding.Mesh(mesh.devices.ravel(), axes)
    jit(jax.shard_map(body, mesh=mesh, in_specs=P(axes), out_specs=P(axes)))(np.ones(8))

    assert first() == ["mlp"]


def test_writes_tie_where_their_order_cannot_be_known(writer, first, mesh):
    def body(x):
        return writer.tap(1, "b", writer.tap(1, "a", x, **WATCH), **WATCH)

    specs = {"in_specs": P("data"), "out_specs": P("data"), "axis_names": {"data"}}
    jit(jax.shard_map(body, mesh=mesh, **specs))(np.full(8, np.nan))

    assert sorted(first()) == (["a"] if as_outputs() else ["a", "b"])  # Outputs know their order.


def test_a_function_called_twice_has_two_places(writer, first):
    layer = jit(lambda x: writer.tap(1, "layer", x, **WATCH))
    jit(lambda x: layer(writer.tap(1, "between", layer(x) / 0, **WATCH)))(1.0)

    assert first() == ["between"]


def test_the_backward_pass_follows_the_forward_in_reverse(writer, executed):
    def layer(x, _):
        return writer.tap(0, "b", writer.tap(0, "a", x * x, grad=True) + 1, grad=True), None

    def f(x):
        loss, gradient = jax.value_and_grad(lambda x: lax.scan(layer, x, length=2)[0])(x)
        writer.write(0, {"loss": loss})
        return gradient

    jit(f)(1.0)

    assert executed() == [*["a", "b"] * 2, *["b/grad", "a/grad"] * 2, "loss"]


def test_the_leaves_of_one_call_tie(writer, first):
    jit(lambda x: writer.write(1, {"b": x, "a": x, "clean": 1}, **WATCH))(jnp.nan)

    assert first() == ["b", "a"]


def test_separate_functions_and_eager_writes_go_by_dispatch(writer, executed, mesh):
    x = jax.device_put(np.ones(8), NamedSharding(mesh, P("data")))
    traced_first = jit(lambda x: writer.tap(0, "third", x + 1)).lower(x).compile()
    traced_second = jit(lambda x: writer.tap(0, "first", slowly(x)))

    writer.write(0, {"input": x})
    x = traced_second(x)
    writer.write(0, {"second": x})
    x = traced_first(slowly(x))
    writer.write(0, {"fourth": x})
    writer.write(0, {"fifth": float(slowly(x).sum())})

    assert executed() == ["input", "first", "second", "third", "fourth", "fifth"]
