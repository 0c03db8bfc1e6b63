"""The byte-bounded queue between callers and the background thread."""

import collections
import contextlib
import queue
import threading
from typing import Any

# The consumer is woken at once for this much. Less can wait a moment and go in one batch.
_WAKE_BYTES = 256 << 10
_LINGER_SECS = 0.02
_NEVER = float("inf")


class ByteQueue:
    """Bytes count from `reserve` until `release`, so also while they are copied and written.

    Neither the consumer nor `put` takes a lock. A signal handler can therefore wait for the queue
    to drain, wherever it has interrupted a caller.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.items: collections.deque[Any] = collections.deque()
        # Running totals: callers change the first under the lock, and the consumer the second.
        self._reserved_bytes = 0
        self._released_bytes = 0
        self._lock = threading.RLock()
        self._waiting: collections.deque[queue.SimpleQueue[None]] = collections.deque()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake_at_bytes = _NEVER
        self._urgent = False
        self._closed = False

    def reserve(self, size_bytes: int, *, block: bool) -> bool:
        """Claims room. What is larger than the whole queue gets in when the queue is empty."""
        while not self._claim(size_bytes):
            self._wake(urgent=True)
            if not block:
                return False
            room: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._waiting.append(room)
            if self._claim(size_bytes):  # Room that came before we were in line.
                break
            room.get()
        return True

    def _claim(self, size_bytes: int) -> bool:
        with self._lock:
            used = self._reserved_bytes - self._released_bytes
            if used and used + size_bytes > self.max_bytes and not self._closed:
                return False
            self._reserved_bytes += size_bytes
            return True

    def cancel(self, size_bytes: int) -> None:
        """For a caller: gives back room that it will not use."""
        with self._lock:
            self._reserved_bytes -= size_bytes
        self._announce_room()

    def put(self, item: Any, *, urgent: bool = False) -> bool:
        """Adds an item whose room is reserved. False if it may have come after the last."""
        if self._closed:
            return False
        self.items.append(item)
        in_time = not self._closed
        if urgent or self._reserved_bytes - self._released_bytes >= self._wake_at_bytes:
            self._wake(urgent)
        return in_time

    def put_last(self, item: Any) -> None:
        self._closed = True
        self.items.append(item)
        self._wake(urgent=True)
        self._announce_room()

    def try_put(self, item: Any, size_bytes: int) -> bool:
        """Reserves and puts in one go. False if that needs waiting, or as for `put`."""
        with self._lock:
            used = self._reserved_bytes - self._released_bytes + size_bytes
            if used > self.max_bytes or self._closed:
                return False
            self._reserved_bytes += size_bytes
            self.items.append(item)
        if used >= self._wake_at_bytes:
            self._wake(urgent=False)
        return not self._closed

    def release(self, size_bytes: int) -> None:
        """For the consumer: frees the room of what it has written."""
        self._released_bytes += size_bytes
        self._announce_room()

    def wait(self, timeout: float | None) -> None:
        """For the consumer: returns when there is work, or after `timeout` seconds."""
        while not self._wake_ups.empty():
            self._wake_ups.get()
        # Each threshold is set before the look at the queue, so no item slips between the two.
        self._wake_at_bytes = 0
        if not self.items:
            self._sleep(timeout)
        self._wake_at_bytes = _WAKE_BYTES
        is_little = self._reserved_bytes - self._released_bytes < _WAKE_BYTES
        if self.items and is_little and not self._urgent:
            self._sleep(_LINGER_SECS)
        self._wake_at_bytes = _NEVER
        self._urgent = False

    def _sleep(self, timeout: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            self._wake_ups.get(timeout=timeout)

    def _wake(self, urgent: bool) -> None:
        self._urgent |= urgent
        self._wake_at_bytes = _NEVER
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def _announce_room(self) -> None:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._waiting)):
                self._waiting.popleft().put(None)
