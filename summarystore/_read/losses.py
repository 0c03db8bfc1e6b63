"""Works out what a run should hold and does not.

Damage is a result and not an exception: a `Loss` says where it is, and the rest of the log stays
readable. It comes to light in three ways. Indexing a file finds damaged bytes. Reading a summary
finds a damaged record that the file's own index had vouched for. And joining a run's files finds
what is absent without a trace: chunks, parts of a call, or whole files. `known_losses` gathers the
three, and reports each piece of damage once.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._format import records
from summarystore._read import grouping

if TYPE_CHECKING:  # These modules report a `Loss` themselves.
    from summarystore._read.file_index import FileIndex
    from summarystore._read.files import EventFile
    from summarystore._read.run_index import RunIndex

INCOMPLETE = "part of the array is missing"
TORN = "some values of one write are missing"


@dataclasses.dataclass(frozen=True)
class Loss:
    """Says where data is damaged or missing. What is not known about it is None.

    Attributes:
        run: The name of the run.
        file: The event file, relative to the reader's path.
        start: The first damaged byte of that file.
        end: The byte after the last damaged one.
        reason: What is wrong, in words.
        tag: The tag whose value is affected.
        step: The step of that value.
    """

    run: str
    file: str | None
    start: int | None
    end: int | None
    reason: str
    tag: str | None = None
    step: int | None = None

    def __str__(self) -> str:
        where = [self.file or f"run {self.run}"]
        if self.start is not None:
            where.append(f"bytes {self.start}-{self.end}")
        if self.tag is not None:
            where.append(f"tag {self.tag!r}")
        if self.step is not None:
            where.append(f"step {self.step}")
        return f"{', '.join(where)}: {self.reason}"


def error_for(loss: Loss) -> CorruptDataError:
    """Return the error that reading the damaged value raises."""
    error = CorruptDataError(f"{loss}. `summarystore extract` saves all that is intact.")
    error.loss = loss
    return error


def known_losses(index: RunIndex, *, live: bool, is_whole: bool) -> list[Loss]:
    """Return the damage to a run that is known so far.

    Args:
        index: The run.
        live: Leave out what may yet be written.
        is_whole: The reader was given the run's folder, and so should have its first file.
    """
    damaged, absent = index.cached(_from_the_index, live=live, is_whole=is_whole)
    # Each set is copied first, since another thread's read may add to it.
    noticed = [loss for indexed in index.files for loss in tuple(indexed.file.noticed)]
    known = {(loss.file, loss.tag, loss.step) for loss in damaged} if noticed else ()
    noticed = [loss for loss in noticed if (loss.file, loss.tag, loss.step) not in known]
    noticed.sort(key=lambda loss: (loss.file, loss.start, loss.tag or ""))
    named = {(loss.tag, loss.step) for loss in noticed}
    absent = [x for x in absent if x.reason != INCOMPLETE or (x.tag, x.step) not in named]
    return [*damaged, *noticed, *absent]


def is_being_written(files: Sequence[FileIndex]) -> bool:
    """Return whether a writer of ours has not closed. It may also have been killed."""
    stretches = [stretch for indexed in files for stretch in indexed.stretches]
    return bool({s.writer for s in stretches} - {s.writer for s in stretches if s.closed})


def _from_the_index(
    index: RunIndex, *, live: bool, is_whole: bool
) -> tuple[list[Loss], list[Loss]]:
    """The damaged bytes, and what is absent besides."""
    files = index.files
    damaged = [loss for indexed in files for loss in indexed.losses]
    damaged += [indexed.cut_off for indexed in files if indexed.cut_off and not live]
    absent = [*_missing_records(files, live=live, is_whole=is_whole), *_dropped_writes(files)]
    if live and index.hides_incomplete:
        return damaged, absent
    # `repair` leaves a note for each incomplete array that it has already reported.
    reported = {(loss.tag, loss.step) for loss in damaged}
    reported |= {(note.tag, note.step) for _, note in _notes(files, records.INCOMPLETE)}
    absent = [x for x in _incomplete_arrays(index) if (x.tag, x.step) not in reported] + absent
    steps = {loss.step for loss in damaged + absent}
    if None not in steps:  # Damage at an unknown step may be what tore any call.
        absent += [loss for loss in _torn_calls(index) if loss.step not in steps]
    return damaged, absent


def _missing_records(files: Sequence[FileIndex], *, live: bool, is_whole: bool) -> Iterator[Loss]:
    """Gaps in a writer's numbering that no damage explains, which are files that are not there."""
    found = [(stretch, indexed) for indexed in files for stretch in indexed.stretches]
    found.sort(key=lambda pair: (pair[0].writer, pair[0].first))
    for _, group in itertools.groupby(found, lambda pair: pair[0].writer):
        pairs = list(group)
        if live and not any(stretch.closed for stretch, _ in pairs):
            continue  # Segments are uploaded side by side, so a gap may yet be filled.
        expected, follows_damage = 0, False
        for stretch, indexed in pairs:
            is_damaged = bool(indexed.losses or indexed.cut_off)
            is_explained = follows_damage or (is_damaged and not stretch.from_marker)
            if stretch.first > expected and not is_explained and (is_whole or expected):
                count = stretch.first - expected
                reason = f"{count} record(s) that were written before these are missing"
                yield indexed.file.loss(reason)
            expected = max(expected, stretch.last + 1)
            follows_damage = is_damaged and not stretch.to_index


def _dropped_writes(files: Sequence[FileIndex]) -> Iterator[Loss]:
    """What the writer itself said that it could not store."""
    for file, note in _notes(files, records.DROPPED):
        cause = "its queue was full" if note.fields.get("reason") == "full" else "of an error"
        reason = f"the writer dropped {note.fields.get('count')} write(s) because {cause}"
        yield file.loss(reason, tag=note.tag, step=note.step)


def _incomplete_arrays(index: RunIndex) -> Iterator[Loss]:
    entries = index.entries
    for entry in np.flatnonzero(~entries["complete"]).tolist():
        file, series = index.files[entries["file"][entry]].file, entries["series"][entry]
        tag, step = index.series.values[series].tag, entries["step"].item(entry)
        yield file.loss(INCOMPLETE, tag=tag, step=step)


def _torn_calls(index: RunIndex) -> Iterator[Loss]:
    torn = np.flatnonzero(index.entries["torn"])
    files, steps, calls = (index.column(name, torn) for name in ("file", "step", "call"))
    noted = (note.fields.get("call") for _, note in _notes(index.files, records.TORN))
    reported = {call for call in noted if type(call) is int}
    for first in np.flatnonzero(grouping.firsts(steps, calls)).tolist():
        if calls.item(first) not in reported:
            yield index.files[files[first]].file.loss(TORN, step=steps.item(first))


def _notes(files: Sequence[FileIndex], event: str) -> Iterator[tuple[EventFile, records.Note]]:
    for indexed in files:
        yield from ((indexed.file, note) for note in indexed.tables.notes if note.event == event)
