"""The `repair` command's work: copies a log without its damage, and filters, renames and merges.

Everything that can be refused is refused before the first byte is written. So all the new runs are
planned first, and only then copied.
"""

import collections
import dataclasses
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from summarystore import _kinds
from summarystore._errors import SummaryStoreError
from summarystore._format import records
from summarystore._read.contents import TagInfo, describe
from summarystore._read.embeddings import ProjectorFile, copy_embeddings
from summarystore._read.lookup import with_exact_names
from summarystore._read.losses import Loss
from summarystore._read.patterns import require_matches
from summarystore._read.reader import open_log
from summarystore._read.renames import apply_rule, split_rule
from summarystore._read.run_index import RunIndex
from summarystore._read.selection import Selection
from summarystore._read.sidecars import copy_sidecars
from summarystore._repair.copying import RepairedLog, copy_run
from summarystore._repair.plan import RunPlan
from summarystore._storage import Location


@dataclasses.dataclass(frozen=True, kw_only=True)
class RepairReport:
    """Says what `repair` wrote, and what damage the source has.

    Attributes:
        files, records, size_bytes: The event files that were written, and what they hold.
        losses: The damage in the source, less what is known to lie outside the selection.
        abandoned: How many selected summaries were left out because a restart abandoned them.
        shared_steps: How many steps of joined tags have values from several of them.
        copied: How many files were copied from beside the event files.
        beside: A line for each sort of thing that lies there and was not copied.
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
    selection: Selection,
    *,
    rename: Sequence[str] = (),
    into: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    live: bool = False,
    copy_beside: bool = False,
    compress: bool | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> RepairReport:
    """Write the selected part of `source` into `dest`, as files that stock TensorBoard opens.

    Args:
        source: An event file, a folder tree or a URL. It is never changed.
        dest: A folder or a URL that holds no event files yet.
        selection: What to keep, by the old names.
        rename: Rules such as `cost=loss` or `eval/*=val/*`. All of them apply to the old names.
        into: The one run that all the selected runs become. It must lie below `dest`.
        storage_options: Passed to fsspec, for whichever of `source` and `dest` is a URL.
        live: The log is still being written, so an unfinished end is no damage.
        copy_beside: Also copy what other tools keep beside the event files, such as profiles.
        compress: Whether to compress the tensors or to undo that. By default each stays as it is.
        progress: Called now and then with the bytes of the log that are done, and the total.

    Returns:
        The counts of what was written and left out, and the damage in `source`.

    Raises:
        SummaryStoreError: `dest` already holds event files, there is nothing to repair, or an edit
            does not fit the log. Nothing has been written then.
    """
    reader = open_log(source, storage_options=storage_options, live=live)
    root = Location(dest, storage_options)
    _require_no_log(root)
    reader.verify()
    selection = with_exact_names(reader.log.runs, selection)
    selected = reader.log.select(selection)
    infos = {run: describe(rows) for run, rows in selected.items()}
    tags = {info.tag for of_run in infos.values() for info in of_run}
    noted = (tag for rows in selected.values() for tag in _tags_in_notes(rows.index))
    renames = _renames(rename, tags.union(filter(selection.has_tag, noted)))

    old_runs = collections.defaultdict(list)
    for run in selected:
        old_runs[run if into is None else posixpath.normpath(into)].append(run)
    # A copy or a part of a log keeps its order. An edited log is meant to be looked at.
    sorts = bool(rename or into or selection.exclude or selection.at_most)
    plans = {}
    for new_run, runs in old_runs.items():
        _require_one_kind((info for run in runs for info in infos[run]), renames)
        plans[new_run] = RunPlan([selected[run] for run in runs], selection, renames, sorts=sorts)

    done, total = 0, sum(f.index.file.size_bytes for plan in plans.values() for f in plan.files)

    def advance(size_bytes: int) -> None:
        nonlocal done
        done += size_bytes
        if progress:
            progress(min(done, total), total)

    sidecars = [sidecar for sidecar in reader.log.sidecars if selection.has_run(sidecar.run)]
    to_copy = [sidecar for sidecar in sidecars if copy_beside and sidecar.can_copy]
    copied, output = copy_sidecars(to_copy, root), RepairedLog(root)
    for run, plan in plans.items():
        copy_run(plan, output, run, advance, compress=compress)
        files = [(file.index.file, file.kept) for file in plan.files]
        embeddings = [(file, kept) for file, kept in files if isinstance(file, ProjectorFile)]
        copy_embeddings(embeddings, root / run, plan.rename)
    return RepairReport(
        files=output.files,
        records=output.records,
        size_bytes=output.size_bytes,
        losses=tuple(reader.log.losses(selection)),
        abandoned=sum(plan.abandoned for plan in plans.values()),
        shared_steps=sum(plan.shared_steps for plan in plans.values()),
        copied=copied,
        beside=tuple(str(each) for each in sidecars if each not in to_copy and not each.is_read),
    )


def _require_no_log(root: Location) -> None:
    found = root.stat()
    if found and not found.is_folder:
        raise SummaryStoreError(f"{root} is a file. Name a folder to write the repaired log to.")
    for entry in root.walk() if found else ():
        if "tfevents" in entry.location.name:
            raise SummaryStoreError(
                f"{root} already holds event files, such as {entry.relative}. TensorBoard would "
                "show the repaired files together with them: name a new folder."
            )


def _tags_in_notes(index: RunIndex) -> Iterator[str]:
    """Yield the tags that the writers' notes name. A write that was never stored has only these."""
    for fields in index.notes():
        several = fields.get("tags")
        named = [fields.get("tag"), *(several if isinstance(several, list) else ())]
        yield from (tag for tag in named if isinstance(tag, str))


