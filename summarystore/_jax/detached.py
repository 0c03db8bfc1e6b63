"""Parts a write into its JAX arrays and a static rest, which can be put together on the host.

JAX carries only flat lists of arrays, which are the write's *operands*: first the traced controls,
and then the arrays of each value. A `DetachedSpec` stays behind, and says what each of them is. On
the way through a trace it also notes each `vmap` and `shard_map` around the write, so that
`unbatch` can undo them.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from summarystore._arrays import is_array
from summarystore._kinds import ArrayLike, Value
from summarystore._write.model import Controls, WriteSpec, copied


def detach(spec: WriteSpec, controls: Controls) -> tuple["DetachedSpec", list[ArrayLike]]:
    """Take the JAX arrays out of a call, and return the spec that remains and those operands.

    Numpy arrays never go to the device. The spec gets copies of them, and each execution of the
    write stores those copies, when `unbatch` puts the values together again.
    """
    values, device_values, operands = [], [], list(controls.values())
    for position, value in enumerate(spec.values):
        on_device = {name: x for name, x in value.arrays.items() if is_array(x)}
        if on_device:
            device_values.append(DeviceValue.of(position, value, on_device))
            operands += on_device.values()
        if on_device and value.content.reduce:  # What will come back is the reduced vector.
            content = dataclasses.replace(value.content, reduce=None, item_ndim=1)
            value = dataclasses.replace(value, content=content)
        values.append(copied(value))
    fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    fields |= {"values": values, "traced": tuple(controls), "device_values": tuple(device_values)}
    return DetachedSpec(**fields), operands


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DetachedSpec(WriteSpec):
    """A call's spec with None in place of each JAX array, and the layout of its operands.

    Attributes:
        traced: The names of the controls that are not `known`, which are the first operands.
        device_values: The values whose arrays are the remaining operands.
        manual: The name and size of each mesh axis of an enclosing `shard_map` or `pmap`.
        is_ordered: Whether its callback runs in program order.
        mapped: For each enclosing `vmap`, outermost first, whether the traced controls have an
            axis for it. They are mapped together, and each of their elements is a *lane*.
        lanes_differ: Whether lanes may differ in their `keys`.
    """

    traced: tuple[str, ...]
    device_values: tuple["DeviceValue", ...]
    manual: tuple[tuple[str, int], ...] = ()
    is_ordered: bool = False
    mapped: tuple[bool, ...] = ()
    lanes_differ: bool = False

    @property
    def keys(self) -> tuple[str, ...]:
        """The controls that lanes must share in order to be stacked into one summary."""
        return "writer", "step", *(self.at or ())

    @property
    def host_bytes(self) -> int:
        """The size of the numpy arrays, which stay in the spec."""
        arrays = [x for value in self.values for x in value.arrays.values() if x is not None]
        return sum([array.nbytes for array in arrays])

    def split(self, operands: Sequence[Any]) -> tuple[dict[str, Any], list[Sequence[Any]]]:
        """Return the traced controls among the operands, and the arrays of each device value."""
        count = len(self.traced)
        controls = dict(zip(self.traced, operands[:count], strict=True))
        return controls, by_value(operands[count:], self.device_values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceValue:
    """How the JAX arrays of one value are laid out. The first of them speaks for all.

    Attributes:
        position: The value's place in `WriteSpec.values`.
        tag: Its tag.
        members: The names of its JAX arrays. Its other arrays stay on the host.
        ndim: How many axes the first brings to the host, before `vmap` or `shard_map` add any.
        split_ndim: How many leading axes a shard may cut. The rest are an item, which stays whole.
        is_measured: Whether statistics and `on_nonfinite` cover the first array.
        reduce: Makes the vector that goes to the host in the first array's place.
        is_sharded: Whether it was wrapped in `Sharded`.
        partition: The spec given to `Sharded`. Once `sharding.locate` has checked it, it has for
            each axis the names of the mesh axes that cut it.
        mesh: The abstract mesh that `partition` refers to.
        is_replicated: Whether JAX's types say that all devices of a `shard_map` hold the same.
        mapped: For each enclosing `vmap`, outermost first, whether the arrays have an axis for it.
    """

    position: int
    tag: str
    members: tuple[str, ...]
    ndim: int
    split_ndim: int
    is_measured: bool
    reduce: Callable[[Any], Any] | None
    is_sharded: bool
    partition: Any
    mesh: Any = None
    is_replicated: bool = False
    mapped: tuple[bool, ...] = ()

    @classmethod
    def of(cls, position: int, value: Value, on_device: Mapping[str, ArrayLike]) -> "DeviceValue":
        content, split_ndim = value.content, value.data.ndim
        if content.item_ndim is not None:
            split_ndim -= content.item_ndim
        elif content.finish or content.reduce or len(value.arrays) > 1:
            split_ndim = 0
        mark = value.mark if "" in on_device else None
        return cls(
            position=position,
            tag=value.tag,
            members=tuple(on_device),
            ndim=1 if content.reduce else next(iter(on_device.values())).ndim,
            split_ndim=split_ndim,
            is_measured="" in on_device and value.holds_numbers,
            reduce=content.reduce,
            is_sharded=mark is not None,
            partition=None if mark is None else mark.spec,
        )


def by_value(arrays: Sequence[Any], values: Iterable[DeviceValue]) -> list[Sequence[Any]]:
    """Cut a flat list of arrays into those of each value."""
    groups, offset = [], 0
    for value in values:
        groups.append(arrays[offset : offset + len(value.members)])
        offset += len(value.members)
    return groups
