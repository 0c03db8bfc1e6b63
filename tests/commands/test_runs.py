"""`runs` puts a sweep's settings beside its results."""

import csv
import io

import numpy as np
import pytest

import summarystore as ss
from support.command import run, run_json


def trial(folder, settings, losses, tag="val/loss"):
    with ss.Writer(folder) as writer:
        if settings:
            writer.write(0, {"config": ss.HParams(settings)})
        for step, loss in enumerate(losses):
            writer.write(step, {tag: loss})


@pytest.fixture
def sweep(tmp_path):
    trial(tmp_path / "a", {"opt": {"lr": 0.1}, "width": 64, "note": "=1+1"}, [3.0, 1.0, 2.0])
    trial(tmp_path / "b", {"opt": {"lr": -0.5}, "width": 64.0}, [4.0, 0.25, np.nan])
    trial(tmp_path / "-c", None, [1.0], "other")
    return tmp_path


def test_a_row_has_the_settings_that_differ_and_each_metric(sweep):
    status, text, _ = run("runs", sweep, "--metric", "val/loss:min", "--metric", "val/*")
    assert status == 0
    assert text.splitlines() == [
        "RUN  note  opt.lr  val/loss:min  val/loss:last",
        "-c   -     -                  -              -",
        "a    =1+1  0.1                1              2",
        "b    -     -0.5            0.25            nan",
    ]


def test_in_csv_text_stays_text_and_numbers_stay_numbers(sweep):
    text = run("runs", sweep, "--metric", "val/loss:max", "--csv").out
    assert list(csv.reader(io.StringIO(text))) == [
        ["run", "note", "opt.lr", "val/loss:max"],
        ["'-c", "", "", ""],
        ["a", "'=1+1", "0.1", "3.0"],
        ["b", "", "-0.5", "4.0"],
    ]


def test_json_is_strict(sweep):
    rows = run_json("runs", sweep, "--metric", "val/loss", "--run", "[ab]")["runs"]
    assert rows[1] == {
        "run": "b",
        "settings": {"note": None, "opt.lr": -0.5},
        "metrics": {"val/loss:last": "nan"},
    }


def test_a_run_has_the_settings_of_the_trial_that_it_lies_in(tmp_path):
    for units in (16, 32):
        trial(tmp_path / f"t{units}", {"units": units}, [])
        trial(tmp_path / f"t{units}/validation", None, [1 / units], "loss:0")
    rows = run_json("runs", tmp_path, "--run", "*/validation", "--metric", "loss:0")["runs"]
    assert [(row["settings"], row["metrics"]) for row in rows] == [
        ({"units": units}, {"loss:0:last": 1 / units}) for units in (16, 32)
    ]


def test_results_leave_out_what_a_restart_abandoned_and_say_so(sweep):
    trial(sweep / "a", None, [5.0])
    for flags, best in [(["--all-jobs"], 1), ([], 5), (["--current"], 5)]:
        (row,) = run_json("runs", sweep, "--run", "a", "--metric", "val/loss:min", *flags)["runs"]
        assert row["metrics"] == {"val/loss:min": best}
    assert "--all-jobs" in run("runs", sweep, "--metric", "val/loss").out
    assert "--all-jobs" in run("runs", sweep, "--metric", "val/loss", "--csv").err


def test_what_add_hparams_stored_is_in_the_row_of_its_run(tmp_path):
    for name, rates in {"one": [0.5], "again": [0.25, 0.25], "many": [1, 2]}.items():
        with ss.SummaryWriter(tmp_path / name) as writer:
            writer.add_scalar("loss", rates[0] * 4, 0)
            for number, rate in enumerate(rates):
                writer.add_hparams({"lr": rate}, {"final": 7 + number}, run_name=str(number))
    assert run("runs", tmp_path, "--metric", "loss", "--metric", "final").out.splitlines() == [
        "RUN     lr    loss:last  final:last",
        "again   0.25          1           8",
        "many    -             4           -",
        "many/0  1             -           7",
        "many/1  2             -           8",
        "one     0.5           2           7",
    ]


def test_a_run_has_the_settings_of_the_folder_that_was_opened(tmp_path):
    trial(tmp_path, {"units": 8}, [])
    trial(tmp_path / "train", None, [1.0])
    trial(tmp_path / "other", {"units": 4}, [1.0])
    (_, _, row) = run_json("runs", tmp_path)["runs"]
    assert (row["run"], row["settings"]) == ("train", {"units": 8})


def test_a_metric_that_is_not_there_is_an_error(sweep):
    assert "Did you mean 'val/loss'?" in run("runs", sweep, "--metric", "val/los:min").err
    assert "min, max or last" in run("runs", sweep, "--metric", "val/loss:best").err
    assert run("runs", sweep, "--csv", "--json").status == 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--sort", "val/loss:min"], ["b", "a", "-c"]),
        (["--sort", "val/loss:min", "--descending"], ["a", "b", "-c"]),
        (["--sort", "val/loss", "--descending"], ["a", "-c", "b"]),
        (["--sort", "opt.lr"], ["b", "a", "-c"]),
    ],
)
def test_rows_sort_by_any_column_with_nan_and_missing_values_last(sweep, flags, expected):
    rows = run_json("runs", sweep, "--metric", "val/loss:min", "--metric", "val/loss", *flags)
    assert [row["run"] for row in rows["runs"]] == expected
    assert "no column 'lr'" in run("runs", sweep, "--sort", "lr").err
