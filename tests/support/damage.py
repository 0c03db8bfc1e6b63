"""Event files built record by record, and seeded ways to damage them."""

import random
import struct
from collections.abc import Callable
from dataclasses import dataclass

from crc32c import crc32c
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

PAGE = 4096


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _checksum(packed)


def frame(payload: bytes) -> bytes:
    return header(len(payload)) + payload + _checksum(payload)


def field(number: int, content: bytes) -> bytes:
    """A length-delimited protobuf field, whose length the library encodes."""
    return bytes([number << 3 | 2]) + Event(graph_def=content).SerializeToString()[1:]


def version(wall_time: float = 1000.0) -> bytes:
    return frame(Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString())


def record(step: int, *values: Summary.Value, wall_time: float | None = None) -> bytes:
    wall_time = 1001.0 + step if wall_time is None else wall_time
    event = Event(wall_time=wall_time, step=step, summary=Summary(value=values))
    return frame(event.SerializeToString())


def scalar(tag: str, step: int, value: float, wall_time: float | None = None) -> bytes:
    return record(step, Summary.Value(tag=tag, simple_value=value), wall_time=wall_time)


def tensor(tag: str, dtype: str, shape, plugin: str = "", **fields) -> Summary.Value:
    return Summary.Value(
        tag=tag,
        metadata={"plugin_data": {"plugin_name": plugin}} if plugin else None,
        tensor={"dtype": dtype, "tensor_shape": {"dim": [{"size": n} for n in shape]}, **fields},
    )


def spans(data: bytes) -> list[tuple[int, int]]:
    """Where each whole record of an undamaged file starts and ends."""
    found, start = [], 0
    while start + 12 <= len(data):
        end = start + 16 + struct.unpack_from("<Q", data, start)[0]
        if end > len(data):
            break
        found.append((start, end))
        start = end
    return found


@dataclass(frozen=True)
class Edit:
    """Bytes `start` to `end` give way to `new`."""

    start: int
    end: int
    new: bytes

    def touches(self, start: int, end: int) -> bool:
        return self.start < end and start < self.end


def apply(data: bytes, edits: list[Edit]) -> bytes:
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end), reverse=True):
        data = data[: edit.start] + edit.new + data[edit.end :]
    return data


def _flip(rng: random.Random, data: bytes, at: int) -> Edit:
    return Edit(at, at + 1, bytes([data[at] ^ 1 << rng.randrange(8)]))


def _flip_header(rng: random.Random, data: bytes, at: int) -> Edit:
    return _flip(rng, data, rng.choice(spans(data))[0] + rng.randrange(12))


def _zero_page(rng: random.Random, data: bytes, at: int) -> Edit:
    start = at - at % PAGE
    end = min(start + PAGE, len(data))
    return Edit(start, end, bytes(end - start))


def _noise(rng: random.Random, data: bytes, at: int) -> Edit:
    end = min(at + rng.randrange(8, 600), len(data))
    return Edit(at, end, rng.randbytes(end - at))


DAMAGE: dict[str, Callable[[random.Random, bytes, int], Edit]] = {
    "flipped bit": _flip,
    "flipped header bit": _flip_header,
    "zeroed page": _zero_page,
    "noise": _noise,
    "inserted bytes": lambda rng, data, at: Edit(at, at, rng.randbytes(rng.randrange(1, 300))),
    "deleted bytes": lambda rng, data, at: Edit(
        at, min(at + rng.randrange(1, 300), len(data)), b""
    ),
    "lost start": lambda rng, data, at: Edit(0, at // 2 + 1, b""),
    "cut end": lambda rng, data, at: Edit((at + len(data)) // 2, len(data), b""),
}


def edits(rng: random.Random, data: bytes, kinds: list[str]) -> list[Edit]:
    """One edit of each kind, less those that would overlap an earlier one."""
    made: list[Edit] = []
    for kind in kinds:
        edit = DAMAGE[kind](rng, data, rng.randrange(len(data)))
        if not any(edit.start <= other.end and other.start <= edit.end for other in made):
            made.append(edit)
    return made
