"""Finds the runs and tags that a caller named, and says what there is if one is absent.

Each of the reader's methods makes a `Lookup` of its arguments, so they all select in the same way.
It turns globs into exact names, and has `select` (rows.py) pick their rows of each run. The
commands select with `select_runs`, for which any filter that matches nothing is an error.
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


class Lookup:
    """What one call of a `Reader` method selects.

    Args:
        runs: All runs of the log.
        run: The caller's name or glob of runs, or several.
        tag: The same for tags.
        selection: The caller's other filters.
        required: A name that matches nothing is a `KeyError`. Otherwise it is a warning.
        of_curves: `tag` may also name the curves of lanes.

    Attributes:
        names: The exact tags or curves that `tag` stands for, or None for all.
        rows: What is selected of each run that has one of them.
        labels: Which of the columns "run" and "tag" a result needs, because the caller asked for
            several. It goes by the form of the arguments, so it does not change as a log grows.
    """

    def __init__(
        self,
        runs: Mapping[str, RunIndex],
        run: Patterns,
        tag: Patterns,
        selection: Selection,
        *,
        required: bool = False,
        of_curves: bool = False,
    ) -> None:
        chosen = find_runs(runs, run)
        _check_job(chosen, selection.job)
        known = [index.cached(Curves).askable if of_curves else index.tags for index in chosen]
        self.names, unknown = resolve(patterns("tag", tag), known)
        if unknown and (required or any(known)):
            message = no_such("tag", unknown, set[str]().union(*known))
            if required:
                raise KeyError(message)
            warn(message)

        self.rows: list[SelectedRows] = []
        for index, has in zip(chosen, known, strict=True):
            tags = None if self.names is None else self.names & has
            if tags and of_curves:
                tags = index.cached(Curves).tags_behind(tags)
            if tags or not self.names:
                self.rows.append(select(index, selection, tags))
        is_one = {
            "run": run is None or (isinstance(run, str) and run in runs),
            "tag": isinstance(tag, str) and self.names == {tag},
        }
        self.labels = [name for name in is_one if not is_one[name]]

    def only(self) -> SelectedRows:
        """Return the rows of the one run that would do, or raise ValueError."""
        if len(self.rows) == 1:
            return self.rows[0]
        if not self.rows:
            raise ValueError("No run was found. If the log is being written, call refresh().")
        what = f"have the tag {listed(sorted(self.names))}" if self.names else "would do"
        runs = listed(rows.run for rows in self.rows)
        raise ValueError(f"{len(self.rows)} runs {what}: {runs}. Name one with run=.")

    def labelled(self) -> list[SelectedRows]:
        """Return the rows for a result with `labels`. Several runs must have been asked for."""
        return self.rows if "run" in self.labels and self.rows else [self.only()]

    def curves(self) -> list[str]:
        """Return the curves that `names` has, with the lanes of its tags."""
        of_runs = (rows.index.cached(Curves).among(self.names or ()) for rows in self.rows)
        return [name for names in of_runs for name in names]

    def require_curves(self) -> None:
        """Raise KeyError if there is no such curve. If one was named, keep only its runs."""
        curves, asked = self.curves(), listed(sorted(self.names or ()))
        if self.names and not curves:
            raise KeyError(f"{asked} holds no scalars. Use get(), summaries() or statistics().")
        if self.names and "tag" not in self.labels:
            names = self.names
            self.rows = [r for r in self.rows if r.index.cached(Curves).tags_of.keys() & names]
            if not self.rows:
                raise KeyError(
                    f"{asked} has a curve for each lane: ask for {curves[0]!r} to {curves[-1]!r}, "
                    f"or for all of them with [{asked}]."
                )


def find_runs(runs: Mapping[str, RunIndex], run: Patterns) -> list[RunIndex]:
    """Return the runs that the caller named, sorted, or raise KeyError."""
    names, unknown = resolve(patterns("run", run), [runs])
    for name in unknown:
        message = no_such("run", [name], runs)
        if "*" not in name:
            raise KeyError(message)
        if runs:  # A glob may be waiting for the runs of a live log to appear.
            warn(message)
    return [runs[name] for name in (runs if names is None else sorted(names))]


def tags_of(runs: Iterable[RunIndex]) -> set[str]:
    """Return the tags that any of the runs has."""
    return set().union(*(index.tags for index in runs))


def _check_job(
    runs: Sequence[RunIndex], job: str | None, error: type[Exception] = KeyError
) -> None:
    if job is None or any(job in index.jobs.numbers for index in runs):
        return
    jobs = [name for index in runs for name in index.cached(Restarts).jobs]
    if job not in jobs:
        raise error(f"There is no job {job!r}. status(run).jobs lists them: {listed(jobs)}.")


def select_runs(runs: Mapping[str, RunIndex], selection: Selection) -> dict[str, SelectedRows]:
    """Return what a command's filters select of each selected run.

    Raises:
        SummaryStoreError: One of the filters matches nothing. A typo must not pass for an empty
            result, so the error says what exists.
    """
    require_matches("run", selection.runs, runs)
    chosen = [index for name, index in runs.items() if selection.has_run(name)]
    check_selection(selection, chosen)
    return {index.name: select(index, selection) for index in chosen}


def check_selection(selection: Selection, indexes: Sequence[RunIndex]) -> None:
    """Raise SummaryStoreError if a filter matches in none of the runs."""
    _check_job(indexes, selection.job, SummaryStoreError)
    tags = tags_of(indexes)
    require_matches("tag", (*(selection.tags or ()), *selection.exclude), tags)
    if selection.exclude and not any(map(selection.has_tag, tags)):
        raise SummaryStoreError("Every selected tag is also excluded. Exclude less.")
    if selection.kinds is None and selection.steps is None and selection.at is None:
        return
    infos = [info for index in indexes for info in index.cached(contents.describe_run)]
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


def why_absent(rows: SelectedRows, tag: str, tags: Collection[str], step: int) -> str:
    """Say what there is under `tags`, when the `rows` of one step have no array of them."""
    wanted = rows.selection
    of_tags = select(rows.index, dataclasses.replace(wanted, steps=None, at=None), tags)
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
    if len(select(rows.index, Selection(steps=step, at=wanted.at), tags).entries):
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
