"""Learns what one file holds: from its index where that fits, else from every record."""

import dataclasses

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._format import events, framing, index
from summarystore._format.index import Index, TableBuilder, Tables
from summarystore._format.records import Chunk, Note, Scalar
from summarystore._format.scan import Damage, Record, scan
from summarystore._reader.discovery import EventFile
from summarystore._reader.loss import Loss

_FRAME_BYTES = framing.HEADER_BYTES + framing.FOOTER_BYTES
_HOP_BYTES = 256 << 10


@dataclasses.dataclass
class Stretch:
    """Records of one writer with consecutive numbers, `first` to `last`."""

    writer: str
    first: int
    last: int
    closed: bool = False
    """Whether the writer's very last record is among them."""


@dataclasses.dataclass(frozen=True)
class FileIndex:
    file: EventFile
    tables: Tables
    stretches: tuple[Stretch, ...]
    losses: tuple[Loss, ...] = ()
    cut_off: Loss | None = None
    """An unfinished last record, which is a loss unless the file is still being written."""
    scanner: "Scanner | None" = None
    """Present if every record was checked. It can go on where the file has grown."""


def index_file(file: EventFile, previous: FileIndex | None, *, check: bool) -> FileIndex:
    """With `check`, every record is read, whether or not the file has an index."""
    if previous is not None and previous.file == file and (previous.scanner or not check):
        return previous
    if not check and (found := index.find(file.read, file.size_bytes)):
        stretch = Stretch(found.writer, found.first_seq, found.seq, found.closed)
        return FileIndex(file, found.tables, (stretch,))
    scanner = previous and previous.scanner
    return (scanner if scanner and scanner.continues_in(file) else Scanner()).scan(file)


def check_between_chunks(indexed: FileIndex) -> FileIndex:
    """Checks the records that reading every summary would not touch."""
    if indexed.scanner:
        return indexed
    file, chunks = indexed.file, indexed.tables.chunks
    starts = np.append(0, chunks["offset"] + chunks["size"])
    ends = np.append(chunks["offset"], file.size_bytes)
    gaps: list[list[int]] = []
    for start, end in zip(
        starts[ends > starts].tolist(), ends[ends > starts].tolist(), strict=True
    ):
        if gaps and start - gaps[-1][1] < _HOP_BYTES:
            gaps[-1][1] = end
        else:
            gaps.append([start, end])
    if any(
        isinstance(found, Damage) for start, end in gaps for found in scan(file.read, end, start)
    ):
        return Scanner().scan(file)
    return indexed


class Scanner:
    """Fills a file's tables from the records' own headers."""

    def __init__(self) -> None:
        self._tables = TableBuilder()
        self._stretches: list[Stretch] = []
        self._damage: list[Damage] = []
        self._indexes: list[tuple[int, Index]] = []
        self._position = 0
        self._last_footer = b""

    def continues_in(self, file: EventFile) -> bool:
        """Whether `file` is what was scanned so far, with more after it."""
        size = len(self._last_footer)
        return (
            not self._damage
            and 0 < self._position < file.size_bytes
            and file.read(self._position - size, size) == self._last_footer
        )

    def scan(self, file: EventFile) -> FileIndex:
        cut_off, last = None, None
        for found in scan(file.read, file.size_bytes, self._position):
            if isinstance(found, Damage):
                if found.cut_off and found.end >= file.size_bytes:
                    cut_off = Loss(file.run, file.name, found.start, found.end, found.reason)
                else:
                    self._damage.append(found)
                continue
            last = found
            try:
                self._add(found)
            except CorruptDataError as error:
                self._damage.append(Damage(found.offset, _end(found), str(error)))
        if last is not None:
            self._position, self._last_footer = _end(last), framing.frame_footer(last.payload)
        losses = tuple(loss for damage in self._damage for loss in self._losses(file, damage))
        stretches = tuple(dataclasses.replace(stretch) for stretch in self._stretches)
        return FileIndex(file, self._tables.build(), stretches, losses, cut_off, self)

    def _add(self, record: Record) -> None:
        ours = events.decode(events.parse_event(record.payload))
        if ours is None:
            return
        content, tables = ours.content, self._tables
        if isinstance(content, Scalar):
            tables.add_scalars(
                [record.offset], ours.seq, [content], [index.order_json(content.order)]
            )
        elif isinstance(content, Chunk):
            size = _end(record) - record.offset
            tables.add_chunk(record.offset, size, ours.seq, content.array, content.box)
        elif isinstance(content, Note):
            tables.notes.append(content.fields)
        last = self._stretches[-1] if self._stretches else None
        if last is None or (last.writer, last.last + 1) != (ours.writer, ours.seq):
            self._stretches.append(last := Stretch(ours.writer, ours.seq, ours.seq))
        last.last = ours.seq
        if ours.type == "index":
            found = index.decode(record.payload)
            last.closed = found.closed
            if self._damage:
                self._indexes.append((record.offset, found))

    def _losses(self, file: EventFile, damage: Damage) -> list[Loss]:
        """One loss for each summary that an index places in the damaged bytes."""
        loss = Loss(file.run, file.name, damage.start, damage.end, damage.reason)
        named: dict[tuple[str, int], None] = {}
        for offset, found in () if damage.mended else self._indexes:
            for rows in found.tables.scalars, found.tables.chunks:
                offsets = rows["offset"] + (offset - found.offset)
                for row in rows[(offsets >= damage.start) & (offsets < damage.end)]:
                    tag = found.tables.series(int(row["series"]))[0]
                    named[tag, int(row["step"])] = None
        return [dataclasses.replace(loss, tag=tag, step=step) for tag, step in named] or [loss]


def _end(record: Record) -> int:
    return record.offset + len(record.payload) + _FRAME_BYTES
