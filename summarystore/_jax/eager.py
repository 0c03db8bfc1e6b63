"""Takes device arrays to the host outside any trace, without waiting for the device."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from summarystore._jax import job, order, reduction
from summarystore._jax.site import Box, Piece, Value


def is_at_hand(array: Any) -> bool:
    """Whether `np.asarray` would be a view of host memory, with no waiting."""
    devices = array.sharding.device_set
    if len(devices) > 1 or next(iter(devices)).platform != "cpu":
        return False
    return bool(array.is_fully_addressable and array.is_ready())


def control(array: Any) -> Any:
    """A scalar as a Python number if it is ready, and else as a copy that donation spares."""
    local = array.addressable_data(0)
    return local.item() if local.is_ready() else jax.device_put(local, may_alias=False)


@dataclasses.dataclass(frozen=True)
class _Part:
    position: int
    arrays: Sequence[Any]
    box: Box | None


class Snapshot:
    """Copies, made on the device, of this process's share of some values.

    The next step may donate the originals. With `check`, the device also looks for NaN and Inf.
    """

    def __init__(self, values: Sequence[Value], *, check: bool) -> None:
        originals = [array for value in values for array in value.arrays]
        self._was_ready = all(array.is_ready() for array in originals)
        #: Of the processes that make this write together, true in one.
        self.is_lead = all(map(_is_first_holder, originals))
        self._flags = _nonfinite_flags([value.arrays[0] for value in values]) if check else []
        parts = [
            part
            for position, value in enumerate(values)
            for part in _local_parts(position, _reduced(value))
        ]
        self._copies = jax.device_put([part.arrays for part in parts], may_alias=False)
        self._parts = [dataclasses.replace(part, arrays=()) for part in parts]
        self._all = [array for arrays in self._copies for array in arrays]
        self.size_bytes = sum(array.nbytes for array in self._all)

    def start_transfer(self) -> None:
        for array in self._all:
            array.copy_to_host_async()

    def is_ready(self) -> bool:
        try:
            return self._was_ready or all(array.is_ready() for array in self._all)
        except jax.errors.JaxRuntimeError:  # The step failed, which `fetch` will report.
            return True

    def holds_nonfinite(self) -> bool:
        """Waits for the device."""
        return any(np.asarray(flag) for flag in self._flags)

    def fetch(self, step: int) -> list[Piece]:
        """Waits for the device."""
        self.start_transfer()
        sites = {part.box.site for part in self._parts if part.box}
        occurrences = {site: order.occurrence((site, 0), step, step) for site in sites}
        return [
            Piece(
                part.position,
                [np.asarray(array) for array in arrays],
                part.box and part.box._replace(occurrence=occurrences[part.box.site]),
            )
            for part, arrays in zip(self._parts, self._copies, strict=True)
        ]


def _is_first_holder(array: Any) -> bool:
    if array.is_fully_addressable:
        return True
    return min(device.process_index for device in array.sharding.device_set) == jax.process_index()


def _reduced(value: Value) -> Value:
    if value.reduce is None:
        return value
    return value._replace(arrays=(reduction.run(value.reduce, 0, value.arrays[0]),))


def _local_parts(position: int, value: Value) -> list[_Part]:
    """The shards of which this process holds the first replica."""
    arrays = value.arrays
    if all(array.is_fully_addressable for array in arrays):
        whole = [a.addressable_data(0) if a.is_fully_replicated else a for a in arrays]
        return [_Part(position, whole, None)]
    if len(arrays) > 1 or value.split_ndim < arrays[0].ndim:
        arrays = _cut_between_items(value)
    shape = arrays[0].shape
    site = job.site_id(value.tag, sorted(arrays[0].sharding.device_set, key=lambda d: d.id))
    parts = []
    for shards in zip(*[array.addressable_shards for array in arrays], strict=True):
        if shards[0].replica_id == 0:
            start = tuple(index.start or 0 for index in shards[0].index)
            is_whole = shards[0].data.shape == shape
            box = None if is_whole else Box(job.job_id(), site, 0, shape, start)
            parts.append(_Part(position, [shard.data for shard in shards], box))
    return parts


def _cut_between_items(value: Value) -> tuple[Any, ...]:
    """The value's arrays, all cut alike and only along their leading axes."""
    sharding = next(a for a in value.arrays if not a.is_fully_addressable).sharding
    wanted = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[: value.split_ndim]))
    return tuple(jax.jit(_same, out_shardings=wanted)(value.arrays))


def _same(arrays: Any) -> Any:
    return arrays


def _nonfinite_flags(arrays: Sequence[Any]) -> list[Any]:
    """A flag for each set of arrays that one computation can take. All processes get the same."""
    groups: dict[Any, list[Any]] = {}
    for array in arrays:
        if jnp.issubdtype(array.dtype, jnp.inexact):
            groups.setdefault(getattr(array.sharding, "mesh", array.sharding), []).append(array)
    return [_any_nonfinite(group).addressable_data(0) for group in groups.values()]


@jax.jit
def _any_nonfinite(arrays: Sequence[Any]) -> Any:
    return jnp.any(jnp.stack([jnp.any(~jnp.isfinite(array)) for array in arrays]))
