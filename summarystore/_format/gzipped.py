"""Reads anywhere in a gzip file without unpacking it to disk or to memory.

The decoder's state is saved every few blocks of output, so a read inflates only blocks near those
that it needs. All files share one cache of blocks: reading many by turns takes no more memory.
"""

import collections
import dataclasses
import functools
import os
import sys
import threading
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

MAGIC = b"\x1f\x8b\x08"
FREE_BYTES = 128 << 20
MAX_RATIO = 100
"""Past `FREE_BYTES`, output may be this many times the input that made it."""

_BLOCK_BYTES = 256 << 10
_CACHE_BYTES = 48 << 20
_STATE_BYTES = 48 << 10
# A state is saved for each MiB of the first 512, and from there on for every 8 MiB.
_NEAR_BLOCKS, _NEAR_STRIDE, _FAR_STRIDE = 2048, 4, 32
_FETCH_BYTES = 2 << 20
_LOCAL_FETCH_BYTES = 64 << 10
_FEED_BYTES = 16 << 10
_OPEN_STREAMS = 4096
_GZIP = 16 + zlib.MAX_WBITS


class Readable(Protocol):
    """Bytes to read by range, such as a file or an archive's member. Hashable and picklable."""

    @property
    def local_path(self) -> str | None:
        """The file on this machine that the bytes come from, if they do."""

    def __hash__(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes:
        """A range, which is short only where the bytes end."""


@dataclasses.dataclass(frozen=True)
class Flaw:
    """Why the output ends where it does, though the compressed bytes from `offset` say more."""

    offset: int
    reason: str
    cut_off: bool = False

    @classmethod
    def of_bomb(cls, output_bytes: int, input_bytes: int, what: str) -> "Flaw | None":
        """The flaw of `what`, if it has expanded past the limit."""
        if output_bytes <= FREE_BYTES + MAX_RATIO * input_bytes:
            return None
        reason = (
            f"{what} expands more than {MAX_RATIO} times, so the rest was refused; "
            "unpack it yourself if you trust it"
        )
        return cls(input_bytes, reason)


class _State(NamedTuple):
    """The decoder at the start of a block, and how much input it has used."""

    position: int
    decoder: Any


class _InflatedBlock(NamedTuple):
    data: bytes
    following: _State | None = None


class _Cache:
    """The blocks that were last used, up to a total size."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._blocks: collections.OrderedDict[object, _InflatedBlock] = collections.OrderedDict()
        self._size_bytes = 0

    def get(self, key: object) -> _InflatedBlock | None:
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
            return self._blocks.get(key)

    def put(self, key: object, block: _InflatedBlock) -> _InflatedBlock:
        with self._lock:
            self._blocks[key] = block
            self._size_bytes += self._cost(block)
            while self._size_bytes > _CACHE_BYTES:
                self._size_bytes -= self._cost(self._blocks.popitem(last=False)[1])
        return block

    @staticmethod
    def _cost(block: _InflatedBlock) -> int:
        return len(block.data) + (_STATE_BYTES if block.following else 256)


class Gzipped:
    """The content of a gzip file of one or more members, as far as it can be had.

    With `bare`, the bytes are one deflate stream with nothing around it, as in a zip archive.
    """

    def __init__(
        self,
        read: Callable[[int, int], bytes],
        size: int,
        bare: bool = False,
        is_local: bool = False,
    ) -> None:
        self.flaw: Flaw | None = None
        """Known once the end has been read."""
        self._read, self._size, self._bare = read, size, bare
        self._fetch_bytes = _LOCAL_FETCH_BYTES if is_local else _FETCH_BYTES
        self._saved: dict[int, _State] = {}
        self._reached = 0
        self._length: int | None = None
        self._lock = threading.Lock()

    def size(self) -> int:
        """Inflates to the end, and counts."""
        with self._lock:
            self._reach(sys.maxsize)
        return self._length or 0

    def read(self, offset: int, size: int) -> bytes:
        pieces: list[bytes] = []
        with self._lock:
            for number in range(offset // _BLOCK_BYTES, -(-(offset + size) // _BLOCK_BYTES)):
                self._reach(number)
                if number >= self._reached:
                    break
                first = offset - number * _BLOCK_BYTES
                pieces.append(self._block(number).data[max(0, first) : first + size])
        return b"".join(pieces)

    def _reach(self, number: int) -> None:
        """Goes on to the block `number`, if there is one and it has never been inflated."""
        while self._length is None and self._reached <= number:
            block = self._block(self._reached)
            if block.following is None:
                self._length = self._reached * _BLOCK_BYTES + len(block.data)
            self._reached += 1

    def _block(self, number: int) -> _InflatedBlock:
        first, block = number, _cache.get((self, number))
        while block is None and first and first not in self._saved:
            first -= 1
            block = _cache.get((self, first))
        if block is None:
            fresh = zlib.decompressobj(-zlib.MAX_WBITS if self._bare else _GZIP)
            block = self._inflate(first, self._saved.get(first, _State(0, fresh)))
        while first < number and block.following:
            first += 1
            block = self._inflate(first, block.following)
        return block if first == number else _InflatedBlock(b"")  # The file has been changed.

    def _feed(self, position: int) -> bytes:
        if position >= self._size:
            return b""
        within = position % self._fetch_bytes
        start = position - within
        fetched = _cache.get((self, "input", start)) or _cache.put(
            (self, "input", start),
            _InflatedBlock(self._read(start, min(self._fetch_bytes, self._size - start))),
        )
        return fetched.data[within : within + _FEED_BYTES]

    def _inflate(self, number: int, state: _State) -> _InflatedBlock:
        if number and not number % (_NEAR_STRIDE if number < _NEAR_BLOCKS else _FAR_STRIDE):
            self._saved[number] = state
        if flaw := Flaw.of_bomb(number * _BLOCK_BYTES, state.position, "the gzip stream"):
            self.flaw = flaw
            return _InflatedBlock(b"")
        position, decoder, out = state.position, state.decoder.copy(), bytearray()
        while len(out) < _BLOCK_BYTES:
            data = self._feed(position)
            if decoder.eof:
                if not data or self._bare:
                    break
                if not data[0]:  # Tapes and some tools pad with zeros.
                    position += len(data) - len(data.lstrip(b"\0"))
                    continue
                decoder = zlib.decompressobj(_GZIP)
            before, room = decoder.copy(), _BLOCK_BYTES - len(out)
            try:
                piece = decoder.decompress(data, room)
            except zlib.error:
                used, piece = _up_to_the_error(before, data, room)
                self.flaw = Flaw(position + used, "the gzip stream is damaged")
                out += piece
                break
            if not data and not piece:
                self.flaw = Flaw(position, "the gzip stream is cut off", cut_off=True)
                break
            out += piece
            position += len(data) - len(decoder.unused_data or decoder.unconsumed_tail)
        following = _State(position, decoder) if len(out) == _BLOCK_BYTES else None
        return _cache.put((self, number), _InflatedBlock(bytes(out), following))


@functools.lru_cache(_OPEN_STREAMS)
def opened(source: Readable, version: str, stored_bytes: int, bare: bool = False) -> Gzipped:
    """This process's one stream for a version of a file, so that its saved states are shared."""
    return Gzipped(source.read, stored_bytes, bare, source.local_path is not None)


_cache = _Cache()
if hasattr(os, "register_at_fork"):  # A child must not inherit a lock that a thread held.
    os.register_at_fork(after_in_child=_cache.clear)
    os.register_at_fork(after_in_child=opened.cache_clear)


def _up_to_the_error(decoder: Any, data: bytes, room: int) -> tuple[int, bytes]:
    """zlib drops the output of a call that fails, so this goes over its input byte by byte."""
    out = bytearray()
    for used in range(len(data)):
        try:
            out += decoder.decompress(data[used : used + 1])
        except zlib.error:
            return used, bytes(out[: room - 1])
    return len(data), bytes(out[: room - 1])


def head(data: bytes, size: int) -> bytes:
    """Up to `size` bytes of the content of the gzip file that starts with `data`."""
    try:
        return zlib.decompressobj(_GZIP).decompress(data, size)
    except zlib.error:
        return b""
