"""The seam to remote storage: one attempt at one request, and what its failure means.

`remote` adds the retries, the deadline and the error messages. This module imports fsspec, so it
is loaded only once a URL is used.
"""

import asyncio
import contextlib
import datetime
import errno
import functools
import inspect
import io
import os
import threading
from collections.abc import Mapping
from typing import Any

import fsspec

from summarystore._errors import SummaryStoreError
from summarystore._format.records import Frozen
from summarystore._storage.disk import FileStatus
from summarystore._storage.urls import Url
from summarystore._threads import Pool

PART_BYTES = 16 << 20
# Gateways make up statuses of their own, such as 522. 501 says that the server lacks a feature.
RETRY_STATUSES = {408, 409, 429, 499, *range(500, 600)} - {501}
_NETWORK_ERRNOS = {errno.EAGAIN, errno.EBUSY, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}
_VERSION_FIELDS = ("generation", "ETag", "etag", "mtime", "LastModified", "created")
_memory_locks: dict[int, threading.Lock] = {}  # By process: a child must not inherit a held one.


class ListingPage(Frozen, frozen=True, kw_only=True):
    """Part of a listing."""

    files: list[FileStatus]
    token: str | None = None
    """What asks for the next page, if there is one."""


class Store:
    """Any fsspec filesystem. A subclass overrides what its service can do better.

    Each method makes one attempt, and gives up after `timeout` seconds if the filesystem is built
    on asyncio. It raises FileNotFoundError for a missing object, and otherwise whatever the client
    does. `is_transient` then says whether `remote` should try again.
    """

    refuses_to_replace = False
    """Whether every server of this kind honours an upload that may only create."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None:
        self.filesystem = filesystem
        self.has_answered = False
        self._has_timeouts = inspect.iscoroutinefunction(
            getattr(filesystem.cat_file, "__wrapped__", None)
        )
        self._lock = _lock_for(filesystem)

    def path(self, url: Url) -> str:
        """Return the filesystem's own name for `url`, which the other methods take."""
        query = url.tail if url.tail.startswith("?") else ""
        # Some filesystems leave a URL that has "::" in it as it is, taking it for a chain.
        whole = f"{url.scheme}://{url.user}{url.path}{query}".replace("::", "\0")
        return self.filesystem._strip_protocol(whole).replace("\0", "::")

    def stat(self, path: str, timeout: float) -> FileStatus:
        self.filesystem.invalidate_cache()
        return _status(self._call("info", timeout, path))

    def list_page(
        self, path: str, *, after: str, token: str | None, count: int, timeout: float
    ) -> ListingPage:
        """List the files below `path`, at any depth.

        A store that `lists_ranges` gives about `count` files, from the name after `after` on, or
        from where the page with this `token` ended. Any other gives all files at once.
        """
        self.filesystem.invalidate_cache()
        prefix = (path.rstrip("/") + "/").lstrip("/")
        # This takes many requests, and there is no telling how many.
        found = self._call("find", 30 * timeout, path, detail=True)
        files = [
            _status(details, name.lstrip("/").removeprefix(prefix))
            for name, details in found.items()
            if name.lstrip("/").startswith(prefix) and details.get("type") == "file"
        ]
        return ListingPage(files=files)

    def lists_ranges(self, path: str) -> bool:
        """Return whether `list_page` goes in order of name, and can start after a given one."""
        return False

    def read(self, path: str, start: int, end: int, timeout: float) -> bytes:
        """Return a range of a file, or nothing if the range starts past its end."""
        return bytes(self._call("cat_file", timeout, path, start=start, end=end))

    def put(self, path: str, source: memoryview | str, *, overwrite: bool, timeout: float) -> None:
        """Store `source`, which is the bytes or the path of a local file, whole or not at all.

        A store that `refuses_to_replace` raises FileExistsError, unless `overwrite` is true.
        """
        folder = path.rpartition("/")[0]
        # One with a rename of its own is a real filesystem, where half a file would show.
        renames = type(self.filesystem).mv is not fsspec.AbstractFileSystem.mv
        renames = renames and not self._has_timeouts
        target = f"{folder}/.summarystore-{os.urandom(8).hex()}.tmp" if renames else path
        if renames:
            self._call("makedirs", timeout, folder, exist_ok=True)
        if isinstance(source, memoryview):
            self._call("pipe_file", timeout, target, bytes(source))
        else:
            self._call("put_file", timeout, source, target)
        if renames:
            self._call("mv", timeout, target, path)

    def remove(self, path: str, timeout: float) -> None:
        self._call("rm_file", timeout, path)

    def is_transient(self, error: Exception) -> bool:
        """Return whether the same call may succeed later."""
        if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
            error = error.__cause__  # What fsspec's HTTP client makes of any failure.
        status = getattr(error, "status", None) or getattr(error, "status_code", None)
        if isinstance(status, int):
            return status in RETRY_STATUSES
        return (
            isinstance(error, ConnectionError | TimeoutError | EOFError)
            or getattr(error, "errno", None) in _NETWORK_ERRNOS
            or type(error).__module__.startswith("aiohttp")
        )

    def _call(self, method: str, timeout: float, *args: Any, **kwargs: Any) -> Any:
        function = getattr(self.filesystem, method)
        if self._has_timeouts and hasattr(self.filesystem, "_" + method):
            kwargs["timeout"] = timeout
        with self._lock:
            return function(*args, **kwargs)


