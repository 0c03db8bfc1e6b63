"""`summarystore ls`. Its rows come from the index: no payload is read."""

from __future__ import annotations

import contextlib
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from summarystore._cli import arguments, results, terminal
from summarystore._cli.results import Exit
from summarystore._errors import SummaryStoreError

if TYPE_CHECKING:
    from summarystore._read import View

ListedTag = dict[str, Any]

_HEADINGS = ["RUN", "TAG", "KIND", "COUNT", "STEPS", "LAST", "SIZE", ""]
_NOTES = {"repeated": "at repeated steps", "nonfinite": "with NaN or Inf"}
_WORTH_A_LINE_BYTES = 64 << 10


def add_to(commands: arguments.Commands) -> None:
    parser = arguments.command(
        commands,
        "ls",
        _execute,
        "list the runs and tags of a log",
        "With filters, it shows what `extract` would take.",
    )
    arguments.add_filters(parser)


def _execute(options: Namespace) -> Exit:
    reader, selection = arguments.open_source(options), arguments.selection(options)
    views = selection.views(reader)
    runs, rows = list(views), [row for view in views.values() for row in _rows(view)]
    abandoned = {run: count for run in runs if (count := reader.status(run).abandoned)}
    beside = [str(sidecar) for sidecar in reader.sidecars if selection.has_run(sidecar.run)]
    other_bytes = _other_bytes(views.values(), rows) if selection.takes_whole_runs else None
    lines = [
        *_lines(runs, rows),
        *_other_lines(other_bytes or 0),
        *_abandoned_lines(abandoned, options.current),
        *results.beside_lines(beside, "not in them (extract and repair take --copy-beside)"),
    ]
    result = {
        "runs": runs,
        "tags": rows,
        "other_bytes": other_bytes,
        "abandoned": abandoned,
        "beside": beside,
    }
    return results.show(options, result, lines, selection.relevant(reader.losses))


def _rows(view: View) -> Iterator[ListedTag]:
    """Gives a row for each tag and kind, with the dtype and shape of its last summary."""
    for info, last in zip(view.infos, view.last(), strict=True):
        row = {**vars(info), "dtype": None, "shape": None}
        with contextlib.suppress(SummaryStoreError):  # One odd header must not hide the rest.
            row.update({"shape": last.shape, "dtype": last.dtype.name} if last else {})
        yield row


def _other_bytes(views: Iterable[View], rows: Sequence[ListedTag]) -> int:
    """What the files hold beyond the rows' sizes."""
    total = sum(index.file.size_bytes for view in views for index in view.files)
    return max(0, total - sum(row["size_bytes"] for row in rows))


def _other_lines(size_bytes: int) -> Iterator[str]:
    if size_bytes >= _WORTH_A_LINE_BYTES:
        yield f"Another {terminal.size(size_bytes)} is previews, indexes, damage or copies."


def _lines(runs: Sequence[str], found: Sequence[ListedTag]) -> Iterator[str]:
    from summarystore._kinds import STATISTICS

    if found:
        yield from terminal.table([_HEADINGS, *map(_cells, found)], right_aligned={3, 6})
    filled = {row["run"] for row in found}
    measured = sum(row["count"] for row in found if row["kind"] == STATISTICS)
    summaries = terminal.count(
        sum(row["count"] for row in found) - measured, "summary", "summaries"
    )
    if measured:
        summaries += f" and {terminal.count(measured, 'row')} of statistics"
    tags = terminal.count(len({(row["run"], row["tag"]) for row in found}), "tag")
    empty = (
        f" ({len(runs) - len(filled):,} with nothing to list)" if len(filled) < len(runs) else ""
    )
    yield f"{summaries} under {tags} in {terminal.count(len(runs), 'run')}{empty}."


def _abandoned_lines(abandoned: Mapping[str, int], are_left_out: bool) -> Iterator[str]:
    fate = "are left out" if are_left_out else "are included; --current leaves them out"
    for run, count in abandoned.items():
        writes = terminal.count(count, "write")
        yield f"Run {run!r} was restarted. Its abandoned steps ({writes}) {fate}."


def _cells(row: ListedTag) -> list[str]:
    first, last = row["first_step"], row["last_step"]
    shape = f"[{','.join(map(str, row['shape']))}]" if row["shape"] else ""
    notes = [f"{row[key]:,} {word}" for key, word in _NOTES.items() if row[key]]
    return [
        row["run"],
        row["tag"],
        row["kind"],
        f"{row['count']:,}",
        str(first) if first == last else f"{first}..{last}",
        f"{row['dtype'] or '?'}{shape}",
        terminal.size(row["size_bytes"]),
        ", ".join(notes),
    ]
