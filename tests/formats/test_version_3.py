"""A log of format version 3, with every way in which planes are stored, keeps opening.

The file under version_3/ is never written again. `write` is how it was made.
"""

import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import summarystore as ss
from support import logs, second_reader
from support.arrays import assert_same_bits

LOG = Path(__file__).parent / "version_3"

# These come from arithmetic on integers, so that they are the same with every numpy.
_RANDOM = np.arange(4096) ** 3 % 65521
_WEIGHTS = ((_RANDOM - 32760) / 4096).astype(np.float32).reshape(64, 64)
ARRAYS = {
    "bfloat16": _WEIGHTS.astype(ml_dtypes.bfloat16),
    "float16": _WEIGHTS.astype(np.float16),
    "float32": _WEIGHTS[:16],
    "nans": (0xFFC00000 + _RANDOM[:1024] % 5).astype(np.uint32).view(np.float32),
    "complex": np.full(256, 1.5 - 2j),
    "mask": _RANDOM % 7 == 0,
    "noise": _RANDOM.astype(np.uint8),
}
ITEMS = np.arange(1024).reshape(512, 2) % 3
SCORES = np.arange(512) % 10 / 4


def write(folder):
    with ss.Writer(folder, compress=True) as writer:
        writer.write(0, ARRAYS | {"loss": 0.25})
        writer.write(1, {"items": ss.Tensor(ITEMS, ids=np.arange(512), fields={"score": SCORES})})


@pytest.mark.parametrize("has_index", [True, False])
def test_every_array_is_as_it_was_written(tmp_path, has_index):
    (file,) = LOG.iterdir()
    *_, (index_offset, *_) = second_reader.records(file)
    logs.saved(tmp_path, file.read_bytes()[: None if has_index else index_offset])
    reader = ss.Reader(tmp_path)

    for tag, array in ARRAYS.items():
        assert_same_bits(reader.get(tag, 0).read(), array)
    assert_same_bits(reader.get("items", 1).read(), ITEMS)
    assert_same_bits(reader.table("items")["score"], SCORES)
    assert reader.scalars("loss")["value"].tolist() == [0.25]
    assert reader.verify() == []


def test_a_second_reader_finds_compressed_and_plain_planes():
    found = {summary.tag: summary for summary in second_reader.read(LOG)}
    chunks = {
        header.get("member", header["tag"]): (header["box"]["codec"], event.summary.value[0].tensor)
        for event, header in second_reader.all_records(LOG)
        if header["type"] == "chunk"
    }
    mantissas, exponents = struct.unpack_from("<II", chunks["bfloat16"][1].tensor_content)

    for tag, array in ARRAYS.items():
        assert_same_bits(found[tag].value, array)
        assert chunks[tag][0] == ("raw" if tag == "noise" else "planes")
    assert_same_bits(found["items"].members["fields/score"], SCORES)
    assert chunks["fields/score"][0] == "planes"
    assert exponents < mantissas == ARRAYS["bfloat16"].size
