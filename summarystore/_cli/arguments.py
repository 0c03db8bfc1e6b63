"""Declares the arguments that the commands share, and turns them into a log and a `Selection`."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from summarystore._cli import terminal

if TYPE_CHECKING:
    from summarystore._read.reader import Reader
    from summarystore._read.selection import Selection

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_PATHS = {
    "SOURCE": "an event file, a folder tree or a URL",
    "DEST": "the folder or URL to write to",
    "A": "a log: an event file, a folder tree or a URL",
    "B": "the log to compare it with",
}


FILTERS = "--run", "--tag", "--exclude", "--kind", "--steps", "--at-most", "--latest", "--current"


def add_command(
    commands: Commands,
    name: str,
    execute: Callable[[argparse.Namespace], int],
    *,
    summary: str,
    details: str,
    examples: Sequence[str],
    paths: Sequence[str] = ("SOURCE",),
    filters: Sequence[str] = FILTERS,
) -> argparse.ArgumentParser:
    """Add a command with the options that all have, and return its parser for any more.

    Args:
        commands: The main parser's subcommands.
        name: What the user types.
        execute: Runs it and returns the exit status. It may call `options.usage_error(text)`,
            which prints the usage and exits with 2.
        summary: Its line in the list of commands.
        details: What its own help says beside that.
        examples: The arguments of two or three calls, with which its help ends.
        paths: Its positional arguments.
        filters: Which of `FILTERS` it takes. A command that gives an answer about the current job
            names "--all-jobs" in place of "--current".
    """
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.\n{details}",
        epilog="examples:" + "".join(f"\n  summarystore {name} {line}" for line in examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage=f"%(prog)s {' '.join(paths)} [options]",
        allow_abbrev=False,
    )
    parser.set_defaults(execute=execute, usage_error=parser.error)
    add = parser.add_argument
    for path in paths:
        add(path.lower(), metavar=path, type=_path, help=_PATHS[path])
    add("--json", action="store_true", help="print the result as JSON")
    add(
        "--live",
        action="store_true",
        help="the log is still being written, so an unfinished end is not damage",
    )
    add(
        "--storage-option",
        action="append",
        default=[],
        type=_storage_option,
        metavar="KEY=VALUE",
        help="passed to fsspec for URLs, such as anon=true",
    )
    _add_filters(parser, filters)
    return parser


def _add_filters(parser: argparse.ArgumentParser, wanted: Sequence[str]) -> None:
    group = parser.add_argument_group("filters (those with names and steps may be repeated)")

    def add(flag: str, **options: Any) -> None:
        if flag in wanted:
            group.add_argument(flag, **options)

    globs: dict[str, Any] = {"action": "append", "metavar": "GLOB"}
    add("--run", dest="runs", **globs, help="only these runs; the root run is '.'")
    add("--tag", dest="tags", **globs, help="only these tags; * also matches /")
    add("--exclude", **globs, help="not these tags")
    add(
        "--kind",
        dest="kinds",
        action="append",
        metavar="KIND",
        help="only this kind: scalar, tensor, image, text, ...",
    )
    add(
        "--steps",
        action="extend",
        type=_steps,
        metavar="A:B",
        help="only steps from A up to, but not including, B; also A:, :B, A:B:STRIDE and A,B,C",
    )
    add(
        "--at-most",
        type=positive,
        metavar="N",
        help="N evenly spread steps of each tag, with its first and last",
    )
    add("--at", type=_at, metavar="LAYER", help="only this layer, such as 3, or 3,1 in two loops")
    add("--job", metavar="JOB", help="only what this one of Reader.status(run).jobs wrote")
    add("--latest", action="store_true", help="of a step written twice, keep only the last")
    add("--current", action="store_true", help="leave out the steps that a restart abandoned")
    if "--all-jobs" in wanted:
        jobs = group.add_mutually_exclusive_group()
        jobs.add_argument(
            "--all-jobs",
            dest="current",
            action="store_false",
            help="also use the steps that a restart abandoned",
        )
        jobs.add_argument(
            "--current", action="store_true", default=True, help="leave them out (the default)"
        )


def rule(text: str) -> str:
    """Check the form of a --rename. Only the log's tags can say at which `=` it splits."""
    if "=" not in text[1:-1]:
        raise argparse.ArgumentTypeError(f"cannot read {text!r}; expected OLD=NEW")
    return text


