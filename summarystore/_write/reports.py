"""What a writer has to tell its user, and its log, about writes that went wrong."""

import copy
import logging
import threading
import time
from collections.abc import Hashable, Sequence

from summarystore._errors import SummaryStoreError, warn
from summarystore._format import records
from summarystore._format.records import Note
from summarystore._write.values import describe

CallSite = tuple[str, int, tuple[str, ...]]
"""A file, a line, and the tags written there."""

# Enough to know a step again in the later iterations of a loop, even under vmap.
_REMEMBERED_STEPS = 4096

_logger = logging.getLogger("summarystore")


class Reports:
    """Any thread may add to it. The worker takes the notes without a lock, as it does the queue."""

    def __init__(self, max_nonfinite: int) -> None:
        self.broken: SummaryStoreError | None = None
        """Storage has failed, and nothing more is written."""
        self.failure: SummaryStoreError | None = None
        """What the next call on the host should raise."""
        self.dropped = self._reported_drops = 0
        self.warned: set[Hashable] = set()
        self._max_nonfinite = max_nonfinite
        self._lock = threading.RLock()
        self._kept: dict[CallSite, set[int]] = {}
        self._refused: dict[CallSite, dict[int, None]] = {}
        self._last_steps: dict[str, int] = {}
        self._kinds: dict[str, str] = {}
        # By what they are about: how many in all, the first step not yet noted, and the last.
        self._counts: dict[tuple[str, Hashable], tuple[int, int | None, int | None]] = {}
        self._noted: dict[tuple[str, Hashable], int] = {}

    def warn_once(self, key: Hashable, message: str) -> None:
        if key not in self.warned:
            self.warned.add(key)
            warn(message)

    def check_step(self, tag: str, step: int) -> None:
        """For a step that came from the device, where JAX narrows it to 32 bits."""
        last, self._last_steps[tag] = self._last_steps.get(tag, 0), step
        if -(1 << 31) <= step < -(1 << 24) or (last < 1 << 32 and 1 << 30 < last - step < 1 << 32):
            self.warn_once(
                "wrapped",
                f"The step of {tag!r} is {step}, so it seems to have wrapped past 32 bits. Count "
                "in larger units, pass it to summarystore.jit as a numpy int64, or enable x64.",
            )

    def check_kind(self, tag: str, kind: str) -> None:
        if (first := self._kinds.setdefault(tag, kind)) != kind:
            self.warn_once(
                (tag, "kind"),
                f"{tag!r} was written as {first} and now as {kind}. Both are stored, but stock "
                "TensorBoard shows only one kind for a tag, or fails. Give each a tag of its own.",
            )

    def admit(self, site: CallSite, step: int, *, count: bool) -> bool:
        """Whether a call site keeps a step that is due only for a NaN or Inf.

        The answer for a step never changes. With `count`, a refused step is recorded, once.
        """
        with self._lock:
            kept, refused = self._kept.setdefault(site, set()), self._refused.setdefault(site, {})
            if len(kept) < self._max_nonfinite:
                kept.add(step)
            if count and step not in kept and step not in refused:
                refused[step] = None
                if len(refused) > _REMEMBERED_STEPS:
                    del refused[next(iter(refused))]
                self._count((records.PASSED_OVER, site), step)
            return step in kept

    def drop(self, tags: Sequence[str], step: int | None) -> None:
        """Counts what a full queue has cost."""
        if tags:
            self.warn_once(
                "dropped",
                f"The queue is full, so {tags[0]!r} was dropped, and more may be. Raise "
                "max_queue_bytes, write less, or use on_full='block'.",
            )
        with self._lock:
            self.dropped += len(tags)
            for tag in tags:
                self._count(("full", tag), step)

    def fail(self, tags: Sequence[str], step: int | None, error: BaseException) -> None:
        """Reports a failure that cost one write, and leaves the log usable."""
        self.note_failure(tags, step)
        self.tell_failure(tags, step, error)

    def note_failure(self, tags: Sequence[str], step: int | None) -> None:
        with self._lock:
            for tag in tags:
                self._count(("error", tag), step)

    def tell_failure(self, tags: Sequence[str], step: int | None, error: BaseException) -> None:
        where = "" if step is None else f" at step {step}"
        failure = SummaryStoreError(
            f"A write of {describe(tags)} was not stored{where}: {error!r}. Other writes go on."
        )
        failure.__cause__ = error
        # Set first, so that any call made after the log line raises.
        self.failure = self.failure or failure
        _logger.error("%s", failure)

    def break_down(self, error: SummaryStoreError) -> None:
        self.broken = self.failure = error
        _logger.error("%s", error)

    def raise_if_failed(self) -> None:
        """Raises a storage failure every time, and the failure of a single write once."""
        failure, self.failure = self.broken or self.failure, self.broken
        if failure is not None:
            raise copy.copy(failure) from failure.__cause__

    def report(self) -> None:
        if self.dropped > self._reported_drops:
            self._reported_drops = self.dropped
            warn(f"A full queue has dropped {self.dropped} summaries so far. See Reader.losses.")
        self.raise_if_failed()

    def take_notes(self) -> list[Note]:
        """A note for each tag or call site that has lost steps since the last call."""
        notes = []
        for key, (count, first, last) in self._counts.copy().items():
            if new := count - self._noted.get(key, 0):
                self._noted[key], (reason, about) = count, key
                fields: dict[str, object]
                fields = {"event": records.DROPPED, "reason": reason, "tag": about, "step": first}
                if isinstance(about, tuple):
                    fields = {"event": reason, "tags": list(about[2])}
                    fields |= {"first_step": first, "last_step": last}
                notes.append(Note(time.time(), fields | {"count": new}))
        return notes

    def _count(self, key: tuple[str, Hashable], step: int | None) -> None:
        count, first, _ = self._counts.get(key, (0, None, None))
        self._counts[key] = count + 1, step if count == self._noted.get(key, 0) else first, step
