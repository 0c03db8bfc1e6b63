"""Drains the open queues when the process ends, and leaves them to the parent when it forks.

A process can end in three ways that leave time to store its last writes: by returning, where exit
handlers run; as a child of `multiprocessing`, which skips them; and by SIGTERM, which is how a
scheduler preempts a job. The first half of this module serves the first two. If writes are missing
in the end, it sees to it that the exit status is not 0.

On SIGTERM we drain, and then let the signal do what it would have done without us. `signal.signal`
alone would get two things wrong. It cannot see a handler that C code has installed, such as the one
by which `jax.distributed` learns of a preemption, and would destroy it. And its handlers run only
on the main thread, which a collective whose peers are gone never lets go. So the real handler is
read with sigaction(2) through ctypes, and a thread of ours watches for the signal. None of that is
set up in a process whose writers all have `handle_signals=False`.
"""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import os
import select
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

from summarystore._errors import SummaryStoreError
from summarystore._threads import Bell
from summarystore._write.failures import Failures

if TYPE_CHECKING:
    from summarystore._write.queue import Request, WriteQueue

DRAIN_SECS = 10.0
"""How long SIGTERM is held back for the queues to drain."""

LOST_DATA_STATUS = 120
"""The exit status that Python itself gives a process whose buffered output could not be written."""

_BEFORE_JAX_SECS = 1.0  # JAX's preemption checkpoint comes first. The drain goes on beside it.
_WATCH_SECS = 0.25

is_over = False
"""Whether the exit handler has run, so that nothing will drain a later write."""

wait_for_callbacks: Callable[[], None] | None = None
"""Waits for the callbacks that have been dispatched. `_jax` sets it when it compiles the first."""

_open: set["WriteQueue"] = set()
_inheritable: "weakref.WeakSet[WriteQueue]" = weakref.WeakSet()
_guard: "_SigtermGuard | None" = None


def opened(queue: "WriteQueue") -> None:
    """Look after a queue in this process, until `closed` is called."""
    global _guard
    _open.add(queue)
    _inheritable.add(queue)
    # Exit handlers run last to first, so this one comes before jax shuts its devices down.
    atexit.unregister(_flush_at_exit)
    atexit.register(_flush_at_exit)
    if _is_multiprocessing_child():
        from multiprocessing import util

        # Such a child ends in os._exit, which skips atexit.
        util.Finalize(None, _close_after_other_threads, exitpriority=0)
    if queue.options.handle_signals:
        _guard = _guard or _SigtermGuard()
        _guard.arm()


def closed(queue: "WriteQueue") -> None:
    """Forget a queue, and give SIGTERM back if no other wants it."""
    _open.discard(queue)
    if _guard and not any(each.options.handle_signals for each in _open.copy()):
        _guard.disarm()


def wait_for_devices(own: "WriteQueue | None" = None) -> None:
    """Wait until the writes that have been dispatched, to `own` or to any queue, are in it."""
    if wait_for_callbacks:
        wait_for_callbacks()
    queues = [each for each in _open.copy() if own is None or each is own or each.holds_for_others]
    for each, done in [(each, each.request("arrive")) for each in queues]:
        each.wait(done)


def _drain_at_exit(*, close: bool) -> None:
    global is_over
    try:
        with contextlib.suppress(Exception):  # A step that failed must not cost the earlier ones.
            if _open or not close:  # A step under way may yet write to a closed writer.
                wait_for_devices()
    finally:
        request: Request = "close" if close else "flush"
        for queue, done in [(each, each.request(request)) for each in _open.copy()]:
            try:
                queue.wait(done)
            except (SummaryStoreError, KeyboardInterrupt) as error:
                if close:
                    _fail_process(f"The writes that are not stored yet are lost. {error}")
    if close:
        is_over = True
        fail_if_untold(_open.copy())


def fail_if_untold(queues: Iterable["WriteQueue"]) -> None:
    """Fail the process for a lost write that no call has raised an error for, as it ends."""
    for error in [each.failures.unraised for each in queues] + [Failures.ownerless]:
        if error:
            _fail_process(str(error))


def _fail_process(reason: str) -> None:
    _say(f"summarystore: exiting with status {LOST_DATA_STATUS}, since data is missing. {reason}\n")
    if _is_multiprocessing_child():
        from multiprocessing import util

        if threading.current_thread() is not threading.main_thread():
            _exit_child()
        util.Finalize(None, _exit_child, exitpriority=-1000)  # Its queues are emptied first.
    sys.stderr = _UnflushableStream(sys.stderr)


