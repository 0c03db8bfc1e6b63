"""Every method of the reader takes the same selection."""

import numpy as np
import pytest

import summarystore as ss

# Each gives the steps of the selected writes.
STEPS_BY_METHOD = {
    "summaries": lambda found: [summary.step for summary in found],
    "scalars": lambda found: found["step"],
    "statistics": lambda found: found["step"],
    "frame": lambda found: found["step"],
    "table": lambda found: found["step"],
    "items": lambda found: found.steps,
}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    for run, steps in ("a", range(4)), ("a", range(2, 5)), ("b", range(1)):
        with ss.Writer(folder / run) as writer:
            for step in steps:
                for layer in range(2):
                    writer.write(step, {"norm": {"q": 1.0, "k": 2.0}}, at=layer)
                    writer.write(step, {"act": np.full(3, layer)}, at=layer, stats_every=1, every=4)
                writer.write(step, {"x[0]": 1.0, "x0": 2.0})
    return ss.Reader(folder)


@pytest.mark.parametrize("method", STEPS_BY_METHOD)
@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"tag": "norm/q", "at": 1}, [0, 1, 2, 2, 3, 3, 4]),
        ({"tag": "norm/*", "at": 0, "steps": slice(3, None), "current": True}, [3, 3, 4, 4]),
        ({"tag": ["norm/k", "x0"], "steps": 1}, [1, 1, 1]),
        ({"tag": "x[0]", "job": 1}, [2, 3, 4]),
    ],
)
def test_each_method_selects_the_same_writes(reader, method, selection, expected):
    if "job" in selection:
        selection = selection | {"job": reader.status("a").jobs[selection["job"]]}
    found = getattr(reader, method)(run="a", **selection)
    assert list(STEPS_BY_METHOD[method](found)) == expected
    assert reader.steps(run="a", **selection).tolist() == sorted(set(expected))


def test_a_glob_or_a_list_adds_the_column_that_tells_its_rows_apart(reader):
    assert list(reader.scalars("x0", "a")) == ["step", "wall_time", "value"]
    assert reader.scalars("x0", "*", steps=0)["run"].tolist() == ["a", "b"]
    found = reader.scalars("norm/*", "b")
    assert found["tag"].tolist() == ["norm/q", "norm/k"] * 2
    assert found["at0"].tolist() == [0, 0, 1, 1]
    assert reader.statistics("a*", ["b"])["tag"].tolist() == ["act"] * 2
    assert reader.table("x*", "b")["tag"].tolist() == ["x[0]", "x0"]
    assert reader.curves("norm/*", at=1) == ["norm/k", "norm/q"]


def test_statistics_make_a_frame_with_a_column_for_each_loop(reader):
    frame = reader.frame(["act", "x0"], kind="statistics", steps=0)
    assert list(frame.columns[:5]) == ["run", "tag", "step", "at0", "min"]
    assert frame[["run", "tag", "at0", "rms"]].values.tolist() == [
        [run, *row] for run in "ab" for row in (["act", 0, 0], ["act", 1, 1], ["x0", -1, 2])
    ]
    assert reader.frame("act").equals(reader.frame(tags="act", kind="statistics"))
    with pytest.raises(ValueError, match="'scalar' or 'statistics'"):
        reader.frame(kind="image")


def test_a_log_without_runs_gives_empty_frames(tmp_path):
    reader = ss.Reader(tmp_path, live=True)
    assert reader.frame("*", "*").shape == (0, 5)
    assert reader.frame(kind="statistics").shape == (0, 10)


def test_what_matches_nothing_is_told_with_what_there_is(reader):
    with pytest.raises(KeyError, match=r"no tag 'nrom/\*'.*'norm/q'"):
        reader.statistics("nrom/*", "a")
    with pytest.raises(KeyError, match=f"no job 'first'.*{reader.status('a').jobs[0]}"):
        reader.scalars("x0", "a", job="first")
    with pytest.raises(ValueError, match="2 runs have the tag 'x0': 'a', 'b'"):
        reader.scalars("x0")
    with pytest.raises(ValueError, match="takes one tag"):
        reader.get("norm/*", 0, "a")
    with pytest.raises(KeyError, match=r"Only statistics.*kept at steps 0, 4"):
        reader.get("act", 1, "a")
    with pytest.warns(RuntimeWarning, match=r"no run 'c\*'") as warned:
        assert reader.frame(run="c*").empty
    assert warned[0].filename == __file__


def test_asking_for_the_array_of_one_row_of_statistics_says_where_the_array_is(tmp_path):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"stack": np.ones((3, 2))}, stats_every=1, stats_axis=0)
    for method in ss.Reader(tmp_path).get, ss.Reader(tmp_path).tree:
        with pytest.raises(KeyError, match=r"only statistics at 1 .* array is at \(\)"):
            method("stack", 0, at=1)
