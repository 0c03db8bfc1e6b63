"""Marks the submodules of a flax linen model for `tracing`.

linen can intercept every method of every module, and a module knows its own path, so the model is
used as it is.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from flax import linen

from summarystore._capture import tracing

_running: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("path", default=())
"""The path of the innermost submodule whose `__call__` is running."""

_prefix: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("prefix", default=())
"""What sets apart the paths of another model that the captured one applies, such as a teacher."""


def runs_model(name: str) -> bool:
    """Say whether a method computes: `apply` and the user's own do, `init` and the like don't."""
    return name == "apply" or not hasattr(linen.Module, name)


def call_marked(model: linen.Module, call: Callable[[Any], Any], *, stacked: bool) -> Any:
    """Return `call(model)`, with each submodule's output marked.

    `stacked` makes no difference, since no module changes its type here.
    """
    with linen.intercept_methods(functools.partial(_intercept, type(model))):
        return call(model)


def _intercept(
    model_class: type,
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: linen.module.InterceptorContext,
) -> Any:
    module = context.module
    if module.scope and not module.path and _is_another_model(module, model_class):
        # Its paths start afresh, and could be the same as the captured model's.
        name = type(module).__name__
        if _prefix.get()[-1:] != (name,):
            token = _prefix.set((*_running.get(), name))
            try:
                return method(*args, **kwargs)
            finally:
                _prefix.reset(token)
    is_call = context.method_name == "__call__" and module.scope and module.path
    path = (*_prefix.get(), *module.path) if is_call else ()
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


def _is_another_model(root: linen.Module, model_class: type) -> bool:
    """Return whether a module without a path is not the model, as is or as a lifted class."""
    is_related = isinstance(root, model_class) or issubclass(model_class, type(root))
    return not (is_related or isinstance(root.parent, linen.Module))
