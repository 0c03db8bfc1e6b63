"""Reads the old files of one repaired run, and writes what its plan keeps as new event files.

Other writers' events are copied as bytes, unless something in them has to change. Our own records
are decoded, edited and encoded again, so that the copy has a fresh index and the current format.
The values of tags that must be put in order of step are set aside on the way, and written last.
"""

import contextlib
import dataclasses
import itertools
import os
import pickle
import posixpath
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING

import numpy as np

from summarystore import _foreign
from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._format import codecs, events, framing, records, stats, tables, wire
from summarystore._format.encoder import Encoder
from summarystore._format.events import Record
from summarystore._format.records import UNCOUNTED, Box, Call, Chunk, Note, Scalars, StockCopy
from summarystore._format.statistics import Block
from summarystore._repair.plan import FilePlan, RunPlan
from summarystore._salvage.scan import Batch, scan_batches
from summarystore._storage import Buffer, Location

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_SORTED_IN_MEMORY_BYTES = 32 << 20
_WRITE_BYTES = 1 << 20
# A file of ours gets a new writer id, so it must not pass for a segment of the old writer.
_OUR_SUFFIX = ".repaired"


def copy_run(
    plan: RunPlan,
    output: "RepairedLog",
    run: str,
    advance: Callable[[int], None],
    *,
    compress: bool | None,
) -> None:
    """Write the new run `run`. `advance` is told the size of each piece that has been read."""
    files = [file for file in plan.files if file.index.file.is_event_file]
    files_before = output.files
    if not files or (plan.is_empty and not plan.is_whole):
        return
    version = _foreign.file_version(files[-1].index.opened)
    with tempfile.SpooledTemporaryFile(_SORTED_IN_MEMORY_BYTES) as scratch:
        sorter = _Sorter(scratch)
        copier = _Copier(plan, sorter, advance, compress)
        for _, (first, *others) in itertools.groupby(files, _writers_of):
            # Our index speaks for a whole file, so other writers' events get a file of their own.
            if _has_foreign(first):
                output.write_foreign(run, first.name, copier.foreign_events(first))
            ours = itertools.chain.from_iterable(map(copier.our_records, [first, *others]))
            output.write_ours(run, first.name, copier.with_settled(_unless_only_openings(ours)))

        stretches = itertools.groupby(sorted(sorter.keys), lambda key: key.is_foreign)
        for number, (is_foreign, keys) in enumerate(stretches):
            name = f"{files[-1].name}.sorted{number:06d}"
            if is_foreign:
                output.write_foreign(run, name, itertools.chain([version], map(sorter.event, keys)))
            else:
                output.write_ours(run, name, copier.with_settled(map(sorter.record, keys)))
    if plan.is_whole and output.files == files_before:  # A run with nothing in it is still a run.
        output.write_foreign(run, files[0].name, [version])


def _has_foreign(file: FilePlan) -> bool:
    found = file.index.tables
    return not file.index.stretches or any(
        tables.is_foreign(rows).any() for rows in (found.scalars, found.chunks)
    )


def _writers_of(file: FilePlan) -> object:
    """Return a key that is equal for the segments of one writer, which become one file."""
    return object() if _has_foreign(file) else {stretch.writer for stretch in file.index.stretches}


def _unless_only_openings(rest: Iterator[Record]) -> Iterator[Record]:
    """Give nothing if the records say only that jobs began, which is not worth a file."""
    openings: list[Record] = []
    for record in rest:
        if not (isinstance(record, Note) and record.event == records.OPENED):
            return itertools.chain(openings, [record], rest)
        openings.append(record)
    return rest


@dataclasses.dataclass(kw_only=True, slots=True)
class _OldEvent:
    """An intact event of an old file.

    Attributes:
        payload: Its bytes, or None if it had to be mended and so must be encoded again.
        kept, moved: The plan's places that lie in it or near it.
    """

    offset: int
    size_bytes: int
    payload: Buffer | None
    event: "Event"
    kept: set[int]
    moved: set[int]


