"""Curves as columns, straight from the index: scalars, and the lanes of small arrays."""

import collections
from typing import NamedTuple

import numpy as np

from summarystore import _kinds
from summarystore._errors import CorruptDataError
from summarystore._format import dtypes
from summarystore._format.headers import Series
from summarystore._read import grouping
from summarystore._read.catalog import Catalog
from summarystore._read.rows import CHUNKS, Rows


class ScalarBlock(NamedTuple):
    """Points in order. `values` has a pair for each dtype: positions, and the values there."""

    tags: np.ndarray
    steps: np.ndarray
    wall_times: np.ndarray
    values: list[tuple[np.ndarray, np.ndarray]]


def curve_names(series: Series) -> list[str]:
    if series.curves > 1:
        return [f"{series.tag}/{lane}" for lane in range(series.curves)]
    return [series.tag] if series.curves or series.kind == _kinds.SCALAR else []


class Curves:
    """The names of a run's curves."""

    def __init__(self, catalog: Catalog) -> None:
        self.lanes = np.zeros(len(catalog.words.series), np.int32)
        """How many curves each series has."""
        self.of_tag: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self.tags_of: dict[str, set[str]] = collections.defaultdict(set)
        every = []
        for number in catalog.used_series:
            series = catalog.words.series.values[number]
            names = curve_names(series)
            self.lanes[number] = len(names)
            every += names
            for name in names:
                self.of_tag[series.tag][name] = None
                self.tags_of[name].add(series.tag)
        self.names, self.firsts = np.array(every, object), np.cumsum(self.lanes) - self.lanes


def block(catalog: Catalog, curves: Curves, numbers: np.ndarray) -> ScalarBlock:
    """The points of entries that have curves. A lane that is lost has none."""
    entries, series = catalog.entries.take(numbers), catalog.words.series.values
    wall_times, bits = catalog.columns(entries, "wall_time", "bits")
    lanes = curves.lanes[entries["series"]]
    firsts, is_there = np.cumsum(lanes) - lanes, np.ones(lanes.sum(), bool)
    names = catalog.words.dtypes.values
    values = []
    for number, at in grouping.groups(catalog.words.dtype_of[entries["series"]]):
        dtype = dtypes.from_name(names[number])
        if names[number] == dtypes.TEXT or dtype.hasobject:
            tag = series[entries["series"][at[0]]].tag
            raise CorruptDataError(f"{tag!r} is called a scalar, and is not one.")
        positions, is_array = grouping.ranges(firsts[at], lanes[at]), entries["chunks"][at] > 0
        column, of_array = np.zeros(len(positions), dtype), np.repeat(is_array, lanes[at])
        if dtype.itemsize <= 8:
            stored = bits[at[~is_array]].view(np.uint8).reshape(-1, 8)[:, : dtype.itemsize]
            column[~of_array] = np.ascontiguousarray(stored).view(dtype)[:, 0]
        if is_array.any():
            found = _lanes(catalog, numbers[at[is_array]], lanes[at[is_array]], dtype)
            column[of_array], is_there[positions[of_array]] = found
        values.append((positions, column))
    tags = curves.names[grouping.ranges(curves.firsts[entries["series"]], lanes)]
    steps, wall_times = np.repeat(entries["step"], lanes), np.repeat(wall_times, lanes)
    return take(ScalarBlock(tags, steps, wall_times, values), is_there)


def take(found: ScalarBlock, mask: np.ndarray) -> ScalarBlock:
    if mask.all():
        return found
    moved = np.cumsum(mask) - 1
    values = [(moved[at[mask[at]]], column[mask[at]]) for at, column in found.values]
    kept = [pair for pair in values if len(pair[0])]
    return ScalarBlock(found.tags[mask], found.steps[mask], found.wall_times[mask], kept)


def _lanes(
    catalog: Catalog, numbers: np.ndarray, lanes: np.ndarray, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """The first `lanes` elements of each of these arrays, and which of them are not lost."""
    entries = catalog.entries.take(numbers)
    refs, counts = catalog.chunks_of(entries), entries["chunks"]
    rows, firsts = Rows.at(catalog.files, CHUNKS, refs), np.cumsum(counts) - counts
    before = np.cumsum(rows["count"]) - rows["count"]
    follows = rows["position"] == before - np.repeat(before[firsts], counts)
    is_joined = np.logical_and.reduceat(follows, firsts)
    pieces = [catalog.files[file].tables.entry(row).inline() for file, row in refs.tolist()]
    data, is_there, done = bytearray(), np.ones(lanes.sum(), bool), 0
    columns = numbers, lanes, firsts, counts, is_joined
    for number, wanted, first, count, joined in zip(*(c.tolist() for c in columns), strict=True):
        parts, size = pieces[first : first + count], wanted * dtype.itemsize
        found = b"".join(parts)[:size] if joined and None not in parts else b""
        if len(found) < size:
            found, is_there[done : done + wanted] = _read(catalog, number, wanted)
        data += found
        done += wanted
    return np.frombuffer(data, np.uint8).view(dtype), is_there


def _read(catalog: Catalog, number: int, lanes: int) -> tuple[bytes, np.ndarray]:
    summary = catalog.summary(number)
    if summary.kind != _kinds.SCALAR:
        values, intact = summary.read_intact()
        return values.ravel()[:lanes].tobytes(), intact.ravel()[:lanes]
    if summary.shape:
        raise CorruptDataError(f"{summary.tag!r} is called a scalar, and is not one.")
    return summary.read().tobytes(), np.ones(1, bool)


def columns(blocks: list[ScalarBlock]) -> dict[str, np.ndarray]:
    """The blocks with their values in one array, of a dtype that plots and data frames take."""
    steps = np.concatenate([np.zeros(0, np.int64), *(each.steps for each in blocks)])
    wall_times = np.concatenate([np.zeros(0), *(each.wall_times for each in blocks)])
    parts, first = [], 0
    for each in blocks:
        parts += [(first + at, dtypes.widen(column)) for at, column in each.values]
        first += len(each.steps)
    value = np.zeros(len(steps), np.result_type(*{part.dtype for _, part in parts} or [float]))
    with np.errstate(all="ignore"):
        for positions, column in parts:
            value[positions] = column
    return {"step": steps, "wall_time": wall_times, "value": value}
