import io

import numpy as np
import PIL.Image
import pytest

import summarystore as ss
from support.arrays import assert_same_bits, random_bits
from support.logs import round_trip


def pixels(encoded):
    return np.asarray(PIL.Image.open(io.BytesIO(encoded)))


@pytest.mark.parametrize("format", ["png", "raw"])
@pytest.mark.parametrize(
    "shape", [(5, 7), (5, 7, 1), (5, 7, 3), (1, 1, 4), (40, 120, 130, 3)], ids=str
)
def test_pixels_are_exact_as_an_array_and_as_a_png(tmp_path, shape, format):
    data = random_bits(np.random.default_rng(0), np.uint8, shape)
    summary = round_trip(tmp_path, ss.Image(data, format=format))

    assert_same_bits(summary.read(), data)
    for number, item in enumerate(data if data.ndim == 4 else [data]):
        assert summary.extension(number) == ".png"
        assert_same_bits(pixels(summary.encoded(number)).reshape(item.shape), item)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bit_pixels_are_not_narrowed(tmp_path, channels):
    data = random_bits(np.random.default_rng(1), np.uint16, (2, 9, 11, channels))
    summary = round_trip(tmp_path, ss.Image(data))

    assert_same_bits(summary.read(), data)
    # Pillow keeps only the high byte of 16-bit colour.
    expected = data[1, ..., 0] if channels == 1 else data[1] >> 8
    np.testing.assert_array_equal(pixels(summary.encoded(1)), expected)


@pytest.mark.filterwarnings("ignore:.*drawn clipped")
def test_a_float_image_is_stored_exactly_and_drawn_clipped(tmp_path):
    data = np.array([[-5, -1, 0, 1, 5, np.nan, np.inf, -np.inf]], np.float32)
    summary = round_trip(tmp_path, ss.Image(data, value_range=(-1, 1)))

    assert_same_bits(summary.read(), data)
    assert pixels(summary.encoded()).tolist() == [[0, 0, 128, 255, 255, 0, 255, 0]]
    assert summary.stats.first_nonfinite == (0, 5)


def test_jpeg_is_close_and_is_kept_as_it_was_encoded(tmp_path):
    data = np.linspace(0, 1, 2 * 32 * 32 * 3).reshape(2, 32, 32, 3)
    summary = round_trip(tmp_path, ss.Image(data, format="jpeg"))

    assert summary.extension(1) == ".jpg"
    assert_same_bits(summary.read(1), pixels(summary.encoded(1)))
    assert np.abs(summary.read() - data * 255).max() < 4


@pytest.mark.parametrize("format", ["png", "raw"])
def test_ids_pick_names_and_padding_is_not_stored(tmp_path, format):
    data = random_bits(np.random.default_rng(2), np.uint8, (5, 4, 4, 3))
    image = ss.Image(data, names=["a", "b", "猫"], ids=np.array([2, -1, 0, 1, -1]), format=format)
    summary = round_trip(tmp_path, image)

    assert summary.names == ("猫", "a", "b")
    assert_same_bits(summary.read(), data[[0, 2, 3]])
    assert_same_bits(pixels(summary.encoded("a")), data[2])


@pytest.mark.parametrize("names", [["a"], {0: "a"}, lambda number: ["a"][abs(number)]])
def test_an_id_without_a_name_is_stored_under_its_number(tmp_path, names):
    image = ss.Image(np.zeros((3, 2, 2, 3), np.uint8), names=names, ids=[0, 9, -2])
    with pytest.warns(RuntimeWarning, match="'x'.*have no name"):
        assert round_trip(tmp_path, image).names == ("a", "9", "-2")


def test_without_names_an_id_is_the_name(tmp_path):
    image = ss.Image(np.zeros((2, 2, 2, 3), np.uint8), ids=np.array([2**40, 5]))
    assert round_trip(tmp_path, image).names == (str(2**40), "5")


@pytest.mark.parametrize(
    ("shape", "ids", "expected"),
    [
        ((0, 4, 4, 3), None, (0, 4, 4, 3)),
        ((2, 0, 4, 3), None, (2, 0, 4, 3)),
        ((0, 0), None, (0, 0)),
        ((2, 4, 4, 3), [-1, -1], (0, 4, 4, 3)),
        ((4, 4, 3), -1, (0, 4, 4, 3)),
    ],
)
def test_empty_images_are_stored(tmp_path, shape, ids, expected):
    summary = round_trip(tmp_path, ss.Image(np.zeros(shape, np.uint8), ids=ids))
    assert summary.read().shape == summary.shape == expected
