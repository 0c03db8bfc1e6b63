"""Chooses among a tag's items, for `names`, `where`, `sort`, `top` and `one_per_name`.

`Selection` does the matching and the ranking. This module adds what only an extraction needs: which
tags the options apply to, which item of a name is the newest intact one, which other items bear on
the paths of the chosen ones, and which damage a later job has made good.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import numpy as np

from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._extract import names
from summarystore._read.contents import describe, incomplete_summaries
from summarystore._read.items import Items
from summarystore._read.losses import TORN, Loss
from summarystore._read.patterns import require_matches
from summarystore._read.reader import Reader
from summarystore._read.rows import select
from summarystore._read.selection import Selection
from summarystore._read.statistics import list_summaries
from summarystore._read.summary import body_of
from summarystore._read.where import composed, named

_INTACT, _LACKS_A_PART, _LOST = range(3)
_OWN_COLUMNS = "name", "step", "item"

Fate = Literal["lost", "unconfirmed", "written again"]
"""What became of the items that a piece of damage took."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ItemChoice:
    """The items to extract of one run's tag.

    Attributes:
        items: The tag's items at the selected steps.
        rows: Which of `items` are chosen, in the order to list them in.
        wanted: The same, as positions within each summary, by the summary's entry in the run.
        competing: Likewise those, and the others that must be given a path first so that the
            chosen ones get the same path as in a full extraction.
    """

    items: Items
    rows: np.ndarray
    wanted: dict[int, list[int]]
    competing: dict[int, list[int]]


def chooses_items(selection: Selection) -> bool:
    """Tell whether any of `names`, `search`, `where`, `sort` and `top` is set."""
    given = selection.names, selection.search, selection.sort, selection.top
    return bool(selection.where) or any(each is not None for each in given)


def check_names_and_fields(selection: Selection, tags: Collection[Items]) -> None:
    """Raise SummaryStoreError, saying what exists, for a name or a field that no tag has."""
    for pattern in selection.names or ():
        if not any(named([pattern], items.names).any() for items in tags):
            examples = {name for items in tags for name in items.names[:10_000] if name}
            require_matches("name", [pattern], examples)
    if not (needed := _needed_fields(selection)) or any(needed <= _fields(items) for items in tags):
        return
    existing = set[str]().union(*map(_fields, tags))
    if unknown := needed - existing:
        fields = ", ".join(map(repr, [*sorted(existing), *_OWN_COLUMNS]))
        raise SummaryStoreError(f"There is no field {min(unknown)!r}. The fields are {fields}.")
    raise SummaryStoreError(
        f"No one tag has all of the fields {', '.join(map(repr, sorted(needed)))}. "
        "Extract their tags one at a time."
    )


def applies_to(selection: Selection, items: Items) -> bool:
    """Tell whether a tag has what the selection, or else `one_per_name`, judges items by."""
    if (needed := _needed_fields(selection)) and not needed <= _fields(items):
        return False
    if selection.names is not None:
        return bool(named(selection.names, items.names).any())
    return chooses_items(selection) or any(name is not None for name in items.names)


def _needed_fields(selection: Selection) -> set[str]:
    used = [*(condition.field for condition in selection.where), *filter(None, [selection.sort])]
    return set(map(composed, used)).difference(_OWN_COLUMNS)


def _fields(items: Items) -> set[str]:
    return set(map(composed, items.table())).difference(_OWN_COLUMNS)


def choose(
    selection: Selection, items: Items, at_all_steps: Items, newest_of: Sequence[str] | None
) -> ItemChoice:
    """Choose among a tag's items, reading none of their data unless it is damaged.

    Args:
        items: Those at the selected steps.
        at_all_steps: Those and the rest, which compete for the same paths.
        newest_of: For `one_per_name` the run's jobs, oldest first, and otherwise None.
    """
    flaws = _flaws(items)
    candidates = np.flatnonzero(flaws < _LOST)
    if newest_of is None:
        pool, competing = at_all_steps, np.arange(len(at_all_steps))
    else:
        # An older item takes no path, so that the newest of its name gets the plain one.
        candidates = _newest_of_each_name(items, candidates, flaws, newest_of)
        pool, competing = items, candidates
    rows = selection.choose_items(items.table(), candidates)
    if len(rows) < len(competing):
        competing = _clashing(pool, competing, {_clash_key(items, row) for row in rows.tolist()})
    return ItemChoice(
        items=items, rows=rows, wanted=_by_entry(items, rows), competing=_by_entry(pool, competing)
    )


