"""`check` gives one finding for each fault, where it began, and none for a healthy run."""

import importlib.util

import ml_dtypes
import numpy as np
import pytest

import summarystore as ss
from support.command import run, run_json
from support.docs import ROOT

ALONE = {"stats_every": 1, "every": None}
NO_FINDINGS = "No findings: nothing turned NaN for good, spiked, grew or died."


def curves(log, steps, noise=0.02, **functions):
    rng = np.random.default_rng(0)
    with ss.Writer(log) as writer:
        for step in steps:
            factors = np.exp(noise * rng.normal(size=len(functions)))
            values = zip(functions.items(), factors, strict=True)
            writer.write(step, {tag: f(step) * factor for (tag, f), factor in values})
    return log


def model(log, steps, size, *, keep=()):
    """Three layers, whose values have `size(step)` from layer 1 on, as does the loss."""
    rng = np.random.default_rng(0)
    with ss.Writer(log) as writer:
        for step in range(steps):
            if step in keep:
                writer.write(step, {"inputs": {"x": np.ones(2), "params": {"w": np.ones(3)}}})
            for layer in range(3):
                values = np.full(4, size(step) if layer else 1) * np.exp(0.0001 * rng.normal())
                writer.write(step, {"act/mlp": values}, at=layer, **ALONE)
            writer.write(step, {"loss": 1.0 + size(step)})
    return log


def at(steps, value, otherwise=1.0):
    return lambda step: value if step in steps else otherwise


def found(log, **options):
    return [(f.rule, f.tag, f.at, f.step, f.end) for f in ss.Reader(log).check(**options)]


def test_a_spike_is_named_at_its_first_place_with_what_was_kept(tmp_path):
    model(tmp_path, 100, at(range(60, 63), 40), keep=[60])
    (finding,) = ss.Reader(tmp_path).check()
    assert finding == ss.Finding(
        rule="spike",
        run=".",
        tag="act/mlp",
        at=(1,),
        step=60,
        end=63,
        also=(("act/mlp", (2,)), ("loss", ())),
        kept=("inputs/params/w", "inputs/x"),
        growth=None,
        message=str(finding),
    )
    assert str(finding).startswith("At step 60, loss jumped from 2 to 41; first in act/mlp")
    status, text, _ = run("check", tmp_path)
    assert status == 4
    assert text.splitlines() == [
        "step 60  spike      loss jumped from 2 to 41",
        "                    first in act/mlp at layer 1 (rms 1 to 40, back by step 63)",
        " " * 20 + 'it reached 2 other places; this step\'s arrays were kept under "inputs"',
    ]
    (as_json,) = run_json("check", tmp_path, "--tag", "loss")["findings"]
    assert (as_json["tag"], as_json["kept"]) == ("loss", ["inputs/params/w", "inputs/x"])


