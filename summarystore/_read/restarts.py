"""Works out which jobs of a run followed which, and what a later one abandoned of an earlier one.

Say a job wrote up to step 150, and was restarted from a checkpoint of step 100. The log keeps both
jobs' steps 100 to 150, and `current=True` leaves out those of the first. Most logs do not say that
a job is a restart, so it is inferred, first from the clocks and then from the steps:

- A job follows another if it started after the other last wrote, give or take the difference of
  two hosts' clocks. Jobs that run side by side replace nothing of each other's.
- A job restarts one that it follows if it goes back into the steps at which that one wrote the same
  tags. It abandons that job's work from this step on, in every tag. Settings that it writes again
  at step 0 do not move the step. A tag whose steps count something else, such as epochs or tokens,
  is replaced only from its own first step.
- A job that shares only tags which the other seldom wrote is an evaluator. It replaces only those
  tags, and nothing at all if it wrote a single step. An evaluator may also share a frequent tag,
  as those of Lightning and Hugging Face share `epoch`. It is then known by writing far less often
  than the trainer and under other tags, and it replaces nothing.
- A restart marker needs no inference. It abandons every tag of every job that its own follows, and
  also what its own job wrote before it.
- A named item is replaced only by an item of its own name at its own step.

A part of a log would lead to other inferences than the whole. So where `repair` copies a part, it
leaves a `settled` note for each job with what the whole showed, and that is not inferred again.
"""

import collections
import math
import time
from collections.abc import Mapping

import numpy as np

from summarystore._format import records
from summarystore._format.records import Note
from summarystore._format.tables import FOREIGN, NO_LINE
from summarystore._read import grouping
from summarystore._read.grouping import LAST_STEP, Columns, Numbering
from summarystore._read.items import ItemColumns
from summarystore._read.run_index import RunIndex
from summarystore._read.tallies import TallyIndex

# Another writer's time that is further ahead of this machine's clock was made up by its caller.
_MAX_FUTURE_SECS = 600
# The clock of a restart's host may be so far behind that of the job before it.
_CLOCK_SKEW_SECS = 90
# Jobs that start so close together were launched together, and their clocks are believed.
_LAUNCH_SECS = 10
# A tag is seldom written if its job wrote another at this many times as many steps.
_SELDOM = 2


