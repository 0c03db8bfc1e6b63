"""Cuts an array's shape into boxes, each of which is stored as one chunk.

A box is a first corner and a size. Chunks are small enough that a slice is read without the rest
of its array, and that damage costs little.
"""

import itertools
import math
from collections.abc import Iterator

Shape = tuple[int, ...]

CHUNK_BYTES = 4 << 20


def split(
    shape: Shape, itemsize: int, max_bytes: int = CHUNK_BYTES
) -> Iterator[tuple[Shape, Shape]]:
    """Yield the first corner and size of each box, in row-major order.

    Each box is one stretch of the row-major array. An empty array gives one empty box.
    """
    if math.prod(shape) * itemsize <= max_bytes:
        yield (0,) * len(shape), shape
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) * itemsize <= max_bytes)
    length, inner = shape[axis], shape[axis + 1 :]
    cuts = math.ceil(length / (max_bytes // (math.prod(inner) * itemsize)))
    stride = math.ceil(length / cuts)  # Even boxes, rather than full ones and a sliver.
    for outer in itertools.product(*map(range, shape[:axis])):
        for first in range(0, length, stride):
            yield (
                (*outer, first) + (0,) * len(inner),
                (1,) * axis + (min(stride, length - first), *inner),
            )


def slices(start: Shape, size: Shape) -> tuple[slice, ...]:
    return tuple(slice(first, first + n) for first, n in zip(start, size, strict=True))


def flat_position(start: Shape, shape: Shape) -> int:
    """Return the row-major position of the element at `start`. An empty axis counts as one long."""
    position = 0
    for coordinate, length in zip(start, shape, strict=True):
        position = position * (length or 1) + coordinate
    return position


def corner(position: int, shape: Shape) -> Shape:
    """Undo `flat_position`."""
    inner: list[int] = []
    for length in shape[:0:-1]:
        position, coordinate = divmod(position, length or 1)
        inner.append(coordinate)
    return (position, *inner[::-1]) if shape else ()
