"""Evaluates a traced function again, and keeps each write's operands instead of making the write.

`evaluate` is the entry. It returns the function's results, and the arrays of its writes as extra
outputs with the `OutputPlan` that says what they are. This runs after `grad`, `vmap` and remat have
had their turn, so their rules have already put each write, and each tap of a gradient, where it
belongs. What is left to do is to return arrays from the higher-order primitives:

- A `scan` stacks them as extra results, so the stacked axis is the position in the loop.
- A `cond` gives every branch the outputs of all branches, and a flag for the one that was taken.
- A `shard_map` stacks them by device.
- An inner `jit`, a remat or a custom derivative is inlined.
- A `while_loop` has no length to stack by, so its writes stay callbacks. So do those of a `scan`
  over many steps.

`steps` says which of these an equation is, and which of a write's controls the host knows. Each
write becomes a `Pending` in `_Collector._write`. After each run, `fetch.submit` gets the outputs.
"""

import dataclasses
import functools
import logging
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from summarystore._arrays import is_tracer
from summarystore._errors import warn
from summarystore._jax import compat, control_flow, jaxprs, reduce, steps
from summarystore._jax.detached import DetachedSpec
from summarystore._jax.pending import Outgoing, OutputPlan, Pending, StackAxis, take_arrays
from summarystore._jax.primitive import with_controls, write_p
from summarystore._jax.steps import Inner, Origins
from summarystore._write import order, queue
from summarystore._write.model import Controls, Flag

# Writes whose statistics are due together share these controls.
_STATISTICS_CONTROLS = ("step", "stats_every", "when", "writer")
_MAX_WAITING_BYTES = 128 << 20  # Arrays that wait for a shared branch cannot be freed meanwhile.

_logged: weakref.WeakSet[DetachedSpec] = weakref.WeakSet()


def evaluate(
    jaxpr: Any, origins: Origins, on_host: Sequence[Hashable], level: int
) -> tuple[list[Any], OutputPlan | None, list[jax.Array]]:
    """Return the results of a jaxpr that has no arguments, and its writes' plan and arrays.

    Args:
        jaxpr: The traced function. Its arguments are among its constants.
        origins: Which variables are which arguments.
        on_host: The arguments that the host knows. They need not come back from the device, where
            they have only 32 bits. The caller gives `fetch.submit` their values in this order,
            and then the arrays.
        level: A write whose step the host knows is left out if its period is longer than this.
    """
    known = {argument: Outgoing(number=i) for i, argument in enumerate(on_host)}
    collector = _Collector(known, level)
    results = collector.evaluate(jaxpr, origins)
    collector.run_branches()
    if not (pendings := collector.pendings):
        return results, None, []
    _warn_of_reserve(pendings)
    for pending in pendings:
        for words, decoder in pending.statistics:
            if words.array.ndim > len(words.axes) + len(pending.lanes) + 2:
                words.array = reduce.merge_blocks(words.array, decoder.rows)
    if not collector.callback_starts:
        pendings = _with_joined_statistics(pendings)
    if all(x.array is None for p in pendings for x in p.small_arrays() + p.value_arrays()):
        # The writes hold only numpy arrays. Some output must still tell when the program has run,
        # and on which hosts, so the first write gets a condition that is always true.
        pendings[0].taken.append(Outgoing(array=jnp.asarray(True)))
    plan = OutputPlan(
        pendings=pendings, count=collector.count, callback_starts=collector.callback_starts
    )
    return results, plan, take_arrays([*pendings, *collector.callback_starts], first=len(on_host))


