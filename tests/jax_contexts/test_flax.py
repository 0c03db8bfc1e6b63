"""Real models: flax linen and nnx, with optax."""

import json
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.training import train_state
from jax import lax

import summarystore as ss
from support import ways
from support.ways import jit

WATCH = {"every": 10, "on_nonfinite": True}
LAYERS, WIDTH = 4, 8


class Block(nn.Module):
    writer: ss.Writer

    @nn.compact
    def __call__(self, x, layer, step):
        x = x + jnp.tanh(nn.Dense(WIDTH, dtype=jnp.bfloat16)(x))
        x = self.writer.tap(step, f"{self.name}/mix", x, grad=True, **WATCH)
        hidden = 4 + jnp.tanh(nn.Dense(WIDTH, dtype=jnp.bfloat16)(x))
        # One unit of layer 2 outgrows bfloat16 at step 75.
        overflows = (step >= 75) & (layer == 2)
        hidden = hidden.at[3, 5].multiply(jnp.where(overflows, 2e38, 1).astype(jnp.bfloat16))
        self.writer.write(step, {self.name: {"hidden": hidden, "layer": layer}}, **WATCH)
        return x + 0.1 * hidden, None


class Model(nn.Module):
    writer: ss.Writer
    scanned: bool

    @nn.compact
    def __call__(self, x, step):
        if self.scanned:
            blocks = nn.scan(
                nn.remat(Block),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=(0, nn.broadcast),
                check_constancy_invariants=False,
            )
            return blocks(self.writer, name="blocks")(x, jnp.arange(LAYERS), step)[0]
        for layer in range(LAYERS):
            x, _ = Block(self.writer, name=f"block{layer}")(x, layer, step)
        return x


@pytest.mark.slow
@ways.listed(["scanned"], [("callbacks", False), ("callbacks", True), ("outputs", True)])
def test_nans_names_the_step_layer_and_index_of_an_overflow(writer, read, tmp_path, scanned):
    model, optimiser = Model(writer, scanned), optax.adam(1e-3)
    x = jax.random.normal(jax.random.key(0), (6, WIDTH), jnp.bfloat16)
    params = jit(model.init)(jax.random.key(1), x, 1)

    def train_step(carry, step):
        params, state = carry
        loss, grads = jax.value_and_grad(
            lambda params: jnp.mean(model.apply(params, x, step).astype(jnp.float32) ** 2)
        )(params)
        writer.write(step, {"a_loss": loss, "a_grad": grads}, **WATCH)
        updates, state = optimiser.update(grads, state)
        return (optax.apply_updates(params, updates), state), None

    jit(lambda carry: lax.scan(train_step, carry, jnp.arange(100)))(
        (params, optimiser.init(params))
    )

    reader, block = read(), "blocks" if scanned else "block2"
    (culprit,) = reader.first_nonfinite()
    assert (culprit.step, culprit.tag, culprit.dtype) == (75, f"{block}/hidden", jnp.bfloat16)
    assert (culprit.stats.first_nonfinite, culprit.stats.inf_count) == ((3, 5), 1)
    layers = reader.summaries(tag=f"{block}/layer", steps=75)
    assert [s.read() for s in layers if s.order == culprit.order] == [2]
    assert reader.steps("a_loss").tolist() == sorted([*range(0, 100, 10), 75, 76, 77])

    command = [sys.executable, "-m", "summarystore", "nans", "--json", tmp_path]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (found,) = json.loads(report)["runs"]
    (first,) = found["first"]
    assert (found["step"], first["tag"], first["index"]) == (75, f"{block}/hidden", [3, 5])
    assert {(site["count"], site["last_step"]) for site in found["passed_over"]} <= {
        (20, 99),  # from 78, less the two that were due anyway
        (19, 99),  # where the NaN took a step to arrive
    }


def test_linen_and_optax_state_become_tags(writer, read):
    model = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, None)))
    params = model.init(jax.random.key(0), jnp.ones(3))["params"]
    state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1))

    jit(lambda state: writer.write(state.step, {"state": state}))(state)

    assert read().tags() == sorted(
        [
            "state/step",
            "state/opt_state/0/count",
            *[
                f"state/{part}/{name}"
                for part in ("params", "opt_state/0/mu", "opt_state/0/nu")
                for name in ("bias", "kernel")
            ],
        ]
    )


@ways.once
def test_an_nnx_model_and_its_gradients_become_tags(writer, read):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimiser, writer, step):
        forward = nnx.remat(lambda model: writer.tap(step, "out", model(jnp.ones(3)), grad=True))
        grads = nnx.grad(lambda model: forward(model).sum())(model)
        optimiser.update(model, grads)
        writer.write(step, {"grad": grads, "model": model})

    train_step(model, optimiser, writer, 0)
    writer.write(1, {"model": nnx.state(model)})

    reader = read()
    assert sorted(summary.tag for summary in reader.summaries(steps=0)) == [
        *["grad/bias", "grad/kernel", "model/bias", "model/kernel"],
        *["out", "out/grad"],
    ]
    for step in (0, 1):
        np.testing.assert_array_equal(reader.get("model/kernel", step).read(), model.kernel[...])


@ways.once
def test_a_dataclass_with_one_field_keeps_its_name(writer, read):
    @struct.dataclass
    class Metric:
        value: jax.Array

    writer.write(0, {"metric": Metric(jnp.ones(2))})

    assert read().tags() == ["metric/value"]
