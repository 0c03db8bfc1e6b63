"""The `diff` command, which puts into words what `_analysis.comparison` finds."""

from __future__ import annotations

import dataclasses
import itertools
import math
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from summarystore._cli import arguments, terminal
from summarystore._cli.terminal import MAX_LISTED, Exit, count, tag_at

if TYPE_CHECKING:
    from summarystore._analysis import Difference, Unmatched

_W = TypeVar("_W", "Difference", "Unmatched")

_MAX_ONE_SIDED_LISTED = 5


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
