"""The `runs` command, which prints the table that `_analysis.sweep` makes."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from summarystore._cli import arguments, terminal
from summarystore._cli.terminal import Exit

if TYPE_CHECKING:
    from summarystore._analysis import Sweep


def add_runs(commands: arguments.Commands) -> None:
    parser = arguments.add_command(
        commands,
        "runs",
        _runs,
        summary="compare the runs of a sweep",
        details="Prints a row for each run, with the settings that differ and the chosen metrics.",
        examples=[
            "sweep --metric val/loss:min --metric 'val/acc*:max'",
            "sweep --metric val/loss --csv > sweep.csv",
        ],
        filters=("--run", "--all-jobs"),
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="TAG[:HOW]",
        help="a scalar's tag or a glob, and min, max or last (the default); may be repeated",
    )
    parser.add_argument(
        "--sort",
        metavar="COLUMN",
        help="order the rows by run, a setting or a metric such as val/loss:min, smallest first",
    )
    parser.add_argument("--descending", action="store_true", help="with --sort, largest first")
    parser.add_argument("--csv", action="store_true", help="print the result as CSV")


def _runs(options: Namespace) -> Exit:
    from summarystore._analysis import tabulate_sweep

    if options.csv and options.json:
        options.usage_error("choose one of --csv and --json")
    if options.descending and options.sort is None:
        options.usage_error("--descending goes with --sort COLUMN")
    reader, selection = arguments.open_log(options.source, options), arguments.selection(options)
    sweep = tabulate_sweep(reader, selection, options.metric)
    if options.sort is not None:
        sweep = sweep.sorted_by(options.sort, descending=options.descending)
    losses = reader.log.losses(selection)
    left_out = arguments.abandoned_lines(reader, selection) if options.metric else []
    if options.csv:
        terminal.remark(left_out)
        terminal.write([_sweep_csv(sweep)], encoding="utf-8")
        return terminal.show(options, {}, [], losses)

    def values(table: dict[str, dict[str, object]], run: str) -> dict[str, object]:
        return {name: terminal.json_number(column.get(run)) for name, column in table.items()}

    rows = [
        {"run": run, "settings": values(sweep.settings, run), "metrics": values(sweep.metrics, run)}
        for run in sweep.runs
    ]
    return terminal.show(options, {"runs": rows}, [*_sweep_lines(sweep), *left_out], losses)


def _sweep_lines(sweep: Sweep) -> Iterator[str]:
    def cell(value: object) -> str:
        return f"{value:.6g}" if isinstance(value, float) else _text(value)

    names = ["RUN", *sweep.settings, *sweep.metrics]
    columns = [*sweep.settings.values(), *sweep.metrics.values()]
    rows = [[run, *(cell(column.get(run, "-")) for column in columns)] for run in sweep.runs]
    metrics = range(1 + len(sweep.settings), len(names))
    yield from terminal.table([names, *rows], right_aligned=metrics)
    if not columns:
        yield "No settings differ. To compare results, pass --metric TAG:min, :max or :last."


def _sweep_csv(sweep: Sweep) -> str:
    from summarystore._extract import csv_text

    def cell(value: object) -> str:
        # Text must not run as a formula, but a negative number must stay a number.
        return csv_text.text(_text(value)) if isinstance(value, str | list | dict) else _text(value)

    columns = [
        [cell(column.get(run, "")) for run in sweep.runs]
        for column in (*sweep.settings.values(), *sweep.metrics.values())
    ]
    heading = csv_text.header(["run", *sweep.settings, *sweep.metrics])
    return (heading + csv_text.rows([list(map(cell, sweep.runs)), *columns])).decode()


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
