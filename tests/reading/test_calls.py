"""What a summary is: its job, call and loop position, and its identity."""

import pickle
import random
import shutil

import numpy as np
import pytest

import summarystore as ss
from support import damage, logs
from support.command import run


@pytest.fixture
def layers(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for attempt in range(2):
            for at in (0, 1, (1, 2)):
                writer.write(5, {"x": np.full(2, attempt), "y": float(attempt)}, at=at)
        writer.write(5, {"x": np.full(2, 7)})
    return ss.Reader(tmp_path)


def test_at_selects_exactly_that_position(layers):
    assert [s.at for s in layers.summaries(tag="x")] == [(0,), (1,), (1, 2)] * 2 + [()]
    assert [s.read()[0] for s in layers.summaries(tag="x", at=1)] == [0, 1]
    assert [s.tag for s in layers.summaries(at=(1, 2))] == ["x", "y", "x", "y"]
    assert layers.get("y", 5, at=np.int32(0)).read() == 1
    assert layers.get("x", 5).read()[0] == 7
    with pytest.raises(KeyError, match=r"nothing at 3 in step 5.*\(1, 2\)"):
        layers.get("x", 5, at=3)
    with pytest.raises(TypeError, match="Pass an integer"):
        layers.summaries(at="1")


def test_latest_and_repeated_go_by_step_and_position(layers):
    found = [(s.at, s.read()[0]) for s in layers.summaries(tag="x", latest=True)]
    assert found == [((0,), 1), ((1,), 1), ((1, 2), 1), ((), 7)]
    assert [(i.tag, i.repeated, i.at_ndim) for i in layers.describe()] == [("x", 3, 2), ("y", 3, 2)]


def test_one_write_is_one_call_and_one_writer_one_job(tmp_path):
    for _ in range(2):
        with ss.Writer(tmp_path) as writer:
            writer.write(0, {"a": 1.0, "b": np.ones(2)})
            writer.write(0, {"a": 1.0, "b": np.ones(2)})
    found = pickle.loads(pickle.dumps(list(ss.Reader(tmp_path).summaries())))
    calls, jobs = [s.call for s in found], [s.job for s in found]
    assert [calls.index(call) for call in calls] == [0, 0, 2, 2, 4, 4, 6, 6]
    assert [jobs.index(job) for job in jobs] == [0] * 4 + [4] * 4


def test_another_writers_event_is_a_call_and_its_file_a_job(tmp_path):
    values = [logs.Summary.Value(tag=tag, simple_value=1) for tag in "ab"]
    for name in "12":
        data = damage.version() + damage.record(0, *values) * 2
        logs.saved(tmp_path, data, f"events.out.tfevents.{name}")
    found = ss.Reader(tmp_path).summaries()
    calls, jobs = [s.call for s in found], [s.job for s in found]
    assert [calls.index(call) for call in calls] == [0, 0, 2, 2, 4, 4, 6, 6]
    assert [jobs.index(job) for job in jobs] == [0] * 4 + [4] * 4
    assert {s.at for s in found} == {()}


def test_the_callers_wall_time_does_not_change_the_order_of_writing(tmp_path):
    for value, wall_time in (1.0, 4e9), (2.0, 5.0):
        with ss.Writer(tmp_path) as writer:
            writer.write(0, {"x": value, "w": np.full(2, value)}, wall_time=wall_time)
    reader = ss.Reader(tmp_path)
    assert reader.scalars("x")["wall_time"].tolist() == [4e9, 5.0]
    assert (reader.get("x", 0).read(), reader.get("w", 0).read()[0]) == (2, 2)


def test_a_log_beside_its_own_repair_reads_once(tmp_path):
    with ss.Writer(tmp_path / "log") as writer:
        for step in (0, 1, 1):
            writer.write(step, {"x": 1.0, "w": np.ones(3)})
            writer.write(step, {"s": np.ones(3)}, every=None, stats_every=1)
    before = ss.Reader(tmp_path / "log")
    assert run("repair", tmp_path / "log", tmp_path / "repaired").status == 0
    for file in (tmp_path / "repaired").iterdir():
        shutil.copy(file, tmp_path / "log" / f"{file.name}.repaired")
    both = ss.Reader(tmp_path / "log")

    assert [(s.tag, s.call) for s in both.summaries()] == [
        (s.tag, s.call) for s in before.summaries()
    ]
    assert both.statistics("s")["step"].tolist() == [0, 1, 1]
    assert [(i.tag, i.count, i.repeated) for i in both.describe()] == [(t, 3, 1) for t in "swx"]
    assert both.losses == []


def test_a_call_cut_between_its_records_is_a_loss_unless_the_log_is_live(tmp_path):
    with ss.Writer(tmp_path / "whole") as writer:
        for step in range(2):
            writer.write(step, {"a": np.ones(3), "b": np.full(3, 0x5A5A5A5A, np.int32)})
    (file,) = (tmp_path / "whole").iterdir()
    data = file.read_bytes()
    last = max(start for start, end in damage.spans(data) if b"ZZZZ" * 3 in data[start:end])
    logs.saved(tmp_path / "cut", data[:last])

    (loss,) = ss.Reader(tmp_path / "cut").losses
    assert (loss.step, loss.reason) == (1, "some values of one write are missing")
    live = ss.Reader(tmp_path / "cut", live=True)
    assert (live.losses, live.status().held_back) == ([], (loss,))


def test_a_histogram_says_what_it_was_reduced_from(tmp_path):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"h": ss.Histogram(np.ones((4, 5), np.float16)), "t": np.ones(2)})
    histogram, tensor = ss.Reader(tmp_path).summaries()
    assert (histogram.source_shape, histogram.source_dtype) == ((4, 5), "float16")
    assert (histogram.attrs["source_shape"], histogram.attrs["source_dtype"]) == ([4, 5], "float16")
    assert (tensor.source_shape, tensor.source_dtype, dict(tensor.arrays)) == (None, None, {})


