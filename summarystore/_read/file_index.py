"""Learns what each file holds, as a `FileIndex`, without decoding any array.

There are three sources, and one is chosen for each file:

- A finished file of ours ends with an index, which `index_file` reads.
- In a bucket, the index of one segment also covers, or "rolls up", earlier segments. So
  `index_files` opens thousands of them with a few requests.
- Any other file is scanned record by record (see `scanner`): one that is unfinished, damaged,
  gzipped or another writer's.

An index does not show whether the records before it are intact. `check_file` finds that out, and
replaces the index by a scan if they are not.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._foreign import Plugin, sniff
from summarystore._format import gzipped, index
from summarystore._format.index import Index, Indexed
from summarystore._format.tables import TableBuilder, Tables
from summarystore._read import embeddings
from summarystore._read.embeddings import ProjectorFile
from summarystore._read.files import EventFile, map_files
from summarystore._read.losses import Loss
from summarystore._read.scanner import Scanner, Stretch
from summarystore._salvage.scan import Damage, scan_batches
from summarystore._storage import Location

# Checking a log this small costs next to nothing, so its damage is known from the start.
_CHECK_WHOLE_BYTES = 8 << 20
# In a bucket each file costs a request, however small it is.
_CHECK_WHOLE_SEGMENTS = 50
# Reading through less than this is cheaper than skipping it.
_MIN_SKIPPED_BYTES = 256 << 10
_FIRST_TAIL_BYTES = 64 << 10
_MAX_TAIL_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileIndex:
    """What one file holds, and what is wrong with it."""

    listed: EventFile
    """The file as discovery found it."""
    file: EventFile
    """The file to read records from. It is `listed`, or its content if that is gzipped."""
    tables: Tables
    stretches: tuple[Stretch, ...] = ()
    """The ranges of its records' sequence numbers, which show any gap. Other writers have none."""
    losses: tuple[Loss, ...] = ()
    cut_off: Loss | None = None
    """An unfinished last record, which is damage unless the file is still being written."""
    checked: bool = False
    """Whether the checksums of every record were tested."""
    scanner: Scanner | None = None
    """The scanner that made the tables, if one did. It can go on when the file has grown."""
    is_other_format: bool = False
    """The file has the name of an event file, and is something else."""
    error: SummaryStoreError | None = None
    """Why the file could not be read at all."""
    is_bucket_segment: bool = False
    """It is a segment of a long log in a bucket, and is read only for a value that is asked for."""

    @property
    def opened(self) -> float:
        """The time of the first record, which orders the files of other writers."""
        return self.scanner.opened if self.scanner else 0.0

    @property
    def plugins(self) -> dict[str, Plugin]:
        """The plugin of each of another writer's tags, if it holds for all the tag's values."""
        if self.scanner is None:
            return {}
        dialect = self.scanner.dialect
        return {tag: each for tag, each in dialect.plugins.items() if tag not in dialect.unclaimed}

    def continues(self, old: "FileIndex") -> bool:
        """Whether these tables start with those of `old`, so that only their ends are new."""
        return self.tables is old.tables or bool(self.scanner and self.scanner is old.scanner)


def index_files(
    root: Location, listed: Sequence[EventFile], known: Mapping[str, FileIndex]
) -> list[FileIndex]:
    """Index the files below `root`. Those that have not changed come back as `known` has them."""
    are_many = root.local_path is None and len(listed) > _CHECK_WHOLE_SEGMENTS
    is_small = not are_many and sum(file.size_bytes for file in listed) <= _CHECK_WHOLE_BYTES
    found: dict[str, FileIndex] = {}
    for file in listed:
        old = known.get(file.name)
        if old and _is_current(old, file) and (old.checked or not is_small):
            found[file.name] = old
    if are_many:
        new = [file for file in listed if file.name not in known]
        found.update((each.file.name, each) for each in _from_rollups(root, new))
    left = [file for file in listed if file.name not in found]
    indexed = map_files(root, lambda f: index_file(f, known.get(f.name), check=is_small), left)
    found.update((each.file.name, each) for each in indexed)
    return list(_with_inherited_plugins(found[file.name] for file in listed))


