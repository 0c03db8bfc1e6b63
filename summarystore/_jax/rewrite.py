"""Evaluates a traced function again, and keeps each write's operands instead of making the write.

`evaluate` is the entry. It returns the function's results, and the arrays of its writes as extra
outputs with the `OutputPlan` that says what they are. This runs after `grad`, `vmap` and remat have
had their turn, so their rules have already put each write, and each tap of a gradient, where it
belongs. What is left to do is to carry arrays out of the higher-order primitives:

- A `scan` stacks them as extra results, so the stacked axis is the position in the loop.
- A `cond` gives every branch the outputs of all branches, and a flag for the one that was taken.
- A `shard_map` stacks them by device.
- An inner `jit`, a remat or a custom derivative is inlined.
- A `while_loop` has no length to stack by, so its writes stay callbacks.

The last part of the module follows the function's arguments to the writes. If a write's step is an
argument that the host knows, the host can choose a program without the writes that are not due.
"""

import dataclasses
import functools
import logging
import math
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.sharding import PartitionSpec

from summarystore._errors import warn
from summarystore._jax import compat, control_flow, jaxprs, order, reduce
from summarystore._jax.pending import Outgoing, OutputPlan, Pending, StackAxis, take_arrays
from summarystore._jax.primitive import write_p
from summarystore._write import queue
from summarystore._write.model import WriteSpec

Origins = Mapping[Var, Hashable]
"""For some variables of a jaxpr, the argument of the outermost function that each one is."""

_Inner = tuple[Any, Origins]
"""A jaxpr inside an equation, and the origins of its variables."""

_INLINED = ("jit", "remat2", "custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr")
# Writes whose statistics are due together share these controls.
_STATISTICS_CONTROLS = ("step", "stats_every", "when", "writer")

_logged: weakref.WeakSet[WriteSpec] = weakref.WeakSet()
_specs: weakref.WeakKeyDictionary[Any, list[WriteSpec]] = weakref.WeakKeyDictionary()


def evaluate(
    jaxpr: Any, origins: Origins, on_host: Sequence[Hashable], level: int
) -> tuple[list[Any], OutputPlan | None, list[jax.Array]]:
    """Return the results of a jaxpr that has no arguments, and its writes' plan and arrays.

    Args:
        jaxpr: The traced function. Its arguments are among its constants.
        origins: Which variables are which arguments.
        on_host: The arguments that the host knows. It appends their values, in reverse order, to
            the arrays that it gives to `OutputPlan.submit`, so they keep their full width.
        level: A write whose step the host knows is left out if its period is longer than this.
    """
    known = {argument: Outgoing(number=-1 - i) for i, argument in enumerate(on_host)}
    collector = _Collector(known, level)
    results = collector.evaluate(jaxpr, origins)
    if not (pendings := collector.pendings):
        return results, None, []
    _warn_of_reserve(pendings)
    if not collector.marks:
        pendings = _with_joined_statistics(pendings)
    if all(x.array is None for p in pendings for x in p.small_arrays() + p.value_arrays()):
        # Some array must tell when the program has run, and on which hosts.
        pendings[0].taken.append(Outgoing(array=jnp.asarray(True)))
    plan = OutputPlan(pendings=pendings, count=collector.count, marks=collector.marks)
    return results, plan, take_arrays([*pendings, *collector.marks])


