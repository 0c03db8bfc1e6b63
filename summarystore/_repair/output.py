"""Writes records as new event files, under names that keep TensorBoard's order of reading."""

import itertools
import posixpath
from collections.abc import Iterable, Iterator

from summarystore._errors import SummaryStoreError
from summarystore._format import framing
from summarystore._format.encoder import Encoder
from summarystore._format.events import Record
from summarystore._format.framing import Buffer
from summarystore._format.records import RESTART, Note
from summarystore._read.indexing import FileIndex
from summarystore._storage import Location

_WRITE_BYTES = 1 << 20
_MAX_NAME_CHARACTERS = 100
# A file of ours gets a new writer id, so it must not pass for a segment of the old writer.
_OUR_SUFFIX = ".repaired"


def require_no_log(folder: Location) -> None:
    found = folder.stat()
    if found and not found.is_folder:
        raise SummaryStoreError(f"{folder} is a file. Name a folder to write the repaired log to.")
    for entry in folder.walk() if found else ():
        if "tfevents" in entry.location.name:
            raise SummaryStoreError(
                f"{folder} already holds event files, such as {entry.relative}. TensorBoard would "
                "show the repaired files together with them: name a new folder."
            )


def name_of(index: FileIndex) -> str:
    """The name of a file's copy, which TensorBoard opens."""
    name = posixpath.basename(index.file.name).removesuffix(".gz")
    if "tfevents" in name:
        return name
    return f"events.out.tfevents.{max(0, int(index.opened))}.{name[:_MAX_NAME_CHARACTERS]}"


class Output:
    """The files of a repaired log, and how much is in them."""

    def __init__(self, folder: Location) -> None:
        self.files = self.records = self.size_bytes = 0
        self._folder = folder
        self._taken: set[str] = set()
        self._repeats: dict[str, Iterator[int]] = {}

    def write_foreign(self, run: str, name: str, payloads: Iterable[Buffer]) -> None:
        """Writes other writers' events, if there are any. The first must be a file version."""
        rest = iter(payloads)
        if (first := next(rest, None)) is not None:
            self._write(run, name, self._framed(itertools.chain([first], rest)))

    def write_ours(self, run: str, name: str, records: Iterable[Record]) -> None:
        """Writes our records, if there are any, as those of a new writer that closed."""
        encoder, rest = Encoder(), iter(records)
        record = next(rest, None)

        def one_file() -> Iterator[Buffer]:
            nonlocal record
            yield from encoder.begin()[1]
            while record is not None and not encoder.index_is_full:
                yield from encoder.record(record)
                self.records += 2 if isinstance(record, Note) and record.event == RESTART else 1
                record = next(rest, None)
            yield from encoder.end(closed=record is None)
            self.records += 3

        while record is not None:
            self._write(run, name.removesuffix(_OUR_SUFFIX) + _OUR_SUFFIX, one_file())

    def _framed(self, payloads: Iterable[Buffer]) -> Iterator[Buffer]:
        for payload in payloads:
            self.records += 1
            yield from framing.frame(payload)

    def _write(self, run: str, name: str, buffers: Iterable[Buffer]) -> None:
        path = wanted = posixpath.normpath(posixpath.join(run, name))
        while path.casefold() in self._taken:
            path = f"{wanted}.{next(self._repeats.setdefault(wanted, itertools.count(1))):06d}"
        self._taken.add(path.casefold())
        try:
            (self._folder / path).write(self._joined(buffers), overwrite=False, durable=True)
        except FileExistsError:
            raise SummaryStoreError(
                f"{self._folder / path} is in the way. Name a new folder."
            ) from None
        self.files += 1

    def _joined(self, buffers: Iterable[Buffer]) -> Iterator[Buffer]:
        pending = bytearray()
        for buffer in buffers:
            self.size_bytes += len(buffer)
            pending += buffer
            if len(pending) >= _WRITE_BYTES:
                yield pending
                pending = bytearray()
        yield pending
