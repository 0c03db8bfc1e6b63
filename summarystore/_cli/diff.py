"""The `diff` command, which puts into words what `_analysis.comparison` finds.

The answer is a few paragraphs: the jump, the errors of its step, where the differences begin, the
settings, what only one log has, and a count.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from summarystore._cli import arguments, terminal
from summarystore._cli.terminal import Exit, count, tag_at

if TYPE_CHECKING:
    from summarystore._analysis import ComparedWrite, Comparison, Difference, Setting, Unmatched

_W = TypeVar("_W", "Difference", "Unmatched")

_MAX_ONE_SIDED_LISTED = 5
_MAX_TAGS_LISTED = 10
_MAX_SETTINGS_LISTED = 10
_MAX_SETTING_WIDTH = 40
_ERRORS_LISTED, _ERRORS_AFTER_THE_JUMP = 14, 4
# A bar has two marks for each power of ten, from below float32's rounding up to an error of 10.
_BAR_DECADES = -8, 1


def add_diff(commands: arguments.Commands) -> None:
    parser = arguments.add_command(
        commands,
        "diff",
        _diff,
        summary="find where two logs first differ, and where the error jumps",
        details=(
            "Writes are matched by run, tag, step and layer. The jump is the first difference\n"
            "that rounding does not explain, so checking a port needs no tolerance.\n"
            "Exits with 4 if any write differs, or is in only one of the logs."
        ),
        examples=[
            "runs/before runs/after",
            "runs/torch runs/flax --rename 'act/h/{at}*=act/blocks*' --common",
            "runs/float32 runs/bfloat16 --tag 'act/*' --rtol 0.05 --atol 0.01",
        ],
        paths=("A", "B"),
        filters=["--run", "--tag", "--exclude", "--kind", "--steps", "--latest", "--all-jobs"],
    )
    add = parser.add_argument_group("comparison").add_argument
    add(
        "--rename",
        action="append",
        default=[],
        type=arguments.rule,
        metavar="OLD=NEW",
        help="compare A's tag OLD with B's tag NEW; a * on each side stands for the same text, and "
        "{at} in OLD makes a number the layer; if repeated, the first that matches a tag counts",
    )
    add("--common", action="store_true", help="ignore what only one of the logs has")
    add("--rtol", type=float, default=0, help="allow this difference, relative to B's value")
    add("--atol", type=float, default=0, help="and this absolute difference")
    add("--limit", type=arguments.positive, metavar="N", help="stop after N differences")


def _diff(options: Namespace) -> Exit:
    from summarystore._analysis import Comparison, Tolerance
    from summarystore._read.renames import split_rule

    try:
        tolerance = Tolerance(rtol=options.rtol, atol=options.atol)
    except ValueError as error:
        options.usage_error(f"--{error}")
    a, b = arguments.open_log(options.a, options), arguments.open_log(options.b, options)
    tags = {tag for index in a.log.runs.values() for tag in index.tags}
    rename = dict(split_rule(rule, tags) for rule in options.rename)
    if len(rename) < len(set(options.rename)):
        options.usage_error("two --rename rules have the same OLD; keep one of them")
    selection = arguments.selection(options)
    comparison = Comparison(a, b, selection, tolerance, rename=rename, common=options.common)
    differing: _WritesByTag[Difference] = _WritesByTag(keeps_all=options.json)
    only_a: _WritesByTag[Unmatched] = _WritesByTag(keeps_all=options.json)
    only_b: _WritesByTag[Unmatched] = _WritesByTag(keeps_all=options.json)
    with terminal.status("Comparing..."):
        differences = comparison.differences(only_a=only_a.add, only_b=only_b.add)
        for difference in itertools.islice(differences, options.limit):
            differing.add(difference, difference.max_abs, difference.relative or 0)

    jump, errors, settings = comparison.jump, comparison.errors(), comparison.settings()
    is_cut_short = differing.count == options.limit
    abandoned = [line for log in (a, b) for line in arguments.abandoned_lines(log, selection)]
    lines = _paragraphs(
        _jump_lines(jump, errors) if jump else _no_jump_lines(differing, is_cut_short=is_cut_short),
        _error_lines(errors, jump or differing.first, is_jump=bool(jump)),
        _first_difference_lines(differing, jump),
        _tag_lines(differing),
        _setting_lines(settings),
        [
            *_one_sided_lines(options.a, only_a),
            *_one_sided_lines(options.b, only_b),
            *_rename_hint(only_a, only_b),
        ],
        [
            *_closing_lines(comparison, differing.count, is_cut_short=is_cut_short),
            *dict.fromkeys(abandoned),
        ],
    )
    result = {
        "compared": comparison.compared,
        "by_statistics": comparison.by_statistics,
        "jump": jump and _as_json(jump),
        "errors": list(map(_as_json, errors)),
        "differences": list(map(_as_json, differing.kept)),
        "settings": list(map(_as_json, settings)),
        "only_a": [write._asdict() for write in only_a.kept],
        "only_b": [write._asdict() for write in only_b.kept],
    }
    status = terminal.show(options, result, lines, comparison.damage())
    return Exit.DIFFERENT if differing.count or only_a.count or only_b.count else status


def _as_json(record: ComparedWrite | Setting) -> dict[str, object]:
    return {name: terminal.json_number(x) for name, x in dataclasses.asdict(record).items()}


@dataclasses.dataclass(kw_only=True)
class _TagTotal(Generic[_W]):
    first: _W
    last_step: int
    count: int = 0
    max_abs: float = 0.0
    max_relative: float = 0.0


class _WritesByTag(Generic[_W]):
    """Sums up writes for each run and tag. There can be millions, and only JSON needs them all."""

    def __init__(self, *, keeps_all: bool) -> None:
        self._keeps_all = keeps_all
        self.count, self.max_relative = 0, 0.0
        self.first: _W | None = None
        self.worst: _W | None = None
        self.kept: list[_W] = []
        self.totals: dict[tuple[str, str], _TagTotal[_W]] = {}

    def add(self, write: _W, max_abs: float = 0.0, relative: float = 0.0) -> None:
        key = write.run, write.tag
        if key not in self.totals:
            self.totals[key] = _TagTotal(first=write, last_step=write.step)
        total = self.totals[key]
        total.last_step, total.max_abs = write.step, max(total.max_abs, max_abs)
        total.max_relative = max(total.max_relative, relative)
        total.count += 1
        self.count += 1
        self.first = self.first or write
        if relative > self.max_relative:
            self.worst, self.max_relative = write, relative
        if self._keeps_all:
            self.kept.append(write)


def _paragraphs(*paragraphs: Iterable[str]) -> list[str]:
    """Join those that are not empty, with a blank line between them."""
    return [line for lines in map(list, paragraphs) if lines for line in ("", *lines)][1:]


def _jump_lines(jump: Difference, errors: Sequence[ComparedWrite]) -> Iterator[str]:
    yield f"The error jumps at {_where(jump)}"
    before = [write.relative or 0 for write in errors[: _position(jump, errors)]]
    if any(before):
        context = f", after at most {_error(max(before))} earlier in the step"
    else:
        context = ", after none earlier in the step" if before else ""
    yield f"  Relative error {_error(jump.relative)}{context}"
    yield _size_line(jump)
    if jump.tag_a != jump.tag:
        yield f"  In A it is {tag_at(jump.tag_a, jump.at_a)}"


def _no_jump_lines(differing: _WritesByTag[Difference], *, is_cut_short: bool) -> Iterator[str]:
    if worst := differing.worst:
        yield f"There is no jump in the error{' so far' if is_cut_short else ''}."
        yield f"  The largest relative error is {_error(worst.relative)}, at {_where(worst)}"


def _error_lines(
    errors: Sequence[ComparedWrite], centre: Difference | None, *, is_jump: bool
) -> Iterator[str]:
    """List a step's errors in execution order, cut to a screen around `centre`."""
    if centre is None or len(errors) < 2 or not any(write.relative for write in errors):
        return
    position = _position(centre, errors)
    end = min(max(position + 1 + _ERRORS_AFTER_THE_JUMP, _ERRORS_LISTED), len(errors))
    start = max(end - _ERRORS_LISTED, 0)
    has_layers = any(write.at for write in errors[start:end])
    rows = [[f"  STEP {centre.step}, IN ORDER", "LAYER", "RELATIVE", ""]]
    for number, write in enumerate(errors[start:end], start):
        mark = ">" if is_jump and number == position else " "
        layer = ",".join(map(str, write.at))
        rows.append([f"{mark} {write.tag}", layer, _error(write.relative), _bar(write.relative)])
    if not has_layers:
        rows = [[tag, *rest] for tag, _, *rest in rows]
    heading, *lines = terminal.table(rows, right_aligned={1, 2} if has_layers else {1})
    yield heading
    if start:
        yield f"  ... {count(start, 'earlier write')}"
    yield from lines
    if end < len(errors):
        yield f"  ... {count(len(errors) - end, 'later write')}, which --json lists"


