"""The `check` command, which prints what `Reader.check` finds."""

from argparse import Namespace

from summarystore._cli import arguments, nans, terminal
from summarystore._cli.terminal import Exit

_DETAILS = """\
Reads the curves and statistics of any writer's log, and no arrays. Each event is one finding, at
the step and the first place in execution order where it began. Exits with 4 if there is one.

  nonfinite  a NaN or Inf that the run did not recover from, or one in the loss
  spike      a jump far out of the recent level and noise, which came back
  growth     a rise that left its level and did not come back
  dead       values that became zero for good, or a gradient that always was
  range      float16 or float8 within a factor of 2 of its largest value

Schedules, rewards, accuracies, counters and a loss scaler's overflows are not faults."""


def add_check(commands: arguments.Commands) -> None:
    arguments.add_command(
        commands,
        "check",
        _check,
        summary="say what went wrong in each run, and where it began",
        details=_DETAILS,
        examples=["logs", "logs --run train --exclude 'debug/*'", "logs --steps 5000: --json"],
        filters=nans.FILTERS,
    )


def _check(options: Namespace) -> Exit:
    from summarystore._read import findings

    reader, selection = arguments.open_log(options.source, options), arguments.selection(options)
    with terminal.status("Checking..."):
        found = findings.check(reader.log.select(selection).values())
    lines = [*findings.report(found), *arguments.abandoned_lines(reader, selection)]
    result = {"findings": found, "too_short": found.too_short, "abandoned": found.abandoned}
    status = terminal.show(options, result, lines, reader.log.losses(selection))
    return Exit.FOUND if found else status
