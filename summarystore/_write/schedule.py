"""Checks the options that say when a write is due, and where it stands."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from summarystore import _jax
from summarystore._jax.pending import known_due
from summarystore._write.values import describe

OPTIONS = {"at", "every", "stats_every", "when", "on_nonfinite", "wall_time"}

_INT64 = range(-(1 << 63), 1 << 63)


class Schedule(NamedTuple):
    #: The controls of a `Site`, each a Python int or bool, or a JAX scalar.
    controls: dict[str, Any]
    at: tuple[str, ...] | None
    ignores_inf: bool
    wall_time: float | None

    def is_due(self, period: str) -> bool | None:
        """Whether the step is a multiple of `every` or `stats_every`. None: the device knows."""
        return known_due(self.controls[period], self.controls["step"])

    def is_never_due(self) -> bool:
        periods = self.is_due("every"), self.is_due("stats_every"), self.controls["on_nonfinite"]
        return self.controls["when"] is False or all(due is False for due in periods)


def checked(
    tags: Iterable[str],
    step: Any,
    at: Any = None,
    every: Any = 1,
    stats_every: Any = None,
    when: Any = None,
    on_nonfinite: Any = False,
    wall_time: Any = None,
) -> Schedule:
    if _is_known_float(step) and float(step).is_integer():
        step = int(step)
    ignores_inf = isinstance(on_nonfinite, str) and on_nonfinite == "nan"
    controls = {
        "step": _integer("The step", step, tags, "one integer first, as in write(step, {...})"),
        "every": _period("`every`", every, tags),
        "stats_every": _period("`stats_every`", stats_every, tags),
        "when": when is None or _flag("`when`", when, tags, "one bool"),
        "on_nonfinite": ignores_inf
        or _flag("`on_nonfinite`", on_nonfinite, tags, "one bool, or 'nan' to ignore infinities"),
    }
    names = None
    if at is not None:
        places = at if isinstance(at, tuple | list) else [at]
        names = tuple(f"at{number}" for number in range(len(places)))
        for name, place in zip(names, places, strict=True):
            controls[name] = _integer("`at`", place, tags, "an integer, or a tuple of them")
    if wall_time is not None:
        if not (isinstance(wall_time, numbers.Real) and math.isfinite(wall_time)):
            raise TypeError(
                f"`wall_time` for {describe(tags)} is {wall_time!r:.80}. Pass seconds since 1970 "
                "as a Python number, as time.time() gives them."
            )
        wall_time = float(wall_time)
    return Schedule(controls, names, ignores_inf, wall_time)


def _is_known_float(value: Any) -> bool:
    """Whether this is one float of any library, and no tracer."""
    dtype = getattr(value, "dtype", None)
    if dtype is None:
        return isinstance(value, float)
    # bfloat16 is of the kind "V", and torch's dtypes have no kind.
    is_float = getattr(dtype, "kind", "V") in "fV" and "float" in str(dtype)
    return is_float and not value.shape and not _jax.is_tracer(value)


def _integer(name: str, value: Any, tags: Iterable[str], wanted: str) -> Any:
    if _jax.is_array(value):
        _check_scalar(name, value, "iu", "one integer, with .astype(int) if need be", tags)
        return value
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} for {describe(tags)} is {value!r:.80}. Pass {wanted}.")
    if number not in _INT64:
        raise ValueError(f"{name} for {describe(tags)} is {number}. Pass one that fits in int64.")
    return number


def _period(name: str, every: Any, tags: Iterable[str]) -> Any:
    """0 stands for never."""
    if every is None:
        return 0
    if _jax.is_array(every) and not _jax.is_tracer(every) and every.dtype.kind in "iu":
        every = np.asarray(every)
    every = _integer(name, every, tags, "a positive integer, or None for never")
    if isinstance(every, int) and every < 1:
        raise ValueError(f"{name} for {describe(tags)} is {every}. Pass 1 or more, or None.")
    return every


def _flag(name: str, flag: Any, tags: Iterable[str], wanted: str) -> Any:
    if type(flag) is bool:
        return flag
    if not _jax.is_array(flag):
        _check_scalar(name, np.asarray(flag), "biu", wanted, tags)
        return bool(flag)
    _check_scalar(name, flag, "biu", wanted, tags)
    return flag if flag.dtype == bool else flag.astype(bool)


def _check_scalar(name: str, array: Any, kinds: str, wanted: str, tags: Iterable[str]) -> None:
    if array.shape or getattr(array.dtype, "kind", "V") not in kinds:
        raise TypeError(
            f"{name} for {describe(tags)} has dtype {array.dtype} and shape {array.shape}. "
            f"Pass {wanted}."
        )
