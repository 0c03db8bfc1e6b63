"""One writer's series of event files.

A `Log` has the format's `Encoder` number and frame each record, and appends the bytes to a sink
from `_storage`: a growing file on a disk, or a segment that is uploaded whole to a bucket. It
starts a new file when one is full, and ends each with an index.

A record goes from `add` to `_buffer`, where small ones gather, and from `_write_buffered` to the
sink. `sync` then makes it durable. Any of these may stand still for as long as storage is away.
For a local folder the path goes on at `DiskSink.append` in `_storage.sinks`. That calls
`Appender.append` in `_storage.disk`, which ends in `os.writev`.
"""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence

from summarystore._errors import SummaryStoreError
from summarystore._format.encoder import Encoder
from summarystore._format.framing import Buffer
from summarystore._format.records import OPENED, Chunk, Note, Scalars, StepStatistics, StockCopy
from summarystore._format.statistics import Gatherer
from summarystore._storage import Location, Outage, Sink, is_remote, open_sink

_APPEND_BYTES = 1 << 20  # Smaller records wait for each other, to share a system call.
_CHECK_UPLOADS_SECS = 0.25
# Rows of statistics wait for others to share a block with. A few wait longer, since a block's
# header weighs as much as ten of them.
_GATHER_SECS, _FEW_ROWS, _FEW_ROWS_SECS = 2.0, 64, 5.0
_GATHER_ROWS = 1 << 18
_GATHER_CALLS = 1 << 14


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FirstAtRisk:
    """The first summary in a file that may not be durable yet."""

    file_number: int
    tag: str
    step: int


