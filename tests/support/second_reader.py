"""A reader written from docs/format.md alone. It imports nothing of summarystore."""

import io
import json
import math
import struct
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
import PIL.Image
import zstandard
from crc32c import crc32c
from tensorboard.compat.proto.event_pb2 import Event

CALL_DEFAULTS = {"at": [], "host": 0, "ignores_inf": False}

# The layout of a packed table is `name:type` for each column.
_RECORD = "offset:i8 size:u4 seq:i8 context:u4"
_VALUE = "slot:i4 step:i8 wall_time:f8 clock:f8 id:u8 order:i8 series:u4 nonfinite:u1"
INDEX_LAYOUTS = [
    "number:i8 size:i8 first_seq:i8 last_seq:i8 scalars:i8 chunks:i8 blocks:i8",
    f"{_RECORD} {_VALUE} bits:V8",
    f"{_RECORD} {_VALUE} array:u4 box:u4 names:u4 position:i8 count:i8 total:i8",
    f"{_RECORD} tags:u4 tally:u4 first_step:i8 last_step:i8 first_clock:f8 last_clock:f8 "
    "nonfinite:u1 nonfinite_step:i8",
]
BLOCK_LAYOUTS = ["step:i8 wall_time:f8 clock:f8 id:u8 order:i8", "call:u4 array:u4 values:(7,)f8"]
LINES = {"context", "series", "array", "box", "names", "tags", "tally"}


class Found(NamedTuple):
    """A summary. A batch with extents is a list of its items."""

    tag: str
    step: int
    kind: str
    value: object
    names: tuple | None
    call: dict
    members: dict


def masked(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def records(path):
    """The offset, size, event and header of each record that has a header."""
    data, offset = path.read_bytes(), 0
    while offset < len(data):
        (length,) = struct.unpack_from("<Q", data, offset)
        payload = data[offset + 12 : offset + 12 + length]
        assert data[offset + 8 : offset + 12] == masked(data[offset : offset + 8])
        assert data[offset + 12 + length : offset + 16 + length] == masked(payload)
        event = Event.FromString(payload)
        if not offset:
            assert event.file_version == "brain.Event:2"
        elif event.session_log.msg != "summarystore":
            plugin_data = event.summary.value[0].metadata.plugin_data
            assert plugin_data.plugin_name == "summarystore"
            yield offset, length + 16, event, header_of(event, plugin_data.content)
        offset += length + 16


def header_of(event, content):
    if content[0] != 2:
        header = json.loads(content)
        if "call" in header:
            header["call"] = {**CALL_DEFAULTS, "clock": event.wall_time, **header["call"]}
        return header
    stream = io.BytesIO(content)

    def take(layout):
        return struct.unpack(layout, stream.read(struct.calcsize(layout)))

    _, flags, _, job, count, host, orders, ats, seq, number, clock = take("<BB8s8siIHHQQd")
    call = {"job": job.hex(), "id": f"{number:016x}", "count": count, "host": host, "clock": clock}
    call |= {"order": [*take(f"<{orders}q")], "at": [*take(f"<{ats}q")], "ignores_inf": flags == 1}
    dtypes = []
    for _ in event.summary.value:
        dtypes.append(stream.read(take("B")[0]).decode() or dtypes[-1])
    values = [(dtype, stream.read(dtype_of(dtype).itemsize)) for dtype in dtypes]
    assert not stream.read()
    return {"type": "scalars", "seq": seq, "call": call, "values": values}


def dtype_of(name):
    return np.dtype(
        {"utf8": "uint8", "strings": object}.get(name) or getattr(ml_dtypes, name, name)
    )


def all_records(folder):
    return [
        (event, header) for path in sorted(folder.iterdir()) for *_, event, header in records(path)
    ]


def read(folder):
    """Each summary of a run."""
    found, arrays = {}, {}
    for event, header in all_records(folder):
        if header["type"] not in ("scalars", "chunk"):
            continue
        call = header["call"]
        identity = call["id"], call["host"], event.step
        if header["type"] == "chunk":
            members = arrays.setdefault((*identity, header["tag"]), {})
            chunk = header, event.summary.value[0].tensor.tensor_content
            members.setdefault(header.get("member", ""), []).append(chunk)
        for stock, (dtype, bits) in zip(
            event.summary.value, header.get("values", ()), strict=False
        ):
            number = np.frombuffer(bits, dtype_of(dtype)).reshape(())
            found[*identity, stock.tag] = Found(
                stock.tag, event.step, "scalar", number, None, call, {}
            )
    for key, members in arrays.items():
        main = members.pop("")
        header = main[0][0]
        assert sorted(members) == sorted(header.get("members", []))
        others = {name: assemble(chunks)[0] for name, chunks in members.items()}
        found[key] = Found(key[3], key[2], header["kind"], *assemble(main), header["call"], others)
    return list(found.values())


def decode(box, dtype, data):
    shape = box.get("extent", box["size"])
    if box["codec"] == "raw":
        return np.frombuffer(data, dtype).reshape(shape)
    if box["codec"] == "planes":
        return from_planes(data, dtype, math.prod(shape)).reshape(shape)
    if box["codec"] == "strings":
        return np.array(json.loads(data), object).reshape(shape)
    return np.asarray(PIL.Image.open(io.BytesIO(data))).reshape(shape)


def from_planes(data, dtype, count):
    stream, planes = io.BytesIO(data), []
    for size in struct.unpack(f"<{dtype.itemsize}I", stream.read(4 * dtype.itemsize)):
        plane = stream.read(size)
        planes.append(np.frombuffer(plane if size == count else zstandard.decompress(plane), "u1"))
    assert not stream.read()
    elements = np.stack(planes, axis=1)
    if dtype.name in ("bfloat16", "float32"):
        bits = np.unpackbits(elements, axis=1, bitorder="little")
        elements = np.packbits(np.roll(bits, -1, axis=1), axis=1, bitorder="little")
    return np.frombuffer(elements.tobytes(), dtype)


def assemble(chunks):
    about, dtype = chunks[0][0]["array"], chunks[0][0]["dtype"]
    array, names, padding, extents = np.zeros(about["shape"], dtype_of(dtype)), {}, [], {}
    for header, data in chunks:
        box, start = header["box"], header["start"]
        shape, first = box.get("extent", box["size"]), start[0] if about.get("batch") else 0
        where = tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))
        if box["codec"] == "padding":
            padding += range(where[0].start, where[0].stop)
        else:
            array[where] = decode(box, array.dtype, data)
        if "extent" in box:
            extents[first] = array[where][0] if about.get("batch") else array[where]
        names.update(enumerate(header.get("names", []), first))
    if extents and about.get("batch"):
        value = [extents.get(n, item) for n, item in enumerate(array) if n not in padding]
    elif dtype == "utf8":
        value = array.tobytes().decode()
    else:
        value = extents.get(0, np.delete(array, padding, 0) if padding else array)
    return value, tuple(name for _, name in sorted(names.items())) or None


