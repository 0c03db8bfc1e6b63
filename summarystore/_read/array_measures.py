"""The statistics of stored arrays, from the tables: a batch of images costs no step for each."""

import contextlib
import math
from typing import Any

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._format import codecs, headers, stats
from summarystore._format.stats import Measures
from summarystore._format.tables import FOREIGN, Tables
from summarystore._read import grouping
from summarystore._read.catalog import Catalog
from summarystore._read.rows import CHUNKS, Rows
from summarystore._read.summary import body_of
from summarystore._read.vocabulary import Numbering

_UNKNOWN = (math.nan,) * 5 + (0, 0, -1)
WIDTH = len(_UNKNOWN)
"""A row is the min, max, mean and rms, the zeros, NaNs and Infs, and the number of elements."""


def of(catalog: Catalog, numbers: np.ndarray) -> np.ndarray:
    """A row for each entry. Whole arrays of ours are read in bulk, and the rest as summaries."""
    entries, found = catalog.entries.take(numbers), np.tile(_UNKNOWN, (len(numbers), 1))
    in_bulk = entries["complete"] & (catalog.columns(entries, "seq")[0] != FOREIGN)
    try:
        if in_bulk.any():
            found[in_bulk] = _in_bulk(catalog, entries[in_bulk])
    except (CorruptDataError, *headers.MALFORMED):
        in_bulk[:] = False  # One malformed header must not hide the others.
    for position in np.flatnonzero(~in_bulk).tolist():
        with contextlib.suppress(CorruptDataError):
            body = body_of(catalog.summary(numbers.item(position)))
            found[position] = np.array(_row(*body.measures), float)
    return found


def _in_bulk(catalog: Catalog, entries: np.ndarray) -> np.ndarray:
    refs = catalog.chunks_of(entries)
    rows = Rows.at(catalog.files, CHUNKS, refs)
    is_main = rows.numbered("series", lambda of_file, line: not of_file.series(line).member) != 0
    owners = np.repeat(np.arange(len(entries)), entries["chunks"])[is_main]
    rows = Rows.at(catalog.files, CHUNKS, refs[is_main])
    boxes, box_of = rows.parsed("box")
    counts = _counts(rows, boxes, box_of)
    measures = [stats.from_json(box["stats"]) if "stats" in box else None for box in boxes]
    measured = np.flatnonzero(np.array([each is not None for each in measures])[box_of])

    found = np.tile(_UNKNOWN, (len(entries), 1))
    found[owners[measured]] = np.array([_row(each, 0) for each in measures], float)[
        box_of[measured]
    ]
    in_parts = measured[np.bincount(owners[measured])[owners[measured]] > 1]
    for owner, at in grouping.groups(owners[in_parts]):
        parts = zip(box_of[in_parts[at]].tolist(), counts[in_parts[at]].tolist(), strict=True)
        merged = stats.merge_measures([(m, (), n) for box, n in parts if (m := measures[box])])
        found[owner] = np.array(_row(merged, 0), float)
    found[:, -1] = np.bincount(owners, counts, len(entries))
    return found


def _counts(rows: Rows, boxes: list[Any], box_of: np.ndarray) -> np.ndarray:
    """How many elements each chunk's statistics cover: its own, or those of its items' sources."""
    sources: Numbering[tuple[int, bool]] = Numbering()

    def source(of_file: Tables, row: int) -> int:
        array = of_file.entry(row).array()
        return sources.add((math.prod(array.source.shape) if array.source else -1, array.batch))

    source_of = rows.described("array", source)
    source_size, batch = np.array(sources.values, np.int64)[source_of].T
    shapes = [[0] if b["codec"] == codecs.PADDING else b.get("extent", b["size"]) for b in boxes]
    sizes = [(math.prod(shape), shape[0] if shape else 1) for shape in shapes]
    elements, items = np.array(sizes, np.int64)[box_of].T
    return np.where(source_size < 0, elements, source_size * np.where(batch, items, 1))


def _row(measured: Measures | None, count: int) -> tuple[float | None, ...]:
    if measured is None:
        return (*_UNKNOWN[:-1], count)
    found, rms, zeros = measured
    return found.min, found.max, found.mean, rms, zeros, found.nan_count, found.inf_count, count
