"""Marks the submodules of an Equinox model for `tracing`, by giving each a marking subclass.

Equinox modules are immutable, so this is done in a copy of the model that shares its arrays.
"""

from collections.abc import Callable
from typing import Any

import equinox
import jax

from summarystore._capture import tracing
from summarystore._capture.tracing import ModulePlace

# A submodule may return these, and their arrays are not activations.
_STATE_TYPES = (equinox.Module, equinox.nn.State)


def runs_model(name: str) -> bool:
    """Say whether a method computes, as all of the user's own do."""
    return not hasattr(equinox.Module, name)


def call_marked(model: equinox.Module, call: Callable[[Any], Any], *, stacked: bool) -> Any:
    """Return `call(model)`, with each submodule's output marked."""
    modules: dict[ModulePlace, equinox.Module] = {}

    def note(module: equinox.Module, place: ModulePlace) -> type:
        if place and callable(module) and not _is_wrapper(module):
            modules[place] = module
        return type(module)

    def marking(module: equinox.Module, place: ModulePlace) -> type:
        cls: type = type(module)
        is_marked = modules.get(place) is module  # A wrapper has the place of what it wraps.
        return tracing.marking_class(cls, paths[place], _STATE_TYPES) if is_marked else cls

    # A module's path can depend on its siblings, so one pass finds them all before another marks.
    _with_classes(model, note)
    paths = tracing.module_paths(modules, stacked=stacked)
    result = call(_with_classes(model, marking))
    # A method may return modules, such as an updated model, which must have their own classes.
    return _with_classes(result, lambda module, _: tracing.original_class(module))


def _is_wrapper(node: object) -> bool:
    """Say whether Equinox made this around a function, as `filter_checkpoint` and `Partial` do.

    The user did not name a wrapper's fields, so they are no part of a path.
    """
    return type(node).__module__.startswith("equinox._")


def _with_classes(
    node: Any, choose: Callable[[equinox.Module, ModulePlace], type], place: ModulePlace = ()
) -> Any:
    """Return a copy of a pytree in which each module has the class that `choose` gives it."""

    def visit(key: jax.tree_util.KeyPath, child: Any) -> Any:
        if not isinstance(child, equinox.Module):
            return child
        names = () if _is_wrapper(node) else tuple(tracing.path_of([entry]) for entry in key)
        return _with_classes(child, choose, place + names)

    copy = jax.tree.map_with_path(
        visit, node, is_leaf=lambda child: child is not node and isinstance(child, equinox.Module)
    )
    if isinstance(node, equinox.Module):
        object.__setattr__(copy, "__class__", choose(node, place))  # A module is frozen.
    return copy
