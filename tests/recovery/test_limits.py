"""What claims more than it holds is refused before anything is allocated for it."""

import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

import summarystore as ss
from support import damage, logs


@pytest.fixture(autouse=True)
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 << 20


def around(middle):
    return damage.version() + damage.scalar("loss", 0, 1) + middle + damage.scalar("loss", 2, 1)


@pytest.mark.parametrize("length", [1 << 30, (1 << 31) - 1, 1 << 40, (1 << 64) - 1])
def test_a_length_beyond_the_file_is_a_loss(tmp_path, length):
    reader = ss.Reader(logs.saved(tmp_path, around(damage.header(length) + b"\x09 and so on")))
    assert reader.steps().tolist() == [0, 2]
    assert len(reader.losses) == 1


def test_a_false_length_within_a_large_file_is_not_loaded(tmp_path):
    with logs.saved(tmp_path, damage.version() + damage.header(200 << 20)).open("r+b") as file:
        file.seek(210 << 20)
        file.write(damage.scalar("loss", 2, 1))
    assert ss.Reader(tmp_path).steps().tolist() == [2]


@pytest.mark.parametrize(
    "value",
    [
        damage.tensor("bad", "DT_FLOAT", [1 << 20, 1 << 20], float_val=[1.0]),
        damage.tensor("bad", "DT_DOUBLE", [1 << 28]),
        damage.tensor("bad", "DT_FLOAT", [1 << 40], tensor_content=bytes(8)),
        damage.tensor("bad", "DT_FLOAT", [1 << 62, 1 << 62, 0]),
        damage.tensor("bad", "DT_FLOAT", [-1, 2], float_val=[1.0, 2.0]),
        damage.tensor("bad", "DT_FLOAT", [1] * 100, float_val=[1.0]),
        damage.tensor("bad", "DT_FLOAT", [1], float_val=[1.0, 2.0]),
        damage.tensor("bad", "DT_STRING", [1 << 30], "text", string_val=[b"a"]),
        damage.tensor("bad", "DT_STRING", [1 << 30], "images", tensor_content=bytes(9)),
        damage.tensor("bad", "DT_DOUBLE", [1 << 40, 3], "histograms"),
        Summary.Value(tag="bad", histo={"bucket": [1, 2], "bucket_limit": [1]}),
    ],
)
def test_an_impossible_value_is_a_named_loss_and_spares_its_neighbours(tmp_path, value):
    record = damage.record(1, value, Summary.Value(tag="loss", simple_value=1))
    reader = ss.Reader(logs.saved(tmp_path, around(record)))
    assert reader.tags() == ["loss"]
    assert reader.steps().tolist() == [0, 1, 2]
    assert [(loss.tag, loss.step) for loss in reader.losses] == [("bad", 1)]


@pytest.mark.parametrize("image_format", ["PNG", "GIF"])
def test_an_image_that_is_too_large_to_decode_is_kept_and_is_not_damage(tmp_path, image_format):
    data = bytearray(logs.png(0, image_format=image_format))
    if image_format == "PNG":
        struct.pack_into(">II", data, 16, 60_000, 60_000)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    else:
        struct.pack_into("<HH", data, 6, 60_000, 60_000)
    value = Summary.Value(tag="image", image={"encoded_image_string": bytes(data)})
    log = logs.saved(tmp_path / "log", damage.record(1, value))
    reader = ss.Reader(log)
    summary = reader.get("image", 1)

    assert summary.encoded() == data
    with pytest.raises(ss.SummaryStoreError, match="limit") as refusal:
        summary.read()
    assert not isinstance(refusal.value, ss.CorruptDataError)
    assert reader.verify() == [] and list(ss.diff(log, log)) == []
    for form in "files", "tfrecord":
        report = ss.extract(log, tmp_path / form, format=form)
        assert report.written and not report.losses


@pytest.mark.slow
def test_a_gzip_bomb_is_cut_short_and_keeps_what_came_before(tmp_path):
    def packed(data):
        return zlib.compress(data, wbits=31)

    bomb = packed(logs.foreign()) + packed(bytes(16 << 20)) * 640
    reader = ss.Reader(logs.saved(tmp_path, bomb))
    assert len(reader.summaries(kind="scalar")) == 120
    assert "refused" in reader.losses[-1].reason
    assert reader.losses[-1].end < 200 << 20


