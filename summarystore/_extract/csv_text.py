"""The CSV files of an extraction: a run's scalars and statistics, and the fields of a tag's items.

Numbers read back exactly, and text stays text in a spreadsheet. Each file is made a block of rows
at a time, and each block a column at a time, since a call for each cell would be most of the cost.
"""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
import numpy as np

from summarystore._format import dtypes
from summarystore._read.grouping import Columns
from summarystore._read.rows import SelectedRows
from summarystore._read.scalars import Curves, scalar_blocks
from summarystore._read.statistics import statistics_blocks

_ROWS_PER_BLOCK = 8192
MEASURES = ("min", "max", "mean", "rms", "zero_fraction", "nan_count", "inf_count")

# Apostrophes that the text already had count too, so that taking one off always gives it back.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@＝＋－＠])")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # Some locales split on semicolons or tabs.


def scalars(selected: SelectedRows) -> Iterator[bytes]:
    """Yield scalars.csv, which has every selected point at full precision."""
    ats = _cells_of_ats(selected)
    yield header(["tag", "step", "wall_time", "value", *([] if ats is None else ["at"])])
    for block in scalar_blocks(selected):
        # Each dtype is printed by itself, since no one dtype could hold all the others exactly.
        values = np.empty(len(block.steps), object)
        for positions, column in block.values:
            values[positions] = cells(column)
        for part in _parts(len(values)):
            tags = list(map(text, block.tags[part].tolist()))
            steps, times = cells(block.steps[part]), cells(block.wall_times[part])
            columns = [tags, steps, times, values[part].tolist()]
            yield rows(columns if ats is None else [*columns, ats[block.ats[part]].tolist()])


def _cells_of_ats(selected: SelectedRows) -> np.ndarray | None:
    """Return the cell for each of the run's `at`, or None if no curve was written in a loop.

    That goes by the whole run, so that extractions with different filters have the same columns.
    """
    index = selected.index
    if not any(index.ats.values):
        return None
    ats = np.array([text(spell_at(at)) for at in index.ats.values], object)
    with_curves = np.flatnonzero(index.cached(Curves).lanes[index.entries["series"]])
    return ats if any(ats[np.unique(index.column("at", with_curves))]) else None


def scalars_fingerprint(selected: SelectedRows) -> tuple[str, int]:
    """Return a text that changes when scalars.csv would, and the number of its rows.

    This costs far less than making the file. Manifests hold hashes of it, so it must not change.
    """
    digest, count, ats = hashlib.sha256(), 0, _cells_of_ats(selected)
    for block in scalar_blocks(selected):
        if ats is not None:
            digest.update("\0".join(ats[block.ats].tolist()).encode())
        count += len(block.steps)
        digest.update("\0".join(block.tags.tolist()).encode(errors="surrogatepass"))
        for column in (block.steps, block.wall_times, *(c for pair in block.values for c in pair)):
            digest.update(column.dtype.name.encode())
            digest.update(dtypes.as_bytes(column))
    return digest.hexdigest(), count


def statistics(selected: SelectedRows) -> Iterator[bytes]:
    """Yield statistics.csv, which has a row for each executed write of the selected tags."""

    @functools.lru_cache(maxsize=4096)
    def at(padded: tuple[int, ...]) -> str:
        return text(spell_at(position for position in padded if position != -1))

    yield header(["tag", "step", "at", *MEASURES])
    for block in _measured_blocks(selected):
        for part in _parts(len(block["step"])):
            tags = list(map(text, block["tag"][part].tolist()))
            ats = list(map(at, map(tuple, block["at"][part].tolist())))
            measures = [cells(block[name][part]) for name in MEASURES]
            yield rows([tags, cells(block["step"][part]), ats, *measures])


def statistics_fingerprint(selected: SelectedRows) -> tuple[str, int]:
    """Return for statistics.csv what `scalars_fingerprint` returns for scalars.csv."""
    digest, count = hashlib.sha256(), 0
    for block in _measured_blocks(selected):
        count += len(block["step"])
        digest.update("\0".join(block["tag"].tolist()).encode(errors="surrogatepass"))
        for name in ("step", "at", *MEASURES):
            digest.update(dtypes.as_bytes(np.ascontiguousarray(block[name])))
    return digest.hexdigest(), count


def _measured_blocks(selected: SelectedRows) -> Iterator[Columns]:
    """Yield the statistics of those selected tags that were written with `stats_every`."""
    tags = selected.index.tag_names.values
    return statistics_blocks(selected.narrow([tags[n] for n in selected.statistics_tags.tolist()]))


def fields(
    columns: Mapping[str, np.ndarray], chosen: list[int], file_names: list[str] | None = None
) -> Iterator[bytes]:
    """Yield the `chosen` rows of the columns: table.csv, or with `file_names` metadata.csv."""
    yield header(columns if file_names is None else ["file_name", *columns])
    for part in _parts(len(chosen)):
        first = [] if file_names is None else [list(map(_path, file_names[part]))]
        yield rows(first + [cells(column[chosen[part]]) for column in columns.values()])


def spell_at(at: Iterable[int]) -> str:
    """Spell a place in the loops as a file's name does: `3`, or `3,1`."""
    return ",".join(map(str, at))


def _parts(count: int) -> Iterator[slice]:
    return (slice(first, first + _ROWS_PER_BLOCK) for first in range(0, count, _ROWS_PER_BLOCK))


def header(names: Iterable[str]) -> bytes:
    return rows([[text(name)] for name in names])


def rows(columns: Sequence[Sequence[str]]) -> bytes:
    """Join columns of finished cells into lines."""
    lines = "\n".join(map(",".join, zip(*columns, strict=True)))
    return (lines + "\n").encode(errors="backslashreplace")


def cells(column: np.ndarray) -> list[str]:
    """Return the cells for a column of any dtype. None becomes an empty cell."""
    if column.dtype.kind in "OU":
        return list(map(_cell, column.tolist()))
    column = column.astype(np.uint8) if column.dtype == bool else dtypes.widen(column)
    if column.dtype.kind == "c" or column.dtype.itemsize > 8 or not len(column):
        return list(map(str, column.tolist()))
    # Printing numbers is most of a row's cost, and msgspec is three times as quick as `repr`. It
    # gives the same digits, but has no NaN, and spells what `repr` gives an exponent differently.
    numbers = column.tolist()
    found = msgspec.json.encode(numbers)[1:-1].decode().split(",")
    if column.dtype.kind == "f":
        with np.errstate(invalid="ignore"):  # A signalling NaN is no fault here.
            size = np.abs(column, dtype=np.float64)
        is_plain = (size == 0) | ((size >= 1e-4) & (size < 1e16))
        for position in np.flatnonzero(~is_plain).tolist():
            found[position] = repr(numbers[position])
    return found


def _cell(value: object) -> str:
    if isinstance(value, str):
        return text(value)
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


@functools.lru_cache(maxsize=1 << 14)  # A column of tags holds a few texts many times over.
def text(value: str) -> str:
    """Return the cell for a text, with an apostrophe before what a spreadsheet would run."""
    return _quoted("'" + value if _FORMULA.match(value) else value)


def _path(relative: str) -> str:
    """Return the cell for a path. It gets `./` in place of an apostrophe, so it still opens."""
    return _quoted("./" + relative if _FORMULA.match(relative) else relative)


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell
