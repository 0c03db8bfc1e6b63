"""Numbers this process's writes in the order in which they execute."""

import collections
import itertools
import os
import threading
from collections.abc import Callable

_count = itertools.count(1).__next__


def next_dispatch() -> int:
    """The number of a write that executes now."""
    if _pending:
        with _lock:
            _number_ready()
    return _count()


class Pending:
    """The place of an eager write whose arrays the device has yet to compute.

    It comes after the compiled writes dispatched before it, which have not all run, and before
    those dispatched after it. So it is numbered when it is first seen to be ready.
    """

    def __init__(self, ready: Callable[[], bool]) -> None:
        self._ready: Callable[[], bool] | None = ready
        self._order = 0
        with _lock:
            _pending.append(self)
            _number_ready()

    def order(self) -> int:
        """Its number. Call this once the arrays are ready."""
        with _lock:
            while not self._order:
                _pending.popleft()._number()
        return self._order

    def _number(self) -> None:
        self._order, self._ready = _count(), None


def _number_ready() -> None:
    while _pending and _pending[0]._ready is not None and _pending[0]._ready():
        _pending.popleft()._number()


def arrive(step: int, ordered: bool) -> int:
    """The number of a compiled write that has just reached the host.

    Unordered writes arrive in no useful order, so a run of them at one step ties.
    """
    global _tie
    with _lock:
        _number_ready()
        if not ordered and _tie is not None and _tie[0] == step:
            return _tie[1]
        order = _count()
        _tie = None if ordered else (step, order)
        return order


def occurrence(key: tuple[str, int], first_step: int, last_step: int) -> int:
    """Tells apart the repeats of a step at one site and device, alike in every process.

    It grows only when the steps stop rising, so a process that misses a write stays in line.
    """
    with _lock:
        latest, count = _occurrences.get(key, (None, 0))
        if latest is not None and first_step <= latest:
            count += 1
        _occurrences[key] = (last_step, count)
        return count


_lock = threading.RLock()
_pending: collections.deque[Pending] = collections.deque()
_tie: tuple[int, int] | None = None
_occurrences: dict[tuple[str, int], tuple[int, int]] = {}

if hasattr(os, "register_at_fork"):
    # A child has no device to ask, and so never needs the lock that another thread may have held.
    os.register_at_fork(after_in_child=_pending.clear)
