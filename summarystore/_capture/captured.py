"""The stand-in for a model."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax

from summarystore._capture import replay
from summarystore._capture.choice import Choice
from summarystore._capture.tapping import Recorder

# Each library that has a `Module`, and our module for it.
_LIBRARIES = {"flax.linen": "linen", "flax.nnx": "nnx", "equinox": "equinox"}


@jax.tree_util.register_pytree_node_class
class Captured:
    """Calls the model and its methods with their marks recorded. Other attributes are its own."""

    def __init__(self, model: Any, record: Recorder, choice: Choice) -> None:
        self._method = "__call__"
        if _library_of(getattr(model, "__self__", None)):  # Such as a TrainState's `apply_fn`.
            model, self._method = model.__self__, model.__name__
        if not (_library_of(model) or callable(model)):
            raise TypeError(
                f"capture has a model of type {type(model).__name__}. Pass a flax or Equinox "
                "module, or a function; its parameters go where they went before."
            )
        self._model, self._record, self._choice = model, record, choice

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._method, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found, library = getattr(self._model, name), _library_of(self._model)
        is_method = getattr(found, "__self__", None) is self._model
        if library and is_method and library.runs_model(name):
            return functools.partial(self._run, name)
        if library and is_method and name == "bind":
            return lambda *args, **kwargs: Captured(
                found(*args, **kwargs), self._record, self._choice
            )
        return found

    def __repr__(self) -> str:
        return f"<captured {getattr(self._model, '__name__', type(self._model).__name__)}>"

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        library, stacked = _library_of(self._model), False

        def call(arguments: Any) -> Any:
            model, args, kwargs = arguments
            if not library:
                return model(*args, **kwargs)
            invoke = operator.methodcaller(method, *args, **kwargs)
            return library.call_marked(model, invoke, stacked=stacked)

        def run(function: Callable[[], Any]) -> Any:
            nonlocal stacked
            try:
                evaluate = replay.trace(function)
            except ValueError:
                # `jax.tree.map` refuses to stack layers whose types differ, as marked ones do.
                if not library:
                    raise
                stacked = True
            if stacked:  # Outside the handler, so that an error of the model's own shows once.
                evaluate = replay.trace(function)
            return evaluate(self._record, self._choice)

        arguments = self._model, args, kwargs
        if "flax.nnx" in sys.modules:  # Any function may take its objects as arguments.
            return _ours("nnx").with_state(run, call, arguments)
        return run(lambda: call(arguments))

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self._model,), (self._method, self._record, self._choice)

    @classmethod
    def tree_unflatten(cls, static: Any, children: tuple[Any]) -> "Captured":
        captured = object.__new__(cls)
        (captured._model,), (captured._method, captured._record, captured._choice) = (
            children,
            static,
        )
        return captured


def _library_of(model: Any) -> Any:
    """Our module for the library whose `Module` this is, if any. It imports none of them."""
    for library, name in _LIBRARIES.items():
        if isinstance(model, getattr(sys.modules.get(library), "Module", ())):
            return _ours(name)
    return None


def _ours(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")
