"""A log of format version 1, holding every kind and every type of record, keeps opening.

The files under version_1/ and version_1_compiled/ are never written again. `write` and
`write_compiled` are how they were made, with the code of that version.
"""

import dataclasses
import io
import json
import re
import wave
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import PIL.Image
import pytest
from tensorboard.compat.proto.event_pb2 import Event

import summarystore as ss
from support import damage
from support.arrays import assert_same_bits

LOG = Path(__file__).parent / "version_1"
COMPILED_LOG = LOG.with_name("version_1_compiled")

PHOTOS = np.arange(4 * 4 * 6 * 3).astype(np.uint8).reshape(4, 4, 6, 3)
ARRAYS = {
    "scalar/float64": np.array(0.1),
    "scalar/float32": np.array(0.1, np.float32),
    "scalar/int64": np.array(2**62 + 1),
    "tensor/bfloat16": np.array([[1.5, -2], [np.inf, np.nan]], ml_dtypes.bfloat16),
    "tensor/int4": np.array([-8, 7], ml_dtypes.int4),
    "tensor/complex": np.array(1 + 2j, np.complex64),
    "tensor/empty": np.zeros((0, 3), bool),
}
DEEP = np.arange(24, dtype=np.uint16).reshape(2, 3, 4) * 2000
FLOATS = np.array([[-1, 0.25, 2]], np.float32)
SAMPLES = np.arange(-8, 8, dtype=np.int16) * 1000
GRID = np.arange(12, dtype=np.float32).reshape(4, 3)


def write(folder):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    halves = NamedSharding(Mesh(jax.devices()[:2], "x"), PartitionSpec("x"))
    with ss.Writer(folder, max_nonfinite=0) as writer:
        writer.write(1, ARRAYS)
        writer.write(
            2,
            {
                "axes": ss.Tensor(GRID, axes=["row", "column"]),
                "key": jax.random.key(7),
                "text": "猫\n",
                "image/png": ss.Image(PHOTOS[:2], names=["a b.png", "album/猫"]),
                "image/jpeg": ss.Image(np.full((8, 8, 3), 100, np.uint8), format="jpeg"),
                "image/deep": ss.Image(DEEP),
                "image/float": ss.Image(FLOATS, value_range=(-1, 1)),
                "audio": ss.Audio(SAMPLES, 8000),
                "video": ss.Video(PHOTOS, 5),
                "histogram": ss.Histogram(np.array([0, 1, 1, 4, np.nan]), buckets=2),
                "file": ss.File(b"\0\1\2", "blob.bin"),
                "hparams": ss.HParams({"lr": 0.5}),
            },
        )
        padded = ss.Image(jax.device_put(PHOTOS, halves), ids=np.array([5, -1, 6, 7]))
        shards = {"grid": jax.device_put(GRID, halves), "padded": padded}
        jax.jit(lambda shards: writer.write(3, {"shards": ss.Sharded(shards)}))(shards)
        writer.write(5, {"passed over": np.full(2, np.nan)}, every=2, on_nonfinite=True)


def write_compiled(folder):
    import jax

    with ss.Writer(folder) as writer:

        @jax.jit
        def run(step, rows):
            def layer(_, row):
                return None, writer.write(step, {"row": row, "sum": row.sum()})

            jax.lax.scan(layer, None, rows)

        for step in range(2):
            run(step, GRID + step)
            writer.write(step, {"eager": step + 0.5})


@pytest.fixture(params=["by its headers", "by its index"])
def reader(request, tmp_path):
    (tmp_path / "run").symlink_to(LOG)
    if request.param == "by its index":  # Only a large log is opened that way.
        with ss.Writer(tmp_path / "ballast") as writer:
            writer.write(0, {"ballast": np.zeros(9 << 20, np.uint8)})
    return ss.Reader(tmp_path)


def test_every_array_is_as_it_was_written(reader):
    expected = ARRAYS | {
        "axes": GRID,
        "key": np.array([0, 7], np.uint32),
        "image/png": PHOTOS[:2],
        "image/jpeg": np.full((8, 8, 3), 100, np.uint8),
        "image/deep": DEEP,
        "image/float": FLOATS,
        "audio": SAMPLES,
        "video": PHOTOS,
        "histogram": np.array([[0.0, 2, 3], [2, 4, 1]]),
        "file": np.array([0, 1, 2], np.uint8),
        "shards/grid": GRID,
        "shards/padded": PHOTOS[[0, 2, 3]],
    }
    found = {summary.tag: summary.read() for summary in reader.summaries("run")}

    assert (found.pop("text"), json.loads(found.pop("hparams"))) == ("猫\n", {"lr": 0.5})
    assert found.keys() == expected.keys()
    for tag, array in expected.items():
        assert_same_bits(found[tag], array)
    assert reader.losses == reader.verify() == []


