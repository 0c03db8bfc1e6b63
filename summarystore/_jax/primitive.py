"""Stages a write under a JAX trace, as one primitive with a rule for each transformation.

JAX's own callbacks will not do: they fail under `grad`, run twice under remat, and once for each
element under `vmap`. The primitive here has no results. Its parameter is the `WriteSpec`, and its
operands are the traced controls and then the values' arrays.

What becomes of a staged write depends on who runs it. `summarystore.jit` finds it in the jaxpr, and
`rewrite` turns it into outputs. `jax.jit` lowers it, and `callback` has it call the host. Under
`grad` or `vmap` without any jit it is executed at once, as an eager write, by `pending`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from summarystore._arrays import is_tracer
from summarystore._jax import callback, compat, pending, sharding
from summarystore._kinds import Value
from summarystore._write import model
from summarystore._write.model import Controls, DeviceValue, WriteSpec


def stage(spec: WriteSpec, controls: Controls) -> None:
    """Have the write happen whenever this point of the traced program runs.

    It is staged even if nothing in it is traced. Otherwise it would happen once, at trace time.
    """
    spec, operands = _located(spec, controls)
    write_p.bind(*operands, spec=spec)


def _located(spec: WriteSpec, controls: Controls) -> tuple[WriteSpec, list[Any]]:
    """Return the operands, and the spec with what only the trace knows of the meshes around it."""
    spec, operands = spec.detach(controls)
    pairs = zip(spec.device_values, spec.split(operands)[1], strict=True)
    mesh = jax.sharding.get_abstract_mesh()
    spec = dataclasses.replace(
        spec,
        device_values=tuple(sharding.locate(value, arrays[0]) for value, arrays in pairs),
        manual=tuple((name, mesh.shape[name]) for name in mesh.manual_axes),
        is_ordered=compat.can_order_callback(),
    )
    return spec, operands


def _execute(*operands: Any, spec: WriteSpec) -> list[Any]:
    pending.submit_eagerly(spec, operands)
    return []


def _differentiate(primals: Sequence[Any], _: Any, *, spec: WriteSpec) -> tuple[Any, Any]:
    return write_p.bind(*primals, spec=spec), []


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, spec: WriteSpec
) -> tuple[Any, Any]:
    spec, operands = _under_vmap(spec, axis, operands, dims)
    return write_p.bind(*operands, spec=spec), []


def _under_vmap(
    spec: WriteSpec, axis: Any, operands: Sequence[Any], dims: Sequence[int | None]
) -> tuple[WriteSpec, Sequence[Any]]:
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


# Writing a gradient.
#
# `tap(grad=True)` passes the tangents through a linear identity, whose transpose is the write. A
# `custom_vjp` would be shorter, but would make forward mode raise.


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
        for value in model.flatten({tag: tree})
        if id(value.data) in differentiable
    ]


def watch_gradients(spec: WriteSpec, controls: Controls, tree: Any) -> Any:
    """Return `tree` unchanged, and write its arrays' gradients in the backward pass."""
    spec, operands = _located(spec, controls)
    arrays = operands[len(controls) :]
    watched = _watched(spec, tuple(controls.values()), tuple(arrays))
    by_id = {id(array): new for array, new in zip(arrays, watched, strict=True)}
    return jax.tree.map(lambda leaf: by_id.get(id(leaf), leaf), tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _watched(spec: WriteSpec, controls: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
    return arrays


@_watched.defjvp
def _watch_tangents(spec: WriteSpec, primals: Any, tangents: Any) -> tuple[Any, Any]:
    controls, arrays = primals
    marked = _tangent_p.bind(*controls, *tangents[1], spec=spec)
    return _watched(spec, controls, arrays), tuple(marked)


def _without_controls(*operands: Any, spec: WriteSpec) -> list[Any]:
    return list(operands[len(spec.traced) :])


def _write_cotangents(cotangents: Sequence[Any], *operands: Any, spec: WriteSpec) -> list[Any]:
    count = len(spec.traced)
    write_p.bind(*operands[:count], *map(ad.instantiate_zeros, cotangents), spec=spec)
    return [None] * count + [
        cotangent if ad.is_undefined_primal(operand) else None
        for cotangent, operand in zip(cotangents, operands[count:], strict=True)
    ]


def _differentiate_tangent(primals: Any, tangents: Any, *, spec: WriteSpec) -> tuple[Any, Any]:
    return _tangent_p.bind(*primals, spec=spec), _without_controls(*tangents, spec=spec)


def _batch_tangent(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, spec: WriteSpec
) -> tuple[Any, Any]:
    spec, operands = _under_vmap(spec, axis, operands, dims)
    out_dims = [None if dim is None else 0 for dim in dims[len(spec.traced) :]]
    return _tangent_p.bind(*operands, spec=spec), out_dims


_tangent_p = Primitive("summarystore_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_without_controls)
_tangent_p.def_abstract_eval(_without_controls)
ad.primitive_jvps[_tangent_p] = _differentiate_tangent
ad.primitive_transposes[_tangent_p] = _write_cotangents
batching.fancy_primitive_batchers[_tangent_p] = _batch_tangent
mlir.register_lowering(_tangent_p, lambda _, *xs, spec: _without_controls(*xs, spec=spec))
