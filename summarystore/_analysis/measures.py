"""Compares rows of statistics, where one log or both kept no array."""

import math

import numpy as np

from summarystore._analysis.results import Gap
from summarystore._analysis.tolerance import Tolerance
from summarystore._read.measures import Columns

_VALUES = ("min", "max", "mean", "rms", "zero_fraction")
_COUNTS = ("nan_count", "inf_count", "size")
_NAMES = (*_VALUES, *_COUNTS)
# A stored array is summed on the host, and statistics alone on the device, in another order.
_SUMMING_ERROR = 1e-5


def distances(a: Columns, b: Columns, tolerance: Tolerance) -> np.ndarray:
    """For each pair of rows and each measure, their distance, or 0 within the tolerance."""
    found = np.zeros((len(a["step"]), len(_NAMES)))
    largest = np.fmax(np.abs(b["min"]), np.abs(b["max"]))
    # Arrays whose elements are close can have means near zero that are not.
    typical = np.where(np.isnan(b["rms"]), largest, b["rms"])
    rounding = _SUMMING_ERROR * (a["alone"] != b["alone"])
    with np.errstate(all="ignore"):
        allowed = {
            "min": tolerance.rtol * np.abs(b["min"]),
            "max": tolerance.rtol * np.abs(b["max"]),
            "mean": (tolerance.rtol + rounding) * typical,
            "rms": (tolerance.rtol + rounding) * typical,
            "zero_fraction": tolerance.rtol,
        }
        for column, name in enumerate(_VALUES):
            # A measure that one side lacks is NaN, and so is not beyond anything.
            distance = np.abs(a[name] - b[name])
            found[:, column] = np.where(distance > tolerance.atol + allowed[name], distance, 0)
    for column, name in enumerate(_COUNTS, len(_VALUES)):
        found[(a[name] != b[name]) & (a[name] >= 0) & (b[name] >= 0), column] = math.inf
    return found


def gap(row: np.ndarray) -> Gap | None:
    """What one line of `distances` comes to."""
    values = row.tolist()
    names = [name for name, distance in zip(_NAMES, values, strict=True) if distance]
    return Gap(len(names), max(values), None, f"statistics: {', '.join(names)}") if names else None
