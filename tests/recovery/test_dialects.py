"""Each oddity of other writers, on its own."""

import csv
import io
import json
import random
import struct
import sys
import wave

import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData

import summarystore as ss
from support import damage, logs
from support.damage import record, tensor


def read(folder, *records):
    return ss.Reader(logs.saved(folder, damage.version() + b"".join(records)))


def only(folder, *values):
    (summary,) = read(folder, record(1, *values)).summaries()
    return summary


def rows(summary):
    return list(csv.reader(io.StringIO(summary.encoded().decode())))


def test_scalars_of_every_layout_keep_their_steps_values_and_order(tmp_path):
    rng, records, written = random.Random(0), [], []
    for number in range(3000):
        tag = rng.choice(["a", "b", "é", "long" * 40, "x" * 600])
        step = rng.choice([0, 1, 127, 128, -1, 2**40, -(2**63), 2**63 - 1])
        value = rng.choice([0.0, -0.0, 0.5, np.inf, np.nan, number])
        packed = struct.pack("<f", value)
        form = rng.choice(
            [
                Summary.Value(tag=tag, simple_value=value),
                tensor(tag, "DT_FLOAT", [], "scalars", tensor_content=packed),
                tensor(tag, "DT_FLOAT", [1], "scalars", float_val=[value]),
                tensor(tag, "DT_DOUBLE", [], "scalars", double_val=[value]),
                tensor(tag, "DT_FLOAT", [], "tensor", tensor_content=packed),
            ]
        )
        time = rng.choice([0.0, 5.5, number])
        records.append(record(step, form, wall_time=time))
        kind = "tensor" if form.metadata.plugin_data.plugin_name == "tensor" else "scalar"
        written.append((step, tag, kind, time, repr(float(value))))

    found = read(tmp_path, *records).summaries()
    assert [(s.step, s.tag, s.kind, s.wall_time, repr(float(s.read()))) for s in found] == sorted(
        written, key=lambda point: point[0]
    )


def test_an_integer_scalar_is_exact(tmp_path):
    value = tensor("tokens", "DT_INT64", [], "scalars", int64_val=[2**62 + 1])
    assert only(tmp_path, value).read() == 2**62 + 1


def test_values_of_one_event_keep_their_order(tmp_path):
    values = [
        tensor("z", "DT_FLOAT", [1]),
        {"tag": "y", "simple_value": 1},
        tensor("x", "DT_BOOL", []),
    ]
    assert [s.tag for s in read(tmp_path, record(1, *values)).summaries()] == ["z", "y", "x"]


def test_the_later_file_wins_whatever_times_the_caller_gave(tmp_path):
    logs.saved(tmp_path, damage.version(1) + damage.scalar("loss", 0, 1, 9e9), "tfevents.1")
    logs.saved(tmp_path, damage.version(2) + damage.scalar("loss", 0, 2, 5.0), "tfevents.2")
    assert ss.Reader(tmp_path).get("loss", 0).read() == 2


@pytest.mark.parametrize(
    ("dtype", "fields", "expected"),
    [
        ("DT_HALF", {"half_val": [0x3E00, 0xC080]}, np.array([1.5, -2.25], np.float16)),
        ("DT_HALF", {"half_val": [0, 0x3FC00000]}, np.array([0, 1.5], np.float16)),
        ("DT_BFLOAT16", {"half_val": [0x3FC0, 0]}, np.array([1.5, 0], ml_dtypes.bfloat16)),
        ("DT_BFLOAT16", {"half_val": [-0x40400000]}, np.array([-1.5] * 2, ml_dtypes.bfloat16)),
        ("DT_UINT8", {"uint32_val": [0, 255]}, np.array([0, 255], np.uint8)),
        ("DT_UINT16", {"int_val": [1, 65535]}, np.array([1, 65535], np.uint16)),
        ("DT_INT32", {"int_val": [7]}, np.array([7, 7], np.int32)),
        ("DT_DOUBLE", {}, np.zeros(2)),
        ("DT_FLOAT8_E5M2", {"float8_val": b"\x3c\x00"}, np.array([1, 0], ml_dtypes.float8_e5m2)),
        ("DT_STRING", {"tensor_content": b"\x01\x02abc"}, np.array([b"a", b"bc"])),
    ],
)
def test_a_tensor_is_read_from_whichever_field_holds_it(tmp_path, dtype, fields, expected):
    summary = only(tmp_path, tensor("t", dtype, [2], **fields))
    assert (summary.read().dtype, summary.read().tolist()) == (expected.dtype, expected.tolist())
    assert np.load(io.BytesIO(summary.encoded())).tolist() == expected.tolist()


