"""Lists the files that a selection of a log comes to, one at a time, reading no item's data."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Iterator

from summarystore import _kinds
from summarystore._errors import CorruptDataError
from summarystore._extract import naming, scalars, statistics, tag_files
from summarystore._extract.arrays import RunArrays
from summarystore._extract.choice import Choice
from summarystore._extract.item_filter import ItemFilter
from summarystore._extract.planned import Aggregate, Formats, PlannedFile
from summarystore._extract.spill_map import SpillMap
from summarystore._read import LogReader, Loss, View, body_of
from summarystore._read.selection import Selection


class Plan:
    """The order of its files keeps neighbours in the log together.

    Attributes:
        losses: The damage that planning ran into.
    """

    def __init__(
        self, reader: LogReader, selection: Selection, item_filter: ItemFilter, formats: Formats
    ) -> None:
        self._reader, self._selection, self._formats = reader, selection, formats
        self._narrows = item_filter.narrows
        self._views = selection.views(reader)
        self._with_statistics = {run for run in reader.runs() if reader.select(run).statistics_tags}
        self._folders = naming.run_folders(reader.runs(), self._with_statistics)
        self._choices: dict[str, dict[str, Choice]] = {run: {} for run in self._views}
        self.losses: set[Loss] = set()
        if item_filter != ItemFilter():
            self._choose(item_filter)

    def _choose(self, item_filter: ItemFilter) -> None:
        found = {
            (run, tag): view.of_tag(tag).items()
            for run, view in self._views.items()
            for tag in dict.fromkeys(info.tag for info in view.array_infos)
        }
        item_filter.check(list(found.values()))
        rivals = functools.cache(self._rivals)
        for (run, tag), items in found.items():
            if item_filter.applies_to(items):
                wider = rivals(run).of_tag(tag)
                all_steps = (
                    items if len(wider.summaries()) == len(items.summaries) else wider.items()
                )
                jobs = self._reader.status(run).jobs if item_filter.one_per_name else ()
                self._choices[run][tag] = Choice(item_filter, items, all_steps, jobs)

    def relevant(self, losses: Iterable[Loss]) -> list[Loss]:
        """Leaves out the losses that are known to lie outside the plan."""
        return [x for x in self._selection.relevant(losses) if self._has_tag(x.run, x.tag)]

    def _has_tag(self, run: str, tag: str | None) -> bool:
        """Whether the item filter leaves the tag in. None is a tag that is not known."""
        return tag is None or not self._narrows or tag in self._choices.get(run, ())

    def log_bytes(self) -> int:
        """Returns what the files' `log_bytes` add up to, if all items are wanted."""
        infos = (info for view in self._views.values() for info in view.infos)
        return sum(info.size_bytes for info in infos if self._has_tag(info.run, info.tag))

    def files(self, unwritten: Callable[[], Container[str]]) -> Iterator[PlannedFile | Aggregate]:
        """`unwritten` waits for the files so far, and gives the paths of those that failed."""
        for run, view in self._views.items():
            if tags := {info.tag for info in view.array_infos if self._has_tag(run, info.tag)}:
                yield from self._arrays(view, tags, unwritten)
            if not self._narrows:
                yield from filter(None, [self._scalars(view), self._statistics(view)])

    def _scalars(self, view: View) -> Aggregate | None:
        path, size = self._folders[view.run] + naming.SCALARS, _size(view, _kinds.SCALAR)
        try:
            return scalars.plan(path, view, size)
        except CorruptDataError as error:
            # A scalar too wide for the index has a record to read. A full check leaves it out.
            self.losses.update(filter(None, [error.loss]))
            self._reader.check(payloads=True)
            return scalars.plan(path, self._selection.view(self._reader, view.run), size)

    def _statistics(self, view: View) -> Aggregate | None:
        if not (tags := view.statistics_tags):
            return None
        path = self._folders[view.run] + naming.STATISTICS
        return statistics.plan(path, view.narrow(tags), _size(view, _kinds.STATISTICS))

    def _rivals(self, run: str) -> View:
        """Paths follow from all steps and kinds, so that different filters can share one DEST."""
        wider = dataclasses.replace(self._selection, steps=None, kinds=None, at_most=None)
        return wider.view(self._reader, run)

    def _arrays(
        self, view: View, tags: set[str], unwritten: Callable[[], Container[str]]
    ) -> Iterator[PlannedFile | Aggregate]:
        run, folder = view.run, self._folders[view.run]
        taken = [
            *self._folders.values(),
            *[folder + naming.STATISTICS] * (run in self._with_statistics),
        ]
        with SpillMap() as facts:
            names = naming.RunNames(folder, taken, self._tag_contents(run), facts)
            arrays = RunArrays(view, self._rivals(run), self._choices[run], names, self._formats)
            yield from arrays.files(tags)
            self.losses |= arrays.losses
            yield from arrays.aggregates(unwritten)

    def _tag_contents(self, run: str) -> dict[str, naming.TagContents]:
        """Goes by each tag's last summary. What only earlier ones need is reserved later."""
        whole = self._reader.select(run)
        contents = {info.tag: naming.TagContents() for info in whole.array_infos}
        for summary in whole.last():
            if summary is not None and summary.tag in contents and body_of(summary).members:
                with contextlib.suppress(CorruptDataError):  # Planning its files reports it.
                    contents[summary.tag] = tag_files.contents(summary)
        return contents


def _size(view: View, kind: str) -> int:
    return sum(info.size_bytes for info in view.infos if info.kind == kind)
