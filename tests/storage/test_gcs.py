"""The answers that GCS documents and the emulator never gives, injected by the proxy."""

import gzip

import google.auth.credentials
import google.auth.exceptions
import numpy as np
import pytest

import summarystore as ss
from support import internals, scripts
from support.extraction import write

NO_RIGHT_TO_DELETE = (403, "me@lab does not have storage.objects.delete access to the object.")


def tensor(size):
    return np.random.default_rng(0).random(size, np.float32)


def assert_stored(url, size):
    reader = ss.Reader(url)
    np.testing.assert_array_equal(reader.get("x", 0).read(), tensor(size))
    assert reader.verify() == []


@pytest.mark.parametrize(("status", "sessions"), [(404, 2), (410, 2), (503, 1)])
def test_a_lost_session_starts_again_and_a_busy_one_goes_on(gcs, proxied, status, sessions):
    proxy, size = proxied(gcs), 17 << 18  # A part of an upload is 16 MiB.
    with ss.Writer(gcs.url, compress=False) as writer:
        proxy.fail_uploads(None, None, (status, "Backend Error"))
        writer.write(0, {"x": tensor(size)})
    assert proxy.faults_left == 0
    assert (
        sum("uploadType=resumable" in p and "upload_id" not in p for p in proxy.paths) == sessions
    )
    assert_stored(gcs.url, size)


@pytest.mark.parametrize("size", [20_000, 5 << 18])
def test_a_damaged_upload_is_refused_so_that_its_retry_replaces_nothing(gcs, proxied, size):
    proxy = proxied(gcs)
    with ss.Writer(gcs.url, compress=False) as writer:  # The size decides how it is uploaded.
        proxy.fail_uploads(*([None, "corrupt"] if size > 1 << 20 else ["corrupt"]))
        writer.write(0, {"x": tensor(size)})
    uploads = [path for path in proxy.paths if path.startswith("/upload")]
    assert proxy.faults_left == 0
    assert all("ifGenerationMatch=0" in path for path in uploads)
    assert_stored(gcs.url, size)


@pytest.mark.parametrize("refusal", [(412, "Precondition Failed"), NO_RIGHT_TO_DELETE])
def test_a_lost_acknowledgement_needs_no_right_to_delete(gcs, proxied, refusal):
    proxy = proxied(gcs)
    with ss.Writer(gcs.url) as writer:
        proxy.fail_uploads("lose_ack", refusal)
        writer.write(0, {"x": tensor(100)})
    assert proxy.faults_left == 0
    assert_stored(gcs.url, 100)


def test_replacing_other_bytes_without_the_right_says_so(gcs, proxied, tmp_path):
    proxy = proxied(gcs)
    ss.extract(write(tmp_path, (0, {"loss": 1.0})), gcs.url)
    write(tmp_path, (1, {"loss": 2.0}))
    proxy.fail_uploads(NO_RIGHT_TO_DELETE)
    with pytest.raises(ss.SummaryStoreError, match=r"scalars\.csv.*right to delete"):
        ss.extract(tmp_path, gcs.url)


def test_a_range_past_the_end_is_damage_and_no_failure_of_the_bucket(gcs, proxied):
    proxy = proxied(gcs)
    summary = ss.Reader(write(gcs.url, (0, {"x": tensor(100_000)}))).get("x", 0)
    gcs.filesystem().pipe_file(f"{gcs.url}/{summary.source}", b"0123")
    proxy.fail_downloads((416, "The requested range cannot be satisfied."))
    with pytest.raises(ss.CorruptDataError):
        summary.read()
    assert proxy.faults_left == 0


def test_a_zonal_bucket_is_refused_by_name(gcs, proxied):
    proxied(gcs).outage = (400, "This bucket requires appendable objects.")
    with pytest.raises(ss.SummaryStoreError, match=r"zonal .* Use a regional"):
        ss.Writer(gcs.url)


class FlakyToken(google.auth.credentials.Credentials):
    """Is refreshed for each request, and fails while `failures` lasts."""

    failures = 0
    valid = False

    def refresh(self, request):
        if self.failures:
            self.failures -= 1
            raise google.auth.exceptions.RefreshError("The token's source is down.")
        self.token = "token"


def test_a_token_that_fails_to_refresh_is_retried_until_the_deadline(gcs, monkeypatch):
    internals.shorten_pauses(monkeypatch, 0.001)
    token = FlakyToken()
    writer = ss.Writer(gcs.url, storage_options={"token": token})
    token.failures = 50
    writer.write(0, {"x": tensor(100)})
    writer.flush()
    assert token.failures == 0
    assert_stored(gcs.url, 100)

    monkeypatch.setenv("SUMMARYSTORE_RETRY_SECS", "0.2")
    token.failures = 10**9
    with pytest.raises(ss.SummaryStoreError, match=r"credentials are set.*gone on for"):
        writer.close()
    # The writer takes its deadline at each failure, and the short one may not last for an upload.
    monkeypatch.delenv("SUMMARYSTORE_RETRY_SECS")
    token.failures = 50
    scripts.eventually(lambda: token.failures == 0)
    writer.close()


def test_a_log_that_was_uploaded_with_gzip_encoding_is_read(gcs, proxied, tmp_path):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"x": tensor(100_000)})
    (file,) = tmp_path.iterdir()
    gcs.filesystem().pipe_file(f"{gcs.url}/{file.name}", gzip.compress(file.read_bytes()))
    proxied(gcs).media_headers = [("Content-Encoding", "gzip")]
    assert_stored(gcs.url, 100_000)
