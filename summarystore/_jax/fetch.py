"""Queues the outputs of a program's writes, and later fetches those that turn out to be due.

This happens in two parts, on two threads:

1. On the caller's, `submit` reserves room in each writer's queue for a `_Fetch`, without waiting
   for the device.
2. The queue's fetching thread then calls `_Fetch.run`. That reads the small controls first, asks
   the spec what was due, and brings only those arrays to the host. `unbatch.writes` makes `Write`s
   of them, which take the fetch's place in the queue.

Both parts are in this file. After them, the path goes on at `put_fetch` in `_write.queue`.

Among several processes, nothing here may look at whether an array is ready and then dispatch other
work. The processes would answer differently, and pair their collectives wrongly.
"""

import bisect
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from summarystore._cached import cached_property
from summarystore._format.boxes import Shape
from summarystore._jax import hosts, sharding, unbatch
from summarystore._jax.detached import DetachedSpec
from summarystore._jax.pending import Outgoing, OutputPlan, Pending
from summarystore._jax.unbatch import Arrival, Shard
from summarystore._kinds import Value
from summarystore._write import order, queue
from summarystore._write.model import Controls, Flag, Write, both
from summarystore._write.queue import ENTRY_BYTES, WriteQueue


def submit(plan: OutputPlan, arrays: list[Any], *, may_raise: bool = True) -> None:
    """Hand the outputs of one run to their writers, without waiting for the device.

    If a queue is full and storage has been failing for too long, this raises, unless `may_raise` is
    False. `jit` passes False and checks the queues before the step, because an error after the step
    would cost the caller its results.
    """
    # Outputs that are spread over several hosts make one call, on whose id they must agree.
    shared = next((array for array in arrays if not sharding.is_local(array)), None)
    shared_id = None
    if shared is not None:
        with jax.transfer_guard("allow"):
            _recut(plan, arrays)
        spec, devices = plan.pendings[0].spec, sorted(d.id for d in shared.sharding.device_set)
        step = spec.known.get("step", 0)
        shared_id = hosts.shared_call_id(repr((spec.name, devices)), -1, step, step)
    last = next((array for array in reversed(arrays) if isinstance(array, jax.Array)), None)
    reservation = order.Reservation(plan.count, lambda: _has_run(last))

    # A program may write to several writers. None stands for one that only the device knows.
    by_writer: dict[WriteQueue | int | None, list[Pending]] = {}
    for pending in plan.pendings:
        writer, handle = pending.spec.known.get("writer"), pending.controls.get("writer")
        if handle and not isinstance(arrays[handle.number], jax.Array):
            writer = int(arrays[handle.number])
        by_writer.setdefault(writer, []).append(pending)
    for writer, pendings in by_writer.items():
        if target := _queue_for(writer, pendings[0].spec):
            if may_raise:
                target.wait_if_overfull()
            used = [x for p in (*pendings, *plan.callback_starts) for x in p.small_arrays()]
            used += [x for pending in pendings for x in pending.value_arrays()]
            _Fetch(
                plan=plan,
                pendings=pendings,
                arrays={each.number: arrays[each.number] for each in used},
                target=target,
                knows_writer=writer is not None,
                reservation=reservation,
                shared_id=shared_id,
                is_lead=shared is None or sharding.is_first_holder(shared),
            ).enqueue()


def _recut(plan: OutputPlan, arrays: list[Any]) -> None:
    """Move data between hosts until each has the small arrays, and whole items and lanes."""

    def recut(together: list[Outgoing], may_cut: list[bool]) -> None:
        moved = sharding.recut([arrays[each.number] for each in together], may_cut)
        for each, array in zip(together, moved, strict=True):
            arrays[each.number] = array

    for pending in (*plan.pendings, *plan.callback_starts):
        for each in pending.small_arrays():
            recut([each], [])
        spec = pending.spec
        for value, together in zip(spec.device_values, pending.values or (), strict=False):
            recut(together, pending.may_cut(value))


def _has_run(array: Any) -> bool:
    try:
        return array is None or bool(array.is_ready())
    except jax.errors.JaxRuntimeError:  # The step has failed, which the fetch will report.
        return True


def _queue_for(writer: WriteQueue | int | None, spec: DetachedSpec) -> WriteQueue | None:
    """Return the queue in which a write waits for the device.

    If a step returns its writer, or `collect` is given one, the handle is itself an output. Reading
    it here would make every step wait for the device. So the write takes its room in the queue
    that was named last, and `_Fetch.run` hands it on if the handle turns out to name another.
    """
    if writer is not None:
        return queue.resolve(writer, spec.tags)
    for likeliest in queue.open_queues():
        likeliest.holds_for_others = True
        return likeliest
    return queue.resolve(-1, spec.tags)  # No writer is open, which this records as an error.


