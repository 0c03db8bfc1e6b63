"""Learns what many segments hold from the few indexes that roll the others up."""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator

from summarystore._errors import SummaryStoreError
from summarystore._format import index, segments
from summarystore._format.index import Index, Indexed
from summarystore._read.files import EventFile

_FIRST_TAIL_BYTES = 64 << 10
_MAX_TAIL_BYTES = 4 << 20

Each = Callable[[Callable[[EventFile], Index | None], list[EventFile]], list[Index | None]]
"""Applies a function to files, side by side."""


def follow(files: Iterable[EventFile], each: Each) -> Iterator[tuple[EventFile, Index, Indexed]]:
    """Yields the files that an index describes, with that index and what it says of them.

    A file whose size is not the one that an index gives is looked at on its own. Those that are not
    yielded have no index that fits, or no name that gives their place among a writer's files.
    """
    unknown: dict[str, dict[int, EventFile]] = collections.defaultdict(dict)
    for file in files:
        if named := segments.parse_name(file.name):
            unknown[named[0]][named[1]] = file
    tails = _Tails()
    for turn in range(segments.MAX_LINKS + 3):
        # Alone, the first turn shows how much of a tail to ask for in the second.
        wanted = [
            (stem, number)
            for stem, numbered in unknown.items()
            for number in _tops(numbered, only_last=not turn)
        ]
        asked = [unknown[stem].pop(number) for stem, number in wanted]
        for (stem, _), file, found in zip(wanted, asked, each(tails.index_of, asked), strict=True):
            if found is None:
                continue
            yield file, found, found.own
            for earlier in found.earlier if stem.endswith(f".{found.writer}.") else ():
                listed = unknown[stem].get(earlier.number)
                if listed and listed.size_bytes == earlier.size_bytes:
                    yield unknown[stem].pop(earlier.number), found, earlier
    rest = [file for numbered in unknown.values() for file in numbered.values()]
    for file, found in zip(rest, each(tails.index_of, rest), strict=True):
        if found:
            yield file, found, found.own


def _tops(numbered: dict[int, EventFile], *, only_last: bool) -> Collection[int]:
    """The segments that no other of these is likely to roll up."""
    tops = [n for n in numbered if n + 1 not in numbered or (n + 1) % segments.ROUND == 0]
    if not only_last:
        return tops
    return {*sorted(tops)[-1:], *[n for n in sorted(tops) if (n + 1) % segments.ROUND == 0][-1:]}


class _Tails:
    """Asks for so much of a file's end that one request brings its index, going by the others."""

    def __init__(self) -> None:
        self._size_bytes = _FIRST_TAIL_BYTES

    def index_of(self, file: EventFile) -> Index | None:
        try:
            found = index.find(file.read, file.size_bytes, tail_bytes=self._size_bytes)
        except SummaryStoreError:
            return None  # It is met again, and reported, when the file is read on its own.
        if found:
            ample = min(_MAX_TAIL_BYTES, (file.size_bytes - found.own.size_bytes) * 3 // 2)
            self._size_bytes = max(self._size_bytes, ample)
        return found
