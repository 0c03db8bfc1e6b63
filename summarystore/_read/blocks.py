"""Selects and reads the blocks in which `stats_every` wrote its rows of statistics.

These rows have no entries in the `RunIndex`, because a run can have tens of millions. A selection
is applied to them in two stages. `candidates` picks from the index's tallies the blocks that may
have selected rows, and `StatisticsReader` reads those blocks and filters their rows. Counts and
steps come from the tallies alone wherever those are exact, so describing a run reads very little.
"""

import collections
import dataclasses
from collections.abc import Iterator

import numpy as np

from summarystore import _kinds
from summarystore._errors import CorruptDataError
from summarystore._format import statistics
from summarystore._format.records import Call, Row
from summarystore._format.statistics import Block
from summarystore._read import grouping
from summarystore._read.body import StatisticsBody
from summarystore._read.files import EventFile, expecting
from summarystore._read.grouping import Columns, Numbering
from summarystore._read.restarts import Restarts
from summarystore._read.rows import SelectedRows, spread
from summarystore._read.summary import Summary
from summarystore._read.tallies import TallyIndex
from summarystore._threads import Pool

_ROW = {
    "step": "i8",
    "wall_time": "f8",
    "clock": "f8",
    "call": "u8",
    "order": "i8",
    "nonfinite": "?",
    "values": "(7,)f8",  # The min, max, mean and rms, and the counts of zeros, NaNs and Infs.
    "host": "u4",
    "job": "i4",
    "tag": "i4",
    "at": "i4",  # With "array": a number of the `StatisticsReader` that read the row.
    "array": "i4",
    "block": "i4",
    "position": "i4",  # In its block.
}
IDENTITY = "step", "call", "host", "tag"
"""The columns that tell one write of a tag from every other."""
_ROW_IDENTITY = *IDENTITY, "at"  # With `stats_axis`, one write of a tag has several rows.

# These bound the memory of a pass over a large run.
_TAGS_LISTED_AT_ONCE = 256
_TAGS_COUNTED_AT_ONCE = 32
_BLOCKS_AT_ONCE = 256
_WINDOW_ROWS = 1 << 17
_REMOTE_THREADS = 16


def candidates(rows: SelectedRows) -> Iterator[Columns]:
    """Yield the tallies that may have selected rows, some tags at a time.

    The column "is_all_selected" marks those that surely have no others.
    """
    index, selection = rows.index, rows.selection
    for start in range(0, len(rows.statistics_tags), _TAGS_LISTED_AT_ONCE):
        tags = rows.statistics_tags[start : start + _TAGS_LISTED_AT_ONCE]
        found = index.cached(TallyIndex).of_tags(tags)
        first, last, job = found["first_step"], found["last_step"], found["job"]
        has_some, has_all = rows.may_have_steps(first, last), rows.has_all_steps(first, last)
        has_all &= selection.at is None and selection.at_most is None
        if selection.job is not None:
            has_some &= job == index.jobs.numbers.get(selection.job, -1)
        if selection.current:
            last_kept = index.cached(Restarts).last_kept
            has_some &= first <= last_kept(job, found["tag"], found["last_clock"])
            has_all &= last <= last_kept(job, found["tag"], found["first_clock"])
        found["is_all_selected"] = has_all
        yield found if has_some.all() else grouping.take(found, has_some)


