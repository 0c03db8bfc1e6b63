"""A write never fails or corrupts the job, and stores nothing wrong in silence."""

import copy
import gc
import pickle
import threading
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import summarystore as ss
from support import scripts, ways
from support.ways import as_outputs, jit


def steps(folder):
    return [summary.step for summary in ss.Reader(folder).summaries()]


@pytest.mark.parametrize("form", ["function", "list", "dict", "long list"])
@pytest.mark.parametrize("ids_of", [np.asarray, jnp.asarray], ids=["host ids", "device ids"])
@ways.cases("compiled", both={"jit": True}, once={"eager": False})
def test_names_are_those_at_the_call(writer, read, mesh, form, ids_of, compiled):
    table = {} if form == "dict" else [""] * (20_000 if form == "long list" else 2)
    names = table.__getitem__ if form == "function" else table
    pixels, ids = np.zeros((2, 4, 4, 3), np.uint8), ids_of([0, 1])

    def f(step, pixels):
        writer.write(step, {"x": ss.Image(pixels, names=names, ids=ids)})

    if not compiled:  # On several devices, they are not read at the call.
        pixels = jax.device_put(pixels, NamedSharding(mesh, P("model")))
        ids = jax.device_put(ids, NamedSharding(mesh, P())) if ids_of is jnp.asarray else ids
    f = jit(f) if compiled else f
    for step in range(3):
        table[0], table[1] = f"{step}a", f"{step}b"
        f(step, pixels)

    assert [s.names for s in read().summaries()] == [(f"{i}a", f"{i}b") for i in range(3)]


def test_a_restored_state_writes_to_its_own_folder_or_says_that_it_cannot(tmp_path):
    f = jit(lambda state, step: (state["writer"].write(step, {"x": state["x"]}), state)[1])
    with ss.Writer(tmp_path / "train") as writer:
        leaves, tree = jax.tree.flatten(jax.device_get(f({"writer": writer, "x": 1.0}, 0)))

    with ss.Writer(tmp_path / "eval"), ss.Writer(tmp_path / "train"):
        f(tree.unflatten(leaves), 1)
    with pytest.raises(ss.SummaryStoreError, match="restored state"), ss.Writer(tmp_path / "other"):
        f(tree.unflatten(leaves), 2)

    assert [steps(tmp_path / run) for run in ("train", "eval", "other")] == [[0, 1], [], []]


def test_writers_in_two_states_each_get_their_own(tmp_path):
    f = jit(lambda state, step: (state.write(step, {"x": step}), state)[1])
    with ss.Writer(tmp_path / "a") as a, ss.Writer(tmp_path / "b") as b:
        for step in range(3):
            a, b = f(a, step), f(b, 10 + step)
        b.flush()
        assert steps(tmp_path / "b") == [10, 11, 12]

    assert steps(tmp_path / "a") == [0, 1, 2]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_state_with_a_writer_can_be_copied(writer, read, clone):
    for step, state in enumerate([{"writer": writer}, jit(lambda s: s)({"writer": writer})]):
        clone(state)["writer"].write(step, {"x": 1.0})

    assert read().steps().tolist() == [0, 1]


def test_a_dropped_writer_gives_back_its_threads(tmp_path):
    before, f = set(threading.enumerate()), jit(lambda writer, x: writer.tap(0, "x", x))
    for run in range(3):
        writer = ss.Writer(tmp_path / str(run))
        f(writer, 1.0)
        writer.flush()
    del writer
    gc.collect()

    def ours():
        return [t for t in set(threading.enumerate()) - before if "summarystore-" in t.name]

    scripts.eventually(lambda: all(t.name == "summarystore-signals" for t in ours()))
    assert steps(tmp_path) == [0, 0, 0]


@pytest.mark.parametrize("spec", [None, P("data")], ids=["one device", "sharded"])
def test_writes_pass_a_transfer_guard(writer, stored, mesh, spec):
    x = jax.device_put(np.ones(4, np.float32), spec and NamedSharding(mesh, spec))
    step = jax.device_put(np.int32(2), spec and NamedSharding(mesh, P()))
    options = {"every": 2, "stats_every": 1, "on_nonfinite": True}

    def more(x):
        return [ss.Sharded(x), ss.Histogram(x), np.ones(2), *[x + i for i in range(9)]]

    with jax.transfer_guard("disallow"):
        jit(lambda x: writer.tap(0, "x", x))(x)
        jit(lambda writer, x: writer.tap(1, "x", x))(writer, x)
        writer.write(step, {"x": x, "buckets": ss.Histogram(x)}, **options)
        jit(lambda step, x: writer.write(step, {"more": more(x)}, **options))(step, x)
        writer.flush()

    assert stored("x") == [(step, [1] * 4) for step in range(3)]


