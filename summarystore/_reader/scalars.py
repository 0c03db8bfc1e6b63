"""Scalars as columns, straight from the index."""

from typing import NamedTuple

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._format import dtypes
from summarystore._reader.catalog import Catalog


class ScalarBlock(NamedTuple):
    """Scalars in order. `values` has a pair for each dtype: positions, and the values there."""

    tags: np.ndarray
    steps: np.ndarray
    wall_times: np.ndarray
    values: list[tuple[np.ndarray, np.ndarray]]


def block(catalog: Catalog, numbers: np.ndarray) -> ScalarBlock:
    entries = catalog.entries[numbers]
    wall_times = catalog.scalar_column(numbers, "wall_time")
    bits = catalog.scalar_column(numbers, "bits").view(np.uint8).reshape(-1, 8)
    names = sorted({catalog.series[n][2] for n in np.flatnonzero(np.bincount(entries["series"]))})
    values = []
    for name in names:
        has_dtype = np.array([dtype == name for _, _, dtype in catalog.series])
        positions, dtype = np.flatnonzero(has_dtype[entries["series"]]), dtypes.from_name(name)
        column = np.zeros(len(positions), dtype)
        if dtype.itemsize <= 8:
            column[:] = np.ascontiguousarray(bits[positions, : dtype.itemsize]).view(dtype)[:, 0]
        for number in np.flatnonzero(entries["chunks"][positions]):
            summary = catalog.summary(int(numbers[positions[number]]))
            if summary.shape or name == dtypes.TEXT:
                raise CorruptDataError(f"{summary.tag!r} is called a scalar, and is not one.")
            column[number], wall_times[positions[number]] = summary.read(), summary.wall_time
        values.append((positions, column))
    tags = np.array([tag for tag, _, _ in catalog.series], object)[entries["series"]]
    return ScalarBlock(tags, np.ascontiguousarray(entries["step"]), wall_times, values)


def columns(found: ScalarBlock) -> dict[str, np.ndarray]:
    """The block with its values in one array, of a dtype that plots and data frames take."""
    parts = [(positions, dtypes.widen(column)) for positions, column in found.values]
    value = np.zeros(len(found.steps), np.result_type(*[column for _, column in parts]))
    with np.errstate(all="ignore"):
        for positions, column in parts:
            value[positions] = column
    return {"step": found.steps, "wall_time": found.wall_times, "value": value}
