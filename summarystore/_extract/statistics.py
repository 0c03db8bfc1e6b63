"""A run's statistics as CSV, for the tags that were written with `stats_every`."""

import functools
import hashlib
from collections.abc import Iterator

import numpy as np

from summarystore import _kinds
from summarystore._extract import csv_text
from summarystore._extract.planned import Aggregate, line_for
from summarystore._format import dtypes
from summarystore._read import View

_MEASURES = ("min", "max", "mean", "rms", "zero_fraction", "nan_count", "inf_count")


def plan(path: str, view: View, log_bytes: float) -> Aggregate | None:
    """Returns None if there are no rows."""
    digest, count = hashlib.sha256(), 0
    for block in view.statistics_blocks():
        count += len(block["step"])
        digest.update("\0".join(block["tag"].tolist()).encode(errors="surrogatepass"))
        for name in ("step", "at", *_MEASURES):
            digest.update(dtypes.as_bytes(np.ascontiguousarray(block[name])))
    if not count:
        return None
    source = view.files[0].file.name
    line = line_for(path, view.run, _kinds.STATISTICS, source, digest.hexdigest())
    return Aggregate({**line, "count": count}, functools.partial(_stream, view), log_bytes)


def _stream(view: View) -> Iterator[bytes]:
    yield csv_text.header(["tag", "step", "at", *_MEASURES])
    for block in view.statistics_blocks():
        for first in range(0, len(block["step"]), csv_text.ROWS_PER_WRITE):
            part = {name: c[first : first + csv_text.ROWS_PER_WRITE] for name, c in block.items()}
            places = [csv_text.repeated_texts(part["tag"]), csv_text.cells(part["step"])]
            measures = [csv_text.cells(part[name]) for name in _MEASURES]
            yield csv_text.rows(
                [*places, list(map(_at, map(tuple, part["at"].tolist()))), *measures]
            )


@functools.lru_cache(maxsize=4096)
def _at(padded: tuple[int, ...]) -> str:
    """As in a file's name: `3`, or `3,1`."""
    return csv_text.text(",".join(str(position) for position in padded if position != -1))
