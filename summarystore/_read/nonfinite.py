"""Tells the NaN or Inf that a run did not recover from apart from those that passed.

A healthy run can hold many: a loss scaler overflows now and then, and a mean reward is NaN until
an episode ends. So each place's bad steps are cut into unbroken stretches. A stretch is lasting if
the place is never finite again, unless the place has a habit of such stretches and the log merely
ends within one. The failure begins with the first lasting stretch, or with one that runs into it,
as when one NaN gradient spoils the parameters from the next step on.
"""

import dataclasses
from collections import defaultdict

import numpy as np

from summarystore._format import records
from summarystore._read import contents, places
from summarystore._read.places import Place, Role, Track
from summarystore._read.restarts import Restarts
from summarystore._read.rows import SelectedRows
from summarystore._read.summary import Summary

# A loss that is NaN more often than this, as a count and as a share, is just not always defined.
_FEW, _RARE = 3, 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Failure:
    """The NaN or Inf that an answer about a run leads with.

    Attributes:
        first: Where it first shows in execution order; several, if their order is not known.
        end: The step by which all was finite again, or None if that never happened.
        places: All the places that it reached.
        is_fault: False if healthy runs have the like, such as a loss scaler's overflow.
    """

    step: int
    first: list[Summary]
    end: int | None
    places: list[Place]
    is_fault: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class BadSteps:
    """Sums up some steps at which these tags held a NaN or Inf."""

    tags: tuple[str, ...]
    count: int
    first_step: int
    last_step: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Nonfinite:
    """What a run's NaNs and Infs come to. Neither `passing` nor `throughout` repeats `failure`.

    Attributes:
        passing: Those that the run recovered from. It counts the steps at which a stretch began.
        throughout: The tags that hold one at every step, as a mask does.
    """

    failure: Failure | None
    passing: BadSteps | None
    throughout: tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BadStretch:
    """Unbroken bad steps of one place.

    Attributes:
        length: How many writes it has.
        end: The step by which it was over, or None.
        is_outset: The place had never been finite before it.
        is_usual: Healthy runs have the like at this place, even if it lasts.
    """

    place: Place
    role: Role
    first: int
    last: int
    length: int
    end: int | None
    is_outset: bool
    is_usual: bool


def find_nonfinite(rows: SelectedRows) -> Nonfinite:
    """Sort out the selected NaNs and Infs. Only the tags that have one are read."""
    tags = {info.tag for info in contents.describe(rows) if info.nonfinite}
    if not tags:
        return Nonfinite(failure=None, passing=None, throughout=())
    steps = contents.distinct_steps(rows)
    unkept = {tag: noted for noted in passed_over(rows) for tag in noted.tags}
    stretches = [
        stretch
        for track in places.tracks(rows.narrow(tags))
        for stretch in _stretches(track, steps, unkept.get(track.place[0]))
    ]
    if not stretches:  # Their rows of statistics are damaged.
        return Nonfinite(failure=None, passing=None, throughout=())
    lasting = _lasting(stretches)
    # Without a lasting one, a loss that was NaN for a while is still worth an answer.
    faults = lasting or [s for s in stretches if s.role is Role.LOSS and not s.is_usual]
    # What went bad says more than what was never good.
    faults = [stretch for stretch in faults if not stretch.is_outset] or faults
    lead = min(faults or stretches, key=lambda stretch: stretch.first)
    event = _leading_into(lead, stretches, steps)
    step = min(stretch.first for stretch in event)
    at_first = rows.narrow({stretch.place[0] for stretch in event if stretch.first == step}, step)
    if lasting:
        event |= {s for s in stretches if s.first >= step and s.end is None and not s.is_usual}
    ends = [stretch.end for stretch in event]
    in_order = sorted(event, key=lambda stretch: (stretch.first, stretch.place))
    others = [stretch for stretch in stretches if stretch not in event]
    throughout = {s.place[0] for s in others if s.is_outset and s.end is None}
    return Nonfinite(
        failure=Failure(
            step=step,
            first=contents.first_nonfinite(at_first),
            end=None if None in ends else max(end for end in ends if end is not None),
            places=list(dict.fromkeys(stretch.place for stretch in in_order)),
            is_fault=bool(faults),
        ),
        passing=_sum_up([s for s in others if s.place[0] not in throughout]),
        throughout=tuple(sorted(throughout)),
    )


def _stretches(track: Track, run_steps: np.ndarray, unkept: BadSteps | None) -> list[_BadStretch]:
    steps, is_bad = track.steps, track.is_nonfinite
    goes_on = is_bad[:-1] & is_bad[1:]
    ends: list[int | None] = [*steps[1:].tolist(), None]
    lasts = steps.copy()
    if track.has_only_arrays:
        # `on_nonfinite` stores an array only while it is bad, so a step without one was good,
        # unless the writer noted that it passed over that step.
        is_scheduled = len(steps) > 2 or not is_bad.all()
        period = int(np.gcd.reduce(np.diff(steps))) if is_scheduled else 1
        goes_on &= np.diff(steps) == period
        if unkept:
            lasts[-1] = max(lasts[-1], min(unkept.last_step, run_steps[-1]))
        ends = [
            step + period if step + period <= run_steps[-1] else None for step in lasts.tolist()
        ]
    is_outset = bool(is_bad[0]) and (not track.has_only_arrays or steps[0] == run_steps[0])
    is_mask = not track.is_curve and not track.has_nan.any() and not np.isnan(track.peak).any()
    is_undefined = is_outset or is_bad.sum() > max(_FEW, _RARE * len(steps))
    starts = np.flatnonzero(is_bad & ~np.append(False, goes_on)).tolist()
    stops = np.flatnonzero(is_bad & ~np.append(goes_on, False)).tolist()
    return [
        _BadStretch(
            place=track.place,
            role=track.role,
            first=steps.item(start),
            last=lasts.item(stop),
            length=stop - start + 1,
            end=ends[stop],
            is_outset=is_outset and start == 0,
            is_usual=is_undefined
            if ends[stop] is not None
            else is_outset and start == 0 and stop > 0 and (is_mask or track.role is Role.EXEMPT),
        )
        for start, stop in zip(starts, stops, strict=True)
    ]


