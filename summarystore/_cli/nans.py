"""The `nans` command, which puts into words what `_analysis.nans` finds."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from summarystore._cli import arguments, terminal
from summarystore._cli.terminal import MAX_LISTED, Exit, count, tag_at

if TYPE_CHECKING:
    from summarystore._analysis import Diagnosis, NonfiniteValue

FILTERS = "--run", "--tag", "--exclude", "--steps", "--at", "--all-jobs"

_MAX_ON_A_LINE = 5


def add_nans(commands: arguments.Commands) -> None:
    arguments.add_command(
        commands,
        "nans",
        _nans,
        summary="find the NaN or Inf that each run did not recover from",
        details="Names the step, tag, layer and index, first in the order in which the step ran,\n"
        "and the place and step where magnitudes began to grow. Those that passed, such as a\n"
        "loss scaler's overflows, are summed up in a line.",
        examples=["logs", "logs --run train --exclude 'reward/*'", "logs --steps 5000: --json"],
        filters=FILTERS,
    )


def _nans(options: Namespace) -> Exit:
    from summarystore._analysis import diagnose

    reader, selection = arguments.open_log(options.source, options), arguments.selection(options)
    diagnoses = diagnose(reader, selection)
    affected = [
        each for each in diagnoses if each.first or each.passed_over or each.before_restarts
    ]
    lines = [line for diagnosis in affected for line in _diagnosis_lines(diagnosis)]
    if not affected:
        lines.append(f"No NaN or Inf was recorded in {count(len(diagnoses), 'run')}.")
    elif len(affected) < len(diagnoses):
        lines.append(f"None in {count(len(diagnoses) - len(affected), 'other run')}.")
    lines += arguments.abandoned_lines(reader, selection)
    return terminal.show(options, {"runs": diagnoses}, lines, reader.log.losses(selection))


def _diagnosis_lines(diagnosis: Diagnosis) -> Iterator[str]:
    run, first = f"Run {diagnosis.run!r}", diagnosis.first
    if not first:
        scope = " in the steps that stand" if diagnosis.before_restarts else ""
        yield f"{run}: no recorded value{scope} holds a NaN or Inf."
    else:
        is_not_first = diagnosis.throughout or (
            diagnosis.passing and diagnosis.passing.first_step < (diagnosis.step or 0)
        )
        lasting = "lasting " if is_not_first and diagnosis.end is None else ""
        which = "NaN or Inf" if is_not_first and not lasting else f"first {lasting}NaN or Inf"
        tie = f", in one of {len(first):,} tags whose order is not known" if len(first) > 1 else ""
        yield f"{run}: {which} at step {diagnosis.step}{tie}"
        yield from terminal.listed(list(map(_nonfinite_line, first)))
    if diagnosis.end is not None:
        yield f"  The run had recovered from it by step {diagnosis.end}."
    if diagnosis.abandoned:
        yield "  A restart abandoned this step; without --all-jobs it is left out."
    if growth := diagnosis.growth:
        yield (
            f"  Growing since step {growth.step}: {tag_at(growth.tag, growth.at)}, "
            f"whose largest magnitude went from {growth.before:.3g} to {growth.after:.3g}"
        )
    if beside := [f"{tag} = {value}" for tag, value in diagnosis.written_with.items()]:
        yield f"  Written with it: {_first_few(beside)}"
    if later := diagnosis.nonfinite_summaries - len(first):
        yield f"  NaN or Inf is also in {count(later, 'later summary', 'later summaries')}."
    if passing := diagnosis.passing:
        span = f"from step {passing.first_step} to {passing.last_step}"
        if passing.first_step == passing.last_step:
            span = f"at step {passing.first_step}"
        times = count(passing.count, "time")
        yield f"  Passing NaN or Inf, {times} {span}: {_first_few(passing.tags)}"
    if diagnosis.throughout:
        yield f"  NaN or Inf at every step: {_first_few(diagnosis.throughout)}"
    for value in diagnosis.before_restarts[:MAX_LISTED]:
        where = tag_at(value.tag, value.at)
        yield f"  Before a restart, a job had NaN or Inf at step {value.step}: {where}"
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
