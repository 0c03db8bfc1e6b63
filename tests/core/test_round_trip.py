"""What is written comes back, bit for bit."""

import collections
import dataclasses
import io
import math
import pickle

import numpy as np
import pytest

import summarystore as ss
from support.arrays import DTYPES, ML_DTYPES, assert_same_bits, random_bits
from support.logs import round_trip


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_bits_of_every_dtype_and_rank_come_back(tmp_path, dtype):
    rng = np.random.default_rng(0)
    shapes = [(), (1,), (1000,), (0,), (3, 0, 2), (4, 5, 6), (1, 2) * 5]
    arrays = {str(shape): random_bits(rng, dtype, shape) for shape in shapes}
    arrays.update({f"scalar {i}": random_bits(rng, dtype, ()) for i in range(50)})
    with ss.Writer(tmp_path) as writer:
        writer.write(0, arrays)

    reader = ss.Reader(tmp_path)
    for tag, array in arrays.items():
        summary = reader.get(tag, 0)
        assert_same_bits(summary.read(), array)
        assert summary.kind == ("tensor" if array.ndim or "complex" in dtype.name else "scalar")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_plain_numpy_loads_the_npy_of_every_dtype(tmp_path, dtype):
    array = random_bits(np.random.default_rng(1), dtype, (20, 50))
    ss.extract(stored_at(tmp_path / "log", array), tmp_path / "out")

    loaded = np.load(tmp_path / "out/x/00000007.npy", allow_pickle=False)
    assert loaded.dtype.kind in "biufc" and loaded.dtype.name not in ML_DTYPES
    with np.errstate(all="ignore"):
        assert_same_bits(loaded, array.astype(loaded.dtype) if dtype.name in ML_DTYPES else array)


def stored_at(folder, value):
    round_trip(folder, value)
    return folder


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::-1, ::3],
        lambda a: np.asfortranarray(a),
        lambda a: np.broadcast_to(a[0], (3, 1100)),
        lambda a: a.astype(">f4"),
        lambda a: a.astype(">c8")[:, ::2],
        lambda a: np.array(a[1, 2], ">f8"),
    ],
)
def test_the_layout_in_memory_does_not_matter(tmp_path, view):
    array = view(np.arange(1200 * 1100, dtype=np.float32).reshape(1200, 1100))
    native = array.astype(array.dtype.newbyteorder("="))
    assert_same_bits(round_trip(tmp_path, array).read(), native)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.1, "float64"),
        (1e300, "float64"),
        (-math.inf, "float64"),
        (2**62 + 1, "int64"),
        (-(2**63), "int64"),
        (2**64 - 1, "uint64"),
        (True, "bool"),
        (np.float32(0.1), "float32"),
        (np.float64(0.1), "float64"),
        (np.int8(-3), "int8"),
    ],
)
def test_a_number_keeps_its_value_and_dtype(tmp_path, value, dtype):
    summary = round_trip(tmp_path, value)
    assert (summary.kind, summary.dtype, summary.shape) == ("scalar", dtype, ())
    assert summary.read().item() == value


@pytest.mark.parametrize(
    "text", ["", "plain", "猫\n\0 <b>", "bad\udcff name", "long " * 10**6], ids=len
)
def test_text_comes_back_as_the_same_str(tmp_path, text):
    summary = round_trip(tmp_path, text)
    assert (summary.kind, summary.shape, summary.read()) == ("text", (), text)
    assert summary.encoded() == text.encode(errors="surrogatepass")


@pytest.mark.parametrize("step", [0, -5, 2**33, 2**63 - 1, -(2**63), np.int32(4), np.array(9)])
def test_any_int64_is_a_step(tmp_path, step):
    with ss.Writer(tmp_path) as writer:
        writer.write(step, {"a": 1.0})
        writer.write(step, {"b": np.ones(2)})
    assert [s.step for s in ss.Reader(tmp_path).summaries()] == [int(step)] * 2


def test_the_path_to_a_leaf_is_its_tag(tmp_path):
    Point = collections.namedtuple("Point", "x y")
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"a": {"b": [1, (2, None)], 3: Point(4, "five")}, "none": None, "e": {}})
    found = {s.tag: s.read() for s in ss.Reader(tmp_path).summaries()}
    assert found == {"a/b/0": 1, "a/b/1/0": 2, "a/3/x": 4, "a/3/y": "five"}


def test_changing_an_array_after_the_write_changes_nothing(tmp_path):
    array, image, names = np.zeros(1 << 20), np.zeros((2, 64, 64, 3), np.uint8), ["a", "b"]
    with ss.Writer(tmp_path) as writer:
        for step in range(20):
            array[:], image[:], names[0] = step, step, str(step)
            writer.write(step, {"x": array, "y": array[3:9], "i": ss.Image(image, names=names)})
    for summary in ss.Reader(tmp_path).summaries():
        assert (summary.read() == summary.step).all()
        assert summary.names in (None, (str(summary.step), "b"))


