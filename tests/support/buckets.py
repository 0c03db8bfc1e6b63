"""Fixtures that give a test an empty bucket, which any client finds through the environment.

`s3`, `gcs`, `moto` and `minio` each give a servers.Bucket; `bucket` runs a test on S3 and on GCS;
`url` also on memory://. `proxied(bucket)` puts a proxy.Proxy in front.
"""

import contextlib
import functools
import uuid

import pytest

from support import missing, servers
from support.proxy import Proxy

servers.stay_offline()


def slow(*values):
    """A case of a parametrised test that only the slow tier runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def bucket_server():
    """Starts each kind of server once, when a test first needs it."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind: stack.enter_context(servers.serve(kind)))


def _use(bucket, monkeypatch):
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    return bucket


@pytest.fixture
def minio(bucket_server, monkeypatch):
    if not servers.is_installed("minio"):
        missing("MinIO")
    return _use(bucket_server("minio").new_bucket(), monkeypatch)


@pytest.fixture
def moto(bucket_server, monkeypatch):
    return _use(bucket_server("moto").new_bucket(), monkeypatch)


@pytest.fixture
def gcs(bucket_server, monkeypatch):
    return _use(bucket_server("gcs").new_bucket(), monkeypatch)


@pytest.fixture
def s3(request):
    """MinIO if it is installed, which is quicker and stricter, and otherwise moto."""
    return request.getfixturevalue("minio" if servers.is_installed("minio") else "moto")


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["s3", "gcs", "memory"])
def url(request):
    """The URL of an empty folder. Other processes cannot see the one in memory."""
    if request.param == "memory":
        return f"memory://{uuid.uuid4().hex}"
    return request.getfixturevalue(request.param).url


@pytest.fixture
def proxied(monkeypatch):
    """A function that puts a Proxy in front of a bucket, and points the environment at it."""
    with contextlib.ExitStack() as stack:

        def start(bucket):
            proxy = stack.enter_context(Proxy(bucket))
            _use(proxy.bucket, monkeypatch)
            return proxy

        yield start
