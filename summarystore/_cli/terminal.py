"""Prints what the commands have to say: results, errors, tables and progress.

Results go to stdout and everything else to stderr, so that a result can be piped. Tags and names
come from someone's log, so every line is escaped before it reaches a terminal.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import io
import json
import math
import os
import sys
import unicodedata
from argparse import Namespace
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from summarystore._errors import SummaryStoreError

if TYPE_CHECKING:
    from summarystore._read.losses import Loss

MAX_LISTED = 20
"""How many lines of a list are printed. The rest are left to --json."""

_MAX_COLUMN_WIDTH = 72


class Exit(enum.IntEnum):
    """The exit statuses. The last two are what a shell gives for SIGINT and SIGPIPE."""

    COMPLETE = 0
    FAILED = 1
    USAGE = 2
    DAMAGED = 3
    FOUND = DIFFERENT = 4
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class ReaderLeftError(Exception):
    """Nobody reads stdout any more, as in `ls | head`."""


def show(
    options: Namespace, result: Mapping[str, object], lines: Iterable[str], losses: Sequence[Loss]
) -> Exit:
    """Print `result` if --json was given and else `lines`, then any damage. Return the status."""
    if options.json:
        # The default turns the records in a result into objects.
        write([json.dumps({**result, "losses": losses}, default=dataclasses.asdict), "\n"])
    elif options.command in ("extract", "repair", "verify"):
        write([f"{printable(line)}\n" for line in (*lines, *_damage_lines(losses, options))])
    else:
        # Here damage is a caveat rather than the result, and must not end up in a pipe.
        write([f"{printable(line)}\n" for line in lines])
        remark(_damage_lines(losses, options))
    return Exit.DAMAGED if losses else Exit.COMPLETE


def _damage_lines(losses: Sequence[Loss], options: Namespace) -> Iterator[str]:
    if not losses:
        return
    yield f"Damaged or missing data in {count(len(losses), 'place')}:"
    yield from listed(losses, len(losses) if options.command == "verify" else MAX_LISTED)
    if not options.live and all("cut off" in loss.reason for loss in losses):
        yield "If the log is still being written, pass --live."
    elif options.command == "verify":
        yield "`summarystore extract` and `summarystore repair` save all that is intact."


def json_number(value: object) -> object:
    """Turn NaN and the infinities, which JSON lacks, into the strings "nan", "inf" and "-inf"."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write(texts: Iterable[str] = (), *, encoding: str | None = None) -> None:
    """Write to stdout and flush it. `encoding` is for a file's content, such as CSV."""
    if sys.stdout is None:
        return
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Not every terminal can show every tag.
            sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
        sys.stdout.writelines(texts)
        sys.stdout.flush()
    except OSError as error:
        # Python would try what is left again at exit, and complain of it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise ReaderLeftError from None
        raise SummaryStoreError(f"Cannot write the result to stdout: {error}.") from None


def remark(lines: Iterable[str]) -> None:
    """Write to stderr, if that can be done: there is nowhere else to say that it cannot."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            sys.stderr.writelines(f"{printable(line)}\n" for line in lines)


def complain(message: str) -> None:
    remark(f"summarystore: {message}".split("\n"))


def printable(text: str) -> str:
    """Escape control characters, so that a tag in someone's log cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Sequence[object], most: int = MAX_LISTED) -> Iterator[str]:
    """Yield an indented line for each of the first items, and say how many are left out."""
    yield from (f"  {item}" for item in items[:most])
    if len(items) > most:
        yield f"  and {len(items) - most:,} more, which --json lists"


def path(text: str) -> str:
    """Return a local path as it was typed, and a URL without its credentials."""
    from summarystore._storage import Location

    location = Location(text)
    return text if location.local_path else str(location)


def tag_at(tag: str, at: Sequence[int]) -> str:
    from summarystore._read.places import describe_place

    return describe_place(tag, at)


def size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size_bytes < 1024 or unit == "TiB":
            break
        size_bytes /= 1024
    return f"{size_bytes:.{0 if unit == 'B' else 1}f} {unit}"


def table(rows: Sequence[Sequence[str]], right_aligned: Container[int]) -> list[str]:
    """Line up columns. A very long cell is shown whole, and shifts only its own row."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [
        max((width for width in map(_width, column) if width <= _MAX_COLUMN_WIDTH), default=0)
        for column in zip(*rows, strict=True)
    ]

    def pad(column: int, cell: str) -> str:
        spaces = " " * (widths[column] - _width(cell))
        return spaces + cell if column in right_aligned else cell + spaces

    return ["  ".join(pad(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def _width(text: str) -> int:
    """Count the cells that text takes: none for an accent, and two for a wide character."""
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def _is_watched() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextlib.contextmanager
def status(message: str) -> Iterator[None]:
    """Show `message` on a terminal for the length of a wait that has no measure."""
    if not _is_watched():
        yield
        return
    print(message, end="\r", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(" " * len(message), end="\r", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(verb: str) -> Iterator[Callable[[int, int], None] | None]:
    """On a terminal, give a function that draws a bar from the bytes done and the total."""
    if not _is_watched():
        yield None
        return
    import tqdm

    with tqdm.tqdm(
        desc=verb, unit="B", unit_scale=True, unit_divisor=1024, leave=False, dynamic_ncols=True
    ) as bar:

        def draw(done_bytes: int, total_bytes: int) -> None:
            bar.total = max(total_bytes, done_bytes)
            bar.update(done_bytes - bar.n)

        yield draw
