"""Makes a file's tables from its records, for a file whose index is absent or cannot be trusted.

`_salvage` splits the file into intact records and damage. The `Scanner` gives each value in those
records a row, whoever wrote it, and works out which summaries were in the damaged bytes.

Each of our records carries its writer's id and a sequence number. A gap in those numbers shows
which records are missing, and the file's own index, if it survived, says what they held.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from summarystore import _foreign as foreign
from summarystore._errors import CorruptDataError
from summarystore._foreign import Dashboard, Description, Dialect, Number, Plugin, Refused
from summarystore._format import codecs, events, index, records
from summarystore._format.headers import Series
from summarystore._format.records import Chunk, Note
from summarystore._format.tables import TableBuilder, Tables
from summarystore._kinds import dialects
from summarystore._read.files import EventFile
from summarystore._read.foreign import description_line
from summarystore._read.losses import Loss
from summarystore._read.scalar_scan import ScalarRun, ScalarScanner
from summarystore._salvage import evidence
from summarystore._salvage.frames import Batch, Frame
from summarystore._salvage.scan import Damage, scan_batches

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_REMEMBERED_BYTES = 64
# These bound the work of reading names out of damaged bytes.
_SEARCHED_BYTES = 64 << 10
_MAX_SEARCHES = 1000
# In a record this long, a flipped bit is unlikely to have hit the few bytes of the tag.
_LONG_BYTES = 4096


@dataclasses.dataclass(kw_only=True)
class Stretch:
    """Records of one writer with consecutive sequence numbers, from `first` to `last`."""

    writer: str
    first: int
    last: int
    closed: bool = False
    """Whether the writer's very last record is among them."""
    from_marker: bool = True
    """Whether they begin as a file of ours does."""
    to_index: bool = True
    """Whether they end as a finished file does."""


@dataclasses.dataclass(kw_only=True)
class _DamagedRange:
    """Damage, and what is known of the summaries that were there."""

    damage: Damage
    before: Stretch | None = None
    """A copy of the stretch of our records that had been read when the damage began."""
    after: Stretch | None = None
    """The stretch that begins after the damage."""
    names: list[tuple[str, int]] | None = None
    """The tag and step of each summary that was there, or None until they have been looked for."""
    is_partly_named: bool = False


@dataclasses.dataclass(kw_only=True)
class _MeshParts:
    """The parts that have been seen of a tag's latest mesh."""

    step: int
    group: int
    parts: set[int]


