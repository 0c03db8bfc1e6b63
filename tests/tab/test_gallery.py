import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import summarystore as ss

pytestmark = pytest.mark.slow


def shown_picture(tab, shape):
    """The lightbox's picture as it is on screen, checked to be made of equal flat squares."""
    box = tab.frame.locator(".lightbox img").first.bounding_box()
    pixels = np.asarray(Image.open(io.BytesIO(tab.page.screenshot(clip=box))).convert("RGB"))
    side = len(pixels) // shape[0]
    assert pixels.shape[:2] == (shape[0] * side, shape[1] * side)
    return pixels, side


def test_the_step_control_scrolls_the_gallery_or_picks_what_it_lists(tab, server):
    tab.open(server, alone=True, run="a", tag="photos/out", step=0).press("ArrowRight")
    expect(tab.labelled("album/cat 0.png, step 10")).to_be_in_viewport()
    tab.choose("Show", "this step")
    expect(tab.frame.locator(".gallery output")).to_have_text("300 items")


def test_search_finds_names_in_any_case_across_steps_and_tags(tab, server):
    tab.open(server, alone=True, run="a").click("button", "Gallery")
    expect(tab.frame.locator(".gallery output")).to_have_text("1,502 items")
    tab.fill("Search", "ALBUM 2/猫 (")
    expect(tab.frame.locator(".tile")).to_have_count(5)
    tab.fill("Search", "no such name")
    expect(tab.frame.locator(".tile")).to_have_count(0)


def test_the_lightbox_is_pixel_exact_and_follows_a_name_across_steps(tab, server, log):
    tab.open(server, alone=True, run="a", tag="photos/out", step=0)
    tab.click("button", "album/cat 5.png, step 0")
    for photos in log.photos[:3]:
        pixels, side = shown_picture(tab, (8, 12))
        assert np.array_equal(pixels[1::side, 1::side], photos[5])
        assert np.array_equal(pixels[side - 2 :: side, side - 2 :: side], photos[5])
        tab.press("ArrowRight")
    assert tab.canvas_text(".lightbox canvas") == [str(n) for n in log.photos[3, 5].ravel()]

    tab.press("ArrowDown")
    expect(tab.frame.get_by_role("heading", level=1)).to_have_text("album/cat 6.png")
    tab.settle().press("Escape")
    expect(tab.labelled("album/cat 6.png, step 30")).to_be_focused()
    tab.press("ArrowRight")
    expect(tab.labelled("album/cat 7.png, step 30")).to_be_focused()


def test_a_float_image_has_a_thumbnail_and_gives_its_stored_values(tab, server, log):
    tab.open(server, alone=True, run="a", tag="depth")
    expect(tab.frame.locator(".tile img")).to_have_js_property("naturalWidth", 128)
    tab.click("button", "#0, step 30")
    box = tab.frame.locator(".lightbox img").bounding_box()
    scale = box["width"] / 500
    tab.page.mouse.move(box["x"] + 123.5 * scale, box["y"] + 45.5 * scale)
    expect(tab.labelled("Pixel")).to_have_text(f"[45, 123] = {log.depth[45, 123]!s}")


def test_the_slider_shows_one_tag_on_its_left_and_another_on_its_right(tab, server, log):
    tab.open(server, alone=True, run="a", tag="photos/out", open="photos/out", name=log.names[9])
    tab.choose("Compare with", "another tag")
    expect(tab.frame.locator(".sides span")).to_have_text(
        ["photos/in · step 30", "photos/out · step 30"]
    )
    pixels, side = shown_picture(tab, (8, 12))
    squares = pixels[side - 2 :: side, side - 2 :: side]
    assert np.array_equal(squares[:, :5], log.grey[9].repeat(3, -1)[:, :5])
    assert np.array_equal(squares[:, 7:], log.photos[3, 9][:, 7:])

    tab.choose("Compare with", "first step").labelled("Before and after").press("End")
    pixels, side = shown_picture(tab, (8, 12))
    assert np.array_equal(pixels[side - 2 :: side, side - 2 :: side], log.photos[0, 9])


def test_an_item_downloads_under_its_name_and_its_python_line_reads_it(tab, server, log):
    tab.open(server, alone=True, run="a", tag="photos/out", open="photos/out", name=log.names[-1])
    name, data = tab.download("image")
    assert name == "a_photos_out_00000030_album 2_猫 (1).png"
    assert np.array_equal(Image.open(io.BytesIO(data)), log.photos[3, -1])
    assert np.array_equal(eval(tab.copy("Python"), {"ss": ss}), log.photos[3, -1])
