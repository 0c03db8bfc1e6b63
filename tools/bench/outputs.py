"""What `ss.jit` costs a step, beside the plain step, arrays returned by hand, and `jax.jit`.

The sides take turns, in blocks of ten steps. A ratio is the median over those turns.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import summarystore as ss

Step = Callable[[int, Any], Any]
"""Takes the step's number and the parameters, and gives the next parameters."""


def parameters(leaves: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {f"w{n:03d}": jnp.asarray(rng.normal(size=(32, 32)), "f4") for n in range(leaves)}


def update(params: Any) -> tuple[Any, Any, Any]:
    def loss_of(params: Any) -> Any:
        return jnp.stack([jnp.sum(jnp.tanh(w) ** 2) for w in params.values()]).mean()

    loss, grads = jax.value_and_grad(loss_of)(params)
    return jax.tree.map(lambda w, g: w - 0.01 * g, params, grads), loss, grads


def plain_step(step: Any, params: Any) -> Any:
    return update(params)[:2]


def rarely_writing(writer: ss.Writer, step: Any, params: Any) -> Any:
    params, loss, grads = update(params)
    writer.write(step, {"loss": loss, "grad": grads}, every=10**9)
    return params, loss


def writing(writer: ss.Writer, step: Any, params: Any) -> Any:
    params, loss, grads = update(params)
    writer.write(step, {"loss": loss})
    writer.write(step, {"grad": grads}, every=10)
    return params, loss


def by_hand(writer: ss.Writer) -> Step:
    jitted = jax.jit(lambda with_grads, params: update(params)[: 2 + with_grads], static_argnums=0)

    def step(number: int, params: Any) -> Any:
        params, loss, *grads = jitted(number % 10 == 0, params)
        writer.write(number, {"loss": loss, "grad": grads or None})
        return params

    return step


def first_result(function: Callable[..., Any], *bound: Any) -> Step:
    return lambda number, params: function(*bound, number, params)[0]


def take_turns(sides: Mapping[str, Step], params: Any, turns: int, after: Any) -> dict[str, Any]:
    """Each side's seconds for a step in each turn. `after` runs before a block's clock stops."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(turns + 1):
        for name in list(sides)[:: 1 if turn % 2 else -1]:
            current, start = params, time.perf_counter()
            for number in range(10 * turn + 10, 10 * turn + 20):
                current = sides[name](number, current)
            jax.block_until_ready(current)
            after()
            seconds[name].append((time.perf_counter() - start) / 10)
    return {name: np.array(times[1:]) for name, times in seconds.items()}


def ms(seconds: Any) -> str:
    return f"{statistics.median(seconds) * 1000:.3g} ms"


def quiet_rows(writer: ss.Writer, leaves: int, turns: int) -> Iterator[list[str]]:
    sides = {
        "plain": first_result(jax.jit(plain_step)),
        "ours": first_result(ss.jit(rarely_writing), writer),
        "callbacks": first_result(jax.jit(rarely_writing), writer),
    }
    times = take_turns(sides, parameters(leaves), turns, lambda: None)
    more = statistics.median(times["ours"] - times["plain"]) * 1e6
    ratio = f"{statistics.median(times['ours'] / times['plain']):.2f}× ({more:+,.0f} µs)"
    title = f"A {leaves}-leaf step whose writes are not due"
    yield [title, ms(times["ours"]), f"no writes: {ms(times['plain'])}", ratio]
    ratio = f"{statistics.median(times['ours'] / times['callbacks']):.2f}×"
    yield ["", "", f"`jax.jit`: {ms(times['callbacks'])}", ratio]


def dispatch_rows(writer: ss.Writer) -> Iterator[list[str]]:
    def slow(step: Any, x: Any) -> Any:
        return writer.tap(
            step, "slow", jax.lax.fori_loop(0, 20, lambda _, y: jnp.tanh(y @ y), x)[0]
        )

    x, returned = jnp.eye(512), {}
    for name, step in {"ours": ss.jit(slow), "callbacks": jax.jit(slow)}.items():
        returned[name] = []
        for number in range(9):
            start = time.perf_counter()
            result = step(number, x)
            returned[name].append(time.perf_counter() - start)
            result.block_until_ready()
    title = "Dispatch of a long step that writes returns after"
    yield [title, ms(returned["ours"]), f"`jax.jit`: {ms(returned['callbacks'])}", ""]


def writing_rows(writer: ss.Writer, leaves: int, turns: int) -> Iterator[list[str]]:
    sides = {
        "plain": first_result(jax.jit(plain_step)),
        "ours": first_result(ss.jit(writing), writer),
        "hand": by_hand(writer),
        "callbacks": first_result(jax.jit(writing), writer),
    }
    times = take_turns(sides, parameters(leaves), turns, writer.flush)
    ratio = f"{statistics.median(times['ours'] / times['hand']):.2f}×"
    title = f"The {leaves}-leaf step with its loss, and all gradients every 10th, until flushed"
    yield [
        title,
        ms(times["ours"]),
        f"returned by hand, written eagerly: {ms(times['hand'])}",
        ratio,
    ]
    ours, theirs = (times[name] - times["plain"] for name in ("ours", "callbacks"))
    ratio = f"{statistics.median(ours / theirs):.2f}×"
    yield ["... of which beyond the plain step", ms(ours), f"`jax.jit`: {ms(theirs)}", ratio]


def compile_rows(turns: int) -> Iterator[list[str]]:
    def seconds(side: str) -> float:
        command = [sys.executable, __file__, f"--compile={side}"]
        return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    ours, plain = np.transpose([[seconds("ours"), seconds("plain")] for _ in range(turns)]).min(1)
    title = "Compiling the quiet 600-leaf program"
    yield [title, f"{ours:.2f} s", f"no writes: {plain:.2f} s", f"{ours / plain:.2f}×"]


def first_call_secs(writer: ss.Writer, side: str) -> float:
    step = (
        functools.partial(ss.jit(rarely_writing), writer) if side == "ours" else jax.jit(plain_step)
    )
    params, start = parameters(600), time.perf_counter()
    jax.block_until_ready(step(1, params))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark outputs", description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--leaves", type=int, default=600, help="of the larger step")
    parser.add_argument(
        "--no-compile",
        action="store_true",
        help="do not time compiling, whose second process cannot share a TPU",
    )
    parser.add_argument("--compile", choices=["ours", "plain"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ss.Writer(folder) as writer:
        if args.compile:
            return print(first_call_secs(writer, args.compile))
        print("| Work | `ss.jit` | Beside | Ratio |\n|---|---|---|---|")
        for rows in (
            quiet_rows(writer, args.leaves, args.turns),
            quiet_rows(writer, 10, 20 * args.turns),
            dispatch_rows(writer),
            writing_rows(writer, args.leaves, args.turns),
            () if args.no_compile else compile_rows(max(1, args.turns // 5)),
        ):
            for row in rows:
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
