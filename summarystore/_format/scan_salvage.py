"""Decides where reading resumes after damage.

Finding frames with two good checksums is not enough: a payload can hold a whole event file, whose
frames are just as good. So each chain of intact frames found after damage is judged by what lies
around it before it is believed.
"""

import functools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from summarystore._format import scan_clues as clues
from summarystore._format.scan_frames import (
    FRAME_BYTES,
    HEADER_BYTES,
    MAX_RECORD_BYTES,
    Frames,
    length_with_checksum,
)

_LOOKAHEAD_BYTES = 64 << 20
_LOOKAHEAD_CHAINS = 6
_SAMPLE_RECORDS = 16
_SAMPLE_BYTES = 1 << 20
# False headers may each claim most of the file. Checking them is rationed, to stay linear.
_FREE_CHECK_BYTES = 1 << 30
_CHECK_BYTES_PER_BYTE = 32
_ALWAYS_CHECKED_BYTES = 4096


@dataclass(frozen=True)
class _Claim:
    """The extent that a record which is not intact still claims."""

    start: int
    end: int


@dataclass(frozen=True)
class _Chain:
    """Consecutive intact frames. A file's first event always begins a new chain.

    `claim` reaches furthest among the broken frames passed on the way here, and `endless` means
    that the chain outran the lookahead.
    """

    start: int
    end: int
    claim: _Claim | None
    starts_file: bool
    endless: bool
    head: list[bytes]

    @functools.cached_property
    def sample(self) -> clues.Sample | None:
        return clues.sample(self.head)


def _further(one: _Claim | None, other: _Claim | None) -> _Claim | None:
    return one if other is None or (one is not None and one.end >= other.end) else other


