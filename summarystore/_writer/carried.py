"""Takes the JAX arrays out of a write's leaves, and puts them back once they are on the host."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from summarystore import _jax
from summarystore._format import dtypes
from summarystore._jax.site import Piece, Value
from summarystore._kinds import Content
from summarystore._writer.leaves import Leaf, Placement


def bare(array: Any) -> Any:
    while isinstance(array, _jax.Sharded):
        array = array.data
    return array


def is_plain(leaf: Leaf) -> bool:
    """Whether the leaf is numpy through and through."""
    content = leaf.content
    return type(content.data) is np.ndarray and (
        content.ids is None or type(content.ids) is np.ndarray
    )


def holds_nonfinite(leaf: Leaf) -> bool:
    """Looks at the leaf's data only if that is on the host."""
    data = bare(leaf.content.data)
    if data is None or _jax.is_array(data):
        return False
    data = np.asarray(data)
    if dtypes.widened(data.dtype).kind not in "fc":
        return False
    with np.errstate(invalid="ignore"):  # A signalling NaN would warn.
        return not np.isfinite(data).all()


def split(leaves: Sequence[Leaf]) -> "tuple[Rest, list[Value]]":
    """The arrays that JAX has to bring to the host, and everything else."""
    parts = [_split_leaf(leaf) for leaf in leaves]
    owners = [number for number, (_, value) in enumerate(parts) if value]
    on_host = [number for number, (_, value) in enumerate(parts) if not value]
    rests = [rest for rest, _ in parts]
    return Rest(rests, owners, on_host), [value for _, value in parts if value]


def _split_leaf(leaf: Leaf) -> tuple[Leaf, Value | None]:
    content = leaf.content
    data, ids = bare(content.data), bare(content.ids)
    names: Any = content.names
    if ids is None and names is not None:
        # Names by position become names by id, from which a shard can pick its own.
        ids, names = np.arange(len(names)), list(names)
    batch_ndim = data.ndim - (content.item_ndim or 0)
    if ids is not None:
        ids = ids.reshape(() if content.item_ndim is None else data.shape[:batch_ndim])

    value = None
    if arrays := tuple(array for array in (data, ids) if _jax.is_array(array)):
        sharded = isinstance(content.data, _jax.Sharded) and _jax.is_array(data)
        spec = content.data.spec if sharded else None
        split_ndim = 0 if _is_indivisible(content) else batch_ndim
        value = Value(leaf.tag, arrays, split_ndim, sharded, spec, content.reduce)
        if content.reduce:  # Its vector is what will come back.
            content = dataclasses.replace(content, reduce=None, item_ndim=1)
    # What stays is copied, since it is used after the call has returned.
    data, ids = (None if x is None or _jax.is_array(x) else np.array(x) for x in (data, ids))
    rest = dataclasses.replace(content, data=data, ids=ids, names=names)
    return leaf._replace(content=rest), value


def _is_indivisible(content: Content) -> bool:
    """Whether the host needs the whole array at once."""
    return content.item_ndim is None and bool(content.finish or content.reduce)


@dataclasses.dataclass(frozen=True)
class Rest:
    """The leaves of one write without their JAX arrays."""

    leaves: list[Leaf]
    #: For each value, the number of its leaf.
    owners: list[int]
    #: The numbers of the leaves that had no JAX array.
    on_host: list[int]

    @functools.cached_property
    def tags(self) -> list[str]:
        return [leaf.tag for leaf in self.leaves]

    @functools.cached_property
    def has_names(self) -> bool:
        return any(leaf.content.names is not None for leaf in self.leaves)

    def tags_of(self, pieces: Sequence[Piece], *, with_host: bool) -> list[str]:
        """The tags of the leaves that `restore` would give."""
        numbers = [self.owners[piece.position] for piece in pieces] + self.on_host * with_host
        return [self.tags[number] for number in numbers]

    @property
    def host_bytes(self) -> int:
        return sum(
            leaf.content.data.nbytes for leaf in self.leaves if leaf.content.data is not None
        )

    def restore(self, pieces: Sequence[Piece], *, with_host: bool) -> list[Leaf]:
        """Leaves for the pieces, and optionally those that never left, in the order given."""
        found = [
            (self.owners[piece.position], leaf)
            for piece in pieces
            for leaf in _restored(self.leaves[self.owners[piece.position]], piece)
        ]
        if with_host and self.on_host:
            found += [(number, self.leaves[number]) for number in self.on_host]
            found.sort(key=lambda pair: pair[0])
        return [leaf for _, leaf in found]


def _restored(leaf: Leaf, piece: Piece) -> Iterator[Leaf]:
    content, box = leaf.content, piece.box
    data, ids = piece.arrays[0], piece.arrays[1] if len(piece.arrays) > 1 else content.ids
    if content.data is not None:
        # Only the ids were traced, and vmap or pmap may have added axes to them.
        ids = data
        item_shape = content.data.shape[content.data.ndim - (content.item_ndim or 0) :]
        data = np.broadcast_to(content.data, ids.shape + item_shape)
        box = box and box._replace(
            shape=box.shape + item_shape, start=box.start + (0,) * len(item_shape)
        )
    if box is None or _is_indivisible(content):
        yield Leaf(leaf.tag, leaf.kind, dataclasses.replace(content, data=data, ids=ids))
        return

    batch_shape = () if content.item_ndim is None else data.shape[: data.ndim - content.item_ndim]
    if ids is not None:
        ids = _ids_of_shard(ids, batch_shape, box.start)
    for index in _consecutive(batch_shape, box.shape):
        part: Any = (*[slice(i, i + 1) for i in index], ...)
        start = (*[a + b for a, b in zip(box.start, index, strict=False)], *box.start[len(index) :])
        shard = dataclasses.replace(
            content, data=data[part], ids=None if ids is None else ids[part]
        )
        yield Leaf(leaf.tag, leaf.kind, shard, Placement(*box[:-1], start))


def _ids_of_shard(
    ids: np.ndarray, batch_shape: tuple[int, ...], start: Sequence[int]
) -> np.ndarray:
    """Ids that stayed on the host cover the global batch, and lack any axes that vmap added."""
    added = len(batch_shape) - ids.ndim
    index: list[Any] = [
        slice(None) if length == size else slice(first, first + size)
        for length, size, first in zip(ids.shape, batch_shape[added:], start[added:], strict=False)
    ]
    return np.broadcast_to(ids[(*index, ...)], batch_shape)


def _consecutive(batch_shape: tuple[int, ...], shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Indices into a shard's leading axes that each pick items adjacent in the global batch."""
    cut = [axis for axis, size in enumerate(batch_shape) if size != shape[axis]]
    return np.ndindex(*batch_shape[: max(cut, default=0) if math.prod(batch_shape) else 0])
