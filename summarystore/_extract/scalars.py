"""A run's scalars as CSV: every point, at full precision."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from summarystore import _kinds
from summarystore._extract import csv_text
from summarystore._extract.planned import Aggregate, line_for
from summarystore._format import dtypes
from summarystore._read import View
from summarystore._read.scalars import ScalarBlock

_MAX_KEPT_POINTS = 1 << 20


def plan(path: str, view: View, log_bytes: float) -> Aggregate | None:
    """Returns None if there are no points."""
    first = view.first_scalar()
    if first is None:
        return None
    # Both the fingerprint and the file need the blocks, which take about 40 bytes a point.
    blocks: Callable[[], Iterable[ScalarBlock]] = view.scalar_blocks
    if view.scalar_count <= _MAX_KEPT_POINTS:
        blocks = list(blocks()).copy
    # This changes when the file would, and costs far less than making it.
    digest, count = hashlib.sha256(), 0
    for block in blocks():
        count += len(block.steps)
        digest.update("\0".join(block.tags.tolist()).encode(errors="surrogatepass"))
        for column in (block.steps, block.wall_times, *(c for p in block.values for c in p)):
            digest.update(column.dtype.name.encode())
            digest.update(dtypes.as_bytes(column))
    line = line_for(path, view.run, _kinds.SCALAR, first.source, digest.hexdigest())
    return Aggregate({**line, "count": count}, functools.partial(_stream, blocks), log_bytes)


def _stream(blocks: Callable[[], Iterable[ScalarBlock]]) -> Iterator[bytes]:
    yield csv_text.header(["tag", "step", "wall_time", "value"])
    for block in blocks():
        tags = csv_text.repeated_texts(block.tags)
        steps, times = csv_text.cells(block.steps), csv_text.times(block.wall_times)
        yield csv_text.rows([tags, steps, times, _values(block)])


def _values(block: ScalarBlock) -> list[str]:
    """Each dtype is printed by itself, since no one dtype could hold all the others exactly."""
    cells = np.empty(len(block.steps), object)
    for positions, column in block.values:
        cells[positions] = csv_text.cells(column)
    return cells.tolist()