def index_file(listed: EventFile, previous: FileIndex | None, *, check: bool) -> FileIndex:
    """Index one file, going on from `previous` if it can. With `check`, test every record too."""
    if previous and _is_current(previous, listed):
        return check_file(previous) if check else previous
    try:
        if isinstance(listed, ProjectorFile):
            indexed = FileIndex(listed=listed, file=listed, tables=embeddings.tables_of(listed))
        elif found := index.find(listed.read, listed.size_bytes):
            indexed = _from_index(listed, found, found.own)
        elif previous and previous.scanner and previous.scanner.continues_in(listed):
            indexed = _from_scanner(listed, listed, previous.scanner)
        else:
            indexed = _scan(listed)
        return check_file(indexed) if check else indexed
    except SummaryStoreError as error:
        # What was readable a moment ago must not vanish because storage failed once.
        if previous and not previous.error:
            raise
        loss = listed.loss(str(error).rstrip("."), start=0, end=listed.size_bytes)
        empty = TableBuilder().build()
        return FileIndex(listed=listed, file=listed, tables=empty, losses=(loss,), error=error)


def _is_current(indexed: FileIndex, listed: EventFile) -> bool:
    return indexed.listed == listed and not indexed.error


# From an index.


def _from_index(
    file: EventFile, found: Index, described: Indexed, *, is_bucket_segment: bool = False
) -> FileIndex:
    stretch = Stretch(
        writer=found.writer,
        first=described.first_seq,
        last=described.last_seq,
        closed=found.closed and described is found.own,
    )
    return FileIndex(
        listed=file,
        file=file,
        tables=described.tables,
        stretches=(stretch,),
        is_bucket_segment=is_bucket_segment,
    )


