"""Summaries come by step and then as they were written, however nearly a log is in that order."""

import numpy as np
import pytest

import summarystore as ss
from support import damage, logs


@pytest.mark.parametrize("seed", range(4))
def test_a_log_that_is_nearly_in_order_is_sorted_by_step_and_no_further(tmp_path, seed):
    rng = np.random.default_rng(seed)
    for count in [1, 2, 3, 5, 8] * 10 + [2000] * 3:
        steps = np.sort(rng.choice([-(1 << 63), 0, 1, 1 << 62, (1 << 62) + 1], count))
        if rng.random() < 0.7:
            swapped = rng.integers(0, count, 2)
            steps[swapped] = steps[swapped[::-1]]
        tags = rng.choice(["a", "b", "c"][: rng.integers(1, 4)], count)
        times = rng.choice([1.0, 1.5, np.nan][: rng.integers(1, 4)], count)
        records = map(damage.scalar, tags.tolist(), steps.tolist(), range(count), times)
        reader = ss.Reader(logs.saved(tmp_path, damage.version() + b"".join(records)))

        expected = np.argsort(steps, kind="stable")
        assert [summary.read() for summary in reader.summaries()] == expected.tolist()
        for tag in reader.tags():
            assert reader.scalars(tag)["value"].tolist() == expected[tags[expected] == tag].tolist()
        last = {(tags[number], steps[number]): number for number in range(count)}
        assert {summary.read().item() for summary in reader.summaries(latest=True)} == {
            *last.values()
        }
