"""The functions that compiled code calls. They run on JAX's threads, call no jax, never raise."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._jax import order
from summarystore._jax.lanes import Lanes
from summarystore._jax.site import Box, Piece, Site, Tile, group

Signals = Mapping[str, np.ndarray]
"""The small arrays that go with every call: those of `step`, `due`, `handle`, `device` in use."""

#: Two uint64, a write's order and occurrence, in a type that survives with x64 off.
NO_TICKET = np.zeros(4, np.uint32)


@dataclasses.dataclass(frozen=True)
class Arrival:
    """The host's side of one compiled write."""

    site: Site
    #: How many devices each run the write: more than one only inside shard_map or pmap.
    devices: int
    #: Whether the signals `step` and `due` have a row for each of those devices.
    shared: bool
    job: str
    site_id: str

    def guarded(
        self, method: Callable[..., Any], names: Sequence[str], failed: Any = None
    ) -> Callable[..., Any]:
        """`method` as a function of the named signals and then arrays, flat."""

        def run(*operands: np.ndarray) -> Any:
            signals = dict(zip(names, operands, strict=False))
            try:
                return method(signals, operands[len(names) :])
            except BaseException as error:  # It would fail the step, and lose donated arrays.
                self.site.receiver.fail(_handle(signals), error)
                return failed

        return run

    def ask(self, signals: Signals, _: Sequence[np.ndarray]) -> np.ndarray:
        """Which lanes belong to a step that is to be kept, given those that hold NaN or Inf."""
        lanes = self._lanes(signals)
        granted = np.zeros(lanes.due.shape, np.uint32)
        for handle, step, mask in lanes.summaries():
            if self.site.receiver.admit(handle, step, lanes.device == 0):
                granted[mask] = 1
        return granted.reshape(signals["due"].shape)

    def bare(
        self, positions: Sequence[int], signals: Signals, arrays: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Takes the values that are not sharded. Its ticket ties the shards to them."""
        site, receiver = self.site, self.site.receiver
        groups = group(arrays, [site.slots[position] for position in positions])
        values = list(zip(positions, groups, strict=True))
        if "due" not in signals and "device" not in signals:
            # One lane on one device, as nearly always: worth sparing the tables.
            step = int(signals["step"]) if "step" in signals else site.fixed["step"]
            number, occurrence = self._numbers(0, step, step)
            pieces = [Piece(position, value, None) for position, value in values]
            receiver.deliver(_handle(signals), step, number, pieces, True)
            return _ticket(number, occurrence)

        lanes = self._lanes(signals)
        steps = lanes.steps[lanes.due]
        number, occurrence = self._numbers(lanes.device, int(steps.min()), int(steps.max()))
        for handle, step, mask in lanes.summaries():
            chosen = mask & lanes.due
            if not chosen[lanes.device].any():
                continue
            pieces = []
            for position, value in values:
                value, start, length = lanes.stack(site.slots[position], value, chosen)
                box = None
                if length is not None:
                    rest = value[0].shape[1:]
                    box = self._box(occurrence, value, (length, *rest), (start, *[0] * len(rest)))
                pieces.append(Piece(position, value, box))
            receiver.deliver(handle, step, number, pieces, not chosen[: lanes.device].any())
        return _ticket(number, occurrence)

    def shards(
        self,
        tiles: Mapping[int, Sequence[Tile | None]],
        shapes: Mapping[int, tuple[int, ...]],
        signals: Signals,
        operands: Sequence[np.ndarray],
    ) -> None:
        """Takes one device's shards of the values at the positions in `tiles`.

        The operands are the ticket, the device's number and the arrays. `shapes` has the global
        shape of each value that the compiler cut, and so may have padded.
        """
        number, occurrence = np.ascontiguousarray(operands[0]).view(np.uint64).tolist()
        slots = [self.site.slots[position] for position in tiles]
        lanes = self._lanes(signals)
        for handle, step, mask in lanes.summaries():
            # A global array is written whole if any device wants it.
            chosen = (mask & lanes.due).any(axis=0) & mask[lanes.device]
            pieces = []
            for position, slot, value in zip(tiles, slots, group(operands[2:], slots), strict=True):
                tile = tiles[position][operands[1].item()]
                if tile is None or not chosen.any():
                    continue
                selected = lanes.select(slot, value, chosen)
                if selected is not value:
                    tile = _with_whole_lanes(tile, sum(slot.mapped), selected[0].ndim)
                selected, shape, start = _placed(slot.tag, selected, tile, shapes.get(position))
                if selected[0].size or not any(tile.number):
                    box = self._box(occurrence, selected, shape, start)
                    pieces.append(Piece(position, selected, box))
            if pieces:
                self.site.receiver.deliver(handle, step, number, pieces, False)

    def _lanes(self, signals: Signals) -> Lanes:
        return Lanes(self.site, signals, self.devices, self.shared)

    def _numbers(self, device: int, first_step: int, last_step: int) -> tuple[int, int]:
        # Devices run at their own pace, so the order that counts is the first device's.
        number = order.next_dispatch() if device else order.arrive(first_step, self.site.ordered)
        if not self.job:
            return number, 0
        return number, order.occurrence((self.site_id, device), first_step, last_step)

    def _box(
        self,
        occurrence: int,
        arrays: Sequence[np.ndarray],
        shape: tuple[int, ...],
        start: tuple[int, ...],
    ) -> Box | None:
        if arrays[0].shape == shape and arrays[0].size:
            return None
        return Box(self.job, self.site_id, occurrence, shape, start)


def _handle(signals: Signals) -> int | None:
    return int(signals["handle"].flat[0]) if "handle" in signals else None


def _ticket(number: int, occurrence: int) -> np.ndarray:
    return np.array([number, occurrence], np.uint64).view(np.uint32)


def _with_whole_lanes(tile: Tile, lanes: int, ndim: int) -> Tile:
    added = ndim - len(tile.number) + lanes
    return Tile((0,) * added + tile.number[lanes:], (1,) * added + tile.out_of[lanes:])


def _placed(
    tag: str, arrays: Sequence[np.ndarray], tile: Tile, shape: tuple[int, ...] | None
) -> tuple[Sequence[np.ndarray], tuple[int, ...], tuple[int, ...]]:
    """A shard without its padding, the global shape, and the shard's first corner."""
    local = arrays[0].shape
    start = tuple(size * number for size, number in zip(local, tile.number, strict=True))
    if shape is None:
        return arrays, tuple(a * b for a, b in zip(local, tile.out_of, strict=True)), start
    if local != tuple(-(-a // b) for a, b in zip(shape, tile.out_of, strict=True)):
        raise RuntimeError(
            f"A shard of {tag!r} has shape {local}, though the compiler said that it cuts {shape} "
            f"into {tile.out_of}. Pass Sharded a spec."
        )
    inside: list[Any] = [
        slice(max(0, size - first)) for size, first in zip(shape, start, strict=True)
    ]
    return [arrays[0][(*inside, ...)]], shape, start
