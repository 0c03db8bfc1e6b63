"""Converts the arguments of every kind to arrays, and checks their dtypes.

Nothing here looks at the elements of a JAX array, which may be a tracer. torch is never imported:
if the user has not imported it, no value can be one of its tensors.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from summarystore import _arrays
from summarystore._errors import SummaryStoreError
from summarystore._format import dtypes
from summarystore._kinds.protocol import ArrayLike


def as_array(value: Any, tag: str) -> ArrayLike:
    """Return `value` as a numpy array, or as it is if it is a tracer or lives on a device.

    Raises:
        TypeError: It is not one array of numbers.
    """
    if isinstance(value, _arrays.Sharded):
        return _arrays.Sharded(as_array(value.data, tag), value.spec)
    if type(value) is not np.ndarray and not _arrays.is_array(value):
        value = _to_numpy(value, tag)
    if not isinstance(value.dtype, np.dtype) or dtypes.name_of(value.dtype) is None:
        raise TypeError(
            f"{tag!r} has dtype {value.dtype}, which is not numeric. Convert it with astype(), "
            "or write text as a str."
        )
    return value


def _to_numpy(value: Any, tag: str) -> np.ndarray:
    if _is_torch_tensor(value):
        return _from_torch(value, tag)
    if type(value).__name__ in ("MaskedArray", "MaskedConstant"):
        raise TypeError(
            f"{tag!r} is a masked array, whose mask would be lost. Write its .filled(), or its "
            ".data and .mask under two tags."
        )
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        raise TypeError(f"{tag!r} is an int beyond 64 bits. Write it as a float or a str.")
    if isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"{tag!r} is {type(value).__name__}. Wrap it in File(data, name).")
    is_built_in = isinstance(value, int | float | complex | list | tuple | range)
    if not (is_built_in or hasattr(value, "__array__")):
        raise TypeError(
            f"{tag!r} is of type {type(value).__name__}, which cannot be stored. Pass a number, "
            "an array, a str, a wrapper such as Image, or a pytree of them."
        )
    if is_list(value) and _is_torch_tensor(value[0]):
        value = [_to_numpy(member, tag) for member in value]
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{tag!r} does not convert to one array ({error}). Stack it into an array first."
        ) from None


def _is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_torch(tensor: Any, tag: str) -> np.ndarray:
    """Return the same elements in the same dtype. A dense tensor on the CPU is not copied."""
    torch = sys.modules["torch"]
    try:
        tensor = tensor.detach().cpu()
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        tensor = tensor.resolve_conj().resolve_neg()
        name = str(tensor.dtype).removeprefix("torch.")
        if name == "complex32":  # numpy has no such dtype, and complex64 holds it exactly.
            tensor = tensor.to(torch.complex64)
        elif name == "bfloat16" or name.startswith("float8"):  # `numpy()` refuses these.
            bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
            return bits.numpy().view(dtypes.from_name(name))
        return tensor.numpy()
    except (TypeError, ValueError, RuntimeError, SummaryStoreError) as error:
        raise TypeError(
            f"{tag!r} is a torch tensor whose elements cannot be read ({error}). Pass a plain "
            "tensor that holds data, such as the full_tensor() of a DTensor."
        ) from None


def as_widened(value: object, tag: str) -> np.ndarray:
    """Return `value` on the host, in a dtype that numpy can compute with."""
    return dtypes.widen(np.asarray(as_array(value, tag)))


def as_leaf(value: Any) -> Any:
    """Turn a list of numbers into one array, so that jit does not trace each of them.

    Anything else is returned as it is, for `content` to refuse, which knows the tag.
    """
    if isinstance(value, list | tuple | range) or hasattr(value, "to_numpy"):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            array = np.asarray(value)
            if dtypes.name_of(array.dtype):
                return array
    return value


def is_integer(dtype: np.dtype) -> bool:
    return dtypes.widened(dtype).kind in "iu"


def is_real(dtype: np.dtype) -> bool:
    return dtypes.widened(dtype).kind != "c"


def whole_number(value: Any, least: int, most: int) -> int | None:
    """Return `value` as an int, or None if it is traced, not whole, or out of bounds."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and value == int(value) and least <= value <= most:
            return int(value)
    return None


# Outside jit, a batch may be a list of arrays that differ in size.


def is_list(value: object) -> bool:
    """Say whether `value` is a list or tuple with something in it."""
    return isinstance(value, list | tuple) and len(value) > 0


def each_on_host(values: Sequence[object], subject: str, tag: str) -> list[np.ndarray]:
    """Return each of `values` as a numpy array. `subject` begins the message for traced ones."""
    if any(map(_arrays.is_tracer, values)):
        raise TypeError(
            f"{subject} as a list of traced arrays. Stack them into one array; if they differ in "
            "size, pad them first, and pass sizes= for pictures or the label -1 for boxes."
        )
    return [np.asarray(as_array(value, tag)) for value in values]


def padded(arrays: Sequence[np.ndarray], fill: int = 0) -> np.ndarray:
    """Stack arrays, each in the first corner of an item that is just large enough for them all."""
    shape = np.max([array.shape for array in arrays], axis=0)
    # Empty arrays are passed over, since an empty list has a dtype that nobody chose.
    dtype = np.result_type(*({array.dtype for array in arrays if array.size} or [arrays[0].dtype]))
    if fill < 0 and dtype.kind in "bu":
        dtype = np.dtype(np.int64)
    batch = np.zeros((len(arrays), *shape), dtype)
    if fill:  # Zeros that are never touched take no memory.
        batch.fill(fill)
    for item, array in zip(batch, arrays, strict=True):
        item[tuple(map(slice, array.shape))] = array
    return batch
