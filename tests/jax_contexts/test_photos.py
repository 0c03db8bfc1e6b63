"""The main job: photos go through a jitted function and come back as files."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import skimage.data

import summarystore as ss

EXAMPLE = Path(__file__).parents[2] / "examples" / "colourise.py"


def test_500_named_photos_come_back_as_500_exact_files(tmp_path):
    source = skimage.data.astronaut()
    corners = np.random.default_rng(0).integers(0, 448, (512, 2))
    photos = np.stack([source[y : y + 64, x : x + 64] for y, x in corners])
    names = ["a b.png", "a_b.png", "album 2/猫 (1).png", *[f"roll/{i}.png" for i in range(497)]]
    ids = np.where(np.arange(512) < 500, np.arange(512), -1)

    with ss.Writer(tmp_path / "log") as writer:

        @jax.jit
        def sepia(step, batch, ids):
            grey = batch.mean(axis=-1, keepdims=True)
            out = jnp.clip(grey * jnp.array([1.2, 1.0, 0.8]), 0, 255).astype(jnp.uint8)
            writer.write(step, {"sepia": ss.Image(out, names=names, ids=ids)})
            return out

        batches = zip(np.split(photos, 8), np.split(ids, 8), strict=True)
        produced = np.concatenate([sepia(step, *batch) for step, batch in enumerate(batches)])
    ss.extract(tmp_path / "log", tmp_path / "out")

    folder = tmp_path / "out" / "sepia"
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    assert sorted(files) == sorted(names)
    for name, pixels in zip(names, produced, strict=False):
        with PIL.Image.open(folder / name) as photo:
            np.testing.assert_array_equal(photo, pixels)


def run_example(tmp_path):
    command = [sys.executable, EXAMPLE, tmp_path / "photos", "--steps=3", "--output", tmp_path]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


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


def test_the_example_says_so_when_it_finds_no_photos(tmp_path):
    result = run_example(tmp_path)

    assert (result.returncode, "Found no photos" in result.stderr) == (1, True)
