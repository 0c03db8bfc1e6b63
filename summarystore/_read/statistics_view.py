"""The rows of statistics that a filter selects. It reads only where the index cannot answer."""

import collections
from collections.abc import Iterator

import numpy as np

from summarystore import _kinds
from summarystore._cached import cached_property
from summarystore._read import grouping
from summarystore._read.blocks import Tallies
from summarystore._read.filters import Filter
from summarystore._read.run import Run
from summarystore._read.statistics_rows import ROW, RowReader
from summarystore._read.summary import Summary
from summarystore._read.tag_info import TagInfo, Totals

_TAGS_LISTED_AT_ONCE = 256
_TAGS_READ_AT_ONCE = 32


class StatisticsView:
    def __init__(self, run: Run, wanted: Filter) -> None:
        self._run, self._wanted, self._words = run, wanted, run.catalog.words
        self.tags = np.zeros(0, np.int32)
        """The numbers of the tags that may have selected rows."""
        if len(run.catalog.blocks) and wanted.has_kind(_kinds.STATISTICS):
            self.tags = run.catalog.statistics.tags
            if wanted.tags is not None:
                self.tags = grouping.among(self._words.tag_numbers(wanted.tags), self.tags)

    def reader(self) -> RowReader:
        return RowReader(self._run, self._wanted)

    def _listed(self) -> Iterator[tuple[Tallies, np.ndarray]]:
        """The index's tallies that may have selected rows, and which have no others."""
        wanted = self._wanted
        for start in range(0, len(self.tags), _TAGS_LISTED_AT_ONCE):
            tags = self.tags[start : start + _TAGS_LISTED_AT_ONCE]
            found = self._run.catalog.statistics.tallies(tags)
            first, last, job = found["first_step"], found["last_step"], found["job"]
            touches = np.ones(len(job), bool)
            covers = np.full(len(job), wanted.at is None and wanted.thinned is None)
            for steps in wanted.steps:
                touches &= steps.touches(first, last)
                covers &= steps.covers(first, last)
            if wanted.job is not None:
                touches &= job == self._words.jobs.numbers.get(wanted.job, -1)
            if wanted.current and not (restarts := self._run.restarts).are_none:
                touches &= first <= restarts.last_kept(job, found["tag"], found["last_clock"])
                covers &= last <= restarts.last_kept(job, found["tag"], found["first_clock"])
            yield _take(found, touches), covers[touches]

    def blocks(self) -> np.ndarray:
        """The numbers of the blocks that may have selected rows."""
        return _union([found["block"] for found, _ in self._listed()])

    def _tallies(self, *, of_steps: bool = False) -> Iterator[Tallies]:
        """Tallies that add up to the selection: the index's, and else one for each row.

        `of_steps` asks that they give exactly its steps, which they may then count twice.
        """
        for found, is_exact in self._listed():
            if of_steps:
                span = (found["last_step"] - found["first_step"]).view(np.uint64)
                is_exact &= span == ((found["steps"] - 1) * found["stride"]).view(np.uint64)
            else:
                is_exact &= ~self._overlapping(found)
                is_exact &= (found["repeated"] == 0) | (not self._wanted.latest)
            yield _take(found, is_exact)
            unsure = _take(found, ~is_exact)
            for _, at in grouping.groups(unsure["tag"] // _TAGS_READ_AT_ONCE):
                yield self._counted(_take(unsure, at))

    def _overlapping(self, found: Tallies) -> np.ndarray:
        """Which tallies may share a write, or a step and `at`, with another."""
        order = grouping.order_by(found["tag"], found["first_step"], found["first_clock"])
        found, result = _take(found, order), np.zeros(len(order), bool)
        is_first = grouping.starts([found["tag"]])
        reach = grouping.running_max(found["last_step"], is_first)[:-1]
        first = found["first_step"][1:]
        # A block often ends among the layers of a step, and the next goes on from there.
        goes_on = (first == reach) & (found["first_clock"][1:] > found["last_clock"][:-1])
        goes_on &= (found["job"][1:] == found["job"][:-1]) & (found["at_ndim"][1:] > 0)
        meets = ~is_first[1:] & (first <= reach) & ~(goes_on & (not self._wanted.latest))
        result[order[1:][meets]] = result[order[:-1][meets]] = True
        return result

    def _counted(self, unsure: Tallies) -> Tallies:
        reader = self.reader()
        rows = reader.read(np.unique(unsure["block"]), np.unique(unsure["tag"]))
        owner = grouping.matches(
            [rows["block"], rows["tag"]], [unsure["block"].astype("i4"), unsure["tag"]]
        )
        rows, owner = rows[owner >= 0], owner[owner >= 0]
        ones, arrays = np.ones(len(rows), np.int64), reader.arrays.values
        return {
            **dict.fromkeys(["first_step", "last_step"], rows["step"]),
            **dict.fromkeys(["count", "steps", "stride"], ones),
            "tag": rows["tag"],
            "nonfinite": rows["nonfinite"],
            "repeated": ~grouping.firsts(rows["step"], rows["tag"], rows["at"]),
            "size": (unsure["size"] / unsure["count"].clip(1))[owner],
            "at_ndim": np.array([len(array.at) for array in arrays], int)[rows["array"]],
            "ignores_inf": np.array([array.ignores_inf for array in arrays], bool)[rows["array"]],
        }

    @cached_property
    def infos(self) -> list[TagInfo]:
        if not len(self.tags):
            return []
        totals = Totals(len(self.tags))
        for found in self._tallies():
            totals.add(self.tags.searchsorted(found["tag"]), found)
        tags = self._words.tag_names[self.tags]
        return totals.infos(self._run.name, lambda number: (tags[number], _kinds.STATISTICS))

    def steps(self) -> np.ndarray:
        return _union([_steps(found) for found in self._tallies(of_steps=True)])

    def steps_by_tag(self) -> dict[int, np.ndarray]:
        parts = collections.defaultdict(list)
        for found in self._tallies(of_steps=True):
            for tag, at in grouping.groups(found["tag"]):
                parts[tag].append(_steps(_take(found, at)))
        return {tag: _union(steps) for tag, steps in parts.items()}

    def last(self) -> dict[str, Summary]:
        """The last row of each tag."""
        steps = {info.last_step for info in self.infos}
        view = StatisticsView(self._run, self._wanted.narrowed(steps=steps))
        reader, found = view.reader(), {}
        for rows, _ in reader.windows(view.blocks(), view.tags):
            for row in rows[grouping.lasts(rows["tag"])]:
                found[self._words.tags.values[row["tag"]]] = reader.summary(row)
        return found

    def first_nonfinite(self, up_to: int) -> list[Summary]:
        """The rows with NaN or Inf that come first, unless that is after the step `up_to`."""
        if not len(self.tags):
            return []
        numbers = _union([found["block"][found["nonfinite"] > 0] for found, _ in self._listed()])
        reader, rows = RowReader(self._run, self._wanted, only_nonfinite=True), np.zeros(0, ROW)
        for step, at in grouping.groups(self._run.catalog.blocks["nonfinite_step"][numbers]):
            if step > (rows["step"][0] if len(rows) else up_to):
                break
            for number in numbers[at]:
                found = reader.read(number[None], self.tags)
                rows = np.concatenate([rows, found[found["step"] <= up_to]])
                for name in ("step", "order") if len(rows) else ():
                    rows = rows[rows[name] == rows[name].min()]
        rows = rows[grouping.firsts(rows["call"], rows["host"], rows["tag"])]
        return list(map(reader.summary, rows))

    @cached_property
    def positions(self) -> dict[tuple[str, int], np.ndarray]:
        """By the name of its file and its offset, the positions of a block's selected rows."""
        catalog, parts = self._run.catalog, collections.defaultdict(list)
        for rows, _ in self.reader().windows(self.blocks(), self.tags):
            for number, at in grouping.groups(rows["block"]):
                block = catalog.blocks[number]
                key = catalog.files[block["file"]].file.name, int(block["offset"])
                parts[key].append(rows["position"][at])
        return {key: np.sort(np.concatenate(found)) for key, found in parts.items()}


def _take(found: Tallies, chosen: np.ndarray) -> Tallies:
    return {name: column[chosen] for name, column in found.items()}


def _union(parts: list[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, np.int64), *parts]))


def _steps(found: Tallies) -> np.ndarray:
    """The steps of tallies that have them evenly spaced."""
    keys = found["first_step"], found["steps"], found["stride"]
    is_new = grouping.firsts(*keys)
    first, counts, stride = (key[is_new] for key in keys)
    offsets = grouping.ranges(np.zeros_like(counts), counts) * np.repeat(stride, counts)
    return np.unique(np.repeat(first, counts) + offsets)
