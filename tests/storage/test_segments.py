"""What reaches the storage, when, and at what cost."""

import gc
import os
import stat
import sys
import uuid

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import summarystore as ss
from support import internals, scripts


def test_a_log_at_any_url_reads_back_and_is_followed_while_it_grows(url):
    image = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    large = np.random.default_rng(0).random(11 << 20, np.float32)  # Spans two segments.
    with ss.Writer(f"{url}/runs/a") as writer:
        writer.write(0, {"loss": 0.5, "image": ss.Image(image, names=["p", "q"])})
        writer.flush()
        reader = ss.Reader(f"{url}/runs", live=True)
        assert (reader.runs(), reader.tags()) == (["a"], ["image", "loss"])
        writer.write(1, {"large": large})
    assert reader.refresh()
    np.testing.assert_array_equal(reader.get("image", 0).read(), image)
    np.testing.assert_array_equal(reader.get("large", 1).read(), large)
    assert reader.verify() == []


def test_storage_options_reach_the_client(bucket, monkeypatch):
    for name in bucket.environment:
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    with ss.Writer(bucket.url, storage_options=bucket.options) as writer:
        writer.write(0, {"loss": 0.5})
    assert ss.Reader(bucket.url, storage_options=bucket.options).get("loss", 0).read() == 0.5


@pytest.mark.slow
def test_40_flushes_upload_each_byte_once_in_files_that_stand_alone(bucket, proxied, tmp_path):
    proxy = proxied(bucket)
    with ss.Writer(bucket.url, compress=False) as writer:
        for step in range(40):
            writer.write(step, {"x": np.full(12_500, step, np.float32)})
            writer.flush()
            writer.flush()
    sizes = bucket.sizes()
    assert len(sizes) == 42
    assert 2_000_000 < proxy.uploaded_bytes <= 1.05 * sum(sizes.values())

    for step, name in enumerate(sorted(sizes)[1:-1]):
        alone = tmp_path / "events.out.tfevents.alone"
        alone.write_bytes(bucket.filesystem().cat_file(name))
        assert next(EventFileLoader(str(alone)).Load()).file_version == "brain.Event:2"
        assert ss.Reader(alone).get("x", step).read()[0] == step


@pytest.mark.slow
def test_one_slice_from_a_closed_gibibyte_fetches_under_16_mib(s3, proxied):
    array = np.random.default_rng(0).random((4096, 4096), np.float32)
    with ss.Writer(s3.url) as writer:
        for step in range(21):  # Compression saves a fifth.
            writer.write(step, {"x": array})
    assert sum(s3.sizes().values()) > 1 << 30

    proxy = proxied(s3)
    found = ss.Reader(s3.url).get("x", 9).read(index=np.s_[2000:2010, 5:50])
    np.testing.assert_array_equal(found, array[2000:2010, 5:50])
    assert proxy.downloaded_bytes < 16 << 20
    s3.empty()


@pytest.mark.parametrize("server", [None, "s3"])
def test_data_older_than_flush_secs_is_stored_unasked(server, request, tmp_path, synced):
    logdir = request.getfixturevalue(server).url if server else tmp_path
    with ss.Writer(logdir, flush_secs=0.1) as writer:
        for step in range(2):
            writer.write(step, {"loss": 1.0})
            scripts.eventually(lambda step=step: step in ss.Reader(logdir, live=True).steps())
            scripts.eventually(lambda: all(map(synced, tmp_path.iterdir())))


def test_a_writer_that_is_collected_unclosed_stores_its_queue(s3):
    ss.Writer(s3.url, flush_secs=1e9).write(0, {"loss": 1.0})
    gc.collect()
    scripts.eventually(lambda: ss.Reader(s3.url).tags() == ["loss"])


