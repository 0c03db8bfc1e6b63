"""Lazy sequences over a reader's summaries."""

import bisect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from summarystore._cached import cached_property
from summarystore._read import grouping
from summarystore._read.catalog import Catalog
from summarystore._read.item_columns import ItemColumns
from summarystore._read.summary import Summary

Numbered = tuple[Callable[[int], Summary], np.ndarray]
"""What makes a summary from a number, and the numbers."""

_SHOWN = 5


def _checked(index: int, length: int) -> int:
    if not -length <= operator.index(index) < length:
        raise IndexError(f"The index {index} is out of range for a length of {length}.")
    return operator.index(index) % length


class Summaries(Sequence[Summary]):
    """Makes each summary when it is asked for. A later `refresh` does not change it."""

    def __init__(self, parts: Sequence[Numbered]) -> None:
        self.parts = parts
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
        make, numbers = self.parts[part]
        return make(numbers.item(index - self._starts[part]))

    def __iter__(self) -> Iterator[Summary]:
        for make, numbers in self.parts:
            yield from map(make, map(int, numbers))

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

    def __init__(
        self, catalog: Catalog, numbers: np.ndarray, left_out: Mapping[int, frozenset[int]]
    ) -> None:
        self.summaries: Sequence[Summary] = Summaries([(catalog.summary, numbers)])
        self._steps, self._columns = catalog.entries["step"][numbers], ItemColumns(catalog, numbers)
        self.entries = numbers
        self._intact = catalog.are_intact(numbers)
        self._counts = self._columns.counts
        self._starts = np.append(0, np.cumsum(self._counts))
        self._recent: tuple[int, Summary] | None = None
        self._kept: np.ndarray | None = None
        if partly := np.flatnonzero(np.isin(numbers, list(left_out))).tolist():
            gone = [self._starts[at] + item for at in partly for item in left_out[numbers[at]]]
            self._kept = np.delete(np.arange(self._starts[-1]), gone)

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._kept is None else len(self._kept)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        summary, item = self.locate(index)
        return summary.read(item) if summary.batch else summary.read()

    def locate(self, index: int) -> tuple[Summary, int]:
        """The summary that holds an item, and the item's position in it."""
        index = _checked(index, len(self))
        index = index if self._kept is None else self._kept.item(index)
        number = int(self._starts.searchsorted(index, "right")) - 1
        recent = self._recent
        if recent is None or recent[0] != number:
            recent = self._recent = number, self.summaries[number]
        return recent[1], index - self._starts.item(number)

    def _of_items(self, column: np.ndarray) -> np.ndarray:
        return column if self._kept is None else column[self._kept]

    @cached_property
    def names(self) -> list[str | None]:
        """Each item's name, or None."""
        names = self._columns.names()
        return names if self._kept is None else [names[at] for at in self._kept.tolist()]

    @cached_property
    def fields(self) -> dict[str, np.ndarray]:
        """An array for each field. Where an item lacks one, a number is NaN and a string None."""
        return {name: self._of_items(values) for name, values in self._columns.fields().items()}

    @cached_property
    def steps(self) -> np.ndarray:
        """Each item's step."""
        return self._of_items(np.repeat(self._steps, self._counts))

    @cached_property
    def numbers(self) -> np.ndarray:
        """For each item, which of `summaries` holds it."""
        return self._of_items(np.repeat(np.arange(len(self._counts)), self._counts))

    @cached_property
    def positions(self) -> np.ndarray:
        """Each item's position in its summary."""
        return self._of_items(grouping.ranges(np.zeros_like(self._counts), self._counts))

    @cached_property
    def intact(self) -> np.ndarray:
        """For each item, whether all that its call wrote is there."""
        return self._of_items(np.repeat(self._intact, self._counts))

    def table(self) -> dict[str, np.ndarray]:
        own = {"name": np.array(self.names, object), "step": self.steps, "item": self.positions}
        return own | {key: values for key, values in self.fields.items() if key not in own}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the rest of the run behind."""
        columns = {"names": self.names, "fields": self.fields, "_columns": None}
        return {**vars(self), **columns, "summaries": list(self.summaries), "_recent": None}

    def __repr__(self) -> str:
        return f"<{len(self)} items of {len(self.summaries)} summaries>"