def _flaws(items: Items) -> np.ndarray:
    """Grade each item. Only those of a damaged call need a closer look."""
    flaws = np.full(len(items), _INTACT, np.int8)
    for row in np.flatnonzero(~items.intact).tolist():
        summary, item = items.locate(row)
        if not summary.complete and not body_of(summary).spans(item):
            flaws[row] = _LOST
            continue
        try:
            for array in summary.arrays:
                summary.arrays.read(array, item if summary.batch else ...)
        except CorruptDataError:
            flaws[row] = _LACKS_A_PART
    return flaws


def _newest_of_each_name(
    items: Items, rows: np.ndarray, flaws: np.ndarray, jobs: Sequence[str]
) -> np.ndarray:
    """Keep the best of each name: an intact one, then the last job's, then the last step's.

    The job goes before the step because a restarted job may count its steps from 0 again. A name
    that one job wrote at several `at` of one step has layers, and the best of each layer is kept.
    Any other `at` only says in which batch of a loop the item happened to be.
    """
    writes = [(summary.job, summary.step, summary.at) for summary in items.summaries]
    ranks = {job: rank for rank, job in enumerate(jobs)}
    job_ranks = np.array([ranks.get(job, -1) for job, _, _ in writes], np.int64)
    numbers = items.numbers.tolist()

    first_at: dict[tuple[str | None, str, int], tuple[int, ...]] = {}
    layered = set()
    for name, number in zip(items.names, numbers, strict=True):
        job, step, at = writes[number]
        if at and first_at.setdefault((name, job, step), at) != at:
            layered.add(name)

    best: dict[object, int] = {}
    for row in rows[np.lexsort((job_ranks[items.numbers[rows]], -flaws[rows]))].tolist():
        name, (_, _, at) = items.names[row], writes[numbers[row]]
        best[row if name is None else (name, at if name in layered else ())] = row
    return np.sort(np.fromiter(best.values(), np.int64, len(best)))


def _clashing(items: Items, rows: np.ndarray, chosen_keys: set[str]) -> np.ndarray:
    """Keep the rows that could take a chosen item's path, and the first in each folder.

    Of a million items these are few, and naming only them is what makes `top=20` quick.
    """
    folders, found = set(), []
    for row in rows.tolist():
        folder = (items.names[row] or "").rpartition("/")[:2]
        if folder not in folders or _clash_key(items, row) in chosen_keys:
            folders.add(folder)
            found.append(row)
    return np.array(found, np.int64)


def _clash_key(items: Items, row: int) -> str:
    if (name := items.names[row]) is None:
        summary, item = items.locate(row)
        name = names.numbered_stem(summary.step, summary.at, item if summary.batch else None)
    return names.clash_key(name)


def item_keys(items: Items, rows: np.ndarray | None = None) -> list[tuple[int, int]]:
    """Return, for these items or for all, the summary's entry and the item's position there."""
    rows = np.arange(len(items)) if rows is None else rows
    entries, positions = items.entries[items.numbers[rows]], items.positions[rows]
    return list(zip(entries.tolist(), positions.tolist(), strict=True))


def _by_entry(items: Items, rows: np.ndarray) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for entry, position in item_keys(items, np.sort(rows)):
        found.setdefault(entry, []).append(position)
    return found


def fates(reader: Reader, losses: Iterable[Loss]) -> dict[Fate, list[Loss]]:
    """Sort damage by whether later jobs wrote its items again, which `one_per_name` then takes.

    A lost item has lost its name too. If a later job wrote the rest of its call again and enough
    other names besides, as one that goes by `Reader.done` does, the item is probably among them.
    But a job with other inputs looks the same, so that is "unconfirmed".
    """
    history, runs = functools.cache(functools.partial(_JobHistory, reader)), set(reader.runs())
    found: dict[Fate, list[Loss]] = collections.defaultdict(list)
    for loss in losses:
        found[history(loss.run).fate(loss) if loss.run in runs else "lost"].append(loss)
    return found


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TornBatch:
    """A named tag's part of a call that is not intact. A lost item's name is None."""

    tag: str
    job: str
    names: list[str | None]