def test_kinds_names_attributes_and_statistics_are_kept(reader):
    found = {summary.tag: summary for summary in reader.summaries("run")}

    kinds = "audio file histogram hparams image scalar tensor text video"
    assert sorted({summary.kind for summary in found.values()}) == kinds.split()
    assert found["image/png"].names == ("a b.png", "album/猫")
    assert found["shards/padded"].names == ("5", "6", "7")
    assert found["axes"].attrs == {"axes": ["row", "column"]}
    assert found["key"].attrs == {"prng_impl": "threefry2x32"}
    assert found["image/float"].attrs == {"value_range": [-1, 1]}
    assert found["video"].attrs == {"fps": 5}
    assert dataclasses.astuple(found["tensor/bfloat16"].stats) == (-2, 1.5, -0.25, 1, 1, (1, 0))
    assert found["histogram"].stats.first_nonfinite == (4,)
    assert found["scalar/int64"].order == found["tensor/int4"].order < found["text"].order


@pytest.mark.parametrize("log", [LOG, COMPILED_LOG], ids=["eager", "compiled"])
def test_the_index_gives_the_orders_that_the_records_have(tmp_path, log):
    (file,) = log.iterdir()
    (tmp_path / file.name).write_bytes(file.read_bytes()[:-1])  # Without its index.

    indexed, scanned = (
        [(s.tag, s.order) for s in ss.Reader(at).summaries()] for at in (log, tmp_path)
    )

    assert indexed == scanned
    assert len({order for _, order in indexed}) > 1


def test_every_write_of_a_compiled_scan_is_there_in_order():
    reader = ss.Reader(COMPILED_LOG)

    for step in range(2):
        sums = [s.read() for s in reader.summaries(tag="sum") if s.step == step]
        rows = [s.read() for s in reader.summaries(tag="row") if s.step == step]
        assert_same_bits(np.stack(rows), GRID + step)
        assert_same_bits(np.stack(sums), (GRID + step).sum(1))
    assert reader.scalars("eager")["value"].tolist() == [0.5, 1.5]


def test_it_extracts(tmp_path):
    assert ss.extract(LOG, tmp_path).losses == ()

    assert_same_bits(np.asarray(PIL.Image.open(tmp_path / "image/png/album/猫.png")), PHOTOS[1])
    assert (tmp_path / "file/blob.bin").read_bytes() == b"\0\1\2"
    assert f",{2**62 + 1}" in (tmp_path / "scalars.csv").read_text()
    with wave.open(io.BytesIO((tmp_path / "audio/00000002.wav").read_bytes())) as clip:
        assert (clip.getframerate(), clip.readframes(99)) == (8000, SAMPLES.tobytes())


@pytest.mark.parametrize("order", [b"[%d]" % 2**63, b"2[3]", b"[1],[2]", b"[0.5]"])
def test_an_index_with_an_impossible_order_is_not_believed(tmp_path, order):
    (file,) = LOG.iterdir()
    data = file.read_bytes()
    start, end = damage.spans(data)[-1]
    event = Event.FromString(data[start + 12 : end - 4])
    plugin, tensor = event.summary.value[0].metadata.plugin_data, event.summary.value[0].tensor
    header, trailer = json.loads(plugin.content), tensor.tensor_content[-16:]
    tables = zlib.decompress(tensor.tensor_content[:-16])
    forged, count = re.subn(rb"\n\[\d+\]\n", b"\n%b\n" % order, tables, count=1)
    assert count == 1
    header["text_bytes"] += len(forged) - len(tables)
    plugin.content = json.dumps(header).encode()
    tensor.tensor_content = zlib.compress(forged) + trailer
    (tmp_path / file.name).write_bytes(data[:start] + damage.frame(event.SerializeToString()))

    reader = ss.Reader(tmp_path)

    assert [s.order for s in reader.summaries()] == [s.order for s in ss.Reader(LOG).summaries()]
    assert any(
        "index is malformed" in loss.reason or "one value" in loss.reason for loss in reader.losses
    )
