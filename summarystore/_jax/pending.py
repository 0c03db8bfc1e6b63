"""Describes writes whose arrays are still on the device. `fetch` brings them to the host.

There is one type for each scale:

    Outgoing     one array that leaves the program
    Pending      one write in the code, with all of its executions in a run of the program
    OutputPlan   all of a program's writes

`rewrite` makes the plan of a program, once, when it is traced. `eager` makes one of a single write.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from summarystore._format.boxes import Shape
from summarystore._jax import reduce
from summarystore._jax.detached import DetachedSpec, DeviceValue


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackAxis:
    """A loop or a manual mesh axis around a write, along which its outputs are stacked.

    Attributes:
        length: The number of iterations or devices.
        mesh_axis: The name of the mesh axis, or None for a loop.
        stride: How many executions one iteration holds. It is negative if the loop runs backwards.
        may_be_steps: Whether the step of a write may change along it. Where it does, the loop is
            not one over layers, and adds nothing to `at`.
    """

    length: int
    mesh_axis: str | None = None
    stride: int = 0
    may_be_steps: bool = False


@dataclasses.dataclass(kw_only=True, eq=False)
class Outgoing:
    """An array on its way out of a program. Several writes may share it.

    Attributes:
        array: The array, until it has a `number`. A cached plan must not keep tracers alive.
        axes: Its leading axes: those around the write, or only the outer ones of them.
        number: Its place among the arrays that are given to `fetch.submit`.
    """

    array: Any = None
    axes: tuple[StackAxis, ...] = ()
    number: int = -1


@dataclasses.dataclass(kw_only=True, eq=False)
class Pending:
    """All executions of one write in one run of a program, on the device.

    Attributes:
        spec: What is static in the write.
        lanes: The shape of its traced controls, which `vmap` may have given axes.
        controls: The traced controls.
        taken: Flags without which it has not happened: one for each `cond` around it.
        nonfinite: Flags that each say whether some of its arrays hold a NaN or Inf.
        values: The arrays of each of the spec's `device_values`, or None if they can't be due.
        statistics: Its statistics, in one or more arrays, and their decoders. `reduce` packs them
            into integers, which are called *words*.
        has_statistics: Whether statistics are this one's to store, also those of host values.
        is_reserved: Whether its arrays leave the program at steps where they are not due.
        axes: The loops and mesh axes around it, outermost first.
        offset: The place in the program's order of its execution at position 0 of every loop.
    """

    spec: DetachedSpec
    lanes: Shape = ()
    controls: dict[str, Outgoing]
    taken: list[Outgoing] = dataclasses.field(default_factory=list)
    nonfinite: list[Outgoing] = dataclasses.field(default_factory=list)
    values: list[list[Outgoing]] | None = None
    statistics: list[tuple[Outgoing, reduce.WordDecoder]] = dataclasses.field(default_factory=list)
    has_statistics: bool = True
    is_reserved: bool = False
    axes: tuple[StackAxis, ...] = ()
    offset: int = 0

    def small_arrays(self) -> list[Outgoing]:
        """Return all but the values' arrays. Every host needs these whole."""
        words = [each for each, _ in self.statistics]
        return [*self.controls.values(), *self.taken, *self.nonfinite, *words]

    def value_arrays(self) -> list[Outgoing]:
        return [each for arrays in self.values or () for each in arrays]

    @property
    def loops(self) -> list[StackAxis]:
        return [axis for axis in self.axes if axis.mesh_axis is None]

    def offset_at(self, at: Shape) -> int:
        """Return the place in the program's order of the execution at a position of the loops."""
        return self.offset + sum(i * loop.stride for i, loop in zip(at, self.loops, strict=True))

    def layer_loops(self, steps: Any) -> list[bool]:
        """Return for each loop whether it adds to `at`, given the steps of all executions."""
        if not np.ndim(steps):
            return [True] * len(self.loops)
        steps = steps.reshape(*[loop.length for loop in self.loops], -1)
        return [
            not (loop.may_be_steps and (loop.length == 1 or np.diff(steps, axis=axis).any()))
            for axis, loop in enumerate(self.loops)
        ]

    def axes_in_order(self) -> list[int]:
        """Return the numbers of its axes: the loops, then the mesh axes in the mesh's order."""
        names = [axis.mesh_axis for axis in self.axes]
        loops = [number for number, name in enumerate(names) if name is None]
        return loops + [names.index(name) for name, _ in self.spec.manual]

    def device_indices(self, at: Shape) -> list[Shape]:
        """Return each device's index into the stacked arrays, at a position of the loops."""
        places = itertools.product(*[range(size) for _, size in self.spec.manual])
        axes = self.axes_in_order()
        return [tuple(i for _, i in sorted(zip(axes, at + each, strict=True))) for each in places]

    def may_cut(self, value: DeviceValue) -> list[bool]:
        """Return for each leading axis of a value's arrays whether they may be stored in parts."""
        stacked = [axis.mesh_axis is not None for axis in self.axes]
        mapped = [not any(self.spec.mapped)] * sum(value.mapped)
        return stacked + mapped + [True] * value.split_ndim

    def under(self, axes: tuple[StackAxis, ...]) -> "Pending":
        """Return a copy for arrays that have been stacked along further axes."""

        def stacked(each: Outgoing) -> Outgoing:
            return Outgoing(axes=(*axes, *each.axes), number=each.number)

        return dataclasses.replace(
            self,
            controls={name: stacked(each) for name, each in self.controls.items()},
            taken=list(map(stacked, self.taken)),
            nonfinite=list(map(stacked, self.nonfinite)),
            values=self.values and [list(map(stacked, arrays)) for arrays in self.values],
            statistics=[(stacked(each), decoder) for each, decoder in self.statistics],
            axes=(*axes, *self.axes),
        )


def take_arrays(pendings: Sequence[Pending], first: int = 0) -> list[jax.Array]:
    """Number the arrays that have no number yet from `first`, let go of them, and return them."""
    arrays: list[jax.Array] = []
    for pending in pendings:
        for each in pending.small_arrays() + pending.value_arrays():
            if each.array is not None:
                arrays.append(each.array)
                each.array, each.number = None, first + len(arrays) - 1
    return arrays


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OutputPlan:
    """What a program's list of extra outputs means. It is the same for each run of the program.

    To JAX it is a pytree without leaves, so a compiled program can return it beside those outputs.

    Attributes:
        pendings: The program's writes.
        count: How many places they take in execution order.
        callback_starts: If the program has callbacks too, a `Pending` for each place where some
            begin. Its one control, `order`, is the number that the host gave out just then.
        is_eager: Whether this is an eager write, whose host values may differ between processes.
    """

    pendings: Sequence[Pending]
    count: int
    callback_starts: Sequence[Pending] = ()
    is_eager: bool = False
