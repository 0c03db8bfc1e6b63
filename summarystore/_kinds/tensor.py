"""The kinds of arrays and numbers that mean nothing beyond themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._kinds.arrays import as_array, as_leaf
from summarystore._kinds.protocol import ArrayLike, Attrs, Content, Kind, Names, Preview
from summarystore._kinds.table import as_fields, checked_columns, field_arrays


class Tensor(Kind):
    """Wraps an array to name its axes or its rows. A bare array is a `Tensor` without names.

    The array is stored exactly and extracts as `.npy`. The summarystore tab shows it, and no stock
    TensorBoard dashboard does.

    With `names`, `ids` or `fields`, the first axis runs over items, such as embeddings or logits,
    and each item extracts as its own file. If each of those is a single value, as it is inside
    `vmap`, the whole array is one item.

    Args:
        data: A numpy array, JAX array or torch tensor of any numeric dtype.
        axes: A name for each axis, which the tab shows. Under `vmap` they belong to the last axes.
        names: What to call the items' files, as for `Image`.
        ids: An integer for each item, as for `Image`. -1 marks padding, which is not stored.
        fields: A mapping with a number or a string for each item, as for `Image`.

    Raises:
        TypeError: From `write`, if `data` is not an array of numbers.
        ValueError: From `write`, if `axes`, `names`, `ids` or `fields` do not fit its shape.

    Example:
        ```python
        writer.write(step, {"attention": ss.Tensor(weights, axes=["head", "query", "key"])})
        ```
    """

    kind = "tensor"
    arrays = ("data", "ids", "fields")

    def __init__(
        self,
        data: ArrayLike,
        *,
        axes: Sequence[str] | None = None,
        names: Names | None = None,
        ids: ArrayLike | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> None:
        self.data = data
        self.axes = axes
        self.names = names
        self.ids = as_leaf(ids)
        self.fields = as_fields(fields)

    def content(self, tag: str) -> Content:
        label = f"Tensor {tag!r}"
        data = as_array(self.data, tag)
        attrs = {}
        if self.axes is not None:
            attrs["axes"] = axes = [self.axes] if isinstance(self.axes, str) else list(self.axes)
            if len(axes) != len(data.shape) or not all(isinstance(name, str) for name in axes):
                raise ValueError(
                    f"{label} has shape {data.shape} and axes {self.axes!r}. Give one str for "
                    "each axis."
                )
        if self.names is None and self.ids is None and self.fields is None:
            return Content(data, attrs)
        columns = checked_columns(self.fields, label, tag)
        batch_shape = () if self._is_one_item(columns, tag) else tuple(data.shape[:1])
        return Content(
            data,
            attrs,
            item_ndim=len(data.shape) - len(batch_shape),
            ids=self.ids,
            names=self.names,
            arrays=field_arrays(columns, batch_shape, label),
        )

    def _is_one_item(self, columns: Mapping[str, ArrayLike], tag: str) -> bool:
        is_single = [not column.shape for column in columns.values()]
        if self.ids is not None:
            is_single.append(not as_array(self.ids, tag).shape)
        elif self.names is not None:
            is_single.append(isinstance(self.names, str))
        return bool(is_single) and all(is_single)


class Scalar(Tensor):
    """A real `Tensor` without axes. The writer picks this kind; users never make one."""

    kind = "scalar"

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        with np.errstate(all="ignore"):  # The dashboard takes float32, which may overflow.
            return [Preview(plugin="scalars", tensor=items[0].astype(np.float32))]


class Statistics(Kind):
    """The kind under which the reader lists arrays that were measured and not stored."""

    kind = "statistics"
