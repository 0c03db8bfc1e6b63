"""The background thread: takes writes from the queue, encodes them and appends them in order."""

import collections
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from summarystore import _kinds
from summarystore._errors import SummaryStoreError
from summarystore._format.records import FlatCalls, Note, Scalars, Statistics
from summarystore._threads import Pool, usable_cores
from summarystore._write import chunks, copies, encode
from summarystore._write.log import Log
from summarystore._write.parts import Written
from summarystore._write.queue import Queue
from summarystore._write.reports import Reports

_SCALAR_BATCH = 2048
_POOL_BYTES = 64 << 10  # A smaller task costs less than handing it over.
_WINDOW_BYTES = 64 << 20
_MAX_THREADS = 32
_CHECK_SECS = 0.25
_TURN_SECS = 0.0007


@dataclasses.dataclass
class Barrier:
    """Asks for everything before it to be made durable."""

    close: bool
    done: threading.Event = dataclasses.field(default_factory=threading.Event)


class _Running(NamedTuple):
    records: Callable[[], chunks.Records]
    size_bytes: int
    tag: str
    step: int


class Worker:
    """The queue's items are rows of `FlatCalls`, barriers, and lists of writes or notes."""

    def __init__(
        self,
        log: Log,
        queue: Queue,
        release: Callable[[int, int], None],
        reports: Reports,
        flush_secs: float,
    ) -> None:
        self._log, self._queue, self._release = log, queue, release
        self._reports, self._flush_secs = reports, flush_secs
        self._pool = Pool(min(usable_cores(), _MAX_THREADS), "summarystore-encode")
        # Tasks in the order of their records, and between them room in the queue to release.
        self._window: collections.deque[Any] = collections.deque()
        self._window_bytes = 0
        self._turn_ends = 0.0

    def run(self) -> None:
        """Works until the log is closed."""
        entries = self._queue.entries
        if not self._log.is_open:
            self._guarded(self._log.open)
        while True:
            if not entries:
                self._guarded(self._settle)
                self._queue.wait(self._secs_to_wait())
            if entries and type(entries[0][2]) is tuple:
                self._take_scalars()
            elif entries and self._take(*entries.popleft()):
                return
            if self._secs_to_flush() == 0:
                self._guarded(functools.partial(self._sync, wait=False))

    def _take_scalars(self) -> None:
        entries, batch = self._queue.entries, []
        for _ in range(min(len(entries), _SCALAR_BATCH)):
            if type(entries[0][2]) is not tuple:
                break
            account, total, row = entries.popleft()
            batch.append(row)
        calls = FlatCalls(self._log.job, batch)
        self._guarded(functools.partial(self._add_scalars, calls, calls.tags()))
        self._release(account, total)

    def _take(self, account: int, total: int, item: Any) -> bool:
        """Handles one item, and says whether it was the last."""
        if isinstance(item, Barrier):
            self._guarded(self._close if item.close else self._sync)
            if item.close:
                self._pool.shutdown(wait=False)
                copies.forget()
            item.done.set()
            return item.close
        for written in item or ():
            self._guarded(functools.partial(self._start, written))
        if self._window:
            self._window.append(functools.partial(self._release, account, total))
        else:
            self._release(account, total)
        return False

    def _guarded(self, action: Callable[[], None]) -> None:
        """Runs `action` unless storage has failed. The queue keeps draining either way."""
        if self._reports.broken:
            return
        try:
            action()
        except BaseException as error:
            is_ours = isinstance(error, SummaryStoreError)
            cause = str(error) if is_ours else f"Writing failed: {error!r}."
            broken = SummaryStoreError(
                f"{cause} {self._log.what_is_safe(error)}. "
                "This writer stores nothing more: open a new one to go on."
            )
            broken.__cause__ = error.__cause__ if is_ours else error
            self._reports.break_down(broken)
            for release in filter(callable, self._window):
                release()
            self._window.clear()
            self._log.abandon()

    def _secs_to_wait(self) -> float | None:
        if self._reports.broken:
            return None
        due = self._log.due
        waits = [self._secs_to_flush(), due and max(0, due - time.monotonic())]
        waits.append(_CHECK_SECS if self._log.is_uploading else None)
        return min([secs for secs in waits if secs is not None], default=None)

    def _secs_to_flush(self) -> float | None:
        since = self._log.unsynced_since
        if since is None or self._reports.broken:
            return None
        return min(max(0, since + self._flush_secs - time.monotonic()), threading.TIMEOUT_MAX)

    def _start(self, written: Written | Note) -> None:
        if isinstance(written, Note):
            self._drain()
            return self._log.add(written)
        call, numbers = written.call, []
        if written.measured:
            self._log.add(Statistics(call, *written.measured))
        for held, piece in written.sources():
            try:
                part = written.part(held, piece)
                if number := encode.number(part):
                    numbers.append(number)
                    continue
                tasks = list(encode.tasks(call, part, self._reports))
            except (Exception, SystemExit) as error:
                self._reports.fail([held.value.tag], call.step, error)
                continue
            if numbers:
                self._add_scalars([Scalars(call, numbers)], [number[0] for number in numbers])
                numbers = []
            for task in tasks:
                self._submit(task, held.value.tag, call.step)
            self._share_the_gil()
        if numbers:
            self._add_scalars([Scalars(call, numbers)], [number[0] for number in numbers])

    def _share_the_gil(self) -> None:
        """A compiled step needs the GIL for its write, and Python would make it wait 5 ms."""
        if time.monotonic() > self._turn_ends:
            entries = self._queue.entries
            if not (entries and isinstance(entries[-1][2], Barrier)):  # Or the caller is waiting.
                time.sleep(1e-6)  # Zero would take the GIL back before the other thread has woken.
            self._turn_ends = time.monotonic() + _TURN_SECS

    def _submit(self, task: chunks.Task, tag: str, step: int) -> None:
        pooled = task.size_bytes >= _POOL_BYTES
        records = self._pool.submit(task.run).result if pooled else task.run
        self._window.append(_Running(records, task.size_bytes, tag, step))
        self._window_bytes += task.size_bytes
        while len(self._window) > 4 * self._pool.size or self._window_bytes > _WINDOW_BYTES:
            self._write_oldest()

    def _write_oldest(self) -> None:
        entry = self._window.popleft()
        if callable(entry):
            return entry()
        self._window_bytes -= entry.size_bytes
        try:
            records = entry.records()
        except Exception as error:
            return self._reports.fail([entry.tag], entry.step, error)
        for record in records:
            self._log.add(record)

    def _add_scalars(self, batch: Sequence[Scalars], tags: Iterable[str]) -> None:
        self._drain()
        for tag in tags:
            self._reports.check_kind(tag, _kinds.SCALAR)
        self._log.add_scalars(batch)

    def _drain(self) -> None:
        while self._window:
            self._write_oldest()

    def _settle(self) -> None:
        """Finishes what is under way, unless more work comes to overlap it with."""
        while self._window and not self._queue.entries:
            self._write_oldest()
        if not self._window:
            self._log.push()
        self._log.check()

    def _catch_up(self) -> None:
        self._drain()
        for note in self._reports.take_notes():
            self._log.add(note)

    def _sync(self, wait: bool = True) -> None:
        self._catch_up()
        self._log.sync(wait=wait)

    def _close(self) -> None:
        self._catch_up()
        self._log.close()
