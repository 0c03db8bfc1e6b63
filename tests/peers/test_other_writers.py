"""What the real writers are given comes back, including what the corpus has no case of."""

import json
import shutil

import numpy as np
import pytest

import summarystore as ss
from support import command

pytestmark = pytest.mark.peers

VERTICES = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
FACES = np.array([[[0, 1, 2]], [[1, 2, 3]]], np.int32)


def test_tensorflow_2(tmp_path):
    import tensorflow as tf
    from tensorboard.plugins.mesh import summary_v2 as mesh

    rng = np.random.default_rng(0)
    images = {f"image{n}": rng.integers(0, 256, (2, 5, 7, n), np.uint8) for n in (1, 2, 3, 4)}
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        for step in range(50):
            tf.summary.scalar("loss", step / 8, step, description="Lower is *better*.")
        for tag, batch in images.items():
            tf.summary.image(tag, batch, 0)
        tf.summary.audio("clip", np.full((1, 20, 2), 0.5, np.float32), 8000, 0)
        tf.summary.histogram("spread", [1.0, 2.0, 2.0], 0, buckets=2)
        tf.summary.text("cube", tf.reshape(list("abcdefgh"), [2, 2, 2]), 0)
        tf.summary.write("float8", tf.cast([1.0, 2.0], tf.dtypes.experimental.float8_e5m2), 0)
        tf.summary.write("binary", tf.constant([b"a\0", b"\xff"]), 0)
        mesh.mesh("cloud", VERTICES, step=0)
        mesh.mesh("solid", VERTICES, FACES, step=0)
        tf.summary.flush()
    reader = ss.Reader(tmp_path)

    assert reader.verify() == []
    assert reader.scalars("loss")["value"].tolist() == [step / 8 for step in range(50)]
    for tag, batch in images.items():
        assert np.array_equal(reader.get(tag, 0).read(), batch)
    assert np.array_equal(reader.get("clip", 0).read(), np.full((1, 20, 2), 16384))
    assert reader.get("spread", 0).read().tolist() == [[1, 1.5, 1], [1.5, 2, 2]]
    assert reader.get("cube", 0).read() == "a\tb\nc\td\ne\tf\ng\th\n"
    assert reader.get("float8", 0).read().tolist() == [1, 2]
    assert b"a\0" in reader.get("binary", 0).encoded()
    assert reader.get("cloud", 0).attrs["parts"] == ["vertices"]
    assert reader.get("solid", 0).attrs["parts"] == ["vertices", "faces"]
    assert np.array_equal(reader.get("solid", 0).read(), VERTICES)


def test_tensorflow_1_across_a_reopened_writer(tmp_path):
    import tensorflow.compat.v1 as tf
    from tensorboard.summary import v1

    with tf.Graph().as_default(), tf.Session() as session:
        tf.summary.text("note", tf.constant("hello"))
        tf.summary.histogram("spread", tf.constant([-1.0, 0.0, 5.0]))
        v1.scalar("loss", tf.constant(0.5), collections=[tf.GraphKeys.SUMMARIES])
        writer = tf.summary.FileWriter(str(tmp_path), filename_suffix=".a")
        merged = session.run(tf.summary.merge_all())
        writer.add_summary(merged, 0)
        writer.close()
        (first,) = tmp_path.iterdir()
        first.rename(tmp_path / "events.out.tfevents.0")
        writer.reopen()
        writer.add_summary(merged, 1)
        writer.close()
    reader = ss.Reader(tmp_path)

    assert [summary.read() for summary in reader.summaries(tag="note")] == ["hello", "hello"]
    assert reader.scalars("loss/scalar_summary")["step"].tolist() == [0, 1]
    buckets = reader.get("spread", 1).read()
    assert buckets[:, 2].sum() == 3
    assert np.abs(buckets).max() < 10


@pytest.mark.parametrize("library", ["torch.utils.tensorboard", "tensorboardX"])
def test_pytorch_and_tensorboardx(tmp_path, library):
    import importlib

    import torch

    image = np.random.default_rng(0).integers(0, 256, (3, 5, 7), np.uint8)
    with importlib.import_module(library).SummaryWriter(str(tmp_path)) as writer:
        writer.add_image("image", image, 3)
        writer.add_histogram("spread", np.array([1.0, 2.0, 2.0]), 3, bins=2)
        writer.add_pr_curve("pr", np.array([0, 1]), np.array([0.2, 0.9]), 3, num_thresholds=5)
        writer.add_mesh("cloud", torch.tensor(VERTICES), global_step=3)
        writer.add_mesh("solid", torch.tensor(VERTICES), faces=torch.tensor(FACES), global_step=3)
        writer.add_hparams({"rate": 0.1, "name": "adam", "warm": True}, {"score": 1.0})
    reader = ss.Reader(tmp_path)
    (start,) = reader.summaries(tag="_hparams_/session_start_info")

    assert reader.verify() == []
    assert np.array_equal(reader.get("image", 3).read(), np.moveaxis(image, 0, -1))
    assert reader.get("spread", 3).read()[:, 2].sum() == 3
    assert reader.get("pr", 3).shape == (6, 5)
    assert reader.get("cloud", 3).attrs["parts"] == ["vertices"]
    assert reader.get("solid", 3).encoded(1).endswith(FACES[1].tobytes())
    assert json.loads(start.encoded())["hparams"] == {"rate": 0.1, "name": "adam", "warm": True}
    assert reader.hparams(start.run) == {"rate": 0.1, "name": "adam", "warm": True}


