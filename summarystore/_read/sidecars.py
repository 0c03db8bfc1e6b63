"""The files that other tools keep beside event files, such as a profiler's traces.

They are not part of the log, so `discovery` only lists them. The commands mention them, and
`extract` and `repair` copy them with `--copy-beside`. A log may come from a stranger, so a link
that leads out of the source is never followed.
"""

import dataclasses
import hashlib
import os
import posixpath
import re
import zlib
from collections.abc import Collection, Iterable, Iterator

from summarystore._errors import CorruptDataError, SummaryStoreError, warn
from summarystore._storage import Entry, Location
from summarystore._storage.archives import Member

Listed = Entry | Member
"""A file in a folder or in an archive, as it was when listed."""

PROJECTOR, ARCHIVE = "projector", "archive"

_CONTENTS = {
    PROJECTOR: "the projector's embeddings",
    "profiler": "the profiler's traces",
    "debugger": "the debugger's dump (tfdbg)",
    "Open3D": "Open3D's geometry",
}
_PLUGIN_FOLDERS = {"profile": "profiler", "Open3D": "Open3D"}
_PLUGIN_FOLDER = re.compile(r"(?:(.*?)/)??plugins/([^/]+)/", re.DOTALL)
_BLOCK_BYTES = 8 << 20
_NAMES_SHOWN = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sidecar:
    """The files of one tool in one run. `what` names the tool or plugin, or is `ARCHIVE`."""

    run: str
    what: str
    files: tuple[Listed, ...]
    folders: tuple[str, ...]
    """The local folders that links may not lead out of."""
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
        names = [file.relative for file in self.files]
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


def stream(file: Listed) -> Iterator[bytes]:
    """Yield the whole file. Raises `CorruptDataError` if its archive is damaged there."""
    problem, expected = (file.problem, file.crc32) if isinstance(file, Member) else (None, None)
    if problem:
        raise CorruptDataError(problem)
    crc32 = 0
    for offset in range(0, file.size_bytes, _BLOCK_BYTES):
        size = min(_BLOCK_BYTES, file.size_bytes - offset)
        if len(block := file.location.read(offset, size)) < size:
            raise CorruptDataError("the file is shorter than it was when listed")
        crc32 = zlib.crc32(block, crc32) if expected is not None else 0
        yield block
    if crc32 != (expected or 0):
        raise CorruptDataError("the file fails the archive's checksum")


def read(file: Listed) -> bytes:
    return b"".join(stream(file))


def lies_in(file: Listed, folders: tuple[str, ...]) -> bool:
    """Return whether the file is in one of `own_folders`, once links are resolved."""
    path = file.location.local_path
    return not (folders and path) or os.path.realpath(path).startswith(folders)


def own_folders(root: Location | None, run: str) -> tuple[str, ...]:
    """Return the real paths of the source and the run. An archive or a bucket has none.

    A run that is itself a link counts as part of the source, wherever it lies.
    """
    if root is None or root.local_path is None:
        return ()
    paths = root.local_path, os.path.join(root.local_path, run)
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)


def tool_of(name: str, runs: Collection[str]) -> tuple[str, str] | None:
    """Return the run and the tool that a file belongs to, if its path alone shows them."""
    folder, _, base = name.rpartition("/")
    if base.startswith("tfdbg_events."):
        return folder or ".", "debugger"
    if "plugins/" in name and (found := _PLUGIN_FOLDER.match(name)):
        run, plugin = found[1] or ".", found[2]
        # Source code has folders of this name too.
        if plugin in _PLUGIN_FOLDERS or run in runs:
            return run, _PLUGIN_FOLDERS.get(plugin, plugin)
    return None


def run_above(name: str, runs: Collection[str]) -> str:
    """Return the nearest run that holds this file, or the root if none does."""
    while (name := posixpath.dirname(name)) and name not in runs:
        pass
    return name or "."


def copy_sidecars(sidecars: Iterable[Sidecar], dest: Location) -> int:
    """Copy the files to the same paths below `dest`, and return how many are there now.

    A file that is damaged, or is a link to a place outside the source, is left out with a warning.

    Raises:
        SummaryStoreError: A file with other bytes is in the way.
    """
    files = {file: each.folders for each in sidecars if each.can_copy for file in each.files}
    count = 0
    for file, folders in files.items():
        try:
            if not lies_in(file, folders):
                raise CorruptDataError("it is a link that leads outside SOURCE")
            _copy(file, dest / file.relative)
            count += 1
        except CorruptDataError as error:
            warn(f"{file.relative} was not copied: {error}.")
    return count


def _copy(file: Listed, target: Location) -> None:
    if (there := target.stat()) is None:
        target.write(stream(file), overwrite=False)
    elif there.is_folder or _digest(there) != _digest(file):
        raise SummaryStoreError(
            f"{target} is there already, and differs from {file.relative} of the source. "
            "Remove it, or name another folder."
        )


def _digest(file: Listed) -> bytes:
    digest = hashlib.sha256()
    for block in stream(file):
        digest.update(block)
    return digest.digest()