@pytest.mark.parametrize(("dtype", "good"), [(np.int32, 1), (np.uint32, 3)])
def test_a_step_that_wraps_is_an_error_and_is_not_stored(tmp_path, dtype, good):
    f = jit(lambda writer, step: (writer.write(step, {"x": 1.0}), step + 2**30)[1])
    with pytest.raises(ss.SummaryStoreError, match="wrapped"), ss.Writer(tmp_path) as writer:
        step = jnp.asarray(2**30 + 5, dtype)
        for _ in range(6):
            step = f(writer, step)

    assert ss.Reader(tmp_path).steps().tolist() == [i * 2**30 + 5 for i in range(1, good + 1)]


def test_a_step_that_wraps_costs_no_write_that_counts_otherwise(tmp_path):
    @jit
    def f(writer, step):
        writer.write(step + (2**31 - 2), {"tokens": 1.0})
        writer.write(step, {"x": 1.0})

    with pytest.raises(ss.SummaryStoreError, match="wrapped"), ss.Writer(tmp_path) as writer:
        for step in range(3):
            f(writer, step)

    assert ss.Reader(tmp_path).steps("x").tolist() == [0, 1, 2]


@ways.once
def test_a_64_bit_step_that_goes_back_is_not_taken_for_one_that_wrapped(writer, read):
    f = ss.jit(lambda step: writer.write(step, {"x": 1.0}))
    for step in (4_000_000_000, 5):
        f(np.int64(step))

    assert read().steps("x").tolist() == [5, 4_000_000_000]


def test_a_write_that_fails_on_the_host_is_noted_in_the_log(tmp_path):
    def names(_):
        raise SystemExit

    def f(step, x):
        writer.write(step, {"bad": ss.Image(x, names=names, ids=jnp.int32(0))})

    with pytest.raises(ss.SummaryStoreError, match="'bad'"), ss.Writer(tmp_path) as writer:
        jit(f)(4, jnp.ones((2, 2)))

    (loss,) = ss.Reader(tmp_path).losses
    assert (loss.tag, loss.step, "of an error" in loss.reason) == ("bad", 4, True)


@pytest.mark.parametrize("outer", [eqx.filter_jit, lambda f: f], ids=["jit", "eager"])
@ways.once
def test_an_equinox_model_is_stored_without_its_functions(writer, read, outer):
    model = eqx.nn.MLP(2, 1, 4, 0, key=jax.random.key(0))
    outer(lambda model: writer.write(0, {"model": model}))(model)

    assert read().tags() == ["model/layers/0/bias", "model/layers/0/weight"]
    with pytest.raises(TypeError, match="'f' is of type"):
        writer.write(0, {"f": jax.nn.relu})


def test_a_callback_that_would_gather_a_large_array_is_warned_of(writer, mesh):
    x = jax.ShapeDtypeStruct((1 << 14, 1 << 12), "f4", sharding=NamedSharding(mesh, P("data")))
    with warnings.catch_warnings(record=True, action="always") as caught:
        jit(lambda x: writer.write(0, {"bare": x, "marked": ss.Sharded(x), "row": x[0]})).lower(x)

    said = [str(warning.message) for warning in caught]
    assert [("'bare'" in text, "Sharded" in text) for text in said] == [(True, True)] * (
        not as_outputs()
    )


@pytest.mark.parametrize("dtype", ["int2", "uint4", "float4_e2m1fn"])
@ways.once
def test_no_type_under_a_byte_goes_to_a_callback(writer, dtype):
    lowered = jax.jit(lambda x: writer.write(0, {"x": x})).lower(jax.ShapeDtypeStruct((3,), dtype))

    (call,) = [line for line in lowered.as_text().splitlines() if "callback" in line]
    assert "3xi8" in call or "3xf32" in call