@dataclasses.dataclass(kw_only=True)
class _SharedBranch:
    """The reductions of writes with one schedule, which wait in order to run in one `cond`.

    On a GPU, each `cond` makes the host wait for its predicate, and a captured model has hundreds
    of writes.

    Attributes:
        is_due: The traced flag of that schedule.
        mesh: The abstract mesh that is in force at the writes.
        reductions: For each, where its arrays go, and the function that computes them.
        size_bytes: The size of the arrays that they read.
    """

    is_due: jax.Array
    mesh: Any
    reductions: list[tuple[list[Outgoing], Callable[[], Sequence[jax.Array]]]]
    size_bytes: int = 0

    def run(self) -> None:
        with jax.sharding.use_abstract_mesh(self.mesh):
            results = reduce.or_zeros(self.is_due, lambda: [f() for _, f in self.reductions])
        for (outputs, _), arrays in zip(self.reductions, results, strict=True):
            for each, array in zip(outputs, arrays, strict=True):
                each.array = array


class _Collector:
    """Gathers the writes of a function, or of one loop body, branch or shard_map in it.

    Attributes:
        pendings: The writes so far.
        callback_starts: As in `OutputPlan`.
        count: How many places those take in execution order.
    """

    def __init__(
        self, on_host: Mapping[Hashable, Outgoing], level: int, parent: "_Collector | None" = None
    ) -> None:
        self.pendings: list[Pending] = []
        self.callback_starts: list[Pending] = []
        self.count = 0
        self._on_host, self._level, self._parent = on_host, level, parent
        self._is_in_scan: bool = parent is not None and parent._is_in_scan
        self._outgoing: list[Outgoing] = []
        # Tracers are not hashable, so these two go by id. Each entry holds on to its tracer, which
        # keeps that id from being used again.
        self._by_id: dict[int, tuple[jax.Array, Outgoing]] = {}
        self._from_parent: dict[int, tuple[jax.Array, jax.Array]] = {}
        self._branches: dict[Hashable, _SharedBranch] = {}
        self._held: list[jax.Array] = []  # The controls whose ids are in the branches' keys.

    def evaluate(self, jaxpr: Any, origins: Origins, *operands: Any) -> list[Any]:
        return jaxprs.function(jaxpr, lambda eqn: self._replacement(eqn, origins))(*operands)

    def run_branches(self) -> None:
        """Run the reductions that still wait. This must happen before the scope ends."""
        for branch in self._branches.values():
            branch.run()
        self._branches, self._held = {}, []

    def _replacement(self, eqn: JaxprEqn, origins: Origins) -> jaxprs.Function | None:
        if eqn.primitive is write_p:
            arguments = steps.control_origins(eqn, origins)
            return functools.partial(self._write, eqn.params["spec"], arguments)
        if eqn.primitive is control_flow.use_p:  # Its effect would slow the program's dispatch.
            return lambda _: []
        if not steps.has_writes(eqn):
            return None
        if not steps.can_output(eqn):
            return functools.partial(self._leave_to_callbacks, eqn)
        (name, params), inners = jaxprs.name_and_params(eqn), steps.inner_jaxprs(eqn, origins)
        if name == "cond":
            return functools.partial(self._cond, inners)
        if name == "scan":
            return functools.partial(self._scan, eqn, *inners)
        rules = {"shard_map": self._shard_map, "jit": self._jit, "remat2": self._remat}
        if name in ("closed_call", "eval_jaxpr"):
            return functools.partial(self.evaluate, *inners[0])
        return functools.partial(rules.get(name, self._custom_derivative), params, *inners)

    def _write(
        self, spec: DetachedSpec, arguments: Mapping[str, Hashable], *operands: Any
    ) -> list[Any]:
        traced, values = spec.split(operands)
        lanes = jnp.shape(operands[0]) if traced else ()
        traced.pop("anchor", None)  # It has done its work, and the host has no use for it.
        from_host = {name: self._on_host[x] for name, x in arguments.items() if x in self._on_host}
        controls = {**spec.known, **traced}
        self._held += traced.values()
        if "step" in from_host:
            # The host has chosen this program by the step, and checks the period again afterwards.
            # So within the program a period is 1, meaning always, or 0, meaning never.
            for period in spec.known.keys() & {"every", "stats_every"}:
                controls[period] = int(0 < controls[period] <= self._level)
        due, statistics_due = spec.arrays_due(controls), spec.statistics_due(controls)
        checks, may_keep = spec.checks_nonfinite, spec.may_keep
        may_be_due = due is not False or statistics_due is not False
        if not math.prod(lanes) or not (may_keep or may_be_due):
            return []

        pending = Pending(
            spec=spec,
            lanes=lanes,
            controls={name: from_host.get(name) or self._control(x) for name, x in traced.items()},
            has_statistics=statistics_due is not False,
            offset=self.count,
        )
        main_arrays = reduce.measured_arrays(spec, values)
        if checks and (flag := reduce.holds_nonfinite(spec, lanes, main_arrays)) is not False:
            pending.nonfinite.append(self._output(flag))
        if may_keep or due is not False:
            pending.is_reserved, pending.values = may_keep or due is not True, []
            for value, arrays in zip(spec.device_values, values, strict=True):
                if value.reduce:
                    shrink = functools.partial(reduce.to_send, value, arrays)
                    schedule = _schedule(controls, "every")
                    outputs = self._reduced(may_keep or due, schedule, shrink, arrays, len(arrays))
                else:
                    outputs = [self._output(array) for array in arrays]
                pending.values.append(outputs)
        if pending.has_statistics and main_arrays:
            measure = reduce.words_by_block if self._is_in_scan else reduce.words
            (words,) = self._reduced(
                statistics_due,
                _schedule(controls, "stats_every"),
                lambda: [measure(spec, lanes, main_arrays)],
                list(main_arrays.values()),
                count=1,
            )
            pending.statistics.append((words, reduce.WordDecoder.of(spec, main_arrays)))
        self.pendings.append(pending)
        self.count += 1
        return []

    def _reduced(
        self,
        is_due: Flag,
        schedule: Hashable,
        compute: Callable[[], Sequence[jax.Array]],
        inputs: Sequence[jax.Array],
        count: int,
    ) -> list[Outgoing]:
        """Output the `count` arrays that `compute` makes of `inputs`, or zeros if not due."""
        if not is_tracer(is_due):
            return [self._output(array) for array in reduce.or_zeros(is_due, compute)]
        key = schedule, (mesh := jax.sharding.get_abstract_mesh())
        if key not in self._branches:
            self._branches[key] = _SharedBranch(is_due=is_due, mesh=mesh, reductions=[])
        branch, outputs = self._branches[key], [Outgoing() for _ in range(count)]
        self._outgoing += outputs
        branch.reductions.append((outputs, compute))
        branch.size_bytes += sum(array.size * array.dtype.itemsize for array in inputs)
        if branch.size_bytes >= _MAX_WAITING_BYTES:
            self._branches.pop(key).run()
        return outputs

    def _output(self, array: jax.Array) -> Outgoing:
        """Make an array an output of this scope, once however many writes use it."""
        if id(array) not in self._by_id:
            self._outgoing.append(Outgoing(array=jnp.asarray(array)))
            self._by_id[id(array)] = array, self._outgoing[-1]
        return self._by_id[id(array)][1]

    def _control(self, array: jax.Array) -> Outgoing:
        """Output a control. One that came in unchanged leaves from outside, without stacking."""
        if self._parent and id(array) in self._from_parent and not jnp.ndim(array):
            return self._parent._control(self._from_parent[id(array)][1])
        return self._output(array)

    def _scan(self, eqn: JaxprEqn, inner: Inner, *operands: Any) -> list[Any]:
        params = eqn.params
        constants = operands[: jaxprs.scan_counts(params)[0]]
        children: list[_Collector] = []  # JAX may trace the body twice, and the last trace counts.

        def body(*arrays: Any) -> list[Any]:
            children.append(child := self._child(constants, constants))
            child._is_in_scan = True
            return [*child.evaluate(*inner, *arrays), *child._release()]

        results, own = jaxprs.scan(body, params, operands), len(jaxprs.opened(inner[0]).outvars)
        length, count = params["length"], children[-1].count
        stride = -count if params["reverse"] else count
        axis = StackAxis(length=length, stride=stride, may_be_steps=steps.is_loop_of_steps(eqn))
        shift = count * (length - 1) if params["reverse"] else 0
        self._adopt(children[-1], results[own:], (axis,), shift)
        self.count += count * length
        return results[:own]

    def _cond(self, branches: Sequence[Inner], index: jax.Array, *operands: Any) -> list[Any]:
        children = [self._child(operands, operands) for _ in branches]

        def trace(child: _Collector, inner: Inner) -> Any:
            return jaxprs.trace(lambda: (child.evaluate(*inner, *operands), child._release()))

        # The branches are traced first, because each needs the types of the others' outputs.
        programs = list(map(trace, children, branches))
        output_types = [
            [jax.typeof(x) if isinstance(x, jax.Array) else x for x in rebuild(jaxpr.out_avals)[1]]
            for jaxpr, rebuild in programs
        ]

        def branch(number: int) -> Any:
            jaxpr, rebuild = programs[number]
            results, arrays = rebuild(jaxprs.function(jaxpr, lambda _: None)())
            zeros = [list(map(reduce.zeros_of, types)) for types in output_types]
            return results, [*zeros[:number], arrays, *zeros[number + 1 :]]

        numbers = range(len(branches))
        results, outputs = lax.switch(index, [functools.partial(branch, n) for n in numbers])
        for number, child, arrays in zip(numbers, children, outputs, strict=True):
            if child.pendings:
                taken = self._output(jnp.clip(index, 0, numbers[-1]) == number)
                for pending in child.pendings:
                    pending.taken.append(taken)
            self._adopt(child, arrays, (), 0)
            self.count += child.count
        return list(results)

    def _shard_map(self, params: Any, inner: Inner, *operands: Any) -> list[Any]:
        names = jaxprs.manual_axes(params)
        children: list[_Collector] = []

        def body(*shards: Any) -> Any:
            children.append(child := self._child(shards, operands))
            results = tuple(child.evaluate(*inner, *shards))
            return results, [lax.expand_dims(x, range(len(names))) for x in child._release()]

        out_specs = tuple(params["out_specs"]), PartitionSpec(*names)
        results, arrays = jaxprs.shard_map(body, params, out_specs)(*operands)
        axes = tuple(StackAxis(length=params["mesh"].shape[n], mesh_axis=n) for n in names)
        self._adopt(children[-1], arrays, axes, 0)
        self.count += children[-1].count
        return list(results)

    def _jit(self, params: Any, inner: Inner, *operands: Any) -> list[Any]:
        return jaxprs.inline_jit(functools.partial(self.evaluate, *inner), params, operands)

    def _remat(self, params: Any, inner: Inner, *operands: Any) -> list[Any]:
        arrays, prevents_cse = list(operands), params["prevent_cse"]
        if params["differentiated"] and prevents_cse:
            # JAX lowers a remat with this barrier, which keeps XLA from reusing the forward pass.
            # Controls go around it, so that they are still known as the arguments that they are.
            flags = prevents_cse if isinstance(prevents_cse, tuple) else [True] * len(arrays)
            places = [i for i, x in enumerate(arrays) if flags[i] and not _may_be_control(x)]
            guarded = lax.optimization_barrier([arrays[i] for i in places])
            for i, array in zip(places, guarded, strict=True):
                arrays[i] = array
        return self.evaluate(*inner, *arrays)

    def _custom_derivative(self, params: Any, inner: Inner, *operands: Any) -> list[Any]:
        return _without_derivative(self.evaluate(*inner, *operands))

    def _leave_to_callbacks(self, eqn: JaxprEqn, *operands: Any) -> list[Any]:
        """Run an equation with its writes, after a callback that tells where they come in order."""
        if not (is_loop_of_steps := steps.is_loop_of_steps(eqn)):
            _log_callbacks(eqn)
        if not jax.sharding.get_abstract_mesh().manual_axes:
            number = compat.call_host(_next_number, [], like=jnp.uint32(0), ordered=True)
            controls = {"order": self._output(number)}
            spec = next(steps.specs_in(eqn))
            self.callback_starts.append(Pending(spec=spec, controls=controls, offset=self.count))
            self.count += 1
        function = _with_positions((), eqn) if is_loop_of_steps else None
        return function(*operands) if function else jaxprs.rebind(eqn, *operands)

    def _child(self, inside: Sequence[Any], outside: Sequence[Any]) -> "_Collector":
        """Return the collector of an inner scope, which knows the arrays `outside` as `inside`."""
        child = _Collector(self._on_host, self._level, self)
        child._from_parent = {id(pair[0]): pair for pair in zip(inside, outside, strict=True)}
        return child

    def _release(self) -> list[jax.Array]:
        """Return this scope's outputs, and keep no tracer, since their trace is about to end."""
        self.run_branches()
        arrays = [each.array for each in self._outgoing]
        for each in self._outgoing:
            each.array = None
        self._by_id, self._from_parent = {}, {}
        return arrays

    def _adopt(
        self, child: "_Collector", arrays: Sequence[Any], axes: tuple[StackAxis, ...], shift: int
    ) -> None:
        """Take over a child's writes, whose arrays have come out stacked along `axes`."""
        for each, array in zip(child._outgoing, arrays, strict=True):
            each.array, each.axes = array, (*axes, *each.axes)
        self._outgoing += child._outgoing
        for pending in (*child.pendings, *child.callback_starts):
            pending.axes = (*axes, *pending.axes)
            pending.offset += self.count + shift
        if all(axis.length for axis in axes):  # A loop that never runs writes nothing.
            self.pendings += child.pendings
            self.callback_starts += child.callback_starts


