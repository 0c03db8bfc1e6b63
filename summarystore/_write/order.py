"""Numbers this process's writes in the order in which they execute.

The order is what lets a reader say which of a step's NaNs came first. A write on the host takes its
number at once, a callback when it runs, and a program's outputs by a `Reservation`.
"""

import collections
import itertools
import os
import threading
from collections.abc import Callable

has_callbacks = False
"""Whether this process has compiled a write that is numbered only when the device gets to it."""

_numbers = itertools.count(1)
_lock = threading.RLock()
_unnumbered: collections.deque["Reservation"] = collections.deque()
_tie: tuple[int, int] | None = None  # The step and the number of the latest unordered callback.
_first_id = int.from_bytes(os.urandom(8)) >> 1


def now() -> int:
    """Return the number of a write that executes now."""
    if _unnumbered:
        with _lock:
            _number_those_ready()
    return next(_numbers)


def of_callback(step: int, is_ordered: bool) -> int:
    """Return the number of a callback that is running. Unordered ones at one step tie."""
    global _tie
    with _lock:
        if not is_ordered and _tie is not None and _tie[0] == step:
            return _tie[1]
        number = now()
        _tie = None if is_ordered else (step, number)
        return number


class Reservation:
    """Consecutive numbers for writes whose arrays the device has yet to compute.

    These writes come after the callbacks that were dispatched before them, which have not all run,
    and before those dispatched later. So in a process that has callbacks, they get their numbers
    only when they are first seen to be ready.
    """

    def __init__(self, count: int, is_ready: Callable[[], bool]) -> None:
        self._count, self._first, self.is_ready = count, 0, is_ready
        if not has_callbacks:
            self.take_numbers()
            return
        with _lock:
            _unnumbered.append(self)
            _number_those_ready()

    def first(self) -> int:
        """Return the first number. Call this only once the arrays are ready."""
        with _lock:
            while not self._first:
                _unnumbered.popleft().take_numbers()
        return self._first

    def take_numbers(self) -> None:
        # This is a single call into C, so no other thread takes a number in between.
        last = next(itertools.islice(_numbers, self._count - 1, None))
        self._first = last - self._count + 1
        self.is_ready = lambda: True  # The earlier function holds an array.


def _number_those_ready() -> None:
    while _unnumbered and _unnumbered[0].is_ready():
        _unnumbered.popleft().take_numbers()


def call_id(number: int) -> int:
    """Return the id of a call that no other device has a part in, given its number."""
    return _first_id + number


def _after_fork_in_child() -> None:
    """Start afresh, since a child has no device and none of JAX's threads."""
    global has_callbacks, _first_id, _lock
    has_callbacks, _lock = False, threading.RLock()
    _first_id = int.from_bytes(os.urandom(8)) >> 1
    _unnumbered.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
