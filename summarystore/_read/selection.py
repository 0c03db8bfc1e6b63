"""Which part of a log a command works on."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from summarystore._errors import SummaryStoreError

if TYPE_CHECKING:
    from summarystore._read import LogReader, Loss, View

Patterns = str | Iterable[str] | None
Steps = int | slice | range | Iterable[int | slice | range] | None

_FIRST_STEP = -(2**63)
_PAST_LAST_STEP = 2**63
_MAX_LISTED = 20


@dataclasses.dataclass(frozen=True)
class Selection:
    """Filters on a log. A filter that is None lets everything through.

    `exclude` leaves out tags, and `at_most` keeps that many evenly spread steps of each tag.
    """

    runs: tuple[str, ...] | None = None
    tags: tuple[str, ...] | None = None
    kinds: tuple[str, ...] | None = None
    steps: tuple[range, ...] | None = None
    latest: bool = False
    exclude: tuple[str, ...] = ()
    at_most: int | None = None
    current: bool = False

    @classmethod
    def of(
        cls,
        *,
        runs: Patterns = None,
        tags: Patterns = None,
        kinds: Patterns = None,
        steps: Steps = None,
        latest: bool = False,
        exclude: Patterns = None,
        at_most: int | None = None,
        current: bool = False,
    ) -> Selection:
        """Checks and normalises a caller's arguments."""
        if at_most is not None and operator.index(at_most) < 1:
            raise ValueError(f"at_most is {at_most}. Pass 1 or more, or None for every step.")
        return cls(
            patterns("runs", runs),
            patterns("tags", tags),
            patterns("kinds", kinds),
            _ranges(steps),
            latest,
            patterns("exclude", exclude) or (),
            at_most,
            current,
        )

    @property
    def everything(self) -> bool:
        return self == Selection()

    @property
    def takes_whole_runs(self) -> bool:
        return self == Selection(runs=self.runs)

    def has_run(self, run: str) -> bool:
        return _matches_any(run, self.runs)

    def has_tag(self, tag: str) -> bool:
        return _matches_any(tag, self.tags) and not _matches_any(tag, self.exclude)

    def has_kind(self, kind: str) -> bool:
        return _matches_any(kind, self.kinds)

    def has_step(self, step: int) -> bool:
        return self.steps is None or any(int(step) in steps for steps in self.steps)

    def views(self, reader: LogReader) -> dict[str, View]:
        """Gives what is selected of each selected run.

        Raises SummaryStoreError, saying what exists, if any one filter matches nothing: a typo
        must not pass for an empty result.
        """
        require_matches("run", self.runs, reader.runs())
        runs = list(filter(self.has_run, reader.runs()))
        self.check([(reader, run) for run in runs])
        return {run: self.view(reader, run) for run in runs}

    def view(self, reader: LogReader, run: str) -> View:
        """Gives what is selected of one run, which may be nothing."""
        tags = kinds = None
        if self.tags is not None or self.exclude:
            tags = list(filter(self.has_tag, reader.tags(run)))
        if self.kinds is not None:
            kinds = list(filter(self.has_kind, {info.kind for info in reader.describe(run)}))
        return reader.select(
            run,
            tags,
            self.steps,
            kinds,
            latest=self.latest,
            current=self.current,
            at_most=self.at_most,
        )

    def check(self, runs: Sequence[tuple[LogReader, str]]) -> None:
        """Raises SummaryStoreError if a filter on tags, kinds or steps matches in no run."""
        tags = {tag for reader, run in runs for tag in reader.tags(run)}
        require_matches("tag", (*(self.tags or ()), *self.exclude), tags)
        if self.exclude and not any(map(self.has_tag, tags)):
            raise SummaryStoreError("Every selected tag is also excluded. Exclude less.")
        if self.kinds is None and self.steps is None:
            return
        infos = [i for reader, run in runs for i in reader.describe(run) if self.has_tag(i.tag)]
        require_matches("kind", self.kinds, {info.kind for info in infos})
        infos = [info for info in infos if self.has_kind(info.kind)]
        if infos and self.steps is not None and not any(self.view(*run).infos for run in runs):
            first = min(info.first_step for info in infos)
            last = max(info.last_step for info in infos)
            abandoned = ", or a restart abandoned it" if self.current else ""
            raise SummaryStoreError(
                f"Nothing was written at the selected steps{abandoned}. Steps run from {first} to "
                f"{last}, and a range leaves out its end."
            )

    def relevant(self, losses: Iterable[Loss]) -> list[Loss]:
        """Leaves out the losses that are known to lie outside the selection."""
        return [
            loss
            for loss in losses
            if self.has_run(loss.run)
            and (loss.tag is None or self.has_tag(loss.tag))
            and (loss.step is None or self.has_step(loss.step))
        ]


def patterns(argument: str, given: Patterns) -> tuple[str, ...] | None:
    if given is None:
        return None
    found = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else (*given,)
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f"{argument} must be a name, a glob or a list of them; got {given!r}.")
    return found


def _ranges(given: Steps) -> tuple[range, ...] | None:
    if given is None:
        return None
    try:
        try:
            return (_range(given),)
        except TypeError:
            return tuple(_range(part) for part in given)  # type: ignore[union-attr]
    except TypeError:
        raise TypeError(
            f"steps must be an integer, a slice, a range or a list of them; got {given!r}."
        ) from None


def _range(steps: object) -> range:
    if isinstance(steps, range):
        return steps if steps.step > 0 else steps[::-1]
    if not isinstance(steps, slice):
        step = operator.index(steps)  # type: ignore[arg-type]
        return range(step, step + 1)
    stride = 1 if steps.step is None else operator.index(steps.step)
    if stride < 1:
        raise ValueError(f"The stride of a range of steps must be positive; got {stride}.")
    # With no start, a stride counts from step 0, as `every` does.
    start = _FIRST_STEP + -_FIRST_STEP % stride if steps.start is None else steps.start
    return range(start, _PAST_LAST_STEP if steps.stop is None else steps.stop, stride)


def matches(name: str, pattern: str) -> bool:
    # Equality first, since real tags hold brackets.
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _matches_any(name: str, patterns: tuple[str, ...] | None) -> bool:
    return patterns is None or any(matches(name, pattern) for pattern in patterns)


def require_matches(noun: str, patterns: Iterable[str] | None, names: Iterable[str]) -> None:
    """Raises SummaryStoreError, saying what exists, if a pattern matches none of `names`."""
    existing = sorted(names)
    for pattern in patterns or ():
        if not any(matches(name, pattern) for name in existing):
            raise SummaryStoreError(
                f"No {noun} matches {pattern!r}. {_what_exists(noun, pattern, existing)}"
            )


def _what_exists(noun: str, pattern: str, existing: list[str]) -> str:
    if not existing:
        return f"There are no {noun}s to choose from."
    listed = ", ".join(map(repr, existing[:_MAX_LISTED]))
    if len(existing) > _MAX_LISTED:
        listed += f" and {len(existing) - _MAX_LISTED:,} more, which `summarystore ls` lists"
    if any(name.startswith(pattern + "/") for name in existing):
        guesses = [pattern + "/*"]
    else:
        guesses = difflib.get_close_matches(pattern, existing, n=1)
    hint = f"Did you mean {guesses[0]!r}? " if guesses else ""
    return f"{hint}The {noun}s are {listed}."
