"""A writer as a closure or an argument, and what happens when it closes or fails."""

import gc
import logging
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import summarystore as ss
from support import scripts
from support.ways import jit


def values(folder, tag="x"):
    return [summary.read().tolist() for summary in ss.Reader(folder).summaries(tag=tag)]


def test_the_next_runs_writer_needs_no_new_trace(tmp_path):
    traces = []

    @jit
    @jax.grad
    def f(x, writer):
        traces.append(1)
        return writer.tap(0, "x", x, grad=True) ** 2

    for run in (1, 2):
        with ss.Writer(tmp_path / str(run)) as writer:
            f(float(run), writer)

    assert len(traces) == 1
    assert [values(tmp_path / run) for run in "12"] == [[1], [2]]
    assert [values(tmp_path / run, "x/grad") for run in "12"] == [[2], [4]]


def test_a_writer_can_live_in_the_state_that_a_step_returns(tmp_path):
    def body(_, state):
        state["writer"].write(0, {"x": state["x"]})
        return state | {"x": state["x"] + 1}

    f = jit(lambda state: lax.fori_loop(0, 2, body, state), donate_argnums=0)
    state = f({"writer": ss.Writer(tmp_path), "x": 0})
    gc.collect()
    state = f(state)
    state["writer"].write(0, {"x": 4})
    state["writer"].close()

    assert values(tmp_path) == [0, 1, 2, 3, 4]


def test_a_writer_argument_goes_through_shard_map_and_vmap(tmp_path, mesh):
    def f(writer, x):
        writer.write(0, {"x": x})

    with ss.Writer(tmp_path / "a") as a, ss.Writer(tmp_path / "b") as b:
        jit(jax.shard_map(f, mesh=mesh, in_specs=P(), out_specs=None))(a, 1)
        jit(jax.vmap(f))(jax.tree.map(lambda *x: jnp.stack(x), a, b), jnp.array([2, 3]))

    assert (values(tmp_path / "a"), values(tmp_path / "b")) == ([[1] * 8, 2], [3])


def test_write_itself_can_be_jitted_with_wrappers_as_arguments(writer, read, programs):
    write, names = jit(writer.write), ["a", "b"]
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 1, 2, 2, 3)
    for step in (0, 1):
        image = ss.Image(pixels[step], names=names, ids=np.array([step]))
        write(step, {"image": image, "x": ss.Sharded(jnp.ones(2))})

    assert programs("write") == 1
    assert [summary.names for summary in read().summaries(tag="image")] == [("a",), ("b",)]


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_cached_step_that_writes_to_a_closed_writer_fails_the_next_run(
    tmp_path, as_argument, caplog
):
    with ss.Writer(tmp_path / "a") as writer:
        f = jit(lambda x, given: (given or writer).tap(0, "x", x) + 1)
        given = writer if as_argument else None
        f(1, given)

    second = ss.Writer(tmp_path / "b")
    assert [f(2, given), f(3, given)] == [3, 4]
    with pytest.raises(ss.SummaryStoreError, match="wrote 'x' to a closed writer"):
        second.close()

    assert len(caplog.records) <= 1
    assert values(tmp_path / "a") == [1]


def test_tracing_with_a_closed_writer_raises(writer):
    writer.close()

    with pytest.raises(ss.SummaryStoreError, match=r"'x'.*closed"):
        jit(lambda x: writer.write(0, {"x": x}))(1)


def test_closing_a_writer_argument_inside_the_function_raises(writer):
    with pytest.raises(ss.SummaryStoreError, match="outside the function"):
        jit(lambda writer: writer.close())(writer)


def test_a_failure_on_the_host_is_logged_and_raised_later_and_spares_the_step(
    writer, read, caplog, mesh
):
    def names(_):
        raise SystemExit("not even an Exception")

    def f(x):
        writer.write(0, {"bad": ss.Image(x, names=names, ids=jnp.int32(0))})
        return writer.tap(0, "good", x) + x.sum()

    x = jax.device_put(np.ones((8, 8), np.float32), NamedSharding(mesh, P("data")))
    with caplog.at_level(logging.ERROR):
        assert jit(f, donate_argnums=0)(x)[0, 0] == 65
        jax.effects_barrier()

    scripts.eventually(lambda: "'bad' was not stored" in caplog.text)
    with pytest.raises(ss.SummaryStoreError, match="'bad' was not stored"):
        writer.write(1, {"x": 1.0})
    writer.flush()


@pytest.mark.skipif(
    jax.__version_info__ >= (0, 11), reason="the CPU backend runs any callback within its dispatch"
)
def test_a_step_is_dispatched_while_the_one_before_is_still_running(writer, stored, hold):
    f = jit(lambda step, x: writer.tap(step, "x", ss.Sharded(hold.add_one(x))))
    x = hold.place(np.zeros(2, np.float32))
    for step in range(3):
        x = f(step, x)
    hold.released.set()

    assert stored("x") == [(0, [1, 1]), (1, [2, 2]), (2, [3, 3])]


def test_other_ordered_callbacks_keep_their_order_beside_a_write(writer, read):
    seen = []

    @jit
    def f(step):
        jax.debug.callback(lambda step: seen.append(int(step)), step, ordered=True)
        writer.write(step, {"x": step})
        jax.debug.callback(lambda step: seen.append(-int(step)), step, ordered=True)

    f(1)
    f(2)

    assert read().steps().tolist() == [1, 2]
    assert seen == [1, -1, 2, -2]


def test_flush_waits_for_steps_that_another_thread_dispatched(writer, read, mesh):
    @jit
    def f(step, x):
        x = lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ x), x)
        return writer.tap(step, "x", x[0, 0]) + x

    def train():
        x = jax.device_put(np.ones((256, 256), np.float32), NamedSharding(mesh, P("data")))
        for step in range(10):
            x = f(step, x)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()

    assert read().steps().tolist() == list(range(10))
