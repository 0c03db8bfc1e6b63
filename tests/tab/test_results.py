import importlib
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import summarystore as ss
from support.browser import POINT_CLOUD, where

pytestmark = pytest.mark.slow

HAS_GREY = """grey => {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  context.drawImage(document.querySelector("video"), 0, 0);
  return Math.abs(context.getImageData(0, 0, 1, 1).data[0] - grey) < 5;
}"""


def test_the_gallery_shows_sorts_and_filters_by_fields_as_its_command_does(runs, tmp_path):
    def batch(names, psnr):
        fields = {"psnr": np.float32(psnr), "source": [f"cam {n % 2}" for n in range(len(names))]}
        return {
            "out": ss.Image(np.zeros((len(names), 4, 4, 3), np.uint8), names=names, fields=fields)
        }

    runs.write({0: batch([*"abc"], [30, 12.5, np.nan]), 1: batch([*"de"], [9, 19])})
    tab = runs.open(tag="out").choose("Sort by", "psnr")
    captions = tab.frame.locator(".caption")
    expect(captions).to_have_text([*"dbeac"])
    expect(tab.frame.locator(".tile").first.locator(".score")).to_have_text(
        ["psnr9.0", "sourcecam 0"]
    )
    tab.click("button", "Descending")
    expect(captions).to_have_text([*"aebdc"])

    tab.fill("Value to compare with", 20).click("button", "Apply")
    tab.fill("Value to compare with", "cam 1").choose("Filter by field", "source")
    tab.choose("Comparison", "==").click("button", "Apply")
    expect(captions).to_have_text([*"eb"])
    assert tab.evaluate_python()["name"].tolist() == [*"eb"]
    tab.run_command(tmp_path)
    assert sorted(path.stem for path in tmp_path.rglob("*.png")) == [*"be"]

    tab.click("button", "e, step 1").press("ArrowDown")
    expect(tab.labelled("Fields")).to_have_text("psnr 12.5source cam 1")


