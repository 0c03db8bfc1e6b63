"""Joins the tables of a run's files into one index, with an entry for each summary.

A `FileIndex` has a row for each scalar, chunk and block of statistics in one file, whoever wrote
it. One summary may have chunks in several files, and a copied file may hold the same rows again.
`RunIndex.extend` sorts that out. It works on numpy columns throughout, so a million summaries cost
no million objects; a `Summary` is made from an entry only when someone asks for it.

The tables are described in `_format/tables.py`. These words come from there:

- A row has only numbers, and refers to *lines* of JSON for the rest.
- A *series* is the line with a value's tag, kind and dtype.
- A *context* is the line with the job, host and `at` of a *call*, which is one executed write.
- A row's *slot* is its position among the values of its record. Its *place* adds the record's
  offset, and so sorts as it was written.
- A *member* is an array beside a summary's main one, such as a mask or a field.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from summarystore import _kinds
from summarystore._cached import cached_property
from summarystore._format.headers import BoxHeader, Series
from summarystore._format.tables import BLOCK_ROW, CHUNK_ROW, FOREIGN, SCALAR_ROW, Context, Tables
from summarystore._read import grouping
from summarystore._read.file_index import FileIndex
from summarystore._read.grouping import Columns, Numbering

_T = TypeVar("_T")
TableName = Literal["scalars", "chunks", "blocks"]
_ROW_TYPES = {"scalars": SCALAR_ROW, "chunks": CHUNK_ROW, "blocks": BLOCK_ROW}

_ENTRY = {
    "step": "i8",
    "series": "i4",  # An index into `RunIndex.series`: its tag, kind and dtype.
    "context": "i4",  # An index into `RunIndex.contexts`: its job, host and `at`.
    "file": "i4",  # With "row": where a scalar, or an array's first chunk, is in the tables.
    "row": "i4",
    "first_chunk": "i4",  # With "chunk_count": its part of `RunIndex.chunks`.
    "chunk_count": "i4",  # 0 for a scalar that the tables hold whole.
    "size": "i8",  # The bytes that it takes in the log.
    "nonfinite": "?",
    "complete": "?",  # None of its chunks is missing.
    "torn": "?",  # Its call lacks some of its summaries altogether.
    "intact": "?",  # Its call has all its summaries, and they are complete.
}
_BLOCK_FIELDS = (
    "offset",
    "size",
    "first_step",
    "last_step",
    "first_clock",
    "last_clock",
    "nonfinite_step",
)
_BLOCK = {name: BLOCK_ROW[name] for name in _BLOCK_FIELDS} | {
    name: np.dtype("i4") for name in ("file", "job", "tag_list", "tally")
}


class RunIndex:
    """What a run's files held at one refresh. It never changes, so threads share it freely.

    An entry is known by its number. Entries are sorted by step, and then by order of writing.

    Attributes:
        entries: The columns of `_ENTRY`. `column` gives these and more.
        visible: The numbers of the entries that users see. The others have lost their main array,
            or are held back because the rest of them may still be written.
        chunks: The "file" and "row" of each array's chunks: those of the main array in row-major
            order, and then those of each member.
        blocks: A row for each block of statistics. Statistics have no entries, since there can be
            thousands of times as many of them.
        tag_lists: The tags that a block holds, numbered.
        tallies: What the index says of each of a block's tags, as the bytes of `TALLY` rows. Their
            steps count from the block's own, so that most blocks share one.
    """

    def __init__(self, name: str) -> None:
        """Makes the index of a run without files."""
        self.name = name
        self.files: Sequence[FileIndex] = ()
        self.hides_incomplete = False
        self.entries = grouping.no_rows(_ENTRY)
        self.visible = np.zeros(0, np.int32)
        self.chunks = grouping.no_rows({"file": "i4", "row": "i4"})
        self.blocks = grouping.no_rows(_BLOCK)
        # Columns hold numbers in place of what has no fixed size.
        self.series: Numbering[Series] = Numbering()
        self.contexts: Numbering[Context] = Numbering()
        self.tag_names: Numbering[str] = Numbering()
        self.kinds: Numbering[str] = Numbering()
        self.jobs: Numbering[str] = Numbering()
        self.ats: Numbering[tuple[int, ...]] = Numbering()
        self.tag_lists: Numbering[tuple[str, ...]] = Numbering()
        self.tallies: Numbering[bytes] = Numbering()
        self._of_series: Columns = {}
        self._of_contexts: Columns = {}
        self._cache: dict[Hashable, Any] = {}

    def extend(self, files: Sequence[FileIndex], *, hide_incomplete: bool) -> RunIndex:
        """Return the index of these files, which are all that the run has by now.

        If the earlier files are still there and have only grown, just the steps from the lowest
        new one on are joined again. That keeps following a live run cheap.
        """
        new = RunIndex(self.name)
        known = new._inherit(self, files)
        new.files, new.hides_incomplete = files, hide_incomplete
        new._add_blocks(_new_rows(files, "blocks", known))
        new._add_entries(_new_rows(files, "scalars", known), _new_rows(files, "chunks", known))
        is_visible = new.column("member") == 0
        if hide_incomplete:
            is_visible &= new.entries["complete"]
        new.visible = np.flatnonzero(is_visible).astype(np.int32)
        return new

    def _inherit(self, old: RunIndex, files: Sequence[FileIndex]) -> dict[int, Tables]:
        """Take over what `old` has, if `files` continue its own. Return the tables that it saw."""
        numbers = {indexed.file.name: number for number, indexed in enumerate(files)}
        moved = [numbers.get(indexed.file.name, -1) for indexed in old.files]
        pairs = list(zip(moved, old.files, strict=True))
        if not all(number >= 0 and files[number].continues(indexed) for number, indexed in pairs):
            return {}
        for name, value in vars(old).items():
            if isinstance(value, Numbering):  # Copied, since other threads may be reading `old`.
                setattr(self, name, copy.copy(value))
        # A new file may sort before an old one, which changes the numbers of the files.
        renumbered = np.array(moved, np.int32)
        self.entries, self.chunks, self.blocks = (
            columns | {"file": renumbered[columns["file"]]}
            for columns in (old.entries, old.chunks, old.blocks)
        )
        return {number: indexed.tables for number, indexed in pairs}

    def _add_blocks(self, rows: TableRows) -> None:
        def tallies(tables: Tables, blocks: np.ndarray) -> Iterable[bytes]:
            for block in blocks:
                tally = tables.tally(block)
                tally["first_step"] -= block["first_step"]
                tally["last_step"] -= block["last_step"]
                yield tally.tobytes()

        contexts, context = rows.lines("context", Tables.context)
        tag_lists, tag_list = rows.lines("tags", Tables.tags)
        found, tally = rows.parsed("tally", tallies)
        self.tag_names.column(itertools.chain.from_iterable(dict.fromkeys(tag_lists)))
        added = {name: rows[name] for name in _BLOCK_FIELDS} | {
            "file": rows.file,
            "job": self.jobs.column(each.job for each in contexts)[context],
            "tag_list": self.tag_lists.column(tag_lists)[tag_list],
            "tally": self.tallies.column(found)[tally],
        }
        self.blocks = grouping.concatenate([self.blocks, added])

    def _add_entries(self, scalars: TableRows, chunks: TableRows) -> None:
        """Make entries of new rows, and sort them in among those that there are."""
        # On a refresh, the entries from the lowest new step on are made again with the new rows. A
        # summary and a call lie within one step, so earlier ones stand. At first there are none.
        new_steps = [rows["step"].min() for rows in (scalars, chunks) if len(rows)]
        steps = self.entries["step"]
        cut = steps.searchsorted(min(new_steps)) if new_steps else len(steps)
        again = grouping.take(self.entries, slice(cut, None))
        is_array = again["chunk_count"] > 0
        chunk_cut = again["first_chunk"][is_array].min(initial=len(self.chunks["row"]))
        scalars = scalars.with_rows(grouping.take(again, ~is_array))
        chunks = chunks.with_rows(grouping.take(self.chunks, slice(chunk_cut, None)))

        of_scalars, of_chunks = (
            self._series_and_contexts(scalars),
            self._series_and_contexts(chunks),
        )
        self._build_lookup_columns()
        arrays, joined_chunks = self._array_entries(chunks, of_chunks)
        arrays["first_chunk"] += chunk_cut
        # These have the columns of `_from_first_rows` too, until they are sorted.
        found = grouping.concatenate([_scalar_entries(scalars, of_scalars), arrays])
        del of_scalars, of_chunks, arrays  # A large run's columns take hundreds of megabytes.
        is_first_copy = self._mark_torn_calls(found)
        order = _order_of_writing(self.files, found)
        order = order[is_first_copy[order]]
        added = {name: found.pop(name)[order].astype(_ENTRY[name], copy=False) for name in _ENTRY}
        self.entries = grouping.concatenate([grouping.take(self.entries, slice(cut)), added])
        kept_chunks = grouping.take(self.chunks, slice(chunk_cut))
        self.chunks = grouping.concatenate([kept_chunks, joined_chunks])

    def _series_and_contexts(self, rows: TableRows) -> Columns:
        """The run's numbers for each row's series and context, which files number differently."""
        series, of_series = rows.series()
        contexts, of_contexts = rows.lines("context", Tables.context)
        return {
            "series": self.series.column(series)[of_series],
            "context": self.contexts.column(contexts)[of_contexts],
        }

    def _build_lookup_columns(self) -> None:
        series, contexts = self.series.values, self.contexts.values
        self._of_series = {
            "tag": self.tag_names.column(each.tag for each in series),
            "kind": self.kinds.column(each.kind for each in series),
            "is_scalar": np.array([each.kind == _kinds.SCALAR for each in series], bool),
            "member": Numbering([""]).column(each.member for each in series),  # 0 is the main one.
            "array_count": np.array([1 + len(each.members) for each in series], np.int32),
        }
        self._of_contexts = {
            "job": self.jobs.column(each.job for each in contexts),
            "at": self.ats.column(each.at for each in contexts),
            "at_ndim": np.array([len(each.at) for each in contexts], np.int32),
            "host": np.array([each.host for each in contexts], np.uint32),
            "call_size": np.array([each.count for each in contexts], np.int32),
            "ignores_inf": np.array([each.ignores_inf for each in contexts], bool),
        }

    def _identity(self, found: Columns) -> list[np.ndarray]:
        """The columns that tell one summary from every other: step, call, host and tag."""
        host = self._of_contexts["host"][found["context"]]
        return [found["step"], found["call"], host, self._of_series["tag"][found["series"]]]

    def _array_entries(self, rows: TableRows, numbers: Columns) -> tuple[Columns, Columns]:
        """Gather chunks into summaries. Return their entries, and the chunks in that order."""
        identity = self._identity(numbers | {"step": rows["step"], "call": rows["call"]})
        member, position = self._of_series["member"][numbers["series"]], rows["position"]
        order = grouping.order_by(*identity, member, position)
        starts_summary = grouping.starts(identity, order)
        starts_array = starts_summary | grouping.starts([member], order)
        is_first_copy = starts_array | grouping.starts([position], order)
        del identity, position
        order = order[is_first_copy]
        summaries = np.flatnonzero(starts_summary[is_first_copy])
        arrays = np.flatnonzero(starts_array[is_first_copy])

        # An array is whole if its chunks' elements add up, and a summary if all its arrays are.
        is_whole = np.add.reduceat(rows["count"][order], arrays) == rows["total"][order[arrays]]
        whole_arrays = np.add.reduceat(is_whole, arrays.searchsorted(summaries))
        firsts = order[summaries]
        found = _from_first_rows(rows.take(firsts)) | grouping.take(numbers, firsts)
        expected = self._of_series["array_count"][found["series"]]
        found |= {
            "first_chunk": summaries.astype(np.int32),
            "chunk_count": np.diff(summaries, append=len(order)).astype(np.int32),
            "complete": (member[firsts] == 0) & (whole_arrays == expected),
            "nonfinite": np.logical_or.reduceat(rows["nonfinite"][order], summaries),
            "size": np.add.reduceat(rows["size"][order], summaries, dtype=np.int64),
        }
        return found, {"file": rows.file[order], "row": rows.row[order]}

    def _mark_torn_calls(self, found: Columns) -> np.ndarray:
        """Add the columns "torn" and "intact". Return a mask that leaves duplicates out.

        Only our own calls say how many summaries they have, so other writers' are never torn.
        """
        ours = np.flatnonzero(found["is_ours"])
        identity = [column[ours] for column in self._identity(found)]
        order = grouping.ordering(*identity, found["file"][ours])
        is_first = grouping.starts(identity, order)
        calls = np.flatnonzero(grouping.starts(identity[:2], order))
        del identity
        ours, sizes = ours[order], np.diff(calls, append=len(ours))
        # A filtered copy of a log counts fewer summaries than the log beside it, so take the most.
        expected = np.maximum.reduceat(
            self._of_contexts["call_size"][found["context"][ours]], calls
        )
        is_torn = np.add.reduceat(is_first, calls) < expected
        is_intact = ~is_torn & np.logical_and.reduceat(found["complete"][ours], calls)

        is_first_copy = np.ones(len(found["step"]), bool)
        found["torn"], found["intact"] = ~is_first_copy, found["complete"].copy()
        found["torn"][ours], found["intact"][ours] = is_torn.repeat(sizes), is_intact.repeat(sizes)
        is_first_copy[ours] = is_first
        return is_first_copy

    def column(self, name: str, entries: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return a column of these entries.

        `name` is a column of `entries`, of their series or contexts (see `_build_lookup_columns`),
        or of the files' tables. The last are read from each entry's first row, and are not copied
        into the index because that would double its memory.
        """
        if name in self.entries:
            return self.entries[name][entries]
        if name in self._of_series:
            return self._of_series[name][self.entries["series"][entries]]
        if name in self._of_contexts:
            return self._of_contexts[name][self.entries["context"][entries]]
        return self.table_columns(entries, name)[0]

    def table_columns(self, entries: np.ndarray | slice, *names: str) -> list[np.ndarray]:
        """Return several columns of the files' tables at once. An array's "bits" are 0."""
        file, row = self.entries["file"][entries], self.entries["row"][entries]
        is_array = self.entries["chunk_count"][entries] > 0
        scalars = TableRows(self.files, "scalars", file=file[~is_array], row=row[~is_array])
        chunks = TableRows(self.files, "chunks", file=file[is_array], row=row[is_array])
        columns = [np.zeros(len(file), SCALAR_ROW[name]) for name in names]
        for name, column in zip(names, columns, strict=True):
            column[~is_array] = scalars[name]
            column[is_array] = 0 if name == "bits" else chunks[name]
        return columns

    def at_matrix(self, numbers: np.ndarray) -> np.ndarray:
        """Return a row for each of these numbers of `ats`, padded to the longest among them."""
        used, position = grouping.distinct(numbers)
        ats = [self.ats.values[number] for number in used.tolist()]
        return grouping.padded(ats, grouping.NO_POSITION)[position]

    def chunks_of(self, entries: np.ndarray) -> TableRows:
        """Return the chunks of these entries, one entry's after another's."""
        chosen = grouping.ranges(
            self.entries["first_chunk"][entries], self.entries["chunk_count"][entries]
        )
        file, row = self.chunks["file"][chosen], self.chunks["row"][chosen]
        return TableRows(self.files, "chunks", file=file, row=row)

    def chunks_by_file(self, entry: int) -> Iterator[tuple[FileIndex, list[int]]]:
        """Yield one entry's chunks in order, as a file and some rows of its table at a time."""
        first = self.entries["first_chunk"].item(entry)
        own = slice(first, first + self.entries["chunk_count"].item(entry))
        files, rows = self.chunks["file"][own].tolist(), self.chunks["row"][own].tolist()
        for file, pairs in itertools.groupby(zip(files, rows, strict=True), lambda pair: pair[0]):
            yield self.files[file], [row for _, row in pairs]

    @cached_property
    def visible_series(self) -> list[int]:
        """The numbers of the series that some visible entry has."""
        return grouping.distinct(self.column("series", self.visible))[0].tolist()

    @cached_property
    def statistics_tags(self) -> np.ndarray:
        """The sorted numbers of the tags that have rows of statistics."""
        return self.tag_numbers(itertools.chain.from_iterable(self.tag_lists.values))

    @cached_property
    def tags(self) -> frozenset[str]:
        """The tags that have a visible entry or rows of statistics."""
        stored = (self.series.values[number].tag for number in self.visible_series)
        return frozenset(itertools.chain(stored, *self.tag_lists.values))

    def tag_numbers(self, tags: Iterable[str]) -> np.ndarray:
        """Return the sorted numbers of those of these tags that the run has."""
        known = self.tag_names.numbers
        return np.array(sorted({known[tag] for tag in tags if tag in known}), np.int32)

    def entries_of(self, tags: np.ndarray) -> np.ndarray:
        """Return the visible entries of the tags with these numbers, without a look at the rest."""
        by_tag, bounds = self._by_tag
        found = by_tag[grouping.ranges(bounds[tags], bounds[tags + 1] - bounds[tags])]
        return np.sort(found) if len(tags) > 1 else found

    @cached_property
    def _by_tag(self) -> tuple[np.ndarray, np.ndarray]:
        tags = self.column("tag", self.visible)
        counts = np.bincount(tags, minlength=len(self.tag_names))
        return self.visible[grouping.order_by(tags)], np.append(0, np.cumsum(counts))

    def are_intact(self, entries: np.ndarray) -> np.ndarray:
        """Return whether each entry's call is intact, and no read has since found damage in it."""
        damaged_calls: set[int] = set()
        for indexed in self.files:
            # The set is copied first, since another thread's read may add to it.
            if offsets := [damage.start or 0 for damage in tuple(indexed.file.noticed)]:
                chunks = indexed.tables.chunks
                damaged_calls.update(chunks["call"][np.isin(chunks["offset"], offsets)].tolist())
        intact = self.entries["intact"][entries]
        if damaged_calls:
            intact &= ~np.isin(self.column("call", entries), np.array([*damaged_calls], np.uint64))
        return intact

    def notes(self) -> list[Mapping[str, Any]]:
        """Return the fields of what the run's writers noted about themselves."""
        return [note.fields for indexed in self.files for note in indexed.tables.notes]

    def cached(self, compute: Callable[..., _T], **options: Hashable) -> _T:
        """Return `compute(self, **options)`, which is worked out once for this index.

        The result should not refer to the index. That cycle would keep each outdated index of a
        live run in memory until the garbage collector came by.
        """
        key = compute, *options.items()
        if key not in self._cache:
            self._cache.setdefault(key, compute(self, **options))
        return self._cache[key]


