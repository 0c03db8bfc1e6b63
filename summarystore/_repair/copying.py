"""Reads the files of one repaired run, and writes what its plan keeps."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from summarystore import _foreign as foreign
from summarystore._errors import CorruptDataError
from summarystore._format import editing, events, records, tables
from summarystore._format.events import Record
from summarystore._format.framing import Buffer
from summarystore._format.records import Chunk, Note, Scalars, StockCopy
from summarystore._format.statistics import Block
from summarystore._read.selection import Selection
from summarystore._repair.output import Output, name_of
from summarystore._repair.plan import FilePlan, RunPlan
from summarystore._repair.sorting import Sorter
from summarystore._salvage.scan import Batch, scan_batches

_SESSION_START = 1


class RunCopier:
    """`advance` is told the size of each piece of the source that has been read."""

    def __init__(
        self, plan: RunPlan, selection: Selection, sorter: Sorter, advance: Callable[[int], None]
    ) -> None:
        self._plan, self._selection = plan, selection
        self._sorter, self._advance = sorter, advance
        self._is_whole = selection.takes_whole_runs
        self._seen: set[object] = set()
        # To `current`, one of the merged runs would otherwise be a restart of another.
        self._job = os.urandom(8).hex() if plan.is_merged else None

    def write(self, output: Output, run: str) -> None:
        files = [file for file in self._plan.files if file.index.file.is_event_file]
        before = output.files
        if not files or (self._plan.is_empty and not self._is_whole):
            return
        for _, group in itertools.groupby(files, _writer_of):
            group_files = list(group)
            name = name_of(group_files[0].index)
            # Our index speaks for a whole file, so other writers' records get a file of their own.
            if _has_foreign(group_files[0]):
                output.write_foreign(run, name, self._foreign_events(group_files[0]))
            kept = itertools.chain.from_iterable(map(self._our_records, group_files))
            output.write_ours(run, name, _unless_only_openings(kept))
        version = foreign.file_version(files[-1].index.opened)
        for number, (is_foreign, stretch) in enumerate(self._sorter.stretches()):
            name = f"{name_of(files[-1].index)}.sorted{number:06d}"
            if is_foreign:
                output.write_foreign(run, name, itertools.chain([version], stretch))
            else:
                output.write_ours(run, name, stretch)
        if self._is_whole and output.files == before:
            output.write_foreign(run, name_of(files[0].index), [version])

    def _events(
        self, file: FilePlan
    ) -> Iterator[tuple[int, Buffer | None, Any, set[int], set[int]]]:
        """Each event's offset, bytes (unless they need mending) and message, and the nearby places
        that are kept and moved.
        """
        source = file.index.file
        for batch in scan_batches(source.read, 0 if file.index.error else source.size_bytes):
            if not isinstance(batch, Batch):
                continue
            start, end = batch.offset + batch.bounds[0], batch.offset + batch.bounds[-1]
            kept, moved = (
                set(places[slice(*np.searchsorted(places, [start, end]))].tolist())
                for places in (file.kept, file.moved)
            )
            for offset, payload in batch.records():
                try:
                    yield offset, payload, events.parse_event(payload), kept, moved
                except CorruptDataError:
                    with contextlib.suppress(CorruptDataError):
                        yield offset, None, foreign.parse(payload), kept, moved
            self._advance(end - start)

    def _foreign_events(self, file: FilePlan) -> Iterator[Buffer]:
        scanner = file.index.scanner
        dialect = scanner.dialect if scanner else foreign.Dialect()
        plugins = {tag: p for tag, p in dialect.plugins.items() if tag not in dialect.unclaimed}
        rewriter = foreign.Rewriter(plugins, self._plan.renames)
        version: Buffer | None = foreign.file_version(file.index.opened)
        for number, (offset, payload, event, kept, moved) in enumerate(self._events(file)):
            what = event.WhichOneof("what")
            if what == "file_version" and not number:
                version = bytes(payload or event.SerializeToString())
            if events.is_ours(event):
                continue
            if what == "session_log":
                is_restart = event.session_log.status == _SESSION_START
                if self._plan.keeps_restarts if is_restart else self._is_whole:
                    kept.add(offset)
            for position in range(len(event.summary.value)) if moved else ():
                if offset + position in moved:
                    tag, alone = rewriter.alone(event, position)
                    self._sorter.add(tag, event.step, event.wall_time, alone)
                    kept.remove(offset + position)
            if copy := rewriter.keep(payload, event, offset, kept):
                yield from [version, copy] if version else [copy]
                version = None
        if version and self._is_whole:
            yield version

    def _our_records(self, file: FilePlan) -> Iterator[Record]:
        for record in self._kept_records(file):
            record = self._edited(record)
            if isinstance(record, Scalars) and self._plan.sorted_tags:
                record = record._replace(values=list(self._set_aside(record)))
                if not record.values:
                    continue
            elif isinstance(record, StockCopy) and record.tag in self._plan.sorted_tags:
                self._sorter.add(record.tag, record.call.step, record.call.clock, record)
                continue
            yield record

    def _set_aside(self, scalars: Scalars) -> Iterator[tuple[str, str, bytes, float]]:
        """Hands the values of sorted tags to the sorter, and gives the others."""
        call = scalars.call
        for value in scalars.values:
            if value[0] in self._plan.sorted_tags:
                self._sorter.add(value[0], call.step, call.clock, Scalars(call, [value]))
            else:
                yield value

    def _kept_records(self, file: FilePlan) -> Iterator[Record]:
        for offset, _, event, kept, _ in self._events(file) if file.index.stretches else ():
            try:
                decoded = events.decode(event)
            except CorruptDataError:
                continue
            record = decoded and decoded.record
            if isinstance(record, Scalars):
                if values := [v for n, v in enumerate(record.values) if offset + n in kept]:
                    yield record._replace(values=values)
            elif isinstance(record, Chunk):
                if offset in kept:
                    yield record
            elif isinstance(record, Block):
                if len(block := self._kept_rows(file, offset, record)):
                    yield block
            elif isinstance(record, StockCopy):
                if self._keeps_preview(file, record):
                    yield record
            elif isinstance(record, Note):
                yield from self._kept_note(file, record)
        for note in file.notes:
            yield from self._kept_note(file, note)

    def _kept_rows(self, file: FilePlan, offset: int, block: Block) -> Block:
        positions = file.view.keeps(file.index.file.name, offset)
        block = block.take(np.zeros(0, np.intp) if positions is None else np.sort(positions))
        if self._plan.steps is None:
            return block
        (tags, numbers), steps = block.tag_numbers(), block.step
        mask = np.zeros(len(block), bool)
        for number, tag in enumerate(tags):
            wanted = self._plan.steps.get(self._plan.rename(tag), ())
            mask[numbers == number] = np.isin(steps[numbers == number], wanted)
        return block.take(mask)

    def _keeps_preview(self, file: FilePlan, preview: StockCopy) -> bool:
        run, call = file.view.run, preview.call
        is_wanted = self._plan.keeps_array(run, preview.tag, call) or (
            self._is_whole and self._plan.keeps_restarts
        )
        return is_wanted and self._is_new(run, call, hash(preview.value))

    def _kept_note(self, file: FilePlan, note: Note) -> Iterator[Note]:
        chosen = self._selection
        if note.event == records.RESTART:
            is_wanted = self._plan.keeps_restarts
        else:
            is_wanted = (note.tag is None or chosen.has_tag(note.tag)) and (
                note.step is None or chosen.has_step(note.step)
            )
        if type(tags := note.fields.get("tags")) is list and tags:
            tags = [tag for tag in tags if chosen.has_tag(str(tag))]
            note, is_wanted = (
                note._replace(fields={**note.fields, "tags": tags}),
                is_wanted and bool(tags),
            )
        if is_wanted and self._is_new(file.view.run, note.wall_time, repr(note.fields)):
            yield note

    def _is_new(self, *key: object) -> bool:
        """A run may hold copies of its files. The plan knows only those of its values."""
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _edited(self, record: Record) -> Record:
        call = editing.call_of(record)
        if call and (left_out := self._plan.left_out.get((call.id, call.step))):
            record = editing.recounted(record, call.count - left_out)
        if self._job:
            record = _of_job(record, self._job)
        if not self._plan.renames:
            return record
        if isinstance(record, StockCopy):
            tag = self._plan.rename(record.tag)
            if value := foreign.renamed_value(record.value, {record.tag: tag}):
                return record._replace(tag=tag, value=value)
        return editing.renamed(record, self._plan.rename)


def _unless_only_openings(rest: Iterator[Record]) -> Iterator[Record]:
    """That a job began is not worth a file."""
    openings: list[Record] = []
    for record in rest:
        if not (isinstance(record, Note) and record.event == records.OPENED):
            return itertools.chain(openings, [record], rest)
        openings.append(record)
    return rest


def _of_job(record: Record, job: str) -> Record:
    if isinstance(record, Block):
        return dataclasses.replace(record, job=job)
    if isinstance(record, Note):
        return record._replace(job=job)
    if isinstance(record, Chunk):
        call = record.array.call._replace(job=job)
        return record._replace(array=dataclasses.replace(record.array, call=call))
    return record._replace(call=record.call._replace(job=job))


def _has_foreign(file: FilePlan) -> bool:
    found = file.index.tables
    return not file.index.stretches or any(
        tables.is_foreign(rows).any() for rows in (found.scalars, found.chunks)
    )


def _writer_of(file: FilePlan) -> object:
    """Is equal for the segments of one writer, which become one file."""
    return object() if _has_foreign(file) else {stretch.writer for stretch in file.index.stretches}
