"""The mark on values that each host writes its own part of."""

from typing import Any

from summarystore._jax import trees


class Sharded:
    """Makes each host write only the shards of `data` that it holds, with no all-gather.

    The value reads back as one global array, and a part that several devices hold is stored once.

    Args:
        data: An array, a wrapper such as `Image`, or a pytree of them.
        spec: A `PartitionSpec` or `NamedSharding` that says how `data` is cut, or a tree of them
            that is a prefix of `data`. Required inside `shard_map` and `pmap`.
    """

    def __init__(self, data: Any, spec: Any = None) -> None:
        self.data = data
        self.spec = spec

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    def __repr__(self) -> str:
        return f"Sharded({self.data!r}, {self.spec!r})"


trees.register_wrapper(Sharded, ("data",))
