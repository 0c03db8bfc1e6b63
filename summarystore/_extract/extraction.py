"""The public `extract`: from a log to ordinary files."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from summarystore._errors import SummaryStoreError
from summarystore._extract import rewritten
from summarystore._extract.execution import execute
from summarystore._extract.item_filter import ItemFilter
from summarystore._extract.plan import Plan
from summarystore._extract.planned import SHARD_BYTES, Formats
from summarystore._extract.report import BlockedError, Report
from summarystore._extract.tasks import Limits
from summarystore._read.selection import Patterns, Selection, Steps
from summarystore._read.sidecars import copy_sidecars
from summarystore._read.source import open_log
from summarystore._storage import Location
from summarystore._threads import Pool, usable_cores

# Each thread holds a few chunks, so these also bound memory. On a bucket they mostly wait.
_MAX_DEFAULT_JOBS = 16
_BUCKET_JOBS = 8
_MAX_CHECKED_SEGMENTS = 50
_OUTSIDE_JOBS = 256  # An executor does not say how many workers it has.


def extract(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    runs: Patterns = None,
    tags: Patterns = None,
    kinds: Patterns = None,
    steps: Steps = None,
    latest: bool = False,
    current: bool = False,
    exclude: Patterns = None,
    at_most: int | None = None,
    names: Patterns = None,
    where: str | Iterable[str] | None = None,
    sort: str | None = None,
    descending: bool = False,
    top: int | None = None,
    one_per_name: bool = False,
    live: bool = False,
    copy_beside: bool = False,
    format: Literal["files", "tfrecord"] = "files",
    tensor_format: Literal["npy", "safetensors"] = "npy",
    shard_bytes: int = SHARD_BYTES,
    jobs: int | None = None,
    executor: concurrent.futures.Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Writes the summaries of a log as ordinary files, and lists them in `dest`/manifest.jsonl.

    Calling it again, after an interruption or when the log has grown, does only the missing
    work. Damage is no error: all that is intact is written, and `Report.losses` names the rest.

    Args:
        source: An event file, a folder tree or a URL.
        dest: A folder or a URL.
        runs, tags, kinds: A name or a glob, or several. `*` also matches "/".
        steps: A step, a range or slice, or several.
        latest: Of a step that was written more than once, take only the last.
        current: Leave out what a restart abandoned.
        exclude: Tags to leave out, as for `tags`.
        at_most: Take this many evenly spread steps of each tag, with the first and the last.
        names: Only the items with such a name. This, `where`, `sort` and `top` leave out scalars,
            and the tags that have no such names or fields.
        where: Only the items whose fields pass, as in "psnr < 20 and label == 'cat'".
        sort, descending: The field that orders each tag's items. NaN goes last.
        top: Only the first so many items of each tag.
        one_per_name: Only the newest intact item of each name, under its plain name. A loss that
            was written again later is then no loss.
        live: The log is still being written, so an unfinished end is not a loss.
        copy_beside: Also copy what other tools keep beside the event files, such as profiles.
        format: A file for each item, or shards of `tf.train.Example` for each tag.
        tensor_format: "npy" widens bfloat16 and float8 exactly; "safetensors" keeps them.
        shard_bytes: About how large a TFRecord shard gets.
        jobs: How many threads to use; by default, one for each core.
        executor: Runs the work instead of those threads. Its workers must be able to reach
            `source` and `dest`. It is left open.
        storage_options: Passed to fsspec, for whichever of `source` and `dest` is a URL.
        progress: Called now and then with the bytes of the log that are done, and the total.

    Raises:
        SummaryStoreError: There is no log, a filter matches nothing, or storage failed. Also,
            once all the rest is written, if a file would have overwritten one that is not from
            this log or that has been changed.
    """
    selection = Selection.of(
        runs=runs,
        tags=tags,
        kinds=kinds,
        steps=steps,
        latest=latest,
        current=current,
        exclude=exclude,
        at_most=at_most,
    )
    item_filter = ItemFilter.of(names, where, sort, descending, top, one_per_name)
    formats = _formats(format, tensor_format, shard_bytes)
    if jobs is not None and operator.index(jobs) < 1:
        raise ValueError(f"jobs is {jobs}; expected 1 or more, or None for every core.")
    root = Location(dest, storage_options)
    if (existing := root.stat()) and not existing.is_folder:
        raise SummaryStoreError(f"{root} is a file. Pass a folder to extract into.")
    reader = open_log(source, storage_options=storage_options, live=live)
    is_remote = Location(source, storage_options).local_path is None
    wants_all = dataclasses.replace(selection, latest=False, current=False).everything
    # With a filter this could be most of the reading, and in a bucket most of the requests.
    if (
        wants_all
        and not item_filter.narrows
        and not (is_remote and len(reader.files()) > _MAX_CHECKED_SEGMENTS)
    ):
        reader.check(payloads=False)

    with contextlib.ExitStack() as stack:
        uploads, is_own = root.local_path is None, executor is None
        if executor is None:
            least = _BUCKET_JOBS if is_remote or uploads else 1
            jobs = jobs or max(min(usable_cores(), _MAX_DEFAULT_JOBS), least)
            executor = stack.enter_context(Pool(jobs, "summarystore-extract"))
        limits = Limits(
            tasks=2 * (jobs or _OUTSIDE_JOBS),
            uploads_from_here=uploads and is_own,
            by_segment=is_remote and not uploads,
            reads_gaps=not item_filter.narrows,
        )
        plan = functools.partial(Plan, reader, selection, item_filter, formats)
        report, blocked, met_damage = execute(plan(), reader, root, executor, limits, progress)
        if one_per_name and met_damage:
            # Only reading showed that some items are damaged. Their names may have older ones.
            reader.check(payloads=True)
            again, blocked, _ = execute(plan(), reader, root, executor, limits, progress)
            report = _added(report, again)

    sidecars = [sidecar for sidecar in reader.sidecars if selection.has_run(sidecar.run)]
    copied = [sidecar for sidecar in sidecars if copy_beside and sidecar.can_copy]
    report = dataclasses.replace(
        report,
        losses=tuple(rewritten.without(reader, report.losses) if one_per_name else report.losses),
        copied=copy_sidecars(copied, root),
        beside=tuple(
            str(sidecar) for sidecar in sidecars if sidecar not in copied and not sidecar.is_read
        ),
    )
    if blocked:
        raise BlockedError.of(root, report, blocked)
    return report


def _added(first: Report, second: Report) -> Report:
    """The second pass takes what the first has written for unchanged."""
    return dataclasses.replace(
        second,
        written=first.written + second.written,
        unchanged=max(second.unchanged - first.written, 0),
        removed=first.removed + second.removed,
        size_bytes=first.size_bytes + second.size_bytes,
    )


def _formats(format: str, tensor_format: str, shard_bytes: int) -> Formats:
    if format not in ("files", "tfrecord"):
        raise ValueError(f"format is {format!r}; expected 'files' or 'tfrecord'.")
    if tensor_format not in ("npy", "safetensors"):
        raise ValueError(f"tensor_format is {tensor_format!r}; expected 'npy' or 'safetensors'.")
    if operator.index(shard_bytes) < 1:
        raise ValueError(f"shard_bytes is {shard_bytes}; expected a positive number.")
    return Formats(tensor_format == "safetensors", shard_bytes if format == "tfrecord" else None)
