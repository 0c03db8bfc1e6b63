"""What is on screen was written, or says how it was derived; and can be taken away as it is."""

import io
import re
import unicodedata

import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

import summarystore as ss
from support.browser import NAN, where

pytestmark = pytest.mark.slow


def write_events(folder, describe):
    """One event as other writers make it. `describe` fills in its value."""
    event = event_pb2.Event(step=0, wall_time=1)
    describe(event.summary.value.add())
    writer = EventFileWriter(str(folder))
    writer.add_event(event)
    writer.close()


def points_of(path):
    """The x and y of each point of a curve's SVG path."""
    return np.array(re.findall(r"[ML]([-\d.e]+) ([-\d.e]+)", path.get_attribute("d")), float)


def colour_of(tab, selector):
    pixels = tab.pixels(selector)
    return pixels[len(pixels) // 2 + 3, pixels.shape[1] // 2 + 3].tolist()


def test_curves_and_the_grid_are_spaced_by_step(runs):
    runs.write({step: {"loss": 1000 + step / 1e6, "x": np.ones(2)} for step in (0, 1, 2, 1000)})
    tab = runs.open(tag="loss")
    x = points_of(tab.frame.locator("path.line"))[:, 0]
    assert (x - x[0]) / (x[-1] - x[0]) == pytest.approx([0, 0.001, 0.002, 1])
    levels = tab.frame.locator(".level").all_text_contents()
    assert len(set(levels)) == len(levels) > 2
    assert all(1000 <= float(level) <= 1000.001 for level in levels)

    tab.change(run="run", tag="x")
    line = tab.frame.locator("polyline.line").get_attribute("points").split()
    x = np.array([float(point.split(",")[0]) for point in line])
    assert (x - x[0]) / (x[-1] - x[0]) == pytest.approx([0, 0.001, 0.002, 1])

    bottom = tab.change(run="run", filter="^x").pixels(".health-row canvas")[21].astype(int)
    drawn = np.flatnonzero(bottom[:, 1] - bottom[:, 0] > 50) / len(bottom)
    assert drawn.min() < 0.05 and drawn.max() > 0.95
    assert not ((drawn > 0.05) & (drawn < 0.95)).any()


def test_a_long_curve_keeps_its_spike_and_passes_only_through_written_values(runs):
    values = np.arange(5000) % 7 * 1.0
    values[3333], values[4444] = 1e6, np.nan
    runs.write({step: {"loss": value} for step, value in enumerate(values)})
    tab = runs.open(tag="loss")
    expect(tab.frame.locator(".lines")).to_contain_text("least and greatest value of each stretch")
    (line,) = runs.server.json(
        "data/plugin/summarystore/api/curves", run="run", tag="loss", columns=50
    )
    steps = list(map(int, line["steps"]))
    assert {0, 3333, 4444, 4999} <= set(steps) and len(steps) < 250
    assert np.array_equal(np.float64(line["values"]), values[steps], equal_nan=True)


def test_a_restart_shows_the_current_job_and_the_abandoned_steps_on_request(runs):
    runs.write({step: {"loss": 1.0} for step in range(101)})
    runs.write({step: {"loss": 3.0} for step in range(50, 81)})
    tab = runs.open(tag="loss")
    expect(tab.labelled("Go to step")).to_have_value("80")
    assert len(set(points_of(tab.frame.locator("path.line"))[:, 1])) == 2
    assert tab.evaluate_python()["value"].tolist() == [1] * 50 + [3] * 31

    tab.click("button", "Abandoned steps")
    assert len(points_of(tab.frame.locator("path.line.dashed"))) == 51
    expect(tab.frame.locator(".lines .key")).to_have_text(["job 1, abandoned"])
    tab.change(run="run", tag="loss", step=90, abandoned=1)
    expect(tab.frame.locator(".facts")).to_contain_text("abandoned by a restart")


def test_steps_that_one_job_goes_over_twice_make_two_lines(runs):
    runs.write([(step, {"loss": value}) for value in (1.0, 3.0) for step in range(5)])
    tab = runs.open(tag="loss")
    expect(tab.frame.locator(".lines .key")).to_have_text(["pass 1", "pass 2"])
    for path in tab.frame.locator("path.line").all():
        assert len(set(points_of(path)[:, 1])) == 1


def test_a_number_of_shape_one_or_under_vmap_has_its_curves(runs):
    import jax

    with runs.writer() as writer:
        for step in range(3):
            writer.write(step, {"one": np.array([step / 2])})
            jax.vmap(lambda x, step=step: writer.write(step, {"many": x}))(
                np.float32([1, 2]) + step
            )
    tab = runs.open(tag="one")
    assert len(points_of(tab.frame.locator("path.line"))) == 3
    tab.change(run="run", tag="many")
    expect(tab.labelled("Value")).to_have_text("3.0, 4.0")
    expect(tab.frame.locator(".lines .key")).to_have_text(["many/0", "many/1"])
    points = tab.evaluate_python()
    assert points["value"][points["tag"] == "many/1"].tolist() == [2, 3, 4]
    assert tab.click("button", "Show as array").statistics()["values"] == "2"


def test_unequal_buckets_are_as_wide_as_they_are_and_as_tall_as_their_density(runs):
    def histogram(value):
        value.tag = "h"
        value.histo.MergeFrom(
            type(value.histo)(min=0, max=11, bucket_limit=[1, 3, 11], bucket=[8] * 3)
        )

    write_events(runs.path / "run", histogram)
    tab = runs.open(tag="h")
    boxes = [bar.bounding_box() for bar in tab.frame.locator("rect.bar").all()]
    assert [box["width"] / boxes[0]["width"] for box in boxes] == pytest.approx([1, 2, 8], rel=0.02)
    assert [boxes[0]["height"] / box["height"] for box in boxes] == pytest.approx(
        [1, 2, 8], rel=0.02
    )
    expect(tab.labelled("Histogram")).to_contain_text("count per unit of width")


def test_a_pr_curve_is_a_curve(runs):
    rows = [
        [4, 3, 1, 0],
        [4, 1, 0, 0],
        [0, 3, 4, 4],
        [0, 1, 3, 4],
        [0.5, 0.75, 1, 0],
        [1, 0.75, 0.25, 0],
    ]

    def pr_curve(value):
        value.tag, value.metadata.plugin_data.plugin_name, value.tensor.dtype = "pr", "pr_curves", 1
        value.tensor.float_val.extend(np.ravel(rows))
        for size in (6, 4):
            value.tensor.tensor_shape.dim.add(size=size)

    write_events(runs.path / "run", pr_curve)
    tab = runs.open(tag="pr")
    expect(tab.frame.locator(".chart circle")).to_have_count(3)
    tab.frame.locator(".chart circle").nth(1).hover()
    expect(tab.frame.get_by_role("tooltip")).to_contain_text("precision 0.75, recall 0.75")


def test_another_writers_gif_steps_through_its_frames(runs):
    first, *rest = (Image.new("L", (200, 200), shade) for shade in (10, 120, 230))
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=50)

    def image(value):
        value.tag, value.image.encoded_image_string = "clip", gif.getvalue()

    write_events(runs.path / "run", image)
    tab = runs.open(tag="clip", open="clip", frame=1)
    assert colour_of(tab, ".lightbox img") == [120] * 3
    assert colour_of(tab.press("."), ".lightbox img") == [230] * 3