class _Copier:
    """Gives what stays of each old file, and hands the values that must move to the sorter."""

    def __init__(
        self,
        plan: RunPlan,
        sorter: "_Sorter",
        advance: Callable[[int], None],
        compress: bool | None,
    ) -> None:
        self._plan, self._sorter, self._advance, self._compress = plan, sorter, advance, compress
        self._seen: set[object] = set()
        self._unsettled = dict(plan.settled or {})
        # Merged runs become one job, or `current` would take one of them for a restart of another.
        self._job = os.urandom(8).hex() if plan.is_merged else None

    def _events(self, file: FilePlan) -> Iterator[_OldEvent]:
        source = file.index.file
        for batch in scan_batches(source.read, 0 if file.index.error else source.size_bytes):
            if not isinstance(batch, Batch):
                continue  # It is damage, which the report names.
            start, end = batch.offset + batch.bounds[0], batch.offset + batch.bounds[-1]
            kept, moved = (
                set(places[places.searchsorted(start) : places.searchsorted(end)].tolist())
                for places in (file.kept, file.moved)
            )
            for frame in batch.records():
                try:
                    payload, event = frame.payload, events.parse_event(frame.payload)
                except CorruptDataError:
                    try:  # Other writers store tags that are not UTF-8, which this escapes.
                        payload, event = None, _foreign.parse(frame.payload)
                    except CorruptDataError:
                        continue
                yield _OldEvent(
                    offset=frame.offset,
                    size_bytes=frame.size,
                    payload=payload,
                    event=event,
                    kept=kept,
                    moved=moved,
                )
            self._advance(end - start)

    def foreign_events(self, file: FilePlan) -> Iterator[Buffer]:
        """Yield the kept events of other writers, after the version that a file must start with."""
        rewriter = _foreign.Rewriter(file.index.plugins, self._plan.renames)
        version: Buffer | None = _foreign.file_version(file.index.opened)
        for number, old in enumerate(self._events(file)):
            event, what = old.event, old.event.WhichOneof("what")
            if what == "file_version" and not number:
                version = bytes(old.payload or event.SerializeToString())
            if events.is_ours(event):
                continue
            if what == "session_log":
                is_restart = event.session_log.status == event.session_log.START
                if self._plan.keeps_restarts if is_restart else self._plan.is_whole:
                    old.kept.add(old.offset)
            for position in range(len(event.summary.value)) if old.moved else ():
                if old.offset + position in old.moved:
                    tag, alone = rewriter.alone(event, position)
                    self._sorter.add(tag, event.step, event.wall_time, alone)
                    old.kept.remove(old.offset + position)
            if copy := rewriter.keep(old.payload, event, old.offset, old.kept):
                yield from [version, copy] if version else [copy]
                version = None
        if version and self._plan.is_whole:
            yield version

    def our_records(self, file: FilePlan) -> Iterator[Record]:
        """Yield our kept records, edited, less the scalars and previews of the sorted tags."""
        sorted_tags = self._plan.sorted_tags
        for record in map(self._edited, self._kept_records(file)):
            if isinstance(record, Scalars) and sorted_tags:
                for value in record.values:
                    if value.tag in sorted_tags:
                        alone = record.replace(values=[value])
                        self._sorter.add(value.tag, record.call.step, record.call.clock, alone)
                if others := [value for value in record.values if value.tag not in sorted_tags]:
                    yield record.replace(values=others)
            elif isinstance(record, StockCopy) and record.tag in sorted_tags:
                self._sorter.add(record.tag, record.call.step, record.call.clock, record)
            else:
                yield record

    def with_settled(self, kept: Iterable[Record]) -> Iterator[Record]:
        """Yield the records, and each job's `settled` note before the first of that job's."""
        for record in kept:
            if self._unsettled and (note := self._unsettled.pop(_job_of(record), None)):
                yield note
            yield record

    def _kept_records(self, file: FilePlan) -> Iterator[Record]:
        for old in self._events(file) if file.index.stretches else ():
            decoded = None
            with contextlib.suppress(CorruptDataError):
                decoded = events.decode(old.event)
            match decoded and decoded.record:
                case Scalars() as record:
                    numbered = enumerate(record.values, old.offset)
                    if values := [value for place, value in numbered if place in old.kept]:
                        yield record.replace(values=values)
                case Chunk() as chunk if old.offset in old.kept:
                    yield from self._kept_chunks(file, old, chunk)
                case Block() as block if len(rows := self._kept_rows(file, old.offset, block)):
                    yield rows
                case StockCopy() as preview if self._keeps_preview(file, preview):
                    yield preview
                case Note() as note:
                    yield from self._kept_note(file, note)
        for note in file.notes:
            yield from self._kept_note(file, note)

    def _kept_chunks(self, file: FilePlan, old: _OldEvent, chunk: Chunk) -> Sequence[Record]:
        """Return what stays of a chunk. One that must be decoded, and cannot be, is damage."""
        compress = chunk.box.codec == codecs.PLANES if self._compress is None else self._compress
        recode = codecs.compressed if compress else codecs.decompressed
        try:
            return list(map(recode, _without_items(chunk, file.replaced.get(old.offset, ()))))
        except CorruptDataError as error:
            tag, call = chunk.array.tag, chunk.array.call
            file.index.file.damaged(old.offset, old.size_bytes, str(error), tag, call.step)
            fields = {"event": records.INCOMPLETE, "tag": tag, "step": call.step}
            return [Note(wall_time=call.wall_time, fields=fields)]

    def _kept_rows(self, file: FilePlan, offset: int, block: Block) -> Block:
        positions = file.statistics.get((file.index.file.name, offset), np.zeros(0, np.intp))
        block = block.take(np.sort(positions))
        if self._plan.thinned_steps is None:
            return block
        (tags, numbers), mask = block.tag_numbers(), np.zeros(len(block), bool)
        steps = block.step
        for number, tag in enumerate(tags):
            wanted = self._plan.thinned_steps.get(self._plan.rename(tag), ())
            mask[numbers == number] = np.isin(steps[numbers == number], wanted)
        return block.take(mask)

    def _keeps_preview(self, file: FilePlan, preview: StockCopy) -> bool:
        """A plain copy of a run keeps even a preview whose array is lost."""
        is_plain_copy = self._plan.is_whole and self._plan.keeps_restarts
        is_wanted = is_plain_copy or self._plan.keeps_array(file.run, preview.tag, preview.call)
        return is_wanted and self._is_new(file.run, preview.call, hash(preview.value))

    def _kept_note(self, file: FilePlan, note: Note) -> Iterator[Note]:
        selection = self._plan.selection
        if note.event == records.RESTART:
            is_wanted = self._plan.keeps_restarts
        elif note.event == records.SETTLED:
            is_wanted = self._plan.settled is None  # Otherwise the plan has a new one.
        else:
            has_tag = note.tag is None or selection.has_tag(note.tag)
            is_wanted = has_tag and (note.step is None or selection.has_step(note.step))
        if type(tags := note.fields.get("tags")) is list and tags:
            tags = [tag for tag in tags if selection.has_tag(str(tag))]
            note = note.replace(fields={**note.fields, "tags": tags})
            is_wanted = is_wanted and bool(tags)
        if is_wanted and self._is_new(file.run, note.wall_time, repr(note.fields)):
            yield note

    def _is_new(self, *key: object) -> bool:
        """Tell a preview or a note from its copies. The plan does that only for the values."""
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _edited(self, record: Record) -> Record:
        """Give a record its new tags, job and count of summaries."""
        rename = self._plan.rename
        if not (self._plan.renames or self._plan.left_out or self._job):
            return record
        match record:
            case Scalars():
                values = [value.replace(tag=rename(value.tag)) for value in record.values]
                return record.replace(call=self._edited_call(record.call), values=values)
            case Chunk(array=array):
                call = self._edited_call(array.call)
                return record.replace(array=array.replace(call=call, tag=rename(array.tag)))
            case Block():
                rows = tuple(row.replace(tag=rename(row.tag)) for row in record.rows)
                return record.replace(rows=rows, job=self._job or record.job)
            case Note():
                fields = dict(record.fields)
                if record.tag is not None:
                    fields["tag"] = rename(record.tag)
                if type(tags := fields.get("tags")) is list:
                    fields["tags"] = [rename(tag) if type(tag) is str else tag for tag in tags]
                return record.replace(fields=fields, job=self._job or record.job)
            case StockCopy():
                tag, call = rename(record.tag), self._edited_call(record.call)
                value = record.value if tag == record.tag else _renamed_preview(record, tag)
                return record.replace(call=call, tag=tag, value=value)

    def _edited_call(self, call: Call) -> Call:
        """A call that lacks summaries on purpose must count fewer, or it would read as torn."""
        left_out = (
            0 if call.count == UNCOUNTED else self._plan.left_out.get((call.id, call.step), 0)
        )
        return call.replace(count=call.count - left_out, job=self._job or call.job)


