"""Which jobs followed which, and what a later one abandoned of an earlier one."""

import collections
import math
import time

import numpy as np

from summarystore._cached import cached_property
from summarystore._format import records
from summarystore._format.tables import FOREIGN, NO_LINE
from summarystore._read import grouping
from summarystore._read.catalog import Catalog
from summarystore._read.grouping import LAST_STEP
from summarystore._read.item_columns import ItemColumns
from summarystore._read.rows import CHUNKS, Rows
from summarystore._read.vocabulary import Numbering

# Another machine's clock may be ahead of this one's.
_CLOCK_SKEW_SECS = 600


class Restarts:
    """A job follows another if it started after the other last wrote, by the writers' clocks."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._jobs = catalog, Numbering(catalog.words.jobs.values)
        self._notes = [
            (self._jobs.add(note.job), note)
            for each in catalog.files
            for note in each.tables.notes
            if note.event in (records.OPENED, records.RESTART)
        ]
        self._job = catalog.words.job_of[catalog.entries["context"]]
        starts, self._ends = self._spans()
        order = np.argsort(starts, kind="stable")
        self._rank = np.argsort(order)
        self._followed_from = np.maximum(self._rank + 1, starts[order].searchsorted(self._ends))
        self.jobs = [self._jobs.values[job] for job in order[np.isfinite(starts[order])]]
        """Oldest first."""

    def _spans(self) -> tuple[np.ndarray, np.ndarray]:
        """When each job started and last wrote. Both are infinite for what is no job."""
        files, entries, blocks = self._catalog.files, self._catalog.entries, self._catalog.blocks
        starts, ends = np.full(len(self._jobs), np.inf), np.full(len(self._jobs), -np.inf)
        clock, seq = self._catalog.columns(entries, "clock", "seq")
        opened = np.array([each.opened for each in files])[entries["file"]]
        is_job = np.array([each.file.is_event_file for each in files])[entries["file"]]
        # Other writers store the caller's time. One before the file or after today is no clock's.
        is_clock = (clock >= opened) & (clock <= time.time() + _CLOCK_SKEW_SECS)
        clock = np.where(is_clock | (seq != FOREIGN), clock, opened)
        # TensorFlow gives the time of opening in whole seconds.
        opened = np.where(opened % 1, opened, np.minimum(opened + 1, clock))
        start = np.where((seq == FOREIGN) & (opened > 1), opened, clock)
        np.fmin.at(starts, self._job[is_job], start[is_job])
        np.fmax.at(ends, self._job[is_job], clock[is_job])
        np.fmin.at(starts, blocks["job"], blocks["first_clock"])
        np.fmax.at(ends, blocks["job"], blocks["last_clock"])
        for job, note in self._notes:
            starts[job] = np.fmin(starts[job], note.wall_time)
        return starts, np.maximum(starts, ends)

    @property
    def last_write(self) -> float | None:
        return max(filter(math.isfinite, self._ends.tolist()), default=None)

    def is_followed(self, job: str) -> bool:
        number = self._jobs.numbers.get(job)
        return number is not None and bool(self._followed_from[number] < len(self.jobs))

    @cached_property
    def _markers(self) -> dict[int, list[tuple[float, int]]]:
        """By job: the moment of each restart marker, and the last step that it keeps."""
        found = collections.defaultdict(list)
        for job, note in self._notes:
            moment, step = note.fields.get("offset", note.wall_time), note.step
            if note.event == records.RESTART and step is not None and type(moment) in (int, float):
                found[job].append((moment, max(-LAST_STEP - 1, min(step - 1, LAST_STEP))))
        return {job: sorted(markers) for job, markers in found.items()}

    @cached_property
    def are_none(self) -> bool:
        return not self._markers and not (self._followed_from < len(self.jobs)).any()

    @cached_property
    def _rewinds(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted keys of tag and job's rank; and the last step that it and later jobs keep."""
        catalog, width = self._catalog, len(self._jobs)
        tallies = catalog.statistics.tallies(catalog.statistics.tags)
        tags = np.append(catalog.words.tag_of[catalog.entries["series"]], tallies["tag"])
        ranks = self._rank[np.append(self._job, tallies["job"])]
        steps = np.append(catalog.entries["step"], tallies["first_step"])
        is_job = ranks < len(self.jobs)
        keys, steps = (tags.astype(np.int64) * width + ranks)[is_job], steps[is_job]
        order = grouping.order_by(keys, steps)
        order = order[grouping.starts([keys], order)][::-1]
        lowest = ~grouping.running_max(~steps[order], grouping.starts([keys[order] // width]))
        return keys[order][::-1], np.maximum(lowest, -LAST_STEP)[::-1] - 1

    def last_kept(self, job: np.ndarray, tag: np.ndarray, moment: np.ndarray) -> np.ndarray:
        """The highest step that stays of what `job` wrote under `tag`.

        `moment` is when: our writer's clock, or the offset in another writer's file.
        """
        (keys, kept), width = self._rewinds, len(self._jobs)
        found, later = np.full(len(job), LAST_STEP), self._followed_from[job]
        if len(keys):
            wanted = tag.astype(np.int64) * width + later
            at = keys.searchsorted(wanted).clip(max=len(keys) - 1)
            found = np.where((keys[at] >= wanted) & (keys[at] // width == tag), kept[at], found)
        by_rank = np.full(width + 1, LAST_STEP)
        for number, own in grouping.groups(job) if self._markers else ():
            if markers := self._markers.get(number):
                moments, steps = zip(*markers, strict=True)
                after = np.searchsorted(moments, moment[own], "right")
                found[own] = np.minimum(found[own], _least_from([*steps, LAST_STEP])[after])
        for number, markers in self._markers.items():
            by_rank[self._rank[number]] = min(step for _, step in markers)
        return np.minimum(found, _least_from(by_rank)[later])

    @cached_property
    def abandoned(self) -> tuple[np.ndarray, dict[int, frozenset[int]]]:
        """A mask of the abandoned entries; and for those that lose only some items, which."""
        catalog, entries = self._catalog, self._catalog.entries
        if self.are_none:
            return np.zeros(len(entries), bool), {}
        tag = catalog.words.tag_of[entries["series"]]
        seq, offset, clock = catalog.columns(entries, "seq", "offset", "clock")
        moment = np.where(seq == FOREIGN, offset, clock)
        mask = entries["step"] > self.last_kept(self._job, tag, moment)
        arrays = np.flatnonzero(entries["chunks"])
        keys = [tag[arrays], entries["step"][arrays]]
        rivals = arrays[grouping.matches(keys, [key[mask[arrays]] for key in keys]) >= 0]
        partly = {}
        for number, (count, replaced) in self._named(rivals, tag).items():
            mask[number] = len(replaced) == count
            if 0 < len(replaced) < count:
                partly[number] = frozenset(replaced)
        return mask, partly

    def _named(self, numbers: np.ndarray, tag: np.ndarray) -> dict[int, tuple[int, list[int]]]:
        """For those of these entries that name their items: how many, and which are replaced."""
        catalog, entries = self._catalog, self._catalog.entries
        lines = Rows.at(catalog.files, CHUNKS, catalog.chunks_of(entries[numbers]))["names"]
        numbers = np.unique(np.repeat(numbers, entries["chunks"][numbers])[lines != NO_LINE])
        items = ItemColumns(catalog, numbers)
        owner = np.repeat(numbers, items.counts)
        name = Numbering[str | None]([None]).column(items.names())
        keys = [tag[owner], entries["step"][owner], name]
        same, newest = grouping.matches(keys, keys), np.full(len(owner), -1)
        ranks = np.where(entries["complete"][owner] & (name > 0), self._rank[self._job[owner]], -1)
        np.maximum.at(newest, same, ranks)
        replaced = newest[same] >= self._followed_from[self._job[owner]]
        return {
            number: (len(at), np.flatnonzero(replaced[at]).tolist())
            for number, at in grouping.groups(owner)
            if name[at].any()
        }


def _least_from(steps: np.ndarray | list[int]) -> np.ndarray:
    """For each position, the least of the steps from there on."""
    return np.minimum.accumulate(np.asarray(steps, np.int64)[::-1])[::-1]
