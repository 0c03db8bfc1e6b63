"""`nans` names the layer, and where and when magnitudes began to grow."""

import numpy as np
import pytest

import summarystore as ss
from support.command import run, run_json

ALONE = {"stats_every": 1, "every": None}


def write(log, steps, magnitude, *, stride=1, noise=0.05, bystanders=None):
    """Three layers of `norm` and `mlp`, whose size `magnitude(step)` from layer 1's `mlp` on.

    The loss is NaN at the last step.
    """
    rng = np.random.default_rng(0)
    with ss.Writer(log) as writer:
        for step in range(0, steps, stride):
            writer.write(step, bystanders(step, rng) if bystanders else {"lr": 0.1})
            for layer in range(3):
                for position, tag in enumerate(["norm", "mlp"]):
                    # What comes after the cause grows faster than the cause does.
                    power = max(0, 2 * layer + position - 2)
                    size = magnitude(step) ** power * np.exp(noise * rng.normal())
                    writer.write(step, {tag: np.array([-size, size / 2])}, at=layer, **ALONE)
        writer.write(step, {"loss": np.nan})
    return log


def growth(log):
    found = ss.Reader(log).growth(".")
    return found and (found.tag, found.at, found.step)


def from_step(first, rate):
    return lambda step: rate ** max(0, step - first + 1)


def ordinary(step, rng):
    return {
        "tokens": 4096 * (step + 1),
        "warm_up": min(1, (step + 1) / 100) ** 2,
        "from_zero": 1e-3 * step**0.5,
        "spiky": 30.0 if rng.random() < 0.05 else 1.0,
        "crosses_zero": rng.normal(),
        "settles": 1 + 50 / (1 + np.exp(-(step - 10.0))) * (step < 25),
    }


