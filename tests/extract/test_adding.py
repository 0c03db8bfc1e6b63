"""An extraction with other filters adds to a folder, and takes nothing out of its tables."""

import json

import numpy as np
import pytest

import summarystore as ss
from support.extraction import manifest, photos, points, tree, write

ODD_TAG = '=two\n\n"lines"'


def curves(log, steps=range(4), value=1.0):
    with ss.Writer(log) as writer:
        for step in steps:
            writer.write(step, {"loss": value, "lr": 0.5, ODD_TAG: 2.0})
            writer.write(step, {"w": np.ones(3), "b": np.zeros(3)}, every=None, stats_every=1)


def keys(path):
    return [(row["tag"], int(row["step"])) for row in points(path)]


@pytest.mark.parametrize(
    "parts",
    [
        [{"tags": [ODD_TAG, "w"]}, {"tags": ["lr", "b"]}, {"tags": "loss"}],
        [{"steps": slice(2, None)}, {"steps": 0}, {"steps": 1}],
        [{}, {"at_most": 2}, {"tags": "lr", "steps": 1}],
    ],
    ids=["tags", "steps", "less"],
)
def test_the_parts_of_a_log_add_up_to_the_whole(tmp_path, log, out, parts):
    curves(log)
    for filters in parts:
        ss.extract(log, out, **filters)
    ss.extract(log, tmp_path / "whole")
    assert tree(out) == tree(tmp_path / "whole")


def test_a_table_has_the_rows_of_each_extraction_and_no_others(log, out):
    curves(log)
    ss.extract(log, out, tags=["loss", "w"], steps=[1, 3])
    report = ss.extract(log, out, tags=["lr", "b"], steps=2)

    assert keys(out / "scalars.csv") == [("loss", 1), ("lr", 2), ("loss", 3)]
    assert keys(out / "statistics.csv") == [("w", 1), ("b", 2), ("w", 3)]
    assert report.scalars == manifest(out)["scalars.csv"]["count"] == 3
    assert ss.extract(log, out, tags=["lr", "b"], steps=2).written == 0


def test_current_takes_abandoned_points_out_of_the_selected_tags_only(log, out):
    curves(log)
    curves(log, steps=[2], value=7.0)
    ss.extract(log, out)
    ss.extract(log, out, tags="loss", current=True)

    rows = points(out / "scalars.csv")
    assert [row["value"] for row in rows if row["tag"] == "loss"] == ["1.0", "1.0", "7.0"]
    assert [row["step"] for row in rows if row["tag"] == "lr"] == list("01223")


def test_points_that_the_log_has_lost_stay(log, out):
    write(log, (0, {"loss": 1.0}))
    first = set(log.iterdir())
    write(log, (1, {"loss": 1.0}))
    ss.extract(log, out)
    (set(log.iterdir()) - first).pop().unlink()
    write(log, (2, {"loss": 1.0}))

    ss.extract(log, out)

    assert keys(out / "scalars.csv") == [("loss", step) for step in range(3)]


def test_metadata_lists_every_picture_in_its_folder_with_the_latest_choice_first(log, out):
    def image(names, psnr):
        return {"out": ss.Image(photos(2) / 255, names=names, fields={"psnr": psnr})}

    write(log, (0, image(["a", "b"], [1, 2])), (1, image(["c", "d"], [3, 4])))
    ss.extract(log, out, steps=0)
    (out / "out/b.png").unlink()
    (out / "out/b.npy").unlink()
    ss.extract(log, out, sort="psnr", descending=True, top=2)

    rows = [(row["file_name"], row["psnr"]) for row in points(out / "out/metadata.csv")]
    assert rows == [("d.png", "4"), ("c.png", "3"), ("a.png", "1")]


def test_the_boxes_of_an_earlier_extraction_stay(tmp_path, log, out):
    boxes = {"found": np.array([[[1.0, 1, 4, 4]]])}
    write(log, *((step, {"out": ss.Image(photos(1), boxes=boxes)}) for step in range(2)))
    for step in range(2):
        ss.extract(log, out, steps=step)

    found = json.loads((out / "out/boxes/found.json").read_text())
    assert [image["file_name"] for image in found["images"]] == ["00000000_0.png", "00000001_0.png"]
    assert len(found["annotations"]) == 2


def test_the_rows_of_a_table_from_an_earlier_extraction_stay(log, out):
    write(log, *((step, {"t": ss.Table({"x": np.arange(2) + 2 * step})}) for step in range(3)))
    ss.extract(log, out, where="x == 1")
    ss.extract(log, out, steps=2)
    assert [row["x"] for row in points(out / "t/table.csv")] == ["4", "5", "1"]


def test_shards_are_not_replaced_by_those_of_other_filters(log, out):
    write(log, *((step, {"x": np.full(2, step)}) for step in range(3)))
    ss.extract(log, out, format="tfrecord", steps=0)
    before = tree(out)

    with pytest.raises(ss.SummaryStoreError, match="extracted with other filters"):
        ss.extract(log, out, format="tfrecord", steps=1)

    assert tree(out) == before
    assert ss.extract(log, out, format="tfrecord", steps=0).unchanged == 1
    ss.extract(log, out, format="tfrecord")
    assert manifest(out)["x/00000.tfrecord"]["count"] == 3


def test_extractions_of_each_layer_or_job_add_up_to_the_whole(tmp_path, log):
    for job in range(2):
        with ss.Writer(log) as writer:
            for layer in range(2):
                writer.write(0, {"norm": 2.0 * job + layer}, at=layer, wall_time=5.0)
            writer.write(0, {"act": np.full(2, job)}, every=None, stats_every=1)
    ss.extract(log, tmp_path / "whole")
    parts = {"at": [0, 1, ()], "job": ss.Reader(log).status().jobs}
    for name, values in parts.items():
        for value in values:
            ss.extract(log, tmp_path / name, **{name: value})
        assert tree(tmp_path / name) == tree(tmp_path / "whole")


def test_scalars_that_were_written_in_a_loop_keep_their_layer(tmp_path):
    def extracted(**filters):
        ss.extract(tmp_path / "log", tmp_path / "out", **filters)
        return (tmp_path / "out/scalars.csv").read_text().splitlines()

    with ss.Writer(tmp_path / "log") as writer:
        writer.write(0, {"loss": 1.5}, wall_time=5)
        writer.flush()
        assert extracted(live=True) == ["tag,step,wall_time,value", "loss,0,5.0,1.5"]
        for at in [0, (1, 2)]:
            writer.write(1, {"gain": 2.0}, at=at, wall_time=6)

    extracted(at=0)
    rows = ["tag,step,wall_time,value,at", "loss,0,5.0,1.5,", "gain,1,6.0,2.0,0"]
    assert extracted(at=(1, 2)) == extracted() == [*rows, 'gain,1,6.0,2.0,"1,2"']
