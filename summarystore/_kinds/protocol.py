"""The protocol that built-in kinds and other packages' kinds share.

A user wraps arrays in a `Kind`. At the call of `write`, its `content` says what to store, as a
`Content`. In the background, its `preview` makes `Preview`s for stock TensorBoard. When the log is
read, `export` turns an item into an ordinary file.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from summarystore import _arrays
from summarystore._format import codecs
from summarystore._format.stats import Stats

ArrayLike: TypeAlias = Any
"""A numpy array, a JAX array or a tracer. The types cannot be named without importing jax."""

Attrs: TypeAlias = Mapping[str, Any]
"""A summary's attributes, which are whatever JSON holds."""

Names: TypeAlias = Sequence[str] | Mapping[int, str] | Callable[[int], str]
"""The names of a batch's items: by id if there are ids, and otherwise by position."""

# A summary's main array is named "", and these are the names of its further arrays.
IDS = "ids"
SIZES = "sizes"
# Each of these three is followed by the name that the user gave.
FIELDS = "fields/"
MASKS = "masks/"
BOXES = "boxes/"


@dataclasses.dataclass(frozen=True)
class Content:
    """Says what a value stores: arrays and JSON attributes. `Kind.content` returns one.

    Args:
        data: The main array: numpy, JAX or torch. Under a trace it is a tracer, whose elements
            cannot be looked at.
        attrs: What `preview` and `export` need to know beside the array: whatever JSON holds,
            without NaN. The writer sets `source_shape` and `source_dtype` when `stats` is given.
        item_ndim: How many trailing axes make up one item. Any axes before them, those that
            `vmap` adds included, become one batch axis. With None the array is a single item.
        ids: An integer for each item. -1 marks padding, which is not stored.
        names: The items' names: by id if there are `ids`, and otherwise by position.
        arrays: Further arrays by name, which `Summary.arrays` gives back. With `item_ndim`, each
            starts with the batch axes of `data`. Strings come as a numpy array of objects. One
            named `fields/<name>` is a field, and any other is extracted as `.npy`.
        crop: For an array's name ("" is `data`), the name of the array that has each item's true
            lengths along its first axes. Only that corner of the item is stored.
        codec: "raw", or "png" or "jpeg" for items that are images.
        reduce: Shrinks `data` to a vector where it lives, and only if the write is due. It gets a
            numpy array or a tracer, so use the array's own methods or `__array_namespace__()`.
            Equal functions are compiled once: pass a module-level function or a frozen dataclass,
            not a new lambda. The vector is one item, so leave out `item_ndim`, `ids`, `names` and
            `arrays`. `on_nonfinite` still checks `data`.
        stats: With `reduce`, works out the `Stats` of `data` from one vector, on the host. Without
            it, the statistics describe the stored array.
        finish: Turns `data`, or its vector, into the array to store, on the host and in the
            background. It gets a batch whole, and must keep its first axis.
    """

    data: ArrayLike
    attrs: Attrs = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    item_ndim: int | None = None
    ids: ArrayLike | None = None
    names: Names | None = None
    arrays: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)
    crop: Mapping[str, str] = dataclasses.field(default_factory=dict)
    codec: str = "raw"
    reduce: Callable[[ArrayLike], ArrayLike] | None = None
    stats: Callable[[np.ndarray], Stats] | None = None
    finish: Callable[[np.ndarray], np.ndarray] | None = None


@dataclasses.dataclass(frozen=True)
class Preview:
    """Holds a value for one of stock TensorBoard's dashboards. `Kind.preview` returns these.

    Args:
        plugin: The dashboard's plugin name, such as "images".
        tensor: What that plugin expects. For a string tensor, use an array of dtype `object` that
            holds `bytes`.
        content: The plugin's own metadata, as a serialised protocol buffer.
        tag: The tag to show it under, if not the summary's.
    """

    plugin: str
    tensor: np.ndarray
    content: bytes = b""
    tag: str | None = None