def test_a_nan_in_a_tensor_is_found_without_reading_it(tmp_path):
    values = [[1, 2, 3, 4], [1, 2, np.nan, 4]]
    records = [
        record(n, tensor("t", "DT_FLOAT", [2, 2], float_val=v)) for n, v in enumerate(values)
    ]
    (summary,) = read(tmp_path, *records).first_nonfinite()
    assert (summary.step, summary.stats.first_nonfinite) == (1, (1, 0))


def test_a_plugin_named_in_an_earlier_file_holds_in_the_next(tmp_path):
    for number, plugin in enumerate(["text", ""]):
        value = tensor("note", "DT_STRING", [], plugin, string_val=[b"hello"])
        logs.saved(tmp_path, damage.version() + record(number, value), f"tfevents.{number}")
    reader = ss.Reader(tmp_path)
    assert [summary.read() for summary in reader.summaries()] == ["hello", "hello"]
    assert not reader.refresh()


def test_images_are_known_when_the_value_that_named_their_plugin_is_lost(tmp_path):
    value = tensor("image", "DT_STRING", [3], string_val=[b"13", b"12", logs.png(0)])
    assert only(tmp_path, value).encoded() == logs.png(0)


@pytest.mark.parametrize(
    ("image_format", "extension"),
    [("PNG", ".png"), ("JPEG", ".jpg"), ("GIF", ".gif"), ("BMP", ".bmp"), ("WEBP", ".webp")],
)
def test_an_image_is_what_its_bytes_say(tmp_path, image_format, extension):
    data = logs.png(0, image_format=image_format)
    image = {"height": 1, "width": 999, "colorspace": 1, "encoded_image_string": data}
    summary = only(tmp_path, {"tag": "image", "image": image})

    assert (summary.encoded(), summary.extension(), summary.shape) == (data, extension, (12, 13, 3))
    assert np.array_equal(summary.read(), Image.open(io.BytesIO(data)).convert("RGB"))


def test_bytes_that_are_no_image_still_come_back(tmp_path):
    summary = only(tmp_path, {"tag": "image", "image": {"encoded_image_string": b"what"}})
    assert (summary.encoded(), summary.extension()) == (b"what", ".bin")
    with pytest.raises(ss.SummaryStoreError, match="encoded"):
        summary.read()


def test_a_batch_of_images_is_indexed_like_an_array(tmp_path):
    cells = [b"13", b"12", *map(logs.png, range(3))]
    summary = only(tmp_path, tensor("batch", "DT_STRING", [5], "images", string_val=cells))
    whole = np.stack([Image.open(io.BytesIO(data)) for data in cells[2:]])
    for index in [
        ...,
        (),
        -1,
        (1, 2),
        slice(1, None),
        (slice(0), 0),
        [2, 0],
        (..., 0),
        (0, [1, 2]),
    ]:
        assert np.array_equal(summary.read(index), whole[index])


def test_a_batch_may_mix_sizes_and_formats(tmp_path):
    cells = [b"1", b"1", logs.png(0), logs.png(1, 5, "JPEG")]
    summary = only(tmp_path, tensor("batch", "DT_STRING", [4], "images", string_val=cells))
    assert [summary.extension(item) for item in (0, 1)] == [".png", ".jpg"]
    assert summary.read(1).shape == (5, 6, 3)
    with pytest.raises(ss.SummaryStoreError, match="one by one"):
        summary.read()


def _animation(count, image_format="GIF"):
    frames = np.zeros((count, 4, 5, 3), np.uint8)
    frames[np.arange(count), 0, np.arange(count)] = 255, 0, 0
    first, *rest = map(Image.fromarray, frames)
    first.save(out := io.BytesIO(), image_format, save_all=True, append_images=rest, lossless=True)
    return frames, out.getvalue()


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_all_its_frames(tmp_path, image_format):
    frames, data = _animation(5, image_format)
    summary = only(tmp_path, {"tag": "clip", "image": {"encoded_image_string": data}})

    assert (summary.attrs, summary.encoded()) == ({"frames": 5}, data)
    assert np.array_equal(summary.arrays["frames"][..., :3], frames)
    assert np.array_equal(summary.read()[..., :3], frames[0])
    ss.extract(tmp_path, tmp_path / "out")
    assert [path.read_bytes() for path in (tmp_path / "out/clip").iterdir()] == [data]


def test_each_animation_of_a_batch_has_its_own_length(tmp_path):
    clips = [_animation(count) for count in (2, 4)]
    cells = [b"5", b"4", *(data for _, data in clips)]
    summary = only(tmp_path, tensor("clips", "DT_STRING", [4], "images", string_val=cells))
    for item, (frames, _) in enumerate(clips):
        assert np.array_equal(summary.arrays.read("frames", item), frames)


