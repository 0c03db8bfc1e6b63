"""Splits a numpy index into what to fetch along each axis, and what to do with it after.

This lets chunks.py answer any index that numpy takes while it fetches only the chunks that the
index touches.
"""

import operator
from typing import Any

import numpy as np

Axis = range | np.ndarray
"""The distinct positions that are wanted along one axis, ascending."""


def plan(index: Any, shape: tuple[int, ...]) -> tuple[list[Axis], tuple[Any, ...]]:
    """Return `axes` and `rest`, such that `array[index]` is `array[np.ix_(*axes)][rest]`."""
    parts = _expand(index if isinstance(index, tuple) else (index,), shape)
    axes: list[Axis] = []
    rest: list[Any] = []
    for part in parts:
        if part is None or isinstance(part, bool):
            rest.append(part)
        elif part is Ellipsis:
            skipped = len(shape) - _axes_used(parts)
            axes += [range(length) for length in shape[len(axes) : len(axes) + skipped]]
            rest.append(part)
        elif isinstance(part, slice):
            positions = range(shape[len(axes)])[part]
            axes.append(positions[::-1] if positions.step < 0 else positions)
            rest.append(slice(None, None, -1 if positions.step < 0 else 1))
        else:
            length = shape[len(axes)]
            if part.size and not -length <= part.min() <= part.max() < length:
                raise IndexError(f"{index!r:.80} is out of bounds for the shape {shape}.")
            wanted, inverse = np.unique(
                np.where(part < 0, part + length, part), return_inverse=True
            )
            axes.append(wanted if part.ndim else range(wanted[0], wanted[0] + 1))
            rest.append(inverse.reshape(part.shape) if part.ndim else 0)
    return axes, tuple(rest)


def first_axis(index: Any, shape: tuple[int, ...]) -> Axis:
    """Return the positions that `index` picks along the first axis."""
    first = index[0] if isinstance(index, tuple) and index else index
    is_alone = isinstance(first, int | np.integer | slice) and not isinstance(first, bool)
    return plan(first if is_alone else index, shape)[0][0]


def _expand(index: tuple[Any, ...], shape: tuple[int, ...]) -> list[Any]:
    """The index with masks as arrays of positions, and exactly one Ellipsis."""
    parts: list[Any] = []
    has_mask = False
    for part in index:
        if part is None or part is Ellipsis or isinstance(part, slice):
            parts.append(part)
            continue
        array = np.asarray(operator.index(part) if type(part) is int else part)
        if array.dtype == bool:
            parts += array.nonzero() if array.ndim else [bool(array)]
            has_mask = True
        elif array.dtype.kind in "iu" or not array.size:
            parts.append(array.astype(np.int64))
        else:
            raise IndexError(
                f"{part!r:.80} is not an index. Use integers, slices or arrays of them."
            )
    ellipses = sum(part is Ellipsis for part in parts)
    if ellipses > 1 or _axes_used(parts) > len(shape):
        raise IndexError(f"{index!r:.80} has too many parts for the shape {shape}.")
    if has_mask:
        np.broadcast_to(False, shape)[index]  # numpy checks that masks fit their axes.
    return parts if ellipses else [*parts, Ellipsis]


def _axes_used(parts: list[Any]) -> int:
    return sum(isinstance(part, slice | np.ndarray) for part in parts)
