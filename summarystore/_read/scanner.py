"""Fills a file's tables from the records' own headers."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from summarystore import _foreign as foreign
from summarystore._errors import CorruptDataError
from summarystore._foreign import Dialect, Plugin
from summarystore._format import codecs, events, index, records
from summarystore._format.framing import FOOTER_BYTES, HEADER_BYTES
from summarystore._format.records import Chunk, Note, Scalars
from summarystore._format.scalar_batches import ScalarScan, Taken
from summarystore._format.statistics import Block
from summarystore._format.table_builder import TableBuilder, spell
from summarystore._format.tables import Tables
from summarystore._read.damage import FileDamage, RecordNumber
from summarystore._read.files import EventFile
from summarystore._read.foreign import ForeignRows
from summarystore._read.loss import Loss
from summarystore._salvage.scan import Batch, Damage, scan_batches

_REMEMBERED_BYTES = 64
_MANY_RECORDS = 16
_BYTE = np.dtype(np.uint8)


@dataclasses.dataclass
class Stretch:
    """Records of one writer with consecutive numbers, `first` to `last`."""

    writer: str
    first: int
    last: int
    closed: bool = False
    """Whether the writer's very last record is among them."""
    from_marker: bool = True
    to_index: bool = True
    """Whether they begin, and end, as a finished file does."""