def _schedule(controls: Controls, period: str) -> Hashable:
    """Return a key that is equal for writes which are due together."""
    deciding = [controls[name] for name in ("step", period, "when")]
    return tuple(("array", id(x)) if isinstance(x, jax.Array) else x for x in deciding)


def _log_callbacks(eqn: JaxprEqn) -> None:
    name = eqn.primitive.name
    where = "a while_loop, whose length is not known beforehand" if name == "while" else name
    for spec in steps.specs_in(eqn):
        if spec not in _logged:
            _logged.add(spec)
            logging.getLogger("summarystore").warning(
                "The write of %r at %s:%d is inside %s, so it goes through a callback and not an "
                "output. That slows every step.",
                spec.tags[0],
                spec.call_site.file,
                spec.call_site.line,
                where,
            )


def _may_be_control(array: Any) -> bool:
    aval = jax.typeof(array)
    return not getattr(aval, "shape", True) and getattr(aval.dtype, "kind", "V") in "biu"


def _next_number() -> np.ndarray:
    return np.array(order.now() & 0xFFFFFFFF, np.uint32)


@jax.custom_jvp
def _without_derivative(arrays: list[Any]) -> list[Any]:
    """Refuse to be differentiated, which is better than to ignore a custom derivative."""
    return arrays


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "The result of summarystore.collect cannot be differentiated here, because a function with "
        "a custom derivative writes inside it. Put collect outside grad: collect(grad(f))."
    )


