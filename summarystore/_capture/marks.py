"""An identity that stands in a jaxpr where a value may be recorded."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from summarystore._capture.tapping import Recorder, marker


@dataclasses.dataclass(frozen=True, eq=False)
class Mark:
    """A marked value, less the JAX arrays in it, which are the primitive's operands.

    Attributes:
        path: The value's place in the model.
        tree: Its structure.
        leaves: Its leaves, with None for each operand.
        mapped: For each `vmap` around the mark, innermost first, the operands' axes: 0 or None.
        is_gradient: Whether it is the gradient of the value at `path`, taken within the model.
    """

    path: str
    tree: Any
    leaves: tuple[Any, ...]
    mapped: tuple[tuple[int | None, ...], ...] = ()
    is_gradient: bool = False

    def gradient(self, positions: Sequence[int]) -> "Mark":
        """The mark for the gradients of some of the operands."""
        tree, leaves = self.tree, self.leaves
        if len(positions) < len(leaves):
            is_operand = tree.unflatten([leaf is None for leaf in leaves])
            keys = [key for key, chosen in jax.tree.leaves_with_path(is_operand) if chosen]
            names = collections.OrderedDict((path_of(keys[n]), 0) for n in positions)
            tree, leaves = jax.tree.structure(names), (None,) * len(names)
        mapped = tuple(tuple(axes[n] for n in positions) for axes in self.mapped)
        return Mark(self.path, tree, leaves, mapped, is_gradient=True)

    def record(self, record: Recorder, *operands: Any) -> list[Any]:
        """Gives `record` the value as the model saw it, within the same `vmap`s."""
        path = f"{self.path}/grad" if self.is_gradient else self.path

        def call(*operands: Any) -> tuple[Any, ...]:
            value = self.tree.unflatten(filled(self.leaves, operands))
            leaves = jax.tree.leaves(record(path, value))
            return tuple(new for new, old in zip(leaves, self.leaves, strict=True) if old is None)

        for axes in self.mapped:
            call = jax.vmap(call, in_axes=axes, out_axes=axes)
        return list(call(*operands))


def filled(leaves: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """`leaves` with the next of `arrays` in place of each None."""
    rest = iter(arrays)
    return [next(rest) if leaf is None else leaf for leaf in leaves]


def mark(path: str, value: Any) -> Any:
    """`value` with its JAX arrays marked. Other leaves stay on the host, as they are now."""
    leaves, tree = jax.tree.flatten(value)
    operands = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    others = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    kept = tuple(leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in others)
    return jax.tree.unflatten(
        tree, filled(others, mark_p.bind(*operands, mark=Mark(path, tree, kept)))
    )


def mark_output(path: str, output: Any, opaque: Any = ()) -> Any:
    """Marks the arrays that a submodule returned, but for those in objects of `opaque` types.

    A tuple's only array, as in the `(x, None)` of a scanned layer, goes by the path alone.
    """
    if marker.get() is None:
        return output
    entries, tree = jax.tree.flatten_with_path(output, lambda node: isinstance(node, opaque))
    arrays = {key: leaf for key, leaf in entries if isinstance(leaf, jax.Array)}
    if not arrays:
        return output
    if len(arrays) == 1 and (place := next(iter(arrays))) in ((), (jax.tree_util.SequenceKey(0),)):
        marked = {place: mark(path, arrays[place])}
    else:
        named = mark(path, {path_of(key): array for key, array in arrays.items()})
        marked = {key: named[path_of(key)] for key in arrays}
    return jax.tree.unflatten(tree, [marked.get(key, leaf) for key, leaf in entries])


def path_of(key: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(key), simple=True, separator="/")


def _identity(*operands: Any, mark: Mark) -> list[Any]:
    return list(operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, mark: Mark) -> tuple[Any, Any]:
    """Marks the tangents too, so that transposing them marks the gradient."""
    tangents = list(tangents)
    live = [n for n, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    if live and not mark.is_gradient:
        marked = _tangent_p.bind(*[tangents[n] for n in live], mark=mark.gradient(live))
        for position, tangent in zip(live, marked, strict=True):
            tangents[position] = tangent
    return mark_p.bind(*primals, mark=mark), tangents


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, mark: Mark) -> tuple[Any, Any]:
    return _tangent_p.bind(*primals, mark=mark), list(tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, mark: Mark) -> list[Any]:
    marked = mark_p.bind(*map(ad.instantiate_zeros, cotangents), mark=mark)
    pairs = zip(marked, operands, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for cotangent, x in pairs]


def _batch(
    primitive: Primitive, operands: Sequence[Any], dims: Sequence[int | None], *, mark: Mark
) -> tuple[Any, Any]:
    axes = tuple(None if dim is None else 0 for dim in dims)
    moved = [jnp.moveaxis(x, dim, 0) if dim else x for x, dim in zip(operands, dims, strict=True)]
    mark = dataclasses.replace(mark, mapped=(*mark.mapped, axes))
    return primitive.bind(*moved, mark=mark), axes


def _identity_primitive(name: str, jvp: Any) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_identity)
    primitive.def_abstract_eval(_identity)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    mlir.register_lowering(primitive, lambda _, *operands, mark: list(operands))
    return primitive


mark_p = _identity_primitive("summarystore_capture_mark", _jvp)
_tangent_p = _identity_primitive("summarystore_capture_tangent", _tangent_jvp)
ad.primitive_transposes[_tangent_p] = _transpose
