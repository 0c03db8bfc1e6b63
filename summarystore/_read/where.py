"""Chooses and ranks items by their fields: a `Selection`'s `names`, `search`, `where` and `sort`.

A `where` is comparisons of a field with a constant, joined by `and`. It comes from command lines
and from the browser, so it is parsed with a regular expression and nothing is ever evaluated.
"""

import dataclasses
import json
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._format import dtypes
from summarystore._read.patterns import escape_names, matcher

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_COMPARISON = re.compile(
    r"""\s* (?: `(?P<quoted_field> (?:[^`]|``)* )` | (?P<field> [^\s<>=!'"`]+ ) )
        \s* (?P<operator> [<>=!]= | [<>] )
        \s* (?: (?P<json> "(?:[^"\\]|\\.)*" ) | '(?P<text> [^']* )' | (?P<word> [^\s<>=!'"`]+ ) )
        (?: \s*\Z | (?P<more> \s+ (?i:and) \s ) )""",
    re.VERBOSE,
)
_BOOLEANS = {"true": 1, "false": 0}

Constant = int | float | str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Condition:
    """One comparison of a field with a constant, such as `psnr < 20`."""

    field: str
    operator: str
    constant: Constant

    def __post_init__(self) -> None:
        if self.operator not in _OPERATORS:
            raise ValueError(
                f"where has the operator {self.operator!r:.80}. Use one of {' '.join(_OPERATORS)}."
            )
        if self.constant != self.constant:
            raise ValueError("where compares with NaN, which equals nothing, not even NaN.")

    def holds(self, column: np.ndarray) -> np.ndarray:
        """Return a mask of the values that pass. A missing text never does."""
        compare, wants_text = _OPERATORS[self.operator], isinstance(self.constant, str)
        if not _holds_objects(column):
            if wants_text or column.dtype.kind == "c":
                raise self._mismatch("complex numbers" if column.dtype.kind == "c" else "numbers")
            column = column.astype(np.uint8) if column.dtype == bool else dtypes.widen(column)
            # numpy compares in the column's precision, so `x == 0.1` finds a float32 0.1.
            with np.errstate(all="ignore"):
                return compare(column, self.constant)
        values = [composed(value) for value in column.tolist()]
        fits = [value is not None and isinstance(value, str) == wants_text for value in values]
        if not any(fits) and any(value is not None for value in values):
            raise self._mismatch("numbers" if wants_text else "text")
        constant = composed(self.constant)
        passes = (fit and compare(value, constant) for fit, value in zip(fits, values, strict=True))
        return np.fromiter(passes, bool, len(values))

    def _mismatch(self, held: str) -> SummaryStoreError:
        return SummaryStoreError(
            f"The field {self.field!r} holds {held}, which cannot be compared with "
            f"{self.constant!r}. Put text in quotes, and numbers without."
        )


Where = str | Iterable[str | tuple[str, str, Constant] | Condition] | None


def conditions(where: Where) -> tuple[Condition, ...]:
    """Return the conditions in a caller's `where`. Raises TypeError or ValueError if it is none."""
    if where is None:
        return ()
    found: list[Condition] = []
    for part in where if isinstance(where, Iterable) and not isinstance(where, str) else [where]:
        match part:
            case Condition():
                found.append(part)
            case str():
                found += _parse(part)
            case (str(field), str(sign), int() | float() | str() as constant):
                found.append(Condition(field=field, operator=sign, constant=constant))
            case _:
                raise TypeError(
                    f"where must be text such as 'psnr < 20', or a list; got {where!r:.200}."
                )
    return tuple(found)


def _parse(text: str) -> Iterator[Condition]:
    position = 0
    while match := _COMPARISON.match(text, position):
        field = match["field"] or match["quoted_field"].replace("``", "`")
        yield Condition(field=field, operator=match["operator"], constant=_constant(match))
        if match["more"] is None:
            return
        position = match.end()
    raise _not_understood(text[position:])


def _constant(match: re.Match[str]) -> Constant:
    word = match["word"]
    try:
        if word is None:
            return match["text"] if match["json"] is None else json.loads(match["json"])
        if word.lower() in _BOOLEANS:
            return _BOOLEANS[word.lower()]
        # Twenty digits hold any integer that is stored, and a float would round them.
        return int(word) if re.fullmatch(r"[+-]?\d{1,20}", word) else float(word)
    except ValueError:
        raise _not_understood(match[0]) from None


def _not_understood(part: str) -> ValueError:
    return ValueError(
        f"where cannot be understood at {part.strip()[:80]!r}. Expected FIELD OPERATOR VALUE, "
        f"with one of {' '.join(_OPERATORS)}, a number or text in straight quotes, and `and` "
        "between several, as in: psnr < 20.5 and label == 'cat'"
    )


def named(patterns: Iterable[str], names: Iterable[str | None]) -> np.ndarray:
    """Return a mask of the items' names that one of the patterns stands for. None matches none."""
    names = list(map(composed, names))
    wanted = tuple(map(composed, patterns))
    match = matcher(escape_names(wanted, set(wanted).intersection(names)))
    return np.array([name is not None and match(name) for name in names], bool)


def containing(text: str, columns: Iterable[np.ndarray], length: int) -> np.ndarray:
    """Return a mask of the rows in which some column of text contains `text`, in any case."""
    wanted, found = _folded(text), np.zeros(length, bool)
    for column in filter(_holds_objects, columns):
        hits = (isinstance(value, str) and wanted in _folded(value) for value in column.tolist())
        found |= np.fromiter(hits, bool, length)
    return found


def _folded(value: Any) -> Any:
    return unicodedata.normalize("NFC", value.casefold()) if isinstance(value, str) else value


def ranking(column: np.ndarray, field: str, *, descending: bool) -> np.ndarray:
    """Return the order of a field's values. Text is ordered without regard to case.

    In both directions, ties keep the order that they had, and NaN and missing values come last.
    """
    if _holds_objects(column):
        column = np.fromiter(map(_folded, column.tolist()), object, len(column))
    else:
        column = dtypes.widen(column)
    is_known = column == column
    if column.dtype == object:
        is_known &= np.array([value is not None for value in column], bool)
    # Reversing before and after a stable sort descends without turning the ties around.
    direction = -1 if descending else 1
    known = np.flatnonzero(is_known)[::direction]
    try:
        ranked = known[np.argsort(column[known], kind="stable")]
    except TypeError:
        raise SummaryStoreError(
            f"The field {field!r} holds text at some steps and numbers at others, so it has no "
            "order. Select the steps of one or the other."
        ) from None
    return np.concatenate([ranked[::direction], np.flatnonzero(~is_known)])


def composed(value: Any) -> Any:
    """Return text in Unicode's composed form, and anything else as it is.

    macOS saves an accented letter as two characters, and a keyboard types it as one.
    """
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _holds_objects(column: np.ndarray) -> bool:
    return column.dtype.kind in "OUT"
