import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import summarystore as ss
from support import corpus
from support.browser import Tab
from support.tensorboard import API, tensorboard

pytestmark = pytest.mark.slow


# The plugin does nothing to the Rust loader, so that one runs only with it.
@pytest.mark.parametrize(
    ("fast", "plugin"),
    [("true", True), ("false", True), ("false", False)],
    ids=["Rust loader", "Python loader", "Python loader without the plugin"],
)
def test_the_stock_dashboards_show_scalars_text_and_image_previews(tmp_path, fast, plugin):
    photos = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)
    with ss.Writer(tmp_path) as writer:
        for step in range(3):
            writer.write(step, {"loss": step / 2, "count": np.int64(step), "weights": np.ones(9)})
        writer.write(2, {"note": "hello", "photos": ss.Image(photos)})

    with tensorboard(tmp_path, f"--load_fast={fast}", plugin=plugin) as server:
        images = server.wait_for("data/plugin/images/images", run=".", tag="photos", sample=1)
        png = server.read("data/plugin/images/individualImage", blob_key=images[0]["query"][9:])
        assert np.array_equal(Image.open(io.BytesIO(png)), photos[1])
        (text,) = server.wait_for("data/plugin/text/text", run=".", tag="note")
        assert (text["step"], "hello" in text["text"]) == (2, True)
        for tag, values in [("loss", [0, 0.5, 1]), ("count", [0, 1, 2])]:
            points = server.json("data/plugin/scalars/scalars", run=".", tag=tag)
            assert [point[1:] for point in points] == [list(p) for p in enumerate(values)]
        listing = server.json("data/plugins_listing")
        assert listing.get("summarystore", {}).get("enabled", False) == plugin


@pytest.mark.parametrize("fast", ["true", "false"], ids=["Rust loader", "Python loader"])
def test_a_log_of_nothing_but_tensors_lights_the_tab(tmp_path, fast):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"weights": np.ones(9)})
    with tensorboard(tmp_path, f"--load_fast={fast}") as server:
        server.wait_for("data/plugins_listing", lambda tabs: tabs["summarystore"]["enabled"])


def test_a_link_and_the_back_button_restore_the_view(tab, server, log):
    tab.open(server, run="a").click("treeitem", "volume").fill("Index on batch", 2)
    tab.press("+", "Shift+ArrowDown", "Shift+ArrowRight")
    marked, pixels = tab.labelled("Marked cell").inner_text(), tab.pixels(".heatmap")
    link = tab.copy("link")
    tab.click("treeitem", "loss").page.go_back()
    expect(tab.labelled("Marked cell")).to_have_text(marked)

    tab.follow(link)
    expect(tab.labelled("Marked cell")).to_have_text(marked)
    assert np.array_equal(tab.pixels(".heatmap")[:400], pixels[:400])


def test_the_view_survives_a_visit_to_another_dashboard(tab, server):
    tab.open(server, run="a").click("treeitem", "notes").fill("Go to step", 0)
    tab.page.get_by_role("tab", name="scalars").click()
    tab.page.wait_for_url(lambda url: "#scalars" in url)
    tab.page.get_by_role("tab", name="summarystore").click()
    tab.page.wait_for_url(lambda url: "#summarystore" in url)
    expect(tab.frame.locator("pre")).to_have_text("note 0")


def test_a_link_to_what_is_not_there_says_so(tab, server):
    tab.open(server, alone=True, run="a", tag="gone", step="soon")
    expect(tab.frame.locator(".failure")).to_have_text("Run “a” has no tag “gone”.")
    tab.open(server, alone=True, run="a", tag="weights", axes="9,9", at="x", zoom=",,", cell="99,1")
    expect(tab.labelled("Statistics")).to_contain_text("54")


