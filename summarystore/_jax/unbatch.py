"""Undoes `vmap` and sharding, and so turns what a device has sent into a `Write`.

Both ways out of a program end here: `fetch` and `receive` each describe what they have as an
`Arrival`, and pass on the `Write`s that `writes` makes of it. This runs on the host and calls no
jax, which would deadlock inside a callback.

One execution of a write can make several summaries. Under `vmap`, each element of the mapped
controls is a *lane*, and under `shard_map` or `pmap` each device has lanes of its own. The lanes
that share a writer, a step and an `at` form a `LaneGroup`. Those of them that are due are stacked
into one summary, of which a device holds a `Shard`. Without `vmap` and `shard_map` there is one
lane on one device, and everything passes through as it is.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from summarystore import _kinds
from summarystore._format.boxes import Shape
from summarystore._format.records import Row
from summarystore._jax import reduce, sharding
from summarystore._jax.detached import DetachedSpec, DeviceValue
from summarystore._kinds import Value
from summarystore._write import model, queue
from summarystore._write.model import Controls, HostValue, StatisticsRows, Write
from summarystore._write.queue import WriteQueue

_GROUP_ID_STRIDE = 1 << 40  # This keeps apart the ids of the calls that one execution makes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arrival:
    """What has reached this host of one execution of a write.

    Attributes:
        spec: The write that has executed.
        lanes: The shape of its lanes on one device.
        controls: Its traced `keys`, and the flags `arrays_due` and `statistics_due`. Each
            broadcasts to the shape (devices, *lanes).
        values: The spec's values, as `frozen_values` gives them. They hold the numpy arrays that
            never left the host, and None in place of each JAX array.
        shards: Those JAX arrays.
        words: The statistics of every lane, as the integers into which `reduce` packs them on the
            device, with their decoders.
        has_host_values: Whether the values that never left the host are stored with this arrival.
        sender: The device whose callback has brought this, or None if it is from all devices.
        is_tiled: Whether the shards are only the sender's tiles of `Sharded` values.
        target: The writer's queue, if the `writer` control need not be asked.
        step_may_wrap: Whether the step is traced, and has fewer than 64 bits.
        call_id: The id of the execution.
        order: Its place in execution order.
        clock: When it was dispatched, if that is not now.
        layers: Its position in the loops around it, which is its `at` unless the caller gave one.
        host: This process's number, if the arrays are its own in a call that hosts share.
    """

    spec: DetachedSpec
    lanes: Shape
    controls: Controls
    values: Sequence[Value]
    shards: Sequence["Shard"]
    words: Sequence[tuple[reduce.WordDecoder, np.ndarray]] = ()
    has_host_values: bool
    sender: int | None = None
    is_tiled: bool = False
    target: WriteQueue | None = None
    step_may_wrap: bool
    call_id: int
    order: tuple[int, ...]
    clock: float | None = None
    layers: Shape = ()
    host: int = 0

    def is_first_of(self, table: np.ndarray) -> bool:
        """Return whether this comes from the first device that has any lane in a table of flags.

        What all devices have alike is stored once, with that arrival.
        """
        if self.sender is None:
            return bool(table.any())
        return bool(table[self.sender].any() and not (self.sender and table[: self.sender].any()))


def writes(arrival: Arrival) -> Iterator[tuple[WriteQueue, Write]]:
    """Yield (queue, write) for each group of lanes that has anything to store."""
    spec = arrival.spec
    for group in lane_groups(spec, arrival.lanes, arrival.controls):
        values, statistics = _values(arrival, group), _statistics(arrival, group)
        if not (values or statistics):
            continue
        if not (target := arrival.target or queue.resolve(group.controls["writer"], spec.tags)):
            continue
        if arrival.step_may_wrap:
            try:
                target.failures.check_step(spec.tags[0], group.controls["step"])
            except OverflowError as error:  # The program's other writes may count otherwise.
                target.failures.fail(spec.tags, group.controls["step"], error)
                continue
        call = spec.call(
            target.job,
            group.controls,
            call_id=arrival.call_id + group.number * _GROUP_ID_STRIDE,
            order=arrival.order,
            clock=arrival.clock,
        )
        call = call.replace(at=arrival.layers if spec.at is None else call.at, host=arrival.host)
        yield target, Write(call=call, values=values, statistics=statistics)


def _values(arrival: Arrival, group: "LaneGroup") -> list[HostValue]:
    """Put a group's part of each shard back into its value, and add those that never left."""
    spec, values = arrival.spec, arrival.values
    if arrival.is_tiled:
        own_lanes = group.arrays_due & group.members[arrival.sender]
        group = dataclasses.replace(group, arrays_due=own_lanes)
    found = []
    for shard in arrival.shards:
        tile = shard if arrival.is_tiled else shard.in_global_array(spec)
        if tile and (placed := group.place(tile)):
            found.append((shard.value.position, _rejoined(values[shard.value.position], placed)))
    has_others = arrival.has_host_values and len(values) > len(spec.device_values)
    if has_others and arrival.is_first_of(group.arrays_due):
        on_device = {value.position for value in spec.device_values}
        found += [(i, HostValue(value=v)) for i, v in enumerate(values) if i not in on_device]
    return [value for _, value in sorted(found, key=lambda pair: pair[0])]


