"""Lays out one writer's records as event files. This is the entry to `_format` for writing."""

import os
import time
from collections.abc import Sequence

from summarystore._format import codecs, events, framing, index, records, scalars, statistics
from summarystore._format.events import Record
from summarystore._format.framing import Buffer
from summarystore._format.headers import ChunkLines
from summarystore._format.records import Chunk, Note, Scalars, StockCopy
from summarystore._format.statistics import Block
from summarystore._format.tables import TableBuilder

# This bounds the memory that a writer's index takes, and so a file's entries: about 200,000.
_FULL_INDEX_BYTES = 16 << 20


class Encoder:
    """Numbers a writer's records, and keeps the index of its current file.

    A file is `begin`, any number of calls of `record` and `scalars`, and `end`. Each returns the
    bytes that come next in the file, as buffers that refer to the records' data without a copy.
    The encoder does no I/O, so a caller may keep those buffers for as long as storing them takes.

    Args:
        job: The job of notes that name none.
        compresses: Whether compressed chunks may come. Every file then says that it is of format
            version 3, so that an older release refuses the whole log and not just parts of it.

    Attributes:
        writer: The random id in the names and headers of this encoder's files.
        job: The job of notes that name none. By default it is the writer id.
        size_bytes: The size of the current file so far.
    """

    def __init__(self, job: str | None = None, *, compresses: bool = False) -> None:
        self.writer = os.urandom(8).hex()
        self.job = job or self.writer
        self.size_bytes = 0
        self._version = records.COMPRESSED_VERSION if compresses else records.VERSION
        self._opened = time.time()
        self._file_number = -1
        self._first_seq = self._seq = 0
        self._tables = TableBuilder()
        self._rollup = index.Rollup()

    @property
    def index_is_full(self) -> bool:
        """Whether the file should be ended, however small it is."""
        return self._tables.size_bytes >= _FULL_INDEX_BYTES

    def begin(self) -> tuple[str, list[Buffer]]:
        """Start the next file, and return its name and its first bytes."""
        self._file_number += 1
        self._first_seq, self.size_bytes, self._tables = self._seq, 0, TableBuilder()
        now = time.time()
        marker = events.marker(self.writer, self._seq, now, self._version)
        buffers = events.file_version(now) + marker
        self._advance(_size(buffers))
        return index.file_name(self._opened, self.writer, self._file_number), buffers

    def scalars(self, batch: Sequence[Scalars]) -> list[Buffer]:
        """Encode the scalars of many calls. They are so small that they share one buffer."""
        payloads = scalars.encode(self.writer, self._seq, batch)
        sizes = [framing.HEADER_BYTES + len(each) + framing.FOOTER_BYTES for each in payloads]
        self._tables.add_scalars(batch, sizes, self.size_bytes, self._seq)
        joined = framing.frame_each(payloads)
        self._advance(len(joined), len(batch))
        return [joined]

    def record(self, record: Record) -> list[Buffer]:
        """Encode a record of any type."""
        lines = None
        match record:
            case Scalars():
                return self.scalars([record])
            case Chunk():
                if record.box.codec == codecs.PLANES:  # A repair copies these unannounced.
                    self._version = records.COMPRESSED_VERSION
                lines = ChunkLines.of(record.array, record.box)
                buffers = events.chunk(self.writer, self._seq, record, lines, self._version)
            case StockCopy():
                buffers = events.preview(self.writer, self._seq, record)
            case Block():
                record = record.compact()
                buffers = statistics.encode(self.writer, self._seq, record)
            case Note():
                record = record.replace(job=record.job or self.job)
                buffers = events.note(self.writer, self._seq, record)
        size = _size(buffers)
        self._tables.add(record, offset=self.size_bytes, size=size, seq=self._seq, lines=lines)
        self._advance(size)
        return buffers

    def end(self, *, closed: bool, rolls_up: bool = False) -> list[Buffer]:
        """End the file with its index.

        Args:
            closed: Whether this is the writer's last file.
            rolls_up: Whether the index may describe earlier files too, which saves a reader of a
                bucket many requests. It must be the same for all of a writer's files.
        """
        own = index.Indexed(
            number=self._file_number,
            size_bytes=self.size_bytes,
            first_seq=self._first_seq,
            last_seq=self._seq,
            tables=self._tables.build(),
        )
        *earlier, own = self._rollup.extend(own) if rolls_up else [own]
        whole = index.Index(writer=self.writer, closed=closed, own=own, earlier=earlier)
        buffers = index.encode(whole, time.time(), self._version)
        self._advance(_size(buffers))
        if rolls_up:
            self._rollup.finish(self.size_bytes)
        return buffers

    def _advance(self, size_bytes: int, record_count: int = 1) -> None:
        self._seq += record_count
        self.size_bytes += size_bytes


def _size(buffers: list[Buffer]) -> int:
    return sum(map(len, buffers))
