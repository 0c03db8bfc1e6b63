"""A repaired copy says the same as its source about what is current."""

import numpy as np
import pytest

import summarystore as ss
from support.command import run, run_json
from support.extraction import photos, write

NAMES = np.array(["a", "b", "c", "d"])
BATCHES = {
    "pictures": lambda seed, rows, **more: ss.Image(photos(4, seed)[rows], **more),
    "tensors": lambda seed, rows, **more: ss.Tensor(photos(4, seed)[rows] / 2, **more),
}


def items_of(log, **options):
    items = ss.Reader(log).items("out", **options)
    return list(zip(items.names, items.fields["job"], (x.tobytes() for x in items), strict=True))


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("flags", [["--current"], ["--at-most", 5]], ids=["current", "thinned"])
def test_a_copy_without_restarts_leaves_out_the_items_that_were_replaced(tmp_path, batch, flags):
    log, copy = tmp_path / "log", tmp_path / "copy"
    for job, rows in enumerate([[0, 1, 2, 3], [0, 2]]):
        fields = {"job": np.full(len(rows), job), "label": NAMES[rows].tolist()}
        write(log, (0, {"out": batch(job, rows, names=NAMES[rows].tolist(), fields=fields)}))

    assert run("repair", log, copy, *flags).status == 0

    assert items_of(copy) == items_of(log, current=True)
    assert ss.Reader(copy).table("out")["label"].tolist() == ["b", "d", "a", "c"]
    assert ss.Reader(copy).verify() == []
    assert ss.extract(copy, tmp_path / "out").kinds["fields"] == 1


def test_a_rename_reaches_a_tag_that_only_a_note_has(tmp_path):
    log, copy = tmp_path / "log", tmp_path / "copy"
    with ss.Writer(log, max_nonfinite=0) as writer:
        writer.write(0, {"loss": 1.0})
        writer.write(0, {"act/x": np.full(2, np.nan)}, every=None, on_nonfinite=True)

    assert run("repair", log, copy, "--rename", "act/*=hidden/*").status == 0

    said = str(run_json("nans", copy))
    assert "hidden/x" in said
    assert "act/x" not in said
