"""The command `extract`: its arguments, its report, and its connection to a Dask cluster."""

from __future__ import annotations

import contextlib
import dataclasses
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

import summarystore
from summarystore._cli import arguments, terminal
from summarystore._cli.terminal import Exit, count, size
from summarystore._errors import SummaryStoreError

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from summarystore._extract import Report

_CONNECT_SECS = 15


def add_extract(commands: arguments.Commands) -> None:
    parser = arguments.add_command(
        commands,
        "extract",
        _extract,
        summary="write every summary as an ordinary file",
        details="Run it again to resume, or to add what a log has gained or other filters\n"
        "select. It never overwrites a file that it did not write, or that has been changed.",
        examples=[
            "logs out",
            "gs://bucket/runs out --run train --tag 'grad/*' --steps 1000:2000",
            "logs worst --tag out --where \"label == 'cat'\" --sort psnr --top 20",
        ],
        paths=("SOURCE", "DEST"),
        filters=(*arguments.FILTERS, "--at", "--job"),
    )
    add = parser.add_argument_group("items").add_argument
    add("--name", action="append", metavar="GLOB", help="only items with such a name; repeatable")
    add("--search", metavar="TEXT", help="only items with this in their name or a text field")
    add(
        "--where",
        action="append",
        metavar="TEST",
        help="only items whose fields pass: comparisons joined by `and`, such as 'psnr < 20'",
    )
    add("--sort", metavar="FIELD", help="order each tag's items by this field, smallest first")
    add("--descending", action="store_true", help="with --sort, largest first")
    add(
        "--top",
        type=arguments.positive,
        metavar="N",
        help="only the first N items of each tag, after --sort",
    )
    add(
        "--one-per-name",
        action="store_true",
        help="only the newest intact item of each name, in each of its layers",
    )
    output = parser.add_argument_group("output")
    add = output.add_argument
    add(
        "--format",
        choices=["files", "tfrecord"],
        default="files",
        help="a file for each item (the default), or shards of tf.train.Example for each tag",
    )
    add(
        "--tensor-format",
        choices=["npy", "safetensors"],
        default="npy",
        help="npy (the default) widens bfloat16 and float8 exactly; safetensors keeps them",
    )
    add(
        "--shard-size",
        type=arguments.positive,
        metavar="MIB",
        help="of a TFRecord shard (default: 128)",
    )
    arguments.add_copy_beside(output)
    add = parser.add_argument_group("workers").add_argument
    add("-j", "--jobs", type=arguments.positive, metavar="N", help="how many (default: every core)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def _extract(options: Namespace) -> Exit:
    from summarystore._extract import SHARD_BYTES, BlockedError, extract
    from summarystore._read.selection import Selection

    if options.shard_size and options.format != "tfrecord":
        options.usage_error("--shard-size goes with --format tfrecord")
    if options.descending and options.sort is None:
        options.usage_error("--descending goes with --sort FIELD")
    try:
        Selection(where=options.where)
    except ValueError as error:
        options.usage_error(f"--{error}")
    blocked = None
    with _cluster(options.scheduler) as executor, terminal.progress("Extracting") as progress:
        try:
            report = extract(
                options.source,
                options.dest,
                **arguments.filters(options),
                names=options.name,
                search=options.search,
                where=options.where,
                sort=options.sort,
                descending=options.descending,
                top=options.top,
                one_per_name=options.one_per_name,
                live=options.live,
                copy_beside=options.copy_beside,
                format=options.format,
                tensor_format=options.tensor_format,
                shard_bytes=options.shard_size << 20 if options.shard_size else SHARD_BYTES,
                jobs=options.jobs,
                executor=executor,
                storage_options=dict(options.storage_option),
                progress=progress,
            )
        except BlockedError as error:  # The rest was written, so the report comes first.
            report, blocked = error.report, error
    status = terminal.show(
        options,
        {**dataclasses.asdict(report), "blocked": blocked.paths if blocked else []},
        _lines(report, terminal.path(options.dest)),
        report.losses,
    )
    if blocked:
        raise blocked
    return status


def _lines(report: Report, dest: str) -> Iterator[str]:
    from summarystore._kinds import SCALAR
    from summarystore._kinds.text import Raw

    parts = [f"Wrote {count(report.written, 'file')} ({size(report.size_bytes)}) to {dest}"]
    if report.unchanged:
        parts.append(
            f"{report.unchanged:,} {'was' if report.unchanged == 1 else 'were'} already there"
        )
    if report.removed:
        parts.append(f"removed {report.removed:,} that newer files replace")
    yield "; ".join(parts) + "."
    notes = {
        SCALAR: f"({count(report.scalars, 'point')})",
        Raw.kind: "(of unknown plugins, kept as their bytes)",
    }
    rows = [
        ["", f"{files:,}", f"{kind} {'file' if files == 1 else 'files'} {notes.get(kind, '')}"]
        for kind, files in report.kinds.items()
    ]
    yield from terminal.table(rows, right_aligned={1})
    if report.partial:
        pieces = count(report.partial, "intact piece")
        yield f"Damaged arrays left {pieces}, in folders named *.partial."
    if report.unconfirmed:
        yield (
            "Damage took some items together with their names. A later job has written them again "
            "if it went by Reader.done; otherwise they are missing:"
        )
        yield from terminal.listed([str(loss) for loss in report.unconfirmed])
    if report.copied:
        yield f"Copied {count(report.copied, 'file')} from beside the event files."
    if report.beside:
        yield "Beside the event files, and not extracted (--copy-beside copies other tools' files):"
        yield from (f"  {line}" for line in report.beside)


@contextlib.contextmanager
def _cluster(address: str | None) -> Iterator[Executor | None]:
    """Give an executor on the Dask cluster at `address`, once its workers are known to be fit."""
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise SummaryStoreError(
            "--scheduler needs Dask. Install the `dask` extra, or: pip install distributed"
        ) from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SummaryStoreError(
            f"Cannot reach a Dask scheduler at {address}: {error}. "
            "Pass the address that `dask scheduler` printed, such as tcp://10.0.0.1:8786."
        ) from None
    with client:
        # A lambda travels by value, so it runs on a worker that lacks this package too.
        versions = client.run(lambda: __import__("summarystore").__version__, on_error="return")
        if not versions:
            terminal.complain(f"The scheduler at {address} has no workers yet; waiting for some.")
        for worker, version in versions.items():
            if version != summarystore.__version__:
                raise SummaryStoreError(
                    f"The worker at {worker} lacks summarystore {summarystore.__version__} "
                    f"(found: {version}). Install it on the scheduler and on every worker."
                )
        try:
            # A pure task would be answered from an earlier extraction's result, and write nothing.
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise SummaryStoreError(
                f"Workers died again and again on one task: {error} Check that they have memory "
                "to spare, then run the same command to go on."
            ) from None
