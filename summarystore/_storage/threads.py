"""Threads that keep working while the interpreter shuts down, when the last upload is due."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


def in_background(function: Callable[[], _T], name: str) -> "concurrent.futures.Future[_T]":
    """Calls `function` on a daemon thread, or on this one if Python will start no more."""
    future: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError:
        run()
    return future


class DaemonExecutor(concurrent.futures.ThreadPoolExecutor):
    """Resolves host names for an event loop, which the stock executor refuses to do at exit."""

    def submit(
        self, function: Callable[..., _T], /, *args: Any, **kwargs: Any
    ) -> "concurrent.futures.Future[_T]":
        return in_background(lambda: function(*args, **kwargs), "summarystore-resolve")