def _lasting(stretches: list[_BadStretch]) -> list[_BadStretch]:
    def family(stretch: _BadStretch) -> Role | str:
        # A loss scaler's overflow starts at any layer, so gradients share their habit.
        return Role.GRADIENT if stretch.role is Role.GRADIENT else stretch.place[0]

    recovered: dict[Role | str, dict[int, int]] = defaultdict(dict)
    for stretch in stretches:
        if stretch.end is not None and (stretch.role is not Role.LOSS or stretch.is_usual):
            recovered[family(stretch)][stretch.first] = stretch.length

    def is_habit(stretch: _BadStretch) -> bool:
        lengths = recovered[family(stretch)].values()
        # The waits between a better agent's episodes grow, while a scaler's overflows stay short.
        times, slack = (1, 10) if stretch.role in (Role.EXEMPT, Role.METRIC) else (2, 2)
        return len(lengths) >= times and stretch.length <= slack * max(lengths)

    return [s for s in stretches if s.end is None and not s.is_usual and not is_habit(s)]


def _leading_into(
    lead: _BadStretch, stretches: list[_BadStretch], steps: np.ndarray
) -> set[_BadStretch]:
    """`lead`, and the stretches that begin with it or run into it without a good step between."""
    event, start = {lead}, lead.first
    for stretch in sorted(stretches, key=lambda stretch: -stretch.last):
        before = steps[max(0, int(steps.searchsorted(start)) - 1)]
        if stretch.last < before:
            break
        is_bystander = (stretch.role is Role.EXEMPT and stretch.end is not None) or (
            stretch.is_outset and (stretch.first < before or stretch.is_usual != lead.is_usual)
        )
        if stretch.first <= lead.first and not is_bystander:
            event.add(stretch)
            start = min(start, stretch.first)
    return event


def _sum_up(stretches: list[_BadStretch]) -> BadSteps | None:
    if not stretches:
        return None
    return BadSteps(
        tags=tuple(sorted({stretch.place[0] for stretch in stretches})),
        count=len({stretch.first for stretch in stretches}),
        first_step=min(stretch.first for stretch in stretches),
        last_step=max(stretch.last for stretch in stretches),
    )


def abandoned_failures(rows: SelectedRows) -> list[tuple[SelectedRows, Nonfinite]]:
    """Return each job whose failure a restart abandoned, with what its NaNs and Infs come to."""
    if not any(info.nonfinite for info in contents.describe_run(rows.index)):
        return []
    found = [(job, find_nonfinite(job)) for job in places.abandoned_jobs(rows)]
    return [
        (job, each)
        for job, each in found
        if each.failure and contents.is_abandoned(job, each.failure.first[0])
    ]


def leading(rows: SelectedRows) -> tuple[SelectedRows, Nonfinite]:
    """Return the steps that led to the failure that an answer leads with, and what they hold.

    Abandoned steps are judged job by job, or else a restart would pass for a recovery.
    """
    found = [(rows.current(), find_nonfinite(rows.current()))]
    if not rows.selection.current:
        found += abandoned_failures(rows)

    def rank(pair: tuple[SelectedRows, Nonfinite]) -> tuple[int, int]:
        failure = pair[1].failure
        return (not failure.is_fault, failure.step) if failure else (2, 0)

    return min(found, key=rank)


def passed_over(rows: SelectedRows) -> list[BadSteps]:
    """Return the steps that each selected call of `write` did not keep, past its `max_nonfinite`.

    They are added up from the writer's notes. A malformed note is ignored.
    """
    # Sets, because every host of a job notes the same steps.
    by_call: dict[tuple[str, ...], set[BadSteps]] = {}
    for note in (note for indexed in rows.index.files for note in indexed.tables.notes):
        match note.fields:
            case {
                "event": records.PASSED_OVER,
                "tags": list(names),
                "count": int(count),
                "first_step": int(first),
                "last_step": int(last),
            } if _is_selected(rows, note, tags := tuple(map(str, names)), first):
                noted = BadSteps(tags=tags, count=count, first_step=first, last_step=last)
                by_call.setdefault(tags, set()).add(noted)
    return [
        BadSteps(
            tags=tags,
            count=sum(each.count for each in noted),
            first_step=min(each.first_step for each in noted),
            last_step=max(each.last_step for each in noted),
        )
        for tags, noted in by_call.items()
    ]


def _is_selected(rows: SelectedRows, note: records.Note, tags: tuple[str, ...], step: int) -> bool:
    index, selection = rows.index, rows.selection
    if not any(map(selection.has_tag, tags)) or selection.job not in (None, note.job):
        return False
    job, tag = index.jobs.numbers.get(note.job), index.tag_numbers(tags)[:1]
    if not selection.current or job is None or not len(tag):
        return True
    last_kept = index.cached(Restarts).last_kept(np.array([job]), tag, np.array([note.wall_time]))
    return step <= last_kept.item()
