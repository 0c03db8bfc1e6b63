"""Counts the hits and false alarms of `check` on small models that really train, and times it.

    python tools/bench/findings.py --seeds 20 21 --keep /tmp/findings
    python tools/bench/findings.py --seeds --steps 10000 100000

There are three families: a scanned transformer, a convolutional network in float16 with a loss
scaler, and an actor-critic that learns to balance a pole. Healthy runs have a warm-up, a decay,
epochs, evaluations and a restart. Each other run has one planted fault, and is a hit only if it
gives exactly one finding, with the right rule, tag, layer and step. The rules were tuned on the
seeds below 20.
"""

import argparse
import functools
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import summarystore as ss

STEPS = 600
HEALTHY = "healthy", "hot"  # The second has three times the learning rate.
FAULTS = "spike", "drift", "blow-up", "nan", "dead", "detached", "range"
STACKED = "qkv", "out", "w", "b", "down"  # The transformer's parameters with an axis of layers.
WATCH = {"stats_every": 1, "every": None}

Tree = Any
Site = Callable[..., jax.Array]


def normal(rng: np.random.Generator, *shape: int, fan_in: int = 0) -> np.ndarray:
    return (rng.normal(size=shape) / np.sqrt(fan_in or shape[-2])).astype(np.float32)


def normalised(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, Tree]:
    loss = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
    return loss.mean(), {"accuracy": (logits.argmax(-1) == labels).mean()}


class Transformer:
    """Predicts sequences that repeat four tokens, which it learns in a sudden transition."""

    # Faults are planted in this ReLU layer, whose parameters are `w` and `b`.
    tag, at, rate, has_scaler = "blocks/mlp", (1,), 3e-3, False
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1.0, weight_decay=0.01))

    def __init__(self, rng: np.random.Generator) -> None:
        self.data = np.tile(rng.integers(16, size=(1088, 4)), 4)[:, :13]
        blocks = {"qkv": normal(rng, 3, 32, 96), "out": normal(rng, 3, 32, 32)}
        blocks |= {"w": normal(rng, 3, 32, 64), "b": np.zeros((3, 64), np.float32)}
        self.params = blocks | {
            "down": normal(rng, 3, 64, 32),
            "embed": normal(rng, 16, 32, fan_in=4),
            "position": normal(rng, 12, 32, fan_in=4),
            "head": np.zeros((32, 16), np.float32),
        }

    @staticmethod
    def loss(params: Tree, tokens: jax.Array, site: Site) -> tuple[jax.Array, Tree]:
        def block(x: jax.Array, layer: Tree) -> tuple[jax.Array, None]:
            q, k, v = jnp.split(normalised(x) @ layer["qkv"], 3, -1)
            scores = ss.tap("blocks/scores", q @ k.mT / 32**0.5)
            weights = jax.nn.softmax(jnp.where(jnp.tri(12, dtype=bool), scores, -jnp.inf))
            x += ss.tap("blocks/attention", weights @ v @ layer["out"])
            hidden = jax.nn.relu(normalised(x) @ layer["w"] + layer["b"])
            hidden = site(hidden, functools.partial(ss.tap, "blocks/mlp"), layer["number"] == 1)
            x += ss.tap("blocks/down", hidden @ layer["down"])
            return ss.tap("blocks", x), None

        x = ss.tap("embed", params["embed"][tokens[:, :-1]] + params["position"])
        layers = {name: params[name] for name in STACKED}
        x, _ = jax.lax.scan(block, x, layers | {"number": jnp.arange(3)})
        return cross_entropy(ss.tap("logits", normalised(x) @ params["head"]), tokens[:, 1:])


