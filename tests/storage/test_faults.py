"""A bucket that misbehaves costs time, never data; one that stays down is reported."""

import logging
import re
import socket
import sys
import threading
import traceback

import numpy as np
import pytest

import summarystore as ss
from support import internals, scripts, servers
from support.buckets import slow


def tensor(step, size=2000):
    return np.random.default_rng(step).random(size, np.float32)


def assert_stored_once(url, count, size=2000):
    reader = ss.Reader(url)
    summaries = reader.summaries(tag="x")
    assert [summary.step for summary in summaries] == list(range(count))
    for summary in summaries:
        np.testing.assert_array_equal(summary.read(), tensor(summary.step, size))
    assert reader.verify() == []


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    internals.shorten_pauses(monkeypatch, 0.1)


@pytest.fixture
def short_time_outs(monkeypatch):
    internals.set_limit(monkeypatch, "seconds for a bucket to answer", 1.0)


@pytest.mark.parametrize(
    "fault", [503, 499, 522, "lose_ack", *map(slow, [500, 429, "reset", "silent"])]
)
def test_nothing_is_lost_or_doubled_through_a_fault(bucket, proxied, fault, short_time_outs):
    proxy = proxied(bucket)
    with ss.Writer(bucket.url) as writer:
        for step in range(3):
            proxy.fail_uploads(*[fault] * [1, 0, 2][step])
            writer.write(step, {"x": tensor(step)})
            writer.flush()
            assert proxy.faults_left == 0
            assert_stored_once(bucket.url, step + 1)
    assert len(bucket.sizes()) == 5  # One on opening, one a flush and one on closing.


@pytest.mark.parametrize("server", ["minio", "gcs"])  # moto checks no checksums.
def test_an_upload_that_is_damaged_on_the_way_is_sent_again(server, request, proxied):
    bucket = request.getfixturevalue(server)
    proxy = proxied(bucket)
    with ss.Writer(bucket.url) as writer:
        proxy.fail_uploads("corrupt", "corrupt")
        writer.write(0, {"x": tensor(0, 20_000)})
    assert proxy.faults_left == 0
    assert_stored_once(bucket.url, 1, 20_000)


def test_a_server_without_create_only_uploads_can_be_written_to(s3, proxied):
    proxied(s3).fail_uploads(501)
    with ss.Writer(s3.url) as writer:
        writer.write(0, {"x": tensor(0)})
    assert_stored_once(s3.url, 1)


@pytest.mark.slow
def test_segments_uploaded_side_by_side_survive_a_mix_of_faults(s3, proxied, monkeypatch):
    internals.set_limit(monkeypatch, "bytes of a segment", 4 << 20)
    proxy = proxied(s3)
    with ss.Writer(s3.url) as writer:
        faults = [503, "reset", "lose_ack", None]
        proxy.fail_uploads(*[faults[at] for at in np.random.default_rng(0).integers(4, size=16)])
        for step in range(60):
            writer.write(step, {"x": tensor(step, 1 << 18)})
    assert proxy.faults_left == 0
    assert_stored_once(s3.url, 60, 1 << 18)


@pytest.mark.parametrize("faults", [(503, 499, "reset", "cut"), slow(("silent",))], ids=str)
def test_reading_goes_on_through_faults(bucket, proxied, short_time_outs, faults):
    with ss.Writer(bucket.url) as writer:
        writer.write(0, {"x": tensor(0, 1 << 18)})
    proxy = proxied(bucket)
    proxy.fail_downloads(503, None, "reset")
    summary = ss.Reader(bucket.url).get("x", 0)
    for fault in faults:
        proxy.fail_downloads(fault)
        np.testing.assert_array_equal(summary.read(), tensor(0, 1 << 18))
    assert proxy.faults_left == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc")
