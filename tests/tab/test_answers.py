"""What the routes tell the page about runs, steps and items."""

import io
import time

import numpy as np
import pytest
from PIL import Image

import summarystore as ss
from support.tensorboard import TabRoutes

NAN, INF, REPEATED, DAMAGED = 1, 2, 4, 8


def write(folder, steps):
    with ss.Writer(folder) as writer:
        for step, values in steps:
            writer.write(step, values)


def test_a_run_names_its_first_nan_and_lists_its_tags_in_execution_order(routes):
    (run,) = (run for run in routes.json("runs")["runs"] if run["nonfinite"])
    (first,) = run["nonfinite"]
    assert (run["label"], first["tag"], first["step"]) == ("diverged", "z/hidden", "703")
    assert first["stats"]["firstNonfinite"] == [7, 17]
    names = [tag["name"] for tag in routes.json("tags", run="diverged")]
    assert names == ["m/first", "z/hidden", "a/last", "loss", "large"]


def test_regular_steps_travel_as_stretches(routes):
    assert routes.json("steps", run="a", tag="weights") == [["0", "10", 4]]
    assert routes.json("steps", run="b") == [["30", str(2**62 - 29), 2], [str(2**62 + 2), "1", 1]]


def test_a_column_of_many_steps_stands_for_its_one_bad_step(routes):
    (cells,) = routes.json("health", run="diverged", tags=["loss"], columns=2)["rows"]
    assert [(cell["step"], cell["flags"]) for cell in cells] == [("499", 0), ("851", NAN)]


def test_damaged_and_repeated_steps_are_marked(tmp_path):
    write(tmp_path, [(step, {"x": np.full(4096, 0x40 + step, np.uint8)}) for step in (0, 1, 2, 2)])
    (events,) = tmp_path.iterdir()
    events.write_bytes(events.read_bytes().replace(b"A" * 4096, b"A" * 4095 + b"!"))
    (cells,) = TabRoutes(tmp_path).json("health", run=".", tags=["x"], columns=9)["rows"]
    assert [cell["flags"] for cell in cells] == [0, DAMAGED, REPEATED]


def test_the_map_of_layers_has_the_most_extreme_write_of_each_cell(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step, layer in np.ndindex(4, 2):
            size = np.inf if (step, layer) == (2, 1) else 10.0 * layer - step
            writer.write(step, {"act": np.array([size, 0])}, at=layer, stats_every=1, every=None)
    bands = TabRoutes(tmp_path).json("layers", run=".", tag="act", columns=2)["bands"]
    assert [band["cells"] for band in bands] == [
        [["1", "0", 1, 0], ["3", "0", 3, 0]],
        [["0", "1", 10, 0], ["2", "1", 0, INF]],
    ]


def test_a_restarted_curve_has_its_abandoned_steps_as_a_line_of_their_own(tmp_path):
    write(tmp_path, [(step, {"loss": 1.0}) for step in range(4)])
    write(tmp_path, [(2, {"loss": 3.0})])
    lines = TabRoutes(tmp_path).json("curves", run=".", tag="loss", columns=9, abandoned="")
    assert [(line["abandoned"], line["steps"], line["values"]) for line in lines] == [
        (False, ["0", "1", "2"], ["1.0", "1.0", "3.0"]),
        (True, ["2", "3"], ["1.0", "1.0"]),
    ]


def test_runs_have_their_exact_settings_and_results_and_their_first_difference(routes):
    first = routes.json("sweep")["runs"][0]
    assert first["settings"] == {"optimiser.lr": "0.1", "seed": str(2**62 + 1)}
    assert first["results"][0] == {
        "step": "30",
        "last": repr(1 / 6),
        "min": repr(1 / 6),
        "max": repr(1 / 3),
    }
    assert routes.json("difference", run="a", vs_run="b")["first"]["tag"] == "weights"


def test_an_item_is_followed_by_name_and_served_exactly(routes, log):
    place = {"run": "a", "tag": "photos/out", "step": 30}
    item = routes.json("item", **place, name=log.names[5])["item"]
    picture = Image.open(io.BytesIO(routes.read("picture", **place, item=item)))
    assert np.array_equal(picture, log.photos[3, 5])
    other = routes.json("counterpart", **place, item=item, vs_step="previous")
    assert (other["summary"]["step"], other["name"], other["item"]) == ("20", log.names[5], 7)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"sort": "psnr"}, "dbeac"),
        ({"sort": "psnr", "descending": ""}, "aebdc"),
        ({"descending": ""}, "deabc"),
        ({"where": ["psnr", "<", "20", "source", "==", "1"]}, "be"),
        ({"only_step": 1, "sort": "name", "descending": ""}, "ed"),
        ({"search": "E", "where": ["psnr", ">", "9.5"]}, "e"),
    ],
)
def test_items_are_filtered_and_sorted_by_their_fields(tmp_path, choice, expected):
    def batch(names, psnr):
        fields = {"psnr": np.float32(psnr), "source": [str(n % 2) for n in range(len(names))]}
        pixels = np.zeros((len(names), 2, 2, 3), np.uint8)
        return {"out": ss.Image(pixels, names=list(names), fields=fields)}

    write(tmp_path, [(0, batch("abc", [30, 12.5, np.nan])), (1, batch("de", [9, 19]))])
    routes, gallery = TabRoutes(tmp_path), {"run": ".", "tag": "out", **choice}
    items = routes.json("items", **gallery, count=9)["items"]
    assert "".join(item["name"] for item in items) == expected
    last = {"at_run": ".", "at_tag": "out", "at_step": 1, "at_item": 1}
    assert routes.json("offset", **gallery, **last) == expected.index("e")