def _warn_of_reserve(pendings: Sequence[Pending]) -> None:
    if not (reserved := [pending for pending in pendings if pending.is_reserved]):
        return
    arrays = [x.array for x in {each for pending in reserved for each in pending.value_arrays()}]
    size_bytes = sum(array.size * array.dtype.itemsize for array in arrays) // jax.process_count()
    spec = reserved[0].spec
    writer = spec.known.get("writer")
    queues = [writer] if isinstance(writer, queue.WriteQueue) else queue.open_queues()
    if queues and size_bytes > (limit := min(each.options.max_bytes for each in queues)):
        warn(
            f"Every step reserves {size_bytes:,} bytes for writes such as {spec.tags[0]!r}, since "
            f"only the device knows if they are due. That is over max_queue_bytes ({limit:,}), so "
            "steps will wait for each other. Raise max_queue_bytes, keep fewer arrays, or pass the "
            "step as a Python int and use stats_every in place of keep, on_nonfinite or when."
        )


def _with_joined_statistics(pendings: list[Pending]) -> list[Pending]:
    """Move the statistics of the writes that are due together into one `Pending` and one array.

    A captured model has a write for each submodule and layer. Each output costs the host time in
    every step, so hundreds of them would cost more than computing the statistics does.
    """
    groups: dict[Hashable, list[Pending]] = {}
    for pending in pendings:
        spec = pending.spec
        flags = [*map(pending.controls.get, _STATISTICS_CONTROLS), *pending.taken]
        can_join = (
            pending.statistics
            and not (pending.lanes or spec.manual or spec.host_statistics)
            and not any(each and each.axes for each in flags)
            and all(name in spec.known for name in spec.at or ())
        )
        if can_join:
            known = *map(spec.known.get, _STATISTICS_CONTROLS), spec.wall_time, spec.at is None
            word_dtype = pending.statistics[0][0].array.dtype
            groups.setdefault((*flags, *known, word_dtype), []).append(pending)
    joined = [_take_statistics(group) for group in groups.values()]
    return joined + [each for each in pendings if each.has_statistics or each.values is not None]