def test_an_outage_loses_nothing_and_memory_stays_bounded(bucket, proxied):
    script = """
    def memory(field):
        return int(open("/proc/self/status").read().split(field)[1].split()[0]) << 10
    with ss.Writer(logdir, max_queue_bytes=32 << 20) as writer:
        before = memory("VmRSS:")
        say("open")
        sys.stdin.readline()
        for step in range(150):
            writer.write(step, {"x": np.random.default_rng(step).random(1 << 20, np.float32)})
            if step == 40:  # Four segments of 32 MiB are under way, and a fifth waits.
                say("past the uploads")
    say(memory("VmHWM:") - before)
    """
    proxy = proxied(bucket)
    with scripts.started(script, bucket.url) as process:
        assert process.stdout.readline() == "open\n"
        proxy.outage = 503
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "past the uploads\n"
        # The writer can now only fill its queue, while each of four uploads fails several times.
        for proxy.outage in (503, "reset"):
            enough = proxy.requests + 8
            scripts.eventually(lambda enough=enough: proxy.requests >= enough)
        proxy.outage = None
        output, _ = scripts.finish(process)
    assert int(output) < (32 + 384) << 20  # docs/guides/hosts.md states this constant.
    assert_stored_once(bucket.url, 150, 1 << 20)
    bucket.empty()


@pytest.mark.parametrize("fault", [403, slow(503), slow("silent")])
def test_flush_raises_after_the_deadline_and_the_writer_outlives_the_outage(
    bucket, proxied, fault, monkeypatch, short_time_outs
):
    proxy = proxied(bucket)
    with ss.Writer(bucket.url) as writer:
        for step in range(3):
            writer.write(step, {"x": tensor(step)})
        writer.flush()
        proxy.outage = fault
        with monkeypatch.context() as patch:
            patch.setenv("SUMMARYSTORE_RETRY_SECS", "0.3")
            for step in (3, 4):
                writer.write(step, {"x": tensor(step)})
                with pytest.raises(ss.SummaryStoreError, match="before 'x' at step 3 is safe"):
                    writer.flush()
        proxy.outage = None
        scripts.eventually(lambda: 4 in ss.Reader(bucket.url, live=True).steps())
        writer.write(5, {"x": tensor(5)})
    assert_stored_once(bucket.url, 6)


def test_a_background_failure_is_logged_and_writes_go_on(s3, proxied, caplog):
    proxy = proxied(s3)
    with ss.Writer(s3.url, flush_secs=0.05) as writer:
        proxy.outage = 403
        writer.write(0, {"x": tensor(0)})
        scripts.eventually(lambda: "keeps its data, and tries again" in caplog.text)
        writer.write(1, {"x": tensor(1)})
        proxy.outage = None
    assert s3.url in caplog.text
    assert "Storage works again" in caplog.text
    assert_stored_once(s3.url, 2)


def test_flush_does_not_acknowledge_a_file_that_was_deleted(tmp_path):
    writer = ss.Writer(tmp_path)
    next(tmp_path.iterdir()).unlink()
    writer.write(0, {"x": 1.0})
    for call in (writer.flush, writer.close):
        with pytest.raises(ss.SummaryStoreError, match="was deleted") as caught:
            call()
        assert "is safe" not in str(caught.value)


def test_a_missing_bucket_fails_on_opening_and_is_not_created(bucket):
    with pytest.raises(ss.SummaryStoreError, match="Check the bucket's name"):
        ss.Writer(f"{bucket.url}-typo/run")
    assert not bucket.filesystem().exists(f"{bucket.url}-typo")


