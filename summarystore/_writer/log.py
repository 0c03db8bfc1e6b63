"""One writer's series of event files."""

import collections
import contextlib
import time
from collections.abc import Sequence

from summarystore._errors import SummaryStoreError
from summarystore._format.encoder import Encoder
from summarystore._format.framing import Buffer
from summarystore._format.records import Chunk, Note, Scalar, StockCopy
from summarystore._storage import DeletedError, Location, Sink, open_sink

_APPEND_BYTES = 1 << 20


class Log:
    """Appends records, and starts a new file when one is full. For one thread at a time."""

    _sink: Sink

    def __init__(self, folder: Location) -> None:
        self.is_open = False
        self._folder = folder
        self._encoder = Encoder()
        self._in_file = False
        self._waiting: list[Buffer] = []
        self._waiting_bytes = 0
        self._finished_files = 0
        # For each file that may not be durable, its number and its first such summary.
        self._at_risk: collections.deque[tuple[int, str, int]] = collections.deque()
        self.writer = self._encoder.writer
        self.unsynced_since: float | None = None
        """When, by `time.monotonic`, the oldest record came that is not on its way to storage."""

    def open(self) -> None:
        """Stores a first file, which is the only proof that the folder can be written to."""
        self._sink = open_sink(self._folder)
        self.is_open = True
        try:
            self._begin()
            self.sync()
        except BaseException:
            self.abandon()
            raise

    def add_scalars(self, batch: Sequence[Scalar]) -> None:
        self._make_room(batch[0][3], batch[0][0])
        self._hold(self._encoder.scalars(batch))

    def add(self, record: Chunk | StockCopy | Note) -> None:
        if isinstance(record, Chunk):
            self._make_room(record.array.tag, record.array.step)
        else:
            self._make_room()
        self._hold(self._encoder.record(record))

    def push(self) -> None:
        """Hands the sink the small records that were held back to share a system call."""
        if self._waiting:
            buffers, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._sink.append(buffers)

    def sync(self, *, wait: bool = True) -> None:
        """Makes every record so far durable. Without `wait`, uploads may still be under way."""
        if self._sink.segmented and self._in_file:
            self._end(closed=False)
        self.push()
        if wait or not self._sink.segmented:
            self._sink.sync()
            self._at_risk.clear()
        self.unsynced_since = None

    @property
    def is_uploading(self) -> bool:
        return self._sink.stored_files < self._finished_files

    def check(self) -> None:
        """Raises if an upload has failed."""
        self._sink.check()

    def what_is_safe(self, error: BaseException) -> str:
        """Says, after a failure, up to where the log is durable."""
        if isinstance(error, DeletedError):
            return "All that it held is gone, flushed or not"
        if not self.is_open:
            return "Nothing that this process wrote is stored"
        for file, tag, step in self._at_risk:
            if file >= self._sink.stored_files:
                return (
                    f"Everything written before {tag!r} at step {step} is safe, including all that "
                    "flush() acknowledged; that write and later ones may be missing"
                )
        return "All that flush() acknowledged is safe; later writes may be missing"

    def close(self) -> None:
        """Ends the last file with its index, durably."""
        try:
            if not self._in_file:
                self._begin()  # Only to say that nothing follows.
            self._end(closed=True)
            self._sink.sync()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Lets go of the sink without writing more."""
        self._waiting = []
        if self.is_open:
            with contextlib.suppress(SummaryStoreError):  # Either synced, or already reported.
                self._sink.close()

    def _make_room(self, tag: str | None = None, step: int = 0) -> None:
        encoder, at_risk = self._encoder, self._at_risk
        if self._in_file and (
            encoder.size_bytes >= self._sink.max_file_bytes or encoder.index_is_full
        ):
            self._end(closed=False)
        if tag is not None and not (at_risk and at_risk[-1][0] == self._finished_files):
            while at_risk and at_risk[0][0] < self._sink.stored_files:
                at_risk.popleft()
            at_risk.append((self._finished_files, tag, step))
        if not self._in_file:
            self._begin()
        if self.unsynced_since is None:
            self.unsynced_since = time.monotonic()

    def _begin(self) -> None:
        name, buffers = self._encoder.begin()
        self._sink.begin(name)
        self._in_file = True
        self._hold(buffers)

    def _end(self, *, closed: bool) -> None:
        self._hold(self._encoder.end(closed=closed))
        self.push()
        self._in_file = False
        self._sink.finish()
        self._finished_files += 1
        self.unsynced_since = None

    def _hold(self, buffers: list[Buffer]) -> None:
        self._waiting += buffers
        self._waiting_bytes += sum(map(len, buffers))
        if self._waiting_bytes >= _APPEND_BYTES:
            self.push()
