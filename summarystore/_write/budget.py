"""Decides which bad steps a call site keeps beyond its schedule, within `max_nonfinite`.

A step is *bad* if it is due only because something went wrong, such as a NaN under `on_nonfinite`.
The step that matters most is the first one of the failure that the run never recovers from. When
it comes, nothing tells it from one more overflow of a loss scaler. So there are three rules:

1. Each unbroken stretch of bad steps keeps its first `max_nonfinite`.
2. All stretches draw on one reserve, which renews slowly, so frequent overflows cannot fill a disk.
3. A stretch that outlasts all earlier ones needs no reserve, so a lasting failure is always kept.

The decisions depend on nothing but the numbers of the bad steps. Those are all that a callback
tells the host, and all hosts of a job see the same ones, so they keep the same steps.
"""

_RESERVE_STRETCHES = 5  # A full reserve pays for this many stretches.
_RENEWAL_STEPS = 100  # The reserve gains one step for each so many that the run advances.
_MAX_GAP = 2  # A step that `every` stores is not asked about, and must not break a stretch.
_REMEMBERED_STEPS = 4096  # Enough to know a step again in the later iterations of a loop.


class Budget:
    """The bad steps of one call site. Only one thread at a time may use it.

    Args:
        per_stretch: The writer's `max_nonfinite`.
    """

    def __init__(self, per_stretch: int) -> None:
        self._per_stretch = per_stretch
        self._reserve = self._full_reserve = float(_RESERVE_STRETCHES * per_stretch)
        self._kept: set[int] = set()
        self._refused: dict[int, bool] = {}  # Whether each has been reported, oldest first.
        self._previous: int | None = None
        self._highest = self._last_advance = 0
        self._stretch_length = self._stretch_kept = self._longest_stretch = 0

    def admits(self, step: int) -> bool:
        """Return whether a bad step is kept.

        Every device, and every iteration of a loop, may ask about the same step, so the answer for
        a step never changes.
        """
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
        if len(self._refused) > _REMEMBERED_STEPS:
            del self._refused[next(iter(self._refused))]
        return False

    def is_first_report(self, step: int) -> bool:
        """Return True once for a step that was refused."""
        was_reported, self._refused[step] = self._refused[step], True
        return not was_reported

    def _move_to(self, step: int) -> None:
        if self._previous is None:
            self._highest = step
        elif abs(step - self._previous) > _MAX_GAP:
            self._longest_stretch = max(self._longest_stretch, self._stretch_length)
            self._stretch_length = self._stretch_kept = 0
        self._previous = step
        self._stretch_length += 1
        if (advance := step - self._highest) > 0:
            # If the step counts tokens, bad steps in a row lie far apart, at a steady pace. They
            # must renew nothing, or a lasting NaN would be kept at every step.
            is_steady = self._last_advance in (advance, 2 * advance, advance / 2)
            if not is_steady:
                self._reserve = min(self._full_reserve, self._reserve + advance / _RENEWAL_STEPS)
            self._highest, self._last_advance = step, advance
