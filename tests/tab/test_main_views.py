"""One look at each of the main views. The other browser tests are in the slow tier."""

from playwright.sync_api import expect

from support.browser import NAN, where


def test_the_banner_names_the_first_nan_in_execution_order_and_leads_to_it(tab, server):
    tab.open(server, alone=True)
    banner = tab.frame.get_by_role("alert")
    expect(banner).to_contain_text("z/hidden at step 703, index [7, 17], in run diverged")

    banner.get_by_role("button").first.click()
    expect(tab.labelled("Marked cell")).to_have_text("[7, 17] = NaN")
    assert "NaN" in tab.settle().canvas_text(".heatmap canvas")
    assert len(where(tab.pixels(".heatmap"), NAN)) > 1000


def test_hovering_gives_the_exact_value_of_an_int64(tab, server, log):
    tab.open(server, alone=True, run="a", tag="ids")
    x, y = tab.canvas_places(".heatmap canvas")[-1]
    tab.frame.locator(".heatmap").hover(position={"x": x, "y": y})
    expect(tab.frame.get_by_role("tooltip")).to_have_text(f"[1, 2] = {log.ids[1, 2]}")


def test_every_image_can_be_scrolled_to_though_few_exist_at_once(tab, server):
    tab.open(server, alone=True, run="a", tag="photos/out", step=0)
    expect(tab.frame.locator(".gallery output")).to_have_text("1,200 items")
    tiles = tab.frame.locator(".tile")
    assert 40 < tiles.count() < 120
    expect(tiles.first).to_have_accessible_name("album/cat 0.png, step 0")
    tab.frame.locator(".gallery .scroller").evaluate("grid => grid.scrollTop = 1e9")
    expect(tiles.last).to_have_accessible_name("album/cat 296.png, step 30")
    assert tiles.count() < 120
