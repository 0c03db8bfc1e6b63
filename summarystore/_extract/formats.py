"""The two formats for feeding items to another job: safetensors files, and TFRecord shards.

Both are written here directly. The safetensors library needs the whole tensor in memory, and
TensorFlow is no dependency. An item's ordinary files, such as its .npy or .png, come from its kind.
"""

import json
import math
from collections.abc import Iterable, Iterator

import numpy as np

from summarystore import _kinds
from summarystore._format import dtypes, framing, wire
from summarystore._read.summary import Summary, body_of
from summarystore._storage import Buffer

SAFETENSORS = ".safetensors"
TFRECORD = ".tfrecord"
MAX_EXAMPLE_BYTES = (2 << 30) - (1 << 20)  # Protobuf's limit, less room for the other features.

_SAFETENSORS_METADATA = "__metadata__"
_SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3  # Field numbers in tf.train.Feature.


def safetensors_dtype(dtype: np.dtype) -> np.dtype | None:
    """Return `dtype`, or else its exact widening, or None if safetensors has neither."""
    return next((d for d in (dtype, dtypes.widened(dtype)) if d.name in _SAFETENSORS_DTYPES), None)


def safetensors(summary: Summary, item: int) -> Iterator[Buffer]:
    """Yield a .safetensors file that holds the item under its tag, a chunk at a time."""
    body, dtype = body_of(summary), safetensors_dtype(summary.dtype)
    assert dtype is not None
    shape, key = body.item_shape(item), _utf8(summary.tag).decode()
    header = json.dumps(
        {
            _SAFETENSORS_METADATA: {"step": str(summary.step), "dtype": summary.dtype.name},
            f"{key}_" if key == _SAFETENSORS_METADATA else key: {
                "dtype": _SAFETENSORS_DTYPES[dtype.name],
                "shape": shape,
                "data_offsets": [0, math.prod(shape) * dtype.itemsize],
            },
        }
    ).encode()
    header += b" " * (-len(header) % 8)  # Loaders map the data, and need it aligned.
    yield len(header).to_bytes(8, "little") + header
    for block in body.blocks(item):
        yield dtypes.as_bytes(block if block.dtype == dtype else dtypes.widen(block))


def example_bytes(summary: Summary, item: int) -> int:
    """Return about how large the item's Example will be, without reading its data."""
    body = body_of(summary)
    elements = math.prod(body.item_shape(item)) * summary.dtype.itemsize
    if _is_raw(summary, item):
        return elements
    stored = body.uncompressed_bytes(item)
    # A record can hold many items, so its size is only an upper bound.
    return min(stored, elements) if len(summary.shape) > summary.batch and elements else stored


def example(summary: Summary, item: int) -> list[Buffer]:
    """Return the item as a `tf.train.Example` in a TFRecord frame."""
    body, is_raw = body_of(summary), _is_raw(summary, item)
    data: list[Buffer]
    if is_raw:
        encoding, data = "raw", [dtypes.as_bytes(block) for block in body.blocks(item)]
    else:
        extension = summary.extension(item)
        encoding, data = extension.lstrip(".") or "bytes", list(body.stream(item, extension))
    texts = {
        "run": summary.run,
        "tag": summary.tag,
        "name": (summary.names[item] if summary.names else None) or "",
        "kind": summary.kind,
        "dtype": summary.dtype.name,
        "attrs": json.dumps(summary.attrs),
        "format": encoding,
    }
    numbers = {
        "step": [summary.step],
        "at": summary.at,
        "item": [item],
        "shape": body.item_shape(item),
    }
    features = [_bytes_feature(key, [_utf8(text)]) for key, text in texts.items()]
    features += [_int64_feature(key, values) for key, values in numbers.items()]
    if is_raw or not body.files_hold_members:
        features += _further_features(summary, item)
    # The data is the last feature, so that it can follow the rest without being copied.
    size = sum(map(len, data))
    features.append(_feature("data", _BYTES_LIST, wire.field(1, b"", size), size))
    return framing.frame(wire.field(1, b"".join(features), size), *data)


def _is_raw(summary: Summary, item: int) -> bool:
    """Tell whether the item's exact form is its elements, rather than a file such as a PNG."""
    return ".npy" in body_of(summary).files(item) and dtypes.name_of(summary.dtype) is not None


def _further_features(summary: Summary, item: int) -> Iterator[bytes]:
    """Yield the features for the item's id, fields, masks and other further arrays."""
    fields = {}
    for name in summary.arrays:
        array = np.asarray(summary.arrays.read(name, item if summary.batch else ...))
        if array.dtype.kind in "OU":
            yield _bytes_feature(name, map(_utf8, array.ravel().tolist()))
        elif array.ndim or array.dtype.kind == "c":
            yield _bytes_feature(name, [bytes(dtypes.as_bytes(np.ascontiguousarray(array)))])
            yield _bytes_feature(f"{name}/dtype", [array.dtype.name.encode()])
            yield _int64_feature(f"{name}/shape", array.shape)
            continue
        elif (array := dtypes.widen(array)).dtype.kind == "f":
            with np.errstate(all="ignore"):
                packed = array.astype("<f4").tobytes()
            yield _feature(name, _FLOAT_LIST, wire.field(1, packed))
        else:
            yield _int64_feature(name, [int(array)])
        if name.startswith(_kinds.FIELDS):
            fields[name.removeprefix(_kinds.FIELDS)] = array.tolist()
    if fields:  # An Example's floats have 32 bits, and its integers a sign, so JSON keeps the rest.
        yield _bytes_feature("fields", [json.dumps(fields, default=str).encode()])


def _bytes_feature(key: str, values: Iterable[bytes]) -> bytes:
    return _feature(key, _BYTES_LIST, b"".join(wire.field(1, value) for value in values))


def _int64_feature(key: str, values: Iterable[int]) -> bytes:
    return _feature(key, _INT64_LIST, wire.field(1, b"".join(map(wire.varint, values))))


def _feature(key: str, list_field: int, encoded_list: bytes, following_bytes: int = 0) -> bytes:
    """Return an entry of the map in tf.train.Features, less the bytes that are to follow it."""
    feature = wire.field(list_field, encoded_list, following_bytes)
    entry = wire.field(1, key.encode()) + wire.field(2, feature, following_bytes)
    return wire.field(1, entry, following_bytes)


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
