"""Where eager writes wait for the device, if compiled code writes to the same log.

The background thread must not do that waiting. The device may itself be waiting, in a compiled
write, for that thread to make room in the queue.
"""

import collections
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

_POLL_SECS = 0.002


class WaitingRoom:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entered = self._left = 0
        # Its thread starts on first use, and is joined before exit handlers run.
        self._executor = ThreadPoolExecutor(1, "summarystore-wait")
        self._waiting: collections.deque[tuple[Future[None], int]] = collections.deque()
        self._size_bytes = 0
        self._lock = threading.RLock()

    def enter(self, size_bytes: int, action: Callable[[], None]) -> None:
        """Runs `action`, which must not raise, after the earlier ones. Waits while full."""
        with self._lock:
            waiting = self._waiting
            while waiting and (
                waiting[0][0].done() or self._size_bytes + size_bytes > self._max_bytes
            ):
                waiting[0][0].result()
                self._size_bytes -= waiting.popleft()[1]
            try:
                future = self._executor.submit(self._serve, self._entered + 1, action)
            except RuntimeError:  # The interpreter is shutting down.
                return action()
            waiting.append((future, size_bytes))
            self._size_bytes += size_bytes
            self._entered += 1

    def drain(self, timeout_secs: float = math.inf) -> None:
        """Waits for what has entered so far. Takes no lock, so a signal handler can call it."""
        deadline, last = time.monotonic() + timeout_secs, self._entered
        while self._left < last and time.monotonic() < deadline:
            time.sleep(_POLL_SECS)

    def _serve(self, number: int, action: Callable[[], None]) -> None:
        try:
            action()
        finally:
            self._left = number
