"""Drains on SIGTERM, then lets the signal do what it would have done without us.

`signal.signal` alone would get two things wrong. It cannot see a handler that C code installed,
such as the one by which `jax.distributed` learns of a preemption, and would destroy it. And its
handlers wait for the main thread, which a collective whose peers are gone never lets go. So the
real handler is read with sigaction(2), and a thread watches Python's wake-up descriptor.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

DRAIN_SECS = 10.0
_BEFORE_JAX_SECS = 1.0  # The checkpoint comes first. The drain goes on beside it.
_WATCH_SECS = 0.25


class _Action:
    """What the kernel does on SIGTERM, saved so that it can be put back from any thread."""

    def __init__(self, *, default: bool = False) -> None:
        # Larger than any `struct sigaction`. The handler comes first, and all zeros is SIG_DFL.
        self._struct = (ctypes.c_size_t * 64)()
        if not default:
            _sigaction(signal.SIGTERM, None, self._struct)
        self.handler = self._struct[0]
        self.is_function = self.handler not in (signal.SIG_DFL, signal.SIG_IGN)

    def restore(self) -> None:
        _sigaction(signal.SIGTERM, self._struct, None)


_sigaction: Any = ctypes.PyDLL(None).sigaction if os.name == "posix" else None


class SigtermGuard:
    """`drain(close, timeout_secs)` must take no lock, and says whether it ended in time."""

    def __init__(self, drain: Callable[[bool, float], bool]) -> None:
        self._drain = drain
        self._earlier: Any = signal.SIG_DFL  # What Python knew of before us.
        self._native: _Action | None = None  # A handler in C, which we stand in front of.
        self._ours: _Action | None = None
        self._armed = False
        self._wake_up: tuple[int, int] | None = None
        self._responding = threading.RLock()
        self._forking = threading.local()

    def arm(self) -> None:
        """Takes SIGTERM over, which Python allows only on the main thread."""
        if _sigaction is None or threading.current_thread() is not threading.main_thread():
            return
        earlier, action = signal.getsignal(signal.SIGTERM), _Action()
        if action.handler == signal.SIG_IGN:
            return
        if earlier == self._handle:
            if self._ours and self._native and action.handler == self._native.handler:
                self._ours.restore()
        elif self._armed and callable(earlier):
            return  # It came after us, and may call us: calling it in turn would never end.
        else:
            self._earlier = earlier
            self._native = action if action.is_function and not callable(earlier) else None
            signal.signal(signal.SIGTERM, self._handle)
            self._ours = _Action()
            if callable(earlier):
                action.restore()  # C code in front of Python's handler stays in front.
        self._armed = True
        self._start_watching()

    def disarm(self) -> None:
        """Puts back what was there, unless someone else has taken the signal since."""
        if not self._armed or threading.current_thread() is not threading.main_thread():
            return
        self._stop_watching()
        if signal.getsignal(signal.SIGTERM) != self._handle:
            return
        self._armed = False
        # With a handler in C, going through `signal.signal` would leave an instant without it.
        if self._is_in_front():
            if self._native:
                self._native.restore()
            else:
                signal.signal(signal.SIGTERM, self._earlier)

    def before_fork(self) -> None:
        # Until the child has let go of the descriptor, its SIGTERM would end the parent.
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def after_fork_in_parent(self) -> None:
        if signal.SIGTERM not in self._forking.mask:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    def after_fork_in_child(self) -> None:
        self._responding = threading.RLock()
        try:
            if self._wake_up:
                os.close(self._wake_up[0])  # No thread is left to do it.
            self.disarm()
        finally:
            self.after_fork_in_parent()

    def _is_in_front(self) -> bool:
        return self._ours is not None and _Action().handler == self._ours.handler

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._respond():
            self._earlier(number, frame)

    def _respond(self) -> bool:
        """Drains, on whichever thread gets here first. True: the earlier Python handler is due."""
        with self._responding:
            if self._native:
                if _Action().handler != self._native.handler:  # Or else it has had the signal.
                    self._drain(False, _BEFORE_JAX_SECS if _jax_is_distributed() else DRAIN_SECS)
                    self._native.restore()
                    os.kill(os.getpid(), signal.SIGTERM)
                return False
            # A container's first process is not ended by a signal that it has no handler for.
            dies = not callable(self._earlier) and os.getpid() != 1
            if not self._drain(dies, DRAIN_SECS):
                _say(
                    f"summarystore: {DRAIN_SECS:.0f} s after SIGTERM, the latest writes are still "
                    "not stored. What flush() acknowledged is safe.\n"
                )
            if dies:
                _Action(default=True).restore()
                os.kill(os.getpid(), signal.SIGTERM)
            return callable(self._earlier)

    def _start_watching(self) -> None:
        if self._wake_up:
            return
        self._wake_up = reading, writing = os.pipe()
        os.set_blocking(writing, False)
        if (taken := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)  # An event loop has it, and keeps the main thread awake.
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no threads during shutdown.
            threading.Thread(
                target=self._watch, args=(reading,), name="summarystore-signals", daemon=True
            ).start()

    def _stop_watching(self) -> None:
        if self._wake_up:
            writing, self._wake_up = self._wake_up[1], None
            if (taken := signal.set_wakeup_fd(-1)) != writing:
                signal.set_wakeup_fd(taken)
            os.close(writing)

    def _watch(self, reading: int) -> None:
        poll = select.poll()
        poll.register(reading, select.POLLIN)
        while True:
            if not poll.poll(_WATCH_SECS * 1000):
                self._step_in_front_of_jax()
            elif not (numbers := os.read(reading, 256)):
                return os.close(reading)
            elif signal.SIGTERM in numbers:
                ends_here = self._native or not callable(self._earlier)
                if ends_here and signal.getsignal(signal.SIGTERM) == self._handle:
                    self._respond()
                else:
                    self._drain(False, 0)  # Whatever the program's own handler goes on to do.

    def _step_in_front_of_jax(self) -> None:
        """`jax.distributed.initialize` replaces our handler, and calls no earlier one."""
        with self._responding:
            if not self._armed or signal.getsignal(signal.SIGTERM) != self._handle:
                return
            action = _Action()
            known = [each.handler for each in (self._ours, self._native) if each]
            is_new = action.is_function and action.handler not in known
            if self._ours and is_new and _jax_is_distributed():
                self._native = action
                self._ours.restore()


def _jax_is_distributed() -> bool:
    is_initialized = getattr(sys.modules.get("jax.distributed"), "is_initialized", None)
    return is_initialized is not None and is_initialized()


def _say(message: str) -> None:
    """The interrupted thread may hold the locks of `logging` and of sys.stderr."""
    with contextlib.suppress(OSError):
        os.write(2, message.encode())