class _JobHistory:
    """Knows which job of a run wrote which names. A job's rank is its place in order of time."""

    def __init__(self, reader: Reader, run: str) -> None:
        self._rows = select(reader.log.runs[run])
        self._ranks = {job: rank for rank, job in enumerate(reader.status(run).jobs)}
        self._incomplete = {(each.tag, each.step) for each in incomplete_summaries(self._rows)}

        self._files = self._rows.index.files
        self._file_numbers = {index.file.name: number for number, index in enumerate(self._files)}
        self._file_jobs: list[str | None] = []
        self._file_ranks: list[int] = []  # A file that stored nothing has the rank before it.
        rank = -1
        for index in self._files:
            rows = next((rows for rows in index.tables.rows if len(rows)), None)
            job = None if rows is None else index.tables.context(rows["context"].item(0)).job
            rank = self._ranks.get(job, len(self._ranks)) if job else rank
            self._file_jobs.append(job)
            self._file_ranks.append(rank)

        self._torn_at_step: dict[int | None, list[_TornBatch]] = collections.defaultdict(list)
        self._last_ranks: dict[str, dict[str, int]] = {}  # By tag and name, of intact items.
        for tag in dict.fromkeys(info.tag for info in describe(self._rows.arrays())):
            self._learn_names(tag)
        self._names_after = functools.cache(self._count_names_after)

    def _learn_names(self, tag: str) -> None:
        items = Items(self._rows.narrow([tag]).arrays())
        if all(name is None for name in items.names):
            return
        last = self._last_ranks[tag] = {}
        bounds = items.numbers.searchsorted(np.arange(len(items.summaries) + 1)).tolist()
        for summary, first, end in zip(items.summaries, bounds, bounds[1:], strict=False):
            batch, rank = items.names[first:end], self._ranks.get(summary.job, -1)
            if items.intact[first:end].all():
                last.update((n, max(rank, last.get(n, -1))) for n in batch if n is not None)
            else:
                torn = _TornBatch(tag=tag, job=summary.job, names=batch)
                self._torn_at_step[summary.step].append(torn)

    def fate(self, loss: Loss) -> Fate:
        """Tell whether later jobs have written again all that this damage took."""
        if loss.file not in self._file_numbers:
            return "lost"
        number = self._file_numbers[loss.file]
        file, job, rank = self._files[number], self._file_jobs[number], self._file_ranks[number]
        if batches := [batch for batch in self._torn_at_step[loss.step] if batch.job == job]:
            if not all(self._was_written_again(batch, rank) for batch in batches):
                return "lost"
            has_names = all(None not in batch.names for batch in batches)
            is_known = has_names and any(batch.tag == loss.tag for batch in batches)
            return "written again" if is_known else "unconfirmed"
        if loss.tag in self._last_ranks:
            if self._names_after(loss.tag, rank):
                return "unconfirmed"
        elif loss.tag is not None and loss.step is not None:
            # For a tag without names, the step stands in for one.
            found = list_summaries(self._rows.narrow([loss.tag], [loss.step]))
            if any(each.complete and self._ranks.get(each.job, -1) > rank for each in found):
                return "written again"
        # What is left may be the end of a killed job, of which too little is known to check it.
        # It is enough that a later writer finished, though it may have found nothing left to do.
        is_end = loss == file.cut_off or loss.reason == TORN
        if not is_end or (loss.tag, loss.step) in self._incomplete or not self._last_ranks:
            return "lost"
        own = {stretch.writer for stretch in file.stretches}
        later = (stretch for index in self._files[number + 1 :] for stretch in index.stretches)
        has_successor = any(stretch.closed and stretch.writer not in own for stretch in later)
        return "unconfirmed" if has_successor else "lost"

    def _was_written_again(self, batch: _TornBatch, rank: int) -> bool:
        known = {name for name in batch.names if name is not None}
        if any(self._last_ranks[batch.tag].get(name, -1) <= rank for name in known):
            return False
        return self._names_after(batch.tag, rank) >= len(known) + batch.names.count(None)

    def _count_names_after(self, tag: str, rank: int) -> int:
        return sum(last > rank for last in self._last_ranks[tag].values())
