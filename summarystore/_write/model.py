"""What a write is: how a call is checked, when it is due, and what reaches the queue.

`flatten` turns the caller's pytrees into a `Value` for each tag, and `check_call` puts those and
the options into a `WriteSpec`. The spec alone says what is due, on the host and on the device.
Once a call has executed and its arrays are on the host, it is a `Write`, which the queue takes.

The step and the options are the call's *controls*. Each is a Python int or bool, or a JAX scalar:

- `step`, and `at0`, `at1` and so on for a given `at`;
- `every` and `stats_every`, where 0 means never;
- `when`, `keep` and `on_nonfinite`;
- `writer`, which is the writer's queue, or its handle if the writer is a function's argument;
- `anchor`, which means nothing. `_jax/control_flow.py` adds it to hold a write inside a loop.
"""

import copy
import dataclasses
import math
import numbers
import operator
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore import _arrays, _kinds
from summarystore._arrays import Sharded
from summarystore._cached import cached_property
from summarystore._format import dtypes, stats
from summarystore._format.boxes import Shape
from summarystore._format.records import Call, Row
from summarystore._kinds import ArrayLike, Kind, Value, value_of
from summarystore._write.failures import CallSite, describe

OPTIONS = frozenset(
    {"at", "every", "stats_every", "stats_axis", "when", "keep", "on_nonfinite", "wall_time"}
)
PADDING_ID = -1

_MAX_DEPTH = 100
_LEAF_TYPES = (np.ndarray, np.generic, int, float, complex, str, Kind)
_INT64 = range(-(1 << 63), 1 << 63)
_MAX_COPIED_NAMES = 1 << 14  # Copying more would cost each write more than waiting for its ids.

Controls = Mapping[str, Any]
"""Controls by name. Each is a Python number, or a numpy or JAX array with one for each lane."""

Flag = Any
"""A Python bool where that is certain, else an array of bools, or None if a control is missing."""


# Checking a call.


