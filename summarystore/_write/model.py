"""What a write is: its spec, when that is due, and what reaches the queue.

`check` makes a `WriteSpec` of a call. The spec alone says what is due, on the host and on the
device. Once a call has executed and its arrays are on the host, it is a `Write`, which the queue
takes.

The step and the options are the call's *controls*. Each is a Python int or bool, or a JAX scalar:

- `step`, and `at0`, `at1` and so on for a given `at`;
- `every` and `stats_every`, where 0 means never;
- `when`, `keep` and `on_nonfinite`;
- `writer`, which is the writer's queue, or its handle if the writer is a function's argument;
- `anchor`, which means nothing. `_jax/control_flow.py` adds it to hold a write inside a loop.
"""

import copy
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore import _kinds
from summarystore._cached import cached_property
from summarystore._format import dtypes, stats
from summarystore._format.boxes import Shape
from summarystore._format.records import Call, Row
from summarystore._kinds import Value
from summarystore._write.failures import CallSite

PADDING_ID = -1

_MAX_COPIED_NAMES = 1 << 14  # Copying more would cost each write more than waiting for its ids.

Controls = Mapping[str, Any]
"""Controls by name. Each is a Python number or a scalar array, to which `vmap` may add axes."""

Flag = Any
"""A Python bool where that is certain, else an array of bools, or None if a control is missing."""


