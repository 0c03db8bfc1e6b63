"""A cache with a budget in bytes."""

import collections
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# Charged for every entry, so that many tiny ones are bounded too.
_OVERHEAD_BYTES = 1024


class _Entry(NamedTuple):
    value: Any
    stamp: Hashable
    size_bytes: int


class Cache:
    """Keeps the most recently used values. Threads that want the same one share its making."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._used_bytes = 0
        self._entries: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
        self._pending: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def get(
        self,
        key: Hashable,
        make: Callable[[], T],
        size_bytes: Callable[[T], int],
        stamp: Hashable = None,
    ) -> T:
        """The value under `key`, made anew if there is none or it was made with another stamp."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None and entry.stamp == stamp:
                self._entries.move_to_end(key)
                return entry.value
            theirs = self._pending.get((key, stamp))
            if theirs is None:
                mine = self._pending[key, stamp] = Future()
        if theirs is not None:
            return theirs.result()
        try:
            value = make()
            self._keep(key, _Entry(value, stamp, size_bytes(value) + _OVERHEAD_BYTES))
            mine.set_result(value)
            return value
        except BaseException as error:
            mine.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._pending[key, stamp]

    def peek(self, key: Hashable) -> Any:
        """The value under `key` whatever its stamp, for building on; None if there is none."""
        entry = self._entries.get(key)
        return None if entry is None else entry.value

    def _keep(self, key: Hashable, entry: _Entry) -> None:
        if entry.size_bytes > self._budget_bytes:
            return
        with self._lock:
            if key in self._entries:
                self._used_bytes -= self._entries.pop(key).size_bytes
            self._entries[key] = entry
            self._used_bytes += entry.size_bytes
            while self._used_bytes > self._budget_bytes:
                self._used_bytes -= self._entries.popitem(last=False)[1].size_bytes
