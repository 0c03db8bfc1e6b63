"""Threads that encode chunks side by side."""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_THREADS = 32


class Pool:
    """Unlike ThreadPoolExecutor, it still takes work while the interpreter shuts down."""

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.size = min(cores or 1, _MAX_THREADS)
        self._started = 0
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._work = queue.SimpleQueue()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if self._started < self.size:
            try:
                threading.Thread(
                    target=self._serve, name="summarystore-encode", daemon=True
                ).start()
                self._started += 1
            except RuntimeError:  # Python 3.12 starts no threads during shutdown.
                self.size = max(self._started, 1)
        if self._started:
            self._work.put((future, function))
        else:
            _run(future, function)
        return future

    def close(self) -> None:
        for _ in range(self._started):
            self._work.put(None)

    def _serve(self) -> None:
        while work := self._work.get():
            _run(*work)
            del work  # It holds an array.


def _run(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
