"""Statistics that are read from the tables in bulk are those that each summary gives."""

from pathlib import Path

import numpy as np
import pytest

import summarystore as ss
from support.cost import python_calls

FORMATS = Path(__file__).parents[1] / "formats"


def write(folder):
    rng = np.random.default_rng(0)
    with ss.Writer(folder) as writer:
        for step in range(3):
            floats = rng.random((5, 6, 7, 3), np.float32)
            floats[step, 0, 0, 0], floats[4, 0, 0] = np.nan, 0
            pixels = rng.integers(0, 256, floats.shape, np.uint8)
            more = {"sizes": rng.integers(1, 7, (5, 2)), "fields": {"score": 9 + rng.random(5)}}
            values = {
                "pixels": ss.Image(pixels),
                "cropped pixels": ss.Image(pixels, **more),
                "floats": ss.Image(floats, fields=more["fields"]),
                "cropped floats": ss.Image(floats, **more),
                "histogram": ss.Histogram(floats),
                "in several chunks": np.arange(9 << 20, dtype=np.float32) if step else np.ones(2),
                "empty": np.zeros((0, 3)),
                "text": "words",
            }
            writer.write(step, values)


@pytest.mark.parametrize("log", ["new", "version_1", "version_2"])
def test_they_agree_with_the_summaries(tmp_path, log):
    if log == "new":
        write(tmp_path)
    reader = ss.Reader(tmp_path if log == "new" else FORMATS / log)
    found, summaries = reader.statistics(), reader.summaries(kind="*")
    assert len(summaries) == len(found["step"])
    arrays = [(n, s) for n, s in enumerate(summaries) if s.kind not in ("scalar", "statistics")]
    assert len(arrays) >= 8

    for row, summary in arrays:
        names, stats = ("min", "max", "mean", "nan_count", "inf_count"), summary.stats
        expected = [getattr(stats, name) for name in names] if stats else [None] * 3 + [0, 0]
        np.testing.assert_array_equal(
            [found[name][row] for name in names], np.array(expected, float), summary.tag
        )
        expected = [np.nan, np.nan]
        if stats and log != "version_1" and summary.kind != "histogram":
            expected = rms_and_zero_fraction(summary)
        np.testing.assert_allclose(
            [found["rms"][row], found["zero_fraction"][row]], expected, 1e-6, err_msg=summary.tag
        )


def rms_and_zero_fraction(summary):
    items = map(summary.read, range(summary.count)) if summary.batch else [summary.read()]
    values = np.abs(np.concatenate([np.ravel(item) for item in items]).astype(complex))
    finite = values[np.isfinite(values)]
    rms = np.sqrt(np.mean(finite**2)) if finite.size else np.nan
    return rms, np.mean(values == 0) if values.size else np.nan


def test_they_cost_no_look_at_each_chunk(tmp_path):
    def cost(count):
        pixels = np.random.default_rng(0).integers(0, 256, (count, 2, 2, 3), np.uint8)
        with ss.Writer(tmp_path / str(count)) as writer:
            writer.write(0, {"pixels": ss.Image(pixels)})
        return python_calls(ss.Reader(tmp_path / str(count)).statistics)

    assert cost(10) + 100 > cost(1000)