def _exit_child() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(LOST_DATA_STATUS)


class _UnflushableStream:
    """Stands in for sys.stderr, and fails the flush with which the interpreter ends.

    An exit handler cannot set the exit status, and `os._exit` would skip the program's other exit
    handlers and leave its files unflushed. But Python exits with 120 if that last flush fails.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("summarystore could not store all that was written")


def _is_multiprocessing_child() -> bool:
    processes = sys.modules.get("multiprocessing")
    return processes is not None and processes.parent_process() is not None


def _flush_at_exit() -> None:
    _drain_at_exit(close=False)


def _close_at_exit() -> None:
    _drain_at_exit(close=True)


def _close_after_other_threads() -> None:
    """Close last. multiprocessing calls this before it joins threads, which may still write."""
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
    global is_over, wait_for_callbacks
    is_over, wait_for_callbacks = False, None  # A child has no device, and none of JAX's threads.
    Failures.ownerless = None
    _open.clear()
    for queue in list(_inheritable):
        queue.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
# The bucket clients close their connections through weakref.finalize. Using it once puts its exit
# handler in line to run after ours.
weakref.finalize(_inheritable, int)
# This is registered on import, so that most of the program's own exit handlers run first.
atexit.register(_close_at_exit)


# SIGTERM.


def _drain_for_signal(timeout_secs: float, *, close: bool) -> bool:
    """Flush or close the queues, and return whether all was stored in time."""
    queues = [each for each in _open.copy() if each.options.handle_signals]
    start = time.monotonic()
    # A device may never finish the steps that were dispatched. It gets half of the time, and then
    # the request overtakes their writes.
    halfway, end = start + timeout_secs / 2, start + timeout_secs
    have_arrived = _wait_until(halfway, _callbacks_ending() if timeout_secs else [])
    have_arrived &= _wait_until(halfway, [each.request("arrive") for each in queues])
    # A log that lacks those writes is left unfinished, so that readers see that it was cut off.
    request: Request = "close" if close and have_arrived else "flush"
    are_stored = _wait_until(end, [each.request(request, overtakes=True) for each in queues])
    return have_arrived and are_stored


def _callbacks_ending() -> list[Bell]:
    """Return what rings once the dispatched callbacks have run. JAX's own wait has no time-out."""
    if not (wait := wait_for_callbacks):
        return []
    ended = Bell()

    def watch() -> None:
        wait()
        ended.ring()

    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no threads during shutdown.
        threading.Thread(target=watch, name="summarystore-steps", daemon=True).start()
    return [ended]


def _wait_until(deadline: float, bells: list[Bell]) -> bool:
    return all(bell.wait(max(deadline - time.monotonic(), 0)) for bell in bells)


def _drain_and_terminate(*, dies: bool) -> None:
    # A container's first process is not ended by a signal that it has no handler for.
    dies = dies and os.getpid() != 1
    if not _drain_for_signal(DRAIN_SECS, close=dies):
        _say(
            "summarystore: the latest writes could not be stored in the time that SIGTERM leaves. "
            "What flush() acknowledged is safe.\n"
        )
    if dies:
        _SignalAction(default=True).restore()
        os.kill(os.getpid(), signal.SIGTERM)


@functools.cache
def _libc() -> Any:
    return ctypes.PyDLL(None)


class _SignalAction:
    """What the kernel does on SIGTERM, saved so that it can be put back from any thread."""

    def __init__(self, *, default: bool = False) -> None:
        # This is larger than any `struct sigaction`. The handler is first; all zeros is SIG_DFL.
        self._struct = (ctypes.c_size_t * 64)()
        if not default:
            _libc().sigaction(signal.SIGTERM, None, self._struct)
        self.handler = self._struct[0]
        self.is_function = self.handler not in (signal.SIG_DFL, signal.SIG_IGN)

    def restore(self) -> None:
        _libc().sigaction(signal.SIGTERM, self._struct, None)

    def is_current(self) -> bool:
        return _SignalAction().handler == self.handler

    def is_from_jax(self) -> bool:
        found = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the library's path.
        if not hasattr(_libc(), "dladdr") or not _libc().dladdr(
            ctypes.c_void_p(self.handler), found
        ):
            return False
        return b"jaxlib" in (found[0] or b"")


