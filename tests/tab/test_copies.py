"""Each view's Python line, command and downloads give what is on screen, after a restart too."""

import csv
import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import summarystore as ss
from support.tensorboard import tensorboard

pytestmark = pytest.mark.slow


def write_job(runs, steps, base, run="run"):
    """Every value is `base` plus its step, so that it tells which job wrote it."""
    with runs.writer(run) as writer:
        writer.write(0, {"settings": ss.HParams({"base": base})})
        for step in steps:
            value = base + step
            pixels = np.full((2, 2, 2, 3), value, np.uint8)
            writer.write(
                step,
                {
                    "loss": float(value),
                    "w": np.float32(value + np.arange(6).reshape(2, 3) / 8),
                    "out": ss.Image(pixels, fields={"score": np.array([value, -value])}),
                    "rows": ss.Table({"value": [value]}),
                    "note": f"note {value}",
                    "sound": ss.Audio(np.full(64, value, np.int16), 8000),
                    "spread": ss.Histogram(np.ones(value), buckets=1),
                },
            )
            for layer in range(2):
                writer.write(step, {"small": ss.Image(pixels[0] + layer)}, at=layer)


@pytest.fixture
def restarted(runs):
    """The current job has 10 and 11, then 102 and 103. The abandoned steps hold 12 to 15."""
    write_job(runs, range(6), 10)
    write_job(runs, range(2, 4), 100)
    return runs


def column(path, name):
    with path.open(encoding="utf-8-sig") as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def shades(lines):
    return sorted(np.asarray(Image.open(x["path"])).max() for x in lines if x["kind"] == "image")


def numbers(tab):
    return [float(text) for text in tab.canvas_text(".heatmap canvas") if "." in text]


@pytest.mark.parametrize(
    ("state", "values"),
    [({}, [10, 11, 102, 103]), ({"abandoned": 1}, [10, 11, 12, 13, 14, 15, 102, 103])],
    ids=["current job", "all jobs"],
)
def test_views_over_steps_copy_the_jobs_that_they_show(restarted, tmp_path, state, values):
    tab = restarted.open(tag="loss", **state)
    expect(tab.frame.locator(".lines circle")).to_have_count(len(values))
    assert sorted(tab.evaluate_python()["value"]) == values
    (curves,) = tab.extracted(tmp_path)
    assert sorted(column(curves["path"], "value")) == values

    tab.change(run="run", tag="rows", **state)
    shown = [int(value) for _, value in tab.rows()]
    assert sorted(shown) == values
    assert tab.evaluate_python()["value"].tolist() == shown
    (table,) = tab.extracted(tmp_path)
    assert column(table["path"], "value") == shown

    tab.change(run="run", tag="out", **state)
    shown = [abs(int(text)) for text in tab.frame.locator(".score b").all_inner_texts()]
    assert sorted(shown) == sorted(2 * values)
    assert [item.max() for item in tab.evaluate_python()] == shown
    assert shades(tab.extracted(tmp_path)) == sorted(shown)

    tab.change(run="run", view="gallery", filter="^small", **state)
    expect(tab.frame.locator(".tile")).to_have_count(2 * len(values))
    both_layers = sorted(value + layer for value in values for layer in (0, 1))
    assert sorted(item.max() for item in tab.evaluate_python()) == both_layers
    assert shades(tab.extracted(tmp_path)) == both_layers


@pytest.mark.parametrize(
    ("state", "value"),
    [({"step": 3}, 103), ({"step": 5, "abandoned": 1}, 15)],
    ids=["a step that both jobs wrote", "an abandoned step"],
)
def test_views_of_one_step_copy_the_write_that_they_show(restarted, tmp_path, state, value):
    tab = restarted.open(tag="w", **state)
    shown = np.reshape(numbers(tab), (2, 3))
    assert shown[0, 0] == value
    (file,) = tab.extracted(tmp_path)
    for copy in tab.evaluate_python(), tab.downloaded_array("array"), np.load(file["path"]):
        assert np.array_equal(copy, shown)

    tab.change(run="run", tag="note", **state)
    (file,) = tab.extracted(tmp_path)
    texts = tab.frame.locator("pre").inner_text(), tab.evaluate_python(), file["path"].read_text()
    assert set(texts) == {f"note {value}"}

    tab.change(run="run", tag="sound", **state)
    (file,) = tab.extracted(tmp_path)
    assert tab.evaluate_python().max() == value
    assert file["path"].read_bytes() == tab.download(f"sound_{state['step']:08d}.wav")[1]

    tab.change(run="run", tag="spread", **state)
    expect(tab.labelled("Counts")).to_have_text(f"{value} values in 1 bucket")
    (file,) = tab.extracted(tmp_path)
    assert tab.evaluate_python()[0, 2] == value
    assert file["path"].read_bytes() == tab.download("buckets")[1]

    for place, shade in (
        ({"open": "out", "item": 1}, value),
        ({"open": "small", "layer": 1}, value + 1),
    ):
        tab.change(run="run", view="gallery", **place, **state)
        tab.frame.locator(".lightbox .viewport").hover()
        expect(tab.labelled("Pixel")).to_contain_text(f"({shade}, {shade}, {shade})")
        assert tab.evaluate_python().max() == tab.downloaded_array("array").max() == shade
        assert shades(tab.extracted(tmp_path)) == [shade]


def test_settings_copy_those_of_the_current_job(restarted, tmp_path):
    tab = restarted.open(tag="settings")
    expect(tab.frame.locator("td.mono")).to_have_text("100")
    (file,) = tab.extracted(tmp_path)
    for copy in tab.evaluate_python(), tab.download("file")[1], file["path"].read_text():
        assert json.loads(copy) == {"base": 100}