def _take_statistics(group: Sequence[Pending]) -> Pending:
    """Return one `Pending` with the group's statistics. Each row says its own `at` and order."""
    rows, all_words = [], []
    for pending in group:
        spec, ((words, decoder),) = pending.spec, pending.statistics
        given = None if spec.at is None else tuple(spec.known[name] for name in spec.at)
        for at in np.ndindex(*[axis.length for axis in pending.axes]):
            position, offset = at if given is None else given, pending.offset_at(at)
            rows += [row.replace(at=position + row.at, offset=offset) for row in decoder.rows]
        all_words.append(words.array.reshape(-1, reduce.WORDS))
        pending.statistics, pending.has_statistics = [], False
    by_order = sorted(range(len(rows)), key=lambda number: rows[number].offset)
    decoder = reduce.WordDecoder(tuple(rows[number] for number in by_order), np.array(by_order))
    first = group[0]
    return Pending(
        spec=dataclasses.replace(
            first.spec,
            known={**first.spec.known, "every": 0, "keep": False, "on_nonfinite": False},
            at=first.spec.at and (),
            ignores_inf=False,
        ),
        controls={name: x for name, x in first.controls.items() if name in _STATISTICS_CONTROLS},
        taken=list(first.taken),
        statistics=[(Outgoing(array=jnp.concatenate(all_words)), decoder)],
    )


