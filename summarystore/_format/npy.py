"""`.npy` files that plain numpy loads, written piece by piece."""

import io
from collections.abc import Iterable, Iterator

import numpy as np

from summarystore._format import dtypes
from summarystore._format.framing import Buffer


def stream(
    shape: tuple[int, ...], dtype: np.dtype, pieces: Iterable[np.ndarray]
) -> Iterator[Buffer]:
    """The file of the array whose elements `pieces` give in row-major order, widened."""
    header = io.BytesIO()
    descr = np.lib.format.dtype_to_descr(dtypes.widened(dtype))
    np.lib.format.write_array_header_1_0(
        header, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    yield header.getvalue()
    for piece in pieces:
        yield dtypes.as_bytes(dtypes.widen(piece))


def encode(array: np.ndarray) -> bytes:
    return b"".join(stream(array.shape, array.dtype, [array]))
