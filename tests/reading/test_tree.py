"""`Reader.tree` gives back the pytree that was written."""

import dataclasses

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import summarystore as ss


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    tokens: jax.Array
    key: jax.Array
    split: str = dataclasses.field(default="train", metadata={"static": True})


def plain(seed):
    numbers = {"rate": seed / 3, "count": seed, "on": bool(seed), "note": str(seed), "none": None}
    return ({"b": jnp.full(2, seed, jnp.bfloat16), "a/x": [np.full(3, seed)]}, {7: numbers}, ())


def batch(seed):
    return Batch(jnp.arange(4) + seed, jax.random.split(jax.random.key(seed, impl="rbg")))


def linen_params(seed):
    return {"kernel": linen.Partitioned(jnp.full((2, 2), seed + 0.5), ("x", None))}


def train_state(seed, tx=optax.adamw(0.1), apply=len):  # noqa: B008
    params = flax.core.freeze({"dense": {"w": jnp.full(2, seed + 0.5), "b": jnp.ones(1) * seed}})
    state = TrainState.create(apply_fn=apply, params=params, tx=tx)
    return state.apply_gradients(grads=params)


def nnx_model(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def nnx_state(seed):
    return nnx.state(nnx_model(seed))


def equinox_model(seed):
    return eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)), eqx.nn.Dropout(0.5)


def written(folder, tree):
    with ss.Writer(folder) as writer:
        writer.write(3, {"inputs": tree, "inputs_norm": 1.0})
    return ss.Reader(folder)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        assert np.all(ours == theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [plain, batch, linen_params, train_state, nnx_model, nnx_state, equinox_model]
)
def test_a_tree_comes_back_in_the_structure_of_like(tmp_path, make):
    like = make(0)
    assert_same(written(tmp_path, make(1)).tree("inputs", 3, like=like), make(1))
    assert_same(like, make(0))


def test_without_like_a_tree_is_nested_dicts(tmp_path):
    key = jax.random.key(5)
    reader = written(tmp_path, ({"w": np.arange(2), "w/grad": 0.5}, key))
    found = reader.tree("inputs", 3)
    assert_same(found, {"0": {"w": {"": np.arange(2), "grad": np.array(0.5)}}, "1": key})
    assert reader.tree("inputs/0/w/grad", 3) == 0.5


def test_like_may_be_donated_or_only_shapes(tmp_path):
    reader, donated = written(tmp_path, batch(1)), batch(0)
    donated.tokens.delete()
    assert_same(reader.tree("inputs", 3, like=donated), batch(1))
    found = reader.tree("inputs", 3, like=jax.eval_shape(lambda: batch(0)))
    assert found.tokens.tolist() == [1, 2, 3, 4] and (found.key == batch(1).key).all()


def test_a_wide_dtype_is_not_narrowed_to_that_of_like(tmp_path):
    found = written(tmp_path, np.array([1 << 40])).tree("inputs", 3, like=jnp.zeros(1, jnp.int32))
    assert found.tolist() == [1 << 40]


def test_a_models_settings_come_from_like_if_only_its_arrays_were_written(tmp_path):
    model = eqx.nn.Dropout(0.25), jnp.ones(2)
    reader = written(tmp_path, eqx.filter(model, eqx.is_array))
    assert_same(reader.tree("inputs", 3, like=(model[0], jnp.zeros(2))), model)


def test_a_like_that_does_not_match_is_told_the_paths(tmp_path):
    reader = written(tmp_path, {"w": np.zeros((2, 3)), "b": np.zeros(3)})
    with pytest.raises(ValueError, match="does not match 'inputs' at step 3") as raised:
        reader.tree("inputs", 3, like={"w": np.zeros((3, 2)), "bias": np.zeros(3)})
    assert "The log lacks 'inputs/bias'. `like` lacks 'inputs/b'." in str(raised.value)
    assert "'inputs/w' is stored as (2, 3), not (3, 2)" in str(raised.value)


def test_a_step_that_was_not_kept_is_told_which_were(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(12):
            writer.write(step, {"state": {"w": np.ones(2)}}, every=5, stats_every=1)
            writer.write(step, {"state": {"m": np.ones(2)}}, every=10, stats_every=1)
    reader = ss.Reader(tmp_path)
    with pytest.raises(KeyError, match=r"Only statistics of 'state'.*kept at steps 0, 5, 10"):
        reader.tree("state", 7)
    with pytest.raises(KeyError, match=r"nothing at step 99.*kept at steps 0, 5, 10"):
        reader.tree("state", 99)
    with pytest.raises(KeyError, match=r"no tag 'stat'.*'state/w'"):
        reader.tree("stat", 0)
    with pytest.raises(ValueError, match="Only statistics were kept of 'state/m'"):
        reader.tree("state", 5, like={"w": np.ones(2), "m": np.ones(2)})
    with pytest.warns(RuntimeWarning, match="lacks 'state/m'"):
        assert list(reader.tree("state", 5)) == ["w"]


def test_a_tree_from_a_loop_needs_its_position(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for layer in range(2):
            writer.write(0, {"carry": {"x": layer}}, at=layer)
    assert ss.Reader(tmp_path).tree("carry", 0, at=0) == {"x": 0}
    with pytest.raises(ValueError, match=r"at= one of \(0,\), \(1,\)"):
        ss.Reader(tmp_path).tree("carry", 0)


def test_a_restarts_tree_is_not_mixed_with_the_one_that_it_abandoned(tmp_path):
    written(tmp_path, {"a": 1, "b": 1})
    reader = written(tmp_path, {"a": 2})
    assert reader.tree("inputs", 3) == {"a": 2}
    assert reader.tree("inputs", 3, job=reader.status().jobs[0]) == {"a": 1, "b": 1}