def test_the_example_that_made_the_loss_jump_is_named(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(60):
            losses = np.array([1.0, 1, 37 if step == 50 else 1, 1])
            writer.write(step, {"example_loss": losses}, stats_axis=0, **ALONE)
            writer.write(step, {"loss": losses.mean()})
    assert str(*ss.Reader(tmp_path).check()) == (
        "At step 50, loss jumped from 1 to 10; "
        "first in example_loss at index 2 (1 to 37, back by step 51)."
    )


def test_noisy_examples_are_not_blamed_for_a_nan_and_hide_no_spike(tmp_path):
    rng = np.random.default_rng(0)
    with ss.Writer(tmp_path) as writer:
        for step in range(101):
            losses = 4 * rng.normal(size=256) ** 2 + {60: 200, 100: np.nan}.get(step, 0)
            writer.write(step, {"loss": losses.mean()})
            writer.write(step, {"example_loss": losses}, stats_axis=0, **ALONE)
    findings = ss.Reader(tmp_path).check()
    assert [(f.rule, f.step, f.growth) for f in findings] == [
        ("spike", 60, None),
        ("nonfinite", 100, None),
    ]


def test_a_spike_and_a_later_drift_are_two_findings(tmp_path):
    model(tmp_path, 300, lambda step: 20 if step == 50 else 1.03 ** max(0, step - 149))
    assert found(tmp_path) == [
        ("spike", "act/mlp", (1,), 50, 51),
        ("growth", "act/mlp", (1,), 150, None),
    ]


@pytest.mark.parametrize("rate", [1.01, 1.02, 1.05, 1.1, 1.3, 3.0])
def test_a_drift_is_dated_to_its_start_at_any_pace(tmp_path, rate):
    curves(tmp_path, range(600), weight_norm=lambda step: rate ** np.clip(step - 202, 0, 400))
    ((rule, _, _, step, _),) = found(tmp_path)
    assert rule == "growth"
    assert abs(step - 203) <= 0.06 / np.log(rate)  # Until then it lies within the noise.


def test_growth_into_a_nan_is_one_finding(tmp_path):
    model(tmp_path, 120, lambda step: 5.0 ** max(0, step - 79) if step < 100 else np.nan)
    assert found(tmp_path) == [("nonfinite", "act/mlp", (1,), 100, None)]
    (finding,) = ss.Reader(tmp_path).check()
    assert "growth began at step 80 in act/mlp at layer 1" in finding.message
    assert finding.growth == ss.Reader(tmp_path).growth()


def test_a_nan_in_a_stack_that_was_kept_whole_has_its_layer(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(6):
            stack = np.array([[1.0, 1], [1, np.nan if step == 4 else 1], [1, 1]])
            writer.write(step, {"p": stack, "loss": stack.sum()}, stats_every=1, stats_axis=0)
    assert found(tmp_path, tag=["p", "loss"])[0][3:] == (4, 5)
    with ss.Writer(tmp_path / "last") as writer:
        writer.write(0, {"p": np.ones((3, 2))}, stats_every=1, stats_axis=0)
        writer.write(1, {"p": np.array([[1, 1], [np.inf, 1], [1, 1]])}, stats_every=1, stats_axis=0)
    assert found(tmp_path / "last") == [("nonfinite", "p", (1,), 1, None)]


def test_a_loss_that_jumps_and_stays_up_has_grown(tmp_path):
    curves(tmp_path, range(200), loss=at(range(120, 200), 7, 2))
    assert found(tmp_path) == [("growth", "loss", (), 120, None)]


def test_a_loss_that_was_nan_for_a_step_is_a_finding_with_an_end(tmp_path):
    curves(tmp_path, range(100), loss=at([70], np.nan), grad_norm=at([5, 70], np.inf))
    assert [(rule, step, end) for rule, _, _, step, end in found(tmp_path)] == [
        ("nonfinite", 70, 71)
    ]


def test_a_metric_that_is_nan_for_good_does_not_hide_a_later_spike(tmp_path):
    curves(tmp_path, range(200), loss=at([150], 9), bleu=at(range(40, 200), np.nan))
    assert [each[:2] for each in found(tmp_path)] == [("nonfinite", "bleu"), ("spike", "loss")]


def test_a_layer_that_died_and_a_gradient_that_never_flowed_are_dead(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(100):
            sizes = {
                "relu": step < 60,
                "rare": step % 30 == 0,
                "zeros": 0,
                "a/grad": 1,
                "b/grad": 0,
            }
            writer.write(step, {tag: np.ones(2) * size for tag, size in sizes.items()}, **ALONE)
    assert found(tmp_path) == [("dead", "b/grad", (), 0, None), ("dead", "relu", (), 60, None)]
    assert found(tmp_path, tag="b/grad") == []


def test_a_drift_after_a_layer_died_is_a_finding_of_its_own(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(300):
            sizes = {"a": float(step < 50), "b": 1.05 ** max(0, step - 199)}
            writer.write(step, {tag: np.full(2, size) for tag, size in sizes.items()}, **ALONE)
            writer.write(step, {"loss": 1.0 if step < 50 else 5.0})
    assert found(tmp_path) == [("dead", "a", (), 50, None), ("growth", "b", (), 200, None)]


@pytest.mark.parametrize(
    ("dtype", "size", "is_near"),
    [(np.float16, 40_000, True), (ml_dtypes.float8_e4m3fn, 256, True), (np.float32, 40_000, False)],
)
def test_a_small_float_near_its_largest_value_is_out_of_range(tmp_path, dtype, size, is_near):
    with ss.Writer(tmp_path) as writer:
        for step in range(10):
            values = np.array([size if step >= 6 else size * 0.7], dtype)
            mask = np.array([0, np.finfo(np.float16).min], np.float16)
            writer.write(step, {"x": values, "mask": mask}, **ALONE)
    assert found(tmp_path) == [("range", "x", (), 6, None)] * is_near


def test_schedules_rewards_epochs_and_a_loss_scaler_are_not_faults(tmp_path):
    curves(
        tmp_path,
        range(600),
        train_loss_step=lambda step: (1 + 5 * 0.99**step) * (3 if step % 120 == 119 else 1),
        val_loss=lambda step: 1 + max(0, step - 300) / 100,
        flow_loss=lambda step: 0.5 - max(0, step - 200) / 20,
        lr=lambda step: min(step / 100, max(0, 1.5 - step / 300)),
        accuracy=at(range(300, 600), 0.9, 0.001),
        tokens=lambda step: 4096 * step,
        step_time=at([333], 50),
        weight_norm=lambda step: 0.1 * step**0.5,
        grad_norm=at([0, 1, 200, 400, 599], np.inf),
        loss_scale=lambda step: 2.0 ** (step // 30),
        unused_coef=lambda step: np.nan,
    )
    curves(tmp_path / "agent", range(200), reward=at([150], 500), value_loss=at([150], 5))
    assert run("check", tmp_path, "--run", ".") == (0, f"{NO_FINDINGS}\n", "")
    assert run("check", tmp_path).out.startswith("No findings in 2 runs")


def test_a_gradient_that_rises_with_the_loss_scale_has_not_grown(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(200):
            scale = 2.0 ** (max(0, step - 90) // 8)
            writer.write(step, {"x/grad": np.full(2, scale, np.float16)}, **ALONE)
            writer.write(step, {"loss": np.nan if step == 199 else 1.0})
    (finding,) = ss.Reader(tmp_path).check()
    assert (finding.rule, finding.growth) == ("nonfinite", None)


def test_a_log_that_is_too_short_is_not_called_healthy(tmp_path):
    curves(tmp_path / "short", range(10), loss=at([], 0))
    assert "No findings" not in run("check", tmp_path).out
    curves(tmp_path / "long", range(40), loss=at([], 0))
    findings = ss.Reader(tmp_path).check()
    assert (findings, findings.too_short) == ([], ["short"])
    assert str(findings).splitlines()[:2] == [
        "Run 'short':",
        "  Too short to judge for spikes, growth or dead layers: no loss, norm or statistic has 32 "
        "steps.",
    ]
    assert run_json("check", tmp_path)["too_short"] == ["short"]


def test_what_a_restart_abandoned_is_no_finding_but_its_nan_has_a_line(tmp_path):
    curves(tmp_path, range(120), loss=lambda step: np.nan if step >= 110 else at([60], 9)(step))
    curves(tmp_path, range(50, 150), loss=at([], 0))
    status, text, _ = run("check", tmp_path)
    assert status == 0
    assert text.splitlines() == [
        "Before a restart, a job had NaN or Inf at step 110: loss",
        NO_FINDINGS,
        "Left out the steps that a restart abandoned in run '.'; --all-jobs includes them.",
    ]
    assert [each[::3] for each in found(tmp_path, current=False)] == [
        ("spike", 60),
        ("nonfinite", 110),
    ]


def test_many_spikes_do_not_push_a_nan_off_the_screen(tmp_path):
    spikes = np.cumsum(np.arange(300, 312))
    curves(tmp_path, range(4000), loss=lambda s: np.nan if s == 3999 else at(spikes, 9)(s))
    lines = run("check", tmp_path).out.splitlines()
    assert [line.split()[2] for line in lines[:-1]] == ["spike"] * 10 + ["nonfinite"]
    assert lines[-1] == "These are the first 10 of 12 spikes; --json lists all."


@pytest.mark.slow
def test_a_network_that_trains_has_only_the_faults_that_were_planted(tmp_path):
    spec = importlib.util.spec_from_file_location("trial", ROOT / "tools/bench/findings.py")
    trial = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(trial)
    for case in "healthy", "spike", "drift", "blow-up":
        trial.train(tmp_path / case, trial.Convolutional, case, seed=0)
        reader = ss.Reader(tmp_path / case)
        if case == "healthy":
            assert (reader.check(), reader.check().too_short) == ([], [])
            assert reader.first_nonfinite()  # The loss scaler did overflow.
        else:
            assert trial.is_hit(reader, trial.Convolutional, case, seed=0), reader.check()


@pytest.mark.slow
def test_a_loss_under_vmap_names_the_seed(tmp_path):
    import jax

    losses = 1 + 0.01 * np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)
    losses[50, 1], losses[80:, 2] = 50, np.nan
    with ss.Writer(tmp_path) as writer:
        train_step = ss.jit(jax.vmap(lambda step, x: writer.write(step, {"loss": x}), (None, 0)))
        for step, of_seeds in enumerate(losses):
            train_step(step, of_seeds)

    spike, nan = ss.Reader(tmp_path).check()
    assert (spike.step, nan.step) == (50, 80)
    assert "the worst lane is loss/1" in spike.message
    assert "the worst lane is loss/2" in nan.message
