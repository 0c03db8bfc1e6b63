"""The logs under TensorBoard's log directories, as every route sees them.

The `Library` holds a live `ss.Reader` for each directory. It turns a request's `run`, `tag` and
`step` into a `RunSnapshot`, a `TagState` and a `Located` summary, or refuses with status 404.

What is slow to compute is cached under a key and a *stamp*. The key says what it is, and the stamp
is whatever it was computed from: when the stamp differs, the value is made again and replaces the
old one. So a live run keeps one copy of each value, however often it grows.
"""

import collections
import dataclasses
import functools
import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

import summarystore as ss
from summarystore_tensorboard.web import Query, RequestError

T = TypeVar("T")

STATISTICS = "statistics"
"""The kind of a write that kept only statistics, and no array."""

NAN, INF, REPEATED, DAMAGED = 1, 2, 4, 8
"""The flags that mark a write on screen. static/lib/format.js has the same numbers."""

_DATA_CACHE_BYTES = 64 * 2**20
_INDEX_CACHE_BYTES = 128 * 2**20
_OBJECT_BYTES = 250
_MIN_REFRESH_SECS = 0.5
_MAX_REFRESH_SECS = 60
_MAX_PROBLEMS = 5
_URL = re.compile(r"[a-zA-Z][0-9a-zA-Z.+]*://")


class Library:
    """Opens the logs on first use, and looks for new data only when `refresh` is called.

    Args:
        logdir: TensorBoard's `--logdir`.
        logdir_spec: Its `--logdir_spec`, which counts only if `logdir` is empty.

    Attributes:
        problems: Why a directory or file could not be read at the last refresh.
    """

    def __init__(self, logdir: str, logdir_spec: str = "") -> None:
        self.logdirs = (
            [Logdir(path=_absolute(logdir))]
            if logdir
            else [_parse_logdir(part) for part in logdir_spec.split(",") if part]
        )
        self.problems: list[str] = []
        self._index_cache = ByteCache(_INDEX_CACHE_BYTES)
        self._data_cache = ByteCache(_DATA_CACHE_BYTES)
        self._readers: dict[Logdir, ss.Reader] = {}
        self._runs: dict[str, RunSnapshot] | None = None
        self._fresh_until = 0.0
        self._refreshing = threading.Lock()

    def has_data(self) -> bool:
        """Say whether a run has been seen so far. This never reads."""
        return bool(self._runs)

    def runs(self) -> dict[str, "RunSnapshot"]:
        """Return the runs by label, which is the name that TensorBoard gives them."""
        if self._runs is None:
            self.refresh()
        return self._runs or {}

    def run(self, label: str) -> "RunSnapshot":
        run = self.runs().get(label)
        if run is None:
            raise RequestError(404, f"There is no run {label!r} in the log directory.")
        return run

    def find(self, query: Query, prefix: str = "") -> "Located":
        """Return the summary that the parameters `run`, `tag`, `step`, `layer` and `attempt` name.

        `attempt` counts among all the writes of the step. Without it, `write` counts among those
        that `layer` and `current` leave, and is by default the last. `prefix` stands before each
        parameter.
        """
        run = self.run(query.text(f"{prefix}run"))
        tag, step = run.tag(query.text(f"{prefix}tag")), query.integer(f"{prefix}step")
        layer, current = query.layer(f"{prefix}layer"), f"{prefix}current" in query
        writes, attempts = run.writes(tag, step, layer, current=current)
        attempt = query.optional_integer(f"{prefix}attempt", range(len(writes)))
        if attempt is None:
            write = query.optional_integer(f"{prefix}write", range(2**31))
            if write is not None and write >= len(attempts):
                raise RequestError(404, f"{tag.name!r} has no write {write + 1} at step {step}.")
            attempt = attempts[-1 if write is None else write]
        return Located(run=run, summary=writes[attempt], attempt=attempt, attempts=len(writes))

    def refresh(self) -> None:
        """Look for new data, unless that was done a moment ago or another thread is doing it."""
        if not self._refreshing.acquire(blocking=self._runs is None):
            return
        try:
            started = time.monotonic()
            if started < self._fresh_until:
                return
            runs: dict[str, RunSnapshot] = {}
            problems = [problem for logdir in self.logdirs for problem in self._read(logdir, runs)]
            self._runs, self.problems = runs, problems
            ended = time.monotonic()
            # With this pause, a slow bucket is being listed for at most a fifth of the time.
            pause = max(_MIN_REFRESH_SECS, 4 * (ended - started))
            self._fresh_until = ended + min(_MAX_REFRESH_SECS, pause)
        finally:
            self._refreshing.release()

    def _read(self, logdir: "Logdir", runs: dict[str, "RunSnapshot"]) -> list[str]:
        """Add a directory's runs to `runs`, and return what went wrong in reading it."""
        problems = []
        try:
            if logdir in self._readers:
                self._readers[logdir].refresh()
            else:
                self._readers[logdir] = ss.Reader(logdir.path, live=True)
        except (ss.SummaryStoreError, OSError) as error:
            problems.append(str(error))
        reader = self._readers.get(logdir)
        if reader is None:
            return problems
        damage = collections.defaultdict(list)
        for loss in reader.losses:
            damage[loss.run].append(loss)
        for name in reader.runs():
            label = f"{logdir.label}/{name}" if logdir.label else name
            if label in runs:
                label = f"{logdir.path}/{name}"
            status = reader.status(name)
            runs[label] = RunSnapshot(
                label=label,
                name=name,
                logdir=logdir.path,
                reader=reader,
                status=status,
                losses=damage.pop(name, []),
                stalled=_stalled(status, (self._runs or {}).get(label)),
                index_cache=self._index_cache,
                data_cache=self._data_cache,
            )
        # The damage that is left lies in folders of which nothing at all could be read.
        unreadable = (f"{loss.file}: {loss.reason}" for each in damage.values() for loss in each)
        return problems + sorted(unreadable)[:_MAX_PROBLEMS]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Logdir:
    """A log directory, with the name that `--logdir_spec` gave it."""

    path: str
    label: str | None = None


