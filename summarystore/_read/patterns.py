"""Matches the names of runs, tags and kinds, and says what there is when nothing matches.

A pattern is a name or a glob. The reader and all the commands match and report through this file.
"""

import difflib
import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from summarystore._errors import SummaryStoreError

Patterns = str | Iterable[str] | None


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


def matches(name: str, pattern: str) -> bool:
    """Return whether a name equals the pattern or matches it as a glob."""
    return matcher((pattern,))(name)


def resolve(
    given: Sequence[str] | None, known: Sequence[Collection[str]]
) -> tuple[set[str] | None, list[str]]:
    """Return the names that the patterns stand for, and the patterns that match nothing.

    A name that exists stands only for itself, since a real one such as "x[0]" is also a glob.
    """
    if given is None:
        return None, []
    found = {name for name in given if any(name in names for names in known)}
    unknown = []
    if globs := sorted(set(given) - found):
        existing = set[str]().union(*known)
        for glob in globs:
            found.update(matching := list(filter(matcher((glob,)), existing)))
            if not matching:
                unknown.append(glob)
    return found, unknown


def require_matches(noun: str, given: Iterable[str] | None, names: Iterable[str]) -> None:
    """Raise SummaryStoreError, saying what exists, if a pattern matches none of `names`."""
    existing = set(names)
    for pattern in given or ():
        if not any(map(matcher((pattern,)), existing)):
            raise SummaryStoreError(
                f"No {noun} matches {pattern!r}. {what_exists(noun, pattern, existing)}"
            )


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
