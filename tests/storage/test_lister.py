"""Listing again costs what is new, and misses nothing that is."""

import fsspec
import pytest

import summarystore as ss
from support import damage, internals
from support.buckets import slow


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    internals.set_limit(monkeypatch, "names in a series", 10)
    internals.set_limit(monkeypatch, "spare names in a listing", 2)
    internals.set_limit(monkeypatch, "names on a page", 7)


def put(filesystem, folder, *names):
    """Stores an event file under each name. Its one tag is that name."""
    for name in names:
        data = damage.version() + damage.scalar(name, 0, 1.0)
        # The GCS emulator drops a last line end unless the upload is a resumable one.
        options = {"chunksize": len(data)} if "gs" in filesystem.protocol else {}
        filesystem.pipe_file(f"{folder}/{name}", data, **options)


def series(stem, numbers):
    return [f"{stem}.{number:04}" for number in numbers]


@pytest.mark.parametrize("place", ["minio", slow("moto"), "gcs", "disk"])
def test_every_change_beside_a_series_shows(place, request, tmp_path):
    if place == "disk":
        filesystem, folder = fsspec.filesystem("file", auto_mkdir=True), tmp_path
    else:
        bucket = request.getfixturevalue(place)
        filesystem, folder = bucket.filesystem(), f"{bucket.url}/logs"
    names = {*series("a b/é+", range(12)), *series("c", [*range(11), *range(12, 24)])}
    put(filesystem, folder, *names)
    reader = ss.Reader(folder, live=True)
    assert not reader.refresh()

    for new in ["0", "a b/é+.0012", "b/new", "c.0011", "c.0024", "z"]:
        put(filesystem, folder, new)
        names.add(new)
        assert reader.refresh()
        assert reader.tags() == sorted(names)

    for gone in ["a b/é+.0000", "c.0024", "b/new"]:
        filesystem.rm_file(f"{folder}/{gone}")
        names.remove(gone)
        assert reader.refresh()
        assert reader.tags() == sorted(names)
    assert reader.summaries() == ss.Reader(folder).summaries()


def test_a_poll_makes_one_request_for_each_series_and_one_more(minio, proxied):
    proxy = proxied(minio)
    put(minio.filesystem(), minio.url, *series("a", range(40)), *series("b", range(40)))
    reader = ss.Reader(minio.url, live=True)
    before = proxy.requests
    assert not reader.refresh()
    assert len(reader.tags()) == 80
    assert proxy.requests - before == 3
