"""Builds a call's one write, and sends it on its way to the host and the queue."""

import dataclasses
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore import _jax
from summarystore._format import dtypes, stats
from summarystore._format.records import Call, Row
from summarystore._jax import order
from summarystore._jax.pending import Measured, PendingWrite, Site, Slot
from summarystore._kinds import classify
from summarystore._kinds.classify import Value
from summarystore._write import copies, names
from summarystore._write.destination import ENTRY_BYTES, Destination
from summarystore._write.parts import Held, Written
from summarystore._write.receiver import Receiver
from summarystore._write.reports import CallSite
from summarystore._write.schedule import Schedule
from summarystore._write.values import describe, flatten


def write_traced(writer: Any, schedule: Schedule, values: Sequence[Value]) -> None:
    """`writer` is a `Destination`, or a JAX scalar that holds the handle of one."""
    from summarystore._jax import primitive

    primitive.send(*primitive.located(_build(writer, schedule, values)))


def tap_gradient(writer: Any, schedule: Schedule, tag: str, tree: Any) -> Any:
    """`tree`, rigged to write the gradient of each of its arrays under `tag`/grad."""
    from summarystore._jax import gradient

    tree, differentiable = gradient.distinct(tree)
    values = [
        classify.gradient_of(value, f"{tag}/grad{value.tag[len(tag) :]}")
        for value in flatten({tag: tree})
        if id(value.arrays[""]) in differentiable
    ]
    return gradient.watch(_build(writer, schedule, values), tree) if values else tree


def write_eagerly(destination: Destination, schedule: Schedule, values: Sequence[Value]) -> None:
    """Waits for room in the queue, and for a device only to look names up."""
    controls, is_on_device = schedule.controls, False
    if any(map(_jax.is_array, controls.values())):
        from summarystore._jax import eager

        label = f"An option for {describe(value.tag for value in values[:4])}"
        for name, control in controls.items():
            if _jax.is_array(control) and not _jax.is_array(
                known := eager.at_hand(control, label, True)
            ):
                controls[name] = known.item()
                if name == "step":
                    destination.reports.check_step(values[0].tag, controls[name])
        if schedule.is_never_due():
            return
        is_on_device = any(map(_jax.is_array, controls.values()))
    if not all(map(_is_on_host, values)):
        from summarystore._jax import eager

        values = [_with_arrays(value, eager.at_hand, repr(value.tag)) for value in values]
        is_on_device = is_on_device or not all(map(_is_on_host, values))
    if is_on_device:
        eager.send(_build(destination, schedule, values))
    else:
        _write_from_host(destination, schedule, values)


def _is_on_host(value: Value) -> bool:
    return all(type(array) is np.ndarray for array in value.arrays.values())


def _with_arrays(value: Value, on_device: Any, *more: Any) -> Value:
    arrays = {n: on_device(a, *more) if _jax.is_array(a) else a for n, a in value.arrays.items()}
    return value._replace(arrays=arrays)


def _write_from_host(destination: Destination, schedule: Schedule, values: Sequence[Value]) -> None:
    controls, reports = schedule.controls, destination.reports
    step, tags = controls["step"], [value.tag for value in values]
    is_stored = schedule.is_due("every") or (
        controls["on_nonfinite"]
        and _holds_nonfinite(values, schedule.ignores_inf)
        and reports.admit(_call_site(tags), step, count=True)
    )
    measured = _measured(values, schedule.ignores_inf) if schedule.is_due("stats_every") else None
    now, number = time.time(), order.now()
    at = tuple([controls[name] for name in schedule.at or ()])
    times = now if schedule.wall_time is None else schedule.wall_time, now
    identity = destination.job, order.call_id(number), len(values), step
    call = Call(*identity, *times, (number,), at, 0, schedule.ignores_inf)
    if measured and not destination.put(lambda: [Written(call, measured)], ENTRY_BYTES):
        reports.drop([] if is_stored else tags, step)
    values = [names.frozen(value, list) for value in values] if is_stored else []
    for group, size_bytes in _groups(values, destination.options.max_queue_bytes):

        def copied(group: list[Value] = group) -> list[Written]:
            return [Written(call, None, [Held(_copied(value)) for value in group], True)]

        if not destination.put(copied, size_bytes):
            reports.drop([value.tag for value in group], step)


