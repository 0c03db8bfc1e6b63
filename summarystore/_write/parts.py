"""Puts the arrays that came from a device back with the rest of their values."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from summarystore._format.boxes import Shape
from summarystore._format.records import Call
from summarystore._jax.pending import Measured, Piece, Slot
from summarystore._kinds.classify import Value


class Held(NamedTuple):
    """A value whose JAX arrays travel apart from it. It has None in their place."""

    value: Value
    #: Their names, and how many axes the first has before vmap or shard_map add any.
    carried: tuple[str, ...] = ()
    ndim: int = 0


class Part(NamedTuple):
    """A value on the host, or a shard of it, that nobody else will change."""

    value: Value
    #: How many leading axes vmap and shard_map have added, and whether they hold replicas.
    lane_ndim: int = 0
    replicas: bool = False
    #: The shape of the whole main array, and where this shard starts. None: this is all.
    shape: Shape | None = None
    start: Shape = ()


class Written(NamedTuple):
    """What the queue holds of one call."""

    call: Call
    measured: Measured | None
    held: Sequence[Held] = ()
    #: Whether the values that never left the host are stored here.
    with_host: bool = False
    pieces: Sequence[Piece] = ()
    slots: Sequence[Slot] = ()

    def tags(self) -> list[str]:
        """Those that it stores anything for."""
        rows = self.measured.rows if self.measured else ()
        stored = [held.value.tag for held, _ in self.sources()]
        return list(dict.fromkeys(stored + [row.tag for row in rows]))

    def sources(self) -> Iterator[tuple[Held, Piece | None]]:
        """What each part is made from, in the order of the call's values."""
        by_position: dict[int, list[Piece]] = {}
        for piece in self.pieces:
            by_position.setdefault(piece.position, []).append(piece)
        position = 0
        for held in self.held:
            if held.carried:
                yield from ((held, piece) for piece in by_position.get(position, ()))
                position += 1
            elif self.with_host:
                yield held, None

    def part(self, held: Held, piece: Piece | None) -> Part:
        value = held.value
        if piece is None:
            return Part(value)
        slot, first, shape, start = self.slots[piece.position], piece.arrays[0], *piece[2:]
        lane_ndim = first.ndim - held.ndim
        arrays = {**value.arrays, **dict(zip(held.carried, piece.arrays, strict=True))}
        if len(arrays) > len(held.carried):
            lead = first.shape[: lane_ndim + slot.split_ndim]
            for name, array in value.arrays.items():
                if array is not None:
                    arrays[name] = _beside_shard(array, lead, lane_ndim, start or (0,) * len(lead))
            if shape is not None and "" not in held.carried:
                own = arrays[""].shape[len(lead) :]
                shape, start = (*shape[: len(lead)], *own), (*start[: len(lead)], *[0] * len(own))
        replicas = slot.replicas and not any(slot.mapped)
        return Part(Value(*value[:3], arrays, *value[4:]), lane_ndim, replicas, shape, start)


def _beside_shard(array: np.ndarray, lead: Shape, lane_ndim: int, start: Shape) -> np.ndarray:
    """An array that stayed on the host covers the global batch, and lacks the lanes' axes."""
    index: list[Any] = [
        slice(None) if length == size else slice(first, first + size)
        for length, size, first in zip(
            array.shape, lead[lane_ndim:], start[lane_ndim:], strict=False
        )
    ]
    return np.broadcast_to(array[(*index, ...)], lead + array.shape[len(index) :])
