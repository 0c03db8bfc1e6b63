"""What a traced write consists of, and what the host gets when it runs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class Box(NamedTuple):
    """Where a shard lies in its global array. The first three fields say which array that is."""

    job: str
    site: str
    occurrence: int
    shape: tuple[int, ...]
    start: tuple[int, ...]


class Tile(NamedTuple):
    """One device's part of an array: its number along each axis, out of how many."""

    number: tuple[int, ...]
    out_of: tuple[int, ...]


class Piece(NamedTuple):
    """One value on the host, or a part of it. Nothing else refers to the arrays."""

    position: int  # among the values that were sent
    arrays: Sequence[np.ndarray]
    box: Box | None  # None: the whole value


class Value(NamedTuple):
    """An array to take to the host, followed by any that label its leading axes."""

    tag: str
    arrays: tuple[Any, ...]
    #: How many leading axes a shard may cut. The rest make up an item, which stays whole.
    split_ndim: int
    sharded: bool = False
    spec: Any = None
    #: Makes the vector that goes to the host in the array's place.
    reduce: Callable[[Any], Any] | None = None


class Receiver(Protocol):
    """The host's end of one traced write. Called on JAX's threads, so it must not call jax.

    `handle` is the value of the control of that name, or None if the write had none.
    """

    def admit(self, handle: int | None, step: int, lead: bool) -> bool:
        """Whether to keep a step that is due only for a NaN or Inf.

        Every device may ask about one step, and must get one answer. `lead` is true on one.
        """

    def deliver(
        self, handle: int | None, step: int, order: int, pieces: list[Piece], lead: bool
    ) -> None:
        """Takes some of a write's values. `lead` is true in one call of each write."""

    def fail(self, handle: int | None, error: BaseException) -> None:
        """Takes what either of the others raised."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """A `Value` without its arrays."""

    tag: str
    count: int
    split_ndim: int
    sharded: bool
    #: For each axis, the mesh axes that cut it. None if only the compiler knows.
    spec: tuple[tuple[str, ...], ...] | None
    mesh: Any
    reduce: Callable[[Any], Any] | None
    #: For each enclosing vmap, outermost first, whether the arrays have a leading axis for it.
    mapped: tuple[bool, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """The static half of a traced write. Its operands are the controls, then each slot's arrays.

    The controls are `step`, `every`, `when`, `on_nonfinite` and `handle`. Those known at trace
    time stay in `fixed`, where no dtype narrows them.
    """

    name: str  # the same in every process of a job
    receiver: Receiver
    fixed: dict[str, Any]
    controls: tuple[str, ...]
    slots: tuple[Slot, ...]
    ordered: bool
    #: Whether the receiver holds a NaN or Inf among the values that never left the host.
    nonfinite: bool
    #: As in `Slot`. The controls are mapped together; each of their elements is a lane.
    mapped: tuple[bool, ...] = ()
    #: Whether the lanes may differ in their step or handle.
    stepped: bool = False

    def __repr__(self) -> str:
        return ",".join(slot.tag for slot in self.slots[:3]) + ",..." * (len(self.slots) > 3)

    def split(self, operands: Sequence[Any]) -> tuple[dict[str, Any], list[Sequence[Any]]]:
        """The traced controls by name, and the arrays of each slot."""
        offset = len(self.controls)
        controls = dict(zip(self.controls, operands[:offset], strict=True))
        return controls, group(operands[offset:], self.slots)


def group(arrays: Sequence[Any], slots: Sequence[Slot]) -> list[Sequence[Any]]:
    """Cuts a flat list of arrays into those of each slot."""
    groups, offset = [], 0
    for slot in slots:
        groups.append(arrays[offset : offset + slot.count])
        offset += slot.count
    return groups
