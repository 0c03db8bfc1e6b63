"""Finds the runs and tags that a `Selection` names, and says what there is if one is absent.

The reader's methods select with `select_named`, which turns globs into exact names and has `select`
(rows.py) pick their entries. The commands select with `OpenLog.select`, which uses the checks
here: for a command, any filter that matches nothing is an error.
"""

import dataclasses
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence

from summarystore import _kinds
from summarystore._errors import SummaryStoreError
from summarystore._read import contents, statistics
from summarystore._read.patterns import (
    Patterns,
    escape_names,
    listed,
    patterns,
    require_matches,
    resolve,
    what_exists,
)
from summarystore._read.restarts import Restarts
from summarystore._read.rows import SelectedRows, select
from summarystore._read.run_index import RunIndex
from summarystore._read.scalars import Curves
from summarystore._read.selection import Selection

_STEPS_SHOWN = 5


def select_named(
    runs: Mapping[str, RunIndex], selection: Selection, *, required: bool = True
) -> list[SelectedRows]:
    """Return what is selected of each named run that has one of the named tags.

    A tag that matches nothing is a `KeyError` if it is `required`, and otherwise a warning.
    """
    chosen = find_runs(runs, selection.runs, selection.job)
    tags = _find_tags(selection.tags, [index.tags for index in chosen], required=required)
    having = [index for index in chosen if not tags or not tags.isdisjoint(index.tags)]
    return [select(index, selection, tags) for index in having]


def only_run(selected: Sequence[SelectedRows]) -> SelectedRows:
    """Return the rows of the one run that would do, or raise ValueError."""
    if len(selected) == 1:
        return selected[0]
    if not selected:
        raise ValueError("No run was found. If the log is being written, call refresh().")
    tags, runs = selected[0].selection.tags, listed(rows.run for rows in selected)
    what = f"have the tag {listed(tags)}" if tags else "would do"
    raise ValueError(f"{len(selected)} runs {what}: {runs}. Name one with run=.")


def find_runs(
    runs: Mapping[str, RunIndex], run: Patterns, job: str | None = None
) -> list[RunIndex]:
    """Return the runs that the caller named, sorted. Raises KeyError for an unknown run or job."""
    names, unknown = resolve(patterns("run", run), [runs])
    for name in unknown:
        message = no_such("run", [name], runs)
        if "*" not in name:
            raise KeyError(message)
        if runs:  # A glob may be waiting for the runs of a live log to appear.
            warn(message)
    chosen = [runs[name] for name in (runs if names is None else sorted(names))]
    if job is not None:
        _require_job(chosen, job, KeyError)
    return chosen


def _find_tags(
    given: Sequence[str] | None, known: Sequence[Collection[str]], *, required: bool
) -> set[str] | None:
    """The exact names that the patterns stand for, or None for all. `known` has each run's."""
    names, unknown = resolve(given, known)
    if unknown and (required or any(known)):
        message = no_such("tag", unknown, set[str]().union(*known))
        if required:
            raise KeyError(message)
        warn(message)
    return names


def _require_job(runs: Sequence[RunIndex], job: str, error: type[Exception]) -> None:
    if any(job in index.jobs.numbers for index in runs):
        return
    jobs = [name for index in runs for name in index.cached(Restarts).jobs]
    if job not in jobs:
        raise error(f"There is no job {job!r}. status(run).jobs lists them: {listed(jobs)}.")


def tags_of(runs: Iterable[RunIndex]) -> set[str]:
    """Return the tags that any of the runs has."""
    return set().union(*(index.tags for index in runs))


# Curves, which may also be named by their lanes, as in "loss/0".


def select_curves(
    runs: Mapping[str, RunIndex], selection: Selection, *, required: bool
) -> tuple[list[SelectedRows], set[str] | None]:
    """As `select_named`, and also return the names of curves and tags that were asked for."""
    chosen = find_runs(runs, selection.runs, selection.job)
    of_runs = [index.cached(Curves) for index in chosen]
    names = _find_tags(selection.tags, [each.askable for each in of_runs], required=required)
    selected = [
        select(index, selection, names and curves.tags_behind(names))
        for index, curves in zip(chosen, of_runs, strict=True)
        if not names or not names.isdisjoint(curves.askable)
    ]
    return selected, names


def curves_among(selected: Sequence[SelectedRows], names: Collection[str]) -> list[str]:
    """Return the runs' curves that have one of these names, or are lanes of such a tag."""
    return [name for rows in selected for name in rows.index.cached(Curves).among(names)]


def with_curve(selected: Sequence[SelectedRows], name: str) -> list[SelectedRows]:
    """Return those runs in which `name` is one curve, and not a tag with several lanes."""
    if found := [rows for rows in selected if name in rows.index.cached(Curves).tags_of]:
        return found
    lanes = curves_among(selected, [name])
    raise KeyError(
        f"{name!r} has a curve for each lane: ask for {lanes[0]!r} to {lanes[-1]!r}, "
        f"or for all of them with [{name!r}]."
    )


