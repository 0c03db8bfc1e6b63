"""Counts what a full queue has cost."""

import threading
import time
from collections.abc import Sequence

from summarystore._format.records import Note


class Drops:
    """Callers add, and the background thread reads without a lock, as it does the queue."""

    def __init__(self) -> None:
        self.total = 0
        self._lock = threading.RLock()
        # By tag: how many in all, and the step of the first that is not yet in a note.
        self._counts: dict[str, tuple[int, int | None]] = {}
        self._noted: dict[str, int] = {}

    def add(self, step: int | None, tags: Sequence[str]) -> None:
        with self._lock:
            self.total += len(tags)
            for tag in tags:
                count, first_step = self._counts.get(tag, (0, None))
                is_first = count == self._noted.get(tag, 0)
                self._counts[tag] = count + 1, step if is_first else first_step

    def take_notes(self) -> list[Note]:
        """A note for each tag that has lost writes since the last call."""
        notes = []
        for tag, (count, step) in self._counts.copy().items():
            if new := count - self._noted.get(tag, 0):
                self._noted[tag] = count
                fields = {"event": "dropped", "reason": "full", "count": new}
                notes.append(Note(time.time(), {**fields, "tag": tag, "step": step}))
        return notes
