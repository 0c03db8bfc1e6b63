"""A selection of one run."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from summarystore import _kinds
from summarystore._cached import cached_property
from summarystore._read import filters, grouping, item_columns, measures, scalars, tag_info
from summarystore._read.filters import Filter, Names, Steps
from summarystore._read.rows import CHUNKS, SCALARS, Rows
from summarystore._read.run import Run
from summarystore._read.scalars import ScalarBlock
from summarystore._read.sequences import Items, Summaries
from summarystore._read.statistics_view import StatisticsView
from summarystore._read.summary import Summary, place_of
from summarystore._read.tag_info import TagInfo

_POINTS_AT_ONCE = 1 << 16


class View:
    """Some of a run's summaries and rows of statistics, by step and order of writing.

    A later `refresh` does not change it. `numbers` are its entries, if they are known already.
    """

    def __init__(self, run: Run, wanted: Filter, numbers: np.ndarray | None = None) -> None:
        self._run, self._catalog, self._wanted = run, run.catalog, wanted
        self.run, self.files = run.name, run.catalog.files
        self._numbers = _select(run, wanted) if numbers is None else numbers
        self._statistics = StatisticsView(run, wanted)
        self.index, self.entries, self.replaced_items = run, self._numbers, self._replaced

    def arrays(self) -> "View":
        wanted = dataclasses.replace(self._wanted, kinds=())
        return View(self._run, wanted, self._numbers[~self._is_scalar])

    def _column(self, name: str) -> np.ndarray:
        return self._catalog.entries[name][self._numbers]

    def narrow(self, tags: Names = None, steps: Steps = None) -> "View":
        wanted, numbers = self._wanted.narrowed(tags, steps), self._numbers
        if tags is not None:
            # By way of the tags' own entries, so that narrowing to each tag in turn stays linear.
            of_tags = self._catalog.of_tags(self._catalog.words.tag_numbers(wanted.tags or ()))
            numbers = grouping.among(of_tags, numbers)
        numbers = numbers[wanted.has_steps(self._catalog.entries["step"][numbers])]
        return View(self._run, wanted, numbers)

    def current(self) -> "View":
        """Without what a restart abandoned."""
        restarts = self._run.restarts
        if self._wanted.current or restarts.are_none:
            return self
        numbers = self._numbers[~restarts.abandoned[0][self._numbers]]
        return View(self._run, dataclasses.replace(self._wanted, current=True), numbers)

    def is_abandoned(self, summary: Summary) -> bool:
        """Whether a restart abandoned this one of its summaries or rows of statistics."""
        kept = self.narrow(summary.tag, summary.step).current().summaries(statistics=True)
        return all(each.call != summary.call for each in kept)

    def of_tag(self, tag: str) -> "View":
        """That tag's arrays, without scalars or rows of statistics."""
        view = self.narrow(tag)
        wanted = dataclasses.replace(view._wanted, kinds=())
        return View(self._run, wanted, view._numbers[~view._is_scalar])

    def thinned(self, at_most: int) -> "View":
        """Keeps so many evenly spread steps of each tag's summaries, and of its statistics."""
        steps, mask = self._column("step"), np.zeros(len(self._numbers), bool)
        for _, at in grouping.groups(self._catalog.words.tag_of[self._column("series")]):
            mask[at] = np.isin(steps[at], filters.spread(steps[at], at_most))
        of_tags = self._statistics.steps_by_tag()
        kept = {tag: filters.spread(found, at_most) for tag, found in of_tags.items()}
        return View(self._run, dataclasses.replace(self._wanted, thinned=kept), self._numbers[mask])

    @cached_property
    def _described(self) -> list[tuple[TagInfo, int | None]]:
        of_rows = [(info, None) for info in self._statistics.infos]
        found = [*tag_info.of_entries(self._catalog, self._numbers), *of_rows]
        return sorted(found, key=lambda pair: (pair[0].tag, pair[0].kind))

    @cached_property
    def infos(self) -> list[TagInfo]:
        """One for each tag and kind, sorted."""
        return [info for info, _ in self._described]

    @property
    def array_infos(self) -> list[TagInfo]:
        """`infos` without scalars and rows of statistics."""
        return [info for info in self.infos if info.kind not in (_kinds.SCALAR, _kinds.STATISTICS)]

    @property
    def statistics_tags(self) -> list[str]:
        """The tags that were written with `stats_every`."""
        return sorted(info.tag for info in self._statistics.infos)

    def last(self) -> list[Summary | None]:
        """The last summary of each of `infos`; None for rows of statistics that are damaged."""
        rows = self._statistics.last()
        return [
            rows.get(info.tag) if number is None else self._catalog.summary(number)
            for info, number in self._described
        ]

    def steps(self) -> np.ndarray:
        """The distinct steps, sorted."""
        steps = self._column("step")
        return np.union1d(steps[grouping.starts([steps])], self._statistics.steps())

    def summaries(self, *, scalars: bool = True, statistics: bool = False) -> Summaries:
        """With `statistics`, also the rows whose array is not among them."""
        numbers = self._numbers if scalars else self._numbers[~self._is_scalar]
        if not (statistics and len(self._statistics.tags)):
            return Summaries([(self._catalog.summary, numbers)])
        found = measures.writes(self._run, numbers, self._statistics)
        return Summaries([(writes.summary, writes.order) for writes in found])

    def first_nonfinite(self) -> list[Summary]:
        """Where NaN or Inf first shows: the earliest step, then the earliest in execution order."""
        numbers = self._numbers[self._column("nonfinite")]
        steps = self._catalog.entries["step"][numbers]
        found = list(
            map(self._catalog.summary, numbers[steps == steps[:1]].tolist() if len(steps) else ())
        )
        stored = {(summary.call, summary.tag) for summary in found}
        rows = self._statistics.first_nonfinite(steps[0] if len(steps) else grouping.LAST_STEP)
        found += [row for row in rows if (row.call, row.tag) not in stored]
        first = min(((summary.step, summary.order) for summary in found), default=None)
        return [summary for summary in found if (summary.step, summary.order) == first]

    def statistics_blocks(self) -> Iterator[measures.Columns]:
        """A row for each executed write, a bounded number of whole steps at a time.

        Beside the columns of `Reader.statistics` it has "tag", "call", "order", "ignores_inf",
        "size" (the number of values, or -1), "scalar" and "alone". The rows that are not alone
        are those of `summaries()`, in that order.
        """
        found = measures.writes(self._run, self._numbers, self._statistics)
        return (writes.columns() for writes in found if len(writes.order))

    def statistics(self, names: tuple[str, ...]) -> measures.Columns:
        """These columns of all the blocks."""
        found = measures.writes(self._run, self._numbers, self._statistics)
        parts = map(measures.Writes.columns, found)
        return measures.joined([{name: part[name] for name in names} for part in parts])

    def keeps(self, file_name: str, offset: int) -> np.ndarray | None:
        """The positions of the selected rows in the block of statistics there, if it has any."""
        return self._statistics.positions.get((file_name, offset))

    @cached_property
    def _is_scalar(self) -> np.ndarray:
        return self._catalog.words.is_scalar[self._column("series")]

    @cached_property
    def _lanes(self) -> np.ndarray:
        return self._run.curves.lanes[self._column("series")]

    @property
    def scalar_count(self) -> int:
        """The number of points in `scalar_blocks`."""
        whole = self._column("complete")
        partial = self._numbers[~whole & (self._lanes > 0)]
        found = (
            scalars.block(self._catalog, self._run.curves, partial).steps if len(partial) else ()
        )
        return int(self._lanes[whole].sum()) + len(found)

    def first_scalar(self) -> Summary | None:
        """The first summary that has a curve."""
        numbers = self._numbers[self._lanes > 0]
        return self._catalog.summary(numbers.item(0)) if len(numbers) else None

    def scalar_blocks(self) -> Iterator[ScalarBlock]:
        """The points of the scalars, and of the arrays that have curves."""
        numbers, ends = self._numbers[self._lanes > 0], np.cumsum(self._lanes[self._lanes > 0])
        cuts = ends.searchsorted(
            range(_POINTS_AT_ONCE, self._lanes.sum(), _POINTS_AT_ONCE), "right"
        )
        for some in filter(len, np.split(numbers, cuts)):
            yield scalars.block(self._catalog, self._run.curves, some)

    def items(self) -> Items:
        return Items(self._catalog, self._numbers, self._replaced)

    def intact_names(self) -> set[str]:
        """The names of the items whose whole call is intact."""
        intact = self._numbers[self._catalog.are_intact(self._numbers)]
        return item_columns.distinct_names(self._catalog, intact)

    @property
    def _replaced(self) -> dict[int, frozenset[int]]:
        return self._run.restarts.abandoned[1] if self._wanted.current else {}

    @cached_property
    def _replaced_by_place(self) -> dict[tuple[str, int], frozenset[int]]:
        found = ((self._catalog.summary(n), items) for n, items in self._replaced.items())
        return {(summary.source, place_of(summary)): items for summary, items in found}

    def replaced(self, summary: Summary) -> frozenset[int]:
        """The positions of the summary's items that `current` leaves out."""
        return self._replaced_by_place.get((summary.source, place_of(summary)), frozenset())

    def incomplete(self) -> list[Summary]:
        return list(map(self._catalog.summary, self._numbers[~self._column("complete")].tolist()))

    def torn_calls(self) -> list[int]:
        """The ids of the calls that lack some of their summaries, or a summary's main array."""
        catalog = self._catalog
        is_member = catalog.words.member_of[catalog.all_entries["series"]] != 0
        (orphaned,) = catalog.columns(catalog.all_entries[is_member], "call")
        entries = catalog.entries[self._numbers[~self._column("intact")]]
        (calls,) = catalog.columns(entries, "call")
        return np.unique(calls[entries["torn"] | np.isin(calls, orphaned)]).tolist()

    def places(self) -> list[np.ndarray]:
        """For each of `files`, the sorted places of the records and values that are selected."""
        entries = self._catalog.entries.take(self._numbers)
        refs = {SCALARS: entries[entries["chunks"] == 0], CHUNKS: self._catalog.chunks_of(entries)}
        places = np.concatenate([Rows.at(self.files, *pair).places() for pair in refs.items()])
        found = dict(grouping.groups(np.concatenate([each["file"] for each in refs.values()])))
        return [np.unique(places[found.get(file, slice(0))]) for file in range(len(self.files))]


def _select(run: Run, wanted: Filter) -> np.ndarray:
    words, entries = run.catalog.words, run.catalog.entries
    numbers = run.catalog.of_tags(None if wanted.tags is None else words.tag_numbers(wanted.tags))
    if wanted.steps:
        numbers = numbers[wanted.has_steps(entries["step"][numbers])]
    if wanted.kinds is not None:
        has_kind = np.array(list(map(wanted.has_kind, words.kinds.values)), bool)
        numbers = numbers[has_kind[words.kind_of[entries["series"][numbers]]]]
    if wanted.at is not None:
        at = words.ats.numbers.get(wanted.at, -1)
        numbers = numbers[words.at_of[entries["context"][numbers]] == at]
    if wanted.job is not None:
        job = words.jobs.numbers.get(wanted.job, -1)
        numbers = numbers[words.job_of[entries["context"][numbers]] == job]
    if wanted.current:
        numbers = numbers[~run.restarts.abandoned[0][numbers]]
    if wanted.latest:
        found = entries[numbers]
        tag, at = words.tag_of[found["series"]], words.at_of[found["context"]]
        numbers = numbers[grouping.lasts(found["step"], tag, at)]
    return numbers
