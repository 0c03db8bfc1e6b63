"""`summarystore.jit`, which has a function's writes leave it as extra outputs.

A callback slows every step, whether or not a write is due, and keeps a program from being cached or
exported. An output does neither. A write takes this way:

1. Once for each program, `Jitted._program` traces the user's function, which stages the writes.
   `rewrite` evaluates it again, and gives the results, the writes' arrays and their `OutputPlan`.
2. At each step, `Jitted.__call__` runs the program, and hands those arrays to `fetch`.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import jit as _jax_jit

from summarystore._arrays import is_tracer, tracing
from summarystore._jax import fetch, jaxprs, rewrite, steps
from summarystore._write.model import is_multiple
from summarystore._write.queue import wait_for_overfull_queues

_Argument = tuple[int | str, int]
"""A position or a keyword, and the number of a leaf of the pytree that is passed there."""

_PERIODS = ("every", "stats_every")

_config: Any = jax.config


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile a function as `jax.jit` does, with its writes as outputs instead of callbacks.

    The outputs reach the writer in the background, so a call does not wait for the device. Inside
    another trace this is plain `jax.jit`.

    Pass the step as a Python or numpy integer, and hand it to `write` unchanged. The host then
    knows what is due, and steps at which a write is not due run a program without it. With
    `keep` or `on_nonfinite`, or with a step or `when` on the device, every step reserves memory for
    all that it might write.

    Like `jax.jit`, it does not change its arguments in place. For a flax nnx step that does, use
    `collect` inside `nnx.jit`.

    Args:
        function: The function to compile. Leave it out to get a decorator with `options`.
        **options: Those of `jax.jit`, such as `donate_argnums`.

    Returns:
        A function with the same arguments and results, and with `lower`, `trace` and `eval_shape`.

    Raises:
        OverflowError: At a call, a step is computed from a numpy argument that needs over 32 bits.
        TypeError: At a call, the function updates an nnx optimizer in place and does not return it.
        SummaryStoreError: Before a call runs, a writer's queue is full, and its storage has been
            failing for longer than the deadline.

    Example:
        ```python
        @ss.jit(donate_argnums=2)
        def train_step(writer, step, params, batch):
            loss, grads = jax.value_and_grad(loss_of)(params, batch)
            writer.write(step, {"loss": loss})
            writer.write(step, {"grad": grads}, every=100, stats_every=1)
            return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
        ```
    """
    return functools.partial(jit, **options) if function is None else Jitted(function, options)


class _NewArgumentsError(Exception):
    """A trace has found uses of the arguments that the host did not take into account."""


