"""The options that say when a write is due. Wrong ones are caught here."""

import operator
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from summarystore import _jax
from summarystore._writer import leaves
from summarystore._writer.passed_over import CallSite


class Schedule(NamedTuple):
    """Each field is a Python int or bool, or a JAX scalar."""

    step: Any
    every: Any
    when: Any
    on_nonfinite: Any

    def is_scheduled(self) -> bool:
        """Whether the step is known to be a multiple of `every`."""
        known = isinstance(self.step, int) and isinstance(self.every, int)
        return known and self.step % self.every == 0

    def is_never_due(self) -> bool:
        known = isinstance(self.step, int) and isinstance(self.every, int)
        skipped = known and not self.is_scheduled() and self.on_nonfinite is False
        return skipped or self.when is False


def checked(step: Any, every: Any, when: Any, on_nonfinite: Any, tags: Iterable[str]) -> Schedule:
    if _jax.is_array(step):
        _check_scalar("The step", step, "iu", "one integer", tags)
    else:
        step = leaves.checked_step(step, tags)
    if _jax.is_tracer(every):
        _check_scalar("`every`", every, "iu", "a positive integer", tags)
    elif isinstance(every, bool) or not hasattr(every, "__index__") or np.ndim(every):
        raise TypeError(
            f"`every` for {leaves.describe(tags)} is {every!r}. Pass a positive integer."
        )
    elif (every := operator.index(every)) < 1:
        raise ValueError(f"`every` for {leaves.describe(tags)} is {every}. Pass 1 or more.")
    when = True if when is None else _checked_flag("`when`", when, tags)
    return Schedule(step, every, when, _checked_flag("`on_nonfinite`", on_nonfinite, tags))


def _checked_flag(name: str, flag: Any, tags: Iterable[str]) -> Any:
    if type(flag) is bool:
        return flag
    if not _jax.is_array(flag):
        _check_scalar(name, np.asarray(flag), "biu", "one bool", tags)
        return bool(flag)
    _check_scalar(name, flag, "biu", "one bool", tags)
    return flag if flag.dtype == bool else flag != 0


def _check_scalar(name: str, array: Any, kinds: str, wanted: str, tags: Iterable[str]) -> None:
    if array.shape or getattr(array.dtype, "kind", "V") not in kinds:
        raise TypeError(
            f"{name} for {leaves.describe(tags)} has dtype {array.dtype} and shape {array.shape}. "
            f"Pass {wanted}."
        )


def call_site(tags: Iterable[str]) -> CallSite:
    """The line outside this package that is writing, and what it writes."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("summarystore."):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, *tags
