"""Feeds jobs to an executor in batches, with only so many under way."""

import concurrent.futures
import contextlib
from collections.abc import Callable

from summarystore._errors import SummaryStoreError
from summarystore._extract.worker import Job, TaskResult, run_task
from summarystore._storage import Location

# Enough to pay for a trip to a cluster, and little enough to share out and to redo.
_TASK_FILES = 64
_TASK_BYTES = 16 << 20
_MAX_PENDING_ITEMS = 50_000  # Each is a few KiB here, and a shard has thousands.


class Tasks:
    """Passes on each task's result, and then its share of the log, in the calling thread."""

    def __init__(
        self,
        executor: concurrent.futures.Executor,
        root: Location,
        max_pending: int,
        on_result: Callable[[TaskResult], None],
        on_progress: Callable[[float], None],
    ) -> None:
        self._executor, self._root = executor, root
        self._max_pending = max_pending
        self._on_result, self._on_progress = on_result, on_progress
        self._pending: dict[concurrent.futures.Future[TaskResult], tuple[float, int]] = {}
        self._batch: list[Job] = []
        self._batch_bytes = 0.0

    def add(self, job: Job) -> None:
        self._batch.append(job)
        self._batch_bytes += job.log_bytes
        if (
            job.extension is None
            or len(self._batch) >= _TASK_FILES
            or self._batch_bytes >= _TASK_BYTES
        ):
            self._submit()

    def finish(self) -> None:
        self._submit()
        while self._pending:
            self._collect()

    def abandon(self) -> None:
        """Cancels what has not begun, and takes the results of the rest, if they succeed."""
        for future in self._pending:
            future.cancel()
        while self._pending:
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                self._take(next(iter(self._pending)))

    def _submit(self) -> None:
        if not self._batch:
            return
        while self._is_busy():
            self._collect()
        future = self._executor.submit(run_task, self._root, self._batch)
        self._pending[future] = self._batch_bytes, sum(len(job.items) for job in self._batch)
        self._batch, self._batch_bytes = [], 0.0

    def _is_busy(self) -> bool:
        items = sum(count for _, count in self._pending.values())
        return len(self._pending) >= self._max_pending or items >= _MAX_PENDING_ITEMS

    def _collect(self) -> None:
        done, _ = concurrent.futures.wait(self._pending, return_when="FIRST_COMPLETED")
        for future in done:
            self._on_progress(self._take(future))

    def _take(self, future: concurrent.futures.Future[TaskResult]) -> float:
        log_bytes, _ = self._pending.pop(future)
        try:
            result = future.result()
        except (concurrent.futures.BrokenExecutor, concurrent.futures.CancelledError) as error:
            raise SummaryStoreError(
                f"The workers stopped ({error!r}). What was written is kept: run it again to go on."
            ) from error
        self._on_result(result)
        return log_bytes
