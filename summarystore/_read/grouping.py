"""Sorts and groups numpy columns, without a Python step for each row.

The reader keeps its tables as `Columns`: a dict of arrays that are equally long. These are the
operations on them that numpy lacks, or does slowly for rows that are nearly in order.
"""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
import numpy.typing as npt

_T = TypeVar("_T", bound=Hashable)

Columns = dict[str, np.ndarray]

LAST_STEP = np.iinfo(np.int64).max

NO_POSITION = -1
"""Pads a row of `at` that has fewer loops around it than the others."""


class Numbering(Generic[_T]):
    """Numbers values from 0 as they come, so that a column of integers can stand for them."""

    def __init__(self, values: Iterable[_T] = ()) -> None:
        self.values = list(values)
        self.numbers = {value: number for number, value in enumerate(self.values)}

    def __len__(self) -> int:
        return len(self.values)

    def __copy__(self) -> "Numbering[_T]":
        return Numbering(self.values)

    def add(self, value: _T) -> int:
        """Return the value's number, which is the next free one if the value is new."""
        number = self.numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def column(self, values: Iterable[_T]) -> np.ndarray:
        """Add each of the values, and return their numbers."""
        return np.array(list(map(self.add, values)), np.int32)


def no_rows(dtypes: Mapping[str, npt.DTypeLike]) -> Columns:
    """Return empty columns of these dtypes."""
    return {name: np.zeros(0, dtype) for name, dtype in dtypes.items()}


def take(columns: Columns, chosen: np.ndarray | slice) -> Columns:
    """Return the rows that a mask, a slice or an array of positions selects."""
    return {name: column[chosen] for name, column in columns.items()}


def concatenate(parts: Sequence[Columns]) -> Columns:
    """Return the parts' rows one after another, and empty the parts.

    Each column is let go as soon as it is joined, so this needs little more memory than its result.
    """
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def union(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Return the distinct integers in any number of arrays, sorted."""
    return np.unique(np.concatenate([np.zeros(0, np.int64), *parts]))


def order_by(*keys: np.ndarray) -> np.ndarray:
    """Return the stable order by the first key, then the second, and so on."""
    order = ordering(*keys)
    return np.arange(len(keys[0])) if isinstance(order, slice) else order


def ordering(*keys: np.ndarray) -> np.ndarray | slice:
    """As `order_by`, but a slice if the rows are in order already, as a log's mostly are."""
    varied = [key for key in keys if len(key) and (key != key[0]).any()]
    in_order: np.ndarray | np.bool_ = np.True_
    for key in reversed(varied):
        in_order = (key[:-1] < key[1:]) | ((key[:-1] == key[1:]) & in_order)
    return slice(None) if in_order.all() else np.lexsort([*map(_narrowed, reversed(varied))])


def _narrowed(key: np.ndarray) -> np.ndarray:
    """numpy sorts 16 bits by radix, several times quicker."""
    is_small = key.dtype == np.int32 and len(key) > 1024 and 0 <= key.min() <= key.max() < 1 << 16
    return key.astype(np.uint16) if is_small else key


def starts(keys: Sequence[np.ndarray], order: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return a mask of the rows, taken in `order`, that differ in a key from the row before."""
    found = np.zeros(len(keys[0]) if isinstance(order, slice) else len(order), bool)
    found[:1] = True
    for key in keys:
        ordered = key[order]
        found[1:] |= ordered[1:] != ordered[:-1]
    return found


def firsts(*keys: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose keys no earlier row has."""
    order, found = order_by(*keys), np.zeros(len(keys[0]), bool)
    found[order] = starts(keys, order)
    return found


def lasts(*keys: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose keys no later row has."""
    return firsts(*(key[::-1] for key in keys))[::-1]


def groups(key: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each value of `key`, ascending, with the positions that have it."""
    order = order_by(key)
    bounds = [*np.flatnonzero(starts([key], order)).tolist(), len(order)]
    return [(key.item(order[a]), order[a:b]) for a, b in itertools.pairwise(bounds)]


def batches(sizes: np.ndarray, limit: int) -> list[slice]:
    """Cut rows into consecutive batches whose sizes add up to about `limit`, to bound memory."""
    cuts = np.cumsum(sizes).searchsorted(range(limit, sizes.sum(), limit), "right").tolist()
    return [slice(a, b) for a, b in itertools.pairwise([0, *cuts, len(sizes)]) if a < b]


def distinct(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.unique` with its inverse, without sorting a long column of small numbers."""
    if len(numbers) < 1024 or (highest := int(numbers.max())) > 4 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    is_used = np.zeros(highest + 1, bool)
    is_used[numbers] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.int32) - 1)[numbers]


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `range(first, first + count)` for each pair, joined."""
    if (counts == 1).all():
        return first.astype(np.intp)
    shifts = np.repeat(first - (np.cumsum(counts) - counts), counts)
    return shifts + np.arange(len(shifts))


def running_max(values: np.ndarray, is_start: np.ndarray) -> np.ndarray:
    """Return the greatest value so far, counted afresh wherever `is_start`."""
    distinct, ranks = np.unique(values, return_inverse=True)
    floors = np.cumsum(is_start) * len(distinct)
    return distinct[np.maximum.accumulate(floors + ranks) - floors]


def among(few: np.ndarray, many: np.ndarray) -> np.ndarray:
    """Return those of `few` that the sorted `many` has, without a pass over `many`."""
    return few[many.searchsorted(few) < many.searchsorted(few, "right")]


def matches(wanted: Sequence[np.ndarray], keys: Sequence[np.ndarray]) -> np.ndarray:
    """For each row of `wanted`, return the first row of `keys` that equals it, or -1."""
    both = [np.concatenate(pair) for pair in zip(keys, wanted, strict=True)]
    order, found = order_by(*both), np.zeros(len(both[0]), np.intp)
    is_start = starts(both, order)
    found[order] = order[is_start][np.cumsum(is_start) - 1]
    found = found[len(keys[0]) :]
    return np.where(found < len(keys[0]), found, -1)


def at_columns(at: np.ndarray) -> Columns:
    """Return a matrix of `at` as the columns "at0", "at1" and so on, which a data frame takes."""
    return {f"at{loop}": positions for loop, positions in enumerate(at.T)}


def repeated(name: str, count: int) -> np.ndarray:
    """Return a read-only column that has one name in each row, and takes no memory."""
    return np.broadcast_to(np.array(name, object), count)


def same_width(parts: list[Columns], name: str, fill: int) -> list[Columns]:
    """Pad one matrix of each part to the widest that there is, and return the parts."""
    width = max(part[name].shape[1] for part in parts)
    for part in parts:
        if more := width - part[name].shape[1]:
            part[name] = np.pad(part[name], [(0, 0), (0, more)], constant_values=fill)
    return parts


def padded(rows: Sequence[Sequence[int]], fill: int) -> np.ndarray:
    """Return rows of any lengths as one matrix."""
    width = max(map(len, rows), default=0)
    filled = [(*row, *[fill] * (width - len(row))) for row in rows]
    return np.array(filled, np.int64).reshape(len(rows), width)


def unpadded(matrix: np.ndarray) -> list[tuple[int, ...]]:
    """Return each row of a matrix of `at` as a tuple, without its padding."""
    rows = list(map(tuple, matrix.tolist()))
    plain = {at: tuple(itertools.dropwhile(NO_POSITION.__eq__, at[::-1]))[::-1] for at in set(rows)}
    return list(map(plain.__getitem__, rows))
