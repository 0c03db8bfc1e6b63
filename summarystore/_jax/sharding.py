"""Knows which part of an array each device holds, and which of its replicas writes it.

There are three parts. `locate` checks a value's `Sharded` spec when the write is traced. The tiles
say where a device's shard lies in the global array. The last part serves a `Pending`, whose arrays
are real and may be spread over several hosts.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from summarystore._format.boxes import Shape
from summarystore._jax import jaxprs
from summarystore._jax.compat import varying_axes
from summarystore._jax.detached import DeviceValue

Partition = tuple[tuple[str, ...], ...]
"""For each axis of an array, the names of the mesh axes that cut it."""

_MIN_SHARD_BYTES = 1 << 20  # Smaller shards of one host are joined, which makes fewer records.


# At trace time.


def locate(value: DeviceValue, array: jax.Array) -> DeviceValue:
    """Return the value with its spec checked against the mesh in force. Raise if it is wrong."""
    aval = jax.typeof(array)
    mesh = jax.sharding.get_abstract_mesh()
    given = value.partition
    if isinstance(given, NamedSharding):
        mesh = given.mesh.abstract_mesh if mesh.empty else mesh
        given = given.spec
    if mesh.empty:
        mesh = aval.sharding.mesh
    spec = None
    # What is reduced is small, and the compiler brings it together.
    sharded = value.is_sharded and not value.reduce
    if value.is_sharded and value.reduce and mesh.manual_axes:
        raise ValueError(
            f"Sharded value {value.tag!r} is reduced on the device, and inside shard_map or pmap "
            "each device sees only its part. Write it outside, or leave out Sharded to get a "
            "result for each device."
        )
    if sharded and given is not None:
        spec = _checked(value, given, mesh, aval)
    elif value.is_sharded and mesh.manual_axes:
        raise ValueError(
            f"Sharded value {value.tag!r} is inside shard_map or pmap, where its place in the "
            "global array cannot be inferred. Pass the spec that you would give in out_specs, "
            f"as in Sharded(x, P({mesh.manual_axes[0]!r}))."
        )
    replicas = bool(mesh.manual_axes) and is_alike_on_devices(array, mesh)
    return dataclasses.replace(
        value, is_sharded=sharded, partition=spec, mesh=mesh, is_replicated=replicas
    )


def is_alike_on_devices(array: jax.Array, mesh: Any) -> bool:
    """Return whether an array's type says that all devices of a shard_map hold the same.

    Under pmap or check_vma=False no type says that anything differs, not even a device's index.
    """
    (index,) = jax.make_jaxpr(lambda: jax.lax.axis_index(mesh.manual_axes[0]))().out_avals
    return bool(varying_axes(index)) and not varying_axes(jax.typeof(array))


def _checked(value: DeviceValue, given: Any, mesh: Any, aval: Any) -> Partition | None:
    problem = f"Sharded value {value.tag!r} has the spec {given!r}"
    if not isinstance(given, PartitionSpec):
        raise TypeError(f"{problem}; expected a PartitionSpec or a NamedSharding.")
    if len(given) > aval.ndim:
        raise ValueError(f"{problem}, but only {aval.ndim} axes. Give at most one entry for each.")
    if mesh.empty:
        return None
    spec = normalised(given, aval.ndim)
    named = [name for names in spec for name in names]
    if not set(named) <= set(mesh.axis_names) or len(set(named)) < len(named):
        raise ValueError(f"{problem}. Name only axes of the mesh, {mesh.axis_names}, once each.")
    manual = set(mesh.manual_axes)
    if any(manual.intersection(names) for names in spec[value.split_ndim :]):
        raise ValueError(
            f"{problem}, which cuts through its items. Shard it along the batch only, or write "
            "it as a plain array."
        )
    if missing := [name for name in varying_axes(aval) if name not in named]:
        raise ValueError(
            f"{problem}, but differs along the mesh axes {missing}, so some devices' data would "
            "be lost. Name those axes in the spec, or leave out Sharded to stack by device."
        )
    return spec


def normalised(spec: Any, ndim: int) -> Partition:
    """Return a `PartitionSpec` as a tuple of names for each of `ndim` axes."""
    entries = [*spec, *[None] * (ndim - len(spec))]
    return tuple(
        entry if isinstance(entry, tuple) else (entry,) if isinstance(entry, str) else ()
        for entry in entries
    )


def partition_spec(spec: Partition) -> PartitionSpec:
    return PartitionSpec(*[names or None for names in spec])


def plain_mesh(devices: int) -> AbstractMesh:
    """Return a mesh for a program that has none, with an axis for each prime factor of its size."""
    sizes, factor = [], 2
    while devices > 1:
        if devices % factor:
            factor += 1
        else:
            sizes.append(factor)
            devices //= factor
    names = tuple(f"summarystore{i}" for i in range(len(sizes)))
    return AbstractMesh(tuple(sizes), names, (jax.sharding.AxisType.Auto,) * len(sizes))


def choose_cut(value: DeviceValue, aval: Any, mesh: Any, whole_lanes: bool) -> Partition:
    """Return how to cut a value between the devices: as it already is, where that is known.

    Manual axes come first in each entry. A cut that is uneven, or goes through an item, is left
    out, which gathers the value along that mesh axis.
    """
    lanes = sum(value.mapped)
    splittable = range(lanes if whole_lanes else 0, lanes + value.split_ndim)
    known = value.partition or normalised(aval.sharding.spec, aval.ndim)
    spec = [[name for name in names if name in mesh.manual_axes] for names in known]
    # Each mesh axis that is not manual is tried on some of the array's axes.
    choices: list[tuple[str, Sequence[int]]] = [
        (name, [axis]) for axis in splittable for name in known[axis] if name not in spec[axis]
    ]
    if value.partition is None:
        choices += [(name, splittable) for name in mesh.auto_axes]
    sizes = list(aval.shape)
    for name, axes in choices:
        for axis in axes:
            if sizes[axis] % mesh.shape[name] == 0:
                spec[axis].append(name)
                sizes[axis] //= mesh.shape[name]
                break
    return tuple(map(tuple, spec))


# Tiles.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tile:
    """One device's part of an array: its number along each axis, out of how many."""

    number: tuple[int, ...]
    out_of: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def tiles_of_spec(spec: Partition, mesh: Any) -> list[Tile]:
    """Return the tile of each device of a mesh, in row-major order."""
    places = (dict(zip(mesh.axis_names, at, strict=True)) for at in np.ndindex(*mesh.axis_sizes))
    return [_tile(spec, at, mesh) for at in places]


