"""Carries out a plan: takes its files to the workers, and their results to the manifest."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from summarystore._errors import SummaryStoreError
from summarystore._extract.destination import Destination, Inventory, Status
from summarystore._extract.manifest import Manifest
from summarystore._extract.plan import Plan
from summarystore._extract.planned import Aggregate, PlannedFile
from summarystore._extract.report import Report
from summarystore._extract.resume import Resumption
from summarystore._extract.spill_map import SpillMap
from summarystore._extract.tasks import Limits, Tasks
from summarystore._extract.worker import Done, TaskResult
from summarystore._read import LogReader, Loss
from summarystore._storage import Location


class Result(NamedTuple):
    report: Report
    blocked: Mapping[str, str]  # Why each path that holds something else got no file.
    met_damage: bool  # Whether reading found any that the reader did not know of.


def execute(
    plan: Plan,
    reader: LogReader,
    root: Location,
    executor: concurrent.futures.Executor,
    limits: Limits,
    progress: Callable[[int, int], None] | None,
) -> Result:
    known, destination = reader.losses, Destination(root)
    with Manifest(destination) as manifest, SpillMap() as sizes, SpillMap() as planned:
        sources = {index.file.name for index in reader.files()}
        resumption = Resumption(
            destination, manifest, Inventory(destination, sizes), planned, sources
        )
        execution = _Execution(destination, manifest, resumption)
        execution.write(plan, executor, limits, progress)
        met = _news(execution.losses | plan.losses, known)
        met += _news(set(reader.losses) - set(known), [*known, *met])  # Of fields and boxes.
        met.sort(key=lambda loss: (loss.file or "", loss.start or 0, str(loss)))
        return Result(
            resumption.report(plan.relevant(known + met)), resumption.blocked(), bool(met)
        )


def _news(losses: Iterable[Loss], known: Iterable[Loss]) -> list[Loss]:
    """Returns the losses of summaries that no known one names."""
    named = {(loss.run, loss.tag, loss.step) for loss in known}
    return [loss for loss in losses if (loss.run, loss.tag, loss.step) not in named]


class _Execution:
    def __init__(
        self, destination: Destination, manifest: Manifest, resumption: Resumption
    ) -> None:
        self._destination, self._manifest, self._resumption = destination, manifest, resumption
        self._unwritten: set[str] = set()
        self.losses: set[Loss] = set()

    def write(
        self,
        plan: Plan,
        executor: concurrent.futures.Executor,
        limits: Limits,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        """Saves the manifest, whatever happens."""
        total = plan.log_bytes()
        advance = _Progress(total, progress).advance
        tasks = Tasks(executor, self._destination.root, limits, self._take, advance)

        def unwritten() -> set[str]:
            tasks.finish()
            return self._unwritten

        try:
            advance(0)
            self._dispatch(plan.files(unwritten), tasks, advance)
            advance(total)  # For the items that a filter passed over.
            self._resumption.remove_superseded()
        except BaseException:
            tasks.abandon()
            with contextlib.suppress(SummaryStoreError):  # The first failure is the one to report.
                self._manifest.save()
            raise
        self._manifest.save()

    def _dispatch(
        self,
        files: Iterable[PlannedFile | Aggregate],
        tasks: Tasks,
        advance: Callable[[float], None],
    ) -> None:
        for file in files:
            needed = self._resumption.need(file.line)
            if needed is None:
                advance(file.log_bytes)
            elif isinstance(file, Aggregate):
                outcome = self._destination.put(file.line["path"], file.content, **needed._asdict())
                self._take(TaskResult([Done(file.line, outcome)], [], set()))
                advance(file.log_bytes)
            else:
                file.occupied, file.replaces = needed
                tasks.add(file)
        tasks.finish()

    def _take(self, result: TaskResult) -> None:
        self._require_shared_disk(result.files)
        self._resumption.record(result.files)
        self.losses |= result.losses
        blocked = [d.line["path"] for d in result.files if d.outcome.status is Status.BLOCKED]
        self._unwritten.update(result.failed, blocked)
        # Other files can be recognised by their content after a kill, but the content that a CSV
        # file or a shard should have changes as the log grows.
        self._manifest.checkpoint(now=any("count" in done.line for done in result.files))

    def _require_shared_disk(self, files: list[Done]) -> None:
        root = self._destination.root
        path = next((d.line["path"] for d in files if d.outcome.status is Status.WRITTEN), None)
        if path and root.local_path and self._destination.lstat(path) is None:
            raise SummaryStoreError(
                f"A worker wrote {root / path}, but it is not here. Workers on other machines "
                "need a bucket or a shared file system to extract into."
            )


class _Progress:
    def __init__(self, total: int, report: Callable[[int, int], None] | None) -> None:
        self._done, self._total, self._report = 0.0, total, report

    def advance(self, log_bytes: float) -> None:
        self._done += log_bytes
        if self._report:
            self._report(min(round(self._done), self._total), self._total)
