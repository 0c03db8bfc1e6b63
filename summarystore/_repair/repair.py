"""Writes what is intact and selected of a log as new, clean event files."""

import collections
import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from summarystore._read import Loss
from summarystore._read.embeddings import copy_embeddings
from summarystore._read.projector import ProjectorFile
from summarystore._read.selection import Selection
from summarystore._read.sidecars import copy_sidecars
from summarystore._read.source import open_log
from summarystore._repair.copying import RunCopier
from summarystore._repair.edits import Edits, require_one_kind
from summarystore._repair.output import Output, require_no_log
from summarystore._repair.plan import RunPlan
from summarystore._repair.sorting import Sorter
from summarystore._storage import Location

_SORTED_IN_MEMORY_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True)
class RepairReport:
    """What `repair` wrote, and what the source had lost.

    `abandoned` and `shared_steps` are those of `RunPlan`, over all runs. `copied` counts the files
    that were copied from beside the event files, and `beside` describes those that were not.
    """

    files: int
    records: int
    size_bytes: int
    losses: tuple[Loss, ...]
    abandoned: int
    shared_steps: int
    copied: int
    beside: tuple[str, ...]


def repair(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    selection: Selection | None = None,
    edits: Edits | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    live: bool = False,
    copy_beside: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> RepairReport:
    """Writes the selected part of `source` into `dest`. Filters apply to the old names.

    `progress` is called now and then with the bytes done and the bytes to do in all.

    Raises:
        SummaryStoreError: `dest` already holds event files, there is nothing to repair, or an edit
            does not fit the log. Nothing has been written then.
    """
    selection, edits = selection or Selection(), edits or Edits()
    reader = open_log(source, storage_options=storage_options, live=live)
    folder = Location(dest, storage_options)
    require_no_log(folder)
    losses = selection.relevant(reader.verify())
    views = selection.views(reader)
    renames = edits.renames({info.tag for view in views.values() for info in view.infos})
    sidecars = [sidecar for sidecar in reader.sidecars if selection.has_run(sidecar.run)]
    copied = [sidecar for sidecar in sidecars if copy_beside and sidecar.can_copy]
    sources = collections.defaultdict(list)
    for run in views:
        sources[edits.run(run)].append(run)
    # A copy or a part of a log keeps its order. An edited log is meant to be looked at.
    sorts = edits != Edits() or bool(selection.exclude or selection.at_most)
    plans = {}
    for new, runs in sources.items():
        require_one_kind((info for run in runs for info in views[run].infos), renames)
        plans[new] = RunPlan(reader, runs, selection, renames, sorts=sorts)

    done, total = 0, sum(index.file.size_bytes for view in views.values() for index in view.files)

    def advance(size_bytes: int) -> None:
        nonlocal done
        done += size_bytes
        if progress:
            progress(min(done, total), total)

    output, copied_files = Output(folder), copy_sidecars(copied, folder)
    for run, plan in plans.items():
        with tempfile.SpooledTemporaryFile(_SORTED_IN_MEMORY_BYTES) as scratch:
            RunCopier(plan, selection, Sorter(scratch), advance).write(output, run)
        configs = [
            (f.index.file, f.kept) for f in plan.files if isinstance(f.index.file, ProjectorFile)
        ]
        copy_embeddings(configs, folder if run == "." else folder / run, plan.rename)
    return RepairReport(
        output.files,
        output.records,
        output.size_bytes,
        tuple(losses),
        sum(plan.abandoned for plan in plans.values()),
        sum(plan.shared_steps for plan in plans.values()),
        copied_files,
        tuple(str(each) for each in sidecars if each not in copied and not each.is_read),
    )
