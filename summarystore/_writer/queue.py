"""The byte-bounded queue between callers and the background thread."""

import collections
import threading
from typing import Any

# The consumer is woken at once for this much. Less can wait a moment and go in one batch.
_WAKE_BYTES = 256 << 10
_LINGER_SECS = 0.02


class ByteQueue:
    """Bytes count from `reserve` until `release`, so also while they are copied and written."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.items: collections.deque[Any] = collections.deque()
        # Re-entrant, because a signal handler may flush on a thread that is inside `put`.
        self._lock = threading.RLock()
        self._has_room = threading.Condition(self._lock)
        self._has_work = threading.Condition(self._lock)
        self._used_bytes = 0
        self._wake_at_bytes: float = float("inf")
        self._urgent = False
        self._closed = False

    def reserve(self, size_bytes: int, *, block: bool) -> bool:
        """Claims room. What is larger than the whole queue gets in when the queue is empty."""
        with self._lock:
            while self._used_bytes and self._used_bytes + size_bytes > self.max_bytes:
                self._wake()
                if not block:
                    return False
                self._has_room.wait()
            self._used_bytes += size_bytes
            return True

    def put(self, item: Any, *, urgent: bool = False, last: bool = False) -> bool:
        """Adds an item whose room is reserved. False if the last item has already been put."""
        with self._lock:
            if self._closed:
                return False
            self._closed = last
            self.items.append(item)
            if urgent or self._used_bytes >= self._wake_at_bytes:
                self._wake(urgent)
            return True

    def try_put(self, item: Any, size_bytes: int) -> bool:
        """Reserves and puts in one go, if that needs no waiting."""
        with self._lock:
            used = self._used_bytes + size_bytes
            if used > self.max_bytes or self._closed:
                return False
            self._used_bytes = used
            self.items.append(item)
            if used >= self._wake_at_bytes:
                self._wake(urgent=False)
            return True

    def release(self, size_bytes: int) -> None:
        with self._lock:
            self._used_bytes -= size_bytes
            self._has_room.notify_all()

    def wait(self, timeout: float | None) -> None:
        """For the consumer: returns when there is work, or after `timeout` seconds."""
        with self._lock:
            if not self.items:
                self._wake_at_bytes = 0
                self._has_work.wait(timeout)
            if self.items and not self._urgent and self._used_bytes < _WAKE_BYTES:
                self._wake_at_bytes = _WAKE_BYTES
                self._has_work.wait(_LINGER_SECS)
            self._urgent = False

    def _wake(self, urgent: bool = True) -> None:
        self._urgent |= urgent
        self._wake_at_bytes = float("inf")
        self._has_work.notify()