class Scanner:
    """Scans one file, and later what has been added to it."""

    def __init__(self, file_name: str, plugins: Mapping[str, Plugin]) -> None:
        self.dialect = Dialect(plugins)
        self.opened = 0.0
        self.record_count = 0
        self._tables = TableBuilder(file_name)
        self._foreign = ForeignRows(self._tables, self.dialect, file_name)
        self._scalars = ScalarScan(self._tables)
        self._stretches: list[Stretch] = []
        self._highest_seq: dict[str, int] = {}
        self._end_of_ours = 0
        self._damage = FileDamage()
        self._position = 0
        self._last_bytes = b""

    def continues_in(self, file: EventFile) -> bool:
        """Whether `file` is what was scanned so far, with more after it."""
        size = len(self._last_bytes)
        return (
            0 < size <= self._position < file.size_bytes
            and file.read(self._position - size, size) == self._last_bytes
        )

    def scan(
        self, file: EventFile
    ) -> tuple[Tables, tuple[Stretch, ...], tuple[Loss, ...], Loss | None]:
        """The tables, stretches and losses of the whole file, and its unfinished last record."""
        # Left empty by a scan that fails midway, so that the next starts afresh.
        last_bytes, self._last_bytes = self._last_bytes, b""
        self._damage.forget_from(self._position)
        for found in scan_batches(file.read, file.size_bytes, self._position):
            if isinstance(found, Damage):
                self._damage.add(found, self._last_number())
                continue
            self._add_batch(found)
            first, end = found.bounds[0], found.bounds[-1]
            self._position = found.offset + end
            last_bytes = found.data[max(first, end - _REMEMBERED_BYTES) : end]
        self._last_bytes = last_bytes
        stretches = tuple(dataclasses.replace(stretch) for stretch in self._stretches)
        return self._tables.build(), stretches, *self._damage.losses(file, self._tables.has_tag)

    def _last_number(self) -> RecordNumber | None:
        if not self._stretches:
            return None
        return RecordNumber(self._stretches[-1].writer, self._stretches[-1].last)

    def _add_batch(self, batch: Batch) -> None:
        view, bounds = memoryview(batch.data), batch.bounds
        if not self.record_count:
            self.opened = _time_of(view[bounds[0] + HEADER_BYTES : bounds[1] - FOOTER_BYTES])
        self.record_count += len(bounds) - 1
        for left in self._sift(batch):
            if isinstance(left, Taken):
                offset, end = (batch.offset + bounds[left.first + n] for n in (0, left.length))
                last = self._follow(offset, end, RecordNumber(left.writer, left.first_seq))
                last.last += left.length - 1
                continue
            start, end = bounds[left], bounds[left + 1]
            offset, payload = batch.offset + start, view[start + HEADER_BYTES : end - FOOTER_BYTES]
            try:
                self._add(offset, end - start, payload)
            except CorruptDataError as error:
                self._damage.refuse(offset, offset + end - start, str(error))

    def _sift(self, batch: Batch) -> Iterator[int | Taken]:
        """Adds the scalars that can be read in bulk. Gives ours, and the records left, in order."""
        left: Sequence[int] = self._foreign.add_plain_scalars(batch)
        if len(left) < _MANY_RECORDS or records.PLUGIN.encode() not in batch.data:
            return iter(left)
        runs = self._scalars.take(batch.data, np.array(batch.bounds), batch.offset)
        is_left = np.zeros(len(batch.bounds), bool)
        is_left[slice(len(left)) if isinstance(left, range) else left] = True
        for run in runs:
            is_left[run.first + 1 : run.first + run.length] = False
        by_first = {run.first: run for run in runs}
        return (by_first.get(number, number) for number in np.flatnonzero(is_left).tolist())

    def _add(self, offset: int, size: int, payload: memoryview) -> None:
        event = foreign.parse(payload)
        ours = events.decode(event)
        if ours is None:
            for refused in [] if events.is_ours(event) else self._foreign.add(offset, size, event):
                self._damage.refuse(offset, offset + size, refused.reason, refused.tag, event.step)
            return
        writer, seq, record_type, record = ours
        last = self._follow(offset, offset + size, RecordNumber(writer, seq), record_type)
        if isinstance(record, Scalars):
            self._tables.add_scalars(offset, [size], seq, [record])
        elif isinstance(record, Chunk):
            self._add_chunk(offset, size, seq, record)
        elif isinstance(record, Block):
            self._tables.add_block((offset, size, seq), record)
        elif isinstance(record, Note):
            self._tables.add_note(record)
        elif record_type == "index":
            found = index.decode(payload)
            last.closed = found.closed
            self._damage.name_from(found)

    def _follow(
        self, offset: int, end: int, number: RecordNumber, record_type: str = ""
    ) -> Stretch:
        """Puts a record of ours at the end of the last stretch, or of a new one."""
        last = self._stretches[-1] if self._stretches else None
        if last is None or (last.writer, last.last + 1) != number:
            last = self._start_stretch(offset, number, record_type == "marker")
        last.last, last.to_index, self._end_of_ours = number.seq, record_type == "index", end
        return last

    def _start_stretch(self, offset: int, number: RecordNumber, is_marker: bool) -> Stretch:
        highest, before, (writer, seq) = self._highest_seq, self._last_number(), number
        if before:
            highest[before.writer] = max(before.seq, highest.get(before.writer, 0))
        skips = not is_marker and seq > highest.get(writer, -1) + 1
        if skips and not self._damage.reaches_past(self._end_of_ours):
            self._damage.add(Damage(offset, offset, "whole records are missing here"), before)
        self._damage.close(number)
        self._stretches.append(Stretch(writer, seq, seq, from_marker=is_marker))
        return self._stretches[-1]

    def _add_chunk(self, offset: int, size: int, seq: int, chunk: Chunk) -> None:
        array, box, data, _ = chunk
        # Every element takes a byte or more, so this needs no dtype, which may be unknown here.
        try:
            codecs.check_size(box.codec, box.stored, _BYTE, size)
        except CorruptDataError as error:
            self._damage.refuse(offset, offset + size, str(error), array.tag, array.call.step)
        else:
            described = self._tables.describe(array)
            self._tables.add_chunk((offset, size, seq), described, box, spell(box), data)


def _time_of(payload: memoryview) -> float:
    try:
        time = foreign.parse(payload).wall_time
    except CorruptDataError:
        return 0.0
    return time if math.isfinite(time) else 0.0
