import ml_dtypes
import numpy as np
import pytest

import summarystore as ss
from support.arrays import DTYPES, assert_same_bits, few_bits, random_bits

pytestmark = pytest.mark.peers


def test_tensorflow_parses_every_record_and_tensor(tmp_path):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    arrays = [random_bits(rng, dtype, (2, 3)) for dtype in DTYPES]
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"arrays": arrays})
        writer.write(1, {"empty": np.zeros((0, 2), ml_dtypes.int4), "text": "a", "loss": 0.5})
        writer.write(2, {"image": ss.Image(np.zeros((4, 4, 3), np.uint8))})
    (path,) = tmp_path.iterdir()

    events = list(tf.compat.v1.train.summary_iterator(str(path)))
    values = [value for event in events for value in event.summary.value]
    parsed = [
        tf.io.parse_tensor(value.tensor.SerializeToString(), value.tensor.dtype).numpy()
        for value in values
        if value.HasField("tensor")
    ]
    assert [value.simple_value for value in values if value.tag == "loss"] == [0.5]
    for found, array in zip(parsed[1:], arrays, strict=False):
        assert found.tobytes() == array.tobytes()
    assert_same_bits(parsed[1 + DTYPES.index(np.float32)], arrays[DTYPES.index(np.float32)])


def test_tensorflow_parses_a_compressed_tensor_as_a_vector_of_bytes(tmp_path):
    import tensorflow as tf

    array = few_bits(np.random.default_rng(0), np.float32, (100, 100))
    with ss.Writer(tmp_path, compress=True) as writer:
        writer.write(0, {"array": array, "loss": 0.5})
    (path,) = tmp_path.iterdir()

    events = list(tf.compat.v1.train.summary_iterator(str(path)))
    values = [value for event in events for value in event.summary.value]
    _, chunk, _ = (tf.make_ndarray(value.tensor) for value in values if value.HasField("tensor"))
    assert (chunk.dtype, chunk.ndim) == (np.uint8, 1)
    assert chunk.nbytes < array.nbytes / 2
    assert [value.simple_value for value in values if value.tag == "loss"] == [0.5]
