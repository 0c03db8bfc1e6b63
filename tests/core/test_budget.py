"""Which steps `on_nonfinite` keeps: a passing NaN does not hide a lasting one, or fill the disk."""

import numpy as np
import pytest

import summarystore as ss


def kept_of(folder, bad_steps, every=None, **options):
    with ss.Writer(folder, **options) as writer:
        for step in bad_steps:
            writer.write(step, {"x": np.full(2, np.nan)}, every=every, on_nonfinite=True)
    return ss.Reader(folder).steps().tolist()


def test_each_unbroken_stretch_keeps_its_first_steps(tmp_path):
    bad = [*range(1, 6), 20, *range(50, 60)]
    assert kept_of(tmp_path, bad) == [1, 2, 3, 20, 50, 51, 52]


def test_a_scheduled_step_does_not_break_a_stretch(tmp_path):
    assert kept_of(tmp_path, range(1, 25), every=10, max_nonfinite=2) == [1, 2, 10, 20]


def test_a_long_run_with_a_loss_scaler_keeps_the_first_step_of_its_failure(tmp_path):
    bad = [*range(1, 12), *range(2000, 200_000, 2000), *range(200_700, 200_800)]
    assert kept_of(tmp_path, bad)[-3:] == [200_700, 200_701, 200_702]


def test_frequent_overflows_are_bounded_and_do_not_hide_a_lasting_nan(tmp_path):
    overflows = np.random.default_rng(0).integers(3, 12, 700).cumsum().tolist()
    start = overflows[-1] + 5
    kept = kept_of(tmp_path, [*overflows, *range(start, start + 100)])
    assert start // 100 <= len(kept) <= 15 + start // 100 + 3
    assert start <= kept[-3] <= start + 1


@pytest.mark.parametrize("every", [None, 4096 * 50])
def test_a_lasting_nan_is_bounded_when_the_step_counts_tokens(tmp_path, every):
    kept = kept_of(tmp_path, range(4096, 4096 * 300, 4096), every=every)
    assert kept[0] == 4096
    assert len([step for step in kept if not every or step % every]) <= 16


def test_a_run_that_goes_back_and_fails_again_keeps_that_too(tmp_path):
    assert kept_of(tmp_path, [*range(90, 99), *range(40, 49)], max_nonfinite=1) == [40, 90]
