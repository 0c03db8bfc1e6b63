"""`jit` and `collect`, which have a function's writes leave it as extra outputs.

A callback slows every step, whether or not a write is due, and keeps a program from being cached or
exported. An output does neither. Both functions here trace the user's function, and have `rewrite`
evaluate it again. That gives the results and a `PendingWrites`, which `jit` stores by itself and
`collect` returns.

On its way a write meets one type for each scale:

    DetachedSpec   a call in the code, with all that is static in it
    Pending        that call's executions in one program. An `Outgoing` names each of its arrays
    OutputPlan     the `Pending`s of a program. It is made once, when the program is traced
    PendingWrites  that plan and the arrays of one run, as a pytree that a program can return
    Write          one execution, on the host
"""

import dataclasses
import functools
import inspect
import math
import os
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import jit as _jax_jit

from summarystore._arrays import is_tracer, tracing
from summarystore._errors import SummaryStoreError, warn
from summarystore._jax import jaxprs, rewrite, sharding, steps
from summarystore._jax.detached import DetachedSpec
from summarystore._jax.pending import OutputPlan, StackAxis
from summarystore._write.failures import describe
from summarystore._write.model import is_multiple
from summarystore._write.queue import wait_for_overfull_queues

_Argument = tuple[int | str, int]
"""A position or a keyword, and the number of a leaf of the pytree that is passed there."""

_PERIODS = ("every", "stats_every")

_config: Any = jax.config
_warned_unstored: weakref.WeakSet[DetachedSpec] = weakref.WeakSet()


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
        # The programs go by their level, and by which arguments the host knows.
        self._programs: dict[tuple[int, tuple[_Argument, ...]], Any] = {}
        # These are the arguments that are a step or a writer, in any trace so far.
        self._periods: dict[_Argument, list[int]] = {}
        # These are the arguments that a step is or is computed from, and a tag written at it.
        self._steps: dict[_Argument, str] = {}
        # Of those, these reach a write only by way of the device, where they have 32 bits.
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
                result, pending = program(*args, **kwargs)
            except _NewArgumentsError:  # Nothing has run yet, so choose again.
                continue
            self._programs[key] = program
            if pending is not None:
                pending.submit([np.int64(number) for number in on_host.values()])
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
            return rebuild(results), plan and PendingWrites.of(plan, arrays)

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
                "would cut to 32 bits. A step keeps 64 only if the function is called without "
                "lower() and hands it to write() unchanged. Else count in larger units, or enable "
                "x64."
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
        result, pending = self._stage(*args, **kwargs)
        if pending is not None:
            pending.store()
        return result


def collect(function: Callable[..., Any]) -> Callable[..., tuple[Any, "PendingWrites"]]:
    """Make a function return its writes as a second result, which you store afterwards.

    Use it where something other than `summarystore.jit` compiles the step: `nnx.jit`,
    `eqx.filter_jit`, `pmap` or `jax.export`. Put it directly inside those, and outside `grad` and
    `shard_map`. What is due is decided on the device, so every step reserves memory for all that it
    might write.

    Args:
        function: A function that calls `Writer.write` or `Writer.tap`.

    Returns:
        A function that returns `(result, pending)`. Nothing is written until `pending.store()`,
        so a `pending` that is dropped without that gives a `RuntimeWarning`.

    Example:
        ```python
        @nnx.jit
        @ss.collect
        def train_step(writer, step, model, x):
            loss = jnp.mean(model(x) ** 2)
            writer.write(step, {"loss": loss})
            return loss


        loss, pending = train_step(writer, step, model, x)
        pending.store()
        ```
    """

    @functools.wraps(function, updated=())
    def collected(*args: Any, **kwargs: Any) -> tuple[Any, PendingWrites]:
        pending = PendingWrites(None, [])

        def run(call: Callable[[], Any]) -> Any:
            nonlocal pending
            jaxpr, rebuild = jaxprs.trace(call)
            results, plan, arrays = rewrite.evaluate(jaxpr, {}, (), 0)
            if plan:
                # Outside a trace these may be the caller's own arrays, which it is free to donate.
                pending = PendingWrites.of(plan, arrays if tracing() else sharding.copies(arrays))
            return rebuild(results)

        result = jaxprs.with_nnx_state(run, lambda a: function(*a[0], **a[1]), (args, kwargs))
        return result, pending.expecting_store()

    return collected


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Collected:
    """The static half of `PendingWrites`.

    Attributes:
        plan: What the arrays mean.
        ndim: The first array's number of axes where it was collected, which shows any added since.
        manual: The mesh axes that were manual there, as they are inside `pmap`.
    """

    plan: OutputPlan
    ndim: int
    manual: tuple[StackAxis, ...]


_ELSEWHERE = _Collected(plan=OutputPlan(pendings=(), count=0), ndim=0, manual=())
"""Stands for the writes of a program that another process has exported."""


