"""Puts files into DEST, on a disk or in a bucket, without harming what is already there.

Workers write through a `Destination` of their own. The process that runs the extraction also uses
one to look at what earlier extractions left, and to remove what has been superseded.
"""

import contextlib
import dataclasses
import hashlib
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator

from summarystore._errors import SummaryStoreError
from summarystore._storage import Buffer, Location

_BLOCK_BYTES = 8 << 20
_EMPTY_SHA256 = hashlib.sha256().hexdigest()

Content = Callable[[], Iterable[Buffer]]
"""Gives a file's bytes piece by piece. It may be called more than once."""


@dataclasses.dataclass(kw_only=True, slots=True)
class StoredFile:
    """A file that is in DEST as planned. `is_new` is False if the same bytes were there before."""

    is_new: bool
    sha256: str = ""
    size_bytes: int = 0

    def measure(self, buffers: Iterable[Buffer]) -> Iterator[Buffer]:
        """Pass the buffers on, and take their size and checksum on the way."""
        digest, size_bytes = hashlib.sha256(), 0
        for buffer in buffers:
            digest.update(buffer)
            size_bytes += len(buffer)
            yield buffer
        self.sha256, self.size_bytes = digest.hexdigest(), size_bytes


@dataclasses.dataclass(kw_only=True, slots=True)
class FoundFile:
    """What lies at a path in DEST. A bucket gives no time."""

    size_bytes: int
    modified_ns: int = 0


class Destination:
    """The folder that files go to. Paths are relative to it, with forward slashes.

    DEST itself may be a symbolic link, but a link below it is never followed.
    """

    def __init__(self, root: Location) -> None:
        self.root = root
        self._real_folders = {""}
        self._listing: dict[str, int] | None = None

    def put(
        self, path: str, content: Content, *, occupied: bool = False, replaces: str | None = None
    ) -> StoredFile | None:
        """Write a file so that it appears whole or not at all.

        Args:
            occupied: The path is known to be taken, so don't send a file only to have it refused.
            replaces: The SHA-256 of the one content that may be overwritten.

        Returns:
            None if something else is at `path`, which is then left as it is.
        """
        if self.obstacle(path) is not None:
            return None
        stored = StoredFile(is_new=True)
        if not occupied:
            with contextlib.suppress(FileExistsError):
                (self.root / path).write(stored.measure(content()), overwrite=False)
                return stored
        found = self.sha256(path)
        if found is None:
            return None
        # A power cut can leave our file empty, and nothing is lost by filling it again.
        if replaces is not None and found in (replaces, _EMPTY_SHA256):
            (self.root / path).write(stored.measure(content()), overwrite=True)
            return stored
        # An extraction that was killed leaves good files which the manifest does not list yet.
        stored.is_new = False
        for _ in stored.measure(content()):
            pass
        return stored if stored.sha256 == found else None

    def obstacle(self, path: str) -> str | None:
        """Return the file or link that stands where `path` needs a folder, if there is one."""
        folder = path.rpartition("/")[0]
        if folder in self._real_folders or self.root.local_path is None:
            return None
        if (above := self.obstacle(folder)) is not None:
            return above
        if (status := self.lstat(folder)) is not None:
            if not stat.S_ISDIR(status.st_mode):
                return folder
            self._real_folders.add(folder)
        return None

    def find(self, path: str) -> FoundFile | None:
        """Return what is at `path`. A bucket is listed once, at the first call, for all paths."""
        if self.root.local_path is not None:
            status = self.lstat(path)
            return status and FoundFile(size_bytes=status.st_size, modified_ns=status.st_mtime_ns)
        if self._listing is None:
            self._listing = {entry.relative: entry.size_bytes for entry in self.root.walk()}
        return FoundFile(size_bytes=self._listing[path]) if path in self._listing else None

    def lstat(self, path: str) -> os.stat_result | None:
        """Look at a path on a disk without following a link. In a bucket, return None."""
        if self.root.local_path is None:
            return None
        try:
            return os.lstat(os.path.join(self.root.local_path, path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise SummaryStoreError(f"Cannot look at {self.root / path}: {error}") from error

    def read(self, path: str) -> Iterator[bytes] | None:
        """Return the bytes of the file at `path` in blocks, or None unless it is a regular file."""
        file = self.root / path
        if self.root.local_path is None:
            entry = file.stat()
            size = None if entry is None or entry.is_folder else entry.size_bytes
        else:
            status = None if self.obstacle(path) else self.lstat(path)
            size = status.st_size if status and stat.S_ISREG(status.st_mode) else None
        if size is None:
            return None
        starts = range(0, size, _BLOCK_BYTES)
        return (file.read(start, min(_BLOCK_BYTES, size - start)) for start in starts)

    def sha256(self, path: str) -> str | None:
        if (blocks := self.read(path)) is None:
            return None
        digest = hashlib.sha256()
        for block in blocks:
            digest.update(block)
        return digest.hexdigest()

    def remove(self, path: str, sha256: str) -> bool:
        """Remove the file if it still has this content, and tell whether it had."""
        if self.sha256(path) != sha256:
            return False
        (self.root / path).remove()
        return True

    def prune(self, folder: str) -> None:
        """Remove `folder` and those above it, as far as they are empty."""
        with contextlib.suppress(OSError):
            while folder and self.root.local_path is not None:
                os.rmdir(os.path.join(self.root.local_path, folder))
                self._real_folders.discard(folder)
                folder = posixpath.dirname(folder)
