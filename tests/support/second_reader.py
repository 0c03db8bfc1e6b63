"""A reader written from docs/format.md alone. It imports nothing of summarystore."""

import hashlib
import io
import json
import struct
import zlib

import ml_dtypes
import numpy as np
import PIL.Image
from crc32c import crc32c
from tensorboard.compat.proto.event_pb2 import Event


def masked(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def records(path):
    """The offset, size, event and header of each record after the version."""
    data, offset = path.read_bytes(), 0
    while offset < len(data):
        (length,) = struct.unpack_from("<Q", data, offset)
        payload = data[offset + 12 : offset + 12 + length]
        assert data[offset + 8 : offset + 12] == masked(data[offset : offset + 8])
        assert data[offset + 12 + length : offset + 16 + length] == masked(payload)
        event = Event.FromString(payload)
        if offset:
            plugin_data = event.summary.value[0].metadata.plugin_data
            assert plugin_data.plugin_name == "summarystore"
            yield offset, length + 16, event, json.loads(plugin_data.content)
        else:
            assert event.file_version == "brain.Event:2"
        offset += length + 16


def dtype_of(name):
    return np.dtype("uint8" if name == "utf8" else getattr(ml_dtypes, name, name))


def read(folder):
    """Each summary of a run as (tag, step, kind, value, names)."""
    found, arrays = [], {}
    for path in sorted(folder.iterdir()):
        for _, _, event, header in records(path):
            value = event.summary.value[0]
            if header["type"] == "scalar":
                bits = bytes.fromhex(header.get("bits", "")) or struct.pack(
                    "<f", value.simple_value
                )
                number = np.frombuffer(bits, dtype_of(header["dtype"])).reshape(())
                found.append((value.tag, event.step, "scalar", number, None))
            elif header["type"] == "chunk":
                attempt = [header["array"][key] for key in ("job", "site", "occurrence")]
                key = (header["tag"], event.step, header["kind"], header["dtype"], *attempt)
                arrays.setdefault(key, []).append((header, value.tensor.tensor_content))
    return found + [(*key[:3], *assemble(key[3], chunks)) for key, chunks in arrays.items()]


def assemble(dtype, chunks):
    about = chunks[0][0]["array"]
    array, names, padding = np.zeros(about["shape"], dtype_of(dtype)), {}, []
    for header, data in chunks:
        box = header["box"]
        where = tuple(slice(a, a + n) for a, n in zip(box["start"], box["size"], strict=True))
        if box["codec"] == "padding":
            padding += range(where[0].start, where[0].stop)
        elif box["codec"] == "raw":
            array[where] = np.frombuffer(data, array.dtype).reshape(box["size"])
        else:
            array[where] = np.asarray(PIL.Image.open(io.BytesIO(data))).reshape(box["size"])
        names.update(enumerate(box.get("names", []), box["start"][0] if about.get("batch") else 0))
    if padding:
        array = np.delete(array, padding, 0)
    value = array.tobytes().decode() if dtype == "utf8" else array
    return value, tuple(name for _, name in sorted(names.items())) or None


def index(path):
    """The header, scalar rows and chunk rows of a file's index, with lines looked up."""
    data = path.read_bytes()
    offset, magic = struct.unpack("<Q8s", data[-20:-4])
    assert magic == b"SSINDEX1"
    value = Event.FromString(data[offset + 12 : -4]).summary.value[0]
    header = json.loads(value.metadata.plugin_data.content)
    body = io.BytesIO(zlib.decompress(value.tensor.tensor_content[:-16]))
    scalar, chunk = struct.Struct("<qqqdIBI8s"), struct.Struct("<qqqdIBIIIQqqq")
    scalars = list(scalar.iter_unpack(body.read(header["scalars"] * scalar.size)))
    chunks = list(chunk.iter_unpack(body.read(header["chunks"] * chunk.size)))
    lines = [json.loads(line) for line in body]
    return (
        header,
        [[lines[v] if n in (4, 6) else v for n, v in enumerate(row)] for row in scalars],
        [[lines[v] if n in (4, 7, 8) else v for n, v in enumerate(row)] for row in chunks],
    )


def group(array):
    identity = f"{array['job']}\0{array['site']}\0{array['occurrence']}".encode()
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest(), "little")
