"""`repair` writes what is intact and selected as files that anyone can open."""

import collections
import dataclasses
import gzip
import random

import pytest
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import summarystore as ss
from support import corpus, damage, logs
from support.command import run, run_json


def repair(source, dest, *options):
    return run_json("repair", source, dest, *options)


def stock(folder):
    """The number of values that TensorBoard's own loader finds for each tag and plugin."""
    for file in folder.iterdir():
        if file.is_file():
            size = sum(len(record) + 16 for record in RawEventFileLoader(str(file)).Load())
            assert size == file.stat().st_size
    accumulator = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return {
        (tag, accumulator.SummaryMetadata(tag).plugin_data.plugin_name): len(
            accumulator.Tensors(tag)
        )
        for tag in accumulator.summary_metadata
    }


@corpus.each_case
def test_an_undamaged_log_loses_nothing(tmp_path, case):
    repair(corpus.logdir(case), tmp_path / "out")
    before, after = ss.Reader(corpus.logdir(case)), ss.Reader(tmp_path / "out")

    assert after.verify() == []
    assert (after.runs(), after.describe()) == (before.runs(), before.describe())
    for kind in ("image", "tensor", "mesh", "graph"):
        pairs = zip(before.summaries(kind=kind), after.summaries(kind=kind), strict=True)
        assert all(a.encoded(i) == b.encoded(i) for a, b in pairs for i in range(a.count))


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 12), marks=pytest.mark.slow)])
@pytest.mark.parametrize("origin", ["foreign", "ours", "both"])
def test_a_damaged_log_becomes_a_clean_one_with_all_that_was_intact(tmp_path, origin, seeds):
    files = {"foreign": logs.foreign(), "ours": logs.ours(tmp_path / "made", prefix="our/")}
    data = files.get(origin, files["foreign"][:-9] + files["ours"])
    for seed in seeds:
        rng = random.Random(seed)
        edits = damage.edits(rng, data, rng.choices([*damage.DAMAGE], k=3))
        damaged = damage.apply(data, edits)
        source, dest = logs.saved(tmp_path / "in", damaged), tmp_path / f"out{seed}"
        report = repair(source, dest)

        assert report["losses"] == list(map(dataclasses.asdict, ss.Reader(source).losses))
        assert source.read_bytes() == damaged
        assert logs.contents(dest) == logs.contents(source)
        assert ss.Reader(dest).verify() == []
        assert report["size_bytes"] == sum(file.stat().st_size for file in dest.iterdir())
        assert report["records"] == sum(len(damage.spans(f.read_bytes())) for f in dest.iterdir())
        scalars = ss.Reader(source).summaries(kind="scalar")
        assert collections.Counter((s.tag, "scalars") for s in scalars) == {
            key: count for key, count in stock(dest).items() if key[1] == "scalars"
        }


@pytest.mark.parametrize("origin", ["foreign", "ours"])
def test_filters_shrink_a_log(tmp_path, origin):
    data = logs.foreign() if origin == "foreign" else logs.ours(tmp_path / "made")
    for name in ("a", "b"):
        source = logs.saved(tmp_path / "in" / name, data)
    filters = "--run=b", "--tag=l*", "--tag=image", "--steps=6:20"
    report = repair(tmp_path / "in", tmp_path / "out", *filters)

    wanted = [key for key in logs.contents(source) if key[0] in ("loss", "image")]
    assert sorted(logs.contents(tmp_path / "out")) == sorted(k for k in wanted if 6 <= k[1] < 20)
    assert ss.Reader(tmp_path / "out").runs() == ["b"]
    assert ss.Reader(tmp_path / "out").verify() == []
    assert report["size_bytes"] < len(data) / 2
    assert ("image", "images") in stock(tmp_path / "out" / "b")


def test_latest_keeps_the_last_of_a_repeated_step(tmp_path):
    for number in (1, 2):
        records = [damage.scalar("loss", step, number) for step in (number, number + 1)]
        logs.saved(
            tmp_path / "in", b"".join([damage.version(number), *records]), f"tfevents.{number}"
        )
    repair(tmp_path / "in", tmp_path / "out", "--latest")
    assert ss.Reader(tmp_path / "out").scalars("loss")["value"].tolist() == [1, 2, 2]


def test_a_value_whose_plugin_was_named_on_a_dropped_one_still_shows(tmp_path):
    def event(step):
        plugin = "" if step else "text"
        note = damage.tensor("note", "DT_STRING", [], plugin, string_val=[b"hello"])
        return damage.record(step, {"tag": "loss", "simple_value": 1}, note)

    source = logs.saved(tmp_path / "in", b"".join(map(event, range(4))))
    repair(source, tmp_path / "out", "--kind=text", "--steps=2:")
    assert stock(tmp_path / "out") == {("note", "text"): 2}


def test_renamed_and_gzipped_files_get_names_that_tensorboard_opens(tmp_path):
    logs.saved(tmp_path / "in", gzip.compress(logs.foreign()), "first.gz")
    logs.saved(tmp_path / "in", logs.foreign(prefix="x/", start=2000), "another")
    repair(tmp_path / "in", tmp_path / "out")
    found = stock(tmp_path / "out")
    assert found["loss", "scalars"] == found["x/loss", "scalars"] == 60


def test_a_batch_that_lost_an_item_keeps_the_others_in_their_places(tmp_path):
    data = bytearray(logs.ours(tmp_path / "made"))
    images = ss.Reader(tmp_path / "made").get("image", 5)
    data[data.index(images.encoded(1)) + 50] ^= 1
    repair(logs.saved(tmp_path / "in", bytes(data)), tmp_path / "out")
    repaired = ss.Reader(tmp_path / "out").get("image", 5)

    assert not repaired.complete
    assert repaired.encoded(2) == images.encoded(2)
    with pytest.raises(ss.CorruptDataError):
        repaired.encoded(1)


def test_a_folder_that_holds_a_log_is_refused(tmp_path):
    source = logs.saved(tmp_path, logs.foreign())
    result = run("repair", tmp_path, tmp_path)
    assert result.status == 1
    assert "already holds event files" in result.err
    assert list(tmp_path.iterdir()) == [source]


def test_a_log_is_repaired_from_bucket_to_bucket(tmp_path, s3):
    source = logs.saved(tmp_path, logs.foreign()[:-5])
    s3.upload(tmp_path, "in")
    repair(f"{s3.url}/in", f"{s3.url}/out")
    assert logs.contents(f"{s3.url}/out") == logs.contents(source)
