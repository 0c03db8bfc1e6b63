"""`job`, `call` and `at` tell a scan's layers, a step's batches and a restart apart."""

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


@pytest.fixture
def placed(read):
    return lambda tag: [(s.at, s.read().tolist()) for s in read().summaries(tag=tag)]


@ways.compiled_and_eager
def test_a_given_position_is_stored_traced_or_not(writer, read, placed, outer):
    def f(i, x):
        writer.write(0, {"x": x}, at=i)
        writer.tap(0, "x", 2 * x, at=(i, 2**40))

    outer(f)(jnp.int32(3), jnp.float32(1))

    assert placed("x") == [((3,), 1), ((3, 2**40), 2)]
    assert read().get("x", 0, at=3).read() == 1


def test_a_mapped_position_gives_a_summary_for_each(writer, read, placed, mesh):
    jit(jax.vmap(lambda i, x: writer.write(0, {"lane": x}, at=i)))(jnp.arange(2), jnp.eye(2))

    def body(x):
        writer.write(0, {"device": x[0]}, at=lax.axis_index(("data", "model")))

    spec = P(("data", "model"))
    jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=None))(10 * jnp.arange(8))

    assert placed("lane") == [((0,), [1, 0]), ((1,), [0, 1])]
    assert sorted(placed("device")) == [((i,), 10 * i) for i in range(8)]
    assert len({summary.call for summary in read().summaries()}) == 10


def test_outputs_know_their_place_in_loops_forwards_and_backwards(writer, placed):
    def layer(x, scale):
        x = lax.fori_loop(5, 7, lambda _, x: writer.tap(0, "inner", x) * 1, x)
        writer.write(0, {"given": x}, at=9)
        return writer.tap(0, "h", x * scale, grad=True), None

    jit(jax.grad(lambda x: lax.scan(layer, x, jnp.array([2.0, 3.0]))[0]))(1.0)

    def at(*places):
        return places if as_outputs() else ()

    assert placed("h") == [(at(0), 2), (at(1), 6)]
    assert placed("h/grad") == [(at(1), 1), (at(0), 3)]
    assert placed("inner") == [(at(0, 0), 1), (at(0, 1), 1), (at(1, 0), 2), (at(1, 1), 2)]
    assert placed("given") == [((9,), 1), ((9,), 2)]


def test_the_values_of_one_executed_write_share_a_call(writer, read, mesh):
    x = jax.device_put(np.ones((8, 2)), NamedSharding(mesh, P("data")))
    f = jit(lambda x: writer.write(0, {"a": x.sum(), "b": ss.Sharded(x), "c": "text"}))
    f(x)
    f(x)
    writer.write(0, {"a": 1.0, "b": x, "c": "text"})

    calls = {}
    for summary in read().summaries():
        calls.setdefault(summary.call, []).append(summary.tag)
    assert [sorted(tags) for tags in calls.values()] == [["a", "b", "c"]] * 3


def test_each_opening_is_a_job_and_a_given_time_is_kept(tmp_path):
    for _ in range(2):
        with ss.Writer(tmp_path) as writer:
            writer.write(0, {"x": 1.0})
            jit(lambda x: writer.write(1, {"x": x}, wall_time=12.5))(1.0)

    first, second = (ss.Reader(tmp_path).summaries(steps=step) for step in (0, 1))
    assert [s.job for s in first] == [s.job for s in second]
    assert first[0].job != first[1].job
    assert [s.wall_time for s in second] == [12.5, 12.5]


@pytest.mark.parametrize("at", [1.5, "1", (1, None), True, np.zeros(2, int)])
@ways.once
def test_a_wrong_position_is_refused(writer, at):
    with pytest.raises(TypeError, match=r"`at` for 'x'.*integer"):
        writer.write(0, {"x": 1.0}, at=at)
