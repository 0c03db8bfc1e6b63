"""A disk that fills up and is freed again costs nothing that the writer accepted."""

import errno
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import summarystore as ss
from support import internals, scripts


class Disk:
    """Takes `free_bytes` more of the event files, and cuts a write short as the kernel does."""

    def __init__(self, monkeypatch):
        self.free_bytes, self._refusals = None, 0
        self._monkeypatch, self._write = monkeypatch, os.write
        monkeypatch.setattr(os, "write", self._limited)
        monkeypatch.setattr(os, "writev", lambda file, parts: self._limited(file, b"".join(parts)))

    def fill(self, but_bytes=0, deadline_secs=0.1):
        self._monkeypatch.setenv("SUMMARYSTORE_RETRY_SECS", str(deadline_secs))
        self.free_bytes = but_bytes

    def free(self):
        """Frees the disk once the writer has failed again, and so has taken a long deadline.

        With the short one, the next call would raise unless the writer recovered within it.
        """
        internals.shorten_pauses(self._monkeypatch, 0.02)
        self._monkeypatch.delenv("SUMMARYSTORE_RETRY_SECS")
        enough = self._refusals + 2
        scripts.eventually(lambda: self._refusals >= enough)
        self.free_bytes = None

    def _limited(self, descriptor, data):
        if self.free_bytes is None or not os.fstat(descriptor).st_nlink or descriptor <= 2:
            return self._write(descriptor, data)
        if not self.free_bytes:
            self._refusals += 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        taken = self._write(descriptor, data[: self.free_bytes])
        self.free_bytes -= taken
        return taken


@pytest.fixture
def disk(monkeypatch):
    disk = Disk(monkeypatch)
    yield disk
    disk.free_bytes = None


def tensor(step):
    return np.random.default_rng(step).random(2000, np.float32)


def assert_stored_once(folder, count):
    reader = ss.Reader(folder)
    assert [summary.step for summary in reader.summaries()] == list(range(count))
    for summary in reader.summaries():
        np.testing.assert_array_equal(summary.read(), tensor(summary.step))
    assert reader.verify() == []


def steps_until_refused(write):
    for step in range(1000):
        try:
            write(step)
        except ss.SummaryStoreError as error:
            return step, str(error)
    raise AssertionError("No write was refused")


@pytest.mark.parametrize("free_bytes", [0, 5, 12_345])
def test_a_full_queue_refuses_a_write_and_keeps_those_before_it(tmp_path, disk, free_bytes):
    with ss.Writer(tmp_path, max_queue_bytes=1 << 16) as writer:
        disk.fill(free_bytes)
        accepted, message = steps_until_refused(lambda s: writer.write(s, {"x": tensor(s)}))
        disk.free()
        writer.write(accepted, {"x": tensor(accepted)})

    assert accepted >= 7
    assert "queue is full" in message
    assert "No space left on device. Free some space" in message
    assert "before 'x' at step 0 is safe" in message
    assert_stored_once(tmp_path, accepted + 1)


@pytest.mark.slow
def test_a_close_that_raised_can_be_waited_for_again(tmp_path, disk):
    writer = ss.Writer(tmp_path)
    writer.write(0, {"x": tensor(0)})
    writer.flush()
    disk.fill(100, deadline_secs=4)
    writer.write(1, {"x": tensor(1)})
    with pytest.raises(ss.SummaryStoreError, match="before 'x' at step 1 is safe"):
        writer.close()
    disk.free_bytes = None  # The deadline has passed, and yet `close` waits for the next attempt.
    writer.close()
    assert_stored_once(tmp_path, 2)


def test_a_step_under_our_jit_is_refused_before_it_runs(tmp_path, disk):
    with ss.Writer(tmp_path, max_queue_bytes=1 << 16) as writer:
        train = ss.jit(lambda s, x, count: (writer.write(s, {"x": x}), count + 1), donate_argnums=2)
        counts = [train(0, tensor(0), jnp.int32(0))[1]]
        disk.fill()
        accepted, _ = steps_until_refused(
            lambda s: counts.append(train(s + 1, tensor(s + 1), counts[-1])[1])
        )
        disk.free()

    assert counts[-1] == accepted + 1, "The state was not donated to a step that then raised."
    assert_stored_once(tmp_path, accepted + 1)


