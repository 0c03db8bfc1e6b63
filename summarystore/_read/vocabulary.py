"""Numbers for the names that a run's files share, so that columns can hold them."""

import copy
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np

from summarystore._cached import cached_property
from summarystore._format.headers import Series
from summarystore._format.tables import Context
from summarystore._kinds import SCALAR
from summarystore._kinds.members import FIELDS

_T = TypeVar("_T", bound=Hashable)


class Numbering(Generic[_T]):
    """Numbers values from 0, as they come."""

    def __init__(self, values: Iterable[_T] = ()) -> None:
        self.values = list(values)
        self.numbers = {value: number for number, value in enumerate(self.values)}

    def __len__(self) -> int:
        return len(self.values)

    def __copy__(self) -> "Numbering[_T]":
        return Numbering(self.values)

    def add(self, value: _T) -> int:
        number = self.numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def column(self, values: Iterable[_T]) -> np.ndarray:
        return np.array(list(map(self.add, values)), np.int32)


class Vocabulary:
    """Grows while a catalogue is built. The columns are for when all its rows are numbered."""

    def __init__(self) -> None:
        self.series: Numbering[Series] = Numbering()
        self.contexts: Numbering[Context] = Numbering()
        self.tags: Numbering[str] = Numbering()
        self.jobs: Numbering[str] = Numbering()
        self.ats: Numbering[tuple[int, ...]] = Numbering([()])
        self.tag_lists: Numbering[tuple[str, ...]] = Numbering()
        """The tags of a block of statistics."""
        self.tallies: Numbering[bytes] = Numbering()
        """A `TALLY` for each tag of a block, with steps counted from the block's own."""

    def fork(self) -> "Vocabulary":
        """A copy without the columns, which can grow while other threads use this one."""
        fork = Vocabulary()
        for name in vars(fork):
            setattr(fork, name, copy.copy(getattr(self, name)))
        return fork

    def add_series(self, series: Series) -> int:
        self.tags.add(series.tag)
        return self.series.add(series)

    def add_context(self, context: Context) -> int:
        self.jobs.add(context.job)
        self.ats.add(context.at)
        return self.contexts.add(context)

    def add_tag_list(self, tags: tuple[str, ...]) -> int:
        if tags not in self.tag_lists.numbers:
            self.tags.column(tags)
        return self.tag_lists.add(tags)

    def tag_numbers(self, tags: Iterable[str]) -> np.ndarray:
        """Of those that there are, sorted."""
        known = self.tags.numbers
        return np.array(sorted({known[tag] for tag in tags if tag in known}), np.int32)

    @cached_property
    def tag_names(self) -> np.ndarray:
        return np.array(self.tags.values, object)

    @cached_property
    def tag_of(self) -> np.ndarray:
        """By series."""
        return self.tags.column(series.tag for series in self.series.values)

    @cached_property
    def kinds(self) -> Numbering[str]:
        return Numbering(sorted({series.kind for series in self.series.values}))

    @cached_property
    def kind_of(self) -> np.ndarray:
        """By series."""
        return self.kinds.column(series.kind for series in self.series.values)

    @cached_property
    def tags_and_kinds(self) -> Numbering[tuple[str, str]]:
        return Numbering(sorted({(series.tag, series.kind) for series in self.series.values}))

    @cached_property
    def tag_and_kind_of(self) -> np.ndarray:
        """By series."""
        return self.tags_and_kinds.column((each.tag, each.kind) for each in self.series.values)

    @cached_property
    def dtypes(self) -> Numbering[str]:
        return Numbering(sorted({series.dtype for series in self.series.values}))

    @cached_property
    def dtype_of(self) -> np.ndarray:
        """By series."""
        return self.dtypes.column(series.dtype for series in self.series.values)

    @cached_property
    def member_of(self) -> np.ndarray:
        """By series; 0 is the main array."""
        return Numbering([""]).column(series.member for series in self.series.values)

    @cached_property
    def is_scalar(self) -> np.ndarray:
        """By series."""
        return np.array([series.kind == SCALAR for series in self.series.values], bool)

    @cached_property
    def is_field(self) -> np.ndarray:
        """By series."""
        return np.array([series.member.startswith(FIELDS) for series in self.series.values], bool)

    @cached_property
    def job_of(self) -> np.ndarray:
        """By context."""
        return self.jobs.column(context.job for context in self.contexts.values)

    @cached_property
    def at_of(self) -> np.ndarray:
        """By context."""
        return self.ats.column(context.at for context in self.contexts.values)

    @cached_property
    def at_ndim_of(self) -> np.ndarray:
        """By context."""
        return np.array([len(context.at) for context in self.contexts.values], np.int32)

    @cached_property
    def host_of(self) -> np.ndarray:
        """By context."""
        return np.array([context.host for context in self.contexts.values], np.uint32)

    @cached_property
    def ignores_inf_of(self) -> np.ndarray:
        """By context."""
        return np.array([context.ignores_inf for context in self.contexts.values], bool)