def test_a_still_image_has_no_frames(tmp_path):
    summary = only(tmp_path, {"tag": "x", "image": {"encoded_image_string": _animation(1)[1]}})
    assert (summary.attrs, list(summary.arrays)) == ({}, [])


def test_small_images_that_claim_much_together_are_refused(tmp_path):
    data = bytearray(_animation(5)[1])
    struct.pack_into("<HH", data, 6, 9000, 9000)
    cells = [b"1", b"1", bytes(data)]
    summary = only(tmp_path, tensor("clips", "DT_STRING", [999], "images", string_val=cells))
    for attempt in summary.read, lambda: summary.arrays.read("frames", 0):
        with pytest.raises(ss.SummaryStoreError, match="limit for decoding"):
            attempt()


@pytest.mark.parametrize(
    ("plugin", "dtype", "shape"),
    [
        ("", "DT_FLOAT", [1 << 40, 0]),
        ("histograms", "DT_DOUBLE", [1 << 20, 1 << 20, 0]),
        ("histograms", "DT_INT8", [1 << 24, 3]),
        ("pr_curves", "DT_INT8", [6, 1 << 23]),
        ("mesh", "DT_FLOAT", [1 << 40, 0, 3]),
        ("text", "DT_STRING", [1 << 40, 0]),
    ],
)
def test_a_shape_that_no_values_bear_out_is_a_loss(tmp_path, plugin, dtype, shape):
    reader = read(tmp_path, record(1, tensor("bad", dtype, shape, plugin)))
    assert (reader.tags(), [loss.tag for loss in reader.losses]) == ([], ["bad"])


def test_an_empty_batch_of_large_rows_is_kept(tmp_path):
    shape = 0, 50_000, 4096
    assert only(tmp_path, tensor("none", "DT_FLOAT", shape)).read().shape == shape


def test_values_that_share_an_event_share_its_bytes_and_its_call(tmp_path):
    values = [tensor(f"t{n}", "DT_UINT8", [n], tensor_content=bytes(n)) for n in (10, 20, 9000)]
    reader = read(tmp_path, shared := record(1, *values), record(1, tensor("u", "DT_BOOL", [])))
    *sizes, _ = (info.size_bytes for info in reader.describe())
    summaries = reader.summaries()

    assert sum(sizes) == len(shared)
    assert sizes[0] < sizes[1] < 100 < 9000 < sizes[2]
    assert [summary.read().size for summary in summaries] == [10, 20, 9000, 1]
    assert [summary.call == summaries[0].call for summary in summaries] == [True] * 3 + [False]


def test_a_restart_marker_abandons_later_steps_of_earlier_files(tmp_path):
    def marker(step, status):
        event = Event(wall_time=2000, step=step, session_log={"status": status})
        return damage.frame(event.SerializeToString())

    logs.saved(tmp_path, logs.foreign(9), "tfevents.1")
    later = marker(1, "CHECKPOINT") + marker(4, "START") + damage.scalar("loss", 6, -1, 2001)
    logs.saved(tmp_path, damage.version(2000) + later, "tfevents.2")
    reader = ss.Reader(tmp_path)

    assert len({summary.job for summary in reader.summaries()}) == 2
    assert reader.scalars("acc")["step"].tolist() == list(range(9))
    assert reader.scalars("acc", current=True)["step"].tolist() == [0, 1, 2, 3]
    assert reader.scalars("loss", current=True)["step"].tolist() == [0, 1, 2, 3, 6]


