"""Fetches neighbouring records with one read, for a caller that knows what it will ask for."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Protocol

# Downloading a gap of this size takes less time than another request.
_MAX_GAP_BYTES = 256 << 10
_MAX_WINDOW_BYTES = 40 << 20  # A whole segment.
# On a disk a gap is soon dearer than a read, and a window should stay in the processor's cache.
_MAX_LOCAL_GAP_BYTES = 16 << 10
_MAX_LOCAL_WINDOW_BYTES = 1 << 20
_KEPT_WINDOWS = 2  # Items may alternate between files.


class NamedFile(Protocol):
    """A file whose name is its own within the log."""

    @property
    def name(self) -> str: ...
    @property
    def is_local(self) -> bool: ...
    def read(self, offset: int, size: int) -> bytes: ...


@dataclasses.dataclass(eq=False)
class _Window:
    file: NamedFile
    start: int
    end: int
    uses: int = 1

    def reaches(self, file: NamedFile, start: int, end: int, *, gaps: bool) -> bool:
        """Whether it pays to grow to this range, which starts no earlier than the window."""
        if file.name != self.file.name:
            return False
        if end <= self.end:
            return True
        gap, size = start - self.end, end - self.start
        if gap > 0 and not gaps:
            return False
        if file.is_local:
            return gap <= _MAX_LOCAL_GAP_BYTES and size <= _MAX_LOCAL_WINDOW_BYTES
        return gap <= _MAX_GAP_BYTES and size <= _MAX_WINDOW_BYTES


class _Plan:
    def __init__(self, spans: Iterable[tuple[NamedFile, int, int]], *, gaps: bool) -> None:
        self.windows: dict[tuple[str, int, int], _Window] = {}
        self.load = functools.lru_cache(_KEPT_WINDOWS)(_load)
        window = None
        for file, offset, size in sorted(spans, key=lambda span: (span[0].name, span[1])):
            end = offset + size
            if window is not None and window.reaches(file, offset, end, gaps=gaps):
                window.end = max(window.end, end)
                window.uses += 1
            else:
                window = _Window(file, offset, end)
            self.windows[file.name, offset, size] = window


def _load(window: _Window) -> memoryview:
    return memoryview(window.file.read(window.start, window.end - window.start))


_current: contextvars.ContextVar[_Plan | None] = contextvars.ContextVar("plan", default=None)


@contextlib.contextmanager
def expecting(spans: Iterable[tuple[NamedFile, int, int]], *, gaps: bool = True) -> Iterator[None]:
    """Within this block, this thread's reads of these ranges of one log's files are pooled.

    Without `gaps`, only ranges that touch are, and no byte between them is fetched.
    """
    token = _current.set(_Plan(spans, gaps=gaps))
    try:
        yield
    finally:
        _current.reset(token)


def lookup(file: NamedFile, offset: int, size: int) -> memoryview | None:
    """Returns the range, if it was expected together with others."""
    plan = _current.get()
    if plan is None:
        return None
    window = plan.windows.get((file.name, offset, size))
    if window is None or window.uses == 1:
        return None
    start = offset - window.start
    return plan.load(window)[start : start + size]
