"""The callers' side of the background thread: admits work, and reports what became of it."""

import copy
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from summarystore._format.records import Note, Scalar
from summarystore._storage import Location
from summarystore._writer.leaves import Leaf
from summarystore._writer.log import Log
from summarystore._writer.pieces import Piece, settle, warn
from summarystore._writer.queue import ByteQueue
from summarystore._writer.worker import ENTRY_BYTES, Barrier, Job, Worker

Arrival = tuple[int, tuple[int, ...], Sequence[Leaf]]
"""A step, a place in its execution order, and the leaves that were written there."""


class Pipeline:
    """Any thread may call any method. Only `flush`, `close` and `raise_if_failed` raise."""

    def __init__(
        self, folder: Location, max_queue_bytes: int, on_full: str, flush_secs: float
    ) -> None:
        self._block = on_full == "block"
        self._queue = ByteQueue(max_queue_bytes)
        self.worker = Worker(Log(folder), self._queue, flush_secs)
        self._lock = threading.RLock()
        self._closing: Barrier | None = None
        self._drops: dict[tuple[str | None, str], dict[str, Any]] = {}
        self.dropped = 0
        """How many summaries a full queue has cost."""

    def submit_scalar(self, scalar: tuple[Any, ...]) -> None:
        """Takes a plain tuple in the layout of `Scalar`."""
        if not self._queue.try_put(scalar, ENTRY_BYTES) and self._admit(
            ENTRY_BYTES, scalar[0], [scalar[3]]
        ):
            self._put(scalar, ENTRY_BYTES, [scalar[3]])

    def submit(
        self, step: int, order: tuple[int, ...], leaves: Sequence[Leaf], *, copy: bool
    ) -> None:
        """Takes leaves whose arrays are on the host. Without `copy`, they must never change."""
        wall_time = time.time()
        for group, size_bytes in self._groups(leaves):
            tags = [leaf.tag for leaf in group]
            if not self._admit(size_bytes, step, tags):
                continue
            try:
                values = [settle(step, wall_time, order, leaf, copy=copy) for leaf in group]
            except BaseException:
                self._queue.release(size_bytes)
                raise
            self._put(Job(values.copy, size_bytes), size_bytes, tags)

    def defer(
        self, size_bytes: int, tags: Sequence[str], fetch: Callable[[], Iterable[Arrival]]
    ) -> None:
        """Takes a write whose arrays `fetch` brings to the host, on the background thread."""
        wall_time = time.time()
        size_bytes += ENTRY_BYTES * len(tags)

        def values() -> list[Piece | Scalar]:
            return [
                settle(step, wall_time, order, leaf, copy=False)
                for step, order, leaves in fetch()
                for leaf in leaves
            ]

        if self._admit(size_bytes, None, tags):
            self._put(Job(values, size_bytes), size_bytes, tags)

    def note(self, **fields: Any) -> None:
        """Records in the log something that was knowingly not stored."""
        self._queue.put(Note(time.time(), fields))

    def flush(self, timeout: float | None = None) -> bool:
        """Waits until all that was taken is durable. False if `timeout` passed first."""
        self._note_drops()
        barrier = Barrier(close=False)
        with self._lock:
            if not self._queue.put(barrier, urgent=True):
                barrier = self._closing or barrier
        return self._wait(barrier, timeout)

    def close(self, timeout: float | None = None) -> bool:
        """Like `flush`, and ends the log."""
        self._note_drops()
        with self._lock:
            if self._closing is None:
                self._closing = Barrier(close=True)
                self._queue.put(self._closing, urgent=True, last=True)
        return self._wait(self._closing, timeout)

    def raise_if_failed(self) -> None:
        """Raises a storage failure every time, and the failure of a single write once."""
        worker = self.worker
        failure, worker.failure = worker.broken or worker.failure, worker.broken
        if failure is not None:
            raise copy.copy(failure) from failure.__cause__

    def _wait(self, barrier: Barrier, timeout: float | None) -> bool:
        done = barrier.done.wait(timeout)
        self.raise_if_failed()
        return done

    def _groups(self, leaves: Sequence[Leaf]) -> Iterable[tuple[list[Leaf], int]]:
        """Cuts a write that is larger than the queue, so that it is not copied all at once."""
        group: list[Leaf] = []
        total = 0
        for leaf in leaves:
            size = leaf.content.data.nbytes + ENTRY_BYTES
            if group and total + size > self._queue.max_bytes:
                yield group, total
                group, total = [], 0
            group.append(leaf)
            total += size
        if group:
            yield group, total

    def _admit(self, size_bytes: int, step: int | None, tags: Sequence[str]) -> bool:
        if self._queue.reserve(size_bytes, block=self._block):
            return True
        with self._lock:
            if not self.dropped:
                warn(
                    f"The queue is full, so {tags[0]!r} was dropped, and more may be. Raise "
                    "max_queue_bytes, write less, or use on_full='block'."
                )
            self.dropped += len(tags)
            for tag in tags:
                self._drops.setdefault((tag, "full"), {"step": step, "count": 0})["count"] += 1
        return False

    def _put(self, item: Any, size_bytes: int, tags: Sequence[str]) -> None:
        if not self._queue.put(item):
            self._queue.release(size_bytes)
            warn(f"{tags[0]!r} was not stored: another thread closed the writer during the write.")

    def _note_drops(self) -> None:
        with self._lock:
            drops, self._drops = self._drops, {}
        for (tag, reason), fields in drops.items():
            self.note(event="dropped", reason=reason, tag=tag, **fields)