class _Collector:
    """Gathers the writes of a function, or of one loop body, branch or shard_map in it.

    Attributes:
        pendings: The writes so far.
        marks: As in `OutputPlan`.
        count: How many places those take in execution order.
    """

    def __init__(
        self, on_host: Mapping[Hashable, Outgoing], level: int, parent: "_Collector | None" = None
    ) -> None:
        self.pendings: list[Pending] = []
        self.marks: list[Pending] = []
        self.count = 0
        self._on_host, self._level, self._parent = on_host, level, parent
        self._outgoing: list[Outgoing] = []
        # Tracers are not hashable, so these two go by id. Each entry holds on to its tracer, which
        # keeps that id from being used again.
        self._by_id: dict[int, tuple[jax.Array, Outgoing]] = {}
        self._from_parent: dict[int, tuple[jax.Array, jax.Array]] = {}

    def evaluate(self, jaxpr: Any, origins: Origins, *operands: Any) -> list[Any]:
        return jaxprs.function(jaxpr, lambda eqn: self._replacement(eqn, origins))(*operands)

    def _replacement(self, eqn: JaxprEqn, origins: Origins) -> jaxprs.Function | None:
        if eqn.primitive is write_p:
            arguments = _control_origins(eqn, origins)
            return functools.partial(self._write, eqn.params["spec"], arguments)
        if eqn.primitive is control_flow.use_p:  # Its effect would slow the program's dispatch.
            return lambda _: []
        if not _specs_in(eqn):
            return None
        if not _can_enter(eqn):
            return functools.partial(self._leave_to_callbacks, eqn)
        (name, params), inners = jaxprs.name_and_params(eqn), _inner_jaxprs(eqn, origins)
        if name == "cond":
            return functools.partial(self._cond, inners)
        rules = {
            "scan": self._scan,
            "shard_map": self._shard_map,
            "jit": self._jit,
            "remat2": self._remat,
        }
        if name in ("closed_call", "eval_jaxpr"):
            return functools.partial(self.evaluate, *inners[0])
        return functools.partial(rules.get(name, self._custom_derivative), params, *inners)

    def _write(
        self, spec: WriteSpec, arguments: Mapping[str, Hashable], *operands: Any
    ) -> list[Any]:
        traced, values = spec.split(operands)
        lanes = jnp.shape(operands[0]) if traced else ()
        traced.pop("anchor", None)  # It has done its work, and the host has no use for it.
        on_host = {name: self._on_host[x] for name, x in arguments.items() if x in self._on_host}
        controls = {**spec.known, **traced}
        if "step" in on_host:
            # The host has chosen this program by the step, and checks the period again afterwards.
            for period in spec.known.keys() & {"every", "stats_every"}:
                controls[period] = int(0 < controls[period] <= self._level)
        due, measured = spec.arrays_due(controls), spec.statistics_due(controls)
        checks = spec.checks_nonfinite
        if not math.prod(lanes) or (due is measured is False and not checks):
            return []

        pending = Pending(
            spec=spec,
            lanes=lanes,
            controls={name: on_host.get(name) or self._control(x) for name, x in traced.items()},
            has_statistics=measured is not False,
            offset=self.count,
        )
        mains = reduce.measured_arrays(spec, values)
        if checks and (flag := reduce.holds_nonfinite(spec, lanes, mains)) is not False:
            pending.nonfinite.append(self._output(flag))
        if checks or due is not False:
            pending.is_reserved, pending.values = checks or due is not True, []
            for value, arrays in zip(spec.device_values, values, strict=True):
                if value.reduce:
                    shrink = functools.partial(reduce.to_send, value, arrays)
                    arrays = reduce.or_zeros(checks or due, shrink)
                pending.values.append([self._output(array) for array in arrays])
        if pending.has_statistics and mains:
            words = reduce.or_zeros(measured, lambda: reduce.words(spec, lanes, mains))
            pending.statistics.append((self._output(words), reduce.WordDecoder.of(spec, mains)))
        self.pendings.append(pending)
        self.count += 1
        return []

    def _output(self, array: jax.Array) -> Outgoing:
        """Carry an array out of this scope, once however many writes use it."""
        if id(array) not in self._by_id:
            self._outgoing.append(Outgoing(array=jnp.asarray(array)))
            self._by_id[id(array)] = array, self._outgoing[-1]
        return self._by_id[id(array)][1]

    def _control(self, array: jax.Array) -> Outgoing:
        """Carry a control out. One that came in unchanged leaves from outside, without stacking."""
        if self._parent and id(array) in self._from_parent and not jnp.ndim(array):
            return self._parent._control(self._from_parent[id(array)][1])
        return self._output(array)

    def _scan(self, params: Any, inner: _Inner, *operands: Any) -> list[Any]:
        constants = operands[: jaxprs.scan_counts(params)[0]]
        children: list[_Collector] = []  # JAX may trace the body twice, and the last trace counts.

        def body(*arrays: Any) -> list[Any]:
            children.append(child := self._child(constants, constants))
            return [*child.evaluate(*inner, *arrays), *child._release()]

        results, own = jaxprs.scan(body, params, operands), len(jaxprs.opened(inner[0]).outvars)
        length, count = params["length"], children[-1].count
        axis = StackAxis(length=length, stride=-count if params["reverse"] else count)
        shift = count * (length - 1) if params["reverse"] else 0
        self._adopt(children[-1], results[own:], (axis,), shift)
        self.count += count * length
        return results[:own]

    def _cond(self, branches: Sequence[_Inner], index: jax.Array, *operands: Any) -> list[Any]:
        children = [self._child(operands, operands) for _ in branches]

        def trace(child: _Collector, inner: _Inner) -> Any:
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

    def _shard_map(self, params: Any, inner: _Inner, *operands: Any) -> list[Any]:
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

    def _jit(self, params: Any, inner: _Inner, *operands: Any) -> list[Any]:
        return jaxprs.inline_jit(functools.partial(self.evaluate, *inner), params, operands)

    def _remat(self, params: Any, inner: _Inner, *operands: Any) -> list[Any]:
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

    def _custom_derivative(self, params: Any, inner: _Inner, *operands: Any) -> list[Any]:
        return _without_derivative(self.evaluate(*inner, *operands))

    def _leave_to_callbacks(self, eqn: JaxprEqn, *operands: Any) -> list[Any]:
        """Run an equation as it is, after a callback that tells where its writes come in order."""
        specs, where = _specs_in(eqn), eqn.primitive.name
        for spec in specs:
            if spec not in _logged:
                _logged.add(spec)
                logging.getLogger("summarystore").warning(
                    "The write of %r at %s:%d is inside %s, so it goes through a callback and not "
                    "an output. That slows every step.",
                    spec.tags[0],
                    spec.call_site.file,
                    spec.call_site.line,
                    "a while_loop, whose length is not known beforehand"
                    if where == "while"
                    else where,
                )
        if not jax.sharding.get_abstract_mesh().manual_axes:
            number = compat.call_host(_next_number, [], like=jnp.uint32(0), ordered=True)
            controls = {"order": self._output(number)}
            self.marks.append(Pending(spec=specs[0], controls=controls, offset=self.count))
            self.count += 1
        return jaxprs.rebind(eqn, *operands)

    def _child(self, inside: Sequence[Any], outside: Sequence[Any]) -> "_Collector":
        """Return the collector of an inner scope, which knows the arrays `outside` as `inside`."""
        child = _Collector(self._on_host, self._level, self)
        child._from_parent = {id(pair[0]): pair for pair in zip(inside, outside, strict=True)}
        return child

    def _release(self) -> list[jax.Array]:
        """Return the arrays to carry out, and keep no tracer, since their trace is about to end."""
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
        for pending in (*child.pendings, *child.marks):
            pending.axes = (*axes, *pending.axes)
            pending.offset += self.count + shift
        if all(axis.length for axis in axes):  # A loop that never runs writes nothing.
            self.pendings += child.pendings
            self.marks += child.marks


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
        "A function with a custom derivative writes inside summarystore.collect, which has left "
        "that derivative behind. Put collect outside grad: collect(grad(f))."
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
            "steps will wait for each other. Pass the step as a Python int, and watch with "
            "stats_every in place of on_nonfinite or `when`."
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
            known={**first.spec.known, "every": 0, "on_nonfinite": False},
            at=first.spec.at and (),
            ignores_inf=False,
        ),
        controls={name: x for name, x in first.controls.items() if name in _STATISTICS_CONTROLS},
        taken=list(first.taken),
        statistics=[(Outgoing(array=jnp.concatenate(all_words)), decoder)],
    )


