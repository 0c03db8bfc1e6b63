"""Answers questions about a selection as a whole: its tags, its steps, its first NaN or Inf.

Each answer joins what the entries say with what the rows of statistics say. None reads an array.
"""

import collections
import contextlib
import dataclasses
import math

import numpy as np

from summarystore import _kinds
from summarystore._errors import SummaryStoreError
from summarystore._format import codecs, dtypes
from summarystore._format.tables import FOREIGN
from summarystore._read import blocks, grouping
from summarystore._read.grouping import LAST_STEP, Columns
from summarystore._read.rows import SelectedRows, select
from summarystore._read.run_index import RunIndex
from summarystore._read.selection import Selection
from summarystore._read.statistics import list_summaries
from summarystore._read.summary import Summaries, Summary, summary_at

# How each column of tallies adds up, and what it starts from.
_TOTALS = {
    "count": (np.add, 0),
    "first_step": (np.minimum, LAST_STEP),
    "last_step": (np.maximum, ~LAST_STEP),
    "repeated": (np.add, 0),
    "nonfinite": (np.add, 0),
    "size": (np.add, 0.0),
    "at_ndim": (np.maximum, 0),
    "ignores_inf": (np.maximum, 0),
}


@dataclasses.dataclass(frozen=True)
class TagInfo:
    """Describes the summaries of one kind under one tag.

    Attributes:
        run: The name of the run.
        tag: The tag.
        kind: The kind, which is "statistics" for what `stats_every` recorded.
        count: How many summaries there are.
        first_step: Their lowest step.
        last_step: Their highest step.
        repeated: How many have the step and `at` of an earlier one.
        nonfinite: How many hold a NaN, or an Inf that they were not told to ignore.
        size_bytes: What they take in the log.
        at_ndim: The length of their longest `at`.
        ignores_inf: Whether any was written with `on_nonfinite="nan"`.
    """

    run: str
    tag: str
    kind: str
    count: int
    first_step: int
    last_step: int
    repeated: int
    nonfinite: int
    size_bytes: int
    at_ndim: int = 0
    ignores_inf: bool = False


def describe(rows: SelectedRows) -> list[TagInfo]:
    """Return a `TagInfo` for each selected tag and kind, sorted."""
    index, (groups, group) = rows.index, _by_tag_and_kind(rows)
    steps, totals = rows.column("step"), _no_totals(len(groups))
    tallies = {name: rows.column(name) for name in ("nonfinite", "size", "at_ndim", "ignores_inf")}
    tallies |= {
        "count": np.ones(len(steps), bool),
        "first_step": steps,
        "last_step": steps,
        "repeated": ~grouping.firsts(group, rows.column("at"), steps),
    }
    _add(totals, group, tallies)
    found = _infos(index.name, groups, totals) + describe_statistics(rows)
    return sorted(found, key=lambda info: (info.tag, info.kind))


def describe_run(index: RunIndex, *, current: bool = False) -> list[TagInfo]:
    """Return `describe` of a whole run, which is worked out only once for each index."""
    return index.cached(_describe_run, current=current)


def _describe_run(index: RunIndex, *, current: bool) -> list[TagInfo]:
    return describe(select(index, Selection(current=current)))


def describe_statistics(rows: SelectedRows) -> list[TagInfo]:
    """Return a `TagInfo` for each tag that has selected rows of statistics."""
    tags, totals = rows.statistics_tags, _no_totals(len(rows.statistics_tags))
    for tallies in blocks.exact_tallies(rows):
        _add(totals, tags.searchsorted(tallies["tag"]), tallies)
    names = rows.index.tag_names.values
    return _infos(rows.run, [(names[tag], _kinds.STATISTICS) for tag in tags.tolist()], totals)


def _by_tag_and_kind(rows: SelectedRows) -> tuple[list[tuple[str, str]], np.ndarray]:
    """The selected entries' distinct tags and kinds, and which of those each entry has."""
    used, series = grouping.distinct(rows.column("series"))
    groups, known = grouping.Numbering[tuple[str, str]](), rows.index.series.values
    group = groups.column((known[number].tag, known[number].kind) for number in used.tolist())
    return groups.values, group[series]


def _no_totals(count: int) -> Columns:
    return {name: np.full(count, start) for name, (_, start) in _TOTALS.items()}


def _add(totals: Columns, group: np.ndarray, tallies: Columns) -> None:
    for name, (combine, _) in _TOTALS.items():
        combine.at(totals[name], group, tallies[name].astype(totals[name].dtype, copy=False))