class _SigtermHandler:
    """A handler that installs itself in front of whatever handles SIGTERM at present.

    That is nothing, a Python function (`_earlier`), or a function in C (`_native`).
    """

    def __init__(self, guard: "_SigtermGuard") -> None:
        self._guard = guard
        action = _SignalAction()
        self._earlier: Any = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        self._native = action if action.is_function and not callable(self._earlier) else None
        with guard.lock:
            signal.signal(signal.SIGTERM, self)
            self._ours = _SignalAction()
        if callable(self._earlier):
            action.restore()  # C code that stands in front of Python's handler stays there.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.respond():
            self._earlier(number, frame)

    @property
    def needs_main_thread(self) -> bool:
        return callable(self._earlier) and not self._native

    def respond(self) -> bool:
        """Drain on whichever thread gets here first. Return whether to call `_earlier` next."""
        with self._guard.lock:
            if self._native:
                if not self._native.is_current():  # Otherwise it has had the signal already.
                    secs = _BEFORE_JAX_SECS if self._native.is_from_jax() else DRAIN_SECS
                    _drain_for_signal(secs, close=False)
                    self._native.restore()
                    os.kill(os.getpid(), signal.SIGTERM)
                return False
            _drain_and_terminate(dies=not callable(self._earlier))
            return callable(self._earlier)

    def step_in_front_of_jax(self) -> None:
        """Take the signal back from `jax.distributed`, whose handler calls no earlier one."""
        action = _SignalAction()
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


class _ThreadHandler:
    """Handles SIGTERM for a writer that was opened off the main thread, where nothing else does.

    `signal.signal` refuses to work there. `faulthandler` does not, and its handler writes a
    traceback to a descriptor and returns. We discard the text, and take it as the news.
    """

    def __init__(self) -> None:
        self.reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        threading.Thread(target=self._watch, name="summarystore-signals", daemon=True).start()
        faulthandler.register(signal.SIGTERM, self._writing, all_threads=True)
        self._ours = _SignalAction()

    def _watch(self) -> None:
        while os.read(self.reading, 1 << 16):
            _drain_and_terminate(dies=True)
        os.close(self.reading)

    def withdraw(self) -> None:
        current = _SignalAction()
        faulthandler.unregister(signal.SIGTERM)
        if current.handler != self._ours.handler:
            current.restore()  # Someone else has taken the signal since.
        os.close(self._writing)


class _SigtermGuard:
    """Installs the handler, and watches for the signal on a thread of its own.

    Python writes the number of each signal to its wake-up descriptor at once, even while the main
    thread is stuck in C. The thread reads that descriptor.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._pipe: tuple[int, int] | None = None
        self._thread_handler: _ThreadHandler | None = None
        self._forking = threading.local()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=self._after_fork_in_parent,
                after_in_child=self._after_fork_in_child,
            )

    def arm(self) -> None:
        """Take SIGTERM over. Off the main thread, a handler of the program's is left alone."""
        if os.name != "posix" or _SignalAction().handler == signal.SIG_IGN:
            return
        if not _may_set_handlers():
            with self.lock, contextlib.suppress(RuntimeError):  # No thread starts during shutdown.
                if not is_over and _SignalAction().handler == signal.SIG_DFL:
                    self._withdraw_thread_handler()
                    self._thread_handler = _ThreadHandler()
            return
        self._withdraw_thread_handler()
        if handler := _installed():
            handler.resume()
        else:
            _SigtermHandler(self)
        self._start_watching()

    def disarm(self) -> None:
        """Put back what was there, unless someone else has taken the signal since."""
        self._withdraw_thread_handler()
        if not _may_set_handlers() or self._pipe is None:
            return
        with self.lock:
            writing, self._pipe = self._pipe[1], None
            if handler := _installed():
                handler.withdraw()
            if (taken := signal.set_wakeup_fd(-1)) != writing:
                signal.set_wakeup_fd(taken)
            os.close(writing)

    def _withdraw_thread_handler(self) -> None:
        with self.lock:
            handler, self._thread_handler = self._thread_handler, None
        if handler:
            handler.withdraw()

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
            if self._thread_handler:
                os.close(self._thread_handler.reading)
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
                    # The program's own handler may end the process in any way, so start at once.
                    _drain_for_signal(0, close=False)


def _installed() -> _SigtermHandler | None:
    handler = signal.getsignal(signal.SIGTERM)
    return handler if isinstance(handler, _SigtermHandler) else None


def _may_set_handlers() -> bool:
    return os.name == "posix" and threading.current_thread() is threading.main_thread()


def _say(message: str) -> None:
    """Print without `logging` or sys.stderr, whose locks the interrupted thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, message.encode())
