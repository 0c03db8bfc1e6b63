"""The public `extract`, and the whole course of an extraction.

`extract` checks its arguments and opens the log. An `_Extraction` then goes through the plan: it
passes over the files that DEST already has, has workers write the rest, writes the tables, removes
what is superseded, and saves the manifest.

A file in DEST is ours to replace or remove only if the manifest lists it, it still has the content
that is listed there, and it came from an event file of this log, which can give it again.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import operator
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from summarystore import _kinds
from summarystore._errors import SummaryStoreError
from summarystore._extract import choice, formats
from summarystore._extract.destination import Destination
from summarystore._extract.earlier import EarlierFiles
from summarystore._extract.manifest import Manifest, ManifestLine
from summarystore._extract.plan import PlanOptions, plan_runs
from summarystore._extract.planned import PlannedFile
from summarystore._extract.worker import TaskResult, Workers
from summarystore._read.files import map_files
from summarystore._read.lookup import with_exact_names
from summarystore._read.losses import Loss
from summarystore._read.patterns import Patterns
from summarystore._read.reader import Reader, open_log
from summarystore._read.selection import At, Selection, Steps, relevant
from summarystore._read.sidecars import copy_sidecars
from summarystore._storage import Location

SHARD_BYTES = 128 << 20

_MAX_CHECKED_SEGMENTS = 50
_MAX_SHOWN_PATHS = 5

_File = TypeVar("_File", bound=PlannedFile)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Says what `extract` did. DEST/manifest.jsonl lists the files, and is not counted here.

    Attributes:
        written: How many files were written.
        unchanged: How many were already there, from an earlier extraction.
        removed: How many earlier files were removed, because their content has another name.
        partial: How many of the written and unchanged files are pieces of damaged arrays.
        size_bytes: The size of the written files.
        kinds: The written and unchanged files, counted by kind.
        scalars: How many points the scalars.csv files hold.
        losses: The damaged or missing data, less what is known to lie outside the selection.
        unconfirmed: With `one_per_name`, the damage that took items together with their names,
            and after which a later job wrote items. If that job went by `Reader.done`, it wrote
            them again. Otherwise they are missing, and the log cannot tell which is so.
        copied: How many files `copy_beside` copied from beside the event files.
        beside: A line for each sort of thing that lies there and was not copied.
    """

    written: int
    unchanged: int
    removed: int
    partial: int
    size_bytes: int
    kinds: Mapping[str, int]
    scalars: int
    losses: tuple[Loss, ...]
    unconfirmed: tuple[Loss, ...] = ()
    copied: int = 0
    beside: tuple[str, ...] = ()


class BlockedError(SummaryStoreError):
    """The extraction finished, except for the files whose paths hold something else.

    Attributes:
        report: What it did with the other files.
        paths: The paths below DEST that got no file.
    """

    def __init__(self, message: str, report: Report, paths: list[str]) -> None:
        super().__init__(message)
        self.report, self.paths = report, paths

    def __reduce__(self) -> tuple[object, ...]:
        return BlockedError, (str(self), self.report, self.paths)


