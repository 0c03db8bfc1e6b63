"""Finds what is absent from a run without having left damaged bytes behind."""

import itertools
from collections.abc import Iterator, Sequence

from summarystore._format import records
from summarystore._read.indexing import FileIndex
from summarystore._read.loss import Loss


def is_being_written(files: Sequence[FileIndex]) -> bool:
    """Whether a writer of ours has not closed. It may also have been killed."""
    stretches = [stretch for file in files for stretch in file.stretches]
    return bool({s.writer for s in stretches} - {s.writer for s in stretches if s.closed})


def missing_records(
    run: str, files: Sequence[FileIndex], *, live: bool, whole: bool
) -> Iterator[Loss]:
    """Gaps in a writer's numbering that no damage explains: files that are not there.

    `whole` says that the reader was given the run's folder, and so should have its first file.
    """
    found = [(stretch, file) for file in files for stretch in file.stretches]
    found.sort(key=lambda pair: (pair[0].writer, pair[0].first))
    for _, group in itertools.groupby(found, lambda pair: pair[0].writer):
        pairs = list(group)
        if live and not any(stretch.closed for stretch, _ in pairs):
            continue  # Segments are uploaded side by side, so a gap may yet be filled.
        expected, is_torn = 0, False
        for stretch, file in pairs:
            is_damaged = bool(file.losses or file.cut_off)
            explained = is_torn or (is_damaged and not stretch.from_marker)
            if stretch.first > expected and not explained and (whole or expected):
                count = stretch.first - expected
                reason = f"{count} record(s) that were written before these are missing"
                yield Loss(run, file.file.name, None, None, reason)
            expected = max(expected, stretch.last + 1)
            is_torn = is_damaged and not stretch.to_index


def dropped_writes(run: str, files: Sequence[FileIndex]) -> Iterator[Loss]:
    """What the writer itself said that it could not store."""
    for file in files:
        for note in file.tables.notes:
            if note.event == records.DROPPED:
                count, why = note.fields.get("count"), note.fields.get("reason")
                cause = "its queue was full" if why == "full" else "of an error"
                reason = f"the writer dropped {count} write(s) because {cause}"
                yield Loss(run, file.file.name, None, None, reason, note.tag, note.step)


def known_to_be_incomplete(files: Sequence[FileIndex]) -> set[tuple[str, int]]:
    """The tags and steps whose missing parts `repair` has already reported."""
    return {
        (note.tag, note.step)
        for file in files
        for note in file.tables.notes
        if note.event == records.INCOMPLETE and note.tag is not None and note.step is not None
    }