def _job_of(record: Record) -> str:
    match record:
        case Note() | Block():
            return record.job
        case Chunk():
            return record.array.call.job
        case _:
            return record.call.job


def _without_items(chunk: Chunk, replaced: Collection[int]) -> Iterator[Chunk]:
    """Yield a chunk of a batch in pieces, with padding in place of the `replaced` items.

    Readers leave padding out, so the other chunks of the batch can stay as they are.
    """
    array, box = chunk.array, chunk.box
    items = range(box.start[0], box.start[0] + box.size[0]) if replaced else range(0)
    if box.codec == codecs.PADDING or not any(item in replaced for item in items):
        yield chunk
        return
    data, codec = None, codecs.RAW if box.codec == codecs.PLANES else box.codec
    for item in items:
        start, size = (item, *box.start[1:]), (1, *box.size[1:])
        if item in replaced:
            padding = Box(start=start, size=size, codec=codecs.PADDING)
            yield Chunk(array=array, box=padding, data=b"")
            continue
        if data is None:
            data = codecs.elements_of(chunk)
        own = slice(item - items.start, item - items.start + 1)
        # The statistics of what a reduced array was made from cannot be split among its items.
        measures = None
        if box.stats is not None and array.source is None:
            measures = stats.measures(data[own], ignores_inf=array.call.ignores_inf)
        piece = box.replace(
            start=start, size=size, codec=codec, names=box.names and box.names[own], stats=measures
        )
        yield Chunk(array=array, box=piece, data=codecs.encode(codec, data[own]))