def _statistics(arrival: Arrival, group: "LaneGroup") -> StatisticsRows | None:
    if not arrival.is_first_of(group.statistics_due):
        return None
    parts = [group.statistics(decoder, words) for decoder, words in arrival.words]
    if arrival.has_host_values and (of_host_values := arrival.spec.host_statistics):
        parts.append(of_host_values)
    if len(parts) < 2:
        return parts[0] if parts else None
    rows = tuple(row for part in parts for row in part.rows)
    return StatisticsRows(rows=rows, values=np.concatenate([part.values for part in parts]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shard:
    """The arrays that a device has sent of one value. They may be all of it.

    Attributes:
        value: The value that they are of.
        arrays: One for each of its `members`.
        device: The device's place among those of an enclosing `shard_map` or `pmap`.
        shape: The shape of the first array as a whole, or None if this is all of it.
        start: Where this part starts in the whole.
    """

    value: DeviceValue
    arrays: Sequence[np.ndarray]
    device: int
    shape: Shape | None = None
    start: Shape = ()

    def bounds(self) -> tuple[Shape, Shape]:
        """Return the whole shape and the start, also if this is all."""
        own = self.arrays[0].shape
        return self.shape or own, self.start or (0,) * len(own)

    def in_tile(self, tile: sharding.Tile) -> "Shard":
        """Return the shard as a part of a larger array, of which its own whole is one tile."""
        shape, start = self.bounds()
        return dataclasses.replace(
            self,
            shape=tuple(size * n for size, n in zip(shape, tile.out_of, strict=True)),
            start=tuple(size * n + i for size, n, i in zip(shape, tile.number, start, strict=True)),
        )

    def in_global_array(self, spec: DetachedSpec) -> "Shard | None":
        """Place a `Sharded` value inside a shard_map. Return None if this is a later replica."""
        if not (self.value.is_sharded and spec.manual):
            return self
        tile = sharding.manual_tile(self.value, self.device)
        return None if tile is None else self.in_tile(tile)


def lane_groups(spec: DetachedSpec, lanes: Shape, controls: Controls) -> list["LaneGroup"]:
    """Return the groups in which anything is due. The arguments are as in an `Arrival`."""
    shape = (math.prod(size for _, size in spec.manual), *lanes)
    table_shape = shape[0], math.prod(lanes)
    due = np.full(shape, controls.get("arrays_due", True), bool).reshape(table_shape)
    measured = np.full(shape, controls.get("statistics_due", False), bool).reshape(table_shape)
    names = [name for name in spec.keys if name in spec.traced]
    keys = np.empty((*shape, len(names)), np.int64)
    for column, name in enumerate(names):
        keys[..., column] = controls[name]
    keys = keys.reshape(*table_shape, len(names))
    groups = []
    for number, key in enumerate(dict.fromkeys(map(tuple, keys[due | measured].tolist()))):
        members = (keys == key).all(axis=-1)
        group = LaneGroup(
            spec=spec,
            lanes=lanes,
            number=number,
            controls={**spec.known, **dict(zip(names, key, strict=True))},
            keys=keys,
            members=members,
            arrays_due=members & due,
            statistics_due=members & measured,
        )
        groups.append(group)
    return groups


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaneGroup:
    """The lanes of one execution that make one call in the log.

    Its arrays are tables, with a row for each device and a column for each lane.

    Attributes:
        spec: The write that has executed.
        lanes: The shape of the lanes on one device.
        number: Its place among the groups of the execution.
        controls: The writer, the step and `at` that these lanes share.
        keys: Those controls of every lane, as far as they are traced, along a last axis.
        members: Which lanes are in the group.
        arrays_due: In which of them the arrays are due.
        statistics_due: In which of them the statistics are due.
    """

    spec: DetachedSpec
    lanes: Shape
    number: int
    controls: Controls
    keys: np.ndarray
    members: np.ndarray
    arrays_due: np.ndarray
    statistics_due: np.ndarray

    @property
    def _is_single(self) -> bool:
        return not (self.lanes or self.spec.manual)

    def place(self, shard: Shard) -> Shard | None:
        """Return what the due lanes hold of a device's shard, as a part of their summary."""
        if self._is_single:
            return shard if self.arrays_due[0, 0] else None
        value, device, due = shard.value, shard.device, self.arrays_due
        is_stacked_by_device = bool(self.spec.manual) and not value.is_sharded
        # A global array is written whole if any device wants it.
        mine = due[device] if is_stacked_by_device else due.any(axis=0)
        if not mine.any():
            return None
        arrays, (shape, start) = shard.arrays, shard.bounds()
        due_devices = np.asarray(due.any(axis=1))
        has_lanes = self._has_lanes(value)
        # If devices have different lanes due, they make one flat stack and not a grid.
        is_ragged = is_stacked_by_device and has_lanes and (due[due_devices] != mine).any()

        # First, pick the lanes. One that alone has its step loses the lanes' axes altogether.
        is_alone = self.spec.lanes_differ and mine.sum() == 1 and _all_differ(self.keys[device])
        if has_lanes and (is_ragged or is_alone or not mine.all()):
            index = (int(mine.argmax()), ...) if is_alone and not is_ragged else mine
            arrays = [self._by_lane(value, array)[index] for array in arrays]
            old_ndim = sum(value.mapped)  # No shard is cut along these axes.
            new = arrays[0].shape[: arrays[0].ndim - len(shape) + old_ndim]
            shape, start = (*new, *shape[old_ndim:]), (*[0] * len(new), *start[old_ndim:])

        # Then, find this device's place among the devices, unless each has a step of its own.
        if is_ragged:
            shape, start = (int(due.sum()), *shape[1:]), (int(due[:device].sum()), *start[1:])
        elif is_stacked_by_device and not (len(due) > 1 and _all_differ(self.keys[:, 0])):
            arrays = [array[None] for array in arrays]
            shape = (int(due_devices.sum()), *shape)
            start = (int(due_devices[:device].sum()), *start)

        if arrays[0].shape == shape and (arrays[0].size or shard.shape is None):
            return Shard(value=value, arrays=arrays, device=device)
        return Shard(value=value, arrays=arrays, device=device, shape=shape, start=start)

    def statistics(self, decoder: reduce.WordDecoder, words: np.ndarray) -> StatisticsRows:
        """Return the statistics of what the due lanes would store, from every lane's words."""
        lines = decoder.decode(words).reshape(*self.statistics_due.shape, *words.shape[-2:])
        if self._is_single:
            return StatisticsRows(rows=decoder.rows, values=lines[0, 0])
        rows, merged, first = [], [], 0
        values = {value.tag: value for value in self.spec.device_values}
        for tag, group in itertools.groupby(decoder.rows, lambda row: row.tag):
            own = list(group)
            for row, taken, line in self._merged_rows(values[tag], decoder.layouts[tag], own):
                rows.append(row)
                merged.append(reduce.merge(lines[taken, first + line], decoder.sizes[first + line]))
            first += len(own)
        return StatisticsRows(rows=tuple(rows), values=np.stack(merged))

    def _merged_rows(
        self, value: DeviceValue, layout: reduce.RowLayout, rows: Sequence[Row]
    ) -> list[tuple[Row, np.ndarray, int]]:
        """Return a value's rows, given those of one lane on one device.

        With each comes a table of the lanes that it covers, and the number of their line of words.
        """
        taken, out_of = self.statistics_due, (1,) * len(layout.reduced_axes)
        # For each device and lane, the index along `stats_axis` at which its rows start.
        starts = np.zeros(taken.shape, int)
        if layout.is_by_device:
            starts += np.arange(len(taken))[:, None]
        elif layout.axis in layout.lane_axes:
            pairs = zip(value.mapped, self.spec.mapped, strict=True)
            present = np.flatnonzero([has for has, maps_controls in pairs if maps_controls])
            starts += np.indices(self.lanes)[present[layout.lane_axes.index(layout.axis)]].ravel()
        if value.is_sharded and self.spec.manual:  # Each tile counts once.
            tiles = [sharding.manual_tile(value, device) for device in range(len(taken))]
            taken = np.outer([tile is not None for tile in tiles], taken.any(axis=0))
            out_of = tuple(next(filter(None, tiles)).out_of[i] for i in layout.reduced_axes)
            if layout.axis is not None:
                numbers = [[tile.number[layout.axis] if tile else 0] for tile in tiles]
                starts += np.array(numbers) * layout.shape[layout.axis]
        if not self._has_lanes(value):  # All lanes have the same, so only the first counts.
            taken = taken & (taken.cumsum(axis=1) == 1)

        found, is_split = [], layout.is_by_device or layout.axis is not None
        shape = tuple(size * n for size, n in zip(rows[0].shape, out_of, strict=True))
        for start in np.unique(starts[taken]).tolist():
            part = taken & (starts == start)
            stacked = int(part.sum()) // math.prod(out_of)
            whole = rows[0].replace(shape=(stacked, *shape) if stacked > 1 else shape)
            for line in range(len(rows)):
                found.append((whole.replace(at=(start + line,)) if is_split else whole, part, line))
        return found

    def _has_lanes(self, value: DeviceValue) -> bool:
        """Return whether a value is mapped by any vmap that maps the controls."""
        return any(a and b for a, b in zip(value.mapped, self.spec.mapped, strict=True))

    def _by_lane(self, value: DeviceValue, array: np.ndarray) -> np.ndarray:
        """Return the array with one first axis that runs over the lanes."""
        vmaps = [(a, b) for a, b in zip(value.mapped, self.spec.mapped, strict=True) if a or b]
        array = np.expand_dims(
            array, [axis for axis, (has_it, _) in enumerate(vmaps) if not has_it]
        )
        lane_axes = [axis for axis, (_, maps_controls) in enumerate(vmaps) if maps_controls]
        array = np.moveaxis(array, lane_axes, range(len(lane_axes)))
        rest = array.shape[len(lane_axes) :]
        return np.broadcast_to(array, (*self.lanes, *rest)).reshape(math.prod(self.lanes), *rest)


def _all_differ(keys: np.ndarray) -> bool:
    return len(set(map(tuple, keys.tolist()))) == len(keys)


def _rejoined(value: Value, shard: Shard) -> HostValue:
    """Return the value with the shard's arrays, and the matching part of those that stayed here."""
    layout, first, shape, start = shard.value, shard.arrays[0], shard.shape, shard.start
    lane_ndim = first.ndim - layout.ndim
    arrays = {**value.arrays, **dict(zip(layout.members, shard.arrays, strict=True))}
    if len(arrays) > len(layout.members):
        leading = first.shape[: lane_ndim + layout.split_ndim]
        for name, array in value.arrays.items():
            if array is not None:
                arrays[name] = _beside_shard(array, leading, lane_ndim, shard.bounds()[1])
        if shape is not None and "" not in layout.members:
            own = arrays[""].shape[len(leading) :]
            shape, start = (*shape[: len(leading)], *own), (*start[: len(leading)], *[0] * len(own))
    return HostValue(
        value=value.with_arrays(arrays),
        lane_ndim=lane_ndim,
        is_replicated=layout.is_replicated and not any(layout.mapped),
        shape=shape,
        start=start,
    )


def _beside_shard(array: np.ndarray, leading: Shape, lane_ndim: int, start: Shape) -> np.ndarray:
    """Cut an array that stayed on the host, and so covers the global batch and has no lanes."""
    spans = zip(array.shape, leading[lane_ndim:], start[lane_ndim:], strict=False)
    index = [slice(None) if whole == size else slice(i, i + size) for whole, size, i in spans]
    return np.broadcast_to(array[(*index, ...)], leading + array.shape[len(index) :])


def frozen_values(
    spec: DetachedSpec, fetch: Callable[[int, int], Iterable[np.ndarray]]
) -> Sequence[Value]:
    """Return the spec's values with item names that the caller can no longer change.

    `fetch(position, member)` returns this process's parts of one array of a value.
    """
    if all(value.names is None for value in spec.values):
        return spec.values
    members = {value.position: value.members for value in spec.device_values}

    def frozen(position: int, value: Value) -> Value:
        return model.freeze_names(
            value, lambda: fetch(position, members[position].index(_kinds.IDS))
        )

    return [frozen(position, value) for position, value in enumerate(spec.values)]
