import numpy as np
import pytest
from playwright.sync_api import expect

import summarystore as ss
from support.browser import NAN, where
from support.tensorboard import tensorboard

pytestmark = pytest.mark.slow


def test_the_grid_lists_tags_in_execution_order_with_type_shape_and_magnitude(tab, server):
    tab.open(server, alone=True, run="diverged", step=702)
    rows = tab.frame.get_by_role("row").all()[:4]
    assert [row.locator("> [role]").all_inner_texts() for row in rows] == [
        ["m/first", "float64[3]", "2"],
        ["z/hidden", "float64[64, 200]", "1"],
        ["a/last", "float64[3]", "1"],
        ["loss", "float64", "1"],
    ]
    tab.press("ArrowRight")
    assert [row.get_by_role("cell").last.inner_text() for row in rows] == ["2", "NaN", "Inf", "1"]


def test_one_bad_step_shows_in_a_column_of_many_and_a_click_goes_to_it(tab, server):
    tab.open(server, alone=True, run="diverged", filter="^loss")
    y, x = where(tab.pixels(".health-row canvas"), NAN)[0]
    tab.frame.locator(".health-row canvas").click(position={"x": int(x) + 1, "y": int(y)})
    expect(tab.labelled("Value")).to_have_text("NaN")
    expect(tab.labelled("Go to step")).to_have_value("851")


def test_zooming_the_grid_narrows_it_to_the_steps_around_the_current_one(tab, server):
    tab.open(server, alone=True, run="diverged", step=703).press(*"+" * 7)
    assert tab.frame.locator(".ruler span").all_inner_texts()[0] == "699"
    tab.press("0")
    assert tab.frame.locator(".ruler span").all_inner_texts()[0] == "0"


def test_the_filter_narrows_both_the_tree_and_the_grid(tab, server):
    tab.open(server, alone=True, run="a").press("/").page.keyboard.type("photos.(in|none)")
    expect(tab.labelled("Tags").get_by_role("treeitem")).to_have_text(["photos/in"])
    expect(tab.frame.get_by_role("rowheader")).to_have_text(["photos/in"])


def test_the_step_control_moves_by_key_and_field_and_plays_to_the_end(tab, server):
    tab.open(server, alone=True, run="a", tag="notes")
    text = tab.frame.locator("pre")
    for key, step in [("Home", 0), ("ArrowRight", 10), ("End", 30), ("ArrowLeft", 20)]:
        tab.press(key)
        expect(text).to_have_text(f"note {step}")
    tab.labelled("Go to step").fill("7")
    tab.press("Enter")
    expect(text).to_have_text("note 0")
    tab.click("button", "Play")
    expect(text).to_have_text("note 30")
    expect(tab.labelled("Play")).to_be_visible()


def test_steps_that_javascript_would_round_stay_apart(tab, server):
    tab.open(server, alone=True, run="b", tag="far", cell=0)
    expect(tab.labelled("Go to step")).to_have_value(str(2**62 + 2))
    tab.press("ArrowLeft")
    expect(tab.labelled("Go to step")).to_have_value(str(2**62 + 1))
    expect(tab.labelled("Marked cell")).to_have_text("[0] = 1")


def test_every_write_of_a_repeated_step_is_marked_and_can_be_opened(tab, server, log):
    tab.open(server, alone=True, run="b", filter="twice")
    tab.frame.locator(".health-row canvas").hover(position={"x": 3, "y": 15})
    expect(tab.frame.get_by_role("tooltip")).to_contain_text("written more than once")

    tab.open(server, alone=True, run="b", tag="weights twice", cell="0,0")
    expect(tab.labelled("Marked cell")).to_have_text(f"[0, 0] = {log.weights[1, 0, 0]!s}")
    tab.click("button", "Earlier write")
    expect(tab.frame.locator(".facts")).to_contain_text("write 1 of 2")
    expect(tab.labelled("Marked cell")).to_have_text(f"[0, 0] = {log.weights[0, 0, 0]!s}")
    assert np.array_equal(eval(tab.copy("Python"), {"ss": ss}), log.weights[0])


def test_the_empty_tab_says_how_to_write_and_then_follows_the_run_live(tab, tmp_path):
    with tensorboard(tmp_path / "not yet") as server:
        tab.open(server, alone=True)
        expect(tab.frame.get_by_role("heading")).to_have_text("No summaries yet")
        exec(tab.frame.locator("pre").inner_text(), {})
        expect(tab.frame.get_by_role("rowheader")).to_have_count(2)
        expect(tab.frame.get_by_role("alert")).to_have_count(0)

        with ss.Writer(tmp_path / "not yet" / "first") as writer:

            def write(step):
                pixels = np.zeros((1, 4, 4, 3), np.uint8)
                writer.write(step, {"out": ss.Image(pixels, names=[f"photo {step}"])})
                writer.flush()

            write(10)
            tab.click("treeitem", "out")
            write(11)
            expect(tab.frame.locator(".caption")).to_have_text(["photo 10", "photo 11"])
            expect(tab.labelled("Go to step")).to_have_value("11")

            tab.click("button", "Follow live")
            write(12)
            expect(tab.frame.locator(".position")).to_have_text("2 of 3")
            expect(tab.labelled("Go to step")).to_have_value("11")


def test_damage_is_shown_and_the_rest_stays_readable(runs):
    runs.write({step: {"x": np.full(4096, 0x40 + step, np.uint8)} for step in range(3)})
    (events,) = (runs.path / "run").iterdir()
    events.write_bytes(events.read_bytes().replace(b"A" * 4096, b"A" * 4095 + b"!"))
    (runs.path / "junk").mkdir()
    (runs.path / "junk" / "events.out.tfevents.1").write_bytes(np.random.default_rng(0).bytes(5000))

    tab = runs.open()
    expect(tab.frame.locator(".losses")).to_contain_text("x · step 1")
    tab.change(run="run", tag="x", cell=5)
    expect(tab.labelled("Marked cell")).to_have_text("[5] = 66")
    assert runs.server.json("data/plugins_listing")["summarystore"]["enabled"]


def test_the_first_screen_needs_no_other_view_and_one_that_fails_to_load_says_so(tab, server):
    tab.page.route("**/static/tensor/view.js", lambda route: route.abort())
    tab.open(server, alone=True, run="a")
    expect(tab.frame.get_by_role("row").first).to_be_visible()

    tab.change(run="a", tag="weights")
    expect(tab.frame.locator(".middle > .failure")).to_contain_text("Reload the page")

    tab.page.unroute("**/static/tensor/view.js")
    tab.open(server, alone=True, run="a", tag="weights")
    expect(tab.frame.locator(".heatmap")).to_be_visible()
