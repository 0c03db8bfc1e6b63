"""What a restart abandons, and how a run ends."""

import shutil
import time

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

import summarystore as ss
from support import corpus, damage, logs


def job(folder, value, steps, tags=("loss",), restart=None, **options):
    with ss.Writer(folder) as writer:
        if restart is not None:
            writer.mark_restart(restart)
        for step in steps:
            writer.write(step, dict.fromkeys(tags, value), **options)


def points(reader, tag="loss", **options):
    found = reader.scalars(tag, **options)
    return list(zip(found["step"].tolist(), found["value"].tolist(), strict=True))


def kept(folder, tag):
    return ss.Reader(folder).steps(tag, current=True).tolist()


def test_a_restart_abandons_every_tag_from_the_step_that_it_went_back_to(tmp_path):
    job(tmp_path, 1, range(6), ["loss", "other"], wall_time=4e9)
    job(tmp_path, 2, [4, 5, 6], wall_time=1.0)
    job(tmp_path, 3, [3, 4])
    reader = ss.Reader(tmp_path)

    assert points(reader, current=True) == [(0, 1), (1, 1), (2, 1), (3, 3), (4, 3)]
    assert len(points(reader)) == 11 and kept(tmp_path, "other") == [0, 1, 2]
    assert reader.statistics("loss", current=True)["max"].tolist() == [1, 1, 1, 3, 3]
    assert len(reader.summaries(current=True)) == len(reader.frame(current=True)) == 8
    status = reader.status()
    assert (status.abandoned, status.end) == (9, "finished")
    assert [points(reader, job=each)[0] for each in status.jobs] == [(0, 1), (4, 2), (3, 3)]


def test_answers_are_about_the_current_job_and_data_is_everything(tmp_path):
    for steps, bad in (range(8), 7), (range(5, 20), None):
        with ss.Writer(tmp_path) as writer:
            for step in steps:
                grad = np.full(3, np.nan if step == bad else 1)
                writer.write(step, {"loss": 1.0})
                writer.write(step, {"grad": grad}, every=10, on_nonfinite=True)
    reader = ss.Reader(tmp_path)
    assert (reader.first_nonfinite(), reader.growth()) == ([], None)
    assert [each.step for each in reader.first_nonfinite(current=False)] == [7]
    assert (reader.steps("grad").tolist(), kept(tmp_path, "grad")) == ([0, 7, 10], [0, 10])


@pytest.mark.parametrize("resumed", [range(5, 12), range(0), range(0, 12, 4), range(1)])
def test_settings_at_step_0_do_not_move_the_step_of_a_restart(tmp_path, resumed):
    for value, steps in (1, range(8)), (2, resumed):
        with ss.Writer(tmp_path) as writer:
            writer.write(0, {"config": ss.HParams({"job": value}), "size": 7})
            for step in steps:
                writer.write(step, {"loss": value})
    before = [(step, 1) for step in range(resumed[0] if resumed else 8)]
    assert points(ss.Reader(tmp_path), current=True) == before + [(step, 2) for step in resumed]


def test_a_curve_that_is_also_written_at_step_0_does_not_move_it_either(tmp_path):
    job(tmp_path, 1, range(8))
    job(tmp_path, 2, [0, 5, 6])
    assert kept(tmp_path, "loss") == list(range(7))


