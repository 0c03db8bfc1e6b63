"""Flattens the values of a call into checked leaves. Wrong calls are caught here."""

import dataclasses
import json
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from summarystore import _jax
from summarystore._format import codecs
from summarystore._kinds import Content, Kind, Tensor, Text, registry
from summarystore._kinds.arrays import as_array, is_integer

_MAX_DEPTH = 100
_PLAIN_LEAVES = (np.ndarray, np.generic, int, float, complex)


class Placement(NamedTuple):
    """Where a shard belongs. The shards of one summary agree on all but `start`."""

    job: str
    site: str
    occurrence: int
    shape: tuple[int, ...]
    start: tuple[int, ...]


class Leaf(NamedTuple):
    """One summary to be, or with a `placement` one shard of it."""

    tag: str
    kind: type[Kind]
    content: Content
    placement: Placement | None = None


def checked_step(step: Any, tags: Iterable[Any]) -> int:
    """`step` as a Python int."""
    try:
        number = operator.index(step)
    except TypeError:
        number = None
    if number is None or isinstance(step, bool):
        raise TypeError(
            f"The step for {describe(tags)} is {step!r:.80}. Pass one integer first, as in "
            "write(step, {'loss': loss})."
        )
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(f"The step for {describe(tags)} is {number}. Pass one that fits in int64.")
    return number


def describe(tags: Iterable[Any]) -> str:
    """The tags of a call, for a message."""
    names = [repr(tag) for tag in tags]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more if names else "an empty write"


def flatten(values: Any) -> list[Leaf]:
    """The leaves of `values` in the order given. Arrays are neither copied nor looked into."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"The values to write must be a mapping from tag to value, not "
            f"{type(values).__name__}. Pass {{'my_tag': value}}."
        )
    leaves: dict[str, Leaf] = {}
    for key, value in values.items():
        if not isinstance(key, str):
            raise TypeError(f"The tag {key!r} is of type {type(key).__name__}. Use a str.")
        _collect(_checked_key(key, ""), value, leaves, 0)
    return list(leaves.values())


def _collect(tag: str, node: Any, leaves: dict[str, Leaf], depth: int) -> None:
    if _is_nothing(node.data if isinstance(node, _jax.Sharded) else node):
        return
    children = _children(node)
    if children is None:
        if tag in leaves:
            raise ValueError(
                f"Two values of one write have the tag {tag!r}, since keys are joined by '/'. "
                "Rename one of them."
            )
        leaves[tag] = _leaf(tag, node)
        return
    if depth > _MAX_DEPTH:
        raise ValueError(f"The value at {tag[:80]!r} contains itself. Pass a tree without cycles.")
    for key, child in children:
        # A wrapper with one unnamed child, such as a flax variable, adds nothing to the path.
        path = tag if key is None else f"{tag}/{_checked_key(key, tag)}"
        _collect(path, child, leaves, depth + 1)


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


def _leaf(tag: str, value: Any) -> Leaf:
    if isinstance(value, _jax.Sharded):
        leaf = _leaf(tag, value.data)
        if isinstance(leaf.content.data, _jax.Sharded):
            return leaf
        data = _jax.Sharded(leaf.content.data, value.spec)
        return leaf._replace(content=dataclasses.replace(leaf.content, data=data))
    if not isinstance(value, Kind):
        if isinstance(value, str):
            return Leaf(tag, Text, Text(value).content(tag))
        if keys := _jax.key_data(value):
            return Leaf(tag, Tensor, Content(keys[0], {"prng_impl": keys[1]}))
        return Leaf(tag, Tensor, Content(as_array(value, tag)))
    registry.check(type(value), tag)
    return Leaf(tag, type(value), _checked_content(tag, type(value).__name__, value.content(tag)))


def _checked_content(tag: str, wrapper: str, content: Content) -> Content:
    label = f"{wrapper} {tag!r}"
    if not isinstance(content, Content):
        raise TypeError(f"{label}: content() returned {type(content).__name__}. Return a Content.")
    data = as_array(content.data, tag)
    try:
        attrs = json.loads(json.dumps(dict(content.attrs), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{label} has attributes that JSON cannot hold ({error}). Use finite Python numbers, "
            "strings, lists and dicts."
        ) from None
    if content.reduce and any(
        x is not None for x in (content.item_ndim, content.ids, content.names)
    ):
        raise ValueError(f"{label} is reduced to one item. Leave out item_ndim, ids and names.")
    if "source_shape" in attrs:
        raise ValueError(f"{label} has the reserved attribute 'source_shape'. Rename it.")
    if content.stats:
        if not content.reduce:
            raise ValueError(f"{label} has stats but no reduce. Leave stats to the writer.")
        attrs |= {"source_shape": list(data.shape), "source_dtype": data.dtype.name}
    if content.codec not in (codecs.RAW, *codecs.EXTENSIONS):
        raise ValueError(f"{label} has codec {content.codec!r}. Use 'raw', 'png' or 'jpeg'.")
    batch_ndim = 0 if content.item_ndim is None else len(data.shape) - content.item_ndim
    if batch_ndim < 0:
        raise ValueError(f"{label} has shape {data.shape}; an item has {content.item_ndim} axes.")
    batch_shape = tuple(data.shape[:batch_ndim])
    ids = None if content.ids is None else _checked_ids(label, tag, content.ids, batch_shape)
    names = [content.names] if isinstance(content.names, str) else content.names
    if names is not None and ids is None:
        _check_names_by_position(label, names, math.prod(batch_shape))
    elif names is not None and not (callable(names) or hasattr(names, "__getitem__")):
        raise TypeError(
            f"{label} has names of type {type(names).__name__}. Pass a list, or a function "
            "from id to name."
        )
    return dataclasses.replace(content, data=data, attrs=attrs, ids=ids, names=names)


def _checked_ids(label: str, tag: str, ids: Any, batch_shape: tuple[int, ...]) -> Any:
    ids = as_array(ids, tag)
    if math.prod(ids.shape) and not is_integer(ids.dtype):
        raise TypeError(f"{label} has ids of dtype {ids.dtype}. Pass integers.")
    if tuple(ids.shape) != batch_shape and (batch_shape, tuple(ids.shape)) != ((), (1,)):
        raise ValueError(
            f"{label} has {math.prod(batch_shape)} item(s) and ids of shape {tuple(ids.shape)}. "
            f"Pass one id for each item, in shape {batch_shape}."
        )
    return ids


def _check_names_by_position(label: str, names: Any, count: int) -> None:
    if callable(names) or isinstance(names, Mapping) or not hasattr(names, "__getitem__"):
        raise TypeError(
            f"{label} has names of type {type(names).__name__} and no ids to look up. "
            "Pass ids= too, or a list with a name for each item."
        )
    if _jax.tracing():
        raise ValueError(
            f"{label} has names but no ids under a JAX trace, so every batch would get the names "
            "of the first. Pass all the names, and ids= with each item's position among them."
        )
    if len(names) != count:
        raise ValueError(
            f"{label} has {count} item(s) and {len(names)} name(s). Pass a name for each item, "
            "or ids= to pick from the names."
        )
