"""Splits event-file bytes into checksummed records, and goes on after damage.

Memory stays within a few blocks plus the largest record. Whatever is not returned as a record is
reported as `Damage`, so the two together cover the whole file.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from summarystore._format.scan_frames import FRAME_BYTES, HEADER_BYTES, Frames
from summarystore._format.scan_salvage import Salvager

_CONTEXT_RECORDS = 32


class Record(NamedTuple):
    """A payload that matches its checksum. `offset` is that of the frame around it."""

    offset: int
    payload: bytes | memoryview


@dataclass(frozen=True)
class Damage:
    """Bytes `start` to `end` hold no usable record.

    `cut_off` marks an unfinished last record, which a live writer may yet complete. `mended` marks
    a damaged header whose record was recovered all the same, and comes next.
    """

    start: int
    end: int
    reason: str
    cut_off: bool = False
    mended: bool = False


@dataclass(frozen=True)
class Batch:
    """Consecutive verified records: frame `i` is `data[bounds[i]:bounds[i + 1]]`.

    `offset` is where `data` starts in the file.
    """

    offset: int
    data: bytes
    bounds: list[int]

    def records(self, first: int = 0) -> Iterator[Record]:
        """Yields the records from number `first` on, without copying."""
        view, offset = memoryview(self.data), self.offset
        for start, end in zip(self.bounds[first:], self.bounds[first + 1 :], strict=False):
            yield Record(offset + start, view[start + HEADER_BYTES : end - 4])


def scan(read: Callable[[int, int], bytes], size: int, start: int = 0) -> Iterator[Record | Damage]:
    """Yields every intact record from `start` to `size`, and the damage between, in file order.

    `read(offset, size)` fetches bytes, and `start` must be the start of a frame.
    """
    for found in scan_batches(read, size, start):
        if isinstance(found, Batch):
            yield from found.records()
        else:
            yield found


def scan_batches(
    read: Callable[[int, int], bytes], size: int, start: int = 0
) -> Iterator[Batch | Damage]:
    """Like `scan`, for callers that handle many records at a time."""
    frames = Frames(read, size)
    salvager = Salvager(frames)
    position = start
    recent: Batch | None = None
    if start == 0 and (position := salvager.opening()):
        yield Damage(0, position, "the rest of a record whose start is lost")
    while position < frames.size:
        offset, data, bounds = frames.intact_from(position)
        if len(bounds) > 1:
            yield (recent := Batch(offset, data, bounds))
            position = offset + bounds[-1]
            continue
        length = salvager.mend(position)
        if length is not None:
            reason = "a record's header is damaged; the record was recovered"
            yield Damage(position, position + HEADER_BYTES, reason, mended=True)
            data = frames.get(position, length + FRAME_BYTES)
            yield (recent := Batch(position, data, [0, len(data)]))
            position += len(data)
            continue
        before = recent.records(max(0, len(recent.bounds) - 1 - _CONTEXT_RECORDS)) if recent else ()
        resume, torn = salvager.resume(position, (record.payload for record in before))
        end = resume if torn is None else torn
        if end > position:
            yield Damage(position, end, _reason(frames, position, end))
        if torn is not None:
            yield Damage(torn, resume, "the last record is cut off", cut_off=True)
        position = resume


def _reason(frames: Frames, start: int, end: int) -> str:
    length = frames.length_at(start)
    if length is None:
        if not any(frames.get(start, min(end - start, 64))):
            return "zeros in place of records"
        return "bytes that are not a record"
    if start + length + FRAME_BYTES > end:
        return "a record is cut short"
    return "a record fails its checksum"
