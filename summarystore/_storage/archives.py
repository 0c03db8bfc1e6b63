"""Reads the files in a zip or tar archive where they are, without unpacking it.

The first half lists an archive's members. The second reads a range of one, through whatever
compression lies between. An archive is untrusted: names stay within their folder, and how far
anything may expand is bounded.
"""

import dataclasses
import functools
import io
import os
import posixpath
import re
import struct
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._foreign import sniff
from summarystore._format import gzipped
from summarystore._format.gzipped import Flaw, Gzipped, Readable
from summarystore._storage.location import Entry

if TYPE_CHECKING:
    import tarfile

EXTENSIONS = (
    *(".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz"),
    *(".tar.zst", ".7z"),
)
"""What an archive's name ends in, whether or not it can be opened here."""

_GZIP, _DEFLATE, _BZIP2, _XZ, _ZIP_LZMA = "gzip", "deflate", "bzip2", "xz", "lzma"

_CHECKED_BYTES = 4 << 20
_TAR_BLOCK = 512
_MAX_TAR_HEADER_BYTES = 1 << 20
_MAX_LINK_DEPTH = 8
_TAR_CODECS = {
    gzipped.MAGIC: _GZIP,
    b"BZh": _BZIP2,
    b"\xfd7zXZ\0": _XZ,
}
_ZIP_STORED = 0
_ZIP_CODECS = {8: _DEFLATE, 12: _BZIP2, 14: _ZIP_LZMA}
_ZIP_LINK = 0o12
_UNPACK = "unpack the archive first"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Member:
    """A file in an archive. It has the attributes of an `Entry`."""

    location: "Range"
    relative: str
    version: str
    problem: str | None = None
    """Why some or all of it cannot be read."""
    crc32: int | None = None

    @property
    def size_bytes(self) -> int:
        return self.location.size

    def measured(self) -> "Member":
        """Return the member with its true size, which may be less than it claims."""
        # Listing a tar archive has measured its members, and damage to stored bytes stays local.
        if self.problem or self.crc32 is None or isinstance(self.location.source, ZipData):
            return self
        size = crc32 = 0
        try:
            while block := self.location.read(size, _CHECKED_BYTES):
                size, crc32 = size + len(block), zlib.crc32(block, crc32)
        except CorruptDataError as error:
            return self.cut_to(0, str(error))
        if (size, crc32) == (self.size_bytes, self.crc32):
            return self
        problem = "the file fails the archive's checksum"
        return dataclasses.replace(self.cut_to(size, problem), problem=problem)

    def cut_to(self, size: int, problem: str) -> "Member":
        if size >= self.size_bytes:
            return self
        location = dataclasses.replace(self.location, size=max(size, 0))
        return dataclasses.replace(self, location=location, problem=problem, crc32=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Archive:
    members: list[Member]
    """In order of name. No name is absolute or has `..` in it."""
    flaws: list[str]
    """The damage that may have taken whole members."""


def listed(file: Entry, head: bytes) -> Archive | None:
    """Return what the file that starts with `head` holds, or None if it is no archive."""
    if head.startswith(sniff.ZIP):
        return _zip(file)
    codec = next((codec for magic, codec in _TAR_CODECS.items() if head.startswith(magic)), None)
    if sniff.is_tar(head):
        return _tar(file, file.location)
    content = codec and Decompressed(
        source=file.location, version=file.version, stored_bytes=file.size_bytes, codec=codec
    )
    return _tar(file, content) if content and sniff.is_tar(content.read(0, _TAR_BLOCK)) else None


def _safe_name(name: str) -> str:
    """Return a name that stays within its folder, since commands make files of these names."""
    path = posixpath.normpath(re.sub(r"^(?:[A-Za-z]:|/)+", "", name.replace("\\", "/")))
    return "/".join("__" if part == ".." else part for part in path.split("/"))


def _with_links(files: dict[str, Member], links: dict[str, str]) -> list[Member]:
    """Add each link to a file in the archive, unless its folder already has that file."""
    taken = {(posixpath.dirname(name), name) for name in files}
    for name, target in links.items():
        for _ in range(_MAX_LINK_DEPTH):
            target = links.get(target, target)
        if target in files and (key := (posixpath.dirname(name), target)) not in taken:
            taken.add(key)
            files[name] = dataclasses.replace(files[target], relative=name)
    return [files[name] for name in sorted(files)]


def _tar(file: Entry, content: Readable) -> Archive:
    files: dict[str, Member] = {}
    links: dict[str, str] = {}
    flaws: list[str] = []
    stream = content.stream() if isinstance(content, Decompressed) else None
    end = 0
    for header in _tar_headers(content, sys.maxsize if stream else file.size_bytes, flaws):
        flaws += _skipped(content, end, header.offset)
        name, end = _safe_name(header.name), header.offset_data
        if header.issparse():
            end = sys.maxsize  # Its header does not say where its data ends.
            problem = f"it is stored as a sparse file; {_UNPACK}"
            files[name] = Member(
                location=Range(source=content, start=0, size=0),
                relative=name,
                version=file.version,
                problem=problem,
            )
        elif header.isreg():
            data, end = Range(source=content, start=end, size=header.size), end + header.size
            files[name] = Member(location=data, relative=name, version=file.version)
        elif header.islnk():
            links[name] = _safe_name(header.linkname)
        elif header.issym():
            links[name] = posixpath.normpath(posixpath.join(name, "..", header.linkname))
    size = stream.size() if stream else file.size_bytes
    flaws += _skipped(content, end, size)
    if stream and stream.flaw:
        flaws.append(stream.flaw.reason)
    elif end != sys.maxsize and size < end + _TAR_BLOCK:
        flaws.append("the archive is cut off")
    for name, member in files.items():
        files[name] = member.cut_to(size - member.location.start, "the archive ends in this file")
    return Archive(members=_with_links(files, links), flaws=flaws)


def _tar_headers(content: Readable, size: int, flaws: list[str]) -> Iterator["tarfile.TarInfo"]:
    """Yield the headers, passing over damaged blocks, where `tarfile` would stop in silence."""
    import tarfile

    cursor = _Cursor(content, size, _MAX_TAR_HEADER_BYTES)
    try:
        with tarfile.TarFile(fileobj=cursor, ignore_zeros=True, encoding="utf-8") as archive:
            for header in archive:
                if header.size < 0:
                    raise ValueError("a file has a negative size")
                yield header
    except tarfile.ReadError:
        return  # The caller finds the cut, or the bytes that are left over.
    except (
        tarfile.TarError,
        ValueError,
        LookupError,
        OSError,
        OverflowError,
        RuntimeError,
    ) as error:
        flaws.append(f"a header is damaged ({error}), and the files after it are not read")


def _skipped(content: Readable, start: int, end: int) -> list[str]:
    """Return a flaw if more than padding lies between the end of a file and the next header."""
    start += -start % _TAR_BLOCK
    for offset in range(start, end, _MAX_TAR_HEADER_BYTES):
        if content.read(offset, min(_MAX_TAR_HEADER_BYTES, end - offset)).strip(b"\0"):
            return [f"bytes {start}-{end} of the archive have no intact header, and are not read"]
    return []


def _zip(file: Entry) -> Archive:
    import zipfile

    try:
        with zipfile.ZipFile(_Cursor(file.location, file.size_bytes, file.size_bytes)) as archive:
            headers = archive.infolist()
    except (zipfile.BadZipFile, ValueError, OSError, NotImplementedError) as error:
        raise SummaryStoreError(
            f"{file.location} is a zip archive whose list of files is cut off or damaged "
            f"({error}). Download it again, or mend it with `zip -FF`."
        ) from None
    files: dict[str, Member] = {}
    claimed = 0
    for header in headers:
        if header.filename.endswith(("/", "\\")) or header.external_attr >> 28 == _ZIP_LINK:
            continue
        name, method, problem = _safe_name(header.filename), header.compress_type, None
        data: Readable = ZipData(
            source=file.location, version=file.version, header_offset=header.header_offset
        )
        if method in _ZIP_CODECS:
            data = Decompressed(
                source=data,
                version=file.version,
                stored_bytes=header.compress_size,
                codec=_ZIP_CODECS[method],
            )
        if header.flag_bits & 1:
            problem = f"it is encrypted; {_UNPACK}"
        elif method != _ZIP_STORED and method not in _ZIP_CODECS:
            problem = f"it is compressed by zip's method {method}; {_UNPACK}"
        elif not 0 <= header.header_offset <= file.size_bytes - header.compress_size or (
            method == _ZIP_STORED and header.file_size != header.compress_size
        ):
            problem = "it claims more bytes than the archive has"
        elif bomb := Flaw.of_bomb(claimed + header.file_size, file.size_bytes, "the archive"):
            problem = bomb.reason
        size = 0 if problem else header.file_size
        claimed += size
        files[name] = Member(
            location=Range(source=data, start=0, size=size),
            relative=name,
            version=file.version,
            problem=problem,
            crc32=header.CRC,
        )
    return Archive(members=_with_links(files, {}), flaws=[])


_STEP_BYTES = 1 << 20
_WINDOW_BYTES = 64 << 10
_OPEN_SPOOLS = 64
_MAX_DICTIONARY_BYTES = 512 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Derived:
    """A `Readable` over another.

    It holds no state, so it can be hashed and pickled. What has been decompressed is kept for the
    process instead, by the archive's version.
    """

    source: Readable

    @property
    def local_path(self) -> str | None:
        return self.source.local_path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Range(_Derived):
    """`size` bytes of the source from `start`."""

    start: int
    size: int

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        return self.source.read(self.start + offset, size) if size > 0 else b""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ZipData(_Derived):
    """What follows a member's own header in a zip archive. Only that header says how long it is."""

    version: str
    header_offset: int

    def read(self, offset: int, size: int) -> bytes:
        return self.source.read(_data_offset(self) + offset, size)


@functools.lru_cache(1 << 14)
def _data_offset(data: ZipData) -> int:
    header = data.source.read(data.header_offset, _LOCAL_HEADER.size)
    if len(header) < _LOCAL_HEADER.size or not header.startswith(b"PK\x03\x04"):
        raise CorruptDataError("its header in the archive is damaged")
    return data.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header)[1:])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decompressed(_Derived):
    """The content of the source's first `stored_bytes`."""

    version: str
    stored_bytes: int
    codec: str

    def stream(self) -> "Gzipped | _Spool":
        if self.codec == _GZIP:
            return gzipped.opened(self.source, self.version, self.stored_bytes)
        if self.codec == _DEFLATE:
            return gzipped.opened(self.source, self.version, self.stored_bytes, bare=True)
        return _spool(self, os.getpid())

    def read(self, offset: int, size: int) -> bytes:
        return self.stream().read(offset, size)


