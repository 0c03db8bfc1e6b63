"""Where a writer's files go: growing files on a disk, or immutable segments in a bucket.

While the disk is full or the bucket is down, a sink keeps its bytes and waits: see `outage`.
It raises only where trying again could not mend the log.
"""

import collections
import concurrent.futures
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Protocol

from summarystore._errors import SummaryStoreError, warn
from summarystore._format.framing import Buffer
from summarystore._storage import disk, remote
from summarystore._storage.location import Location
from summarystore._storage.outage import OUTAGE_SECS, OnFailure, Outage
from summarystore._storage.remote import Staged
from summarystore._threads import Pool


class DeletedError(SummaryStoreError):
    """The file being written was deleted or cut short, so that even what was synced may be gone."""


class Sink(Protocol):
    """Writes files into one folder, one after another. Only one thread may use it at a time."""

    segmented: bool
    """Whether a file appears only once finished, so that a flush must finish it."""

    max_file_bytes: int
    """The size at which the caller should finish a file and begin the next."""

    stored_files: int
    """How many files, counting from the first and without a gap, are finished and durable."""

    def begin(self, name: str) -> None:
        """Start a file. One that is there is never replaced."""

    def append(self, buffers: Sequence[Buffer]) -> None:
        """Add to the file. Each buffer's items must be bytes."""

    def finish(self) -> None:
        """End the file. This may return before it is durable."""

    def sync(self) -> None:
        """Wait until all that was appended is durable, or, if `segmented`, all finished files."""

    def check(self) -> None:
        """Raise if a finished file could not be stored, without waiting for any."""

    def close(self) -> None:
        """Let go of files and threads. Only what `sync` covered is sure to be stored."""


def is_remote(folder: Location) -> bool:
    """Return whether `folder` is a URL, or lies in a bucket that is mounted."""
    return folder.local_path is None or disk.is_bucket(folder.local_path)


def open_sink(folder: Location, outage: Outage) -> Sink:
    """Return the sink that suits `folder`.

    Only a stored file proves that a folder can be written to, so write the first one at once,
    before `outage` is made patient. `finish` waits for a bucket's first segment.
    """
    path = folder.local_path
    if path is None or is_remote(folder):
        return SegmentSink(folder, outage)
    return DiskSink(path, outage)


# A file is readable so that it can be restored, and appending so that truncation shows in its size.
_FLAGS = os.O_RDWR | os.O_APPEND | disk.BINARY
_COPY_BYTES = 1 << 20


class DiskSink:
    """Appends to local files.

    A file stays open for hours, while users and sync tools move it or copy over it. The open
    descriptor would go on taking bytes that no reader can find. So `sync` checks that the file is
    still in its folder, and if not writes it there again.
    """

    segmented = False
    max_file_bytes = 512 << 20

    _file: disk.Appender

    def __init__(self, folder: str, outage: Outage) -> None:
        self.stored_files = 0
        self._outage = outage
        self._folder = self._path = folder
        self._is_open = self._name_is_durable = self._has_identity = False

    def begin(self, name: str) -> None:
        self._path = os.path.join(self._folder, name)
        self._outage.outlast(self._create)
        self._is_open, self._name_is_durable = True, False
        with disk.reporting("write", self._path):
            # Some network filesystems give a file a new inode number at each look.
            self._has_identity = self._is_at(self._path)

    def _create(self, on_failure: OnFailure) -> None:
        with disk.reporting("write to", self._folder, on_failure):
            disk.make_folders(self._folder, durable=True)
        with disk.reporting("write", self._path, on_failure):
            self._file = disk.Appender(os.open(self._path, _FLAGS | os.O_CREAT | os.O_EXCL, 0o666))

    def append(self, buffers: Sequence[Buffer]) -> None:
        assert self._is_open
        start = self._file.size_bytes

        def append_the_rest(on_failure: OnFailure) -> None:
            # A disk that fills up takes a part, which may end in the middle of a record.
            with disk.reporting("write", self._path, on_failure):
                self._file.append(disk.after(buffers, self._file.size_bytes - start))

        self._outage.outlast(append_the_rest)

    def finish(self) -> None:
        self.sync()
        self.close()
        self.stored_files += 1

    def sync(self) -> None:
        if not self._is_open:
            return
        with disk.reporting("write", self._path):
            # This is not tried again. After a failed fsync, Linux takes the pages for written, and
            # a second fsync would report success for data that never reached the disk.
            disk.sync_file(self._file.descriptor)
            self._check_intact()
            if self._has_identity and not self._is_at(self._path) and not self._follow_rename():
                self._restore()
            if not self._name_is_durable:
                disk.sync_folder(os.path.dirname(self._path))
                self._name_is_durable = True

    def check(self) -> None:
        """Nothing goes on in the background."""

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            with disk.reporting("write", self._path):
                os.close(self._file.descriptor)

    def _check_intact(self) -> None:
        status = os.fstat(self._file.descriptor)
        if not status.st_nlink and not os.path.exists(self._path):
            raise DeletedError(f"{self._path} was deleted while it was being written.")
        if status.st_size != self._file.size_bytes:
            raise DeletedError(
                f"{self._path} was truncated or written to by another program: it has "
                f"{status.st_size:,} bytes, where {self._file.size_bytes:,} were written."
            )

    def _is_at(self, path: str) -> bool:
        try:
            return os.path.samestat(os.stat(path), os.fstat(self._file.descriptor))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _follow_rename(self) -> bool:
        """Look for the file under another name in its folder, where readers see it as well."""
        folder = os.path.dirname(self._path)
        if os.path.lexists(self._path) or not os.path.isdir(folder):
            return False
        for name in os.listdir(folder):
            # Readers pass over hidden names, such as NFS gives to a file that is deleted in use.
            if not name.startswith(".") and self._is_at(path := os.path.join(folder, name)):
                self._path, self._name_is_durable = path, False
                return True
        return False

    def _restore(self) -> None:
        """Write the file again from the open descriptor, and go on in the new one."""
        path = self._path
        is_replaced = os.path.lexists(path)
        is_our_copy = is_replaced and self._starts_with(path)
        if is_replaced and not is_our_copy:
            path += f".{os.urandom(4).hex()}"  # What is there is somebody's data.

        def copy(on_failure: OnFailure) -> None:
            with disk.reporting("write", path, on_failure):
                disk.write(path, self._blocks(), overwrite=is_our_copy, durable=True)

        self._outage.outlast(copy)
        old, self._file = self._file, disk.Appender(os.open(path, _FLAGS), self._file.size_bytes)
        os.close(old.descriptor)
        warn(
            f"{self._path} was {'replaced' if is_replaced else 'moved'} while it was being "
            f"written. Nothing is lost: it was written again, whole, to {path}."
        )
        self._path = path

    def _starts_with(self, path: str) -> bool:
        """Return whether the file at `path` is an earlier copy of ours."""
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as other:
            for block in self._blocks():
                if not block.startswith(other.read(len(block))):
                    return False
            return not other.read(1)

    def _blocks(self) -> Iterator[bytes]:
        os.lseek(self._file.descriptor, 0, os.SEEK_SET)
        while block := os.read(self._file.descriptor, _COPY_BYTES):
            yield block