class TableRows:
    """Some rows of one table of a run's files. `rows[name]` gathers a column from the files."""

    def __init__(
        self, files: Sequence[FileIndex], table: TableName, *, file: np.ndarray, row: np.ndarray
    ) -> None:
        self.files, self.file, self.row = files, file, row
        self._table = table

    def __len__(self) -> int:
        return len(self.row)

    def take(self, chosen: np.ndarray) -> TableRows:
        """Return the rows that a mask, or an array of positions, selects."""
        return TableRows(self.files, self._table, file=self.file[chosen], row=self.row[chosen])

    def with_rows(self, more: Columns) -> TableRows:
        """Return these rows and those at the "file" and "row" of `more`, in the files' order."""
        file, row = np.append(more["file"], self.file), np.append(more["row"], self.row)
        order = grouping.ordering(file, row)
        return TableRows(self.files, self._table, file=file[order], row=row[order])

    @cached_property
    def _by_file(self) -> tuple[np.ndarray | slice, dict[int, np.ndarray]]:
        """The order that sorts the rows by file, and each file's rows."""
        order = grouping.ordering(self.file)
        file = self.file[order]
        starts = np.flatnonzero(grouping.starts([file]))
        rows = np.split(self.row[order], starts[1:])
        return order, dict(zip(file[starts].tolist(), rows, strict=False))

    def __getitem__(self, name: str) -> np.ndarray:
        order, by_file = self._by_file
        gathered = np.empty(len(self), _ROW_TYPES[self._table][name])
        if by_file:
            parts = [self._table_of(file)[name][rows] for file, rows in by_file.items()]
            gathered[order] = np.concatenate(parts)
        return gathered

    def _table_of(self, file: int) -> np.ndarray:
        return getattr(self.files[file].tables, self._table)

    def places(self) -> np.ndarray:
        """Return a number for each row that is its own in its file, and sorts as it was written."""
        return self["offset"] + np.maximum(0, self["slot"])

    def series(self) -> tuple[list[Series], np.ndarray]:
        """Return the distinct series of these rows, and which of them each row has."""
        return self.lines("series", Tables.series)

    def boxes(self) -> tuple[list[BoxHeader], np.ndarray]:
        """Return the distinct boxes of these chunks, and which of them each chunk has."""
        return self.parsed("box", lambda tables, rows: tables.boxes(rows["box"]))

    def are_main(self) -> np.ndarray:
        """Return a mask of the chunks that are of a main array, and not of a member."""
        series, position = self.series()
        return np.array([not each.member for each in series], bool)[position]

    def lines(self, name: str, parse: Callable[[Tables, int], _T]) -> tuple[list[_T], np.ndarray]:
        """As `parsed`, for a `parse` that takes the number of one line."""
        return self.parsed(
            name, lambda tables, rows: [parse(tables, line) for line in rows[name].tolist()]
        )

    def parsed(
        self, name: str, parse: Callable[[Tables, np.ndarray], Iterable[_T]]
    ) -> tuple[list[_T], np.ndarray]:
        """Parse the lines of JSON that a column refers to, each only once.

        Args:
            name: A column that holds numbers of lines.
            parse: Is given some tables and a whole row for each of their distinct lines, and
                gives a value for each row.

        Returns:
            The values, and for each of these rows the position of its value.
        """
        # Number all the files' lines through. Segments that one index describes share theirs.
        first_line, count = np.zeros(len(self.files), np.int64), 0
        first_lines: dict[int, int] = {}
        for number in self._by_file[1]:
            lines = self.files[number].tables.lines
            if id(lines) not in first_lines:
                first_lines[id(lines)], count = count, count + len(lines)
            first_line[number] = first_lines[id(lines)]
        distinct, position = grouping.distinct(first_line[self.file] + self[name])
        # One row stands for each distinct line, and those of a file are parsed together.
        samples = np.empty(len(distinct), np.intp)
        samples[position] = np.arange(len(self))
        values: list[_T] = []
        moved = np.empty(len(distinct), np.int32)
        for file, own in grouping.groups(self.file[samples]):
            moved[own] = np.arange(len(values), len(values) + len(own))
            rows = self._table_of(file).take(self.row[samples[own]])
            values += parse(self.files[file].tables, rows)
        return values, moved[position]


