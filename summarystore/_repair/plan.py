"""Decides, from the index alone, which values go into one repaired run and in what order.

Stock TensorBoard reads a run's files in order of name. Its Rust loader forgets a tag's steps from
any step that comes again or goes back. Its Python loader keeps them all, but at a restart marker
forgets those steps of every tag.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._format import tables
from summarystore._format.records import INCOMPLETE, TORN, UNCOUNTED, Call, Note
from summarystore._read import LogReader, View, grouping
from summarystore._read.filters import spread
from summarystore._read.indexing import FileIndex
from summarystore._read.selection import Selection
from summarystore._repair import output

# A row for each scalar and chunk. `origin` is a run's tag, and `tag` what that is renamed to.
_VALUE = np.dtype(
    [
        *((name, "i4") for name in ("file", "origin", "tag", "host")),
        *((name, "i8") for name in ("place", "step")),
        *((name, "u8") for name in ("call", "preview")),
        ("clock", "f8"),
        *((name, "?") for name in ("selected", "current", "ours", "chunk")),
    ]
)


@dataclasses.dataclass(frozen=True)
class FilePlan:
    """`kept` has the sorted places of its values that stay, and `moved` those to be sorted."""

    index: FileIndex
    view: View
    kept: np.ndarray
    moved: np.ndarray
    notes: Sequence[Note]
    """Says which of its losses have been reported, so that the copy verifies."""


class RunPlan:
    """The plan for the one run that `runs` become.

    Attributes:
        files: In the order in which TensorBoard will read their copies.
        keeps_restarts: Whether restart markers stay.
        sorted_tags: The new names of the tags whose values have to be put in order of step.
        steps: For a thinned log, the steps that stay of each new tag.
        left_out: For a call and its step, how many of its summaries are left out on purpose.
        abandoned: How many selected summaries are left out because a restart abandoned them.
        shared_steps: How many steps of joined tags have values from several of them.
    """

    def __init__(
        self,
        reader: LogReader,
        runs: Sequence[str],
        selection: Selection,
        renames: Mapping[str, str],
        *,
        sorts: bool,
    ) -> None:
        self.renames = renames
        self._origins: dict[tuple[str, str], int] = {}
        self._tags: dict[str, int] = {}
        self.is_merged = len(runs) > 1
        # One run's marker would hide another's steps, and thinning may drop the step that rewinds.
        only_current = selection.current or self.is_merged or selection.at_most is not None
        self.keeps_restarts = not only_current
        asked = dataclasses.replace(selection, at_most=None)
        views = [dataclasses.replace(asked, current=only_current).view(reader, run) for run in runs]
        self.is_empty = not any(view.infos for view in views)
        files = [(index, view) for view in views for index in view.files]
        values = self._gather(reader, runs, asked)
        order = sorted(range(len(files)), key=lambda number: output.name_of(files[number][0]))
        values["file"] = np.argsort(order)[values["file"]]
        values = values[np.lexsort((values["place"], values["file"]))]

        kept = values["selected"] & (values["current"] | (not only_current))
        self.steps = None if selection.at_most is None else self._thin(views, selection.at_most)
        self.sorted_tags: set[str] = set()
        self.abandoned = _count(values[values["selected"] & ~kept])
        self.shared_steps = 0
        moved = np.zeros(len(values), bool)
        by_tag = np.argsort(values["tag"], kind="stable")
        bounds = np.searchsorted(values["tag"][by_tag], np.arange(len(self._tags) + 1))
        for tag, (start, end) in zip(self._tags, itertools.pairwise(bounds), strict=True):
            rows = by_tag[start:end]
            kept[rows] = self._choose(tag, values[rows], kept[rows], selection.latest, sorts)
            moved[rows] = kept[rows] & (tag in self.sorted_tags)

        self._require_distinct(values[kept & values["ours"]])
        self.left_out = _left_out(values[values["ours"]], kept[values["ours"]])
        bounds = np.searchsorted(values["file"], np.arange(len(files) + 1))
        places = values["place"]
        notes = _notes_of_losses(views)
        self.files = [
            FilePlan(
                index, view, places[a:b][kept[a:b]], places[a:b][moved[a:b]], notes[index.file.name]
            )
            for (index, view), (a, b) in zip(
                [files[n] for n in order], itertools.pairwise(bounds), strict=True
            )
        ]
        arrays = values[kept & values["ours"] & values["chunk"]]
        self._arrays = set(arrays[["origin", "step", "preview"]].tolist())

    def rename(self, tag: str) -> str:
        return self.renames.get(tag, tag)

    def _gather(self, reader: LogReader, runs: Sequence[str], asked: Selection) -> np.ndarray:
        """Every value of the runs once, however many copies of it they hold."""
        parts: list[np.ndarray] = []
        for run in runs:
            whole, current = reader.select(run), reader.select(run, current=True)
            places = whole.places(), asked.view(reader, run).places(), current.places()
            for index, *of_file in zip(whole.files, *places, strict=True):
                found = index.tables
                part = np.concatenate(
                    [self._columns(run, found, rows) for rows in (found.scalars, found.chunks)]
                )
                present, part["selected"], part["current"] = (
                    np.isin(part["place"], each) for each in of_file
                )
                part["file"] = len(parts)
                parts.append(part[present])
        return np.concatenate(parts)

    def _columns(self, run: str, found: tables.Tables, rows: np.ndarray) -> np.ndarray:
        part = np.zeros(len(rows), _VALUE)
        part["place"], part["ours"] = tables.places(rows), ~tables.is_foreign(rows)
        for name in ("step", "call", "clock"):
            part[name] = rows[name]
        lines, numbers = np.unique(rows["series"], return_inverse=True)
        tags = [found.series(line).tag for line in lines.tolist()]
        part["origin"] = _numbered(self._origins, [(run, tag) for tag in tags])[numbers]
        part["tag"] = _numbered(self._tags, map(self.rename, tags))[numbers]
        for number in np.unique(numbers[rows["slot"] < 0]).tolist():
            if tags[number] in self.renames:
                raise SummaryStoreError(
                    f"{tags[number]!r} cannot be renamed: its events have no tag of their own."
                )
        lines, numbers = np.unique(rows["context"], return_inverse=True)
        contexts = list(map(found.context, lines.tolist()))
        part["host"] = np.array([context.host for context in contexts])[numbers]
        # A preview of version 1 knows its job, but not its call.
        jobs = np.array([int(context.job, 16) for context in contexts], "u8")[numbers]
        is_old = np.array([context.count == UNCOUNTED for context in contexts], bool)[numbers]
        part["preview"] = np.where(is_old, jobs, rows["call"])
        part["chunk"] = rows is found.chunks
        return part

    def _thin(self, views: Sequence[View], at_most: int) -> dict[str, np.ndarray]:
        parts = collections.defaultdict(list)
        for view in views:
            for tag in {info.tag for info in view.infos}:
                parts[self.rename(tag)].append(view.narrow([tag]).steps())
        return {tag: spread(np.unique(np.concatenate(parts[tag])), at_most) for tag in parts}

    def _choose(
        self, tag: str, values: np.ndarray, kept: np.ndarray, latest: bool, sorts: bool
    ) -> np.ndarray:
        """Takes all the values of one new tag, in TensorBoard's order, and says which stay."""
        steps = values["step"]
        if self.steps is not None:
            kept &= np.isin(steps, self.steps.get(tag, ()))
        is_joined = len(np.unique(values["origin"][kept])) > 1
        if not is_joined and not (sorts and _is_out_of_order(values)):
            # An abandoned step stays only if what made TensorBoard hide it stays too.
            revived = kept & ~values["current"] & _is_hidden(values)
            revived[kept] &= ~_is_hidden(values[kept])
            self.abandoned += _count(values[revived])
            return kept & ~revived
        self.abandoned += _count(values[kept & ~values["current"]])
        kept &= values["current"]
        replaced = _is_replaced(values[kept])
        if latest:
            kept[kept] = ~replaced
        else:
            self.shared_steps += len(np.unique(steps[kept][replaced]))
        if (replaced.any() and not latest) or (np.diff(steps[kept]) < 0).any():
            self.sorted_tags.add(tag)
        return kept

    def _require_distinct(self, values: np.ndarray) -> None:
        """Refuses to give two values of one call the same tag: they would read as one."""
        if not self.renames:
            return
        old = [tag for _, tag in self._origins]
        keys = [values[name] for name in ("call", "step", "host", "tag")]
        origins = _numbered({}, old)[values["origin"]]
        other = grouping.matches(keys, keys)
        for at in np.flatnonzero(origins != origins[other])[:1]:
            first, second = sorted(old[values["origin"][each]] for each in (at, other[at]))
            raise SummaryStoreError(
                f"{first!r} and {second!r} would both be {self.rename(first)!r}, but one write "
                f"stored both at step {values['step'][at]}, and a write has one value for a tag. "
                "Leave one out with --exclude, or choose another name."
            )

    def keeps_array(self, run: str, tag: str, call: Call) -> bool:
        """Whether the array that a preview was made of stays."""
        number = int(call.job, 16) if call.count == UNCOUNTED else call.id
        return (self._origins.get((run, tag)), call.step, number) in self._arrays


