import io
import shlex
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

import summarystore as ss
from support.browser import INF, MINUS_INF, NAN, where

pytestmark = pytest.mark.slow


def hover(tab, x, y):
    tab.frame.locator(".heatmap").hover(position={"x": float(x), "y": float(y)})
    return tab.frame.get_by_role("tooltip")


def numbers(tab):
    """The numbers in the heatmap's cells, in reading order, without those of its rulers."""
    return [text for text in tab.canvas_text(".heatmap canvas") if "." in text]


def test_a_small_tensor_shows_its_numbers_at_each_step(tab, server, log):
    tab.open(server, alone=True, run="a").click("treeitem", "weights")
    assert np.allclose(np.float64(numbers(tab)), log.weights[3].ravel(), rtol=1e-3)
    tab.press("ArrowLeft")
    assert np.allclose(np.float64(numbers(tab)), log.weights[2].ravel(), rtol=1e-3)
    tab.choose("Rows", "axis 1 (9)")
    assert np.allclose(np.float64(numbers(tab)), log.weights[2].T.ravel(), rtol=1e-3)


def test_colours_diverge_about_zero(tab, server, log):
    tab.open(server, alone=True, run="a", tag="weights")
    pixels = tab.pixels(".heatmap").astype(int)
    places = tab.canvas_places(".heatmap canvas")[-log.weights[3].size :]
    warmth = np.array([pixels[y - 20, x, 0] - pixels[y - 20, x, 2] for x, y in places])
    values = log.weights[3].ravel()
    assert np.array_equal(np.sign(warmth)[abs(values) > 0.1], np.sign(values)[abs(values) > 0.1])


def test_named_axes_can_be_chosen_slid_and_laid_out_as_panels(tab, server, log):
    tab.open(server, alone=True, run="a", tag="volume")
    expect(tab.frame.locator(".facts")).to_contain_text("bfloat16[batch=3, head=4, query=5, key=7]")
    labels = [text for text in tab.canvas_text(".heatmap canvas") if text.startswith("head")]
    assert labels == ["head 0", "head 1", "head 2", "head 3"]

    tab.choose("Columns", "batch (3)").fill("Index on key", 6)
    expected = log.volume[..., 6].transpose(1, 2, 0).astype(np.float64)
    assert np.allclose(np.float64(numbers(tab)), expected.ravel(), rtol=2e-2)

    tab.choose("Panels", "none")
    tab.labelled("head").focus()
    tab.press("End")
    assert np.allclose(np.float64(numbers(tab)), expected[3].ravel(), rtol=2e-2)


def test_a_single_nan_or_inf_among_millions_shows_when_zoomed_out(tab, server):
    tab.open(server, alone=True, run="diverged", tag="large")
    pixels = tab.pixels(".heatmap")
    for colour in (NAN, INF, MINUS_INF):
        assert len(where(pixels, colour)) >= 5
    y, x = where(pixels, NAN).mean(axis=0) + 0.5
    expect(hover(tab, x, y)).to_contain_text("[1234, 567] = NaN")
    # One value of 1e9 has not washed the rest out.
    expect(tab.frame.locator(".legend .key").first).to_contain_text("≥ 3.")


def test_zooming_in_on_a_large_tensor_ends_at_its_numbers(tab, server, log):
    tab.open(server, alone=True, run="diverged", tag="large")
    assert numbers(tab) == []
    tab.press(*"+" * 9)
    tab.page.mouse.move(700, 450)
    tab.page.mouse.down()
    tab.page.mouse.move(500, 300, steps=3)
    tab.page.mouse.up()
    tab.settle()
    drawn = zip(
        tab.canvas_places(".heatmap canvas"), tab.canvas_text(".heatmap canvas"), strict=True
    )
    (x, y), shown = min(drawn, key=lambda each: np.hypot(each[0][0] - 400, each[0][1] - 300))
    tab.frame.locator(".heatmap").click(position={"x": x, "y": y})
    expect(tab.labelled("Marked cell")).to_be_visible()
    index, exact = tab.labelled("Marked cell").inner_text().split(" = ")
    assert np.float32(exact) == np.float32(shown) == log.large[tuple(eval(index))]


def test_the_keyboard_alone_reaches_a_tag_and_walks_its_cells(tab, server, log):
    tab.open(server, alone=True, run="a").press("/", "Tab", "End", "Enter")
    expect(tab.frame.get_by_role("heading", level=1)).to_have_text("weights")
    tab.press("Shift+ArrowDown", "Shift+ArrowDown", "Shift+ArrowRight", "Shift+ArrowRight")
    expect(tab.labelled("Marked cell")).to_have_text(f"[1, 2] = {log.weights[3, 1, 2]!s}")


def test_the_statistics_are_those_of_the_slice_and_the_history_leads_to_a_step(tab, server, log):
    tab.open(server, alone=True, run="a", tag="weights")
    words = tab.labelled("Statistics").inner_text().split()
    shown = dict(zip(words[::2], map(float, words[1::2]), strict=True))
    array = log.weights[3]
    expected = {name: getattr(array, name)() for name in ("min", "max", "mean", "std")}
    assert shown == pytest.approx({"values": 54, "NaN": 0, "Inf": 0, **expected}, rel=1e-3)
    tab.labelled("Statistics over steps").click(position={"x": 46, "y": 40})
    expect(tab.labelled("Go to step")).to_have_value("0")


