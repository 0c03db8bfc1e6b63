"""The queues between callers and the background threads, and the count of the bytes in them.

Neither a consumer nor `Queue.put` takes a lock. A signal handler can therefore wait for a queue to
drain, wherever it has interrupted a caller.
"""

import collections
import contextlib
import queue
import threading
from typing import Any

_LINGER_SECS = 0.02
_BUSY, _LINGERING, _ASLEEP = range(3)


class Account:
    """Running totals of the bytes that have entered a queue, and that have been written.

    An entry carries the total up to itself, which is counted only once the entry is in the queue.
    So an exception between any two lines, such as Ctrl-C, leaks no room.
    """

    def __init__(self) -> None:
        self.added = self.released = 0
        self.lock = threading.RLock()

    @property
    def used(self) -> int:
        return max(0, self.added - self.released)


Entry = tuple[int, int, Any]
"""An account's number, its total or else 0, and an item.

Those of plain floats hold only tuples and numbers, which the garbage collector leaves alone.
"""


class Queue:
    def __init__(self) -> None:
        self.entries: collections.deque[Entry] = collections.deque()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._state, self._is_urgent = _BUSY, False

    def put(self, entry: Entry, urgent: bool) -> None:
        """What is not `urgent` waits a moment for more, to go in one batch."""
        self.entries.append(entry)
        if (urgent and not self._is_urgent) or self._state == _ASLEEP:
            self.wake(urgent)

    def wake(self, urgent: bool) -> None:
        self._is_urgent |= urgent
        if self._state != _BUSY and self._wake_ups.empty():
            self._wake_ups.put(None)

    def wait(self, timeout: float | None) -> None:
        """For the consumer: returns when there is work, or after `timeout` seconds."""
        # Each state is set before the look at the queue, so no entry slips between the two.
        self._state = _ASLEEP
        if not self.entries:
            self._sleep(timeout)
        self._state = _LINGERING
        while not self._wake_ups.empty():
            self._wake_ups.get()
        if self.entries and not self._is_urgent:
            self._sleep(_LINGER_SECS)
        self._state, self._is_urgent = _BUSY, False

    def _sleep(self, timeout: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            self._wake_ups.get(timeout=timeout)