class _Spool:
    """bzip2 and xz cannot resume midway, so what they have given waits in a temporary file."""

    def __init__(self, content: Decompressed) -> None:
        self.flaw: Flaw | None = None
        self._content = content
        self._file = tempfile.SpooledTemporaryFile(_STEP_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._decoder: Any = None
        self._position = self._length = 0
        self._has_ended = False

    def __del__(self) -> None:
        self._file.close()

    def size(self, at_most: int = sys.maxsize) -> int:
        with self._lock:
            while self._length < at_most and not self._has_ended:
                self._append(self._next_piece())
            return min(self._length, at_most)

    def read(self, offset: int, size: int) -> bytes:
        size = self.size(offset + size) - offset
        if size <= 0:
            return b""
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def _append(self, piece: bytes) -> None:
        try:
            self._file.seek(self._length)
            self._length += self._file.write(piece)
        except OSError as error:
            _spool.cache_clear()  # The piece is gone, so another try must start afresh.
            raise SummaryStoreError(
                f"Cannot unpack {self._content.codec} in {tempfile.gettempdir()}: "
                f"{error.strerror or error}. Point TMPDIR at a folder with room for the content."
            ) from None

    def _end(self, flaw: Flaw | None) -> bytes:
        self.flaw, self._has_ended, self._decoder = flaw, True, None
        return b""

    def _next_piece(self) -> bytes:
        import lzma

        content, decoder, data = self._content, self._decoder, b""
        what = f"the {content.codec} stream"
        if flaw := Flaw.of_bomb(self._length, self._position, what):
            return self._end(flaw)
        if decoder is None or decoder.needs_input:
            left = content.stored_bytes - self._position
            step = _WINDOW_BYTES if content.local_path else _STEP_BYTES
            data = content.source.read(self._position, min(step, left)) if left else b""
            if not data:
                return self._end(
                    decoder and Flaw(self._position, f"{what} is cut off", cut_off=True)
                )
            self._position += len(data)
        if decoder is None:  # Streams may follow one another, with zeros between.
            decoder, data = _decoder(content.codec, data)
            if not data:
                return b""
        try:
            piece = decoder.decompress(data, _WINDOW_BYTES)
        except (OSError, lzma.LZMAError) as error:
            return self._end(Flaw(self._position, f"{what} is damaged ({error})"))
        self._decoder = None if decoder.eof else decoder
        self._position -= len(decoder.unused_data)
        return piece


def _decoder(codec: str, data: bytes) -> tuple[Any, bytes]:
    """Return a decoder for the stream that starts with `data`, and what to give it first."""
    import bz2
    import lzma

    if codec == _ZIP_LZMA:  # A zip has four bytes before the settings, and no length after them.
        decoder = lzma.LZMADecompressor(lzma.FORMAT_ALONE, _MAX_DICTIONARY_BYTES)
        return decoder, data[4:9] + b"\xff" * 8 + data[9:]
    if codec == _XZ:
        return lzma.LZMADecompressor(lzma.FORMAT_XZ, _MAX_DICTIONARY_BYTES), data.lstrip(b"\0")
    return bz2.BZ2Decompressor(), data.lstrip(b"\0")


@functools.lru_cache(_OPEN_SPOOLS)
def _spool(content: Decompressed, process: int) -> _Spool:
    """A forked process must not share its parent's file position, or a lock."""
    return _Spool(content)


class _Cursor(io.RawIOBase):
    """A `Readable` as the file object that `tarfile` and `zipfile` want.

    It refuses a read of more than `max_read_bytes`, which only a false header asks for.
    """

    def __init__(self, source: Readable, size: int, max_read_bytes: int) -> None:
        self._source, self._size, self._max_read_bytes = source, size, max_read_bytes
        self._position = 0
        self._window = 0, b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a header points before the start of the archive")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        size = left if size < 0 else min(size, left)
        if size > self._max_read_bytes:
            raise ValueError(f"a header claims {size} bytes, beyond the limit")
        start, data = self._window
        if size and not start <= self._position <= start + len(data) - size:
            start = self._position
            data = self._source.read(start, min(max(size, _WINDOW_BYTES), left))
            self._window = start, data
        found = data[self._position - start : self._position - start + size]
        self._position += len(found)
        return found
