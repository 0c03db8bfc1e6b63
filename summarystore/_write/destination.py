"""Where a writer's data goes. Compiled code reaches this, and may outlive the `Writer`."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from summarystore import _jax
from summarystore._errors import warn
from summarystore._jax.arrays import is_distributed
from summarystore._storage import Location
from summarystore._write import shutdown
from summarystore._write.log import Log
from summarystore._write.pipeline import Pipeline
from summarystore._write.reports import Reports

ENTRY_BYTES = 1024
"""What a summary counts for in the queue beside its data."""

by_job: "weakref.WeakValueDictionary[str, Destination]" = weakref.WeakValueDictionary()


class Options(NamedTuple):
    max_queue_bytes: int
    blocks: bool
    flush_secs: float
    max_nonfinite: int
    handle_signals: bool


class Destination:
    """Until it is closed, a write that finds no log open starts one.

    That serves a forked child, a pickled copy, an exit handler, and compiled code whose `Writer`
    has been collected.
    """

    def __init__(self, folder: Location, options: Options, *, is_copy: bool = False) -> None:
        self.folder, self.options = folder, options
        self.job = os.urandom(8).hex()
        if not is_copy and not _is_forked and is_distributed():
            from summarystore._jax import job

            self.job = job.of_next_writer(str(folder))
        self.is_closed = False
        self.handle = -1
        self.holds_strays = False
        """Whether writes wait in its queue whose handle, still on the device, may be another's."""
        self.owner: Callable[[], Any] = lambda: None
        """Gives the `Writer`, while there is one."""
        self.after_fork()
        by_job[self.job] = self
        if not is_copy:
            self._start(prove=True)

    def after_fork(self) -> None:
        self.reports = Reports(self.options.max_nonfinite)
        self.pipeline = self._new_pipeline(Log(self.folder, self.job))
        self._starting = threading.RLock()

    def put(self, make: Callable[[], Any], size_bytes: int, *, overtake: bool = False) -> bool:
        """Queues what `make` gives. False if a full queue has cost it."""
        while not self.is_closed:
            if self.pipeline.is_ended:
                self._start(prove=False)
            pipeline = self.pipeline
            if pipeline.put(make, size_bytes, block=self.options.blocks, overtake=overtake):
                if not (self.is_closed and pipeline.is_ended):
                    return True
            elif not pipeline.is_ended:
                return False
        warn(f"A write may not be stored: the writer for {self.folder} was closed meanwhile.")
        return True

    def release(self) -> None:
        """Gives back the threads and the file. Takes no lock, since the collector calls it."""
        self.pipeline.request(close=True)

    def finish(self, *, close: bool) -> None:
        """Waits until all that has been dispatched is durable."""
        try:
            if not self.is_closed:
                _jax.barrier()
                shutdown.wait_for_transfers(self)
        finally:
            self.is_closed = self.is_closed or close
            self.pipeline.request(close=close).wait()
            if close:
                shutdown.closed(self)
        self.reports.report()

    def _new_pipeline(self, log: Log) -> Pipeline:
        return Pipeline(log, self.reports, self.options.max_queue_bytes, self.options.flush_secs)

    def _start(self, *, prove: bool) -> None:
        with self._starting:
            if self.pipeline.is_ended:
                self.pipeline.request(close=True).wait()  # So a flush covers the earlier log too.
                log = Log(self.folder, self.job)
                if prove:
                    log.open()
                pipeline = self._new_pipeline(log)
                pipeline.start(threaded=not shutdown.is_over)
                self.pipeline = pipeline
                shutdown.opened(self, handle_signals=self.options.handle_signals)


_is_forked = False


def _note_fork() -> None:
    """A child can't reach the other hosts through the client that it inherits."""
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
