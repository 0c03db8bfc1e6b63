"""Decides which bad steps a call site keeps beyond its schedule, within `max_nonfinite`.

A step is *bad* if `keep` says so, or `on_nonfinite` finds a NaN in it. The step that matters most
is the first one of the failure that the run never recovers from. When it comes, nothing tells it
from one more overflow of a loss scaler. So there are three rules:

1. Each unbroken stretch of bad steps keeps its first `max_nonfinite`.
2. All stretches draw on one reserve, which renews slowly, so frequent overflows cannot fill a disk.
3. A stretch that outlasts all earlier ones needs no reserve, so a lasting failure is always kept.

The steps' numbers may count tokens, so the distance between two bad steps is the number of steps
that the call site has executed. A callback tells the host only of the bad ones, and then their
numbers have to do. All hosts of a job hear of the same steps, so they keep the same ones.
"""

import collections
import threading

from summarystore._write.failures import CallSite, Failures

_RESERVE_STRETCHES = 5  # A full reserve pays for this many stretches.
_RENEWAL_STEPS = 100  # The reserve gains one step for each so many that the run advances.
_MAX_GAP = 2  # A step that `every` stores is not asked about, and must not break a stretch.
_MIN_TOKENS = 16  # No training step has fewer.
# So many steps are remembered, to know them again in the later iterations of a loop. Every step
# is counted, at hundreds of call sites in a captured model, so fewer counts are.
_MAX_REFUSALS, _MAX_COUNTS = 4096, 128


class Budgets:
    """One writer's budget for each call site. Any thread may use it."""

    def __init__(self, max_nonfinite: int, failures: Failures) -> None:
        self._failures, self._lock = failures, threading.RLock()
        self._by_site: dict[CallSite, _Budget] = collections.defaultdict(
            lambda: _Budget(max_nonfinite)
        )

    def count(self, site: CallSite, step: int) -> None:
        """Take note of an executed step, good or bad, that the schedule does not store."""
        with self._lock:
            self._by_site[site].count(step)

    def admit(self, site: CallSite, step: int, *, is_lead: bool = True) -> bool:
        """Return whether a bad step is kept.

        Every device, and every iteration of a loop, may ask about the same step, so the answer for
        a step never changes. For the lead among them, a refused step is noted in the log, once.
        """
        with self._lock:
            budget = self._by_site[site]
            is_kept = budget.admits(step)
            if is_lead and not is_kept and budget.is_first_report(step):
                self._failures.pass_over(site, step)
            return is_kept


class _Budget:
    """The steps of one call site."""

    def __init__(self, per_stretch: int) -> None:
        self._per_stretch = per_stretch
        self._reserve = self._full_reserve = float(_RESERVE_STRETCHES * per_stretch)
        self._kept: set[int] = set()
        self._refused: dict[int, bool] = {}  # Whether each has been reported, oldest first.
        self._counts: dict[int, int] = {}  # How many steps had been executed with each.
        self._executed = self._bad = 0
        self._previous: tuple[int, int | None] | None = None  # The latest bad step, and its count.
        self._highest, self._may_count_tokens = 0, True
        self._stretch_length = self._stretch_kept = self._longest_stretch = 0

    def count(self, step: int) -> None:
        if step not in self._counts:
            self._executed += 1
            self._counts[step] = self._executed
            if len(self._counts) > _MAX_COUNTS:
                del self._counts[next(iter(self._counts))]

    def admits(self, step: int) -> bool:
        if step in self._kept or step in self._refused:
            return step in self._kept
        self._move_to(step)
        is_affordable = self._reserve >= 1 or self._stretch_length > self._longest_stretch
        if self._stretch_kept < self._per_stretch and is_affordable:
            self._reserve = max(0, self._reserve - 1)
            self._stretch_kept += 1
            self._kept.add(step)
            return True
        self._refused[step] = False
        if len(self._refused) > _MAX_REFUSALS:
            del self._refused[next(iter(self._refused))]
        return False

    def is_first_report(self, step: int) -> bool:
        """Return True once for a step that was refused."""
        was_reported, self._refused[step] = self._refused[step], True
        return not was_reported

    def _move_to(self, step: int) -> None:
        """Go on to a new bad step, in this stretch or the next, and renew the reserve."""
        self._bad += 1
        count, previous = self._counts.get(step), self._previous
        if previous is None:
            self._highest, gap, advance = step, 0, 0
        elif count and previous[1] and self._executed > self._bad:  # Good steps are heard of too.
            gap = advance = abs(count - previous[1])
        else:
            # Until two bad steps have been close, their numbers may count tokens. They must renew
            # nothing then, or a lasting NaN would be kept at every step.
            gap = abs(step - previous[0])
            self._may_count_tokens &= gap >= _MIN_TOKENS
            advance = 0 if self._may_count_tokens else max(0, step - self._highest)
        if gap > _MAX_GAP:
            self._longest_stretch = max(self._longest_stretch, self._stretch_length)
            self._stretch_length = self._stretch_kept = 0
        self._stretch_length += 1
        self._reserve = min(self._full_reserve, self._reserve + advance / _RENEWAL_STEPS)
        self._previous, self._highest = (step, count), max(self._highest, step)