class StatisticsReader:
    """Reads the selected rows of statistics, as the columns of `_ROW`.

    A damaged block gives no rows, and is noted for `Reader.losses`.

    Attributes:
        arrays: What the rows were measured on: a tag, dtype, shape and `at` each.
    """

    def __init__(self, rows: SelectedRows) -> None:
        self._rows, self._index = rows, rows.index
        self.arrays: Numbering[Row] = Numbering()
        self._ats: Numbering[tuple[int, ...]] = Numbering()
        self._numbered: dict[tuple[Row, ...], Columns] = {}
        self._kept_steps = _thinned_steps(rows)

    def windows(self) -> Iterator[tuple[Columns, int | None]]:
        """Yield all selected rows by step and order of writing, a few whole steps at a time.

        With each window comes the step at which the next starts. That is None for the last, which
        is given even if it is empty.
        """
        blocks = grouping.union(found["block"] for found in candidates(self._rows))
        first_steps = self._index.blocks["first_step"]
        blocks = blocks[grouping.order_by(first_steps[blocks])]
        # Once a block is read, no row before the next block's first step is still to come.
        horizons = [*first_steps[blocks[1:]].tolist(), None]
        waiting, held_over, new, lowest = [], 0, 0, grouping.LAST_STEP
        for part, horizon in zip(self._read_blocks(blocks), horizons, strict=False):
            waiting.append(part)
            new, lowest = new + len(part["step"]), part["step"].min(initial=lowest)
            # Waiting until as many are new as were held over keeps the sorting linear.
            if horizon is not None and new >= max(_WINDOW_ROWS, held_over) and lowest < horizon:
                rows = self._in_order(waiting)
                cut = rows["step"].searchsorted(horizon)
                waiting = [grouping.take(rows, np.arange(cut, len(rows["step"])))]
                held_over, new, lowest = len(rows["step"]) - cut, 0, horizon
                yield grouping.take(rows, slice(cut)), horizon
        yield self._in_order(waiting), None

    def read(self, blocks: np.ndarray) -> Columns:
        """Return the selected rows of these blocks, by step and order of writing."""
        return self._in_order(list(self._read_blocks(blocks)))

    def _in_order(self, parts: list[Columns]) -> Columns:
        rows = grouping.concatenate([grouping.no_rows(_ROW), *parts])
        order = grouping.order_by(rows["step"], rows["clock"], rows["order"])
        files = self._index.blocks["file"][rows["block"]]
        if (files != files[:1]).any():  # Only then can a row be there twice.
            order = order[grouping.firsts(*(rows[name] for name in _ROW_IDENTITY))[order]]
        if self._rows.selection.latest:
            order = order[grouping.lasts(*(rows[name][order] for name in ("step", "tag", "at")))]
        return {name: rows.pop(name).take(order, axis=0) for name in _ROW}

    def _read_blocks(self, blocks: np.ndarray) -> Iterator[Columns]:
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
            some = blocks[first : first + _BLOCKS_AT_ONCE].tolist()
            for number, block in zip(some, self._fetch_many(some), strict=True):
                yield self._selected(number, block) if block else grouping.no_rows(_ROW)

    def _fetch_many(self, numbers: list[int]) -> Iterator[Block | None]:
        """From a disk one at a time. From a bucket, neighbours together and files side by side."""
        by_file = collections.defaultdict(list)
        for number in numbers:
            by_file[self._index.blocks["file"].item(number)].append(number)
        if all(self._index.files[file].file.is_local for file in by_file):
            return map(self._fetch, numbers)

        def fetch(of_file: list[int]) -> dict[int, Block | None]:
            with expecting(map(self._span, of_file)):
                return {number: self._fetch(number) for number in of_file}

        with Pool(_REMOTE_THREADS, "read") as pool:
            found = {n: b for each in pool.map(fetch, by_file.values()) for n, b in each.items()}
        return map(found.pop, numbers)

    def _span(self, number: int) -> tuple[EventFile, int, int]:
        blocks = self._index.blocks
        file = self._index.files[blocks["file"].item(number)].file
        return file, blocks["offset"].item(number), blocks["size"].item(number)

    def _fetch(self, number: int) -> Block | None:
        file, offset, size = self._span(number)
        try:
            return statistics.read(file.payload(offset, size))
        except CorruptDataError as error:
            file.damaged(offset, size, f"rows of statistics are lost: {error}", None, None)
            return None

    def _selected(self, number: int, block: Block) -> Columns:
        """The rows of one block that the selection keeps."""
        arrays = self._number(block.rows)
        chosen = np.flatnonzero(arrays["is_selected"][block.row] & self._rows.has_steps(block.step))
        if len(chosen) < len(block):
            block = block.take(chosen)
        array = block.row.astype(np.intp)
        rows = {
            "step": block.step,
            "wall_time": block.wall_time,
            "clock": block.clock,
            "call": block.call,
            "order": block.order,
            "nonfinite": block.nonfinite,
            "values": block.values,
            "host": np.full(len(block), block.host, np.uint32),
            "job": np.full(len(block), self._index.blocks["job"][number]),
            "tag": arrays["tag"][array],
            "at": arrays["at"][array],
            "array": arrays["array"][array],
            "block": np.full(len(block), number, np.int32),
            "position": chosen.astype(np.int32),
        }
        if self._rows.selection.current and (restarts := self._index.cached(Restarts)).happened:
            last_kept = restarts.last_kept(rows["job"], rows["tag"], rows["clock"])
            rows = grouping.take(rows, rows["step"] <= last_kept)
        if self._kept_steps is not None:
            is_kept = np.zeros(len(rows["step"]), bool)
            for tag, own in grouping.groups(rows["tag"]):
                is_kept[own] = np.isin(rows["step"][own], self._kept_steps.get(tag, ()))
            rows = grouping.take(rows, is_kept)
        return rows

    def _number(self, arrays: tuple[Row, ...]) -> Columns:
        """The numbers of a block's arrays. The blocks of the same tags mostly list the same."""
        if (found := self._numbered.get(arrays)) is None:
            known, at = self._index.tag_names.numbers, self._rows.selection.at
            tags = np.array([known.get(array.tag, -1) for array in arrays], np.int32)
            has_at = np.array([at is None or array.at == at for array in arrays], bool)
            found = self._numbered[arrays] = {
                "tag": tags,
                "at": self._ats.column(array.at for array in arrays),
                "array": self.arrays.column(arrays),
                "is_selected": has_at & np.isin(tags, self._rows.statistics_tags),
            }
        return found

    def summary(self, rows: Columns, number: int) -> Summary:
        """Return one of the rows that this reader gave as a summary, which has `stats` only."""
        row = {name: column[number].tolist() for name, column in rows.items()}
        array, (file, offset, _) = self.arrays.values[row["array"]], self._span(row["block"])
        call = Call(
            job=self._index.jobs.values[row["job"]],
            id=row["call"],
            count=0,
            step=row["step"],
            wall_time=row["wall_time"],
            clock=row["clock"],
            order=(row["order"],),
            at=array.at,
            host=row["host"],
            ignores_inf=array.ignores_inf,
        )
        return Summary(
            run=self._index.name,
            tag=array.tag,
            step=call.step,
            wall_time=call.wall_time,
            kind=_kinds.STATISTICS,
            source=file.name,
            _place=offset + row["position"],
            _body=StatisticsBody(array, row["values"]),
            _call=call,
        )


