"""Rows of statistics are right, small, and found through the index."""

import math
import time

import numpy as np
import pytest

import summarystore as ss
from summarystore._format import (
    dtypes,
    framing,
    statistics,
    stats,
)
from summarystore._format.records import (
    Row,
    StepStatistics,
)
from summarystore._write import log as log_module
from support import second_reader
from support.random_records import opened, pick, plain_call, random_statistics, tables_of, written


@pytest.mark.parametrize("seed", range(2))
def test_blocks_hold_every_row_and_the_index_counts_them(tmp_path, seed):
    given = list(random_statistics(np.random.default_rng(seed)))
    expected, nonfinite = [], []
    for each in given:
        call = each.call
        for row, numbers in zip(each.rows, each.values.tolist(), strict=True):
            place = call.at + row.at, (call.id + row.offset) % 2**64, call.order[0] + row.offset
            expected.append((row.tag, call.step, *place, numbers))
            if numbers[5] or (numbers[6] and not row.ignores_inf):
                nonfinite.append((row.tag, call.step))
    path = written(tmp_path, given)
    found = [(*row[:5], list(row[5])) for row in second_reader.statistics(tmp_path)]
    assert sorted(found) == sorted(expected)

    tables, data = tables_of(path), path.read_bytes()
    assert len(tables.blocks) > 1
    for listed in tables.blocks:
        block = statistics.read(framing.unframe(data[listed["offset"] :][: listed["size"]]))
        tags = tables.tags(listed["tags"])
        assert [(c.step, c.at, c.id, *c.order) for c in map(block.call_of, range(len(block)))] == [
            row[1:5] for row in expected if row[0] in tags
        ]
        assert listed["nonfinite_step"] == min([s for t, s in nonfinite if t in tags], default=0)
        for tag, tally in zip(tags, tables.tally(listed).tolist(), strict=True):
            steps = [row[1] for row in expected if row[0] == tag]
            extent = len(steps), len(set(steps)), min(steps), max(steps), math.gcd(*np.diff(steps))
            assert tally[:7] == (*extent, 0, [t for t, _ in nonfinite].count(tag))


@pytest.mark.parametrize(("tags", "steps"), [(1, 100), (5, 13), (1000, 1), (1000, 20)])
def test_a_row_of_statistics_takes_at_most_64_bytes(tmp_path, tags, steps):
    """`steps` are those between two flushes. Random float64 values are the worst case."""
    rng, log = np.random.default_rng(0), opened(tmp_path)
    rows = tuple(
        Row(tag=f"act/block_{n}/mlp/Dense_0", dtype="float32", shape=(8, 64), offset=n)
        for n in range(tags)
    )
    for step in range(10 * steps):
        values = np.append(rng.normal(size=(tags, 4)), rng.integers(0, [99, 1, 1], (tags, 3)), 1)
        call = plain_call(step, step * tags, time.time())
        log.add(StepStatistics(call=call, rows=rows, values=values))
        if step % steps == steps - 1:
            log.sync()
    log.close()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 64 * tags * 10 * steps


def test_rows_of_statistics_reach_a_live_reader_without_a_flush(tmp_path, monkeypatch):
    log = opened(tmp_path)
    log.add(next(random_statistics(np.random.default_rng(0))))
    log.push()
    assert not len(tables_of(tmp_path).blocks)

    assert 0 < log.secs_to_push() <= 5
    due = time.monotonic() + 5
    monkeypatch.setattr(log_module.time, "monotonic", lambda: due)
    log.push()
    assert len(tables_of(tmp_path).blocks) == 1
    assert log.secs_to_push() == math.inf
    log.close()


def test_a_damaged_block_is_a_loss_that_names_its_tags(tmp_path):
    path = written(tmp_path, random_statistics(np.random.default_rng(0)))
    tables, data = tables_of(path), bytearray(path.read_bytes())
    data[tables.blocks[1]["offset"] + 500] ^= 1
    path.write_bytes(data)

    assert {loss.tag for loss in ss.Reader(path).losses} == {*tables.tags(tables.blocks[1]["tags"])}
    assert len(tables_of(path).blocks) == len(tables.blocks) - 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", [np.float32, np.float64, "bfloat16", np.int8, np.complex64])
def test_a_row_of_statistics_agrees_with_long_doubles(dtype, seed):
    rng, dtype = np.random.default_rng(seed), dtypes.from_name(np.dtype(dtype).name)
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
        np.testing.assert_allclose(stats.row(array), np.array(measured + counts, float), rtol=1e-6)


@pytest.mark.parametrize("odd_one", [None, 0.0, -0.0, 7.0, -7.0, np.nan, -np.nan, -np.inf])
@pytest.mark.parametrize("signs", [[1], [-1], [1, -1]])
def test_bfloat16_is_measured_as_its_float32_is_whatever_the_signs(signs, odd_one):
    rng = np.random.default_rng(0)
    values = rng.uniform(1, 2, 1024) * rng.choice(signs, 1024)
    if odd_one is not None:
        values[rng.integers(1024)] = odd_one
    array = values.astype(dtypes.from_name("bfloat16"))
    np.testing.assert_allclose(stats.row(array), stats.row(array.astype(np.float32)), rtol=1e-12)
