"""A batch with a chunk for each item is read an item at a time, and reads the same."""

import pickle

import numpy as np
import pytest

import summarystore as ss
from support.cost import python_calls

COUNT = 40
PIXELS = np.random.default_rng(0).integers(0, 256, (COUNT, 5, 6, 3), np.uint8)
NAMES = [f"item {number}" for number in range(COUNT)]
SIZES = np.random.default_rng(0).integers(1, 6, (COUNT, 2))


def stored(folder, *args, **options):
    with ss.Writer(folder) as writer:
        writer.write(0, {"x": ss.Image(*args, **options)})
    return ss.Reader(folder).get("x", 0)


def test_one_item_costs_no_look_at_the_headers_of_the_others(tmp_path):
    def cost(count):
        pixels = np.resize(PIXELS, (count, 5, 6, 3))
        names = tuple(f"item {number}" for number in range(count))
        fields = {"score": np.arange(count)}
        summary = stored(tmp_path / str(count), pixels, names=names, fields=fields)

        def look():
            assert (summary.shape, summary.names, summary.stats) == (pixels.shape, names, None)
            np.testing.assert_array_equal(summary.read(17), pixels[17])
            assert summary.arrays["fields/score"].tolist() == list(range(count))

        return python_calls(look)

    cost(20)  # The first read also imports the decoder.
    assert cost(COUNT + 1000) - cost(COUNT) < 3 * 1000  # Parsing one header takes more than three.


@pytest.mark.parametrize("index", [..., -1, slice(3, 30, 7), slice(9, 2, -1), [39, 0, 5], slice(0)])
def test_any_index_reads_as_in_numpy_also_after_pickling(tmp_path, index):
    summary = stored(tmp_path, PIXELS)
    before = pickle.dumps(summary)
    np.testing.assert_array_equal(summary.read(index), PIXELS[index])

    for copy in map(pickle.loads, (before, pickle.dumps(summary))):
        np.testing.assert_array_equal(copy.read(index), PIXELS[index])
        assert copy.names is summary.names is None


@pytest.mark.parametrize("pixels", [PIXELS, np.float32(PIXELS / 255)], ids=["uint8", "float32"])
def test_items_of_their_own_sizes_keep_those_and_their_statistics(tmp_path, pixels):
    summary = stored(tmp_path, pixels, sizes=SIZES, names=NAMES)
    items = [item[:height, :width] for item, (height, width) in zip(pixels, SIZES, strict=True)]

    for number, item in enumerate(items):
        np.testing.assert_array_equal(summary.read(number), item)
    assert (summary.shape, summary.names) == (pixels.shape, tuple(NAMES))
    if pixels is not PIXELS:
        assert summary.stats.mean == pytest.approx(np.concatenate(items, axis=None).mean())
