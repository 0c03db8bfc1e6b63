"""Fields, which are a number or a string for each item of a batch, and `Table`, which is only that.

`Image`, `Audio`, `Video` and `Tensor` take fields too. Each field is stored as a further array, so
a reader gets it without fetching the items.
"""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from summarystore import _arrays
from summarystore._kinds.arrays import as_array, as_leaf, is_list, is_real
from summarystore._kinds.protocol import FIELDS, ArrayLike, Content, Kind, Names

# `Reader.table` and the extracted CSV files have these columns of their own.
_RESERVED = ("name", "step", "item", "file_name")


class Table(Kind):
    """Wraps rows of numbers and strings, which `Reader.table` and `extract` join over all steps.

    A table extracts as one CSV file for its tag, and `Summary.arrays` has each column as
    `fields/<name>`. No stock TensorBoard dashboard shows it.

    Args:
        columns: A mapping, or a pandas frame, with a number (traced or not) or a string for each
            row. Single values make one row, and so a row for each lane of `vmap`. Under jit the
            strings are those of trace time. No column can be called "name", "step", "item" or
            "file_name".
        names: What to call the rows, as for `Image`.
        ids: An integer for each row, as for `Image`. -1 marks padding, which is not stored.

    Raises:
        TypeError: From `write`, if a column is neither all real numbers nor all strings.
        ValueError: From `write`, if there is no column, or the columns differ in length.

    Example:
        ```python
        writer.write(step, {"eval": ss.Table({"loss": losses, "label": labels}, ids=indices)})
        ```
    """

    kind = "table"
    arrays = ("columns", "ids")

    def __init__(
        self,
        columns: Mapping[str, Any],
        *,
        names: Names | None = None,
        ids: ArrayLike | None = None,
    ) -> None:
        self.columns = as_fields(columns)
        self.names = names
        self.ids = as_leaf(ids)

    def content(self, tag: str) -> Content:
        label = f"Table {tag!r}"
        columns = checked_columns(self.columns, label, tag, noun="column")
        if not columns:
            raise ValueError(f"{label} has no columns. Pass a mapping such as {{'loss': losses}}.")
        batch_shape = tuple(next(iter(columns.values())).shape[:1])
        arrays = field_arrays(columns, batch_shape, label, noun="column")
        # Every summary has a main array. A column on the devices is the best choice, because its
        # sharding says which host has which rows.
        numbers = [column for column in arrays.values() if column.dtype != object]
        on_device = [x for x in numbers if isinstance(x, _arrays.Sharded) or _arrays.is_array(x)]
        positions = np.arange(math.prod(batch_shape)).reshape(batch_shape)
        return Content(
            [*on_device, *numbers, positions][0],
            {"columns": list(columns)},
            item_ndim=0,
            ids=self.ids,
            names=self.names,
            arrays=arrays,
        )


class Fields(Mapping[str, Any]):
    """A mapping of fields that can be an argument of a jitted function.

    A dict would not do: jit sorts its keys, and refuses strings. Here the numbers are the pytree's
    children, and the names and strings are static.
    """

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.names: tuple[str, ...] = ()
        self.strings: dict[str, str | tuple[str, ...]] = {}
        self.numbers: list[ArrayLike | None] = []  # In the order of `names`, with None for strings.
        for name, column in columns.items():
            self.names += (name,)
            strings = _as_strings(column)
            if strings is not None:
                self.strings[name] = strings
            self.numbers.append(as_leaf(column) if strings is None else None)

    def __getitem__(self, name: str) -> Any:
        if name not in self.names:
            raise KeyError(name)
        return self.strings.get(name, self.numbers[self.names.index(name)])

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return repr(dict(self))


_arrays.register_wrapper(Fields, ("numbers",))


def as_fields(fields: Any) -> Any:
    """Turn a mapping or a frame into `Fields`. Anything else is left for `checked_columns`."""
    return Fields(fields) if hasattr(fields, "items") and not isinstance(fields, Fields) else fields


def _as_strings(column: Any) -> str | tuple[str, ...] | None:
    """Return a column of strings or paths in a hashable form, and None for any other column."""
    if isinstance(column, str | os.PathLike):
        return str(column)
    if getattr(getattr(column, "dtype", None), "kind", None) in ("U", "T", "O"):
        values = np.asarray(column).tolist()
        return () if values == [] else _as_strings(values)
    if is_list(column) and all(isinstance(value, str | os.PathLike) for value in column):
        return tuple(map(str, column))
    return None


def checked_columns(
    fields: object, label: str, tag: str, *, noun: str = "field"
) -> dict[str, ArrayLike]:
    """Return each field as an array of real numbers, or of `str` objects."""
    if fields is None:
        return {}
    given = as_fields(fields)
    if not isinstance(given, Fields):
        raise TypeError(
            f"{label} has {noun}s of type {type(given).__name__}. Pass a mapping from a name to "
            "a value for each item, such as {'psnr': scores}."
        )
    columns = {}
    for name, numbers in zip(given.names, given.numbers, strict=True):
        if not (isinstance(name, str) and name):
            raise TypeError(f"{label} has a {noun} named {name!r}. Name it with a str.")
        if name in _RESERVED:
            raise ValueError(
                f"{label} has a {noun} named {name!r}, a column that tables already have. "
                "Rename it; to name the items, pass names=."
            )
        if name in given.strings:
            columns[name] = np.array(given.strings[name], dtype=object)
        else:
            columns[name] = _checked_numbers(numbers, f"{label} has a {noun} {name!r}", tag)
    return columns


def _checked_numbers(column: object, subject: str, tag: str) -> ArrayLike:
    remedy = "Pass one array of real numbers, or a list of strings, with NaN or '' for a gap."
    try:
        array = as_array(column, tag)
    except TypeError:
        raise TypeError(
            f"{subject} that is neither all numbers nor all strings. {remedy}"
        ) from None
    if not is_real(array.dtype):
        raise TypeError(f"{subject} of dtype {array.dtype}. {remedy}")
    return array


def field_arrays(
    columns: Mapping[str, ArrayLike],
    batch_shape: tuple[int, ...],
    label: str,
    *,
    noun: str = "field",
) -> dict[str, ArrayLike]:
    """Check that each column has a value for each item, and return them as `Content.arrays`."""
    arrays = {}
    for name, column in columns.items():
        is_list_of_one = batch_shape == () and tuple(column.shape) == (1,)
        if is_list_of_one and hasattr(column, "reshape"):
            column = column.reshape(())
        if tuple(column.shape) != batch_shape:
            raise ValueError(
                f"{label} has {math.prod(batch_shape)} item(s) and a {noun} {name!r} of shape "
                f"{tuple(column.shape)}. Pass one number or string for each item."
            )
        arrays[FIELDS + name] = column
    return arrays
