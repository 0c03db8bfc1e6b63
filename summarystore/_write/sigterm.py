"""Drains on SIGTERM, then lets the signal do what it would have done without us.

`signal.signal` alone would get two things wrong. It cannot see a handler that C code installed,
such as the one by which `jax.distributed` learns of a preemption, and would destroy it. And its
handlers wait for the main thread, which a collective whose peers are gone never lets go. So the
real handler is read with sigaction(2), and a thread watches Python's wake-up descriptor.
None of this is set up in a process whose writers all have `handle_signals=False`.
"""

import contextlib
import ctypes
import functools
import os
import select
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

DRAIN_SECS = 10.0
_BEFORE_JAX_SECS = 1.0  # The checkpoint comes first. The drain goes on beside it.
_WATCH_SECS = 0.25


@functools.cache
def _libc() -> Any:
    return ctypes.PyDLL(None)


class _Action:
    """What the kernel does on SIGTERM, saved so that it can be put back from any thread."""

    def __init__(self, *, default: bool = False) -> None:
        # Larger than any `struct sigaction`. The handler comes first, and all zeros is SIG_DFL.
        self._struct = (ctypes.c_size_t * 64)()
        if not default:
            _libc().sigaction(signal.SIGTERM, None, self._struct)
        self.handler = self._struct[0]
        self.is_function = self.handler not in (signal.SIG_DFL, signal.SIG_IGN)

    def restore(self) -> None:
        _libc().sigaction(signal.SIGTERM, self._struct, None)

    def is_current(self) -> bool:
        return _Action().handler == self.handler

    def is_from_jax(self) -> bool:
        found = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the library's path.
        if not hasattr(_libc(), "dladdr") or not _libc().dladdr(
            ctypes.c_void_p(self.handler), found
        ):
            return False
        return b"jaxlib" in (found[0] or b"")


class _Handler:
    """Installs itself in front of whatever handles SIGTERM now."""

    def __init__(self, guard: "SigtermGuard") -> None:
        self._guard = guard
        action = _Action()
        self._earlier: Any = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        self._native = action if action.is_function and not callable(self._earlier) else None
        with guard.lock:
            signal.signal(signal.SIGTERM, self)
            self._ours = _Action()
        if callable(self._earlier):
            action.restore()  # C code that stands in front of Python's handler stays there.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.respond():
            self._earlier(number, frame)

    @property
    def needs_main_thread(self) -> bool:
        return callable(self._earlier) and not self._native

    def respond(self) -> bool:
        """Drains, on whichever thread gets here first. True: the earlier Python handler is due."""
        with self._guard.lock:
            if self._native:
                if not self._native.is_current():  # Or else it has had the signal.
                    secs = _BEFORE_JAX_SECS if self._native.is_from_jax() else DRAIN_SECS
                    self._guard.drain(False, secs)
                    self._native.restore()
                    os.kill(os.getpid(), signal.SIGTERM)
                return False
            # A container's first process is not ended by a signal that it has no handler for.
            dies = not callable(self._earlier) and os.getpid() != 1
            if not self._guard.drain(dies, DRAIN_SECS):
                _say(
                    f"summarystore: {DRAIN_SECS:.0f} s after SIGTERM, the latest writes are still "
                    "not stored. What flush() acknowledged is safe.\n"
                )
            if dies:
                _Action(default=True).restore()
                os.kill(os.getpid(), signal.SIGTERM)
            return callable(self._earlier)

    def step_in_front_of_jax(self) -> None:
        """`jax.distributed.initialize` replaces us, and its handler calls no earlier one."""
        action = _Action()
        known = (self._ours.handler, self._native and self._native.handler)
        if action.is_function and action.handler not in known and action.is_from_jax():
            self._native = action
            self._ours.restore()

    def resume(self) -> None:
        if self._native and self._native.is_current():
            self._ours.restore()

    def withdraw(self) -> None:
        if not self._ours.is_current():
            return
        if self._native:
            self._native.restore()  # `signal.signal` would leave an instant without it.
        else:
            signal.signal(signal.SIGTERM, self._earlier)


class SigtermGuard:
    """`drain(close, timeout_secs)` must take no lock, and says whether it ended in time."""

    def __init__(self, drain: Callable[[bool, float], bool]) -> None:
        self.drain = drain
        self.lock = threading.RLock()
        self._pipe: tuple[int, int] | None = None
        self._forking = threading.local()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=self._after_fork_in_parent,
                after_in_child=self._after_fork_in_child,
            )

    def arm(self) -> None:
        """Takes SIGTERM over, which Python allows only on the main thread."""
        if not _may_set_handlers() or _Action().handler == signal.SIG_IGN:
            return
        if handler := _installed():
            handler.resume()
        else:
            _Handler(self)
        self._start_watching()

    def disarm(self) -> None:
        """Puts back what was there, unless someone else has taken the signal since."""
        if not _may_set_handlers() or self._pipe is None:
            return
        with self.lock:
            writing, self._pipe = self._pipe[1], None
            if handler := _installed():
                handler.withdraw()
            if (taken := signal.set_wakeup_fd(-1)) != writing:
                signal.set_wakeup_fd(taken)
            os.close(writing)

    def _before_fork(self) -> None:
        # Until the child has let go of the descriptor, its SIGTERM would end the parent.
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def _after_fork_in_parent(self) -> None:
        if signal.SIGTERM not in self._forking.mask:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    def _after_fork_in_child(self) -> None:
        self.lock = threading.RLock()
        try:
            if self._pipe:
                os.close(self._pipe[0])  # No thread is left to do it.
            self.disarm()
        finally:
            self._after_fork_in_parent()

    def _start_watching(self) -> None:
        if self._pipe:
            return
        self._pipe = reading, writing = os.pipe()
        os.set_blocking(writing, False)
        if (taken := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)  # An event loop has it, and keeps the main thread awake.
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no threads during shutdown.
            threading.Thread(
                target=self._watch, args=(reading,), name="summarystore-signals", daemon=True
            ).start()

    def _watch(self, reading: int) -> None:
        poll = select.poll()
        poll.register(reading, select.POLLIN)
        while True:
            if not poll.poll(_WATCH_SECS * 1000):
                with self.lock:
                    if self._pipe and (handler := _installed()):
                        handler.step_in_front_of_jax()
            elif not (numbers := os.read(reading, 256)):
                return os.close(reading)
            elif signal.SIGTERM in numbers:
                if (handler := _installed()) and not handler.needs_main_thread:
                    handler.respond()
                else:
                    self.drain(False, 0)  # Whatever the program's own handler goes on to do.


def _installed() -> _Handler | None:
    handler = signal.getsignal(signal.SIGTERM)
    return handler if isinstance(handler, _Handler) else None


def _may_set_handlers() -> bool:
    return os.name == "posix" and threading.current_thread() is threading.main_thread()


def _say(message: str) -> None:
    """The interrupted thread may hold the locks of `logging` and of sys.stderr."""
    with contextlib.suppress(OSError):
        os.write(2, message.encode())
