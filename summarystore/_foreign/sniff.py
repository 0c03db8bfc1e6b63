"""Tells event files from other files by their first bytes.

Names mislead both ways: logs get renamed, and a CSV or a data set can have `tfevents` in its name.
Good checksums are not enough either, since every TFRecord file has the same frames. `file_type`
serves discovery, and the other functions serve the scan of a file that was taken for a log.
"""

import codecs
import enum
import itertools
import posixpath
from collections.abc import Callable, Iterator

from summarystore._format import gzipped
from summarystore._format.framing import HEADER_BYTES
from summarystore._salvage.evidence import BYTES, FIXED64, VARINT, WireField, fields_in
from summarystore._salvage.frames import FRAME_BYTES, Frames, header_length

HEAD_BYTES = 2048
LEAST_BYTES = FRAME_BYTES + 2
ZIP = b"PK\x03\x04", b"PK\x05\x06"

_JUDGED_RECORDS = 16
_TIME, _STEP, _VERSION = (1, FIXED64), (2, VARINT), (3, BYTES)
# For each other field of an event: the numbers and wire types that its message can open with, and
# whether that first field is a message too. This tells events from the debugger's records, which
# have fields of the same numbers but open them with strings.
_OPENINGS = {
    4: ({(1, BYTES)}, True),  # graph_def
    5: ({(1, BYTES)}, True),  # summary
    6: ({(1, VARINT)}, False),  # log_message
    7: ({(1, VARINT)}, False),  # session_log
    8: ({(2, BYTES)}, True),  # tagged_run_metadata, after its tag
    9: ({(1, BYTES), (2, BYTES)}, True),  # meta_graph_def
}
_OTHER_FORMATS = (
    *(b"PK\x03\x04", b"PAR1", b"\x93NUMPY", b"\x89PNG", b"\x89HDF", b"\xff\xd8\xff", b"%PDF"),
    *(b"SQLite format", b"ARROW1", b"\xff\xfe", b"\xfe\xff", b"\x00\x05\x16\x07"),
)
_OTHER_EXTENSIONS = (".csv", ".tsv", ".txt", ".json", ".pkl", ".pickle", ".pyc", ".swp", ".crc")
_UNPACK = "unpack it first"
_STAND_INS = {
    b"version https://git-lfs": "a Git LFS pointer, not the log; run `git lfs pull`",
    b"<!doctype html": "a web page, not the log; download the raw file",
    b"<html": "a web page, not the log; download the raw file",
    b"\x28\xb5\x2f\xfd": f"compressed with zstd; {_UNPACK}",
    b"\xfd7zxz": f"compressed with xz; {_UNPACK}",
    b"bzh91ay": f"compressed with bzip2; {_UNPACK}",
}


class FileType(enum.Enum):
    EVENTS = enum.auto()
    ARCHIVE = enum.auto()
    OTHER = enum.auto()


def is_gzip(head: bytes) -> bool:
    # A plain file can open with the same three bytes, as the length of a large record.
    return head.startswith(gzipped.MAGIC) and not opens_with_a_record(head)


def is_tar(head: bytes) -> bool:
    """The oldest format has no magic, and is known by its header's checksum."""
    checksum = b"%06o" % sum(head[:148] + b" " * 8 + head[156:512])
    is_old = len(head) >= 512 and head[148:156].strip(b" \0").zfill(6) == checksum
    return (is_old or head[257:263] in (b"ustar\0", b"ustar ")) and not opens_with_a_record(head)


def opens_with_a_record(head: bytes) -> bool:
    return header_length(head) is not None


def file_type(name: str, head: bytes) -> FileType:
    """Judge a file in a folder, gzipped or not. With `tfevents` in its name, it is never OTHER."""
    is_named = "tfevents" in name
    if is_gzip(head):
        head = gzipped.head(head, HEAD_BYTES)
    # Many a format is a zip archive, so one counts only if there is a sign of a log.
    is_zip = head.startswith(ZIP) and not opens_with_a_record(head)
    if is_tar(head) or (is_zip and (is_named or b"tfevents" in head)):
        return FileType.ARCHIVE
    if is_named or b"\x1a\x0dbrain.Event:" in head[:64]:
        return FileType.EVENTS
    return FileType.EVENTS if _are_events(list(_payloads(head))) else FileType.OTHER


def holds_other_records(read: Callable[[int, int], bytes], size: int, head: bytes) -> bool:
    """Whether the file opens with intact records that are no events, as a data set does."""
    if not opens_with_a_record(head) or _are_events(list(_payloads(head))):
        return False
    intact = itertools.islice(Frames(read, size).payloads_from(0), _JUDGED_RECORDS)
    payloads = [payload[:HEAD_BYTES] for payload in intact]
    return bool(payloads) and not _are_events(payloads)


def _payloads(head: bytes) -> Iterator[bytes]:
    """Yield what `head` has of each record, without testing its checksum."""
    position = 0
    while (length := header_length(head[position : position + HEADER_BYTES])) is not None:
        yield head[position + HEADER_BYTES : position + HEADER_BYTES + length]
        position += length + FRAME_BYTES


def _are_events(payloads: list[bytes]) -> bool:
    """tensorboardX opens a file with a time alone, which says little unless nothing follows."""
    is_opened = len(payloads) == 1 and len(payloads[0]) == 9 and payloads[0][0] == 0x09
    return is_opened or any(map(_opens_like_an_event, payloads))


def _fields(payload: bytes, start: int, end: int) -> Iterator[WireField]:
    found = fields_in(payload, start, end)
    return itertools.takewhile(lambda field: field.end <= end, found)


def _opens_like_an_event(payload: bytes) -> bool:
    for field in _fields(payload, 0, 1 << 31):
        key = field.number, field.wire_type
        if key == _VERSION:
            return payload.startswith(b"brain.Event:", field.start)
        if key not in (_TIME, _STEP):
            return field.wire_type == BYTES and _has_opening(payload, field)
    return False


def _has_opening(payload: bytes, field: WireField) -> bool:
    keys, opens_with_message = _OPENINGS.get(field.number, ((), False))
    for inner in itertools.islice(_fields(payload, field.start, field.end), 2):
        if (inner.number, inner.wire_type) in keys:
            return not opens_with_message or _is_message(payload, inner)
    return False


def _is_message(payload: bytes, field: WireField) -> bool:
    """Whether it opens with a string or message, and its fields fill it as far as can be seen."""
    inner = list(_fields(payload, field.start, field.end))
    if not inner or inner[0].wire_type != BYTES:
        return False
    return inner[-1].end == field.end or inner[-1].end + HEADER_BYTES > len(payload)


def stands_in_for_events(head: bytes) -> str | None:
    """Say what the file is, if it took the place of an event file that can still be had."""
    head = head.lstrip().lower()
    return next((what for start, what in _STAND_INS.items() if head.startswith(start)), None)


def is_something_else(name: str, head: bytes) -> bool:
    """Whether a file without one intact record is of another sort, rather than ruined."""
    if not head or opens_with_a_record(head) or stands_in_for_events(head):
        return False
    extension = posixpath.splitext(name.removesuffix(".gz"))[1].lower()
    if head.startswith(_OTHER_FORMATS) or extension in _OTHER_EXTENSIONS:
        return True
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    # The first byte of a length is all that the shortest cut leaves, and it can be a letter.
    return len(text) > 1 and "".join(text.split()).isprintable()
