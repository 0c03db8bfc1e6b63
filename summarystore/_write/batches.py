"""Folds a value's batch axes into one, names its items, and removes their padding."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from summarystore._format.boxes import Shape
from summarystore._kinds import members
from summarystore._kinds.classify import Value
from summarystore._write import names
from summarystore._write.parts import Part


class Items(NamedTuple):
    """Items that are adjacent in their summary, or its only one."""

    arrays: dict[str, np.ndarray]
    #: Whether the first axis of each array runs over the items.
    batch: bool
    #: None in place of a name marks padding, which only a shard still holds.
    labels: list[str | None] | None
    #: As in `Part`.
    shape: Shape | None
    start: Shape

    def place(self, array: np.ndarray, lead: int) -> tuple[Shape, Shape]:
        """The whole shape and the first corner of an array that is cut along `lead` axes."""
        if self.shape is None:
            return array.shape, (0,) * array.ndim
        own = array.shape[lead:]
        return (*self.shape[:lead], *own), (*self.start[:lead], *[0] * len(own))


def fold(part: Part) -> Iterator[Items]:
    """A shard that is cut along an inner batch axis gives several stretches of items."""
    value, _, _, shape, start = part
    data, item_ndim = value.arrays[""], value.content.item_ndim
    ndim = 0 if item_ndim is None else data.ndim - item_ndim
    cut = [i for i in range(ndim) if shape and data.shape[i] != shape[i]]
    if not any(cut) or not math.prod(data.shape[:ndim]):
        yield _folded(value, ndim, shape, start)
        return
    for index in np.ndindex(*data.shape[: max(cut)]):
        where = tuple(slice(i, i + 1) for i in index)
        arrays = {name: array[where] for name, array in value.arrays.items()}
        corner = tuple(map(sum, itertools.zip_longest(start, index, fillvalue=0)))
        yield _folded(value._replace(arrays=arrays), ndim, shape, corner)


def _folded(value: Value, ndim: int, shape: Shape | None, start: Shape) -> Items:
    arrays, first, labels = dict(value.arrays), 0, None
    count = math.prod(arrays[""].shape[:ndim])
    if shape is not None and ndim and all(shape[:ndim]):
        first = int(np.ravel_multi_index(start[:ndim], shape[:ndim]))
    if members.IDS in arrays:
        labels = names.of_items(value, arrays[members.IDS].reshape(count))
    elif value.names is not None:
        labels = names.of_items(value, np.arange(first, first + count))
    if not ndim and labels != [None]:
        return Items(arrays, False, labels, shape, start)
    arrays = {name: array.reshape(count, *array.shape[ndim:]) for name, array in arrays.items()}
    if shape is not None:  # A shard keeps its padding, since the others count it.
        shape, start = (math.prod(shape[:ndim]), *shape[ndim:]), (first, *start[ndim:])
    elif labels and None in labels:
        is_real = [label is not None for label in labels]
        arrays = {name: array[is_real] for name, array in arrays.items()}
        labels = list(itertools.compress(labels, is_real))
    return Items(arrays, True, labels, shape, start)