def test_any_numpy_index_reads_what_numpy_would(tmp_path):
    rng = np.random.default_rng(2)
    array = rng.integers(0, 1 << 60, (3, 700, 900))
    summary = round_trip(tmp_path, array)

    def part(length):
        bounds = [
            None if rng.random() < 0.3 else int(rng.integers(-length - 2, length + 2)) for _ in "ab"
        ]
        return [
            int(rng.integers(-length, length)),
            slice(*bounds),
            slice(*bounds, int(rng.choice([-7, -1, 2, 300]))),
            rng.integers(-length, length, 4),
        ][rng.integers(4)]

    indexes = [
        (),
        ...,
        None,
        (..., 5),
        (0, None, ..., -1),
        [],
        array[..., 0] % 97 == 0,
        [True, False, True],
    ]
    indexes += [tuple(map(part, array.shape[: rng.integers(1, 4)])) for _ in range(150)]
    for index in indexes:
        assert_same_bits(np.asarray(summary.read(index)), np.asarray(array[index]))
    for index in [3, (0, 0, 0, 0), (..., ...), 0.5, [True, False], (0, [700])]:
        with pytest.raises(IndexError):
            summary.read(index)


def test_statistics_cover_finite_values_and_place_the_first_nonfinite(tmp_path):
    array = np.random.default_rng(3).normal(5, 1, (3000, 1000)).astype(np.float32)
    array[2999, 1], array[1500, 17], array[1500, 18] = np.nan, -np.inf, np.nan
    stats, finite = round_trip(tmp_path, array).stats, array[np.isfinite(array)]

    assert (stats.min, stats.max) == (finite.min(), finite.max())
    assert stats.mean == pytest.approx(finite.mean(dtype=np.float64), rel=1e-6)
    assert (stats.nan_count, stats.inf_count, stats.first_nonfinite) == (2, 1, (1500, 17))


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([2**63 - 1, -(2**63) + 1]), (-(2**63) + 1, 2**63 - 1, 0.0, 0, 0, None)),
        (np.full(3, np.nan), (None, None, None, 3, 0, (0,))),
        (np.zeros((0, 2)), (None, None, None, 0, 0, None)),
        (np.full(4, 1.5e308), (1.5e308, 1.5e308, 1.5e308, 0, 0, None)),
        (np.full(4, 2.0**127, np.float32), (2.0**127, 2.0**127, 2.0**127, 0, 0, None)),
        (np.array([3 + 4j, complex(0, np.inf)]), (5.0, 5.0, 5.0, 0, 1, (1,))),
    ],
)
def test_statistics_at_the_edges(tmp_path, array, expected):
    assert dataclasses.astuple(round_trip(tmp_path, array).stats) == expected


def test_a_summary_is_frozen_picklable_and_an_array(tmp_path):
    summary = round_trip(tmp_path, ss.Tensor(np.eye(3), axes=["row", "column"]))
    with pytest.raises(dataclasses.FrozenInstanceError):
        summary.step = 8
    assert pickle.loads(pickle.dumps(summary)) == summary
    assert_same_bits(np.asarray(pickle.loads(pickle.dumps(summary))), np.eye(3))
    assert_same_bits(np.load(io.BytesIO(summary.encoded())), np.eye(3))
    assert summary.attrs == {"axes": ["row", "column"]}
    assert repr(summary) == "<Summary 'x' at step 7 of run '.': tensor float64[3, 3]>"


@pytest.mark.parametrize("varies", [False, True], ids=["alike", "with a tag now and then"])
def test_floats_that_are_encoded_in_batches_come_back_exactly(tmp_path, varies):
    rng = np.random.default_rng(0)
    wide, narrow = random_bits(rng, np.float64, (3000,)), random_bits(rng, np.float32, (3000,))
    with ss.Writer(tmp_path) as writer:
        for step, pair in enumerate(zip(wide, narrow, strict=True)):
            tags = "wide", "other" if varies and step % 500 == 0 else "narrow"
            writer.write(step, dict(zip(tags, pair, strict=True)))

    reader = ss.Reader(tmp_path)
    found = reader.scalars("narrow")
    assert len(found["step"]) == 3000 - 6 * varies
    assert_same_bits(found["value"], narrow[found["step"]])
    assert_same_bits(reader.scalars("wide")["value"], wide)
    assert len({summary.call for summary in reader.summaries()}) == 3000
    assert reader.verify() == []
