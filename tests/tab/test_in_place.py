"""Menus, focus, scrolling and typing survive new data, and keys go where they are expected."""

import numpy as np
import pytest
from playwright.sync_api import expect

import summarystore as ss

pytestmark = pytest.mark.slow


def test_new_data_leaves_the_table_of_runs_as_it_was_left(runs):
    for n in range(40):
        settings = {"shared": 1} | {f"a long setting {k}": n for k in range(12)}
        runs.write({0: {"loss": 1.0, "acc": 0.5, "config": ss.HParams(settings)}}, f"r{n}")
    with runs.writer("r0") as writer:
        writer.write(1, {"loss": 2.0})
        writer.flush()
        tab = runs.open("r0", view="runs")
        sheet, menu = tab.labelled("Table of runs"), tab.labelled("Which value of loss")
        expect(tab.labelled("All runs")).to_have_js_property("indeterminate", True)
        assert [row[3] for row in tab.rows()[:2]] == ["2.0", "1.0 at step 0"]
        tab.frame.locator(".shared summary").click()
        menu.click()
        scrolled = sheet.evaluate("sheet => sheet.scrollTop")
        writer.write(2, {"loss": 3.0})
        writer.flush()
        expect(tab.frame.locator("tbody tr").first).to_contain_text("3.0")
    expect(menu).to_be_focused()
    assert menu.evaluate("menu => !CSS.supports('selector(:open)') || menu.matches(':open')")
    expect(tab.frame.locator(".shared")).to_have_attribute("open", "")
    assert sheet.evaluate("sheet => sheet.scrollTop") == scrolled > 0

    tab.press("Escape").labelled("Column to add").press("ArrowDown")
    expect(tab.settle().frame.locator("thead select")).to_have_count(2)
    expect(tab.click("button", "Add").frame.locator("thead select")).to_have_count(3)

    sheet.press("ArrowRight")
    expect(sheet).not_to_have_js_property("scrollLeft", 0)
    tab.click("checkbox", "All runs").click("checkbox", "All runs")
    styles = tab.frame.locator("path.line").evaluate_all("all => all.map(x => x.style.stroke)")
    assert len(set(styles)) == 40

    tab.labelled("Filter runs").focus()
    expect(tab.press("Tab", "ArrowDown").labelled("r1")).to_be_focused()
    expect(tab.press("Tab").frame.get_by_role("button", name="Compare runs")).to_be_focused()


@pytest.mark.filterwarnings("ignore:.*drawn clipped")
def test_half_typed_text_survives_new_data_and_counts_only_when_it_is_applied(runs):
    def write(step):
        fields = {"good": np.array([True, False])}
        writer.write(step, {"out": ss.Image(np.full((2, 2, 2, 3), 5.0), fields=fields), "x": 1.0})
        writer.flush()

    with runs.writer() as writer:
        write(0)
        tab = runs.open(tag="out").fill("Value to compare with", "tr")
        tab.labelled("Black").select_text()
        tab.press("-", "1", "Tab", "2")
        write(1)
        expect(tab.labelled("Items").first).to_have_text("4 items")
        tab.settle().page.keyboard.type("0")
    expect(tab.labelled("White")).to_have_value("20")
    expect(tab.press("Enter").frame.locator(".gallery")).not_to_contain_text("Clipped")

    tab.choose("Comparison", "==").labelled("Value to compare with").press("End")
    tab.page.keyboard.type("ue\n")
    expect(tab.frame.locator(".score b")).to_have_text(["True", "True"])
    assert tab.evaluate_python()["item"].tolist() == [0, 0]
    assert not tab.click("treeitem", "x").frame.locator(".toast").is_visible()


def test_a_table_keeps_its_page_as_rows_come_and_turns_to_a_step_that_is_chosen(runs):
    def write(step):
        writer.write(step, {"rows": ss.Table({"id": np.arange(150) + 150 * step})})
        writer.flush()

    with runs.writer() as writer:
        write(0)
        tab = runs.open(tag="rows").click("button", "Later items")
        write(1)
        write(2)
        expect(tab.labelled("Rows")).to_have_text("101 to 200 of 450")
    expect(tab.click("button", "Follow live").labelled("Rows")).to_have_text("301 to 400 of 450")
    expect(tab.press("Home").labelled("Rows")).to_have_text("1 to 100 of 450")
