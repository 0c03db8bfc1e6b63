"""An event file to read from, plain or gzipped."""

import dataclasses
from typing import ClassVar

from summarystore._errors import CorruptDataError
from summarystore._format import framing, gzipped
from summarystore._read import readahead
from summarystore._read.loss import Loss, error_for


@dataclasses.dataclass(frozen=True)
class EventFile:
    """An event file as it was when listed. `name` is relative to the reader's path."""

    is_event_file: ClassVar[bool] = True
    """False for a file beside the log that is read as part of it."""

    location: gzipped.Readable
    name: str
    run: str
    size_bytes: int
    version: str
    gzip_bytes: int = 0
    """The stored size, if the file is gzipped. Other sizes and offsets then count its content."""
    noticed: set[Loss] = dataclasses.field(default_factory=set, compare=False, repr=False)
    """The damage that reading summaries has run into."""

    @property
    def is_local(self) -> bool:
        return self.location.local_path is not None

    def payload(self, offset: int, size: int) -> memoryview:
        """The payload of the record in this range, once its checksum holds."""
        pooled = readahead.lookup(self, offset, size)
        return framing.payload_of(self.read(offset, size) if pooled is None else pooled)

    def read(self, offset: int, size: int) -> bytes:
        """Every byte that a reader or a summary fetches passes through here."""
        if size <= 0:
            return b""
        if self.gzip_bytes:
            return self._gzipped(self.gzip_bytes).read(offset, size)
        return self.location.read(offset, size)

    def unzipped(self) -> tuple["EventFile", Loss | None, bool]:
        """The content of this gzip file, what keeps it from being whole, and if that is its end."""
        stream = self._gzipped(self.size_bytes)
        file = dataclasses.replace(self, size_bytes=stream.size(), gzip_bytes=self.size_bytes)
        if (flaw := stream.flaw) is None:
            return file, None, False
        reason = f"{flaw.reason} (at compressed byte {flaw.offset} of {self.size_bytes})"
        end = file.size_bytes
        return file, Loss(self.run, self.name, end, end, reason), flaw.cut_off

    def damaged(
        self, offset: int, size: int, reason: str, tag: str | None, step: int | None
    ) -> CorruptDataError:
        """Notes that a summary's record is damaged, and gives the error to raise."""
        loss = Loss(self.run, self.name, offset, offset + size, reason, tag, step)
        self.noticed.add(loss)
        return error_for(loss)

    def _gzipped(self, stored_bytes: int) -> gzipped.Gzipped:
        return gzipped.opened(self.location, self.version, stored_bytes)
