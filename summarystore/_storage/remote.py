"""Operations on URLs, retried under our own deadline, with errors that show no credentials.

The clients' own retries nest, last minutes and turn every cause into a time-out. So each `Store`
makes single attempts, and `Remote._retry` decides how long to go on. Only a writer goes on beyond
that, which `outage` explains.
"""

import contextlib
import errno
import functools
import itertools
import math
import mmap
import operator
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._format.framing import Buffer
from summarystore._storage import credentials, disk, urls
from summarystore._storage.disk import FileStatus
from summarystore._storage.outage import (
    RETRY_VARIABLE,
    FailedAttempt,
    OnFailure,
    Pauses,
    retry_secs,
)
from summarystore._storage.urls import Url

if TYPE_CHECKING:
    from summarystore._storage.store import ListingPage, Store

_T = TypeVar("_T")

FIRST_CONTACT_SECS = 15.0  # A server that has never answered is more likely a typo than an outage.
_OTHER_SECS = 60.0
_ANSWER_SECS = 10.0
_MAX_SLOWDOWN = 8  # How far a time-out grows. More would be slow to see that a server is back.
_SLOWEST_BYTES_PER_SEC = 1 << 20
_IN_MEMORY_BYTES = 64 << 20
_COMPARE_BYTES = 8 << 20
_PAGE_FILES = 1000


