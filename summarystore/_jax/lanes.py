"""Sorts the lanes of a write under vmap, shard_map or pmap into summaries. Host only.

A lane is one element of the mapped controls on one device. Lanes that are due, and share a step,
are stacked into one summary.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from summarystore._jax.site import Site, Slot


class Stack(NamedTuple):
    """Arrays whose first axis is rows `start` onwards of a stack of `length`."""

    arrays: Sequence[np.ndarray]
    start: int
    length: int | None  # None: they are the whole summary


class Lanes:
    """The controls of one execution, as a row for each device and a column for each lane.

    `step` and `due` have a row for every device if `shared`, and are otherwise alike on all.
    """

    def __init__(self, site: Site, signals: Mapping[str, Any], devices: int, shared: bool) -> None:
        self._site = site
        self._stacked = "device" in signals
        self.device = int(signals.get("device", 0))
        self.shape = np.shape(signals.get("due", True))[shared:]
        table = (devices, math.prod(self.shape))

        def spread(value: Any) -> np.ndarray:
            return np.broadcast_to(value, (devices, *self.shape)).reshape(table)

        self.steps = spread(signals["step"] if "step" in signals else site.fixed["step"])
        self.due = spread(signals.get("due", True))
        self._handles = spread(signals.get("handle", -1))

    def summaries(self) -> Iterator[tuple[int | None, int, np.ndarray]]:
        """Each handle and step that a due lane has, with the mask of all lanes that have them."""
        keys = zip(self._handles[self.due].tolist(), self.steps[self.due].tolist(), strict=True)
        for handle, step in dict.fromkeys(keys):
            mask = (self._handles == handle) & (self.steps == step)
            yield None if handle == -1 else handle, step, mask

    def stack(self, slot: Slot, arrays: Sequence[np.ndarray], chosen: np.ndarray) -> Stack:
        """This device's share of a bare value, given the lanes of one summary."""
        rows = np.asarray(chosen.any(axis=1))
        mine = chosen[self.device]
        if self._follows_controls(slot) and (chosen[rows] != mine).any():
            # The devices have different lanes, so they make one flat stack and not a grid.
            taken = [self._flat(slot, array)[mine] for array in arrays]
            return Stack(taken, int(chosen[: self.device].sum()), int(chosen.sum()))
        arrays = self.select(slot, arrays, mine)
        if not self._stacked or 1 < len(rows) == len(np.unique(self.steps[:, 0])):
            return Stack(arrays, 0, None)
        return Stack([a[None] for a in arrays], int(rows[: self.device].sum()), int(rows.sum()))

    def select(
        self, slot: Slot, arrays: Sequence[np.ndarray], chosen: np.ndarray
    ) -> Sequence[np.ndarray]:
        """The chosen lanes of this device. Lanes that each have their own step are not stacked."""
        if not self._follows_controls(slot):
            return arrays
        keys = zip(self._handles[0].tolist(), self.steps[self.device].tolist(), strict=True)
        if self._site.stepped and chosen.sum() == 1 and len(set(keys)) == len(chosen):
            return [self._flat(slot, array)[int(chosen.argmax()), ...] for array in arrays]
        return arrays if chosen.all() else [self._flat(slot, array)[chosen] for array in arrays]

    def _follows_controls(self, slot: Slot) -> bool:
        return any(a and b for a, b in zip(slot.mapped, self._site.mapped, strict=True))

    def _flat(self, slot: Slot, array: np.ndarray) -> np.ndarray:
        """`array` with the axes of the controls as one first axis."""
        levels = [(a, b) for a, b in zip(slot.mapped, self._site.mapped, strict=True) if a or b]
        array = np.expand_dims(array, [axis for axis, (has, _) in enumerate(levels) if not has])
        controlled = [axis for axis, (_, control) in enumerate(levels) if control]
        array = np.moveaxis(array, controlled, range(len(controlled)))
        rest = array.shape[len(controlled) :]
        return np.broadcast_to(array, (*self.shape, *rest)).reshape(math.prod(self.shape), *rest)
