"""The commands that answer a question about training: `nans`, `diff` and `runs`.

`_analysis` finds the answers, and this module puts them into words.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from summarystore._cli import arguments, terminal
from summarystore._cli.terminal import MAX_LISTED, Exit, count, tag_at

if TYPE_CHECKING:
    from summarystore._analysis import Diagnosis, Difference, NonfiniteValue, Sweep, Unmatched

_W = TypeVar("_W", "Difference", "Unmatched")

_MAX_ON_A_LINE = 5
_MAX_ONE_SIDED_LISTED = 5


def add_nans(commands: arguments.Commands) -> None:
    arguments.add_command(
        commands,
        "nans",
        _nans,
        summary="find the first NaN or Inf of each run",
        details="Names the step, tag, layer and index, first in the order in which the step ran,\n"
        "and the place and step where magnitudes began to grow.",
        examples=["logs", "logs --run train --exclude 'reward/*'", "logs --steps 5000: --json"],
        filters=("--run", "--tag", "--exclude", "--steps", "--current"),
    )


def _nans(options: Namespace) -> Exit:
    from summarystore._analysis import diagnose

    reader, selection = arguments.open_log(options.source, options), arguments.selection(options)
    diagnoses = diagnose(reader, selection)
    affected = [each for each in diagnoses if each.first or each.passed_over]
    lines = [line for diagnosis in affected for line in _diagnosis_lines(diagnosis)]
    if not affected:
        lines.append(f"No NaN or Inf was recorded in {count(len(diagnoses), 'run')}.")
    elif len(affected) < len(diagnoses):
        lines.append(f"None in {count(len(diagnoses) - len(affected), 'other run')}.")
    return terminal.show(options, {"runs": diagnoses}, lines, selection.relevant(reader.losses))


def _diagnosis_lines(diagnosis: Diagnosis) -> Iterator[str]:
    run, first = f"Run {diagnosis.run!r}", diagnosis.first
    if not first:
        yield f"{run}: no recorded value holds a NaN or Inf."
    else:
        tie = f", in one of {len(first):,} tags whose order is not known" if len(first) > 1 else ""
        yield f"{run}: first NaN or Inf at step {diagnosis.step}{tie}"
        yield from terminal.listed(list(map(_nonfinite_line, first)))
    if diagnosis.abandoned:
        yield "  A restart abandoned this step; --current leaves it out."
    if growth := diagnosis.growth:
        yield (
            f"  Growing since step {growth.step}: {tag_at(growth.tag, growth.at)}, "
            f"whose largest magnitude went from {growth.before:.3g} to {growth.after:.3g}"
        )
    if beside := [f"{tag} = {value}" for tag, value in diagnosis.written_with.items()]:
        yield f"  Written with it: {_first_few(beside)}"
    if later := diagnosis.nonfinite_summaries - len(first):
        yield f"  NaN or Inf is also in {count(later, 'later summary', 'later summaries')}."
    for steps in diagnosis.passed_over[:MAX_LISTED]:
        yield (
            f"  Passed over, beyond max_nonfinite: {count(steps.count, 'non-finite step')} "
            f"from {steps.first_step} to {steps.last_step} of {_first_few(steps.tags)}"
        )
    if (hidden := len(diagnosis.passed_over) - MAX_LISTED) > 0:
        yield f"  {count(hidden, 'more write')} passed over steps too, which --json lists."


def _nonfinite_line(value: NonfiniteValue) -> str:
    where = tag_at(value.tag, value.at)
    if not value.shape:
        return f"{where}: {'NaN' if value.nan_count else 'Inf'} ({value.dtype})"
    if value.index is not None:
        where += f"{',' if value.at else ''} at index {list(value.index)}"
    if value.name is not None:
        where += f" (item {value.name!r})"
    return (
        f"{where}: {value.nan_count:,} NaN and {value.inf_count:,} Inf among "
        f"{count(math.prod(value.shape), 'value')} of {value.dtype}{list(value.shape)}"
    )


def _first_few(texts: Sequence[str]) -> str:
    return ", ".join(texts[:_MAX_ON_A_LINE]) + (", ..." if len(texts) > _MAX_ON_A_LINE else "")


def add_diff(commands: arguments.Commands) -> None:
    parser = arguments.add_command(
        commands,
        "diff",
        _diff,
        summary="find where two logs first differ",
        details="Matches them by run, tag, step and loop position. Exits with 4 if they differ.",
        examples=[
            "runs/before runs/after",
            "runs/float32 runs/bfloat16 --tag 'act/*' --rtol 0.05 --atol 0.01",
        ],
        paths=("A", "B"),
        filters=[flag for flag in arguments.FILTERS if flag != "--at-most"],
    )
    add = parser.add_argument_group("comparison").add_argument
    add("--rtol", type=float, default=0, help="allow this difference, relative to B's value")
    add("--atol", type=float, default=0, help="and this absolute difference")
    add("--limit", type=arguments.positive, metavar="N", help="stop after N differences")


def _diff(options: Namespace) -> Exit:
    from summarystore._analysis import Comparison, Tolerance

    try:
        tolerance = Tolerance(rtol=options.rtol, atol=options.atol)
    except ValueError as error:
        options.usage_error(f"--{error}")
    a, b = arguments.open_log(options.a, options), arguments.open_log(options.b, options)
    comparison = Comparison(a, b, arguments.selection(options), tolerance)
    differing: _WritesByTag[Difference] = _WritesByTag(keeps_all=options.json)
    only_a: _WritesByTag[Unmatched] = _WritesByTag(keeps_all=options.json)
    only_b: _WritesByTag[Unmatched] = _WritesByTag(keeps_all=options.json)
    with terminal.status("Comparing..."):
        differences = comparison.differences(only_a=only_a.add, only_b=only_b.add)
        for difference in itertools.islice(differences, options.limit):
            differing.add(difference, difference.max_abs)

    lines = [
        *_difference_lines(differing),
        *_one_sided_lines(options.a, only_a),
        *_one_sided_lines(options.b, only_b),
    ]
    shared = f"the {count(comparison.compared, 'write')} that both have"
    is_one_sided = bool(only_a.count or only_b.count)
    if differing.count == options.limit:
        lines.append(f"Stopped after {count(differing.count, 'difference')}.")
    elif differing.count:
        lines.append(f"{differing.count:,} of {shared} {_differ(differing.count)}.")
    elif comparison.compared or not is_one_sided:
        lines.append(f"No difference in {shared}.")
    else:
        lines.append(
            "They have no write in common. Runs match by name: pass the two runs' own folders."
        )
    result = {
        "compared": comparison.compared,
        "differences": [
            dataclasses.asdict(each) | {"max_abs": terminal.json_number(each.max_abs)}
            for each in differing.kept
        ],
        "only_a": [write._asdict() for write in only_a.kept],
        "only_b": [write._asdict() for write in only_b.kept],
    }
    status = terminal.show(options, result, lines, comparison.damage())
    return Exit.DIFFERENT if differing.count or is_one_sided else status


@dataclasses.dataclass(kw_only=True)
class _TagTotal(Generic[_W]):
    first: _W
    last_step: int
    count: int = 0
    max_abs: float = 0.0


class _WritesByTag(Generic[_W]):
    """Sums up writes for each run and tag. There can be millions, and only JSON needs them all."""

    def __init__(self, *, keeps_all: bool) -> None:
        self._keeps_all = keeps_all
        self.count = 0
        self.kept: list[_W] = []
        self.totals: dict[tuple[str, str], _TagTotal[_W]] = {}

    def add(self, write: _W, max_abs: float = 0.0) -> None:
        key = write.run, write.tag
        if key not in self.totals:
            self.totals[key] = _TagTotal(first=write, last_step=write.step)
        total = self.totals[key]
        total.last_step, total.max_abs = write.step, max(total.max_abs, max_abs)
        total.count += 1
        self.count += 1
        if self._keeps_all:
            self.kept.append(write)


def _difference_lines(differing: _WritesByTag[Difference]) -> Iterator[str]:
    totals = list(differing.totals.values())
    first_of_run = {total.first.run: total.first for total in reversed(totals)}
    for run, first in sorted(first_of_run.items()):
        where = "First differs" if run == "." else f"Run {run!r} first differs"
        yield f"{where} at step {first.step}: {tag_at(first.tag, first.at)}"
        size = "" if math.isinf(first.max_abs) else f", by up to {first.max_abs:.3g}"
        index = f" at index {list(first.index)}" if first.index else ""
        if first.detail:
            yield f"  Differs in {first.detail}{size}{index}"
        else:
            yield f"  {count(first.count, 'value')} {_differ(first.count)}{size}{index}"
    if differing.count > 1:
        rows = [["RUN", "TAG", "FROM STEP", "WRITES", "MAX ABS"]]
        for total in totals[:MAX_LISTED]:
            first = total.first
            figures = str(first.step), f"{total.count:,}", f"{total.max_abs:.3g}"
            rows.append([first.run, tag_at(first.tag, first.at), *figures])
        yield from terminal.table(rows, right_aligned={2, 3, 4})
        yield from _more_tags(len(totals) - MAX_LISTED)


def _one_sided_lines(path: str, writes: _WritesByTag[Unmatched]) -> Iterator[str]:
    if writes.count:
        yield f"Only in {terminal.path(path)}: {count(writes.count, 'write')}"
    for total in itertools.islice(writes.totals.values(), _MAX_ONE_SIDED_LISTED):
        first, last = total.first, total.last_step
        run = "" if first.run == "." else f" of run {first.run!r}"
        steps = f"step {last}" if first.step == last else f"steps {first.step}..{last}"
        yield f"  {first.tag}{run}: {total.count:,} at {steps}"
    yield from _more_tags(len(writes.totals) - _MAX_ONE_SIDED_LISTED)


def _differ(number: int) -> str:
    return "differs" if number == 1 else "differ"


def _more_tags(number: int) -> Iterator[str]:
    if number > 0:
        yield f"  and {count(number, 'more tag')}, which --json lists"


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
        filters=("--run", "--current"),
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="TAG[:HOW]",
        help="a scalar's tag or a glob, and min, max or last (the default); may be repeated",
    )
    parser.add_argument("--csv", action="store_true", help="print the result as CSV")


def _runs(options: Namespace) -> Exit:
    from summarystore._analysis import tabulate_sweep

    if options.csv and options.json:
        options.usage_error("choose one of --csv and --json")
    reader, selection = arguments.open_log(options.source, options), arguments.selection(options)
    sweep = tabulate_sweep(reader, selection, options.metric)
    losses = selection.relevant(reader.losses)
    if options.csv:
        terminal.write([_sweep_csv(sweep)], encoding="utf-8")
        return terminal.show(options, {}, [], losses)

    def values(table: dict[str, dict[str, object]], run: str) -> dict[str, object]:
        return {name: terminal.json_number(column.get(run)) for name, column in table.items()}

    rows = [
        {"run": run, "settings": values(sweep.settings, run), "metrics": values(sweep.metrics, run)}
        for run in sweep.runs
    ]
    return terminal.show(options, {"runs": rows}, _sweep_lines(sweep), losses)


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