def test_audio_gives_its_samples_rate_and_labels(tmp_path):
    samples, out = np.arange(-10, 10, dtype=np.int16).reshape(10, 2), io.BytesIO()
    with wave.open(out, "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    cells = [out.getvalue(), b"left", out.getvalue(), b""]
    summary = only(tmp_path, tensor("clip", "DT_STRING", [2, 2], "audio", string_val=cells))

    assert summary.attrs == {"sample_rate": 8000, "labels": ["left", ""]}
    assert np.array_equal(summary.read(), [samples, samples])


def test_text_keeps_bytes_that_are_not_utf8(tmp_path):
    summary = only(tmp_path, tensor("note", "DT_STRING", [1], "text", string_val=[b"caf\xe9\r\n"]))
    assert (summary.encoded(), summary.read()) == (b"caf\xe9\r\n", "caf\ufffd\r\n")


def test_a_table_of_text_can_be_read_back_cell_by_cell(tmp_path):
    cells = ["a", "b\tc", 'say "x"', "two\nlines", "", "é"]
    value = tensor("table", "DT_STRING", [3, 2], "text", string_val=[c.encode() for c in cells])
    parsed = csv.reader(io.StringIO(only(tmp_path, value).read()), delimiter="\t")
    assert list(parsed) == [cells[:2], cells[2:4], cells[4:]]


def test_a_legacy_histogram_keeps_every_bucket_with_finite_edges(tmp_path):
    limits, counts = [0.0, 1.0, sys.float_info.max], [2, 0, 3]
    histo = {"min": -4, "max": 9, "num": 5, "sum": 10, "bucket_limit": limits, "bucket": counts}
    summary = only(tmp_path, {"tag": "h", "histo": histo})

    assert summary.read().tolist() == [[-4, 0, 2], [0, 1, 0], [1, 9, 3]]
    assert rows(summary)[:2] == [["left", "right", "count"], ["-4.0", "0.0", "2.0"]]
    assert (summary.stats.min, summary.stats.max, summary.stats.mean) == (-4, 9, 2)


def test_a_pr_curve_has_a_row_for_each_threshold(tmp_path):
    summary = only(tmp_path, tensor("pr", "DT_FLOAT", [6, 3], "pr_curves", float_val=range(18)))
    header, _, middle, _ = rows(summary)
    assert dict(zip(header, map(float, middle), strict=True)) == {
        "threshold": 0.5,
        "true_positives": 1,
        "false_positives": 4,
        "true_negatives": 7,
        "false_negatives": 10,
        "precision": 13,
        "recall": 16,
    }


def test_hparams_become_plain_json(tmp_path):
    data = HParamsPluginData()
    hparams = data.session_start_info.hparams
    hparams["batch"].number_value, hparams["clip"].number_value = 32, np.inf
    hparams["name"].string_value, hparams["warm"].bool_value = "adam", False
    metadata = {"plugin_data": {"plugin_name": "hparams", "content": data.SerializeToString()}}
    summary = only(tmp_path, {"tag": "_hparams_/session_start_info", "metadata": metadata})

    assert json.loads(summary.encoded()) == {
        "hparams": {"batch": 32, "clip": "inf", "name": "adam", "warm": False}
    }
    assert ss.Reader(tmp_path).hparams() == json.loads(summary.encoded())["hparams"]


def _mesh_part(part, values, components=0b1110):
    value = tensor(f"cube_{part}", "DT_FLOAT", np.shape(values), "mesh", float_val=np.ravel(values))
    data = MeshPluginData(name="cube", content_type=part, components=components)
    value.metadata.plugin_data.content = data.SerializeToString()
    return value


def test_the_parts_of_a_mesh_become_one_ply_for_each_item(tmp_path):
    vertices = np.arange(18).reshape(2, 3, 3)
    parts = [_mesh_part(1, vertices), _mesh_part(2, [[[2, 1, 0]]] * 2), _mesh_part(3, vertices + 9)]
    first, _ = read(tmp_path, *[record(1, part) for part in parts * 2]).summaries()
    header, body = first.encoded(1).split(b"end_header\n")

    assert (first.tag, first.count, first.extension()) == ("cube", 2, ".ply")
    assert b"element vertex 3\n" in header and b"element face 1\n" in header
    assert struct.unpack_from("<3f3B", body) == (9, 10, 11, 18, 19, 20)
    assert struct.unpack("<B3i", body[45:]) == (3, 2, 1, 0)
    assert np.array_equal(first.arrays["colors"], vertices + 9)


def test_a_mesh_that_lost_a_part_says_so(tmp_path):
    reader = read(tmp_path, record(1, _mesh_part(1, np.ones((1, 3, 3)))))
    assert not reader.get("cube", 1).complete
    assert [(loss.tag, loss.step) for loss in reader.losses] == [("cube", 1)]


def test_a_graph_is_its_bytes(tmp_path):
    event = Event(wall_time=1, graph_def=b"\x0a\x00").SerializeToString()
    (graph,) = read(tmp_path, damage.frame(event)).summaries()
    assert (graph.kind, graph.extension(), graph.encoded()) == ("graph", ".pb", b"\x0a\x00")


def test_an_unknown_value_is_kept_whole(tmp_path):
    value = tensor("flight", "DT_VARIANT", [], "flight")
    value.metadata.plugin_data.content = b'{"altitude": 3}'
    summary = only(tmp_path, value)
    assert (summary.kind, summary.attrs["plugin"]) == ("raw", "flight")
    assert Summary.Value.FromString(summary.encoded()) == value


def test_an_event_of_an_unknown_sort_is_kept(tmp_path):
    payload = Event(wall_time=1).SerializeToString() + b"\x7a\x02hi"
    (summary,) = read(tmp_path, damage.frame(payload)).summaries()
    assert (summary.kind, summary.encoded()) == ("raw", payload)


def test_a_tag_that_is_not_utf8_is_escaped(tmp_path):
    payload = damage.scalar("caf?", 1, 2.0)[12:-4].replace(b"caf?", b"caf\xe9")
    assert read(tmp_path, damage.frame(payload)).get("caf\\xe9", 1).read() == 2
