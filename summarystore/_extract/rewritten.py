"""Tells which losses were written again later, and so are none to one who wants each name once.

A lost item has lost its name too. What shows that it was done again is that a later job wrote the
rest of its call again, as one that goes by `Reader.done` does, and enough other names besides.
"""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from summarystore._read import LogReader, Loss
from summarystore._read.loss import TORN


def without(reader: LogReader, losses: Iterable[Loss]) -> Iterator[Loss]:
    history = functools.cache(functools.partial(_History, reader))
    runs = set(reader.runs())
    return (x for x in losses if x.run not in runs or not history(x.run).has_made_good(x))


class _TornBatch(NamedTuple):
    """A named tag's part of a call that is not intact. A lost item's name is None."""

    tag: str
    job: str
    names: list[str | None]


class _History:
    """Which job wrote which names of a run."""

    def __init__(self, reader: LogReader, run: str) -> None:
        self._view = view = reader.select(run)
        self._ranks = {job: rank for rank, job in enumerate(reader.status(run).jobs)}
        self._files = {index.file.name: index for index in view.files}
        self._file_numbers = {name: number for number, name in enumerate(self._files)}
        self._incomplete = {(s.tag, s.step) for s in view.incomplete()}
        self._torn: dict[int, list[_TornBatch]] = collections.defaultdict(list)
        self._last_ranks: dict[str, dict[str, int]] = {}  # By tag and name.
        self._job_of_file: dict[str, str] = {}
        for index in view.files:
            rows = next((rows for rows in index.tables.rows if len(rows)), None)
            if rows is not None:
                self._job_of_file[index.file.name] = index.tables.context(
                    rows["context"].item(0)
                ).job
        for tag in dict.fromkeys(info.tag for info in view.array_infos):
            self._learn(tag)
        self._later_names = functools.cache(self._count_later_names)

    def _learn(self, tag: str) -> None:
        items = self._view.of_tag(tag).items()
        if not any(name is not None for name in items.names):
            return
        last = self._last_ranks[tag] = {}
        bounds = items.numbers.searchsorted(np.arange(len(items.summaries) + 1)).tolist()
        for summary, first, end in zip(items.summaries, bounds, bounds[1:], strict=False):
            names, rank = items.names[first:end], self._ranks.get(summary.job, -1)
            if items.intact[first:end].all():
                last.update((n, max(rank, last.get(n, -1))) for n in names if n is not None)
            else:
                self._torn[summary.step].append(_TornBatch(tag, summary.job, names))

    def has_made_good(self, loss: Loss) -> bool:
        if loss.file not in self._files:
            return False
        job, rank = self._job_of_file.get(loss.file), self._rank_at(loss.file)
        at_step = [] if loss.step is None else self._torn.get(loss.step, [])
        if batches := [batch for batch in at_step if batch.job == job]:
            return all(self._is_rewritten(batch, rank) for batch in batches)
        if self._has_later_copy(loss, rank):
            return True
        if loss.tag in self._last_ranks and self._later_names(loss.tag, rank):
            return True
        # What is left is the end of a killed job, of which too little is known to check it.
        is_end = loss == self._files[loss.file].cut_off or loss.reason == TORN
        is_known = (loss.tag, loss.step) in self._incomplete
        return is_end and not is_known and bool(self._last_ranks) and self._is_followed(loss.file)

    def _rank_at(self, file: str) -> int:
        """Returns the rank of the file's job, or if it stored nothing, of the job before it."""
        earlier = list(self._files)[: self._file_numbers[file] + 1]
        job = next(filter(None, map(self._job_of_file.get, reversed(earlier))), None)
        return -1 if job is None else self._ranks.get(job, len(self._ranks))

    def _is_rewritten(self, batch: _TornBatch, rank: int) -> bool:
        last = self._last_ranks[batch.tag]
        known = {name for name in batch.names if name is not None}
        if any(last.get(name, -1) <= rank for name in known):
            return False
        return self._later_names(batch.tag, rank) >= len(known) + batch.names.count(None)

    def _count_later_names(self, tag: str, rank: int) -> int:
        return sum(last > rank for last in self._last_ranks[tag].values())

    def _has_later_copy(self, loss: Loss, rank: int) -> bool:
        """For a tag without names, the step stands in for one."""
        if loss.tag is None or loss.step is None or loss.tag in self._last_ranks:
            return False
        found = self._view.narrow(loss.tag, [loss.step]).summaries()
        return any(s.complete and self._ranks.get(s.job, -1) > rank for s in found)

    def _is_followed(self, file: str) -> bool:
        """Whether a later writer finished. It may have found nothing left to do."""
        later = self._view.files[self._file_numbers[file] + 1 :]
        own = {stretch.writer for stretch in self._files[file].stretches}
        return any(s.closed and s.writer not in own for index in later for s in index.stretches)
