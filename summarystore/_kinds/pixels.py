"""Draws arrays of any real dtype as 8-bit pixels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from summarystore._kinds.arrays import is_integer


def checked_range(value_range: Any, label: str) -> list[float]:
    try:
        low, high = map(float, value_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (low < high and math.isfinite(high - low)):
        raise ValueError(
            f"{label} has value_range={value_range!r}. Pass two finite Python numbers, the "
            "lower first, such as (-1, 1)."
        )
    return [low, high]


def draw(image: np.ndarray, value_range: Sequence[float] | None) -> np.ndarray:
    """Maps `value_range` to 0..255, clipping what lies outside. NaN is drawn as 0."""
    if value_range is None:
        if image.dtype == np.uint8:
            return image
        is_16_bit = image.dtype.name == "uint16"
        value_range = (0, 65535 if is_16_bit else 255 if is_integer(image.dtype) else 1)
    low, high = value_range
    with np.errstate(all="ignore"):
        scaled: np.ndarray = image.astype(np.float64 if image.itemsize > 4 else np.float32)
        scaled -= low
        scaled *= 255 / (high - low)
        np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled)
        return np.rint(scaled, out=scaled).astype(np.uint8)
