"""The commands that look after event files: `ls`, `verify` and `repair`."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from summarystore._cli import arguments, terminal
from summarystore._cli.terminal import Exit, count, size
from summarystore._errors import SummaryStoreError

if TYPE_CHECKING:
    from summarystore._read.rows import SelectedRows
    from summarystore._repair import RepairReport

_ListedTag = dict[str, Any]
"""A row of `ls`: a `TagInfo`'s fields, "raw_bytes", and its last summary's "dtype" and "shape"."""

_HEADINGS = ["RUN", "TAG", "KIND", "COUNT", "STEPS", "LAST", "SIZE", "RAW", ""]
_REMARKS = {"repeated": "at repeated steps", "nonfinite": "with NaN or Inf"}
_WORTH_A_LINE_BYTES = 64 << 10


def add_ls(commands: arguments.Commands) -> None:
    arguments.add_command(
        commands,
        "ls",
        _ls,
        summary="list the runs and tags of a log",
        details="With filters, it shows what `extract` would take. SIZE is what a tag takes in the "
        "log. If tensors are compressed, RAW is their size once decompressed.",
        examples=[
            "logs",
            "gs://bucket/runs --run train --tag 'grad/*'",
            "logs --kind image --json",
        ],
    )


def _ls(options: Namespace) -> Exit:
    from summarystore._read.lookup import with_exact_names
    from summarystore._read.selection import takes_whole_runs

    reader, selection = arguments.open_log(options.source, options), arguments.selection(options)
    selection = with_exact_names(reader.log.runs, selection)
    selected = reader.log.select(selection)
    tags = [tag for rows in selected.values() for tag in _listed_tags(rows)]
    abandoned = {run: writes for run in selected if (writes := reader.status(run).abandoned)}
    beside = [str(sidecar) for sidecar in reader.log.sidecars if selection.has_run(sidecar.run)]
    other_bytes = None
    if takes_whole_runs(selection):
        files = (index.file for rows in selected.values() for index in rows.index.files)
        other_bytes = max(0, sum(f.size_bytes for f in files) - sum(t["size_bytes"] for t in tags))

    lines = _table(tags) if tags else []
    lines.append(_total_line(len(selected), tags))
    if other_bytes and other_bytes >= _WORTH_A_LINE_BYTES:
        lines.append(f"Another {size(other_bytes)} is previews, indexes, damage or copies.")
    fate = "are left out" if options.current else "are included; --current leaves them out"
    lines += [
        f"Run {run!r} was restarted. Its abandoned steps ({count(writes, 'write')}) {fate}."
        for run, writes in abandoned.items()
    ]
    lines += _beside_lines(beside, "not in them (extract and repair take --copy-beside)")
    result = {
        "runs": list(selected),
        "tags": tags,
        "other_bytes": other_bytes,
        "abandoned": abandoned,
        "beside": beside,
    }
    return terminal.show(options, result, lines, reader.log.losses(selection))


def _listed_tags(rows: SelectedRows) -> Iterator[_ListedTag]:
    from summarystore._read.contents import describe, last_summaries, saved_bytes

    saved = saved_bytes(rows)
    for info, last in zip(describe(rows), last_summaries(rows), strict=True):
        tag = {**dataclasses.asdict(info), "dtype": None, "shape": None}
        tag["raw_bytes"] = info.size_bytes + saved.get((info.tag, info.kind), 0)
        with contextlib.suppress(SummaryStoreError):  # One damaged header must not hide the rest.
            tag.update({"shape": last.shape, "dtype": last.dtype.name} if last else {})
        yield tag


def _table(tags: Sequence[_ListedTag]) -> list[str]:
    rows = [_HEADINGS, *map(_cells, tags)]
    if any(tag["raw_bytes"] > tag["size_bytes"] for tag in tags):
        return terminal.table(rows, right_aligned={3, 6, 7})
    return terminal.table([row[:7] + row[8:] for row in rows], right_aligned={3, 6})


def _cells(tag: _ListedTag) -> list[str]:
    first, last = tag["first_step"], tag["last_step"]
    shape = f"[{','.join(map(str, tag['shape']))}]" if tag["shape"] else ""
    return [
        tag["run"],
        tag["tag"],
        tag["kind"],
        f"{tag['count']:,}",
        str(first) if first == last else f"{first}..{last}",
        f"{tag['dtype'] or '?'}{shape}",
        size(tag["size_bytes"]),
        size(tag["raw_bytes"]),
        ", ".join(f"{tag[key]:,} {remark}" for key, remark in _REMARKS.items() if tag[key]),
    ]


def _total_line(runs: int, tags: Sequence[_ListedTag]) -> str:
    from summarystore._kinds import STATISTICS

    measured = sum(tag["count"] for tag in tags if tag["kind"] == STATISTICS)
    line = count(sum(tag["count"] for tag in tags) - measured, "summary", "summaries")
    if measured:
        line += f" and {count(measured, 'row')} of statistics"
    names = {(tag["run"], tag["tag"]) for tag in tags}
    line += f" under {count(len(names), 'tag')} in {count(runs, 'run')}"
    if empty := runs - len({tag["run"] for tag in tags}):
        line += f" ({empty:,} with nothing to list)"
    return f"{line}."


def _beside_lines(descriptions: Sequence[str], fate: str) -> list[str]:
    """Say what lies beside the event files, and what the command did not do with it."""
    if not descriptions:
        return []
    return [f"Beside the event files, and {fate}:", *terminal.listed(descriptions)]


def add_verify(commands: arguments.Commands) -> None:
    arguments.add_command(
        commands,
        "verify",
        _verify,
        summary="check every record of a log",
        details="Reads everything and writes nothing.",
        examples=["logs", "gs://bucket/runs/still-training --live"],
        filters=(),
    )


def _verify(options: Namespace) -> Exit:
    reader = arguments.open_log(options.source, options)
    with terminal.progress("Verifying") as progress:
        losses = reader.verify(progress)
    sizes = [index.listed.size_bytes for index in reader.log.files() if index.file.is_event_file]
    runs, summaries = len(reader.runs()), len(reader.summaries())
    beside = list(map(str, reader.log.sidecars))
    result = {
        "runs": runs,
        "files": len(sizes),
        "size_bytes": sum(sizes),
        "summaries": summaries,
        "beside": beside,
    }
    checked = (
        f"Checked {count(len(sizes), 'event file')} ({size(sum(sizes))}) of {count(runs, 'run')}: "
        f"{count(summaries, 'summary', 'summaries')}{'' if losses else ', no damage'}."
    )
    return terminal.show(options, result, [checked, *_beside_lines(beside, "not checked")], losses)


def add_repair(commands: arguments.Commands) -> None:
    parser = arguments.add_command(
        commands,
        "repair",
        _repair,
        summary="copy the intact records to clean event files",
        details="It also shrinks a log, renames tags and merges runs. SOURCE is never changed.",
        examples=[
            "damaged clean",
            "logs small --exclude 'grad/*' --at-most 500",
            "logs joined --run 'part*' --into train --rename cost=loss",
        ],
        paths=("SOURCE", "DEST"),
    )
    edits = parser.add_argument_group("edits")
    edits.add_argument(
        "--rename",
        action="append",
        default=[],
        type=arguments.rule,
        metavar="OLD=NEW",
        help="give a tag a new name, or many with 'old/*=new/*'; may be repeated",
    )
    edits.add_argument(
        "--into", type=_run_below_dest, metavar="RUN", help="merge the selected runs into this one"
    )
    edits.add_argument(
        "--compress",
        action=BooleanOptionalAction,
        help="compress the tensors without loss, or undo that; by default each stays as it is",
    )
    arguments.add_copy_beside(edits)


def _run_below_dest(name: str) -> str:
    if not name or name[0] == "/" or ".." in re.split(r"[/\\]", name):
        raise ArgumentTypeError(
            f"{name!r} is not a folder below DEST; name a run, or . for DEST itself"
        )
    return name


def _repair(options: Namespace) -> Exit:
    from summarystore._repair import repair

    with terminal.progress("Repairing") as progress:
        report = repair(
            options.source,
            options.dest,
            arguments.selection(options),
            rename=options.rename,
            into=options.into,
            storage_options=dict(options.storage_option),
            live=options.live,
            copy_beside=options.copy_beside,
            compress=options.compress,
            progress=progress,
        )
    lines = _repair_lines(report, terminal.path(options.dest))
    return terminal.show(options, dataclasses.asdict(report), lines, report.losses)


def _repair_lines(report: RepairReport, dest: str) -> Iterator[str]:
    files = f"{count(report.files, 'event file')} ({size(report.size_bytes)})"
    yield f"Wrote {count(report.records, 'record')} in {files} to {dest}."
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
    yield from _beside_lines(report.beside, "not copied (--copy-beside copies other tools' files)")