def _position(difference: Difference, errors: Sequence[ComparedWrite]) -> int:
    keys = [(write.tag, write.at, write.relative) for write in errors]
    return keys.index((difference.tag, difference.at, difference.relative))


def _first_difference_lines(
    differing: _WritesByTag[Difference], jump: Difference | None
) -> Iterator[str]:
    first_of_run = {total.first.run: total.first for total in reversed(differing.totals.values())}
    for run, first in sorted(first_of_run.items()):
        where = "First differs" if run == "." else f"Run {run!r} first differs"
        yield f"{where} at step {first.step}: {tag_at(first.tag, first.at)}"
        if first is not jump:
            yield _size_line(first)


def _tag_lines(differing: _WritesByTag[Difference]) -> Iterator[str]:
    """Sum up the differences by tag, unless all are in the one step whose errors are listed."""
    totals = list(differing.totals.values())
    steps = {(t.first.run, step) for t in totals for step in (t.first.step, t.last_step)}
    if differing.count < 2 or (len(steps) == 1 and differing.worst):
        return
    rows = [["RUN", "TAG", "FROM STEP", "WRITES", "MAX ABS", "MAX RELATIVE"]]
    for total in totals[:_MAX_TAGS_LISTED]:
        first, relative = total.first, _error(total.max_relative or None)
        figures = str(first.step), f"{total.count:,}", f"{total.max_abs:.3g}", relative
        rows.append([first.run, tag_at(first.tag, first.at), *figures])
    yield from _table_by_run(rows, right_aligned=range(2, 6))
    yield from _more(len(totals) - _MAX_TAGS_LISTED, "tag")


