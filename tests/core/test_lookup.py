"""Finding things in a log."""

import pickle
import shutil

import numpy as np
import pytest

import summarystore as ss


@pytest.fixture
def reader(tmp_path):
    for run, steps in [(".", [2, 0, 1]), ("a/b", [5]), (".", [1])]:
        with ss.Writer(tmp_path / run) as writer:
            for step in steps:
                writer.write(step, {"w": np.full(3, len(steps)), "loss": float(len(steps))})
    return ss.Reader(tmp_path)


def test_summaries_go_by_run_then_step_then_order_of_writing(reader):
    assert reader.runs() == [".", "a/b"]
    assert [(s.run, s.step, s.tag, s.read().max()) for s in reader.summaries()] == [
        *[
            (".", step, tag, n)
            for step, n in [(0, 3), (1, 3), (1, 1), (2, 3)]
            for tag in ("w", "loss")
        ],
        ("a/b", 5, "w", 1),
        ("a/b", 5, "loss", 1),
    ]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (1, [1, 1]),
        (range(1, 3), [1, 1, 2]),
        (slice(2, None), [2, 5]),
        (range(0, 9, 2), [0, 2]),
        ([5, 0], [0, 5]),
        ([], []),
    ],
)
def test_steps_select(reader, steps, expected):
    assert [s.step for s in reader.summaries(tag="loss", steps=steps)] == expected


def test_get_and_latest_give_the_last_of_a_repeated_step(reader):
    assert reader.get("loss", 1, run=".").read() == 1
    assert [s.read() for s in reader.summaries(".", kind="scalar", latest=True)] == [3, 1, 3]


def test_a_failed_lookup_says_what_exists(reader):
    with pytest.raises(ValueError, match=r"'\.', 'a/b'.*run="):
        reader.get("loss", 5)
    with pytest.raises(KeyError, match=r"no tag 'los'.*'loss'"):
        reader.get("los", 0)
    with pytest.raises(KeyError, match="kept at steps 0, 1, 2"):
        reader.get("loss", 9, run=".")
    with pytest.raises(KeyError, match=r"no run 'b'.*'a/b'"):
        reader.tags("b")


def test_scalars_come_as_columns(reader):
    columns = reader.scalars("loss", ".")
    assert (columns["step"].tolist(), columns["value"].tolist()) == ([0, 1, 1, 2], [3, 3, 1, 3])
    assert columns["wall_time"].tolist() == [s.wall_time for s in reader.summaries(".", "loss")]


def test_describe_counts_each_tag(reader):
    found = [
        (i.tag, i.kind, i.count, i.first_step, i.last_step, i.repeated)
        for i in reader.describe(".")
    ]
    assert found == [("loss", "scalar", 4, 0, 2, 1), ("w", "tensor", 4, 0, 2, 1)]
    assert repr(reader).endswith("2 run(s), 2 tag(s), 10 summaries>")


def test_items_run_over_all_steps_and_pickle(tmp_path):
    data = np.arange(7 * 12, dtype=np.uint8).reshape(7, 2, 2, 3)
    with ss.Writer(tmp_path) as writer:
        for step, part in enumerate([slice(0, 3), slice(3, 3), slice(3, 7)]):
            writer.write(step, {"x": ss.Image(data[part], ids=np.arange(7)[part])})
    items = pickle.loads(pickle.dumps(ss.Reader(tmp_path).items("x")))

    np.testing.assert_array_equal(list(items), data)
    assert (items.names, items.steps.tolist()) == (list("0123456"), [0, 0, 0, 2, 2, 2, 2])


def test_refresh_follows_a_growing_file(tmp_path):
    with ss.Writer(tmp_path) as writer:
        reader = ss.Reader(tmp_path, live=True)
        for step in range(4):
            writer.write(step, {"x": np.full(1 << 19, step), "y": step})
            writer.flush()
            assert reader.refresh() and not reader.refresh()
            assert [s.read().max() for s in reader.summaries()] == sorted([*range(step + 1)] * 2)
    assert reader.refresh() and len(reader.summaries()) == 8 and reader.losses == []


def test_a_copied_file_doubles_nothing(tmp_path):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"x": np.ones(3), "y": 1.0})
        writer.write(0, {"x": np.ones(3), "y": 1.0})
    (file,) = tmp_path.iterdir()
    shutil.copy(file, f"{file} (copy)")
    assert [s.tag for s in ss.Reader(tmp_path).summaries()] == ["x", "y", "x", "y"]


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(ss.SummaryStoreError, match="does not exist"):
        ss.Reader(tmp_path / "nowhere")