# What is static in a call, and when it is due.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class WriteSpec:
    """All that is static in a call of `Writer.write`. It alone says what is due.

    Its methods come in three groups: what is due, what the values on the host hold, and what the
    log says of the call. How JAX arrays travel is left to a subclass, `DetachedSpec` in `_jax`.

    The first group uses nothing but operators. So one rule serves Python numbers in an eager write,
    tracers in compiled code, and numpy arrays when a step's outputs have reached the host. Given
    only the `known` controls, it answers None where the others would decide.

    Attributes:
        call_site: The line of code and the tags.
        values: What is written.
        known: The controls that the host knows. They never go to the device, which might narrow
            them to 32 bits.
        at: The names of the controls that make up `at`, or None if the caller gave none.
        stats_axis: The axis of the stored arrays that has a row of statistics for each index.
        ignores_inf: Whether only a NaN counts as non-finite.
        wall_time: The time that the caller asked to record.
    """

    call_site: CallSite
    values: Sequence[Value]
    known: Controls
    at: tuple[str, ...] | None
    stats_axis: int | None
    ignores_inf: bool
    wall_time: float | None

    def __repr__(self) -> str:
        """Stay short, since a printed jaxpr shows this."""
        return ",".join(self.tags[:3]) + ",..." * (len(self.tags) > 3)

    @property
    def tags(self) -> tuple[str, ...]:
        return self.call_site.tags

    @property
    def name(self) -> str:
        """A name that is the same in every process of a job, whereas the file's path may not be."""
        return repr((self.call_site.line, self.tags))

    # What is due.

    def arrays_due(self, controls: Controls) -> Flag:
        """Return whether the schedule stores the arrays."""
        is_time = is_multiple(controls.get("step"), controls.get("every"))
        return both(is_time, controls.get("when"))

    def statistics_due(self, controls: Controls) -> Flag:
        """Return whether the schedule stores the arrays' statistics."""
        is_time = is_multiple(controls.get("step"), controls.get("stats_every"))
        return both(is_time, controls.get("when"))

    def is_bad(self, controls: Controls, holds_nonfinite: Flag) -> Flag:
        """Return whether the step is one to keep: `keep` says so, or `on_nonfinite` finds it so."""
        return either(controls.get("keep"), both(controls.get("on_nonfinite"), holds_nonfinite))

    def is_unscheduled(self, controls: Controls) -> Flag:
        """Return whether the arrays are stored only if the step is bad and `budget` admits it."""
        is_time = is_multiple(controls.get("step"), controls.get("every"))
        return both(controls.get("when"), None if is_time is None else is_time ^ True)

    @property
    def may_keep(self) -> bool:
        """Whether the arrays could be due beyond the schedule, so that they must be at hand."""
        return both(self.is_unscheduled(self.known), self.is_bad(self.known, None)) is not False

    @property
    def checks_nonfinite(self) -> bool:
        """Whether a NaN or Inf could make a difference, so that the arrays must be searched."""
        return self.known.get("on_nonfinite") is not False and self.may_keep

    @property
    def is_never_due(self) -> bool:
        """Whether the host can tell that this call stores nothing."""
        return not self.values or (
            self.arrays_due(self.known) is False
            and self.statistics_due(self.known) is False
            and not self.may_keep
        )

    # What the values on the host hold.

    @property
    def is_on_host(self) -> bool:
        """Whether all the values' arrays are numpy arrays."""
        return all(isinstance(x, np.ndarray) for v in self.values for x in v.arrays.values())

    @cached_property
    def host_holds_nonfinite(self) -> bool:
        """Whether any value that is on the host holds a NaN or Inf."""
        found = [x for _, x in self._host_numbers() if dtypes.widened(x.dtype).kind in "fc"]
        with np.errstate(invalid="ignore"):  # A signalling NaN would warn.
            if self.ignores_inf:
                return any(np.isnan(x).any() for x in found)
            return not all(np.isfinite(x).all() for x in found)

    @cached_property
    def host_statistics(self) -> "StatisticsRows | None":
        """The statistics of the values that are on the host, if there are any."""
        if not (found := self._host_numbers()):
            return None
        rows: list[Row] = []
        lines: list[np.ndarray] = []
        for tag, x in found:
            axis = self.statistics_axis(x.shape)
            rows += self.rows(tag, x.dtype, x.shape, axis)
            lines += map(stats.row, [x] if axis is None else np.moveaxis(x, axis, 0))
        return StatisticsRows(rows=tuple(rows), values=np.stack(lines))

    def _host_numbers(self) -> list[tuple[str, np.ndarray]]:
        on_host = [value for value in self.values if isinstance(value.data, np.ndarray)]
        return [(value.tag, value.data) for value in on_host if value.holds_numbers]

    # What the log says of the call.

    def statistics_axis(self, shape: Shape) -> int | None:
        """Return `stats_axis` counted from the front, or None if such an array gets one row."""
        axis = self.stats_axis
        if axis is None or not -len(shape) <= axis < len(shape) or not shape[axis]:
            return None
        return axis % len(shape)

    def rows(self, tag: str, dtype: np.dtype, shape: Shape, axis: int | None) -> list[Row]:
        """Return what the log says of an array's statistics: in one row, or along an axis."""
        row = Row(tag=tag, dtype=dtype.name, shape=shape, ignores_inf=self.ignores_inf)
        if axis is None:
            return [row]
        rest = (*shape[:axis], *shape[axis + 1 :])
        return [row.replace(shape=rest, at=(index,)) for index in range(shape[axis])]

    def call(
        self,
        job: str,
        controls: Controls,
        *,
        call_id: int,
        order: tuple[int, ...],
        clock: float | None = None,
    ) -> Call:
        """Return what the log says of one execution, given its controls as Python numbers."""
        clock = time.time() if clock is None else clock
        return Call(
            job=job,
            id=call_id,
            count=len(self.values),
            step=controls["step"],
            wall_time=clock if self.wall_time is None else self.wall_time,
            clock=clock,
            order=order,
            at=tuple([controls[name] for name in self.at or ()]),
            ignores_inf=self.ignores_inf,
        )


def is_multiple(step: Any, period: Any) -> Flag:
    """Return whether `step % period == 0`. No step is a multiple of 0, which stands for never."""
    if isinstance(period, int) and period < 2:
        return period == 1
    if step is None or period is None:
        return None
    if isinstance(step, int) and isinstance(period, int):
        return step % period == 0
    if not isinstance(step, int) and step.dtype.itemsize < 4:
        step = step.astype(np.int32)
    if isinstance(period, int):
        return step == 0 if period > np.iinfo(step.dtype).max else step % period == 0
    divisor = period | (period == 0).astype(period.dtype)  # numpy warns of a division by zero.
    if not isinstance(step, int):
        return (step % divisor.astype(step.dtype) == 0) & (period > 0)
    # A step on the host may not fit the device's integers, so this is long division, bit by bit.
    divisor = divisor.astype(np.uint32 if period.dtype.itemsize < 8 else np.uint64)
    remainder = 0 * divisor
    for bit in f"{abs(step):b}":
        remainder = (2 * remainder + int(bit)) % divisor
    return (remainder == 0) & (period > 0)