def test_the_statistics_of_a_large_slice_and_of_large_integers_are_true(runs):
    floats = np.random.default_rng(0).standard_normal((1500, 1000), np.float32)
    floats[777, 333] = 1e12
    runs.write({0: {"floats": floats, "ints": np.array([1, 2, 6]) + 2**62}})
    shown = runs.open(tag="floats").statistics()
    expected = [floats.mean(dtype=np.float64), floats.std(dtype=np.float64)]
    assert [float(shown["mean"]), float(shown["std"])] == pytest.approx(expected, rel=1e-3)
    shown = runs.open(tag="ints").statistics()
    assert [int(shown[name]) - 2**62 for name in ("min", "max", "mean")] == [1, 6, 3]
    assert shown["std"] == "2.16"


def test_every_label_of_a_complex_tensor_names_the_part_that_it_shows(runs):
    runs.write({0: {"z": np.array([3.5 + 1.5j, -2.5 + 6j], np.complex64)}})
    tab = runs.open(tag="z")
    for part, expected in [("imaginary part", [1.5, 6]), ("magnitude", [3.807887, 6.5])]:
        tab.choose("Draw", part)
        assert np.float64(tab.canvas_text(".heatmap canvas")[-2:]) == pytest.approx(expected)
        expect(tab.frame.locator(".inspector h2").first).to_have_text(f"Whole array: {part}")
        expect(tab.frame.locator(".legend .key")).to_contain_text(part)


