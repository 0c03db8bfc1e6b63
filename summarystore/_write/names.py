"""Looks up the names of items, early enough that the caller cannot have changed them."""

import copy
import os
from collections.abc import Callable, Iterable, Sized
from typing import Any

import numpy as np

from summarystore._errors import warn
from summarystore._format import dtypes
from summarystore._kinds import members
from summarystore._kinds.classify import Value

_PADDING_ID = -1
_COPIED_NAMES = 1 << 14  # Copying more would cost each write more than waiting for its ids.


def frozen(value: Value, ids: Callable[[], Iterable[np.ndarray]]) -> Value:
    """The value with names that nobody else can change. `ids` may have to wait for the device."""
    source = value.names
    if source is None:
        return value
    numbers: Iterable[int]
    if members.IDS not in value.arrays:
        numbers = range(len(source))
    elif (on_host := value.arrays[members.IDS]) is not None:
        numbers = _listed(on_host)
    elif isinstance(source, list | tuple | dict | np.ndarray) and _is_short(source):
        return value._replace(names=copy.copy(source))
    else:
        numbers = [number for part in ids() for number in _listed(part)]
    return value._replace(names={n: _look_up(source, n) for n in numbers if n != _PADDING_ID})


def _is_short(source: Sized) -> bool:
    return isinstance(source, tuple) or len(source) <= _COPIED_NAMES


def of_items(value: Value, ids: np.ndarray) -> list[str | None]:
    """A name for each id, or None for padding. An id without a name is its own."""
    numbers = _listed(ids)
    found = [
        n != _PADDING_ID and value.names is not None and _look_up(value.names, n) for n in numbers
    ]
    nameless = [n for n, name in zip(numbers, found, strict=True) if name is None]
    if nameless:
        warn(
            f"{value.tag!r}: {len(nameless)} id(s), the first being {nameless[0]}, have no name "
            "and are stored under their numbers. Make `names` cover every id, or mark padding "
            "with -1."
        )
    return [
        None if n == _PADDING_ID else name or str(n) for n, name in zip(numbers, found, strict=True)
    ]


def _listed(ids: np.ndarray) -> list[int]:
    return dtypes.widen(ids).reshape(-1).tolist()


def _look_up(source: Any, number: int) -> str | None:
    try:
        if callable(source):
            name = source(number)
        elif number < 0 and not hasattr(source, "keys"):
            return None  # Python would count from the end, and give another item's name.
        else:
            name = source[number]
        if isinstance(name, bytes | os.PathLike):
            name = os.fsdecode(name)
        return None if name is None else str(name) or None
    except Exception:  # The caller's function; the item matters more than its name.
        return None
