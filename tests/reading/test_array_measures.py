"""Statistics that are read from the tables in bulk are those that each summary gives."""

from pathlib import Path

import numpy as np
import pytest

import summarystore as ss
from summarystore._format import headers
from summarystore._read.statistics import statistics_blocks
from summarystore._read.summary import body_of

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
def test_they_agree_with_the_summaries_without_a_look_at_each_chunk(tmp_path, monkeypatch, log):
    if log == "new":
        write(tmp_path)
    reader = ss.Reader(tmp_path if log == "new" else FORMATS / log)
    (rows,) = reader.log.select(ss.Selection()).values()

    with monkeypatch.context() as patch:
        patch.setattr(headers.BoxHeader, "to_box", lambda *_, **__: pytest.fail("Parsed alone."))
        (found,) = statistics_blocks(rows)

    arrays = np.flatnonzero(~found["alone"] & ~found["scalar"])
    summaries = [summary for summary in reader.summaries() if summary.kind != "scalar"]
    assert len(summaries) == len(arrays) >= 8
    for row, summary in zip(arrays, summaries, strict=True):
        measured, size = body_of(summary).measures
        names = "min", "max", "mean", "nan_count", "inf_count"
        expected = (
            [getattr(measured.stats, name) for name in names] if measured else [None] * 3 + [0, 0]
        )
        expected += [measured and measured.rms, size]
        np.testing.assert_array_equal(
            [found[name][row] for name in (*names, "rms", "size")],
            np.array(expected, float),
            summary.tag,
        )