def add_copy_beside(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--copy-beside",
        action="store_true",
        help="also copy what other tools keep beside the event files, such as profiles",
    )


def filters(options: argparse.Namespace) -> dict[str, Any]:
    """Return the filters that were given, as keywords of `Selection` and of `ss.extract`."""
    names = "runs", "tags", "exclude", "kinds", "steps", "at", "job", "at_most", "latest", "current"
    return {name: getattr(options, name) for name in names if name in options}


def selection(options: argparse.Namespace) -> Selection:
    from summarystore._read.selection import Selection

    return Selection(**filters(options))


def open_log(path: str, options: argparse.Namespace) -> Reader:
    from summarystore._read.reader import open_log

    with terminal.status("Opening the log..."):
        return open_log(path, storage_options=dict(options.storage_option), live=options.live)


def abandoned_lines(reader: Reader, selection: Selection) -> list[str]:
    """Return a line that says in which runs an answer left out abandoned steps, if it did."""
    from summarystore._read.lookup import with_exact_names

    if not selection.current:
        return []
    selection = with_exact_names(reader.log.runs, selection)
    runs = [run for run in reader.runs() if selection.has_run(run) and reader.status(run).abandoned]
    if not runs:
        return []
    where = f"run {runs[0]!r}" if len(runs) == 1 else terminal.count(len(runs), "run")
    return [f"Left out the steps that a restart abandoned in {where}; --all-jobs includes them."]


def join_negative_steps(argv: Sequence[str]) -> list[str]:
    """Let `--steps -5:0` through, which argparse would take for two options."""
    joined: list[str] = []
    for word in argv:
        if joined[-1:] == ["--steps"] and re.match(r"-\d", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _path(text: str) -> str:
    if not text:  # An unset shell variable must not mean the current folder.
        raise argparse.ArgumentTypeError("the path is empty; use . for the current folder")
    return text


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _at(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a layer such as 3 or 3,1; got {text!r}"
        ) from None


def _steps(text: str) -> list[int | slice]:
    _check_commas(text)
    try:
        return [_step_range(part) if ":" in part else int(part) for part in text.split(",")]
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(
            f"cannot read {text!r}; expected steps such as 100, 100:200, 100:, ::10 or 1,5,9"
        ) from None


def _check_commas(text: str) -> None:
    """The commands print step 1500 as 1,500, which must not come back as the steps 1 and 500."""
    bounds = [bound.strip() for bound in text.split(":")]
    grouped = [bound for bound in bounds if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", bound)]
    is_padded = re.search(r",\s*0\d\d\b", text)
    if not (grouped or is_padded):
        return
    whole = re.sub(r",\s*", "", text)
    groups = [number.split(",") for number in grouped]
    if not is_padded and all(len(each[0]) == 3 and each == sorted(set(each)) for each in groups):
        # This is nearly always a list, such as 100,200,300.
        terminal.complain(f"--steps {text} is read as a list. If it is not one, write {whole}.")
        return
    several = " ".join(f"--steps {part}" for part in text.split(","))
    raise argparse.ArgumentTypeError(
        f"a comma separates steps, so {text!r} is ambiguous; write numbers without one, as in "
        f"--steps {whole}" + ("" if is_padded else f", or for a list write {several}")
    )


def _step_range(text: str) -> slice:
    steps = slice(*(int(bound) if bound else None for bound in text.split(":")))
    if steps.step is not None and steps.step < 1:
        raise argparse.ArgumentTypeError(f"the stride of {text} must be above 0")
    if steps.start is not None and steps.stop is not None and steps.start >= steps.stop:
        raise argparse.ArgumentTypeError(
            f"{text} holds no steps, since a range leaves out its end; "
            f"for one step, use --steps {steps.start}"
        )
    return steps


def _storage_option(text: str) -> tuple[str, Any]:
    # The messages leave the value out: it may be a secret.
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    if not value.startswith("{"):
        return key, value
    try:
        return key, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"the value of {key} is not valid JSON") from None
