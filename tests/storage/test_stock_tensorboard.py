"""TensorBoard's own dashboards on a live run."""

import argparse
import importlib

import numpy as np
import pytest

import summarystore as ss
from summarystore_tensorboard import Loader
from support import damage
from support.buckets import slow
from support.tensorboard import tensorboard

SCALARS = "data/plugin/scalars/scalars"


def wait_for_steps(board, tag, count):
    def has_all(points):
        return [step for _, step, _ in points] == list(range(count))

    board.wait_for(SCALARS, has_all, run="run", tag=tag)


@pytest.mark.slow
def test_tensorboard_without_the_plugin_follows_a_live_run_in_a_bucket(bucket):
    with (
        ss.Writer(f"{bucket.url}/logs/run") as writer,
        tensorboard(f"{bucket.url}/logs", "--load_fast=false", plugin=False) as board,
    ):
        for step in range(3):
            writer.write(step, {"loss": 1.0 / (step + 1), "x": np.zeros(1000)})
            writer.flush()
            wait_for_steps(board, "loss", step + 1)


@pytest.mark.slow
@pytest.mark.parametrize("server", [None, "s3", "gcs"])
def test_with_the_plugin_it_follows_every_writer_of_a_run(server, request, tmp_path):
    logdir = request.getfixturevalue(server).url + "/logs" if server else tmp_path
    with (
        ss.Writer(f"{logdir}/run") as first,
        ss.Writer(f"{logdir}/run") as second,
        tensorboard(logdir, "--load_fast=false") as board,
    ):
        for step in range(2):
            for tag, writer in [("second", second), ("first", first)]:
                writer.write(step, {tag: 1.0})
                writer.flush()
                wait_for_steps(board, tag, step + 1)


@pytest.mark.parametrize("load_fast", [slow("true"), "false"], ids=["rust", "python"])
def test_both_loaders_show_every_scalar_of_a_write(tmp_path, load_fast):
    numbers = {"a": np.float32(0.25), "b": 0.5, "c": 2**40, "d": True, "e": np.float16(3)}
    with ss.Writer(tmp_path / "run") as writer:
        for step in range(3):
            writer.write(step, numbers)
    with tensorboard(tmp_path, f"--load_fast={load_fast}", plugin=False) as board:
        for tag, number in numbers.items():
            points = board.wait_for(SCALARS, lambda found: len(found) == 3, run="run", tag=tag)
            assert [point[1:] for point in points] == [[step, number] for step in range(3)]


@pytest.mark.parametrize("flags", [{"reload_multifile": False}, {}])
def test_a_flag_that_the_user_set_or_that_is_gone_is_left_alone(stub, flags):
    namespace = argparse.Namespace(**flags)
    Loader().fix_flags(namespace)
    assert vars(namespace) == flags


@pytest.fixture
def stub(monkeypatch):
    module = importlib.import_module("tensorboard.compat.tensorflow_stub.pywrap_tensorflow")
    monkeypatch.setattr(module, "crc32c", module.crc32c)
    return module


def test_the_native_checksum_replaces_the_slow_one_and_still_refuses_damage(
    stub, tmp_path, monkeypatch
):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"x": np.zeros(10_000)})
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[40_000] ^= 1
    file.write_bytes(data)

    Loader().fix_flags(argparse.Namespace())
    monkeypatch.delattr(stub, "crc_update")
    reader = stub.PyRecordReader_New(str(file))
    for _ in [span for span in damage.spans(data) if span[1] <= 40_000]:
        reader.GetNext()
    with pytest.raises(stub.errors.DataLossError):
        reader.GetNext()


@pytest.mark.parametrize("changed", [None, lambda data: 0])
def test_a_checksum_that_is_not_as_expected_is_kept(stub, changed, caplog):
    stub.crc32c = changed
    Loader().fix_flags(argparse.Namespace())
    assert "keeps its own checksum" in caplog.text
    assert stub.crc32c is changed
