"""A name that exists is never taken as a glob, though "x[0]" as a glob would match "x0"."""

import numpy as np
import pytest

import summarystore as ss
from support.command import run_json


def write(log, other):
    for run in "r[1]", "r1":
        with ss.Writer(log / run) as writer:
            for step in range(3):
                writer.write(step, {"x[0]": 1.0, "x0": other})
    with ss.Writer(log / "plain") as writer:
        writer.write(0, {"x0": other})
    return log


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write(tmp_path_factory.mktemp("log"), np.nan)


def listed(log, *filters):
    return {(tag["run"], tag["tag"]) for tag in run_json("ls", log, *filters)["tags"]}


def test_a_command_takes_only_the_tag_or_run_of_that_name(log):
    assert listed(log, "--tag", "x[0]") == {("r[1]", "x[0]"), ("r1", "x[0]")}
    assert listed(log, "--run", "r[1]") == {("r[1]", "x[0]"), ("r[1]", "x0")}
    assert run_json("runs", log, "--run", "r[1]", "--metric", "x[0]")["runs"] == [
        {"run": "r[1]", "settings": {}, "metrics": {"x[0]:last": 1.0}}
    ]
    assert {each["step"] for each in run_json("nans", log, "--tag", "x[0]")["runs"]} == {None}


def test_brackets_that_name_nothing_are_a_glob(log):
    assert listed(log, "--run", "r[0-9]", "--tag", "x[01]") == {("r1", "x0")}


def test_extract_takes_only_the_tag_of_that_name(log, tmp_path):
    ss.extract(log, tmp_path, tags="x[0]")
    text = "".join(path.read_text() for path in tmp_path.rglob("scalars.csv"))
    assert (text.count("x[0]"), text.count("x0")) == (6, 0)


def test_only_the_tag_of_that_name_is_excluded(log, tmp_path):
    assert {tag for _, tag in listed(log, "--exclude", "x[0]")} == {"x0"}
    ss.extract(log, tmp_path, exclude="x[0]")
    text = "".join(path.read_text() for path in tmp_path.rglob("scalars.csv"))
    assert (text.count("x[0]"), text.count("x0")) == (0, 7)


@pytest.mark.parametrize(("option", "kept"), [("--tag", "x[0]"), ("--exclude", "x0")])
def test_repair_takes_or_leaves_out_only_the_tag_of_that_name(log, tmp_path, option, kept):
    run_json("repair", log, tmp_path, option, "x[0]")
    assert ss.Reader(tmp_path).tags() == [kept]


def test_diff_compares_or_leaves_out_only_the_tag_of_that_name(log, tmp_path):
    other = write(tmp_path, 2.0)
    assert not ss.diff(log, other, tags="x[0]")
    found = ss.diff(log, other, runs="r[1]", exclude="x[0]")
    assert {(each.run, each.tag) for each in found} == {("r[1]", "x0")}


def test_check_judges_only_the_tag_of_that_name_in_an_abandoned_job(tmp_path):
    for other in np.nan, 1.0:
        with ss.Writer(tmp_path) as writer:
            for step in range(5):
                writer.write(step, {"loss[0]": 1.0, "loss0": other if step > 2 else 1.0})
    reader = ss.Reader(tmp_path)
    assert [each.tag for each in reader.check().abandoned] == ["loss0"]
    assert not reader.check(tag="loss[0]").abandoned


def test_only_the_item_of_that_name_is_chosen():
    table = {"name": np.array(["a0", "a[0]", "b0"], object), "step": np.zeros(3)}
    assert ss.Selection(names=["a[0]", "b[0]"]).choose_items(table).tolist() == [1, 2]
