"""An event file to read from. Every record that the reader fetches passes through `EventFile.read`.

`discovery` makes the `EventFile`s, `file_index` learns what they hold, and summaries fetch their
records from them. A caller that knows which records it is about to ask for says so with
`expecting`, and neighbours are then fetched with one request.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, TypeVar

from summarystore._errors import CorruptDataError
from summarystore._format import framing, gzipped
from summarystore._read.losses import Loss, error_for
from summarystore._storage import Location
from summarystore._threads import Pool

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_REMOTE_THREADS = 16
# Downloading a gap of this size takes less time than another request.
_MAX_GAP_BYTES = 256 << 10
_MAX_WINDOW_BYTES = 40 << 20  # This holds a whole segment.
# On a disk a gap soon costs more than another read, and a window should fit the processor's cache.
_MAX_LOCAL_GAP_BYTES = 16 << 10
_MAX_LOCAL_WINDOW_BYTES = 1 << 20
_KEPT_WINDOWS = 2  # The items of a batch may alternate between two files.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EventFile:
    """An event file, plain or gzipped, as it was when its folder was listed."""

    is_event_file: ClassVar[bool] = True
    """False for a projector's configuration, which is beside the log but read as part of it."""

    location: gzipped.Readable
    name: str
    """The path, relative to the one that the reader was given."""
    run: str
    size_bytes: int
    version: str
    gzip_bytes: int = 0
    """The stored size, if the file is gzipped. Other sizes and offsets then count its content."""
    noticed: set[Loss] = dataclasses.field(default_factory=set, compare=False, repr=False)
    """The damage that reading summaries has run into."""

    @property
    def is_local(self) -> bool:
        return self.location.local_path is not None

    def read(self, offset: int, size: int) -> bytes:
        if size <= 0:
            return b""
        if self.gzip_bytes:
            return gzipped.opened(self.location, self.version, self.gzip_bytes).read(offset, size)
        return self.location.read(offset, size)

    def payload(self, offset: int, size: int) -> memoryview:
        """Return the payload of the record in this range, once its checksum holds."""
        window = _expected.get({}).get((self.name, offset, size))
        if window is None or window.records == 1:
            return framing.payload_of(self.read(offset, size))
        start = offset - window.start
        return framing.payload_of(window.load(window)[start : start + size])

    def damaged(
        self, offset: int, size: int, reason: str, tag: str | None, step: int | None
    ) -> CorruptDataError:
        """Remember that a summary's record is damaged, and return the error to raise."""
        loss = self.loss(reason, start=offset, end=offset + size, tag=tag, step=step)
        self.noticed.add(loss)
        return error_for(loss)

    def loss(
        self,
        reason: str,
        *,
        start: int | None = None,
        end: int | None = None,
        tag: str | None = None,
        step: int | None = None,
    ) -> Loss:
        """Describe damage to this file. What is missing has no bytes to give as a range."""
        return Loss(
            run=self.run, file=self.name, start=start, end=end, reason=reason, tag=tag, step=step
        )


def map_files(root: Location, work: Callable[[_In], _Out], inputs: Sequence[_In]) -> list[_Out]:
    """Do `work` for some files below `root`: in threads, if each request takes a round trip."""
    if root.local_path is None and len(inputs) > 1:
        with Pool(_REMOTE_THREADS, "summarystore-read") as pool:
            return list(pool.map(work, inputs))
    return list(map(work, inputs))


@dataclasses.dataclass(eq=False, kw_only=True)
class _ReadWindow:
    """A range of a file that is fetched once for all the expected records in it."""

    file: EventFile
    start: int
    end: int
    load: Callable[["_ReadWindow"], memoryview]
    """Fetches the bytes, through a cache that all windows of one `expecting` share."""
    records: int = 1

    def should_grow_to(self, file: EventFile, start: int, end: int, *, gaps: bool) -> bool:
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


_expected = contextvars.ContextVar[dict[tuple[str, int, int], _ReadWindow]]("expected")
"""The window of each expected record, by its file's name, its offset and its size."""


@contextlib.contextmanager
def expecting(spans: Iterable[tuple[EventFile, int, int]], *, gaps: bool = True) -> Iterator[None]:
    """Within this block, fetch neighbouring records together when this thread asks for one.

    Args:
        spans: The file, offset and size of each record that will be read, all of one log.
        gaps: If false, only records that touch are joined, so no other byte is fetched.
    """

    @functools.lru_cache(_KEPT_WINDOWS)
    def load(window: _ReadWindow) -> memoryview:
        return memoryview(window.file.read(window.start, window.end - window.start))

    windows, window = {}, None
    for file, offset, size in sorted(spans, key=lambda span: (span[0].name, span[1])):
        if window and window.should_grow_to(file, offset, offset + size, gaps=gaps):
            window.end = max(window.end, offset + size)
            window.records += 1
        else:
            window = _ReadWindow(file=file, start=offset, end=offset + size, load=load)
        windows[file.name, offset, size] = window
    token = _expected.set(windows)
    try:
        yield
    finally:
        _expected.reset(token)
        load.cache_clear()  # The cache and its windows refer to each other.
