"""Tells a bug from rounding, by how the relative error changes from one write to the next.

After a port, every write differs a little. Rounding errors start at about the precision of the
dtype, and grow slowly as they are passed on. A bug makes the error leap at one write, and that
write is the jump.
"""

import math
from collections.abc import Callable, Hashable, Iterable

import ml_dtypes
import numpy as np

from summarystore._format import dtypes

_FAR_ABOVE = 10
"""How many times the earlier error a jump must be."""

# How many epsilons of error one layer's rounding explains. A long sum in float32 gathers error as
# it goes. Narrower types are summed in float32, so only their inputs and results are rounded.
_EPSILONS_OF_WIDE_FLOATS = 16
_EPSILONS_OF_NARROW_FLOATS = 4


class JumpDetector:
    """Is shown one run's errors in execution order, and says which of them jump."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._largest_in_step = 0.0
        self._largest_at: dict[Hashable, float] = {}

    def jumps(
        self,
        step: int,
        place: Hashable,
        relative: float,
        stored_as: Callable[[], Iterable[np.dtype]],
    ) -> bool:
        """Take note of one write's error, and return whether it is a jump.

        Args:
            step: The write's step.
            place: Its tag and `at`.
            relative: Its relative error.
            stored_as: Gives the two sides' dtypes. That may take a read, so it is seldom called.
        """
        if step != self._step:
            self._step, self._largest_in_step = step, 0.0
        # Two faithful runs drift apart as they train, and a step's first write inherits that drift.
        # So the same write at earlier steps counts as coming before it too.
        at_place = self._largest_at.get(place, 0.0)
        before = max(self._largest_in_step, at_place)
        self._largest_in_step = max(self._largest_in_step, relative)
        self._largest_at[place] = max(at_place, relative)
        if not relative > _FAR_ABOVE * before:
            return False
        return relative > max(_explained(dtype, before) for dtype in stored_as())


def _explained(dtype: np.dtype, before: float) -> float:
    """Return the error that rounding explains in a value of `dtype`, whose inputs had `before`."""
    if dtypes.widened(dtype).kind not in "fc":
        # An error of e flips about a share e of choices, such as an argmax, and each flip is large.
        return _FAR_ABOVE * math.sqrt(before)
    info = ml_dtypes.finfo(dtype)
    epsilons = _EPSILONS_OF_WIDE_FLOATS if info.bits >= 32 else _EPSILONS_OF_NARROW_FLOATS
    return epsilons * float(info.eps)