class Convolutional:
    """Tells ten noisy patterns apart, in float16, with momentum and a dynamic loss scale."""

    tag, at, rate, has_scaler = "conv2", (), 2e-2, True
    optimiser = optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(1.0, momentum=0.9))

    def __init__(self, rng: np.random.Generator) -> None:
        labels, patterns = rng.integers(10, size=1088), normal(rng, 10, 8, 8, 1, fan_in=1)
        patterns /= rng.choice(
            [1.5, 3.5]
        )  # An easy task takes the loss to zero, where it is noisiest.
        self.data = patterns[labels] + normal(rng, 1088, 8, 8, 1), labels
        self.params = {
            "first": normal(rng, 3, 3, 1, 8, fan_in=5),
            "w": normal(rng, 3, 3, 8, 16, fan_in=36),
            "b": np.zeros(16, np.float32),
            "dense": normal(rng, 256, 32),
            "head": normal(rng, 32, 10),
        }

    @staticmethod
    def loss(params: Tree, batch: Tree, site: Site) -> tuple[jax.Array, Tree]:
        def tap(tag: str, x: jax.Array) -> jax.Array:
            return ss.tap(tag, x.astype(jnp.float16)).astype(jnp.float32)

        def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
            layout = "NHWC", "HWIO", "NHWC"
            return jax.lax.conv_general_dilated(
                x, kernel, (stride,) * 2, "SAME", None, None, layout
            )

        x = tap("conv1", jax.nn.relu(convolve(batch[0], params["first"], 1)))
        x = jax.nn.relu(convolve(x, params["w"], 2) + params["b"])
        x = site(x, functools.partial(tap, "conv2"))
        x = tap("dense", jax.nn.relu(x.reshape(len(x), -1) @ params["dense"]))
        return cross_entropy(tap("logits", x @ params["head"]), batch[1])


class ActorCritic:
    """Balances 16 poles. Its data, its returns and its value loss all change as it learns."""

    tag, at, rate, has_scaler = "hidden2", (), 3e-3, False
    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1.0))
    data = None

    def __init__(self, rng: np.random.Generator) -> None:
        self.params = {
            "first": normal(rng, 4, 32),
            "w": normal(rng, 32, 32),
            "b": np.zeros(32, np.float32),
            "policy": normal(rng, 32, 2) / 100,
            "value": normal(rng, 32, 1),
        }

    @staticmethod
    def act(params: Tree, x: jax.Array, site: Site) -> tuple[jax.Array, jax.Array]:
        x = ss.tap("hidden1", jnp.tanh(x * jnp.array([1, 1, 10, 1]) @ params["first"]))
        x = site(jax.nn.relu(x @ params["w"] + params["b"]), functools.partial(ss.tap, "hidden2"))
        return ss.tap("logits", x @ params["policy"]), ss.tap("value", x @ params["value"])[..., 0]

    @classmethod
    def play(cls, params: Tree, world: Tree, key: jax.Array) -> tuple[Tree, Tree, Tree]:
        """Return the world 16 moves later, a batch, and the mean return of the ended episodes."""

        def move(world: Tree, key: jax.Array) -> tuple[Tree, Tree]:
            state, age = world
            action = jax.random.categorical(key, cls.act(params, state, lambda x, _: x)[0])
            _, speed, angle, spin = state.T
            push = (20.0 * action - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
            turn = 9.8 * jnp.sin(angle) - jnp.cos(angle) * push
            turn /= 2 / 3 - jnp.cos(angle) ** 2 / 22
            new = state + 0.02 * jnp.stack(
                [speed, push - turn * jnp.cos(angle) / 22, spin, turn], 1
            )
            done = (abs(new[:, 0]) > 2.4) | (abs(new[:, 2]) > 0.21) | (age >= 499)
            fresh = jax.random.uniform(key, new.shape, minval=-0.05, maxval=0.05)
            world = jnp.where(done[:, None], fresh, new), jnp.where(done, 0, age + 1)
            return world, (state, action, done, age + 1)

        def discount(later: jax.Array, done: jax.Array) -> tuple[jax.Array, jax.Array]:
            return (1 + 0.98 * later * ~done,) * 2

        world, (states, actions, done, ages) = jax.lax.scan(move, world, jax.random.split(key, 16))
        last = cls.act(params, world[0], lambda x, _: x)[1]
        _, returns = jax.lax.scan(discount, last, done, reverse=True)
        episodes = {"episode_return": (ages * done).sum() / done.sum()}  # NaN if none ended.
        return world, (states.swapaxes(0, 1), actions.T, returns.T), episodes

    @classmethod
    def loss(cls, params: Tree, batch: Tree, site: Site) -> tuple[jax.Array, Tree]:
        states, actions, returns = batch
        logits, values = cls.act(params, states, site)
        surprise = optax.softmax_cross_entropy_with_integer_labels(logits, actions)
        gain = jax.lax.stop_gradient(returns - values)
        terms = {
            "policy_loss": (surprise * (gain - gain.mean()) / (gain.std() + 1e-8)).mean(),
            "value_loss": ((returns - values) ** 2).mean(),
            "entropy": -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1).mean(),
        }
        return terms["policy_loss"] + 0.02 * terms["value_loss"] - 0.01 * terms["entropy"], terms