def _parse_logdir(part: str) -> Logdir:
    """Read `path` or `label:path`, by TensorBoard's rules."""
    label, colon, path = part.partition(":")
    if colon and not (_URL.match(part) or part[0] == "/" or os.path.splitdrive(part)[0]):
        return Logdir(path=_absolute(path), label=label)
    return Logdir(path=_absolute(part))


def _absolute(path: str) -> str:
    return path if _URL.match(path) else os.path.abspath(os.path.expanduser(path))


def _stalled(status: ss.RunStatus, before: "RunSnapshot | None") -> tuple[ss.Loss, ...]:
    """Return the unfinished ends that nobody is writing to, such as that of a killed job.

    In a run that grows, those are the ends that stayed as they were since the last refresh.
    """
    if status.end != "writing" or before is None:
        return status.held_back
    has_grown = status.size_bytes != before.status.size_bytes
    known = set(before.status.held_back if has_grown else before.stalled)
    return tuple(loss for loss in status.held_back if loss in known)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSnapshot:
    """A run as of one refresh.

    Attributes:
        label: What TensorBoard and the page call it.
        name: What `reader` calls it.
        stalled: What is held back at an end that is not being written to.
        index_cache: The cache behind `remember`.
        data_cache: The cache for decoded data, whose keys hold a `Located.id`. It is apart so that
            a few large arrays cannot push out the rest, which takes far longer to make again.
    """

    label: str
    name: str
    logdir: str
    reader: ss.Reader
    status: ss.RunStatus
    losses: list[ss.Loss]
    stalled: tuple[ss.Loss, ...]
    index_cache: "ByteCache"
    data_cache: "ByteCache"

    @functools.cached_property
    def version(self) -> str:
        """A digest that changes with the run's data, and with damage that a read has met."""
        status = self.status
        return _digest(status.size_bytes, status.jobs, status.last_write, len(self.losses))

    def remember(self, key: Hashable, make: Callable[[], T], stamp: Hashable = None) -> T:
        """Return `make()`, cached until `stamp` changes, or by default until the run does."""
        stamp = self.version if stamp is None else stamp
        return self.index_cache.get((self.label, key), make, stamp)

    def wants_current(self, query: Query) -> bool:
        # Where nothing was abandoned, requests with and without `current` share what is cached.
        return "current" in query and bool(self.status.abandoned)

    def damaged_steps(self, tag: str | None = None) -> np.ndarray:
        damage = (loss for loss in self.losses if tag in (None, loss.tag))
        return np.array([loss.step for loss in damage if loss.step is not None], np.int64)

    def tags(self) -> dict[str, "TagState"]:
        return self.remember("tags", self._list_tags)

    def tag(self, name: str) -> "TagState":
        tag = self.tags().get(name)
        if tag is None:
            raise RequestError(404, f"Run {self.label!r} has no tag {name!r}.")
        return tag

    def writes(
        self,
        tag: "TagState",
        step: int,
        layer: tuple[int, ...] | None = None,
        *,
        current: bool = False,
    ) -> tuple[Sequence[ss.Summary], Sequence[int]]:
        """Return the writes of a tag and step, and the numbers of those that the filters leave.

        Rows of statistics are given only where the filters leave no array.
        """
        for kind in (None, STATISTICS) if STATISTICS in tag.kinds else (None,):
            select = functools.partial(self.reader.summaries, self.name, tag.name, step, kind=kind)
            # In this order, a live run's growth cannot put a chosen write beyond all the writes.
            chosen, writes = select(at=layer, current=current), select()
            if len(chosen) == len(writes) > 0:
                return writes, range(len(writes))
            if chosen:
                return writes, self._attempts(chosen, writes)
        place = f"step {step}, layer {layer_text(layer)}" if layer else f"step {step}"
        raise RequestError(404, f"Run {self.label!r} has no {tag.name!r} at {place}.")

    def writes_beside(
        self,
        summary: ss.Summary,
        *,
        at: tuple[int, ...] | None = None,
        current: bool = False,
        job: str | None = None,
    ) -> Sequence[ss.Summary]:
        """Return the writes of a summary's tag and step. Rows of statistics are counted apart."""
        kind = STATISTICS if summary.kind == STATISTICS else None
        return self.reader.summaries(
            self.name, summary.tag, summary.step, kind=kind, at=at, current=current, job=job
        )

    def locate(self, summary: ss.Summary) -> "Located":
        """Find which of the writes of its tag and step a summary is."""
        writes = self.writes_beside(summary)
        (attempt,) = self._attempts([summary], writes)
        return Located(run=self, summary=summary, attempt=attempt, attempts=len(writes))

    def _attempts(self, chosen: Sequence[ss.Summary], writes: Sequence[ss.Summary]) -> list[int]:
        def number() -> dict[int, int]:
            return {hash(summary): attempt for attempt, summary in enumerate(writes)}

        # An evaluation can write thousands of batches at one step, so their numbers are cached.
        key = ("attempts", chosen[0].tag, chosen[0].step, chosen[0].kind == STATISTICS)
        attempts = (
            self.remember(key, number, (self.version, len(writes))) if len(writes) > 1 else {}
        )
        return [attempts.get(hash(summary), 0) for summary in chosen]

    def stored_steps(self, tag: "TagState", *, current: bool) -> np.ndarray:
        """Return the steps at which a tag has more than statistics."""
        if STATISTICS not in tag.kinds:
            return self.reader.steps(tag.name, self.name, current=current)
        summaries = self.reader.summaries(self.name, tag.name, current=current)
        return np.unique(np.fromiter((summary.step for summary in summaries), np.int64))

    def _list_tags(self) -> dict[str, "TagState"]:
        by_tag = collections.defaultdict(list)
        for info in sorted(self.reader.describe(self.name), key=lambda info: info.last_step):
            by_tag[info.tag].append(info)
        return {
            name: TagState(
                name=name,
                kinds=tuple(info.kind for info in infos),
                count=sum(info.count for info in infos),
                first_step=min(info.first_step for info in infos),
                last_step=infos[-1].last_step,
                repeated=sum(info.repeated for info in infos),
                nonfinite=sum(info.nonfinite for info in infos),
                size_bytes=sum(info.size_bytes for info in infos),
                is_layered=any(info.at_ndim for info in infos),
                ignores_inf=any(info.ignores_inf for info in infos),
                first_job=self.status.jobs[:1],
            )
            for name, infos in by_tag.items()
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class TagState:
    """The `ss.TagInfo` of all a tag's kinds, added up.

    It equals an earlier state only if nothing was written to the tag since, so it serves as the
    stamp of whatever is cached about the tag.

    Attributes:
        kinds: The kind that was written last comes last.
        first_job: Tells the run from another that has taken its place on disk.
    """

    name: str
    kinds: tuple[str, ...]
    count: int
    first_step: int
    last_step: int
    repeated: int
    nonfinite: int
    size_bytes: int
    is_layered: bool
    ignores_inf: bool
    first_job: tuple[str, ...]

    @property
    def kind(self) -> str:
        """The kind that was stored last, or "statistics" if nothing else ever was."""
        return next((kind for kind in reversed(self.kinds) if kind != STATISTICS), STATISTICS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Located:
    """A summary with its run. It is number `attempt` of the `attempts` writes of its step."""

    run: RunSnapshot
    summary: ss.Summary
    attempt: int
    attempts: int

    @property
    def id(self) -> str:
        """A digest that stays the same for as long as the summary's data does."""
        s = self.summary
        written = (s.step, s.at, s.kind, s.job, s.wall_time, s.source, s.complete)
        return _digest(self.run.label, s.tag, self.attempt, *written)

    def place(self) -> dict[str, object]:
        """Return the members by which the page asks for this summary again."""
        return {
            "id": self.id,
            "run": self.run.label,
            "kind": self.summary.kind,
            "batch": self.summary.batch,
            "tag": self.summary.tag,
            "step": str(self.summary.step),  # As text, because JavaScript would round an int64.
            "layer": layer_text(self.summary.at) or None,
            "attempt": self.attempt,
            "attempts": self.attempts,
        }

    def is_abandoned(self, item: int | None = None) -> bool:
        """Say whether a restart abandoned the summary, or replaced this item of it."""
        run, summary = self.run, self.summary
        if not run.status.abandoned:
            return False
        if item is None:
            return summary not in run.writes_beside(summary, at=summary.at, current=True)

        def current_positions() -> dict[int, np.ndarray]:
            items = run.reader.items(summary.tag, run.name, steps=summary.step, current=True)
            bounds = items.numbers.searchsorted(np.arange(1, len(items.summaries)))
            positions = np.split(items.positions, bounds)
            return dict(zip(map(hash, items.summaries), positions, strict=False))

        kept = run.remember(("current items", summary.tag, summary.step), current_positions)
        return item not in kept.get(hash(summary), ())

    def name(self, item: int | None) -> str | None:
        """Return an item's name, if it has one."""
        names = self.summary.names
        return names[item] if names and item is not None else None


def layer_text(at: Iterable[int]) -> str:
    """Write an `at` as the page and the parameter `layer` do."""
    return ",".join(map(str, at))


def _digest(*facts: object) -> str:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=8).hexdigest()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Cached:
    value: Any
    stamp: Hashable
    size_bytes: int


class ByteCache:
    """Keeps the most recently used values, within a budget in bytes.

    A page asks for many things at once. Threads that want the same value wait for the first of
    them to make it.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._used_bytes = 0
        self._entries: collections.OrderedDict[Hashable, _Cached] = collections.OrderedDict()
        self._making: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T], stamp: Hashable = None) -> T:
        """Return the value under `key`. It is made anew if it is missing or has another stamp."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None and entry.stamp == stamp:
                self._entries.move_to_end(key)
                return entry.value
            theirs = self._making.get((key, stamp))
            if theirs is None:
                mine = self._making[key, stamp] = Future()
        if theirs is not None:
            return theirs.result()
        try:
            value = make()
            self._keep(key, _Cached(value=value, stamp=stamp, size_bytes=_size_of((key, value))))
            mine.set_result(value)
            return value
        except BaseException as error:
            mine.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._making[key, stamp]

    def _keep(self, key: Hashable, entry: _Cached) -> None:
        if entry.size_bytes > self._budget_bytes:
            return
        with self._lock:
            if key in self._entries:
                self._used_bytes -= self._entries.pop(key).size_bytes
            self._entries[key] = entry
            self._used_bytes += entry.size_bytes
            while self._used_bytes > self._budget_bytes:
                self._used_bytes -= self._entries.popitem(last=False)[1].size_bytes


def _size_of(value: object) -> int:
    """Estimate the memory of a value. A class that holds large arrays says so in `nbytes`."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return _OBJECT_BYTES + sum(map(_size_of, value))
    return _OBJECT_BYTES + (len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0))
