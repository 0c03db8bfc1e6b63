"""What a `keep=` that is false costs a training step, in time and in device memory.

The step trains a perceptron with Adam and donates its state. The sides take turns, in blocks of
five steps, and a ratio is the median over those turns. Memory is the compiler's own account of the
arguments, results and scratch space of one step.
"""

import argparse
import functools
import statistics
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import summarystore as ss

ADAM = optax.adam(1e-4)
STEPS_IN_A_TURN = 5
SIDES = {
    "no write": (jax.jit, ()),
    "ss.jit, batch": (ss.jit, ("batch",)),
    "ss.jit, batch and parameters": (ss.jit, ("batch", "params")),
    "jax.jit, batch and parameters": (jax.jit, ("batch", "params")),
}


def loss_of(params: list[jax.Array], batch: jax.Array) -> jax.Array:
    return jnp.mean(functools.reduce(lambda x, w: jnp.tanh(x @ w), params, batch) ** 2)


def train_step(writer: ss.Writer, kept: tuple[str, ...], step: Any, state: Any, batch: Any) -> Any:
    params, moments = state
    loss, grads = jax.value_and_grad(loss_of)(params, batch)
    inputs = {name: x for name, x in {"params": params, "batch": batch}.items() if name in kept}
    writer.write(step, {"inputs": inputs}, every=None, keep=~jnp.isfinite(loss))
    updates, moments = ADAM.update(grads, moments)
    return optax.apply_updates(params, updates), moments


def device_bytes(function: Any, *args: Any) -> int:
    sizes = function.lower(*args).compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(held + sizes.temp_size_in_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    rng, width = np.random.default_rng(0), options.width
    params = list(jnp.asarray(rng.normal(0, width**-0.5, (options.layers, width, width)), "f4"))
    batch = jnp.asarray(rng.normal(size=(options.batch, width)), "f4")
    state = params, ADAM.init(params)
    print(f"Parameters: {sum(w.nbytes for w in params) / 1e6:.1f} MB.", end=" ")
    print(f"Batch: {batch.nbytes / 1e6:.1f} MB. Device: {batch.device.device_kind}.")

    with tempfile.TemporaryDirectory() as folder, ss.Writer(folder) as writer:
        steps = {
            name: jit(functools.partial(train_step, writer, kept), donate_argnums=1)
            for name, (jit, kept) in SIDES.items()
        }
        memory = {name: device_bytes(step, 0, state, batch) for name, step in steps.items()}
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        for turn in range(options.turns + 1):  # The first one compiles.
            for name in list(steps)[:: 1 if turn % 2 else -1]:
                start = time.perf_counter()
                for number in range(STEPS_IN_A_TURN):
                    state = steps[name](number, state, batch)
                jax.block_until_ready(state)
                seconds[name].append((time.perf_counter() - start) / STEPS_IN_A_TURN)
                writer.flush()
        assert not ss.Reader(folder).tags(), "A step was kept, so keep was not always false."

    print(f"{'Kept':30} {'ms':>7} {'ratio':>6} {'device MB':>10} {'more':>7}")
    for name, (_, *taken) in seconds.items():
        ratio = statistics.median(np.divide(taken, seconds["no write"][1:]))
        more = memory[name] - memory["no write"]
        print(f"{name:30} {1e3 * statistics.median(taken):7.1f} {ratio:6.2f}", end=" ")
        print(f"{memory[name] / 1e6:10.1f} {more / 1e6:7.1f}")


if __name__ == "__main__":
    main()