def _setting_lines(settings: Sequence[Setting]) -> Iterator[str]:
    def shown(value: object) -> str:
        text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= _MAX_SETTING_WIDTH else f"{text[: _MAX_SETTING_WIDTH - 3]}..."

    if settings:
        rows = [[s.run, s.name, shown(s.a), shown(s.b)] for s in settings[:_MAX_SETTINGS_LISTED]]
        yield "The runs' settings differ:"
        yield from _table_by_run([["RUN", "SETTING", "A", "B"], *rows], right_aligned=())
        yield from _more(len(settings) - _MAX_SETTINGS_LISTED, "setting")


def _table_by_run(rows: list[list[str]], right_aligned: Iterable[int]) -> Iterator[str]:
    """Indent a table whose first column is the run, and leave that out if it says nothing."""
    first = int(all(row[0] == "." for row in rows[1:]))
    aligned = {column - first for column in right_aligned}
    return (f"  {line}" for line in terminal.table([row[first:] for row in rows], aligned))


def _one_sided_lines(path: str, writes: _WritesByTag[Unmatched]) -> Iterator[str]:
    if writes.count:
        yield f"Only in {terminal.path(path)}: {count(writes.count, 'write')}"
    for total in itertools.islice(writes.totals.values(), _MAX_ONE_SIDED_LISTED):
        first, last = total.first, total.last_step
        run = "" if first.run == "." else f" of run {first.run!r}"
        steps = f"step {last}" if first.step == last else f"steps {first.step}..{last}"
        yield f"  {first.tag}{run}: {total.count:,} at {steps}"
    yield from _more(len(writes.totals) - _MAX_ONE_SIDED_LISTED, "tag")


def _rename_hint(only_a: _WritesByTag[Unmatched], only_b: _WritesByTag[Unmatched]) -> Iterator[str]:
    tags_a, tags_b = ({tag for _, tag in side.totals} for side in (only_a, only_b))
    if tags_a - tags_b and tags_b - tags_a:
        yield "To pair tags of different names, pass --rename OLD=NEW. --common ignores the rest."


def _closing_lines(comparison: Comparison, differing: int, *, is_cut_short: bool) -> Iterator[str]:
    shared = f"the {count(comparison.compared, 'write')} that both have"
    if is_cut_short:
        yield f"Stopped after {count(differing, 'difference')}."
    elif differing:
        yield f"{differing:,} of {shared} {_differ(differing)}."
    elif comparison.compared:
        yield f"No difference in {shared}."
    else:
        yield "Nothing was compared, because every write that both have is damaged."
    if comparison.by_statistics:
        yield (
            f"{count(comparison.by_statistics, 'write')} had only statistics to compare, "
            "which can hide a difference."
        )
    for run_a, run_b in comparison.run_names:
        if run_a != run_b:
            yield f"Each log has one run, so {run_a!r} was compared with {run_b!r}."


def _where(write: Difference) -> str:
    run = "" if write.run == "." else f" of run {write.run!r}"
    return f"step {write.step}{run}: {tag_at(write.tag, write.at)}"


def _size_line(found: Difference) -> str:
    size = "" if math.isinf(found.max_abs) else f", by up to {found.max_abs:.3g}"
    index = f" at index {list(found.index)}" if found.index else ""
    if found.detail:
        return f"  Differs in {found.detail}{size}{index}"
    return f"  {count(found.count, 'value')} {_differ(found.count)}{size}{index}"


def _error(relative: float | None) -> str:
    if relative is None:
        return "-"
    return f"{relative:.1e}" if relative else "0"


def _bar(relative: float | None) -> str:
    if not relative:
        return ""
    low, high = _BAR_DECADES
    return "#" * max(round(2 * (min(math.log10(relative), high) - low)), 1)


def _differ(number: int) -> str:
    return "differs" if number == 1 else "differ"


def _more(number: int, noun: str) -> Iterator[str]:
    if number > 0:
        yield f"  and {count(number, f'more {noun}')}, which --json lists"
