"""Turns torch tensors into numpy arrays, without being the one to import torch."""

import sys
from typing import Any

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._format import dtypes


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_numpy(tensor: Any, tag: str) -> np.ndarray:
    """The same elements in the same dtype, sharing the memory of a dense tensor on the CPU."""
    torch = sys.modules["torch"]
    try:
        tensor = tensor.detach().cpu()
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        tensor = tensor.resolve_conj().resolve_neg()
        name = str(tensor.dtype).removeprefix("torch.")
        if name == "complex32":
            tensor = tensor.to(torch.complex64)
        elif name == "bfloat16" or name.startswith("float8"):
            bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
            return bits.numpy().view(dtypes.from_name(name))
        return tensor.numpy()
    except (TypeError, ValueError, RuntimeError, SummaryStoreError) as error:
        raise TypeError(
            f"{tag!r} is a torch tensor whose elements cannot be read ({error}). Pass a plain "
            "tensor that holds data, such as the full_tensor() of a DTensor."
        ) from None
