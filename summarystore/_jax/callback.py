"""The way out of plain `jax.jit`: compiled code calls the host when a write is due.

`lower` is the entry. What it stages is traced while the write is being lowered, after every
transformation, so a `cond` here stays a branch even under `vmap`. At run time, one write makes up
to three sorts of call, in this order:

1. If it is due only as a bad step, it asks whether `max_nonfinite` allows the step.
2. It sends its statistics, and whole arrays of the values that are not wrapped in `Sharded`. The
   host answers with the call's order and id.
3. Each device sends its own shards of the `Sharded` values, along with that answer.

A plain write makes only the second: `_CallbackStager.stage` → `_send_whole` → `_call_once`, which
has `compat.call_host` emit the call. All that follows those here is for meshes. When the program
runs, the path goes on in `receive`, which has the functions that are called on the host.
"""

import collections
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from summarystore._arrays import is_tracer
from summarystore._errors import warn
from summarystore._format.boxes import Shape
from summarystore._jax import compat, hosts, jaxprs, reduce, sharding
from summarystore._jax.detached import DetachedSpec, DeviceValue
from summarystore._jax.receive import NO_ORDER_AND_ID, Receiver, SmallOperands
from summarystore._jax.sharding import Partition, Tile
from summarystore._write.failures import describe
from summarystore._write.model import Flag, both

_LARGE_GATHER_BYTES = 64 << 20

_checked_shard_maps: weakref.WeakSet[Any] = weakref.WeakSet()


