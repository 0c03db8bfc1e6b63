"""Rows of statistics: where they show, and that the index and the blocks agree."""

import collections
import random

import numpy as np
import pytest

import summarystore as ss
from support import damage, internals, logs
from support.command import run, run_json
from support.extraction import names, points


@pytest.fixture
def watched(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(4):
            for layer in range(2):
                x = np.array([0, 3, -4, np.nan if step + layer > 3 else 1], np.float32) * (step + 1)
                writer.write(step, {"act": x}, at=layer, stats_every=1, every=2)
            writer.write(step, {"only": np.arange(3)}, stats_every=2, every=None)
    return ss.Reader(tmp_path)


def test_statistics_have_one_row_for_each_write(watched):
    found = watched.statistics("act")
    assert list(found) == [
        "step",
        "at",
        "min",
        "max",
        "mean",
        "rms",
        "zero_fraction",
        "nan_count",
        "inf_count",
    ]
    assert found["step"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert found["at"].tolist() == [[0], [1]] * 4
    assert found["min"].tolist() == [-4, -4, -8, -8, -12, -12, -16, -16]
    np.testing.assert_allclose(found["rms"][[0, 7]], [np.sqrt(26 / 4), 4 * np.sqrt(25 / 3)], 1e-6)
    assert found["zero_fraction"].tolist() == [0.25] * 8
    assert found["nan_count"].tolist() == [0] * 7 + [1]

    both = watched.statistics(["only", "act"], steps=range(2, 4))
    assert both["tag"].tolist() == ["act", "act", "only", "act", "act"]
    assert both["at"].tolist() == [[0], [1], [-1], [0], [1]]


def test_rows_alone_are_listed_but_are_no_summaries(watched):
    assert watched.tags() == ["act", "only"]
    assert [(i.tag, i.kind, i.count, i.nonfinite) for i in watched.describe()] == [
        ("act", "statistics", 8, 1),
        ("act", "tensor", 4, 0),
        ("only", "statistics", 2, 0),
    ]
    assert (watched.steps("act").tolist(), watched.steps("only").tolist()) == ([0, 1, 2, 3], [0, 2])
    assert [s.step for s in watched.summaries()] == [0, 0, 2, 2]
    assert (len(watched.items("act")), len(watched.items("only"))) == (4, 0)
    with pytest.raises(KeyError, match="Only statistics"):
        watched.get("act", 1)
    by_kind = watched.summaries(tag="act", at=1, kind=["tensor", "statistics"])
    assert [s.kind for s in by_kind] == ["tensor", "statistics"] * 2


def test_the_first_nan_can_be_a_row_of_statistics(watched):
    (first,) = watched.first_nonfinite()
    assert (first.kind, first.tag, first.step, first.at) == ("statistics", "act", 3, (1,))
    assert (first.shape, first.dtype, first.stats.nan_count) == ((4,), np.float32, 1)
    assert first.order > watched.summaries(steps=3, kind="statistics")[0].order
    with pytest.raises(ss.SummaryStoreError, match="Only statistics of 'act'"):
        first.read()


def test_an_expected_inf_is_counted_and_is_no_finding(tmp_path):
    mask = np.array([0, -np.inf])
    with ss.Writer(tmp_path) as writer:
        for step, x in enumerate([mask, mask, np.append(mask, np.nan)]):
            writer.write(step, {"mask": x}, stats_every=1, every=2, on_nonfinite="nan")
    reader = ss.Reader(tmp_path)
    (first,) = reader.first_nonfinite()
    assert (first.step, first.ignores_inf, first.stats.first_nonfinite) == (2, True, (2,))
    assert reader.statistics("mask")["inf_count"].tolist() == [1, 1, 1]
    assert {(info.nonfinite, info.ignores_inf) for info in reader.describe()} == {(1, True)}


def test_every_stored_value_has_a_row_with_nan_for_what_is_not_known(tmp_path):
    large = np.zeros(3 << 20, np.float32)
    large[-1] = 6
    values = {"s": -2.0, "nan": np.nan, "large": large, "text": "a", "h": ss.Histogram(large[-4:])}
    with ss.Writer(tmp_path / "ours") as writer:
        writer.write(0, values)
    theirs = damage.tensor("t", "DT_FLOAT", [2], float_val=[1, 3])
    logs.saved(tmp_path / "theirs", damage.version() + damage.record(0, theirs))
    reader = ss.Reader(tmp_path)

    def row(tag):
        found = reader.statistics(tag)
        assert found["at"].shape == (1, 0)
        return [found[name].item() for name in ("max", "rms", "zero_fraction", "nan_count")]

    nan = np.nan
    np.testing.assert_equal(row("s"), [-2, 2, 0, 0])
    np.testing.assert_equal(row("nan"), [nan, nan, 0, 1])
    np.testing.assert_allclose(row("large"), [6, 6 / large.size**0.5, 1 - 1 / large.size, 0])
    np.testing.assert_equal(row("text"), [nan, nan, nan, 0])
    np.testing.assert_equal(row("t"), [3, nan, nan, 0])
    assert row("h")[0] == 6


def test_a_damaged_block_is_a_warning_and_a_loss_and_the_rest_is_given(tmp_path):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"large": np.zeros(9 << 20, np.uint8)})  # So that opening checks nothing.
        for step in range(2):
            writer.write(step, {"x": np.ones(2)}, every=None, stats_every=1)
            writer.flush()
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    _, end = next(
        s for s in damage.spans(bytes(data)) if b'"statistics"' in data[s[0] : s[0] + 300]
    )
    data[end - 6] ^= 1
    file.write_bytes(data)
    reader = ss.Reader(tmp_path)

    with pytest.warns(RuntimeWarning, match="rows of statistics are lost"):
        assert reader.statistics("x")["step"].tolist() == [1]
    assert [loss.end for loss in reader.losses] == [end]