@jax.tree_util.register_pytree_node_class
class PendingWrites:
    """The writes that one call of a function has made, as a pytree of arrays."""

    def __init__(self, collected: _Collected | None, arrays: Sequence[Any]) -> None:
        self._collected, self.arrays = collected, list(arrays)
        self._complaint: weakref.finalize | None = None

    def expecting_store(self) -> "PendingWrites":
        """Have this warn if it is dropped, or left at exit, before it is stored or passed on."""
        if self._collected is not None and self._collected is not _ELSEWHERE:
            spec = self._collected.plan.pendings[0].spec
            self._complaint = weakref.finalize(self, _warn_unstored, spec)
        return self

    def _withdraw_complaint(self) -> None:
        if self._complaint is not None:
            self._complaint.detach()

    @classmethod
    def of(cls, plan: OutputPlan, arrays: Sequence[jax.Array]) -> "PendingWrites":
        mesh = jax.sharding.get_abstract_mesh()
        manual = tuple(StackAxis(length=mesh.shape[n], mesh_axis=n) for n in mesh.manual_axes)
        return cls(_Collected(plan=plan, ndim=arrays[0].ndim, manual=manual), arrays)

    def store(self) -> None:
        """Hand the writes to their writers, without waiting for the device. Call it once.

        Raises:
            TypeError: It is called inside a traced function.
            SummaryStoreError: The writes were collected inside a `shard_map`, or by a program
                that another process has exported.
        """
        if any(map(is_tracer, self.arrays)):
            raise TypeError("store() is for the host. Return `pending` from the traced function.")
        self.submit(())

    def submit(self, on_host: Sequence[np.int64]) -> None:
        """Store the writes, given the values of the arguments that the host knows."""
        if (collected := self._collected) is None:
            return
        if collected is _ELSEWHERE:
            raise SummaryStoreError(
                "These writes cannot be stored, since their writers stayed in the process that "
                "exported the program. Export it in this process, or leave out store()."
            )
        self._withdraw_complaint()
        plan, arrays = collected.plan, self.arrays
        with jax.transfer_guard("allow"):
            if not isinstance(arrays[0], jax.Array):
                arrays = [jnp.asarray(array) for array in arrays]
            if arrays[0].ndim > collected.ndim or collected.manual:
                plan, arrays = _under_outer_axes(collected, arrays)
            plan.submit([*on_host, *arrays])

    def tree_flatten(self) -> tuple[list[Any], _Collected | None]:
        self._withdraw_complaint()  # Whoever takes it apart makes another one, or has its arrays.
        return self.arrays, self._collected

    @classmethod
    def tree_unflatten(cls, collected: _Collected | None, arrays: Sequence[Any]) -> "PendingWrites":
        pending = cls(collected, arrays)
        has_run = pending.arrays and isinstance(arrays[0], jax.Array) and not is_tracer(arrays[0])
        return pending.expecting_store() if has_run else pending

    def __repr__(self) -> str:
        return f"<summarystore pending writes in {len(self.arrays)} array(s)>"


def _warn_unstored(spec: DetachedSpec) -> None:
    if spec not in _warned_unstored:
        _warned_unstored.add(spec)
        warn(
            f"Writes that summarystore.collect returned were dropped: {describe(spec.tags)} "
            f"from {spec.call_site.file}:{spec.call_site.line}. Call pending.store() after each "
            "call of the step."
        )


def _under_outer_axes(collected: _Collected, arrays: list[Any]) -> tuple[OutputPlan, list[Any]]:
    """Account for axes added after `collect`: those of `pmap` are devices, and others are loops."""
    plan, manual = collected.plan, collected.manual
    added = arrays[0].shape[: arrays[0].ndim - collected.ndim]
    if len(added) < len(manual):
        raise SummaryStoreError(
            "These writes were collected inside a shard_map, which has not stacked them by device. "
            "Put collect outside the shard_map."
        )
    if len(added) == 1 and manual and added[0] < manual[0].length:
        from jax.experimental import multihost_utils

        # pmap gives each host only its own rows.
        mesh = jax.sharding.Mesh(sorted(jax.devices(), key=lambda d: d.process_index), "all")
        arrays = multihost_utils.host_local_array_to_global_array(arrays, mesh, jax.P("all"))
    lengths = added[: len(added) - len(manual)]
    loops = [
        StackAxis(length=length, stride=plan.count * math.prod(lengths[i + 1 :]), may_be_steps=True)
        for i, length in enumerate(lengths)
    ]
    stacked = OutputPlan(
        pendings=[pending.under((*loops, *manual)) for pending in plan.pendings],
        marks=[mark.under((*loops, *manual)) for mark in plan.marks],
        count=plan.count * math.prod(lengths),
    )
    return stacked, arrays


# An exported program can be serialised, but its writers and names stay in this process. So it holds
# only a token, by which this process finds them again.
_exported: weakref.WeakValueDictionary[bytes, _Collected] = weakref.WeakValueDictionary()


def _to_token(collected: _Collected | None) -> bytes:
    if collected is None:
        return b""
    token = next((key for key, known in _exported.items() if known is collected), os.urandom(16))
    _exported[token] = collected
    return token


def _from_token(token: bytes) -> _Collected | None:
    return _exported.get(token, _ELSEWHERE) if token else None


jax.export.register_pytree_node_serialization(
    PendingWrites,
    serialized_name="summarystore.Pending",
    serialize_auxdata=_to_token,
    deserialize_auxdata=_from_token,
)