def _renamed_preview(preview: StockCopy, tag: str) -> bytes:
    """Return the preview's stock value under its new tag."""
    if renamed := _foreign.renamed_value(preview.value, {preview.tag: tag}):
        return renamed
    # It lies under `<tag>/<lane>`, or else under a name of its plugin's, which stays.
    event = events.parse_event(wire.field(wire.SUMMARY, wire.field(wire.VALUE, preview.value)))
    value = event.summary.value[0]
    if value.tag.startswith(f"{preview.tag}/"):
        value.tag = tag + value.tag.removeprefix(preview.tag)
    return value.SerializeToString()


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True, order=True)
class _SortKey:
    tag: str
    step: int
    time: float
    offset: int  # In the sorter's file.
    is_foreign: bool


class _Sorter:
    """Keeps values in a temporary file, and only their keys in memory, until they can be sorted."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self.keys: list[_SortKey] = []

    def add(self, tag: str, step: int, time: float, value: Record | bytes) -> None:
        """Take one of our records, or another writer's event as bytes."""
        offset, is_foreign = self._scratch.tell(), isinstance(value, bytes)
        key = _SortKey(tag=tag, step=step, time=time, offset=offset, is_foreign=is_foreign)
        self.keys.append(key)
        pickle.dump(value, self._scratch)

    def record(self, key: _SortKey) -> Record:
        self._scratch.seek(key.offset)
        return pickle.load(self._scratch)

    def event(self, key: _SortKey) -> bytes:
        self._scratch.seek(key.offset)
        return pickle.load(self._scratch)


class RepairedLog:
    """Writes the new event files below `root`, and counts them, their records and their bytes."""

    def __init__(self, root: Location) -> None:
        self.files = self.records = self.size_bytes = 0
        self._root = root
        self._taken: set[str] = set()
        self._repeats: dict[str, Iterator[int]] = {}

    def write_foreign(self, run: str, name: str, payloads: Iterable[Buffer]) -> None:
        """Write other writers' events, if there are any. The first must be a file version."""
        rest = iter(payloads)

        def frames(first: Buffer) -> Iterator[Buffer]:
            for payload in itertools.chain([first], rest):
                self.records += 1
                yield from framing.frame(payload)

        if (first := next(rest, None)) is not None:
            self._write(run, name, frames(first))

    def write_ours(self, run: str, name: str, kept: Iterable[Record]) -> None:
        """Write our records, if there are any, as those of a new writer that closed.

        They take several files if the index of one would grow too large.
        """
        encoder, rest = Encoder(), iter(kept)
        record = next(rest, None)

        def one_file() -> Iterator[Buffer]:
            nonlocal record
            _, opening = encoder.begin()
            yield from opening
            while record is not None and not encoder.index_is_full:
                yield from encoder.record(record)
                # A restart is also written as the event that stock TensorBoard knows.
                is_restart = isinstance(record, Note) and record.event == records.RESTART
                self.records += 2 if is_restart else 1
                record = next(rest, None)
            yield from encoder.end(closed=record is None)
            self.records += 3  # The file's version, our marker and the index.

        while record is not None:
            self._write(run, name.removesuffix(_OUR_SUFFIX) + _OUR_SUFFIX, one_file())

    def _write(self, run: str, name: str, buffers: Iterable[Buffer]) -> None:
        # A repeated name gets a number, which keeps it next in TensorBoard's order of reading.
        path = wanted = posixpath.normpath(posixpath.join(run, name))
        while path.casefold() in self._taken:
            path = f"{wanted}.{next(self._repeats.setdefault(wanted, itertools.count(1))):06d}"
        self._taken.add(path.casefold())
        file = self._root / path
        try:
            file.write(self._in_large_pieces(buffers), overwrite=False, durable=True)
        except FileExistsError:
            raise SummaryStoreError(f"{file} is in the way. Name a new folder.") from None
        self.files += 1

    def _in_large_pieces(self, buffers: Iterable[Buffer]) -> Iterator[Buffer]:
        piece = bytearray()
        for buffer in buffers:
            self.size_bytes += len(buffer)
            piece += buffer
            if len(piece) >= _WRITE_BYTES:
                yield piece
                piece = bytearray()
        yield piece
