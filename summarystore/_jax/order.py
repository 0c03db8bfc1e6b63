"""Numbers this process's writes in the order in which they execute, and gives calls their ids.

The order is what lets a reader say which of a step's NaNs came first. A call's id is what joins the
shards that several devices or hosts store of it, so those have to arrive at the same id without
talking to each other. Importing this module does not import jax.
"""

import collections
import functools
import hashlib
import itertools
import os
import threading
from collections.abc import Callable

import numpy as np

from summarystore import _arrays
from summarystore._errors import SummaryStoreError

_LAUNCH_KEY = "summarystore/job"
_LAUNCH_TIMEOUT_MS = 60_000

has_callbacks = False
"""Whether this process has compiled a write that is numbered only when the device gets to it."""

_numbers = itertools.count(1)
_lock = threading.RLock()
_unnumbered: collections.deque["Reservation"] = collections.deque()
_tie: tuple[int, int] | None = None  # The step and the number of the latest unordered callback.
_repeats: dict[tuple[str, int], tuple[int, int]] = {}
_openings: collections.Counter[str] = collections.Counter()
_first_id = int.from_bytes(os.urandom(8)) >> 1
_is_forked = False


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


def shared_call_id(name: str, device: int, first_step: int, last_step: int) -> int:
    """Return an id that every device derives alike for its part of one call.

    `name` names the write and its devices. A step may be written more than once, so the id also
    counts how often the steps have failed to rise. Unlike a count of all calls, that stays in line
    with the other processes if this one misses a write.
    """
    with _lock:
        latest, repeats = _repeats.get((name, device), (None, 0))
        if latest is not None and first_step <= latest:
            repeats += 1
        _repeats[name, device] = last_step, repeats
    return digest(name, repeats, first_step)


def job_of_next_writer(folder: str) -> str:
    """Return the job of a new writer, which every host's n-th writer on this folder shares."""
    # A forked child cannot reach the other hosts through the client that it has inherited.
    if _is_forked or not _arrays.is_distributed():
        return os.urandom(8).hex()
    _openings[folder] += 1
    return f"{digest(folder, _openings[folder]):016x}"


def digest(*parts: object) -> int:
    """Return 63 bits that all processes derive alike from the parts, and no other launch does."""
    text = repr((_launch(), parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


@functools.cache
def _launch() -> str:
    """Return a random name that the processes of one `jax.distributed` job share."""
    import jax

    from summarystore._jax.compat import internals

    mine = os.urandom(8).hex()
    if not jax.distributed.is_initialized():
        if jax.process_count() > 1:  # The hosts of a TPU pod find each other by themselves.
            raise SummaryStoreError(
                f"This job has {jax.process_count()} processes, and without a coordinator they "
                "cannot agree on which of their shards belong together. Call "
                "jax.distributed.initialize() in each, before any other JAX call and before you "
                "open the Writer."
            )
        return mine
    client = internals.coordinator() if internals else None
    if client is not None:
        # The first to ask decides, so no process waits for another.
        try:
            client.key_value_set(_LAUNCH_KEY, mine)
        except jax.errors.JaxRuntimeError:
            return str(client.blocking_key_value_get(_LAUNCH_KEY, _LAUNCH_TIMEOUT_MS))
        return mine
    from jax.experimental import multihost_utils

    with jax.core.eval_context():
        shared = multihost_utils.broadcast_one_to_all(np.frombuffer(mine.encode(), np.uint8))
    return np.asarray(shared, np.uint8).tobytes().decode()


def _after_fork_in_child() -> None:
    """Start afresh, since a child has no device and none of JAX's threads."""
    global has_callbacks, _first_id, _is_forked, _lock
    has_callbacks, _is_forked, _lock = False, True, threading.RLock()
    _first_id = int.from_bytes(os.urandom(8)) >> 1
    _unnumbered.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
