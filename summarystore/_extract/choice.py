"""What a filter comes to for one tag: the items to extract, and those that bear on their paths."""

import collections
from collections.abc import Sequence

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._extract import naming
from summarystore._extract.item_filter import ItemFilter
from summarystore._extract.planned import entries_of
from summarystore._read import body_of
from summarystore._read.sequences import Items


class Choice:
    """Chooses among `items`. `all_steps` has those too, and `jobs` are the run's, oldest first.

    Attributes:
        rows: The chosen items, in the order to list them in.
        chosen: Their positions, by their summary's entry.
        rivals: Likewise those and the others that need a path for these to get their usual one.
        passed_over: The entries that have no such item.
    """

    def __init__(
        self, item_filter: ItemFilter, items: Items, all_steps: Items, jobs: Sequence[str]
    ) -> None:
        self.items = items
        flaws = _flaws(items)
        candidates = np.flatnonzero(flaws < _LOST)
        if item_filter.one_per_name:
            candidates = _newest_of_each_name(items, candidates, flaws, jobs)
        self.rows = item_filter.rows(items, candidates)
        self.chosen = _by_entry(items, self.rows)
        # Those that lose to a newer item of their name take no path, so that it gets the plain one.
        pool = items if item_filter.one_per_name else all_steps
        rivals = candidates if item_filter.one_per_name else np.arange(len(pool))
        if len(self.rows) < len(rivals):
            rivals = _contesting(pool, rivals, {_contest(items, row) for row in self.rows.tolist()})
        self.rivals = _by_entry(pool, rivals)
        self.passed_over = np.setdiff1d(
            entries_of(all_steps.summaries), np.fromiter(self.rivals, np.int64)
        )


_INTACT, _LACKS_A_PART, _LOST = range(3)


def _flaws(items: Items) -> np.ndarray:
    flaws = np.full(len(items), _INTACT, np.int8)
    for row in np.flatnonzero(~items.intact).tolist():
        summary, item = items.locate(row)
        body = body_of(summary)
        if not summary.complete and not body.spans(item):
            flaws[row] = _LOST
            continue
        try:
            for member in body.members:
                summary.arrays.read(member, item if summary.batch else ...)
        except CorruptDataError:
            flaws[row] = _LACKS_A_PART
    return flaws


def _newest_of_each_name(
    items: Items, rows: np.ndarray, flaws: np.ndarray, jobs: Sequence[str]
) -> np.ndarray:
    """A restarted job may count its steps from 0 again, so the job goes before the step."""
    ranks = {job: rank for rank, job in enumerate(jobs)}
    job_ranks = np.array([ranks.get(summary.job, -1) for summary in items.summaries], np.int64)
    worst_first = rows[np.lexsort((job_ranks[items.numbers[rows]], -flaws[rows]))].tolist()
    names = items.names
    best = {row if names[row] is None else names[row]: row for row in worst_first}
    return np.sort(np.fromiter(best.values(), np.int64, len(best)))


def _contesting(items: Items, rows: np.ndarray, contests: set[str]) -> np.ndarray:
    """Of a million items, few could take the path of a chosen one, or of one of its folders."""
    names, folders, found = items.names, set(), []
    for row in rows.tolist():
        folder = (names[row] or "").rpartition("/")[:2]
        if folder not in folders or _contest(items, row) in contests:
            folders.add(folder)
            found.append(row)
    return np.array(found, np.int64)


def _contest(items: Items, row: int) -> str:
    name = items.names[row]
    if name is not None:
        return naming.contest(name)
    summary, item = items.locate(row)
    position = item if summary.batch else None
    return naming.contest(naming.numbered_stem(summary.step, summary.at, position))


def _by_entry(items: Items, rows: np.ndarray) -> dict[int, list[int]]:
    rows = np.sort(rows)
    entries = entries_of(items.summaries)[items.numbers[rows]]
    positions = collections.defaultdict(list)
    for entry, item in zip(entries.tolist(), items.positions[rows].tolist(), strict=True):
        positions[entry].append(item)
    return dict(positions)
