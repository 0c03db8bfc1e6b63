"""Splits an event file into intact records and damage, which together cover all of it.

A record is stored as a frame: a header with the payload's length and a checksum of that length,
the payload, and a checksum of the payload. `scan_batches` follows the lengths from frame to frame.
At a frame that is not intact, it tries three things in turn:

1. If only the header is damaged, the length can be guessed, and the payload's checksum proves the
   guess. Nothing is lost.
2. If the next intact frame begins just where the broken one says that it ends, only that record is
   lost. This is the usual case.
3. Otherwise the bytes that follow are searched for intact frames.

The search cannot simply take the first frame with good checksums. A payload may hold a whole event
file, because someone logged one as data, and its frames are as good as the real ones. Taking them
would invent values that the run never wrote. So the search looks at each *chain* of consecutive
intact frames, and asks whether it belongs to the file or was *nested* in a broken record. It has
three kinds of evidence:

- **Numbers.** Our records carry a writer's id and a sequence number. A chain that continues them
  is real.
- **Framing.** A broken record often still shows how long it was, which is its *claim*. A chain
  inside a claim is nested, unless the record was *torn*: its writer died midway and more was
  appended. A nested chain is also followed by the rest of the record around it, whereas a real one
  is followed by something like a header.
- **Content.** A real chain carries on the clock, tags and steps of the records on either side.

The bytes do not always settle the question, and docs/limits.md lists the cases that remain.
Memory stays within a few blocks plus the largest record, and time is linear in the file's size.
"""

import collections
import dataclasses
import itertools
import re
import struct
from collections.abc import Callable, Iterator, Sequence

from summarystore._cached import cached_property
from summarystore._format.boxes import CHUNK_BYTES
from summarystore._format.framing import FOOTER_BYTES, HEADER_BYTES, frame_footer
from summarystore._salvage import evidence
from summarystore._salvage.evidence import Sample
from summarystore._salvage.frames import (
    FRAME_BYTES,
    MAX_RECORD_BYTES,
    Batch,
    Frames,
    header_length,
    length_with_checksum,
)

# So many of the records before the damage, up to this size, are compared with what follows it.
_CONTEXT_RECORDS = 32
_CONTEXT_RECORD_BYTES = 256 << 10
# A chain is judged by so many records at each of its ends.
_SAMPLE_RECORDS = 12
_SAMPLE_BYTES = 1 << 20
_LOOKAHEAD_BYTES = 64 << 20
_LOOKAHEAD_CHAINS = 6
_FIRST_EVENT_BYTES = 128
# False headers may each claim most of the file, so testing long payloads has a budget.
_SHORT_PAYLOAD_BYTES = 4096
_FREE_CHECK_BYTES = 1 << 30
_CHECK_BYTES_PER_BYTE = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Damage:
    """Bytes `start` to `end` hold no usable record."""

    start: int
    end: int
    reason: str
    cut_off: bool = False
    """It is an unfinished last record, which a live writer may yet complete."""
    mended: bool = False
    """It is only a header. Its record was recovered all the same, and comes next."""


def scan_batches(
    read: Callable[[int, int], bytes], size: int, start: int = 0
) -> Iterator[Batch | Damage]:
    """Yield the intact records from `start` to `size`, and the damage between, in file order.

    `read(offset, size)` fetches bytes, and `start` must be the start of a frame.
    """
    frames = Frames(read, size)
    search = _Search(frames)
    position = start
    recent: list[bytes] = []
    if start == 0 and (position := search.first_real_record()):
        yield Damage(start=0, end=position, reason="the rest of a record whose start is lost")
    while position < frames.size:
        if batch := frames.intact_from(position):
            recent = [*recent, *_last_payloads(batch)][-_CONTEXT_RECORDS:]
            position = batch.offset + batch.bounds[-1]
            yield batch
            del batch  # It may be large, and must be gone before the next one is read.
        elif length := search.mended_length(position):
            reason = "a record's header is damaged; the record was recovered"
            yield Damage(start=position, end=position + HEADER_BYTES, reason=reason, mended=True)
            data = frames.get(position, length + FRAME_BYTES)
            yield Batch(offset=position, data=data, bounds=[0, len(data)])
            position += len(data)
        else:
            resumed, unfinished = search.resume(position, recent)
            end = resumed if unfinished is None else unfinished
            if end > position:
                yield Damage(start=position, end=end, reason=_reason(frames, position, end))
            if unfinished is not None:
                reason = "the last record is cut off"
                yield Damage(start=unfinished, end=resumed, reason=reason, cut_off=True)
            position = resumed


