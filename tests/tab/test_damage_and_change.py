"""The tab on a log that is damaged, unfinished, growing or gone."""

import io
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

import summarystore as ss
from support import corpus
from support.browser import where

pytestmark = pytest.mark.slow

HOLE = (242, 166, 0)


def photos(count, shade=0):
    return ss.Image(np.full((count, 4, 4, 3), shade, np.uint8))


def test_another_writers_cut_off_log_gets_the_notice_that_verify_gives(runs):
    shutil.copytree(corpus.logdir("public/tf1-truncated-scalars"), runs.path / "run")
    (loss,) = ss.Reader(runs.path).verify()
    tab = runs.open(loss.run)
    expect(tab.frame.locator(".losses")).to_contain_text(loss.reason)


def test_a_log_that_is_being_written_has_no_notice_and_one_that_is_cut_off_has(runs):
    runs.write({step: {"x": np.ones(4000)} for step in range(3)}, "cut")
    (events,) = (runs.path / "cut").iterdir()
    events.write_bytes(events.read_bytes()[:80_000])
    (loss,) = ss.Reader(runs.path).verify()
    # The server is shared, and may lately have seen a run of the usual name grow.
    with runs.writer("quiet") as writer:
        writer.write(0, {"x": 1.0})
        writer.flush()
        tab = runs.open("quiet")
        expect(tab.frame.locator(".facts")).to_contain_text("unfinished")
        writer.write(1, {"x": 1.0})
        writer.flush()
        expect(tab.frame.locator(".facts")).to_contain_text("being written")
        expect(tab.frame.locator(".notice:visible")).to_have_count(0)
    expect(tab.frame.locator(".facts")).not_to_contain_text("being written")
    expect(tab.change(run="cut").frame.locator(".losses")).to_contain_text(loss.reason)


def test_a_killed_jobs_end_stays_on_show_while_the_next_job_writes(runs):
    runs.write({step: {"x": np.ones(4000)} for step in range(3)})
    (events,) = (runs.path / "run").iterdir()
    events.write_bytes(events.read_bytes()[:80_000])
    with runs.writer() as writer:
        writer.write(3, {"x": np.ones(4000)})
        writer.flush()
        tab = runs.open()
        writer.write(4, {"x": np.ones(4000)})
        writer.flush()
        expect(tab.frame.locator(".facts")).to_contain_text("being written")
        expect(tab.frame.locator(".losses")).to_contain_text(events.name)


def test_a_damaged_tensor_shows_its_hole_and_offers_the_intact_part(runs):
    array = np.arange(1, 1 + 3072 * 1024, dtype=np.float32).reshape(3072, 1024)
    runs.write({0: {"x": array}})
    (events,) = (runs.path / "run").iterdir()
    events.write_bytes(events.read_bytes().replace(array[1500, :8].tobytes(), bytes(32)))

    tab = runs.open(tag="x", cell="3000,5")
    expect(tab.labelled("Marked cell")).to_have_text(f"[3000, 5] = {array[3000, 5]!s}")
    assert len(where(tab.pixels(".heatmap"), HOLE)) > 1000
    shown = tab.statistics()
    assert shown["min"] == "1"
    tab.change(run="run", tag="x", cell="1500,5")
    expect(tab.labelled("Marked cell")).to_have_text("[1500, 5] = lost")

    tab.click("link", "Download array")
    expect(tab.frame.locator(".toast")).to_contain_text("cannot be downloaded whole")
    intact = np.load(io.BytesIO(tab.download("the intact part, with 0 for what is lost")[1]))
    lost = np.load(io.BytesIO(tab.download("the mask of what is lost")[1]))
    assert f"{lost.sum():,}" == shown["lost"] and 0 < lost.mean() < 0.5
    assert np.array_equal(intact, np.where(lost, 0, array))
    assert np.array_equal(tab.evaluate_python(), intact)


def test_a_new_run_leaves_the_view_alone_and_a_deleted_one_gives_one_message(runs):
    runs.write({0: {"mine": np.array([np.nan, 1])}}, "m")
    tab = runs.open(None)
    runs.write({0: {"theirs": 1.0}}, "a")
    expect(tab.frame.locator(".runs button")).to_have_text(["a", "m"])
    expect(tab.settle().frame.get_by_role("rowheader")).to_have_text(["mine"])

    shutil.rmtree(runs.path / "m")
    message = "There is no run “m” in this log directory."
    expect(tab.frame.locator("main")).to_have_text(message, use_inner_text=True)
    expect(tab.labelled("Tags").get_by_role("treeitem")).to_have_count(0)
    expect(tab.click("treeitem", "a").frame.get_by_role("rowheader")).to_have_text(["theirs"])


def test_a_zoomed_grid_keeps_following_a_live_run(runs):
    with runs.writer() as writer:

        def write(steps):
            for step in steps:
                writer.write(step, {"loss": 1.0})
            writer.flush()

        write(range(32))
        tab = runs.open().press("+", "+")
        expect(tab.frame.locator(".ruler span").first).to_have_text("24")
        write(range(32, 40))
        expect(tab.frame.locator(".ruler span").first).to_have_text("32")


def test_new_data_resets_neither_a_scrolled_gallery_nor_a_playing_clip(runs):
    with runs.writer() as writer:

        def write(step):
            writer.write(step, {"photos": photos(300), "sound": ss.Audio(np.zeros(480_000), 8000)})
            writer.flush()

        write(0)
        tab = runs.open(tag="photos")
        grid = tab.frame.locator(".gallery .scroller")
        grid.evaluate("grid => grid.scrollTop = 900")
        write(1)
        expect(tab.frame.locator(".gallery output")).to_have_text("600 items")
        assert tab.settle() and grid.evaluate("grid => grid.scrollTop") == 900

        audio = tab.click("treeitem", "sound").frame.wait_for_selector("audio")
        audio.evaluate("audio => audio.play()")
        write(2)
        expect(tab.frame.locator(".position")).to_have_text("2 of 3")
        assert tab.settle() and audio.evaluate("audio => audio.isConnected && !audio.paused")


def test_another_write_of_a_repeated_step_opens_though_it_is_shorter(runs):
    runs.write([(0, {"photos": photos(2, 10)}), (0, {"photos": photos(5, 20)})])
    tab = runs.open(tag="photos").click("button", "#4, step 0").click("button", "Earlier write")
    expect(tab.frame.locator(".facts")).to_contain_text("write 1 of 2")
    tab.settle().frame.locator(".lightbox .viewport").hover()
    expect(tab.labelled("Pixel")).to_contain_text("(10, 10, 10)")
    tab.press("Escape").click("button", "Earlier write")
    expect(tab.frame.locator(".facts")).to_contain_text("write 1 of 2")
    expect(tab.frame.locator(".tile")).to_have_count(7)


def test_the_value_under_a_resting_pointer_follows_the_step(runs):
    runs.write({n: {"photos": photos(1, 10 * n), "x": np.full((3, 3), n)} for n in (1, 2)})
    tab = runs.open(tag="photos", open="photos")
    tab.frame.locator(".lightbox .viewport").hover()
    expect(tab.labelled("Pixel")).to_contain_text("(20, 20, 20)")
    expect(tab.press("ArrowLeft").labelled("Pixel")).to_contain_text("(10, 10, 10)")
    tab.change(run="run", tag="x").frame.locator(".heatmap").hover()
    expect(tab.frame.get_by_role("tooltip")).to_have_text("[1, 1] = 2")
    expect(tab.press("ArrowLeft").frame.get_by_role("tooltip")).to_have_text("[1, 1] = 1")
