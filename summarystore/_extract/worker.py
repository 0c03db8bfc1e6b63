"""Shares the files of items out among workers, which read them from the log and write them.

`Workers` runs in the process that extracts. It groups planned files into tasks, and keeps only so
many under way. `run_task` runs on the executor, which may be threads or a cluster. A task needs
nothing but its arguments, and running it twice does no harm, as happens when a cluster loses a
worker.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from summarystore import _kinds
from summarystore._errors import CorruptDataError, SummaryStoreError, warn
from summarystore._extract import formats, names
from summarystore._extract.destination import Content, Destination, StoredFile
from summarystore._extract.manifest import ManifestLine
from summarystore._extract.planned import ItemFile, ShardFile, loss_of
from summarystore._format import codecs
from summarystore._kinds import ExportError, registry
from summarystore._read.files import expecting
from summarystore._read.losses import Loss
from summarystore._read.summary import Summary, body_of
from summarystore._storage import Buffer, Location, WithCredentials
from summarystore._threads import Pool, usable_cores

_MAX_DEFAULT_JOBS = 16  # Each thread holds a few chunks, so this also bounds memory.
_MIN_BUCKET_JOBS = 8  # With a bucket, threads mostly wait.
_EXECUTOR_JOBS = 256  # An executor does not say how many workers it has.
# A task is large enough to pay for a trip to a cluster, and small enough to share out and to redo.
_TASK_ITEMS, _TASK_BYTES = 64, 16 << 20
# From a bucket to a disk, requests are the cost. So there a task takes all that a segment holds.
_SEGMENT_TASK_ITEMS, _SEGMENT_TASK_BYTES = 8192, 48 << 20
_MAX_PENDING_ITEMS = 50_000  # Each takes a few KiB on its way to a cluster.
_MAX_UPLOADING_BYTES = 64 << 20  # An upload holds its file in memory, or large parts of it.


@dataclasses.dataclass(kw_only=True)
class TaskResult:
    """What became of some planned files.

    Attributes:
        files: Each file's line, and what was stored; None if something else is at its path.
            A file is left out if damage or its kind's export kept it from being made.
        losses: The damage that reading ran into.
        log_bytes: About how much of the log all this stands for.
    """

    files: list[tuple[ManifestLine, StoredFile | None]] = dataclasses.field(default_factory=list)
    losses: set[Loss] = dataclasses.field(default_factory=set)
    log_bytes: float = 0


@dataclasses.dataclass(kw_only=True)
class _Task:
    """Files that go to one worker together."""

    files: list[ItemFile | ShardFile] = dataclasses.field(default_factory=list)
    items: int = 0
    log_bytes: float = 0
    largest_bytes: float = 0


class Workers:
    """Runs tasks on an executor, and hands their results back to the calling thread.

    Args:
        root: DEST.
        jobs, executor: As for `extract`. Without an executor, it has threads until `close`.
        downloads: Whether SOURCE is a bucket.
        reads_gaps: Whether to fetch what lies between two records, if that saves a request.
    """

    def __init__(
        self,
        root: Location,
        *,
        jobs: int | None,
        executor: concurrent.futures.Executor | None,
        downloads: bool,
        reads_gaps: bool,
    ) -> None:
        self.root, self._reads_gaps = root, reads_gaps
        uploads, self._is_own_executor = root.local_path is None, executor is None
        if executor is None:
            least = _MIN_BUCKET_JOBS if downloads or uploads else 1
            jobs = jobs or max(min(usable_cores(), _MAX_DEFAULT_JOBS), least)
            executor = Pool(jobs, "summarystore-extract")
        self._executor, self._max_tasks = executor, 2 * (jobs or _EXECUTOR_JOBS)
        self._uploads_from_here = uploads and self._is_own_executor
        self._by_segment = downloads and not uploads
        self._pending: dict[concurrent.futures.Future[TaskResult], _Task] = {}

    def close(self) -> None:
        if self._is_own_executor:
            self._executor.shutdown()

    def write(self, files: Iterable[ItemFile | ShardFile]) -> Iterator[TaskResult]:
        """Have the files written, and yield the results as they come in."""
        for task in self._tasks(files):
            while self._are_busy():
                yield from self._finished()
            work = functools.partial(run_task, self.root, task.files, self._reads_gaps)
            self._pending[self._executor.submit(WithCredentials(work))] = task
        while self._pending:
            yield from self._finished()

    def abandon(self) -> Iterator[TaskResult]:
        """Cancel the tasks that have not begun, and yield the results of the rest that succeed."""
        for future in self._pending:
            future.cancel()
        while self._pending:
            future, _ = self._pending.popitem()
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                yield future.result()

    def _tasks(self, files: Iterable[ItemFile | ShardFile]) -> Iterator[_Task]:
        max_items = _SEGMENT_TASK_ITEMS if self._by_segment else _TASK_ITEMS
        max_bytes = _SEGMENT_TASK_BYTES if self._by_segment else _TASK_BYTES
        # The segments of several hosts take turns in the log, so each has a task that is filling.
        filling: dict[str, _Task] = {}
        waiting_items = 0
        for file in files:
            segment = _segment_of(file) if self._by_segment else ""
            task = filling.pop(segment, None) or _Task()
            filling[segment] = task  # It goes last, so the first is the least recently used.
            task.files.append(file)
            task.items += len(file.items)
            task.log_bytes += file.log_bytes
            if self._uploads_from_here:
                task.largest_bytes = max(task.largest_bytes, _expected_bytes(file))
            waiting_items += len(file.items)
            if task.items < max_items and task.log_bytes < max_bytes:
                if waiting_items <= 2 * max_items:
                    continue
                segment = next(iter(filling))
            waiting_items -= filling[segment].items
            yield filling.pop(segment)
        yield from filling.values()

    def _are_busy(self) -> bool:
        tasks = self._pending.values()
        uploading_bytes = sum(task.largest_bytes for task in tasks)
        return (
            len(tasks) >= self._max_tasks
            or sum(task.items for task in tasks) >= _MAX_PENDING_ITEMS
            or uploading_bytes >= _MAX_UPLOADING_BYTES
        )

    def _finished(self) -> Iterator[TaskResult]:
        done, _ = concurrent.futures.wait(self._pending, return_when="FIRST_COMPLETED")
        for future in done:
            del self._pending[future]
            try:
                yield future.result()
            except (concurrent.futures.BrokenExecutor, concurrent.futures.CancelledError) as error:
                raise SummaryStoreError(
                    f"The workers stopped ({error!r}). What was written is kept: run it again to "
                    "go on."
                ) from error


def _expected_bytes(file: ItemFile | ShardFile) -> float:
    """Return about how large the file will be, which is far more than a compressed log shows."""
    try:
        return sum(formats.example_bytes(summary, item) for summary, item in file.items)
    except SummaryStoreError:  # The task that writes the file reports this.
        return file.log_bytes


def _segment_of(file: ItemFile | ShardFile) -> str:
    return next((segment.name for segment, _, _ in file.spans()), "")


def run_task(root: Location, files: Sequence[ItemFile | ShardFile], reads_gaps: bool) -> TaskResult:
    """Write these files below `root`. Damage is no error: it is noted in the result."""
    writer = _TaskWriter(Destination(root))
    spans = (span for file in files for span in file.spans())
    with expecting(spans, gaps=reads_gaps):  # Records that lie together are fetched together.
        for file in files:
            if isinstance(file, ItemFile):
                writer.write_item(file)
            else:
                writer.write_shard(file)
            writer.result.log_bytes += file.log_bytes
    return writer.result


class _TaskWriter:
    """Writes the files of one task, and gathers its result."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._ids = functools.lru_cache(maxsize=1)(self._read_ids)
        self.result = TaskResult()

    def write_item(self, file: ItemFile) -> None:
        summary, line = file.summary, file.line.copy()
        try:
            if (content := _content(file)) is None:
                return
            self._put(file, line, content)
        except CorruptDataError as error:
            # Of a float image's two files, only the last, which is the exact one, leaves pieces.
            is_whole_array = not summary.batch and not file.array
            if is_whole_array and file.extension not in body_of(summary).files(0)[:-1]:
                self._write_pieces(summary, line)
            self._note_damage(error, summary, file.item)
        except ExportError as error:
            warn(str(error))  # The item's .npy is planned as a file of its own.
        else:
            if _kinds.IDS in body_of(summary).members and (ids := self._ids(summary)):
                line["item_id"] = ids[file.item]

    def write_shard(self, file: ShardFile) -> None:
        line = file.line.copy()

        def examples() -> Iterator[Buffer]:
            line["count"] = 0
            for summary, item in file.items:
                try:
                    example = formats.example(summary, item)
                except CorruptDataError as error:
                    line["incomplete"] = True
                    self._note_damage(error, summary, item)
                else:
                    line["count"] += 1
                    yield from example

        self._put(file, line, examples)

    def _put(self, file: ItemFile | ShardFile, line: ManifestLine, content: Content) -> None:
        stored = self._destination.put(
            line["path"], content, occupied=file.occupied, replaces=file.replaces
        )
        self.result.files.append((line, stored))

    def _read_ids(self, summary: Summary) -> list[int]:
        try:
            return summary.arrays[_kinds.IDS].reshape(-1).tolist()
        except CorruptDataError as error:
            self._note_damage(error, summary, 0)
            return []

    def _write_pieces(self, summary: Summary, whole: ManifestLine) -> None:
        """Save what is left of a damaged array, as files that cannot be taken for all of it."""
        for start, piece in body_of(summary).intact_pieces():
            line = whole.copy()
            line["path"], line["shape"] = names.piece_path(whole["path"], start), piece.shape
            line["partial"] = {"of": whole["path"], "start": start, "shape": whole["shape"]}
            content = functools.partial(codecs.stream_npy, piece.shape, piece.dtype, [piece])
            self.result.files.append((line, self._destination.put(line["path"], content)))

    def _note_damage(self, error: CorruptDataError, summary: Summary, item: int) -> None:
        self.result.losses.add(loss_of(error, summary))
        # The error names the first damaged chunk, but saving the pieces may have met more.
        for file in {file for file, _, _ in body_of(summary).spans(item)}:
            for loss in tuple(file.noticed):  # Other threads may add to it meanwhile.
                if (loss.tag, loss.step) == (summary.tag, summary.step):
                    self.result.losses.add(loss)


def _content(file: ItemFile) -> Content | None:
    """Return the file's content, or None if the data shows that the file is not needed."""
    summary, item, extension = file.summary, file.item, file.extension
    body, kind = body_of(summary), summary.kind
    if file.array:
        array = np.asarray(summary.arrays.read(file.array, item if summary.batch else ...))
        if extension not in registry.array_extensions(kind, file.array, array.dtype, array):
            return None
        return lambda: [registry.export_array(extension, array)]
    if extension == formats.SAFETENSORS and extension not in body.files(item):
        return functools.partial(formats.safetensors, summary, item)
    return functools.partial(body.stream, item, extension)
