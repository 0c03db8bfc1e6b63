"""`summarystore diff`."""

from __future__ import annotations

import dataclasses
import math
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from summarystore._cli import arguments, results, terminal
from summarystore._cli.results import Exit
from summarystore._cli.terminal import count

if TYPE_CHECKING:
    from summarystore._analysis import Difference
    from summarystore._analysis.comparison import Finding
    from summarystore._analysis.results import Unmatched

_MAX_TAGS_SHOWN = 20
_MAX_ONE_SIDED_SHOWN = 5

_EXAMPLES = """\
examples:
  summarystore diff runs/before runs/after
  summarystore diff runs/float32 runs/bfloat16 --tag 'act/*' --rtol 0.05 --atol 0.01"""


def add_to(commands: arguments.Commands) -> None:
    parser = arguments.command(
        commands,
        "diff",
        _execute,
        "find where two logs first differ",
        "Matches them by run, tag, step and loop position. Exits with 4 if they differ.",
        paths=("A", "B"),
        examples=_EXAMPLES,
    )
    arguments.add_filters(parser, without={"--at-most"})
    add = parser.add_argument_group("comparison").add_argument
    add("--rtol", type=float, default=0, help="allow this difference, relative to B's value")
    add("--atol", type=float, default=0, help="and this absolute difference")
    add("--limit", type=arguments.positive, metavar="N", help="stop after N differences")


def _execute(options: Namespace) -> Exit:
    from summarystore._analysis.comparison import Comparison
    from summarystore._analysis.tolerance import Tolerance

    try:
        tolerance = Tolerance(options.rtol, options.atol)
    except ValueError as error:
        options.usage_error(f"--{error}")
    readers = arguments.open_source(options, "a"), arguments.open_source(options, "b")
    comparison = Comparison(readers, arguments.selection(options), tolerance)
    tally = _Tally(keeps_all=options.json)
    with terminal.status("Comparing..."):
        tally.add(comparison.findings(), options.limit)
    result = {
        "compared": comparison.compared,
        "differences": list(map(_as_json, tally.differences)),
        "only_a": [write._asdict() for write in tally.unmatched[0]],
        "only_b": [write._asdict() for write in tally.unmatched[1]],
    }
    lines = _lines(tally, comparison.compared, options)
    status = results.show(options, result, lines, comparison.losses)
    return Exit.DIFFERENT if tally.count or any(tally.one_sided) else status


@dataclasses.dataclass
class _Tag:
    first: Any
    last_step: int
    count: int = 0
    max_abs: float = 0.0


class _Tally:
    """Sums up the findings for each run and tag. Only JSON needs every one of them."""

    def __init__(self, *, keeps_all: bool) -> None:
        self._keeps_all = keeps_all
        self.count = 0
        self.differing: dict[tuple[str, str], _Tag] = {}
        self.one_sided: tuple[dict[tuple[str, str], _Tag], ...] = ({}, {})
        self.differences: list[Difference] = []
        self.unmatched: tuple[list[Unmatched], ...] = ([], [])

    def add(self, findings: Iterable[Finding], limit: int | None) -> None:
        for finding in findings:
            if isinstance(finding, tuple):
                side, write = finding
                self._note(write, self.one_sided[side], self.unmatched[side])
                continue
            tag = self._note(finding, self.differing, self.differences)
            tag.max_abs = max(tag.max_abs, finding.max_abs)
            self.count += 1
            if self.count == limit:
                return

    def _note(self, found: Any, tags: dict[tuple[str, str], _Tag], kept: list[Any]) -> _Tag:
        if self._keeps_all:
            kept.append(found)
        key = found.run, found.tag
        tag = tags.get(key) or tags.setdefault(key, _Tag(found, found.step))
        tag.last_step = found.step
        tag.count += 1
        return tag


def _as_json(difference: Difference) -> dict[str, Any]:
    fields = {name: getattr(difference, name) for name in difference.__slots__}
    return {**fields, "max_abs": results.json_number(difference.max_abs)}


def _lines(tally: _Tally, compared: int, options: Namespace) -> Iterator[str]:
    tags = list(tally.differing.values())
    firsts = {tag.first.run: tag.first for tag in reversed(tags)}
    for run, first in sorted(firsts.items()):
        where = "First differs" if run == "." else f"Run {run!r} first differs"
        yield f"{where} at step {first.step}: {terminal.tag_at(first.tag, first.at)}"
        yield f"  {_description(first)}"
    if tally.count > 1:
        rows = [
            ["RUN", "TAG", "FROM STEP", "WRITES", "MAX ABS"],
            *map(_cells, tags[:_MAX_TAGS_SHOWN]),
        ]
        yield from terminal.table(rows, right_aligned={2, 3, 4})
        yield from _more(len(tags) - _MAX_TAGS_SHOWN)
    for path, one_sided in zip((options.a, options.b), tally.one_sided, strict=True):
        yield from _one_sided_lines(arguments.shown(path), list(one_sided.values()))
    if tally.count == options.limit:
        yield f"Stopped after {count(tally.count, 'difference')}."
    elif tally.count:
        verb = "differs" if tally.count == 1 else "differ"
        yield f"{tally.count:,} of the {count(compared, 'write')} that both have {verb}."
    elif compared or not any(tally.one_sided):
        yield f"No difference in the {count(compared, 'write')} that both have."
    else:
        yield "They have no write in common. Runs match by name: pass the two runs' own folders."


def _description(difference: Difference) -> str:
    size = "" if math.isinf(difference.max_abs) else f", by up to {difference.max_abs:.3g}"
    index = f" at index {list(difference.index)}" if difference.index else ""
    if difference.detail:
        return f"Differs in {difference.detail}{size}{index}"
    verb = "differs" if difference.count == 1 else "differ"
    return f"{count(difference.count, 'value')} {verb}{size}{index}"


def _cells(tag: _Tag) -> list[str]:
    first = tag.first
    where = terminal.tag_at(first.tag, first.at)
    return [first.run, where, str(first.step), f"{tag.count:,}", f"{tag.max_abs:.3g}"]


def _one_sided_lines(path: str, tags: list[_Tag]) -> Iterator[str]:
    if tags:
        yield f"Only in {path}: {count(sum(tag.count for tag in tags), 'write')}"
    for tag in tags[:_MAX_ONE_SIDED_SHOWN]:
        first = tag.first
        run = "" if first.run == "." else f" of run {first.run!r}"
        one = first.step == tag.last_step
        steps = f"step {first.step}" if one else f"steps {first.step}..{tag.last_step}"
        yield f"  {first.tag}{run}: {tag.count:,} at {steps}"
    yield from _more(len(tags) - _MAX_ONE_SIDED_SHOWN)


def _more(tags: int) -> Iterator[str]:
    if tags > 0:
        yield f"  and {count(tags, 'more tag')}, which --json lists"
