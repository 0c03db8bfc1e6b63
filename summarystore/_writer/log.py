"""One writer's series of event files."""

import time
from collections.abc import Sequence

from summarystore._format.encoder import Encoder
from summarystore._format.framing import Buffer
from summarystore._format.records import Chunk, Note, Scalar, StockCopy
from summarystore._storage import Location, open_sink

_APPEND_BYTES = 1 << 20


class Log:
    """Appends records, and starts a new file when one is full. For one thread at a time."""

    def __init__(self, folder: Location) -> None:
        self._sink = open_sink(folder)
        self._encoder = Encoder()
        self._in_file = False
        self._waiting: list[Buffer] = []
        self._waiting_bytes = 0
        self.writer = self._encoder.writer
        self.unsynced_since: float | None = None
        """When, by `time.monotonic`, the oldest record that is not yet durable came."""
        try:
            self._begin()
            self.push()
        except BaseException:
            self.abandon()
            raise

    def add_scalars(self, batch: Sequence[Scalar]) -> None:
        self._make_room()
        self._hold(self._encoder.scalars(batch))

    def add(self, record: Chunk | StockCopy | Note) -> None:
        self._make_room()
        self._hold(self._encoder.record(record))

    def push(self) -> None:
        """Hands the sink the small records that were held back to share a system call."""
        if self._waiting:
            buffers, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._sink.append(buffers)

    def sync(self) -> None:
        """Returns once every record so far is durable."""
        if self._sink.segmented and self._in_file:
            self._end(closed=False)
        self.push()
        self._sink.sync()
        self.unsynced_since = None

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
        self._sink.close()

    def _make_room(self) -> None:
        encoder = self._encoder
        if self._in_file and (
            encoder.size_bytes >= self._sink.max_file_bytes or encoder.index_is_full
        ):
            self._end(closed=False)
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

    def _hold(self, buffers: list[Buffer]) -> None:
        self._waiting += buffers
        self._waiting_bytes += sum(map(len, buffers))
        if self._waiting_bytes >= _APPEND_BYTES:
            self.push()
