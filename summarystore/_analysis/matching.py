"""Pairs the writes of two runs by tag, step and `at`."""

import collections
import itertools
from collections.abc import Iterator

import numpy as np

from summarystore._read import View
from summarystore._read.measures import Columns


def take(rows: Columns, chosen: np.ndarray | slice) -> Columns:
    return {name: column[chosen] for name, column in rows.items()}


def positions(rows: Columns) -> list[tuple[int, ...]]:
    """The `at` of each row."""
    padded = list(map(tuple, rows["at"].tolist()))
    plain = {at: tuple(itertools.dropwhile((-1).__eq__, at[::-1]))[::-1] for at in set(padded)}
    return list(map(plain.__getitem__, padded))


def windows(a: View | None, b: View | None) -> Iterator[tuple[Columns | None, Columns | None]]:
    """The rows of both, a few whole steps at a time. None is a side that has ended.

    They have the columns of `View.statistics_blocks`, and `summary`: an index of its summaries.
    """
    blocks_a, blocks_b = _blocks(a), _blocks(b)
    first, second = next(blocks_a, None), next(blocks_b, None)
    while first and second:
        last = min(first["step"][-1], second["step"][-1])
        (head_a, first), (head_b, second) = _split(first, last), _split(second, last)
        yield head_a, head_b
        first, second = first or next(blocks_a, None), second or next(blocks_b, None)
    yield from ((rows, None) for rows in itertools.chain([first], blocks_a) if rows)
    yield from ((None, rows) for rows in itertools.chain([second], blocks_b) if rows)


def _blocks(view: View | None) -> Iterator[Columns]:
    done = 0
    for block in view.statistics_blocks() if view else ():
        if len(block["step"]):
            counts = done + np.cumsum(~block["alone"])
            done = int(counts[-1])
            yield {**block, "summary": counts - 1}


def _split(rows: Columns, last_step: int) -> tuple[Columns, Columns | None]:
    end = int(np.searchsorted(rows["step"], last_step, side="right"))
    return take(rows, slice(end)), take(rows, slice(end, None)) if end < len(rows["step"]) else None


def pairs(a: Columns, b: Columns) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the rows that belong together, in the order in which `a` computed them."""
    if all(np.array_equal(a[name], b[name]) for name in ("step", "at", "tag")):
        in_a = in_b = np.arange(len(a["step"]))
    else:
        in_a, in_b = np.array(list(_pairs_by_key(a, b)), np.intp).reshape(-1, 2).T
    order = np.lexsort((in_a, *a["order"][in_a].T[::-1], a["step"][in_a]))
    return in_a[order], in_b[order]


def _pairs_by_key(a: Columns, b: Columns) -> Iterator[tuple[int, int]]:
    writes_a, writes_b = (
        list(zip(rows["step"].tolist(), rows["tag"].tolist(), positions(rows), strict=True))
        for rows in (a, b)
    )
    # Where only one side says which layer a write is of, the order of writing says it.
    placed = {w[:2] for w in writes_a if w[2]} & {w[:2] for w in writes_b if w[2]}
    waiting: dict[tuple[object, ...], list[int]] = collections.defaultdict(list)
    for number, write in reversed(list(enumerate(writes_b))):
        waiting[write if write[:2] in placed else write[:2]].append(number)
    for number, write in enumerate(writes_a):
        if partners := waiting.get(write if write[:2] in placed else write[:2]):
            yield number, partners.pop()
