"""The queue between the threads that write and the thread that stores.

`put` returns as soon as a write is queued. The queue is bounded in bytes, so a slow disk slows the
caller down instead of filling memory. One background thread takes the entries in the order in which
they came, and hands them to `encode.WriteAppender`, where the path of a write goes on.

An entry's arrays may still be on a device. The background thread never waits for those, because
that device may be blocked in a callback, which in turn waits for room in this queue. Instead it
*sets the entry aside*, along with those that follow it, while a second thread fetches the arrays.
A callback's write *overtakes* whatever is set aside, and those bytes do not count against it. So a
callback only ever waits for storage, and never for a device.

    put, put_from_device → `_inbox` → `_ready` → `_store` → `WriteAppender.add`
    put_fetch            → `_inbox` → `_aside`, until `_fetch` has run → `_ready`, and on as above
    with nothing ready:    `_wait_for_work` → `WriteAppender.drain_while_idle` → `Log.push`

The last line is how a small write reaches the disk: it is buffered until the queue runs empty.

While storage is away, the background thread stands still inside the sink, and the queue fills up.
A caller who waits, for room or for a request, gets an error once the outage is older than the
deadline. The entries stay where they are, and are stored when storage is back. Fetches go on
meanwhile, since most of what a step has reserved for `keep` turns out not to be due.

The background thread and `request` take none of the callers' locks, except to record a failure. A
signal handler can therefore drain the queue wherever it has interrupted a caller.
"""

import collections
import dataclasses
import functools
import logging
import math
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._storage import DeletedError, Location, Outage
from summarystore._threads import Bell, Pool
from summarystore._write import shutdown
from summarystore._write.budget import Budgets
from summarystore._write.encode import Storable, WriteAppender
from summarystore._write.failures import Failures, describe
from summarystore._write.log import Log
from summarystore._write.model import Write

ENTRY_BYTES = 1024
"""What a summary counts for in the queue, beside its data."""

# Waking the background thread for each small write would have it fight the caller for the GIL. So
# it lingers for more to come, unless the queue holds this many bytes or someone is waiting.
_LINGER_SECS = 0.02
_HURRY_BYTES = 256 << 10
_RECHECK_SECS = 0.1  # How often a caller who waits looks for room, and for an outage.