def test_empty_padded_and_repeated_batches_keep_their_places_as_a_run_grows(tmp_path):
    names = ["a", "B", "c", "d"]
    batches = [(3, []), (3, [0, 1]), (3, [2, -1]), (5, []), (5, [-1, -1]), (5, [1, 3]), (8, [])]

    def listed(routes, **more):
        found = routes.json("items", run=".", tag="x", count=9, **more)
        return [(each["step"], each["attempt"], each["name"]) for each in found["items"]]

    def add(writer, batches):
        for step, ids in batches:
            pixels = np.zeros((len(ids), 2, 2, 3), np.uint8)
            writer.write(step, {"x": ss.Image(pixels, ids=np.array(ids, np.int32), names=names)})
        writer.flush()

    with ss.Writer(tmp_path) as writer:
        add(writer, batches[:2])
        growing = TabRoutes(tmp_path)
        assert listed(growing, search="b") == [("3", 1, "B")]
        add(writer, batches[2:])
    deadline = time.monotonic() + 60
    while growing.json("tags", run=".")[0]["count"] < len(batches) and time.monotonic() < deadline:
        time.sleep(0.05)
        growing.json("runs")  # This looks for new data, at most twice a second.

    for routes in growing, TabRoutes(tmp_path):
        assert listed(routes) == [
            ("3", 1, "a"),
            ("3", 1, "B"),
            ("3", 2, "c"),
            ("5", 2, "B"),
            ("5", 2, "d"),
        ]
        assert listed(routes, search="b") == [("3", 1, "B"), ("5", 2, "B")]


@pytest.mark.parametrize("cut_bytes", [0, 300], ids=["with an index", "without"])
def test_a_curve_has_a_gap_where_steps_are_damaged(tmp_path, cut_bytes):
    with ss.Writer(tmp_path) as writer:
        for step in range(100):
            writer.write(step, {"loss": 1.0})
            writer.flush()
    (events,) = tmp_path.iterdir()
    data = bytearray(events.read_bytes())
    data[5000:8000] = bytes(3000)
    events.write_bytes(data[: len(data) - cut_bytes])
    missing = sorted(set(range(100)) - set(ss.Reader(tmp_path).steps("loss").tolist()))
    for columns in 256, 4:
        (line,) = TabRoutes(tmp_path).json("curves", run=".", tag="loss", columns=columns)
        (gap,) = line["gaps"]
        assert line["steps"][gap - 1 : gap + 1] == [str(missing[0] - 1), str(missing[-1] + 1)]


def test_every_digit_of_the_mean_of_large_integers_is_true(tmp_path):
    write(tmp_path, [(0, {"x": np.array([0, 2**62 + 1, 2**62 + 2, 2**62 + 2])})])
    facts = TabRoutes(tmp_path).json("slice", run=".", tag="x", step=0, axes="-1,-1,0")
    assert facts["finite"]["exact"]["mean"] == f"{3 * 2**60 + 1}.25"


def test_a_write_that_its_own_job_went_back_over_is_marked_as_abandoned(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for is_restart in False, True:
            if is_restart:
                writer.mark_restart(1)
            writer.write(1, {"kept": np.ones(2)})
            writer.write(1, {"watched": np.ones(2)}, stats_every=1, every=None)
    routes = TabRoutes(tmp_path)
    for tag in "kept", "watched":
        writes = [routes.json("summary", run=".", tag=tag, step=1, attempt=n) for n in (0, 1)]
        assert [write["abandoned"] for write in writes] == [True, False]


def test_a_job_that_went_back_pairs_its_current_write_with_the_other_runs(tmp_path):
    with ss.Writer(tmp_path / "a") as writer:
        writer.write(1, {"x": np.zeros(2)})
        writer.mark_restart(1)
        writer.write(1, {"x": np.ones(2)})
    write(tmp_path / "b", [(1, {"x": np.full(2, value)}) for value in (1.0, 2.0)])
    place = {"run": "a", "tag": "x", "step": 1, "current": ""}
    other = TabRoutes(tmp_path).json("counterpart", **place, vs_run="b", vs_step="same")
    assert other["summary"]["attempt"] == 0


def test_a_row_of_statistics_has_the_last_kept_array_as_its_counterpart(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(2):
            writer.write(step, {"x": np.ones(2)}, stats_every=1, every=2)
    other = TabRoutes(tmp_path).json("counterpart", run=".", tag="x", step=1, vs_step="previous")
    assert (other["summary"]["step"], other["summary"]["kind"]) == ("0", "tensor")


def test_items_of_their_own_sizes_are_given_as_floats_only_one_at_a_time(tmp_path):
    sizes = np.array([[2, 3], [3, 1]])
    write(tmp_path, [(0, {"x": ss.Image(np.zeros((2, 3, 3, 1), np.uint8), sizes=sizes)})])
    routes, place = TabRoutes(tmp_path), {"run": ".", "tag": "x", "step": 0}
    assert routes.get("floats", **place, item=1).headers["X-Shape"] == "[3, 1, 1]"
    refusal = routes.get("floats", **place)
    assert refusal.status_code == 400 and "pass item" in refusal.text
