"""Rows of statistics are right, small, and found through the index."""

import dataclasses
import math
import time

import ml_dtypes
import numpy as np
import pytest

import summarystore as ss
from support import scripts, second_reader, second_writer
from support.command import run
from support.indexes import assert_index_matches_headers

ROWS_ONLY = {"every": None, "stats_every": 1}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_blocks(rng, tags=40, steps=60):
    """A block for each step, with some of the tags. The ids wrap around at step 0."""
    for step in range(steps):
        at = pick(rng, [[], [5]])
        arrays = [
            [f"layer{n % tags}", "bfloat16", [2, n], [*at, n // tags], n, n % 3 == 0]
            for n in pick(rng, [range(2 * tags), range(2 * tags), range(1), range(7, 20)])
        ]
        values = rng.normal(size=(len(arrays), 7)).astype(pick(rng, [np.float32, float]))
        values[:, 4:] = rng.random((len(arrays), 3)) < 0.02
        call = {"step": 3 * step, "wall_time": step, "clock": step, "order": step * 99}
        call["id"] = (step * 99 - 50) % 2**64
        cells = [{"call": 0, "array": n, "values": row} for n, row in enumerate(values)]
        yield second_writer.block([call], cells, arrays)


def write_random_rows(folder, seed, tags=40, steps=60):
    """Returns the file, and the tag and step of each row that counts as non-finite."""
    rng, nonfinite = np.random.default_rng(seed), []
    with ss.Writer(folder, max_nonfinite=0) as writer:
        for step in range(0, 3 * steps, 3):
            for n in pick(rng, [range(2 * tags), range(2 * tags), range(1), range(7, 20)]):
                tag, odd_one = f"layer{n % tags}", pick(rng, [np.nan, np.inf, *[0] * 48])
                options = ROWS_ONLY | ({} if n % 3 else {"on_nonfinite": "nan"})
                writer.write(
                    step, {tag: np.append(rng.random(3), odd_one)}, at=n // tags, **options
                )
                if np.isnan(odd_one) or (odd_one and n % 3):
                    nonfinite.append((tag, step))
    (path,) = folder.iterdir()
    return path, nonfinite


def rows_of(folder):
    return sorted((*row[:5], list(row[5])) for row in second_reader.statistics(folder))


@pytest.mark.parametrize("seed", range(2))
def test_any_rows_are_read_and_copied_as_they_were_given(tmp_path, seed):
    given, copy = tmp_path / "given", tmp_path / "copy"
    second_writer.write(given, random_blocks(np.random.default_rng(seed)))
    assert run("repair", given, copy).status == 0

    expected = rows_of(given)
    assert rows_of(copy) == expected
    assert_index_matches_headers(*copy.iterdir())
    by_index, by_scan = (
        [dataclasses.replace(info, size_bytes=0) for info in ss.Reader(folder).describe()]
        for folder in (copy, given)
    )
    assert by_index == by_scan
    summaries = ss.Reader(copy).summaries(kind="statistics")
    assert sorted((s.tag, s.step, s.at, *s.order, s.stats.mean) for s in summaries) == [
        (tag, step, at, order, values[2]) for tag, step, at, _, order, values in expected
    ]


@pytest.mark.parametrize("seed", range(2))
def test_the_index_counts_the_rows_of_each_block(tmp_path, monkeypatch, seed):
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: 0.0)  # So each tag is in one block.
        path, nonfinite = write_random_rows(tmp_path, seed)
    rows = rows_of(tmp_path)

    assert_index_matches_headers(path)
    *_, blocks = second_reader.index(path)
    assert len(blocks) > 1
    for block in blocks:
        tags = block["tags"]
        assert block["nonfinite_step"] == min([s for t, s in nonfinite if t in tags], default=0)
        for tag, tally in zip(tags, block["tally"], strict=True):
            steps = [row[1] for row in rows if row[0] == tag]
            ends = min(steps) - block["first_step"], max(steps) - block["last_step"]
            extent = len(steps), len(set(steps)), *ends, math.gcd(*np.diff(steps))
            assert tally[:7] == [*extent, 0, [t for t, _ in nonfinite].count(tag)]


@pytest.mark.parametrize(
    ("tags", "steps", "flushes"), [(1, 100, 10), (5, 13, 10), (1000, 1, 10), (1000, 20, 1)]
)
def test_a_row_of_statistics_takes_at_most_64_bytes(tmp_path, tags, steps, flushes):
    """`steps` are those between two flushes. Random float64 values are the worst case."""
    rng, names = np.random.default_rng(0), [f"act/block_{n}/mlp/Dense_0" for n in range(tags)]
    with ss.Writer(tmp_path) as writer:
        for step in range(flushes * steps):
            arrays = rng.normal(size=(tags, 8, 16))
            arrays[rng.random(arrays.shape) < rng.random((tags, 1, 1)) * 0.7] = 0
            writer.write(step, dict(zip(names, arrays, strict=True)), **ROWS_ONLY)
            if step % steps == steps - 1:
                writer.flush()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 64 * tags * flushes * steps


def test_rows_of_statistics_reach_a_live_reader_without_a_flush(tmp_path, monkeypatch):
    def tags():
        return ss.Reader(tmp_path, live=True).tags()

    now = float(math.ceil(time.monotonic()))
    with ss.Writer(tmp_path) as writer:
        monkeypatch.setattr(time, "monotonic", lambda: now)
        writer.write(0, {"row": np.ones(2)}, **ROWS_ONLY)
        writer.write(0, {"scalar": 1.0})
        scripts.eventually(tags)
        assert tags() == ["scalar"]

        # The row may wait for 5 s. With a tenth of a second left, the writer is given nothing more.
        monkeypatch.setattr(time, "monotonic", lambda: now + 4.9)
        writer.write(0, {"second scalar": 1.0})
        scripts.eventually(lambda: "second scalar" in tags())
        monkeypatch.setattr(time, "monotonic", lambda: now + 5)
        scripts.eventually(lambda: "row" in tags())


def test_a_damaged_block_is_a_loss_that_names_its_tags(tmp_path):
    path, _ = write_random_rows(tmp_path, 0, steps=20)
    *_, blocks = second_reader.index(path)
    data = bytearray(path.read_bytes())
    data[blocks[1]["offset"] + 500] ^= 1
    path.write_bytes(data)
    reader = ss.Reader(path)

    assert {loss.tag for loss in reader.losses} == {*blocks[1]["tags"]}
    assert len(reader.statistics()["step"]) == sum(
        tally[0] for block in blocks if block is not blocks[1] for tally in block["tally"]
    )


def stored_rows(folder, arrays):
    """The seven numbers of the row that each array gets."""
    with ss.Writer(folder) as writer:
        for step, array in enumerate(arrays):
            writer.write(step, {"x": array}, **ROWS_ONLY)
    return [row[5] for row in rows_of(folder)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.int8, np.complex64]
)
def test_a_row_of_statistics_agrees_with_long_doubles(tmp_path, dtype, seed):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    arrays, expected = [], []
    for size in (1, 100, 20_480, 1_100_000 * (not seed) + 3):
        scale = (
            50
            if dtype.kind == "i"
            else pick(rng, [1, 1e-30, 1e30, 1e300 if dtype == np.float64 else 1])
        )
        values = rng.uniform(-1, 2, size) * scale * (rng.random(size) < 0.9)
        if seed and dtype.kind != "i":
            values[rng.integers(size, size=2)] = np.nan, np.inf
        array = values.astype(dtype)
        wide = np.abs(array.astype(complex)) if dtype.kind == "c" else array.astype(np.longdouble)
        finite = wide[np.isfinite(wide)].astype(np.longdouble)
        measured = [np.nan] * 4
        if finite.size:
            measured = [finite.min(), finite.max(), finite.mean(), np.sqrt(np.mean(finite**2))]
        counts = [np.sum(test) for test in (wide == 0, np.isnan(wide), np.isinf(wide))]
        arrays.append(array)
        expected.append(np.array(measured + counts, float))
    np.testing.assert_allclose(stored_rows(tmp_path, arrays), expected, rtol=1e-6)


@pytest.mark.parametrize("odd_one", [None, 0.0, -0.0, 7.0, -7.0, np.nan, -np.nan, -np.inf])
@pytest.mark.parametrize("signs", [[1], [-1], [1, -1]])
def test_bfloat16_is_measured_as_its_float32_is_whatever_the_signs(tmp_path, signs, odd_one):
    rng = np.random.default_rng(0)
    values = rng.uniform(1, 2, 1024) * rng.choice(signs, 1024)
    if odd_one is not None:
        values[rng.integers(1024)] = odd_one
    array = values.astype(ml_dtypes.bfloat16)
    narrow, wide = stored_rows(tmp_path, [array, array.astype(np.float32)])
    np.testing.assert_allclose(narrow, wide, rtol=1e-12)
