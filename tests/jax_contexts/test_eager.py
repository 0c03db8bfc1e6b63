"""Eager writes of device arrays neither wait for the device nor mind donation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import summarystore as ss
from support import ways
from support.ways import jit


@ways.once
def test_a_write_returns_while_the_device_is_still_busy(writer, stored, hold, tmp_path_factory):
    @jit
    def busy(rounds, x):
        square = jnp.full((512, 512), x[1])
        square = jax.lax.fori_loop(0, rounds, lambda _, y: jnp.cos(y @ y / 512), square)
        x = jnp.where(square[0, 0] > 2, 0, x + 1)
        return x[1].astype(int), x[1] > 0, x, x / 0

    donate = jit(lambda *arrays: arrays, donate_argnums=(0, 1))

    def is_ready_after_writes(writer, rounds):
        step, when, x, inf = busy(rounds, hold.place(np.arange(8, dtype=np.float32)))
        writer.write(step, {"x": x}, every=2, when=when)
        writer.write(step, {"not due": x}, every=3, on_nonfinite=True)
        writer.write(step, {"inf": inf}, every=3, on_nonfinite=True)
        donate(step, x)
        assert x.is_deleted()
        return inf.is_ready()

    with ss.Writer(tmp_path_factory.mktemp("compiling")) as first:
        is_ready_after_writes(first, 20)
    assert not is_ready_after_writes(writer, 200)
    assert stored("x") == [(2, list(range(1, 9)))]
    assert stored("not due") == []
    assert stored("inf") == [(2, [np.inf] * 8)]


@pytest.mark.parametrize("size", [4, 1 << 20])
@ways.once
def test_a_loop_that_donates_its_state_stores_every_value(writer, read, size):
    advance = jit(lambda step, x: (step + 1, x + 1), donate_argnums=(0, 1))
    step, x = jnp.int32(0), jnp.zeros(size)
    for _ in range(20):
        step, x = advance(step, x)
        writer.write(step, {"x": x})

    found = [(s.step, s.stats.min, s.stats.max) for s in read().summaries()]
    assert found == [(i, i, i) for i in range(1, 21)]


@ways.once
def test_names_and_host_arrays_can_change_after_a_deferred_write(writer, read, mesh):
    pixels = jax.device_put(np.zeros((4, 2, 2, 3), np.uint8), NamedSharding(mesh, P("data")))
    names, host = list("abcd"), np.zeros(2)
    writer.write(0, {"out": ss.Image(pixels, names=names), "host": host})
    names.reverse()
    host += 1

    assert read().get("out", 0).names == tuple("abcd")
    assert read().get("host", 0).read().tolist() == [0, 0]


@ways.once
def test_a_step_without_a_write_can_be_exported_and_its_results_written(writer, stored):
    exported = jax.export.export(jax.jit(lambda x: {"y": x * 2}))(jnp.ones(2))
    writer.write(0, exported.call(jnp.ones(2)))

    assert stored("y") == [(0, [2, 2])]


@ways.once
def test_an_array_that_is_already_donated_raises(writer):
    x = jnp.ones(3)
    jit(lambda x: x + 1, donate_argnums=0)(x)

    with pytest.raises(ValueError, match="'x' has been deleted"):
        writer.write(0, {"x": x})


def test_an_escaped_tracer_raises(writer):
    escaped = []
    jit(escaped.append)(1.0)

    with pytest.raises(TypeError, match="'x' is a tracer that has escaped"):
        writer.write(0, {"x": escaped[0]})


@ways.compiled_and_eager
def test_a_shape_without_data_raises(writer, outer):
    with pytest.raises(TypeError, match="'x'"):
        outer(lambda: writer.write(0, {"x": jax.ShapeDtypeStruct((2,), np.float32)}))()


@ways.compiled_and_eager
def test_the_gradient_of_an_integer_is_nothing(tmp_path, outer):
    def step(params):
        writer.write(0, {"grad": jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)})

    with ss.Writer(tmp_path) as writer:
        outer(step)({"w": jnp.ones(2), "count": jnp.ones(2, int)})
    assert ss.Reader(tmp_path).tags() == ["grad/w"]
