"""Sees that open logs are drained when the process ends, and left to the parent when it forks."""

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from typing import Protocol

from summarystore import _jax
from summarystore._writer.sigterm import SigtermGuard
from summarystore._writer.waiting_room import WaitingRoom


class Drainable(Protocol):
    waiting_room: WaitingRoom

    def request(self, *, close: bool) -> threading.Event:
        """Asks for a flush or a close, and returns what is set once it is over. Takes no lock."""

    def after_fork(self) -> None:
        """Forgets, in a child, all that belongs to the parent."""

    def after_exit(self) -> None:
        """Says that the log is closed, and that nothing will drain a later write."""


_open: dict[Drainable, bool] = {}  # Whether each wants SIGTERM handled.
_inheritable: weakref.WeakSet[Drainable] = weakref.WeakSet()


def opened(log: Drainable, *, handle_signals: bool) -> None:
    """Looks after `log` in this process until `closed` is called."""
    _open[log] = handle_signals
    _inheritable.add(log)
    # Exit handlers run last to first, so this one comes before jax shuts its devices down.
    atexit.unregister(_flush_at_exit)
    atexit.register(_flush_at_exit)
    processes = sys.modules.get("multiprocessing")
    if processes is not None and processes.parent_process() is not None:
        from multiprocessing import util

        # Such a child ends in os._exit, which skips atexit.
        util.Finalize(None, _close_after_other_threads, exitpriority=0)
    if handle_signals:
        _guard.arm()


def closed(log: Drainable) -> None:
    _open.pop(log, None)
    if not any(_open.copy().values()):
        _guard.disarm()


def _drain(logs: list[Drainable], close: bool, timeout_secs: float | None = None) -> bool:
    """Drains side by side, and says whether that ended in time. Each log reports its failures."""
    deadline = None if timeout_secs is None else time.monotonic() + timeout_secs
    requests = [log.request(close=close) for log in logs]
    return all(done.wait(deadline and max(deadline - time.monotonic(), 0)) for done in requests)


def _drain_for_signal(close: bool, timeout_secs: float) -> bool:
    logs = [log for log, wanted in _open.copy().items() if wanted]
    start = time.monotonic()
    for log in logs:  # Only half of the time, since the device may never finish.
        log.waiting_room.drain(start + timeout_secs / 2 - time.monotonic())
    return _drain(logs, close, max(0, start + timeout_secs - time.monotonic()))


def _drain_at_exit(close: bool) -> None:
    if not (logs := list(_open)):
        return
    try:
        with contextlib.suppress(Exception):  # A step that failed must not cost the earlier ones.
            _jax.barrier()
    finally:
        _drain(logs, close)
    if close:
        for log in logs:
            _open.pop(log, None)
            log.after_exit()


def _flush_at_exit() -> None:
    _drain_at_exit(close=False)


def _close_at_exit() -> None:
    _drain_at_exit(close=True)


def _close_after_other_threads() -> None:
    """multiprocessing runs this before it waits for threads, which may still be writing."""
    ours = {threading.current_thread(), threading.main_thread()}
    if not (others := [t for t in threading.enumerate() if not t.daemon and t not in ours]):
        return _close_at_exit()

    def close_last() -> None:
        for thread in others:
            thread.join()
        _close_at_exit()

    _flush_at_exit()
    threading.Thread(target=close_last, name="summarystore-close", daemon=False).start()


def _after_fork_in_child() -> None:
    _open.clear()
    for log in list(_inheritable):
        log.after_fork()


_guard = SigtermGuard(_drain_for_signal)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
    os.register_at_fork(
        before=_guard.before_fork,
        after_in_parent=_guard.after_fork_in_parent,
        after_in_child=_guard.after_fork_in_child,
    )
# The bucket clients close their connections through weakref.finalize. Using it once puts its exit
# handler in line to run after ours.
weakref.finalize(_guard, int)
# Registered on import, so that most of the program's own exit handlers run first.
atexit.register(_close_at_exit)
