"""What the package asks about JAX's arrays and pytrees, without being the first to import jax.

Importing jax takes about a second, and a reader or a numpy program has no use for it. A process
that has not imported jax holds no JAX array either, so every question here has an answer without
it. The kinds and the writer use this module. Everything that needs jax itself is in `_jax`.
"""

import functools
import importlib.abc
import importlib.machinery
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from summarystore._errors import warn


def is_array(value: object) -> bool:
    """Return whether `value` is a tracer or lives on a device."""
    jax = sys.modules.get("jax")
    # While another thread is still importing jax, the module lacks its classes.
    return jax is not None and isinstance(value, getattr(jax, "Array", ()))


def is_tracer(value: object) -> bool:
    """Return whether `value` stands for an array inside a JAX transformation."""
    return is_array(value) and isinstance(value, sys.modules["jax"].core.Tracer)


def tracing() -> bool:
    """Return whether this thread is inside a JAX transformation."""
    if not sys.modules.get("jax"):
        return False
    find_trace, eager_trace = _trace_finder()
    return find_trace(()) is not eager_trace


@functools.cache
def _trace_finder() -> tuple[Callable[[tuple[()]], object], object]:
    """Return the function that finds the current trace, and what it finds in eager code."""
    import jax.core
    import jax.extend.core

    find_trace = getattr(jax.extend.core, "find_top_trace", None) or jax.core.find_top_trace
    with jax.core.eval_context():
        return find_trace, find_trace(())


def key_data(value: Any) -> tuple[Any, str] | None:
    """Return the bits of typed PRNG keys and their generator's name, or None for other values."""
    if not is_array(value):
        return None
    jax = sys.modules["jax"]
    if not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return None
    return jax.random.key_data(value), str(jax.random.key_impl(value))


def as_keys(bits: Any, generator: str) -> Any:
    """Undo `key_data`. This imports jax, since only it can hold a typed key."""
    import jax

    return jax.random.wrap_key_data(bits, impl=generator)


def placed_like(value: Any, like: Any) -> Any:
    """Return an array on the devices of `like`, if that is a JAX array and no bit would change."""
    if not (is_array(like) and hasattr(value, "dtype")) or is_tracer(like):
        return value
    jax = sys.modules["jax"]
    if not is_array(value) and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        return value
    return jax.device_put(value, like.sharding if like.committed else None)


def is_distributed() -> bool:
    """Return whether this process is one of several. Asking starts no backend."""
    return bool(sys.modules.get("jax")) and sys.modules["jax"].distributed.is_initialized()


def is_traced_among_hosts() -> bool:
    """Return whether this thread is tracing a program, in a job of several processes."""
    return tracing() and sys.modules["jax"].process_count() > 1


def for_this_host_alone(tag: str, node: Any) -> Any:
    """Return a pytree with this host's copy in place of each array that several hosts hold.

    Work on such an array is a program that every host must launch, and another host may be the one
    to store it. A copy needs no other host.

    Raises:
        ValueError: An array is sharded over the hosts, so this one has only a part of it.
    """
    jax = sys.modules.get("jax")
    if jax is None or type(node) is float or is_tracer(node):
        return node
    if is_array(node):
        if node.is_fully_addressable:
            return node
        if node.is_fully_replicated:
            return node.addressable_data(0)
        raise ValueError(
            f"{tag!r} is sharded over several hosts, and this writer acts for one host alone. "
            "Write it with a summarystore.Writer on every host, or first gather it on every host "
            "with jax.experimental.multihost_utils.process_allgather."
        )
    if isinstance(node, Mapping):  # JAX would sort the keys, which may be of several types.
        own = {key: for_this_host_alone(f"{tag}/{key}", child) for key, child in node.items()}
        return node if all(own[key] is node[key] for key in own) else own
    found, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    copies = [child if child is node else for_this_host_alone(tag, child) for child in found]
    return node if all(map(operator.is_, found, copies)) else structure.unflatten(copies)


def guards_transfers() -> bool:
    """Return whether `jax.transfer_guard` forbids passing a numpy value to a jitted function."""
    return "disallow" in (sys.modules["jax"].config.jax_transfer_guard_host_to_device or "")


def children(node: object) -> list[tuple[Any, Any]] | None:
    """Return the keys and children of a registered pytree node, or None for a leaf.

    The key is None for the only child of a mere box, such as a flax variable.
    """
    jax = sys.modules.get("jax")
    if jax is None or isinstance(node, jax.Array):
        return None
    flat, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    if len(flat) == 1 and not flat[0][0]:
        return None
    found = [(_key(path[0]), child) for path, child in flat]
    is_flax = any(base.__module__.startswith("flax.") for base in type(node).__mro__)
    if is_flax and len(found) == 1 and found[0][0] in ("value", "raw_value"):
        return [(None, found[0][1])]
    return found