def flatten(values: object) -> list[Value]:
    """Return the leaves of a mapping of pytrees, checked and tagged, in the order given."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"The values to write must be a mapping from tag to value, not "
            f"{type(values).__name__}. Pass {{'my_tag': value}}."
        )
    leaves: dict[str, Value] = {}
    for key, tree in values.items():
        if not isinstance(key, str):
            raise TypeError(f"The tag {key!r} is of type {type(key).__name__}. Use a str.")
        _add_leaves(leaves, _checked_key(key, ""), tree, depth=0, in_model=False)
    return list(leaves.values())


def _add_leaves(leaves: dict[str, Value], tag: str, node: Any, depth: int, in_model: bool) -> None:
    inner = node.data if isinstance(node, Sharded) else node
    # float0 is JAX's gradient of an integer, which has a shape and no values.
    if inner is None or getattr(getattr(inner, "dtype", None), "names", None) == ("float0",):
        return
    children = _children(node)
    if children is None:
        if in_model and callable(inner) and not hasattr(inner, "__array__"):
            return  # A model may hold functions, such as an Equinox module's activation.
        if tag in leaves:
            raise ValueError(
                f"Two values of one write have the tag {tag!r}, since keys are joined by '/'. "
                "Rename one of them."
            )
        leaves[tag] = value_of(tag, node)
        return
    if depth > _MAX_DEPTH:
        raise ValueError(f"The value at {tag[:80]!r} contains itself. Pass a tree without cycles.")
    in_model = in_model or not isinstance(inner, Mapping | list | tuple)
    for key, child in children:
        # A box with one unnamed child, such as a flax variable, adds nothing to the path.
        path = tag if key is None else f"{tag}/{_checked_key(key, tag)}"
        _add_leaves(leaves, path, child, depth + 1, in_model)


def _children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, _LEAF_TYPES):
        return None
    if isinstance(node, Sharded):
        return _sharded_children(node)
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return zip(node._fields, node, strict=True)
    if isinstance(node, list | tuple):
        return enumerate(node)
    return _arrays.children(node)


def _sharded_children(node: Sharded) -> Iterable[tuple[Any, Any]] | None:
    """Hand `Sharded` down a tree, giving each child its own part of a tree of specs."""
    if isinstance(node.data, Sharded):
        return [(None, node.data)]
    children = _children(node.data)
    if children is None:
        return None
    found = list(children)
    specs = None if node.spec is None else _children(node.spec)
    by_key = {key: node.spec for key, _ in found} if specs is None else dict(specs)
    if missing := [key for key, _ in found if key not in by_key]:
        raise ValueError(
            f"The tree of specs given to Sharded has none for {describe(missing)}. Pass one "
            "PartitionSpec for all values, or a tree with the same keys as theirs."
        )
    return [(key, Sharded(child, by_key[key])) for key, child in found]


def _checked_key(key: object, parent: str) -> str:
    if isinstance(key, int | np.integer):
        return str(key)
    where = f" under {parent!r}" if parent else ""
    if not isinstance(key, str):
        raise TypeError(
            f"The key {key!r}{where} cannot be part of a tag. Use a str or an int as the key."
        )
    if not key:
        raise ValueError(f"The tag ''{where} is empty. Give the value a name.")
    try:
        return key.encode().decode()  # This gives a plain str, also for an enum.
    except UnicodeEncodeError:
        raise ValueError(f"The tag {key!r}{where} is not valid Unicode. Rename it.") from None


def check_call(
    writer: object, step: Any, values: Sequence[Value], **options: Any
) -> tuple["WriteSpec", dict[str, ArrayLike]]:
    """Return the spec of a call, and those of its controls that are JAX arrays."""
    tags = tuple([value.tag for value in values])
    if isinstance(writer, np.ndarray | np.generic):  # This handle came back from a checkpoint.
        writer = int(np.ravel(writer)[0])
    controls = check_controls(tags, step, **options) | {"writer": writer}
    on_device = {
        name: control
        for name, control in controls.items()
        if not isinstance(control, int) and _arrays.is_array(control)
    }
    spec = WriteSpec(
        call_site=_call_site(tags),
        values=values,
        known={name: control for name, control in controls.items() if name not in on_device},
        at=None if options["at"] is None else tuple(n for n in controls if n.startswith("at")),
        stats_axis=None if options["stats_axis"] is None else int(options["stats_axis"]),
        ignores_inf=isinstance(options["on_nonfinite"], str),
        wall_time=None if options["wall_time"] is None else float(options["wall_time"]),
    )
    return spec, on_device


def check_controls(
    tags: Sequence[str],
    step: Any,
    *,
    at: Any = None,
    every: Any = 1,
    stats_every: Any = None,
    stats_axis: Any = None,
    when: Any = None,
    keep: Any = False,
    on_nonfinite: Any = False,
    wall_time: Any = None,
) -> dict[str, Any]:
    """Return the step and the options as controls. The tags only serve the error messages."""
    if _is_untraced_float(step) and float(step).is_integer():
        step = int(step)
    if isinstance(on_nonfinite, str) and on_nonfinite == "nan":
        on_nonfinite = True
    controls = {
        "step": _integer("The step", step, tags, "one integer first, as in write(step, {...})"),
        "every": _period("`every`", every, tags),
        "stats_every": _period("`stats_every`", stats_every, tags),
        "when": when is None or _flag("`when`", when, tags, "one bool"),
        "keep": _keep(keep, tags),
        "on_nonfinite": _flag(
            "`on_nonfinite`", on_nonfinite, tags, "one bool, or 'nan' to ignore infinities"
        ),
    }
    if at is not None:
        for number, place in enumerate(at if isinstance(at, tuple | list) else [at]):
            controls[f"at{number}"] = _integer(
                "`at`", place, tags, "an integer, or a tuple of them"
            )
    if stats_axis is not None:
        _check_stats_axis(stats_axis, stats_every, tags)
    if wall_time is not None and not (
        isinstance(wall_time, numbers.Real) and math.isfinite(wall_time)
    ):
        raise TypeError(
            f"`wall_time` for {describe(tags)} is {wall_time!r:.80}. Pass seconds since 1970 "
            "as a Python number, as time.time() gives them."
        )
    return controls


def _check_stats_axis(axis: Any, stats_every: Any, tags: Sequence[str]) -> None:
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(
            f"`stats_axis` for {describe(tags)} is {axis!r:.80}. Pass one axis as a Python int. "
            "Under jit it must be static, since it decides how many rows there are."
        )
    if stats_every is None:
        raise ValueError(
            f"`stats_axis` for {describe(tags)} has no effect, since no statistics are stored. "
            "Pass `stats_every` too."
        )


def _is_untraced_float(given: Any) -> bool:
    dtype = getattr(given, "dtype", None)
    if dtype is None:
        return isinstance(given, float)
    # bfloat16 is of the kind "V", and torch's dtypes have no kind.
    is_float = getattr(dtype, "kind", "V") in "fV" and "float" in str(dtype)
    return is_float and not given.shape and not _arrays.is_tracer(given)


def _integer(name: str, given: Any, tags: Sequence[str], wanted: str) -> int | ArrayLike:
    if type(given) is not int and _arrays.is_array(given):
        _check_scalar(name, given, "iu", tags, "one integer, with .astype(int) if need be")
        return given
    try:
        number = None if isinstance(given, bool) else operator.index(given)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} for {describe(tags)} is {given!r:.80}. Pass {wanted}.")
    if number not in _INT64:
        raise ValueError(f"{name} for {describe(tags)} is {number}. Pass one that fits in int64.")
    return number


def _period(name: str, given: Any, tags: Sequence[str]) -> int | ArrayLike:
    if given is None:
        return 0
    if _arrays.is_array(given) and not _arrays.is_tracer(given) and given.dtype.kind in "iu":
        given = np.asarray(given)
    period = _integer(name, given, tags, "a positive integer, or None for never")
    if isinstance(period, int) and period < 1:
        raise ValueError(f"{name} for {describe(tags)} is {period}. Pass 1 or more, or None.")
    return period


def _flag(name: str, given: Any, tags: Sequence[str], wanted: str) -> bool | ArrayLike:
    if type(given) is bool:
        return given
    if not _arrays.is_array(given):
        _check_scalar(name, np.asarray(given), "biu", tags, wanted)
        return bool(given)
    _check_scalar(name, given, "biu", tags, wanted)
    return given if given.dtype == bool else given.astype(bool)


def _keep(given: Any, tags: Sequence[str]) -> bool | ArrayLike:
    """Take nothing but a bool, since a loss that is passed by mistake would always be true."""
    if given is None or type(given) is bool:
        return bool(given)
    wanted = "one bool, as in keep=~jnp.isfinite(loss) or keep=(losses > 10).any()"
    if not (_arrays.is_array(given) or isinstance(given, np.ndarray | np.generic)):
        raise TypeError(f"`keep` for {describe(tags)} is {given!r:.80}. Pass {wanted}.")
    _check_scalar("`keep`", given, "b", tags, wanted)
    return given if _arrays.is_array(given) else bool(given)


def _check_scalar(
    name: str, array: ArrayLike, kinds: str, tags: Sequence[str], wanted: str
) -> None:
    if array.shape or getattr(array.dtype, "kind", "V") not in kinds:
        raise TypeError(
            f"{name} for {describe(tags)} has dtype {array.dtype} and shape {array.shape}. "
            f"Pass {wanted}."
        )


def _call_site(tags: tuple[str, ...]) -> CallSite:
    """Return the innermost line outside this package, which is the one that is writing."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("summarystore."):
        frame = frame.f_back
    return CallSite(file=frame.f_code.co_filename, line=frame.f_lineno, tags=tags)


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

    def due_if_admitted(self, controls: Controls, is_bad: Flag) -> Flag:
        """Return whether the arrays are due only for a bad step, which takes `max_nonfinite`."""
        is_time = is_multiple(controls.get("step"), controls.get("every"))
        return both(both(controls.get("when"), None if is_time is None else is_time ^ True), is_bad)

    @property
    def may_keep(self) -> bool:
        """Whether the arrays could be due beyond the schedule, so that they must be at hand."""
        return self.due_if_admitted(self.known, self.is_bad(self.known, None)) is not False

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
        measured = [row.tag for row in self.statistics.rows] if self.statistics else []
        return list(dict.fromkeys([each.value.tag for each in self.values] + measured))
