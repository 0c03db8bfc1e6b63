"""Arrays of random bits, in every dtype that can be stored."""

import math

import ml_dtypes
import numpy as np

NUMPY_DTYPES = sorted(
    {np.dtype(code).name for code in "?" + np.typecodes["AllFloat"] + np.typecodes["AllInteger"]}
)
ML_DTYPES = sorted(
    name
    for name, value in vars(ml_dtypes).items()
    if isinstance(value, type) and issubclass(value, np.generic)
)
DTYPES = [np.dtype(name) for name in NUMPY_DTYPES] + [
    np.dtype(getattr(ml_dtypes, n)) for n in ML_DTYPES
]


def random_bits(rng, dtype, shape):
    """Any bit pattern, so NaNs with payloads and subnormals too."""
    dtype = np.dtype(dtype)
    bits = rng.integers(
        0, 2 if dtype.kind == "b" else 256, math.prod(shape) * dtype.itemsize, np.uint8
    )
    return bits.view(dtype).reshape(shape)


def few_bits(rng, dtype, shape):
    """Elements that compress: a few random bit patterns, among them a NaN with a payload."""
    patterns = random_bits(rng, dtype, (8,))
    if patterns.dtype.kind != "b":
        patterns[:1].view(np.uint8)[:] = 0xFF
    rows = patterns.view(np.uint8).reshape(8, -1)[rng.integers(0, 8, math.prod(shape))]
    return rows.view(dtype).reshape(shape)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()