class Scanner:
    """Scans one file, and at each refresh only what has been appended to it.

    Attributes:
        tables: The rows found so far.
        stretches: Which of our records have been seen, in file order.
        dialect: What other writers' records have said about their tags.
        opened: The time of the first record.
        record_count: How many intact records there were.
    """

    def __init__(self, file_name: str, plugins: Mapping[str, Plugin]) -> None:
        self.tables = TableBuilder(file_name)
        self.stretches: list[Stretch] = []
        self.dialect = Dialect(plugins)
        self.opened = 0.0
        self.record_count = 0
        self._scalars = ScalarScanner(self.tables, self.dialect)
        self._meshes: dict[str, _MeshParts] = {}
        self._highest_seq: dict[str, int] = {}
        self._end_of_ours = 0
        self._damaged: list[_DamagedRange] = []
        self._awaiting_index: list[_DamagedRange] = []
        self._position = 0
        self._last_bytes = b""

    def continues_in(self, file: EventFile) -> bool:
        """Whether `file` is what was scanned so far, with more after it."""
        size = len(self._last_bytes)
        return (
            0 < size <= self._position < file.size_bytes
            and file.read(self._position - size, size) == self._last_bytes
        )

    def scan(self, file: EventFile) -> None:
        """Read from the end of the last intact record to the end of the file."""
        # A scan that fails midway leaves `_last_bytes` empty, so the next one starts afresh.
        last_bytes, self._last_bytes = self._last_bytes, b""
        # Damage with no record after it may have been a record that was still being written.
        while self._damaged and self._damaged[-1].damage.start >= self._position:
            self._damaged.pop()
        for found in scan_batches(file.read, file.size_bytes, self._position):
            if isinstance(found, Damage):
                self._add_damage(found)
                continue
            self._add_batch(found)
            start, end = found.bounds[0], found.bounds[-1]
            self._position = found.offset + end
            last_bytes = found.data[max(start, end - _REMEMBERED_BYTES) : end]
        self._last_bytes = last_bytes

    def _add_batch(self, batch: Batch) -> None:
        if not self.record_count:
            self.opened = _time_of(batch.frame(0))
        self.record_count += len(batch.bounds) - 1
        for left in self._scalars.take(batch):
            if isinstance(left, ScalarRun):
                stretch = self._extend_stretch(left.writer, left.first_seq, left.start, left.end)
                stretch.last += left.count - 1
                continue
            frame = batch.frame(left)
            try:
                self._add_record(frame)
            except CorruptDataError as error:
                self._refuse(frame, str(error))

    # Our own records.

    def _add_record(self, frame: Frame) -> None:
        event = foreign.parse(frame.payload)
        ours = events.decode(event)
        if ours is None:
            if not events.is_ours(event):
                self._add_foreign_event(frame, event)
            return
        stretch = self._extend_stretch(ours.writer, ours.seq, frame.offset, frame.end, ours.type)
        record = ours.record
        if ours.type == "index":
            found = index.decode(frame.payload)
            stretch.closed = found.closed
            self._name_damage_from(found)
        elif isinstance(record, Chunk) and (reason := _impossible_size(record, frame)):
            self._refuse(frame, reason, (record.array.tag, record.array.call.step))
        elif record is not None:
            self.tables.add(record, offset=frame.offset, size=frame.size, seq=ours.seq)

    def _extend_stretch(
        self, writer: str, seq: int, start: int, end: int, record_type: str = "scalars"
    ) -> Stretch:
        """Count a record of ours into the last stretch, or into a new one if it does not follow."""
        last = self.stretches[-1] if self.stretches else None
        if last is None or last.writer != writer or last.last + 1 != seq:
            highest, is_marker = self._highest_seq, record_type == "marker"
            if last:
                highest[last.writer] = max(last.last, highest.get(last.writer, 0))
            skips_numbers = not is_marker and seq > highest.get(writer, -1) + 1
            is_explained = self._damaged and self._damaged[-1].damage.end > self._end_of_ours
            if skips_numbers and not is_explained:
                reason = "whole records are missing here"
                self._add_damage(Damage(start=start, end=start, reason=reason))
            last = Stretch(writer=writer, first=seq, last=seq, from_marker=is_marker)
            self.stretches.append(last)
            # It is the latest damage that made this gap in the numbers.
            for damaged in self._damaged[-1:]:
                if damaged.names is None and damaged.after is None:
                    damaged.after = last
                    self._awaiting_index.append(damaged)
        last.last, last.to_index, self._end_of_ours = seq, record_type == "index", end
        return last

    # Other writers' records.

    def _add_foreign_event(self, frame: Frame, event: "Event") -> None:
        tables, shares = self.tables, _shares(event, frame.size)
        for found in self.dialect.describe(event):
            if isinstance(found, Number):
                tables.add_foreign_scalar(
                    offset=frame.offset,
                    slot=found.position,
                    step=event.step,
                    wall_time=event.wall_time,
                    series=tables.scalar_series(found.tag, found.dtype),
                    nonfinite=not found.finite,
                    bits=int.from_bytes(found.bits, "little"),
                    size=shares[found.position],
                )
            elif isinstance(found, Description):
                self._add_foreign_array(frame, event, found, shares[found.position])
            elif isinstance(found, Refused):
                self._refuse(frame, found.reason, (found.tag, event.step))
        if foreign.is_restart(event):
            fields = {"event": records.RESTART, "step": event.step, "offset": frame.offset}
            tables.add_note(Note(wall_time=event.wall_time, fields=fields, job=tables.foreign_job))

    def _add_foreign_array(
        self, frame: Frame, event: "Event", found: Description, share: int
    ) -> None:
        group = frame.offset + max(0, found.position)
        count = total = 1
        if found.dashboard == Dashboard.MESH:
            # TensorFlow writes a mesh's parts as separate events. They are joined as chunks are.
            mesh = self._meshes.get(found.tag)
            if mesh is None or mesh.step != event.step or found.part in mesh.parts:
                mesh = self._meshes[found.tag] = _MeshParts(
                    step=event.step, group=group, parts=set()
                )
            mesh.parts.add(found.part)
            group = mesh.group
            # If the writer does not say how many parts there are, the vertices complete the mesh.
            count, total = (1, found.parts) if found.parts else (int(found.part == 1), 1)
        # The parts of a mesh differ in their dtypes, yet must share a series.
        kind, dtype = dialects.KINDS[found.dashboard].kind, "" if found.part else found.dtype
        self.tables.add_foreign_value(
            offset=frame.offset,
            slot=found.position,
            size=share,
            step=event.step,
            wall_time=event.wall_time,
            series=self.tables.series(Series(tag=found.tag, kind=kind, dtype=dtype)),
            nonfinite=bool(found.stats and found.stats.nan_count + found.stats.inf_count),
            line=self.tables.line(description_line(found, frame.size - share)),
            group=int(self.tables.foreign_job, 16) ^ group,  # This keeps two files' groups apart.
            part=found.part,
            count=count,
            total=total,
        )

    # Damage, and the summaries that it took.

    def _add_damage(self, damage: Damage) -> None:
        before = dataclasses.replace(self.stretches[-1]) if self.stretches else None
        names: list[tuple[str, int]] | None = [] if damage.mended else None
        self._damaged.append(_DamagedRange(damage=damage, before=before, names=names))

    def _refuse(self, frame: Frame, reason: str, name: tuple[str, int] | None = None) -> None:
        """Report an intact record that makes no sense, or the value in it with this `name`."""
        start = frame.offset
        if name is None and self._damaged:
            last = self._damaged[-1]
            if not last.names and last.damage.end == start and last.damage.reason == reason:
                start = self._damaged.pop().damage.start  # A series of them is reported once.
        damage = Damage(start=start, end=frame.end, reason=reason)
        self._damaged.append(_DamagedRange(damage=damage, names=[name] if name else []))

    def _name_damage_from(self, found: index.Index) -> None:
        """Look up the missing sequence numbers. Unlike offsets, they survive inserted bytes."""
        for damaged in self._awaiting_index:
            before, after = damaged.before, damaged.after
            if not after or after.writer != found.writer or after.first <= found.own.first_seq:
                continue
            first = before.last + 1 if before and before.writer == after.writer else 0
            damaged.names = _names_in(found.own.tables, first, after.first)
            # The bytes may also have held the end of another file, which this index does not know.
            damaged.is_partly_named = before is not None and first < max(1, found.own.first_seq)
        self._awaiting_index.clear()

    def losses(self, file: EventFile) -> tuple[tuple[Loss, ...], Loss | None]:
        """Return the file's damage, and apart from it the unfinished last record if there is one.

        There is a `Loss` for each summary that can be named, and else one for the range of bytes.
        """
        unnamed = (d for d in self._damaged if d.names is None and (d.before or d.after))
        for damaged in itertools.islice(unnamed, _MAX_SEARCHES):
            self._name_damage_from_bytes(file, damaged)
        losses, cut_off = [], None
        for damaged in self._damaged:
            damage = damaged.damage
            loss = file.loss(damage.reason, start=damage.start, end=damage.end)
            named = [dataclasses.replace(loss, tag=t, step=step) for t, step in damaged.names or ()]
            if damage.cut_off:
                cut_off = named[0] if named else loss
            else:
                losses += named if named and not damaged.is_partly_named else [*named, loss]
        return tuple(losses), cut_off

    def _name_damage_from_bytes(self, file: EventFile, damaged: _DamagedRange) -> None:
        """With no index, read the tags and step from what is left of the first damaged record."""
        damage, size = damaged.damage, damaged.damage.end - damaged.damage.start
        remains = evidence.remains_of(file.read(damage.start, min(size, _SEARCHED_BYTES)))
        damaged.names = []
        if remains is None:
            return
        damaged.is_partly_named = size > remains.size
        # The damage may have hit a tag itself, so one that the file has nowhere else is doubtful.
        first, *others = remains.tags
        if damage.cut_off or self.tables.has_tag(first) or remains.size >= _LONG_BYTES:
            others = [tag for tag in others if damage.cut_off or self.tables.has_tag(tag)]
            damaged.names = [(tag, remains.step) for tag in (first, *others)]


