"""Joins the rows of a run's tables into one entry for each summary."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from summarystore._format import columns
from summarystore._format.tables import FOREIGN
from summarystore._read import grouping
from summarystore._read.indexing import FileIndex
from summarystore._read.rows import REF, Rows
from summarystore._read.vocabulary import Vocabulary

# A scalar is row `row` of file `file`. An array is `chunks` rows of `Catalog.chunks` from `row`:
# the main array's in row-major order, and then those of each member.
ENTRY = np.dtype(
    [
        ("step", "i8"),
        ("series", "i4"),
        ("context", "i4"),
        ("file", "i4"),
        ("row", "i4"),
        ("chunks", "i4"),
        ("complete", "?"),
        ("nonfinite", "?"),
        ("torn", "?"),  # Its call lacks some of its summaries altogether.
        ("intact", "?"),  # Its call has them all, and complete.
        ("size", "i8"),
    ]
)

_Columns = dict[str, np.ndarray]
"""The fields of `ENTRY`, and what orders and identifies each: call, place, clock and is_ours."""


class _Numbered(NamedTuple):
    rows: Rows
    series: np.ndarray
    context: np.ndarray

    @classmethod
    def of(cls, rows: Rows, words: Vocabulary) -> "_Numbered":
        series = rows.numbered("series", lambda of, line: words.add_series(of.series(line)))
        context = rows.numbered("context", lambda of, line: words.add_context(of.context(line)))
        return cls(rows, series, context)

    def columns(self, chosen: np.ndarray | slice) -> _Columns:
        """What the chosen rows say of their summaries, be those scalars or arrays."""
        rows, refs = self.rows, self.rows.refs()[chosen]
        return {
            "file": refs["file"],
            "row": refs["row"],
            "series": self.series[chosen],
            "context": self.context[chosen],
            "place": rows.places()[chosen],
            "is_ours": rows["seq"][chosen] != FOREIGN,
            **{name: rows[name][chosen] for name in ("step", "call", "clock")},
        }


def join(
    files: Sequence[FileIndex], scalars: Rows, chunks: Rows, words: Vocabulary
) -> tuple[np.ndarray, np.ndarray]:
    """The entries by step and order of writing, and the chunks that they point to, by step.

    The rows must be all that there are of their steps. What is there twice counts once.
    """
    numbered = [_Numbered.of(rows, words) if len(rows) else None for rows in (scalars, chunks)]
    found, refs = _scalars(numbered[0]) if numbered[0] else {}, np.zeros(0, REF)
    if numbered[1]:
        arrays, refs = _arrays(numbered[1], words)
        found = {n: np.append(found[n], arrays.pop(n)) for n in found} if found else arrays
    del numbered
    kept = _judge_calls(found, words)
    if not kept.all():
        found = {name: column[kept] for name, column in found.items()}
    order = _order_of_writing(files, found)
    del found["call"], found["place"], found["clock"]
    entries = columns.as_rows(ENTRY, len(order), found)
    del found
    return entries if (order[1:] > order[:-1]).all() else entries.take(order), refs


def _scalars(numbered: _Numbered) -> _Columns:
    rows, found = numbered.rows, numbered.columns(slice(None))
    # Each of our records is divided among its scalars. Other writers' are divided already.
    is_first = grouping.starts([found["file"], rows["offset"]]) | ~found["is_ours"]
    shares = rows["size"]
    if not is_first.all():
        firsts = np.flatnonzero(is_first)
        counts, sizes = np.diff(firsts, append=len(rows)), shares[firsts]
        shares = np.repeat(sizes // counts, counts)
        shares[firsts] += sizes % counts
    return found | {
        "chunks": np.zeros(len(rows), np.int32),
        "complete": np.ones(len(rows), bool),
        "nonfinite": rows["nonfinite"] != 0,
        "size": shares,
    }


def _arrays(numbered: _Numbered, words: Vocabulary) -> tuple[_Columns, np.ndarray]:
    rows, series, context = numbered
    identity = [rows["step"], rows["call"], words.host_of[context], words.tag_of[series]]
    member, position = words.member_of[series], rows["position"]
    order = grouping.order_by(*identity, member, position).astype(np.int32)
    new_summary = grouping.starts(identity, order)
    new_array = new_summary | grouping.starts([member], order)
    distinct = new_array | grouping.starts([position], order)
    del identity, member, position
    order, new_summary, new_array = order[distinct], new_summary[distinct], new_array[distinct]
    firsts, arrays = np.flatnonzero(new_summary), np.flatnonzero(new_array)
    found = numbered.columns(order[firsts])
    whole = np.add.reduceat(rows["count"][order], arrays) == rows["total"][order[arrays]]
    present = np.add.reduceat(whole, np.searchsorted(arrays, firsts))
    expected = [-1 if s.member else 1 + len(s.members) for s in words.series.values]
    found |= {
        "row": firsts,
        "chunks": np.diff(firsts, append=len(order)),
        "complete": present == np.array(expected)[found["series"]],
        "nonfinite": np.logical_or.reduceat(rows["nonfinite"][order], firsts),
        "size": np.add.reduceat(rows["size"][order], firsts, dtype=np.int64),
    }
    return found, rows.refs()[order]


def _judge_calls(found: _Columns, words: Vocabulary) -> np.ndarray:
    """Adds `torn` and `intact`, and says which summaries are not copies of others."""
    is_ours, complete = found["is_ours"], found["complete"]
    kept = np.ones(len(is_ours), bool)
    found["torn"], found["intact"] = ~kept, complete.copy()
    if not is_ours.any():
        return kept
    ours = slice(None) if is_ours.all() else np.flatnonzero(is_ours)
    context, call = found["context"][ours], [found["step"][ours], found["call"][ours]]
    identity = [*call, words.host_of.take(context), words.tag_of.take(found["series"][ours])]
    order = grouping.ordering(*identity, found["file"][ours])
    is_first = grouping.starts(identity, order)
    firsts = np.flatnonzero(grouping.starts(call, order))
    ours = order if isinstance(ours, slice) else ours[order]
    counts = np.array([each.count for each in words.contexts.values]).take(context[order])
    # A filtered copy of a log counts fewer summaries than the log beside it.
    torn = np.add.reduceat(is_first, firsts) < np.maximum.reduceat(counts, firsts)
    kept[ours] = is_first
    if torn.any() or not complete.all():
        sizes = np.diff(firsts, append=len(is_first))
        intact = ~torn & np.logical_and.reduceat(complete[ours], firsts)
        found["torn"][ours], found["intact"][ours] = torn.repeat(sizes), intact.repeat(sizes)
    return kept


def _order_of_writing(files: Sequence[FileIndex], found: _Columns) -> np.ndarray:
    step, file = found["step"], found["file"]
    order = grouping.order_by(step, file, found["place"])
    if (file == file[0]).all():
        return order
    # Callers of other writers can pass any time they like.
    opened = np.array([each.opened for each in files])
    time = np.nan_to_num(np.where(found["is_ours"], found["clock"], opened[file]))[order]
    if (grouping.starts([step], order)[1:] | (time[1:] >= time[:-1])).all():
        return order
    # A clock that is set back must not reorder a file.
    time = grouping.running_max(time, grouping.starts([step, file], order))
    return order[grouping.order_by(step[order], time)]