def manual_tile(value: DeviceValue, device: int) -> Tile | None:
    """Return a value's tile on a device of a shard_map, or None if an earlier one has the same."""
    mesh, manual = value.mesh, value.mesh.manual_axes
    place = np.unravel_index(device, [mesh.shape[name] for name in manual])
    at = dict(zip(manual, map(int, place), strict=True))
    spec = [[name for name in names if name in manual] for names in value.partition]
    if any(at[name] for name in manual if not any(name in names for names in spec)):
        return None
    return _tile(spec, at, mesh)


def _tile(spec: Sequence[Sequence[str]], at: Mapping[str, int], mesh: Any) -> Tile:
    out_of = tuple(math.prod(mesh.shape[name] for name in names) for names in spec)
    return Tile(number=tuple(row_major(at, names, mesh) for names in spec), out_of=out_of)


def tiles_of_sharding(sharding: Any, ndim: int, devices: Sequence[Any]) -> list[Tile | None]:
    """Return the tile of each device, or None if an earlier one holds the same."""
    size = len(devices)  # However the compiler cuts an axis, the number of parts divides this.
    indices = sharding.devices_indices_map((size,) * ndim)
    tiles: list[Tile | None] = []
    seen = set()
    for device in devices:
        spans = [range(size)[index] for index in indices[device]]
        tile = Tile(
            number=tuple(span.start // len(span) for span in spans),
            out_of=tuple(size // len(span) for span in spans),
        )
        tiles.append(None if tile in seen else tile)
        seen.add(tile)
    return tiles


def row_major(at: Any, names: Sequence[str], mesh: Any) -> Any:
    """Return the number of the device with coordinates `at`, counting along the named axes only."""
    number = 0
    for name in names:
        number = number * mesh.shape[name] + at[name]
    return number


# This process's share of real arrays.


def is_local(array: Any) -> bool:
    """Return whether all of a numpy or JAX array is in this process."""
    return getattr(array, "is_fully_addressable", True)


def whole(array: Any) -> np.ndarray:
    """Fetch all of an array that is in this process, or is replicated."""
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(array if is_local(array) else array.addressable_data(0))


def can_stay_in_shards(arrays: Sequence[jax.Array], may_cut: Sequence[bool]) -> bool:
    """Return whether a value that is all on this host is better stored from its devices' shards.

    Joining large shards would take as much memory again. They can stay apart if the value's arrays
    are cut alike, and only along the leading axes that may be.
    """
    size_bytes = max(array.nbytes for array in arrays)
    if size_bytes < 2 * _MIN_SHARD_BYTES:
        return False
    cuts = set()
    for array in arrays:
        indices = [enumerate(shard.index) for shard in _first_replicas(array)]
        cuts.add(tuple(tuple((axis, i.start) for axis, i in each if i.start) for each in indices))
    starts, *others = cuts
    axes = {axis for start in starts for axis, _ in start}
    is_allowed = all(axis < len(may_cut) and may_cut[axis] for axis in axes)
    is_large = size_bytes >= len(starts) * _MIN_SHARD_BYTES
    return bool(axes) and is_allowed and is_large and not others


def _first_replicas(array: jax.Array) -> list[Any]:
    return [shard for shard in array.addressable_shards if shard.replica_id == 0]


def _own_parts(array: jax.Array, in_shards: bool = False) -> list[tuple[Shape, jax.Array]]:
    """Return where each part that this process stores starts, and its data.

    Of a shard that several devices hold, only the first replica is stored. An array that is all on
    every host is the first host's, whichever device the mesh begins with, since many programs
    write their loss on that host alone.
    """
    if is_local(array) and not in_shards:
        return [((0,) * array.ndim, array)]
    if array.is_fully_replicated:
        return [((0,) * array.ndim, array.addressable_data(0))] if is_first_holder(array) else []
    return [(tuple(i.start or 0 for i in x.index), x.data) for x in _first_replicas(array)]


def local_parts(array: jax.Array, in_shards: bool) -> list[tuple[Shape, np.ndarray]]:
    """Fetch the parts that this process stores, and return each with where it starts.

    An array that is all on this host is one part, unless it is to stay `in_shards`.
    """
    with jax.transfer_guard_device_to_host("allow"):
        return [(start, np.asarray(data)) for start, data in _own_parts(array, in_shards)]


def local_bytes(array: Any) -> int:
    return (
        sum([data.nbytes for _, data in _own_parts(array)]) if isinstance(array, jax.Array) else 0
    )


def start_copy(array: jax.Array) -> None:
    """Start to bring what `local_parts` will want to the host."""
    for _, data in _own_parts(array):
        data.copy_to_host_async()


def is_first_holder(array: Any) -> bool:
    """Return whether this is the first of the processes that hold a part of the array."""
    return min(device.process_index for device in array.sharding.device_set) == jax.process_index()


def copies(arrays: Sequence[Any]) -> list[jax.Array]:
    """Return copies on the same devices. Each process copies its own part, by itself."""
    parts = [x if is_local(x) else [shard.data for shard in x.addressable_shards] for x in arrays]
    return [
        part if is_local(x) else jax.make_array_from_single_device_arrays(x.shape, x.sharding, part)
        for x, part in zip(arrays, jax.device_put(parts, may_alias=False), strict=True)
    ]


def recut(arrays: list[Any], may_cut: Sequence[bool]) -> list[Any]:
    """Return the arrays cut alike between the hosts, and only along the leading axes that may be.

    Whether this dispatches a program depends on shardings alone, so all hosts decide alike.
    """
    first = next((array for array in arrays if not is_local(array)), None)
    if first is None:
        return arrays
    if isinstance(first.sharding, NamedSharding):
        pairs = zip(first.sharding.spec, may_cut, strict=False)
        spec = PartitionSpec(*[names if may else None for names, may in pairs])
        wanted = NamedSharding(first.sharding.mesh, spec)
    elif len(arrays) == 1 and len(may_cut) == first.ndim and all(may_cut):
        return arrays
    else:
        devices = list(first.sharding.devices_indices_map(first.shape))
        wanted = NamedSharding(Mesh(devices, "all"), PartitionSpec())
    if all(array.sharding.is_equivalent_to(wanted, array.ndim) for array in arrays):
        return arrays
    return jaxprs.placed(arrays, wanted)