def extract(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    runs: Patterns = None,
    tags: Patterns = None,
    kinds: Patterns = None,
    steps: Steps = None,
    at: At = None,
    job: str | None = None,
    latest: bool = False,
    current: bool = False,
    exclude: Patterns = None,
    at_most: int | None = None,
    names: Patterns = None,
    search: str | None = None,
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
    """Write the summaries of a log as ordinary files, and list them in `dest`/manifest.jsonl.

    Calling it again, after an interruption or when the log has grown, does only the missing work.
    A call with other filters adds to `dest`, and tables such as scalars.csv keep their rows.
    Damage is no error: all that is intact is written, and `Report.losses` names the rest.

    `names`, `search`, `where`, `sort` and `top` choose among items, in that order. With any of
    them, scalars are left out, and so are the tags that have no such names or fields.

    Args:
        source: An event file, a folder tree or a URL.
        dest: A folder or a URL. It is made if it is missing.
        runs: Take only the runs with this name or glob, or one of several. `*` also matches "/".
        tags: The same for tags.
        kinds: The same for kinds, such as "image". "scalar" takes every curve, also those of a
            number that was written under `vmap` or on several devices.
        steps: Take only this step, range or slice, or several of them.
        at: Take only what was written at these positions in the loops around it, such as a layer.
        job: Take only what this one of `Reader.status(run).jobs` wrote.
        latest: Of a step that was written more than once, take only the last write.
        current: Leave out what a restart abandoned.
        exclude: Leave out these tags, given as for `tags`.
        at_most: Take this many evenly spread steps of each tag, with the first and the last.
        names: Take only the items with this name or glob, or one of several.
        search: Take only the items that have this text in their name or a text field, in any case.
        where: Take only the items whose fields pass, as in "psnr < 20 and label == 'cat'".
        sort: Order each tag's items by this field, smallest first. NaN goes last.
        descending: With `sort`, put the largest first.
        top: Take only the first so many items of each run's tag, in the order of `sort`.
        one_per_name: Take only the newest intact item of each name, under its plain name. An item
            that was written in each layer of a loop keeps all its layers. If a damaged item was
            written again later, no damage is reported; but see `Report.unconfirmed`.
        live: The log is still being written, so an unfinished end is no damage.
        copy_beside: Also copy what other tools keep beside the event files, such as profiles.
        format: "files" gives a file for each item, and "tfrecord" gives shards of
            `tf.train.Example` for each tag.
        tensor_format: "npy" widens bfloat16 and float8 exactly, and "safetensors" keeps them.
        shard_bytes: About how large a TFRecord shard gets.
        jobs: How many threads to use. By default there is one for each core, up to 16, and at
            least 8 if a bucket is involved.
        executor: Runs the work instead of those threads, and is left open. Its workers must be
            able to reach `source` and `dest`.
        storage_options: Passed to fsspec, for whichever of `source` and `dest` is a URL.
        progress: Called now and then with the bytes of the log that are done, and the total.

    Returns:
        The counts of files, and the damage that was found.

    Raises:
        SummaryStoreError: There is no log, a filter matches nothing, or storage failed. It is also
            raised, once all the rest is written, if a file would have overwritten one that is not
            from this log or that has been changed; and if a tag's TFRecord shards in `dest` were
            made with other filters.
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, or `where` cannot be understood.

    Example:
        ```python
        report = ss.extract("runs/eval", "worst", tags="out", sort="psnr", top=20)
        print(report.written, report.losses)
        ```
    """
    selection = Selection(
        runs=runs,
        tags=tags,
        kinds=kinds,
        steps=steps,
        at=at,
        job=job,
        latest=latest,
        current=current,
        exclude=exclude,
        at_most=at_most,
        names=names,
        search=search,
        where=where,
        sort=sort,
        descending=descending,
        top=top,
    )
    if format not in ("files", "tfrecord"):
        raise ValueError(f"format is {format!r}; expected 'files' or 'tfrecord'.")
    if tensor_format not in ("npy", "safetensors"):
        raise ValueError(f"tensor_format is {tensor_format!r}; expected 'npy' or 'safetensors'.")
    if operator.index(shard_bytes) < 1:
        raise ValueError(f"shard_bytes is {shard_bytes}; expected a positive number.")
    if jobs is not None and operator.index(jobs) < 1:
        raise ValueError(f"jobs is {jobs}; expected 1 or more, or None for every core.")

    root = Location(dest, storage_options)
    if (existing := root.stat()) and not existing.is_folder:
        raise SummaryStoreError(f"{root} is a file. Pass a folder to extract into.")
    reader = open_log(source, storage_options=storage_options, live=live)
    selection = with_exact_names(reader.log.runs, selection)
    options = PlanOptions(
        selection=selection,
        one_per_name=one_per_name,
        safetensors=tensor_format == "safetensors",
        shard_bytes=shard_bytes if format == "tfrecord" else None,
    )
    downloads = Location(source, storage_options).local_path is None
    # Also check the records that no file is made from, unless that could be most of the work: most
    # of the reading with a filter, and most of the requests in a bucket of many segments.
    takes_all = selection == Selection(latest=latest, current=current)
    if takes_all and not (downloads and len(reader.log.files()) > _MAX_CHECKED_SEGMENTS):
        reader.log.check(payloads=False)

    reads_gaps = not choice.chooses_items(selection)
    workers = Workers(
        root, jobs=jobs, executor=executor, downloads=downloads, reads_gaps=reads_gaps
    )
    with contextlib.closing(workers):
        extraction = _Extraction(reader, options, workers, progress)
        report = extraction.run()
        if one_per_name and extraction.found_damage:
            # Only reading showed that some items are damaged, and their names may have older ones.
            reader.log.check(payloads=True)
            extraction = _Extraction(reader, options, workers, progress)
            report = _added(report, extraction.run())

    sidecars = [sidecar for sidecar in reader.log.sidecars if selection.has_run(sidecar.run)]
    copied = [sidecar for sidecar in sidecars if copy_beside and sidecar.can_copy]
    if one_per_name:
        fates = choice.fates(reader, report.losses)
        report = dataclasses.replace(
            report, losses=tuple(fates["lost"]), unconfirmed=tuple(fates["unconfirmed"])
        )
    report = dataclasses.replace(
        report,
        copied=copy_sidecars(copied, root),
        beside=tuple(str(each) for each in sidecars if each not in copied and not each.is_read),
    )
    extraction.raise_if_blocked(report)
    return report


def _added(first: Report, second: Report) -> Report:
    """Sum up two passes. The second has counted what the first wrote as unchanged."""
    return dataclasses.replace(
        second,
        written=first.written + second.written,
        unchanged=max(second.unchanged - first.written, 0),
        removed=first.removed + second.removed,
        size_bytes=first.size_bytes + second.size_bytes,
    )


class _Extraction:
    """One pass over the plan, which brings DEST in line with it.

    Attributes:
        found_damage: Whether `run` met damage that the reader did not know of before.
    """

    def __init__(
        self,
        reader: Reader,
        options: PlanOptions,
        workers: Workers,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self._reader, self._workers, self._progress = reader, workers, progress
        self._selection, self._plans = options.selection, plan_runs(reader, options)
        self._sources = {index.file.name for index in reader.log.files()}
        self._destination = Destination(workers.root)
        self._manifest = Manifest(self._destination)
        self._is_resumed = bool(self._manifest.texts)
        self._is_new_folder = workers.root.local_path is not None and workers.root.stat() is None
        self._done_bytes = 0.0
        self._total_bytes = sum(plan.log_bytes() for plan in self._plans.values())

        self._planned_ids: dict[str, str] = {}  # By path.
        self._sharded_tags: set[tuple[str, str | None]] = set()
        self._stored: set[str] = set()  # The planned paths that have their file by now.
        self._blocked: dict[str, str] = {}  # Why each path that holds something else got no file.
        self._losses: set[Loss] = set()
        self._counts: collections.Counter[str] = collections.Counter()
        self._kinds: collections.Counter[str] = collections.Counter()
        self.found_damage = False

    def run(self) -> Report:
        """Write what is missing. The manifest is saved even if that fails or is interrupted."""
        known, plans = self._reader.losses, self._plans.values()
        try:
            self._advance(0)
            item_files = (file for plan in plans for file in plan.item_files())
            for result in self._workers.write(self._missing(item_files)):
                self._record(result)
                self._advance(result.log_bytes)
            earlier = EarlierFiles(
                self._destination, self._manifest, self._sources, self._planned_ids
            )
            tables = (file for plan in plans for file in plan.tables(self._stored, earlier))
            for table in self._missing(tables):
                stored = self._destination.put(
                    table.line["path"],
                    table.content,
                    occupied=table.occupied,
                    replaces=table.replaces,
                )
                self._record(TaskResult(files=[(table.line, stored)]))
                self._advance(table.log_bytes)
            self._advance(self._total_bytes)  # For the items that were not chosen.
            self._remove_superseded()
        except BaseException:
            for result in self._workers.abandon():
                with contextlib.suppress(Exception):  # The first failure is the one to report.
                    self._record(result)
            with contextlib.suppress(SummaryStoreError):
                self._manifest.save()
            raise
        self._manifest.save()

        found = _other_damage(self._losses.union(*(plan.losses for plan in plans)), known)
        # Reading fields and boxes for the listings tells only the reader of the damage it meets.
        found += _other_damage(set(self._reader.losses) - set(known), [*known, *found])
        found.sort(key=lambda loss: (loss.file or "", loss.start or 0, str(loss)))
        self.found_damage = bool(found)
        return Report(
            written=self._counts["written"],
            unchanged=self._counts["unchanged"],
            removed=self._counts["removed"],
            partial=self._counts["partial"],
            size_bytes=self._counts["size_bytes"],
            kinds=dict(sorted(self._kinds.items())),
            scalars=self._counts["scalars"],
            losses=tuple(filter(self._may_be_planned, relevant(self._selection, known + found))),
        )

    def _may_be_planned(self, loss: Loss) -> bool:
        """Tell whether damage may concern the plan, which has fewer tags if it chooses items."""
        if loss.tag is None or not choice.chooses_items(self._selection):
            return True
        return loss.run in self._plans and self._plans[loss.run].has_tag(loss.tag)

    def _advance(self, log_bytes: float) -> None:
        self._done_bytes += log_bytes
        if self._progress:
            self._progress(min(round(self._done_bytes), self._total_bytes), self._total_bytes)

    def _missing(self, files: Iterable[_File]) -> Iterator[_File]:
        """Yield the planned files that DEST does not have yet, and count the others."""
        for file in files:
            self._planned_ids[file.line["path"]] = file.line["id"]
            if _is_shard(file.line):
                self._require_same_filters(file.line)
                self._sharded_tags.add((file.line["run"], file.line["tag"]))
            if self._is_there(file):
                self._advance(file.log_bytes)
            else:
                yield file

    def _require_same_filters(self, shard: ManifestLine) -> None:
        """Refuse to replace a tag's shards with a series that may lack some of their items."""
        listed = self._manifest.get(shard["path"])
        differs = listed and "filters" in shard and listed.get("filters") != shard["filters"]
        if differs and self._destination.find(shard["path"]):
            raise SummaryStoreError(
                f"{self._destination.root / shard['path']} was extracted with other filters, and "
                "replacing it could lose items. Extract into another folder, or delete this tag's "
                "shards first."
            )

    def _is_there(self, file: PlannedFile) -> bool:
        """Tell whether the manifest vouches for the file. If not, note what is at its path."""
        if self._is_new_folder:  # If a file appears meanwhile, `Destination.put` leaves it alone.
            return False
        line, path = file.line, file.line["path"]
        found = self._destination.find(path)
        if found is None:
            # The log may have grown so that a folder needs the name of one of our files.
            obstacle = self._destination.obstacle(path) if self._is_resumed else None
            if obstacle and (in_the_way := self._manifest.get(obstacle)):
                self._remove([in_the_way])
            return False
        file.occupied = True
        if (listed := self._manifest.get(path)) is None:
            return False
        was_emptied = found.size_bytes == 0 < listed["size_bytes"]
        if listed["id"] != line["id"] or listed.get("incomplete") or was_emptied:
            file.replaces = listed["sha256"] if listed["source"] in self._sources else None
            return False
        if found.size_bytes != listed["size_bytes"] or found.modified_ns > self._manifest.saved_ns:
            return False  # It has been touched, so a worker must compare it with the log.
        if not line.keys() <= listed.keys():  # An earlier release listed less about it.
            line["size_bytes"], line["sha256"] = listed["size_bytes"], listed["sha256"]
            self._manifest.add(line)
        self._count(listed, "unchanged")
        return True

    def _record(self, result: TaskResult) -> None:
        """Enter the files of a finished task into the manifest and the counts."""
        self._require_shared_disk(result)
        for line, stored in result.files:
            if stored is None:
                self._note_blocked(line["path"])
                continue
            line["size_bytes"], line["sha256"] = stored.size_bytes, stored.sha256
            self._manifest.add(line)
            self._count(line, "written" if stored.is_new else "unchanged")
            self._counts["size_bytes"] += stored.size_bytes if stored.is_new else 0
        self._losses |= result.losses
        # After a kill, an item's file can be recognised by its content. A table or a shard cannot,
        # since what it should hold changes as the log grows, so its line is saved at once.
        self._manifest.checkpoint(now=any("count" in line for line, _ in result.files))

    def _require_shared_disk(self, result: TaskResult) -> None:
        root = self._destination.root
        path = next((line["path"] for line, file in result.files if file and file.is_new), None)
        if path and root.local_path and self._destination.lstat(path) is None:
            raise SummaryStoreError(
                f"A worker wrote {root / path}, but it is not here. Workers on other machines "
                "need a bucket or a shared file system to extract into."
            )

    def _note_blocked(self, path: str) -> None:
        listed = self._manifest.get(path)
        if obstacle := self._destination.obstacle(path):
            reason = f"{obstacle} is a file or a link, not a folder"
        elif listed is None:
            reason = "something else is there"
        elif listed["source"] not in self._sources:
            reason = "it came from another log"
        else:
            reason = "it has been changed"
            self._manifest.forget(path)  # The file is the user's, and the listed checksum is wrong.
        self._blocked[path] = reason

    def _count(self, line: ManifestLine, outcome: Literal["written", "unchanged"]) -> None:
        self._stored.add(line["path"])
        self._counts[outcome] += 1
        self._counts["partial"] += "partial" in line
        self._kinds[line["kind"]] += 1
        if line["kind"] == _kinds.SCALAR and line["tag"] is None:
            self._counts["scalars"] += line["count"]

    def _remove_superseded(self) -> None:
        """Remove the earlier files whose content is in DEST under another name."""
        if not (unplanned := sorted(self._manifest.texts.keys() - self._planned_ids.keys())):
            return
        planned_paths = {planned_id: path for path, planned_id in self._planned_ids.items()}
        superseded = []
        for line in filter(None, map(self._manifest.get, unplanned)):
            if _is_shard(line):  # One that is left from a longer series has items twice.
                if (line["run"], line["tag"]) in self._sharded_tags:
                    superseded.append(line)
                continue
            path = line["partial"]["of"] if "partial" in line else planned_paths.get(line["id"], "")
            if (newer := self._manifest.get(path)) and newer["id"] == self._planned_ids.get(path):
                superseded.append(line)
        self._remove(superseded)
        for folder in {posixpath.dirname(line["path"]) for line in superseded}:
            self._destination.prune(folder)

    def _remove(self, lines: list[ManifestLine]) -> None:
        def remove(line: ManifestLine) -> bool:
            return self._destination.remove(line["path"], line["sha256"])

        ours = [line for line in lines if line["source"] in self._sources]
        self._counts["removed"] += sum(map_files(self._destination.root, remove, ours))
        for line in ours:
            self._manifest.forget(line["path"])

    def raise_if_blocked(self, report: Report) -> None:
        """Raise BlockedError, with the reasons, if `run` could not write some files."""
        if not (paths := sorted(self._blocked)):
            return
        message = [
            f"{len(paths):,} of the files for {self._destination.root} could not be written "
            "without overwriting something:"
        ]
        for path in paths[:_MAX_SHOWN_PATHS]:
            # Saving the manifest has taken in what other extractions listed in the meantime.
            reason, listed = self._blocked[path], self._manifest.get(path)
            is_ours = listed is not None and listed["source"] in self._sources
            if listed and is_ours and listed["sha256"] == self._destination.sha256(path):
                reason = "another extraction wrote it meanwhile; just run it again"
            message.append(f"  {path}: {reason}")
        if len(paths) > _MAX_SHOWN_PATHS:
            message.append(f"  and {len(paths) - _MAX_SHOWN_PATHS:,} more")
        message.append(
            "The rest is done. Move what is in the way and run it again, or use another folder."
        )
        raise BlockedError("\n".join(message), report, paths)


def _is_shard(line: ManifestLine) -> bool:
    return "count" in line and line["path"].endswith(formats.TFRECORD)


def _other_damage(losses: Iterable[Loss], known: Iterable[Loss]) -> list[Loss]:
    """Return the damage to those summaries that none of `known` names."""
    named = {(loss.run, loss.tag, loss.step) for loss in known}
    return [loss for loss in losses if (loss.run, loss.tag, loss.step) not in named]