def _from_rollups(root: Location, files: Iterable[EventFile]) -> Iterator[FileIndex]:
    """Index as many of a bucket's segments as possible from the few indexes that roll them up.

    Each turn fetches the indexes of the segments that no other is likely to cover, and crosses off
    all that they describe. A file that is not yielded has no index that fits, or no name that
    gives its place among a writer's files, and is left to `index_file`.
    """
    # The files that are still unknown, by the stem of a writer's names and then by number.
    unknown: dict[str, dict[int, EventFile]] = collections.defaultdict(dict)
    for file in files:
        if named := index.parse_name(file.name):
            stem, number = named
            unknown[stem][number] = file
    tail_bytes = _FIRST_TAIL_BYTES

    def fetch_index(file: EventFile) -> Index | None:
        """Ask for so much of the file's end that, going by the others, one request is enough."""
        nonlocal tail_bytes
        try:
            found = index.find(file.read, file.size_bytes, tail_bytes=tail_bytes)
        except SummaryStoreError:
            return None  # `index_file` meets the error again, and reports it.
        if found:
            index_bytes = file.size_bytes - found.own.size_bytes
            tail_bytes = max(tail_bytes, min(_MAX_TAIL_BYTES, index_bytes * 3 // 2))
        return found

    last_turn = index.MAX_LINKS + 3
    for turn in range(last_turn + 1):
        # The first turn fetches only a few, to learn how large an index is. The last takes all.
        wanted = [
            (stem, number)
            for stem, left in unknown.items()
            for number in (left if turn == last_turn else _uncovered(left, only_last=turn == 0))
        ]
        asked = [unknown[stem].pop(number) for stem, number in wanted]
        indexes = map_files(root, fetch_index, asked)
        for (stem, _), file, found in zip(wanted, asked, indexes, strict=True):
            if found is None:
                continue
            yield _from_index(file, found, found.own, is_bucket_segment=True)
            for earlier in found.earlier if stem.endswith(f".{found.writer}.") else ():
                # A file of another size is not the one that was rolled up.
                listed = unknown[stem].get(earlier.number)
                if listed and listed.size_bytes == earlier.size_bytes:
                    del unknown[stem][earlier.number]
                    yield _from_index(listed, found, earlier, is_bucket_segment=True)


def _uncovered(numbers: Collection[int], *, only_last: bool) -> Collection[int]:
    """The segments that end a round or have no successor, so that no other rolls them up."""
    ends_of_rounds = sorted(n for n in numbers if (n + 1) % index.ROUND == 0)
    ends = sorted(n for n in numbers if n + 1 not in numbers)
    return {*ends_of_rounds[-1:], *ends[-1:]} if only_last else {*ends_of_rounds, *ends}


# From a scan.


def _scan(listed: EventFile, plugins: Mapping[str, Plugin] | None = None) -> FileIndex:
    """Scan a file from its start, and find out on the way whether it is an event file at all."""
    file, flaw = listed, None
    head = file.read(0, min(file.size_bytes, sniff.HEAD_BYTES))
    if sniff.is_gzip(head):
        stream = gzipped.opened(listed.location, listed.version, listed.size_bytes)
        file = dataclasses.replace(listed, size_bytes=stream.size(), gzip_bytes=listed.size_bytes)
        head, flaw = file.read(0, sniff.HEAD_BYTES), stream.flaw
    empty = TableBuilder().build()
    other_format = FileIndex(
        listed=listed, file=file, tables=empty, checked=True, is_other_format=True
    )
    if sniff.holds_other_records(file.read, file.size_bytes, head):
        return other_format

    scanner = Scanner(file.name, plugins or {})
    indexed = _from_scanner(listed, file, scanner)
    if not scanner.record_count and sniff.is_something_else(file.name, head):
        return other_format
    if not scanner.record_count and (what := sniff.stands_in_for_events(head)):
        loss = file.loss(f"the file is {what}", start=0, end=file.size_bytes)
        return dataclasses.replace(indexed, losses=(loss,), cut_off=None)
    if flaw is None:
        return indexed
    reason = f"{flaw.reason} (at compressed byte {flaw.offset} of {listed.size_bytes})"
    loss = file.loss(reason, start=file.size_bytes, end=file.size_bytes)
    if flaw.cut_off:
        return dataclasses.replace(indexed, cut_off=indexed.cut_off or loss)
    return dataclasses.replace(indexed, losses=(*indexed.losses, loss))


def _from_scanner(listed: EventFile, file: EventFile, scanner: Scanner) -> FileIndex:
    scanner.scan(file)
    losses, cut_off = scanner.losses(file)
    return FileIndex(
        listed=listed,
        file=file,
        tables=scanner.tables.build(),
        stretches=tuple(map(dataclasses.replace, scanner.stretches)),  # The next scan changes them.
        losses=losses,
        cut_off=cut_off,
        checked=True,
        scanner=scanner,
    )


def _with_inherited_plugins(files: Iterable[FileIndex]) -> Iterator[FileIndex]:
    """Scan again each file whose tensors rely on a plugin that an earlier file of its run names.

    TensorFlow 1 names a tag's plugin once for each writer, and a writer can open several files.
    """
    of_runs: dict[str, dict[str, Plugin]] = collections.defaultdict(dict)
    for indexed in files:
        known = of_runs[indexed.file.run]
        if indexed.scanner and not indexed.scanner.dialect.unclaimed.isdisjoint(known):
            indexed = _scan(indexed.listed, known)
        if indexed.scanner:
            known.update(indexed.scanner.dialect.plugins)
        yield indexed


# Checking a file that was opened by its index.


def check_file(indexed: FileIndex, on_progress: Callable[[int], None] | None = None) -> FileIndex:
    """Test every record's checksums, and tell `on_progress` the size of each piece that is done.

    If nothing is damaged the index stands, which saves parsing the records.
    """
    if indexed.checked or indexed.error:
        return indexed
    if isinstance(indexed.file, ProjectorFile):
        return dataclasses.replace(indexed, losses=embeddings.check(indexed.file), checked=True)
    if _is_damaged(indexed.file, 0, indexed.file.size_bytes, on_progress):
        return _scan(indexed.listed)
    return dataclasses.replace(indexed, checked=True)


def check_between_chunks(indexed: FileIndex) -> FileIndex:
    """Test the records that are not chunks, for a caller that will read all the chunks anyway."""
    if indexed.is_bucket_segment:
        return indexed
    chunks = indexed.tables.chunks
    starts = np.append(0, chunks["offset"] + chunks["size"])
    return _check_spans(indexed, starts, np.append(chunks["offset"], indexed.file.size_bytes))


def check_calls(indexed: FileIndex, calls: np.ndarray) -> FileIndex:
    """Test the records of the calls that have these ids."""
    tables = indexed.tables.scalars, indexed.tables.chunks
    rows = np.concatenate([t[["offset", "size"]][np.isin(t["call"], calls)] for t in tables])
    starts, firsts = np.unique(rows["offset"], return_index=True)
    return _check_spans(indexed, starts, starts + rows["size"][firsts])


def _check_spans(indexed: FileIndex, starts: np.ndarray, ends: np.ndarray) -> FileIndex:
    """Test the records in these ascending ranges of bytes, and scan the file if one is damaged."""
    if indexed.checked or indexed.error or not indexed.file.is_event_file:
        return indexed
    spans: list[tuple[int, int]] = []
    for start, end in np.stack([starts, ends], axis=1)[ends > starts].tolist():
        if spans and start - spans[-1][1] < _MIN_SKIPPED_BYTES:
            start = spans.pop()[0]
        spans.append((start, end))
    if any(_is_damaged(indexed.file, start, end) for start, end in spans):
        return _scan(indexed.listed)
    return indexed


def _is_damaged(
    file: EventFile, start: int, end: int, on_progress: Callable[[int], None] | None = None
) -> bool:
    for found in scan_batches(file.read, end, start):
        if isinstance(found, Damage):
            return True
        if on_progress:
            on_progress(found.bounds[-1] - found.bounds[0])
    return False