def test_an_item_has_its_own_size_and_masks_and_boxes_with_a_legend(runs):
    mask = np.zeros((2, 300, 400), np.uint8)
    mask[1, :100, :100] = 2
    boxes = {
        "boxes": np.tile([[150, 50, 250, 150], [0, 0, 0, 0]], (2, 1, 1)),
        "labels": [[1, -1]] * 2,
    }
    image = ss.Image(
        np.zeros((2, 300, 400, 3), np.uint8),
        sizes=np.array([[300, 400], [200, 300]]),
        masks={"truth": mask},
        boxes={"found": {name: np.array(values) for name, values in boxes.items()}},
        classes=["sky", "cat", "dog"],
    )
    runs.write({0: {"out": image}})
    tab = runs.open(tag="out", open="out", item=1)
    picture = tab.frame.locator(".lightbox img").first
    expect(picture).to_have_js_property("naturalWidth", 300)
    legend = tab.labelled("Overlays").get_by_role("button")
    expect(legend).to_have_text(["mask truth", "boxes found", "sky", "cat", "dog"])
    assert tab.canvas_text(".boxes") == ["cat"]

    def painted(y, x):
        pixels = tab.pixels(".lightbox img >> nth=0")
        return pixels[y * len(pixels) // 200, x * len(pixels) // 200].any()

    assert (painted(50, 50), painted(100, 150), painted(180, 50)) == (True, True, False)
    box = picture.bounding_box()
    tab.page.mouse.move(box["x"] + 5, box["y"] + 5)
    expect(tab.labelled("Pixel")).to_contain_text("truth: dog")
    tab.click("button", "dog").click("button", "boxes found")
    assert (painted(50, 50), painted(100, 150)) == (False, False)

    assert np.load(io.BytesIO(tab.download("array")[1])).shape == (200, 300, 3)
    assert tab.click("button", "Show as array").statistics()["values"] == "180,000"
    assert tab.evaluate_python().shape == (3, 200, 300)  # The channels are drawn as panels.


def test_masks_and_boxes_lie_over_the_gallery_with_one_legend_for_all_items(runs):
    truth, guess = np.zeros((2, 2, 600, 600), np.uint8)
    truth[0, :300, :300], truth[1, :150, 300:], guess[:, :, :100] = 1, 2, 1
    image = ss.Image(
        np.zeros((2, 600, 600, 3), np.uint8),
        sizes=np.array([[600, 600], [300, 600]]),
        masks={"a": truth, "b": guess},
        boxes={"found": np.tile([60.0, 60, 240, 240], (2, 1, 1))},
        classes=["sky", "cat", "dog"],
    )
    runs.write({0: {"out": image, "plain": ss.Image(np.zeros((8, 8, 3), np.uint8))}})
    tab = runs.open(tag="out", size=300)
    legend = tab.labelled("Overlays of all items").get_by_role("button")
    canvases = tab.frame.locator(".tile canvas")

    def colours(item, *points):
        """At places of the tile's square, in percent."""
        expect(canvases).to_have_count(2)
        pixels = tab.pixels(f".tile img >> nth={item}")
        height, width, _ = pixels.shape
        return [pixels[y * height // 100, x * width // 100].tolist() for y, x in points]

    black = [0, 0, 0]
    cat, background, edge = colours(0, (25, 25), (75, 10), (40, 25))
    expect(legend).to_have_text(["mask a", "mask b", "boxes found", "sky", "cat", "dog"])
    assert (cat != black, background, min(edge) > max(cat)) == (True, black, True)
    # The second item is half as high, and so starts a quarter of the way down.
    dog, below = colours(1, (35, 75), (65, 75))
    assert (dog not in (black, cat), below) == (True, black)

    tab.click("button", "dog").click("button", "mask b")
    assert (colours(1, (35, 75)), colours(0, (75, 10))) == ([black], [cat])
    tab.frame.locator(".tile").nth(1).click()
    expect(tab.labelled("Overlays").get_by_role("button", name="dog")).to_have_attribute(
        "aria-pressed", "false"
    )

    tab.page.route("**/api/mask?*", lambda route: route.abort())
    tab = runs.open(tag="out")
    expect(tab.frame.locator(".tile .chip")).to_have_text(["overlays unreadable"] * 2)

    tab = runs.open(tag="plain")
    expect(tab.frame.locator(".tile img")).to_have_count(1)
    expect(tab.labelled("Overlays of all items")).to_be_hidden()


def test_a_table_sorts_and_pages_and_keeps_markup_as_text(runs):
    columns = {"id": np.arange(250) + 2**60, "text": [f"<b>{n:03}" for n in range(250)]}
    runs.write({0: {"rows": ss.Table(columns)}})
    tab = runs.open(tag="rows")
    first = tab.frame.locator("tbody tr").first.locator("td")
    expect(first).to_have_text(["0", str(2**60), "<b>000"])
    tab.click("button", "text").click("button", "text").click("button", "Later items")
    expect(first).to_have_text(["0", str(2**60 + 149), "<b>149"])
    expect(tab.labelled("Rows")).to_have_text("101 to 200 of 250")
    assert tab.evaluate_python()["id"].iloc[100] == 2**60 + 149


def test_a_video_pauses_steps_and_scrubs(runs):
    frames = np.arange(10, 60, 10, dtype=np.uint8).reshape(5, 1, 1, 1) * np.ones(
        (200, 200, 3), np.uint8
    )
    runs.write({0: {"clip": ss.Video(frames, 20)}})
    tab = runs.open(tag="clip", open="clip").click("button", "Pause the clip")
    tab.labelled("Frame").fill("1")
    tab.settle().click("button", "Next frame").press(".", ",")
    assert (tab.pixels(".lightbox img")[5:-5, 5:-5] == 30).all()
    assert np.array_equal(Image.open(io.BytesIO(tab.download("frame")[1])), frames[2])
    tab.follow(tab.copy("link")).frame.locator(".lightbox .viewport").hover()
    expect(tab.labelled("Pixel")).to_contain_text("(30, 30, 30)")
    tab.press("k")
    expect(tab.labelled("Frame shown")).not_to_contain_text("frame 2")


@pytest.mark.parametrize("name", ["greys.mp4", "greys.webm"])
def test_a_video_file_plays_and_steps_through_frames_of_unequal_length(runs, name):
    """Six frames of the greys 20, 60 to 220, which start at 0, 40, 80, 90, 400 and 440 ms."""
    runs.write({0: {"film": ss.File((Path(__file__).parent / "films" / name).read_bytes(), name)}})
    tab = runs.open(tag="film")
    video, time = tab.frame.locator("video"), tab.labelled("Time shown")
    expect(video).to_have_js_property("videoWidth", 64)

    def step_to(frame, button):
        before = time.inner_text()
        tab.click("button", button)
        expect(time).not_to_have_text(before)
        tab.frame.wait_for_function(HAS_GREY, arg=20 + 40 * frame)

    for frame in (1, 2, 3, 4, 5):
        step_to(frame, "Next frame")
    tab.click("button", "Next frame")  # The last frame stays.
    for frame in (4, 3, 2, 1, 0):
        step_to(frame, "Previous frame")
    video.evaluate("video => { video.muted = true; return video.play() }")
    expect(video).to_have_js_property("ended", True)
    expect(time).to_have_text("0.480 s")
    step_to(4, "Previous frame")


def test_an_outside_kind_brings_its_own_view_and_the_point_cloud_turns(runs, monkeypatch):
    monkeypatch.syspath_prepend(POINT_CLOUD)
    cloud = importlib.import_module("summarystore_point_cloud").PointCloud
    points = np.float32([[1, 0, 0], [-1, 0, 0], [np.nan, 0, 0]])
    runs.write({0: {"cloud": cloud(points, np.uint8([[255, 0, 0], [0, 0, 255], [0, 0, 0]]))}})
    tab = runs.open(tag="cloud")
    expect(tab.frame.locator(".stage")).to_contain_text("2 points, and 1 with NaN or Inf")

    def red_is_right_of_blue():
        pixels = tab.pixels(".stage canvas")
        return where(pixels, (255, 0, 0))[0, 1] > where(pixels, (0, 0, 255))[0, 1]

    assert red_is_right_of_blue()
    tab.page.mouse.move(600, 400)
    tab.page.mouse.down()
    tab.page.mouse.move(914, 400, steps=2)
    tab.page.mouse.up()
    assert not red_is_right_of_blue()
    assert np.array_equal(tab.evaluate_python()[:, :3], points, equal_nan=True)

    tab.page.route(
        "**/api/view?*",
        lambda route: route.fulfill(body="export nonsense", content_type="text/javascript"),
    )
    tab.open(runs.server, alone=True, run="run", tag="cloud")
    expect(tab.frame.locator(".middle > .failure")).to_contain_text("own view did not load")
    assert tab.click("button", "Show as array").statistics()["values"] == "18"
