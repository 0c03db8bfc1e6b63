"""examples/colourise.py, run as its users run it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import skimage.data

from support.extraction import points

EXAMPLE = Path(__file__).parents[2] / "examples" / "colourise.py"


def run_example(tmp_path):
    command = [sys.executable, EXAMPLE, tmp_path / "photos", "--steps=3", "--output", tmp_path]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_the_example_colourises_a_folder_and_skips_what_is_no_photo(tmp_path):
    (tmp_path / "photos" / "album 1").mkdir(parents=True)
    PIL.Image.fromarray(skimage.data.chelsea()).save(tmp_path / "photos" / "album 1" / "猫.JPG")
    PIL.Image.fromarray(skimage.data.camera()).save(tmp_path / "photos" / "grey.png")
    (tmp_path / "photos" / "broken.png").write_text("no photo")

    result = run_example(tmp_path)

    assert result.returncode == 0, result.stderr
    assert "All 2 photos" in result.stdout
    assert "broken.png" in result.stderr
    (extracted,) = (tmp_path / "extracted").iterdir()
    for path in ("colourised/album 1/猫.JPG.png", "grads/conv0/kernel/00000000.npy", "scalars.csv"):
        assert (extracted / path).is_file()
    assert PIL.Image.open(extracted / "grey/album 1/猫.JPG.png").size == (451, 300)
    result = np.asarray(PIL.Image.open(extracted / "colourised/album 1/猫.JPG.png"))
    error = np.mean(
        (result / 255 - np.asarray(PIL.Image.open(tmp_path / "photos/album 1/猫.JPG")) / 255) ** 2
    )
    scores = {
        row["file_name"]: row["psnr"] for row in points(extracted / "colourised/metadata.csv")
    }
    assert float(scores["album 1/猫.JPG.png"]) == pytest.approx(-10 * np.log10(error), abs=0.01)

    # As a kill in the middle of the last picture leaves it.
    (file,) = (tmp_path / "logs").glob("*/*tfevents*")
    data = file.read_bytes()
    file.write_bytes(data[: data.index((extracted / "colourised/grey.png").read_bytes()) + 99])
    shutil.rmtree(extracted)

    again = run_example(tmp_path)

    assert again.returncode == 0, again.stderr
    assert "from step 3 to 3" in again.stdout
    assert "All 2 photos" in again.stdout


@pytest.mark.slow
def test_the_example_says_so_when_it_finds_no_photos(tmp_path):
    result = run_example(tmp_path)

    assert (result.returncode, "Found no photos" in result.stderr) == (1, True)
