"""Marks the submodules of a flax linen model, by way of its method interceptors."""

import contextvars
from collections.abc import Callable
from typing import Any

from flax import linen

from summarystore._capture import marks

_innermost: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("path", default=())


def runs_model(name: str) -> bool:
    return name == "apply" or not hasattr(linen.Module, name)


def call_marked(model: Any, call: Callable[[Any], Any], *, stacked: bool) -> Any:
    with linen.intercept_methods(_intercept):
        return call(model)


def _intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    path = module.path if context.method_name == "__call__" and module.scope else ()
    # The same path comes again with `super().__call__`, and is recorded once.
    if path in ((), _innermost.get()):
        return method(*args, **kwargs)
    token = _innermost.set(path)
    try:
        output = method(*args, **kwargs)
    finally:
        _innermost.reset(token)
    return marks.mark_output("/".join(path), output)