def dtype_of_layout(layout):
    return np.dtype([tuple(column.split(":")) for column in layout.split()])


def unpack(data, lengths, layouts):
    """The text, and each table as a list of rows."""
    stream, tables = io.BytesIO(zlib.decompress(data)), []
    for count, layout in zip(lengths, layouts, strict=False):
        dtype = dtype_of_layout(layout)
        planes = np.frombuffer(stream.read(count * dtype.itemsize), np.uint8)
        rows = np.frombuffer(bytearray(planes.reshape(dtype.itemsize, count).T.tobytes()), dtype)
        for name in dtype.names:
            if name not in ("bits", "values"):
                column = rows[name].view(f"u{dtype[name].itemsize}")
                if name == "clock":
                    column += rows["wall_time"].view("u8")
                else:
                    column[:] = np.cumsum(column, dtype=column.dtype)
        tables.append([dict(zip(dtype.names, row, strict=True)) for row in rows.tolist()])
    text = stream.read()
    assert len(text) == lengths[-1]
    return text, *tables


def statistics(folder):
    """Each row of statistics as (tag, step, at, call id, order, the seven values)."""
    rows = []
    for event, header in all_records(folder):
        if header["type"] == "statistics":
            data = event.summary.value[0].tensor.tensor_content
            text, calls, cells = unpack(data, header["lengths"], BLOCK_LAYOUTS)
            arrays = json.loads(text)
            for cell in cells:
                call, (tag, _, _, at, offset, _) = calls[cell["call"]], arrays[cell["array"]]
                numbers = (call["id"] + offset) % 2**64, call["order"] + offset
                rows.append((tag, call["step"], tuple(at), *numbers, cell["values"]))
    return rows


def index(path):
    """A file's index: its header, its notes, and its four tables with their lines looked up."""
    data = path.read_bytes()
    offset, magic = struct.unpack("<Q8s", data[-20:-4])
    assert magic == b"SSINDEX1"
    value = Event.FromString(data[offset + 12 : -4]).summary.value[0]
    header = json.loads(value.metadata.plugin_data.content)
    text, *tables = unpack(value.tensor.tensor_content[:-16], header["lengths"], INDEX_LAYOUTS)
    *lines, notes = map(json.loads, text.split(b"\n"))
    for row in (row for table in tables for row in table):
        for name in row.keys() & LINES:
            row[name] = lines[row[name]]
    return header, notes, *tables
