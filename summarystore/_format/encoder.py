"""Numbers one writer's records and lays them out as event files."""

import itertools
import os
import time
from collections.abc import Sequence

from summarystore._format import events, index
from summarystore._format.framing import Buffer
from summarystore._format.records import Chunk, Note, Scalar, StockCopy

# Bounds the memory that a writer's index takes, and so a file's entries: about 280,000.
_FULL_INDEX_BYTES = 16 << 20


class Encoder:
    """Every method returns the bytes that come next in the current file."""

    def __init__(self) -> None:
        self.writer = os.urandom(8).hex()
        self.size_bytes = 0
        self._opened = time.time()
        self._file_number = 0
        self._first_seq = self._seq = 0
        self._tables = index.TableBuilder()

    @property
    def index_is_full(self) -> bool:
        return self._tables.size_bytes >= _FULL_INDEX_BYTES

    def begin(self) -> tuple[str, list[Buffer]]:
        """Starts the next file. Its name sorts after those of every earlier writer and file."""
        name = f"events.out.tfevents.{self._opened:.6f}.{self.writer}.{self._file_number:08d}"
        self._file_number += 1
        self._first_seq, self.size_bytes, self._tables = self._seq, 0, index.TableBuilder()
        now = time.time()
        marker = events.marker(now, events.header(self.writer, self._seq, "marker"))
        return name, self._count(events.file_version(now) + marker)

    def scalars(self, batch: Sequence[Scalar]) -> list[Buffer]:
        orders = [index.order_json(scalar[2]) for scalar in batch]
        framed = events.scalars(self.writer, self._seq, batch, orders)
        offsets = list(itertools.accumulate(map(len, framed), initial=self.size_bytes))
        self._tables.add_scalars(offsets, self._seq, batch, orders)
        return self._count([b"".join(framed)], len(batch))

    def record(self, record: Chunk | StockCopy | Note) -> list[Buffer]:
        if isinstance(record, Chunk):
            buffers = events.chunk(self.writer, self._seq, record)
            size = sum(map(len, buffers))
            self._tables.add_chunk(self.size_bytes, size, self._seq, record.array, record.box)
        elif isinstance(record, StockCopy):
            buffers = events.preview(self.writer, self._seq, record)
        else:
            buffers = events.note(self.writer, self._seq, record)
            self._tables.notes.append(record.fields)
        return self._count(buffers)

    def end(self, *, closed: bool) -> list[Buffer]:
        """Ends the file with its index. `closed` says that no file follows."""
        tables = self._tables.build()
        found = index.Index(
            self.writer, self._first_seq, self._seq, self.size_bytes, closed, tables
        )
        return self._count(index.encode(found, time.time()))

    def _count(self, buffers: list[Buffer], records: int = 1) -> list[Buffer]:
        self._seq += records
        self.size_bytes += sum(map(len, buffers))
        return buffers
