"""Squares a plan with what DEST already holds, so that only the missing work is done.

A file is ours to replace or remove only if the manifest lists it, it still has the content
listed there, and it came from an event file of this log, which can give it again.
"""

import collections
import itertools
import posixpath
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from summarystore import _kinds
from summarystore._extract import tfrecord
from summarystore._extract.destination import Destination, Inventory, Status
from summarystore._extract.manifest import Line, Manifest
from summarystore._extract.report import Report
from summarystore._extract.spill_map import SpillMap
from summarystore._extract.worker import Done
from summarystore._read import Loss, discovery

_REMOVALS_AT_ONCE = 1024


class Needed(NamedTuple):
    """How to write a file that is not there yet as planned. See `Destination.put`."""

    occupied: bool
    replaces: str | None


class Resumption:
    """Decides which planned files are needed, and keeps count of what became of each."""

    def __init__(
        self,
        destination: Destination,
        manifest: Manifest,
        inventory: Inventory,
        planned: SpillMap,
        sources: Container[str],
    ) -> None:
        self._destination, self._manifest, self._inventory = destination, manifest, inventory
        self._planned, self._sources = planned, sources
        self._sharded: set[tuple[str, str]] = set()
        self._totals: collections.Counter[str] = collections.Counter()
        self._kinds: collections.Counter[str] = collections.Counter()
        self._blocked: dict[str, str] = {}

    def need(self, line: Line) -> Needed | None:
        """Notes a planned file, and returns None if it is there already."""
        path = line["path"]
        found = self._inventory.find(path)
        if not self._manifest.resumed:
            return Needed(found is not None, None)
        self._planned.set(path, line["id"])
        if _is_shard(line):
            self._sharded.add((line["run"], line["tag"]))
        if found is None:
            self._clear_the_way(path)
            return Needed(False, None)
        listed = self._manifest.get(path)
        if listed is None:
            return Needed(True, None)
        was_emptied = found.size_bytes == 0 < listed["size_bytes"]
        if listed["id"] != line["id"] or listed.get("incomplete") or was_emptied:
            return Needed(True, listed["sha256"] if listed["source"] in self._sources else None)
        if found.size_bytes != listed["size_bytes"] or found.modified_ns > self._manifest.saved_ns:
            return Needed(True, None)  # A worker will compare it with the log.
        if not line.keys() <= listed.keys():  # An earlier release listed less about it.
            self._manifest.add({**line, **{key: listed[key] for key in ("size_bytes", "sha256")}})
        self._count(listed, "unchanged")
        return None

    def _clear_the_way(self, path: str) -> None:
        """Removes a file of ours whose name a folder has since taken."""
        obstacle = self._destination.obstacle(path)
        if obstacle and (listed := self._manifest.get(obstacle)):
            self._remove([listed])

    def record(self, files: Iterable[Done]) -> None:
        for line, outcome in files:
            if outcome.status is Status.BLOCKED:
                self._note_blocked(line["path"])
                continue
            line.update(size_bytes=outcome.size_bytes, sha256=outcome.sha256)
            self._manifest.add(line)
            self._count(line, "written" if outcome.status is Status.WRITTEN else "unchanged")
            if outcome.status is Status.WRITTEN:
                self._totals["size_bytes"] += outcome.size_bytes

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
            self._manifest.forget(path)  # It is the user's now, and its checksum is wrong.
        self._blocked[path] = reason

    def _count(self, line: Line, total: str) -> None:
        self._totals[total] += 1
        self._totals["partial"] += "partial" in line
        self._kinds[line["kind"]] += 1
        if line["kind"] == _kinds.SCALAR and line["tag"] is None:
            self._totals["scalars"] += line["count"]

    def remove_superseded(self) -> None:
        """Removes earlier files whose content has now been written under another name."""
        if not self._manifest.resumed:
            return
        with SpillMap() as unplanned, SpillMap() as paths_by_id:
            for path in _without(self._manifest.paths(), self._planned.items()):
                unplanned.set(path, "")
            if next(unplanned.items(), None):
                for path, planned_id in self._planned.items():
                    paths_by_id.set(planned_id, path)
            listed = filter(None, (self._manifest.get(path) for path, _ in unplanned.items()))
            superseded = (line for line in listed if self._is_superseded(line, paths_by_id))
            while lines := list(itertools.islice(superseded, _REMOVALS_AT_ONCE)):
                self._remove(lines)
                for folder in {posixpath.dirname(line["path"]) for line in lines}:
                    self._destination.prune(folder)

    def _is_superseded(self, line: Line, paths_by_id: SpillMap) -> bool:
        if "partial" in line:
            return self._is_in_place(line["partial"]["of"])
        if _is_shard(line):  # Left from a longer series; a glob would read its items twice.
            return (line["run"], line["tag"]) in self._sharded
        return self._is_in_place(paths_by_id.get(line["id"]))

    def _is_in_place(self, path: str | None) -> bool:
        if path is None or (listed := self._manifest.get(path)) is None:
            return False
        return listed["id"] == self._planned.get(path)

    def _remove(self, lines: Iterable[Line]) -> None:
        def remove(line: Line) -> bool:
            return self._destination.remove(line["path"], line["sha256"])

        ours = [line for line in lines if line["source"] in self._sources]
        self._totals["removed"] += sum(discovery.each(self._destination.root, remove, ours))
        for line in ours:
            self._manifest.forget(line["path"])

    def report(self, losses: Iterable[Loss]) -> Report:
        totals = self._totals
        return Report(
            written=totals["written"],
            unchanged=totals["unchanged"],
            removed=totals["removed"],
            partial=totals["partial"],
            size_bytes=totals["size_bytes"],
            kinds=dict(sorted(self._kinds.items())),
            scalars=totals["scalars"],
            losses=tuple(losses),
        )

    def blocked(self) -> dict[str, str]:
        """Returns why each file that could not be written was not. Call it after the save."""
        for path in self._blocked:
            listed = self._manifest.get(path)
            is_ours = listed is not None and listed["source"] in self._sources
            if listed and is_ours and listed["sha256"] == self._destination.sha256(path):
                self._blocked[path] = "another extraction wrote it meanwhile; just run it again"
        return self._blocked


def _is_shard(line: Line) -> bool:
    return "count" in line and line["path"].endswith(tfrecord.EXTENSION)


def _without(paths: Iterable[str], pairs: Iterator[tuple[str, str]]) -> Iterator[str]:
    """Yields the paths that are no key of `pairs`. Both are sorted."""
    pair = next(pairs, None)
    for path in paths:
        while pair is not None and pair[0] < path:
            pair = next(pairs, None)
        if pair is None or pair[0] != path:
            yield path
