"""Shrinks arrays on the device, so that little crosses to the host. This imports jax.

A reduction with several results fuses with what feeds it, and follows any sharding. On a CPU, XLA
stores the whole input of an ordinary one, and a scatter takes several times as long.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

# TEMPORARY: use _kinds.histogram

_PER_PASS = 32


def count_at_least(values: Any, thresholds: Any, axes: Sequence[int]) -> Any:
    """For each threshold, how many `values` along `axes` reach it, as uint32."""

    def one_pass(group: Any) -> Any:
        reached = tuple((values >= group[i]).astype(np.uint32) for i in range(len(group)))
        zeros = (np.uint32(0),) * len(group)
        return jnp.stack(lax.reduce(reached, zeros, _add, tuple(axes)))

    count = len(thresholds)
    if count <= _PER_PASS:
        return one_pass(thresholds)
    groups = jnp.pad(thresholds, (0, -count % _PER_PASS)).reshape(-1, _PER_PASS)
    counts = lax.map(one_pass, groups)
    return counts.reshape(len(groups) * _PER_PASS, *counts.shape[2:])[:count]


def _add(these: Sequence[Any], those: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(a + b for a, b in zip(these, those, strict=True))


def bounds(lows: Any, highs: Any) -> tuple[Any, Any]:
    """The least of the integers `lows` and the greatest of `highs`, as vectors of one element."""
    limits, number = np.iinfo(lows.dtype), lows.dtype.type
    low, high = lax.reduce(
        (lows, highs),
        (number(limits.max), number(limits.min)),
        lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])),
        tuple(range(lows.ndim)),
    )
    return low[None], high[None]


def first_marked(marked: Any) -> list[Any]:
    """The coordinates of the first marked element, if any. A flat index could pass 32 bits."""
    coordinates: list[Any] = []
    for axis, length in enumerate(marked.shape):
        places = jnp.arange(length, dtype=np.int32).reshape(-1, *[1] * (marked.ndim - 1 - axis))
        candidates = jnp.where(marked, places, length)
        coordinates.append(bounds(candidates, candidates)[0])
        marked = marked & (places == coordinates[-1])
    return coordinates
