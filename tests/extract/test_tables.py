"""Which rows the CSV files have, and how they spell numbers."""

import numpy as np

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
