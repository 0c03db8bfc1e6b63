"""What `SummaryWriter` stores. tests/peers compares it with the originals in TensorBoard."""

import io
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

import summarystore as ss

rng = np.random.default_rng(0)


def shown(folder):
    """The one picture that stock TensorBoard gets."""
    (file,) = [
        value.tensor.string_val[2]
        for event in EventFileLoader(str(next(folder.iterdir()))).Load()
        for value in event.summary.value
        if value.metadata.plugin_data.plugin_name == "images"
    ]
    return Image.open(io.BytesIO(file))


def test_values_come_back_exactly_with_channels_last(tmp_path):
    images, vertices = rng.random((9, 3, 4, 5)), rng.random((2, 4, 3), np.float32)
    faces = np.array([[[0, 1, 2]], [[1, 2, 3]]])
    with ss.SummaryWriter(tmp_path) as writer:
        writer.add_scalar("count", np.array([2**53 + 1]), 3.0, walltime=12.5)
        writer.add_images("batch", images, 1)
        writer.add_mesh("mesh", vertices, faces=faces, global_step=1)
        writer.add_tensor("tensor", [1, 2])
    reader = ss.Reader(tmp_path)
    assert (reader.get("count", 3).read(), reader.get("count", 3).wall_time) == (2**53 + 1, 12.5)
    np.testing.assert_array_equal(reader.get("batch", 1).read(), images.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(reader.get("mesh", 1).read(), vertices)
    np.testing.assert_array_equal(reader.get("mesh", 1).arrays["faces"], faces)
    assert reader.get("tensor", 0).read().tolist() == [1, 2]
    assert reader.verify() == []


def test_a_mesh_extracts_with_its_faces_and_colours(tmp_path):
    with ss.SummaryWriter(tmp_path / "log") as writer:
        writer.add_mesh("m", np.eye(3)[None], np.full((1, 3, 3), 200), np.array([[[2, 1, 0]]]))
    ss.extract(tmp_path / "log", tmp_path / "out")
    ply = (tmp_path / "out/m/00000000_0.ply").read_bytes()
    assert b"property uchar red" in ply and b"element face 1" in ply
    assert ply.endswith(bytes([200, 200, 200, 3]) + np.array([2, 1, 0], "<i4").tobytes())


def test_a_batch_of_videos_is_stored_apart_and_shown_as_one_grid(tmp_path):
    clips = rng.integers(0, 256, (3, 2, 3, 4, 5), np.uint8)
    with ss.SummaryWriter(tmp_path) as writer:
        writer.add_video("clips", clips, 0)
    stored = np.moveaxis(clips, 2, -1)
    np.testing.assert_array_equal(ss.Reader(tmp_path).get("clips", 0).read(), stored)
    animation = shown(tmp_path)
    assert animation.n_frames == 2
    np.testing.assert_array_equal(animation, np.hstack([*stored[:, 0], 0 * stored[0, 0]]))


@pytest.mark.parametrize("rest", [(1, "HW", ["cat"]), ("HW", ["cat"])], ids=["torch", "X"])
def test_boxes_are_drawn_for_stock_tensorboard_but_not_into_what_is_stored(tmp_path, rest):
    with ss.SummaryWriter(tmp_path) as writer:
        writer.add_image_with_boxes("x", np.zeros((60, 60)), [[10, 10, 50, 50]], 0, None, *rest)
    summary = ss.Reader(tmp_path).get("x", 0)
    assert not summary.read().any() and summary.attrs["classes"] == ["cat"]
    assert summary.arrays["boxes/boxes"].tolist() == [[10, 10, 50, 50]]
    picture = shown(tmp_path)
    assert (picture.getpixel((30, 10)), picture.getpixel((30, 20))) == ((255, 0, 0), (0, 0, 0))


@pytest.mark.parametrize(
    "add",
    [
        lambda w, x, **options: w.add_image("x", x, 0, dataformats="HW", **options),
        lambda w, x, **options: w.add_images("x", x[None, None], 0, **options),
        lambda w, x, **options: w.add_video("x", x[None, None, None], 0, **options),
        lambda w, x, **options: w.add_image_with_boxes("x", x[None], np.zeros((0, 4)), **options),
        lambda w, x, **options: w.image("x", x / 1, 0, **options),
    ],
    ids=["image", "images", "video", "boxes", "flax"],
)
def test_each_method_takes_the_value_range_that_the_warning_advises(tmp_path, add):
    ramp = np.arange(0, 256, 17).reshape(4, 4)
    with pytest.warns(RuntimeWarning, match="value_range"), ss.SummaryWriter(tmp_path / "a") as w:
        add(w, ramp)
    with ss.SummaryWriter(tmp_path / "b") as writer:
        add(writer, ramp, value_range=(0, 255))
    np.testing.assert_array_equal(shown(tmp_path / "b").convert("L"), ramp)


def test_two_channels_are_grey_and_alpha(tmp_path):
    grey, alpha = rng.integers(0, 256, (2, 3, 5), np.uint8)
    with ss.SummaryWriter(tmp_path) as writer:
        writer.add_image("x", np.stack([grey, alpha]))
    rgba = np.stack([grey, grey, grey, alpha], axis=-1)
    np.testing.assert_array_equal(ss.Reader(tmp_path).get("x", 0).read(), rgba)
    np.testing.assert_array_equal(shown(tmp_path), rgba)


@pytest.mark.parametrize("bins", ["tensorflow", "auto", 5])
def test_no_values_make_a_histogram_fail(tmp_path, bins):
    cases = [[1.0, np.nan, 3.0], [np.inf], [], [-1e308, 1e308], [7, 7]]
    with ss.SummaryWriter(tmp_path) as writer:
        for step, values in enumerate(cases):
            writer.add_histogram("h", np.array(values), step, bins)
    summaries = ss.Reader(tmp_path).summaries()
    assert [summary.read()[:, 2].sum() for summary in summaries] == [2, 0, 0, 2, 2]
    assert (summaries[0].stats.nan_count, summaries[0].stats.max) == (1, 3.0)


def test_the_methods_work_under_jit(tmp_path):
    with ss.SummaryWriter(tmp_path) as writer:

        @jax.jit
        def step(number, x):
            writer.add_scalar("mean", x.mean(), number)
            writer.add_histogram("x", x, number)
            writer.add_image("picture", x, number)

        step(4, jnp.full((3, 2, 2), 0.5))
    reader = ss.Reader(tmp_path)
    assert reader.get("mean", 4).read() == 0.5
    assert reader.get("x", 4).read().tolist() == [[0.5, 0.5, 12]]
    assert reader.get("picture", 4).shape == (2, 2, 3)


def test_purge_step_abandons_later_steps_of_every_tag(tmp_path):
    with ss.SummaryWriter(tmp_path) as writer:
        for step in range(5):
            writer.add_scalar("old", 1.0, step)
    with ss.SummaryWriter(tmp_path, purge_step=3) as writer:
        writer.add_scalar("new", 1.0, 3)
    reader = ss.Reader(tmp_path)
    assert [summary.step for summary in reader.summaries(tag="old", current=True)] == [0, 1, 2]
    assert len(reader.summaries(tag="old")) == 5


def test_what_cannot_be_honoured_warns_once_and_the_rest_goes_on(tmp_path):
    with pytest.warns(RuntimeWarning) as warned, ss.SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_graph(object(), input_to_model=None)
            writer.file_writer.add_event(Event(graph_def=b"graph"))
            writer.add_scalar("x", 1.0, step)
    assert len(warned) == 2 and "graphs" in str(warned[0].message)
    assert ss.Reader(tmp_path).steps().tolist() == [0, 1, 2]


def test_the_default_folder_ends_in_the_comment_and_a_closed_writer_reopens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = ss.SummaryWriter(comment="-lr3")
    for step in range(2):
        writer.add_scalar("x", 1.0, step)
        writer.close()
    assert writer.log_dir.endswith("-lr3") and Path(writer.get_logdir()).parent == Path("runs")
    assert ss.Reader(writer.log_dir).steps().tolist() == [0, 1]


def test_without_write_to_disk_nothing_is_made(tmp_path):
    with ss.SummaryWriter(logdir=tmp_path / "run", write_to_disk=False) as writer:
        writer.add_scalars("a", {"b": 1.0})
        writer.add_hparams({"lr": 1}, {"m": 1})
        writer.add_embedding(np.eye(2))
    assert list(tmp_path.iterdir()) == []


def test_add_scalars_stays_in_the_folder_and_exports_what_is_new(tmp_path):
    with ss.SummaryWriter(logdir=tmp_path / "run") as writer:
        for step in range(2):
            writer.add_scalars("../up", {"a": step + 0.5}, step, 10.0 + step)
            writer.export_scalars_to_json(tmp_path / "out.json")
    assert ss.Reader(tmp_path).get("../up", 1, run="run/_/up/a").read() == 1.5
    exported = json.loads((tmp_path / "out.json").read_text())
    assert exported == {f"{tmp_path}/run/_/up/a": [[11.0, 1, 1.5]]}


def test_embeddings_add_up_over_writers_and_labels_keep_their_rows(url):
    vectors = rng.random((3, 2), np.float32)
    for step in (0, 1, 1):
        with ss.SummaryWriter(url) as writer:
            writer.add_embedding(
                vectors + step, ["a\tb", "c\nd", "é"], global_step=step, tag="../w"
            )
    first, second = ss.Reader(url).summaries(tag="../w")
    np.testing.assert_array_equal(second.read(), vectors + 1)
    assert first.arrays["labels"].tolist() == ["a b", "c d", "é"]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_scalar", ("x", [1, 2]), "Pass its mean"),
        ("add_image", ("x", np.zeros((4, 4))), "dataformats='CHW'"),
        ("add_histogram", ("x", [1], 0, "none"), "wrong bins"),
        ("add_pr_curve", ("x", [1, 0], [0.5]), "a label for each"),
        ("add_mesh", ("x", np.zeros((4, 3))), r"\(meshes, n, 3\)"),
        ("add_embedding", (np.eye(2), ["a"]), "one for each point"),
        ("add_custom_scalars_marginchart", (["a"],), "Pass three"),
    ],
)
def test_a_wrong_call_says_what_to_pass_and_stores_nothing(tmp_path, method, arguments, message):
    with ss.SummaryWriter(tmp_path) as writer, pytest.raises(ValueError, match=message):
        getattr(writer, method)(*arguments)
    assert len(ss.Reader(tmp_path).summaries()) == 0
