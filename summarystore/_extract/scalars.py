"""A run's scalars as CSV: every point, at full precision."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from summarystore._format import dtypes
from summarystore._reader.scalars import ScalarBlock

_HEADER = b"tag,step,wall_time,value\n"
# Apostrophes that the tag already had count too, so that taking one off always gives it back.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@＝＋－＠])")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # Some locales split on semicolons or tabs.
_ROWS_PER_WRITE = 8192


@dataclasses.dataclass(frozen=True)
class ScalarsCsv:
    blocks: Callable[[], Iterable[ScalarBlock]]

    def fingerprint(self) -> str:
        """Changes when the file would, and costs far less than making it."""
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update("\0".join(block.tags.tolist()).encode(errors="surrogatepass"))
            for column in (block.steps, block.wall_times, *(c for p in block.values for c in p)):
                digest.update(column.dtype.name.encode())
                digest.update(dtypes.as_bytes(column))
        return digest.hexdigest()

    def stream(self) -> Iterator[bytes]:
        yield _HEADER
        for block in self.blocks():
            columns = block.tags, block.steps, block.wall_times, _values(block)
            for first in range(0, len(block.steps), _ROWS_PER_WRITE):
                rows = zip(
                    *(c[first : first + _ROWS_PER_WRITE].tolist() for c in columns), strict=True
                )
                lines = [
                    f"{_cell(tag)},{step},{time!r},{value!s}\n" for tag, step, time, value in rows
                ]
                yield "".join(lines).encode(errors="backslashreplace")


def _values(block: ScalarBlock) -> np.ndarray:
    """Python's own numbers, whose text reads back exactly. One numpy dtype could not hold all."""
    values = np.empty(len(block.steps), object)
    for positions, column in block.values:
        values[positions] = (
            column.astype(np.uint8) if column.dtype == bool else dtypes.widen(column)
        )
    return values


@functools.lru_cache(maxsize=1 << 14)
def _cell(tag: str) -> str:
    text = "'" + tag if _FORMULA.match(tag) else tag
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
