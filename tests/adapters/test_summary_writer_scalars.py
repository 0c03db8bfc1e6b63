"""What many calls of `add_scalar` and `add_scalars` cost, in bytes and in open files."""

import json
import resource
import time

import jax
import numpy as np
import pytest

import summarystore as ss


def test_the_scalars_of_a_step_take_under_twice_the_47_bytes_of_tensorboardx(tmp_path):
    values = np.random.default_rng(0).random((300, 8), np.float32)
    with ss.SummaryWriter(tmp_path) as writer:
        for step, row in enumerate(values):
            for column, value in enumerate(row):
                writer.add_scalar(f"train/m{column}", value, step)

    assert sum(file.stat().st_size for file in tmp_path.iterdir()) / values.size < 2 * 47
    reader = ss.Reader(tmp_path)
    stored = [summary.read() for summary in reader.summaries(tag="train/m5")]
    np.testing.assert_array_equal(stored, values[:, 5], strict=True)
    assert len(reader.summaries()) == values.size and reader.verify() == []


def test_scalars_that_share_a_record_keep_their_dtypes_order_and_repeats(tmp_path):
    written = [("z", np.float16(0.5)), ("a", 2**60 + 1), ("z", 0.1), ("m", True), ("z", 3.0)]
    with ss.SummaryWriter(tmp_path) as writer:
        for tag, value in written:
            writer.add_scalar(tag, value, 7)

    reader = ss.Reader(tmp_path)
    stored = [(each.tag, each.read().dtype, each.read()) for each in reader.summaries()]
    expected = [(tag, np.asarray(value).dtype, value) for tag, value in written]
    assert sorted(stored, key=lambda row: row[0]) == sorted(expected, key=lambda row: row[0])
    assert reader.verify() == []


def test_a_later_scalar_of_a_step_has_its_own_time_also_under_jit(tmp_path):
    with ss.SummaryWriter(tmp_path) as writer:
        compiled = jax.jit(lambda x: writer.add_scalar("compiled", x, 0))
        compiled(1.0)
        writer.add_scalar("eager", 1.0, 0)
        time.sleep(0.06)
        later = time.time()
        writer.add_scalar("eager", 2.0, 0)
        compiled(2.0)

    for tag in ("eager", "compiled"):
        assert max(each.wall_time for each in ss.Reader(tmp_path).summaries(tag=tag)) >= later


@pytest.fixture
def few_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_keys_than_files_become_tags_of_the_main_run(tmp_path, few_files):
    run = tmp_path / "run"
    with pytest.warns(RuntimeWarning, match="ulimit") as warned, ss.SummaryWriter(run) as writer:
        for step in range(2):
            writer.add_scalars("recall", {f"c{i}": i + step for i in range(600)}, step, 5.0 + step)
            writer.add_scalars("loss", {"train": 0.5}, step)
        assert list(writer.all_writers) == [str(run), f"{run}/loss_train"]
        writer.export_scalars_to_json(tmp_path / "out.json")

    reader = ss.Reader(run)
    assert len(warned) == 1 and len(reader.summaries(run=".")) == 1200
    assert reader.get("recall/c599", 1, run=".").read() == 600
    assert reader.get("loss", 1, run="loss_train").read() == 0.5
    exported = json.loads((tmp_path / "out.json").read_text())
    assert exported[f"{run}/recall_c599"] == [[5.0, 0, 599], [6.0, 1, 600]]
