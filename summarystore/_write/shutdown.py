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
from summarystore._write.pipeline import Pipeline
from summarystore._write.sigterm import SigtermGuard


class Drainable(Protocol):
    pipeline: Pipeline
    holds_strays: bool

    def after_fork(self) -> None:
        """Forgets, in a child, all that belongs to the parent."""


is_over = False
"""Whether the exit handler has run, so that nothing will drain a later write."""

_open: dict[Drainable, bool] = {}  # Whether each wants SIGTERM handled.
_inheritable: weakref.WeakSet[Drainable] = weakref.WeakSet()
_guard: SigtermGuard | None = None


def opened(log: Drainable, *, handle_signals: bool) -> None:
    """Looks after `log` in this process until `closed` is called."""
    global _guard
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
        _guard = _guard or SigtermGuard(_drain_for_signal)
        _guard.arm()


def closed(log: Drainable) -> None:
    _open.pop(log, None)
    if _guard and not any(_open.copy().values()):
        _guard.disarm()


def _wait(events: list[threading.Event], timeout_secs: float | None = None) -> bool:
    """Says whether all were set in time. Each log reports its own failures."""
    deadline = None if timeout_secs is None else time.monotonic() + timeout_secs
    return all(event.wait(deadline and max(deadline - time.monotonic(), 0)) for event in events)


def wait_for_transfers(own: Drainable | None = None) -> None:
    """Also for those in other queues that may turn out to be `own`'s."""
    logs = [log for log in list(_open) if own is None or log is own or log.holds_strays]
    _wait([log.pipeline.request_transfers() for log in logs])


def _drain_for_signal(close: bool, timeout_secs: float) -> bool:
    pipelines = [log.pipeline for log, wanted in _open.copy().items() if wanted]
    end = time.monotonic() + timeout_secs
    # Only half of the time, since the device may never finish.
    _wait([pipeline.request_transfers() for pipeline in pipelines], timeout_secs / 2)
    requests = [pipeline.request(close=close, overtake=True) for pipeline in pipelines]
    return _wait(requests, max(0, end - time.monotonic()))


def _drain_at_exit(close: bool) -> None:
    global is_over
    try:
        with contextlib.suppress(Exception):  # A step that failed must not cost the earlier ones.
            if _open:
                _jax.barrier()
        wait_for_transfers()
    finally:
        _wait([log.pipeline.request(close=close) for log in list(_open)])
    is_over = is_over or close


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
    global is_over
    is_over = False
    _open.clear()
    for log in list(_inheritable):
        log.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
# The bucket clients close their connections through weakref.finalize. Using it once puts its exit
# handler in line to run after ours.
weakref.finalize(_inheritable, int)
# Registered on import, so that most of the program's own exit handlers run first.
atexit.register(_close_at_exit)
