"""Finds where two logs differ: `ss.diff`, and the `diff` command.

Two runs are walked side by side, a few whole steps at a time, so that memory stays bounded however
long they are. The walk is over rows of statistics, of which every write has one. Those rows pair
the writes, and settle equal scalars in bulk. `gaps` then measures each pair that is left.
"""

import collections
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from summarystore import _read
from summarystore._analysis import gaps
from summarystore._analysis.gaps import Tolerance
from summarystore._errors import CorruptDataError
from summarystore._read import Columns, Loss, Patterns, Reader, RunIndex, Selection, Steps, Summary

_EXACT_IN_FLOAT64 = 2.0**53


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Difference:
    """A write that both logs have, with values that differ.

    Attributes:
        run: The run's name in the first log.
        tag: The write's tag.
        step: Its step.
        at: Its positions in the loops around it, such as its layer.
        count: How many elements differ; of statistics, how many measures.
        max_abs: The largest difference. It is infinite where there is no distance to measure, as
            between NaN and a number, two texts or two shapes.
        index: Where the largest difference first is. It is None unless elements were compared.
        detail: What differs, if that is not the array's elements.
    """

    run: str
    tag: str
    step: int
    at: tuple[int, ...]
    count: int
    max_abs: float
    index: tuple[int, ...] | None
    detail: str = ""


class Unmatched(NamedTuple):
    """A write that only one log has."""

    run: str
    tag: str
    step: int
    at: tuple[int, ...]


class Differences(list[Difference]):
    """The differences between two logs, run by run and in execution order.

    Attributes:
        only_a: The writes of the first log that the second lacks.
        only_b: The writes of the second log that the first lacks.
        compared: How many writes both have.
        losses: The damage in either log. What it took could not be compared.
    """

    def __init__(self) -> None:
        super().__init__()
        self.only_a: list[Unmatched] = []
        self.only_b: list[Unmatched] = []
        self.compared = 0
        self.losses: list[Loss] = []


