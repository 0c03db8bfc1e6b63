"""Compares two summaries that both hold their arrays, a bounded piece at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from summarystore._analysis.results import Gap
from summarystore._analysis.tolerance import Tolerance
from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._kinds import members
from summarystore._read import Body, Summary, body_of

_PIECE = 1 << 18
"""The elements that are compared at once."""


def compare(a: Summary, b: Summary, tolerance: Tolerance) -> Gap | None:
    """The first of these that differs: items' sizes, shape, elements, names, other arrays.

    Raises:
        CorruptDataError: One of them is damaged.
    """
    sizes = None
    if members.SIZES in a.arrays and members.SIZES in b.arrays:
        if gap := _member(a, b, members.SIZES, Tolerance(), None):
            return gap
        sizes = a.arrays[members.SIZES].reshape(-1, 2).tolist()
    elif members.SIZES in a.arrays or members.SIZES in b.arrays:
        return Gap(1, math.inf, None, f"{members.SIZES}, which only one has")
    if gap := _main(a, b, tolerance, sizes):
        return gap
    if a.names != b.names:
        pairs = itertools.zip_longest(a.names or (), b.names or ())
        positions = [item for item, (first, second) in enumerate(pairs) if first != second]
        return Gap(len(positions), math.inf, (*positions[:1],) if a.batch else None, "names")
    if names := sorted(set(a.arrays) ^ set(b.arrays)):
        return Gap(len(names), math.inf, None, f"{', '.join(names)}, which only one has")
    for name in a.arrays:
        exact = name in (members.IDS, members.SIZES)
        cropped = sizes if name.startswith(members.MASKS) else None
        if gap := _member(a, b, name, Tolerance() if exact else tolerance, cropped):
            return gap
    return None


def _other_shape(a: tuple[int, ...], b: tuple[int, ...]) -> Gap:
    count = max(math.prod(a), math.prod(b))
    return Gap(count, math.inf, None, f"shape {list(a)} against {list(b)}")


def _main(
    a: Summary, b: Summary, tolerance: Tolerance, sizes: list[list[int]] | None
) -> Gap | None:
    try:
        gap = _elements(body_of(a), body_of(b), tolerance, sizes)
        if gap or math.prod(a.shape) or not a.count or a.extension() == ".npy":
            return gap
    except CorruptDataError:
        raise
    except SummaryStoreError:
        pass
    # Another writer's media in an encoding that is not read here have no elements to compare.
    items = [item for item in range(a.count) if a.encoded(item) != b.encoded(item)]
    return Gap(len(items), math.inf, None, "encoded files") if items else None


def _member(
    a: Summary, b: Summary, name: str, tolerance: Tolerance, sizes: list[list[int]] | None
) -> Gap | None:
    gap = _elements(body_of(a).member(name), body_of(b).member(name), tolerance, sizes)
    return gap and gap._replace(detail=f"{name}: {gap.detail}" if gap.detail else name)


def _elements(a: Body, b: Body, tolerance: Tolerance, sizes: list[list[int]] | None) -> Gap | None:
    """With `sizes`, only that much of each item is compared, however it was padded."""
    if sizes is None:
        if a.shape != b.shape:
            return _other_shape(a.shape, b.shape)
        return _stream(_pieces(a), _pieces(b), a.shape, tolerance)
    rest = a.shape[a.batch + 2 :]
    if (a.batch, rest) != (b.batch, b.shape[b.batch + 2 :]):
        return _other_shape(a.shape, b.shape)
    gaps = []
    for item, size in enumerate(sizes):
        if gap := _stream(a.blocks(item), b.blocks(item), (*size, *rest), tolerance):
            gaps.append(gap._replace(where=(item,) * a.batch + (gap.where or ())))
    largest = max(gaps, key=lambda gap: gap.max_abs, default=None)
    return largest and largest._replace(elements=sum(gap.elements for gap in gaps))


def _pieces(body: Body) -> Iterator[np.ndarray]:
    """All the elements in row-major order."""
    if not body.shape:
        value = body.read(...)
        yield np.array(value, object) if isinstance(value, str) else value
    elif not math.prod(body.shape):
        return
    elif not body.batch:
        yield from body.blocks(0)
    elif (together := _PIECE // math.prod(body.shape[1:])) > 1:
        for first in range(0, body.shape[0], together):
            yield body.read(slice(first, first + together))
    else:
        for item in range(body.shape[0]):
            yield from body.blocks(item)


def _stream(
    a: Iterable[np.ndarray], b: Iterable[np.ndarray], shape: tuple[int, ...], tolerance: Tolerance
) -> Gap | None:
    count = done = where = 0
    largest = 0.0
    for first, second in _in_step(a, b):
        positions, distances = tolerance.excess(first, second)
        if len(positions) and (not count or distances.max() > largest):
            largest, where = float(distances.max()), done + int(positions[distances.argmax()])
        count, done = count + len(positions), done + len(first)
    return Gap(count, largest, tuple(map(int, np.unravel_index(where, shape)))) if count else None


def _in_step(
    a: Iterable[np.ndarray], b: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Cuts two streams of equal length, which were chunked differently, at the same places."""
    others = (block.reshape(-1) for block in b if block.size)
    second = np.zeros(0)
    for block in a:
        first = block.reshape(-1)
        while len(first):
            if not len(second):
                second = next(others)
            length = min(len(first), len(second), _PIECE)
            yield first[:length], second[:length]
            first, second = first[length:], second[length:]
