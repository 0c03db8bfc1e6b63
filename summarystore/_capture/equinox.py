"""Marks the submodules of an Equinox model, in a copy that shares its arrays."""

from collections.abc import Callable
from typing import Any

import equinox
import jax

from summarystore._capture import marks, subclasses
from summarystore._capture.subclasses import Place

_OPAQUE = (equinox.Module, equinox.nn.State)


def runs_model(name: str) -> bool:
    return not hasattr(equinox.Module, name)


def call_marked(model: Any, call: Callable[[Any], Any], *, stacked: bool) -> Any:
    modules: dict[Place, Any] = {}

    def note(module: Any, place: Place) -> type:
        if place and callable(module) and not _is_wrapper(module):
            modules[place] = module
        return type(module)

    def marking(module: Any, place: Place) -> type:
        cls: type = type(module)
        is_marked = modules.get(place) is module
        return subclasses.marking(cls, paths[place], _OPAQUE) if is_marked else cls

    _with_classes(model, note)
    paths = subclasses.paths(modules, stacked=stacked)
    result = call(_with_classes(model, marking))
    return _with_classes(result, lambda module, _: subclasses.original(module))


def _is_wrapper(node: Any) -> bool:
    """Whether Equinox made it around a function, as `filter_checkpoint` and `Partial` do."""
    return type(node).__module__.startswith("equinox._")


def _with_classes(node: Any, choose: Callable[[Any, Place], type], place: Place = ()) -> Any:
    """A copy of a pytree in which each module has the class that `choose` gives for its place."""

    def visit(key: Any, child: Any) -> Any:
        if not isinstance(child, equinox.Module):
            return child
        names = () if _is_wrapper(node) else tuple(marks.path_of([entry]) for entry in key)
        return _with_classes(child, choose, place + names)

    copy = jax.tree.map_with_path(
        visit, node, is_leaf=lambda child: child is not node and isinstance(child, equinox.Module)
    )
    if isinstance(node, equinox.Module):
        object.__setattr__(copy, "__class__", choose(node, place))
    return copy