def _new_rows(
    files: Sequence[FileIndex], table: TableName, known: Mapping[int, Tables]
) -> TableRows:
    """The rows of a table that the files have beyond those in the `known` tables."""
    seen = np.zeros(len(files), np.int64)
    seen[list(known)] = [len(getattr(tables, table)) for tables in known.values()]
    counts = np.array([len(getattr(indexed.tables, table)) for indexed in files], np.int64) - seen
    file = np.repeat(np.arange(len(files), dtype=np.int32), counts)
    return TableRows(files, table, file=file, row=grouping.ranges(seen, counts).astype(np.int32))


def _from_first_rows(rows: TableRows) -> Columns:
    """What the first row of a summary says of it, be that a scalar or an array."""
    return {
        "file": rows.file,
        "row": rows.row,
        "step": rows["step"],
        "call": rows["call"],
        "clock": rows["clock"],
        "place": rows.places(),
        "is_ours": rows["seq"] != FOREIGN,
    }


def _scalar_entries(rows: TableRows, numbers: Columns) -> Columns:
    found = _from_first_rows(rows) | numbers
    # The size of each of our records is divided among its scalars. Other writers' is already.
    records = np.flatnonzero(grouping.starts([rows.file, rows["offset"]]) | ~found["is_ours"])
    counts, sizes = np.diff(records, append=len(rows)), rows["size"][records]
    shares = np.repeat(sizes // counts, counts)
    shares[records] += sizes % counts
    return found | {
        "first_chunk": np.zeros(len(rows), np.int32),
        "chunk_count": np.zeros(len(rows), np.int32),
        "complete": np.ones(len(rows), bool),
        "nonfinite": rows["nonfinite"] != 0,
        "size": shares,
    }


def _order_of_writing(files: Sequence[FileIndex], found: Columns) -> np.ndarray:
    """Sort by step. Within a step, keep each file's own order, and merge the files by time."""
    step, file = found["step"], found["file"]
    order = grouping.order_by(step, file, found["place"])
    # Callers of other writers can pass any time they like, so their file's first time stands in.
    opened = np.array([indexed.opened for indexed in files])
    time = np.nan_to_num(np.where(found["is_ours"], found["clock"], opened[file]))[order]
    if (grouping.starts([step], order)[1:] | (time[1:] >= time[:-1])).all():
        return order
    # A clock that is set back must not reorder a file.
    time = grouping.running_max(time, grouping.starts([step, file], order))
    return order[grouping.order_by(step[order], time)]