def test_a_misspelt_tag_warns_with_the_nearest_names(layers):
    with pytest.warns(RuntimeWarning, match=r"no tag 'xx'.*'x'") as caught:
        assert [s.tag for s in layers.summaries(tag=["xx", "y"], latest=True)] == ["y"] * 3
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match="no tag 'z'"):
        assert layers.steps("z").tolist() == []


def test_the_sizes_of_tags_come_to_their_records(tmp_path):
    values = [logs.Summary.Value(tag=f"s{n}", simple_value=n) for n in range(7)]
    large = damage.tensor("large", "DT_INT32", [500], tensor_content=bytes(2000))
    records = damage.record(0, large, *values) + damage.record(1, *values)
    logs.saved(tmp_path / "theirs", damage.version() + records)
    ours = logs.ours(tmp_path / "ours", steps=200)
    reader = ss.Reader(tmp_path)

    sizes = {info.tag: info.size_bytes for info in reader.describe("theirs")}
    assert sum(sizes.values()) == len(records) and 2000 < sizes["large"] < 2100
    assert len(ours) / 2 < sum(info.size_bytes for info in reader.describe("ours")) < len(ours)


@pytest.mark.parametrize(
    ("seed", "most_bytes"),
    [(0, 30_000), (1, 30_000), pytest.param(2, 5000, marks=pytest.mark.slow)],
)
def test_a_reader_that_follows_a_log_ends_as_one_that_opens_it(tmp_path, seed, most_bytes):
    rng = random.Random(seed)
    with ss.Writer(tmp_path / "a") as first, ss.Writer(tmp_path / "a") as second:
        for number in range(40):
            writer, step = rng.choice([first, second]), number // 3 - rng.choice([0, 0, 0, 5])
            photos = ss.Image(np.full((2, 2, 2, 3), number, np.uint8), fields={"n": [number, 0]})
            values = {"x": float(number), "w": np.full(2, number), "photos": photos}
            writer.write(step, dict(rng.sample(sorted(values.items()), 2)), stats_every=2)
            if number % 9 == 0:
                writer.flush()
    files = {file.name: file.read_bytes() for file in (tmp_path / "a").iterdir()}

    def seen(reader):
        summaries = [(s, s.call, s.read().max(), dict(s.arrays).keys()) for s in reader.summaries()]
        return summaries, reader.describe(), reader.losses

    following, sizes = ss.Reader(tmp_path / "b", live=True), dict.fromkeys(files, 0)
    while left := [name for name in files if sizes[name] < len(files[name])]:
        name = rng.choice(left)
        sizes[name] += rng.randrange(1, most_bytes)
        logs.saved(tmp_path / "b", files[name][: sizes[name]], name)
        following.refresh()
        assert seen(following) == seen(ss.Reader(tmp_path / "b", live=True))
    assert seen(following) == seen(ss.Reader(tmp_path / "a"))


def test_files_that_are_taken_in_one_at_a_time_give_the_same(tmp_path):
    following = ss.Reader(tmp_path)
    for steps in [0, 1], [1, 2], [5, 6], [3, 5], [7], [7, 8]:
        with ss.Writer(tmp_path) as writer:
            for step in steps:
                writer.write(step, {"w": np.full(2, steps[0]), "x": float(steps[0])})
        following.refresh()
    at_once = [(s, s.read().max()) for s in ss.Reader(tmp_path).summaries()]
    assert [(s, s.read().max()) for s in following.summaries()] == at_once
    assert [value for _, value in at_once[::2]] == [0, 0, 1, 1, 3, 5, 3, 5, 7, 7, 7]
