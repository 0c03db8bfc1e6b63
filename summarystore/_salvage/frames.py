"""Tests the frames of one event file, and searches damaged bytes for their headers.

`Frames` is what `scan` reads the file through. The functions after it do the arithmetic on
checksums that makes searching fast, and that recovers a length from its checksum.
"""

import bisect
import dataclasses
import functools
import struct
from collections.abc import Callable, Iterator

import numpy as np
from crc32c import crc32c

from summarystore._format.framing import FOOTER_BYTES, HEADER_BYTES, mask, masks, unmask

FRAME_BYTES = HEADER_BYTES + FOOTER_BYTES
MAX_RECORD_BYTES = 2**31 - 1  # Protocol buffers cannot be longer.

_BLOCK_BYTES = 4 << 20
_CACHED_BLOCKS = 3
_SEARCH_BYTES = 256 << 10
_TRUSTED_BYTES = 64 << 20
_HEADER = struct.Struct("<QI")
_U32 = struct.Struct("<I")


@dataclasses.dataclass(kw_only=True, slots=True)
class Frame:
    """An intact record, which lies from `offset` to `end` in its file."""

    offset: int
    end: int
    payload: memoryview

    @property
    def size(self) -> int:
        return self.end - self.offset


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """Consecutive intact records, of which number `i` is `data[bounds[i] : bounds[i + 1]]`."""

    offset: int
    """Where `data` starts in the file."""
    data: bytes
    bounds: list[int]

    def frame(self, number: int) -> Frame:
        start, end = self.bounds[number], self.bounds[number + 1]
        payload = memoryview(self.data)[start + HEADER_BYTES : end - FOOTER_BYTES]
        return Frame(offset=self.offset + start, end=self.offset + end, payload=payload)

    def records(self) -> Iterator[Frame]:
        """Yield the records without copying them."""
        return map(self.frame, range(len(self.bounds) - 1))

    def number_at(self, offset: int) -> int | None:
        """Return the number of the record that starts at this offset in the file, if one does."""
        number = bisect.bisect_left(self.bounds, offset - self.offset)
        is_there = number < len(self.bounds) - 1 and self.bounds[number] == offset - self.offset
        return number if is_there else None


class Frames:
    """One file's bytes behind a cache of a few blocks.

    Attributes:
        size: That of the file. It shrinks if a read shows that the file is shorter.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self.size = size
        self._read = read
        self._blocks: list[tuple[int, bytes]] = []
        self._lengths: dict[bytes, int] = {}  # Most headers recur, and are tested only once.
        self._last_batch: Batch | None = None
        self._searched: dict[int, tuple[list[int], list[int]]] = {}

    def _fetch(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        data = bytes(self._read(offset, size)) if size > 0 else b""
        if len(data) < size:
            self.size = offset + len(data)
        return data

    def _block(self, offset: int, size: int) -> tuple[int, bytes]:
        """Return the offset and bytes of a block that has this range, as far as the file does."""
        end = min(offset + size, self.size)
        for block in reversed(self._blocks):
            if block[0] <= offset and end <= block[0] + len(block[1]):
                return block
        if size > _BLOCK_BYTES:
            # With the next header too, a run of large records takes one read each.
            self._blocks = []
            block = offset, self._fetch(offset, size + HEADER_BYTES)
            self._blocks = [block]
        else:
            block = offset, self._fetch(offset, _BLOCK_BYTES)
            self._blocks = [*self._blocks[1 - _CACHED_BLOCKS :], block]
        return block

    def get(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes at `offset`."""
        base, data = self._block(offset, size)
        return data[offset - base : offset - base + size]

    def peek(self, offset: int, size: int) -> bytes:
        """Return a few bytes that may lie far away, and leave the cache as it is."""
        for base, data in self._blocks:
            if base <= offset and min(offset + size, self.size) <= base + len(data):
                return data[offset - base : offset - base + size]
        return self._fetch(offset, size)

    def length_at(self, offset: int) -> int | None:
        """Return the payload length that a valid header at `offset` states, or None."""
        return header_length(self.peek(offset, HEADER_BYTES))

    def verifies(self, offset: int, length: int) -> bool:
        """Whether a frame at `offset` would hold a good payload of `length`, whatever its header.

        This holds one block at a time, so a false length allocates nothing.
        """
        position, end = offset + HEADER_BYTES, offset + HEADER_BYTES + length
        if end + FOOTER_BYTES > self.size:
            return False
        crc = 0
        while position < end:
            base, data = self._block(position, 1)
            piece = memoryview(data)[position - base : end - base]
            if not piece:
                return False
            crc = crc32c(piece, crc)
            position += len(piece)
        return _U32.pack(mask(crc)) == self.peek(end, FOOTER_BYTES)

    def intact_from(self, offset: int) -> Batch | None:
        """Return up to a block of the intact frames from `offset` on, if the first is intact."""
        length = header_length(self.get(offset, HEADER_BYTES))
        if length is None or offset + length + FRAME_BYTES > self.size:
            return None
        # A valid header can still lie, so a long record is tested before it is loaded.
        if length > _TRUSTED_BYTES and not self.verifies(offset, length):
            return None
        base, data = self._block(offset, length + FRAME_BYTES)
        if len(self._lengths) > 1 << 16:
            self._lengths.clear()
        bounds = self._bounds_of_intact(data, offset - base)
        return Batch(offset=base, data=data, bounds=bounds) if len(bounds) > 1 else None

    def _bounds_of_intact(self, data: bytes, position: int) -> list[int]:
        """Return `position`, and the end of each of the intact frames that follow it in `data`."""
        bounds, view, lengths = [position], memoryview(data), self._lengths
        while True:
            start = position + HEADER_BYTES
            header = data[position:start]
            length = lengths.get(header)
            if length is None:
                length = header_length(header)
                if length is None:
                    return bounds
                lengths[header] = length
            end = start + length
            position = end + FOOTER_BYTES
            if (
                position > len(data)
                or mask(crc32c(view[start:end])) != _U32.unpack_from(data, end)[0]
            ):
                return bounds
            bounds.append(position)

    def payloads_from(self, offset: int) -> Iterator[bytes]:
        """Yield the payloads of the intact frames from `offset` on.

        Callers stop early and come back, so the frames that were last tested are remembered.
        """
        while offset < self.size:
            batch = self._last_batch
            first = batch.number_at(offset) if batch else None
            if first is None:
                batch = self._last_batch = self.intact_from(offset)
            if batch is None:
                return
            for number in range(first or 0, len(batch.bounds) - 1):
                yield bytes(batch.frame(number).payload)
            offset = batch.offset + batch.bounds[-1]

    def headers_from(self, offset: int) -> Iterator[tuple[int, int]]:
        """Yield the offset and stated length of each valid header from `offset` on."""
        window = offset - offset % _SEARCH_BYTES
        while window < self.size:
            if window not in self._searched:
                if len(self._searched) > 8:
                    del self._searched[next(iter(self._searched))]
                data = self.get(window, _SEARCH_BYTES + HEADER_BYTES - 1)
                found, stated = _without_overlaps(*_find_headers(data))
                self._searched[window] = (found + window).tolist(), stated.tolist()
            starts, lengths = self._searched[window]
            for i in range(bisect.bisect_left(starts, offset), len(starts)):
                yield starts[i], lengths[i]
            window += _SEARCH_BYTES


