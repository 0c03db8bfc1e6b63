"""Marks the submodules of a flax nnx model, and carries changes of state back to the original."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from summarystore._capture import marks, subclasses

_STATEFUL = (nnx.Pytree, nnx.Variable)


def runs_model(name: str) -> bool:
    return not hasattr(nnx.Module, name)


def call_marked(model: Any, call: Callable[[Any], Any], *, stacked: bool) -> Any:
    """`model` is a copy from `with_state`."""
    modules = {
        tuple(map(str, place)): node
        for place, node in nnx.iter_graph(model)
        if place and isinstance(node, nnx.Module) and callable(node)
    }
    for place, path in subclasses.paths(modules, stacked=stacked).items():
        module = modules[place]
        # A subclass does not inherit this choice.
        is_pytree = not jax.tree_util.treedef_is_leaf(jax.tree.structure(module))
        subclass = subclasses.marking(type(module), path, _STATEFUL, pytree=is_pytree)
        object.__setattr__(module, "__class__", subclass)
    try:
        return call(model)
    finally:
        for module in modules.values():
            object.__setattr__(module, "__class__", subclasses.original(module))


def with_state(
    run: Callable[[Callable[[], Any]], Any], function: Callable[[Any], Any], arguments: Any
) -> Any:
    """`run(lambda: function(arguments))`, where `run` traces and the arguments may be changed.

    nnx lets an object change only within the trace that made it, so `function` gets copies.
    """
    leaves, tree = jax.tree.flatten(arguments, lambda node: isinstance(node, _STATEFUL))
    others = [None if isinstance(leaf, _STATEFUL) else leaf for leaf in leaves]
    originals = tuple(leaf for leaf in leaves if isinstance(leaf, _STATEFUL))
    if not originals:
        return run(lambda: function(arguments))

    def on_copies() -> tuple[Any, Any]:
        copies = nnx.clone(originals)
        before = {path: jax.tree.leaves(value) for path, value in _state(copies)}
        result = function(jax.tree.unflatten(tree, marks.filled(others, copies)))
        changes = [
            (path, value)
            for path, value in _state(copies)
            if list(map(id, jax.tree.leaves(value))) != list(map(id, before.get(path, ())))
        ]
        return result, nnx.from_flat_state(changes)

    result, changes = run(on_copies)
    nnx.update(originals, changes)
    return result


def _state(objects: Any) -> Any:
    return nnx.to_flat_state(nnx.state(objects))
