"""`MetricWriter` beside the real CLU."""

import inspect
import json
import logging

import flax.linen as nn
import jax
import ml_collections
import numpy as np
import optax
import pytest
import tensorflow as tf
from clu import metric_writers, periodic_actions, values
from etils import epath
from flax.training import train_state

import summarystore as ss

pytestmark = pytest.mark.peers

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 4)).astype(np.float32)


def train(create_writer, workdir):
    """A loop in the manner of flax's examples."""
    config = ml_collections.ConfigDict({"learning_rate": 0.1, "model": {"width": 3}})
    writer = create_writer(logdir=workdir, just_logging=jax.process_index() != 0)
    writer.write_hparams(dict(config))
    model = nn.Dense(config.model.width)
    state = train_state.TrainState.create(
        apply_fn=model.apply,
        params=model.init(jax.random.key(0), X),
        tx=optax.sgd(config.learning_rate),
    )

    @jax.jit
    def train_step(state):
        loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, X) ** 2).mean())(state.params)
        return state.apply_gradients(grads=grads), loss

    progress = periodic_actions.ReportProgress(
        num_train_steps=6, writer=writer, every_steps=2, every_secs=None
    )
    weights = periodic_actions.PeriodicCallback(
        every_steps=3,
        callback_fn=lambda step, t: writer.write_histograms(
            step, {"kernel": state.params["params"]["kernel"]}, {"kernel": 5}
        ),
    )
    with metric_writers.ensure_flushes(writer):
        for step in range(1, 7):
            with progress.timed("train", wait_jax_async_dispatch=False):
                state, loss = train_step(state)
            writer.write_scalars(step, {"train/loss": loss, "epoch": step // 2})
            progress(step), weights(step)
        writer.write_images(6, {"inputs": np.arange(48, dtype=np.uint8).reshape(1, 4, 4, 3)})
        writer.write_audios(6, {"sound": X[None, :, :2] / 4}, sample_rate=8000)
        writer.write_texts(6, {"note": "done"})
    return writer


def test_a_flax_loop_switches_by_one_line_and_logs_the_same(tmp_path):
    writers = [
        train(metric_writers.create_default_writer, epath.Path(tmp_path / "clu")),
        train(ss.MetricWriter, epath.Path(tmp_path / "ours")),
    ]
    # Read before closing, since those loops only flush.
    theirs, ours = (ss.Reader(tmp_path / run, live=True) for run in ("clu", "ours"))
    for writer in writers:
        writer.close()

    def listing(reader):
        return sorted((s.kind, s.tag, s.step) for s in reader.summaries() if s.kind != "hparams")

    assert listing(ours) == listing(theirs) and "steps_per_sec" in ours.tags()
    for tag in ("train/loss", "epoch", "inputs"):
        np.testing.assert_array_equal(list(ours.items(tag)), list(theirs.items(tag)))
    np.testing.assert_allclose(list(ours.items("kernel")), list(theirs.items("kernel")), atol=1e-6)
    assert ours.get("note", 6).read() == "done"
    hparams = json.loads(ours.get("hparams", 0).read())
    assert hparams == {"learning_rate": 0.1, "model": {"width": 3}}


def test_it_has_the_whole_interface_with_the_same_parameters():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    for name in metric_writers.MetricWriter.__abstractmethods__:
        expected = parameters(getattr(metric_writers.MetricWriter, name))
        assert parameters(getattr(ss.MetricWriter, name)) == expected
    assert parameters(ss.MetricWriter)[:-1] == parameters(metric_writers.create_default_writer)
    assert isinstance(ss.MetricWriter(), metric_writers.MetricWriter)


@pytest.mark.parametrize("wrap", [lambda w: w, lambda w: metric_writers.AsyncMultiWriter([w])])
def test_clus_own_helpers_write_through_it(tmp_path, wrap):
    writer = wrap(ss.MetricWriter(tmp_path, collection="eval"))
    metrics = {
        "one": np.array([1.5]),
        "scalar": values.Scalar(2),
        "text": values.Text("a"),
        "image": values.Image(X[..., None]),
        "audio": values.Audio(X[None], 8000),
        "histogram": values.Histogram(X, 7),
        "tensor": values.Summary(X, None),
    }
    metric_writers.write_values(writer, 3, metrics)
    writer.write_videos(3, {"video": np.zeros((2, 3, 4, 4, 3), np.uint8)})
    writer.close()
    assert {s.tag: (s.kind, s.shape) for s in ss.Reader(tmp_path).summaries("eval")} == {
        "one": ("scalar", ()),
        "scalar": ("scalar", ()),
        "text": ("text", ()),
        "image": ("image", (16, 4, 1)),
        "audio": ("audio", (1, 16, 4)),
        "histogram": ("histogram", (7, 3)),
        "tensor": ("tensor", (16, 4)),
        "video": ("video", (2, 3, 4, 4, 3)),
    }


def test_just_logging_stores_nothing_and_logs_the_same_lines(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.INFO, "absl")
    for create in (metric_writers.create_default_writer, ss.MetricWriter):
        writer = create(tmp_path, just_logging=True, asynchronous=False, collection="eval")
        writer.write_scalars(5, {"loss": 1 / 3, "count": 12345678, "acc": jax.numpy.float32(0.5)})
        writer.write_texts(5, {"note": "a"})
        writer.write_hparams({"lr": 0.1})
        writer.close()
    theirs, ours = (
        [record.getMessage() for record in caplog.records if record.name == name]
        for name in ("absl", "summarystore")
    )
    assert len(ours) == 3 and ours == theirs
    assert not list(tmp_path.iterdir())


def test_it_shares_a_writer_and_works_under_jit(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with ss.Writer(tmp_path) as shared:
        writer = ss.MetricWriter(shared)
        jax.jit(writer.write_scalars)(4, {"loss": X[0, :1]})
        with pytest.warns(RuntimeWarning, match="without their SummaryMetadata"):
            writer.write_summaries(4, {"x": X}, {"x": b"metadata"})
        with pytest.raises(ValueError, match=r"'loss' has shape \(16, 4\)"):
            writer.write_scalars(4, {"loss": X})
    assert ss.Reader(tmp_path).get("loss", 4).read() == X[0, 0]


def test_eager_tensorflow_tensors_are_values_too(tmp_path):
    with ss.MetricWriter(tmp_path) as writer:
        writer.write_scalars(tf.constant(2), {"loss": tf.Variable(0.5)})
        writer.write_images(2, {"image": tf.constant(X, tf.bfloat16)[..., None]})
    loss, image = ss.Reader(tmp_path).summaries(steps=2)
    assert (loss.read(), image.dtype.name, image.shape) == (0.5, "bfloat16", (16, 4, 1))