class Remote:
    """The options behind a URL, and a `Store` made from them on first use in each process.

    Args:
        options: What fsspec is given.
        missing: The names of those that a pickle has left behind, for error messages.
    """

    def __init__(self, options: Mapping[str, Any], missing: Sequence[str] = ()) -> None:
        self.options, self.missing = dict(options), tuple(missing)
        self._stores: dict[int, Store] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        public, secret_names = credentials.split(self.options)
        key = credentials.keep(self.options) if secret_names else ""
        return _unpickled, (public, (*self.missing, *secret_names), key)

    def stat(self, url: Url) -> FileStatus | None:
        def attempt(store: "Store", timeout: float) -> FileStatus | None:
            try:
                return store.stat(store.path(url), timeout)
            except FileNotFoundError as error:
                if error.__cause__ and store.is_transient(error):
                    raise
                return None

        return self._retry("look up", url, attempt)

    def find(
        self, url: Url, *, after: str = "", until: str | None = None, expected: int = _PAGE_FILES
    ) -> list[FileStatus]:
        """List the files below `url`, in order of name.

        Args:
            url: The folder.
            after: Only later names are listed. This is cheap only if the store `lists_ranges`.
            until: The last name to list.
            expected: How many files to ask for at first.
        """

        def attempt(token: str | None, store: "Store", timeout: float) -> "ListingPage | None":
            count = _PAGE_FILES if token else min(expected, _PAGE_FILES)
            with contextlib.suppress(FileNotFoundError):
                path = store.path(url)
                return store.list_page(path, after=after, token=token, count=count, timeout=timeout)
            return None

        files: list[FileStatus] = []
        token = None
        while page := self._retry("list", url, functools.partial(attempt, token)):
            files += page.files
            token = page.token
            if not token or (until is not None and files and files[-1].relative >= until):
                break
        wanted = [
            file
            for file in files
            if after < file.relative
            and (until is None or file.relative <= until)
            and not file.relative.endswith("/")  # Such an object stands for a folder.
        ]
        return sorted(wanted, key=operator.attrgetter("relative"))

    def lists_ranges(self, url: Url) -> bool:
        store = self._store(url)
        return store.lists_ranges(store.path(url))

    def read(self, url: Url, offset: int, size: int | None) -> bytes:
        if size is None or size > _IN_MEMORY_BYTES:
            # A length taken from a damaged file must not become an allocation.
            status = self.stat(url)
            available = status.size_bytes - offset if status else 1  # If missing, fail below.
            size = available if size is None else min(size, available)
        if size <= 0:
            return b""
        wanted = size

        def attempt(store: "Store", timeout: float) -> bytes:
            path = store.path(url)
            data = store.read(path, offset, offset + wanted, timeout)
            if len(data) == wanted:
                return data
            total = store.stat(path, timeout).size_bytes
            if len(data) == total:
                return data[offset : offset + wanted]  # A web server that knows no ranges.
            if len(data) != min(wanted, max(total - offset, 0)):
                raise ConnectionError(f"{len(data)} bytes came instead of {wanted}")
            return data

        return self._retry("read", url, attempt, wanted)

    def write(self, url: Url, buffers: Iterable[Buffer], *, overwrite: bool) -> None:
        """Store a stream. A large one goes through a temporary file, so that it can be resent."""
        if not overwrite and not self._store(url).refuses_to_replace and self.stat(url):
            raise _exists(url)
        held = Staged()
        stream = iter(buffers)
        try:
            for buffer in stream:
                if held.size_bytes + len(buffer) > _IN_MEMORY_BYTES:
                    rest = itertools.chain([held.view(), buffer], stream)
                    return self._put_by_way_of_disk(url, rest, overwrite)
                held.append(buffer)
            self.put(url, held.view(), overwrite=overwrite)
        finally:
            held.discard()

    def _put_by_way_of_disk(self, url: Url, buffers: Iterable[Buffer], overwrite: bool) -> None:
        try:
            with tempfile.TemporaryDirectory(
                prefix="summarystore-", ignore_cleanup_errors=True
            ) as folder:
                # Closed before the client opens it: Windows opens a temporary file only once.
                with open(os.path.join(folder, "upload"), "wb") as spool:
                    spool.writelines(buffers)
                self.put(url, spool.name, overwrite=overwrite)
        except FileExistsError:
            raise
        except OSError as error:
            raise SummaryStoreError(
                f"Cannot stage {url} in {tempfile.gettempdir()}: {error.strerror or error}. "
                "Point TMPDIR at a folder with room for the file."
            ) from None

    def put(
        self,
        url: Url,
        source: memoryview | str,
        *,
        overwrite: bool,
        patience_secs: float | None = None,
        on_failure: OnFailure | None = None,
    ) -> None:
        """Store bytes, or the local file at a path. Storing the same bytes twice is no error."""
        size = len(source) if isinstance(source, memoryview) else os.path.getsize(source)

        def attempt(store: "Store", timeout: float) -> bool:
            path = store.path(url)
            try:
                store.put(path, source, overwrite=overwrite, timeout=timeout)
            except FileExistsError:
                # It may be our own success, whose acknowledgement was lost.
                is_ours = _holds(store, path, source, size, timeout)
                if overwrite and not is_ours:
                    raise PermissionError("replacing an object needs the right to delete") from None
                return is_ours
            return True

        if not self._retry("write", url, attempt, size, patience_secs, on_failure):
            raise _exists(url)

    def remove(self, url: Url) -> None:
        def attempt(store: "Store", timeout: float) -> None:
            with contextlib.suppress(FileNotFoundError):
                store.remove(store.path(url), timeout)

        self._retry("remove", url, attempt)

    def _store(self, url: Url) -> "Store":
        store = self._stores.get(os.getpid())
        if store is None:
            from summarystore._storage.store import connect

            try:
                store = self._stores[os.getpid()] = connect(url, self.options)
            except SummaryStoreError:
                raise
            except Exception as error:
                raise SummaryStoreError(
                    f"Cannot open {url}: {self._cause(url, error)}. "
                    f"Check the URL and storage_options.{credentials.note_on(self.missing)}"
                ) from None
        return store

    def _retry(
        self,
        verb: str,
        url: Url,
        attempt: Callable[["Store", float], _T],
        size: int = 0,
        patience_secs: float | None = None,
        on_failure: OnFailure | None = None,
    ) -> _T:
        """Call `attempt` with the store and a time-out until it succeeds or fails for good.

        An attempt that moves `size` bytes gets time for them on top of the deadline. `on_failure`
        is told of each attempt that fails.
        """
        store = self._store(url)
        default = patience_secs or (_OTHER_SECS if store.has_answered else FIRST_CONTACT_SECS)
        patience = retry_secs(default)
        start = time.monotonic()
        transfer = size / _SLOWEST_BYTES_PER_SEC
        slowdown, pauses = 1, Pauses()
        while True:
            began = time.monotonic()
            left = max(start + patience - began, min(patience, 2.0))
            try:
                result = attempt(store, min(slowdown * (_ANSWER_SECS + transfer), left + transfer))
            except SummaryStoreError as error:
                raise SummaryStoreError(f"Cannot {verb} {url}: {error}") from None
            except Exception as error:
                # The client's exception stays out of the traceback: it may quote credentials.
                failure = f"Cannot {verb} {url}: {self._cause(url, error)}.{_remedy(verb, error)}"
                failure += credentials.note_on(self.missing)
                is_transient = store.is_transient(error)
                if isinstance(error, TimeoutError):
                    slowdown = min(2 * slowdown, _MAX_SLOWDOWN)  # The link may be slow, not dead.
            else:
                store.has_answered = True
                return result
            if on_failure:
                on_failure(FailedAttempt(message=failure, began=began, is_transient=is_transient))
            if not is_transient:
                raise SummaryStoreError(failure)
            if (elapsed := time.monotonic() - start) >= patience:
                raise SummaryStoreError(
                    f"{failure} Gave up after {math.floor(elapsed)} s. Check the address and the "
                    f"network, or set {RETRY_VARIABLE} to wait longer."
                )
            pauses.sleep(patience)

    def _cause(self, url: Url, error: Exception) -> str:
        text = str(getattr(error, "strerror", None) or error).strip()
        if isinstance(error, TimeoutError) and not text:
            return "the server did not answer in time"
        text = " ".join(urls.scrub(text, url, self.options).split()).rstrip(".")
        return f"{type(error).__name__}: {text[:500]}" if text else type(error).__name__


