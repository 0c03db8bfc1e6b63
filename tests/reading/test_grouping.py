"""The sort that every query rests on skips rows that are in order, and no others."""

import numpy as np
import pytest

from summarystore._read import grouping


@pytest.mark.parametrize("seed", range(4))
def test_rows_nearly_in_order_are_sorted_as_numpy_sorts_them(seed):
    rng = np.random.default_rng(seed)
    for count in [0, 1, 2, 3, 5, 8, 2000] * 20:
        keys = [
            rng.integers(0, 3, count).astype(np.int32),
            rng.choice([0.0, 1.5, np.nan][: rng.integers(1, 4)], count),
            rng.choice(np.array([0, 1 << 63, (1 << 63) + 1], np.uint64), count),
        ]
        keys = [keys[number] for number in rng.permutation(3)]
        order = np.lexsort(keys[::-1])
        if count and rng.random() < 0.7:
            swapped = rng.integers(0, count, 2)
            order[swapped] = order[swapped[::-1]]
        keys = [key[order] for key in keys]

        assert grouping.order_by(*keys).tolist() == np.lexsort(keys[::-1]).tolist()