# Following the arguments to the writes.


def origins_in(
    jaxpr: Any, arguments: Sequence[Hashable], constants: Sequence[Hashable] = ()
) -> Origins:
    """Return the origins in a jaxpr, given those of its first arguments and constants, or None."""
    jaxpr = jaxprs.opened(jaxpr)
    pairs = [
        *zip(jaxpr.invars, arguments, strict=False),
        *zip(jaxpr.constvars, constants, strict=False),
    ]
    origins = {variable: origin for variable, origin in pairs if origin is not None}
    for eqn in jaxpr.eqns if origins else ():
        if _is_copy(eqn) and (origin := _operand_origins(eqn, origins)[0]) is not None:
            origins[eqn.outvars[0]] = origin
    return origins


def periods(jaxpr: Any, origins: Origins) -> Iterator[tuple[Hashable, int]]:
    """Yield each argument that is a step with each period it is written at, and writers with 1."""
    for eqn in jaxprs.opened(jaxpr).eqns:
        if eqn.primitive is write_p:
            arguments, known = _control_origins(eqn, origins), eqn.params["spec"].known
            yield from ((argument, 1) for argument in arguments.values())
            if "step" in arguments:
                for period in ("every", "stats_every"):
                    yield arguments["step"], known.get(period) or 1
        elif _specs_in(eqn) and _can_enter(eqn):
            for inner, inner_origins in _inner_jaxprs(eqn, origins):
                yield from periods(inner, inner_origins)