FAMILIES = {"transformer": Transformer, "convolutional": Convolutional, "actor-critic": ActorCritic}


def knobs_at(step: int, case: str, onset: int) -> dict[str, np.float32]:
    """The numbers by which one compiled step plants each fault."""
    knobs = {"three": 1.0, "weights": 1.0, "bias": 0.0, "gradient": 1.0, "peak": 0.0}
    knobs["rate"] = 3.0 if case == "hot" else 1.0
    match case:
        case "spike" if step == onset:  # Three examples are far too large.
            knobs["three"] = 30.0
        case "nan" if step == onset:
            knobs["three"] = np.nan
        case "drift" if step >= onset:  # As from a weight decay with the wrong sign.
            knobs["weights"] = 1.015
        case "blow-up" if step >= onset:
            knobs["weights"] = 3.0
        case "dead" if step == onset:
            knobs["bias"] = -1000.0
        case "detached":  # As from a stray stop_gradient.
            knobs["gradient"] = 0.0
        case "range":
            knobs["peak"] = 32752 * 2 ** ((step - onset) / 1000)
    return {name: np.float32(value) for name, value in knobs.items()}


@functools.cache
def compiled_step(family: Any) -> Callable[..., Tree]:
    def train_step(writer: ss.Writer, step: int, state: Tree, batch: Tree, knobs: Tree) -> Tree:
        def site(x: jax.Array, tap: Site, is_here: Any = True) -> jax.Array:
            x = x.at[:3].multiply(jnp.where(is_here, knobs["three"], 1))
            unit = jnp.where(knobs["peak"], knobs["peak"] / jax.lax.stop_gradient(x.max()), 1)
            x = tap(x * unit) / unit
            return jnp.where(is_here & (knobs["gradient"] == 0), jax.lax.stop_gradient(x), x)

        def scaled_loss(params: Tree) -> tuple[jax.Array, Tree]:
            watched = writer.capture(
                step, lambda p: family.loss(p, batch, site), grad=True, **WATCH
            )
            loss, curves = watched(params)
            return loss * scale, curves | {"loss": loss}

        params, moments, scale, world, key = state
        params = params | {
            "w": jnp.asarray(params["w"]).at[family.at].multiply(knobs["weights"]),
            "b": jnp.asarray(params["b"]).at[family.at].add(knobs["bias"]),
        }
        episodes = {}
        if family is ActorCritic:
            world, batch, episodes = family.play(params, world, jax.random.fold_in(key, step))
        grads, curves = jax.grad(scaled_loss, has_aux=True)(params)
        grads = jax.tree.map(lambda each: each / scale, grads)
        rate = optax.warmup_cosine_decay_schedule(0, family.rate, 60, STEPS, family.rate / 20)(step)
        updates, new_moments = family.optimiser.update(grads, moments, params)
        new = jax.tree.map(lambda p, u: p + rate * knobs["rate"] * u, params, updates), new_moments
        norm = optax.tree.norm(grads)
        curves |= episodes | {"grad_norm": norm, "lr": rate, "examples": 32.0 * step}
        if family.has_scaler:
            is_finite = jnp.isfinite(norm)
            new = jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, (params, moments))
            scale *= jnp.where(is_finite, jnp.where(step % 25 == 24, 2, 1), 0.5)
            curves["loss_scale"] = scale = jnp.maximum(scale, 1)
        writer.write(step, curves)
        for name in grads:
            axis = 0 if family is Transformer and name in STACKED else None
            arrays = {f"grads/{name}": grads[name], f"params/{name}": new[0][name]}
            writer.write(step, arrays, stats_axis=axis, **WATCH)
        return *new, scale, world, key

    return ss.jit(train_step)


@functools.cache
def compiled_evaluation(family: Any) -> Callable[..., Tree]:
    return jax.jit(lambda params, batch: family.loss(params, batch, lambda x, *_: x))


def onset_of(seed: int) -> int:
    return 200 + 37 * seed % 120