def lower(ctx: Any, *operands: Any, spec: DetachedSpec) -> list[Any]:
    """Lower the write primitive."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        # In a nested shard_map, jax before 0.10 lists the innermost manual axes alone.
        manual = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
        axes = mlir.SPMDAxisContext(axes.mesh, manual)
        outermost = compat.shard_map_being_lowered()
        if outermost and outermost.params["jaxpr"] not in _checked_shard_maps:
            _check_all_devices_write(outermost, ctx.primitive)
            _checked_shard_maps.add(outermost.params["jaxpr"])
    stager = _CallbackStager(spec, ctx.module_context)
    inner = ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))
    mlir.lower_fun(stager.stage)(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    return []


class _CallbackStager:
    """Stages the calls of one write, in the program that it is being lowered into."""

    _receiver: Receiver

    def __init__(self, spec: DetachedSpec, context: Any) -> None:
        self._spec, self._mesh = spec, jax.sharding.get_abstract_mesh()
        self._device_count = 1
        self._manual_axes: tuple[str, ...] = ()
        self._devices: Sequence[Any] = ()  # This stays empty where they are not known.
        axes = context.axis_context
        if isinstance(axes, mlir.SPMDAxisContext):
            self._device_count, self._manual_axes = self._mesh.size, tuple(self._mesh.manual_axes)
            if isinstance(axes.mesh, jax.sharding.Mesh):
                self._devices = list(axes.mesh.devices.flat)
        elif isinstance(axes, mlir.ShardingContext):
            self._device_count, self._devices = axes.num_devices, axes.device_assignment or ()
        self._is_parallel = self._device_count > 1 or bool(self._manual_axes)
        self._is_partly_manual = bool(self._manual_axes and _free_axes(self._mesh))
        self._platforms, self._is_tpu = context.platforms, "tpu" in context.platforms

    def stage(self, *operands: Any) -> list[Any]:
        spec = self._spec
        traced, values = spec.split(operands)
        lanes = jnp.shape(operands[0]) if traced else ()
        if not math.prod(lanes):
            return []
        controls, main_arrays = {**spec.known, **traced}, reduce.measured_arrays(spec, values)
        holds_nonfinite = spec.checks_nonfinite and (
            spec.host_holds_nonfinite or reduce.holds_nonfinite(spec, lanes, main_arrays)
        )
        controls["is_bad"] = spec.may_keep and spec.is_bad(controls, holds_nonfinite)
        small = {}
        if self._manual_axes:
            place = {name: lax.axis_index(name) for name in self._manual_axes}
            small["device"] = sharding.row_major(place, self._manual_axes, self._mesh)
        all_lanes = (*self._share_controls(controls, small.get("device")), *lanes)
        small |= {name: controls[name] for name in spec.keys if name in traced}

        # A TPU does not compile a call from each device in a partly manual shard_map. There, each
        # manual shard of a `Sharded` value goes as any other value does.
        sends_shards = self._is_parallel and not (self._is_tpu and self._is_partly_manual)
        arrays_of = dict(enumerate(values))
        sharded = {
            i: x for i, x in arrays_of.items() if sends_shards and spec.device_values[i].is_sharded
        }
        whole = {i: x for i, x in arrays_of.items() if i not in sharded}
        statistics_due = spec.statistics_due(controls)
        has_words = main_arrays and statistics_due is not False
        shared_name = None
        if sharded or self._manual_axes:
            # The digest may have to ask the other hosts, which a callback must not do.
            shared_name = str(hosts.digest(spec.name, [device.id for device in self._devices]))
        self._receiver = Receiver(
            spec=spec,
            lanes=lanes,
            shared_name=shared_name,
            decoder=reduce.WordDecoder.of(spec, main_arrays) if has_words else None,
            step_may_wrap="step" in traced and traced["step"].dtype.itemsize < 8,
        )

        due = self._arrays_due(controls, small, all_lanes)
        if all_lanes or statistics_due is not False:
            small["arrays_due"] = jnp.broadcast_to(due, all_lanes)
        if statistics_due is not False:
            small["statistics_due"] = jnp.broadcast_to(statistics_due, all_lanes)
        with_words = dict(small)
        if self._receiver.decoder:
            with_words["words"] = reduce.or_zeros(
                statistics_due,
                lambda: self._share(reduce.words(spec, lanes, main_arrays), small.get("device")),
            )
        for value, arrays in zip(spec.device_values, values, strict=True):
            if due is not False and value.reduce is None:
                compat.check_public_route(value.tag, arrays, self._platforms)
        if due is not False and self._is_parallel:
            for number, arrays in whole.items():
                _warn_of_gather(spec.device_values[number], jax.typeof(arrays[0]))

        def send_all() -> None:
            answer = self._send_whole(with_words, whole, wants_answer=bool(sharded))
            if sharded:
                self._send_shards({**small, "order_and_id": answer}, sharded)

        def send_statistics() -> None:
            self._send_whole(with_words, {}, wants_answer=False)

        reduce.branch(
            due, send_all, lambda: reduce.branch(statistics_due, send_statistics, lambda: None)
        )
        return []

    def _share_controls(self, controls: dict[str, Any], device: Any) -> Shape:
        """Give each device of a shard_map the controls of all, and return the axis that this adds.

        The devices write one summary between them, so each must know which others take part.
        """
        names = ("step", "when", "is_bad", *(self._spec.at or ()))
        traced = [name for name in names if is_tracer(controls[name])]
        if not (traced and self._manual_axes):
            return ()
        if traced == ["step"] and sharding.is_alike_on_devices(controls["step"], self._mesh):
            return ()
        controls.update({name: self._share(controls[name], device) for name in traced})
        return controls[traced[0]].shape[:1]

    def _share(self, array: jax.Array, device: Any) -> jax.Array:
        """Return the array of every device of a shard_map, stacked."""
        if not self._manual_axes:
            return array
        count = math.prod(self._mesh.shape[name] for name in self._manual_axes)
        is_mine = jnp.arange(count).reshape(-1, *[1] * array.ndim) == device
        wide = array.astype(np.int32) if array.dtype.itemsize < 4 else array
        return lax.psum(jnp.where(is_mine, wide, 0), self._manual_axes).astype(array.dtype)

    def _arrays_due(self, controls: Mapping[str, Any], small: SmallOperands, lanes: Shape) -> Flag:
        due = self._spec.arrays_due(controls)
        must_ask = both(self._spec.is_unscheduled(controls), controls["is_bad"])
        if must_ask is False:
            return due
        # The host is asked first, so that no array moves once its allowance is used up.
        asking = {**small, "arrays_due": jnp.broadcast_to(must_ask, lanes)}
        ask = self._receiver.guarded(self._receiver.admit, list(asking), np.zeros(lanes, np.uint32))
        refused = jnp.zeros(lanes, np.uint32)
        granted = reduce.branch(
            must_ask, lambda: self._call_once(ask, [*asking.values()], refused), lambda: refused
        )
        return due | both(granted > 0, controls["when"])

    def _send_whole(
        self, small: SmallOperands, values: Mapping[int, Sequence[jax.Array]], *, wants_answer: bool
    ) -> Any:
        layouts = [self._spec.device_values[number] for number in values]
        reduced = map(reduce.to_send, layouts, values.values())
        arrays = [reduce.in_device_memory(x) for together in reduced for x in together]
        take = functools.partial(self._receiver.take_whole, layouts)
        like = jnp.asarray(NO_ORDER_AND_ID) if wants_answer else None
        function = self._receiver.guarded(take, list(small), NO_ORDER_AND_ID)
        return self._call_once(function, [*small.values(), *arrays], like)

    def _call_once(self, function: Callable[..., Any], operands: Sequence[Any], like: Any) -> Any:
        """Call the host with whole operands: once, or once for each shard of a shard_map.

        The result has the type of the array `like`. If that is None, there is no result.
        """
        if not self._is_partly_manual:
            return compat.call_host(function, operands, like=like, ordered=self._spec.is_ordered)
        # A host call needs every mesh axis to be manual. Along the others, the first device calls.
        free = _free_axes(self._mesh)

        def on_each_device(place: Mapping[str, Any], *operands: Any) -> Any:
            nothing = None if like is None else jnp.zeros(like.shape, like.dtype)
            result = lax.cond(
                sharding.row_major(place, free, self._mesh) == 0,
                lambda: compat.call_host(function, operands, like=nothing),
                lambda: nothing,
            )
            return lax.psum(result, free)

        return _manually(on_each_device, self._mesh, operands, [PartitionSpec()] * len(operands))

    def _send_shards(self, small: SmallOperands, values: Mapping[int, Sequence[jax.Array]]) -> None:
        """Have each device hand its own shards to its own host."""
        values = {i: list(map(reduce.in_device_memory, arrays)) for i, arrays in values.items()}
        whole_lanes = any(self._spec.mapped)
        # A TPU cannot call the host on shards that the compiler chose.
        can_follow_compiler = (
            compat.internals and self._devices and not (self._manual_axes or self._is_tpu)
        )
        as_compiled: dict[Any, dict[int, jax.Array]] = collections.defaultdict(dict)
        # Values that are replicated along the same axes of the same mesh go in one call.
        as_cut: dict[tuple[Any, ...], dict[int, Partition]] = collections.defaultdict(dict)
        for number, arrays in values.items():
            value, aval = self._spec.device_values[number], jax.typeof(arrays[0])
            mesh = value.mesh if self._mesh.empty else self._mesh
            if mesh.empty or mesh.size != self._device_count:
                mesh = sharding.plain_mesh(self._device_count)
            any_cut_will_do = len(arrays) == 1 and sum(value.mapped) + value.split_ndim == aval.ndim
            is_unknown = value.partition is None and not mesh.explicit_axes and aval.size > 1
            if is_unknown and any_cut_will_do and not whole_lanes and can_follow_compiler:
                as_compiled[mesh][number] = arrays[0]
                continue
            partition = sharding.choose_cut(value, aval, mesh, whole_lanes)
            replicated = tuple(n for n in mesh.axis_names if not any(n in p for p in partition))
            as_cut[mesh, replicated][number] = partition
        for mesh, group in as_compiled.items():
            self._send_as_compiled(small, group, mesh)
        for (mesh, replicated), partitions in as_cut.items():
            self._send_as_cut(small, values, partitions, mesh, replicated)

    def _send_as_cut(
        self,
        small: SmallOperands,
        values: Mapping[int, Sequence[jax.Array]],
        partitions: Mapping[int, Partition],
        mesh: Any,
        replicated: Sequence[str],
    ) -> None:
        """Cut the values by a shard_map of our own, in which the first replica of each calls."""
        tiles = {number: sharding.tiles_of_spec(each, mesh) for number, each in partitions.items()}
        take = self._receiver.guarded(
            functools.partial(self._receiver.take_shards, tiles, {}), [*small]
        )
        free = _free_axes(mesh)
        # Inside a nested shard_map, XLA cannot give the index along an outer axis.
        outer = [lax.axis_index(name) for name in self._manual_axes]
        shared = [*outer, *small.values()]
        operands, in_specs = list(shared), [PartitionSpec()] * len(shared)
        for number, partition in partitions.items():
            inner = tuple(tuple(name for name in names if name in free) for names in partition)
            operands += values[number]
            in_specs += [sharding.partition_spec(inner[: x.ndim]) for x in values[number]]

        def on_each_device(place: dict[str, Any], *operands: Any) -> None:
            place = place | dict(zip(self._manual_axes, operands, strict=False))
            device = sharding.row_major(place, mesh.axis_names, mesh)
            arrays = [*operands[len(outer) : len(shared)], device, *operands[len(shared) :]]
            # Without a branch, repeats of one write interleave their sends on a TPU.
            is_first = jnp.asarray(sharding.row_major(place, replicated, mesh) == 0)
            is_first = lax.optimization_barrier(is_first)
            lax.cond(is_first, lambda: compat.call_host(take, arrays), lambda: None)

        if free:
            _manually(on_each_device, mesh, operands, in_specs)
        else:
            on_each_device({}, *operands)

    def _send_as_compiled(
        self, small: SmallOperands, arrays: Mapping[int, jax.Array], mesh: Any
    ) -> None:
        """Leave the arrays as the compiler cuts them, and learn from it how that is."""
        tiles: dict[int, Sequence[Tile | None]] = dict.fromkeys(arrays, ())
        devices = self._devices

        def learn(number: int, ndim: int, chosen: Any) -> None:
            tiles[number] = sharding.tiles_of_sharding(chosen, ndim, devices)

        for number, array in arrays.items():
            _inspect_p.bind(array, learn=functools.partial(learn, number, array.ndim))
        shapes = {number: array.shape for number, array in arrays.items()}
        take = functools.partial(self._receiver.take_shards, tiles, shapes)
        everywhere = NamedSharding(mesh, PartitionSpec())
        shared = lax.with_sharding_constraint([*small.values()], everywhere)
        one_each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        device = lax.with_sharding_constraint(jnp.arange(self._device_count), one_each)
        operands = [*shared, device, *arrays.values()]
        compat.call_host(self._receiver.guarded(take, [*small]), operands, partitioned=True)


def _check_all_devices_write(
    eqn: Any, write: Primitive, *, has_types: bool = True, doubtful: str | None = None
) -> None:
    """Refuse a write that only some devices of a shard_map may reach.

    The devices write one summary between them, so those that get there would wait for the others.

    Args:
        eqn: The shard_map, or an equation inside it.
        write: The write primitive.
        has_types: Whether JAX's types say which values differ by device.
        doubtful: The `cond` or `while_loop` around `eqn` whose predicate may differ, if any.
    """
    name = eqn.primitive.name
    if eqn.primitive is write and doubtful:
        spec = eqn.params["spec"]
        differs = "differs" if has_types else "may, under pmap or check_vma=False, differ"
        remedy = (
            "Write outside the cond, with the predicate as `when`, or compile with "
            "summarystore.jit or summarystore.collect."
            if doubtful == "cond"
            else "Use a scan with `when`, or a shard_map in which all devices share the predicate."
        )
        raise ValueError(
            f"The write of {describe(spec.tags)} at {spec.call_site.file}:{spec.call_site.line} is "
            f"inside a {doubtful} whose predicate {differs} by device. The devices that reach it "
            f"would wait for the others for ever. {remedy}"
        )
    if name == "shard_map":
        has_types = has_types and eqn.params["check_vma"]
    elif name == "while" or (name == "cond" and not eqn.params.get("branches_platforms")):
        tested = eqn.invars if name == "cond" else jaxprs.opened(eqn.params["cond_jaxpr"]).outvars
        if not has_types or compat.varying_axes(tested[0].aval):
            doubtful = "cond" if name == "cond" else "while_loop"
    for jaxpr in jaxprs.within(eqn.params):
        for inner in jaxprs.opened(jaxpr).eqns:
            if inner.primitive is write or write in jaxprs.primitives_in(inner.params):
                _check_all_devices_write(inner, write, has_types=has_types, doubtful=doubtful)


def _warn_of_gather(value: DeviceValue, aval: Any) -> None:
    mesh, size_bytes = aval.sharding.mesh, aval.size * aval.dtype.itemsize
    may_be_cut = mesh.empty or mesh.auto_axes or any(aval.sharding.spec)
    if size_bytes >= _LARGE_GATHER_BYTES and may_be_cut and value.reduce is None:
        warn(
            f"{value.tag!r} has {size_bytes >> 20:,} MiB. If it is sharded, this write gathers it "
            "on one device, and every step reserves that memory, due or not. Compile the step with "
            "summarystore.jit, or wrap the value in Sharded."
        )


def _free_axes(mesh: Any) -> tuple[str, ...]:
    """Return the mesh axes that are not manual."""
    return tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)


def _manually(
    function: Callable[..., Any], mesh: Any, operands: Sequence[Any], specs: Sequence[Any]
) -> Any:
    """Run `function` on each device, with the mesh axes that are still free made manual.

    Its first argument is the device's index along each of them.
    """
    free = _free_axes(mesh)
    # Before jax 0.10, lax.axis_index does not compile in a nested shard_map.
    operands = [*[jnp.arange(mesh.shape[name]) for name in free], *operands]
    specs = [*map(PartitionSpec, free), *specs]

    def located(*operands: Any) -> Any:
        at = {name: index[0] for name, index in zip(free, operands, strict=False)}
        return function(at, *operands[len(free) :])

    if mesh.explicit_axes:
        # shard_map reshards along automatic axes only.
        operands = [
            jax.sharding.reshard(operand, NamedSharding(mesh, _explicit_part(spec, mesh)))
            for operand, spec in zip(operands, specs, strict=True)
        ]
    return jax.shard_map(
        located,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=PartitionSpec(),
        axis_names=set(free),
        check_vma=False,
    )(*operands)


def _explicit_part(spec: PartitionSpec, mesh: Any) -> PartitionSpec:
    entries = sharding.normalised(spec, len(spec))
    return sharding.partition_spec(
        tuple(tuple(name for name in names if name in mesh.explicit_axes) for names in entries)
    )


def _lower_inspect(ctx: Any, array: Any, *, learn: Callable[[Any], None]) -> Any:
    """Have the compiler call `learn` with the sharding that it has chosen for an array."""
    # Given a mesh, jax restates the compiler's choice in its terms, and fails if it cannot.
    axes = ctx.module_context.axis_context
    meshless = mlir.ShardingContext(axes.num_devices, axes.device_assignment)
    ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=meshless))

    def inspect(array: Any) -> list[Any]:
        jax.debug.inspect_array_sharding(array, callback=learn)
        return []

    return mlir.lower_fun(inspect)(ctx, array)


_inspect_p = Primitive("summarystore_inspect")
_inspect_p.multiple_results = True
_inspect_p.def_effectful_abstract_eval(lambda _, learn: ([], {compat.effect(False)}))
mlir.register_lowering(_inspect_p, _lower_inspect, cacheable=False)