def test_the_first_nan_has_its_layer_and_the_growth_before_it(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(20):
            for layer in range(3):
                size = 1e10 ** max(0, step - 15) if layer else 1.0
                values = np.array([1.0, np.inf if size > 1e38 else size], np.float32)
                writer.write(step, {"act/mlp": values}, at=layer, **ALONE)

    assert run("nans", tmp_path).out.splitlines() == [
        "Run '.': first NaN or Inf at step 19",
        "  act/mlp at layer 1: 0 NaN and 1 Inf among 2 values of float32[2]",
        "  Growing since step 16: act/mlp at layer 1, whose largest magnitude went from 1 to 1e+30",
        "  NaN or Inf is also in 1 later summary.",
    ]
    (finding,) = run_json("nans", tmp_path)["runs"]
    assert (finding["first"][0]["at"], finding["first"][0]["index"]) == ([1], None)
    assert (finding["growth"]["at"], finding["growth"]["step"]) == ([1], 16)


@pytest.mark.parametrize(
    ("steps", "first", "rate", "stride", "slack"),
    [
        (8, 4, 100.0, 1, 0),
        (150, 140, 3.0, 1, 0),
        (150, 100, 1.2, 1, 1),
        (30_000, 29_000, 1.01, 200, 200),
        pytest.param(900, 300, 1.01, 1, 30, marks=pytest.mark.slow),
    ],
)
def test_growth_is_traced_to_its_cause_and_start(tmp_path, steps, first, rate, stride, slack):
    write(tmp_path, steps, from_step(first, rate), stride=stride, bystanders=ordinary)
    tag, at, step = growth(tmp_path)
    assert (tag, at) == ("mlp", (1,))
    assert abs(step - first) <= slack


def test_a_jump_that_then_holds_is_growth_and_an_earlier_spike_is_not(tmp_path):
    write(tmp_path, 120, lambda step: 1e3 if step == 30 or step >= 100 else 1.0)
    assert growth(tmp_path) == ("mlp", (1,), 100)


def learning(step, rng):
    """Grows tenfold, and slowly."""
    return {"logits": np.interp(step, [30, 90], [4, 40]) * np.exp(0.05 * rng.normal())}


def test_slow_growth_while_learning_is_not_the_start_of_an_explosion(tmp_path):
    write(tmp_path, 100, from_step(95, 30.0), bystanders=learning)
    assert growth(tmp_path) == ("mlp", (1,), 95)


def test_without_an_explosion_the_place_that_grew_most_is_named(tmp_path):
    def scores(step, rng):
        return {**learning(step, rng), "scores": np.interp(step, [40, 100], [3, 89])}

    assert growth(write(tmp_path, 100, lambda step: 1.0, bystanders=scores)) == ("scores", (), 41)


@pytest.mark.parametrize("failing", ["scores", "scores/grad"])
def test_a_value_that_crept_up_until_it_or_its_gradient_failed_is_named(tmp_path, failing):
    with ss.Writer(tmp_path) as writer:
        for step, size in enumerate(np.geomspace(4, 49, 60)):
            writer.write(step, {"scores": np.array([size, 0])}, at=2, **ALONE)
        writer.write(60, {failing: np.array([np.nan, 0])}, at=2, **ALONE)
    assert growth(tmp_path) == ("scores", (2,), 0)


@pytest.mark.parametrize("steps", [1, 30, 200])
def test_a_sudden_nan_after_ordinary_training_has_no_growth(tmp_path, steps):
    assert growth(write(tmp_path, steps, lambda step: 1.0, noise=0.5, bystanders=ordinary)) is None
    assert "Growing" not in run("nans", tmp_path).out


def test_a_tag_is_chosen_and_a_masks_infinities_are_ignored(tmp_path):
    mask = np.array([0, -np.inf])
    with ss.Writer(tmp_path) as writer:
        for step in range(4):
            writer.write(step, {"mask": mask}, on_nonfinite="nan", stats_every=1)
            writer.write(step, {"x": mask if step >= 2 else np.ones(2)}, stats_every=1)
            writer.write(step, {"y": np.nan if step == 3 else 1.0})

    def found(*filters):
        (finding,) = run_json("nans", tmp_path, *filters)["runs"]
        return finding["step"], [v["tag"] for v in finding["first"]], finding["nonfinite_summaries"]

    assert found() == (2, ["x"], 3)
    assert found("--tag", "y") == found("--exclude", "x") == (3, ["y"], 1)
    assert found("--tag", "mask") == (None, [], 0)


def curves(log, steps, **functions):
    with ss.Writer(log) as writer:
        for step in steps:
            for tag, function in functions.items():
                writer.write(step, {tag: float(function(step))})
    return log


def bad_at(steps, value=np.nan):
    return lambda step: value if step in steps else 1.0


def test_a_nan_that_a_restart_undid_has_a_line_of_its_own(tmp_path):
    curves(tmp_path, range(8), loss=bad_at([7]))
    curves(tmp_path, range(5, 16), loss=bad_at([15]))
    assert run("nans", tmp_path).out.splitlines() == [
        "Run '.': first NaN or Inf at step 15",
        "  loss: NaN (float64)",
        "  Before a restart, a job had NaN or Inf at step 7: loss",
        "Left out the steps that a restart abandoned in run '.'; --all-jobs includes them.",
    ]
    (found,) = run_json("nans", tmp_path, "--all-jobs")["runs"]
    assert (found["step"], found["abandoned"], found["end"]) == (7, True, None)


def test_passing_overflows_do_not_hide_the_nan_that_lasts(tmp_path):
    curves(
        tmp_path,
        range(60),
        best=bad_at(range(60), np.inf),
        reward=lambda step: np.nan if step % 9 else 1.0,
        loss=bad_at(range(51, 60)),
        grad_norm=bad_at([2, 20, 40, *range(50, 60)], np.inf),
    )
    assert run("nans", tmp_path, "--exclude", "reward").out.splitlines() == [
        "Run '.': first lasting NaN or Inf at step 50",
        "  grad_norm: Inf (float64)",
        "  NaN or Inf is also in 28 later summaries.",
        "  Passing NaN or Inf, 3 times from step 2 to 40: grad_norm",
        "  NaN or Inf at every step: best",
    ]
    assert run_json("nans", tmp_path)["runs"][0]["step"] == 50
    assert ss.Reader(tmp_path).first_nonfinite()[0].step == 0


def test_one_bad_gradient_that_spoils_all_later_steps_is_the_start(tmp_path):
    curves(tmp_path, range(30), loss=bad_at(range(21, 30)), grad=bad_at([3, 20]))
    (found,) = run_json("nans", tmp_path)["runs"]
    assert (found["step"], found["first"][0]["tag"], found["end"]) == (20, "grad", None)


def test_an_overflow_at_the_last_step_is_like_those_before_it(tmp_path):
    curves(tmp_path, range(31), loss=bad_at([]), grad=bad_at([10, 20, 30], np.inf))
    assert (
        run("nans", tmp_path).out.splitlines()[2] == "  The run had recovered from it by step 11."
    )


def test_arrays_that_were_kept_only_at_overflows_do_not_pass_for_a_lasting_nan(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(40):
            grads = np.array([1, np.inf if step in (3, 17) else 0])
            writer.write(step, {"g": grads}, every=None, on_nonfinite=True)
            writer.write(step, {"loss": np.nan if step >= 35 else 1.0})
    (found,) = run_json("nans", tmp_path)["runs"]
    assert (found["step"], found["passing"]["count"]) == (35, 2)


@pytest.mark.parametrize("steps", ["1,000", "1,500", "8,214:", "0:12,345", "1,234,567", "5,010"])
def test_a_step_with_a_thousands_separator_is_refused(tmp_path, steps):
    status, _, error = run("nans", tmp_path, "--steps", steps)
    assert (status, f"--steps {steps.replace(',', '')}" in error) == (2, True)


def test_a_list_of_steps_is_still_a_list(tmp_path):
    curves(tmp_path, [5, 100, 200], loss=bad_at([200]))
    for steps, remarks in ("5,9,100:", False), ("100,200", True):
        _, text, error = run("nans", tmp_path, "--steps", steps)
        assert ("step 200" in text, "read as a list" in error) == (True, remarks)


@pytest.mark.parametrize(
    ("second_fails_at", "abandoned", "layer", "since"), [(35, False, 1, 32), (45, True, 0, 26)]
)
def test_growth_is_that_of_the_job_that_failed(tmp_path, second_fails_at, abandoned, layer, since):
    rng = np.random.default_rng(0)
    for grows, (first, calm, last) in enumerate([(0, 25, 39), (20, 31, second_fails_at)]):
        with ss.Writer(tmp_path) as writer:
            for step in range(first, last + 1):
                for at in range(2):
                    x = rng.normal(size=64) * 30.0 ** (max(0, step - calm) * (at == grows))
                    x *= np.inf if (step, at) == (last, 1) else 1
                    writer.write(step, {"mlp": x}, at=at, stats_every=1, every=None)

    began = ss.Reader(tmp_path).growth(current=False)
    report = run("nans", tmp_path, "--all-jobs").out
    assert (began.at, began.step) == ((layer,), since)
    assert ("A restart abandoned this step" in report) == abandoned