@pytest.mark.parametrize("library", ["torch.utils.tensorboard", "tensorboardX"])
def test_embeddings_and_purge_step_of_pytorch_and_tensorboardx(tmp_path, library):
    import importlib

    import torch

    new_writer = importlib.import_module(library).SummaryWriter
    vectors, rows = torch.tensor(VERTICES[0]) / 7, [[word, "1"] for word in ('"', "a b", "é", "#")]
    with new_writer(str(tmp_path), filename_suffix=".a") as writer:
        for step in range(5):
            writer.add_scalar("loss", step, step)
    with new_writer(str(tmp_path), purge_step=3, filename_suffix=".b") as writer:
        options = {"label_img": torch.ones(4, 3, 2, 2), "metadata_header": ["word", "count"]}
        writer.add_embedding(vectors, rows, global_step=12, tag="val/words", **options)
        writer.add_embedding(vectors, list("abcd"))
    reader = ss.Reader(tmp_path)
    words = reader.get("val/words", 12)

    assert reader.verify() == []
    assert np.array_equal(words.read(), vectors.numpy())
    assert (words.arrays["labels"].tolist(), words.arrays["sprite"].shape) == (rows, (4, 4, 3))
    assert reader.get("default", 0).arrays["labels"].tolist() == list("abcd")
    assert reader.scalars("loss", current=True)["step"].tolist() == [0, 1, 2]
    assert len(reader.summaries(kind="tensor", current=True)) == 2


def test_hparams_embeddings_and_a_debugger_dump_of_tensorflow(tmp_path):
    import tensorflow as tf
    from tensorboard.plugins import projector
    from tensorboard.plugins.hparams import api as hp

    callback = hp.KerasCallback(str(tmp_path), {"units": 32, "dropout": 0.0, "optimizer": "sgd"})
    callback.on_train_begin()
    callback.on_train_end()
    variables = {f"v{n}": tf.Variable(VERTICES[0] + n) for n in range(3000)}  # Several blocks.
    tf.train.Checkpoint(**variables).save(str(tmp_path / "embedding.ckpt"))
    config = projector.ProjectorConfig()
    for name in "v0", "v999", "absent":
        config.embeddings.add(tensor_name=f"{name}/.ATTRIBUTES/VARIABLE_VALUE")
    projector.visualize_embeddings(str(tmp_path), config)
    dump = tf.debugging.experimental.enable_dump_debug_info(str(tmp_path), "FULL_HEALTH")
    tf.function(tf.math.log)(tf.ones(2))
    dump.FlushNonExecutionFiles()
    dump.FlushExecutionFiles()
    tf.debugging.experimental.disable_dump_debug_info()
    for path in tmp_path.glob("tfdbg_events.*"):
        shutil.copy(path, tmp_path / f"renamed{path.suffix}")
    reader = ss.Reader(tmp_path)

    assert reader.verify() == []
    assert reader.hparams() == {"units": 32, "dropout": 0, "optimizer": "sgd"}
    assert [tag for tag in reader.tags() if "_hparams_" not in tag] == ["v0", "v999"]
    assert np.array_equal(reader.get("v999", 1).read(), VERTICES[0] + 999)


def test_tensorflow_reads_a_repaired_log_to_its_end(tmp_path):
    import tensorflow as tf
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(tmp_path / "in")) as writer:
        for step in range(100):
            writer.add_scalar("loss", step, step)
    (file,) = (tmp_path / "in").iterdir()
    data = bytearray(file.read_bytes())
    data[300:310] = b"0123456789"
    file.write_bytes(data)
    command.run("repair", file, tmp_path / "out", "--steps", "20:")

    (repaired,) = (tmp_path / "out").iterdir()
    events = tf.compat.v1.train.summary_iterator(str(repaired))
    assert [event.step for event in events if event.summary.value] == list(range(20, 100))
