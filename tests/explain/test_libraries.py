"""`explain` on the training steps of each model library. The answer is a line of this file."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import summarystore as ss

pytestmark = pytest.mark.slow
X = np.array([[1, 2], [0, 0], [3, 1]], np.float32)


def test_linen_names_the_layer_of_a_scanned_model_in_bfloat16():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, scale):
            x = linen.Dense(2, dtype=jnp.bfloat16)(x) * scale
            return x / jnp.linalg.norm(x, axis=-1, keepdims=True), None

    model = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True})()
    x, scales = jnp.ones((3, 2), jnp.bfloat16), jnp.array([1, 0, 1], jnp.bfloat16)
    params = model.init(jax.random.key(0), x, scales)
    found = ss.explain(jax.grad(lambda p: model.apply(p, x, scales)[0].sum()), params)
    assert (found.op, found.at, found.backward) == ("div", (1,), False)
    assert "in Block.__call__: return x / jnp.linalg.norm" in str(found)


def test_an_nnx_step_is_explained_backwards_and_its_model_stays_as_it_was():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimiser, x):
        def loss_of(model):
            lengths = jnp.sqrt((model(x) ** 2).sum(-1))
            return lengths.mean()

        loss, grads = nnx.value_and_grad(loss_of)(model)
        optimiser.update(model, grads)
        return loss  # It is finite. Only the model shows the NaN.

    before = np.array(model.kernel[...])
    found = ss.explain(step, model, optimiser, X)
    assert (found.backward, found.index) == (True, (1,))
    assert "in loss_of: lengths = jnp.sqrt" in str(found)
    np.testing.assert_array_equal(model.kernel[...], before)


def test_an_overflow_inside_an_equinox_layer_names_the_line_that_called_it():
    model = eqx.nn.MLP(2, 2, 4, 1, dtype=jnp.float16, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.layers[0].weight, model, jnp.full((4, 2), 2e4, jnp.float16))

    @eqx.filter_jit
    @eqx.filter_grad
    def step(model, x):
        outputs = jax.vmap(model)(x)
        return (outputs * 0).sum()

    found = ss.explain(step, model, X.astype(np.float16))
    assert (found.op, found.backward) == ("dot_general", False)
    assert "in step: outputs = jax.vmap(model)(x)" in str(found)


def test_a_nan_of_an_optimizer_names_the_line_inside_optax_and_no_pass():
    optimiser = optax.adam(0.1, eps=0.0)

    def step(w, state, x):
        updates, _ = optimiser.update(jax.grad(lambda w: (x @ w).sum())(w), state)
        return w + updates

    w = jnp.ones(2)
    said, ours, theirs = str(ss.explain(step, w, optimiser.init(w), X[1])).splitlines()
    assert said.endswith("outside the forward and backward passes, at index [0]: 0.0 / 0.0")
    assert "in step: updates, _ = optimiser.update" in ours
    assert theirs.startswith("  inside optax/")