def test_steps_that_keep_nothing_go_on_while_the_disk_is_full(tmp_path, disk):
    with ss.Writer(tmp_path, max_queue_bytes=1 << 20) as writer:

        @ss.jit
        def train(step, params):
            writer.write(step, {"loss": params[0]})
            writer.write(step, {"params": params}, every=None, keep=params[0] == 40)
            return params + 1

        params = train(0, jnp.zeros(1 << 16))
        disk.fill()
        for step in range(1, 60):
            params = train(step, params)
        disk.free()

    reader = ss.Reader(tmp_path)
    assert reader.steps("loss").tolist() == list(range(60))
    assert reader.steps("params").tolist() == [40]


def test_a_callback_stops_waiting_after_the_deadline_and_the_log_says_so(tmp_path, disk):
    writer = ss.Writer(tmp_path, max_queue_bytes=1 << 16)
    train = jax.jit(lambda step, x: writer.write(step, {"x": x}))
    disk.fill()
    for step in range(200):
        train(step, tensor(step))
    jax.effects_barrier()
    disk.free()
    scripts.eventually(lambda: len(ss.Reader(tmp_path, live=True).steps()))
    with pytest.warns(RuntimeWarning), pytest.raises(ss.SummaryStoreError, match="being dropped"):
        writer.close()

    reader = ss.Reader(tmp_path)
    assert 0 < writer.dropped == 200 - len(reader.steps())
    assert f"dropped {writer.dropped}" in reader.losses[0].reason


def test_a_failed_fsync_is_not_taken_back_by_a_later_one(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    writer = ss.Writer(tmp_path)
    writer.write(0, {"x": 1.0})
    with monkeypatch.context() as patch, pytest.raises(ss.SummaryStoreError, match="Input/output"):
        patch.setattr(os, "fsync", fail)
        writer.flush()
    for call in (lambda: writer.write(1, {"x": 1.0}), writer.close):
        with pytest.raises(ss.SummaryStoreError, match="stores nothing more"):
            call()


def test_numpy_arrays_beside_one_on_a_device_count_against_the_queue(tmp_path, disk):
    everywhere = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P())
    loss, big = jax.device_put(jnp.float32(1), everywhere), np.ones(1 << 20, np.uint8)
    with ss.Writer(tmp_path, max_queue_bytes=4 << 20) as writer:
        disk.fill()
        accepted, _ = steps_until_refused(lambda s: writer.write(s, {"loss": loss, "x": big}))
        disk.free()

    assert 3 <= accepted <= 8
    assert len(ss.Reader(tmp_path).summaries(tag="x")) == accepted


def test_statistics_that_a_full_queue_refuses_are_counted_as_dropped(tmp_path, disk):
    with (
        pytest.warns(RuntimeWarning, match="dropped"),
        ss.Writer(tmp_path, max_queue_bytes=1 << 16, on_full="drop") as writer,
    ):
        disk.fill()
        writer.write(0, {"first": tensor(0)})
        scripts.eventually(lambda: disk._refusals)
        writer.write(1, {"first": tensor(1)})
        # The array would fit, where its 2,000 rows of statistics do not.
        writer.write(2, {"x": tensor(2)}, stats_every=1, stats_axis=0)
        disk.free()

    assert writer.dropped == 1
    assert [(loss.tag, loss.step) for loss in ss.Reader(tmp_path).losses] == [("x", 2)]


def test_a_step_that_writes_twice_to_a_full_queue_still_returns_its_results(tmp_path, disk):
    with ss.Writer(tmp_path, max_queue_bytes=1 << 16) as writer:
        started = []

        @ss.jit
        def train(same_writer, step, x):
            writer.write(step, {"x": x})
            same_writer.write(step, {"y": x + 1})
            jax.debug.callback(started.append, step)

        train(writer, 0, tensor(0))
        disk.fill()
        accepted, _ = steps_until_refused(lambda s: train(writer, s + 1, tensor(s)))
        disk.free()

    jax.effects_barrier()
    assert len(started) == accepted + 1  # No step has run and then raised.
    assert len(ss.Reader(tmp_path).summaries()) == 2 * len(started)