@dataclasses.dataclass(kw_only=True, eq=False)
class _Fetch:
    """One writer's outputs of one run of a program.

    Attributes:
        plan: What the program's outputs mean.
        pendings: Those of its writes that go to this writer.
        arrays: The outputs that they use, by number.
        target: The queue that this waits in.
        knows_writer: Whether that is sure to be the writer's queue.
        reservation: The run's place in execution order.
        shared_id: The id on which the hosts agree, if the outputs are spread over several.
        is_lead: Whether this host stores what all of those hosts have alike.
    """

    plan: OutputPlan
    pendings: Sequence[Pending]
    arrays: dict[int, Any]
    target: WriteQueue
    knows_writer: bool
    reservation: order.Reservation
    shared_id: int | None
    is_lead: bool

    def __post_init__(self) -> None:
        self._clock, self._is_dropped = time.time(), False
        self._wholes: dict[int, np.ndarray] = {}
        self._parts: dict[tuple[int, bool], list[tuple[Shape, np.ndarray]]] = {}
        # For each spec, its values with their names frozen, or the error that prevented that.
        self._values: dict[DetachedSpec, Sequence[Value] | BaseException] = {}

    def enqueue(self) -> None:
        """Take room in the queue. This is the last step on the caller's thread."""
        for pending in self.pendings:
            if pending.spec not in self._values:
                self._values[pending.spec] = self._frozen_values(pending.spec)
        summaries = sum([len(pending.values or ()) or 1 for pending in self.pendings])
        size_bytes = sum(map(sharding.local_bytes, self.arrays.values())) + ENTRY_BYTES * summaries
        if self.plan.is_eager:  # Its numpy arrays are copies, which no other write shares.
            size_bytes += self.pendings[0].spec.host_bytes
        if not self.target.put_fetch(self.run, size_bytes):
            # Only the device knows what was due, and so what has been dropped. The large arrays
            # are freed, and the fetch goes on with the small ones in order to count.
            small = [
                x.number
                for p in (*self.pendings, *self.plan.callback_starts)
                for x in p.small_arrays()
            ]
            self.arrays, self._parts = {number: self.arrays[number] for number in small}, {}
            self._is_dropped = True
            self.target.put_fetch(self.run, 0)

    def _frozen_values(self, spec: DetachedSpec) -> Sequence[Value] | BaseException:
        def fetch(position: int, member: int) -> list[np.ndarray]:
            number = [value.position for value in spec.device_values].index(position)
            found = [p.values[number][member] for p in self.pendings if p.spec is spec and p.values]
            return [data for each in found for _, data in self._fetch_parts(each)]

        try:
            return unbatch.frozen_values(spec, fetch)
        except (Exception, SystemExit) as error:  # It is reported once the step is known.
            return error

    def run(self) -> list[Write]:
        """Wait for the device, and return the writes that were due. This never raises."""
        try:
            with jax.transfer_guard_device_to_host("allow"):
                found = sorted(self._writes(), key=lambda each: each[0])
            for _, target, write in found:
                if target is not self.target:
                    target.put_from_device(write)
            return [write for _, target, write in found if target is self.target]
        except Exception as error:  # Most likely the step itself has failed.
            tags = [tag for pending in self.pendings for tag in pending.spec.tags]
            self.target.failures.fail(tags, self.pendings[0].spec.known.get("step"), error)
            return []

    def _writes(self) -> Iterator[tuple[int, WriteQueue, Write]]:
        """Yield (place in the program, queue, write) for each write that was due."""
        tables = {pending: self._controls(pending) for pending in self.pendings}
        self._keep_bad_steps(tables)
        if not self._is_dropped and jax.default_backend() != "cpu":
            for pending, table in tables.items():
                for each in pending.value_arrays() if _any(table["arrays_due"]) else ():
                    sharding.start_copy(self.arrays[each.number])
        # The run has its place in execution order only once it is over, which any output shows.
        jax.block_until_ready([x for x in self.arrays.values() if isinstance(x, jax.Array)][:1])

        for pending, table in tables.items():
            wanted = table["arrays_due"] | table["statistics_due"]
            if not _any(wanted):
                continue
            varying = {name: x for name, x in table.items() if isinstance(x, np.ndarray)}
            is_layer = pending.layer_loops(table["step"])
            iterations = itertools.product(*[range(loop.length) for loop in pending.loops])
            for row, iteration in enumerate(iterations):
                if np.ndim(wanted) and not wanted[row].any():
                    continue
                controls = table | {name: column[row] for name, column in varying.items()}
                layers = tuple(itertools.compress(iteration, is_layer))
                for arrival in self._arrivals(pending, controls, iteration, layers):
                    for target, write in unbatch.writes(arrival):
                        yield pending.offset_at(iteration), target, write

    def _controls(self, pending: Pending) -> dict[str, Any]:
        """Return the controls of all executions of a write, and what the spec says is due.

        Each entry is a Python number, or an array in the shape (loop positions, devices, *lanes).
        """
        spec, table = pending.spec, dict(pending.spec.known)
        table |= {name: self._column(pending, each) for name, each in pending.controls.items()}
        for each in pending.taken:
            table["when"] = both(table["when"], self._column(pending, each))
        holds_nonfinite = spec.checks_nonfinite and spec.host_holds_nonfinite
        for each in pending.nonfinite:
            holds_nonfinite = holds_nonfinite | self._column(pending, each)
        table["arrays_due"] = pending.values is not None and spec.arrays_due(table)
        table["statistics_due"] = pending.has_statistics and spec.statistics_due(table)
        table["is_bad"] = spec.is_bad(table, holds_nonfinite)
        return table

    def _column(self, pending: Pending, each: Outgoing) -> Any:
        array = self._fetch_whole(each)
        if not array.ndim:
            return array.item()
        # An array that is the same in an inner loop or on all devices lacks those axes.
        shape, own_ndim = (*[axis.length for axis in pending.axes], *pending.lanes), len(each.axes)
        array = array if array.dtype == bool else array.astype(np.int64)
        array = np.expand_dims(array, tuple(range(own_ndim, own_ndim + len(shape) - array.ndim)))
        axes = pending.axes_in_order()
        array = np.moveaxis(np.broadcast_to(array, shape), axes, range(len(axes)))
        positions = math.prod(loop.length for loop in pending.loops)
        devices = math.prod(size for _, size in pending.spec.manual)
        return array.reshape(positions, devices, *pending.lanes)

    def _keep_bad_steps(self, tables: dict[Pending, dict[str, Any]]) -> None:
        """Mark as due the steps that `keep` or `on_nonfinite` asks for, within `max_nonfinite`.

        A step that is kept has every iteration of its loops, since the cause is in a finite one.
        """
        kept: dict[str, set[tuple[Any, int]]] = {}
        for pending, table in tables.items():
            if not (spec := pending.spec).may_keep:
                continue
            is_unscheduled = spec.is_unscheduled(table)
            lanes = np.broadcast(table["writer"], table["step"], is_unscheduled, table["is_bad"])
            for writer, step, counts, is_bad in dict.fromkeys(lanes):
                writer = int(writer) if isinstance(writer, np.integer) else writer
                if not (counts and (target := self._target_of(writer, spec, is_bad))):
                    continue
                site, step = spec.call_site, int(step)
                target.budgets.count(site, step)
                if is_bad and target.budgets.admit(site, step, is_lead=self.is_lead):
                    kept.setdefault(spec.name, set()).add((writer, step))
        for pending, table in tables.items() if kept else ():
            for writer, step in kept.get(pending.spec.name, ()):
                is_kept = (table["step"] == step) & (table["writer"] == writer) & table["when"]
                table["arrays_due"] = table["arrays_due"] | (is_kept & (pending.values is not None))

    def _target_of(self, handle: Any, spec: DetachedSpec, is_due: bool) -> WriteQueue | None:
        """Return the queue that a `writer` control names. A closed one matters only if `is_due`."""
        if self.knows_writer:
            return self.target
        return queue.resolve(handle, spec.tags) if is_due else queue.by_handle(handle)

    def _arrivals(
        self, pending: Pending, controls: Controls, iteration: Shape, layers: Shape
    ) -> Iterator[Arrival]:
        """Yield this host's part of the execution at one iteration of the loops.

        In a call that hosts share, the arrays that only this host has are a second part. It names
        the host, so that a reader does not take them for shards of the others' arrays.
        """
        values = self._values[pending.spec]
        if isinstance(values, BaseException) or self._is_dropped:
            return self._report_missing(pending, controls)
        first, offset = self.reservation.first(), pending.offset_at(iteration)
        first_id = order.call_id(first) if self.shared_id is None else self.shared_id
        is_shared, indices = self.shared_id is not None, pending.device_indices(iteration)
        step = pending.controls.get("step")
        for is_own in (False, True) if is_shared else (True,):
            if is_shared and not self.plan.is_eager:
                # A traced program's numpy values are constants, so one host stores them for all.
                has_host_values = self.is_lead and not is_own
            else:
                has_host_values = is_own
            shards = self._shards(pending, indices, is_own) if _any(controls["arrays_due"]) else ()
            words = [
                (decoder, np.stack([self._fetch_whole(each)[i] for i in indices]))
                for each, decoder in pending.statistics
                if _any(controls["statistics_due"])
                and self._is_local(each) == is_own
                and (is_own or self.is_lead)
            ]
            yield Arrival(
                spec=pending.spec,
                lanes=pending.lanes,
                controls=controls,
                values=values,
                shards=list(shards),
                words=words,
                has_host_values=has_host_values,
                target=self.target if self.knows_writer else None,
                step_may_wrap=step is not None and self.arrays[step.number].dtype.itemsize < 8,
                call_id=first_id + offset,
                order=self._order(first, offset),
                clock=self._clock,
                layers=layers,
                host=jax.process_index() if is_shared and is_own else 0,
            )

    def _report_missing(self, pending: Pending, controls: Controls) -> None:
        """Record what was due of an execution that was dropped, or whose names have failed."""
        spec, values = pending.spec, self._values[pending.spec]
        for group in unbatch.lane_groups(spec, pending.lanes, controls):
            if not (target := self._target_of(group.controls["writer"], spec, True)):
                continue
            step = group.controls["step"]
            if isinstance(values, BaseException):
                target.failures.fail(spec.tags, step, values)
            elif group.arrays_due.any():
                target.failures.drop(spec.tags, step)
            else:
                rows = [row for _, decoder in pending.statistics for row in decoder.rows]
                rows += spec.host_statistics.rows if spec.host_statistics else ()
                target.failures.drop(list(dict.fromkeys([row.tag for row in rows])), step)

    def _shards(self, pending: Pending, indices: Sequence[Shape], is_own: bool) -> Iterator[Shard]:
        """Yield what each device wrote, of the arrays that are this host's own or of the others."""
        spec, stacked_ndim = pending.spec, len(pending.axes)
        for value, together in zip(spec.device_values, pending.values or (), strict=False):
            if self._is_local(together[0]) != is_own:
                continue
            arrays = [self.arrays[each.number] for each in together]
            shape = arrays[0].shape[stacked_ndim:]
            in_shards = is_own and sharding.can_stay_in_shards(arrays, pending.may_cut(value))
            all_parts = list(zip(*[self._fetch_parts(x, in_shards) for x in together], strict=True))
            for (device, index), parts in itertools.product(enumerate(indices), all_parts):
                start, first = parts[0]
                inside: list[Any] = [i - s for i, s in zip(index, start, strict=False)]
                if not all(0 <= i < n for i, n in zip(inside, first.shape, strict=False)):
                    continue
                sent = [data[(*inside, ...)] for _, data in parts]
                shard = Shard(value=value, arrays=sent, device=device)
                if first.shape[stacked_ndim:] != shape:
                    shard = dataclasses.replace(shard, shape=shape, start=start[stacked_ndim:])
                yield shard

    def _order(self, first: int, offset: int) -> tuple[int, ...]:
        """Return an execution's order. One that ran before a callback sorts just ahead of that."""
        later = bisect.bisect(self._reached_starts, (offset,))
        if later < len(self._reached_starts):
            return self._reached_starts[later][1], offset
        return (first + offset,)

    @cached_property
    def _reached_starts(self) -> list[tuple[int, int]]:
        """The place in the program of each callback start that was reached, and its number."""
        return sorted(
            (start.offset_at(at), int(number))
            for start in self.plan.callback_starts
            for at, number in np.ndenumerate(self._fetch_whole(start.controls["order"]))
            if number
        )

    def _is_local(self, each: Outgoing) -> bool:
        return sharding.is_local(self.arrays[each.number])

    def _fetch_whole(self, each: Outgoing) -> np.ndarray:
        if each.number not in self._wholes:
            self._wholes[each.number] = sharding.whole(self.arrays[each.number])
        return self._wholes[each.number]

    def _fetch_parts(
        self, each: Outgoing, in_shards: bool = False
    ) -> list[tuple[Shape, np.ndarray]]:
        key = each.number, in_shards
        if key not in self._parts:
            self._parts[key] = sharding.local_parts(self.arrays[each.number], in_shards)
        return self._parts[key]


def _any(flag: Flag) -> bool:
    return flag if isinstance(flag, bool) else bool(flag.any())