def diff(
    a: str | os.PathLike[str] | Reader,
    b: str | os.PathLike[str] | Reader,
    *,
    tags: Patterns = None,
    steps: Steps = None,
    rtol: float = 0,
    atol: float = 0,
    runs: Patterns = None,
    kinds: Patterns = None,
    exclude: Patterns = None,
    latest: bool = False,
    current: bool = False,
    run_a: str | None = None,
    run_b: str | None = None,
    limit: int | None = None,
    live: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Differences:
    """List where two logs differ, in execution order, reading arrays a chunk at a time.

    Writes are matched by run, tag, step and `at`. Repeats pair in order of writing, as do a step's
    writes of a tag where one side has no `at`. Values are compared whatever their dtypes, and NaN
    equals NaN. Where a side kept only statistics, those are compared.

    Args:
        a: A path, a URL or an open `Reader`.
        b: The log to compare it with.
        tags: Compare only these tags: a name or a glob, or several.
        steps: Compare only these steps: a step, a range or a slice, or several.
        rtol: A value of `a` may be `atol + rtol * abs(b)` away, as in `numpy.isclose`.
        atol: See `rtol`.
        runs: Compare only these runs.
        kinds: Compare only these kinds.
        exclude: Leave out these tags.
        latest: Of a write that was repeated, compare only the last.
        current: Leave out what a restart abandoned.
        run_a: With `run_b`, compare this run of `a` with that run of `b`, whatever their names.
        run_b: See `run_a`.
        limit: Stop after this many differences.
        live: The logs are still being written, so an unfinished end is not damage.
        storage_options: Passed to fsspec.

    Returns:
        A list of `Difference`. Its attributes `only_a` and `only_b` list the writes that the other
        log lacks, `compared` counts those that both have, and `losses` lists any damage.

    Raises:
        SummaryStoreError: A log is not there, or a filter matches nothing in either.
        KeyError: `run_a` or `run_b` is not a run of its log.
        ValueError: A tolerance is negative, or only one of `run_a` and `run_b` is given.

    Example:
        ```python
        found = ss.diff("runs/float32", "runs/bfloat16", tags="act/*", rtol=0.05, limit=1)
        if found:
            print(found[0].tag, found[0].step, found[0].at, found[0].max_abs)
        ```
    """
    tolerance = Tolerance(rtol=rtol, atol=atol)
    selection = Selection(
        runs=runs,
        tags=tags,
        kinds=kinds,
        exclude=exclude,
        steps=steps,
        latest=latest,
        current=current,
    )
    pair = None if run_a is None or run_b is None else (run_a, run_b)
    if (run_a, run_b) != (None, None) and (not pair or runs is not None):
        raise ValueError("Pass run_a and run_b together, and then leave out runs.")
    if limit is not None and limit < 1:
        raise ValueError(f"limit is {limit}. Pass 1 or more, or None for every difference.")

    def opened(log: str | os.PathLike[str] | Reader) -> Reader:
        if isinstance(log, Reader):
            return log
        return _read.open_log(log, storage_options=storage_options, live=live)

    comparison, found = Comparison(opened(a), opened(b), selection, tolerance, pair), Differences()
    differences = comparison.differences(only_a=found.only_a.append, only_b=found.only_b.append)
    found.extend(itertools.islice(differences, limit))
    found.compared, found.losses = comparison.compared, comparison.damage()
    return found


class Comparison:
    """One walk through two logs. It keeps no results, so that the command can sum them up.

    Runs are matched by name, unless `pair` names one run of each log.

    Attributes:
        compared: How many writes that both logs have were compared so far.

    Raises:
        SummaryStoreError: A filter matches nothing in either log.
    """

    def __init__(
        self,
        a: Reader,
        b: Reader,
        selection: Selection,
        tolerance: Tolerance,
        pair: tuple[str, str] | None = None,
    ) -> None:
        self.compared = 0
        self._readers, self._selection, self._tolerance = (a, b), selection, tolerance
        self._unreadable: list[Loss] = []
        if pair:
            for reader, run in zip(self._readers, pair, strict=True):
                reader.tags(run)  # This raises the reader's own error for a run that is not there.
            self._names = [pair]
        else:
            names = sorted({*a.runs(), *b.runs()})
            _read.require_matches("run", selection.runs, names)
            self._names = [(run, run) for run in names if selection.has_run(run)]
        self._runs = [(a.log.runs.get(in_a), b.log.runs.get(in_b)) for in_a, in_b in self._names]
        indexes = [index for runs in self._runs for index in runs if index is not None]
        _read.check_selection(selection, indexes)

    def differences(
        self, *, only_a: Callable[[Unmatched], None], only_b: Callable[[Unmatched], None]
    ) -> Iterator[Difference]:
        """Yield the differences in execution order, and report each write that has no partner."""
        for (name_a, name_b), (run_a, run_b) in zip(self._names, self._runs, strict=True):
            (blocks_a, summaries_a), (blocks_b, summaries_b) = self._side(run_a), self._side(run_b)
            for a, b in _same_steps(blocks_a, blocks_b):
                in_a, in_b = _pair(a, b)
                for write in _unpaired(name_a, a, in_a):
                    only_a(write)
                for write in _unpaired(name_b, b, in_b):
                    only_b(write)
                if len(in_a):
                    a, b = _take(a, in_a), _take(b, in_b)
                    yield from self._compare(name_a, a, b, summaries_a, summaries_b)

    def damage(self) -> list[Loss]:
        """Return the damage that is known in the selected parts, each saying which log it is in."""
        found, in_any_run = [], dataclasses.replace(self._selection, runs=None)
        for side, reader in enumerate(self._readers):
            runs = {pair[side] for pair in self._names}
            found += [
                dataclasses.replace(loss, reason=f"{loss.reason} (in {'AB'[side]})")
                for loss in in_any_run.relevant(reader.losses)
                if loss.run in runs
            ]
        known = {(loss.run, loss.tag, loss.step) for loss in found}
        found += [loss for loss in self._unreadable if (loss.run, loss.tag, loss.step) not in known]
        return list(dict.fromkeys(found))

    def _side(self, run: RunIndex | None) -> tuple[Iterator[Columns], Sequence[Summary]]:
        """Return a run's rows of statistics in blocks, and the summaries that they point to."""
        if run is None:
            return iter(()), ()
        rows = self._selection.rows(run)
        return _numbered(_read.statistics_blocks(rows)), _read.list_summaries(rows)

    def _compare(
        self,
        run: str,
        a: Columns,
        b: Columns,
        summaries_a: Sequence[Summary],
        summaries_b: Sequence[Summary],
    ) -> Iterator[Difference]:
        """Compare each row of `a` with the same row of `b`."""
        distances = gaps.statistics_distances(a, b, self._tolerance)
        has_arrays = ~a["alone"] & ~b["alone"]
        # A scalar's minimum is its value, so equal scalars need no reading.
        is_same_number = a["scalar"] & b["scalar"] & (a["min"] == b["min"])
        is_same_number &= abs(a["min"]) < _EXACT_IN_FLOAT64
        suspects = np.flatnonzero(np.where(has_arrays, ~is_same_number, distances.any(axis=1)))
        before = self.compared
        writes_a, writes_b = _writes(_take(a, suspects)), _writes(_take(b, suspects))
        for row, (step, tag, at), (_, _, other_at) in zip(
            suspects.tolist(), writes_a, writes_b, strict=True
        ):
            self.compared = before + row + 1
            gap, needs_statistics = None, not has_arrays[row]
            if has_arrays[row]:
                first, second = summaries_a[a["summary"][row]], summaries_b[b["summary"][row]]
                try:
                    gap = gaps.between_summaries(first, second, self._tolerance)
                except CorruptDataError as error:
                    self._unreadable.append(error.loss or _damage(run, tag, step, error))
                    continue
                # Equal histograms can come from data with other bounds, or with NaNs.
                needs_statistics = gap is None and first.source_shape is not None
            if needs_statistics:
                gap = gaps.between_statistics(distances[row])
            if gap:
                yield Difference(run=run, tag=tag, step=step, at=at or other_at, **vars(gap))
        self.compared = before + len(distances)


def _damage(run: str, tag: str, step: int, error: CorruptDataError) -> Loss:
    return Loss(run=run, file=None, start=None, end=None, reason=str(error), tag=tag, step=step)


def _numbered(blocks: Iterator[Columns]) -> Iterator[Columns]:
    """Add the column "summary": for a write that kept its array, which of the summaries it is."""
    done = 0
    for block in blocks:
        if len(block["step"]):
            counts = done + np.cumsum(~block["alone"])
            done = int(counts[-1])
            yield {**block, "summary": counts - 1}


def _same_steps(
    blocks_a: Iterator[Columns], blocks_b: Iterator[Columns]
) -> Iterator[tuple[Columns, Columns]]:
    """Cut two streams of blocks at the same steps. A side that has ended has no columns."""

    def split(rows: Columns, last_step: int) -> tuple[Columns, Columns]:
        end = int(np.searchsorted(rows["step"], last_step, side="right"))
        rest = _take(rows, slice(end, None)) if end < len(rows["step"]) else {}
        return _take(rows, slice(end)), rest

    a, b = next(blocks_a, {}), next(blocks_b, {})
    while a or b:
        if a and b:
            last_step = min(a["step"][-1], b["step"][-1])
            (head_a, a), (head_b, b) = split(a, last_step), split(b, last_step)
        else:
            head_a, head_b, a, b = a, b, {}, {}
        yield head_a, head_b
        a, b = a or next(blocks_a, {}), b or next(blocks_b, {})


def _pair(a: Columns, b: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of the rows that belong together, in the order that `a` computed them."""
    if not (a and b):
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    if all(np.array_equal(a[name], b[name]) for name in ("step", "at", "tag")):
        # Two runs of one program, which is the usual case, need no Python for each write.
        in_a = in_b = np.arange(len(a["step"]))
    else:
        in_a, in_b = np.array(list(_pair_by_key(a, b)), np.intp).reshape(-1, 2).T
    order = np.lexsort((in_a, *a["order"][in_a].T[::-1], a["step"][in_a]))
    return in_a[order], in_b[order]


def _pair_by_key(a: Columns, b: Columns) -> Iterator[tuple[int, int]]:
    writes_a, writes_b = _writes(a), _writes(b)
    # Where only one side says which layer a write is of, the order of writing has to say it.
    layered = {(step, tag) for step, tag, at in writes_a if at}
    layered &= {(step, tag) for step, tag, at in writes_b if at}
    waiting = collections.defaultdict(list)
    for number, (step, tag, at) in reversed(list(enumerate(writes_b))):
        waiting[step, tag, at if (step, tag) in layered else ()].append(number)
    for number, (step, tag, at) in enumerate(writes_a):
        if partners := waiting.get((step, tag, at if (step, tag) in layered else ())):
            yield number, partners.pop()


def _unpaired(run: str, rows: Columns, paired: np.ndarray) -> Iterator[Unmatched]:
    if rows:
        rest = np.delete(np.arange(len(rows["step"])), paired)
        for step, tag, at in _writes(_take(rows, rest)):
            yield Unmatched(run=run, tag=tag, step=step, at=at)


def _writes(rows: Columns) -> list[tuple[int, str, tuple[int, ...]]]:
    """Return each row's step, tag and `at`, without the -1 that pads the column "at"."""
    padded = list(map(tuple, rows["at"].tolist()))
    plain = {at: tuple(itertools.dropwhile((-1).__eq__, at[::-1]))[::-1] for at in set(padded)}
    ats = map(plain.__getitem__, padded)
    return list(zip(rows["step"].tolist(), rows["tag"].tolist(), ats, strict=True))


def _take(rows: Columns, chosen: np.ndarray | slice) -> Columns:
    return {name: column[chosen] for name, column in rows.items()}
