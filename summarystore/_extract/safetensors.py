"""One array as a .safetensors file, written piece by piece."""

import json
import math
from collections.abc import Iterator

import numpy as np

from summarystore._format import dtypes
from summarystore._read import Summary, body_of
from summarystore._storage import Buffer

EXTENSION = ".safetensors"

_METADATA = "__metadata__"
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def dtype_for(dtype: np.dtype) -> np.dtype | None:
    """Returns `dtype`, or else its exact widening, or None if safetensors has neither."""
    return next((d for d in (dtype, dtypes.widened(dtype)) if d.name in _CODES), None)


def stream(summary: Summary, item: int) -> Iterator[Buffer]:
    """Yields a file that holds one tensor, under its tag."""
    dtype, shape = dtype_for(summary.dtype), body_of(summary).item_shape(item)
    assert dtype is not None
    key = summary.tag.encode(errors="backslashreplace").decode()
    header = json.dumps(
        {
            _METADATA: {"step": str(summary.step), "dtype": summary.dtype.name},
            f"{key}_" if key == _METADATA else key: {
                "dtype": _CODES[dtype.name],
                "shape": shape,
                "data_offsets": [0, math.prod(shape) * dtype.itemsize],
            },
        }
    ).encode()
    header += b" " * (-len(header) % 8)  # Loaders map the data, and need it aligned.
    yield len(header).to_bytes(8, "little") + header
    for block in body_of(summary).blocks(item):
        yield dtypes.as_bytes(block if block.dtype == dtype else dtypes.widen(block))
