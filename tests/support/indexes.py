"""Holds a file's index against its records, both as the second reader sees them."""

import base64
import math

import numpy as np

from support import second_reader


def _shared_columns(offset, size, event, header, slot):
    call = header["call"]
    rest = call["order"][1:] if call["order"] else None
    return {
        "offset": offset,
        "size": size,
        "seq": header["seq"],
        "context": [*map(call.get, ("job", "host", "count", "at")), rest, call["ignores_inf"]],
        "slot": slot,
        "step": event.step,
        "wall_time": event.wall_time,
        "clock": call["clock"],
        "id": int(call["id"], 16),
        "order": [*call["order"], 0][0],
    }


def _scalar_rows(offset, size, event, header):
    for slot, (dtype, bits) in enumerate(header["values"]):
        number = float(np.frombuffer(bits, second_reader.dtype_of(dtype))[0])
        is_inf = math.isinf(number) and not header["call"]["ignores_inf"]
        yield _shared_columns(offset, size, event, header, slot) | {
            "series": {"tag": event.summary.value[slot].tag, "kind": "scalar", "dtype": dtype},
            "nonfinite": math.isnan(number) or is_inf,
            "bits": bits.ljust(8, b"\0"),
        }


def chunk_row(offset, size, event, header):
    shape, box = header["array"]["shape"], header["box"]
    series = "tag", "kind", "dtype", "member", "members", "curves"
    lengths = [length or 1 for length in shape]
    return _shared_columns(offset, size, event, header, 0) | {
        "series": {key: header[key] for key in series if key in header},
        "nonfinite": "first" in box.get("stats", {}),
        "array": header["array"],
        "box": box,
        "names": header.get("names"),
        "position": np.ravel_multi_index(header["start"], lengths) if shape else 0,
        "count": math.prod(box["size"]),
        "total": math.prod(shape),
    }


def assert_index_matches_headers(path):
    """For a writer's only file."""
    index, notes, (file,), scalars, chunks, blocks = second_reader.index(path)
    records = list(second_reader.records(path))

    assert [header["seq"] for *_, header in records] == list(range(len(records)))
    assert (records[0][3]["type"], records[-1][3], index["closed"]) == ("marker", index, True)
    counts = len(scalars), len(chunks), len(blocks)
    assert [*file.values()] == [0, records[-1][0], 0, index["seq"], *counts]
    for record in records:
        offset, size, event, header = record
        if header["type"] == "scalars":
            for row in _scalar_rows(*record):
                assert scalars.pop(0) == row
        elif header["type"] == "chunk":
            if (data := chunks[0]["box"].pop("data", None)) is not None:
                assert base64.b64decode(data) == event.summary.value[0].tensor.tensor_content
            assert chunks.pop(0) == chunk_row(*record)
        elif header["type"] == "statistics":
            block = blocks.pop(0)
            assert (block["offset"], block["size"], block["seq"]) == (offset, size, header["seq"])
            assert sum(tally[0] for tally in block["tally"]) == header["lengths"][1]
        elif header["type"] == "note":
            assert notes.pop(0) == [0, event.wall_time, header["job"], header["note"]]
    assert scalars == chunks == blocks == notes == []
