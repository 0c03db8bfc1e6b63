"""Cheap questions about values, which never import jax."""

import sys
from collections.abc import Callable
from typing import Any

from summarystore._jax.loading import when_loaded

_top_trace: Callable[[tuple[()]], Any] | None = None
_eager_trace: Any = None
_array_types: tuple[type, ...] = ()
_tracer_types: tuple[type, ...] = ()


def _look_into_jax() -> None:
    global _top_trace, _eager_trace, _array_types, _tracer_types
    import jax.core
    import jax.extend.core

    find = getattr(jax.extend.core, "find_top_trace", None) or jax.core.find_top_trace
    with jax.core.eval_context():
        _eager_trace = find(())
    _top_trace, _array_types, _tracer_types = find, (jax.Array,), (jax.core.Tracer,)


when_loaded(_look_into_jax)


def tracing() -> bool:
    """Whether this thread is inside a JAX transformation."""
    return _top_trace is not None and _top_trace(()) is not _eager_trace


def is_array(value: Any) -> bool:
    """Whether `value` is a tracer or lives on a device."""
    return isinstance(value, _array_types)


def is_tracer(value: Any) -> bool:
    return isinstance(value, _tracer_types)


def key_data(value: Any) -> tuple[Any, str] | None:
    """The bits of typed PRNG keys and the name of their generator. None for anything else."""
    if not is_array(value):
        return None
    jax = sys.modules["jax"]
    if not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return None
    return jax.random.key_data(value), str(jax.random.key_impl(value))


def barrier() -> None:
    """Waits until the compiled writes that have been dispatched have reached the host."""
    # Only tracing a write imports that module, and without one there is nothing to wait for.
    wait = getattr(sys.modules.get("summarystore._jax.callback"), "wait", None)
    if wait is not None:
        wait()