class Jitted:
    """A function that `jit` has wrapped. It has a program for each period of its writes.

    A call runs the program of the longest period that is due, which is its *level*. That program
    has the writes of all shorter periods too, and the host passes over those that are not due. So
    the number of programs is small, and all hosts choose alike, by the step alone.

    Say a step writes "loss" at every step, "grad" every 10 and "params" every 25:

        step  level  the program has      the host stores
        7     1      loss                 loss
        20    10     loss, grad           loss, grad
        25    25     loss, grad, params   loss, params
        50    25     loss, grad, params   loss, grad, params
    """

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        function = _refusing_lost_updates(function)
        self._plain: Any = _jax_jit(function, **options)
        # All programs call this jit, whose cache lets them share one trace of the function.
        static = {n: options[n] for n in ("static_argnums", "static_argnames") if n in options}
        self._traced: Any = _jax_jit(function, **static)
        # Maps a level, and the arguments that the host knows, to the program for those.
        self._programs: dict[tuple[int, tuple[_Argument, ...]], Any] = {}
        # Maps each argument that is a step or a writer, in any trace so far, to its periods.
        self._periods: dict[_Argument, list[int]] = {}
        # Maps each argument that a step is, or is computed from, to a tag that is written at it.
        self._steps: dict[_Argument, str] = {}
        # The part of `_steps` that reaches a write only by way of the device, and so in 32 bits.
        self._narrowed: dict[_Argument, str] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracing() or _config.jax_disable_jit:
            return self._plain(*args, **kwargs)
        wait_for_overfull_queues()
        while True:
            for argument, tag in self._narrowed.items():
                _check_fits(_leaf_at(argument, args, kwargs), tag)
            level, on_host = 1, {}
            for argument, periods in self._periods.items():
                if (number := _host_integer(_leaf_at(argument, args, kwargs))) is not None:
                    on_host[argument] = number
                    level = max([level, *[p for p in periods if is_multiple(number, p)]])
            key = level, tuple(on_host)
            program = self._programs.get(key) or self._program(*key)
            try:
                result, (plan, arrays) = program(*args, **kwargs)
            except _NewArgumentsError:  # Nothing has run yet, so choose again.
                continue
            self._programs[key] = program
            if plan:
                fetch.submit(plan, [*map(np.int64, on_host.values()), *arrays], may_raise=False)
            return result

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Trace the program that decides on the device what is due, and so suits every step."""
        program = self._programs.setdefault((1, ()), self._program(1, ()))
        try:
            return _Stage(program.trace(*args, **kwargs), self._compiled_steps())
        except _NewArgumentsError:
            return self.trace(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """Lower the program that `trace` gives. Once compiled, it stores its writes when called."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Return the shapes and dtypes of the results, without running or writing anything."""
        return self._plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forget all traces and compiled programs."""
        for jitted in (self._plain, self._traced, *self._programs.values()):
            jitted.clear_cache()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._function, self._options)

    def _compiled_steps(self) -> dict[_Argument, str]:
        """Return `_steps` for a compiled program, which is called without the static arguments."""
        static = set(np.ravel(self._options.get("static_argnums", ())).tolist()) - {None}
        if names := np.ravel(self._options.get("static_argnames") or ()).tolist():
            parameters = inspect.signature(self._function).parameters
            static |= {position for position, name in enumerate(parameters) if name in names}
        return {
            (key if isinstance(key, str) else key - sum(i < key for i in static), number): tag
            for (key, number), tag in self._steps.items()
        }

    def _program(self, level: int, on_host: tuple[_Argument, ...]) -> Any:
        @functools.wraps(self._function, updated=())
        def program(*args: Any, **kwargs: Any) -> Any:
            jaxpr, rebuild = jaxprs.trace(lambda: self._traced(*args, **kwargs))
            integers = {
                id(leaf): (key, number)
                for key, tree in (*enumerate(args), *kwargs.items())
                for number, leaf in enumerate(jax.tree.leaves(tree))
                if is_tracer(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
            }
            origins = steps.origins_in(jaxpr, (), [integers.get(id(x)) for x in jaxpr.consts])
            self._learn(jaxpr, origins)
            results, plan, arrays = rewrite.evaluate(jaxpr, origins, on_host, level)
            return rebuild(results), (plan, arrays)

        options = dict(self._options)
        if "out_shardings" in options:
            options["out_shardings"] = options["out_shardings"], None
        return _jax_jit(program, **options)

    def _learn(self, jaxpr: Any, origins: steps.Origins) -> None:
        """Give up the trace that is under way if it shows a step or a period that was not known."""
        known = {(argument, n) for argument, periods in self._periods.items() for n in periods}
        found: set[tuple[Any, int]] = set()
        unchanged = set()
        for spec, arguments in steps.output_writes(jaxpr, origins):
            found |= {(argument, 1) for argument in arguments.values()}
            if "step" in arguments:
                unchanged.add(spec)
                found |= {(arguments["step"], spec.known.get(n) or 1) for n in _PERIODS}
        labels = {variable: frozenset([argument]) for variable, argument in origins.items()}
        narrowed: dict[Any, str] = {}
        for spec, sources in steps.step_sources(jaxpr, labels):
            tags: dict[Any, str] = dict.fromkeys(sources, spec.tags[0])
            self._steps = self._steps | tags
            narrowed |= {} if spec in unchanged else tags
        if found - known or narrowed.keys() - self._narrowed:
            periods: dict[_Argument, list[int]] = {}
            for argument, period in sorted(found | known, key=repr):
                periods.setdefault(argument, []).append(period)
            self._periods, self._narrowed = periods, self._narrowed | narrowed
            raise _NewArgumentsError


def _leaf_at(argument: _Argument, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    key, number = argument
    tree = kwargs.get(key) if isinstance(key, str) else args[key] if key < len(args) else None
    leaves = [tree] if type(tree) is int else jax.tree_util.tree_leaves(tree)
    return leaves[number] if number < len(leaves) else None


def _host_integer(leaf: object) -> int | None:
    if isinstance(leaf, np.generic | np.ndarray) and not leaf.ndim and leaf.dtype.kind in "iu":
        return int(leaf)
    return leaf if type(leaf) is int else None


def _check_fits(leaf: object, tag: str) -> None:
    """Raise if JAX would change a numpy integer on its way in. It does raise for a Python int."""
    if isinstance(leaf, np.generic | np.ndarray) and leaf.dtype.kind in "iu":
        given = np.asarray(leaf)
        changed = given[given.astype(jax.dtypes.canonicalize_dtype(given.dtype)) != given]
        if changed.size:
            raise OverflowError(
                f"The step of {tag!r} comes from an argument that holds {changed[0]}, which JAX "
                "would cut to 32 bits. To keep all 64 bits, hand the argument to write() "
                "unchanged, and call the function without lower(). Or count in larger units, or "
                "enable x64."
            )


def _refusing_lost_updates(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, made to raise if it steps an nnx optimizer and returns nothing of that.

    nnx objects pass through `jax.jit` as copies, so such a step would log and never train. The
    parameters do not tell, since `nnx.scan` and the like write them back even if unchanged.
    """

    @functools.wraps(function, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        if (nnx := sys.modules.get("flax.nnx")) is None:
            return function(*args, **kwargs)
        nodes = jax.tree.leaves((args, kwargs), lambda node: isinstance(node, nnx.Variable))
        variables = [node for node in nodes if isinstance(node, (nnx.Param, nnx.OptState))]
        before = jax.tree.leaves(variables)
        result = function(*args, **kwargs)
        changed = set(map(id, jax.tree.leaves(variables))).difference(map(id, before))
        optimizers = jax.tree.leaves([x for x in variables if isinstance(x, nnx.OptState)])
        has_stepped = not changed.isdisjoint(map(id, optimizers))
        if has_stepped and changed.isdisjoint(map(id, jax.tree.leaves(result))):
            raise TypeError(
                "The step updates an nnx optimizer in place, and does not return it. "
                "summarystore.jit, like jax.jit, works on copies, so the model would never train. "
                "Compile it with nnx.jit(summarystore.collect(f)) and store() its second result, "
                "or return the model and the optimizer."
            )
        return result

    return checked


class _Stage:
    """A traced, lowered or compiled program, which hides the writes' outputs from its caller."""

    def __init__(self, stage: Any, narrowed: Mapping[_Argument, str]) -> None:
        self._stage, self._narrowed = stage, narrowed

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stage, name)
        return found[0] if name in ("out_info", "output_shardings", "output_formats") else found

    def lower(self, **options: Any) -> "_Stage":
        return _Stage(self._stage.lower(**options), self._narrowed)

    def compile(self, *args: Any, **options: Any) -> "_Stage":
        return _Stage(self._stage.compile(*args, **options), self._narrowed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wait_for_overfull_queues()
        for argument, tag in self._narrowed.items():
            _check_fits(_leaf_at(argument, args, kwargs), tag)
        result, (plan, arrays) = self._stage(*args, **kwargs)
        if plan:
            fetch.submit(plan, arrays, may_raise=False)
        return result
