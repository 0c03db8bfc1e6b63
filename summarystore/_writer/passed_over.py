"""Counts the steps that `on_nonfinite` would have kept, but for `max_nonfinite`."""

import threading
import time
from typing import Any

from summarystore._format.records import Note

# Enough to know a step again in the later iterations of a loop, even under vmap.
_REMEMBERED_STEPS = 4096

CallSite = tuple[Any, ...]
"""A file, a line, and then the tags written there."""


class PassedOver:
    """Callers add, and the background thread reads without a lock, as it does the queue."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._recent: dict[CallSite, dict[int, None]] = {}
        # By site: how many in all, the first step that is not yet in a note, and the last step.
        self._counts: dict[CallSite, tuple[int, int, int]] = {}
        self._noted: dict[CallSite, int] = {}

    def add(self, site: CallSite, step: int) -> None:
        with self._lock:
            recent = self._recent.setdefault(site, {})
            if step in recent:
                return
            recent[step] = None
            if len(recent) > _REMEMBERED_STEPS:
                del recent[next(iter(recent))]
            count, first_step, _ = self._counts.get(site, (0, step, step))
            is_first = count == self._noted.get(site, 0)
            self._counts[site] = count + 1, step if is_first else first_step, step

    def take_notes(self) -> list[Note]:
        """A note for each site that has passed over steps since the last call."""
        notes = []
        for site, (count, first_step, last_step) in self._counts.copy().items():
            if new := count - self._noted.get(site, 0):
                self._noted[site] = count
                fields = {"event": "passed_over", "tags": list(site[2:]), "count": new}
                steps = {"first_step": first_step, "last_step": last_step}
                notes.append(Note(time.time(), fields | steps))
        return notes