def _renames(rules: Iterable[str], tags: Collection[str]) -> dict[str, str]:
    """Return the new name of each of `tags` that the rules change."""
    found: dict[str, str] = {}
    for rule in rules:
        for old, new in _apply(rule, tags).items():
            if found.setdefault(old, new) != new:
                raise SummaryStoreError(
                    f"{old!r} is renamed to both {found[old]!r} and {new!r}. Keep one of them."
                )
            if not new or f"{new}/".startswith(f"{records.MARKER_TAG}/"):
                raise SummaryStoreError(f"{new!r} cannot be a tag. Choose another name.")
    return {old: new for old, new in found.items() if old != new}


def _apply(rule: str, tags: Collection[str]) -> dict[str, str]:
    old, new = split_rule(rule, tags)
    if not (found := apply_rule(old, new, tags)):
        require_matches("tag", [old], tags)
        raise SummaryStoreError(f"{old!r} is not a tag. Of a glob, a rename knows only *.")
    if any(name.layers for name in found.values()):
        raise SummaryStoreError(
            f"Cannot rename {old!r} to {new!r}: only diff makes a tag's number its layer. "
            "Put {at} on the right too."
        )
    return {tag: name.tag for tag, name in found.items()}


def _require_one_kind(infos: Iterable[TagInfo], renames: Mapping[str, str]) -> None:
    """Refuse to join tags of different kinds, of which TensorBoard would show only the first."""
    kinds: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    for info in infos:
        if info.kind != _kinds.STATISTICS:
            kinds[info.run, info.tag].add(info.kind)
    firsts: dict[str, tuple[str, str]] = {}
    for (run, tag), found in kinds.items():
        new = renames.get(tag, tag)
        first_run, first_tag = firsts.setdefault(new, (run, tag))
        if found != (expected := kinds[first_run, first_tag]):
            raise SummaryStoreError(
                f"{new!r} would join {first_tag!r} of run {first_run!r} ({min(expected)}) and "
                f"{tag!r} of run {run!r} ({min(found)}), and TensorBoard shows only "
                "one kind for a tag. Leave one out with --kind or --exclude."
            )
