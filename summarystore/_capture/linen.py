"""Marks the submodules of a flax linen model for `tracing`.

linen can intercept every method of every module, and a module knows its own path, so the model is
used as it is.
"""

import contextvars
from collections.abc import Callable
from typing import Any

from flax import linen

from summarystore._capture import tracing

_running: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("path", default=())
"""The path of the innermost submodule whose `__call__` is running."""


def runs_model(name: str) -> bool:
    """Say whether a method computes: `apply` and the user's own do, `init` and the like don't."""
    return name == "apply" or not hasattr(linen.Module, name)


def call_marked(model: linen.Module, call: Callable[[Any], Any], *, stacked: bool) -> Any:
    """Return `call(model)`, with each submodule's output marked.

    `stacked` makes no difference, since no module changes its type here.
    """
    with linen.intercept_methods(_intercept):
        return call(model)


def _intercept(
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: linen.module.InterceptorContext,
) -> Any:
    module = context.module
    path = module.path if context.method_name == "__call__" and module.scope else ()
    # The empty path is also the model's own, whose result is not recorded. The running path comes
    # a second time when a module calls `super().__call__`, and only the outer call is recorded.
    if path in ((), _running.get()):
        return method(*args, **kwargs)
    token = _running.set(path)
    try:
        output = method(*args, **kwargs)
    finally:
        _running.reset(token)
    return tracing.mark_output("/".join(path), output)