@pytest.fixture
def synced(monkeypatch):
    """A function that says whether a file, or a folder, has been fsynced since it last changed."""
    states, fsync = {}, os.fsync

    def state(target):
        status = os.stat(target)
        is_folder = stat.S_ISDIR(status.st_mode)
        return status.st_ino, sorted(os.listdir(target)) if is_folder else status.st_size

    def record(descriptor):
        states.update([state(descriptor)])
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    return lambda path: state(path) in states.items()


def test_flush_and_close_fsync_the_file_and_every_new_name(tmp_path, synced):
    with ss.Writer(tmp_path / "a/b") as writer:
        writer.write(0, {"loss": 1.0})
        writer.flush()
        assert all(map(synced, [tmp_path, *tmp_path.rglob("*")]))
        writer.write(1, {"loss": 1.0})
    assert all(map(synced, tmp_path.rglob("*")))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the mount table")
def test_a_mounted_bucket_gets_files_that_never_change(tmp_path, monkeypatch):
    internals.pretend_mounts(monkeypatch, tmp_path, f"b {tmp_path.resolve()} fuse.gcsfuse")
    seen = {}
    with ss.Writer(tmp_path / "run") as writer:
        for step in range(3):
            writer.write(step, {"loss": 1.0})
            writer.flush()
            for file in (tmp_path / "run").iterdir():
                assert seen.setdefault(file, file.read_bytes()) == file.read_bytes()
    assert len(seen) == 4
    assert ss.Reader(tmp_path / "run").steps().tolist() == [0, 1, 2]


@pytest.mark.slow
def test_gcs_works_without_the_variable_that_picks_the_client(gcs, monkeypatch):
    monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT")
    script = """
    with ss.Writer(logdir) as writer:
        writer.write(0, {"loss": 1.0})
    say(ss.Reader(logdir).tags())
    """
    assert scripts.run(script, gcs.url) == ("['loss']\n", "")


@pytest.mark.parametrize("damaged", [None, 0, 2])
def test_a_missing_segment_is_a_loss_also_beside_a_damaged_one(tmp_path, damaged):
    url = f"memory://{tmp_path.name}"
    with ss.Writer(url) as writer:
        for step in range(3):
            writer.write(step, {"x": np.full(100, step + 1, np.uint8)})
            writer.flush()
    files = sorted(fsspec.filesystem("memory").cat(f"{url}/events*").items())
    for step, (name, data) in enumerate(files, -1):  # The first segment holds no step.
        if step == damaged:
            data = data.replace(bytes([step + 1]) * 100, bytes(100))
        if step != 1:
            (tmp_path / os.path.basename(name)).write_bytes(data)

    *damage, gap = ss.Reader(tmp_path).losses
    assert [loss.step for loss in damage] == ([] if damaged is None else [damaged])
    assert "3 record(s)" in gap.reason


def flushed_often(url, steps, values=lambda step: {"loss": float(step)}):
    """The files of a log in memory with a segment for each step, by name."""
    with ss.Writer(url) as writer:
        for step in range(steps):
            writer.write(step, values(step))
            writer.flush()
    return dict(sorted(fsspec.filesystem("memory").cat(f"{url}/events*").items()))


def stored(url, files):
    fsspec.filesystem("memory").pipe({f"{url}/{os.path.basename(n)}": data for n, data in files})
    return url


@pytest.fixture
def reads(monkeypatch):
    """The names of the files in memory that have been read from, once for each request."""
    names, read = [], MemoryFileSystem.cat_file

    def counted(filesystem, path, *span, **options):
        names.append(os.path.basename(path))
        return read(filesystem, path, *span, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counted)
    return names


@pytest.fixture(scope="module")
def long_log():
    def values(step):
        return {"loss": float(step), "x": np.full(3, step), f"rare/{step % 7}": step}

    return list(flushed_often(f"memory://{uuid.uuid4().hex}", 400, values).items())


