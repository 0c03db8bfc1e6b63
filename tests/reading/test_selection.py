"""One `Selection` means the same for the reader, the commands and the tab."""

import dataclasses
import pickle

import numpy as np
import pytest

import summarystore as ss

LOWEST, HIGHEST = -(2**63), 2**63 - 1
TABLE = {
    "name": np.array(["a[0]", "cafe\u0301", None, "b/1", "b/2"], object),
    "step": np.array([0, 0, 1, 1, 2]),
    "psnr": np.float32([0.1, np.nan, 30, 30, 5]),
    "label": np.array(["cat", "dog", None, "cat", "and"], object),
}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (3, [3]),
        (np.float32(3), [3]),
        (np.array([7, -4, 7]), [-4, 7]),
        ([], []),
        (range(6, 0, -3), [3, 6]),
        (slice(None, 5, 4), [LOWEST, -4, 0, 4]),
        (slice(7, None), [7, HIGHEST]),
        ([range(-(2**70), -3), 2**70, range(0, 5), 2], [LOWEST, -4, 0, 1, 2, 3, 4]),
        (slice(1, None, 2**70), [1]),
    ],
)
def test_steps_are_selected_alike_one_by_one_and_in_a_log(tmp_path, steps, expected):
    selection, every = ss.Selection(steps=steps), np.array([LOWEST, *range(-4, 8), HIGHEST])
    with ss.Writer(tmp_path) as writer:
        for step in every:
            writer.write(step, {"x": 1.0})
    assert ss.Reader(tmp_path).steps(steps=steps).tolist() == expected
    assert list(filter(selection.has_step, every.tolist())) == expected


def test_a_pattern_matches_as_a_glob_and_as_its_own_text():
    selection = ss.Selection(tags=["w[0]", "act/*"], exclude="*/grad")
    tags = ["w[0]", "w0", "w1", "act/a/b", "act/a/grad", "Act/a"]
    assert list(filter(selection.has_tag, tags)) == ["w[0]", "w0", "act/a/b"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"names": ["a[0]", "caf\u00e9"]}, [0, 1]),
        ({"names": "*"}, [0, 1, 3, 4]),
        ({"where": "psnr == 0.1"}, [0]),
        ({"where": "psnr > 1 and label == 'cat'"}, [3]),
        ({"where": [("label", "==", "and"), "step >= 2"]}, [4]),
        ({"where": "label != 'cat'"}, [1, 4]),
        ({"sort": "psnr"}, [0, 4, 2, 3, 1]),
        ({"sort": "psnr", "descending": True}, [2, 3, 4, 0, 1]),
        ({"sort": "label", "descending": True, "top": 3}, [1, 0, 3]),
    ],
)
def test_items_are_chosen_by_name_field_and_rank(options, expected):
    assert ss.Selection(**options).choose_items(TABLE).tolist() == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": "3"}, TypeError, "steps must be"),
        ({"steps": slice(0, 9, 0)}, ValueError, "must be positive"),
        ({"tags": [3]}, TypeError, "tags must be"),
        ({"at": 0.5}, TypeError, "Pass an integer"),
        ({"where": "psnr <"}, ValueError, "cannot be understood"),
        ({"where": [("psnr", "~", 1)]}, ValueError, "operator"),
        ({"where": "psnr < nan"}, ValueError, "NaN"),
        ({"where": "psnr < 'low'"}, ss.SummaryStoreError, "holds numbers"),
        ({"sort": "ssim"}, ss.SummaryStoreError, "no field 'ssim'.*'psnr'"),
        ({"descending": True}, ValueError, "needs sort"),
    ],
)
def test_a_wrong_filter_is_refused_with_the_reason(options, error, message):
    with pytest.raises(error, match=message):
        ss.Selection(**options).choose_items(TABLE)


def test_a_selection_is_a_value():
    selection = ss.Selection(tags="a", steps=slice(None, None, 2), where="x < 1", at=2)
    assert {selection, pickle.loads(pickle.dumps(selection)), dataclasses.replace(selection)} == {
        selection
    }
    assert dataclasses.replace(selection, tags="b").has_tag("b")


@pytest.mark.parametrize("steps", [range(3), slice(None), None])
def test_get_refuses_anything_but_one_step(tmp_path, steps):
    with ss.Writer(tmp_path) as writer:
        for step in range(3):
            writer.write(step, {"x": 1.0})
    with pytest.raises(TypeError, match=r"one step.*summaries"):
        ss.Reader(tmp_path).get("x", steps)
