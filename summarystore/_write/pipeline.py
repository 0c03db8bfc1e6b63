"""Admits writes to one log, and has those that wait for a device brought to the host in order."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from summarystore._write.log import Log
from summarystore._write.queue import Account, Queue
from summarystore._write.reports import Reports
from summarystore._write.worker import Barrier, Worker

_URGENT_BYTES = 256 << 10
_RECHECK_SECS = 0.1
_CALLERS, _CALLBACKS = range(2)


class Fetch(NamedTuple):
    """`run` waits for a device, gives what the worker is to write, and never raises."""

    run: Callable[[], Any]


class Pipeline:
    """Bytes count from `put` until they are written, so also while they wait on the device.

    The worker never waits for a device, which may itself be waiting, in a callback, for the worker
    to make room. A thread of its own does, and what comes after such a write queues behind it.
    Only callbacks overtake, and so count in an account of their own.
    """

    def __init__(self, log: Log, reports: Reports, max_bytes: int, flush_secs: float) -> None:
        self.is_ended = True
        """Whether it takes no more writes, or none yet."""
        self._max_bytes = max_bytes
        self._accounts = self._callers, self._callbacks = Account(), Account()
        self._on_device, self._on_host = Queue(), Queue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._closing = Barrier(close=True)
        self._closing.done.set()
        self._worker = Worker(log, self._on_host, self._release, reports, flush_secs)
        self._transfers = self.is_threaded = False

    def start(self, *, threaded: bool) -> None:
        """Without a thread, as at exit, the first write is stored at once and ends the log."""
        self.is_ended = False
        self._closing.done.clear()
        self.is_threaded = threaded and _start(self._worker.run, "summarystore-write")

    def try_put(self, item: Any, size_bytes: int) -> bool:
        """What `put` does in the commonest case, or else nothing."""
        account, others = self._accounts
        with account.lock:
            total = account.added + size_bytes
            used = total - account.released + others.added - others.released
            if (
                used > self._max_bytes
                or self.is_ended
                or self._on_device.entries
                or not self.is_threaded
            ):
                return False
            self._on_host.put((_CALLERS, total, item), used >= _URGENT_BYTES)
            account.added = total
        return True

    def put(self, make: Callable[[], Any], size_bytes: int, *, block: bool, overtake: bool) -> bool:
        """Queues what `make` gives once there is room. False if there is none, or no log.

        What is larger than the whole queue gets in when the queue is empty.
        """
        number = _CALLBACKS if overtake else _CALLERS
        account = self._accounts[number]
        while not self.is_ended:
            with account.lock:
                is_stuck = overtake and self._on_device.entries
                used = self._callbacks.used + (0 if is_stuck else self._callers.used)
                if not (used and size_bytes) or used + size_bytes <= self._max_bytes:
                    item, total = make(), account.added + size_bytes
                    target = self._on_host if overtake else self._queue_for(item)
                    if target is self._on_host and isinstance(item, Fetch):
                        item = item.run()
                    target.put((number, total, item), used + size_bytes >= _URGENT_BYTES)
                    account.added = total
                    break
            self._on_device.wake(urgent=True)
            self._on_host.wake(urgent=True)
            if not block:
                return False
            with contextlib.suppress(queue.Empty):
                self._room.get(timeout=_RECHECK_SECS)
        else:
            return False
        self._announce_room()  # Another caller may fit too.
        if not self.is_threaded:
            self.request(close=True)
        return True

    def request(self, *, close: bool, overtake: bool = False) -> threading.Event:
        """Asks for a flush or a close, and returns what is set once it is over. Takes no lock."""
        if self.is_ended:
            return self._closing.done
        self.is_ended = close = close or not self.is_threaded
        barrier = self._closing if close else Barrier(close=False)
        target = self._on_device if self._transfers and not overtake else self._on_host
        target.put((_CALLERS, 0, barrier), urgent=True)
        if not self.is_threaded:
            self._worker.run()
        return self._closing.done if self.is_ended else barrier.done

    def request_transfers(self) -> threading.Event:
        """Returns what is set once all that waits for a device now has come. Takes no lock."""
        done = threading.Event()
        if self._on_device.entries and not self.is_ended:
            self._on_device.put((_CALLERS, 0, Fetch(done.set)), urgent=True)
        if self.is_ended or not self._on_device.entries:
            done.set()
        return done

    def _queue_for(self, item: Any) -> Queue:
        if isinstance(item, Fetch) and self.is_threaded and not self._transfers:
            self._transfers = _start(self._transfer, "summarystore-transfer")
        waits = isinstance(item, Fetch) or self._on_device.entries
        return self._on_device if self._transfers and waits else self._on_host

    def _transfer(self) -> None:
        entries, item = self._on_device.entries, None
        while item is not self._closing:
            if not entries:
                self._on_device.wait(None)
                continue
            number, total, item = entries[0]  # It stays, so that later writes queue behind it.
            item = item.run() if isinstance(item, Fetch) else item
            is_urgent = not total or self._callers.used >= _URGENT_BYTES
            self._on_host.put((number, total, item), is_urgent)
            entries.popleft()
            item = item if item is self._closing else None

    def _release(self, number: int, total: int) -> None:
        account = self._accounts[number]
        account.released = max(account.released, total)
        self._announce_room()

    def _announce_room(self) -> None:
        if self._room.empty():
            self._room.put(None)


def _start(loop: Callable[[], None], name: str) -> bool:
    try:
        threading.Thread(target=loop, name=name, daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no threads during shutdown.
        return False
    return True
