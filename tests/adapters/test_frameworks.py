"""The calls that training frameworks make of a `SummaryWriter`, without those frameworks.

They are those of Lightning 2.6's `TensorBoardLogger`, transformers 5's `TensorBoardCallback` and
Accelerate 1's tracker.
"""

import decimal
import fractions
import json
import os

import pytest
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

import summarystore as ss


def lightning_log_hyperparams(writer, lr):
    experiment = HParamsPluginData(experiment={"metric_infos": [{"name": {"tag": "hp_metric"}}]})
    start = HParamsPluginData()
    start.session_start_info.hparams["lr"].number_value = lr
    start.session_start_info.hparams["model/name"].string_value = "mlp"
    end = HParamsPluginData(session_end_info={"status": "STATUS_SUCCESS"})
    writer.add_scalar("hp_metric", -1, None)
    for data in (experiment, start, end):
        metadata = {"plugin_data": {"plugin_name": "hparams", "content": data.SerializeToString()}}
        value = Summary.Value(tag=f"_hparams_/{data.WhichOneof('data')}", metadata=metadata)
        writer._get_file_writer().add_summary(Summary(value=[value]), None)


def test_lightning_fits_and_then_tests_with_the_writer_that_it_closed(tmp_path):
    writer = ss.SummaryWriter(log_dir=str(tmp_path))
    for tag, steps in ("train_loss", range(8)), ("test_loss", [8]):
        lightning_log_hyperparams(writer, 0.25)
        for step in steps:
            writer.add_scalar(tag, 1 / (step + 1), step)
            writer.add_scalar("epoch", step // 4, step)
        writer.flush()
        writer.close()

    reader = ss.Reader(tmp_path)
    assert reader.hparams() == {"lr": 0.25, "model/name": "mlp"}
    assert reader.scalars("train_loss", current=True)["step"].tolist() == list(range(8))
    assert reader.scalars("test_loss", current=True)["value"].tolist() == [1 / 9]


def test_the_hugging_face_trainer_has_settings_and_resumes_from_a_checkpoint(tmp_path):
    for max_steps, steps in (6, range(1, 7)), (8, range(5, 9)):
        writer = ss.SummaryWriter(log_dir=str(tmp_path))
        writer.add_text("args", json.dumps({"max_steps": max_steps, "fsdp": {"xla": False}}))
        writer.add_text("model_config", '{"depth": 2}')
        for step in steps:
            writer.add_scalar("train/loss", float(max_steps), step)
            writer.flush()
        writer.close()

    reader = ss.Reader(tmp_path)
    assert reader.hparams() == {"max_steps": 8, "fsdp.xla": False, "model.depth": 2}
    assert reader.scalars("train/loss", current=True)["value"].tolist() == [6] * 4 + [8] * 4


@pytest.mark.parametrize("text", ["Namespace(lr=0.1)", "[1]"])
def test_another_text_called_args_is_no_settings(tmp_path, text):
    with ss.SummaryWriter(tmp_path) as writer:
        writer.add_text("args", text)
    assert ss.Reader(tmp_path).hparams() == {}


def test_accelerate_stores_settings_without_metrics(tmp_path):
    with ss.SummaryWriter(str(tmp_path)) as writer:
        writer.add_hparams({"lr": 0.5}, metric_dict={})
        writer.add_scalar("loss", 1.0, global_step=None)

    reader = ss.Reader(tmp_path)
    assert [reader.hparams(run) for run in reader.runs()] == [{}, {"lr": 0.5}]


@pytest.mark.parametrize("way", [lambda folder: ".", lambda folder: "../run/", os.path.abspath])
def test_settings_that_are_sent_to_the_main_run_share_its_file(tmp_path, way):
    with ss.SummaryWriter(tmp_path / "run") as writer:
        writer.add_hparams({"lr": 0.5}, {"best": 2.0}, run_name=way(writer.log_dir))
        writer.add_scalar("loss", 1.0, 1)

    assert len(list(tmp_path.rglob("*tfevents*"))) == 1
    reader = ss.Reader(tmp_path / "run")
    assert reader.hparams() == {"lr": 0.5} and set(reader.curves()) == {"best", "loss"}


@pytest.mark.parametrize("number", [2**70, fractions.Fraction(1, 4), decimal.Decimal("0.5")])
def test_a_number_that_no_dtype_holds_is_a_float_as_in_torch(tmp_path, number):
    with ss.SummaryWriter(tmp_path) as writer:
        writer.add_scalar("flops", number, 0)
    assert ss.Reader(tmp_path).get("flops", 0).read() == float(number)