def _specs_in(eqn: JaxprEqn) -> list[WriteSpec]:
    """Return the writes in an equation, at any depth."""
    if eqn.primitive is write_p:
        return [eqn.params["spec"]]
    found = []
    for jaxpr in map(jaxprs.opened, jaxprs.within(eqn.params)):
        if jaxpr not in _specs:
            _specs[jaxpr] = list(dict.fromkeys(s for each in jaxpr.eqns for s in _specs_in(each)))
        found += _specs[jaxpr]
    return found


def _can_enter(eqn: JaxprEqn) -> bool:
    """Return whether the writes in an equation can become outputs."""
    name, params = jaxprs.name_and_params(eqn)
    is_cond = name == "cond" and not params.get("branches_platforms")
    return is_cond or name in ("scan", "shard_map", *_INLINED)


def _inner_jaxprs(eqn: JaxprEqn, origins: Origins) -> list[_Inner]:
    given = _operand_origins(eqn, origins)
    if eqn.primitive.name == "cond":
        given = given[1:]  # The first operand picks the branch.
    elif eqn.primitive.name == "scan":
        given = given[: jaxprs.scan_counts(eqn.params)[0]]  # The others change in the loop.
    return [(jaxpr, origins_in(jaxpr, given)) for jaxpr in jaxprs.within(eqn.params)]


def _control_origins(eqn: JaxprEqn, origins: Origins) -> dict[str, Hashable]:
    """Return which arguments a write's step and writer are, if they are any."""
    pairs = zip(eqn.params["spec"].traced, _operand_origins(eqn, origins), strict=False)
    return {name: x for name, x in pairs if x is not None and name in ("step", "writer")}


def _operand_origins(eqn: JaxprEqn, origins: Origins) -> list[Hashable]:
    return [origins.get(atom) if isinstance(atom, Var) else None for atom in eqn.invars]


def _is_copy(eqn: Any) -> bool:
    """Return whether an equation passes on an integer, changing only its weak type or mesh axes."""
    if eqn.primitive.name not in ("convert_element_type", "copy", "pvary") or len(eqn.invars) > 1:
        return False
    given, result = eqn.invars[0].aval, eqn.outvars[0].aval
    return not given.shape and given.dtype == result.dtype and given.dtype.kind in "iu"