class Log:
    """Appends records to the event files of one writer. Only one thread at a time may use it.

    Attributes:
        compresses: Whether its tensors are to be compressed.
        is_open: Whether it has a sink.
        writer: The random name by which readers know its files and records as one series.
        job: The job that its notes belong to.
        unsynced_since: When, by `time.monotonic`, the oldest record came that is not yet on its way
            to being durable.
    """

    _sink: Sink

    def __init__(
        self,
        folder: Location,
        job: str | None = None,
        outage: Outage | None = None,
        compress: bool | None = None,
    ) -> None:
        self.compresses = is_remote(folder) if compress is None else compress
        self.is_open = False
        self._folder, self._outage = folder, outage or Outage()
        self._encoder = Encoder(job, compresses=self.compresses)
        self._in_file = False
        self._buffered: list[Buffer] = []
        self._buffered_bytes = 0
        self._finished_files = 0
        self._gatherers: dict[tuple[str, int], Gatherer] = {}
        self._gathered_rows = self._gathered_calls = 0
        self._gathered_since = 0.0
        self._at_risk: collections.deque[_FirstAtRisk] = collections.deque()
        self.writer, self.job = self._encoder.writer, self._encoder.job
        self.unsynced_since: float | None = None

    def open(self) -> None:
        """Store a first file, which is the only proof that the folder can be written to."""
        self._sink = open_sink(self._folder, self._outage)
        self.is_open = True
        try:
            self.add(Note(wall_time=time.time(), fields={"event": OPENED}))
            self.sync()
        except BaseException:
            self.abandon()
            raise

    def add_scalars(self, batch: Sequence[Scalars]) -> None:
        """Add the scalars of many calls, which costs much less than adding each by itself."""
        self._ensure_file(batch[0].values[0].tag, batch[0].call.step)
        self._buffer(self._encoder.scalars(batch))

    def add(self, record: Chunk | StockCopy | Note | StepStatistics) -> None:
        """Add a record. The `values` of statistics are kept, and must not change afterwards."""
        if isinstance(record, StepStatistics):
            self._gather(record)
            return
        if isinstance(record, Chunk):
            self._ensure_file(record.array.tag, record.array.call.step)
        else:
            self._ensure_file()
        self._buffer(self._encoder.record(record))

    def push(self) -> None:
        """Hand the sink what is buffered and the statistics that are due, and check uploads."""
        if self._secs_to_gather() == 0:
            self._add_blocks()
        self._write_buffered()
        self._sink.check()

    def secs_to_push(self) -> float:
        """Return how soon `push` should be called although no record comes. It may be never."""
        if self.is_open and self._sink.stored_files < self._finished_files:
            return _CHECK_UPLOADS_SECS
        return self._secs_to_gather()

    def sync(self, *, wait: bool = True) -> None:
        """Make every record so far durable. Without `wait`, uploads may still be under way."""
        self._add_blocks()
        if self._sink.segmented and self._in_file:
            self._end(closed=False)
        self._write_buffered()
        if wait or not self._sink.segmented:
            self._sink.sync()
            self._at_risk.clear()
        self.unsynced_since = None

    def what_is_safe(self) -> str:
        """Say up to where the log is durable. Any thread may ask."""
        if not self.is_open:
            return "Nothing that this process wrote is stored"
        for first in self._at_risk.copy():
            if first.file_number >= self._sink.stored_files:
                return (
                    f"Everything written before {first.tag!r} at step {first.step} is safe, "
                    "including all that flush() acknowledged; that write and later ones may not "
                    "be stored"
                )
        return "All that flush() acknowledged is safe; later writes may not be stored"

    def close(self) -> None:
        """End the last file with its index, durably."""
        try:
            self._add_blocks()
            if not self._in_file:
                self._begin()  # This file only says that nothing follows.
            self._end(closed=True)
            self._sink.sync()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Let go of the sink without writing more."""
        self._buffered, self._gatherers = [], {}
        if self.is_open:
            with contextlib.suppress(SummaryStoreError):  # It is synced, or has been reported.
                self._sink.close()

    def _gather(self, statistics: StepStatistics) -> None:
        call, rows = statistics.call, statistics.rows
        if not rows:
            return
        self._ensure_file(rows[0].tag, call.step)
        if not self._gatherers:
            self._gathered_since = time.monotonic()
        key = call.job, call.host
        if key not in self._gatherers:
            self._gatherers[key] = Gatherer(job=call.job, host=call.host)
        self._gatherers[key].add(statistics)
        self._gathered_rows += len(rows)
        self._gathered_calls += 1
        is_full = self._gathered_rows >= _GATHER_ROWS or self._gathered_calls >= _GATHER_CALLS
        if is_full or self._secs_to_gather() == 0:
            self._add_blocks()
            self._write_buffered()

    def _secs_to_gather(self) -> float:
        """Return how much longer the rows of statistics wait, which may be for ever."""
        if not self._gatherers or self._sink.segmented:  # Nobody sees a segment before its end.
            return math.inf
        secs = _FEW_ROWS_SECS if self._gathered_rows < _FEW_ROWS else _GATHER_SECS
        return max(0, self._gathered_since + secs - time.monotonic())

    def _add_blocks(self) -> None:
        """Rows of statistics go into the file that was open when they came."""
        gatherers, self._gatherers = self._gatherers, {}
        self._gathered_rows = self._gathered_calls = 0
        for gatherer in gatherers.values():
            for block in gatherer.blocks():
                self._buffer(self._encoder.record(block))

    def _ensure_file(self, tag: str | None = None, step: int = 0) -> None:
        """See that a file with room is open for a record, which may be a summary's."""
        encoder, at_risk = self._encoder, self._at_risk
        if self._in_file and (
            encoder.size_bytes >= self._sink.max_file_bytes or encoder.index_is_full
        ):
            self._add_blocks()
            self._end(closed=False)
        if tag is not None and not (at_risk and at_risk[-1].file_number == self._finished_files):
            while at_risk and at_risk[0].file_number < self._sink.stored_files:
                at_risk.popleft()
            at_risk.append(_FirstAtRisk(file_number=self._finished_files, tag=tag, step=step))
        if not self._in_file:
            self._begin()
        if self.unsynced_since is None:
            self.unsynced_since = time.monotonic()

    def _begin(self) -> None:
        name, buffers = self._encoder.begin()
        self._sink.begin(name)
        self._in_file = True
        self._buffer(buffers)

    def _end(self, *, closed: bool) -> None:
        self._buffer(self._encoder.end(closed=closed, rolls_up=self._sink.segmented))
        self._write_buffered()
        self._in_file = False
        self._sink.finish()
        self._finished_files += 1
        self.unsynced_since = None

    def _buffer(self, buffers: list[Buffer]) -> None:
        """Keep framed bytes back until there are enough for a system call.

        Fewer are written by `push`, which the queue's thread calls whenever it runs out of work,
        and by `sync` and the end of a file.
        """
        self._buffered += buffers
        self._buffered_bytes += sum(map(len, buffers))
        if self._buffered_bytes >= _APPEND_BYTES:
            self._write_buffered()

    def _write_buffered(self) -> None:
        """Hand the buffered bytes to the sink, which writes them or adds them to its segment."""
        if self._buffered:
            buffers, self._buffered, self._buffered_bytes = self._buffered, [], 0
            self._sink.append(buffers)