_UPLOADS = 4
_SMALL_SEGMENT_BYTES = 4 << 20


class SegmentSink:
    """Gathers each file in memory and uploads it once, beside a few others.

    `finish` blocks while all uploads are busy, which bounds the memory held.
    """

    segmented = True
    max_file_bytes = 32 << 20

    def __init__(self, folder: Location, outage: Outage) -> None:
        self.stored_files = 0
        self._outage = outage
        self._folder = self._file = folder
        self._segment = Staged()
        self._pool = Pool(_UPLOADS, "summarystore-upload")
        self._uploads: collections.deque[concurrent.futures.Future[None]] = collections.deque()

    def begin(self, name: str) -> None:
        self._file = self._folder / name

    def append(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self._segment.append(buffer)

    def finish(self) -> None:
        file, segment, self._segment = self._file, self._segment, Staged()
        if not self.stored_files:  # A wrong URL should fail at once, and in the caller's thread.
            self._commit(file, segment, remote.FIRST_CONTACT_SECS)
            self.stored_files = 1
            return
        self.check()
        while len(running := [each for each in self._uploads if not each.done()]) >= _UPLOADS:
            concurrent.futures.wait(running, return_when=concurrent.futures.FIRST_COMPLETED)
            self.check()
        # A small segment would overtake the large ones before it, and TensorBoard without our
        # plugin never goes back to an earlier name.
        earlier = running if segment.size_bytes < _SMALL_SEGMENT_BYTES else []

        def upload() -> None:
            while earlier:
                earlier.pop().result()
            self._commit(file, segment, OUTAGE_SECS)

        self._uploads.append(self._pool.submit(upload))

    def sync(self) -> None:
        concurrent.futures.wait(self._uploads, return_when=concurrent.futures.FIRST_EXCEPTION)
        self.check()

    def check(self) -> None:
        while self._uploads and self._uploads[0].done():
            self._uploads[0].result()
            self._uploads.popleft()
            self.stored_files += 1
        for upload in self._uploads:  # A later one may have failed before an earlier one ends.
            if upload.done():
                upload.result()

    def close(self) -> None:
        self._segment.discard()
        self._pool.shutdown(wait=False)

    def _commit(self, file: Location, segment: Staged, patience_secs: float) -> None:
        try:
            self._outage.outlast(functools.partial(file.commit, segment.view(), patience_secs))
        except FileExistsError:
            raise SummaryStoreError(
                f"Cannot write {file}: a different file has that name."
            ) from None
        finally:
            segment.discard()