def test_a_tag_that_counts_epochs_is_replaced_from_its_own_step(tmp_path):
    for steps in range(50), range(30, 40):
        with ss.Writer(tmp_path) as writer:
            for step in steps:
                writer.write(step, {"loss": 1.0})
                if step % 10 == 0:
                    writer.write(step // 10, {"epoch_loss": 1.0})
    assert (kept(tmp_path, "loss"), kept(tmp_path, "epoch_loss")) == ([*range(40)], [0, 1, 2, 3])


@pytest.mark.parametrize("resumed", [30, 50])
def test_a_tag_that_counts_tokens_is_replaced_from_its_own_step(tmp_path, resumed):
    for steps in range(50), range(resumed, 60):
        with ss.Writer(tmp_path) as writer:
            for step in steps:
                writer.write(step, {"loss": 1.0})
                writer.write(step * 4096, {"loss_by_tokens": 1.0})
    assert points(ss.Reader(tmp_path), "loss_by_tokens", current=True) == [
        (step * 4096, 1) for step in range(60)
    ]


def test_a_restart_abandons_the_jobs_that_went_on_from_its_steps(tmp_path):
    for steps in range(10), range(10, 20), range(5, 7):
        job(tmp_path, np.ones(2), steps, every=None, stats_every=1)
    assert kept(tmp_path, "loss") == list(range(7))


@pytest.mark.parametrize("trainer_evaluates", [False, True])
def test_evaluations_of_checkpoints_in_any_order_restart_nothing(tmp_path, trainer_evaluates):
    with ss.Writer(tmp_path) as writer:
        for step in range(0, 4000, 50):
            writer.write(step, {"loss": 1.0})
            writer.write(step, {"accuracy": 0.5}, every=1000 if trainer_evaluates else None)
    for step in 2000, 3000, 1000:
        with ss.Writer(tmp_path) as writer:
            writer.write(0, {"config": "the same"})
            writer.write(step, {"accuracy": 1.0})
    assert ss.Reader(tmp_path).status().abandoned == 0

    job(tmp_path, 2.0, [2000], ["accuracy"])
    reader = ss.Reader(tmp_path)
    assert reader.status().abandoned == 1
    assert (2000, 1.0) not in points(reader, "accuracy", current=True)


def test_an_evaluator_replaces_only_its_own_tags(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for step in range(100):
            writer.write(step, {"loss": 1.0})
            writer.write(step, {"accuracy": 1.0}, every=20)
    job(tmp_path, 2.0, [40, 60], ["accuracy"])
    assert kept(tmp_path, "loss") == list(range(100))
    assert points(ss.Reader(tmp_path), "accuracy", current=True)[1:] == [(20, 1), (40, 2), (60, 2)]


@pytest.mark.parametrize(
    ("step", "tags"),
    [(0, ["epoch", "test_loss"]), (8, ["epoch", "val_loss"]), (4, ["val_loss"])],
    ids=["Lightning's test", "Hugging Face's evaluate", "a checkpoint"],
)
def test_an_evaluation_that_shares_tags_with_training_abandons_nothing(tmp_path, step, tags):
    with ss.Writer(tmp_path) as writer:
        for trained in range(9):
            writer.write(trained, {"loss": 1.0, "epoch": 1.0})
            writer.write(trained, {"val_loss": 1.0}, every=1 if step == 8 else 2)
    job(tmp_path, 2.0, [step], tags)
    assert ss.Reader(tmp_path).status().abandoned == 0


def test_a_restart_is_one_from_its_first_write(tmp_path):
    job(tmp_path, 1, range(8), ["loss", "other"])
    job(tmp_path, 2, [5])
    assert kept(tmp_path, "other") == list(range(5))


def timed_job(monkeypatch, folder, value, steps, *, start, pace):
    """Write a step every `pace` seconds, by a clock that reads `start` as the writer opens."""
    now = 1e9 + start
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now)
        with ss.Writer(folder) as writer:
            for step in steps:
                now += pace
                writer.write(step, {"loss": value})
                writer.flush()


@pytest.mark.parametrize("pace", [0.01, 3, 10, 100])
def test_a_restart_whose_clock_is_a_minute_behind_is_still_one(tmp_path, monkeypatch, pace):
    timed_job(monkeypatch, tmp_path, 1, range(8), start=0, pace=pace)
    timed_job(monkeypatch, tmp_path, 2, [5, 6], start=8 * pace - 60, pace=pace)
    reader = ss.Reader(tmp_path)
    assert points(reader, current=True) == [*((step, 1) for step in range(5)), (5, 2), (6, 2)]
    assert reader.get("loss", 5).read() == 2


def test_jobs_that_run_side_by_side_for_minutes_replace_nothing(tmp_path, monkeypatch):
    timed_job(monkeypatch, tmp_path, 1, range(8), start=0, pace=100)
    timed_job(monkeypatch, tmp_path, 2, [5, 6], start=550, pace=100)
    assert ss.Reader(tmp_path).status().abandoned == 0


def test_a_restart_marker_abandons_every_tag(tmp_path):
    job(tmp_path, 1, range(4), ["loss", "other"])
    job(tmp_path, np.ones(2), range(4), ["watched"], every=None, stats_every=1)
    job(tmp_path, 2, [3], restart=2)
    reader = ss.Reader(tmp_path)
    assert points(reader, current=True) == [(0, 1), (1, 1), (3, 2)]
    assert [reader.steps(t, current=True).tolist() for t in ("other", "watched")] == [[0, 1]] * 2
    assert reader.status().abandoned == 6


def test_jobs_that_overlap_in_time_replace_nothing(tmp_path):
    with ss.Writer(tmp_path) as first, ss.Writer(tmp_path) as second:
        first.write(5, {"loss": 1})
        second.mark_restart(0)
        second.write(0, {"loss": 2})
    reader = ss.Reader(tmp_path)
    assert (points(reader, current=True), reader.status().abandoned) == ([(0, 2), (5, 1)], 0)


def test_a_named_item_is_replaced_only_by_its_name_at_its_step(tmp_path):
    for value, batches in enumerate([["ab", "cd", "ef"], ["xa", "dc"]]):
        with ss.Writer(tmp_path) as writer:
            for step, names in enumerate(batches):
                writer.write(step, {"t": ss.Table({"job": [value] * 2}, names=list(names))})
    reader = ss.Reader(tmp_path)

    table = reader.table("t", current=True)
    assert ("".join(table["name"]), table["job"].tolist()) == ("bxadcef", [0, 1, 1, 1, 1, 0, 0])
    assert ["".join(s.names) for s in reader.summaries(current=True)] == ["ab", "xa", "dc", "ef"]
    summary, item = reader.items("t", current=True).locate(0)
    assert (summary.names[item], item) == ("b", 1)


def start(step, wall_time):
    event = Event(wall_time=wall_time, step=step, session_log={"status": SessionLog.START})
    return damage.frame(event.SerializeToString())


def theirs(value, steps, wall_time, tag="loss"):
    return b"".join(damage.scalar(tag, step, value, wall_time) for step in steps)


@pytest.mark.parametrize(
    ("opened", "written", "is_replaced"),
    [(1000.5, 1500, True), (1000.5, 3, True), (1000.5, 9e9, True), (1000.5, 2100, False)],
    ids=["before", "the caller's past", "the caller's future", "overlapping"],
)
def test_another_writers_later_file_replaces_an_earlier_one(tmp_path, opened, written, is_replaced):
    logs.saved(tmp_path, damage.version(opened) + theirs(1, [0, 1, 2], written), "tfevents.z")
    logs.saved(tmp_path, damage.version(2000.5) + theirs(2, [1], 2002), "tfevents.a")
    reader = ss.Reader(tmp_path)
    assert points(reader, current=True) == ([(0, 1), (1, 2)] if is_replaced else points(reader))


def test_another_writers_marker_abandons_what_came_before_it(tmp_path):
    first = theirs(1, range(4), 1001) + theirs(1, range(4), 1001, "other")
    second = start(3, 2000.5) + theirs(2, [3, 4, 5], 2001) + start(4, 2002) + theirs(3, [4], 2003)
    logs.saved(tmp_path, damage.version() + first, "tfevents.1")
    logs.saved(tmp_path, damage.version(2000.5) + second, "tfevents.2")
    reader = ss.Reader(tmp_path)
    assert points(reader, current=True) == [(0, 1), (1, 1), (2, 1), (3, 2), (4, 3)]
    assert reader.steps("other", current=True).tolist() == [0, 1, 2]


def test_a_run_is_being_written_only_once_it_is_seen_to_grow(tmp_path):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"loss": 1.0})
        writer.flush()
        reader = ss.Reader(tmp_path, live=True)
        assert reader.status().end == "unfinished"
        writer.write(1, {"loss": 1.0})
        writer.flush()
        reader.refresh()
        assert reader.status().end == "writing"
    reader.refresh()
    status = reader.status()
    assert (status.end, status.held_back) == ("finished", ())
    assert status.last_write == reader.get("loss", 1).wall_time
    assert status.size_bytes == sum(file.stat().st_size for file in tmp_path.iterdir())