def test_an_address_where_nothing_listens_fails_on_opening(bucket, monkeypatch):
    monkeypatch.setenv("SUMMARYSTORE_RETRY_SECS", "0.2")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        options = {**bucket.options, "endpoint_url": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        for opened in (ss.Writer, ss.Reader):
            with pytest.raises(ss.SummaryStoreError, match="Gave up after"):
                opened(bucket.url, storage_options=options)


def test_a_file_in_place_of_the_folder_fails_on_opening(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file/run"):
        with pytest.raises(ss.SummaryStoreError, match="A file stands where a folder is needed"):
            ss.Writer(path)


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), slow("gs", "gcs"), slow("typo", None)])
def test_a_missing_extra_gives_the_install_command_and_no_folder(tmp_path, scheme, extra):
    script = f"""
    os.chdir(logdir)
    sys.modules["s3fs"] = sys.modules["gcsfs"] = None
    ss.Writer("{scheme}://bucket/run")
    """
    _, errors = scripts.run(script, tmp_path, status=1)
    assert "SummaryStoreError" in errors
    assert (f'pip install "summarystore[{extra}]"' if extra else "Protocol not known") in errors
    assert list(tmp_path.iterdir()) == []


def test_local_logs_do_not_import_fsspec(tmp_path):
    script = """
    with ss.Writer(logdir) as writer:
        writer.write(0, {"x": np.zeros(2)})
    ss.Reader(logdir).get("x", 0).read()
    assert "fsspec" not in sys.modules
    """
    scripts.run(script, tmp_path)


def test_credentials_reach_no_message_log_or_file(minio, caplog):
    caplog.set_level(logging.DEBUG, "summarystore")
    secret = "wrong/" + "s3cr3t"
    failures = [
        (minio.url, {**minio.options, "secret": secret}),
        (minio.url.replace("://", f"://key:{secret}@"), None),
        (minio.url, {"endpoint_url": f"me:{secret}@nowhere", "secret": secret}),
    ]
    said = ""
    for url, options in failures:
        for opened in (ss.Writer, ss.Reader):
            with pytest.raises(ss.SummaryStoreError) as caught:
                opened(url, storage_options=options)
            said += "".join(traceback.format_exception(caught.value))
    with ss.Writer(minio.url, storage_options=minio.options) as writer:
        writer.write(0, {"x": np.zeros(2)})
    reader = ss.Reader(minio.url, storage_options=minio.options)
    said += f"{writer!r} {reader!r} {reader.get('x', 0)!r} {caplog.text}"
    said += str(minio.filesystem().cat(list(minio.sizes())))

    assert "Check that credentials are set" in said
    assert "s3cr3t" not in said
    assert servers.SECRET not in said


def test_a_full_queue_blocks_until_the_bucket_is_back(s3, proxied, monkeypatch):
    internals.set_limit(monkeypatch, "bytes of a segment", 1 << 14)
    proxy = proxied(s3)
    with ss.Writer(s3.url, max_queue_bytes=1 << 14) as writer:
        proxy.outage = 503
        work = threading.Thread(
            target=lambda: [writer.write(step, {"x": tensor(step)}) for step in range(40)]
        )
        work.start()
        scripts.eventually(lambda: proxy.requests > 4)
        assert work.is_alive()
        proxy.outage = None
        work.join()
    assert writer.dropped == 0
    assert_stored_once(s3.url, 40)


def test_dropping_counts_and_reports_every_summary_that_it_costs(s3, proxied, monkeypatch):
    internals.set_limit(monkeypatch, "bytes of a segment", 1 << 14)
    proxy = proxied(s3)
    options = {"max_queue_bytes": 1 << 15, "on_full": "drop"}
    with pytest.warns(RuntimeWarning) as warned, ss.Writer(s3.url, **options) as writer:
        proxy.outage = 503
        for step in range(200):
            writer.write(step, {"x": tensor(step)})
            writer.write(step, {"loss": 1.0})
        proxy.outage = None

    reader = ss.Reader(s3.url)
    assert 0 < writer.dropped == 400 - len(reader.summaries())
    assert f"dropped {writer.dropped} summaries" in str(warned[-1].message)
    counts = [int(re.search(r"dropped (\d+)", loss.reason)[1]) for loss in reader.losses]
    assert sum(counts) == writer.dropped
    for loss in reader.losses:
        assert loss.step not in reader.steps(loss.tag)
