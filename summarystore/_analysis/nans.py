"""Gathers what a run's log knows about its first NaN or Inf, for the `nans` command.

The reader finds that write and the growth before it. This adds the context that a person needs to
act on them. It reads stored statistics and scalars, and no array. The fields of these records are
the keys of the command's JSON.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping

from summarystore import _kinds, _read
from summarystore._read import Growth, Reader, Selection, Summary, TagInfo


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
class PassedOver:
    """The non-finite steps that one call of `write` did not keep, being beyond `max_nonfinite`."""

    tags: tuple[str, ...]
    count: int
    first_step: int
    last_step: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Where a run first held a NaN or Inf, and what led up to it.

    Attributes:
        step: The step at which it did, or None if it never did.
        first: The first such value in execution order; several, if their order is not known.
        abandoned: Whether a restart abandoned that step.
        written_with: The finite scalars of the same call, such as the index of a scanned layer.
        nonfinite_summaries: How many writes hold a NaN or Inf, including `first`.
    """

    run: str
    step: int | None
    first: list[NonfiniteValue]
    abandoned: bool
    growth: Growth | None
    written_with: dict[str, float]
    nonfinite_summaries: int
    passed_over: list[PassedOver]


def diagnose(reader: Reader, selection: Selection) -> list[Diagnosis]:
    """Return a diagnosis of each selected run.

    Raises:
        SummaryStoreError: A filter matches nothing.
    """
    found = []
    for run, rows in reader.log.select(selection).items():
        first = _read.first_nonfinite(rows)
        passed_over = _passed_over(rows.index.notes())
        found.append(
            Diagnosis(
                run=run,
                step=first[0].step if first else None,
                first=list(map(_describe, first)),
                abandoned=bool(first) and _read.is_abandoned(rows, first[0]),
                growth=_read.find_growth(rows),
                written_with=_written_with(reader, first[0]) if first else {},
                nonfinite_summaries=_count_nonfinite(_read.describe(rows)),
                passed_over=[p for p in passed_over if any(map(selection.has_tag, p.tags))],
            )
        )
    return found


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


def _passed_over(notes: Iterable[Mapping[str, object]]) -> list[PassedOver]:
    """Add up the writer's notes for each call of `write`. A malformed note is ignored."""
    # Sets, because every host of a job notes the same steps.
    by_call: dict[tuple[str, ...], set[PassedOver]] = {}
    for note in notes:
        match note:
            case {
                "event": "passed_over",
                "tags": list(names),
                "count": int(count),
                "first_step": int(first),
                "last_step": int(last),
            }:
                tags = tuple(map(str, names))
                noted = PassedOver(tags=tags, count=count, first_step=first, last_step=last)
                by_call.setdefault(tags, set()).add(noted)
    return [
        PassedOver(
            tags=tags,
            count=sum(each.count for each in noted),
            first_step=min(each.first_step for each in noted),
            last_step=max(each.last_step for each in noted),
        )
        for tags, noted in by_call.items()
    ]
