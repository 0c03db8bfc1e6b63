"""`HParams`, which stores a run's settings as JSON text."""

import argparse
import dataclasses
import enum
import json
import math
import re
import struct
import sys
import time
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from summarystore import _arrays
from summarystore._format import dtypes
from summarystore._format.wire import field
from summarystore._kinds.arrays import as_widened
from summarystore._kinds.protocol import ArrayLike, Attrs, Content, Preview
from summarystore._kinds.text import Text

SESSION_TAG = "_hparams_/session_start_info"
"""The tag under which stock TensorBoard looks for a run's settings."""

_MAX_DEPTH = 100
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")

# The dashboard's protocol buffers are written by hand, so that TensorBoard need not be imported.
# These are field numbers, or for a field of fixed size its whole key.
_SESSION_START_INFO = 3  # In HParamsPluginData.
_HPARAMS, _START_TIME_KEY = 1, b"\x29"  # In SessionStartInfo.
_KEY, _VALUE = 1, 2  # In an entry of a map.
_NUMBER_KEY, _STRING, _BOOL_KEY = b"\x11", 3, b"\x20"  # In google.protobuf.Value.


class HParams(Text):
    """Wraps a run's settings, which are stored as JSON text and extract as `.json`.

    Stock TensorBoard's HParams dashboard gets a column for each setting, with nested names joined
    by ".", and takes the run's scalars as its metrics. It shows only a run's first `HParams`, so
    write all the settings at once. The log keeps every one.

    Args:
        values: A mapping, dataclass, named tuple, argparse namespace, `ConfigDict` or Hydra's
            `DictConfig`, nested or not, with no traced value in it. An object that has a `to_dict`
            method is stored as what that returns. Other sequences, sets and arrays become lists.
            Enum members, functions and classes become their names. NaN, infinity and anything else
            that JSON cannot hold, such as a path, become strings, without any memory address.
            Hydra's interpolations are resolved, and a value that is still missing is "???".

    Raises:
        TypeError: From `write`, if `values` is of another type or holds a traced value.
        ValueError: From `write`, if it contains itself or has keys that are equal as strings.

    Example:
        ```python
        writer.write(0, {"config": ss.HParams({"lr": 3e-4, "model": {"depth": 4}})})
        ```
    """

    kind = "hparams"
    extension = ".json"

    def __init__(self, values: object) -> None:
        self.values = values

    def content(self, tag: str) -> Content:
        if _as_mapping(self.values) is None:
            raise TypeError(
                f"HParams {tag!r} has values of type {type(self.values).__name__}. Pass a mapping "
                "from name to value, or a dataclass."
            )
        text = json.dumps(_as_json(self.values, tag, 0), indent=2, ensure_ascii=False) + "\n"
        return Content(np.frombuffer(_utf8(text), np.uint8))

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        # With no experiment declared, the dashboard takes each of the run's scalars as a metric.
        session = b"".join(
            field(_HPARAMS, field(_KEY, _utf8(name)) + field(_VALUE, _dashboard_cell(value)))
            for name, value in flattened(json.loads(items[0].tobytes())).items()
        )
        session += _START_TIME_KEY + struct.pack("<d", time.time())
        content = field(_SESSION_START_INFO, session)
        nothing = np.zeros((), np.float32)
        return [Preview(plugin="hparams", tensor=nothing, content=content, tag=SESSION_TAG)]


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings as one dict, with their names joined by dots."""
    flat = {}
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            flat.update(flattened(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """Return the members of any of the usual holders of settings, and None for other values."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    # An object's own method comes before its fields, because it may hide secrets. That of Hugging
    # Face's `TrainingArguments` hides the access token.
    for method in ("_asdict", "to_dict"):
        if hasattr(type(value), method) and isinstance(found := getattr(value, method)(), Mapping):
            return found
    if dataclasses.is_dataclass(value):
        return {member.name: getattr(value, member.name) for member in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    return None


def _as_json(value: Any, tag: str, depth: int) -> object:
    """Return `value` in the types that JSON holds."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"HParams {tag!r} contains itself. Pass values without cycles.")
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        # Going through Hydra's config member by member would raise at a value that is missing.
        value = omegaconf.OmegaConf.to_container(value, resolve=True)
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(float(value))
    if (members := _as_mapping(value)) is not None:
        plain = {str(key): _as_json(member, tag, depth + 1) for key, member in members.items()}
        if len(plain) < len(members):
            raise ValueError(f"HParams {tag!r} has keys that are equal as strings. Rename one.")
        return plain
    if isinstance(value, Set):
        value = sorted(value, key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [_as_json(member, tag, depth + 1) for member in value]
    if hasattr(value, "__qualname__"):  # The str of a function would hold its address.
        return value.__qualname__
    if hasattr(value, "__array__"):
        return _as_json(_elements(value, tag), tag, depth + 1)
    # An address differs in every process, so equal settings would seem to differ between runs.
    return _ADDRESS.sub("", str(value))


def _elements(array: ArrayLike, tag: str) -> object:
    if _arrays.is_tracer(array):
        raise TypeError(
            f"HParams {tag!r} holds a traced value. Write it outside jit, or write that value as "
            "a scalar."
        )
    if keys := _arrays.key_data(array):
        array, _ = keys
    if isinstance(array, np.ndarray | np.generic) and dtypes.name_of(array.dtype) is None:
        return array.tolist()
    values = as_widened(array, tag)
    # Floats go by way of text, so that a float32 of 0.1 is not shown as 0.10000000149011612.
    return (values.astype(str).astype(float) if values.dtype.kind == "f" else values).tolist()


def _dashboard_cell(value: object) -> bytes:
    """Encode a setting for the dashboard, which knows only bools, float64 and strings."""
    if isinstance(value, bool):
        return _BOOL_KEY + bytes([value])
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= 1 << 53):
        return _NUMBER_KEY + struct.pack("<d", value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return field(_STRING, _utf8(text))


def _utf8(text: str) -> bytes:
    """Encode text. A lone surrogate becomes its escape, which JSON reads back."""
    return text.encode(errors="backslashreplace")
