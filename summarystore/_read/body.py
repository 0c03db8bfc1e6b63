"""The questions that a `Summary` asks of its stored form, whichever form that is.

`Body` has the questions. A scalar and a row of statistics answer them here, from what the index
holds. An array of ours answers in chunks.py, and another writer's value where that is parsed.
"""

import math
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._format import codecs, dtypes, stats
from summarystore._format.boxes import Shape
from summarystore._format.framing import Buffer
from summarystore._format.records import Row, Source
from summarystore._format.stats import Measures, Stats
from summarystore._read.files import EventFile


class Body:
    """How a summary, or one of its members, is stored. The defaults suit a small array."""

    dtype: np.dtype
    shape: Shape = ()
    attrs: Mapping[str, Any] = types.MappingProxyType({})
    names: tuple[str | None, ...] | None = None
    stats: Stats | None = None
    source: Source | None = None
    members: tuple[str, ...] = ()
    """The names of the arrays beside the main one."""
    files_hold_members = False
    """Whether the files that an item exports as have those arrays in them already."""
    complete = True
    batch = False

    @property
    def measures(self) -> tuple[Measures | None, int]:
        """All that is stored of the values, and how many values that covers."""
        return Measures(stats=self.stats) if self.stats else None, math.prod(self.shape)

    def member(self, name: str) -> "Body":
        """Return one of `members`. Raises `CorruptDataError` if all of it is missing."""
        raise KeyError(name)

    def item_shape(self, item: int) -> Shape:
        """Return the item's own shape, which in a padded batch is less than the batch's."""
        return self.shape[self.batch :]

    def read(self, index: Any) -> Any:
        """Return `array[index]`. Raises `CorruptDataError` if any of that is damaged."""
        raise NotImplementedError

    def read_intact(self, index: Any) -> tuple[Any, np.ndarray]:
        """Return what `read` gives, with zeros for what is damaged, and a mask of the rest."""
        try:
            found = self.read(index)
        except CorruptDataError:
            found = np.broadcast_to(np.zeros((), self.dtype), self.shape)[index]
            return found, np.broadcast_to(False, np.shape(found))
        return found, np.ones(np.shape(found), bool)

    def files(self, item: int) -> tuple[str, ...]:
        """Return the extensions that an item exports as. The first is its ordinary file."""
        return (".npy",)

    def stream(self, item: int, extension: str) -> Iterator[Buffer]:
        """Return the bytes of one of the item's files."""
        return codecs.stream_npy(self.item_shape(item), self.dtype, self.blocks(item))

    def blocks(self, item: int) -> Iterator[np.ndarray]:
        """Yield an item's elements in row-major order, a bounded piece at a time."""
        yield self.read(item if self.batch else ...)

    def spans(self, item: int) -> list[tuple[EventFile, int, int]]:
        """Return the file, offset and size of each record that holds some of an item."""
        return []

    def uncompressed_bytes(self, item: int) -> int:
        """Return about what the records that hold an item would take without compression."""
        return sum(size for _, _, size in self.spans(item))

    def intact_pieces(self) -> Iterator[tuple[Shape, np.ndarray]]:
        """Yield the first corner and the elements of each part that can still be read."""
        return iter(())


class ScalarBody(Body):
    """A number, which the index holds whole."""

    def __init__(self, dtype: str, bits: int) -> None:
        self._dtype, self._bits = dtype, bits

    @cached_property
    def dtype(self) -> np.dtype:
        return dtypes.from_name(self._dtype)

    @cached_property
    def stats(self) -> Stats:
        return stats.measure(self.read(...))

    def read(self, index: Any) -> np.ndarray:
        if self.dtype.itemsize > 8 or self.dtype.hasobject:
            raise CorruptDataError(f"the index cannot hold a scalar of {self._dtype}")
        stored = np.array([self._bits], "<u8").view(np.uint8)[: self.dtype.itemsize]
        return np.asarray(stored.view(self.dtype).reshape(())[index])


class StatisticsBody(Body):
    """An array of which only a row of statistics was kept."""

    def __init__(self, row: Row, values: list[float]) -> None:
        self._row, self._values, self.shape = row, values, row.shape

    @cached_property
    def dtype(self) -> np.dtype:
        return dtypes.from_name(self._row.dtype)

    @cached_property
    def stats(self) -> Stats:
        low, high, mean = (value if math.isfinite(value) else None for value in self._values[:3])
        nans, infs = map(int, self._values[5:])
        if low is not None and high is not None and dtypes.widened(self.dtype).kind in "biu":
            low, high = int(low), int(high)
        first = () if nans + infs and not self.shape else None
        return Stats(
            min=low, max=high, mean=mean, nan_count=nans, inf_count=infs, first_nonfinite=first
        )

    def read(self, index: Any) -> Any:
        raise SummaryStoreError(
            f"Only statistics of {self._row.tag!r} were kept here, which `stats` gives. To keep "
            "the array, write it with every=N, keep= or on_nonfinite=True."
        )
