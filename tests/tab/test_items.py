"""Items of every kind can be searched and sorted, and keep their own names, layers and overlays."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import summarystore as ss

pytestmark = pytest.mark.slow


def test_a_table_shows_long_text_whole_and_searches_and_sorts_it_in_any_case(runs, tmp_path):
    long = "an apple " * 60
    runs.write({0: {"rows": ss.Table({"text": ["Cherry", long, "Banana", "PINEAPPLE"]})}})
    tab = runs.open(tag="rows").click("button", "text")
    assert [row[1] for row in tab.rows()] == [long, "Banana", "Cherry", "PINEAPPLE"]
    assert tab.frame.locator("td").nth(1).evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    assert [row[1] for row in tab.fill("Search", "Apple").rows()] == [long, "PINEAPPLE"]
    assert tab.evaluate_python()["text"].tolist() == [long, "PINEAPPLE"]
    assert [line["count"] for line in tab.extracted(tmp_path)] == [2]


def test_sounds_and_small_tensors_are_items_with_names_and_layers(runs):
    items = {"names": ["owl", "wren", "crow"], "fields": {"score": np.array([3, 1, 2])}}
    with runs.writer() as writer:
        writer.write(0, {"sound": ss.Audio(np.zeros((3, 64, 1), np.int16), 8000, **items)}, at=4)
        for layer in range(2):
            logits = np.arange(6).reshape(3, 2) + 10 * layer
            writer.write(0, {"logits": ss.Tensor(logits, **items)}, at=layer)
    tab = runs.open(tag="sound").choose("Sort by", "score")
    expect(tab.frame.locator(".card .name")).to_have_text(["wren", "crow", "owl"])
    expect(tab.frame.locator(".card").first).to_contain_text("step 0, layer 4")
    expect(tab.fill("Search", "ow").frame.locator(".card .name")).to_have_text(["crow", "owl"])

    tab.change(run="run", tag="logits").click("button", "Show as items").fill("Search", "wren")
    assert tab.rows() == [["0", "0", "wren", "1", "2, 3"], ["0", "1", "wren", "1", "12, 13"]]
    assert tab.evaluate_python()["at0"].tolist() == [0, 1]
    expect(tab.click("button", "2, 3").labelled("Marked cell")).to_have_text("[1, 0] = 2 (wren)")
    assert {"owl", "wren", "crow"} <= set(tab.canvas_text(".heatmap canvas"))
    runs.write({1: {"logits": ss.Tensor(logits, names=["a", "b", "c"])}})
    tab = runs.open(tag="logits", view="array", vs_step="previous")
    expect(tab.frame.locator(".legend")).to_contain_text("Items of different names are subtracted")


def test_an_item_without_a_name_stays_in_its_batch_from_step_to_step(runs):
    shades = [(step, 10 * step + batch) for step in (1, 2) for batch in range(3)]
    runs.write(
        [(step, {"out": ss.Image(np.full((1, 2, 2, 1), n, np.uint8))}) for step, n in shades]
    )
    tab = runs.open(tag="out")
    tab.frame.locator(".tile").nth(1).click()
    tab.settle().frame.locator(".lightbox .viewport").hover()
    expect(tab.labelled("Pixel")).to_contain_text("= 11")
    expect(tab.press("ArrowRight").labelled("Pixel")).to_contain_text("= 21")


@pytest.mark.filterwarnings("ignore:.*drawn clipped")
def test_clipping_is_noticed_in_any_picture_that_is_in_sight(runs):
    runs.write(
        {step: {"x": ss.Image(np.full((4, 4), value))} for step, value in enumerate([7.0, 0.5])}
    )
    notice = "Clipped: the values run from 0.5 to 7"
    tab = runs.open(tag="x")
    expect(tab.frame.locator(".gallery")).to_contain_text(notice)
    expect(tab.change(run="run", view="gallery").frame.locator(".gallery")).to_contain_text(notice)
    lightbox = tab.change(run="run", tag="x", open="x").frame.locator(".lightbox")
    expect(lightbox).not_to_contain_text("Clipped")
    tab.choose("Compare with", "previous step")
    expect(lightbox).to_contain_text(notice)


def test_each_side_of_a_comparison_has_its_own_masks_and_boxes(runs):
    def annotated(label):
        boxes = {"found": {"boxes": np.array([[10, 10, 90, 90]]), "labels": np.array([label])}}
        masks = {"truth": np.full((200, 200), label, np.uint8)}
        pixels = np.zeros((200, 200, 3), np.uint8)
        return ss.Image(pixels, masks=masks, boxes=boxes, classes=["sky", "cat", "dog"])

    runs.write({0: {"out": annotated(1)}, 1: {"out": annotated(2)}})
    tab = runs.open(tag="out", open="out", vs_step="previous")
    assert [tab.canvas_text(f".boxes >> nth={side}") for side in (0, 1)] == [["dog"], ["cat"]]
    pixels = tab.pixels(".lightbox img >> nth=0")
    left, right = pixels[-20, [20, -20]].tolist()
    assert left != right and min(max(left), max(right)) > 50
    tab.frame.locator(".lightbox .viewport").hover(position={"x": 500, "y": 400})
    expect(tab.labelled("Pixel")).to_have_text(re.compile(r"truth: cat\s+\|.*truth: dog"))


def test_a_clip_that_the_browser_cannot_play_says_so(runs):
    runs.write({0: {"film": ss.File(b"\0\0\0\x18ftypisom" + bytes(200), "broken.mp4")}})
    card = runs.open(tag="film").frame.locator(".card")
    expect(card).to_contain_text("This browser cannot play the file")
    expect(card.locator("video")).to_have_count(0)
