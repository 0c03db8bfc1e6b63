"""PIL images and matplotlib figures go into `Image` and `Video` as they look."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import summarystore as ss
from support.logs import round_trip

RNG = np.random.default_rng(0)
RGBA = Image.fromarray(RNG.integers(0, 256, (5, 7, 4), np.uint8))


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_of_pillow_is_taken(tmp_path, mode):
    summary = round_trip(tmp_path, ss.Image(Image.new(mode, (7, 5))))
    assert summary.shape[:2] == Image.open(io.BytesIO(summary.encoded())).size[::-1] == (5, 7)


@pytest.mark.parametrize(
    ("mode", "shown_as"),
    [
        *[(mode, mode) for mode in ("L", "RGB", "RGBA", "I", "F")],
        *[(mode, "RGB") for mode in ("P", "CMYK", "YCbCr", "HSV", "RGBX")],
        ("1", "L"),
        ("LA", "RGBA"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*drawn clipped")
def test_pixels_are_those_that_pillow_shows(tmp_path, mode, shown_as):
    picture = (RGBA if "A" in mode else RGBA.convert("RGB")).convert(mode)
    found, expected = round_trip(tmp_path, ss.Image(picture)).read(), picture.convert(shown_as)
    np.testing.assert_array_equal(found, np.asarray(expected), strict=True)


def test_a_transparent_palette_entry_becomes_alpha(tmp_path):
    picture = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    picture.putpalette([9, 8, 7, 1, 2, 3])
    picture.info["transparency"] = 1
    assert round_trip(tmp_path, ss.Image(picture)).read().tolist() == [
        [[9, 8, 7, 255], [1, 2, 3, 0]]
    ]


@pytest.mark.parametrize(("mode", "dtype"), [("I;16", "<u2"), ("I;16B", ">u2")])
def test_16_bit_pictures_keep_their_depth(tmp_path, mode, dtype):
    pixels = RNG.integers(0, 65536, (5, 7), np.uint16)
    summary = round_trip(
        tmp_path, ss.Image(Image.frombytes(mode, (7, 5), pixels.astype(dtype).data))
    )
    np.testing.assert_array_equal(summary.read(), pixels, strict=True)
    np.testing.assert_array_equal(np.asarray(Image.open(io.BytesIO(summary.encoded()))), pixels)


def test_a_list_of_pictures_in_mixed_modes_is_a_batch(tmp_path):
    pictures = [RGBA.convert("L"), RGBA.convert("RGB"), RGBA]
    summary = round_trip(tmp_path, ss.Image(pictures, names=["l", "rgb", "rgba"]))
    np.testing.assert_array_equal(summary.read(), [p.convert("RGBA") for p in pictures])


def test_a_list_of_pictures_makes_a_video(tmp_path):
    summary = round_trip(tmp_path, ss.Video([RGBA.convert("L")] * 3, 5))
    assert (summary.shape, summary.batch) == ((3, 5, 7, 1), False)


def test_pictures_of_different_depths_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'x'.*one at a time"):
        round_trip(tmp_path, ss.Image([RGBA, RGBA.convert("F")]))


def test_frames_of_different_sizes_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'x' has frames that differ in size"):
        round_trip(tmp_path, ss.Video([RGBA, RGBA.resize((2, 2))], 5))


@pytest.mark.parametrize("format", ["png", "jpeg"])
def test_a_figure_is_drawn_as_it_was_at_the_write(tmp_path, format):
    figure = Figure(figsize=(2, 1), dpi=50, facecolor="blue")
    figure.add_axes((0, 0, 0.5, 1), facecolor="red")
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"x": ss.Image(figure, format=format)})
        figure.clear()
    pixels = ss.Reader(tmp_path).get("x", 0).read()
    assert pixels.shape == (50, 100, 3)
    np.testing.assert_allclose(pixels[25, [25, 75]], [[255, 0, 0], [0, 0, 255]], atol=3)


def test_a_transparent_figure_keeps_its_alpha(tmp_path):
    pixels = round_trip(tmp_path, ss.Image(Figure(figsize=(1, 1), dpi=10, facecolor="none"))).read()
    assert pixels.shape == (10, 10, 4) and not pixels[..., 3].any()
