"""Turns a leaf of the user's pytree into a `Value`, and checks it.

This is the writer's door to the kinds. `value_of` runs within `write`, so a wrong call raises at
once. The rest of the write path carries the `Value` and asks it how it is stored, so the writer
knows no kind by name.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from summarystore import _arrays
from summarystore._format import codecs, dtypes
from summarystore._format.records import Frozen, Source
from summarystore._kinds import registry
from summarystore._kinds.arrays import as_array, is_integer, is_real
from summarystore._kinds.protocol import IDS, ArrayLike, Content, Kind, Names, Preview
from summarystore._kinds.tensor import Scalar, Tensor
from summarystore._kinds.text import Text

_PLAIN = Content(None)


class StoredAs(Frozen, frozen=True, kw_only=True):
    """How a value's main array is described in the log.

    Attributes:
        kind: The kind that it is read back as, which also makes its preview.
        dtype: The name of its dtype.
        is_measured: Whether statistics are stored with it.
    """

    kind: type[Kind]
    dtype: str
    is_measured: bool


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Value:
    """One tag's kind, named arrays and attributes, on their way to the log.

    Attributes:
        tag: The tag to store it under.
        kind: The class of the user's wrapper, or `Tensor` for a bare array.
        content: The attributes, and how to store the arrays. It holds no arrays or names itself.
        arrays: numpy or JAX arrays by name. The main one is named "", and comes first.
        names: The items' names: by id if `arrays` has ids, and otherwise by position.
        mark: A `Sharded` that holds no data, if each host is to write its own part.
        source: The shape and dtype of the main array, if the statistics describe it although only
            a reduction of it is stored.
    """

    tag: str
    kind: type[Kind]
    content: Content
    arrays: Mapping[str, ArrayLike]
    names: Names | None = None
    mark: _arrays.Sharded | None = None
    source: Source | None = None

    @property
    def data(self) -> ArrayLike:
        """The main array."""
        return self.arrays[""]

    @property
    def holds_numbers(self) -> bool:
        """False for text and files, whose bytes have no statistics and no NaN."""
        return not registry.is_verbatim(self.kind.kind)

    @property
    def is_number(self) -> bool:
        """Whether this is a bare scalar, which a stock TensorBoard record holds whole."""
        data = self.data
        return (
            self.kind is Tensor
            and not (data.shape or self.content.attrs)
            and len(self.arrays) == 1
            and self.names is None
            and data.dtype.itemsize <= 8
            and is_real(data.dtype)
        )

    def with_arrays(self, arrays: Mapping[str, ArrayLike]) -> "Value":
        """Return the same value with other arrays, such as copies or their shards on the host."""
        # Every write does this for each leaf, and `dataclasses.replace` takes twice as long.
        return Value(
            tag=self.tag,
            kind=self.kind,
            content=self.content,
            arrays=arrays,
            names=self.names,
            mark=self.mark,
            source=self.source,
        )

    def as_gradient(self, tag: str) -> "Value":
        """Return the value under which the gradient of the main array is stored.

        The gradient of an image is no image, so it is a plain tensor. That of a reduced array,
        such as a histogram's data, is reduced in the same way.
        """
        if self.content.reduce or (self.kind is Tensor and len(self.arrays) == 1):
            return dataclasses.replace(self, tag=tag)
        return Value(tag=tag, kind=Tensor, content=_PLAIN, arrays={"": self.data}, mark=self.mark)

    def stored_as(self, shape: tuple[int, ...], dtype: np.dtype) -> StoredAs:
        """Describe the main array, given its whole shape and its dtype after `finish`."""
        if issubclass(self.kind, Text):
            return StoredAs(kind=self.kind, dtype=dtypes.TEXT, is_measured=False)
        name = dtypes.name_of(dtype)
        if name is None:
            raise TypeError(f"finish() returned dtype {dtype}, which is not numeric")
        if self.kind is Tensor:
            kind = Scalar if not shape and is_real(dtype) else Tensor
            return StoredAs(kind=kind, dtype=name, is_measured=True)
        # Integer pixels and samples hold no NaN, and their range is their dtype's.
        is_measured = self.content.item_ndim is None or not is_integer(dtype)
        return StoredAs(kind=self.kind, dtype=name, is_measured=is_measured)

    def curve_count(self, shape: tuple[int, ...], lane_ndim: int, replicas: bool) -> int:
        """Count the curves that a scalar makes when it is written under `vmap` or `shard_map`.

        Args:
            shape: The whole shape of the stored array.
            lane_ndim: How many of its leading axes the transformations have added.
            replicas: Whether those axes hold copies of one number, which make one curve.

        Returns:
            0 if each lane holds more than a real number.
        """
        is_plain = self.kind is Tensor and self.content.item_ndim is None
        if not (is_plain and shape and shape[lane_ndim:] in ((), (1,))):
            return 0
        count = min(math.prod(shape), 1) if replicas else math.prod(shape)
        return count if is_real(self.data.dtype) else 0

    def warning(self, items: Sequence[np.ndarray]) -> str | None:
        """Return what the kind has to tell the user about items that `finish` has yet to see."""
        content = self.content
        if content.reduce or not any(item.size for item in items):
            return None
        attrs = content.attrs
        # A JPEG is stored as drawn, so its range is an argument of `finish` and no attribute.
        if value_range := getattr(content.finish, "keywords", {}).get("value_range"):
            attrs = {"value_range": value_range, **attrs}
        return self.kind.warning(self.tag, items, attrs)


def value_of(tag: str, leaf: object) -> Value:
    """Check a leaf of the user's pytree, and make a `Value` of it.

    Arrays are neither copied nor looked into, so this works on tracers.

    Raises:
        TypeError: The leaf cannot be stored, or its wrapper has an argument of the wrong type.
        ValueError: Its wrapper has an argument of the wrong shape or value.
    """
    if isinstance(leaf, _arrays.Sharded):
        value = value_of(tag, leaf.data)
        return dataclasses.replace(value, mark=value.mark or _arrays.Sharded(None, leaf.spec))
    if isinstance(leaf, str):
        return _value_of_wrapper(tag, Text(leaf))
    if isinstance(leaf, Kind):
        return _value_of_wrapper(tag, leaf)
    if keys := _arrays.key_data(leaf):
        bits, generator = keys
        content = Content(None, {"prng_impl": generator})
        return Value(tag=tag, kind=Tensor, content=content, arrays={"": bits})
    return Value(tag=tag, kind=Tensor, content=_PLAIN, arrays={"": as_array(leaf, tag)})


def curve_point(tag: str, number: np.ndarray, lane: int, count: int) -> Preview:
    """Return what stock TensorBoard shows for one of the `count` curves of a mapped scalar."""
    (preview,) = Scalar.preview([number], {}, [])
    return dataclasses.replace(preview, tag=tag if count == 1 else f"{tag}/{lane}")


def has_preview(kind: type[Kind], size: int) -> bool:
    """Say whether an array of `size` elements gets a preview. Only an empty text is shown."""
    is_defined = kind.preview.__func__ is not Kind.preview.__func__  # type: ignore[attr-defined]
    return (is_defined and size > 0) or kind is Text


def _value_of_wrapper(tag: str, wrapper: Kind) -> Value:
    """Ask a wrapper for its content, which is checked in full since any package may define one."""
    kind, label = type(wrapper), f"{type(wrapper).__name__} {tag!r}"
    registry.check(kind, tag)
    content = wrapper.content(tag)
    if not isinstance(content, Content):
        raise TypeError(f"{label}: content() returned {type(content).__name__}. Return a Content.")
    data = as_array(content.data, tag)
    attrs = _checked_attrs(content, label)
    _check_options(content, label)

    batch_ndim = 0 if content.item_ndim is None else len(data.shape) - content.item_ndim
    if batch_ndim < 0:
        raise ValueError(f"{label} has shape {data.shape}; an item has {content.item_ndim} axes.")
    batch_shape = tuple(data.shape[:batch_ndim])
    arrays = {"": data}
    if content.ids is not None:
        arrays[IDS] = _checked_ids(as_array(content.ids, tag), batch_shape, label)
    names = _checked_names(content, math.prod(batch_shape), label)
    for name, array in content.arrays.items():
        arrays[name] = _checked_further_array(name, array, batch_shape, label)

    specs = [array.spec for array in arrays.values() if isinstance(array, _arrays.Sharded)]
    return Value(
        tag=tag,
        kind=kind,
        content=dataclasses.replace(
            content, data=None, attrs=attrs, ids=None, names=None, arrays={}
        ),
        arrays={name: _unmarked(array) for name, array in arrays.items()},
        names=names,
        mark=_arrays.Sharded(None, specs[0]) if specs else None,
        source=Source(shape=tuple(data.shape), dtype=data.dtype.name) if content.stats else None,
    )


def _unmarked(array: ArrayLike) -> ArrayLike:
    return _unmarked(array.data) if isinstance(array, _arrays.Sharded) else array


def _checked_attrs(content: Content, label: str) -> dict[str, Any]:
    """Return the attributes as a reader will get them, in a copy that the user cannot change."""
    try:
        attrs = json.loads(json.dumps(dict(content.attrs), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{label} has attributes that JSON cannot hold ({error}). Use finite Python numbers, "
            "strings, lists and dicts."
        ) from None
    if "source_shape" in attrs:
        raise ValueError(f"{label} has the reserved attribute 'source_shape'. Rename it.")
    return attrs


def _check_options(content: Content, label: str) -> None:
    if content.reduce:
        if any(option is not None for option in (content.item_ndim, content.ids, content.names)):
            raise ValueError(f"{label} is reduced to one item. Leave out item_ndim, ids and names.")
        if content.arrays:
            raise ValueError(f"{label} is reduced to one item. Leave out arrays.")
    elif content.stats:
        raise ValueError(f"{label} has stats but no reduce. Leave stats to the writer.")
    if content.codec not in (codecs.RAW, codecs.PNG, codecs.JPEG):
        raise ValueError(f"{label} has codec {content.codec!r}. Use 'raw', 'png' or 'jpeg'.")
    if unknown := {*content.crop, *content.crop.values()} - {"", *content.arrays}:
        raise ValueError(f"{label} crops {sorted(unknown)}. Name only its own arrays in crop.")


def _checked_ids(ids: ArrayLike, batch_shape: tuple[int, ...], label: str) -> ArrayLike:
    shape = tuple(ids.shape)
    if math.prod(shape) and not is_integer(ids.dtype):
        raise TypeError(f"{label} has ids of dtype {ids.dtype}. Pass integers.")
    is_list_of_one = batch_shape == () and shape == (1,)
    if shape != batch_shape and not is_list_of_one:
        raise ValueError(
            f"{label} has {math.prod(batch_shape)} item(s) and ids of shape {shape}. "
            f"Pass one id for each item, in shape {batch_shape}."
        )
    return _unmarked(ids).reshape(batch_shape)


def _checked_names(content: Content, count: int, label: str) -> Names | None:
    names = [content.names] if isinstance(content.names, str) else content.names
    if names is None:
        return None
    if content.ids is not None:
        if not (callable(names) or hasattr(names, "__getitem__")):
            raise TypeError(
                f"{label} has names of type {type(names).__name__}. Pass a list, or a function "
                "from id to name."
            )
        return names
    if callable(names) or isinstance(names, Mapping) or not hasattr(names, "__getitem__"):
        raise TypeError(
            f"{label} has names of type {type(names).__name__} and no ids to look up. "
            "Pass ids= too, or a list with a name for each item."
        )
    if _arrays.tracing():
        raise ValueError(
            f"{label} has names but no ids under a JAX trace, so every batch would get the names "
            "of the first. Pass all the names, and ids= with each item's position among them."
        )
    if len(names) != count:
        raise ValueError(
            f"{label} has {count} item(s) and {len(names)} name(s). Pass a name for each item, "
            "or ids= to pick from the names."
        )
    return names


def _checked_further_array(
    name: str, array: ArrayLike, batch_shape: tuple[int, ...], label: str
) -> ArrayLike:
    if not isinstance(name, str) or name in ("", IDS):
        raise ValueError(f"{label} has an array named {name!r}. Use a str other than '' or 'ids'.")
    holds_objects = isinstance(array, np.ndarray) and array.dtype == object
    if not (holds_objects and all(isinstance(text, str) for text in array.flat)):
        array = as_array(array, f"{label}: {name}")
    if tuple(array.shape[: len(batch_shape)]) != batch_shape:
        raise ValueError(
            f"{label} has a batch of shape {batch_shape}, and {name!r} has shape "
            f"{tuple(array.shape)}. Give it an entry for each item."
        )
    return array
