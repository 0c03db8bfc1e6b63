"""What a writer has to tell its user, and its log, about writes that were not stored.

Most of a write happens where nothing may raise: on a background thread, or in a callback, where an
exception would fail the training step. So whatever goes wrong is recorded here. It is logged at
once, noted in the log at the next flush, and raised by the user's next call on the host. If no
such call comes, `shutdown` finds it still `unraised`, and the process does not exit with 0.

An outage is not recorded here, since it costs no data while the writer is open: see `queue`.
"""

import copy
import dataclasses
import logging
import threading
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import ClassVar

from summarystore._errors import SummaryStoreError, warn
from summarystore._format import records
from summarystore._format.records import Note

_logger = logging.getLogger("summarystore")


def describe(tags: Iterable[object]) -> str:
    """Return the first few tags of a call, for a message."""
    names = [repr(tag) for tag in tags]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more if names else "an empty write"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallSite:
    """A line of the user's code, and the tags that it writes."""

    file: str
    line: int
    tags: tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Omissions:
    """How many writes one cause has cost in all, and the span of those that no note has yet."""

    count: int
    first_step: int | None
    last_step: int | None


class Failures:
    """One writer's failures, dropped writes and warnings.

    Any thread may add to it. The background thread takes the notes without the lock, so that a
    flush from a signal handler ends wherever the signal has interrupted the main thread.

    Attributes:
        broken: The failure after which nothing more is written.
        unraised: The failure of which no call on the host has told the user yet.
        dropped: How many summaries a full queue has cost.
        warned: The keys of the warnings that have been given.
        ownerless: The error for a write that reached no open writer. It belongs to the process,
            and the next call of any writer raises it.
    """

    ownerless: ClassVar[SummaryStoreError | None] = None
    _ownerless_logged: ClassVar[set[str]] = set()

    def __init__(self) -> None:
        self.broken: SummaryStoreError | None = None
        self.unraised: SummaryStoreError | None = None
        self.dropped = self._reported_drops = 0
        self.warned: set[Hashable] = set()
        self._lock = threading.RLock()
        self._last_steps: dict[str, int] = {}
        self._wrapped_tags: set[str] = set()
        # Both are by a reason, and the tag or call site that it concerns.
        self._omissions: dict[tuple[str, str | CallSite], _Omissions] = {}
        self._noted: dict[tuple[str, str | CallSite], int] = {}

    def warn_once(self, key: Hashable, message: str) -> None:
        if key not in self.warned:
            self.warned.add(key)
            warn(message)

    def check_step(self, tag: str, step: int) -> None:
        """Raise if a step has overflowed on the device, where it usually has 32 bits.

        An int32 then turns far negative, and a uint32 falls from the top of its range to the
        bottom. Later steps may look right again, so the tag stays refused.
        """
        last, self._last_steps[tag] = self._last_steps.get(tag, 0), step
        if -(1 << 31) <= step < -(1 << 24) or (3 << 30 <= last < 1 << 32 and 0 <= step < 1 << 30):
            self._wrapped_tags.add(tag)
        if tag in self._wrapped_tags:
            raise OverflowError(
                f"The step of {tag!r} has wrapped past 32 bits, and now reads {step}. Count in "
                "larger units, pass it to summarystore.jit as a numpy int64, or enable x64."
            )

    def pass_over(self, site: CallSite, step: int) -> None:
        """Record that a bad step was not kept, being beyond `max_nonfinite`."""
        self._count(records.PASSED_OVER, [site], step)

    def drop(self, tags: Sequence[str], step: int) -> None:
        """Record that a full queue has cost a write."""
        if tags:
            self.warn_once(
                "dropped",
                f"The queue is full, so {tags[0]!r} was dropped, and more may be. Raise "
                "max_queue_bytes, write less, or use on_full='block'.",
            )
        with self._lock:
            self.dropped += len(tags)
            self._count("full", tags, step)

    def fail(self, tags: Sequence[str], step: int | None, error: BaseException) -> None:
        """Record an error that has cost one write, and leaves the log usable."""
        self._count("error", tags, step)
        where = "" if step is None else f" at step {step}"
        failure = SummaryStoreError(
            f"A write of {describe(tags)} was not stored{where}: {error!r}. Other writes go on."
        )
        failure.__cause__ = error
        # It is set first, so that any call made after the line is logged raises.
        self.unraised = self.unraised or failure
        _logger.error("%s", failure)

    @classmethod
    def lose(cls, message: str) -> None:
        """Record that a write has reached no writer. Each message is logged once."""
        cls.ownerless = cls.ownerless or SummaryStoreError(message)
        if message not in cls._ownerless_logged:
            cls._ownerless_logged.add(message)
            _logger.error("%s", message)

    def overflow(self, error: SummaryStoreError) -> None:
        """Record that a callback, where nothing may raise, has stopped waiting for room.

        The caller then counts its write with `drop`.
        """
        message = f"Writes from compiled code, which cannot raise, are being dropped. {error}"
        self.unraised = self.unraised or SummaryStoreError(message)
        if "overflow" not in self.warned:
            self.warned |= {"overflow", "dropped"}  # The advice of that warning does not apply.
            _logger.error("%s", message)

    def break_down(self, error: SummaryStoreError) -> None:
        """Record a failure that trying again cannot mend, such as a file that was deleted."""
        self.broken = self.unraised = error
        _logger.error("%s", error)

    def raise_if_failed(self) -> None:
        """Raise a breakdown every time, and the failure of a single write once."""
        if failure := self.broken or self.unraised:
            self.unraised = None
        elif failure := Failures.ownerless:
            Failures.ownerless = None
        else:
            return
        raise copy.copy(failure) from failure.__cause__

    def report(self) -> None:
        """Tell the caller of `flush` or `close` about all that is missing."""
        if self.dropped > self._reported_drops:
            self._reported_drops = self.dropped
            warn(f"A full queue has dropped {self.dropped} summaries so far. See Reader.losses.")
        self.raise_if_failed()

    def take_notes(self) -> list[Note]:
        """Return a note for each tag or call site that has missed steps since the last call."""
        notes = []
        for (reason, about), omissions in self._omissions.copy().items():
            if not (count := omissions.count - self._noted.get((reason, about), 0)):
                continue
            self._noted[reason, about] = omissions.count
            fields: dict[str, object]
            if isinstance(about, CallSite):
                fields = {"event": reason, "tags": list(about.tags)}
                fields |= {"first_step": omissions.first_step, "last_step": omissions.last_step}
            else:
                fields = {"event": records.DROPPED, "reason": reason}
                fields |= {"tag": about, "step": omissions.first_step}
            notes.append(Note(wall_time=time.time(), fields=fields | {"count": count}))
        return notes

    def _count(self, reason: str, subjects: Iterable[str | CallSite], step: int | None) -> None:
        with self._lock:
            for about in subjects:
                count, first_step = 0, step
                if earlier := self._omissions.get((reason, about)):
                    count = earlier.count
                    if count > self._noted.get((reason, about), 0):
                        first_step = earlier.first_step
                self._omissions[reason, about] = _Omissions(
                    count=count + 1, first_step=first_step, last_step=step
                )
