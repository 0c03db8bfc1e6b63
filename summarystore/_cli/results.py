"""Prints a command's result, for people or as JSON, and gives its exit status."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from summarystore._cli import terminal
from summarystore._cli.terminal import count

if TYPE_CHECKING:
    from summarystore._read import Loss

_MAX_SHOWN = 20


class Exit(enum.IntEnum):
    COMPLETE = 0
    FAILED = 1
    USAGE = 2
    DAMAGED = 3
    DIFFERENT = 4
    INTERRUPTED = 130
    BROKEN_PIPE = 141


def show(
    options: Namespace, result: Mapping[str, Any], lines: Iterable[str], losses: Sequence[Loss]
) -> Exit:
    """Prints `result` or `lines`, and then the losses."""
    if options.json:
        terminal.write(
            [json.dumps({**result, "losses": list(map(dataclasses.asdict, losses))}), "\n"]
        )
    elif "dest" in options or options.command == "verify":
        _print([*lines, *_loss_lines(losses, options)])
    else:
        # Here damage is a caveat rather than the result, and must not end up in a pipe.
        _print(lines)
        terminal.remark(_loss_lines(losses, options))
    return Exit.DAMAGED if losses else Exit.COMPLETE


def beside_lines(descriptions: Sequence[str], fate: str) -> Iterator[str]:
    """Says what lies beside the event files, and what the command did not do with it."""
    if descriptions:
        yield f"Beside the event files, and {fate}:"
    yield from _first_lines(descriptions, _MAX_SHOWN)


def _first_lines(items: Sequence[object], most: int) -> Iterator[str]:
    yield from (f"  {item}" for item in items[:most])
    if len(items) > most:
        yield f"  and {len(items) - most:,} more, which --json lists"


def json_number(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become the strings "nan", "inf" and "-inf"."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _print(lines: Iterable[str]) -> None:
    terminal.write([f"{terminal.printable(line)}\n" for line in lines])


def _loss_lines(losses: Sequence[Loss], options: Namespace) -> Iterator[str]:
    if not losses:
        return
    yield f"Damaged or missing data in {count(len(losses), 'place')}:"
    yield from _first_lines(losses, len(losses) if options.command == "verify" else _MAX_SHOWN)
    if not options.live and all("cut off" in loss.reason for loss in losses):
        yield "If the log is still being written, pass --live."
    elif options.command == "verify":
        yield "`summarystore extract` and `summarystore repair` save all that is intact."
