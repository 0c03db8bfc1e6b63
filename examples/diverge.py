"""Trains a small transformer in bfloat16 until it diverges, and finds the line that did it.

    python examples/diverge.py [--output DIR]

Needs flax and optax. No NaN is planted: as the learning rate warms up, attention scores grow until
a softmax or its gradient overflows. The model knows nothing of summarystore. All that records it is
the calls on `writer` in `train_step`, and `main` has all that it takes to find the cause.
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import summarystore as ss

WIDTH, HEADS, VOCABULARY = 32, 2, 16
BATCH, LENGTH, STEPS = 16, 16, 200
WINDOWS = (2, 2, LENGTH, 2, 2, LENGTH)  # How many tokens each layer attends to.

optimiser = optax.adam(optax.linear_schedule(1e-4, 1e-1, STEPS))


def dense(width: int, name: str) -> nn.Module:
    return nn.Dense(width, dtype=jnp.bfloat16, name=name)


class Scores(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        query = dense(WIDTH, "query")(x).reshape(BATCH, LENGTH, HEADS, -1)
        key = dense(WIDTH, "key")(x).reshape(query.shape)
        return jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, window: jax.Array) -> jax.Array:
        scores = Scores(name="scores")(x)
        distance = jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)
        scores = jnp.where((distance >= 0) & (distance < window), scores, -jnp.inf)
        # The bug: softmax as its formula has it, without subtracting the greatest score.
        weights = jnp.exp(scores)
        weights /= weights.sum(-1, keepdims=True)
        value = dense(WIDTH, "value")(x).reshape(BATCH, LENGTH, HEADS, -1)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape)


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return dense(WIDTH, "down")(nn.gelu(dense(4 * WIDTH, "up")(x)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, window: jax.Array) -> tuple[jax.Array, None]:
        x += Attention(name="attention")(nn.RMSNorm(dtype=x.dtype, name="norm1")(x), window)
        return x + Mlp(name="mlp")(nn.RMSNorm(dtype=x.dtype, name="norm2")(x)), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH, dtype=jnp.bfloat16, name="embed")(tokens)
        x += nn.Embed(LENGTH, WIDTH, dtype=jnp.bfloat16, name="position")(jnp.arange(LENGTH))
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True})
        x, _ = blocks(name="blocks")(x, jnp.array(WINDOWS))
        return dense(VOCABULARY, "head")(nn.RMSNorm(dtype=x.dtype, name="norm")(x))


model = Transformer()


def loss_of(params: Any, tokens: Any, model: Any = model) -> jax.Array:
    logits = model.apply(params, tokens[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@ss.jit
def train_step(writer: ss.Writer, step: int, state: Any, tokens: Any) -> Any:
    params, optimiser_state = state
    watched = writer.capture(step, model, stats_every=1, every=None, grad=True)
    loss, grads = jax.value_and_grad(loss_of)(params, tokens, watched)
    failed = ~jnp.isfinite(loss + optax.tree.norm(grads))
    writer.write(step, {"loss": loss})
    writer.write(step, {"inputs": (params, tokens)}, every=None, keep=failed)
    updates, optimiser_state = optimiser.update(grads, optimiser_state)
    return (optax.apply_updates(params, updates), optimiser_state), failed


def batch(step: int) -> np.ndarray:
    """Return sequences that repeat four random tokens, which takes attention to predict."""
    start = np.random.default_rng(step).integers(VOCABULARY, size=(BATCH, 4), dtype=np.int32)
    return np.tile(start, LENGTH)[:, : LENGTH + 1]


def train(logdir: Path, params: Any) -> None:
    state = params, optimiser.init(params)
    with ss.Writer(logdir) as writer:
        for step in range(STEPS):
            state, failed = train_step(writer, step, state, batch(step))
            if failed:
                print(f"Training failed at step {step}.")
                return
    sys.exit(f"Training did not diverge in {STEPS} steps, so there is nothing to explain.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="where to make a new folder for the log")
    parent = parser.parse_args().output
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    logdir = Path(tempfile.mkdtemp(prefix="diverge-", dir=parent))

    print("Training a transformer of 6 layers ...", flush=True)
    params = jax.jit(model.init)(jax.random.key(0), batch(0)[:, :-1])
    train(logdir, params)

    print(f"\n$ summarystore check {shlex.quote(str(logdir))}")
    reader = ss.Reader(logdir)
    findings = reader.check()
    print(findings)

    step = next(finding.step for finding in findings if finding.rule == "nonfinite")
    print(f'\n>>> inputs = reader.tree("inputs", {step}, like=(params, tokens))')
    inputs = reader.tree("inputs", step, like=(params, batch(0)))

    print(">>> print(ss.explain(jax.grad(loss_of), *inputs))", flush=True)
    print(ss.explain(jax.grad(loss_of), *inputs))

    print(f"\nTo see each layer at each step: tensorboard --logdir {shlex.quote(str(logdir))}")


if __name__ == "__main__":
    main()
