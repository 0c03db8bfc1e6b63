import numpy as np
import pytest
from playwright.sync_api import expect

import summarystore as ss
from support.browser import INF, NAN, where

pytestmark = pytest.mark.slow


def write_diverging_scan(runs):
    """Six layers, of which layer 3 grows from step 40 on, and has a NaN at step 50."""
    with runs.writer() as writer:
        for step in range(51):
            for layer in range(6):
                x = np.full(8, layer + 1, np.float32)
                if layer == 3 and step >= 40:
                    x *= 10.0 ** (step - 39) if step < 50 else np.nan
                writer.write(step, {"act": x}, at=layer, stats_every=1, every=20)
            mask = np.array([0, -np.inf])
            writer.write(step, {"mask": mask}, stats_every=1, every=None, on_nonfinite="nan")


def test_the_banner_names_the_layer_and_the_growth_and_ignores_a_masks_infinities(runs):
    write_diverging_scan(runs)
    tab = runs.open()
    banner = tab.frame.get_by_role("alert")
    expect(banner).to_contain_text("step 50act at layer 3 held 8 NaN")
    expect(banner).to_contain_text("growth began at step 40 in act at layer 3")
    expect(tab.frame.get_by_role("rowheader")).to_have_text(["act", "mask"])
    assert len(where(tab.pixels(".health-row:has-text('act') canvas"), NAN))
    assert not len(where(tab.pixels(".health-row:has-text('mask') canvas"), INF))

    banner.get_by_role("button").first.click()
    expect(tab.labelled("Statistics")).to_have_text("8 NaN")
    expect(tab.labelled("Layer")).to_have_value("3")
    expect(banner).to_contain_text("act at layer 3, at step 50")
    expect(banner).to_contain_text("began to grow in act at layer 3, at step 40")


def test_a_scanned_tag_is_a_map_whose_layer_is_a_slider_and_part_of_the_link(runs):
    write_diverging_scan(runs)
    tab = runs.open(tag="act")
    pixels = tab.pixels(".layer-map canvas")
    y, x = where(pixels, NAN).mean(axis=0) / pixels.shape[:2]
    assert (int(y * 6), int(x * 51)) == (3, 50)
    expect(tab.frame.locator("path.line")).to_have_count(6)

    cell = {"x": pixels.shape[1] * 20.5 / 51, "y": pixels.shape[0] * 1.5 / 6}
    tab.choose("Measure", "root mean square").labelled("Layers by step").click(position=cell)
    expect(tab.frame.get_by_role("tooltip")).to_have_text("layer 1, step 20root mean square 2")
    tab.settle().labelled("Layer").fill("4")
    expect(tab.labelled("Statistics")).to_have_text("min 5 · max 5 · mean 5")
    assert len(tab.evaluate_python()["step"]) == 6 * 51

    tab.follow(tab.copy("link")).click("button", "Show as array")
    assert tab.statistics()["max"] == "5"
    assert tab.press("ArrowUp", "ArrowUp").evaluate_python().tolist() == [3] * 8
    assert tab.download("array")[0] == "run_act_00000020@2.npy"
    assert tab.choose("Subtract", "previous step").statistics()["max"] == "0"


def write_sweep(runs):
    for n in range(14):
        settings = ss.HParams({"lr": 10.0 ** -(n % 4), "seed": n, "optimiser": "adam"})
        losses = [(step, {"loss": abs(n - 11) + [9, 1, 2][step] / 10}) for step in range(3)]
        runs.write([(0, {"hparams": settings}), *losses], f"{'ab'[n // 7]}/{n}")


def test_runs_have_folders_and_a_filter_and_all_show_their_settings(runs):
    write_sweep(runs)
    tab = runs.open("b/13", tag="hparams")
    expect(tab.frame.get_by_role("columnheader")).to_have_count(14)
    expect(tab.frame.locator(".runs button")).to_have_text(["a", "b", *map(str, range(7, 14))])
    expect(tab.frame.locator(".runs [aria-selected=true]")).to_be_in_viewport()
    tab.fill("Filter runs", "a/[12]")
    expect(tab.frame.locator(".runs button")).to_have_text(["a", "1", "2", "b/13"])


def test_the_table_of_runs_sorts_by_result_and_setting_and_draws_the_ticked(runs, tmp_path):
    write_sweep(runs)
    tab = runs.open("a/0").click("button", "Compare runs").click("button", "loss")
    rows = tab.frame.locator("tbody tr")
    assert rows.first.inner_text().split() == ["b/11", "too", "short", "0.2", "0.001", "11"]
    expect(tab.frame.locator(".shared")).to_contain_text('optimiser = "adam"')
    tab.choose("Which value of loss", "min")
    assert rows.first.inner_text().split()[:4] == ["b/11", "too", "short", "0.1"]
    assert "b/11" in tab.run_command(tmp_path)
    tab.click("button", "seed").click("button", "seed")
    assert [row.split()[-1] for row in rows.all_inner_texts()] == list(map(str, range(13, -1, -1)))

    tab.click("checkbox", "All runs").click("checkbox", "Draw b/11").click("checkbox", "Draw a/0")
    expect(tab.frame.locator(".lines .key")).to_have_text(["b/11", "a/0"])
    assert set(tab.evaluate_python()["run"]) == {"b/11", "a/0"}
    tab.click("button", "Log scale").choose("By", "time since the start")
    levels = {float(level.text_content()): level for level in tab.frame.locator(".level").all()}
    tenth, one, ten = (float(levels[value].get_attribute("y")) for value in (0.1, 1, 10))
    assert tenth - one == pytest.approx(one - ten)
    expect(tab.frame.locator(".tick").first).to_have_text("0 s")


def test_two_ticked_runs_lead_to_the_cell_where_they_first_differ(runs):
    for run in "ab":
        with runs.writer(run) as writer:
            for step, layer in np.ndindex(4, 3):
                x = np.ones((4, 5))
                x[2, 3] += 0.5 * (run == "a" and (step, layer) >= (2, 1))
                writer.write(step, {"act": x}, at=layer)
    tab = runs.open("a", view="runs").click("button", "First difference")
    tab.click("button", "Show A − B")
    expect(tab.labelled("Marked cell")).to_have_text("[2, 3] = 0.5")
    expect(tab.frame.locator(".facts")).to_contain_text("step 2layer 1")
