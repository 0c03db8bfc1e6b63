"""Matches the names of runs, tags and kinds, and says what there is when nothing matches.

A pattern is a name or a glob, and a name that exists stands only for itself: real tags such as
"x[0]" are also globs, and that one would match "x0". `resolve` applies this rule at once, and
`escape_names` keeps it in patterns that are matched later.
"""

import difflib
import fnmatch
import functools
import glob
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

from summarystore._errors import SummaryStoreError

Patterns = str | Iterable[str] | None
_Given = TypeVar("_Given", tuple[str, ...], tuple[str, ...] | None)


def patterns(argument: str, given: Patterns) -> tuple[str, ...] | None:
    """Return a caller's one name or several as a tuple. `argument` is named in the error."""
    if given is None:
        return None
    found = several(given)
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f"{argument} must be a name, a glob or a list of them; got {given!r:.200}.")
    return found


def several(given: object) -> tuple[Any, ...]:
    """Return an argument that may be one thing or several as a tuple. A range is one thing."""
    is_one = isinstance(given, str | range) or getattr(given, "ndim", None) == 0
    return tuple(given) if isinstance(given, Iterable) and not is_one else (given,)


@functools.lru_cache(maxsize=256)
def matcher(given: tuple[str, ...] | None) -> Callable[[str], bool]:
    """Return a test of whether a name equals one of the patterns or matches it as a glob."""
    if given is None:
        return lambda name: True
    exact, globs = set(given), [pattern for pattern in given if re.search(r"[*?[]", pattern)]
    match = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)").match
    return lambda name: name in exact or match(name) is not None


def resolve(
    given: Sequence[str] | None, known: Sequence[Collection[str]]
) -> tuple[set[str] | None, list[str]]:
    """Return the `known` names that the patterns stand for, and the patterns that match none."""
    if given is None:
        return None, []
    found = {name for name in given if any(name in names for names in known)}
    unknown = []
    if globs := [pattern for pattern in dict.fromkeys(given) if pattern not in found]:
        existing = set[str]().union(*known)
        for pattern in globs:
            found.update(matching := list(filter(matcher((pattern,)), existing)))
            if not matching:
                unknown.append(pattern)
    return found, unknown


def escape_names(given: _Given, names: Collection[str]) -> _Given:
    """Return the patterns, with each that is one of `names` as a glob that matches only itself."""
    if given is None:
        return None
    return tuple(glob.escape(pattern) if pattern in names else pattern for pattern in given)


def require_matches(noun: str, given: Sequence[str] | None, names: Iterable[str]) -> set[str]:
    """Return the names that the patterns stand for. Raises SummaryStoreError if one has none."""
    existing = set(names)
    found, unknown = resolve(given, [existing])
    if unknown:
        raise SummaryStoreError(
            f"No {noun} matches {unknown[0]!r}. {what_exists(noun, unknown[0], existing)}"
        )
    return existing if found is None else found


def what_exists(noun: str, pattern: str, existing: Collection[str]) -> str:
    """Say which runs, tags or the like there are, and which of them `pattern` may have meant."""
    if not existing:
        return f"There are no {noun}s to choose from."
    guess = nearest(pattern, existing)
    hint = f"Did you mean {guess!r}? " if guess else ""
    return f"{hint}The {noun}s are {listed(sorted(existing), at_most=20)}."


def nearest(name: str, existing: Collection[str], cutoff: float = 0.6) -> str | None:
    """Return the glob of the names below `name`, or else the name that most resembles it."""
    if any(each.startswith(f"{name}/") for each in existing):
        return f"{name}/*"
    return next(iter(difflib.get_close_matches(name, existing, 1, cutoff)), None)


def listed(
    names: Iterable[object], spell: Callable[[object], str] = repr, *, at_most: int = 8
) -> str:
    """Return the first few of some names, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - at_most:,} more" if names[at_most:] else ""
    return (", ".join(map(spell, names[:at_most])) or "none") + more