# The commands' filters.


def with_exact_names(runs: Mapping[str, RunIndex], selection: Selection) -> Selection:
    """Return a selection in which the name of a run or tag of this log matches only itself."""
    selection = dataclasses.replace(selection, runs=escape_names(selection.runs, runs))
    tags = tags_of(index for name, index in runs.items() if selection.has_run(name))
    return dataclasses.replace(
        selection,
        tags=escape_names(selection.tags, tags),
        exclude=escape_names(selection.exclude, tags),
    )


def check_selection(selection: Selection, indexes: Sequence[RunIndex]) -> None:
    """Raise SummaryStoreError if a filter matches in none of the runs."""
    if selection.job is not None:
        _require_job(indexes, selection.job, SummaryStoreError)
    tags = tags_of(indexes)
    require_matches("tag", (*(selection.tags or ()), *selection.exclude), tags)
    if selection.exclude and not any(map(selection.has_tag, tags)):
        raise SummaryStoreError("Every selected tag is also excluded. Exclude less.")
    if selection.kinds is None and selection.steps is None and selection.at is None:
        return
    infos = [info for index in indexes for info in contents.describe_run(index)]
    infos = [info for info in infos if selection.has_tag(info.tag)]
    curves = {each.tag for index in indexes for each in index.series.values if each.curve_count}
    kinds = {info.kind for info in infos} | {_kinds.SCALAR for info in infos if info.tag in curves}
    require_matches("kind", selection.kinds, kinds)
    curves = curves if selection.has_kind(_kinds.SCALAR) else set()
    infos = [info for info in infos if selection.has_kind(info.kind) or info.tag in curves]
    if not infos or (selection.steps is None and selection.at is None):
        return
    if not any(contents.describe(select(index, selection)) for index in indexes):
        if selection.at is not None:
            raise SummaryStoreError(
                f"Nothing that is selected was written at the position {selection.at}. Leave out "
                "that filter, or take a position from the `at` of Reader.statistics."
            )
        first, last = min(info.first_step for info in infos), max(info.last_step for info in infos)
        abandoned = ", or a restart abandoned it" if selection.current else ""
        raise SummaryStoreError(
            f"Nothing was written at the selected steps{abandoned}. Steps run from {first} to "
            f"{last}, and a range leaves out its end."
        )


# Saying what there is instead.


def why_absent(rows: SelectedRows, tag: str, step: int) -> str:
    """Say what there is under `tag`, when its `rows` of one step have no array."""
    wanted = rows.selection
    of_tags = select(rows.index, dataclasses.replace(wanted, steps=None, at=None), rows.tags)
    there = statistics.list_summaries(of_tags.narrow(steps=step), statistics=True)
    ats = {summary.at for summary in there}
    if ats and wanted.at is not None:
        asked = wanted.at[0] if len(wanted.at) == 1 else wanted.at
        if wanted.at not in ats:
            span = f"`at` runs from {min(ats)} to {max(ats)}"
            return f"{tag!r} has nothing at {asked} in step {step}, where {span}."
        if any(each.at == wanted.at[:-1] and each.kind != _kinds.STATISTICS for each in there):
            return (
                f"{tag!r} has only statistics at {asked} in step {step}, which stats_axis made. "
                f"The whole array is at {wanted.at[:-1]}."
            )
    kept = _some_steps(sorted(set(of_tags.column("step").tolist())), step)
    if there:
        return (
            f"Only statistics of {tag!r} were kept at step {step}, which statistics() gives. "
            + (f"Its arrays were kept at {kept}." if kept else "Write it with every=N to keep it.")
        )
    if len(select(rows.index, Selection(steps=step, at=wanted.at), rows.tags).entries):
        return f"Only another job wrote {tag!r} at step {step}. Leave out current= and job=."
    if not kept and len(contents.distinct_steps(of_tags)):
        return f"{tag!r} has nothing at step {step}, and only statistics at other steps."
    return f"{tag!r} has nothing at step {step}. It was kept at {kept or 'no step'}."


def _some_steps(steps: list[int], near: int) -> str:
    if len(steps) <= _STEPS_SHOWN:
        return f"step{'s' * (len(steps) > 1)} {listed(steps)}" if steps else ""
    closest = min(steps, key=lambda step: abs(step - near))
    return f"{len(steps):,} steps from {steps[0]} to {steps[-1]}, of which {closest} is the nearest"


def no_such(noun: str, unknown: Sequence[str], known: Collection[str]) -> str:
    """Say that there are no such runs or tags, and what there is."""
    return f"There is no {noun} {listed(unknown)}. {what_exists(noun, unknown[0], known)}"


def warn(message: str) -> None:
    """Warn at the line that called the reader."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
