"""Sets the settings of a sweep's runs beside their results, for the `runs` command."""

import dataclasses
import json
import posixpath
from collections.abc import Sequence

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._format import dtypes
from summarystore._read import Reader, Selection, matches, require_matches

_REDUCTIONS = ("min", "max", "last")

_Table = dict[str, dict[str, object]]
"""For each column, the value of each run that has one."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """A table with a row for each run.

    Attributes:
        settings: The settings in which the runs differ, by name.
        metrics: The results that were asked for, by `<tag>:<reduction>`.
    """

    runs: list[str]
    settings: _Table
    metrics: _Table


def tabulate_sweep(reader: Reader, selection: Selection, metrics: Sequence[str]) -> Sweep:
    """Make the table of the selected runs.

    Args:
        reader: The log.
        selection: Its `runs` and `current` count.
        metrics: Each is a scalar's tag or a glob, which may end in ":min", ":max" or ":last".

    Raises:
        SummaryStoreError: A pattern matches no run or no scalar.
    """
    require_matches("run", selection.runs, reader.runs())
    runs = list(filter(selection.has_run, reader.runs()))
    return Sweep(
        runs=runs,
        settings=_differing_settings(reader, runs),
        metrics=_results(reader, runs, metrics, current=selection.current),
    )


def _differing_settings(reader: Reader, runs: Sequence[str]) -> _Table:
    own = {run: reader.hparams(run) for run in reader.runs()}
    table: _Table = {}
    for run in runs:
        # Keras keeps a trial's settings in its folder, and its curves in train/ and validation/.
        holder = run
        while not own.get(holder) and "/" in holder:
            holder = posixpath.dirname(holder)
        for name, value in own.get(holder, {}).items():
            table.setdefault(name, {})[run] = value
    # A run with no settings at all says nothing about which of them differ. If only one run has
    # any, they are all shown.
    described = len({run for values in table.values() for run in values})
    return {
        name: values
        for name, values in sorted(table.items())
        if described == 1
        or len(values) < described
        or len(set(map(_comparable, values.values()))) > 1
    }


def _comparable(value: object) -> str:
    # Other writers store every number as a float, and 64.0 is the same setting as 64.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, sort_keys=True)


def _results(
    reader: Reader, runs: Sequence[str], metrics: Sequence[str], *, current: bool
) -> _Table:
    curves = {run: set(reader.curves(run=run)) for run in runs} if metrics else {}
    names = sorted(set().union(*curves.values()))
    table: _Table = {}
    for metric in metrics:
        pattern, colon, reduction = metric.rpartition(":")
        if not colon or reduction not in _REDUCTIONS:  # A tag may hold a colon of its own.
            pattern, reduction = metric, "last"
        try:
            require_matches("scalar", [pattern], names)
        except SummaryStoreError as error:
            hint = " After the colon goes min, max or last." if ":" in pattern else ""
            raise SummaryStoreError(f"{error}{hint}") from None
        for name in [pattern] if pattern in names else [n for n in names if matches(n, pattern)]:
            table[f"{name}:{reduction}"] = {
                run: _reduce(values, reduction)
                for run in runs
                if name in curves[run]
                and len(values := reader.scalars(name, run, current=current)["value"])
            }
    return table


def _reduce(values: np.ndarray, reduction: str) -> object:
    """Pick one of a curve's values. NaN is passed over, so a run that diverged still has a best."""
    values = dtypes.widen(values)
    numbers = values[values == values]
    if reduction == "last" or not len(numbers):
        return values.item(-1)
    return numbers.item(numbers.argmin() if reduction == "min" else numbers.argmax())
