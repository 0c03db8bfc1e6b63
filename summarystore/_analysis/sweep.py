"""Sets the settings of a sweep's runs beside their results, for the `runs` command."""

import dataclasses
import json
import posixpath
import re
from collections.abc import Sequence

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._format import dtypes
from summarystore._read.patterns import require_matches
from summarystore._read.reader import Reader
from summarystore._read.selection import Selection

_REDUCTIONS = ("min", "max", "last")

_Table = dict[str, dict[str, object]]
"""For each column, the value of each run that has one."""
_Settings = dict[str, dict[str, object]]
"""For each run, its settings by name."""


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

    def sorted_by(self, column: str, *, descending: bool) -> "Sweep":
        """Return the table in the order of a column. NaN and missing values always come last."""
        columns: _Table = {**self.settings, **self.metrics, "run": {run: run for run in self.runs}}
        values = columns.get(column, columns.get(f"{column}:last"))
        if values is None:
            known = ", ".join(map(repr, columns))
            raise SummaryStoreError(f"There is no column {column!r} to sort by. There are {known}.")
        ranks = {run: _rank(value) for run, value in values.items() if value == value}
        ranked = sorted(ranks, key=ranks.__getitem__, reverse=descending)
        return dataclasses.replace(self, runs=ranked + [r for r in self.runs if r not in ranks])


def _rank(value: object) -> tuple[bool, float, list[str | int]]:
    """Put text before numbers, and "run2" before "run10", as the tab's table does."""
    if isinstance(value, int | float):
        return True, value, []
    parts = re.split(r"(\d{1,100})", str(value).casefold())
    return False, 0, [int(part) if n % 2 else part for n, part in enumerate(parts)]


def tabulate_sweep(reader: Reader, selection: Selection, metrics: Sequence[str]) -> Sweep:
    """Make the table of the selected runs.

    Args:
        reader: The log.
        selection: Its `runs` and `current` count.
        metrics: Each is a scalar's tag or a glob, which may end in ":min", ":max" or ":last".

    Raises:
        SummaryStoreError: A pattern matches no run or no scalar.
    """
    chosen = require_matches("run", selection.runs, reader.runs())
    settings = {run: reader.hparams(run) for run in reader.runs()}
    parts = _hparams_folders(reader, settings)
    for run, folders in parts.items():
        settings[run] = settings[run] | settings[folders[0]]
    joined = {folder for run in chosen.intersection(parts) for folder in parts[run]}
    runs = [run for run in reader.runs() if run in chosen and run not in joined]
    sources = {run: [run, *parts.get(run, ())] for run in runs}
    return Sweep(
        runs=runs,
        settings=_differing_settings(settings, runs),
        metrics=_results(reader, sources, metrics, current=selection.current),
    )


def _parent(run: str) -> str:
    return posixpath.dirname(run) or "."


def _hparams_folders(reader: Reader, settings: _Settings) -> dict[str, list[str]]:
    """By run, the folders just below it in which `add_hparams` put its settings and results.

    Such a folder holds a single step. If those of one run differ in their settings, then one writer
    reported several trials, and each keeps a row of its own.
    """
    below: dict[str, list[str]] = {}
    for run in settings:
        if settings[run] and run != "." and len(reader.steps(run=run)) == 1:
            below.setdefault(_parent(run), []).append(run)
    return {
        run: folders
        for run, folders in below.items()
        if run in settings
        and reader.curves(run=run)
        and len({_comparable(settings[folder]) for folder in folders}) == 1
    }


def _differing_settings(settings: _Settings, runs: Sequence[str]) -> _Table:
    table: _Table = {}
    for run in runs:
        # Keras keeps a trial's settings in its folder, and its curves in train/ and validation/.
        holder = run
        while not settings.get(holder) and holder != ".":
            holder = _parent(holder)
        for name, value in settings.get(holder, {}).items():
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
    reader: Reader, sources: dict[str, list[str]], metrics: Sequence[str], *, current: bool
) -> _Table:
    """`sources` has the runs behind each row. The first one's curve outranks those of the rest."""
    runs = [run for of_row in sources.values() for run in of_row] if metrics else []
    curves = {run: set(reader.curves(run=run)) for run in runs}

    def values(name: str, row: str) -> np.ndarray:
        holders = [row] if name in curves[row] else [r for r in sources[row] if name in curves[r]]
        parts = [reader.scalars(name, run, current=current)["value"] for run in holders]
        return np.concatenate(parts) if parts else np.zeros(0)

    names = set[str]().union(*curves.values())
    table: _Table = {}
    for metric in metrics:
        pattern, colon, reduction = metric.rpartition(":")
        if not colon or reduction not in _REDUCTIONS:  # A tag may hold a colon of its own.
            pattern, reduction = metric, "last"
        try:
            matching = require_matches("scalar", [pattern], names)
        except SummaryStoreError as error:
            hint = " After the colon goes min, max or last." if ":" in pattern else ""
            raise SummaryStoreError(f"{error}{hint}") from None
        for name in sorted(matching):
            table[f"{name}:{reduction}"] = {
                row: _reduce(found, reduction) for row in sources if len(found := values(name, row))
            }
    return table


def _reduce(values: np.ndarray, reduction: str) -> object:
    """Pick one of a curve's values. NaN is passed over, so a run that diverged still has a best."""
    values = dtypes.widen(values)
    numbers = values[values == values]
    if reduction == "last" or not len(numbers):
        return values.item(-1)
    return numbers.item(numbers.argmin() if reduction == "min" else numbers.argmax())
