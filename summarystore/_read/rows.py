"""Finds the part of a run's index that a `Selection` describes.

`select` gives `SelectedRows`, from which summaries, curves, items and statistics are all made. Its
"rows" are of two sorts: entries of the index, one for each summary, and rows of statistics.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from summarystore import _kinds
from summarystore._read import grouping
from summarystore._read.patterns import Patterns, patterns
from summarystore._read.restarts import Restarts
from summarystore._read.run_index import RunIndex, TableRows
from summarystore._read.selection import Selection, Steps

_EVERYTHING = Selection()


def select(
    index: RunIndex, selection: Selection = _EVERYTHING, tags: Iterable[str] | None = None
) -> SelectedRows:
    """Return what is selected of one run, which may be nothing.

    Args:
        index: The run.
        selection: Its `runs` are not looked at, and neither are its filters on items.
        tags: Exact names, which take the place of the selection's `tags` and `exclude`.
    """
    if tags is None and (selection.tags is not None or selection.exclude):
        tags = filter(selection.has_tag, index.tags)
    names, entries, statistics_tags = index.tags, index.visible, index.statistics_tags
    if tags is not None:
        names = names.intersection(tags)
        numbers = index.tag_numbers(names)
        entries = index.entries_of(numbers)
        statistics_tags = grouping.among(numbers, statistics_tags)
    if selection.kinds is not None:
        is_selected = [
            selection.has_kind(series.kind)
            or (series.curve_count and selection.has_kind(_kinds.SCALAR))
            for series in index.series.values
        ]
        entries = entries[np.array(is_selected, bool)[index.column("series", entries)]]
        if not selection.has_kind(_kinds.STATISTICS):
            statistics_tags = statistics_tags[:0]
    steps = _StepFilter(selection.steps)
    if selection.steps is not None:
        entries = entries[steps.has(index.column("step", entries))]
    if selection.at is not None:
        entries = entries[index.column("at", entries) == index.ats.numbers.get(selection.at, -1)]
    if selection.job is not None:
        entries = entries[index.column("job", entries) == index.jobs.numbers.get(selection.job, -1)]
    if selection.current:
        entries = entries[~index.cached(Restarts).is_abandoned[entries]]
    if selection.latest:
        keys = [index.column(name, entries) for name in ("step", "tag", "at")]
        entries = entries[grouping.lasts(*keys)]
    if selection.at_most is not None:
        step, is_kept = index.column("step", entries), np.zeros(len(entries), bool)
        for _, of_tag in grouping.groups(index.column("tag", entries)):
            is_kept[of_tag] = np.isin(step[of_tag], spread(step[of_tag], selection.at_most))
        entries = entries[is_kept]
    return SelectedRows(
        index=index,
        selection=selection,
        tags=names,
        entries=entries,
        statistics_tags=statistics_tags,
        step_filters=(steps,),
    )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SelectedRows:
    """The part of one run that a selection chose. A later `refresh` does not change it.

    Rows of statistics have no entries, so they are filtered when their blocks are read.

    Attributes:
        tags: Those of the run's tags that were chosen, whether or not other filters left any rows.
        entries: The numbers of the selected entries of `index`, by step and order of writing.
        statistics_tags: The sorted numbers of the tags that may have selected rows of statistics.
        step_filters: That of the selection, and then those that `narrow` has added.
    """

    index: RunIndex
    selection: Selection
    tags: frozenset[str]
    entries: np.ndarray
    statistics_tags: np.ndarray
    step_filters: tuple[_StepFilter, ...]

    @property
    def run(self) -> str:
        """The name of the run."""
        return self.index.name

    def column(self, name: str) -> np.ndarray:
        """Return one of `RunIndex.column` for the selected entries."""
        return self.index.column(name, self.entries)

    def narrow(self, tags: Patterns = None, steps: Steps = None) -> SelectedRows:
        """Return the part that has one of these exact tags, and one of these steps."""
        rows = self
        if (given := patterns("tags", tags)) is not None:
            # By way of the tags' own entries, so that narrowing to each tag in turn stays linear.
            numbers = self.index.tag_numbers(given)
            rows = dataclasses.replace(
                rows,
                tags=rows.tags.intersection(given),
                entries=grouping.among(self.index.entries_of(numbers), rows.entries),
                statistics_tags=grouping.among(numbers, rows.statistics_tags),
            )
        if steps is not None:
            wanted = _StepFilter(Selection(steps=steps).steps)
            rows = dataclasses.replace(
                rows,
                entries=rows.entries[wanted.has(rows.column("step"))],
                step_filters=(*rows.step_filters, wanted),
            )
        return rows

    def arrays(self) -> SelectedRows:
        """Return the part that is neither scalars nor rows of statistics."""
        entries = self.entries[~self.column("is_scalar")]
        return dataclasses.replace(self, entries=entries, statistics_tags=self.statistics_tags[:0])

    def of_named_kinds(self) -> SelectedRows:
        """Return the part whose own kind is selected, without the arrays that "scalar" brought."""
        if self.selection.kinds is None:
            return self
        has_kind = np.array(list(map(self.selection.has_kind, self.index.kinds.values)), bool)
        return dataclasses.replace(self, entries=self.entries[has_kind[self.column("kind")]])

    def current(self) -> SelectedRows:
        """Return the part that no restart abandoned."""
        entries = self.entries[~self.index.cached(Restarts).is_abandoned[self.entries]]
        selection = dataclasses.replace(self.selection, current=True)
        return dataclasses.replace(self, selection=selection, entries=entries)

    def current_if_any(self) -> SelectedRows:
        """Return `current()`, unless that leaves nothing.

        Of two writes at one step, the restart's is the later, even if its clock says otherwise.
        """
        return rows if len(self.entries) > 1 and len((rows := self.current()).entries) else self

    @property
    def replaced_items(self) -> Mapping[int, frozenset[int]]:
        """By entry, the positions of the items that `current` leaves out of a batch that stays."""
        return self.index.cached(Restarts).replaced_items if self.selection.current else {}

    def has_steps(self, steps: np.ndarray) -> np.ndarray:
        """Return a mask of the steps that are selected."""
        return np.all([each.has(steps) for each in self.step_filters], axis=0)

    def has_all_steps(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return whether every step of each span from `first` to `last` is surely selected."""
        is_covered = np.all([each.covers(first, last) for each in self.step_filters], axis=0)
        return is_covered | ((first == last) & self.has_steps(first))

    def may_have_steps(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return whether some step of each span from `first` to `last` may be selected."""
        return np.all([each.touches(first, last) for each in self.step_filters], axis=0)

    def places(self) -> list[np.ndarray]:
        """Return, for each of the run's files, the sorted places of the selected rows in it."""
        index, scalars = self.index, self.entries[self.column("chunk_count") == 0]
        file, row = index.column("file", scalars), index.column("row", scalars)
        both = TableRows(index.files, "scalars", file=file, row=row), index.chunks_of(self.entries)
        places = np.concatenate([rows.places() for rows in both])
        by_file = dict(grouping.groups(np.concatenate([rows.file for rows in both])))
        return [np.unique(places[by_file.get(n, slice(0))]) for n in range(len(index.files))]


class _StepFilter:
    """Tests columns of steps against ranges of them. With None for the ranges, every step passes.

    The ranges without a stride are sorted, so that many single steps cost one search in all.
    """

    def __init__(self, ranges: Sequence[range] | None) -> None:
        lowest = ~grouping.LAST_STEP
        ranges = [range(lowest, grouping.LAST_STEP + 1)] if ranges is None else ranges
        self._strided = [each for each in ranges if each and each.step > 1]
        spans = sorted((each.start, each.stop - 1) for each in ranges if each and each.step == 1)
        self._starts, lasts = np.array(spans, np.int64).reshape(-1, 2).T
        self._reach = np.maximum.accumulate(np.append(lowest, lasts))  # That of the first n spans.

    def has(self, steps: np.ndarray) -> np.ndarray:
        found = self.covers(steps, steps)
        for strided in self._strided:
            inside = (steps >= strided.start) & (steps <= strided.stop - 1)
            found |= inside & (steps % strided.step == strided.start % strided.step)
        return found

    def covers(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Whether all of each span from `first` to `last` lies in one range without a stride."""
        count = self._starts.searchsorted(first, "right")
        return (count > 0) & (self._reach[count] >= last)

    def touches(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Whether each span from `first` to `last` may hold a step that passes."""
        found = self.covers(last, first)
        for strided in self._strided:
            found |= (last >= strided.start) & (first <= strided.stop - 1)
        return found


def spread(steps: np.ndarray, at_most: int) -> np.ndarray:
    """Return at most so many of these sorted steps, evenly spread.

    The last is always among them, and so is the first unless `at_most` is 1.
    """
    steps = steps[grouping.starts([steps])]
    if len(steps) <= at_most or at_most == 1:
        return steps[-at_most:]
    return steps[np.rint(np.linspace(0, len(steps) - 1, at_most)).astype(np.intp)]