def _with_positions(at: tuple[jax.Array, ...], eqn: JaxprEqn) -> jaxprs.Function | None:
    """Return an equation whose callbacks get `at` from the scans around them, as outputs do."""

    def inside(at: tuple[jax.Array, ...], jaxpr: Any) -> jaxprs.Function:
        return jaxprs.function(jaxpr, functools.partial(_with_positions, at))

    def write(*operands: Any) -> list[Any]:
        places = {f"at{number}": place for number, place in enumerate(at)}
        spec = dataclasses.replace(eqn.params["spec"], at=tuple(places))
        spec, new_operands = with_controls(spec, operands, places)
        return write_p.bind(*new_operands, spec=spec)

    def scan(*operands: Any) -> list[Any]:
        def body(*arrays: Any) -> list[Any]:
            return inside((*at, arrays[-1]), eqn.params["jaxpr"])(*arrays[:-1])

        return jaxprs.scan(body, eqn.params, [*operands, jnp.arange(eqn.params["length"])])

    if eqn.primitive is write_p:
        return write if at and eqn.params["spec"].at is None else None
    if not steps.has_writes(eqn):
        return None
    if eqn.primitive.name == "scan" and not steps.is_loop_of_steps(eqn):
        return scan
    return jaxprs.with_bodies(eqn, functools.partial(inside, at))
