"""Which rows the CSV files have, and how they spell numbers."""

import numpy as np
import pytest

import summarystore as ss
from support.extraction import photos, points, write


def test_metadata_lists_the_items_before_and_after_the_step_that_has_fields(log, out):
    write(
        log,
        (0, {"t": ss.Image(photos(1), names=["before"])}),
        (1, {"t": ss.Image(photos(1), names=["scored"], fields={"psnr": [20.0]})}),
        (2, {"t": ss.Image(photos(1), names=["after"])}),
    )

    ss.extract(log, out)

    assert points(out / "t/metadata.csv") == [
        {"file_name": "before.png", "psnr": "nan"},
        {"file_name": "scored.png", "psnr": "20.0"},
        {"file_name": "after.png", "psnr": "nan"},
    ]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "uint64"])
def test_a_number_of_any_size_is_spelled_as_python_prints_it(log, out, dtype):
    numbers = np.frombuffer(np.random.default_rng(0).bytes(40_000), dtype)
    if numbers.dtype.kind == "f":
        edges = [0.0, -0.0, np.inf, -np.inf, np.nan, *(10.0**power for power in range(-8, 20))]
        with np.errstate(all="ignore"):
            edges = np.array(edges).astype(dtype)
            numbers = np.concatenate([numbers, edges, np.nextafter(edges, np.zeros_like(edges))])
    write(log, (0, {"t": ss.Table({"x": numbers})}))

    ss.extract(log, out)

    assert [row["x"] for row in points(out / "t/table.csv")] == list(map(repr, numbers.tolist()))


@pytest.mark.parametrize(("name", "tensor_format"), [("a", "safetensors"), ("a.NPY", "npy")])
def test_metadata_goes_on_listing_an_earlier_clip_by_its_sound_file(log, out, name, tensor_format):
    clips = [ss.Audio(np.zeros(8), 8000, names=[n], fields={"snr": 1.0}) for n in (name, "b")]
    write(log, *((step, {"t": clip}) for step, clip in enumerate(clips)))

    for step in (0, 1):
        ss.extract(log, out, steps=step, tensor_format=tensor_format)

    assert [row["file_name"] for row in points(out / "t/metadata.csv")] == ["b.wav", "a.wav"]
