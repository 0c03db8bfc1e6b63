"""The package's one way to run work in the background."""

import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

_T = TypeVar("_T")
_Task = tuple[Future[Any], Callable[..., Any], tuple[Any, ...], dict[str, Any]]

_IDLE_SECS = 10.0


def usable_cores() -> int:
    """How many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Bell:
    """Wakes a thread. Unlike `threading.Event`, it is safe where a signal handler may run.

    An event has a lock. A signal can interrupt the thread that holds it, and a handler that then
    waits for the background thread would find that thread stuck in `set`.
    """

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(True)

    def wait(self, timeout_secs: float | None) -> bool:
        """Return whether it has rung since the last wait, or does so in time."""
        try:
            return self._rings.get(timeout=timeout_secs)
        except queue.Empty:
            return False


class Pool(Executor):
    """Up to `size` daemon threads, which take work in order, start on demand and end when idle.

    ThreadPoolExecutor does not serve. It refuses work once the interpreter begins to shut down,
    which is when the last writes are encoded and uploaded. It joins its threads at exit, so one
    that waits on a dead server or device keeps the process alive. And in a forked child it counts
    threads that are gone, and hangs.

    Where no thread can start, as at exit on Python 3.12, `submit` runs the work itself. Finished
    work is not referred to. A forked child gets an empty pool: the parent's work stays undone.
    """

    def __init__(self, size: int, name: str) -> None:
        self.size = size
        self._name = name
        self._is_shut_down = False
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        # Both are reentrant, since a signal handler or a finalizer may submit during `submit`.
        self._lock = threading.RLock()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._unfinished = 0

    def submit(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        future: Future[_T] = Future()
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError(f"{self._name} is shut down, and takes no more work.")
            self._unfinished += 1
            if len(self._threads) < min(self._unfinished, self.size):
                self._start_thread()
            # Daemon threads run no more once the last exit handler has returned.
            if self._threads and not sys.is_finalizing():
                self._tasks.put((future, function, args, kwargs))
                return future
        self._run(future, function, args, kwargs)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        cancelled = []
        with self._lock:
            self._is_shut_down = True
            while cancel_futures:
                try:
                    cancelled.append(self._tasks.get_nowait())
                except queue.Empty:
                    break
            threads = list(self._threads)
            for _ in threads:
                self._tasks.put(None)
        for task in filter(None, cancelled):
            task[0].cancel()
            task[0].set_running_or_notify_cancel()
        for thread in threads:
            if wait and thread is not threading.current_thread() and not sys.is_finalizing():
                thread.join()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return
        self._threads.add(thread)

    def _serve(self) -> None:
        this = threading.current_thread()
        with self._lock:
            if this not in self._threads:
                return  # Ctrl-C came during the start, so this thread was not counted.
        while True:
            try:
                task = self._tasks.get(timeout=_IDLE_SECS)
            except queue.Empty:
                with self._lock:
                    if self._tasks.empty():
                        self._threads.remove(this)
                        return
                continue
            if task is None:
                return
            self._run(*task)
            del task  # It may hold an array.

    def _run(
        self,
        future: Future[Any],
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)
            del future, function, args, kwargs  # The traceback keeps this frame.
        finally:
            with self._lock:
                self._unfinished -= 1


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _reset_pools() -> None:
    for pool in _pools:
        pool._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pools)
