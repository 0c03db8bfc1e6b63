"""The part of a writer that compiled code and the background thread reach. It never raises."""

import itertools
import threading
import weakref
from typing import Any

from summarystore._errors import warn
from summarystore._writer.passed_over import CallSite
from summarystore._writer.pipeline import Pipeline


class Outlet:
    def __init__(self, owner: Any, pipeline: Pipeline, folder: str, max_nonfinite: int) -> None:
        self.owner = owner
        self.pipeline = pipeline
        self.folder = folder
        self.closed = False
        self.handle = next(_handles)
        """Stands for the writer where only a number can go, as in a jit argument."""
        self._max_nonfinite = max_nonfinite
        self._kept: dict[CallSite, set[int]] = {}
        self._lock = threading.RLock()
        _outlets[self.handle] = self

    @property
    def is_exposed(self) -> bool:
        return self.handle in _exposed

    def expose(self) -> None:
        """Says that compiled code may write here, perhaps with no reference but the handle."""
        if not self.closed:
            _exposed[self.handle] = self

    def close(self) -> None:
        self.closed = True
        _exposed.pop(self.handle, None)

    def admit(self, site: CallSite, step: int, *, count: bool = True) -> bool:
        """Whether a call site keeps a step that is due only for a NaN or Inf.

        The answer for a step never changes. With `count`, a refused step is recorded, once.
        """
        with self._lock:
            kept = self._kept.setdefault(site, set())
            if len(kept) < self._max_nonfinite:
                kept.add(step)
        if count and step not in kept:
            self.pipeline.worker.passed_over.add(site, step)
        return step in kept


def find(handle: int) -> Outlet | None:
    """None only if that writer has been closed."""
    return _outlets.get(handle)


def warn_closed(handle: int, tags: str) -> None:
    """Warns, once for each writer, that compiled code still writes to it."""
    with _warning:
        if handle in _warned:
            return
        _warned.add(handle)
    outlet = find(handle)
    warn(
        f"DATA IS BEING LOST: a compiled function wrote {tags} to a closed writer"
        f"{f' for {outlet.folder}' if outlet else ''}. jax.jit keeps the writer that it was traced "
        "with: pass the open writer as an argument of the function, or jit it again. This is the "
        "only warning."
    )


_handles = itertools.count(1)
_outlets: weakref.WeakValueDictionary[int, Outlet] = weakref.WeakValueDictionary()
_exposed: dict[int, Outlet] = {}
_warned: set[int] = set()
_warning = threading.Lock()