credentials.send_to_workers(Remote, lambda remote: (Remote, (remote.options, remote.missing)))


def _unpickled(public: dict[str, Any], missing: Sequence[str], key: str) -> Remote:
    options = credentials.kept(key)
    return Remote(public, missing) if options is None else Remote(options)


def _holds(store: "Store", path: str, source: memoryview | str, size: int, timeout: float) -> bool:
    """Return whether the object at `path` has the bytes of `source`."""
    if store.stat(path, timeout).size_bytes != size:
        return False
    for start in range(0, size, _COMPARE_BYTES):
        end = min(start + _COMPARE_BYTES, size)
        ours = (
            source[start:end]
            if isinstance(source, memoryview)
            else disk.read(source, start, end - start)
        )
        if store.read(path, start, end, timeout) != ours:
            return False
    return True


def _exists(url: Url) -> FileExistsError:
    return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(url))


def _remedy(verb: str, error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        if verb == "write":
            return " Check the bucket's name, or create it: summarystore creates no buckets."
        return " It is missing, or was removed."
    text = f"{type(error).__name__} {error}".lower()
    if any(word in text for word in ("permission", "forbidden", "credential", "anonymous")):
        return f" Check that credentials are set, and that they may {verb} there."
    return ""


_FIRST_BYTES = 1 << 16
_LARGE_BYTES = 64 << 20  # Only the pages that are written to cost anything.
_PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}


class Staged:
    """The bytes of an upload, in memory that is given back the moment the upload is done.

    The clients leave each request in reference cycles, so ordinary bytes would pile up, by the
    gigabyte, until Python's next full collection. Mapped pages can be unmapped regardless.
    """

    def __init__(self) -> None:
        self.size_bytes = 0
        self._pages = mmap.mmap(-1, _FIRST_BYTES, **_PRIVATE)
        self._views: list[memoryview] = []

    def append(self, buffer: Buffer) -> None:
        start, end = self.size_bytes, self.size_bytes + len(buffer)
        if end > len(self._pages):
            larger = mmap.mmap(-1, end + _LARGE_BYTES, **_PRIVATE)
            # Faulting small pages in costs ten times what the copy does.
            with contextlib.suppress(AttributeError, OSError):
                larger.madvise(mmap.MADV_HUGEPAGE)
            larger[:start] = self.view()
            self.discard()
            self._pages = larger
        if len(buffer) < _FIRST_BYTES:
            self._pages[start:end] = buffer
        else:
            # numpy lets other threads run while it copies.
            np.frombuffer(self._pages, np.uint8)[start:end] = np.frombuffer(buffer, np.uint8)
        self.size_bytes = end

    def view(self) -> memoryview:
        self._views.append(memoryview(self._pages)[: self.size_bytes])
        return self._views[-1]

    def discard(self) -> None:
        """Free the memory, and end the views that were handed out."""
        # Unmapping frees it everywhere. MADV_DONTNEED does only on Linux: macOS takes it for a
        # hint, and Windows has no madvise.
        with contextlib.suppress(BufferError):  # Still being read. It goes with its last reader.
            while self._views:
                self._views.pop().release()
            self._pages.close()