def test_records_that_are_not_events_are_one_loss(tmp_path):
    reader = ss.Reader(logs.saved(tmp_path, around(damage.frame(b"\xff\xff") * 500)))
    assert reader.steps().tolist() == [0, 2]
    assert [loss.reason for loss in reader.losses] == ["the record is not an Event"]


def forged(folder, value, *replacements):
    """A file of ours with no index, whose headers say something else under good checksums."""
    with ss.Writer(folder / "true") as writer:
        writer.write(1, {"bad": value})
    (file,) = (folder / "true").iterdir()
    data, records = file.read_bytes(), []
    for start, end in damage.spans(data)[:-1]:
        event = Event.FromString(data[start + 12 : end - 4])
        for plugin in [value.metadata.plugin_data for value in event.summary.value[:1]]:
            for old, new in replacements:
                plugin.content = plugin.content.replace(old, new)
        records.append(damage.frame(event.SerializeToString()))
    return logs.saved(folder, b"".join(records))


_NAMED = ss.Image(np.zeros((1, 2, 2, 3), np.uint8), names=["a"])


@pytest.mark.parametrize(
    ("value", "old", "new"),
    [
        (np.zeros((2, 2)), b"[2,2]", b"[2000000000,2000000000]"),
        (np.zeros((2, 2)), b'"shape":[2,2]', b'"shape":[2000000000,2000000000]'),
        (np.zeros((2, 2)), b'"mean":0.0', b'"mean":[]'),
        (_NAMED, b'"shape":[1,', b'"shape":[4000000000,'),
        (_NAMED, b",2,2,3]", b",90000,90000,3]"),
        (np.zeros((2, 0)), b"[2,0]", b"[4000000000000000000,0]"),
        (np.zeros((2, 0)), b'"shape":[2,0]', b'"batch":true,"shape":[1099511627776,0]'),
        (ss.Tensor(np.zeros(2), axes=["x"]), b'"attrs":{', b'"attrs":{"x":NaN,'),
        (ss.Audio(np.zeros(4, np.int16), 8000), b'"sample_rate"', b'"pitch"'),
        (0.1, b"\7float64", b"\11complex64"),
        (0.1, b"\7float64", b"\11float1000"),
    ],
)
def test_a_false_header_of_ours_is_a_loss(tmp_path, value, old, new):
    source = forged(tmp_path, value, (old, new))
    for summary in ss.Reader(source).summaries():
        with pytest.raises(ss.CorruptDataError):
            summary.names, summary.encoded()
    assert ss.extract(source, tmp_path / "out").losses


@pytest.mark.parametrize("kind", [b"histogram", b"audio", b"video", b"image"])
def test_an_empty_array_of_any_length_is_not_walked_through(tmp_path, kind):
    lies = (b"[2,0]", b"[1099511627776,0]"), (b'"tensor"', b'"%b"' % kind)
    report = ss.extract(forged(tmp_path, np.zeros((2, 0)), *lies), tmp_path / "out")
    assert report.losses or (tmp_path / "out/bad/00000001.npy").stat().st_size < 200


def test_a_long_empty_tensor_comes_back(tmp_path):
    with ss.Writer(tmp_path / "log") as writer:
        writer.write(1, {"x": np.zeros((1 << 40, 0))})
    assert ss.Reader(tmp_path / "log").get("x", 1).read().shape == (1 << 40, 0)
    assert ss.extract(tmp_path / "log", tmp_path / "out").losses == ()


@pytest.mark.parametrize("rows", [b"-1", b"3000000", b"4000000000000"])
def test_an_index_that_claims_more_rows_than_it_holds_is_passed_over(tmp_path, rows):
    data = logs.ours(tmp_path / "true")
    start, _ = damage.spans(data)[-1]
    event = Event.FromString(data[start + 12 : -4])
    plugin = event.summary.value[0].metadata.plugin_data
    plugin.content = plugin.content.replace(b'"lengths":[1,60,', b'"lengths":[1,%b,' % rows)
    reader = ss.Reader(logs.saved(tmp_path, data[:start] + damage.frame(event.SerializeToString())))

    assert len(reader.steps("loss")) == 30
    assert [loss.start for loss in reader.losses] == [start]
