"""Stages a write under a JAX trace, as one primitive with a rule for each transformation.

JAX's own callbacks will not do: they fail under `grad`, run twice under remat, and once for each
element under `vmap`. The primitive here has no results. Its parameter is a `DetachedSpec`, and its
operands are the traced controls and then the values' arrays.

What becomes of a staged write depends on who runs it. `summarystore.jit` finds it in the jaxpr, and
`rewrite` turns it into outputs. `jax.jit` lowers it, and `callback` has it call the host. Under
`grad` or `vmap` without any jit it is executed at once, as an eager write, by `eager`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from summarystore._arrays import is_tracer
from summarystore._jax import callback, compat, control_flow, eager, sharding
from summarystore._jax.detached import DetachedSpec, DeviceValue, detach
from summarystore._kinds import Value
from summarystore._write import check, model
from summarystore._write.model import Controls, WriteSpec


def stage(spec: WriteSpec, controls: Controls) -> None:
    """Have the write happen whenever this point of the traced program runs.

    It is staged even if nothing in it is traced. Otherwise it would happen once, at trace time.
    Its numpy arrays are no operands: the spec keeps copies, which every run stores.
    """
    located, operands = _with_meshes(spec, controls)
    # No call leads on from here. Once the trace has ended, this equation is found by
    # `Jitted._program` in `jit` under summarystore.jit, or by `callback.lower` under jax.jit.
    write_p.bind(*operands, spec=located)


def _with_meshes(attached: WriteSpec, controls: Controls) -> tuple[DetachedSpec, list[Any]]:
    """Return the operands, and the spec with what only the trace knows of the meshes around it."""
    spec, operands = detach(attached, controls)
    pairs = zip(spec.device_values, spec.split(operands)[1], strict=True)
    mesh = jax.sharding.get_abstract_mesh()
    spec = dataclasses.replace(
        spec,
        device_values=tuple(sharding.locate(value, arrays[0]) for value, arrays in pairs),
        manual=tuple((name, mesh.shape[name]) for name in mesh.manual_axes),
        is_ordered=compat.can_order_callback(),
    )
    return spec, operands


def _execute(*operands: Any, spec: DetachedSpec) -> list[Any]:
    eager.submit(spec, operands)
    return []


def _differentiate(primals: Sequence[Any], _: Any, *, spec: DetachedSpec) -> tuple[Any, Any]:
    return write_p.bind(*primals, spec=spec), []


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, spec: DetachedSpec
) -> tuple[Any, Any]:
    spec, operands = _under_vmap(spec, axis, operands, dims)
    return write_p.bind(*operands, spec=spec), []


def _under_vmap(
    spec: DetachedSpec, axis: Any, operands: Sequence[Any], dims: Sequence[int | None]
) -> tuple[DetachedSpec, Sequence[Any]]:
    """Move a vmap's axis to the front, and record in the spec which operands have it.

    The controls get the axis if any of them has it, and so do the arrays of each value.
    """
    if all(dim is None for dim in dims):
        return spec, operands
    controls, values = spec.split(list(zip(operands, dims, strict=True)))
    moved, has_axis = [], []
    for together in [list(controls.values()), *values]:
        has_axis.append(any(dim is not None for _, dim in together))
        for array, dim in together:
            if dim is not None:
                array = jnp.moveaxis(array, dim, 0)
            elif has_axis[-1]:
                array = jnp.broadcast_to(array, (axis.size, *jnp.shape(array)))
            moved.append(array)
    differing = {name for name, (_, dim) in controls.items() if dim is not None}
    mesh_axes = tuple(axis.spmd_name or ())

    def mapped(value: DeviceValue, has_it: bool) -> DeviceValue:
        partition = value.partition
        if has_it and partition is not None:
            if "when" in differing and set(mesh_axes) & set(value.mesh.manual_axes):
                raise ValueError(
                    f"Sharded value {value.tag!r} is inside shard_map, with a `when` that is "
                    "mapped over a mesh axis, so no device knows its place. Write it outside the "
                    "shard_map."
                )
            partition = (mesh_axes, *partition)
        return dataclasses.replace(value, partition=partition, mapped=(has_it, *value.mapped))

    spec = dataclasses.replace(
        spec,
        device_values=tuple(map(mapped, spec.device_values, has_axis[1:])),
        mapped=(has_axis[0], *spec.mapped),
        lanes_differ=spec.lanes_differ or bool(differing & set(spec.keys)),
    )
    return spec, moved


write_p = Primitive("summarystore_write")
write_p.multiple_results = True
write_p.def_impl(_execute)
write_p.def_effectful_abstract_eval(lambda *_, spec: ([], {compat.effect(spec.is_ordered)}))
ad.primitive_jvps[write_p] = _differentiate
ad.primitive_transposes[write_p] = lambda _, *operands, spec: [None] * len(operands)
batching.fancy_primitive_batchers[write_p] = _batch
mlir.register_lowering(write_p, callback.lower, cacheable=False)
if compat.internals:
    compat.internals.require_devices(write_p)
    compat.internals.never_recompute(write_p)


# Writing a gradient.
#
# `tap(grad=True)` passes the arrays through an identity, `watch_p`. Its derivative passes their
# tangents through a second identity, whose transpose is the write. A `custom_vjp` would be shorter,
# but would make forward mode raise, and would hide the write from `control_flow`.


def gradients_of(tag: str, tree: Any) -> tuple[Any, list[Value]]:
    """Return the tree, and a value under `<tag>/grad` for each array that can have a gradient.

    An array that is in the tree twice is copied, so that each place gets a gradient of its own.
    """
    differentiable: set[int] = set()

    def distinct(leaf: Any) -> Any:
        if is_tracer(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact):
            leaf = jnp.copy(leaf) if id(leaf) in differentiable else leaf
            differentiable.add(id(leaf))
        return leaf

    tree = jax.tree.map(distinct, tree)
    return tree, [
        value.as_gradient(f"{tag}/grad{value.tag[len(tag) :]}")
        for value in check.flatten({tag: tree})
        if id(value.data) in differentiable
    ]


def watch_gradients(spec: WriteSpec, controls: Controls, tree: Any) -> Any:
    """Return `tree` unchanged, and write its arrays' gradients in the backward pass."""
    located, operands = _with_meshes(spec, controls)
    arrays = operands[len(controls) :]
    watched = watch_p.bind(*operands, spec=located)
    by_id = {id(array): new for array, new in zip(arrays, watched, strict=True)}
    return jax.tree.map(lambda leaf: by_id.get(id(leaf), leaf), tree)