def test_subtracting_takes_the_previous_step_or_the_same_one_and_never_another(runs):
    def values(number):
        return {"x": np.full(2, number)}

    runs.write([(0, values(1)), (5, values(10)), (5, values(20)), (9, values(50))])
    runs.write([(5, values(100)), (5, values(300)), (7, values(0))], "other")
    tab = runs.open(tag="x", step=0, vs_step="previous")
    failure = tab.frame.locator(".tensor .failure")
    expect(failure).to_contain_text("has nothing before step 0")
    against = {"run": "run", "tag": "x", "vs_run": "other", "vs_step": "same"}
    tab.change(**against, step=9)
    expect(failure).to_contain_text("has nothing at step 9")
    assert tab.change(**against, step=5, attempt=0).statistics()["max"] == "-90"
    assert tab.change(**against, step=5, attempt=1).statistics()["max"] == "-280"
    tab.change(**{**against, "run": "other"}, step=5)
    expect(failure).to_contain_text("That is the one on screen")


def test_the_python_line_and_the_download_of_a_difference_give_what_is_on_screen(runs):
    pairs = {
        "uint8": np.uint8([[200], [3]]),
        "int8": np.int8([[100], [-100]]),
        "bool": np.array([[True], [False]]),
        "uint64": np.uint64([[2**62 + 3], [2]]),
        "float16": np.float16([[60000], [-60000]]),
        "bfloat16": np.array([[0.00390625], [256]], ml_dtypes.bfloat16),
    }
    runs.write({n: {tag: np.tile(pair[n], 2) for tag, pair in pairs.items()} for n in (0, 1)})
    tab = runs.open()
    for tag, pair in pairs.items():
        expected = pair[1].item() - pair[0].item()
        tab.change(run="run", tag=tag, vs_step="previous", cell=0)
        expect(tab.labelled("Marked cell")).to_have_text(f"[0] = {expected}")
        assert tab.evaluate_python().tolist() == [expected] * 2
        assert np.load(io.BytesIO(tab.download("array")[1])).tolist() == [expected] * 2


def test_an_image_is_compared_with_its_namesake_in_any_batch_or_with_a_reason_why_not(runs):
    def batch(*shades, named=True):
        pixels = np.uint8(shades).reshape(-1, 1, 1, 1) * np.ones((2, 2, 3), np.uint8)
        return ss.Image(pixels, names=[str(shade % 10) for shade in shades] if named else None)

    runs.write(
        [
            (0, {"out": batch(1, 2, 3), "in": batch(12), "plain": batch(21, named=False)}),
            (0, {"in": batch(11), "plain": batch(22, 23, named=False)}),
            (0, {"in": batch(14, 15)}),
        ]
    )
    tab = runs.open()
    for other, name, shade in [("in", 1, 11), ("in", 2, 12), ("plain", 1, 21), ("plain", 3, 23)]:
        tab.change(run="run", tag="out", open="out", name=name, vs_tag=other, vs_step="same")
        tab.frame.locator(".lightbox .viewport").hover(position={"x": 500, "y": 300})
        expect(tab.labelled("Pixel")).to_contain_text(f"= ({shade}, {shade}, {shade})  |")
    tab.change(run="run", tag="out", open="out", name=3, vs_tag="in", vs_step="same")
    tab.frame.locator(".lightbox .viewport").hover()
    expect(tab.frame.locator(".trouble")).to_contain_text("has no item named '3' at step 0")


def test_integer_images_are_drawn_in_their_range(runs):
    images = {
        "deep": ss.Image(np.full((200, 400), 4095, np.uint16), value_range=(0, 4095)),
        "dim": ss.Image(np.full((2, 2), 15, np.uint8), value_range=(0, 15)),
    }
    runs.write({0: images})
    tab = runs.open()
    for tag in images:
        tab.change(run="run", tag=tag)
        expect(tab.frame.locator(".tile img")).not_to_have_js_property("naturalWidth", 0)
        assert colour_of(tab, ".tile img") == [255] * 3
        tab.click("button", "#0, step 0")
        assert colour_of(tab, ".lightbox img") == [255] * 3
        assert np.asarray(Image.open(io.BytesIO(tab.download("drawing")[1]))).min() == 255


def test_clipped_values_get_a_notice_and_a_control_for_the_range(runs):
    image = np.full((40, 40), 50.0, np.float32)
    image[0, :2] = -50, 150
    runs.write({0: {"x": ss.Image(image)}})
    tab = runs.open(tag="x")
    expect(tab.frame.locator(".gallery")).to_contain_text("Clipped: the values run from -50 to 150")
    tab.click("button", "#0, step 0")
    assert colour_of(tab, ".lightbox img") == [255] * 3
    tab.click("button", "Fit")
    assert colour_of(tab, ".lightbox img")[0] in (127, 128)
    expect(tab.frame.locator(".lightbox")).not_to_contain_text("Clipped")