class Salvager:
    """Finds the way on from frames that are not intact, for one pass over one file."""

    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        self._wasted_bytes = 0
        self._chains: dict[int, _Chain] = {}

    def mend(self, offset: int) -> int | None:
        """The length of the record at `offset`, if only its header is damaged."""
        if self._frames.length_at(offset) is None:
            for length in self._guess_lengths(offset):
                if self._verifies(offset, length):
                    return length
        return None

    def resume(self, offset: int, before: Iterable[bytes | memoryview]) -> tuple[int, int | None]:
        """Where the next real record after the broken frame at `offset` starts, or the file's size.

        Also gives the offset of a last record that is merely unfinished, if there is one. `before`
        holds the payloads that precede `offset`.
        """
        frames = self._frames
        if frames.size - offset < HEADER_BYTES:
            return frames.size, offset
        self._chains = {start: chain for start, chain in self._chains.items() if start > offset}
        claim = self._claim_at(offset)
        if claim and self._next_intact(offset + 1)[0] == claim.end:
            return claim.end, None
        context = clues.sample(before)
        position, holder = offset + 1, False
        while True:
            chain = self._chain_from(position)
            if claim is None or claim.end <= chain.start:
                if claim and claim.end == chain.start and self._is_clean_end(claim, position):
                    return chain.start, None
                claim, holder = None, False
            claim = _further(claim, chain.claim)
            if chain.start >= frames.size:
                return frames.size, claim.start if claim and claim.end > frames.size else None
            inside = claim if claim and claim.end > chain.start else None
            if self._opens_field(chain, inside):
                holder = True
            elif self._is_real(chain, inside, context, holder):
                return chain.start, None
            position = chain.end

    def _is_clean_end(self, claim: _Claim, position: int) -> bool:
        """Whether the chains inside `claim` stopped short of its end, as embedded ones must."""
        return position <= claim.end - 4

    def _guess_lengths(self, offset: int) -> Iterator[int]:
        """What is left of a header's length, of its checksum, and the payload's own framing."""
        frames, start = self._frames, offset + HEADER_BYTES
        header = frames.get(offset, HEADER_BYTES)
        if len(header) < HEADER_BYTES:
            return
        stated, _, checksum = struct.unpack("<III", header)
        implied = [end - start for end in clues.event_ends(frames.peek, start, frames.size)]
        for length in dict.fromkeys([*implied, stated, length_with_checksum(checksum)]):
            fits = 0 < length <= MAX_RECORD_BYTES and start + length + 4 <= frames.size
            # A wrong guess can be huge, so a long one must first lead somewhere.
            if fits and (
                length in implied
                or length <= _ALWAYS_CHECKED_BYTES
                or self._is_boundary(start + length + 4)
            ):
                yield length

    def _is_boundary(self, offset: int) -> bool:
        return offset == self._frames.size or self._frames.length_at(offset) is not None

    def _claim_at(self, offset: int) -> _Claim | None:
        frames = self._frames
        length = frames.length_at(offset)
        if length is not None:
            return _Claim(offset, offset + length + FRAME_BYTES)
        for length in self._guess_lengths(offset):
            if self._is_boundary(offset + length + FRAME_BYTES):
                return _Claim(offset, offset + length + FRAME_BYTES)
        return None

    def _verifies(self, offset: int, length: int) -> bool:
        allowance = _FREE_CHECK_BYTES + _CHECK_BYTES_PER_BYTE * offset
        if length > _ALWAYS_CHECKED_BYTES and self._wasted_bytes > allowance:
            return False
        if offset + length + FRAME_BYTES > self._frames.size:
            return False
        if self._frames.verifies(offset, length):
            return True
        self._wasted_bytes += length
        return False

    def _next_intact(self, offset: int) -> tuple[int, _Claim | None]:
        """The first intact frame from `offset` on, and the furthest claim on the way."""
        found, claim_start, claim_end = None, 0, 0
        for start, length in self._frames.headers_from(offset):
            if self._verifies(start, length):
                found = start
                break
            if start + length + FRAME_BYTES > claim_end:
                claim_start, claim_end = start, start + length + FRAME_BYTES
        claim = _Claim(claim_start, claim_end) if claim_end else None
        return self._frames.size if found is None else found, claim

    def _chain_from(self, offset: int) -> _Chain:
        """The first chain from `offset` on: an empty one at the end if there is none."""
        if offset not in self._chains:
            if len(self._chains) > 4 * _LOOKAHEAD_CHAINS:
                del self._chains[next(iter(self._chains))]
            self._chains[offset] = self._walk(*self._next_intact(offset))
        return self._chains[offset]

    def _walk(self, start: int, claim: _Claim | None) -> _Chain:
        head: list[bytes] = []
        end, first = start, False
        while end < self._frames.size and end - start <= _LOOKAHEAD_BYTES:
            base, data, bounds = self._frames.intact_from(end)
            if len(bounds) == 1:
                break
            for left, right in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
                begins = right - left < 128 and clues.starts_file(data[left + 12 : right - 4])
                if end == start:
                    first = begins
                elif begins:
                    return _Chain(start, end, claim, first, False, head)
                if end == start or (len(head) < _SAMPLE_RECORDS and end - start < _SAMPLE_BYTES):
                    head.append(data[left + HEADER_BYTES : right - 4])
                end = base + right
        if end == start:
            # The file changed under the search. Stepping on keeps the caller moving.
            end += 1
        return _Chain(start, end, claim, first, end - start > _LOOKAHEAD_BYTES, head)

    def _following(self, chain: _Chain) -> Iterator[_Chain]:
        """The next few chains, ending with an empty one if the file ends first."""
        for _ in range(_LOOKAHEAD_CHAINS):
            if chain.endless or chain.start >= self._frames.size:
                return
            chain = self._chain_from(chain.end)
            yield chain

    def _opens_field(self, chain: _Chain, inside: _Claim | None) -> bool:
        """Whether the chain begins exactly where a field of the broken record does."""
        peek = self._frames.peek
        field = inside and clues.container_of(peek, inside.start + HEADER_BYTES, chain.start)
        if field:
            # A file torn at that very byte, with another after it, outgrows the field.
            return field.start == chain.start and chain.end <= field.end
        return chain.starts_file and clues.opens_bytes_field(
            peek, chain.start, chain.end - chain.start
        )

    def _is_real(
        self, chain: _Chain, inside: _Claim | None, context: clues.Sample | None, holder: bool
    ) -> bool:
        """Whether the chain is the file's own. `holder`: the claim is known to hold a file."""
        own = chain.sample
        if own and context and own.writer and own.writer == context.writer:
            if own.seq > context.seq:
                return True
            if inside and chain.end < inside.end:
                return False
        if inside and chain.end < inside.end and not self._interrupts(chain, inside, holder):
            return False
        if self._is_between_one_writers_records(chain, context):
            return False
        if self._ends_in_payload_tail(chain):
            return self._fits_in(chain, context)
        return not self._is_stranger(chain, context)

    def _interrupts(self, chain: _Chain, claim: _Claim, holder: bool) -> bool:
        """Whether a chain wholly inside a claim shows that the claiming record was cut short."""
        frames = self._frames
        later = [other for other in self._following(chain) if other.start < frames.size]
        overrun = any(other.start < claim.end <= other.end for other in later)
        if not overrun and self._is_boundary(claim.end):
            return False
        field = clues.container_of(frames.peek, claim.start + HEADER_BYTES, chain.start)
        if field and field.end == chain.end:
            return False
        if holder:
            return chain.starts_file and (overrun or chain.end == frames.size)
        # A payload can only hold what was written before it.
        written = clues.wall_time_at(frames.peek, claim.start + HEADER_BYTES)
        newer = bool(chain.sample and written is not None and chain.sample.first_time > written)
        holds_bytes = field is not None and field.holds_bytes
        if overrun or chain.end == frames.size:
            return newer or not holds_bytes
        return newer and not holds_bytes

    def _is_between_one_writers_records(self, chain: _Chain, context: clues.Sample | None) -> bool:
        """Whether one of our files goes on after this chain, which another writer made."""
        writer = chain.sample.writer if chain.sample else None
        if context and not context.writer:
            return False
        for later in self._following(chain):
            if not later.sample or not later.sample.writer or later.starts_file:
                continue
            if later.sample.writer == writer:
                continue
            if context:
                if later.sample.writer == context.writer and later.sample.seq > context.seq:
                    return True
            else:
                # With the start lost, all there is to go by is whose records come next.
                return later.start == self._chain_from(chain.end).start and (
                    self._is_torn_within_chunk(chain, later)
                )
        return False

    def _is_torn_within_chunk(self, chain: _Chain, later: _Chain) -> bool:
        """Whether one of our records, not the first of its file, ends soon after the chain."""
        return later.start - chain.end >= 4 and any(self._frames.peek(later.start - 4, 4))

    def _ends_in_payload_tail(self, chain: _Chain) -> bool:
        """Whether the chain, continued over records damaged in place, ends as a payload does."""
        for later in self._following(chain):
            gap = later.start - chain.end
            if gap and self._frames.length_at(chain.end) != gap - FRAME_BYTES:
                torn = later.claim.start if later.claim else later.start
                return any(
                    clues.is_payload_tail(self._frames.peek, chain.end, end)
                    for end in {later.start, torn}
                )
            chain = later
        return False

    def _fits_in(self, chain: _Chain, context: clues.Sample | None) -> bool:
        """Whether the chain carries on the tags and the clock of the records before it."""
        own = chain.sample
        return bool(
            own
            and context
            and not chain.starts_file
            and own.tags & context.tags
            and context.last_time < own.first_time
        )

    def _is_stranger(self, chain: _Chain, context: clues.Sample | None) -> bool:
        """Whether the log goes on after this chain, whose times and tags have no place in it."""
        own = chain.sample
        if not own or not context or own.tags & context.tags:
            return False
        for later in self._following(chain):
            after = later.sample
            if later.starts_file:
                return False
            if after and after.tags & context.tags and not after.tags & own.tags:
                return context.last_time <= after.first_time and (
                    chain.starts_file
                    or own.last_time < context.last_time
                    or own.first_time > after.first_time
                )
        return False
