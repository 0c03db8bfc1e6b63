"""A repaired copy says the same as its source about what is current."""

import jax
import numpy as np
import pytest

import summarystore as ss
from support.command import run, run_json
from support.extraction import photos, points, write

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


def side_by_side(log):
    with ss.Writer(log) as first:
        for step in range(10):
            first.write(step, {"loss": 1.0})
        write(log, *((step, {"loss": 2.0}) for step in range(10)))
        first.write(10, {"score": 0.9})


def training(log, steps):
    scored = ((step, {"score": 0.5} if step % 20 == 0 else {}) for step in steps)
    write(log, *((step, {"loss": 1.0, **score}) for step, score in scored))


def evaluated_again(log):
    training(log, range(1, 61))
    write(log, (40, {"score": 0.7}))


def restarted_before_the_next_score(log):
    training(log, range(1, 61))
    training(log, range(30, 35))


def restarted_twice(log):
    restarted_before_the_next_score(log)
    training(log, range(33, 50))


def current_points(log, tag, steps=None):
    found = ss.Reader(log).summaries(tag=tag, steps=steps, current=True)
    return [(summary.step, summary.job) for summary in found]


@pytest.mark.parametrize(
    "history", [side_by_side, evaluated_again, restarted_before_the_next_score, restarted_twice]
)
@pytest.mark.parametrize(
    ("flags", "tag", "steps"),
    [
        (["--tag", "loss"], "loss", None),
        (["--tag", "score"], "score", None),
        (["--tag", "score", "--current"], "score", None),
        (["--steps", ":10,40:"], "loss", [slice(10), slice(40, None)]),
    ],
    ids=["loss", "score", "current", "steps"],
)
def test_what_is_current_in_a_log_is_current_in_a_part_of_it(tmp_path, history, flags, tag, steps):
    log, copy, renamed = tmp_path / "log", tmp_path / "copy", tmp_path / "renamed"
    history(log)

    assert run("repair", log, copy, *flags).status == 0
    assert run("repair", copy, renamed, "--rename", f"{tag}=new").status == 0

    assert current_points(copy, tag) == current_points(log, tag, steps)
    assert current_points(renamed, "new") == current_points(copy, tag)
    assert ss.Reader(renamed).verify() == []


def test_a_job_that_resumes_in_a_copy_is_a_restart(tmp_path):
    log, copy = tmp_path / "log", tmp_path / "copy"
    restarted_before_the_next_score(log)
    assert run("repair", log, copy, "--tag", "loss").status == 0

    training(copy, range(10, 12))

    assert [step for step, _ in current_points(copy, "loss")] == list(range(1, 12))


@pytest.mark.parametrize("others", [{}, {"lr": 0.1}], ids=["alone", "beside a scalar"])
def test_the_kind_scalar_takes_the_curves_of_lanes(tmp_path, others):
    log, copy, out = tmp_path / "log", tmp_path / "copy", tmp_path / "out"
    with ss.Writer(log) as writer:
        jax.vmap(lambda x: writer.write(0, {"loss": x}))(np.array([1.0, 2.0]))
        writer.write(0, {"w": np.ones(3), **others})

    assert run("repair", log, copy, "--kind", "scalar").status == 0
    assert ss.extract(log, out, kinds="scalar").kinds == {"scalar": 1}

    assert ss.Reader(copy).tags() == ["loss", *others]
    assert ss.Reader(copy).curves() == ["loss/0", "loss/1", *others]
    assert [row["tag"] for row in points(out / "scalars.csv")] == ["loss/0", "loss/1", *others]
    assert [each.tag for each in ss.Reader(log).summaries(kind="scalar")] == [*others]


def test_a_rename_keeps_a_number_in_the_tag_and_makes_no_layer_of_it(tmp_path):
    log, copy = write(tmp_path / "log", (0, {"h/3/fc": 1.0})), tmp_path / "copy"
    assert "only diff" in run("repair", log, copy, "--rename", "h/{at}/*=blocks/*").err
    assert run("repair", log, copy, "--rename", "h/{at}/*=layer{at}/*").status == 0
    assert ss.Reader(copy).tags() == ["layer3/fc"]
