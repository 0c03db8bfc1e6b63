"""`summarystore runs`: a sweep's settings beside its results."""

from __future__ import annotations

import json
import math
import posixpath
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from summarystore._cli import arguments, results, terminal
from summarystore._cli.results import Exit

if TYPE_CHECKING:
    import numpy as np

    from summarystore._read import LogReader

Sweep = dict[str, dict[str, Any]]
"""For each column, the value of each run that has one."""

_REDUCTIONS = ("min", "max", "last")

_EXAMPLES = """\
examples:
  summarystore runs sweep --metric val/loss:min --metric 'val/acc*:max'
  summarystore runs sweep --metric val/loss --csv > sweep.csv"""


def add_to(commands: arguments.Commands) -> None:
    parser = arguments.command(
        commands,
        "runs",
        _execute,
        "compare the runs of a sweep",
        "Prints a row for each run, with the settings that differ and the metrics asked for.",
        examples=_EXAMPLES,
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        type=_metric,
        metavar="TAG[:HOW]",
        help="a scalar's tag or a glob, and min, max or last (the default); may be repeated",
    )
    parser.add_argument("--csv", action="store_true", help="print the result as CSV")
    arguments.add_filters(parser, only={"--run", "--current"})


def _metric(text: str) -> tuple[str, str]:
    tag, colon, how = text.rpartition(":")
    return (tag, how) if colon and how in _REDUCTIONS else (text, "last")


def _execute(options: Namespace) -> Exit:
    from summarystore._read.selection import require_matches

    if options.csv and options.json:
        options.usage_error("choose one of --csv and --json")
    reader, selection = arguments.open_source(options), arguments.selection(options)
    require_matches("run", selection.runs, reader.runs())
    runs = list(filter(selection.has_run, reader.runs()))
    settings = _differing_settings(reader, runs)
    metrics = _metrics(reader, runs, options.metric, options.current)
    losses = selection.relevant(reader.losses)
    columns = [*settings.items(), *metrics.items()]
    if options.csv:
        terminal.write_file(_csv(runs, columns).decode())
        return results.show(options, {}, [], losses)
    rows = [
        {"run": run, "settings": _row(settings, run), "metrics": _row(metrics, run)} for run in runs
    ]
    return results.show(options, {"runs": rows}, _lines(runs, columns, len(metrics)), losses)


def _differing_settings(reader: LogReader, runs: Sequence[str]) -> Sweep:
    own = {run: reader.hparams(run) for run in reader.runs()}
    columns: Sweep = {}
    for run in runs:
        # Keras keeps a trial's settings in its folder, and its curves in train/ and validation/.
        holder = run
        while not own.get(holder) and "/" in holder:
            holder = posixpath.dirname(holder)
        for name, value in own.get(holder, {}).items():
            columns.setdefault(name, {})[run] = value
    # A run with no settings at all says nothing about which of them differ.
    # A lone run's are all shown.
    described = len({run for values in columns.values() for run in values})
    return {
        name: values
        for name, values in sorted(columns.items())
        if described == 1
        or len(values) < described
        or len(set(map(_comparable, values.values()))) > 1
    }


def _comparable(value: Any) -> str:
    """Other writers store every number as a float."""
    is_whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if is_whole else value, sort_keys=True)


def _metrics(
    reader: LogReader, runs: Sequence[str], asked: Sequence[tuple[str, str]], current: bool
) -> Sweep:
    from summarystore._errors import SummaryStoreError
    from summarystore._read.selection import matches, require_matches

    curves = {run: set(reader.curves(run=run)) for run in runs} if asked else {}
    names = sorted(set().union(*curves.values()))
    columns: Sweep = {}
    for pattern, how in asked:
        try:
            require_matches("scalar", [pattern], names)
        except SummaryStoreError as error:
            hint = " After the colon goes min, max or last." if ":" in pattern else ""
            raise SummaryStoreError(f"{error}{hint}") from None
        for name in [pattern] if pattern in names else [n for n in names if matches(n, pattern)]:
            columns[f"{name}:{how}"] = {
                run: _reduce(values, how)
                for run in runs
                if name in curves[run]
                and len(values := reader.scalars(name, run, current=current)["value"])
            }
    return columns


def _reduce(values: np.ndarray, how: str) -> Any:
    """A run that ends in NaN still has a best value."""
    from summarystore._format import dtypes

    values = dtypes.widen(values)
    numbers = values[values == values]
    if how == "last" or not len(numbers):
        return values.item(-1)
    return numbers.item(numbers.argmin() if how == "min" else numbers.argmax())


def _row(columns: Sweep, run: str) -> dict[str, Any]:
    return {name: results.json_number(values.get(run)) for name, values in columns.items()}


def _csv(runs: Sequence[str], columns: Sequence[tuple[str, Mapping[str, Any]]]) -> bytes:
    from summarystore._extract import csv_text

    def cell(value: Any) -> str:
        return csv_text.text(_text(value)) if isinstance(value, str | list | dict) else _text(value)

    cells = [[cell(values[run]) if run in values else "" for run in runs] for _, values in columns]
    heading = csv_text.header(["run", *(name for name, _ in columns)])
    return heading + csv_text.rows([list(map(csv_text.text, runs)), *cells])


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def _lines(
    runs: Sequence[str], columns: Sequence[tuple[str, Mapping[str, Any]]], metrics: int
) -> Iterator[str]:
    def cell(value: Any) -> str:
        is_long = isinstance(value, float) and math.isfinite(value)
        return f"{value:.6g}" if is_long else _text(value)

    rows = [[run, *(cell(values.get(run, "-")) for _, values in columns)] for run in runs]
    numbers = range(len(columns) + 1 - metrics, len(columns) + 1)
    yield from terminal.table([["RUN", *(name for name, _ in columns)], *rows], numbers)
    if not columns:
        yield "No settings differ. To compare results, pass --metric TAG:min, :max or :last."