class Restarts:
    """The restarts of one run. Get it with `index.cached(Restarts)`.

    Inside, a job is known by its number in `RunIndex.jobs`, and its rank is its place among the
    jobs by the time at which they started.

    Attributes:
        jobs: The names of the jobs, oldest first.
        last_write: The time of the run's last write, by the writer's clock.
        happened: Whether any job follows another, or wrote a restart marker. If not, nothing is
            abandoned.
        is_abandoned: A mask of the index's entries.
        replaced_items: For each entry that has only some items replaced, their positions.
    """

    def __init__(self, index: RunIndex) -> None:
        self._jobs = Numbering(index.jobs.values)  # A job may have written nothing but notes.
        notes = [
            (self._jobs.add(note.job), note)
            for indexed in index.files
            for note in indexed.tables.notes
            if note.event in (records.OPENED, records.RESTART, records.SETTLED)
        ]
        starts, ends = _lifetimes(index, notes, len(self._jobs))
        self.last_write = max(filter(math.isfinite, ends.tolist()), default=None)
        is_job = np.isfinite(starts)
        settled = {job: note for job, note in notes if note.event == records.SETTLED}
        self._settled_steps = {job: _settled_steps(index, note) for job, note in settled.items()}
        coverage = _Coverage(index, is_job) if is_job.sum() > 1 else None
        if coverage:
            coverage.correct_clocks(starts, ends)
        for job, note in settled.items():
            if type(secs := note.fields.get("secs")) is float and 0 <= secs < math.inf:
                starts[job], ends[job] = note.wall_time, max(ends[job], note.wall_time + secs)
        self._starts, self._ends = starts, ends
        order = np.argsort(starts, kind="stable")
        self.jobs = [self._jobs.values[job] for job in order[is_job[order]]]
        self._rank = np.argsort(order)
        # For each job, the lowest rank of a job that follows it. All higher ranks do too.
        over = np.minimum(ends, np.maximum(ends - _CLOCK_SKEW_SECS, starts + _LAUNCH_SECS))
        self._follower = np.maximum(self._rank + 1, starts[order].searchsorted(over))
        self._markers = _markers(notes)
        self.happened = bool(self._markers or any(n.fields.get("kept") for n in settled.values()))
        self.happened |= bool((self._follower < len(self.jobs)).any())

        self.is_abandoned = np.zeros(len(index.entries["step"]), bool)
        self.replaced_items: dict[int, frozenset[int]] = {}
        self._coverage = coverage
        if self.happened:
            if coverage:
                is_settled = np.isin(np.arange(len(starts)), list(settled))
                coverage.find_restarts(self._rank, self._follower, is_settled)
            self._abandon_steps(index)
            self._judge_named_items(index)

    def is_followed(self, job: str) -> bool:
        """Return whether another job started after this one last wrote."""
        number = self._jobs.numbers.get(job)
        return number is not None and bool(self._follower[number] < len(self.jobs))

    def settled_note(self, job: str, tags: Mapping[str, list[int]]) -> Note:
        """Return a note that keeps a job's lifetime, and what later jobs abandoned, for a copy.

        Args:
            tags: Each tag of the copy, and the numbers of the tags here that it is made of.
        """
        number = self._jobs.numbers[job]
        old = np.array([tag for of_new in tags.values() for tag in of_new], np.int64)
        steps = self.last_kept(np.full(len(old), number), old, np.full(len(old), np.inf))
        of_old = dict(zip(old.tolist(), steps.tolist(), strict=True))
        of_new = {new: max(map(of_old.__getitem__, each)) for new, each in tags.items()}
        start, end = self._starts.item(number), self._ends.item(number)
        kept = {tag: step for tag, step in of_new.items() if step < LAST_STEP}
        fields = {"event": records.SETTLED, "secs": end - start, "kept": kept}
        return Note(wall_time=start, job=job, fields=fields)

    def last_kept(self, job: np.ndarray, tag: np.ndarray, moment: np.ndarray) -> np.ndarray:
        """Return the highest step that stays of what each `job` wrote under each `tag`.

        `moment` is when it was written: our writer's clock, or the offset in another writer's file.
        """
        kept, follower = np.full(len(job), LAST_STEP), self._follower[job]
        if not self.happened:
            return kept
        if self._coverage:
            kept = self._coverage.last_kept(job, tag)
        for number, own in grouping.groups(job) if self._settled_steps else ():
            if number in self._settled_steps:
                kept[own] = np.minimum(kept[own], self._settled_steps[number][tag[own]])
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

    def _abandon_steps(self, index: RunIndex) -> None:
        job, tag, step = (index.column(name, index.visible) for name in ("job", "tag", "step"))
        seq, offset, clock = index.table_columns(index.visible, "seq", "offset", "clock")
        moment = np.where(seq == FOREIGN, offset, clock)
        self.is_abandoned[index.visible] = step > self.last_kept(job, tag, moment)

    def _judge_named_items(self, index: RunIndex) -> None:
        """Decide for each named item in an abandoned step, or in one that several jobs wrote."""
        arrays = index.visible[index.column("chunk_count", index.visible) > 0]
        *keys, jobs = (index.column(name, arrays) for name in ("step", "tag", "job"))
        first = grouping.matches(keys, keys)
        is_disputed = self.is_abandoned[arrays] | (jobs != jobs[first])
        entries = arrays[np.isin(first, first[is_disputed])]  # Both the old and the new.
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