def _infos(run: str, groups: list[tuple[str, str]], totals: Columns) -> list[TagInfo]:
    of = {name: column.astype(np.int64).tolist() for name, column in totals.items()}
    return [
        TagInfo(
            run=run,
            tag=tag,
            kind=kind,
            count=of["count"][n],
            first_step=of["first_step"][n],
            last_step=of["last_step"][n],
            repeated=of["repeated"][n],
            nonfinite=of["nonfinite"][n],
            size_bytes=of["size"][n],
            at_ndim=of["at_ndim"][n],
            ignores_inf=bool(of["ignores_inf"][n]),
        )
        for n, (tag, kind) in enumerate(groups)
        if of["count"][n]
    ]


def saved_bytes(rows: SelectedRows) -> dict[tuple[str, str], int]:
    """Return by how much compressed chunks are smaller than their elements, by tag and kind."""
    chunks, saved = rows.index.chunks_of(rows.entries), collections.Counter[tuple[str, str]]()
    chunks = chunks.take(chunks["seq"] != FOREIGN)
    series, of_chunks = chunks.series()
    # A header that cannot be read is reported when its array is, and must not stop a listing.
    with contextlib.suppress(SummaryStoreError):
        itemsizes = [dtypes.from_name(each.dtype).itemsize for each in series]
        is_smaller = chunks["size"] // np.array(itemsizes, np.int64)[of_chunks] < chunks["count"]
        chunks, of_chunks = chunks.take(is_smaller), of_chunks[is_smaller]
        boxes, box = chunks.boxes()
        columns = of_chunks.tolist(), box.tolist(), chunks["size"].tolist()
        for number, at, size in zip(*columns, strict=True):
            if boxes[at].codec == codecs.PLANES:
                raw_bytes = math.prod(boxes[at].extent or boxes[at].size) * itemsizes[number]
                saved[series[number].tag, series[number].kind] += max(0, raw_bytes - size)
    return saved


def distinct_steps(rows: SelectedRows) -> np.ndarray:
    """Return the selected steps that have anything, sorted."""
    steps = rows.column("step")
    of_rows = map(blocks.steps_of, blocks.exact_tallies(rows, of_steps=True))
    return grouping.union([steps[grouping.starts([steps])], *of_rows])


def last_summaries(rows: SelectedRows) -> list[Summary | None]:
    """Return the last summary for each `TagInfo` of `describe`, or None if its block is damaged."""
    groups, group = _by_tag_and_kind(rows)
    last = np.zeros(len(groups), rows.entries.dtype)
    np.maximum.at(last, group, rows.entries)
    found: dict[tuple[str, str], Summary | None]
    found = dict(zip(groups, Summaries.of(rows.index, last), strict=True))

    infos = describe_statistics(rows)
    found |= {(info.tag, info.kind): None for info in infos}
    reader = blocks.StatisticsReader(rows.narrow(steps={info.last_step for info in infos}))
    for window, _ in reader.windows():
        for number in np.flatnonzero(grouping.lasts(window["tag"])).tolist():
            summary = reader.summary(window, number)
            found[summary.tag, summary.kind] = summary
    return [found[key] for key in sorted(found)]


def first_nonfinite(rows: SelectedRows) -> list[Summary]:
    """Return where a NaN or Inf first shows, by step and then by execution. Ties are all given."""
    entries = rows.entries[rows.column("nonfinite")]
    steps = rows.index.column("step", entries)
    step = steps.min(initial=LAST_STEP)
    found = [summary_at(rows.index, entry) for entry in entries[steps == step].tolist()]
    stored = {(summary.call, summary.tag) for summary in found}
    of_rows = blocks.first_nonfinite_rows(rows, up_to=step)
    found += [row for row in of_rows if (row.call, row.tag) not in stored]
    first = min(((summary.step, summary.order) for summary in found), default=None)
    return [summary for summary in found if (summary.step, summary.order) == first]


def is_abandoned(rows: SelectedRows, summary: Summary) -> bool:
    """Return whether a restart abandoned this one of the selected summaries or rows."""
    kept = list_summaries(rows.narrow(summary.tag, summary.step).current(), statistics=True)
    return all(each.call != summary.call for each in kept)


def incomplete_summaries(rows: SelectedRows) -> list[Summary]:
    """Return the selected summaries that lack some of their chunks."""
    return list(Summaries.of(rows.index, rows.entries[~rows.column("complete")]))


def torn_calls(rows: SelectedRows) -> list[int]:
    """Return the ids of the selected calls that lack a summary, or a summary's main array."""
    index, entries = rows.index, rows.entries[~rows.column("intact")]
    orphaned = index.column("call", np.flatnonzero(index.column("member")))
    calls = index.column("call", entries)
    return np.unique(calls[index.column("torn", entries) | np.isin(calls, orphaned)]).tolist()
