"""`summarystore repair`."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from summarystore._cli import arguments, results, terminal
from summarystore._cli.results import Exit
from summarystore._cli.terminal import count, size

if TYPE_CHECKING:
    from summarystore._repair.repair import RepairReport

_EXAMPLES = """\
examples:
  summarystore repair damaged clean
  summarystore repair logs small --exclude 'grad/*' --at-most 500
  summarystore repair logs joined --run 'part*' --into train --rename cost=loss"""


def add_to(commands: arguments.Commands) -> None:
    parser = arguments.command(
        commands,
        "repair",
        _execute,
        "copy the intact records to clean event files",
        "It also shrinks a log, renames tags and merges runs. SOURCE is never changed.",
        paths=("SOURCE", "DEST"),
        examples=_EXAMPLES,
    )
    arguments.add_filters(parser)
    add = parser.add_argument_group("edits").add_argument
    add(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="give a tag a new name, or many with 'old/*=new/*'; may be repeated",
    )
    add("--into", metavar="RUN", help="merge the selected runs into this one")
    add(
        "--copy-beside",
        action="store_true",
        help="also copy what other tools keep beside the event files, such as profiles",
    )


def _execute(options: Namespace) -> Exit:
    from summarystore._repair.edits import Edits
    from summarystore._repair.repair import repair

    try:
        edits = Edits(tuple(options.rename), options.into)
    except ValueError as error:
        options.usage_error(str(error))
    with terminal.progress("Repairing") as progress:
        report = repair(
            options.source,
            options.dest,
            arguments.selection(options),
            edits,
            storage_options=dict(options.storage_option),
            live=options.live,
            copy_beside=options.copy_beside,
            progress=progress,
        )
    return results.show(options, dataclasses.asdict(report), _lines(report, options), report.losses)


def _lines(report: RepairReport, options: Namespace) -> Iterator[str]:
    files = f"{count(report.files, 'event file')} ({size(report.size_bytes)})"
    yield f"Wrote {count(report.records, 'record')} in {files} to {arguments.shown(options.dest)}."
    if report.abandoned:
        summaries = count(report.abandoned, "summary", "summaries")
        yield f"Left out {summaries} that a restart abandoned, which TensorBoard would show again."
    if report.shared_steps:
        yield (
            f"At {count(report.shared_steps, 'step')}, a tag now has values from several runs or "
            "tags. TensorBoard may show only the newest; --latest keeps only that."
        )
    if report.copied:
        yield f"Copied {count(report.copied, 'file')} from beside the event files."
    yield from results.beside_lines(
        report.beside, "not copied (--copy-beside copies other tools' files)"
    )
