"""Opens the right kind of sink for a folder."""

import os
from collections.abc import Sequence

from summarystore._errors import SummaryStoreError
from summarystore._storage import disk
from summarystore._storage.base import Buffer, Sink
from summarystore._storage.location import Location


def open_sink(folder: Location) -> Sink:
    """Returns a sink for `folder`, having made sure that it can be written to."""
    return DiskSink(str(folder))


class DiskSink:
    """Appends to local files."""

    segmented = False
    max_file_bytes = 512 << 20

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._file: disk.Appender | None = None
        self._name_is_durable = True
        try:
            disk.make_folders(folder, durable=True)
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> SummaryStoreError:
        return SummaryStoreError(f"Cannot write to {self._folder}: {error}")

    def begin(self, name: str) -> None:
        try:
            self._file = disk.Appender(
                os.open(os.path.join(self._folder, name), disk.CREATE_FLAGS, 0o666)
            )
        except OSError as error:
            raise self._failure(error) from error
        self._name_is_durable = False

    def append(self, buffers: Sequence[Buffer]) -> None:
        assert self._file is not None
        try:
            self._file.append(buffers)
        except OSError as error:
            raise self._failure(error) from error

    def finish(self) -> None:
        self.sync()
        self.close()

    def sync(self) -> None:
        try:
            if self._file is not None:
                disk.sync_file(self._file.descriptor)
            if not self._name_is_durable:
                disk.sync_folder(self._folder)
                self._name_is_durable = True
        except OSError as error:
            raise self._failure(error) from error

    def close(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            os.close(file.descriptor)
