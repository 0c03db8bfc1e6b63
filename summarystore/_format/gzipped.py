"""Reads anywhere in a gzip file without unpacking it to disk or to memory.

The decoder's state is saved at every block of output, so a read inflates only the blocks it needs.
"""

import dataclasses
import functools
import threading
import zlib
from collections.abc import Callable
from typing import Any

MAGIC = b"\x1f\x8b\x08"
FREE_BYTES = 128 << 20
MAX_RATIO = 100
"""Past `FREE_BYTES`, output may be this many times the input that made it."""

_BLOCK_BYTES = 8 << 20
_FETCH_BYTES = 2 << 20
_FEED_BYTES = 32 << 10
_GZIP = 16 + zlib.MAX_WBITS


@dataclasses.dataclass(frozen=True)
class Flaw:
    """Why the output ends where it does, though the compressed bytes from `offset` say more."""

    offset: int
    reason: str
    cut_off: bool = False


class Gzipped:
    """The content of a gzip file of one or more members, as far as it can be had."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self.flaw: Flaw | None = None
        """Known once the end has been read."""
        self._read, self._size = read, size
        self._starts: list[tuple[int, Any]] = [(0, zlib.decompressobj(_GZIP))]
        self._lock = threading.Lock()
        self._block = functools.lru_cache(maxsize=2)(self._inflate)
        self._input = functools.lru_cache(maxsize=1)(self._fetch)

    def size(self) -> int:
        """Inflates to the end, and counts."""
        with self._lock:
            while True:
                last = len(self._starts) - 1
                length = len(self._block(last))
                if length < _BLOCK_BYTES:
                    return last * _BLOCK_BYTES + length

    def read(self, offset: int, size: int) -> bytes:
        pieces: list[bytes] = []
        with self._lock:
            for number in range(offset // _BLOCK_BYTES, -(-(offset + size) // _BLOCK_BYTES)):
                while number >= len(self._starts):
                    if len(self._block(len(self._starts) - 1)) < _BLOCK_BYTES:
                        return b"".join(pieces)
                first = offset - number * _BLOCK_BYTES
                pieces.append(self._block(number)[max(0, first) : first + size])
        return b"".join(pieces)

    def _fetch(self, offset: int) -> bytes:
        return self._read(offset, min(_FETCH_BYTES, self._size - offset))

    def _feed(self, position: int) -> bytes:
        within = position % _FETCH_BYTES
        if position >= self._size:
            return b""
        return self._input(position - within)[within : within + _FEED_BYTES]

    def _inflate(self, number: int) -> bytes:
        position, saved = self._starts[number]
        if number * _BLOCK_BYTES > FREE_BYTES + MAX_RATIO * position:
            reason = (
                f"the gzip stream expands more than {MAX_RATIO} times, so the rest was refused; "
                "unpack it yourself if you trust it"
            )
            self.flaw = Flaw(position, reason)
            return b""
        decoder, out = saved.copy(), bytearray()
        while len(out) < _BLOCK_BYTES:
            data = self._feed(position)
            if decoder.eof:
                if not data:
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
        if len(out) == _BLOCK_BYTES and number + 1 == len(self._starts):
            self._starts.append((position, decoder))
        return bytes(out)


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