def both(first: Flag, second: Flag) -> Flag:
    """Return `first & second`, as a Python bool where one of them settles it."""
    if first is False or second is False:
        return False
    if first is None or second is None:
        return None
    if first is True or second is True:
        return second if first is True else first
    return first & second


def either(first: Flag, second: Flag) -> Flag:
    """Return `first | second`, as a Python bool where one of them settles it."""
    if first is True or second is True:
        return True
    if first is None or second is None:
        return None
    if first is False or second is False:
        return second if first is False else first
    return first | second


# Keeping a value as it was at the call.


def copied(value: Value) -> Value:
    """Return the value with copies of its numpy arrays, and None in place of its JAX arrays."""
    return value.with_arrays(
        {
            name: np.array(array, order="C") if isinstance(array, np.ndarray) else None
            for name, array in value.arrays.items()
        }
    )


def freeze_names(value: Value, fetch_ids: Callable[[], Iterable[np.ndarray]] = list) -> Value:
    """Return the value with item names that the caller can no longer change.

    If the ids are on the device, a short collection of names is copied whole. For a long one or a
    function, `fetch_ids` has to wait for the device, and only the names in use are looked up.
    """
    source = value.names
    if source is None:
        return value
    ids: Iterable[int]
    if _kinds.IDS not in value.arrays:
        ids = range(len(source))  # type: ignore[arg-type]
    elif (on_host := value.arrays[_kinds.IDS]) is not None:
        ids = listed(on_host)
    elif isinstance(source, tuple) or (
        isinstance(source, list | dict | np.ndarray) and len(source) <= _MAX_COPIED_NAMES
    ):
        return dataclasses.replace(value, names=copy.copy(source))
    else:
        ids = [number for part in fetch_ids() for number in listed(part)]
    names: Any = {number: name_of(source, number) for number in ids if number != PADDING_ID}
    return dataclasses.replace(value, names=names)


def listed(ids: np.ndarray) -> list[int]:
    return dtypes.widen(ids).reshape(-1).tolist()


def name_of(source: Any, number: int) -> str | None:
    """Return the name that a list, a mapping or a function has for an id, if it has one."""
    try:
        if callable(source):
            name = source(number)
        elif number < 0 and not hasattr(source, "keys"):
            return None  # Python would count from the end, and give another item's name.
        else:
            name = source[number]
        if isinstance(name, bytes | os.PathLike):
            name = os.fsdecode(name)
        return None if name is None else str(name) or None
    except Exception:  # This ran the caller's code, and the item matters more than its name.
        return None


# What the queue takes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostValue:
    """A value on the host, or one shard of it, whose arrays nobody else will change.

    Attributes:
        value: The value, with numpy arrays.
        lane_ndim: How many leading axes `vmap` and `shard_map` have added.
        is_replicated: Whether those axes hold copies of one array.
        shape: The shape of the whole main array, or None if this is all of it.
        start: Where this shard starts in the whole.
    """

    value: Value
    lane_ndim: int = 0
    is_replicated: bool = False
    shape: Shape | None = None
    start: Shape = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class StatisticsRows:
    """The statistics of some arrays: what each is, and its numbers as `stats.row` gives them."""

    rows: tuple[Row, ...]
    values: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Write:
    """One executed call of `Writer.write`, or this process's part of it, on the host.

    Attributes:
        call: The step, `at`, the place in execution order, and the call's identity.
        values: The arrays that were due.
        statistics: The statistics that were due.
    """

    call: Call
    values: Sequence[HostValue] = ()
    statistics: StatisticsRows | None = None

    def tags(self) -> list[str]:
        """Return the tags that it stores anything for."""
        of_rows = [row.tag for row in self.statistics.rows] if self.statistics else []
        return list(dict.fromkeys([each.value.tag for each in self.values] + of_rows))
