"""The next job's own loaders read what `extract` wrote."""

import json

import ml_dtypes
import numpy as np
import pytest

import summarystore as ss
from support.arrays import assert_same_bits, random_bits
from support.extraction import photos, write

pytestmark = pytest.mark.peers


def examples(pattern):
    import tensorflow as tf

    texts = ["run", "tag", "name", "kind", "dtype", "attrs", "format", "data"]
    features = {
        **{key: tf.io.FixedLenFeature([], tf.string) for key in texts},
        **{key: tf.io.FixedLenFeature([], tf.int64) for key in ("step", "item")},
        "shape": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
    }
    records = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(str(pattern))))
    return records.map(lambda record: tf.io.parse_single_example(record, features))


def test_tf_data_reads_photos_from_shards(tmp_path):
    import tensorflow as tf

    pixels, names = photos(40), [f"猫 {i}.png" for i in range(40)]
    batches = [
        (s, {"out": ss.Image(pixels[s : s + 10], names=names[s : s + 10])})
        for s in range(0, 40, 10)
    ]
    write(tmp_path / "log", *batches)

    report = ss.extract(tmp_path / "log", tmp_path / "out", format="tfrecord", shard_bytes=2000)

    found = list(examples(tmp_path / "out/out/*.tfrecord"))
    assert report.written > 1
    assert [example["name"].numpy().decode() for example in found] == names
    assert [int(example["step"] + example["item"]) for example in found] == list(range(40))
    assert {example["format"].numpy() for example in found} == {b"png"}
    assert_same_bits(np.stack([tf.io.decode_png(example["data"]) for example in found]), pixels)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64, np.complex64])
def test_tf_data_reads_tensors_bit_for_bit(tmp_path, dtype):
    import tensorflow as tf

    array = random_bits(np.random.default_rng(0), dtype, (3, 1 << 20))
    write(
        tmp_path / "log",
        (-3, {"x": ss.Tensor(array, axes=["row", "column"])}),
        (1, {"x": array[:0]}),
    )

    ss.extract(tmp_path / "log", tmp_path / "out", format="tfrecord")

    first, empty = examples(tmp_path / "out/x/*.tfrecord")
    for example, expected in ((first, array), (empty, array[:0])):
        flat = tf.io.decode_raw(example["data"], tf.as_dtype(example["dtype"].numpy().decode()))
        assert_same_bits(tf.reshape(flat, example["shape"]).numpy(), expected)
    assert (int(first["step"]), first["format"].numpy()) == (-3, b"raw")
    assert json.loads(first["attrs"].numpy()) == {"axes": ["row", "column"]}


def test_torch_loads_bfloat16_and_float8_from_safetensors(tmp_path):
    import safetensors.torch
    import torch

    rng = np.random.default_rng(0)
    dtypes = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
    arrays = {name: random_bits(rng, getattr(ml_dtypes, name), (4, 6)) for name in dtypes}
    write(tmp_path / "log", (0, arrays))

    ss.extract(tmp_path / "log", tmp_path / "out", tensor_format="safetensors")

    for name, array in arrays.items():
        tensor = safetensors.torch.load_file(tmp_path / "out" / name / "00000000.safetensors")[name]
        assert (tensor.dtype, tensor.shape) == (getattr(torch, name), array.shape)
        assert tensor.view(torch.uint8).numpy().tobytes() == array.tobytes()