class _Coverage:
    """The steps that each job covered in each of its tags, and the restarts that they show.

    It has a row for each pair of a tag and a job, sorted by both. Step 0 is set apart throughout,
    because a job may write its settings there wherever it resumes.
    """

    def __init__(self, index: RunIndex, is_job: np.ndarray) -> None:
        self._job_count = len(is_job)
        spans = _spans(index)
        spans = grouping.take(spans, is_job[spans["job"]])
        keys = self._key(spans["job"], spans["tag"])
        order = grouping.order_by(keys)
        firsts = np.flatnonzero(grouping.starts([keys], order))
        self._keys = keys[order[firsts]]
        self._tag, self._job = np.divmod(self._keys, self._job_count)
        self._tag_bounds = self._tag.searchsorted(np.arange(len(index.tag_names) + 1))

        # These three leave out step 0, so a row of settings has a count of 0.
        self._count = np.add.reduceat(spans["count"][order], firsts)
        first = np.minimum.reduceat(spans["first"][order], firsts)
        self._last = np.maximum.reduceat(spans["last"][order], firsts)

        # A row begins at step 0 only if it goes on from there without a jump: at its own pace, or
        # to the step that follows 0 in the other jobs too.
        has_zero = np.logical_or.reduceat(spans["has_zero"][order], firsts)
        self._pace = (self._last.astype(float) - first) / (self._count - 1).clip(1)
        lowest = _reduce_by(np.minimum, self._tag, first, LAST_STEP)
        goes_on = (self._count == 0) | (first <= self._pace) | (first == lowest[self._tag])
        self._begin = np.where(has_zero & goes_on, np.minimum(first, 0), first)

        most = _reduce_by(np.maximum, self._job, self._count, 0)[self._job]
        self._is_frequent = (self._count * _SELDOM > most) | (most == 0)
        self._frequent_tags = np.bincount(self._job, self._is_frequent)
        self._job_last = _reduce_by(np.maximum, self._job, self._last, -LAST_STEP)[self._job]
        # By tag: whether its steps go far beyond those of another tag in some job.
        ends = np.where(self._count > 1, self._last, LAST_STEP)
        nearest = _reduce_by(np.minimum, self._job, ends, LAST_STEP)[self._job]
        self._goes_far = np.bincount(self._tag, self._last // 2 > nearest) > 0
        # The last step that stays of each row, and of each job in all its tags.
        self._row_kept = np.full(len(self._keys), LAST_STEP)
        self._job_kept = np.full(self._job_count, LAST_STEP)
        # How far each restarted job came, by the tag that it was judged by.
        self._job_reach = np.full(self._job_count, -LAST_STEP)

    def _key(self, job: np.ndarray, tag: np.ndarray) -> np.ndarray:
        return tag.astype(np.int64) * self._job_count + job

    def _find(self, job: np.ndarray, tag: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row of each job and tag, and whether there is one."""
        wanted = self._key(job, tag)
        row = self._keys.searchsorted(wanted).clip(max=len(self._keys) - 1)
        return row, self._keys[row] == wanted

    def _rows_of(self, tag: int) -> np.ndarray:
        return np.arange(self._tag_bounds[tag], self._tag_bounds[tag + 1])

    def correct_clocks(self, starts: np.ndarray, ends: np.ndarray) -> None:
        """Move a job behind the one that it resumed, where its clock puts it before that one.

        That happens when the first job was shorter than the clocks differ. It shows in that the
        earliest job to write a tag begins in the middle of another's steps.
        """
        for job, own in grouping.groups(self._job):
            row = own[self._count[own].argmax()]
            rows, begin = self._rows_of(self._tag[row]), self._begin[row]
            jobs = self._job[rows]
            if starts[job] > starts[jobs].min():
                continue
            resumed = jobs[(self._begin[rows] < begin) & (begin <= self._last[rows])]
            resumed = resumed[starts[resumed] >= starts[job] + _LAUNCH_SECS]
            end = ends[resumed].min(initial=np.inf)
            if end <= starts[job] + _CLOCK_SKEW_SECS:
                starts[job] = np.nextafter(end, np.inf)
                ends[job] = max(ends[job], starts[job])

    def find_restarts(self, rank: np.ndarray, follower: np.ndarray, is_settled: np.ndarray) -> None:
        """Work out what each job abandoned, but not among settled jobs. The arrays are by job."""
        first_follower = _reduce_by(np.minimum, self._tag, follower[self._job], LAST_STEP)
        totals = np.bincount(self._tag, self._count)
        for job, own in grouping.groups(self._job):
            shared = own[first_follower[self._tag[own]] <= rank[job]]
            if len(shared):
                # The job is judged by the tag that the other jobs wrote most, such as the loss.
                by_others = totals[self._tag[shared]] - self._count[shared]
                best = np.lexsort([self._begin[shared], -by_others, self._count[shared] == 0])[0]
                is_open = ~(is_settled & is_settled[job])
                self._abandon(shared[best], own, shared, (follower <= rank[job]) & is_open)
        # A tag whose steps go far beyond where its job came counts something else, such as tokens.
        counts_steps = self._last // 2 <= self._job_reach[self._job]
        of_job = np.where(counts_steps, self._job_kept[self._job], LAST_STEP)
        self._row_kept = np.minimum(self._row_kept, of_job)

    def _abandon(
        self, lead: int, own: np.ndarray, shared: np.ndarray, is_followed: np.ndarray
    ) -> None:
        """Apply one job, given its rows, and those of tags that the jobs before it have too."""
        begin, last = self._begin[lead], self._last[lead]
        rows = self._rows_of(self._tag[lead])
        rows = rows[is_followed[self._job[rows]]]
        rows = np.setdiff1d(rows, self._evaluated(lead, own, rows[self._is_frequent[rows]]))
        is_frequent = self._is_frequent[rows]
        is_entered = (self._begin[rows] <= last) & (begin <= self._job_last[rows])
        is_affected = is_frequent | (self._count[lead] > 1)
        # Going back into a stretch of steps also undoes the jobs that went on from it. Going back
        # to a job of one step, such as the evaluation of a checkpoint, undoes only that job.
        if not (is_entered & is_affected & (self._last[rows] > self._begin[rows])).any():
            is_affected &= is_entered
        if not is_affected.any():
            return

        # A tag whose steps stay far below the lead's counts something else, such as epochs.
        stepped = shared[self._count[shared] > 0]
        step = self._begin[stepped[self._last[stepped] >= begin // 2]].min(initial=begin)
        restarted = rows[is_affected & is_frequent]
        np.minimum.at(self._job_kept, self._job[restarted], _before(step))
        reach = np.where(self._count[restarted] > 1, self._last[restarted], LAST_STEP)
        np.maximum.at(self._job_reach, self._job[restarted], reach)

        # Such tags, and all those of an evaluator, are replaced from their own first step.
        if is_frequent[is_affected].all():
            stepped = stepped[(self._begin[stepped] < step) | self._goes_far[self._tag[stepped]]]
        tags = self._tag[stepped]
        counts = self._tag_bounds[tags + 1] - self._tag_bounds[tags]
        theirs = grouping.ranges(self._tag_bounds[tags], counts)
        is_hit = np.isin(self._job[theirs], self._job[rows[is_affected]])
        kept = np.repeat(_before(self._begin[stepped]), counts)
        np.minimum.at(self._row_kept, theirs[is_hit], kept[is_hit])

    def _evaluated(self, lead: int, own: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` whose job this one evaluates, and does not resume.

        An evaluator writes one step, or far more seldom than the trainer. It lacks some of the
        trainer's usual tags, and either has other results or comes at the trainer's last step.
        """
        step = self._begin[lead]
        if step != self._last[lead]:
            is_sparser = self._pace[lead] >= _SELDOM * self._pace[rows]
            rows = rows[is_sparser & (self._count[rows] > 1)]
        theirs, is_shared = self._find(self._job[rows, None], self._tag[own])
        is_usual = is_shared & self._is_frequent[theirs]
        is_setting = is_shared & (self._count[theirs] == 0)
        lacks_some = is_usual.sum(axis=1) < self._frequent_tags[self._job[rows]]
        has_others = ~(is_usual | is_setting).all(axis=1)
        return rows[lacks_some & (has_others | (step >= self._last[rows]))]

    def last_kept(self, job: np.ndarray, tag: np.ndarray) -> np.ndarray:
        """Return the highest step that no inferred restart abandoned, for each job and tag."""
        if not len(self._keys):
            return np.full(len(job), LAST_STEP)
        row, is_there = self._find(job, tag)
        return np.where(is_there, self._row_kept[row], LAST_STEP)


def _spans(index: RunIndex) -> Columns:
    """A row for each step of each tag and job, and for each tally of statistics.

    "first" and "count" leave out step 0, and "has_zero" says whether that is there too.
    """
    step, tag, job = (index.column(name, index.visible) for name in ("step", "tag", "job"))
    is_new = grouping.firsts(step, tag, job)
    step, tallies = step[is_new], index.cached(TallyIndex).of_tags(index.statistics_tags)
    first = np.append(step, tallies["first_step"])
    has_zero = first == 0
    count = np.append(np.ones_like(step), tallies["steps"]) - has_zero
    # A tally does not say which step follows 0, so count back from its last at its stride.
    last, stride = np.append(step, tallies["last_step"]), np.append(step, tallies["stride"])
    first = np.where(has_zero, last - (count - 1) * stride, first)
    return {
        "tag": np.append(tag[is_new], tallies["tag"]),
        "job": np.append(job[is_new], tallies["job"]),
        "first": np.where(count > 0, first, LAST_STEP),
        "last": last,
        "count": count,
        "has_zero": has_zero,
    }


def _reduce_by(combine: np.ufunc, group: np.ndarray, values: np.ndarray, start: int) -> np.ndarray:
    """For each number that `group` may hold, combine the values that have it."""
    found = np.full(group.max(initial=0) + 1, start, np.int64)
    combine.at(found, group, values)
    return found


def _before(step: np.ndarray) -> np.ndarray:
    """The step before, without wrapping around at the lowest."""
    return np.maximum(step, -LAST_STEP) - 1


def _lifetimes(
    index: RunIndex, notes: list[tuple[int, Note]], job_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """When each job started and when it last wrote. Both are infinite for what is no job."""
    is_event_file = np.array([indexed.file.is_event_file for indexed in index.files], bool)
    entries = index.visible[is_event_file[index.column("file", index.visible)]]
    job, (clock, seq) = index.column("job", entries), index.table_columns(entries, "clock", "seq")
    opened = np.array([indexed.opened for indexed in index.files])[index.column("file", entries)]
    # Other writers store the caller's time. One before the file or after today is no clock's.
    is_clock = (clock >= opened) & (clock <= time.time() + _MAX_FUTURE_SECS)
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


def _settled_steps(index: RunIndex, note: Note) -> np.ndarray:
    """For each tag's number, the last step that a `settled` note keeps of its job."""
    found, kept = np.full(len(index.tag_names), LAST_STEP), note.fields.get("kept")
    for tag, step in kept.items() if type(kept) is dict else ():
        if type(step) is int and tag in index.tag_names.numbers:
            found[index.tag_names.numbers[tag]] = max(-LAST_STEP - 1, min(step, LAST_STEP))
    return found


def _least_from(steps: np.ndarray | list[int]) -> np.ndarray:
    """For each position, the least of the steps from there on."""
    return np.minimum.accumulate(np.asarray(steps, np.int64)[::-1])[::-1]