def _last_payloads(batch: Batch) -> Iterator[bytes]:
    for start, end in itertools.pairwise(batch.bounds[-_CONTEXT_RECORDS - 1 :]):
        if end - start <= _CONTEXT_RECORD_BYTES:
            yield batch.data[start + HEADER_BYTES : end - FOOTER_BYTES]


def _reason(frames: Frames, start: int, end: int) -> str:
    length = frames.length_at(start)
    if length is None:
        if not any(frames.get(start, min(end - start, 64))):
            return "zeros in place of records"
        return "bytes that are not a record"
    if start + length + FRAME_BYTES > end:
        return "a record is cut short"
    return "a record fails its checksum"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Claim:
    """The bytes that a broken record says are its own."""

    start: int
    end: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Chain:
    """Consecutive intact frames. The first event of a file always begins a new chain."""

    start: int
    end: int
    claim: _Claim | None
    """Of the broken frames passed on the way here, the one that reaches furthest."""
    starts_file: bool
    payloads: list[bytes]
    """Those of a few records at each end."""

    @property
    def is_endless(self) -> bool:
        """Whether it is too long to follow to its end, so that `end` is only where we stopped."""
        return self.end - self.start > _LOOKAHEAD_BYTES

    @cached_property
    def sample(self) -> Sample | None:
        return evidence.sample(self.payloads)


