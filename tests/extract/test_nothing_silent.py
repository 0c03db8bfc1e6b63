"""`extract` gives every layer and column, and says what it cannot be sure of."""

import io

import numpy as np
import PIL.Image
import pytest
from tensorboard.compat.proto.event_pb2 import Event

import summarystore as ss
from support import damage, logs
from support.command import run
from support.extraction import names, photos, points, write


def test_one_per_name_keeps_the_newest_of_each_layer(log, out):
    with ss.Writer(log) as writer:
        for step, layer in np.ndindex(2, 3):
            value = np.full((1, 2), 10 * step + layer)
            writer.write(step, {"h": ss.Tensor(value, names=["cat"])}, at=layer)

    ss.extract(log, out, one_per_name=True)

    found = {name: np.load(out / name)[0] for name in names(out)}
    assert found == {f"h/cat~00000001@{layer}.npy": 10 + layer for layer in range(3)}


def test_one_per_name_gives_one_copy_of_an_item_that_moved_in_a_loop_of_batches(log, out):
    for job, batches in enumerate(["ab", "b"]):
        with ss.Writer(log) as writer:
            for at, name in enumerate(batches):
                writer.write(0, {"h": ss.Tensor(np.full((1, 2), job), names=[name])}, at=at)

    ss.extract(log, out, one_per_name=True)

    assert {name: np.load(out / name)[0] for name in names(out)} == {"h/a.npy": 0, "h/b.npy": 1}


def test_one_per_name_names_the_damage_that_it_cannot_match_to_a_later_item(log, out):
    write(log, *((n, {"out": ss.Image(photos(1), names=[f"cat{n}"])}) for n in range(2)))
    (file,) = log.iterdir()
    file.write_bytes(file.read_bytes().partition(b"cat1")[0])
    write(log, (0, {"out": ss.Image(photos(2), names=["dog0", "dog1"])}))

    report = ss.extract(log, out, one_per_name=True)

    assert [loss.file for loss in report.unconfirmed] == [file.name]
    assert file.name in run("extract", log, out, "--one-per-name").out


def test_the_rows_of_a_table_say_their_layer(log, out):
    with ss.Writer(log) as writer:
        for layer in range(2):
            writer.write(9, {"t": ss.Table({"x": np.arange(2) + 2 * layer})}, at=(5, layer))

    ss.extract(log, out, where="x == 0")
    ss.extract(log, out, where="x > 1")

    rows = [(row["at"], row["x"]) for row in points(out / "t/table.csv")]
    assert rows == [("5,1", "2"), ("5,1", "3"), ("5,0", "0")]


def test_items_are_chosen_by_their_layer(log, out):
    with ss.Writer(log) as writer:
        for layer in range(2):
            writer.write(0, {"t": ss.Table({"x": np.array([9, 7, 8]) + 10 * layer})}, at=layer)
    ss.extract(log, out, where="at0 == 1", sort="x", top=2)
    assert [row["x"] for row in points(out / "t/table.csv")] == ["17", "18"]


def test_a_column_that_is_named_at_keeps_its_values(log, out):
    with ss.Writer(log) as writer:
        writer.write(0, {"t": ss.Table({"at": np.array([7])})}, at=2)
    ss.extract(log, out)
    assert [(row["at"], row["fields/at"]) for row in points(out / "t/table.csv")] == [("2", "7")]


@pytest.fixture(scope="module")
def huge_png():
    file = io.BytesIO()
    PIL.Image.new("1", (17_000, 17_000)).save(file, "PNG", compress_level=1)
    return file.getvalue()


@pytest.mark.slow
def test_a_picture_that_is_too_large_to_decode_is_no_damage(tmp_path, log, out, huge_png):
    event = Event(wall_time=2, step=1)
    event.summary.value.add(tag="map", image={"encoded_image_string": huge_png})
    logs.saved(log, damage.version(1) + damage.frame(event.SerializeToString()))

    commands = [
        ["ls", log],
        ["verify", log],
        ["repair", log, tmp_path / "copy"],
        ["extract", log, out, "--one-per-name"],
        ["extract", log, tmp_path / "shards", "--format", "tfrecord"],
    ]
    assert [run(*command).status for command in commands] == [0] * 5
    assert (out / "map/00000001.png").read_bytes() == huge_png
