"""Gives curves as columns of points, straight from the index.

A curve is a tag's scalars over the steps. A number that was written under `vmap` or on several
devices is a small array, and has a curve for each of its elements: its lanes, named `<tag>/<lane>`.
The index holds the bits of a scalar and a copy of up to 64 lanes, so few curves read a record.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from summarystore import _kinds
from summarystore._errors import CorruptDataError
from summarystore._format import dtypes
from summarystore._format.headers import Series
from summarystore._read import grouping
from summarystore._read.grouping import NO_POSITION, Columns, Numbering
from summarystore._read.rows import SelectedRows
from summarystore._read.run_index import RunIndex
from summarystore._read.summary import Summary, summary_at

_POINT = {"run": "O", "tag": "O", "step": "i8", "wall_time": "f8"}
_POINTS_AT_ONCE = 1 << 16
# A header can claim any number of lanes, and each gets a name. Even compressed, they take bytes.
_MAX_LANES_PER_BYTE = 64


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ScalarBlock:
    """Some points of curves, in order of step.

    Attributes:
        tags: The name of each point's curve.
        ats: Each point's number in `RunIndex.ats`.
        values: For each dtype, the positions of the points that have it, and their values. No one
            dtype could hold all the others exactly.
    """

    tags: np.ndarray
    steps: np.ndarray
    ats: np.ndarray
    wall_times: np.ndarray
    values: list[tuple[np.ndarray, np.ndarray]]

    def take(self, mask: np.ndarray) -> "ScalarBlock":
        """Return the points that a mask selects."""
        if mask.all():
            return self
        moved = np.cumsum(mask) - 1
        values = [(moved[at[mask[at]]], column[mask[at]]) for at, column in self.values]
        return ScalarBlock(
            tags=self.tags[mask],
            steps=self.steps[mask],
            ats=self.ats[mask],
            wall_times=self.wall_times[mask],
            values=[(at, column) for at, column in values if len(at)],
        )


class Curves:
    """The names of one run's curves. Get it with `index.cached(Curves)`.

    Attributes:
        of_tag: The names of each tag's curves, as the keys of a dict to keep their order.
        tags_of: The tags behind each name. A scalar `x/0` and lane 0 of `x` make one curve.
        askable: The names of the curves and of all tags.
        lanes: How many curves each series has.
        names: The names of all series' curves. Those of a series start at its `first_name`.
        dtype: The number of each series' dtype among the sorted `dtype_names`.
    """

    def __init__(self, index: RunIndex) -> None:
        self.of_tag: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self.tags_of: dict[str, set[str]] = collections.defaultdict(set)
        self.lanes, names = np.zeros(len(index.series), np.int32), []
        sizes = np.bincount(index.entries["series"], index.entries["size"])
        for number in index.visible_series:
            series = index.series.values[number]
            if series.lanes > _MAX_LANES_PER_BYTE * sizes[number]:
                continue
            for name in _curve_names(series):
                self.of_tag[series.tag][name] = None
                self.tags_of[name].add(series.tag)
                self.lanes[number] += 1
                names.append(name)
        self.names, self.first_name = np.array(names, object), np.cumsum(self.lanes) - self.lanes
        self.askable = index.tags.union(self.tags_of)
        self.dtype_names = sorted({series.dtype for series in index.series.values})
        self.dtype = Numbering(self.dtype_names).column(s.dtype for s in index.series.values)

    def among(self, names: Collection[str]) -> list[str]:
        """Return the curves that have one of these names, or are lanes of such a tag."""
        found = [name for name in names if name in self.tags_of]
        return found + [lane for name in names for lane in self.of_tag.get(name, ())]

    def tags_behind(self, names: Collection[str]) -> set[str]:
        """Return these names of curves and tags, with the tags that hold their curves."""
        return set(names).union(*(self.tags_of[name] for name in self.among(names)))


def curve_names(rows: SelectedRows) -> list[str]:
    """Return the names of the selected curves. A name may be there several times."""
    curves, series = rows.index.cached(Curves), grouping.distinct(rows.column("series"))[0]
    return curves.names[grouping.ranges(curves.first_name[series], curves.lanes[series])].tolist()


def _curve_names(series: Series) -> list[str]:
    if series.curve_count > 1:
        return [f"{series.tag}/{lane}" for lane in range(series.curve_count)]
    return [series.tag] if series.curve_count or series.kind == _kinds.SCALAR else []


def scalar_blocks(rows: SelectedRows) -> Iterator[ScalarBlock]:
    """Yield the points of all selected curves, a bounded number at a time."""
    entries, lanes = _with_curves(rows)
    for part in grouping.batches(lanes, _POINTS_AT_ONCE):
        yield points(rows.index, entries[part])


def first_scalar(rows: SelectedRows) -> Summary | None:
    """Return the first selected summary that has a curve."""
    entries, _ = _with_curves(rows)
    return summary_at(rows.index, entries.item(0)) if len(entries) else None


def _with_curves(rows: SelectedRows) -> tuple[np.ndarray, np.ndarray]:
    """The selected entries that have curves, and how many each has."""
    lanes = rows.index.cached(Curves).lanes[rows.column("series")]
    return rows.entries[lanes > 0], lanes[lanes > 0]


def points(index: RunIndex, entries: np.ndarray) -> ScalarBlock:
    """Return the points of entries that have curves. A lane that is damaged has none."""
    curves, series = index.cached(Curves), index.column("series", entries)
    wall_times, bits = index.table_columns(entries, "wall_time", "bits")
    lanes, is_array = curves.lanes[series], index.column("chunk_count", entries) > 0
    firsts, is_there = np.cumsum(lanes) - lanes, np.ones(lanes.sum(), bool)
    values = []
    for number, own in grouping.groups(curves.dtype[series]):
        dtype = dtypes.from_name(curves.dtype_names[number])
        if curves.dtype_names[number] == dtypes.TEXT or dtype.hasobject:
            raise _not_a_scalar(index.series.values[series[own[0]]].tag)
        positions = grouping.ranges(firsts[own], lanes[own])
        column, in_array = np.zeros(len(positions), dtype), np.repeat(is_array[own], lanes[own])
        scalars, arrays = own[~is_array[own]], own[is_array[own]]
        if dtype.itemsize <= 8:  # A wider scalar is stored as an array.
            stored = bits[scalars].view(np.uint8).reshape(-1, 8)[:, : dtype.itemsize]
            column[~in_array] = np.ascontiguousarray(stored).view(dtype)[:, 0]
        if len(arrays):
            found = _lanes(index, entries[arrays], lanes[arrays], dtype)
            column[in_array], is_there[positions[in_array]] = found
        values.append((positions, column))
    block = ScalarBlock(
        tags=curves.names[grouping.ranges(curves.first_name[series], lanes)],
        steps=np.repeat(index.column("step", entries), lanes),
        ats=np.repeat(index.column("at", entries), lanes),
        wall_times=np.repeat(wall_times, lanes),
        values=values,
    )
    return block.take(is_there)


def _lanes(
    index: RunIndex, entries: np.ndarray, lanes: np.ndarray, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """The first `lanes` elements of each of these arrays, and a mask of those that are intact.

    Joining the index's copies of the chunks is several times quicker than reading each array as a
    summary. That is left for an array that has a gap, or a chunk that is too large to be copied.
    """
    chunks, counts = index.chunks_of(entries), index.column("chunk_count", entries)
    firsts, sizes = np.cumsum(counts) - counts, chunks["count"]
    before = np.cumsum(sizes) - sizes
    follows = chunks["position"] == before - np.repeat(before[firsts], counts)
    has_no_gap = np.logical_and.reduceat(follows, firsts).tolist()
    places = zip(chunks.file.tolist(), chunks.row.tolist(), strict=True)
    copies = [index.files[file].tables.chunk_row(row).inline() for file, row in places]

    data, is_there, done = bytearray(), np.ones(lanes.sum(), bool), 0
    bounds = [*firsts.tolist(), len(copies)]
    for number, wanted in enumerate(lanes.tolist()):
        parts, size = copies[bounds[number] : bounds[number + 1]], wanted * dtype.itemsize
        found = b"".join(parts)[:size] if has_no_gap[number] and None not in parts else b""
        if len(found) < size:
            summary = summary_at(index, entries.item(number))
            found, is_there[done : done + wanted] = _read_lanes(summary, wanted)
        data += found
        done += wanted
    return np.frombuffer(data, np.uint8).view(dtype), is_there


def _read_lanes(summary: Summary, lanes: int) -> tuple[bytes, np.ndarray]:
    if summary.kind != _kinds.SCALAR:
        values, intact = summary.read_intact()
        return values.ravel()[:lanes].tobytes(), intact.ravel()[:lanes]
    if summary.shape:
        raise _not_a_scalar(summary.tag)
    return summary.read().tobytes(), np.ones(1, bool)


def _not_a_scalar(tag: str) -> CorruptDataError:
    return CorruptDataError(f"{tag!r} is damaged: it is stored as a scalar, but is not one number.")


def curve_columns(
    selected: Sequence[SelectedRows], names: Collection[str] | None, labels: Sequence[str]
) -> Columns:
    """Return the columns of `Reader.scalars` for these curves, or for all.

    If "tag" is among the `labels`, a tag in `names` stands for all its lanes.
    """
    parts, values, count = [grouping.no_rows(_POINT) | {"at": np.zeros((0, 0), np.int64)}], [], 0
    for rows in selected:
        curves = rows.index.cached(Curves)
        wanted = set(curves.among(names) if names and "tag" in labels else names or ())
        has_others = names is not None and not wanted.issuperset(curve_names(rows))
        for block in scalar_blocks(rows):
            if has_others:
                block = block.take(np.fromiter(map(wanted.__contains__, block.tags), bool))
            part = {"tag": block.tags, "step": block.steps, "wall_time": block.wall_times}
            part["run"] = grouping.repeated(rows.run, len(block.steps))
            parts.append(part | {"at": rows.index.at_matrix(block.ats)})
            values += [(count + at, dtypes.widen(column)) for at, column in block.values]
            count += len(block.steps)
    found = grouping.concatenate(grouping.same_width(parts, "at", NO_POSITION))
    value = np.zeros(count, np.result_type(*{column.dtype for _, column in values} or [float]))
    with np.errstate(all="ignore"):
        for positions, column in values:
            value[positions] = column
    columns = {name: found[name] for name in (*labels, "step")} | grouping.at_columns(found["at"])
    return columns | {"wall_time": found["wall_time"], "value": value}
