"""Reads a `TensorProto` however it was filled, without TensorFlow.

Its values may be packed as bytes or listed in a field of their type, and a short list stands for a
longer one by repeating its last value. A few bytes can thus claim any size, so shapes are bounded
before anything is allocated.
"""

import csv
import io
import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._format import dtypes
from summarystore._salvage import evidence

if TYPE_CHECKING:
    from tensorboard.compat.proto.tensor_pb2 import TensorProto

DT_STRING = 7
MAX_FILLED_BYTES = 64 << 20
"""How many bytes a tensor may leave to be filled in by repetition."""

_MAX_RANK = 64
_MAX_EXTENT = 1 << 48
_MAX_EMPTY_ROWS = 1 << 24
_NAMES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    9: "int64",
    10: "bool",
    11: "int8",
    12: "uint8",
    13: "int32",
    14: "bfloat16",
    15: "int16",
    16: "uint16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz",
    29: "int4",
    30: "uint4",
}
# Writers disagree on which field goes with which dtype, so whichever is filled is used.
_FIELDS = {
    "float_val": np.float32,
    "double_val": np.float64,
    "int_val": np.int32,
    "int64_val": np.int64,
    "half_val": np.int32,
    "bool_val": np.bool_,
    "uint32_val": np.uint32,
    "uint64_val": np.uint64,
    "scomplex_val": np.float32,
    "dcomplex_val": np.float64,
}


def dtype_name(tensor: "TensorProto") -> str | None:
    """Name a numeric tensor's dtype. Return None for strings, and for what is not an array."""
    return _NAMES.get(tensor.dtype)


def shape_of(tensor: "TensorProto") -> tuple[int, ...]:
    shape = tuple([dimension.size for dimension in tensor.tensor_shape.dim[: _MAX_RANK + 1]])
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0:
        raise CorruptDataError(f"a tensor has the impossible shape {shape!r:.80}")
    # An empty tensor takes no bytes, but whatever walks it visits each row before the empty axis.
    empty_rows = math.prod(itertools.takewhile(bool, shape)) if 0 in shape else 0
    if math.prod(length or 1 for length in shape) > _MAX_EXTENT or empty_rows > _MAX_EMPTY_ROWS:
        raise CorruptDataError(f"a tensor claims the shape {shape!r:.80}, beyond the limit")
    return shape


def listed(tensor: "TensorProto") -> np.ndarray:
    """Return the values that a numeric tensor spells out, once they are known to fit its shape."""
    dtype, shape = dtypes.from_name(_NAMES[tensor.dtype]), shape_of(tensor)
    count = math.prod(shape)
    if content := tensor.tensor_content or tensor.float8_val:
        if len(content) != count * dtype.itemsize:
            raise CorruptDataError(f"{len(content)} bytes are not {dtype.name} of shape {shape}")
        values = np.frombuffer(content, np.uint8)
        return values != 0 if dtype == np.bool_ else values.view(dtype)
    values = _typed_values(tensor, dtype)
    if len(values) > count:
        raise CorruptDataError(f"{len(values)} values do not fit the shape {shape}")
    if (count - len(values)) * dtype.itemsize > MAX_FILLED_BYTES:
        raise CorruptDataError(
            f"a tensor of {len(values)} values claims the shape {shape}, beyond the limit"
        )
    return values


def filled(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the array that these listed values stand for."""
    if len(values) < math.prod(shape):
        whole = np.zeros(math.prod(shape), values.dtype)
        if len(values):
            whole[: len(values)], whole[len(values) :] = values, values[-1]
        values = whole
    return values.reshape(shape)


def numbers(tensor: "TensorProto") -> np.ndarray:
    return filled(listed(tensor), shape_of(tensor))


def _typed_values(tensor: "TensorProto", dtype: np.dtype) -> np.ndarray:
    name = next((name for name in _FIELDS if getattr(tensor, name)), None)
    if name is None:
        return np.zeros(0, dtype)
    values: np.ndarray = np.array(getattr(tensor, name), _FIELDS[name])
    if name == "half_val" and dtype.itemsize == 2:
        if values.min() >= -0x8000 and values.max() <= 0xFFFF:
            return values.astype(np.uint16).view(dtype)
        values = values.view(np.float32)  # PyTorch files the bits of a float32 here.
    elif name.endswith("complex_val"):
        if len(values) % 2 or dtype.kind != "c":
            raise CorruptDataError(f"a {dtype.name} tensor holds malformed complex numbers")
        values = values.view(f"c{2 * values.itemsize}")
    with np.errstate(all="ignore"):
        return values.astype(dtype, copy=False)


def strings(tensor: "TensorProto") -> list[bytes]:
    """Return the elements of a string tensor, flat."""
    shape = shape_of(tensor)
    count = math.prod(shape)
    content = tensor.tensor_content
    found = _unpack_strings(content, count) if content else list(tensor.string_val)
    if len(found) < count:
        last = found[-1] if found else b""
        # Each repeat costs a list entry and a cell of output, however short it is.
        if (count - len(found)) * (len(last) + 1024) > MAX_FILLED_BYTES:
            raise CorruptDataError(
                f"a tensor of {len(found)} strings claims the shape {shape}, beyond the limit"
            )
        found += [last] * (count - len(found))
    return found


def text(tensor: "TensorProto") -> bytes:
    """Return one string as it is, and several as tab-separated rows, quoted where needed."""
    cells, shape = strings(tensor), shape_of(tensor)
    if len(cells) == 1:
        return cells[0]
    width = max(shape[-1], 1) if len(shape) > 1 else 1
    out = io.StringIO()
    # Latin-1 maps bytes to characters one to one, so invalid UTF-8 passes through.
    decoded = [cell.decode("latin-1") for cell in cells]
    csv.writer(out, delimiter="\t", lineterminator="\n").writerows(
        decoded[first : first + width] for first in range(0, len(decoded), width)
    )
    return out.getvalue().encode("latin-1")


def _unpack_strings(content: bytes, count: int) -> list[bytes]:
    """Read TensorFlow's packed form: every length as a varint, then every string."""
    lengths: list[int] = []
    position = 0
    while len(lengths) < count and (number := evidence.varint(content, position)):
        length, position = number
        lengths.append(length)
    if len(lengths) != count or position + sum(lengths) != len(content):
        raise CorruptDataError(f"{len(content)} bytes are not {count} strings")
    bounds = itertools.accumulate(lengths, initial=position)
    return [content[start:end] for start, end in itertools.pairwise(bounds)]
