"""`add_summary` stores the protocol buffers that programs and frameworks build themselves."""

import io
import wave

import numpy as np
import pytest
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_tensor_proto

import summarystore as ss


def of_plugin(tag, plugin, array):
    metadata = {"plugin_data": {"plugin_name": plugin}}
    return Summary.Value(tag=tag, tensor=make_tensor_proto(array), metadata=metadata)


def test_each_value_is_stored_as_its_kind(tmp_path):
    pixels, samples = np.arange(24, dtype=np.uint8).reshape(2, 4, 3), np.int16([[1], [-2], [3]])
    curve, rows = np.arange(18, dtype=np.float32).reshape(6, 3), [[0.5, 1, 2], [1, 1.5, 3]]
    png, wav = io.BytesIO(), io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG")
    with wave.open(wav, "wb") as clip:
        clip.setparams((1, 2, 8000, 0, "NONE", ""))
        clip.writeframes(samples.tobytes())
    counted = {"min": 0.5, "max": 1.5, "num": 5, "bucket_limit": [0, 1, 2], "bucket": [0, 2, 3]}
    cases = [
        (Summary.Value(tag="loss", simple_value=0.25), "scalar", 0.25),
        (Summary.Value(tag="png", image={"encoded_image_string": png.getvalue()}), "image", pixels),
        (
            Summary.Value(tag="wav", audio={"encoded_audio_string": wav.getvalue()}),
            "audio",
            samples,
        ),
        (Summary.Value(tag="old", histo=counted), "histogram", rows),
        (of_plugin("new", "histograms", np.array(rows)), "histogram", rows),
        (of_plugin("note", "text", "é"), "text", "é"),
        (of_plugin("pr", "pr_curves", curve), "pr_curve", curve),
        (of_plugin("array", "", curve), "tensor", curve),
    ]
    summary = Summary(value=[value for value, _, _ in cases])
    with ss.SummaryWriter(tmp_path) as writer:
        writer.file_writer.add_summary(summary, 1, 12.5)
        writer.file_writer.add_summary(summary.SerializeToString(), 2, 12.5)
        writer.file_writer.add_event(Event(step=3, summary=summary), walltime=12.5)

    reader = ss.Reader(tmp_path)
    for step in (1, 2, 3):
        for value, kind, expected in cases:
            stored = reader.get(value.tag, step)
            assert (stored.kind, stored.wall_time) == (kind, 12.5)
            np.testing.assert_array_equal(stored.read(), expected)


def test_a_value_of_an_unknown_plugin_is_named_and_the_rest_is_stored(tmp_path):
    values = [of_plugin("odd", "my_plugin", "x"), Summary.Value(tag="loss", simple_value=1)]
    with pytest.warns(RuntimeWarning, match="'odd'"), ss.SummaryWriter(tmp_path) as writer:
        writer.add_summary(Summary(value=values))
    assert [summary.tag for summary in ss.Reader(tmp_path).summaries()] == ["loss"]


@pytest.mark.parametrize(("wrong", "error"), [(0.5, TypeError), (b"\xff\xff", ValueError)])
def test_what_is_no_summary_is_refused(tmp_path, wrong, error):
    with ss.SummaryWriter(tmp_path) as writer, pytest.raises(error, match="Summary protocol"):
        writer.add_summary(wrong)