def test_another_step_or_run_can_be_subtracted(tab, server, log):
    tab.open(server, alone=True, run="a", tag="weights").choose("Subtract", "previous step")
    assert np.allclose(np.float64(numbers(tab)), np.diff(log.weights, axis=0)[2].ravel(), rtol=1e-3)
    tab.choose("Subtract", "another run")
    difference = log.weights[3] - log.other_weights
    assert np.allclose(np.float64(numbers(tab)), difference.ravel(), rtol=1e-3)
    assert np.array_equal(eval(tab.copy("Python"), {"ss": ss}), difference)

    tab.choose("Subtract", "another tag")
    expect(tab.frame.locator(".tensor .failure")).to_contain_text("needs equal shapes")
    tab.choose("Subtract", "nothing")
    expect(tab.frame.locator(".tensor .failure")).to_be_hidden()


def test_the_difference_of_large_integers_is_exact(tab, server):
    tab.open(server, alone=True, run="a", tag="ids", vs_step="previous", cell="1,1")
    expect(tab.labelled("Marked cell")).to_have_text("[1, 1] = 3")
    expect(tab.labelled("Statistics")).to_contain_text("min3max3")


def test_complex_empty_and_unknown_kinds_open_as_arrays(tab, server):
    tab.open(server, alone=True, run="a", tag="phase", cell=2)
    expect(tab.labelled("Marked cell")).to_have_text("[2] = 3+4j")
    expect(tab.labelled("Statistics")).to_contain_text("min1max5")
    expect(tab.choose("Draw", "real part").labelled("Statistics")).to_contain_text("min-2max3")
    assert numbers(tab.click("treeitem", "spectrum")) == ["1.5", "2.5"]
    tab.click("treeitem", "empty")
    expect(tab.frame.locator(".tensor .failure")).to_contain_text("its shape is [0, 3]")


def test_the_download_and_the_python_line_give_the_slice_on_screen(tab, server, log):
    tab.open(server, alone=True, run="a", tag="volume", at="2,0,0,0")
    name, data = tab.download("slice")
    assert name == "a_volume_00000030_[2,-,-,-].npy"
    assert np.array_equal(np.load(io.BytesIO(data)), log.volume[2].astype(np.float32))
    assert np.load(io.BytesIO(tab.download("array")[1])).shape == log.volume.shape
    assert eval(tab.copy("Python"), {"ss": ss, "np": np}).tobytes() == log.volume[2].tobytes()


def test_the_copied_command_extracts_just_what_is_on_screen(tab, server, tmp_path):
    tab.open(server, alone=True, run="markup", tag="it's [a*]")
    command = shlex.split(tab.copy("command"))
    subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, check=True)
    files = [path.name for path in tmp_path.rglob("*.*") if not path.name.startswith(".")]
    assert sorted(files) == ["00000000.npy", "manifest.jsonl"]


def test_masked_scores_keep_their_colours_and_find_reaches_a_nan_in_another_slice(runs):
    scores = np.random.default_rng(0).standard_normal((70, 8, 8), np.float32)
    hidden = ~np.tri(8, dtype=bool)
    infinite = np.where(hidden, -np.inf, scores)
    infinite[40, 5, 1] = infinite[69, 2, 0] = np.nan
    runs.write({0: {"infinite": infinite, "large": np.where(hidden, -1e9, scores)}})
    tab = runs.open(tag="infinite")
    expect(tab.frame.locator(".legend")).to_contain_text("2 NaN outside this slice")
    for cell in "[40, 5, 1] = NaN", "[69, 2, 0] = NaN", "[40, 5, 1] = NaN":
        expect(tab.press("n").labelled("Marked cell")).to_have_text(cell)
    for cell in "[40, 5, 6] = -Inf", "[40, 5, 7] = -Inf":
        expect(tab.click("button", "Find Inf").labelled("Marked cell")).to_have_text(cell)

    tab.change(run="run", tag="large")
    assert 1 < float(tab.labelled("Highest colour").input_value()) < 4
    tab.fill("Lowest colour", -0.5).fill("Highest colour", 0.25).press("ArrowLeft")
    expect(tab.labelled("Colours from ≤ -0.5 to ≥ 0.25")).to_be_visible()


def test_the_run_that_is_subtracted_at_first_is_the_most_similar(runs):
    for run, rate, seed, step in ("a", 1, 1, 0), ("b", 2, 2, 1), ("c", 2, 3, 0), ("d", 2, 2, 0):
        config = ss.HParams({"rate": rate, "seed": seed})
        runs.write({step: {"config": config, "x": np.full(2, seed)}}, run)
    tab = runs.open("d", tag="x").choose("Subtract", "another run")
    expect(tab.labelled("Other run")).to_have_value("c")
    assert tab.statistics()["max"] == "-1"