def _time_of(frame: Frame) -> float:
    try:
        time = foreign.parse(frame.payload).wall_time
    except CorruptDataError:
        return 0.0
    return time if math.isfinite(time) else 0.0


def _impossible_size(chunk: Chunk, frame: Frame) -> str | None:
    """Say why the chunk's record cannot hold as many elements as its header claims."""
    # Every element takes a byte or more, so this needs no dtype, which may be unknown here.
    try:
        codecs.check_size(chunk.box.codec, chunk.box.stored, np.dtype(np.uint8), frame.size)
    except CorruptDataError as error:
        return str(error)
    return None


def _shares(event: "Event", size: int) -> list[int]:
    """Divide the bytes of a record among its values, in proportion to the size of each."""
    values = event.summary.value
    if len(values) < 2:
        return [size]
    ends = list(itertools.accumulate((value.ByteSize() + 2 for value in values), initial=0))
    return [b - a for a, b in itertools.pairwise(size * end // ends[-1] for end in ends)]


def _names_in(tables: Tables, first_seq: int, end_seq: int) -> list[tuple[str, int]]:
    """The tags and steps in these records. A block of statistics gives each tag's first step."""
    scalars, chunks, blocks = (
        rows[slice(*np.searchsorted(rows["seq"], [first_seq, end_seq]))] for rows in tables.rows
    )
    columns = ["seq", "slot", "series", "step"]
    values = sorted([*scalars[columns].tolist(), *chunks[columns].tolist()])
    names = [(tables.series(series).tag, step) for _, _, series, step in values]
    for block in blocks:
        steps = tables.tally(block)["first_step"].tolist()
        names += zip(tables.tags(block["tags"]), steps, strict=True)
    return list(dict.fromkeys(names))
