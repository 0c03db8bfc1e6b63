"""The runs under TensorBoard's log directories, by the names that TensorBoard gives them."""

import collections
import dataclasses
import hashlib
import os
import re
import threading
import time
import uuid

import summarystore as ss
from summarystore_tensorboard.cache import Cache
from summarystore_tensorboard.web import Query, Refusal

_ARRAY_CACHE_BYTES = 64 * 2**20
_INDEX_CACHE_BYTES = 128 * 2**20
_MIN_REFRESH_SECS = 0.5
_MAX_PROBLEMS = 5
_URL = re.compile(r"[a-zA-Z][0-9a-zA-Z.+]*://")


@dataclasses.dataclass(frozen=True)
class Logdir:
    path: str
    label: str | None = None


def parse_logdirs(logdir: str, logdir_spec: str) -> list[Logdir]:
    """Reads `--logdir`, or else `--logdir_spec` by TensorBoard's rules."""
    if logdir:
        return [Logdir(_absolute(logdir))]
    logdirs = []
    for part in filter(None, logdir_spec.split(",")):
        label, colon, path = part.partition(":")
        if colon and not (_URL.match(part) or part[0] == "/" or os.path.splitdrive(part)[0]):
            logdirs.append(Logdir(_absolute(path), label))
        else:
            logdirs.append(Logdir(_absolute(part)))
    return logdirs


def _absolute(path: str) -> str:
    return path if _URL.match(path) else os.path.abspath(os.path.expanduser(path))


@dataclasses.dataclass(frozen=True)
class Tag:
    """A tag of one run. It equals an earlier `Tag` only if nothing was written to it since."""

    name: str
    kinds: tuple[str, ...]
    """The kind written last comes last."""
    count: int
    first_step: int
    last_step: int
    repeated: int
    nonfinite: int
    size_bytes: int


@dataclasses.dataclass(frozen=True)
class Run:
    """A run as of one refresh."""

    label: str
    name: str
    """What `reader` calls it."""
    logdir: str
    reader: ss.Reader
    version: str
    losses: list[ss.Loss]
    indexes: Cache
    """For what says where things are. It is apart so that a few large arrays cannot empty it."""
    arrays: Cache

    def tags(self) -> dict[str, Tag]:
        return self.indexes.get(
            (self.label, "tags"), self._list_tags, lambda tags: 500 * len(tags), self.version
        )

    def tag(self, name: str) -> Tag:
        tag = self.tags().get(name)
        if tag is None:
            raise Refusal(404, f"Run {self.label!r} has no tag {name!r}.")
        return tag

    def _list_tags(self) -> dict[str, Tag]:
        tags: dict[str, Tag] = {}
        for info in sorted(self.reader.describe(self.name), key=lambda info: info.last_step):
            seen = tags.get(info.tag) or Tag(info.tag, (), 0, info.first_step, 0, 0, 0, 0)
            tags[info.tag] = Tag(
                info.tag,
                kinds=(*seen.kinds, info.kind),
                count=seen.count + info.count,
                first_step=min(seen.first_step, info.first_step),
                last_step=info.last_step,
                repeated=seen.repeated + info.repeated,
                nonfinite=seen.nonfinite + info.nonfinite,
                size_bytes=seen.size_bytes + info.size_bytes,
            )
        return tags


@dataclasses.dataclass(frozen=True)
class Found:
    """A summary, and which of the writes of its tag and step it is."""

    run: Run
    summary: ss.Summary
    attempt: int
    attempts: int

    @property
    def id(self) -> str:
        """Stays the same for as long as the summary's data does."""
        s = self.summary
        facts = (self.run.label, s.tag, s.step, self.attempt, s.wall_time, s.source, s.complete)
        return hashlib.blake2b(ascii(facts).encode(), digest_size=8).hexdigest()


class Library:
    """Opens the logs on first use, and looks for new data only when asked to."""

    def __init__(self, logdirs: list[Logdir]) -> None:
        self.logdirs = logdirs
        self.problems: list[str] = []
        """Why a log directory could not be read at the last refresh."""
        self._caches = Cache(_INDEX_CACHE_BYTES), Cache(_ARRAY_CACHE_BYTES)
        self._readers: dict[Logdir, ss.Reader] = {}
        self._versions: dict[Logdir, str] = {}
        self._runs: dict[str, Run] | None = None
        self._fresh_until = 0.0
        self._refreshing = threading.Lock()

    def runs(self) -> dict[str, Run]:
        if self._runs is None:
            self.refresh()
        return self._runs or {}

    def has_data(self) -> bool:
        """Whether a run has been seen so far. It never reads."""
        return bool(self._runs)

    def run(self, label: str) -> Run:
        run = self.runs().get(label)
        if run is None:
            raise Refusal(404, f"There is no run {label!r} in the log directory.")
        return run

    def find(self, query: Query, prefix: str = "") -> Found:
        """The summary that `run`, `tag`, `step` and `attempt` name; by default the last attempt."""
        run = self.run(query.text(f"{prefix}run"))
        tag = run.tag(query.text(f"{prefix}tag")).name
        step = query.integer(f"{prefix}step")
        attempts = run.reader.summaries(run.name, tag, step)
        count = len(attempts)
        if not count:
            raise Refusal(404, f"Run {run.label!r} has no {tag!r} at step {step}.")
        attempt = query.integer(f"{prefix}attempt", range(count), default=count - 1)
        return Found(run, attempts[attempt], attempt, count)

    def refresh(self) -> None:
        """Looks for new data, unless that was done a moment ago or is being done now."""
        if not self._refreshing.acquire(blocking=self._runs is None):
            return
        try:
            started = time.monotonic()
            if started < self._fresh_until:
                return
            self._reload()
            ended = time.monotonic()
            # A slow bucket is then being listed for at most a fifth of the time.
            self._fresh_until = ended + min(60, max(_MIN_REFRESH_SECS, 4 * (ended - started)))
        finally:
            self._refreshing.release()

    def _reload(self) -> None:
        runs: dict[str, Run] = {}
        problems = []
        for logdir in self.logdirs:
            try:
                self._read(logdir)
            except (ss.SummaryStoreError, OSError) as error:
                problems.append(str(error))
            reader = self._readers.get(logdir)
            if reader is None:
                continue
            version, losses = self._versions[logdir], collections.defaultdict(list)
            for loss in reader.losses:
                losses[loss.run].append(loss)
            readable = reader.runs()
            for name in readable:
                label = f"{logdir.label}/{name}" if logdir.label else name
                if label in runs:
                    label = f"{logdir.path}/{name}"
                # Damage that a read comes upon changes the answers too.
                stamp = f"{version}-{len(losses[name])}"
                runs[label] = Run(
                    label, name, logdir.path, reader, stamp, losses[name], *self._caches
                )
            stray = (loss for name in losses.keys() - readable for loss in losses[name])
            problems += sorted(f"{loss.file}: {loss.reason}" for loss in stray)[:_MAX_PROBLEMS]
        self._runs, self.problems = runs, problems

    def _read(self, logdir: Logdir) -> None:
        if logdir not in self._readers:
            self._readers[logdir] = ss.Reader(logdir.path, live=True)
        elif not self._readers[logdir].refresh():
            return
        self._versions[logdir] = uuid.uuid4().hex[:12]
