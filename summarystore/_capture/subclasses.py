"""Marks the calls of a library's modules by giving each a subclass that knows its path.

A module's type is all that survives being taken apart and put together by a transformation. It is
also part of the key under which `jit` keeps a trace, so equal modules don't share their marks.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from summarystore._capture import marks

Place = tuple[str, ...]


def paths(modules: Mapping[Place, Any], *, stacked: bool) -> dict[Place, str]:
    """The path of each module. With `stacked`, a list's modules share theirs if they are alike."""
    forms = collections.defaultdict(list)
    for place, module in modules.items():
        if stacked and place and place[-1].isdigit():
            leaves, tree = jax.tree.flatten(module)
            forms[place[:-1]].append((tree, [np.shape(leaf) for leaf in leaves]))
    alike = {place for place, found in forms.items() if found.count(found[0]) == len(found) > 1}
    return {
        place: "/".join(name for depth, name in enumerate(place) if place[:depth] not in alike)
        for place in modules
    }


@functools.cache
def marking(cls: type, path: str, opaque: Any, **options: Any) -> type:
    call: Callable[..., Any] = cls.__call__

    @functools.wraps(call)
    def marked_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return marks.mark_output(path, super(subclass, self).__call__(*args, **kwargs), opaque)

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_unmarked": cls}
    subclass: Any = type(cls)(cls.__name__, (cls,), {"__call__": marked_call, **names}, **options)
    return subclass


def original(module: Any) -> type:
    return vars(type(module)).get("_unmarked", type(module))
