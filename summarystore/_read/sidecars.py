"""The files that tools keep beside event files: what they are, and how to copy them."""

import dataclasses
import hashlib
import os
import posixpath
import re
import zlib
from collections.abc import Collection, Iterable, Iterator

from summarystore._errors import CorruptDataError, SummaryStoreError, warn
from summarystore._format.gzipped import Readable
from summarystore._storage import Entry, Location
from summarystore._storage.archives import Member

PROJECTOR, PROFILER, DEBUGGER, OPEN3D, ARCHIVE = (
    "projector",
    "profiler",
    "debugger",
    "Open3D",
    "archive",
)

_CONTENTS = {
    PROJECTOR: "the projector's embeddings",
    PROFILER: "the profiler's traces",
    DEBUGGER: "the debugger's dump (tfdbg)",
    OPEN3D: "Open3D's geometry",
}
_PLUGIN_FOLDERS = {"profile": PROFILER, "Open3D": OPEN3D}
_PLUGIN_FOLDER = re.compile(r"(?:(.*?)/)??plugins/([^/]+)/", re.DOTALL)
_BLOCK_BYTES = 8 << 20
_NAMES_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class SidecarFile:
    """A file as it was when listed. `name` is relative to the reader's path."""

    name: str
    location: Readable
    size_bytes: int
    version: str
    problem: str | None = None
    """Why it cannot be read."""
    crc32: int | None = None

    @classmethod
    def of(cls, entry: Entry | Member) -> "SidecarFile":
        checks = (entry.problem, entry.crc32) if isinstance(entry, Member) else ()
        return cls(entry.relative, entry.location, entry.size_bytes, entry.version, *checks)

    def blocks(self) -> Iterator[bytes]:
        """The whole file. Raises `CorruptDataError` if its archive is damaged there."""
        if self.problem:
            raise CorruptDataError(self.problem)
        crc32 = 0
        for offset in range(0, self.size_bytes, _BLOCK_BYTES):
            size = min(_BLOCK_BYTES, self.size_bytes - offset)
            if len(block := self.location.read(offset, size)) < size:
                raise CorruptDataError("the file is shorter than it was when listed")
            crc32 = zlib.crc32(block, crc32) if self.crc32 is not None else 0
            yield block
        if crc32 != (self.crc32 or 0):
            raise CorruptDataError("the file fails the archive's checksum")

    def read(self) -> bytes:
        return b"".join(self.blocks())


@dataclasses.dataclass(frozen=True)
class Sidecar:
    """The files of one tool in one run. `what` is one of this module's names, or a plugin's."""

    run: str
    what: str
    files: tuple[SidecarFile, ...]
    bounds: "Bounds"
    note: str = ""
    is_read: bool = False
    """Whether summaries give all that the files hold, so that a copy would add nothing."""

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    @property
    def can_copy(self) -> bool:
        return self.what != ARCHIVE

    def __str__(self) -> str:
        names = [file.name for file in self.files]
        if self.what == ARCHIVE:
            more = f" and {len(names) - _NAMES_SHOWN:,} more" if names[_NAMES_SHOWN:] else ""
            return (
                f"{', '.join(names[:_NAMES_SHOWN])}{more}: an archive within SOURCE is not opened; "
                "pass it as SOURCE to read the logs in it"
            )
        where = names[0] if self.what == PROJECTOR else posixpath.commonpath(names) or "."
        contents = _CONTENTS.get(self.what, f"files of the plugin {self.what}")
        count = f"{len(names):,} file{'s' * (len(names) != 1)}"
        size = f"{self.size_bytes:,} byte{'s' * (self.size_bytes != 1)}"
        note = self.note and f"; {self.note}"
        return f"{where}: {contents}, {count}, {size}{note}"


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The local folders that links may not lead out of. An archive or a bucket has none."""

    folders: tuple[str, ...] = ()

    @classmethod
    def of(cls, root: Location | None, run: str) -> "Bounds":
        """A run that is itself a link is part of SOURCE, wherever it lies."""
        if root is None or root.local_path is None:
            return cls()
        paths = root.local_path, os.path.join(root.local_path, run)
        return cls(tuple(os.path.join(os.path.realpath(path), "") for path in paths))

    def hold(self, file: SidecarFile) -> bool:
        path = file.location.local_path
        return not (self.folders and path) or os.path.realpath(path).startswith(self.folders)


def tool_of(name: str, runs: Collection[str]) -> tuple[str, str] | None:
    """The run and tool of a file that its path alone gives away."""
    folder, _, base = name.rpartition("/")
    if base.startswith("tfdbg_events."):
        return folder or ".", DEBUGGER
    if "plugins/" in name and (found := _PLUGIN_FOLDER.match(name)):
        run, plugin = found[1] or ".", found[2]
        # Source code has folders of this name too.
        if plugin in _PLUGIN_FOLDERS or run in runs:
            return run, _PLUGIN_FOLDERS.get(plugin, plugin)
    return None


def run_above(name: str, runs: Collection[str]) -> str:
    """The nearest run that holds this file; the root, if none does."""
    while (name := posixpath.dirname(name)) and name not in runs:
        pass
    return name or "."


def copy_sidecars(sidecars: Iterable[Sidecar], dest: Location) -> int:
    """Copies the files to the same paths below `dest`, and returns how many are there now.

    Warns of a file that is damaged, or that is a link to a place outside SOURCE, and leaves it out.

    Raises:
        SummaryStoreError: A file with other bytes is in the way.
    """
    files = {f: s.bounds for s in sidecars if s.can_copy for f in s.files}
    count = 0
    for file, bounds in files.items():
        try:
            if not bounds.hold(file):
                raise CorruptDataError("it is a link that leads outside SOURCE")
            _copy(file, dest / file.name)
            count += 1
        except CorruptDataError as error:
            warn(f"{file.name} was not copied: {error}.")
    return count


def _copy(file: SidecarFile, target: Location) -> None:
    if (there := target.stat()) is None:
        target.write(file.blocks(), overwrite=False)
    elif there.is_folder or _digest(SidecarFile.of(there)) != _digest(file):
        raise SummaryStoreError(
            f"{target} is there already, and differs from {file.name} of the source. Remove it, or "
            "name another folder."
        )


def _digest(file: SidecarFile) -> bytes:
    digest = hashlib.sha256()
    for block in file.blocks():
        digest.update(block)
    return digest.digest()
