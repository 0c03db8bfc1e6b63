"""When two numbers count as equal."""

import dataclasses

import numpy as np

from summarystore._format import dtypes


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """As in `numpy.isclose`, `a` may be `atol + rtol * abs(b)` away from `b`."""

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < float("inf"):
                raise ValueError(f"{name} is {value!r}. Pass a finite number, 0 or above.")

    def excess(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions at which two flat arrays of any dtypes differ, and by how much."""
        if a.dtype.kind in "OSU" or b.dtype.kind in "OSU":
            positions = np.flatnonzero(a.astype(object) != b.astype(object))
            return positions, np.full(len(positions), np.inf)
        a, b = dtypes.widen(a), dtypes.widen(b)
        is_mixed = (a.dtype.kind in "iu") != (b.dtype.kind in "iu")
        wide = np.result_type(a, b, np.longdouble if _is_long(a) or _is_long(b) else np.float64)
        if is_mixed:  # numpy would round a large integer to compare it with a float.
            a, b = a.astype(wide), b.astype(wide)
        with np.errstate(all="ignore"):
            positions = np.flatnonzero((a != b) & ((a == a) | (b == b)))
            a, b = a[positions].astype(wide), b[positions].astype(wide)
            distances = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
            # Where a long double is a double, large integers that differ can come out equal.
            distances[distances == 0] = 1
            beyond = np.isinf(distances) | (distances > self.atol + self.rtol * np.abs(b))
            return positions[beyond], distances[beyond].astype(np.float64)


def _is_long(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and array.itemsize == 8
