"""How a writer outlives a bucket that is down or a disk that is full.

A sink runs each operation through `Outage.outlast`, which repeats it until it succeeds. So the
writer's background thread simply stands still, holding its bytes, while the queue behind it fills.
Nothing is given up. Only a caller who has to wait for that thread gets an error, once
`Outage.overdue` says that storage has been failing for longer than the deadline.
"""

import contextlib
import dataclasses
import math
import os
import random
import time
from collections.abc import Callable

from summarystore._errors import SummaryStoreError

RETRY_VARIABLE = "SUMMARYSTORE_RETRY_SECS"
OUTAGE_SECS = 300.0
"""The deadline for a failure that usually passes, such as a server's error or a full disk."""
REFUSAL_SECS = 15.0
"""The deadline for one that usually needs a person, such as a denied request."""

_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS = 0.1, 4.0
_QUIET_SECS = 5.0  # Single requests fail all the time, which is not worth a line in the job's log.
_jitter = random.SystemRandom()  # This leaves the program's seeded generator alone.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FailedAttempt:
    """One attempt at an operation that did not succeed.

    Attributes:
        message: What could not be done, why, and what would help.
        began: When the attempt began, by `time.monotonic`.
        is_transient: Whether such a failure usually passes by itself.
    """

    message: str
    began: float
    is_transient: bool


OnFailure = Callable[[FailedAttempt], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Streak:
    """An operation that has been failing `since` some time."""

    since: float
    latest: FailedAttempt
    deadline_secs: float


class Outage:
    """The operations of one writer that are failing at present, if any. Threads may share it.

    Args:
        report: Is told when storage has begun to fail, and when it is back.

    Attributes:
        is_patient: Whether `outlast` tries again. It must not while it runs on a caller's thread.
    """

    def __init__(self, report: Callable[[str], None] = lambda message: None) -> None:
        self.is_patient = False
        self._report, self._is_reported = report, False
        self._streaks: dict[object, _Streak] = {}

    def outlast(self, operation: Callable[[OnFailure], None]) -> None:
        """Run an operation until it no longer raises `SummaryStoreError`.

        It gets a function to tell of the failed attempts that it repeats by itself.
        """
        if not self.is_patient:
            return operation(lambda attempt: None)
        key = object()

        def record(attempt: FailedAttempt) -> None:
            earlier = self._streaks.get(key)
            streak = self._streaks[key] = _Streak(
                since=earlier.since if earlier else attempt.began,
                latest=attempt,
                deadline_secs=retry_secs(OUTAGE_SECS if attempt.is_transient else REFUSAL_SECS),
            )
            is_news = not attempt.is_transient or time.monotonic() - streak.since >= _QUIET_SECS
            if is_news and not self._is_reported:
                self._is_reported = True
                self._report(f"{attempt.message} The writer keeps its data, and tries again.")

        pauses = Pauses()
        try:
            while True:
                began = time.monotonic()
                try:
                    operation(record)
                    break
                except SummaryStoreError as error:
                    if key not in self._streaks or self._streaks[key].latest.began < began:
                        record(FailedAttempt(message=str(error), began=began, is_transient=False))
                pauses.sleep(self._streaks[key].deadline_secs)
        finally:
            self._streaks.pop(key, None)
        if self._is_reported and not self._streaks:
            self._is_reported = False
            self._report("Storage works again, and the writer is storing what it has kept.")

    def overdue(self, waiting_since: float) -> str | None:
        """Return what has been failing for longer than the deadline, to a caller who is waiting.

        Storage may have come back just now. So the caller first waits for one more attempt, unless
        it has itself been waiting for as long as the deadline.
        """
        now = time.monotonic()
        for streak in self._streaks.copy().values():
            is_certain = (
                streak.latest.began >= waiting_since or now - waiting_since >= streak.deadline_secs
            )
            if is_certain and now - streak.since >= streak.deadline_secs:
                secs = math.floor(now - streak.since)
                return f"{streak.latest.message} This has gone on for {secs} s."
        return None


class Pauses:
    """The growing pauses between attempts. They vary, so that hosts do not come back in step."""

    def __init__(self) -> None:
        self._secs = _FIRST_PAUSE_SECS

    def sleep(self, deadline_secs: float) -> None:
        """Sleep for long enough to spare the server, and still try a few times in a deadline."""
        time.sleep(min(self._secs, deadline_secs / 4) * _jitter.uniform(0.5, 1.0))
        self._secs = min(2 * self._secs, _LONGEST_PAUSE_SECS)


def retry_secs(default: float) -> float:
    """Return the deadline: what the environment says, or else `default`."""
    text = os.environ.get(RETRY_VARIABLE)
    if not text:
        return default
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise SummaryStoreError(f"{RETRY_VARIABLE} is {text!r}; expected a positive number of seconds.")
