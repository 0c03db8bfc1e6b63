"""Lists, reads and writes local files, and tells a mounted bucket from a disk.

Everything here raises plain OSErrors. Callers wrap it in `reporting`, which adds the remedy.
"""

import collections
import contextlib
import errno
import functools
import os
import re
import stat as stat_module
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from summarystore._errors import SummaryStoreError
from summarystore._format.framing import Buffer
from summarystore._format.records import Frozen
from summarystore._storage.outage import FailedAttempt, OnFailure

_IOV_MAX = 1024  # The most buffers for one `writev`, on Linux, macOS and the BSDs.
_MAX_CALL_BYTES = 1 << 30  # macOS refuses, and Linux shortens, a call for 2 GiB or more.
_TRUSTED_READ_BYTES = 1 << 20
_WRITE_BACK_BYTES = 4 << 20
_REUSE_BYTES = 64 << 20
BINARY = getattr(os, "O_BINARY", 0)  # Windows would otherwise translate line ends.
_UNNAMED_FILES = hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd")
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


class FileStatus(Frozen, frozen=True, kw_only=True):
    """What a listing says about one file or folder, on a disk or in a bucket."""

    relative: str = ""
    """Its path below the folder that was listed."""
    size_bytes: int
    is_folder: bool = False
    version: str
    """A text that changes when the content does."""


def stat(path: str) -> FileStatus | None:
    try:
        return _status(os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _status(status: os.stat_result, relative: str = "") -> FileStatus:
    return FileStatus(
        relative=relative,
        size_bytes=status.st_size,
        is_folder=stat_module.S_ISDIR(status.st_mode),
        version=f"{status.st_ino}-{status.st_mtime_ns}",
    )


def walk(root: str, on_error: Callable[[str, OSError], None]) -> Iterator[FileStatus]:
    """Yield each regular file below `root`, following links but visiting each folder once.

    `on_error` gets the relative path of whatever could not be listed.
    """
    seen = set()
    # Links wait at the back, so that `latest -> run3` does not take run3's name.
    folders = collections.deque([""])
    while folders:
        prefix = folders.popleft()
        folder = os.path.join(root, prefix)
        try:
            status = os.stat(folder)
            identity = (status.st_dev, status.st_ino or os.path.realpath(folder))
            if identity in seen:
                continue
            seen.add(identity)
            with os.scandir(folder) as listing:
                children = sorted(listing, key=lambda child: child.name)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            on_error(prefix.rstrip("/"), error)
            continue
        subfolders: list[str] = []
        for child in children:
            relative = prefix + child.name
            try:
                status = child.stat()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    on_error(relative, error)
                continue
            if stat_module.S_ISREG(status.st_mode):
                yield _status(status, relative)
            elif stat_module.S_ISDIR(status.st_mode):
                (folders if child.is_symlink() else subfolders).append(relative + "/")
        folders.extendleft(reversed(subfolders))


def read(path: str, offset: int, size: int | None) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if size is None or size > _TRUSTED_READ_BYTES:
            # A length taken from a damaged file must not become an allocation.
            available = max(os.fstat(file.fileno()).st_size - offset, 0)
            size = available if size is None else min(size, available)
        file.seek(offset)
        pieces = []
        while size and (piece := file.read(min(size, _MAX_CALL_BYTES))):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


class Appender:
    """Writes buffers to a descriptor without copying them, and starts their write-back early.

    `size_bytes` counts every byte that the file has taken, also those of an `append` that failed.
    """

    def __init__(self, descriptor: int, size_bytes: int = 0) -> None:
        self.descriptor = descriptor
        self.size_bytes = self._advised = size_bytes

    def append(self, buffers: Sequence[Buffer]) -> None:
        for start in range(0, len(buffers), _IOV_MAX):
            self._write_all(buffers[start : start + _IOV_MAX])
        if self.size_bytes - self._advised >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # This advice starts the write-back, so the disk works while we do. That doubles the
            # rate up to the last fsync. Reaching back also frees the pages that are on the disk
            # by now, and the kernel reuses those more quickly than it finds new ones.
            start = max(0, self._advised - _REUSE_BYTES)
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.descriptor, start, 0, os.POSIX_FADV_DONTNEED)
            self._advised = self.size_bytes

    def _write_all(self, buffers: Sequence[Buffer]) -> None:
        """Try one system call for all buffers, and write what it leaves one buffer at a time."""
        total = sum(map(len, buffers))
        gathers = hasattr(os, "writev") and total <= _MAX_CALL_BYTES
        done = os.writev(self.descriptor, buffers) if gathers else 0
        self.size_bytes += done
        for buffer in after(buffers, done) if done < total else ():
            rest = memoryview(buffer)
            while rest:
                done = os.write(self.descriptor, rest[:_MAX_CALL_BYTES])
                self.size_bytes, rest = self.size_bytes + done, rest[done:]


def after(buffers: Sequence[Buffer], offset: int) -> Sequence[Buffer]:
    """Return the buffers without their first `offset` bytes."""
    for number, buffer in enumerate(buffers):
        if offset < len(buffer):
            return [memoryview(buffer)[offset:], *buffers[number + 1 :]]
        offset -= len(buffer)
    return []