def test_a_new_run_is_not_being_written_because_a_deleted_one_of_its_name_grew(tmp_path):
    reader = ss.Reader(tmp_path, live=True)
    with ss.Writer(tmp_path / "run") as writer:
        for step in range(2):
            writer.write(step, {"loss": 1.0})
            writer.flush()
            reader.refresh()
    shutil.rmtree(tmp_path / "run")
    reader.refresh()
    with ss.Writer(tmp_path / "run") as writer:
        writer.write(0, {"loss": 1.0})
        writer.flush()
        reader.refresh()
        assert reader.status().end == "unfinished"


def test_a_cut_off_end_is_unfinished_until_a_later_job_shows_that_it_broke(tmp_path):
    logs.saved(tmp_path, logs.foreign()[:-5])
    reader = ss.Reader(tmp_path, live=True)
    status = reader.status()
    assert (status.end, reader.losses) == ("unfinished", [])
    assert list(status.held_back) == ss.Reader(tmp_path).losses != []

    job(tmp_path, 1.0, [100])
    assert ss.Reader(tmp_path, live=True).status().end == "broken"


@pytest.mark.parametrize("writer", ["torch", "tensorboardx", "tf-v1", "tf-v2", "clu"])
def test_a_real_restart_leaves_the_second_files_values_from_its_first_step(writer):
    reader = ss.Reader(corpus.logdir(f"generated/{writer}"))
    first, second = reader.status(".").jobs
    resumed = reader.summaries(".", job=second)
    tags, step = {summary.tag for summary in resumed}, resumed[0].step

    before = reader.summaries(".", tags, slice(step), job=first)
    assert step == 3 and len(before) < len(reader.summaries(".", tags, job=first))
    assert reader.summaries(".", tags, current=True) == [*before, *resumed]