def test_it_follows_the_theme_and_asks_nothing_of_any_other_host(browser, server):
    tab = Tab(browser, size=(900, 700), dark=True).open(server, run="a", tag="volume")
    assert tab.pixels(".heatmap")[0, 0].tolist() == [48, 48, 48]
    tab.page.evaluate("document.body.classList.remove('dark-mode')")
    assert tab.settle().pixels(".heatmap")[0, 0].tolist() == [255, 255, 255]
    assert tab.frame.evaluate("document.querySelector('main').getBoundingClientRect().right") == 900
    assert [url for url in tab.requests if not url.startswith((server.url, "data:"))] == []
    tab.close()


def test_it_works_under_a_path_prefix_with_a_logdir_spec(tab, log):
    flags = ["--path_prefix=/under/here", f"--logdir_spec=one:{log.path}/a,two:{log.path}/b"]
    with tensorboard(None, *flags) as server:
        tab.open(server, tag="weights", cell="0,0")
        expect(tab.frame.locator(".runs button")).to_have_text(["one/.", "two/."])
        tab.click("treeitem", "two/.")
        expect(tab.labelled("Marked cell")).to_have_text(f"[0, 0] = {log.other_weights[0, 0]!s}")
        assert np.array_equal(eval(tab.copy("Python"), {"ss": ss}), log.other_weights)
        ours = [url for url in tab.requests if "summarystore/" in url]
        assert all(url.startswith(server.url) for url in ours)
    # TensorBoard's own page asks for its fonts without the prefix, which Firefox calls an error.
    stock_fonts = server.url.replace("under/here/", "font-roboto/")
    tab.errors[:] = [error for error in tab.errors if stock_fonts not in error]


def test_it_reads_a_bucket(tab, s3):
    with ss.Writer(f"{s3.url}/run") as writer:
        writer.write(1, {"x": np.array([1.5, 2.5])})
    with tensorboard(s3.url, "--load_fast=false") as server:
        tab.open(server, alone=True, tag="x", cell=1)
        expect(tab.labelled("Marked cell")).to_have_text("[1] = 2.5")

        with ss.Writer(f"{s3.url}/run") as writer:
            pixels = np.zeros((2, 4, 4, 3), np.uint8)
            images = ss.Image(pixels, names=["good", "bad"], fields={"psnr": np.array([30, 9])})
            writer.write(2, {"x": np.array([3.5, 4.5]), "out": images})
            writer.flush()
            expect(tab.labelled("Marked cell")).to_have_text("[1] = 4.5")
            tab.click("treeitem", "out").choose("Sort by", "psnr")
            expect(tab.frame.locator(".caption")).to_have_text(["bad", "good"])


def test_only_the_tabs_own_static_files_are_served(server):
    for path in ("../plugin.py", "%2e%2e/plugin.py", "../types.d.ts"):
        assert server.get(f"data/plugin/summarystore/static/{path}").status == 404


def test_every_kind_of_tag_in_other_writers_logs_opens(tab):
    corpus.logdir("any")
    with tensorboard(corpus.ROOT, "--reload_interval=0") as server:
        places = {}
        for run in server.json(API + "runs")["runs"]:
            tags = server.json(API + "tags", run=run["label"])
            names = json.dumps([tag["name"] for tag in tags[:64]])
            server.json(API + "health", run=run["label"], tags=names, columns=50)
            for tag in tags:
                case = "any" if tag["kind"] in ("scalar", "text") else run["label"].split("/")[1]
                places[case, tag["kind"]] = run["label"], tag["name"]
        assert {"image", "audio", "histogram", "graph", "hparams"} <= {kind for _, kind in places}
        tab.open(server, alone=True)
        for run, tag in places.values():
            tab.change(run=run, tag=tag)
            expect(tab.frame.get_by_role("heading", level=1)).to_have_text(tag)
            tab.settle()
            failures = tab.frame.locator(".failure:visible, .card > .bad")
            assert [t for t in failures.all_inner_texts() if "is empty" not in t] == [], (run, tag)
        assert "summarystore route" not in server.log.read_text()
