"""A run's settings, stored as JSON text."""

import argparse
import dataclasses
import enum
import json
import math
import struct
import time
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from summarystore import _jax
from summarystore._format import dtypes
from summarystore._format.wire import field
from summarystore._kinds.arrays import as_array
from summarystore._kinds.protocol import Content, Preview
from summarystore._kinds.text import Text

_MAX_DEPTH = 100
SESSION_TAG = "_hparams_/session_start_info"
# Fields of HParamsPluginData, SessionStartInfo, a map's entry and google.protobuf.Value.
_SESSION_START_INFO = 3
_HPARAMS, _START_TIME_KEY = 1, b"\x29"
_KEY, _VALUE = 1, 2
_NUMBER_KEY, _STRING, _BOOL_KEY = b"\x11", 3, b"\x20"


class HParams(Text):
    """A run's settings. Stock TensorBoard's HParams dashboard shows them beside its scalars.

    Args:
        values: A mapping, dataclass, named tuple, argparse namespace or `ConfigDict`, nested or
            not. What JSON cannot hold, such as a path, a function or NaN, is stored as a string.
    """

    kind = "hparams"
    extension = ".json"

    def __init__(self, values: Any) -> None:
        self.values = values

    def content(self, tag: str) -> Content:
        if _members(self.values) is None:
            raise TypeError(
                f"HParams {tag!r} has values of type {type(self.values).__name__}. Pass a mapping "
                "from name to value, or a dataclass."
            )
        text = json.dumps(_plain(self.values, tag, 0), indent=2, ensure_ascii=False) + "\n"
        return Content(np.frombuffer(_utf8(text), np.uint8))

    @staticmethod
    def settings(text: str | bytes) -> dict[str, Any]:
        """The stored JSON as a flat dict, with nested names joined by dots."""
        return dict(_columns(json.loads(text), ""))

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Mapping[str, Any], files: Sequence[bytes]
    ) -> Sequence[Preview]:
        # With no experiment declared, the dashboard takes each of the run's scalars as a metric.
        session = b"".join(
            field(_HPARAMS, field(_KEY, _utf8(name)) + field(_VALUE, _cell(value)))
            for name, value in cls.settings(items[0].tobytes()).items()
        )
        session += _START_TIME_KEY + struct.pack("<d", time.time())
        content = field(_SESSION_START_INFO, session)
        return [Preview("hparams", np.zeros((), np.float32), content, SESSION_TAG)]


def _utf8(text: str) -> bytes:
    """A lone surrogate becomes its escape, which JSON reads back."""
    return text.encode(errors="backslashreplace")


def _members(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {member.name: getattr(value, member.name) for member in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    for method in ("_asdict", "to_dict"):
        if hasattr(type(value), method) and isinstance(found := getattr(value, method)(), Mapping):
            return found
    return None


def _plain(value: Any, tag: str, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"HParams {tag!r} contains itself. Pass values without cycles.")
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(float(value))
    if (members := _members(value)) is not None:
        plain = {str(key): _plain(member, tag, depth + 1) for key, member in members.items()}
        if len(plain) < len(members):
            raise ValueError(f"HParams {tag!r} has keys that are equal as strings. Rename one.")
        return plain
    if isinstance(value, Set):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple | range):
        return [_plain(member, tag, depth + 1) for member in value]
    if hasattr(value, "__qualname__"):  # A function or class, whose str would hold an address.
        return value.__qualname__
    if hasattr(value, "__array__"):
        return _plain(_numbers(value, tag), tag, depth + 1)
    return str(value)


def _numbers(array: Any, tag: str) -> Any:
    if _jax.is_tracer(array):
        raise TypeError(
            f"HParams {tag!r} holds a traced value. Write it outside jit, or write that value as "
            "a scalar."
        )
    if keys := _jax.key_data(array):
        array = keys[0]
    if isinstance(array, np.ndarray | np.generic) and dtypes.name_of(array.dtype) is None:
        return array.tolist()
    values = dtypes.widen(np.asarray(as_array(array, tag)))
    # By way of text, so that a float32 of 0.1 is not shown as 0.10000000149011612.
    return (values.astype(str).astype(float) if values.dtype.kind == "f" else values).tolist()


def _columns(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _columns(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _cell(value: Any) -> bytes:
    """The dashboard knows only bools, float64 and strings."""
    if isinstance(value, bool):
        return _BOOL_KEY + bytes([value])
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= 1 << 53):
        return _NUMBER_KEY + struct.pack("<d", value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return field(_STRING, _utf8(text))


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_columns(settings, ""))