def write(path: str, buffers: Iterable[Buffer], *, overwrite: bool, durable: bool) -> None:
    """Write a file that appears whole or not at all, and make its folders."""
    if is_bucket(path):
        _write_in_place(path, buffers, overwrite=overwrite)
        return
    folder = os.path.dirname(path)
    try:
        descriptor, temporary = _open_temporary(folder)
    except FileNotFoundError:
        make_folders(folder, durable=durable)
        descriptor, temporary = _open_temporary(folder)
    try:
        try:
            _fill(descriptor, buffers, durable=durable)
            if temporary is None:
                try:
                    _link_descriptor(descriptor, path)
                except FileExistsError:
                    if not overwrite:
                        raise
                    # A link cannot replace a file, so this takes a name and a rename after all.
                    temporary = _temporary_name(folder)
                    _link_descriptor(descriptor, temporary)
        finally:
            os.close(descriptor)
        if temporary is not None:
            _rename(temporary, path, overwrite)
    except BaseException:
        if temporary is not None:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        raise
    if durable:
        sync_folder(folder)


def _write_in_place(path: str, buffers: Iterable[Buffer], *, overwrite: bool) -> None:
    """Write to a mounted bucket, which commits a file on close and cannot cheaply rename."""
    make_folders(os.path.dirname(path), durable=False)
    descriptor = _create(path, os.O_TRUNC if overwrite else os.O_EXCL)
    try:
        try:
            _fill(descriptor, buffers, durable=True)
        finally:
            os.close(descriptor)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def _create(path: str, if_there: int) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | BINARY | if_there, 0o666)


def _fill(descriptor: int, buffers: Iterable[Buffer], *, durable: bool) -> None:
    appender = Appender(descriptor)
    for buffer in buffers:  # One at a time, since the producer may reuse a buffer.
        appender.append([buffer])
    if durable:
        sync_file(descriptor)


def _open_temporary(folder: str) -> tuple[int, str | None]:
    """Return a new file and its name. On Linux it has none, so a kill leaves nothing behind."""
    if _UNNAMED_FILES:
        try:
            return os.open(folder, os.O_WRONLY | os.O_TMPFILE, 0o666), None
        except OSError as error:
            if error.errno not in _UNSUPPORTED and error.errno != errno.EISDIR:
                raise
    name = _temporary_name(folder)
    return _create(name, os.O_EXCL), name


def _temporary_name(folder: str) -> str:
    return os.path.join(folder, f".summarystore-{os.urandom(8).hex()}.tmp")


def _link_descriptor(descriptor: int, path: str) -> None:
    # Python calls linkat, which can follow the /proc link, only when given a folder descriptor.
    # The kernel ignores that descriptor, since the path is absolute.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


def _rename(source: str, path: str, overwrite: bool) -> None:
    if not overwrite:
        try:
            os.link(source, path)
        except FileExistsError:
            raise
        except OSError:
            # Some filesystems, such as FAT, have no hard links.
            if os.path.lexists(path):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
        else:
            os.unlink(source)
            return
    os.replace(source, path)


def make_folders(path: str, *, durable: bool) -> None:
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    if parent != path:
        make_folders(parent, durable=durable)
    try:
        os.mkdir(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
    if durable:
        sync_folder(parent)


def sync_file(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def sync_folder(path: str) -> None:
    """Make the folder's list of names durable, since fsync of a file does not cover its name."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        return  # Windows, or a folder that we may write but not read.
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


MOUNT_TABLE = "/proc/self/mounts"
# Mountpoint for S3, blobfuse and Kubernetes' gcsfuse driver all call themselves plain "fuse".
# Taking a disk for a bucket only makes its files smaller.
_BUCKET_TYPES = re.compile(
    r"fuse|(fuse\.)?(gcsfuse|s3fs|mountpoint-s3|goofys|geesefs|tigrisfs|rclone|blobfuse2?|ossfs)"
)


def is_bucket(path: str) -> bool:
    """Return whether Linux's mount table puts `path`, which need not exist, in a bucket."""
    # The table is read at most once a second, since extraction asks for each of many files.
    mounts = _mounts(MOUNT_TABLE, int(time.monotonic()))
    if not any(mounts.values()):
        return False
    path = os.path.realpath(path)
    while path not in mounts and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return mounts.get(path, False)


@functools.lru_cache(maxsize=1)
def _mounts(table: str, second: int) -> dict[str, bool]:
    """Return for each mount point whether it is a bucket. `second` only expires the cache."""
    try:
        with open(table, errors="surrogateescape") as file:
            rows = [line.split(" ") for line in file]
    except OSError:
        return {}
    return {_unescape(row[1]): bool(_BUCKET_TYPES.fullmatch(row[2])) for row in rows if row[2:]}


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


# A full disk, and what a network filesystem or a mounted bucket says while its server is away.
_TRANSIENT = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN}
_NO_ROOM = " Free some space, or write somewhere else."
_NO_RIGHT = " Choose a folder that this user may write to."
_REMEDIES = {
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EFBIG: " Raise the limit on a file's size (ulimit -f), or write somewhere else.",
    errno.EACCES: _NO_RIGHT,
    errno.EPERM: _NO_RIGHT,
    errno.EROFS: _NO_RIGHT,
    errno.ENOTDIR: " A file stands where a folder is needed.",
}


def failure(verb: str, path: str, error: OSError) -> SummaryStoreError:
    """Return an error that says what could not be done, why, and what would help."""
    remedy = _REMEDIES.get(error.errno or 0, "") if verb.startswith("write") else ""
    return SummaryStoreError(f"Cannot {verb} {path}: {error.strerror or error}.{remedy}")


@contextlib.contextmanager
def reporting(verb: str, path: str, on_failure: OnFailure | None = None) -> Iterator[None]:
    """Turn an OSError into its `failure`, of which `on_failure` is told first."""
    began = time.monotonic()
    try:
        yield
    except OSError as error:
        failed = failure(verb, path, error)
        if on_failure:
            is_transient = error.errno in _TRANSIENT
            on_failure(FailedAttempt(message=str(failed), began=began, is_transient=is_transient))
        raise failed from error
