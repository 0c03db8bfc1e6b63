"""A file or folder, on disk or behind a URL."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from summarystore._errors import SummaryStoreError
from summarystore._storage import disk
from summarystore._storage.base import Buffer


class Location:
    """A file or folder. Immutable, hashable, picklable and usable after a fork."""

    def __init__(
        self,
        path: "str | os.PathLike[str] | Location",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        text = str(path) if isinstance(path, Location) else os.fspath(path)
        if "://" in text:
            raise SummaryStoreError(f"{text} is not a local path.")
        self._path = os.path.abspath(os.path.expanduser(text))

    @property
    def local_path(self) -> str | None:
        return self._path

    @property
    def name(self) -> str:
        return os.path.basename(self._path)

    @property
    def parent(self) -> "Location":
        return Location(os.path.dirname(self._path))

    def __truediv__(self, relative: str) -> "Location":
        return Location(os.path.join(self._path, relative))

    def __str__(self) -> str:
        return self._path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self._path == other._path

    def __hash__(self) -> int:
        return hash(self._path)

    def stat(self) -> "Entry | None":
        try:
            info = disk.stat(self._path)
        except OSError as error:
            raise SummaryStoreError(f"Cannot look up {self}: {error}") from error
        return info and Entry(self, self.name, *info)

    def walk(
        self, on_error: Callable[["Location", SummaryStoreError], None] | None = None
    ) -> Iterator["Entry"]:
        def report(relative: str, error: OSError) -> None:
            failure = SummaryStoreError(f"Cannot list {self / relative}: {error}")
            if on_error is None:
                raise failure from error
            on_error(self / relative, failure)

        for relative, info in disk.walk(self._path, report):
            yield Entry(self / relative, relative, *info)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        try:
            return disk.read(self._path, offset, size)
        except OSError as error:
            raise SummaryStoreError(f"Cannot read {self}: {error}") from error

    def write(self, buffers: Iterable[Buffer], *, overwrite: bool, durable: bool = False) -> None:
        try:
            disk.write(self._path, buffers, overwrite=overwrite, durable=durable)
        except FileExistsError:
            raise
        except OSError as error:
            raise SummaryStoreError(f"Cannot write {self}: {error}") from error

    def remove(self) -> None:
        try:
            os.unlink(self._path)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise SummaryStoreError(f"Cannot remove {self}: {error}") from error


@dataclasses.dataclass(frozen=True)
class Entry:
    """A file or folder as it was when listed. `version` changes when its content does."""

    location: Location
    relative: str
    size_bytes: int
    is_folder: bool
    version: str
