"""Gathers what a run's log knows about its NaNs and Infs, for the `nans` command.

The reader finds the one that matters, and the growth before it. This adds the context that a person
needs to act on them. It reads stored statistics and scalars, and no array. The fields of these
records are the keys of the command's JSON.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable

from summarystore import _kinds
from summarystore._read import nonfinite
from summarystore._read.contents import TagInfo, describe, is_abandoned
from summarystore._read.findings import Growth, find_growth
from summarystore._read.nonfinite import BadSteps
from summarystore._read.reader import Reader
from summarystore._read.rows import SelectedRows
from summarystore._read.selection import Selection
from summarystore._read.summary import Summary


@dataclasses.dataclass(frozen=True, kw_only=True)
class NonfiniteValue:
    """A written value that holds a NaN or Inf.

    Attributes:
        index: The first such element, if the log has that.
        name: The name of the item that holds this element, if it has one.
    """

    tag: str
    at: tuple[int, ...]
    kind: str
    dtype: str
    shape: tuple[int, ...]
    index: tuple[int, ...] | None
    name: str | None
    nan_count: int
    inf_count: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class AbandonedValue:
    """Where a job that was later restarted first held a NaN or Inf."""

    step: int
    tag: str
    at: tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """The first NaN or Inf that a run did not recover from, or else its first of all.

    Attributes:
        step: Its step, or None if the run has none.
        first: The first such value in execution order; several, if their order is not known.
        end: The step by which the run had recovered from it, or None.
        abandoned: Whether a restart abandoned that step.
        written_with: The finite scalars of the same call, such as the index of a scanned layer.
        nonfinite_summaries: How many writes hold a NaN or Inf from that step on, with `first`.
        passing: The other ones that the run recovered from.
        throughout: The other tags that hold one at every step.
        before_restarts: Those of the jobs whose steps were left out.
    """

    run: str
    step: int | None
    first: list[NonfiniteValue]
    end: int | None
    abandoned: bool
    growth: Growth | None
    written_with: dict[str, float]
    nonfinite_summaries: int
    passing: BadSteps | None
    throughout: tuple[str, ...]
    passed_over: list[BadSteps]
    before_restarts: list[AbandonedValue]


def diagnose(reader: Reader, selection: Selection) -> list[Diagnosis]:
    """Return a diagnosis of each selected run.

    Raises:
        SummaryStoreError: A filter matches nothing.
    """
    return [_diagnose_run(reader, rows) for rows in reader.log.select(selection).values()]


def _diagnose_run(reader: Reader, selected: SelectedRows) -> Diagnosis:
    rows, found = nonfinite.leading(selected)
    failure = found.failure
    first = failure.first if failure else []
    since = rows.narrow(steps=slice(failure.step, None)) if failure else None
    left_out = nonfinite.abandoned_failures(selected) if selected.selection.current else []
    return Diagnosis(
        run=rows.run,
        step=failure.step if failure else None,
        first=list(map(_describe, first)),
        end=failure.end if failure else None,
        abandoned=bool(first) and is_abandoned(rows, first[0]),
        growth=find_growth(rows, failure) if failure else None,
        written_with=_written_with(reader, first[0]) if first else {},
        nonfinite_summaries=_count_nonfinite(describe(since)) if since else 0,
        passing=found.passing,
        throughout=found.throughout,
        passed_over=nonfinite.passed_over(selected),
        before_restarts=[
            AbandonedValue(step=value.step, tag=value.tag, at=value.at)
            for _, each in left_out
            for value in (each.failure.first[:1] if each.failure else ())
        ],
    )


def _describe(summary: Summary) -> NonfiniteValue:
    stats = summary.stats
    assert stats is not None  # It was found by its statistics.
    index = stats.first_nonfinite
    item = index[0] if summary.batch and index else 0
    shape, dtype = summary.shape, summary.dtype.name
    if summary.source_shape is not None:  # A histogram's statistics are those of its data.
        shape = (*shape[: summary.batch], *summary.source_shape)
        dtype = str(summary.source_dtype)
    return NonfiniteValue(
        tag=summary.tag,
        at=summary.at,
        kind=summary.kind,
        dtype=dtype,
        shape=shape,
        index=index,
        name=summary.names[item] if summary.names else None,
        nan_count=stats.nan_count,
        inf_count=stats.inf_count,
    )


def _written_with(reader: Reader, culprit: Summary) -> dict[str, float]:
    if not culprit.order:  # Another writer's values have no order, and no calls that mean much.
        return {}
    scalars = reader.summaries(culprit.run, steps=culprit.step, kind=_kinds.SCALAR)
    same_call = (s for s in scalars if s.call == culprit.call)
    values = {s.tag: s.read().item() for s in same_call if s.complete and s.dtype.itemsize <= 8}
    return {tag: value for tag, value in values.items() if math.isfinite(value)}


def _count_nonfinite(infos: Iterable[TagInfo]) -> int:
    """Count the non-finite writes. One that stored both an array and its statistics counts once."""
    rows: Counter[str] = Counter()
    arrays: Counter[str] = Counter()
    for info in infos:
        (rows if info.kind == _kinds.STATISTICS else arrays)[info.tag] += info.nonfinite
    return (rows | arrays).total()
