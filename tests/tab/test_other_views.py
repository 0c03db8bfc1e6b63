import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def test_a_scalar_shows_every_digit(tab, server):
    tab.open(server, alone=True, run="a", tag="loss", step=0)
    expect(tab.labelled("Value")).to_have_text(repr(1 / 3))


def test_a_histogram_shows_its_buckets(tab, server):
    tab.open(server, alone=True, run="a", tag="spread")
    expect(tab.labelled("Counts")).to_have_text("5 values in 4 buckets")
    expect(tab.frame.locator("rect.bar")).to_have_count(3)
    tab.frame.locator("rect.bar").first.hover()
    expect(tab.frame.get_by_role("tooltip")).to_have_text("0 to 1count 3")


def test_audio_loads_seeks_and_opens_as_an_array(tab, server, log):
    tab.open(server, alone=True, run="a", tag="sound")
    audio = tab.frame.locator("audio")
    expect(audio).to_have_js_property("duration", 2)
    tab.frame.locator(".wave").click()
    tab.frame.wait_for_function("Math.abs(document.querySelector('audio').currentTime - 1) < 0.01")
    assert tab.download("sound_00000030.wav")[1].endswith(log.sound.tobytes())
    tab.click("button", "Show as array")
    expect(tab.labelled("Statistics")).to_contain_text("16,000")


def test_a_video_plays(tab, server):
    tab.open(server, alone=True, run="a", tag="clip").click("button", "#0, step 30")
    seen = set()
    for _ in range(100):
        seen.add(tuple(tab.pixels(".lightbox img")[50, 50]))
        if len(seen) == 2:
            break
    assert seen == {(255, 0, 0), (0, 0, 255)}


def test_files_open_as_text_picture_or_hex_and_download_as_they_were(tab, server):
    tab.open(server, alone=True, run="a", tag="files/config")
    expect(tab.frame.locator("pre")).to_have_text("lr: 0.1\n")
    tab.click("treeitem", "files/picture")
    expect(tab.frame.locator(".card img")).to_have_js_property("naturalWidth", 12)
    tab.click("treeitem", "files/blob")
    expect(tab.frame.locator("pre")).to_contain_text("000000f0  f0 f1 f2")
    assert tab.download("blob.bin") == ("a_files_blob_00000030_blob.bin", bytes(range(256)))


def test_hyperparameters_stand_beside_those_of_other_runs(tab, server):
    tab.open(server, alone=True, run="a", tag="hparams")
    rows = [row.split() for row in tab.frame.get_by_role("row").all_inner_texts()]
    assert rows == [["a", "b"], ["optimiser.lr", "0.1", "0.5"], ["seed", *[str(2**62 + 1)] * 2]]


def test_markup_in_tags_names_text_and_files_stays_text(tab, server, log):
    def nothing_ran():
        return (
            tab.page.evaluate("window.ran") is None and not tab.frame.locator("[onerror]").count()
        )

    tab.open(server, alone=True, run="markup")
    assert log.markup in tab.frame.get_by_role("rowheader").all_inner_texts()
    tab.click("treeitem", log.markup)
    expect(tab.frame.locator("pre")).to_have_text(log.markup)
    assert nothing_ran()
    expect(tab.click("treeitem", "image").frame.locator(".caption")).to_have_text(log.markup)
    assert nothing_ran()
    expect(tab.click("treeitem", "it's [a*]").frame.locator(".facts")).to_contain_text(log.markup)
    assert nothing_ran()
    for tag, text in [("files/page", log.markup), ("files/drawing", log.svg.decode())]:
        tab.open(server, alone=True, run="a", tag=tag)
        expect(tab.frame.locator("pre")).to_have_text(text)
        assert nothing_ran()
