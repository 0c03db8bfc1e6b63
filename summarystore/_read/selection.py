"""Says which part of a log is wanted.

The reader, the commands and the tab all describe what they want with a `Selection`, so a glob, a
range of steps or a `where` means the same everywhere. It knows nothing of any log: `select`, in
rows.py, applies it to one.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._read.losses import Loss
from summarystore._read.patterns import Patterns, matcher, patterns, several
from summarystore._read.where import (
    Condition,
    Where,
    composed,
    conditions,
    containing,
    named,
    ranking,
)

Steps = int | slice | range | Iterable[int | slice | range] | None
At = int | Iterable[int] | None

_FIRST_STEP, _PAST_LAST_STEP = -(2**63), 2**63


@dataclasses.dataclass(frozen=True, init=False)
class Selection:
    """Describes a part of a log, as the commands' filters do. What is None lets everything through.

    A pattern is a name or a glob. Real names hold brackets, so a name that exists in the log is
    never taken as a glob. `has_run` and `has_tag` see no log, and accept either reading.

    A selection is frozen and hashable, and `dataclasses.replace` makes a changed copy.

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
            rows = rows[named(self.names, table["name"])[rows]]
        if self.search is not None:
            # A column before "name" is the tag, which `Reader.table` adds and no item holds.
            texts = (table[name] for name in itertools.dropwhile("name".__ne__, table))
            rows = rows[containing(self.search, texts, len(table["step"]))[rows]]
        for condition in self.where:
            rows = rows[condition.holds(_column(table, condition.field))[rows]]
        if self.sort is not None:
            values = _column(table, self.sort)[rows]
            rows = rows[ranking(values, self.sort, descending=self.descending)]
        return rows[: self.top]


def takes_whole_runs(selection: Selection) -> bool:
    """Return whether nothing but `runs` is set."""
    return selection == Selection(runs=selection.runs)


def relevant(selection: Selection, losses: Iterable[Loss]) -> list[Loss]:
    """Return `losses` without those that are known to lie outside the selection."""
    return [
        loss
        for loss in losses
        if selection.has_run(loss.run) and may_concern(selection, loss.tag, loss.step)
    ]


def may_concern(selection: Selection, tag: str | None, step: int | None) -> bool:
    """Return whether damage may lie in the selected tags and steps. None means it is not known."""
    return (tag is None or selection.has_tag(tag)) and (step is None or selection.has_step(step))


def _column(table: Mapping[str, np.ndarray], field: str) -> np.ndarray:
    if field in table:
        return table[field]
    for name in table:
        if composed(name) == composed(field):
            return table[name]
    listed = ", ".join(map(repr, table))
    raise SummaryStoreError(f"There is no field {field!r}. The fields are {listed}.")


def _positions(at: At) -> tuple[int, ...] | None:
    try:
        return None if at is None else tuple(map(operator.index, several(at)))
    except TypeError:
        raise TypeError(f"at is {at!r:.200}. Pass an integer, or a tuple of them.") from None


def _ranges(steps: Steps) -> tuple[range, ...] | None:
    try:
        return None if steps is None else tuple(map(_range, several(steps)))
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
