"""One writer's series of event files."""

import collections
import contextlib
import time
from collections.abc import Sequence

from summarystore._errors import SummaryStoreError
from summarystore._format.encoder import Encoder
from summarystore._format.framing import Buffer
from summarystore._format.records import OPENED, Chunk, Note, Scalars, Statistics, StockCopy
from summarystore._format.statistics import Gatherer
from summarystore._storage import DeletedError, Location, Sink, open_sink

_APPEND_BYTES = 1 << 20
# Rows of statistics wait for others to share a block with. A few wait longer, since a block's
# header weighs as much as ten of them.
_GATHER_SECS, _FEW_ROWS, _FEW_ROWS_SECS = 2.0, 64, 5.0
_GATHER_ROWS = 1 << 18
_GATHER_CALLS = 1 << 14


class Log:
    """Appends records, and starts a new file when one is full. For one thread at a time."""

    _sink: Sink

    def __init__(self, folder: Location, job: str | None = None) -> None:
        self.is_open = False
        self._folder = folder
        self._encoder = Encoder(job)
        self._in_file = False
        self._waiting: list[Buffer] = []
        self._waiting_bytes = 0
        self._finished_files = 0
        self._gatherers: dict[tuple[str, int], Gatherer] = {}
        self._gathered_rows = self._gathered_calls = 0
        self._gathered_since = 0.0
        # For each file that may not be durable, its number and its first such summary.
        self._at_risk: collections.deque[tuple[int, str, int]] = collections.deque()
        self.writer, self.job = self._encoder.writer, self._encoder.job
        self.unsynced_since: float | None = None
        """When, by `time.monotonic`, the oldest record came that is not on its way to storage."""

    def open(self) -> None:
        """Stores a first file, which is the only proof that the folder can be written to."""
        self._sink = open_sink(self._folder)
        self.is_open = True
        try:
            self.add(Note(time.time(), {"event": OPENED}))
            self.sync()
        except BaseException:
            self.abandon()
            raise

    def add_scalars(self, batch: Sequence[Scalars]) -> None:
        call, values = batch[0]
        self._make_room(values[0][0], call[3])
        self._hold(self._encoder.scalars(batch))

    def add(self, record: Chunk | StockCopy | Note | Statistics) -> None:
        """Keeps the `values` of statistics, which must not change afterwards."""
        if isinstance(record, Statistics):
            self._gather(record)
            return
        if isinstance(record, Chunk):
            self._make_room(record.array.tag, record.array.call.step)
        else:
            self._make_room()
        self._hold(self._encoder.record(record))

    @property
    def due(self) -> float | None:
        """When, by `time.monotonic`, `push` will store the rows of statistics that are waiting."""
        if not self._gatherers or self._sink.segmented:  # Nobody sees a segment before its end.
            return None
        is_few = self._gathered_rows < _FEW_ROWS
        return self._gathered_since + (_FEW_ROWS_SECS if is_few else _GATHER_SECS)

    def push(self) -> None:
        """Hands the sink what was held back to share a system call, and statistics that are due."""
        if self._is_due():
            self._add_blocks()
        self._append()

    def sync(self, *, wait: bool = True) -> None:
        """Makes every record so far durable. Without `wait`, uploads may still be under way."""
        self._add_blocks()
        if self._sink.segmented and self._in_file:
            self._end(closed=False)
        self._append()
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
            return "What it held may be gone, flushed or not"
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
            self._add_blocks()
            if not self._in_file:
                self._begin()  # Only to say that nothing follows.
            self._end(closed=True)
            self._sink.sync()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Lets go of the sink without writing more."""
        self._waiting, self._gatherers = [], {}
        if self.is_open:
            with contextlib.suppress(SummaryStoreError):  # Either synced, or already reported.
                self._sink.close()

    def _gather(self, statistics: Statistics) -> None:
        call, rows, _ = statistics
        if not rows:
            return
        self._make_room(rows[0].tag, call.step)
        if not self._gatherers:
            self._gathered_since = time.monotonic()
        key = call.job, call.host
        if key not in self._gatherers:
            self._gatherers[key] = Gatherer(*key)
        self._gatherers[key].add(statistics)
        self._gathered_rows += len(rows)
        self._gathered_calls += 1
        is_full = self._gathered_rows >= _GATHER_ROWS or self._gathered_calls >= _GATHER_CALLS
        if is_full or self._is_due():
            self._add_blocks()
            self._append()

    def _is_due(self) -> bool:
        return (due := self.due) is not None and due <= time.monotonic()

    def _add_blocks(self) -> None:
        """Rows of statistics go into the file that was open when they came."""
        gatherers, self._gatherers = self._gatherers, {}
        self._gathered_rows = self._gathered_calls = 0
        for gatherer in gatherers.values():
            for block in gatherer.blocks():
                self._hold(self._encoder.record(block))

    def _make_room(self, tag: str | None = None, step: int = 0) -> None:
        encoder, at_risk = self._encoder, self._at_risk
        if self._in_file and (
            encoder.size_bytes >= self._sink.max_file_bytes or encoder.index_is_full
        ):
            self._add_blocks()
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
        self._hold(self._encoder.end(closed=closed, rolls_up=self._sink.segmented))
        self._append()
        self._in_file = False
        self._sink.finish()
        self._finished_files += 1
        self.unsynced_since = None

    def _hold(self, buffers: list[Buffer]) -> None:
        self._waiting += buffers
        self._waiting_bytes += sum(map(len, buffers))
        if self._waiting_bytes >= _APPEND_BYTES:
            self._append()

    def _append(self) -> None:
        if self._waiting:
            buffers, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._sink.append(buffers)
