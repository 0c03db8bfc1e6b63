"""One item as a `tf.train.Example` in a TFRecord frame, without TensorFlow."""

import json
import math
from collections.abc import Iterable, Iterator

import numpy as np

from summarystore._format import dtypes, framing, wire
from summarystore._kinds import members
from summarystore._read import Summary, body_of
from summarystore._storage import Buffer

EXTENSION = ".tfrecord"
MAX_ITEM_BYTES = (2 << 30) - (1 << 20)  # Protobuf's limit, less room for the other features.

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3  # Field numbers in tf.train.Feature.


def estimate_bytes(summary: Summary, item: int) -> int:
    """Returns about how large the item's data is, without reading it."""
    elements = math.prod(body_of(summary).item_shape(item)) * summary.dtype.itemsize
    if _is_array(summary, item):
        return elements
    stored = sum(size for _, _, size in body_of(summary).spans(item))
    # A record can hold many items, so its size is only an upper bound.
    return min(stored, elements) if len(summary.shape) > summary.batch and elements else stored


def record(summary: Summary, item: int) -> list[Buffer]:
    """Returns the framed Example."""
    data: list[Buffer]
    if _is_array(summary, item):
        encoding, data = "raw", [dtypes.as_bytes(block) for block in body_of(summary).blocks(item)]
    else:
        extension = summary.extension(item)
        encoding, data = (
            extension.lstrip(".") or "bytes",
            list(body_of(summary).stream(item, extension)),
        )
    name = summary.names[item] if summary.names else None
    texts = {
        "run": summary.run,
        "tag": summary.tag,
        "name": name or "",
        "kind": summary.kind,
        "dtype": summary.dtype.name,
        "attrs": json.dumps(summary.attrs),
        "format": encoding,
    }
    numbers = {
        "step": [summary.step],
        "at": summary.at,
        "item": [item],
        "shape": body_of(summary).item_shape(item),
    }
    size = sum(map(len, data))
    features = [
        *(
            _bytes_feature(key, text.encode(errors="backslashreplace"))
            for key, text in texts.items()
        ),
        *(_int64_feature(key, values) for key, values in numbers.items()),
        *_further_features(summary, item),
        _bytes_feature("data", b"", size),  # Last, so that the data follows without a copy.
    ]
    return framing.frame(wire.field(1, b"".join(features), size), *data)


def _further_features(summary: Summary, item: int) -> Iterator[bytes]:
    fields = {}
    body = body_of(summary)
    for member in () if body.files_hold_members and not _is_array(summary, item) else body.members:
        array = np.asarray(summary.arrays.read(member, item if summary.batch else ...))
        if array.dtype.kind in "OU":
            yield _texts_feature(member, array.ravel().tolist())
        elif array.ndim or array.dtype.kind == "c":
            yield _bytes_feature(member, bytes(dtypes.as_bytes(np.ascontiguousarray(array))))
            yield _bytes_feature(f"{member}/dtype", array.dtype.name.encode())
            yield _int64_feature(f"{member}/shape", array.shape)
            continue
        elif (array := dtypes.widen(array)).dtype.kind == "f":
            with np.errstate(all="ignore"):
                yield _feature(member, _FLOAT_LIST, array.astype("<f4").tobytes())
        else:
            yield _int64_feature(member, [int(array)])
        if member.startswith(members.FIELDS):
            fields[member.removeprefix(members.FIELDS)] = array.tolist()
    if fields:  # An Example's floats have 32 bits, and its integers a sign.
        yield _bytes_feature("fields", json.dumps(fields, default=str).encode())


def _is_array(summary: Summary, item: int) -> bool:
    """Whether the item's exact form is its elements, rather than a file such as a PNG."""
    return ".npy" in body_of(summary).files(item) and dtypes.name_of(summary.dtype) is not None


def _bytes_feature(key: str, value: bytes, following_bytes: int = 0) -> bytes:
    return _feature(key, _BYTES_LIST, value, following_bytes)


def _texts_feature(key: str, texts: Iterable[str]) -> bytes:
    values = b"".join(wire.field(1, text.encode(errors="backslashreplace")) for text in texts)
    return wire.field(
        1, wire.field(1, key.encode()) + wire.field(2, wire.field(_BYTES_LIST, values))
    )


def _int64_feature(key: str, values: Iterable[int]) -> bytes:
    return _feature(key, _INT64_LIST, b"".join(map(wire.varint, values)))


def _feature(key: str, list_field: int, value: bytes, following_bytes: int = 0) -> bytes:
    """Returns an entry of the map in tf.train.Features."""
    for number in (1, list_field, 2):  # The list's value, the Feature's list, the entry's value.
        value = wire.field(number, value, following_bytes)
    return wire.field(1, wire.field(1, key.encode()) + value, following_bytes)
