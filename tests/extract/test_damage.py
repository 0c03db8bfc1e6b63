"""Extracting from a damaged log. Those here are too large to be checked whole when opened."""

import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import summarystore as ss
from support.arrays import assert_same_bits
from support.extraction import flip_a_bit, manifest, names, photos, tree, write

BIG = np.random.default_rng(0).random((4, 1 << 20), np.float32)
PHOTOS = photos(3, side=32)


@pytest.fixture
def log(tmp_path):
    values = {"big": BIG, "loss": 1.25, "out": ss.Image(PHOTOS, names=["a", "b", "c"])}
    return write(tmp_path / "log", (5, values), (6, {"after": np.ones(2)}))


def damage_rows(log, *rows):
    for row in rows:
        flip_a_bit(log, BIG[row, 100:110].tobytes())


def assert_pieces_cover(out, rows):
    restored = np.full_like(BIG, np.nan)
    for line in manifest(out).values():
        if "partial" in line:
            assert line["path"].startswith("big/00000005.npy.partial/at_")
            assert (line["partial"]["of"], line["partial"]["shape"]) == (
                "big/00000005.npy",
                [4, 1 << 20],
            )
            piece = np.load(out / line["path"])
            corner = zip(line["partial"]["start"], piece.shape, strict=True)
            restored[tuple(slice(start, start + size) for start, size in corner)] = piece
    assert_same_bits(restored[rows], BIG[rows])
    assert np.isnan(np.delete(restored, rows, axis=0)).any(axis=1).all()


def test_a_damaged_tensor_comes_out_as_marked_pieces_and_never_whole(log, out):
    damage_rows(log, 1, 2)

    report = ss.extract(log, out)

    assert "big/00000005.npy" not in names(out)
    assert {"after/00000006.npy", "out/a.png", "scalars.csv"} < set(names(out))
    assert_pieces_cover(out, [0, 3])
    assert report.partial == sum(".partial/" in name for name in names(out))
    assert [(loss.tag, loss.step) for loss in report.losses] == [("big", 5)] * 2
    assert all(loss.start < loss.end for loss in report.losses)


def test_a_second_run_reports_the_same_damage(log, out):
    damage_rows(log, 1)
    first = ss.extract(log, out)
    second = ss.extract(log, out)
    assert (second.written, second.losses) == (0, first.losses)


@pytest.mark.slow
def test_other_processes_report_the_same_damage(tmp_path, log, out):
    damage_rows(log, 0, 3)
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        report = ss.extract(log, out, executor=executor)
    assert report == ss.extract(log, tmp_path / "threads")
    assert tree(out) == tree(tmp_path / "threads")


def test_a_tensor_whose_end_is_cut_off_leaves_its_first_pieces(log, out):
    (file,) = log.iterdir()
    data = file.read_bytes()
    file.write_bytes(data[: data.index(BIG[2, 100:110].tobytes())])

    report = ss.extract(log, out)

    assert_pieces_cover(out, [0, 1])
    assert ("big", 5) in [(loss.tag, loss.step) for loss in report.losses]


def test_pieces_go_once_a_good_copy_of_the_log_gives_the_whole(tmp_path, log, out):
    good = shutil.copytree(log, tmp_path / "good")
    damage_rows(log, 1)
    ss.extract(log, out)

    report = ss.extract(good, out)

    assert (report.written, report.losses) == (1, ())
    assert [path.name for path in (out / "big").iterdir()] == ["00000005.npy"]


def test_an_earlier_good_file_outlives_damage_to_the_log(log, out):
    ss.extract(log, out)
    before = tree(out)
    damage_rows(log, 1)
    ss.extract(log, out)
    assert tree(out) == before


def test_one_damaged_photo_costs_only_itself(tmp_path, out):
    pixels = photos(50, side=256)
    log = write(tmp_path / "photos", (0, {"out": ss.Image(pixels, ids=np.arange(50))}))
    flip_a_bit(log, ss.Reader(log).get("out", 0).encoded(40)[1000:1040])

    report = ss.extract(log, out)

    assert names(out) == sorted(f"out/{i}.png" for i in range(50) if i != 40)
    assert [(loss.tag, loss.step) for loss in report.losses] == [("out", 0)]


def test_damage_to_a_record_that_no_file_comes_from_is_still_reported(log, out):
    flip_a_bit(log, b"brain.Event:2")
    assert len(ss.extract(log, out).losses) == 1
    assert_same_bits(np.load(out / "big/00000005.npy"), BIG)


def test_a_damaged_scalar_that_is_stored_as_an_array_costs_only_its_row(log, out):
    wide = np.longdouble(1) / 3
    write(log, (7, {"wide": wide}))
    flip_a_bit(log, wide.tobytes()[:8])

    report = ss.extract(log, out, kinds="scalar")

    assert report.scalars == 1
    assert [(loss.tag, loss.step) for loss in report.losses] == [("wide", 7)]


def test_damage_outside_the_selection_is_no_loss(tmp_path, out):
    small = np.arange(100.0)
    log = write(tmp_path / "small", (0, {"a": small, "b": np.ones(2)}), (1, {"a": np.ones(2)}))
    flip_a_bit(log, small.tobytes())

    assert ss.extract(log, out, tags="b").losses == ()
    assert ss.extract(log, out, steps=1).losses == ()
    assert len(ss.extract(log, out).losses) == 1


def test_a_shard_leaves_out_a_damaged_item_and_says_so_every_time(log, out):
    write(log, (7, {"big": np.ones(2)}))
    damage_rows(log, 1)

    for _ in range(2):
        report = ss.extract(log, out, format="tfrecord")
        assert [(loss.tag, loss.step) for loss in report.losses] == [("big", 5)]

    line = manifest(out)["big/00000.tfrecord"]
    assert (line["count"], line["incomplete"]) == (1, True)


def test_a_batch_that_claims_absurdly_many_items_is_refused_at_once(tmp_path, out):
    empty_photos = np.zeros((1 << 40, 0, 0, 3), np.float32)
    log = write(tmp_path / "absurd", (0, {"out": ss.Image(empty_photos), "x": np.ones(2)}))

    report = ss.extract(log, out)

    assert names(out) == ["x/00000000.npy"]
    assert "items in" in report.losses[0].reason