class Kind:
    """Wraps arrays to say what they are. Subclass it to add a kind.

    A kind only adds checks, a preview and a file format, so a log opens without it: its values are
    then read and extracted as exact arrays. Writing needs only the class. To export, a reader finds
    it through an entry point that is named after the kind, in the group `summarystore.kinds`.

    Attributes:
        kind: The name that is stored with the data. It cannot be a built-in kind's.
        extension: The extension of the file that `export` makes, such as ".ply".
        arrays: The attributes that hold arrays. The class is a pytree with those as its children,
            so an instance can be an argument of a jitted function.
        preview_items: How many of a batch's items `preview` gets. With None it gets them all.
        preview_arrays: Whether `preview` also takes `arrays=`, a mapping from the name of each
            further array to those items' parts of it.
        view: The path of an ES module that draws the kind in the summarystore tab. Without one,
            the tab shows a tensor.

    Example:
        ```python
        class Track(ss.Kind):
            kind = "track"

            def __init__(self, data, unit="m"):
                self.data, self.unit = data, unit

            def content(self, tag):
                return ss.Content(self.data, {"unit": self.unit}, item_ndim=2)


        writer.write(step, {"path": Track(points)})
        ```
    """

    kind: ClassVar[str]
    extension: ClassVar[str] = ".npy"
    arrays: ClassVar[tuple[str, ...]] = ("data",)
    preview_items: ClassVar[int | None] = 3
    preview_arrays: ClassVar[bool] = False
    view: ClassVar[str | os.PathLike[str] | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _arrays.register_wrapper(cls, cls.arrays)

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # A class that was defined before jax was imported is not yet registered as a pytree.
        _arrays.register_now()
        return super().__new__(cls)

    def content(self, tag: str) -> Content:
        """Check the arguments, and say what to store. Every kind defines this.

        It runs within `write`, which under jit is at trace time. The arrays may therefore be
        tracers: check their shapes and dtypes, never their elements.

        Args:
            tag: The tag that the value is written under. Errors should name it.

        Returns:
            The arrays and attributes to store.

        Raises:
            TypeError: An argument has the wrong type or dtype. `write` raises it in turn.
            ValueError: An argument has the wrong shape or value. `write` raises it in turn.
        """
        raise NotImplementedError(f"{type(self).__name__} must define content(tag).")

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        """Make the small copies that stock TensorBoard shows.

        It runs in the writer's background, and not for an empty array. If it raises, the user gets
        a warning and the data is still stored.

        Args:
            items: The first `preview_items` items, as read-only arrays.
            attrs: The attributes that `content` gave.
            files: The items' bytes if the codec has made images of them, and otherwise empty.

        Returns:
            A `Preview` for each value to show. By default there is none.
        """
        return ()

    @classmethod
    def warning(cls, tag: str, items: Sequence[np.ndarray], attrs: Attrs) -> str | None:
        """Look at the elements for a likely mistake, such as pixels outside their range.

        Args:
            tag: The tag that the value is written under.
            items: Up to three of the first items.
            attrs: The attributes that `content` gave.

        Returns:
            What to tell the user, or None. A tag is warned of once.
        """
        return None

    @classmethod
    def export(cls, item: np.ndarray, attrs: Attrs) -> bytes:
        """Turn one item into an ordinary file, in the process that reads the log.

        If an outside kind's `export` raises, the user gets a warning and the item's `.npy`.

        Args:
            item: The item, as it was stored.
            attrs: The attributes that `content` gave.

        Returns:
            The bytes of a file with the class's `extension`.
        """
        return codecs.encode_npy(item)

    @classmethod
    def exports_exactly(cls, dtype: np.dtype, attrs: Attrs) -> bool:
        """Say whether `export` loses nothing. If it may, extraction writes the `.npy` as well.

        An outside kind always gets the `.npy`, so that no fault of its own costs the data.

        Args:
            dtype: The dtype of the stored items.
            attrs: The attributes that `content` gave.

        Returns:
            True if the exported file alone holds the item exactly.
        """
        return False
