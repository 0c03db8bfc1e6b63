"""Which of a model's marks to record."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Self

_MAX_LISTED = 200


@dataclasses.dataclass(frozen=True)
class Choice:
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    grad: bool

    @classmethod
    def of(
        cls, include: str | Sequence[str], exclude: str | Sequence[str] | None, grad: bool
    ) -> Self:
        choice = cls(_checked("include", include), _checked("exclude", exclude or ()), grad)
        if not choice.include:
            raise ValueError("capture has an empty include. Pass a glob, such as '*'.")
        return choice

    def paths(self, paths: Collection[str]) -> set[str]:
        """Raises `ValueError` if a glob matches nothing, or nothing is left."""
        if not paths:
            raise ValueError(
                "capture found no paths: the model called no submodule and no ss.tap. Pass the "
                "flax or Equinox module itself, or mark values inside with ss.tap(tag, x)."
            )
        chosen = _matches("include", self.include, paths) - _matches("exclude", self.exclude, paths)
        if not chosen:
            raise ValueError(
                f"capture's exclude={list(self.exclude)} leaves nothing to record. {_list(paths)}"
            )
        return chosen


def _checked(argument: str, globs: Any) -> tuple[str, ...]:
    is_many = isinstance(globs, Iterable) and not isinstance(globs, str)
    found = tuple(globs) if is_many else (globs,)
    if not all(isinstance(glob, str) for glob in found):
        raise TypeError(
            f"capture has {argument}={globs!r:.80}. Pass a glob such as '*/mlp', or a list of them."
        )
    return found


def _matches(argument: str, globs: Sequence[str], paths: Collection[str]) -> set[str]:
    matched = set()
    for glob in globs:
        found = {path for path in paths if path == glob or fnmatch.fnmatchcase(path, glob)}
        if not found:
            near = difflib.get_close_matches(glob, list(paths), n=1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise ValueError(f"capture's {argument}={glob!r} matches no path.{hint} {_list(paths)}")
        matched |= found
    return matched


def _list(paths: Collection[str]) -> str:
    more = f", and {len(paths) - _MAX_LISTED:,} more" if len(paths) > _MAX_LISTED else ""
    return f"The model's paths are: {', '.join(list(paths)[:_MAX_LISTED])}{more}."