@pytest.mark.slow
def test_statistics_are_read_from_a_bucket(s3):
    with ss.Writer(s3.url, storage_options=s3.options) as writer:
        for step in range(3):
            writer.write(step, {"x": np.full(2, step)}, every=None, stats_every=1)
            writer.flush()
    assert ss.Reader(s3.url, storage_options=s3.options).statistics("x")["max"].tolist() == [
        0,
        1,
        2,
    ]


Write = collections.namedtuple("Write", "step number job tag at has_nan")


def random_jobs(folder, rng):
    """Three jobs that each go back, and write some of the tags at uneven steps."""
    writes = []
    for job in range(3):
        step, tags = rng.randrange(-3, 12), rng.sample("abcd", 3)
        with ss.Writer(folder) as writer:
            for _ in range(40):
                step += rng.choice([0, 0, 1, 1, 3])
                at, has_nan = rng.choice([(), (0,), (1,)]), rng.random() < 0.05
                write = Write(step, len(writes), job, rng.choice(tags), at, has_nan)
                # Both the greatest value and the length tell which write it was.
                x = np.array([np.nan if has_nan else 0, *range(write.number + 1)])
                writer.write(step, {write.tag: x}, at=at, every=None, stats_every=1)
                writes.append(write)
                if rng.random() < 0.15:
                    writer.flush()
    return sorted(writes)


def selected(writes, tags, steps, latest, current):
    def is_abandoned(w):
        return any(o.job > w.job and o.step <= w.step for o in writes)

    found = [w for w in writes if w.tag in tags and w.step in steps]
    found = [w for w in found if not (current and is_abandoned(w))]
    return sorted({(w.tag, w.step, w.at): w for w in found}.values()) if latest else found


@pytest.mark.parametrize("seed", range(5))
def test_any_selection_of_rows_is_what_a_list_of_the_writes_gives(tmp_path, monkeypatch, seed):
    internals.set_limit(monkeypatch, "rows of statistics in a window", 10)
    rng = random.Random(seed)
    writes, reader = random_jobs(tmp_path, rng), ss.Reader(tmp_path)
    spellings = {
        "-9:99": range(-9, 99),
        "5:25": range(5, 25),
        "0:99:2": range(0, 99, 2),
        "7,8,20": [7, 8, 20],
    }
    for _ in range(12):
        tags = rng.sample(reader.tags(), 2)
        latest, current = rng.random() < 0.3, rng.random() < 0.5
        spelled, steps = rng.choice([*spellings.items()])
        expected = selected(writes, tags, steps, latest, current)
        filters = {"tag": tags, "steps": steps, "current": current}

        found = reader.summaries(kind="statistics", latest=latest, **filters)
        assert [summary.stats.max for summary in found] == [w.number for w in expected]
        assert reader.steps(**filters).tolist() == sorted({w.step for w in expected})
        if not latest:
            assert reader.statistics(**filters)["max"].tolist() == [w.number for w in expected]
            first = [w.step for w in expected if w.has_nan][:1]
            assert [s.step for s in reader.first_nonfinite(**filters)][:1] == first

        if not expected:
            continue  # `ls` refuses a selection with nothing in it.
        flags = [f"--steps={spelled}", *["--latest"] * latest, *["--current"] * current]
        listed = run_json("ls", tmp_path, *(f"--tag={tag}" for tag in tags), *flags)["tags"]
        columns = "count", "first_step", "last_step", "nonfinite", "shape"
        by_tag = [[w for w in expected if w.tag == tag] for tag in sorted(tags)]
        assert [[row[column] for column in columns] for row in listed] == [
            [len(of), of[0].step, of[-1].step, sum(w.has_nan for w in of), [of[-1].number + 2]]
            for of in by_tag
            if of
        ]


def test_statistics_that_are_read_in_many_windows_join_up(tmp_path, monkeypatch):
    internals.set_limit(monkeypatch, "rows of statistics in a window", 1)
    with ss.Writer(tmp_path) as writer:
        for step, at in enumerate([None, None, 4, (5, 6), None]):
            writer.write(step, {f"x{step}": np.full(2, step)}, at=at, every=None, stats_every=1)
            writer.flush()
    found = ss.Reader(tmp_path).statistics(run="*")
    assert (found["max"].tolist(), found["run"].tolist()) == ([0, 1, 2, 3, 4], ["."] * 5)
    assert found["tag"].tolist() == ["x0", "x1", "x2", "x3", "x4"]
    assert found["at"].tolist() == [[-1, -1], [-1, -1], [4, -1], [5, 6], [-1, -1]]


def test_thinning_keeps_the_first_and_last_step_of_rows_and_of_arrays(tmp_path):
    log, out = tmp_path / "log", tmp_path / "out"
    with ss.Writer(log) as writer:
        for step in range(1, 10):
            writer.write(step, {"x": np.ones(2)}, every=2, stats_every=1)

    listed = run_json("ls", log, "--at-most", 3)["tags"]
    assert [(row["kind"], row["count"]) for row in listed] == [("statistics", 3), ("tensor", 3)]
    assert run("extract", log, out, "--at-most", 3).status == 0
    assert names(out / "x") == ["00000002.npy", "00000006.npy", "00000008.npy"]
    assert [int(row["step"]) for row in points(out / "statistics.csv")] == [1, 2, 5, 6, 8, 9]
