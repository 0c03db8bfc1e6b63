"""A writer made from docs/format.md alone, for records that the format allows and ours never makes.

It takes headers in the form that `second_reader` gives them, and checks nothing.
"""

import json
import struct
import zlib
from typing import NamedTuple

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from support import damage, indexes, logs, second_reader

JOB = "0123456789abcdef"


class Record(NamedTuple):
    step: int
    wall_time: float
    header: dict
    data: bytes = b""
    tags: tuple = ()
    """Those of a record of scalars."""


def call(number, count=1):
    """The `number`th call of the job, with nothing unusual about it."""
    ordinary = {"job": JOB, "id": f"{number:016x}", "count": count, "order": [number], "clock": 1.0}
    return second_reader.CALL_DEFAULTS | ordinary


def chunk(call, tag, array, *, step=0, kind="tensor", about=(), **more):
    """A whole array as one raw chunk. `about` joins the header's `array`, and `more` the header."""
    header = {
        "type": "chunk",
        "tag": tag,
        "kind": kind,
        "dtype": array.dtype.name,
        "call": call,
        "array": {"shape": [*array.shape], **dict(about)},
        "start": [0] * array.ndim,
        "box": {"size": [*array.shape], "codec": "raw"},
    }
    return Record(step, 1.0, header | more, array.tobytes())


def _scalars_header(header):
    call, dtypes = header["call"], [dtype for dtype, _ in header["values"]]
    numbers = [*call["order"], *call["at"]]
    fixed = struct.pack(
        f"<BB8s8siIHHQQd{len(numbers)}q",
        *(2, call["ignores_inf"], bytes.fromhex(JOB), bytes.fromhex(call["job"])),
        *(call["count"], call["host"], len(call["order"]), len(call["at"])),
        *(header["seq"], int(call["id"], 16), call["clock"], *numbers),
    )
    names = b"".join(bytes([len(dtype)]) + dtype.encode() for dtype in dtypes)
    return fixed + names + b"".join(bits for _, bits in header["values"])


def _framed(record, seq, version):
    header = {"v": version, "writer": JOB, "seq": seq} | record.header
    if header["type"] == "scalars":
        values, content, last = [], _scalars_header(header), b""
        for tag, (dtype, bits) in zip(record.tags, header["values"], strict=True):
            with np.errstate(all="ignore"):
                number = np.float32(float(np.frombuffer(bits, second_reader.dtype_of(dtype))[0]))
            values.append(Summary.Value(tag=tag, simple_value=number))
    else:
        tag = "_summarystore" if header["type"] == "marker" else "_summarystore/data"
        values, content = (
            [Summary.Value(tag=tag)],
            json.dumps(header, separators=(",", ":")).encode(),
        )
        # The data must end the record, and protobuf itself would put it before the header.
        tensor = damage.tensor("", "DT_UINT8", [len(record.data)], tensor_content=record.data)
        last = tensor.SerializeToString()
    values[0].metadata.plugin_data.plugin_name = "summarystore"
    values[0].metadata.plugin_data.content = content
    summary = b"".join(damage.field(1, value.SerializeToString() + last) for value in values)
    event = Event(step=record.step, wall_time=record.wall_time)
    return damage.frame(event.SerializeToString() + damage.field(5, summary))


def encode(records, version=2):
    """The bytes of a file without an index."""
    records = [Record(0, 1.0, {"type": "marker"}), *records]
    return damage.version(1.0) + b"".join(
        _framed(record, seq, version) for seq, record in enumerate(records)
    )


def write(folder, records, version=2):
    return logs.saved(folder, encode(records, version), f"events.out.tfevents.1.0.{JOB}.00000000")


def pack(text, tables, layouts):
    """Undoes `second_reader.unpack`, and returns the lengths and the data."""
    planes = []
    for table, layout in zip(tables, layouts, strict=True):
        dtype = second_reader.dtype_of_layout(layout)
        given = np.array([tuple(row[name] for name in dtype.names) for row in table], dtype)
        rows = given.copy()
        for name in set(dtype.names) - {"bits", "values"}:
            column = rows[name].view(f"u{dtype[name].itemsize}")
            if name == "clock":
                column -= given["wall_time"].view("u8")
            else:
                column[1:] -= given[name].view(column.dtype)[:-1]
        planes.append(rows.view(np.uint8).reshape(len(rows), dtype.itemsize).T.tobytes())
    return [*map(len, tables), len(text)], zlib.compress(b"".join(planes) + text)


def block(calls, cells, arrays):
    """A block of statistics."""
    lengths, data = pack(json.dumps(arrays).encode(), [calls, cells], second_reader.BLOCK_LAYOUTS)
    header = {"type": "statistics", "job": JOB, "lengths": lengths}
    return Record(calls[0]["step"], calls[0]["wall_time"], header, data)


def add_index(path):
    """Closes a file that holds nothing but chunks."""
    (*_, marker), *records = second_reader.records(path)
    chunks, lines = [indexes.chunk_row(*record) for record in records], [None]
    for row in chunks:
        for name in row.keys() & second_reader.LINES:
            if row[name] not in lines:
                lines.append(row[name])
            row[name] = lines.index(row[name])
    before, seq = path.read_bytes(), len(chunks) + 1
    file = {"number": 0, "size": len(before), "first_seq": 0, "last_seq": seq}
    file |= {"scalars": 0, "chunks": len(chunks), "blocks": 0}
    text = "\n".join(map(json.dumps, [*lines, []])).encode()
    lengths, data = pack(text, [[file], [], chunks, []], second_reader.INDEX_LAYOUTS)
    header = {"type": "index", "closed": True, "lengths": lengths}
    index = Record(0, 1.0, header, data + struct.pack("<Q8s", len(before), b"SSINDEX1"))
    path.write_bytes(before + _framed(index, seq, marker["v"]))
