"""Records what happens inside a model that knows nothing of a writer.

`Writer.capture` calls `stand_in`, which checks the user's globs and wraps the model. `tracing`
holds the mechanism that runs a wrapped JAX model, and `linen`, `nnx` and `equinox` each tell it
where that library's submodules are. `torch` needs no tracing, and stands by itself.

This file imports neither jax nor a model library, so that a model may call `tap` at no cost.
"""

import contextvars
import dataclasses
import difflib
import fnmatch
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

__all__ = ["stand_in", "tap"]

_Tree = TypeVar("_Tree")

_MAX_LISTED_PATHS = 200

Recorder = Callable[[str, Any], Any]
"""Takes a path and the value there, and returns what the model should use in the value's place."""

marker: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("marker", default=None)
"""Receives each `tap` while a capture runs its model. Other threads see None."""


def tap(tag: str, x: _Tree) -> _Tree:
    """Mark a value inside a model for `Writer.capture`, with no writer and no step.

    When the caller runs under `Writer.capture`, `x` is recorded as `<prefix>/<tag>`. Otherwise
    this compiles to nothing, so it can stay in the model.

    Args:
        tag: The value's name. The globs `include` and `exclude` of `capture` match it.
        x: An array, a wrapper such as `Image`, or a pytree of them.

    Returns:
        `x`, unchanged. Use the result in place of `x`, so that its gradient can be recorded.

    Raises:
        TypeError: If `tag` is not a str.
        ValueError: If `tag` is empty.

    Example:
        ```python
        def attend(scores):
            return jax.nn.softmax(ss.tap("scores", scores))


        with ss.Writer("runs/tapped") as writer:
            writer.capture(0, attend)(jnp.ones((4, 8)))  # Records "act/scores".
        ```
    """
    if not isinstance(tag, str):
        raise TypeError(f"tap has a tag of type {type(tag).__name__}. Call tap('name', x).")
    if not tag:
        raise ValueError("tap has an empty tag. Call tap('name', x).")
    mark = marker.get()
    return x if mark is None else mark(tag, x)


def stand_in(
    model: object,
    record: Recorder,
    *,
    include: str | Sequence[str] = "*",
    exclude: str | Sequence[str] | None = None,
    grad: bool = False,
) -> Any:
    """Return an object that is used as `model` is, and that records the values inside it.

    Args:
        model: A flax, Equinox or torch module, one of its methods, or any function.
        record: Is called with each chosen path and its value. It carries the writer, the step and
            the options of the write, so nothing in this package needs to know them.
        include: Globs for the paths to record.
        exclude: Globs for the paths to leave out of those.
        grad: Whether to record, as `<path>/grad`, a gradient that the model itself takes. A
            gradient that is taken around the model is `record`'s to handle.

    Raises:
        TypeError: If `model` cannot be called, or a glob is not a str.
        ValueError: If `include` is empty.
    """
    from summarystore._capture import torch

    capture = Capture(
        record=record,
        include=_globs("include", include),
        exclude=_globs("exclude", exclude or ()),
        grad=grad,
    )
    if not capture.include:
        raise ValueError("capture has an empty include. Pass a glob, such as '*'.")
    if torch.is_torch_model(model):
        return torch.CapturedTorchModel(model, capture)

    from summarystore._capture import tracing

    return tracing.CapturedModel(model, capture)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capture:
    """What one call of `stand_in` asked for. The fields are its arguments."""

    record: Recorder
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    grad: bool

    def includes(self, path: str) -> bool:
        """Return whether one path is to be recorded, where the others are not yet known."""
        is_excluded = any(_is_match(path, glob) for glob in self.exclude)
        return not is_excluded and any(_is_match(path, glob) for glob in self.include)

    def choose(self, paths: Sequence[str]) -> set[str]:
        """Return those of the model's paths that are to be recorded.

        Raises:
            ValueError: If a glob matches nothing, or no path is left. A misspelt glob would
                otherwise show only when its data is needed and missing.
        """
        if not paths:
            raise ValueError(
                "capture found no paths: the model called no submodule and no ss.tap. Pass the "
                "flax, Equinox or torch module itself, or mark values inside with ss.tap(tag, x)."
            )
        chosen = _matches("include", self.include, paths) - _matches("exclude", self.exclude, paths)
        if not chosen:
            raise ValueError(
                f"capture's exclude={list(self.exclude)} leaves nothing to record. {_list(paths)}"
            )
        return chosen


def _globs(argument: str, given: Any) -> tuple[str, ...]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    globs = tuple(given) if is_many else (given,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(
            f"capture has {argument}={given!r:.80}. Pass a glob such as '*/mlp', or a list of them."
        )
    return globs


def _is_match(path: str, glob: str) -> bool:
    # A path always matches itself, even one with brackets, which are special in a glob.
    return path == glob or fnmatch.fnmatchcase(path, glob)


def _matches(argument: str, globs: Sequence[str], paths: Sequence[str]) -> set[str]:
    matched = set()
    for glob in globs:
        found = {path for path in paths if _is_match(path, glob)}
        if not found:
            near = difflib.get_close_matches(glob, paths, n=1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise ValueError(f"capture's {argument}={glob!r} matches no path.{hint} {_list(paths)}")
        matched |= found
    return matched


def _list(paths: Sequence[str]) -> str:
    unlisted = len(paths) - _MAX_LISTED_PATHS
    more = f", and {unlisted:,} more" if unlisted > 0 else ""
    return f"The model's paths are: {', '.join(paths[:_MAX_LISTED_PATHS])}{more}."
