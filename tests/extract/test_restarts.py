"""Extracting what several jobs wrote, of which some were killed."""

import numpy as np
import PIL.Image
import pytest

import summarystore as ss
from support.extraction import flip_a_bit, names, photos, points, write


def job(log, number, *batches, first_step=0, side=8):
    """Each item's field says which job wrote it."""

    def values(texts):
        pixels = photos(len(texts), [number, *map(ord, texts)], side)
        fields = {"job": np.full(len(texts), number)}
        return {
            "out": ss.Image(pixels, names=[f"{text}.png" for text in texts], fields=fields),
            "n": 1,
        }

    before = set(log.glob("*"))
    write(log, *enumerate(map(values, batches), first_step))
    (file,) = set(log.glob("*")) - before
    return file


def jobs_by_name(out):
    rows = points(out / "out/metadata.csv")
    assert sorted([*(row["file_name"] for row in rows), "metadata.csv"]) == names(out / "out")
    return {row["file_name"].removesuffix(".png"): int(row["job"]) for row in rows}


def picture(log, step, name):
    return ss.Reader(log).get("out", step).encoded(f"{name}.png")


def test_the_newest_job_wins_even_at_an_earlier_step(log, out):
    job(log, 1, "ab", "cd", first_step=10)
    job(log, 2, "db", "e")

    report = ss.extract(log, out, one_per_name=True)

    assert jobs_by_name(out) == {"a": 1, "b": 2, "c": 1, "d": 2, "e": 2}
    assert (out / "out/b.png").read_bytes() == picture(log, 0, "b")
    assert (report.scalars, report.losses) == (4, ())


def test_the_choice_is_among_the_newest(log, out):
    job(log, 1, "ab")
    job(log, 2, "b")
    ss.extract(log, out, one_per_name=True, where="job == 1")
    assert jobs_by_name(out) == {"a": 1}


@pytest.mark.parametrize("side", [8, 1024], ids=["checked when opened", "met when read"])
def test_a_damaged_item_gives_way_to_an_older_one_and_is_a_loss(log, out, side):
    job(log, 1, "ab", side=side)
    job(log, 2, "ab", first_step=1, side=side)
    flip_a_bit(log, picture(log, 1, "a")[-100:-20])

    report = ss.extract(log, out, one_per_name=True)

    assert jobs_by_name(out) == {"a": 1, "b": 2}
    assert [(loss.tag, loss.step) for loss in report.losses] == [("out", 1)]
    assert report.unchanged == 0


@pytest.mark.slow
def test_wherever_a_job_is_cut_off_a_restart_makes_it_whole(tmp_path):
    whole = job(tmp_path / "whole", 1, "abc", "def")
    data, torn = whole.read_bytes(), 0
    for end in range(40, len(data), len(data) // 60):
        log, out = tmp_path / f"log{end}", tmp_path / f"out{end}"
        log.mkdir()
        (log / whole.name).write_bytes(data[:end])
        killed = ss.Reader(log)
        torn += bool(killed.losses)
        assert bool(ss.extract(log, out, one_per_name=True).losses) == bool(killed.losses), end
        to_do = [text for text in "abcdef" if f"{text}.png" not in killed.done("out")]

        job(log, 2, *to_do)

        assert ss.extract(log, out, one_per_name=True).losses == (), end
        assert jobs_by_name(out) == {text: 1 + (text in to_do) for text in "abcdef"}
    assert torn > 30


def test_a_torn_batch_stays_a_loss_until_its_own_names_are_written_again(log, out):
    file = job(log, 1, "abc", "def")
    data = file.read_bytes()
    file.write_bytes(data[: data.index(picture(log, 1, "f")) + 20])
    job(log, 2, "xyz")
    assert ss.extract(log, out, one_per_name=True).losses

    job(log, 3, "def")

    assert ss.extract(log, out, one_per_name=True).losses == ()
    assert ss.extract(log, out.with_name("all")).losses


@pytest.mark.parametrize(("rewritten", "is_loss"), [("abc", False), ("ac", True), ("z", True)])
def test_a_damaged_item_is_no_loss_once_it_is_written_again(log, out, rewritten, is_loss):
    job(log, 1, "abc", "d")
    flip_a_bit(log, picture(log, 0, "b")[-100:-20])
    job(log, 2, rewritten)
    assert bool(ss.extract(log, out, one_per_name=True).losses) == is_loss


def test_a_damaged_tensor_is_not_made_good_by_later_pictures(log, out):
    weights = np.arange(100.0)
    write(log, (7, {"weights": weights}))
    flip_a_bit(log, weights.tobytes())
    job(log, 2, "abc")
    assert [loss.tag for loss in ss.extract(log, out, one_per_name=True).losses] == ["weights"]


def test_current_leaves_out_abandoned_steps_and_replaced_items(log, out):
    write(log, *((step, {"w": np.full(2, step), "loss": 1.0}) for step in range(4)))
    job(log, 1, "ab")
    write(log, (2, {"w": np.full(2, 12), "loss": 2.0}))
    job(log, 2, "b")

    ss.extract(log, out, current=True, exclude="n")

    assert [np.load(out / "w" / name)[0] for name in names(out / "w")] == [0, 1, 12]
    assert [row["value"] for row in points(out / "scalars.csv")] == ["1.0", "1.0", "2.0"]
    assert jobs_by_name(out) == {"a": 1, "b": 2}


def test_at_most_keeps_the_paths_of_the_whole(log, out):
    job(log, 1, *"aaaaa")
    ss.extract(log, out, at_most=3, tags="out")
    assert list(jobs_by_name(out)) == ["a~00000000", "a~00000002", "a~00000004"]
    assert PIL.Image.open(out / "out/a~00000004.png").size == (8, 8)
