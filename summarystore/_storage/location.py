"""A file or folder, on a disk or behind a URL, and the listing of what lies below one."""

import contextlib
import dataclasses
import operator
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from summarystore._errors import SummaryStoreError
from summarystore._format.framing import Buffer
from summarystore._storage import credentials, disk, urls
from summarystore._storage.disk import FileStatus
from summarystore._storage.outage import OnFailure
from summarystore._storage.remote import Remote

OnError = Callable[["Location", SummaryStoreError], None]


class Location:
    """A file or folder. It is immutable, hashable and picklable, and usable after a fork.

    Its methods raise `SummaryStoreError`, and neither that nor `str` shows credentials. Nor does a
    pickle hold them: `credentials` says how another process gets them.

    Args:
        path: A local path, an fsspec URL, a `UPath`, or another `Location`.
        storage_options: What fsspec needs to reach a URL, such as an endpoint or a key.
    """

    __slots__ = ("_address", "_remote")

    def __init__(
        self,
        path: "str | os.PathLike[str] | Location",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(path, Location):
            self._address: str | urls.Url = path._address
            self._remote: Remote = Remote(storage_options) if storage_options else path._remote
            return
        if hasattr(path, "storage_options"):  # A UPath, which is no PathLike when remote.
            storage_options = {**path.storage_options, **(storage_options or {})}
            path = str(path)
        self._address = urls.parse(os.fsdecode(path))
        self._remote = Remote(storage_options or {})

    def __reduce__(self) -> tuple[Any, ...]:
        address, key = self._address, ""
        if isinstance(address, urls.Url):
            public = address.without_credentials()
            key = "" if public == address else credentials.keep((address.user, address.tail))
            address = public
        return _unpickled, (address, self._remote, key)

    def _at(self, address: str | urls.Url) -> "Location":
        return _location(address, self._remote)

    @property
    def local_path(self) -> str | None:
        """The absolute path, or None for a URL."""
        return self._address if isinstance(self._address, str) else None

    @property
    def name(self) -> str:
        if isinstance(self._address, str):
            return os.path.basename(self._address)
        return posixpath.basename(self._address.path)

    @property
    def parent(self) -> "Location":
        if isinstance(self._address, str):
            return self._at(os.path.dirname(self._address))
        return self._at(self._address.replace(path=posixpath.dirname(self._address.path)))

    def __truediv__(self, relative: str) -> "Location":
        if relative in ("", "."):
            return self
        if isinstance(self._address, str):
            return self._at(os.path.join(self._address, relative))
        url = self._address
        path = url.path + (relative if url.path in ("", "/") else "/" + relative)
        return self._at(url.replace(path=path))

    def __str__(self) -> str:
        return str(self._address)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self._address == other._address

    def __hash__(self) -> int:
        return hash(self._address)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Return a range of the file, which is short only where the file ends."""
        if isinstance(self._address, urls.Url):
            return self._remote.read(self._address, offset, size)
        with disk.reporting("read", self._address):
            return disk.read(self._address, offset, size)

    def write(self, buffers: Iterable[Buffer], *, overwrite: bool, durable: bool = False) -> None:
        """Stream a file that appears whole or not at all, and make its folders.

        Args:
            buffers: The content. A buffer may be reused once the next is asked for.
            overwrite: Whether to replace a file that is there.
            durable: Whether to fsync a local file. A bucket's files are always durable.

        Raises:
            FileExistsError: A file is there, and `overwrite` is false. On S3, one with the same
                bytes counts as written instead.
        """
        if isinstance(self._address, urls.Url):
            return self._remote.write(self._address, buffers, overwrite=overwrite)
        try:
            disk.write(self._address, buffers, overwrite=overwrite, durable=durable)
        except FileExistsError:
            raise
        except OSError as error:
            raise disk.failure("write", self._address, error) from error

    def commit(self, segment: memoryview, patience_secs: float, on_failure: OnFailure) -> None:
        """Store a segment whose name nobody else has, retrying for up to `patience_secs`.

        Unlike `write`, this neither copies the bytes nor looks first whether the name is free.
        `on_failure` is told of each attempt that fails.
        """
        if isinstance(self._address, urls.Url):
            return self._remote.put(
                self._address,
                segment,
                overwrite=False,
                patience_secs=patience_secs,
                on_failure=on_failure,
            )
        with disk.reporting("write", self._address, on_failure):
            try:
                disk.write(self._address, [segment], overwrite=False, durable=True)
            except FileExistsError:
                # An earlier attempt may have failed only after the mount had stored it.
                if self.read() != segment:
                    raise

    def remove(self) -> None:
        """Remove the file, if it is there."""
        if isinstance(self._address, urls.Url):
            return self._remote.remove(self._address)
        with disk.reporting("remove", self._address), contextlib.suppress(FileNotFoundError):
            os.unlink(self._address)

    def stat(self) -> "Entry | None":
        """Return what is there now, or None if nothing is."""
        if isinstance(self._address, urls.Url):
            status = self._remote.stat(self._address)
        else:
            with disk.reporting("look up", self._address):
                status = disk.stat(self._address)
        return None if status is None else _entry(self, status.replace(relative=self.name))

    def walk(self, on_error: OnError | None = None) -> Iterator["Entry"]:
        """Yield every regular file below, from a fresh listing, or nothing if this is no folder.

        Links are followed, and each folder is visited once. A local folder that cannot be listed
        goes to `on_error` if that is given, and otherwise raises.
        """
        for status in self._list(on_error):
            yield _entry(self / status.relative, status)

    def _list(self, on_error: OnError | None) -> Iterable[FileStatus]:
        def report(relative: str, error: OSError) -> None:
            failure = disk.failure("list", str(self / relative), error)
            if on_error is None:
                raise failure from error
            on_error(self / relative, failure)

        if isinstance(self._address, urls.Url):
            return self._remote.find(self._address)
        return disk.walk(self._address, report)


def _unpickled(address: str | urls.Url, remote: Remote, key: str) -> Location:
    if key and isinstance(address, urls.Url):
        if (kept := credentials.kept(key)) is None:
            remote.missing = tuple(dict.fromkeys([*remote.missing, "those in the URL"]))
        else:
            address = address.replace(user=kept[0], tail=kept[1])
    return _location(address, remote)


def _location(address: str | urls.Url, remote: Remote) -> Location:
    location = Location.__new__(Location)
    location._address, location._remote = address, remote
    return location


credentials.send_to_workers(Location, lambda each: (_location, (each._address, each._remote)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """A file or folder as it was when it was listed."""

    location: Location
    relative: str
    """Its path below the folder that was listed."""
    size_bytes: int
    is_folder: bool
    version: str
    """A text that changes when the content does."""


def _entry(location: Location, status: FileStatus) -> Entry:
    return Entry(
        location=location,
        relative=status.relative,
        size_bytes=status.size_bytes,
        is_folder=status.is_folder,
        version=status.version,
    )


_LEAST_SERIES = 400  # Parsing fewer names costs less than the request that jumps over them.
_SPARE_NAMES = 16


class Lister:
    """Lists the files below `root` again and again, at a cost that follows what is new.

    In a bucket, a long series of consecutively numbered names is taken for a writer's segments,
    which never change. Once it has been seen, only its first and last are listed again.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self._files: list[FileStatus] = []
        self._entries: list[Entry] = []
        self._series: list[tuple[int, int]] = []
        """The positions in `_files` of the first and the last name of each long series."""

    def entries(self, on_error: OnError | None = None) -> list[Entry]:
        """List afresh, in order of relative path. `on_error` is that of `Location.walk`.

        An unchanged entry, and an unchanged list, is the same object as before.
        """
        root, files = self._root, None
        if self._series and isinstance(root._address, urls.Url):
            files = self._list_between_series(root._address)
        if files is None:
            files = sorted(root._list(on_error), key=operator.attrgetter("relative"))
        if files != self._files:
            known = dict(zip(self._files, self._entries, strict=True))
            self._entries = [known.get(f) or _entry(root / f.relative, f) for f in files]
            self._files = files
            if isinstance(root._address, urls.Url) and root._remote.lists_ranges(root._address):
                self._series = _long_series([file.relative for file in files])
        return self._entries

    def _list_between_series(self, url: urls.Url) -> list[FileStatus] | None:
        """List each gap with the names at its ends. Return None if one of those has changed."""
        known, files = self._files, []
        start = 0  # Where the gap starts: at the last name of the series before it.
        for first, last in [*self._series, (len(known), None)]:
            found = self._root._remote.find(
                url,
                after=known[start - 1].relative if start else "",
                until=None if last is None else known[first].relative,
                expected=first - start + _SPARE_NAMES,
            )
            if start and found[:1] != [known[start]]:
                return None
            files += found
            if last is not None:
                if found[-1:] != [known[first]]:
                    return None
                files += known[first + 1 : last]
                start = last
        return files


def _long_series(names: list[str]) -> list[tuple[int, int]]:
    series, first, successor = [], 0, None
    for at, name in enumerate([*names, ""]):
        if name != successor:
            if at - first >= _LEAST_SERIES:
                series.append((first, at - 1))
            first = at
        stem = name.rstrip("0123456789")
        digits = name[len(stem) :]
        successor = stem + str(int(digits) + 1).zfill(len(digits)) if digits else None
    return series
