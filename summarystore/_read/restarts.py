"""Works out which jobs of a run followed which, and what a later one abandoned of an earlier one.

Say a job wrote `loss` up to step 150, and was restarted from a checkpoint of step 100. The log
keeps both jobs' steps 100 to 150, and `current=True` leaves out those of the first. The rules:

- A job follows another if it started after the other last wrote. Jobs that overlap in time, such
  as a trainer and an evaluator, replace nothing of each other's.
- For each tag, a job's steps are abandoned from the lowest step at which a job that follows it
  wrote that tag.
- A restart marker does the same for every tag, also within the job that wrote the marker.
- A named item is replaced only by an item of its own name at its own step.
"""

import collections
import math
import time

import numpy as np

from summarystore._format import records
from summarystore._format.records import Note
from summarystore._format.tables import FOREIGN, NO_LINE
from summarystore._read import grouping
from summarystore._read.grouping import LAST_STEP, Numbering
from summarystore._read.items import ItemColumns
from summarystore._read.run_index import RunIndex
from summarystore._read.tallies import TallyIndex

# Another machine's clock may be ahead of this one's.
_CLOCK_SKEW_SECS = 600


class Restarts:
    """The restarts of one run. Get it with `index.cached(Restarts)`.

    Inside, a job is known by its number in `RunIndex.jobs`, and its rank is its place among the
    jobs by the time at which they started.

    Attributes:
        jobs: The names of the jobs, oldest first.
        last_write: The time of the run's last write, by the writer's clock.
        happened: Whether any job follows another, or wrote a restart marker.
        is_abandoned: A mask of the index's entries.
        replaced_items: For each entry that has only some items replaced, their positions.
    """

    def __init__(self, index: RunIndex) -> None:
        self._jobs = Numbering(index.jobs.values)  # A job may have written nothing but notes.
        notes = [
            (self._jobs.add(note.job), note)
            for indexed in index.files
            for note in indexed.tables.notes
            if note.event in (records.OPENED, records.RESTART)
        ]
        starts, ends = _lifetimes(index, notes, len(self._jobs))
        order = np.argsort(starts, kind="stable")
        self.jobs = [self._jobs.values[job] for job in order[np.isfinite(starts[order])]]
        self.last_write = max(filter(math.isfinite, ends.tolist()), default=None)
        self._rank = np.argsort(order)
        # For each job, the lowest rank of a job that follows it. All higher ranks do too.
        self._follower = np.maximum(self._rank + 1, starts[order].searchsorted(ends))
        self._markers = _markers(notes)
        self.happened = bool(self._markers) or bool((self._follower < len(self.jobs)).any())

        self.is_abandoned = np.zeros(len(index.entries["step"]), bool)
        self.replaced_items: dict[int, frozenset[int]] = {}
        if self.happened:
            self._rewind_keys, self._rewind_kept = self._rewinds(index)
            self._abandon_steps(index)
            self._judge_named_items(index)

    def is_followed(self, job: str) -> bool:
        """Return whether another job started after this one last wrote."""
        number = self._jobs.numbers.get(job)
        return number is not None and bool(self._follower[number] < len(self.jobs))

    def last_kept(self, job: np.ndarray, tag: np.ndarray, moment: np.ndarray) -> np.ndarray:
        """Return the highest step that stays of what each `job` wrote under each `tag`.

        `moment` is when it was written: our writer's clock, or the offset in another writer's file.
        """
        kept, follower = np.full(len(job), LAST_STEP), self._follower[job]
        if not self.happened:
            return kept
        if len(keys := self._rewind_keys):
            wanted = self._key(tag, follower)
            at = keys.searchsorted(wanted).clip(max=len(keys) - 1)
            is_rewound = (keys[at] >= wanted) & (keys[at] // len(self._jobs) == tag)
            kept = np.where(is_rewound, self._rewind_kept[at], kept)
        # A marker abandons what its own job wrote before it...
        for number, own in grouping.groups(job) if self._markers else ():
            if markers := self._markers.get(number):
                moments, steps = zip(*markers, strict=True)
                after = np.searchsorted(moments, moment[own], "right")
                kept[own] = np.minimum(kept[own], _least_from([*steps, LAST_STEP])[after])
        # ...and what the jobs wrote that its job follows.
        by_rank = np.full(len(self._jobs) + 1, LAST_STEP)
        for number, markers in self._markers.items():
            by_rank[self._rank[number]] = min(step for _, step in markers)
        return np.minimum(kept, _least_from(by_rank)[follower])

    def _key(self, tag: np.ndarray, rank: np.ndarray) -> np.ndarray:
        """One integer that sorts by tag, and then by a job's rank."""
        return tag.astype(np.int64) * len(self._jobs) + rank

    def _rewinds(self, index: RunIndex) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys of each tag and job that wrote it, and the last step that each keeps.

        That is the step before the lowest at which this job, or any later one, wrote the tag.
        """
        tallies = index.cached(TallyIndex).of_tags(index.statistics_tags)
        tags = np.append(index.column("tag", index.listed), tallies["tag"])
        ranks = self._rank[np.append(index.column("job", index.listed), tallies["job"])]
        steps = np.append(index.column("step", index.listed), tallies["first_step"])
        is_job = ranks < len(self.jobs)
        keys, steps = self._key(tags, ranks)[is_job], steps[is_job]
        order = grouping.order_by(keys, steps)
        newest_first = order[grouping.starts([keys], order)][::-1]
        starts_tag = grouping.starts([keys[newest_first] // len(self._jobs)])
        lowest = ~grouping.running_max(~steps[newest_first], starts_tag)  # A running minimum.
        return keys[newest_first][::-1], np.maximum(lowest, -LAST_STEP)[::-1] - 1

    def _abandon_steps(self, index: RunIndex) -> None:
        job, tag, step = (index.column(name, index.listed) for name in ("job", "tag", "step"))
        seq, offset, clock = index.table_columns(index.listed, "seq", "offset", "clock")
        moment = np.where(seq == FOREIGN, offset, clock)
        self.is_abandoned[index.listed] = step > self.last_kept(job, tag, moment)

    def _judge_named_items(self, index: RunIndex) -> None:
        """Where a batch with names lies in abandoned steps, decide for each item instead."""
        arrays = index.listed[index.column("chunk_count", index.listed) > 0]
        keys = [index.column("tag", arrays), index.column("step", arrays)]
        abandoned = [key[self.is_abandoned[arrays]] for key in keys]
        entries = arrays[grouping.matches(keys, abandoned) >= 0]  # Both the old and the new.
        has_names = index.chunks_of(entries)["names"] != NO_LINE
        entries = np.unique(np.repeat(entries, index.column("chunk_count", entries))[has_names])

        items = ItemColumns(index, entries)
        owner = np.repeat(entries, items.counts)
        name, job = Numbering[str | None]([None]).column(items.names()), index.column("job", owner)
        keys = [index.column("tag", owner), index.column("step", owner), name]
        # Only a complete item with a name replaces another.
        ranks = np.where(index.column("complete", owner) & (name > 0), self._rank[job], -1)
        same, newest = grouping.matches(keys, keys), np.full(len(owner), -1)
        np.maximum.at(newest, same, ranks)
        is_replaced = newest[same] >= self._follower[job]
        for entry, own in grouping.groups(owner):
            if name[own].any():
                replaced = np.flatnonzero(is_replaced[own]).tolist()
                self.is_abandoned[entry] = len(replaced) == len(own)
                if 0 < len(replaced) < len(own):
                    self.replaced_items[entry] = frozenset(replaced)


def _lifetimes(
    index: RunIndex, notes: list[tuple[int, Note]], job_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """When each job started and when it last wrote. Both are infinite for what is no job."""
    is_event_file = np.array([indexed.file.is_event_file for indexed in index.files], bool)
    entries = index.listed[is_event_file[index.column("file", index.listed)]]
    job, (clock, seq) = index.column("job", entries), index.table_columns(entries, "clock", "seq")
    opened = np.array([indexed.opened for indexed in index.files])[index.column("file", entries)]
    # Other writers store the caller's time. One before the file or after today is no clock's.
    is_clock = (clock >= opened) & (clock <= time.time() + _CLOCK_SKEW_SECS)
    clock = np.where(is_clock | (seq != FOREIGN), clock, opened)
    # TensorFlow gives the time of opening in whole seconds.
    opened = np.where(opened % 1, opened, np.minimum(opened + 1, clock))

    starts, ends = np.full(job_count, np.inf), np.full(job_count, -np.inf)
    np.fmin.at(starts, job, np.where((seq == FOREIGN) & (opened > 1), opened, clock))
    np.fmax.at(ends, job, clock)
    np.fmin.at(starts, index.blocks["job"], index.blocks["first_clock"])
    np.fmax.at(ends, index.blocks["job"], index.blocks["last_clock"])
    for number, note in notes:
        starts[number] = np.fmin(starts[number], note.wall_time)
    return starts, np.maximum(starts, ends)


def _markers(notes: list[tuple[int, Note]]) -> dict[int, list[tuple[float, int]]]:
    """By job: the moment of each of its restart markers, and the last step that it keeps."""
    found = collections.defaultdict(list)
    for job, note in notes:
        moment, step = note.fields.get("offset", note.wall_time), note.step
        if note.event == records.RESTART and step is not None and type(moment) in (int, float):
            found[job].append((moment, max(-LAST_STEP - 1, min(step - 1, LAST_STEP))))
    return {job: sorted(markers) for job, markers in found.items()}


def _least_from(steps: np.ndarray | list[int]) -> np.ndarray:
    """For each position, the least of the steps from there on."""
    return np.minimum.accumulate(np.asarray(steps, np.int64)[::-1])[::-1]
