"""Learns what one file holds: from its index where that fits, else from every record."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._foreign import Plugin, sniff
from summarystore._format import index
from summarystore._format.index import Index, Indexed
from summarystore._format.table_builder import TableBuilder
from summarystore._format.tables import Tables
from summarystore._read import discovery, foreign, rollups
from summarystore._read.files import EventFile
from summarystore._read.loss import Loss
from summarystore._read.scanner import Scanner, Stretch
from summarystore._salvage.scan import Damage, scan_batches
from summarystore._storage import Location

Advance = Callable[[int], None]
"""Is told the size of each piece of a file that has been checked."""

_HOP_BYTES = 256 << 10
# Checking a log this small costs next to nothing, so its losses are known from the start.
_CHECK_WHOLE_BYTES = 8 << 20
# In a bucket each file costs a request, however small it is.
_CHECK_WHOLE_SEGMENTS = 50


@dataclasses.dataclass(frozen=True)
class FileIndex:
    listed: EventFile
    file: EventFile
    """The same as `listed`, unless that is gzipped."""
    tables: Tables
    stretches: tuple[Stretch, ...] = ()
    losses: tuple[Loss, ...] = ()
    cut_off: Loss | None = None
    """An unfinished last record, which is a loss unless the file is still being written."""
    checked: bool = False
    """Whether every record's checksums were."""
    scanner: Scanner | None = None
    """Present if the tables come from the records. It can go on where the file has grown."""
    is_decoy: bool = False
    """The file has the name of an event file, and is something else."""
    error: SummaryStoreError | None = None
    """Why the file could not be read at all."""
    is_one_of_many: bool = False
    """It is a segment of a long log in a bucket, and is read only for a value that is asked for."""

    @property
    def opened(self) -> float:
        """The time of the first record, which orders the files of other writers."""
        return self.scanner.opened if self.scanner else 0.0


def _ignore(size_bytes: int) -> None:
    pass


def index_files(
    root: Location, listed: Sequence[EventFile], known: Mapping[str, FileIndex]
) -> list[FileIndex]:
    """What each of the files holds. Those that have not changed come back as `known` has them."""
    are_many = root.local_path is None and len(listed) > _CHECK_WHOLE_SEGMENTS
    check = not are_many and sum(file.size_bytes for file in listed) <= _CHECK_WHOLE_BYTES
    found: dict[str, FileIndex] = {}
    for file in listed:
        old = known.get(file.name)
        is_same = old and (old.listed is file or old.listed == file)
        if old and is_same and not old.error and (old.checked or not check):
            found[file.name] = old
    each = functools.partial(discovery.each, root)
    if are_many:
        new = [file for file in listed if file.name not in known]
        for file, described_by, described in rollups.follow(new, each):
            found[file.name] = _from_index(file, described_by, described, is_one_of_many=True)
    left = [file for file in listed if file.name not in found]
    indexed = each(lambda file: index_file(file, known.get(file.name), check=check), left)
    found.update(zip([file.name for file in left], indexed, strict=True))
    return [found[file.name] for file in listed]


def _from_index(
    file: EventFile, described_by: Index, described: Indexed, *, is_one_of_many: bool = False
) -> FileIndex:
    closed = described_by.closed and described is described_by.own
    stretch = Stretch(described_by.writer, described.first_seq, described.last_seq, closed)
    return FileIndex(file, file, described.tables, (stretch,), is_one_of_many=is_one_of_many)


def index_file(listed: EventFile, previous: FileIndex | None, *, check: bool) -> FileIndex:
    """With `check`, every record is read, whether or not the file has an index."""
    if previous and previous.listed == listed and not previous.error:
        return checked(previous) if check else previous
    try:
        if not listed.is_event_file:
            return _of_embeddings(listed, check=check)
        if found := index.find(listed.read, listed.size_bytes):
            indexed = _from_index(listed, found, found.own)
            return checked(indexed) if check else indexed
        scanner = previous and previous.scanner
        if scanner and scanner.continues_in(listed):
            return _scanned(listed, listed, scanner)
        return _from_the_start(listed, {})
    except SummaryStoreError as error:
        # What was readable a moment ago must not vanish because storage failed once.
        if previous and not previous.error:
            raise
        loss = Loss(listed.run, listed.name, 0, listed.size_bytes, str(error).rstrip("."))
        return FileIndex(listed, listed, TableBuilder().build(), losses=(loss,), error=error)