def train(folder: Path, family: Any, case: str, seed: int) -> None:
    """Train in two jobs. The second goes back to a checkpoint of step 120."""
    model = family(np.random.default_rng(seed))
    world = jnp.zeros((16, 4)), jnp.zeros(16, int)
    scale = jnp.float32(2**17 if family.has_scaler else 1)
    params = jax.tree.map(jnp.asarray, model.params)
    checkpoint = params, family.optimiser.init(params), scale, world, jax.random.key(seed)

    def examples(chosen: np.ndarray) -> Tree:
        return jax.tree.map(lambda column: column[chosen], model.data)

    for steps in range(150), range(120, STEPS):
        state = checkpoint
        with ss.Writer(folder) as writer:
            for step in steps:
                if step == 120:
                    checkpoint = state
                epoch, position = divmod(step, 32)
                order = np.random.default_rng([seed, epoch]).permutation(1024).reshape(32, 32)
                knobs = knobs_at(step, case, onset_of(seed))
                state = compiled_step(family)(writer, step, state, examples(order[position]), knobs)
                if model.data is not None and position % 16 == 15:
                    held_out = examples(np.arange(1024, 1088))
                    loss, curves = compiled_evaluation(family)(state[0], held_out)
                    writer.write(step, {"eval": curves | {"loss": loss}, "epoch": epoch})


def is_hit(reader: ss.Reader, family: Any, case: str, seed: int) -> bool:
    onset, layer = onset_of(seed), (f"act/{family.tag}", family.at)
    findings = reader.check()
    if len(findings) != 1:
        return False
    found, rule, places, steps = findings[0], case, [layer], range(onset, onset + 1)
    step, place = found.step, (found.tag, found.at)
    match case:
        case "nan":
            rule = "nonfinite"
            if found.growth:  # It came out of the blue.
                return False
        case "drift":  # The weights are the cause, and their layer's output is its first sign.
            rule, places, steps = (
                "growth",
                [layer, ("params/w", family.at)],
                range(onset - 40, onset + 41),
            )
        case "blow-up":
            if not (growth := found.growth):
                return False
            rule, places, steps = (
                "nonfinite",
                [layer, ("params/w", family.at)],
                range(onset - 1, onset + 2),
            )
            step, place = growth.step, (growth.tag, growth.at)
        case "detached":
            rule, places, steps = "dead", [(f"{layer[0]}/grad", family.at)], range(1)
    return found.rule == rule and place in places and step in steps


def trial(folder: Path, seeds: list[int], verbose: bool) -> None:
    cases = *HEALTHY, *FAULTS
    print(f"| Family | {' | '.join(cases)} |\n|{'---|' * (len(cases) + 1)}")
    for name, family in FAMILIES.items():
        right: Counter[str] = Counter()
        own = [case for case in cases if case != "range" or family.has_scaler]
        for case, seed in ((case, seed) for case in own for seed in seeds):
            if not (log := folder / f"{name}-{case}-{seed}").exists():
                train(log, family, case, seed)
            reader = ss.Reader(log)
            is_right = not reader.check() if case in HEALTHY else is_hit(reader, family, case, seed)
            right[case] += is_right
            if verbose or not is_right:
                print(f"{'' if is_right else 'WRONG: '}{log.name}, onset {onset_of(seed)}")
                print(reader.check())
        cells = [f"{right[case]} of {len(seeds)}" if case in own else "" for case in cases]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def scale(folder: Path, tags: int, lengths: list[int]) -> None:
    from reading import measure, write_statistics

    print("\n| Log | CPU | Memory |\n|---|---|---|")
    for steps in lengths:
        if not (log := folder / f"{tags}x{steps}").exists():
            write_statistics(log, tags, steps)
        seconds, memory, _ = measure(log, "main(['check', path])")
        print(f"| {tags:,} tags x {steps:,} steps | {seconds:.1f} s | {memory / 1e6:,.0f} MB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="*", default=[20])
    parser.add_argument("--tags", type=int, default=1000)
    parser.add_argument("--steps", type=int, nargs="*", default=[10_000], help="of the timed logs")
    parser.add_argument("--keep", type=Path, help="a folder to keep the logs in, and reuse them")
    parser.add_argument("--verbose", action="store_true", help="also print the right answers")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        if arguments.seeds:
            trial(folder, arguments.seeds, arguments.verbose)
        if arguments.steps:
            scale(folder, arguments.tags, arguments.steps)


if __name__ == "__main__":
    main()
