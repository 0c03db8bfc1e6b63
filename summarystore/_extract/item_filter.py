"""Chooses among a tag's items by name, field and rank, reading none of their data."""

from __future__ import annotations

import dataclasses
import fnmatch
import operator
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._extract import conditions
from summarystore._extract.conditions import composed
from summarystore._format import dtypes
from summarystore._read.selection import Patterns, patterns, require_matches
from summarystore._read.sequences import Items

_OWN_COLUMNS = ("name", "step", "item")


@dataclasses.dataclass(frozen=True)
class ItemFilter:
    """See `extract` for the meaning of each part."""

    names: tuple[str, ...] | None = None
    where: tuple[conditions.Condition, ...] = ()
    sort: str | None = None
    descending: bool = False
    top: int | None = None
    one_per_name: bool = False

    @classmethod
    def of(
        cls,
        names: Patterns,
        where: str | Iterable[str] | None,
        sort: str | None,
        descending: bool,
        top: int | None,
        one_per_name: bool,
    ) -> ItemFilter:
        """Checks and normalises a caller's arguments."""
        texts = [where] if isinstance(where, str) or not isinstance(where, Iterable) else [*where]
        if where is not None and not all(isinstance(text, str) for text in texts):
            raise TypeError(f"where must be text such as 'psnr < 20', or a list; got {where!r}.")
        if sort is not None and not isinstance(sort, str):
            raise TypeError(f"sort must be the name of a field; got {sort!r}.")
        if descending and sort is None:
            raise ValueError("descending needs sort, the field to order by.")
        if top is not None and operator.index(top) < 1:
            raise ValueError(f"top is {top}. Pass 1 or more, or None for every item.")
        globs = patterns("names", names)
        parsed = tuple(c for text in texts if text is not None for c in conditions.parse(text))
        return cls(
            globs and tuple(map(composed, globs)), parsed, sort, descending, top, one_per_name
        )

    @property
    def narrows(self) -> bool:
        """Whether only items are wanted, and so no scalars and no tag that cannot be judged."""
        return dataclasses.replace(self, one_per_name=False) != ItemFilter()

    def check(self, tags: Sequence[Items]) -> None:
        """Raises SummaryStoreError, saying what exists, for a name or field that no tag has."""
        for pattern in self.names or ():
            if not any(_matching(items.names, [pattern]).any() for items in tags):
                known = {name for items in tags for name in items.names[:10_000] if name}
                require_matches("name", (pattern,), known)
        if not self._fields or any(map(self._has_fields, tags)):
            return
        existing = sorted({field for items in tags for field in items.fields})
        listed = ", ".join(map(repr, [*existing, *_OWN_COLUMNS]))
        unknown = [field for field in self._fields if field not in {*map(composed, existing)}]
        if unknown:
            raise SummaryStoreError(f"There is no field {unknown[0]!r}. The fields are {listed}.")
        raise SummaryStoreError(
            f"No one tag has all of the fields {', '.join(map(repr, self._fields))}. "
            "Extract their tags one at a time."
        )

    def _has_fields(self, items: Items) -> bool:
        return not self._fields or {*self._fields} <= {*map(composed, items.fields)}

    def applies_to(self, items: Items) -> bool:
        if not self._has_fields(items):
            return False
        if self.names is not None:
            return bool(_matching(items.names, self.names).any())
        return self.narrows or any(name is not None for name in items.names)

    def rows(self, items: Items, candidates: np.ndarray) -> np.ndarray:
        """Returns the rows to extract, from among `candidates`, in the order to list them in."""
        rows = candidates
        if self.names is not None:
            rows = rows[_matching(items.names, self.names)[rows]]
        for condition in self.where:
            rows = rows[condition.holds(_column(items, condition.field))[rows]]
        if self.sort is not None:
            rows = rows[_order(_column(items, self.sort)[rows], self.descending, self.sort)]
        return rows[: self.top]

    @property
    def _fields(self) -> list[str]:
        used = [*(condition.field for condition in self.where), *filter(None, [self.sort])]
        return [composed(field) for field in dict.fromkeys(used) if field not in _OWN_COLUMNS]


def columns(items: Items) -> Mapping[str, np.ndarray]:
    """The columns of `Reader.table`."""
    return {name: _column(items, name) for name in _OWN_COLUMNS} | dict(items.fields)


def _column(items: Items, field: str) -> np.ndarray:
    if field == "name":
        return np.array(items.names, object)
    if field in _OWN_COLUMNS:
        return items.steps if field == "step" else items.positions
    spellings = {composed(name): name for name in items.fields}
    return items.fields[field if field in items.fields else spellings[composed(field)]]


def _matching(names: Sequence[str | None], globs: Sequence[str]) -> np.ndarray:
    # A name's exact text matches too, since real names hold brackets.
    exact, wild = set(globs), [glob for glob in globs if re.search(r"[*?[]", glob)]
    match = re.compile("|".join(map(fnmatch.translate, wild)) or "(?!)").match
    texts = (None if name is None else composed(name) for name in names)
    found = (text is not None and (text in exact or match(text) is not None) for text in texts)
    return np.fromiter(found, bool, len(names))


def _order(column: np.ndarray, descending: bool, field: str) -> np.ndarray:
    """Ties keep the log's order, and NaN and missing values go last, in both directions."""
    column = column if column.dtype.kind in "OU" else dtypes.widen(column)
    is_known = column == column
    if column.dtype == object:
        is_known &= np.array([value is not None for value in column], bool)
    known = np.flatnonzero(is_known)[:: -1 if descending else 1]
    try:
        ranked = known[np.argsort(column[known], kind="stable")]
    except TypeError:
        raise SummaryStoreError(
            f"The field {field!r} holds text at some steps and numbers at others, so it has no "
            "order. Select the steps of one or the other."
        ) from None
    return np.concatenate([ranked[::-1] if descending else ranked, np.flatnonzero(~is_known)])
