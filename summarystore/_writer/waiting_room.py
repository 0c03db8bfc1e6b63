"""Where eager writes wait for the device, if compiled code writes to the same log.

The background thread must not do that waiting. The device may itself be waiting, in a compiled
write, for that thread to make room in the queue.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class WaitingRoom:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._process = os.getpid()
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
                waiting.append((self._executor.submit(action), size_bytes))
                self._size_bytes += size_bytes
            except RuntimeError:  # The interpreter is shutting down.
                action()

    def drain(self) -> None:
        if os.getpid() == self._process:  # A forked child has neither the thread nor its work.
            with contextlib.suppress(IndexError):
                self._waiting[-1][0].result()