def test_each_channel_has_its_waveform_and_unsigned_silence_is_flat(runs):
    clip = np.full((1024, 2), 128, np.uint8)
    clip[512:, 1] = 192
    runs.write({0: {"sound": ss.Audio(clip[None], 8000, names=["birds/owl"])}})
    tab = runs.open(tag="sound")
    paths = [path.get_attribute("d") for path in tab.frame.locator(".wave path").all()]
    left, right = (np.float64(re.findall(r" ([-\d.]+)V", path)) for path in paths)
    assert np.abs(left).max() < 0.02 and np.abs(right[:256]).max() < 0.02
    assert (right[256:] < -0.99).all()
    expect(tab.frame.locator(".card")).to_contain_text("The peak is 0.5 of full scale")
    assert tab.download("birds/owl")[0] == "run_sound_00000000_birds_owl.wav"


def test_a_search_finds_names_saved_on_macos_and_the_command_keeps_the_filter(runs, tmp_path):
    names = [unicodedata.normalize("NFD", "Café 1.png"), "tea.png"]
    photos = ss.Image(np.zeros((2, 4, 4, 3), np.uint8), names=names)
    runs.write({0: {"photos": photos, "kept": np.ones(2), "other": np.zeros(2)}})

    def extracted(folder):
        folder.mkdir()
        tab.run_command(folder)
        return [path for path in folder.rglob("*") if path.suffix in (".png", ".npy")]

    tab = runs.open(tag="photos").fill("Search", "café")
    expect(tab.frame.locator(".caption")).to_have_text([names[0]])
    assert [path.name[:3] for path in extracted(tmp_path / "search")] == ["Caf"]
    assert tab.evaluate_python()["name"].tolist() == names[:1]
    tab.change(run="run", filter="^ke")
    assert [path.parent.name for path in extracted(tmp_path / "filter")] == ["kept"]
    assert tab.evaluate_python()["max"].tolist() == [1]


def test_downloads_of_other_runs_and_slices_get_other_names(runs):
    for run in "ab":
        runs.write({0: {"x": np.zeros((70, 8, 8))}}, run)
    tab = runs.open("a")
    states = [{"run": run, "tag": "x", "at": f"{n},0,0"} for run in "ab" for n in (0, 1)]
    assert len({tab.change(**state).download("slice")[0] for state in states}) == 4


def test_one_nan_among_millions_can_be_clicked_zoomed_to_and_found(runs):
    array = np.ones((2000, 1500), np.float32)
    array[37, 1490] = np.nan
    runs.write({0: {"x": array}})
    tab = runs.open(tag="x")
    y, x = where(tab.pixels(".heatmap"), NAN).mean(axis=0)
    near = {"x": float(x) - 4, "y": float(y) + 4}
    tab.frame.locator(".heatmap").click(position=near)
    expect(tab.labelled("Marked cell")).to_have_text("[37, 1490] = NaN")
    for _ in range(9):
        tab.page.mouse.wheel(0, -250)
        tab.settle()
    expect(tab.frame.get_by_role("tooltip")).to_have_text("[37, 1490] = NaN")
    assert tab.settle().pixels(".heatmap")[int(y) - 6, int(x) + 20].tolist() == list(NAN)

    tab.change(run="run", tag="x").click("button", "Find NaN")
    expect(tab.labelled("Marked cell")).to_have_text("[37, 1490] = NaN")


def test_named_axes_choose_the_first_layout_and_every_panel_keeps_its_label(runs):
    maps = ss.Tensor(np.zeros((6, 7, 2, 9)), axes=["height", "width", "batch", "channel"])
    runs.write({0: {"maps": maps, "many": np.zeros((200, 8, 8))}})
    tab = runs.open(tag="maps")
    assert [tab.labelled(role).input_value() for role in ("Panels", "Rows", "Columns")] == [*"301"]
    tab.press(*"+++")
    labels = zip(
        tab.canvas_text(".heatmap canvas"), tab.canvas_places(".heatmap canvas"), strict=True
    )
    assert any(text == "channel 4" and min(place) >= 0 for text, place in labels)
    tab.change(run="run", tag="many", axes="0,1,2")
    assert tab.canvas_text(".heatmap canvas") == [str(n) for n in range(200)]


def test_the_step_field_takes_numbers_as_people_type_them(runs):
    runs.write({step: {"note": f"at {step}"} for step in range(0, 20_000, 1000)})
    tab = runs.open(tag="note")
    for typed, step in [("12,000", 12000), ("3k", 3000), (" 1.5e4", 15000)]:
        tab.labelled("Go to step").click()
        tab.page.keyboard.type(typed)
        expect(tab.press("Enter").frame.locator("pre")).to_have_text(f"at {step}")
    tab.press("ArrowLeft")
    expect(tab.labelled("Go to step")).to_have_value("14000")