def _watch_tangents(primals: Any, tangents: Any, *, spec: DetachedSpec) -> tuple[Any, Any]:
    count = len(spec.traced)
    arrays = map(ad.instantiate_zeros, tangents[count:])
    return watch_p.bind(*primals, spec=spec), _tangent_p.bind(*primals[:count], *arrays, spec=spec)


def _without_controls(*operands: Any, spec: DetachedSpec) -> list[Any]:
    return list(operands[len(spec.traced) :])


def _write_cotangents(cotangents: Sequence[Any], *operands: Any, spec: DetachedSpec) -> list[Any]:
    count = len(spec.traced)
    write_p.bind(*operands[:count], *map(ad.instantiate_zeros, cotangents), spec=spec)
    return _pass_cotangents(cotangents, *operands, spec=spec)


def _pass_cotangents(cotangents: Sequence[Any], *operands: Any, spec: DetachedSpec) -> list[Any]:
    count = len(spec.traced)
    return [None] * count + [
        cotangent if ad.is_undefined_primal(operand) else None
        for cotangent, operand in zip(cotangents, operands[count:], strict=True)
    ]


def _differentiate_tangent(primals: Any, tangents: Any, *, spec: DetachedSpec) -> tuple[Any, Any]:
    return _tangent_p.bind(*primals, spec=spec), _without_controls(*tangents, spec=spec)


def _identity(name: str, jvp: Callable[..., Any], transpose: Callable[..., Any]) -> Primitive:
    """Return a primitive that takes a write's operands, and gives back the values' arrays."""
    primitive = Primitive(name)

    def batch(
        axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, spec: DetachedSpec
    ) -> tuple[Any, Any]:
        spec, operands = _under_vmap(spec, axis, operands, dims)
        out_dims = [None if dim is None else 0 for dim in dims[len(spec.traced) :]]
        return primitive.bind(*operands, spec=spec), out_dims

    primitive.multiple_results = True
    primitive.def_impl(_without_controls)
    primitive.def_abstract_eval(_without_controls)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, lambda _, *xs, spec: _without_controls(*xs, spec=spec))
    return primitive


watch_p = _identity("summarystore_watch", _watch_tangents, _pass_cotangents)
_tangent_p = _identity("summarystore_tangent", _differentiate_tangent, _write_cotangents)


# What `control_flow` does to a write.


def with_controls(
    spec: DetachedSpec, operands: Sequence[Any], added: Controls
) -> tuple[DetachedSpec, list[Any]]:
    """Return a staged write with further traced controls, or with new values for some."""
    traced, _ = spec.split(operands)
    lanes = jnp.shape(operands[0]) if traced else ()
    controls = traced | {name: jnp.broadcast_to(x, lanes) for name, x in added.items()}
    known = {name: x for name, x in spec.known.items() if name not in added}
    arrays = operands[len(traced) :]
    spec = dataclasses.replace(spec, known=known, traced=tuple(controls))
    return spec, [*controls.values(), *arrays]


def _only_if(control: str, eqn: JaxprEqn, flag: jax.Array, *operands: Any) -> list[Any]:
    """Run an equation with `flag` as a control, beside the flag that it had under that name."""
    spec = eqn.params["spec"]
    flag = model.both(spec.split(operands)[0].get(control, True), flag)
    spec, new_operands = with_controls(spec, operands, {control: flag})
    return eqn.primitive.bind(*new_operands, spec=spec)


control_flow.in_mapped_branch[write_p] = functools.partial(_only_if, "when")
control_flow.in_mapped_branch[watch_p] = functools.partial(_only_if, "when")
control_flow.in_differentiated_scan[write_p] = functools.partial(_only_if, "anchor")