class _Search:
    """Finds the way on from each frame that is not intact, during one pass over a file.

    Wherever a method takes `before`, that describes the records before the damage. It is None if
    the file has lost its start.
    """

    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        self._chains: dict[int, _Chain] = {}
        self._wasted_bytes = 0

    def first_real_record(self) -> int:
        """Return 0, unless the file lost its start and now happens to open on a nested record."""
        head = self._frames.get(0, HEADER_BYTES + _FIRST_EVENT_BYTES)
        length = header_length(head)
        if length is None or evidence.starts_file(head[HEADER_BYTES : HEADER_BYTES + length]):
            return 0
        if not self._verifies(0, length) or (chain := self._chain_from(0)).is_endless:
            return 0
        # Plenty of sound files lack a first event, so only plain evidence counts here: what follows
        # is another of our writers, or it is a different log behind the end of a payload.
        following = self._chain_from(chain.end)
        own, after = chain.sample, following.sample
        if not own or not after or following.starts_file:
            return 0
        if (after.writer and after.writer != own.writer) or (
            not own.is_continued_by(after) and self._ends_in_payload(chain, following)
        ):
            return self._find_real_chain(chain.end, None, None)[0]
        return 0

    def mended_length(self, offset: int) -> int | None:
        """Return the length of the payload at `offset`, if only its header is damaged."""
        if self._frames.length_at(offset) is not None:
            return None
        return next((n for n in self._guess_lengths(offset) if self._verifies(offset, n)), None)

    def resume(self, offset: int, recent: Sequence[bytes]) -> tuple[int, int | None]:
        """Find the next real record after the broken frame at `offset`, which `recent` precede.

        Returns:
            That record's offset, or the file's size if there is none. Then the offset of a last
            record that is merely unfinished, if there is one.
        """
        if self._frames.size - offset < HEADER_BYTES:
            return self._frames.size, offset
        self._chains = {start: chain for start, chain in self._chains.items() if start > offset}
        claim = self._claim_at(offset)
        if claim and self._next_intact(offset + 1)[0] == claim.end:
            return claim.end, None
        return self._find_real_chain(offset + 1, claim, evidence.sample(recent))

    def _find_real_chain(
        self, position: int, claim: _Claim | None, before: Sample | None
    ) -> tuple[int, int | None]:
        """Go from chain to chain until one is real, and return what `resume` does."""
        size, earliest = self._frames.size, self._where_our_writer_resumes(position, before)
        holds_file = False  # Whether the record that `claim` describes is known to hold one.
        while True:
            chain = self._chain_from(position)
            if claim is None or claim.end <= chain.start:
                # A chain that starts just where the broken record ends is real, provided that the
                # chains before it left room for that record's checksum.
                if claim and position + FOOTER_BYTES <= claim.end == chain.start >= earliest:
                    return chain.start, None
                claim, holds_file = None, False
            if chain.claim and (claim is None or chain.claim.end > claim.end):
                claim = chain.claim
            if chain.start >= size:
                return size, claim.start if claim and claim.end > size else None
            around = claim if claim and claim.end > chain.start else None
            if self._opens_field(chain, around):
                holds_file = True
            elif chain.start >= earliest and self._is_real(chain, around, before, holds_file):
                return chain.start, None
            position = chain.end

    def _is_real(
        self, chain: _Chain, around: _Claim | None, before: Sample | None, holds_file: bool
    ) -> bool:
        """Weigh the evidence, strongest first. `around` is a claim over the chain's start."""
        own = chain.sample
        is_one_writer = bool(own and before and own.writer and own.writer == before.writer)
        if own and before and is_one_writer and own.seq > before.seq:
            return True
        # A chain wholly inside a claim is nested if it repeats our numbers, or if nothing was torn.
        is_enclosed = around is not None and chain.end < around.end
        if around and is_enclosed and (is_one_writer or not self._tears(chain, around, holds_file)):
            return False
        # What follows a nested file is the rest of the record around it. Damage can look like that
        # by chance, so a chain that fits its neighbours perfectly is still believed.
        last, following = self._across_small_damage(chain, by_content=before is None)
        if following and self._ends_in_payload(last, following):
            return not around and _fits_between(before, chain, following)
        if holds_file and not chain.starts_file and not self._ends_at_record(last):
            return bool(own and before and before.leads_to(own))
        return not self._is_out_of_place(chain, last, before)

    # The evidence of our sequence numbers.

    def _where_our_writer_resumes(self, position: int, before: Sample | None) -> int:
        """Return where a file of ours goes on, if it does within a chunk's worth of records, or 0.

        Such a file holds one writer's records, so any others before that point are nested.
        """
        if before and not before.writer:
            return 0
        passed, found, writer = 0, 0, None
        first_seen: dict[str, int] = {}
        while passed <= CHUNK_BYTES and position < self._frames.size:
            chain = self._chain_from(position)
            position, passed = chain.end, passed + chain.end - chain.start
            own = chain.sample
            if not own or not own.writer:
                continue
            if before:
                if own.writer == before.writer and own.seq > before.seq:
                    return 0 if chain.starts_file else chain.start
            elif chain.starts_file:
                writer = own.writer
            elif own.writer != writer:
                # With the start lost, the file's writer is the last to appear without a beginning.
                found, writer = first_seen.setdefault(own.writer, chain.start), own.writer
        return found

    # The evidence of framing.

    def _opens_field(self, chain: _Chain, around: _Claim | None) -> bool:
        """Whether the chain begins exactly where a field of bytes in a broken record does."""
        peek = self._frames.peek
        field = around and evidence.enclosing_field(peek, around.start + HEADER_BYTES, chain.start)
        if field:
            # If the record was torn at that very byte, the appended file outgrows the field.
            return field.holds_bytes and field.start == chain.start and chain.end <= field.end
        if not chain.starts_file or (around and self._frames.length_at(around.start) is not None):
            return False
        # The record's start is gone, but the bytes just before the chain may still open a field.
        last = self._frames.size - FOOTER_BYTES
        return any(chain.end <= end <= last for end in evidence.announced_ends(peek, chain.start))

    def _tears(self, chain: _Chain, claim: _Claim, holds_file: bool) -> bool:
        """Whether a chain wholly inside a claim was appended after that record was torn."""
        frames = self._frames
        # A payload cannot hold records that run past its end, so look for such an overrun.
        overruns, previous = False, chain
        for later in list(self._following(chain)):
            if later.start >= min(claim.end, frames.size):
                break
            if later.starts_file and later.start > previous.end:
                return False  # The tear is there, so what came before it was payload.
            overruns, previous = later.end >= claim.end, later
        if not overruns and self._is_boundary(claim.end):
            return False  # The record has its full length.
        field = evidence.enclosing_field(frames.peek, claim.start + HEADER_BYTES, chain.start)
        if field and field.end == chain.end:
            return False
        reaches_an_end = overruns or chain.end == frames.size
        if holds_file:
            return chain.starts_file and reaches_an_end
        # A payload holds only what was written before it, and only in a field of plain bytes.
        written = evidence.wall_time_at(frames.peek, claim.start + HEADER_BYTES)
        is_newer = bool(chain.sample and written is not None and chain.sample.first_time > written)
        cannot_hold = field is None or not field.holds_bytes
        return (is_newer or cannot_hold) if reaches_an_end else (is_newer and cannot_hold)

    def _across_small_damage(
        self, chain: _Chain, *, by_content: bool
    ) -> tuple[_Chain, _Chain | None]:
        """Return the last chain that is real or nested together with this one, and the next.

        Two chains go together if exactly one broken record lies between them. With `by_content`,
        they also do if they read as one log.
        """
        for later in self._following(chain):
            gap, own, after = later.start - chain.end, chain.sample, later.sample
            is_one_log = (
                by_content
                and own
                and after
                and not later.starts_file
                and own.is_continued_by(after)
                and not self._ends_in_payload(chain, later)
            )
            stated = self._frames.length_at(chain.end)
            lengths = itertools.chain([stated], self._guess_lengths(chain.end))
            if gap and not is_one_log and gap - FRAME_BYTES not in lengths:
                return chain, later
            chain = later
        return chain, None

    def _ends_in_payload(self, chain: _Chain, following: _Chain) -> bool:
        """Whether the bytes after the chain look like the end of a record that held it."""
        frames = self._frames
        next_header, _ = next(frames.headers_from(chain.end + 1), (frames.size, 0))
        ends = {following.start, next_header}
        return any(evidence.is_payload_tail(frames.peek, chain.end, end) for end in ends)

    def _ends_at_record(self, chain: _Chain) -> bool:
        """Whether the chain is followed by the file's end, or by the remains of another record."""
        frames = self._frames
        if chain.is_endless or frames.size - chain.end < HEADER_BYTES:
            return True
        if evidence.resembles_header(frames.peek, chain.end):
            return True
        # A short record may have lost only its header. Its payload then opens with the key of an
        # event's time, and matches the checksum just before the next chain.
        end = self._chain_from(chain.end).start
        start = max(chain.end, end - _SHORT_PAYLOAD_BYTES)
        data = frames.peek(start, end - start)
        payloads, footer = data[:-FOOTER_BYTES], data[-FOOTER_BYTES:]
        keys = re.finditer(b"\x09", payloads)
        return any(frame_footer(payloads[key.start() :]) == footer for key in keys)

    # The evidence of content.

    def _is_out_of_place(self, chain: _Chain, last: _Chain, before: Sample | None) -> bool:
        """Whether the log goes on after the chains from `chain` to `last`, as if without them."""
        first, final = chain.sample, last.sample
        if not first or not final:
            return False
        ends_well = self._ends_at_record(last)
        for later in self._following(last):
            after = later.sample
            if not after or later.starts_file:
                return False
            if before is None:
                return not ends_well and not final.leads_to(after)
            if not before.leads_to(after):
                continue  # This one may be nested too, so look further.
            if chain.starts_file and before.shares_tags_with(after):
                return not ends_well or not first.leads_to(after)
            if ends_well and before.precedes(first) and final.precedes(after):
                return False
            return not (before.leads_to(first) and final.leads_to(after))
        return False

    # Finding chains and claims.

    def _chain_from(self, offset: int) -> _Chain:
        """Return the first chain from `offset` on, or an empty one at the end of the file."""
        if offset in self._chains:
            return self._chains[offset]
        start, claim = self._next_intact(offset)
        head: list[bytes] = []
        tail: collections.deque[bytes] = collections.deque(maxlen=_SAMPLE_RECORDS)
        end, starts_file = start, False
        for payload in self._frames.payloads_from(start):
            is_first_event = len(payload) < _FIRST_EVENT_BYTES and evidence.starts_file(payload)
            if end == start:
                starts_file = is_first_event
            elif is_first_event:
                break
            if len(head) < _SAMPLE_RECORDS and end - start < _SAMPLE_BYTES:
                head.append(payload)
            elif len(payload) < _SAMPLE_BYTES:
                tail.append(payload)
            end += len(payload) + FRAME_BYTES
            if end - start > _LOOKAHEAD_BYTES:
                break
        if len(self._chains) > 4 * _LOOKAHEAD_CHAINS:
            del self._chains[next(iter(self._chains))]
        # The search must move on even from an empty chain, which a changing file can cause.
        chain = self._chains[offset] = _Chain(
            start=start,
            end=max(end, start + 1),
            claim=claim,
            starts_file=starts_file,
            payloads=[*head, *tail],
        )
        return chain

    def _following(self, chain: _Chain) -> Iterator[_Chain]:
        """Yield the next few chains, ending with an empty one if the file ends first."""
        for _ in range(_LOOKAHEAD_CHAINS):
            if chain.is_endless or chain.start >= self._frames.size:
                return
            chain = self._chain_from(chain.end)
            yield chain

    def _next_intact(self, offset: int) -> tuple[int, _Claim | None]:
        """Return the first intact frame from `offset` on, and the furthest claim on the way."""
        claim = None
        for start, length in self._frames.headers_from(offset):
            if self._verifies(start, length):
                return start, claim
            if claim is None or start + length + FRAME_BYTES > claim.end:
                claim = _Claim(start=start, end=start + length + FRAME_BYTES)
        return self._frames.size, claim

    def _claim_at(self, offset: int) -> _Claim | None:
        """Return what a broken frame claims: by its header, or by a guess that leads somewhere."""
        length = self._frames.length_at(offset)
        if length is None and offset:  # A file that lost its start need not open on a record.
            guesses = self._guess_lengths(offset)
            length = next((n for n in guesses if self._is_boundary(offset + n + FRAME_BYTES)), None)
        return None if length is None else _Claim(start=offset, end=offset + length + FRAME_BYTES)

    def _guess_lengths(self, offset: int) -> Iterator[int]:
        """Yield the lengths that a damaged header may have had.

        The payload's own fields imply some, the header's length may have survived, and its checksum
        determines one.
        """
        frames, start = self._frames, offset + HEADER_BYTES
        header = frames.get(offset, HEADER_BYTES)
        if len(header) < HEADER_BYTES:
            return
        stated, _, checksum = struct.unpack("<III", header)
        implied = [end - start for end in evidence.event_ends(frames.peek, start, frames.size)]
        for length in dict.fromkeys([*implied, stated, length_with_checksum(checksum)]):
            end = start + length + FOOTER_BYTES
            if not 0 < length <= MAX_RECORD_BYTES or end > frames.size:
                continue
            # A wrong guess can be huge and slow to test, so a long one must first lead somewhere.
            if length in implied or length <= _SHORT_PAYLOAD_BYTES or self._is_boundary(end):
                yield length

    def _is_boundary(self, offset: int) -> bool:
        return offset == self._frames.size or self._frames.length_at(offset) is not None

    def _verifies(self, offset: int, length: int) -> bool:
        """Test a payload's checksum, unless false lengths have used up the budget for long ones."""
        budget = _FREE_CHECK_BYTES + _CHECK_BYTES_PER_BYTE * offset
        if length > _SHORT_PAYLOAD_BYTES and self._wasted_bytes > budget:
            return False
        if offset + length + FRAME_BYTES > self._frames.size:
            return False
        if self._frames.verifies(offset, length):
            return True
        self._wasted_bytes += length
        return False


def _fits_between(before: Sample | None, chain: _Chain, later: _Chain) -> bool:
    """Whether the chain carries on the tags, steps and clock on both sides of it."""
    own, after = chain.sample, later.sample
    if not before or not own or chain.starts_file:
        return False
    return before.is_continued_by(own) and (after is None or own.leads_to(after))
