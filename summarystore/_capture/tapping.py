"""`tap`, which does nothing unless a capture is tracing its caller."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

_Tree = TypeVar("_Tree")

Recorder = Callable[[str, Any], Any]
"""Takes a path and a value, and returns what to use in the value's place."""

marker: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("marker", default=None)
"""Set while a capture traces its model."""


def tap(tag: str, x: _Tree) -> _Tree:
    """Marks a value inside a model, with no writer and no step, and returns it.

    When the caller runs under `Writer.capture`, `x` is recorded as `<prefix>/<tag>`. Otherwise
    this compiles to nothing. Use the result in place of `x`, so that its gradient can be recorded.

    Args:
        tag: The value's name.
        x: An array, a wrapper such as `Image`, or a pytree of them.
    """
    if not isinstance(tag, str):
        raise TypeError(f"tap has a tag of type {type(tag).__name__}. Call tap('name', x).")
    if not tag:
        raise ValueError("tap has an empty tag. Call tap('name', x).")
    mark = marker.get()
    return x if mark is None else mark(tag, x)