def exact_tallies(rows: SelectedRows, *, of_steps: bool = False) -> Iterator[Columns]:
    """Yield tallies that add up to exactly the selected rows.

    They are the index's own where those can be trusted. For the others the blocks are read, and
    each row gets a tally of its own.

    Args:
        rows: The selection.
        of_steps: Make each tally's steps evenly spaced, so that they can be listed. Rows may then
            be counted twice.
    """
    for found in candidates(rows):
        is_exact = found["is_all_selected"]
        if of_steps:
            span = (found["last_step"] - found["first_step"]).view(np.uint64)
            is_exact &= span == ((found["steps"] - 1) * found["stride"]).view(np.uint64)
        else:
            is_exact &= ~_may_share_rows(found, latest=rows.selection.latest)
            is_exact &= (found["repeated"] == 0) | (not rows.selection.latest)
        yield found if is_exact.all() else grouping.take(found, is_exact)
        unsure = grouping.take(found, ~is_exact)
        for _, some in grouping.groups(unsure["tag"] // _TAGS_COUNTED_AT_ONCE):
            yield _counted(rows, grouping.take(unsure, some))


def _may_share_rows(tallies: Columns, *, latest: bool) -> np.ndarray:
    """Which tallies may share a write, or a step and `at`, with another of their tag."""
    order = grouping.order_by(tallies["tag"], tallies["first_step"], tallies["first_clock"])
    starts_tag = grouping.starts([tallies["tag"]], order)
    reach = grouping.running_max(tallies["last_step"][order], starts_tag)[:-1]
    earlier, later = order[:-1], order[1:]
    first = tallies["first_step"][later]
    # A block often ends among the layers of a step, and the next goes on from there.
    goes_on = (first == reach) & (tallies["first_clock"][later] > tallies["last_clock"][earlier])
    goes_on &= (tallies["job"][later] == tallies["job"][earlier]) & (tallies["at_ndim"][later] > 0)
    meets = ~starts_tag[1:] & (first <= reach) & ~(goes_on & (not latest))
    found = np.zeros(len(order), bool)
    found[earlier[meets]] = found[later[meets]] = True
    return found


def _counted(selected: SelectedRows, unsure: Columns) -> Columns:
    """Read the selected rows behind these tallies, and give each a tally of its own."""
    reader = StatisticsReader(
        dataclasses.replace(selected, statistics_tags=np.unique(unsure["tag"]))
    )
    rows = reader.read(np.unique(unsure["block"]))
    tally = grouping.matches([rows["block"], rows["tag"]], [unsure["block"], unsure["tag"]])
    rows, tally = grouping.take(rows, tally >= 0), tally[tally >= 0]
    ones, arrays = np.ones(len(tally), np.int64), reader.arrays.values
    return {
        "tag": rows["tag"],
        "count": ones,
        "steps": ones,
        "stride": ones,
        "first_step": rows["step"],
        "last_step": rows["step"],
        "nonfinite": rows["nonfinite"],
        "repeated": ~grouping.firsts(rows["step"], rows["tag"], rows["at"]),
        "size": (unsure["size"] / unsure["count"].clip(1))[tally],
        "at_ndim": np.array([len(array.at) for array in arrays], int)[rows["array"]],
        "ignores_inf": np.array([array.ignores_inf for array in arrays], bool)[rows["array"]],
    }


def steps_of(tallies: Columns) -> np.ndarray:
    """Return the distinct steps of tallies that have them evenly spaced."""
    keys = tallies["first_step"], tallies["steps"], tallies["stride"]
    is_new = grouping.firsts(*keys)  # Most tags are written at the same steps.
    first, counts, stride = (key[is_new] for key in keys)
    offsets = grouping.ranges(np.zeros_like(counts), counts) * np.repeat(stride, counts)
    return np.unique(np.repeat(first, counts) + offsets)


def _thinned_steps(rows: SelectedRows) -> dict[int, np.ndarray] | None:
    """By the number of a tag, the steps that `at_most` keeps of it. None if it keeps all."""
    if (at_most := rows.selection.at_most) is None:
        return None
    selection = dataclasses.replace(rows.selection, at_most=None)
    unthinned = dataclasses.replace(rows, selection=selection, step_filters=rows.step_filters[:1])
    parts = collections.defaultdict(list)
    for tallies in exact_tallies(unthinned, of_steps=True):
        for tag, own in grouping.groups(tallies["tag"]):
            parts[tag].append(steps_of(grouping.take(tallies, own)))
    return {tag: spread(grouping.union(steps), at_most) for tag, steps in parts.items()}


def first_nonfinite_rows(selected: SelectedRows, up_to: int) -> list[Summary]:
    """Return the rows with a NaN or Inf that come first, unless that is after the step `up_to`."""
    blocks = grouping.union(each["block"][each["nonfinite"] > 0] for each in candidates(selected))
    reader, rows = StatisticsReader(selected), grouping.no_rows(_ROW)
    # The index has each block's first such step, so the blocks after the answer are never read.
    for step, own in grouping.groups(selected.index.blocks["nonfinite_step"][blocks]):
        if step > rows["step"].min(initial=up_to):
            break
        for block in blocks[own]:
            found = reader.read(block[None])
            rows = grouping.concatenate([rows, grouping.take(found, found["nonfinite"])])
            rows = grouping.take(rows, rows["step"] == rows["step"].min(initial=up_to))
            if len(rows["order"]):
                rows = grouping.take(rows, rows["order"] == rows["order"].min())
    originals = np.flatnonzero(grouping.firsts(*(rows[name] for name in _ROW_IDENTITY)))
    return [reader.summary(rows, number) for number in originals.tolist()]


def statistics_positions(selected: SelectedRows) -> dict[tuple[str, int], np.ndarray]:
    """Return the positions of each block's selected rows, by its file's name and its offset."""
    index, parts = selected.index, collections.defaultdict(list)
    for rows, _ in StatisticsReader(selected).windows():
        for block, own in grouping.groups(rows["block"]):
            file = index.files[index.blocks["file"][block]].file
            parts[file.name, index.blocks["offset"].item(block)].append(rows["position"][own])
    return {key: np.sort(np.concatenate(found)) for key, found in parts.items()}