def test_the_worst_few_of_a_gallery_are_all_that_is_copied_each_into_its_own_folder(
    restarted, tmp_path
):
    tab = restarted.open(tag="out").choose("Sort by", "score").fill("Top", 3)
    expect(tab.frame.locator(".score b")).to_have_text(["-103", "-102", "-11"])
    assert tab.evaluate_python()["score"].tolist() == [-103, -102, -11]
    assert shades(tab.extracted(tmp_path)) == [11, 102, 103]

    (tmp_path / "both").mkdir()
    tab.run_command(tmp_path / "both")
    tab.click("button", "Descending").run_command(tmp_path / "both")
    assert [len(list(path.rglob("*.png"))) for path in (tmp_path / "both").iterdir()] == [3, 3]


def printed_rows(tab, folder):
    """The run and the last column of each row that the copied command prints."""
    rows = [line.split() for line in tab.run_command(folder).splitlines()]
    return [(row[0], float(row[-1])) for row in rows if row[0] not in ("RUN", "Left")]


def test_the_table_of_runs_is_what_its_command_prints(restarted, tmp_path):
    write_job(restarted, range(4), 50, "run2")
    write_job(restarted, range(2), 200, "run10")
    restarted.write({0: {"accuracy": 0.5}}, "other")

    def shown():
        return [(row[1], float(row[3].split()[0])) for row in tab.rows()]

    tab = restarted.open(view="runs", runs="^run")
    assert shown() == printed_rows(tab, tmp_path) == [("run", 103), ("run2", 53), ("run10", 201)]
    tab.click("button", "loss").click("button", "loss")
    assert shown() == printed_rows(tab, tmp_path) == [("run10", 201), ("run", 103), ("run2", 53)]
    assert len(tab.evaluate_python()) == tab.frame.locator(".lines circle").count() == 10
    tab.click("button", "Abandoned steps")
    assert shown() == printed_rows(tab, tmp_path) == [("run10", 201), ("run2", 53), ("run", 15)]
    assert len(tab.evaluate_python()) == tab.frame.locator(".lines circle").count() == 14
    tab.click("button", "base")
    assert shown() == printed_rows(tab, tmp_path) == [("run2", 53), ("run", 15), ("run10", 201)]


def test_runs_of_several_log_directories_are_all_copied(tab, tmp_path):
    for name, loss in ("a", 1.0), ("b", 2.0):
        with ss.Writer(tmp_path / name / "run") as writer:
            writer.write(0, {"loss": loss})
    with tensorboard(None, f"--logdir_spec=x:{tmp_path}/a,y:{tmp_path}/b") as server:
        tab.open(server, alone=True, view="runs")
        assert [(row[1], row[3]) for row in tab.rows()] == [("x/run", "1.0"), ("y/run", "2.0")]
        assert printed_rows(tab, tmp_path) == [("run", 1), ("run", 2)]
        assert tab.evaluate_python()["value"].tolist() == [1, 2]


def test_a_tensor_is_copied_in_the_order_and_part_that_is_drawn(runs):
    real = np.arange(24, dtype=np.float32).reshape(2, 3, 4) + 0.5
    runs.write({0: {"x": real, "z": np.complex64(real[0] + 2j * real[1] + 0.25j)}})
    tab = runs.open()
    for state, expected in [
        ({"tag": "x", "axes": "2,0,1"}, real.transpose(2, 0, 1)),
        ({"tag": "x", "axes": "-1,2,0", "at": "0,1,0"}, real[:, 1].T),
        ({"tag": "z", "axes": "-1,1,0", "part": "imag"}, 2 * real[1].T + 0.25),
    ]:
        tab.change(run="run", **state)
        assert numbers(tab) == expected.ravel().tolist()
        assert np.array_equal(tab.evaluate_python(), expected)
        assert np.array_equal(tab.downloaded_array("slice"), expected)


def test_a_difference_has_holes_wherever_either_side_is_damaged(runs):
    before = np.arange(1, 1 + 2048 * 1024, dtype=np.float32).reshape(2048, 1024)
    runs.write({0: {"x": before}, 1: {"x": -before}})
    (events,) = (runs.path / "run").iterdir()
    events.write_bytes(events.read_bytes().replace(before[1500, :8].tobytes(), bytes(32)))
    tab = runs.open(tag="x", vs_step="previous", cell="1500,5")
    expect(tab.labelled("Marked cell")).to_have_text("[1500, 5] = lost")
    copied = tab.evaluate_python()
    assert f"{(copied == 0).sum():,}" == tab.statistics()["lost"]
    assert np.array_equal(copied[copied != 0], -2 * before[copied != 0])


def test_a_difference_of_extreme_values_is_exact_or_its_download_is_refused(runs):
    pairs = {
        "float32": np.float32([[-3e38, 0], [3e38, 0]]),
        "fits": np.int64([[1, -(2**63)], [2**62 + 2, -(2**63) + 1]]),
        "too large": np.int64([[-(2**63), 0], [2**63 - 1, 0]]),
    }
    runs.write({n: {tag: pair[n] for tag, pair in pairs.items()} for n in (0, 1)})
    tab = runs.open()
    for tag, (before, after) in pairs.items():
        expected = [a - b for a, b in zip(after.tolist(), before.tolist(), strict=True)]
        tab.change(run="run", tag=tag, vs_step="previous", cell=0)
        expect(tab.labelled("Marked cell")).to_have_text(f"[0] = {expected[0]}")
        assert tab.evaluate_python().tolist() == expected
        if tag != "too large":
            assert np.load(io.BytesIO(tab.download("array")[1])).tolist() == expected
    tab.click("link", "Download array")
    expect(tab.frame.locator(".toast")).to_contain_text("do not fit in int64")