def header_length(header: bytes) -> int | None:
    """Return the payload length that a 12-byte header states, or None if it is not valid."""
    if len(header) < HEADER_BYTES:
        return None
    length, checksum = _HEADER.unpack_from(header)
    return length if length <= MAX_RECORD_BYTES and mask(crc32c(header[:8])) == checksum else None


def _bit_checksums() -> tuple[int, list[int]]:
    """Return the CRC of the length zero, and the term that each bit of a length adds to it.

    A CRC is linear over XOR: that of any length is that of zero, XORed with one term for each set
    bit. So it can be tabulated for a fast search, and inverted to recover a damaged length.
    """
    zero = crc32c(bytes(8))
    return zero, [crc32c((1 << bit).to_bytes(8, "little")) ^ zero for bit in range(32)]


@functools.cache
def _length_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return tables such that a length's CRC is `low[length & 0xFFFF] ^ high[length >> 16]`."""
    zero, terms = _bit_checksums()
    low, high = np.array([zero], np.uint32), np.zeros(1, np.uint32)
    for bit in range(16):
        low = np.concatenate([low, low ^ np.uint32(terms[bit])])
        high = np.concatenate([high, high ^ np.uint32(terms[16 + bit])])
    return low, high


@functools.cache
def _inverse_terms() -> tuple[int, list[int]]:
    """For each bit of a CRC, find the bits of a length that flip it alone, by Gauss-Jordan."""
    zero, terms = _bit_checksums()
    rows = [(term, 1 << bit) for bit, term in enumerate(terms)]
    for bit in range(32):
        pivot = rows.pop(next(i for i in range(bit, 32) if rows[i][0] >> bit & 1))
        rows = [(a ^ pivot[0], b ^ pivot[1]) if a >> bit & 1 else (a, b) for a, b in rows]
        rows.insert(bit, pivot)
    return zero, [length for _, length in rows]


def length_with_checksum(masked: int) -> int:
    """Return the one 32-bit length whose header carries this checksum."""
    zero, terms = _inverse_terms()
    crc = unmask(masked) ^ zero
    length = 0
    for bit, term in enumerate(terms):
        if crc >> bit & 1:
            length ^= term
    return length


def _find_headers(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the position and stated length of every valid header in `data`."""
    count = len(data) - HEADER_BYTES + 1
    if count <= 0:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    zero = np.frombuffer(data, np.uint8) == 0
    zero = zero[:-1] & zero[1:]
    zero = zero[:-2] & zero[2:]  # This marks where four zero bytes begin.
    # A length is a non-zero word followed by a zero word, which rules out noise and zeroed pages.
    starts = np.flatnonzero(zero[4 : count + 4] > zero[:count])
    words = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))
    lengths = words[starts]
    low, high = _length_tables()
    crc = low.take(lengths & 0xFFFF) ^ high.take(lengths >> 16)
    valid = masks(crc) == words[starts + 8]
    valid &= lengths <= MAX_RECORD_BYTES
    return starts[valid], lengths[valid].astype(np.int64)


def _without_overlaps(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop each header whose record would overlap the next one of the same length.

    Records of one length can neither overlap nor nest. Without this, a header that is repeated
    over and over would cost a payload's checksum every few bytes.
    """
    order = np.argsort(lengths, kind="stable")
    overlaps = (np.diff(lengths[order]) == 0) & (np.diff(starts[order]) < lengths[order][1:])
    keep = np.ones(len(starts), bool)
    keep[order[:-1][overlaps]] = False
    return starts[keep], lengths[keep]
