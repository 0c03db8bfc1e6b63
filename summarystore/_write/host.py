"""Queues a write whose arrays and options are all on the host.

Everything about such a write is known, so `write` sees at once what is due, and puts a copy of that
in the writer's queue. The path goes on at `WriteQueue.put` in `queue`.
"""

import math
import struct
import time
from collections.abc import Iterator, Sequence

import numpy as np

from summarystore._format.records import Call, Scalars, ScalarValue
from summarystore._kinds import Value
from summarystore._write import model, order
from summarystore._write.model import HostValue, Write, WriteSpec
from summarystore._write.queue import ENTRY_BYTES, WriteQueue

_pack_float = struct.Struct("<d").pack


def write(target: WriteQueue, spec: WriteSpec) -> None:
    """Queue the statistics and the arrays that are due."""
    known, failures, step = spec.known, target.failures, spec.known["step"]
    stores_arrays = spec.arrays_due(known) or (spec.may_keep and _is_kept(target, spec))
    number = order.now()
    call = spec.call(target.job, known, call_id=order.call_id(number), order=(number,))

    if spec.statistics_due(known) and (statistics := spec.host_statistics):
        write = Write(call=call, statistics=statistics)
        if not target.put(lambda: write, ENTRY_BYTES + statistics.values.nbytes):
            return failures.drop(spec.tags if stores_arrays else write.tags(), step)

    values = [model.freeze_names(value) for value in spec.values] if stores_arrays else []
    for group, size_bytes in _groups(values, target.options.max_bytes):
        # The caller may change its arrays as soon as we return, so the queue gets copies. They are
        # made only once there is room, which keeps the memory within `max_queue_bytes`.
        def copy(group: list[Value] = group) -> Write:
            return Write(call=call, values=[HostValue(value=model.copied(v)) for v in group])

        if not target.put(copy, size_bytes):
            failures.drop([value.tag for value in group], step)


def _is_kept(target: WriteQueue, spec: WriteSpec) -> bool:
    """Return whether `keep` or `on_nonfinite` stores a step that the schedule does not."""
    step = spec.known["step"]
    target.budgets.count(spec.call_site, step)
    is_bad = spec.is_bad(spec.known, spec.checks_nonfinite and spec.host_holds_nonfinite)
    return is_bad and target.budgets.admit(spec.call_site, step)


def _groups(values: Sequence[Value], max_bytes: int) -> Iterator[tuple[list[Value], int]]:
    """Cut a write that is larger than the queue, so that it is not copied all at once."""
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


def write_floats(target: WriteQueue, step: object, values: object, wall_time: float | None) -> bool:
    """Queue a call of plain floats, or return False for any other, which takes the general way.

    This is the write path's only shortcut. Logging a loss is the commonest call by far, and the
    general checks cost ten times as much as queueing it.
    """
    if not (type(values) is dict and values and type(step) is int and 0 <= step < 1 << 63):
        return False
    if wall_time is not None and not (type(wall_time) is float and math.isfinite(wall_time)):
        return False
    floats = []
    for tag, x in values.items():
        if not (type(tag) is str and tag and tag.isascii()):
            return False
        if type(x) is float or type(x) is np.float64:
            floats.append(ScalarValue(tag=tag, dtype="float64", bits=_pack_float(x), number=x))
        elif type(x) is np.float32:
            floats.append(ScalarValue(tag=tag, dtype="float32", bits=x.tobytes(), number=float(x)))
        else:
            return False
    number, now = order.now(), time.time()
    call = Call(
        job=target.job,
        id=order.call_id(number),
        count=len(floats),
        step=step,
        wall_time=now if wall_time is None else wall_time,
        clock=now,
        order=(number,),
    )
    # Unlike a list, a tuple does not make the garbage collector go through all objects more often.
    scalars = Scalars(call=call, values=tuple(floats))
    if not target.put(lambda: scalars, ENTRY_BYTES * len(floats)):
        target.failures.drop(list(values), step)
    return True
