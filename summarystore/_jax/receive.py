"""The host's side of a callback: the functions that compiled code calls while it runs.

`callback` stages those calls, and binds the first arguments of each method. Compiled code calls the
function that `guarded` returns, which for a plain write calls `take_whole`. That describes what has
come as an `Arrival`, and has `unbatch.writes` make `Write`s of it. The path goes on at
`put_from_device` in `_write.queue`.

All of this runs on JAX's threads while the device waits. It calls no jax, which would deadlock.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._format.boxes import Shape
from summarystore._jax import hosts, reduce, unbatch
from summarystore._jax.detached import DetachedSpec, DeviceValue, by_value
from summarystore._jax.sharding import Tile
from summarystore._jax.unbatch import Arrival, Shard
from summarystore._write import order, queue

SmallOperands = Mapping[str, Any]
"""The operands of a call other than the values' arrays, by name.

They are the spec's traced `keys`, and as far as they are needed: the flags `arrays_due` and
`statistics_due`, the `words` of statistics, the `device` within a shard_map, and `order_and_id`.
"""

NO_ORDER_AND_ID = np.zeros(4, np.uint32)
"""A call's order and id are two uint64. They travel in a type that survives with x64 off."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Receiver:
    """The functions that one compiled write calls.

    Attributes:
        spec: The write.
        lanes: The shape of its lanes on one device.
        shared_name: Names the write and its devices, if several of them each bring a part.
        decoder: Reads its statistics, if it has any.
        step_may_wrap: Whether its step is traced, and has fewer than 64 bits.
    """

    spec: DetachedSpec
    lanes: Shape
    shared_name: str | None
    decoder: reduce.WordDecoder | None
    step_may_wrap: bool

    def guarded(
        self,
        method: Callable[[SmallOperands, Sequence[np.ndarray]], np.ndarray | None],
        names: Sequence[str],
        failed: np.ndarray | None = None,
    ) -> Callable[..., np.ndarray | None]:
        """Return `method` as a function that takes the named operands and then arrays, flat.

        An exception would fail the step and lose its donated arrays. So the function reports any to
        the writer, and returns `failed`.
        """

        def run(*operands: np.ndarray) -> np.ndarray | None:
            small = dict(zip(names, operands, strict=False))
            try:
                return method(small, operands[len(names) :])
            except BaseException as error:
                first = {name: int(small[name].flat[0]) for name in self.spec.keys if name in names}
                controls = {**self.spec.known, **first}
                if target := queue.resolve(controls["writer"], self.spec.tags):
                    target.failures.fail(self.spec.tags, controls["step"], error)
                return failed

        return run

    def take_whole(
        self, values: Sequence[DeviceValue], small: SmallOperands, arrays: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Queue the statistics and the values that come whole. Return the call's order and id."""
        device = int(small.get("device", 0))
        number, call_id = self._order_and_id(device, small.get("step", self.spec.known.get("step")))
        shards = [
            Shard(value=value, arrays=together, device=device)
            for value, together in zip(values, by_value(arrays, values), strict=True)
        ]
        self._queue(small, shards, number=number, call_id=call_id, is_tiled=False)
        return np.array([number, call_id], np.uint64).view(np.uint32)

    def _order_and_id(self, device: int, steps: Any) -> tuple[int, int]:
        listed = np.ravel(steps).tolist()
        first, last = min(listed), max(listed)
        # Devices run at their own pace, so the order that counts is the first device's.
        number = order.now() if device else order.of_callback(first, self.spec.is_ordered)
        if self.shared_name:
            return number, hosts.shared_call_id(self.shared_name, device, first, last)
        # Unordered callbacks share their number, and still need ids of their own.
        return number, order.call_id(number if self.spec.is_ordered else order.now())

    def _queue(
        self,
        small: SmallOperands,
        shards: Sequence[Shard],
        *,
        number: int,
        call_id: int,
        is_tiled: bool,
    ) -> None:
        def arrays_of(position: int, member: int) -> list[np.ndarray]:
            return [shard.arrays[member] for shard in shards if shard.value.position == position]

        arrival = Arrival(
            spec=self.spec,
            lanes=self.lanes,
            controls=small,
            values=unbatch.frozen_values(self.spec, arrays_of),
            shards=shards,
            words=[(self.decoder, small["words"])] if self.decoder and not is_tiled else [],
            has_host_values=not is_tiled,
            sender=int(small.get("device", 0)),
            is_tiled=is_tiled,
            step_may_wrap=self.step_may_wrap,
            call_id=call_id,
            order=(number,),
        )
        for target, write in unbatch.writes(arrival):
            target.put_from_device(write)

    def take_shards(
        self,
        tiles: Mapping[int, Sequence[Tile | None]],
        shapes: Mapping[int, Shape],
        small: SmallOperands,
        operands: Sequence[np.ndarray],
    ) -> None:
        """Queue one device's shards of some `Sharded` values.

        Args:
            tiles: For each of those values, by its number, the tile of every device of the mesh.
            shapes: The global shapes of those that the compiler has cut, and so may have padded.
            small: The call's small operands, with what `take_whole` has returned.
            operands: The device's number in the mesh, and then the arrays.
        """
        number, call_id = np.ascontiguousarray(small["order_and_id"]).view(np.uint64).tolist()
        values, device = [self.spec.device_values[i] for i in tiles], int(small.get("device", 0))
        shards = []
        for i, value, arrays in zip(tiles, values, by_value(operands[1:], values), strict=True):
            if tile := tiles[i][operands[0].item()]:
                shard = Shard(value=value, arrays=arrays, device=device).in_tile(tile)
                shard = _without_padding(shard, tile, shapes[i]) if i in shapes else shard
                if shard.arrays[0].size or not any(tile.number):
                    shards.append(shard)
        self._queue(small, shards, number=number, call_id=call_id, is_tiled=True)

    def admit(self, small: SmallOperands, _: Sequence[np.ndarray]) -> np.ndarray:
        """Return which lanes belong to a step that is kept. `arrays_due` marks the bad ones."""
        spec, granted = self.spec, np.zeros(small["arrays_due"].shape, np.uint32)
        for group in unbatch.lane_groups(spec, self.lanes, small):
            target = queue.resolve(group.controls["writer"], spec.tags)
            step, is_lead = group.controls["step"], not small.get("device")
            if target and target.budgets.admit(spec.call_site, step, is_lead=is_lead):
                # If the devices of a shard_map are sure to agree, the flags lack their axis.
                granted.reshape(-1)[group.members.reshape(-1)[: granted.size]] = 1
        return granted


def _without_padding(shard: Shard, tile: Tile, shape: Shape) -> Shard:
    """Cut off what the compiler has added to make an axis divide evenly between the devices."""
    (array,) = shard.arrays
    if array.shape != tuple(-(-size // n) for size, n in zip(shape, tile.out_of, strict=True)):
        raise RuntimeError(
            f"A shard of {shard.value.tag!r} has shape {array.shape}, though the compiler said "
            f"that it cuts {shape} into {tile.out_of}. Pass Sharded a spec."
        )
    inside: list[Any] = [slice(max(0, a - b)) for a, b in zip(shape, shard.start, strict=True)]
    return dataclasses.replace(shard, arrays=[array[(*inside, ...)]], shape=shape)
