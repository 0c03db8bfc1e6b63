"""Finds runs and tags by name, and says what there is when one is not."""

import difflib
import fnmatch
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping

from summarystore._read import filters
from summarystore._read.filters import At, Filter, Names
from summarystore._read.run import Run
from summarystore._read.view import View

_SHOWN = 5


def runs_named(runs: Mapping[str, Run], run: Names) -> list[Run]:
    names = filters.names(run)
    if names is None:
        return list(runs.values())
    for name in names:
        if name not in runs:
            raise KeyError(f"There is no run {name!r}. {hint(name, runs, 'runs')}")
    return [runs[name] for name in sorted(names)]


def holding(runs: list[Run], tag: str, has: Callable[[Run], bool] | None = None) -> Run:
    """The one run that has the tag, or for which `has` holds."""
    found = [run for run in runs if (has(run) if has else tag in run.catalog.tags)]
    if not found:
        raise KeyError(f"There is no tag {tag!r}. {hint(tag, tags_of(runs), 'tags')}")
    if len(found) > 1:
        names = ", ".join(repr(run.name) for run in found[:_SHOWN])
        raise ValueError(f"{len(found)} runs have the tag {tag!r}: {names}. Name one with run=.")
    return found[0]


def holding_curve(runs: list[Run], name: str) -> Run:
    if any(name in run.curves.tags_of for run in runs):
        return holding(runs, name, lambda run: name in run.curves.tags_of)
    if lanes := list(holding(runs, name).curves.of_tag.get(name, ())):
        raise KeyError(
            f"{name!r} has a curve for each lane: ask for {lanes[0]!r} to {lanes[-1]!r}."
        )
    raise KeyError(f"{name!r} holds no scalars. Read it with get(), summaries() or statistics().")


def why_absent(run: Run, tag: str, step: int, at: At) -> str:
    """What there is in place of a summary that `get` did not find."""
    of_tag = View(run, Filter.of(tag))
    there = of_tag.narrow(steps=[step]).summaries(statistics=True)
    if at is not None and there and Filter.of(at=at).at not in (ats := {s.at for s in there}):
        span = f"`at` runs from {min(ats)} to {max(ats)}"
        return f"{tag!r} has nothing at {at} in step {step}, where {span}."
    if there:
        return f"Only statistics of {tag!r} were kept at step {step}. statistics(tag) gives them."
    steps = of_tag.steps()
    span = f" from {steps[0]} to {steps[-1]}" if len(steps) else ""
    listed = f"Its {len(steps)} step(s) run{span}; steps(tag) lists them."
    return f"{tag!r} has nothing at step {step}. {listed}"


def tags_of(runs: Iterable[Run]) -> set[str]:
    return set().union(*(run.catalog.tags for run in runs))


def warn_of_unknown(runs: list[Run], tags: Collection[str] | None) -> None:
    """A misspelt tag must not pass for an empty result. Call it from the public method."""
    unknown = [tag for tag in tags or () if not any(tag in run.catalog.tags for run in runs)]
    if unknown and (known := tags_of(runs)):
        tag, others = min(unknown, key=str), len(unknown) - 1
        more = f", nor {others} other(s) that were asked for" if others else ""
        warn(f"There is no tag {tag!r}{more}. {hint(tag, known, 'tags')}", depth=2)


def warn(message: str, depth: int = 1) -> None:
    """Points at the line that called the public method, which is `depth` calls up."""
    warnings.warn(message, RuntimeWarning, stacklevel=depth + 2)


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    below = sorted(each for each in known if each.startswith(f"{name}/"))[:_SHOWN]
    return below or difflib.get_close_matches(str(name), known, _SHOWN, cutoff)


def hint(name: str, known: Collection[str], what: str) -> str:
    if not known:
        return f"The log has no {what}."
    close = nearest(name, known) or sorted(known)[:_SHOWN]
    return f"The {what} include {', '.join(map(repr, close))}; {what}() lists them all."


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """The names that equal one of the patterns, since real tags hold brackets, or match it."""
    globs = [pattern for pattern in patterns if not {"*", "?", "["}.isdisjoint(pattern)]
    return [n for n in names if n in patterns or any(fnmatch.fnmatchcase(n, g) for g in globs)]
