"""Flattens the pytrees of a call into tagged values."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from summarystore import _jax
from summarystore._kinds import Kind
from summarystore._kinds.classify import Value, value_of

_MAX_DEPTH = 100
_PLAIN_LEAVES = (np.ndarray, np.generic, int, float, complex)


def describe(tags: Iterable[Any]) -> str:
    """The tags of a call, for a message."""
    names = [repr(tag) for tag in tags]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more if names else "an empty write"


def flatten(values: Any) -> list[Value]:
    """The leaves of `values`, checked, in the order given."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"The values to write must be a mapping from tag to value, not "
            f"{type(values).__name__}. Pass {{'my_tag': value}}."
        )
    leaves: dict[str, Value] = {}
    for key, value in values.items():
        if not isinstance(key, str):
            raise TypeError(f"The tag {key!r} is of type {type(key).__name__}. Use a str.")
        _collect(_checked_key(key, ""), value, leaves, 0, False)
    return list(leaves.values())


def _collect(tag: str, node: Any, leaves: dict[str, Value], depth: int, in_model: bool) -> None:
    inner = node.data if isinstance(node, _jax.Sharded) else node
    if _is_nothing(inner):
        return
    children = _children(node)
    if children is None:
        if in_model and callable(inner) and not hasattr(inner, "__array__"):
            return  # Such as an Equinox module's activation function.
        if tag in leaves:
            raise ValueError(
                f"Two values of one write have the tag {tag!r}, since keys are joined by '/'. "
                "Rename one of them."
            )
        leaves[tag] = value_of(tag, node)
        return
    if depth > _MAX_DEPTH:
        raise ValueError(f"The value at {tag[:80]!r} contains itself. Pass a tree without cycles.")
    in_model = in_model or not isinstance(inner, Mapping | list | tuple)
    for key, child in children:
        # A wrapper with one unnamed child, such as a flax variable, adds nothing to the path.
        path = tag if key is None else f"{tag}/{_checked_key(key, tag)}"
        _collect(path, child, leaves, depth + 1, in_model)


def _is_nothing(node: Any) -> bool:
    """None, or JAX's gradient of an integer, which has a shape and no values."""
    return node is None or getattr(getattr(node, "dtype", None), "names", None) == ("float0",)


def _children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, (*_PLAIN_LEAVES, str, Kind)):
        return None
    if isinstance(node, _jax.Sharded):
        return _sharded_children(node)
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return zip(node._fields, node, strict=True)
    if isinstance(node, list | tuple):
        return enumerate(node)
    return _jax.children(node)


def _sharded_children(node: _jax.Sharded) -> Iterable[tuple[Any, Any]] | None:
    """Hands the mark down a tree, each child with its own part of a tree of specs."""
    if isinstance(node.data, _jax.Sharded):
        return [(None, node.data)]
    children = _children(node.data)
    if children is None:
        return None
    found = list(children)
    specs = None if node.spec is None else _children(node.spec)
    by_key = {key: node.spec for key, _ in found} if specs is None else dict(specs)
    if missing := [key for key, _ in found if key not in by_key]:
        raise ValueError(
            f"The tree of specs given to Sharded has none for {describe(missing)}. Pass one "
            "PartitionSpec for all values, or a tree with the same keys as theirs."
        )
    return [(key, _jax.Sharded(child, by_key[key])) for key, child in found]


def _checked_key(key: Any, parent: str) -> str:
    if isinstance(key, int | np.integer):
        return str(key)
    where = f" under {parent!r}" if parent else ""
    if not isinstance(key, str):
        raise TypeError(
            f"The key {key!r}{where} cannot be part of a tag. Use a str or an int as the key."
        )
    if not key:
        raise ValueError(f"The tag ''{where} is empty. Give the value a name.")
    try:
        return key.encode().decode()  # A plain str, also for an enum.
    except UnicodeEncodeError:
        raise ValueError(f"The tag {key!r}{where} is not valid Unicode. Rename it.") from None
