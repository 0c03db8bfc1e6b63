"""Lazy sequences over a reader's summaries."""

import bisect
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from summarystore._reader.catalog import Catalog
from summarystore._reader.summary import Summary

_SHOWN = 5


def _checked(index: int, length: int) -> int:
    if not -length <= operator.index(index) < length:
        raise IndexError(f"The index {index} is out of range for a length of {length}.")
    return operator.index(index) % length


class Summaries(Sequence[Summary]):
    """Makes each summary when it is asked for. A later `refresh` does not change it."""

    def __init__(self, parts: Sequence[tuple[Catalog, np.ndarray]]) -> None:
        self._parts = parts
        self._starts = list(itertools.accumulate((len(n) for _, n in parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Summary: ...
    @overload
    def __getitem__(self, index: slice) -> list[Summary]: ...
    def __getitem__(self, index: int | slice) -> Summary | list[Summary]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        index = _checked(index, len(self))
        part = bisect.bisect_right(self._starts, index) - 1
        catalog, numbers = self._parts[part]
        return catalog.summary(numbers.item(index - self._starts[part]))

    def __iter__(self) -> Iterator[Summary]:
        for catalog, numbers in self._parts:
            yield from map(catalog.summary, map(int, numbers))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Summaries):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        lines = [repr(summary) for summary in self[:_SHOWN]]
        if len(self) > _SHOWN:
            lines.append(f"... and {len(self) - _SHOWN} more")
        return "[" + ",\n ".join(lines) + "]"


class Items(Sequence[Any]):
    """The items of a tag over all its steps, each read when it is asked for.

    It pickles and survives a fork, so a data loader's worker processes can share it.
    """

    def __init__(self, summaries: Sequence[Summary]) -> None:
        self._summaries = summaries
        self._starts = list(itertools.accumulate((s.count for s in summaries), initial=0))
        self._recent: tuple[int, Summary] | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        summary, item = self.locate(index)
        return summary.read(item) if summary.batch else summary.read()

    def locate(self, index: int) -> tuple[Summary, int]:
        """The summary that holds an item, and the item's position in it."""
        index = _checked(index, len(self))
        number = bisect.bisect_right(self._starts, index) - 1
        recent = self._recent
        if recent is None or recent[0] != number:
            recent = self._recent = number, self._summaries[number]
        return recent[1], index - self._starts[number]

    @functools.cached_property
    def names(self) -> list[str | None]:
        """Each item's name, or None."""
        return [name for s in self._summaries for name in s.names or [None] * s.count]

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """Each item's step."""
        steps = np.array([summary.step for summary in self._summaries], np.int64)
        return np.repeat(steps, np.diff(self._starts))

    def __reduce__(self) -> tuple[Any, ...]:
        return Items, (list(self._summaries),)

    def __repr__(self) -> str:
        return f"<{len(self)} items of {len(self._summaries)} summaries>"