Request = Literal["arrive", "flush", "close"]
"""What to wait for: that earlier entries are on the host, durable, or durable in a closed log."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueueOptions:
    """The options of a `Writer`, which documents them."""

    max_bytes: int
    blocks: bool
    flush_secs: float
    max_nonfinite: int
    handle_signals: bool
    compress: bool | None


class _QueueEntry(msgspec.Struct, kw_only=True, gc=False):
    """Something to store, or a request. The garbage collector is spared going through these.

    Attributes:
        items: What to store.
        size_bytes: The room that it takes, from when it is queued until it is in the log.
        unused_bytes: How much of that room its fetch has given back, since less was due.
        fetch: Waits for a device, and returns the items, as `_Fetch.run` in `_jax.fetch` does. It
            is None once they are here.
        overtakes: Whether it goes ahead of the entries that are set aside.
        ignores_limit: Whether it gets in although there is no room.
        request: What to do when the entry's turn comes.
        done: Rings once the request has been met.
    """

    items: Sequence[Storable] = ()
    size_bytes: int = 0
    unused_bytes: int = 0
    fetch: Callable[[], Sequence[Write]] | None = None
    overtakes: bool = False
    ignores_limit: bool = False
    request: Request | None = None
    done: Bell | None = None


class WriteQueue:
    """One writer's queue. Compiled code holds on to this, and may outlive the `Writer`.

    Until the queue is closed, a write that finds no thread and no log starts them. That serves a
    forked child, a pickled copy, an exit handler, and compiled code whose `Writer` was collected.

    Attributes:
        folder: Where the log goes.
        options: The writer's options.
        job: The name of this opening of a writer, which the hosts of a job share.
        handle: The number that stands for the writer in a jitted function's arguments.
        owner: Returns the `Writer`, while there is one.
        is_closed: Whether the user has closed the writer.
        holds_for_others: Whether it has taken a write that may turn out to be another writer's.
        failures: What has gone wrong.
        budgets: Which bad steps are kept.
    """

    def __init__(self, folder: Location, options: QueueOptions, *, job: str) -> None:
        self.folder, self.options, self.job = folder, options, job
        self.handle = -1
        self.owner: Callable[[], Any] = lambda: None
        self.is_closed = self.holds_for_others = False
        self._hurry_bytes = min(_HURRY_BYTES, options.max_bytes // 2)
        self.reset()
        by_job[job] = self

    def reset(self) -> None:
        """Start empty. A forked child calls this to leave the parent's writes to the parent."""
        self.failures = Failures()
        self.budgets = Budgets(self.options.max_nonfinite, self.failures)
        self._inbox: collections.deque[_QueueEntry] = collections.deque()
        self._admitting = threading.RLock()  # Callers hold this while they claim room.
        self._running = threading.Lock()  # This is held while there is a background thread.
        self._work, self._hurry, self._room = Bell(), Bell(), Bell()
        self._added_bytes = 0
        self._is_overfull = False
        self._unfetched: collections.deque[_QueueEntry] = collections.deque()
        self._fetching = threading.Lock()  # It keeps fetches in order, and guards `_unused_bytes`.
        self._unused_bytes = 0
        # The background thread has a pool of its own, so that it waits for no lock of a caller's.
        self._callers_fetcher = Pool(1, "summarystore-fetch")
        # Only the background thread changes the rest.
        self._released_bytes = self._aside_bytes = 0
        self._aside: collections.deque[_QueueEntry] = collections.deque()
        self._ready: collections.deque[_QueueEntry] = collections.deque()
        self._appender: WriteAppender | None = None
        self._outage = Outage(logging.getLogger("summarystore").warning)

    def open(self) -> None:
        """Store a first file from the calling thread, so that a bad folder raises here."""
        appender = self._new_appender()
        appender.open()
        self._appender = appender
        self._start()
        shutdown.opened(self)

    def _new_appender(self) -> WriteAppender:
        log = Log(self.folder, self.job, self._outage, self.options.compress)
        return WriteAppender(log, self.failures, self._is_awaited)

    # The callers' side.

    def put(self, make: Callable[[], Storable], size_bytes: int) -> bool:
        """Queue what `make` returns, once there is room. Return False if it is dropped instead.

        Raises:
            SummaryStoreError: There is no room, and an outage is older than the deadline.
        """
        return self._admit(_QueueEntry(size_bytes=size_bytes), make)

    def put_fetch(self, fetch: Callable[[], Sequence[Write]], size_bytes: int) -> bool:
        """Queue writes that are still on a device. `fetch` waits for them, and must not raise.

        Their step has been dispatched, so an error now would cost the caller its results, and its
        arguments may have been donated. Where `put` would raise, this lets the entry in beyond the
        limit. The error then comes before the next step or write, from `wait_if_overfull`.
        """
        entry = _QueueEntry(size_bytes=size_bytes, fetch=fetch)
        try:
            return self._admit(entry)
        except SummaryStoreError:
            self._is_overfull = entry.ignores_limit = True
            return self._admit(entry)

    def put_from_device(self, write: Write) -> None:
        """Queue a write that a device has brought, ahead of those that still wait for one."""
        arrays = [array for each in write.values for array in each.value.arrays.values()]
        size_bytes = sum([array.nbytes for array in arrays]) + ENTRY_BYTES * max(1, len(arrays))
        size_bytes += write.statistics.values.nbytes if write.statistics else 0
        entry = _QueueEntry(size_bytes=size_bytes, overtakes=True)
        try:
            # Past the deadline it does not wait at all, or the job would crawl from write to write.
            if self._admit(entry, lambda: write, waiting_since=-math.inf):
                return
        except SummaryStoreError as error:
            self.failures.overflow(error)
        self.failures.drop(write.tags(), write.call.step)

    def wait_if_overfull(self) -> None:
        """Wait or raise as a write would, if `put_fetch` has gone beyond the limit."""
        if self._is_overfull and not self.is_closed:
            self._admit(_QueueEntry(size_bytes=1))
            self._is_overfull = False

    def _admit(
        self,
        entry: _QueueEntry,
        make: Callable[[], Storable] | None = None,
        waiting_since: float | None = None,
    ) -> bool:
        """Wait for room and append the entry. Return False if it must be counted as dropped."""
        while not self._append_if_room(entry, make):
            waiting_since = waiting_since or time.monotonic()
            self._wake()
            if self.is_closed:
                Failures.lose(f"A write was not stored: the writer for {self.folder} was closed.")
                return True
            # Fetches may make room, and the background thread starts none while storage is away.
            if may_make_room := bool(self._unfetched) and not entry.overtakes:
                self._callers_fetcher.submit(self._fetch_all)
            if not self.options.blocks:
                return False
            if not may_make_room:
                self._raise_if_overdue(
                    waiting_since, "The queue is full, and takes no more writes. "
                )
            # One ring wakes one caller, so others that would fit too look again by themselves.
            self._room.wait(_RECHECK_SECS)
        if not self._running.locked():
            shutdown.opened(self)
            self._start()
        if self.is_closed:  # Another thread has closed it just now, perhaps ahead of this entry.
            self.request("close")
        return True

    def _append_if_room(self, entry: _QueueEntry, make: Callable[[], Storable] | None) -> bool:
        size_bytes = entry.size_bytes
        with self._admitting:
            # Ctrl-C can come between appending an entry and counting it, and then more is
            # released than was added. In this order, an interrupt never takes room away.
            released = self._released_bytes + self._unused_bytes
            added = self._added_bytes if self._added_bytes > released else released
            used = added - released - (self._aside_bytes if entry.overtakes else 0)
            # What is larger than the whole queue gets in when the queue is empty.
            fits = used <= 0 or not size_bytes or used + size_bytes <= self.options.max_bytes
            if self.is_closed or not (fits or entry.ignores_limit):
                return False
            entry.items = (make(),) if make else ()
            if entry.fetch:
                self._unfetched.append(entry)
            self._inbox.append(entry)
            self._added_bytes = added + size_bytes
        self._work.ring()
        if added - released < self._hurry_bytes <= added - released + size_bytes:
            self._hurry.ring()
        return True

    def request(self, request: Request, *, overtakes: bool = False) -> Bell:
        """Queue a request behind the entries so far, and return what rings once it is met."""
        done = Bell()
        if self._inbox or self._running.locked():
            self._inbox.append(_QueueEntry(request=request, done=done, overtakes=overtakes))
            self._wake()
            self._start()
        else:
            done.ring()
        return done

    def finish(self, *, close: bool) -> None:
        """Wait until all that has been dispatched is durable, and raise if anything failed."""
        try:
            if not self.is_closed:
                shutdown.wait_for_devices(self)
        finally:
            if close:
                self.is_closed = True
                if _by_handle.get(self.handle) is self:
                    del _by_handle[self.handle]
            self.wait(self.request("close" if close else "flush"))
            if close:
                shutdown.closed(self)
        self.failures.report()

    def wait(self, done: Bell) -> None:
        """Wait until a request is met, or raise once an outage is older than the deadline."""
        since = time.monotonic()
        while not done.wait(_RECHECK_SECS):
            self._raise_if_overdue(since)

    def _raise_if_overdue(self, waiting_since: float, effect: str = "") -> None:
        if (failure := self._outage.overdue(waiting_since)) and (appender := self._appender):
            raise SummaryStoreError(
                f"{effect}{failure} {appender.log.what_is_safe()} yet. The writer keeps those, and "
                "stores them if storage comes back before the process ends. Set "
                "SUMMARYSTORE_RETRY_SECS to wait longer."
            )

    def take_handle(self) -> None:
        """Get the number by which `by_handle` finds this queue until it is closed.

        It comes from the folder. So all hosts agree on it, and a handle that is restored from a
        checkpoint names the writer that is open on that folder, and never one of another run.
        """
        if self.handle < 0:
            handle = zlib.crc32(str(self.folder).encode(errors="surrogatepass")) >> 1
            while _by_handle.setdefault(handle, self) is not self:
                handle = (handle + 1) % (1 << 31)
            self.handle = handle

    def _is_heavy(self) -> bool:
        return self._added_bytes - self._released_bytes - self._unused_bytes >= self._hurry_bytes

    def _wake(self) -> None:
        self._work.ring()
        self._hurry.ring()

    def _start(self) -> None:
        """Start the background thread, unless it is running."""
        if not self._running.acquire(blocking=False):
            return
        if not shutdown.is_over:
            self._outage.is_patient = True
            try:
                threading.Thread(target=self._run, name="summarystore-write", daemon=True).start()
            except RuntimeError:  # Python 3.12 starts no threads during shutdown.
                pass
            else:
                return
        # Nothing will drain the queue later, so the caller stores its write and ends the log.
        self._outage.is_patient = False
        self._inbox.append(_QueueEntry(request="close"))
        self._run()
        shutdown.fail_if_untold([self])

    # The fetching thread's side.

    def _fetch_all(self) -> None:
        with self._fetching:
            while self._unfetched:
                self._fetch(self._unfetched[0])

    def _fetch(self, entry: _QueueEntry) -> None:
        """Bring the oldest entry to the host, and give back the room of what was not due."""
        try:
            entry.items = writes = entry.fetch() if entry.fetch else ()
            entry.unused_bytes = max(0, entry.size_bytes - _held_bytes(writes))
            self._unused_bytes += entry.unused_bytes
        finally:
            self._unfetched.popleft().fetch = None
            self._room.ring()
            self._work.ring()

    # The background thread's side.

    def _run(self) -> None:
        """Store entries until there are none and the log is closed."""
        fetcher = Pool(1, "summarystore-fetch")
        while True:
            self._take_new_entries(fetcher)
            if self._ready:
                self._store(self._take_ready())
            elif self._appender or self._aside:
                self._wait_for_work()
            else:
                self._running.release()
                # A caller that has queued an entry just now may have seen this thread running.
                if not (self._inbox and self._running.acquire(blocking=False)):
                    return fetcher.shutdown(wait=False)
            if self._appender and self._flush_time() <= time.monotonic():
                self._guarded(WriteAppender.start_sync)

    def _take_new_entries(self, fetcher: Pool) -> None:
        """Move new entries to `_ready`, by way of `_aside` if they must wait for a device."""
        while self._inbox:
            entry = self._inbox.popleft()
            if entry.overtakes or not (entry.fetch or self._aside):
                self._ready.append(entry)
                continue
            self._aside.append(entry)
            self._aside_bytes += entry.size_bytes
            self._room.ring()  # A callback may fit now.
            if entry.fetch:
                fetcher.submit(self._fetch_all)
        while self._aside and self._aside[0].fetch is None:
            self._aside_bytes -= self._aside[0].size_bytes
            self._ready.append(self._aside.popleft())

    def _take_ready(self) -> _QueueEntry:
        """Return the next entry, joined with those after it while they are small, to save work."""
        items: list[Storable] = []
        size_bytes = 0
        while True:
            entry = self._ready.popleft()
            items += entry.items
            size_bytes += entry.size_bytes - entry.unused_bytes
            if entry.request or size_bytes >= self._hurry_bytes or not self._ready:
                entry.items, entry.size_bytes = items, size_bytes
                return entry

    def _store(self, entry: _QueueEntry) -> None:
        """Hand an entry's items to the appender, meet its request, and give its room back."""
        if entry.items and self._appender is None:
            self._appender = self._new_appender()
            self._guarded(WriteAppender.open)
        self._guarded(WriteAppender.add, entry.items)
        if entry.request == "flush":
            self._guarded(WriteAppender.sync)
        elif entry.request == "close":
            self._guarded(WriteAppender.close)
            self._appender = None
        if self._appender:
            self._appender.after_writing(functools.partial(self._release, entry.size_bytes))
        else:
            self._release(entry.size_bytes)
        if entry.done:
            entry.done.ring()

    def _release(self, size_bytes: int) -> None:
        self._released_bytes += size_bytes
        self._room.ring()

    def _wait_for_work(self) -> None:
        """Finish what is under way, and sleep until there is more to do."""
        self._guarded(WriteAppender.drain_while_idle, lambda: bool(self._inbox))
        secs = threading.TIMEOUT_MAX
        if self._appender and not self.failures.broken:
            secs_to_flush = max(0, self._flush_time() - time.monotonic())
            secs = min(secs, secs_to_flush, self._appender.log.secs_to_push())
        if self._work.wait(secs if secs < threading.TIMEOUT_MAX else None):
            self._hurry.wait(0 if self._is_heavy() or self._is_awaited() else _LINGER_SECS)

    def _flush_time(self) -> float:
        """Return when, by `time.monotonic`, the oldest record will have waited for `flush_secs`."""
        since = self._appender.log.unsynced_since if self._appender else None
        return math.inf if since is None else since + self.options.flush_secs

    def _is_awaited(self) -> bool:
        """Return whether the latest entry is a request, whose caller has nothing else to do."""
        latest = self._inbox or self._aside or self._ready
        return bool(latest) and latest[-1].request is not None

    def _guarded(self, method: Callable[..., None], *args: object) -> None:
        """Run a method of the appender unless the log is broken. The queue drains either way."""
        if self.failures.broken or self._appender is None:
            return
        try:
            method(self._appender, *args)
        except BaseException as error:
            is_ours = isinstance(error, SummaryStoreError)
            cause = str(error) if is_ours else f"Writing failed: {error!r}."
            safe = self._appender.log.what_is_safe()
            if isinstance(error, DeletedError):
                safe = "What it held may be gone, flushed or not"
            broken = SummaryStoreError(
                f"{cause} {safe}. This writer stores nothing more: open a new one to go on."
            )
            broken.__cause__ = error.__cause__ if is_ours else error
            self.failures.break_down(broken)
            self._appender.abandon()


