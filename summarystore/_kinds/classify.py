"""TEMPORARY: use `Value` and `value_of` from `summarystore._kinds`."""

from typing import Any, NamedTuple

from summarystore._kinds import value as new
from summarystore._kinds.value import curve_point, has_preview  # noqa: F401


class Value(NamedTuple):
    tag: str
    kind: Any
    content: Any
    arrays: Any
    names: Any = None
    mark: Any = None
    source: Any = None


def _old(value: new.Value) -> Value:
    return Value(*[getattr(value, name) for name in Value._fields])


def _new(value: Value) -> new.Value:
    return new.Value(**value._asdict())


def value_of(tag: str, given: Any) -> Value:
    return _old(new.value_of(tag, given))


def gradient_of(value: Value, tag: str) -> Value:
    return _old(_new(value).as_gradient(tag))


def holds_numbers(value: Value) -> bool:
    return _new(value).holds_numbers


def is_number(value: Value, *_: Any) -> bool:
    return _new(value).is_number


def stored_as(value: Value, shape: Any, dtype: Any) -> Any:
    found = _new(value).stored_as(shape, dtype)
    return found.kind, found.dtype, found.is_measured


def curves(value: Value, shape: Any, lane_ndim: int, replicas: bool) -> int:
    return _new(value).curve_count(shape, lane_ndim, replicas)


def warning(value: Value, items: Any) -> str | None:
    return _new(value).warning(items)