def _notes_of_losses(views: Iterable[View]) -> Mapping[str, list[Note]]:
    notes = collections.defaultdict(list)
    for view in views:
        for summary in view.incomplete():
            fields = {"event": INCOMPLETE, "tag": summary.tag, "step": summary.step}
            notes[summary.source].append(Note(summary.wall_time, fields))
        ours = [index.file.name for index in view.files if index.stretches]
        for call in view.torn_calls():
            notes[ours[-1]].append(Note(0.0, {"event": TORN, "call": call}))
    return notes


def _numbered(numbers: dict[Any, int], keys: Iterable[object]) -> np.ndarray:
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], "i4")


def _summaries(values: np.ndarray) -> np.ndarray:
    """A row for each summary, however many chunks it has."""
    keys = values[["call", "step", "origin", "host"]].astype("u8,i8,i4,i4")
    return np.unique(keys)


def _count(values: np.ndarray) -> int:
    is_ours = values["ours"]
    return len(_summaries(values[is_ours])) + int(np.count_nonzero(~is_ours))


def _left_out(values: np.ndarray, kept: np.ndarray) -> dict[tuple[int, int], int]:
    gone = values[~kept]
    calls = _summaries(gone[np.isin(gone["call"], values["call"][kept])])[["f0", "f1"]]
    return collections.Counter(calls.tolist())


def _is_hidden(values: np.ndarray) -> np.ndarray:
    """Which of a tag's values have a current one after them, at the same step or an earlier one."""
    steps = np.where(values["current"], values["step"], np.iinfo(np.int64).max)
    return np.minimum.accumulate(steps[::-1])[::-1] <= values["step"]


def _is_out_of_order(values: np.ndarray) -> bool:
    """Whether the steps go back although no restart says so and none is written again."""
    steps = values["step"][values["current"]]
    distinct = steps[np.append(True, steps[1:] != steps[:-1])] if len(steps) else steps
    return bool((np.diff(distinct) < 0).any()) and len(np.unique(distinct)) == len(distinct)


def _is_replaced(values: np.ndarray) -> np.ndarray:
    """Which values are at a step that another of the joined tags wrote later."""
    order = np.lexsort((values["clock"], values["step"]))
    steps, origins = values["step"][order], values["origin"][order]
    replaced = np.zeros(len(values), bool)
    replaced[order] = origins != origins[np.searchsorted(steps, steps, side="right") - 1]
    return replaced