def _held_bytes(writes: Sequence[Write]) -> int:
    """Return the memory that writes keep alive. One iteration of a loop is a view of them all."""
    arrays = [x for write in writes for each in write.values for x in each.value.arrays.values()]
    arrays += [write.statistics.values for write in writes if write.statistics]
    owners = [x.base if isinstance(x.base, np.ndarray) else x for x in arrays]
    return sum({id(x): x.nbytes for x in owners}.values()) + ENTRY_BYTES * len(arrays)


# Finding the queue that a compiled write or a pickle names.

by_job: "weakref.WeakValueDictionary[str, WriteQueue]" = weakref.WeakValueDictionary()

_by_handle: dict[int, WriteQueue] = {}
_latest_handle = -1


def by_handle(handle: int) -> WriteQueue | None:
    return _by_handle.get(handle)


def open_queues() -> list[WriteQueue]:
    """Return the open queues, starting with the one that a handle has named last."""
    return sorted(_by_handle.copy().values(), key=lambda each: each.handle != _latest_handle)


def wait_for_overfull_queues() -> None:
    """Wait or raise as a write would, before a step is dispatched. See `WriteQueue.put_fetch`."""
    for each in _by_handle.copy().values():
        each.wait_if_overfull()


def resolve(writer: WriteQueue | int, tags: Sequence[str]) -> WriteQueue | None:
    """Return the open queue that a write's `writer` control names, or record the write as lost."""
    global _latest_handle
    found = _by_handle.get(writer) if isinstance(writer, int) else writer
    if found is not None and not found.is_closed:
        if isinstance(writer, int):
            _latest_handle = writer
        return found
    Failures.lose(
        f"A compiled function wrote {describe(tags)} to a closed writer"
        f"{f' for {found.folder}' if found else ''}, and that was not stored. A jitted function "
        "keeps the writer that it was traced with, and a restored state names that of the folder "
        "it was saved with. Pass the open writer as an argument, or put it in the state."
    )
    return None