def checked(indexed: FileIndex, advance: Advance = _ignore) -> FileIndex:
    """Checks every record. An index stands if nothing is damaged, which saves parsing them."""
    if indexed.checked or indexed.error:
        return indexed
    if not indexed.listed.is_event_file:
        return _of_embeddings(indexed.listed, check=True)
    if _finds_damage(indexed.file, [(0, indexed.file.size_bytes)], advance):
        return _from_the_start(indexed.listed, {})
    return dataclasses.replace(indexed, checked=True)


def check_between_chunks(indexed: FileIndex) -> FileIndex:
    """Checks the records that reading every summary would not touch."""
    if indexed.checked or indexed.error or indexed.is_one_of_many or not indexed.file.is_event_file:
        return indexed
    file, chunks = indexed.file, indexed.tables.chunks
    starts = np.append(0, chunks["offset"] + chunks["size"])
    ends = np.append(chunks["offset"], file.size_bytes)
    gaps: list[tuple[int, int]] = []
    for start, end in zip(
        starts[ends > starts].tolist(), ends[ends > starts].tolist(), strict=True
    ):
        if gaps and start - gaps[-1][1] < _HOP_BYTES:
            start = gaps.pop()[0]
        gaps.append((start, end))
    if _finds_damage(file, gaps, _ignore):
        return _from_the_start(indexed.listed, {})
    return indexed


def with_inherited_plugins(files: Iterable[FileIndex]) -> Iterator[FileIndex]:
    """Reads again those of a run's files whose tensors rely on a plugin named in an earlier one.

    TensorFlow 1 names a tag's plugin once for each writer, and a writer can open several files.
    """
    known: dict[str, Plugin] = {}
    for indexed in files:
        if indexed.scanner and not indexed.scanner.dialect.unclaimed.isdisjoint(known):
            indexed = _from_the_start(indexed.listed, known)
        if indexed.scanner:
            known.update(indexed.scanner.dialect.plugins)
        yield indexed


def _of_embeddings(config: EventFile, *, check: bool) -> FileIndex:
    tables, losses = foreign.embedding_tables(config, check=check)
    return FileIndex(config, config, tables, losses=losses, checked=check)


def _finds_damage(file: EventFile, spans: Iterable[tuple[int, int]], advance: Advance) -> bool:
    for start, end in spans:
        for found in scan_batches(file.read, end, start):
            if isinstance(found, Damage):
                return True
            advance(found.bounds[-1] - found.bounds[0])
    return False


def _from_the_start(listed: EventFile, plugins: Mapping[str, Plugin]) -> FileIndex:
    file, flaw, is_cut = listed, None, False
    head = file.read(0, min(file.size_bytes, sniff.HEAD_BYTES))
    if sniff.is_gzip(head):
        file, flaw, is_cut = listed.unzipped()
        head = file.read(0, sniff.HEAD_BYTES)
    if sniff.holds_other_records(file.read, file.size_bytes, head):
        return FileIndex(listed, file, TableBuilder().build(), checked=True, is_decoy=True)
    scanner = Scanner(file.name, plugins)
    indexed = _scanned(listed, file, scanner)
    if not scanner.record_count and sniff.is_something_else(file.name, head):
        return FileIndex(listed, file, indexed.tables, checked=True, is_decoy=True)
    if not scanner.record_count and (what := sniff.stands_in_for_events(head)):
        loss = Loss(file.run, file.name, 0, file.size_bytes, f"the file is {what}")
        return dataclasses.replace(indexed, losses=(loss,), cut_off=None)
    if flaw and is_cut:
        return dataclasses.replace(indexed, cut_off=indexed.cut_off or flaw)
    return dataclasses.replace(indexed, losses=(*indexed.losses, flaw)) if flaw else indexed


def _scanned(listed: EventFile, file: EventFile, scanner: Scanner) -> FileIndex:
    tables, stretches, losses, cut_off = scanner.scan(file)
    return FileIndex(listed, file, tables, stretches, losses, cut_off, True, scanner)