def with_children(node: object, new: Sequence[Any]) -> Any:
    """Return a copy of a registered pytree node, with other children in the order of `children`."""
    structure = sys.modules["jax"].tree.structure(node, is_leaf=lambda child: child is not node)
    return structure.unflatten(new)


def _key(entry: object) -> object:
    for field in ("name", "key", "idx"):
        if hasattr(entry, field):
            return getattr(entry, field)
    return str(entry)


_unregistered: list[tuple[type, Callable[..., Any], Callable[..., Any]]] = []


def register(
    cls: type,
    flatten: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Sequence[Any]], Any],
) -> None:
    """Make `cls` a pytree node. Whatever makes an instance of it must call `register_now`."""
    _unregistered.append((cls, flatten, unflatten))
    if sys.modules.get("jax"):
        register_now()


def register_now() -> None:
    """Register the classes that were defined before jax was imported, or have its import do so."""
    if _unregistered and not sys.modules.get("jax"):
        if not any(isinstance(finder, _RegisterAfterImport) for finder in sys.meta_path):
            sys.meta_path.insert(0, _RegisterAfterImport())
        return
    while _unregistered:
        import jax.tree_util

        cls, flatten, unflatten = _unregistered.pop()
        jax.tree_util.register_pytree_node(cls, flatten, unflatten)


class _RegisterAfterImport(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that calls `register_now` at the end of `import jax`.

    A writer or a wrapper that was made before jax was imported must be a pytree by the time that
    it is passed to a jitted function, and no code of ours runs in between. Only a process that has
    made one without jax gets this hook, which takes itself away again.
    """

    _loader: Any = None

    def find_spec(self, name: str, *more: Any) -> importlib.machinery.ModuleSpec | None:
        if name != "jax":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, *more) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    self._loader, spec.loader = spec.loader, self
                return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # A new list, because another thread may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        try:
            register_now()
        except Exception as error:  # It must not fail the import.
            warn(f"Writers can't be arguments of jitted functions with this jax: {error!r}")


def register_wrapper(cls: type, arrays: Sequence[str]) -> None:
    """Make `cls` a pytree node whose children are the named attributes. The rest is static."""

    def flatten(wrapper: object) -> tuple[list[Any], _StaticFields]:
        rest = {name: value for name, value in vars(wrapper).items() if name not in arrays}
        return [getattr(wrapper, name) for name in arrays], _StaticFields(rest)

    def unflatten(static: _StaticFields, values: Sequence[Any]) -> object:
        wrapper: object = object.__new__(cls)
        vars(wrapper).update(static.fields, **dict(zip(arrays, values, strict=True)))
        return wrapper

    register(cls, flatten, unflatten)


class _StaticFields:
    """Attributes as part of a jit cache key. A million names cost nothing while they are reused."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields

    def __hash__(self) -> int:
        return hash(tuple(self.fields))

    def __eq__(self, other: object) -> bool:
        try:
            # Dicts compare their values by identity first.
            return isinstance(other, _StaticFields) and self.fields == other.fields
        except ValueError:  # These are arrays of names, and not the same array.
            return False

    def __repr__(self) -> str:
        return f"<{', '.join(self.fields)}>"


class Sharded:
    """Make each host write only the shards of `data` that it holds, with no all-gather.

    The value reads back as one global array, and a part that several devices hold is stored once.
    Eagerly and under `summarystore.jit`, each host writes its own shards anyway. So you need this
    wrapper under plain `jax.jit`, and inside `shard_map` and `pmap`, where a bare value is stacked
    by device instead.

    Args:
        data: An array, a wrapper such as `Image`, or a pytree of them.
        spec: A `PartitionSpec` or `NamedSharding` that says how `data` is cut, or a tree of them
            that is a prefix of `data`. It is required inside `shard_map` and `pmap`, where it is
            what you would give in `out_specs`.

    Example:
        ```python
        def body(shard):  # Runs under jax.shard_map.
            writer.write(step, {"acts": ss.Sharded(shard, P("data"))})
        ```
    """

    def __init__(self, data: Any, spec: Any = None) -> None:
        register_now()
        self.data = data
        self.spec = spec

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `data`."""
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        """The number of axes of `data`."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The dtype of `data`."""
        return self.data.dtype

    def __repr__(self) -> str:
        return f"Sharded({self.data!r}, {self.spec!r})"


register_wrapper(Sharded, ("data",))


def without_marks(tree: Any) -> Any:
    """Return `tree` with each `Sharded` replaced by what it holds, or itself if it has none."""
    jax = sys.modules.get("jax")
    if isinstance(tree, Sharded):
        return without_marks(tree.data)
    if jax is None:
        return tree
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Sharded))
    if not any(isinstance(leaf, Sharded) for leaf in leaves):
        return tree
    return structure.unflatten([without_marks(leaf) for leaf in leaves])
