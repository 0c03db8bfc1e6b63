"""Says which part of a log is wanted, and finds that part in a run's index.

The reader, the commands and the tab all describe what they want with a `Selection`, so a glob, a
range of steps or a `where` means the same everywhere. `Selection.rows` applies it to a `RunIndex`,
and gives the `SelectedRows` from which summaries, curves, items and statistics are made.
"""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import functools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore import _kinds
from summarystore._cached import cached_property
from summarystore._errors import SummaryStoreError
from summarystore._read import grouping
from summarystore._read.losses import Loss
from summarystore._read.restarts import Restarts
from summarystore._read.run_index import RunIndex, TableRows
from summarystore._read.where import Condition, Where, composed, conditions, containing, ranking

Patterns = str | Iterable[str] | None
Steps = int | slice | range | Iterable[int | slice | range] | None
At = int | Iterable[int] | None

_FIRST_STEP, _PAST_LAST_STEP = -(2**63), 2**63
_OWN_COLUMNS = "name", "step", "item"
_MAX_LISTED = 20


@dataclasses.dataclass(frozen=True, init=False)
class Selection:
    """Describes a part of a log, as the commands' filters do. What is None lets everything through.

    A pattern is a name or a glob. It also matches its own exact text, since real names hold
    brackets. A selection is frozen and hashable, and `dataclasses.replace` makes a changed copy.

    Args:
        runs: A pattern for the names of runs, or several.
        tags: The same for tags.
        kinds: The same for kinds, such as "image". "scalar" takes every curve, so also a number
            that was written under `vmap` or on several devices, which is stored as a tensor.
        exclude: Patterns for tags to leave out.
        steps: A step, a range or a slice, or several. A slice with no start counts its stride
            from step 0, as `every` does.
        at: The positions in the loops around the write, such as a layer.
        job: One of `Reader.status(run).jobs`.
        latest: Keep only the last write of each tag, step and `at`.
        current: Leave out what a restart abandoned.
        at_most: Keep so many evenly spread steps of each tag.
        names: Patterns for the names of items.
        search: Text that an item's name, or one of its text fields, must contain in any case.
        where: Tests of the items' fields, which must all hold: text such as
            `"psnr < 20 and label == 'cat'"`, or a list of such texts or of triples such as
            `("psnr", "<", 20)`. "name", "step" and "item" count as fields.
        sort: The field to order items by. NaN and missing values come last, and case is ignored.
        descending: Put the largest value of `sort` first.
        top: Keep only so many items, after sorting.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `where` cannot be understood, or a count or a stride is below 1.

    Example:
        ```python
        table = reader.table("out")
        worst = ss.Selection(where="psnr < 20", sort="psnr", top=5).choose_items(table)
        print(table["name"][worst])
        ```
    """

    runs: tuple[str, ...] | None
    tags: tuple[str, ...] | None
    kinds: tuple[str, ...] | None
    exclude: tuple[str, ...]
    steps: tuple[range, ...] | None
    at: tuple[int, ...] | None
    job: str | None
    latest: bool
    current: bool
    at_most: int | None
    names: tuple[str, ...] | None
    search: str | None
    where: tuple[Condition, ...]
    sort: str | None
    descending: bool
    top: int | None

    def __init__(
        self,
        *,
        runs: Patterns = None,
        tags: Patterns = None,
        kinds: Patterns = None,
        exclude: Patterns = None,
        steps: Steps = None,
        at: At = None,
        job: str | None = None,
        latest: bool = False,
        current: bool = False,
        at_most: int | None = None,
        names: Patterns = None,
        search: str | None = None,
        where: Where = None,
        sort: str | None = None,
        descending: bool = False,
        top: int | None = None,
    ) -> None:
        if at_most is not None and operator.index(at_most) < 1:
            raise ValueError(f"at_most is {at_most}. Pass 1 or more, or None for every step.")
        if top is not None and operator.index(top) < 1:
            raise ValueError(f"top is {top}. Pass 1 or more, or None for every item.")
        if sort is not None and not isinstance(sort, str):
            raise TypeError(f"sort must be the name of a field; got {sort!r}.")
        if search is not None and not isinstance(search, str):
            raise TypeError(f"search must be the text to look for; got {search!r:.200}.")
        if descending and sort is None:
            raise ValueError("descending needs sort, the field to order by.")
        # The class is frozen, so its fields cannot be assigned one by one.
        vars(self).update(
            runs=patterns("runs", runs),
            tags=patterns("tags", tags),
            kinds=patterns("kinds", kinds),
            exclude=patterns("exclude", exclude) or (),
            steps=_ranges(steps),
            at=_positions(at),
            job=job,
            latest=latest,
            current=current,
            at_most=at_most,
            names=patterns("names", names),
            search=search or None,
            where=conditions(where),
            sort=sort,
            descending=descending,
            top=top,
        )

    def rows(self, index: RunIndex, tags: Iterable[str] | None = None) -> SelectedRows:
        """Return what is selected of one run's index, which may be nothing.

        The reader and the commands call this. Users get its result through `Reader`'s methods.

        Args:
            index: The run. `runs` is not looked at, and neither are the filters on items.
            tags: If given, only the tags with exactly these names are considered.
        """
        if self.tags is not None or self.exclude:
            tags = filter(self.has_tag, index.tags if tags is None else tags)
        entries, statistics_tags = index.listed, index.statistics_tags
        if tags is not None:
            numbers = index.tag_numbers(tags)
            entries = index.entries_of(numbers)
            statistics_tags = grouping.among(numbers, statistics_tags)
        if self.kinds is not None:
            is_selected = [
                self.has_kind(series.kind) or (series.curve_count and self.has_kind(_kinds.SCALAR))
                for series in index.series.values
            ]
            entries = entries[np.array(is_selected, bool)[index.column("series", entries)]]
            if not self.has_kind(_kinds.STATISTICS):
                statistics_tags = statistics_tags[:0]
        if self.steps is not None:
            entries = entries[self.has_steps(index.column("step", entries))]
        if self.at is not None:
            entries = entries[index.column("at", entries) == index.ats.numbers.get(self.at, -1)]
        if self.job is not None:
            entries = entries[index.column("job", entries) == index.jobs.numbers.get(self.job, -1)]
        if self.current:
            entries = entries[~index.cached(Restarts).is_abandoned[entries]]
        if self.latest:
            keys = [index.column(name, entries) for name in ("step", "tag", "at")]
            entries = entries[grouping.lasts(*keys)]
        if self.at_most is not None:
            steps, is_kept = index.column("step", entries), np.zeros(len(entries), bool)
            for _, of_tag in grouping.groups(index.column("tag", entries)):
                is_kept[of_tag] = np.isin(steps[of_tag], spread(steps[of_tag], self.at_most))
            entries = entries[is_kept]
        return SelectedRows(
            index=index, selection=self, entries=entries, statistics_tags=statistics_tags
        )

    def has_run(self, run: str) -> bool:
        """Return whether `run`, the name of a run, is selected."""
        return matcher(self.runs)(run)

    def has_tag(self, tag: str) -> bool:
        """Return whether `tag` is selected, and not excluded."""
        return matcher(self.tags)(tag) and not matcher(self.exclude)(tag)

    def has_kind(self, kind: str) -> bool:
        """Return whether `kind`, such as "image", is selected."""
        return matcher(self.kinds)(kind)

    def has_step(self, step: int) -> bool:
        """Return whether `step` is selected."""
        return self.steps is None or any(int(step) in steps for steps in self.steps)

    def has_steps(self, steps: np.ndarray) -> np.ndarray:
        """Return a mask of those of `steps`, an array of int64, that are selected."""
        found = self._covers(steps, steps)
        for strided in self._strided:
            inside = (steps >= strided.start) & (steps <= strided.stop - 1)
            found |= inside & (steps % strided.step == strided.start % strided.step)
        return found

    def _covers(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Whether all of each span from `first` to `last` lies in one range without a stride."""
        if self.steps is None:
            return np.ones(len(first), bool)
        starts, reach = self._unstrided
        count = starts.searchsorted(first, "right")
        return (count > 0) & (reach[count] >= last)

    def _touches(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Whether each span from `first` to `last` may hold a selected step."""
        found = self._covers(last, first)
        for strided in self._strided:
            found |= (last >= strided.start) & (first <= strided.stop - 1)
        return found

    @cached_property
    def _unstrided(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted starts of the ranges without a stride, and the last step of the first n.

        With these, a list of many single steps costs one search and not a pass for each.
        """
        spans = sorted((r.start, r.stop - 1) for r in self.steps or () if r and r.step == 1)
        starts, lasts = np.array(spans, np.int64).reshape(-1, 2).T
        return starts, np.maximum.accumulate(np.append(_FIRST_STEP, lasts))

    @cached_property
    def _strided(self) -> list[range]:
        return [steps for steps in self.steps or () if steps and steps.step > 1]

    @property
    def takes_whole_runs(self) -> bool:
        """Whether nothing but `runs` is set."""
        return self == Selection(runs=self.runs)

    def relevant(self, losses: Iterable[Loss]) -> list[Loss]:
        """Return `losses` without those that are known to lie outside the selection."""
        return [
            loss
            for loss in losses
            if self.has_run(loss.run)
            and (loss.tag is None or self.has_tag(loss.tag))
            and (loss.step is None or self.has_step(loss.step))
        ]

    @property
    def chooses_items(self) -> bool:
        """Whether any of `names`, `search`, `where`, `sort` and `top` is set."""
        given = self.names, self.search, self.where or None, self.sort, self.top
        return any(each is not None for each in given)

    @property
    def fields(self) -> list[str]:
        """The fields that `where` and `sort` need, apart from "name", "step" and "item"."""
        used = [*(condition.field for condition in self.where), *filter(None, [self.sort])]
        return [composed(field) for field in dict.fromkeys(used) if field not in _OWN_COLUMNS]

    def has_fields(self, fields: Iterable[str]) -> bool:
        """Return whether the names in `fields` include all that `where` and `sort` need."""
        return set(self.fields) <= set(map(composed, fields))

    def has_names(self, names: Collection[str | None]) -> np.ndarray:
        """Return a mask of the selected among these items' `names`. No pattern matches None."""
        if self.names is None:
            return np.ones(len(names), bool)
        match = matcher(tuple(map(composed, self.names)))
        return np.array([name is not None and match(composed(name)) for name in names], bool)

    def choose_items(
        self, table: Mapping[str, np.ndarray], among: np.ndarray | None = None
    ) -> np.ndarray:
        """Apply `names`, `search`, `where`, `sort` and `top` to a table of items.

        Args:
            table: Columns with a row for each item, as `Reader.table` gives them. Only the
                columns that are needed are looked up.
            among: The numbers of the rows to choose from. By default, all of them.

        Returns:
            The numbers of the chosen rows, in the order of `sort` if there is one.

        Raises:
            SummaryStoreError: The table lacks a field, or text is compared with a number.
        """
        rows = np.arange(len(table["step"])) if among is None else among
        if self.names is not None:
            rows = rows[self.has_names(table["name"][rows])]
        if self.search is not None:
            texts = (table[name] for name in table if name != "tag")
            rows = rows[containing(self.search, texts, len(table["step"]))[rows]]
        for condition in self.where:
            rows = rows[condition.holds(_column(table, condition.field))[rows]]
        if self.sort is not None:
            values = _column(table, self.sort)[rows]
            rows = rows[ranking(values, self.sort, descending=self.descending)]
        return rows[: self.top]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SelectedRows:
    """The part of one run that a selection chose. A later `refresh` does not change it.

    Rows of statistics have no entries, so they are filtered when their blocks are read.

    Attributes:
        entries: The numbers of the selected entries of `index`, by step and order of writing.
        statistics_tags: The sorted numbers of the tags that may have selected rows of statistics.
        narrowed_to: The further filters on steps that `narrow` has added.
    """

    index: RunIndex
    selection: Selection
    entries: np.ndarray
    statistics_tags: np.ndarray
    narrowed_to: tuple[Selection, ...] = ()

    @property
    def run(self) -> str:
        """The name of the run."""
        return self.index.name

    def column(self, name: str) -> np.ndarray:
        """Return one of `RunIndex.column` for the selected entries."""
        return self.index.column(name, self.entries)

    def narrow(self, tags: Patterns = None, steps: Steps = None) -> SelectedRows:
        """Return the part that has one of these exact tags, and one of these steps."""
        entries, statistics_tags, narrowed_to = self.entries, self.statistics_tags, self.narrowed_to
        if (names := patterns("tags", tags)) is not None:
            # By way of the tags' own entries, so that narrowing to each tag in turn stays linear.
            numbers = self.index.tag_numbers(names)
            entries = grouping.among(self.index.entries_of(numbers), entries)
            statistics_tags = grouping.among(numbers, statistics_tags)
        if steps is not None:
            narrowed_to += (Selection(steps=steps),)
            entries = entries[narrowed_to[-1].has_steps(self.index.column("step", entries))]
        return dataclasses.replace(
            self, entries=entries, statistics_tags=statistics_tags, narrowed_to=narrowed_to
        )

    def arrays(self) -> SelectedRows:
        """Return the part that is neither scalars nor rows of statistics."""
        entries = self.entries[~self.column("is_scalar")]
        return dataclasses.replace(self, entries=entries, statistics_tags=self.statistics_tags[:0])

    def of_named_kinds(self) -> SelectedRows:
        """Return the part whose own kind is selected, without the arrays that "scalar" brought."""
        if self.selection.kinds is None:
            return self
        has_kind = np.array(list(map(self.selection.has_kind, self.index.kinds.values)), bool)
        return dataclasses.replace(self, entries=self.entries[has_kind[self.column("kind")]])

    def current(self) -> SelectedRows:
        """Return the part that no restart abandoned."""
        entries = self.entries[~self.index.cached(Restarts).is_abandoned[self.entries]]
        selection = dataclasses.replace(self.selection, current=True)
        return dataclasses.replace(self, selection=selection, entries=entries)

    def current_if_any(self) -> SelectedRows:
        """Return `current()`, unless that leaves nothing.

        Of two writes at one step, the restart's is the later, even if its clock says otherwise.
        """
        return rows if len(self.entries) > 1 and len((rows := self.current()).entries) else self

    @property
    def replaced_items(self) -> Mapping[int, frozenset[int]]:
        """By entry, the positions of the items that `current` leaves out of a batch that stays."""
        return self.index.cached(Restarts).replaced_items if self.selection.current else {}

    def has_steps(self, steps: np.ndarray) -> np.ndarray:
        """Return a mask of the steps that are selected."""
        return self._all(lambda selection: selection.has_steps(steps))

    def has_all_steps(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return whether every step of each span from `first` to `last` is surely selected."""
        is_one_step = (first == last) & self.has_steps(first)
        return is_one_step | self._all(lambda selection: selection._covers(first, last))

    def may_have_steps(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return whether some step of each span from `first` to `last` may be selected."""
        return self._all(lambda selection: selection._touches(first, last))

    def _all(self, test: Callable[[Selection], np.ndarray]) -> np.ndarray:
        return functools.reduce(operator.and_, map(test, (self.selection, *self.narrowed_to)))

    def places(self) -> list[np.ndarray]:
        """Return, for each of the run's files, the sorted places of the selected rows in it."""
        index, scalars = self.index, self.entries[self.column("chunk_count") == 0]
        file, row = index.column("file", scalars), index.column("row", scalars)
        both = TableRows(index.files, "scalars", file=file, row=row), index.chunks_of(self.entries)
        places = np.concatenate([rows.places() for rows in both])
        by_file = dict(grouping.groups(np.concatenate([rows.file for rows in both])))
        return [np.unique(places[by_file.get(n, slice(0))]) for n in range(len(index.files))]


def _column(table: Mapping[str, np.ndarray], field: str) -> np.ndarray:
    if field in table:
        return table[field]
    for name in table:
        if composed(name) == composed(field):
            return table[name]
    listed = ", ".join(map(repr, table))
    raise SummaryStoreError(f"There is no field {field!r}. The fields are {listed}.")


def spread(steps: np.ndarray, at_most: int) -> np.ndarray:
    """Return at most so many of these sorted steps, evenly spread.

    The last is always among them, and so is the first unless `at_most` is 1.
    """
    steps = steps[grouping.starts([steps])]
    if len(steps) <= at_most or at_most == 1:
        return steps[-at_most:]
    return steps[np.rint(np.linspace(0, len(steps) - 1, at_most)).astype(np.intp)]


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


def require_matches(noun: str, given: Iterable[str] | None, names: Iterable[str]) -> None:
    """Raise SummaryStoreError, saying what exists, if a pattern matches none of `names`."""
    existing = sorted(names)
    for pattern in given or ():
        if not any(map(matcher((pattern,)), existing)):
            raise SummaryStoreError(
                f"No {noun} matches {pattern!r}. {_what_exists(noun, pattern, existing)}"
            )


def _what_exists(noun: str, pattern: str, existing: Sequence[str]) -> str:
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


def patterns(argument: str, given: Patterns) -> tuple[str, ...] | None:
    """Return a caller's one name or several as a tuple. `argument` is named in the error."""
    if given is None:
        return None
    found = _several(given)
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f"{argument} must be a name, a glob or a list of them; got {given!r:.200}.")
    return found


def _several(given: object) -> tuple[Any, ...]:
    is_one = isinstance(given, str | range) or getattr(given, "ndim", None) == 0
    return tuple(given) if isinstance(given, Iterable) and not is_one else (given,)


def _positions(at: At) -> tuple[int, ...] | None:
    try:
        return None if at is None else tuple(map(operator.index, _several(at)))
    except TypeError:
        raise TypeError(f"at is {at!r:.200}. Pass an integer, or a tuple of them.") from None


def _ranges(steps: Steps) -> tuple[range, ...] | None:
    try:
        return None if steps is None else tuple(map(_range, _several(steps)))
    except TypeError:
        raise TypeError(
            f"steps must be an integer, a slice, a range or a list of them; got {steps!r:.200}."
        ) from None


def _range(steps: Any) -> range:
    """A step, range or slice as an ascending range that numpy can compare with int64."""
    if isinstance(steps, slice):
        stride = 1 if steps.step is None else operator.index(steps.step)
        if stride < 1:
            raise ValueError(f"The stride of a range of steps must be positive; got {stride}.")
        start = _FIRST_STEP - _FIRST_STEP % stride if steps.start is None else steps.start
        steps = range(start, _PAST_LAST_STEP if steps.stop is None else steps.stop, stride)
    elif not isinstance(steps, range):
        is_whole = isinstance(steps, float | np.floating) and float(steps).is_integer()
        step = int(steps) if is_whole else operator.index(steps)
        steps = range(step, step + 1)
    steps = steps if steps.step > 0 else steps[::-1]
    start = max(steps.start, _FIRST_STEP + (steps.start - _FIRST_STEP) % steps.step)
    stop = min(steps.stop, _PAST_LAST_STEP)
    if steps.step >= _PAST_LAST_STEP:
        return range(start, min(stop, start + 1))
    return range(start, stop, steps.step)