def _lock_for(filesystem: fsspec.AbstractFileSystem) -> contextlib.AbstractContextManager[object]:
    """Only filesystems built on asyncio may be called from several threads."""
    if filesystem.async_impl:
        return contextlib.nullcontext()
    # FTP or zip has one connection or file position. All instances of memory:// share one dict.
    lock = threading.Lock()
    return _memory_locks.setdefault(os.getpid(), lock) if filesystem.protocol == "memory" else lock


def _status(details: Mapping[str, Any], relative: str = "") -> FileStatus:
    version = next((details[field] for field in _VERSION_FIELDS if details.get(field)), "")
    if isinstance(version, datetime.datetime):
        version = version.timestamp()
    return FileStatus(
        relative=relative,
        size_bytes=details.get("size") or 0,
        is_folder=details.get("type") == "directory",
        version=str(version),
    )


class RequestData(io.BytesIO):
    """A view in the one form that botocore and aiohttp send without copying it whole.

    It keeps no slice of the view, since that would keep `remote.Staged.discard` from unmapping.
    """

    def __init__(self, view: memoryview, part: slice = slice(None)) -> None:
        self._view = view
        self._part = part
        self._position = 0

    def __len__(self) -> int:
        return len(self.getbuffer())

    def getbuffer(self) -> memoryview:
        return self._view[self._part]

    def getvalue(self) -> bytes:
        return bytes(self.getbuffer())

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        rest = self.getbuffer()[self._position :]
        data = bytes(rest if size is None or size < 0 else rest[:size])
        self._position += len(data)
        return data


# Never emptied: a child that let go of its parent's stores would close the parent's sockets.
_stores: dict[tuple[int, str], Store] = {}
_BUCKETS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_SETTINGS = ("AWS_", "FSSPEC_", "GCSFS_", "GOOGLE_", "STORAGE_EMULATOR_")


def connect(url: Url, options: Mapping[str, Any]) -> Store:
    """Return the store for `url`. Within a process, buckets with the same settings share one."""
    extra = _BUCKETS.get(url.scheme)
    try:
        implementation = fsspec.get_filesystem_class(url.scheme)
    except ImportError as error:
        if extra is None:
            raise
        raise SummaryStoreError(
            f"{url.scheme}:// needs the package {extra}fs ({error.__cause__ or error}). Install it "
            f'with `pip install "summarystore[{extra}]"`, or `pip install {extra}fs`.'
        ) from None
    package = implementation.__module__.partition(".")[0]
    if url.is_chained or package not in ("s3fs", "gcsfs"):
        options = {**options, "skip_instance_cache": True}
        return Store(fsspec.url_to_fs(url.for_fsspec(), **options)[0])

    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    key = os.getpid(), fsspec.utils.tokenize(package, options, settings, fsspec.config.conf)
    if key not in _stores:
        ours = {"skip_instance_cache": True, "use_listings_cache": False, "asynchronous": False}
        options = {**options, **ours, "loop": _event_loop(os.getpid())}
        if package == "s3fs":
            from summarystore._storage.s3 import S3Store

            _stores.setdefault(key, S3Store(implementation(**options)))
        else:
            from summarystore._storage.gcs import GcsStore

            _stores.setdefault(key, GcsStore(options))
    return _stores[key]


class _Loop(asyncio.SelectorEventLoop):
    """A loop that still resolves host names at exit, when the default executor refuses work."""

    _pool = Pool(32, "summarystore-resolve")

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        return super().run_in_executor(executor or self._pool, func, *args)


@functools.cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Return this process's loop. On fsspec's, uploads would wait behind a data loader's reads."""
    loop = _Loop()
    threading.Thread(target=loop.run_forever, name="summarystore-network", daemon=True).start()
    return loop
