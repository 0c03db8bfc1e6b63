"""The dtypes that can be stored, by the names that the format gives them."""

import functools

import numpy as np

from summarystore._errors import SummaryStoreError

TEXT = "utf8"
"""Stored as a vector of bytes, and read as one `str`."""

STRINGS = "strings"
"""An array of `str` objects."""

# The values are TensorFlow's DataType numbers.
_TENSORFLOW = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "int8": 6,
    "complex64": 8,
    "int64": 9,
    "bool": 10,
    "uint16": 17,
    "complex128": 18,
    "float16": 19,
    "uint32": 22,
    "uint64": 23,
}
_LONG_DOUBLES = {np.dtype(np.longdouble).name, np.dtype(np.clongdouble).name}


@functools.cache
def name_of(dtype: np.dtype) -> str | None:
    """Return the stored name of a numeric dtype, or None for any other."""
    if dtype.type.__module__.startswith("ml_dtypes") or dtype.kind in "biufc":
        return dtype.name
    return None


@functools.cache
def from_name(name: str) -> np.dtype:
    """Return the dtype of the elements stored under `name`."""
    if name == TEXT:
        return np.dtype(np.uint8)
    if name == STRINGS:
        return np.dtype(object)
    if name in _TENSORFLOW or name in _LONG_DOUBLES:
        return np.dtype(name)
    import ml_dtypes

    scalar_type = getattr(ml_dtypes, name, None)
    if isinstance(scalar_type, type) and issubclass(scalar_type, np.generic):
        return np.dtype(scalar_type)
    raise SummaryStoreError(
        f"The dtype {name!r} is unknown here. Upgrade ml_dtypes, or, for a long double, "
        "read the log on the kind of processor that wrote it."
    )


@functools.cache
def widened(dtype: np.dtype) -> np.dtype:
    """Return a dtype of plain numpy that holds every value of `dtype` exactly."""
    if not dtype.type.__module__.startswith("ml_dtypes"):
        return dtype
    if "complex" in dtype.name:
        return np.dtype(np.complex64)
    if "int" in dtype.name:
        return np.dtype(np.uint8 if dtype.name.startswith("u") else np.int8)
    return np.dtype(np.float32)


def widen(array: np.ndarray) -> np.ndarray:
    """Return `array` in a dtype of plain numpy, without a copy if it already has one."""
    with np.errstate(all="ignore"):  # Signalling NaNs are data too.
        return array.astype(widened(array.dtype), copy=False)


@functools.cache
def carrier(name: str) -> tuple[int, bool]:
    """Return the DataType that carries `name` in a TensorProto, and whether its elements match."""
    if name in _TENSORFLOW:
        return _TENSORFLOW[name], True
    if name == STRINGS:
        return _TENSORFLOW["uint8"], False
    unsigned = f"uint{from_name(name).itemsize * 8}"
    return _TENSORFLOW.get(unsigned, _TENSORFLOW["uint8"]), unsigned in _TENSORFLOW


def packed(array: np.ndarray) -> np.ndarray:
    """Return `array` little-endian and in row-major order, without a copy if it already is."""
    if array.dtype.byteorder == ">":
        return array.astype(array.dtype.newbyteorder("<"), order="C")
    return np.asarray(array, order="C")


def as_bytes(array: np.ndarray) -> memoryview:
    """Return the stored bytes of `array`, without a copy where it is already packed."""
    return packed(array).reshape(-1).view(np.uint8).data