@pytest.mark.parametrize("count", [51, 63, 64, 65, 83, 127, 190, 255, 383, 401, 402])
def test_many_segments_open_by_a_few_indexes_wherever_the_log_ends(
    long_log, reads, url_in_memory, count
):
    reader = ss.Reader(stored(url_in_memory, long_log[:count]))
    steps = list(range(min(count - 1, 400)))

    assert 0 < len(reads) <= 2 + count // 28
    assert reader.scalars("loss")["value"].tolist() == reader.steps("x").tolist() == steps
    assert reader.steps("rare/3").tolist() == steps[3::7]
    assert [reader.get("x", step).read()[0] for step in steps[::10]] == steps[::10]
    assert reader.losses == []


@pytest.fixture
def url_in_memory():
    return f"memory://{uuid.uuid4().hex}"


def test_each_further_writer_costs_two_more_requests(long_log, reads, url_in_memory):
    stored(url_in_memory, long_log)
    for number, steps in enumerate([1, 6, 14, 22, 26]):
        killed = [*flushed_often(f"{url_in_memory}-{number}", steps).items()][:-1]
        stored(url_in_memory, killed)
    reads.clear()
    assert len(ss.Reader(url_in_memory).summaries(tag="loss")) == 469
    assert len(reads) <= 2 + 402 // 28 + 2 * 5


def test_a_refresh_reads_only_what_is_new(long_log, reads, url_in_memory):
    reader = ss.Reader(stored(url_in_memory, long_log[:100]), live=True)
    reads.clear()
    assert not reader.refresh()
    assert reads == []

    stored(url_in_memory, long_log[100:103])
    assert reader.refresh()
    assert set(reads) <= {os.path.basename(name) for name, _ in long_log[100:103]}
    assert len(reads) <= 3
    assert reader.steps("loss").tolist() == list(range(102))


@pytest.mark.parametrize("victim", [20, 63, 127, 149])
@pytest.mark.parametrize("harm", ["deleted", "cut", "index damaged"])
def test_a_rollup_is_only_a_hint(long_log, url_in_memory, victim, harm):
    files = long_log[:150]
    name, data = files.pop(victim)
    if harm != "deleted":
        files.append((name, data[:220] if harm == "cut" else data[:-30] + bytes(10) + data[-20:]))
    reader = ss.Reader(stored(url_in_memory, files))

    lost = [] if harm == "index damaged" else [victim - 1]
    assert reader.steps("loss").tolist() == [step for step in range(149) if step not in lost]
    assert bool(reader.verify()) != (harm == "deleted" and victim == 149)


def test_verify_finds_damage_that_a_rollup_hides(long_log, url_in_memory):
    name, data = long_log[31]
    bits = np.full(3, 30).tobytes()
    stored(url_in_memory, [*long_log[:100], (name, data.replace(bits, bytes(len(bits))))])
    reader = ss.Reader(url_in_memory)

    assert reader.losses == []
    assert [(loss.tag, loss.step) for loss in reader.verify()] == [("x", 30)]


def test_segments_that_were_renamed_or_copied_to_a_disk_still_open(
    long_log, url_in_memory, tmp_path
):
    stored(url_in_memory, [(f"{name}.copy", data) for name, data in long_log[:70]])
    for name, data in long_log[:70]:
        (tmp_path / os.path.basename(name)).write_bytes(data)
    for source in url_in_memory, tmp_path:
        assert ss.Reader(source).scalars("loss")["value"].tolist() == list(range(69))


def test_extraction_reads_each_of_many_segments_once(long_log, reads, url_in_memory, tmp_path):
    report = ss.extract(stored(url_in_memory, long_log[:200]), tmp_path)
    assert report.losses == ()
    assert len(list((tmp_path / "x").iterdir())) == 199
    assert len(reads) <= 1.1 * 200


def test_rollups_add_little_to_segments_of_arrays(url_in_memory):
    files = flushed_often(url_in_memory, 130, lambda step: {"x": np.full(12_500, step, np.float32)})
    assert sum(map(len, files.values())) <= 1.05 * 130 * 50_000
