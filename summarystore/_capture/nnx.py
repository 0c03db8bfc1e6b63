"""Marks the submodules of a flax nnx model for `tracing`, by giving each a marking subclass."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from summarystore._capture import tracing

# A submodule may return these, and their arrays are not activations.
_STATE_TYPES = (nnx.Pytree, nnx.Variable)


def runs_model(name: str) -> bool:
    """Say whether a method computes: the user's own do, `train`, `eval` and the like don't."""
    return not hasattr(nnx.Module, name)


def call_marked(model: nnx.Module, call: Callable[[Any], Any], *, stacked: bool) -> Any:
    """Return `call(model)`, with each submodule's output marked.

    The classes are changed in place, which the user never sees: `model` is a copy that
    `jaxprs.with_nnx_state` has made. They are changed back because the call may return a module.
    """
    modules = {
        tuple(map(str, place)): node
        for place, node in nnx.iter_graph(model)
        if place and isinstance(node, nnx.Module) and callable(node)
    }
    for place, path in tracing.module_paths(modules, stacked=stacked).items():
        module = modules[place]
        # A class may opt out of being a pytree, and a subclass does not inherit that choice.
        is_pytree = not jax.tree_util.treedef_is_leaf(jax.tree.structure(module))
        subclass = tracing.marking_class(type(module), path, _STATE_TYPES, pytree=is_pytree)
        object.__setattr__(module, "__class__", subclass)  # nnx would take it for an attribute.
    try:
        return call(model)
    finally:
        for module in modules.values():
            object.__setattr__(module, "__class__", tracing.original_class(module))