def _groups(values: Sequence[Value], max_bytes: int) -> Iterator[tuple[list[Value], int]]:
    """Cuts a write that is larger than the queue, so that it is not copied all at once."""
    group: list[Value] = []
    total = 0
    for value in values:
        size = sum([array.nbytes for array in value.arrays.values()]) + ENTRY_BYTES
        if group and total + size > max_bytes:
            yield group, total
            group, total = [], 0
        group.append(value)
        total += size
    if group:
        yield group, total


def _copied(value: Value) -> Value:
    """With None in place of each JAX array, and copies of the others."""
    arrays = {
        n: copies.copy(a) if isinstance(a, np.ndarray) else None for n, a in value.arrays.items()
    }
    return Value(value.tag, value.kind, value.content, arrays, *value[4:])


def _build(writer: Any, schedule: Schedule, values: Sequence[Value]) -> PendingWrite:
    controls = {**schedule.controls, "writer": writer}
    traced = {name: control for name, control in controls.items() if _jax.is_array(control)}
    fixed = {name: control for name, control in controls.items() if name not in traced}
    held, slots, operands = [], [], [*traced.values()]
    for value in values:
        arrays = {name: array for name, array in value.arrays.items() if _jax.is_array(array)}
        if not arrays:
            held.append(Held(_copied(value)))
            continue
        slots.append(_slot(value, arrays))
        operands += arrays.values()
        ndim = next(iter(arrays.values())).ndim
        if value.content.reduce:  # Its vector is what will come back.
            content, ndim = dataclasses.replace(value.content, reduce=None, item_ndim=1), 1
            value = value._replace(content=content)
        held.append(Held(_copied(value), tuple(arrays), ndim))
    call_site = _call_site([value.tag for value in values])
    ignores_inf = schedule.ignores_inf
    site = Site(
        repr(call_site[1:]),  # The file's path may differ from host to host.
        Receiver(call_site, held, schedule.wall_time),
        fixed,
        tuple(traced),
        tuple(slots),
        schedule.at,
        ignores_inf,
        controls["on_nonfinite"] is not False and _holds_nonfinite(values, ignores_inf),
        _measured(values, ignores_inf) if schedule.is_due("stats_every") is not False else None,
    )
    return PendingWrite(site, operands)


def _slot(value: Value, on_device: Mapping[str, Any]) -> Slot:
    content, split_ndim = value.content, value.arrays[""].ndim
    if content.item_ndim is not None:
        split_ndim -= content.item_ndim
    elif content.finish or content.reduce or len(value.arrays) > 1:
        split_ndim = 0
    is_measured = "" in on_device and classify.holds_numbers(value)
    mark = value.mark if "" in on_device else None
    spec = mark and mark.spec
    return Slot(
        value.tag, len(on_device), split_ndim, is_measured, content.reduce, bool(mark), spec
    )


def _numbers_on_host(values: Sequence[Value]) -> list[tuple[str, np.ndarray]]:
    mains = [(value.tag, value.arrays[""]) for value in values if classify.holds_numbers(value)]
    return [(tag, data) for tag, data in mains if isinstance(data, np.ndarray)]


def _holds_nonfinite(values: Sequence[Value], ignores_inf: bool) -> bool:
    inexact = (x for _, x in _numbers_on_host(values) if dtypes.widened(x.dtype).kind in "fc")
    with np.errstate(invalid="ignore"):  # A signalling NaN would warn.
        return any(np.isnan(x).any() if ignores_inf else not np.isfinite(x).all() for x in inexact)


def _measured(values: Sequence[Value], ignores_inf: bool) -> Measured | None:
    found = _numbers_on_host(values)
    rows = tuple(Row(tag, x.dtype.name, x.shape, ignores_inf=ignores_inf) for tag, x in found)
    return Measured(rows, np.stack([stats.row(x) for _, x in found])) if found else None


def _call_site(tags: Sequence[str]) -> CallSite:
    """The line outside this package that is writing, and what it writes."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("summarystore."):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, tuple(tags)
