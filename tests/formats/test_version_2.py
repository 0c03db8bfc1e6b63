"""A log of format version 2, holding every type of record and every codec, keeps opening.

The segments under version_2/ are never written again. `write` is how they were made.
"""

import shutil
import uuid
from pathlib import Path

import fsspec
import ml_dtypes
import numpy as np
import pytest

import summarystore as ss
from support import second_reader
from support.arrays import assert_same_bits
from support.command import run

LOG = Path(__file__).parent / "version_2"

SCALARS = {
    "loss": np.array(0.1),
    "rate": np.array(0.1, np.float32),
    "tokens": np.array(2**62 + 1),
    "scale": np.array(1.5, ml_dtypes.bfloat16),
}
PHOTOS = np.arange(4 * 4 * 6 * 3).astype(np.uint8).reshape(4, 4, 6, 3)
GREY = np.full((8, 8, 3), 100, np.uint8)
MASKS = PHOTOS[:2, :, :, 0] % 3
SCORES = np.array([20.5, 31.25], np.float32)
GRID = np.arange(12, dtype=np.float32).reshape(4, 3)
LAYER = np.array([0, 3, -4, np.nan], np.float32)
MASKED = np.array([1, -np.inf], np.float32)


def write(url):
    """A bucket gets a segment for each flush, and their indexes roll up earlier ones."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    halves = NamedSharding(Mesh(jax.devices()[:2], "x"), PartitionSpec("x"))
    with ss.Writer(url, max_nonfinite=0) as writer:
        writer.mark_restart(1)
        writer.write(1, SCALARS, wall_time=1000.0)
        fields = {"psnr": SCORES, "split": ["train", "猫"]}
        photos = ss.Image(
            PHOTOS[:2], names=["a", "b"], fields=fields, sizes=[[4, 6], [2, 3]], masks={"m": MASKS}
        )
        writer.write(2, {"photos": photos, "jpeg": ss.Image(GREY, format="jpeg"), "text": "猫\n"})
        writer.flush()
        writer.write(2, {"histogram": ss.Histogram(np.array([0, 1, 1, 4.0]), buckets=2)})
        writer.write(3, {"masked": MASKED}, at=(2, 5), on_nonfinite="nan")
        padded = ss.Image(jax.device_put(PHOTOS, halves), ids=np.array([5, -1, 6, 7]))
        shards = {"grid": jax.device_put(GRID, halves), "padded": padded}
        jax.jit(lambda shards: writer.write(3, {"shards": ss.Sharded(shards)}))(shards)
        jax.vmap(lambda lane: writer.write(3, {"lanes": lane}))(jax.numpy.asarray(SCORES))
        writer.flush()
        for step, at in np.ndindex(2, 2):
            values = {"layer": LAYER[: 3 + step * at]}
            writer.write(4 + step, values, at=at, every=None, stats_every=1)
        writer.write(7, {"passed over": np.full(2, np.nan)}, every=2, on_nonfinite=True)
        writer.flush()


@pytest.fixture(params=["by its headers", "by its indexes", "by its rollups"])
def reader(request):
    url, memory = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    files = {f"{url}/run/{file.name}": file.read_bytes() for file in sorted(LOG.iterdir())}
    if request.param == "by its headers":  # No index fits files that were joined.
        files = {min(files): b"".join(files.values())}
    memory.pipe(files)
    if request.param == "by its rollups":  # Only a log of many segments is opened that way.
        with ss.Writer(f"{url}/ballast") as writer:
            for step in range(50):
                writer.write(step, {"ballast": 0.0})
                writer.flush()
    return ss.Reader(url)


def test_every_array_is_as_it_was_written(reader):
    expected = SCALARS | {
        "jpeg": GREY,
        "histogram": np.array([[0.0, 2, 3], [2, 4, 1]]),
        "masked": MASKED,
        "shards/grid": GRID,
        "shards/padded": PHOTOS[[0, 2, 3]],
        "lanes": SCORES,
    }
    found = {summary.tag: summary for summary in reader.summaries("run")}
    photos = found.pop("photos")

    assert found.pop("text").read() == "猫\n"
    assert found.keys() == expected.keys()
    for tag, array in expected.items():
        assert_same_bits(found[tag].read(), array)
    assert_same_bits(photos.read(1), PHOTOS[1, :2, :3])
    assert_same_bits(photos.arrays.read("masks/m", 0), MASKS[0])
    assert_same_bits(photos.arrays["fields/psnr"], SCORES)
    assert found["shards/padded"].arrays["ids"].tolist() == [5, 6, 7]
    assert reader.losses == reader.verify() == []


def test_calls_places_and_sources_are_kept(reader):
    found = {summary.tag: summary for summary in reader.summaries("run")}

    assert len({summary.job for summary in found.values()}) == 1
    assert found["loss"].call == found["scale"].call != found["text"].call == found["photos"].call
    assert found["text"].order < found["histogram"].order
    assert (found["loss"].wall_time, found["loss"].at, found["masked"].at) == (1000.0, (), (2, 5))
    assert found["histogram"].attrs == {"source_shape": [4], "source_dtype": "float64"}
    assert reader.done("photos") == {"a", "b"}
    assert reader.table("photos")["split"].tolist() == ["train", "猫"]
    assert reader.scalars("lanes/1")["value"].tolist() == [SCORES[1]]


def test_statistics_are_kept(reader):
    rows = reader.statistics("layer")
    (first,) = reader.first_nonfinite("run")

    assert rows["step"].tolist() == [4, 4, 5, 5]
    assert rows["at"].tolist() == [[0], [1], [0], [1]]
    assert rows["nan_count"].tolist() == [0, 0, 0, 1]
    assert (set(rows["min"]), set(rows["max"])) == ({-4}, {3})
    np.testing.assert_allclose(rows["rms"], np.sqrt(25 / 3))
    assert reader.statistics("masked")["inf_count"].tolist() == [1]
    assert (first.tag, first.step, first.at) == ("layer", 5, (1,))


def test_the_log_holds_all_that_the_format_has_for_a_second_reader():
    headers = [header for _, header in second_reader.all_records(LOG)]
    types = "chunk index marker note preview scalars statistics"
    codecs = {header["box"]["codec"] for header in headers if "box" in header}
    found = {summary.tag: summary for summary in second_reader.read(LOG)}

    assert sorted({header["type"] for header in headers}) == types.split()
    assert codecs == {"raw", "png", "jpeg", "strings", "padding"}
    assert max(len(second_reader.index(file)[2]) for file in LOG.iterdir()) > 1
    assert_same_bits(found["photos"].value[1], PHOTOS[1, :2, :3])
    assert found["photos"].members["fields/split"].tolist() == ["train", "猫"]
    assert_same_bits(found["shards/padded"].value, PHOTOS[[0, 2, 3]])
    assert len(second_reader.statistics(LOG)) == 4


def test_renaming_reaches_every_type_of_record(tmp_path):
    source, copy = shutil.copytree(LOG, tmp_path / "source"), tmp_path / "copy"
    with ss.Writer(source) as writer:  # Only a tag that has values is renamed.
        writer.write(8, {"passed over": np.zeros(2)})
    assert run("repair", source, copy, "--rename", "*=new/*").status == 0

    original, renamed = ss.Reader(source), ss.Reader(copy)
    assert renamed.tags() == [f"new/{tag}" for tag in original.tags()]
    assert len(renamed.statistics("new/layer")["rms"]) == 4
    assert renamed.verify() == []
    records = second_reader.all_records(copy)
    notes = [header["note"] for _, header in records if header["type"] == "note"]
    assert [n["tags"] for n in notes if n["event"] == "passed_over"] == [["new/passed over"]]
    shown = {event.summary.value[1].tag for event, header in records if header["type"] == "preview"}
    assert {"new/photos", "new/lanes/0"} <= shown
    assert all(tag.startswith("new/") for tag in shown)