def test_a_later_evaluation_of_several_checkpoints_may_share_a_frequent_tag(tmp_path):
    job(tmp_path, 1, range(50), ["loss", "epoch"])
    job(tmp_path, 2, [20, 30, 40], ["accuracy", "epoch"])
    assert ss.Reader(tmp_path).status().abandoned == 0

    job(tmp_path, 3, range(45, 48), ["loss", "renamed"])
    assert kept(tmp_path, "loss") == list(range(48))


def test_statistics_at_step_0_do_not_move_the_step_of_a_restart(tmp_path):
    for value, steps in (1, range(30)), (2, [0, 20, 21, 22]):
        job(tmp_path, np.full((2, 3), value), steps, every=None, stats_every=1, stats_axis=0)
    assert kept(tmp_path, "loss") == list(range(23))


@pytest.mark.parametrize("seed", range(5))
def test_each_job_of_a_preemption_loop_stays_up_to_its_last_checkpoint(tmp_path, seed):
    checkpoint, expected = 0, []
    for number, length in enumerate(np.random.default_rng(seed).choice([1, 2, 7, 12, 25], 6)):
        steps = range(checkpoint, checkpoint + length)
        job(tmp_path, number, steps)
        expected = expected[:checkpoint] + [(step, number) for step in steps]
        checkpoint += length // 10 * 10
    assert points(ss.Reader(tmp_path), current=True) == expected
