"""Listing again costs what is new, and misses nothing that is."""

import pytest

from summarystore._storage import Lister, Location, location, remote
from support.buckets import slow


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(location, "_LEAST_SERIES", 10)
    monkeypatch.setattr(location, "_SPARE_NAMES", 2)
    monkeypatch.setattr(remote, "_PAGE_FILES", 7)


def put(folder, *names):
    for name in names:
        (folder / name).write([b"x"], overwrite=True)


def series(stem, numbers):
    return [f"{stem}.{number:04}" for number in numbers]


@pytest.mark.parametrize("place", ["minio", slow("moto"), "gcs", "disk"])
def test_every_change_beside_a_series_shows(place, request, tmp_path):
    folder = Location(tmp_path if place == "disk" else request.getfixturevalue(place).url) / "logs"
    names = {*series("a b/é+", range(12)), *series("c", [*range(11), *range(12, 24)])}
    put(folder, *names)
    listing = Lister(folder)
    before = listing.entries()
    assert listing.entries() is before

    for new in ["0", "a b/é+.0012", "b/new", "c.0011", "c.0024", "z"]:
        put(folder, new)
        names.add(new)
        assert [entry.relative for entry in listing.entries()] == sorted(names)
    assert listing.entries()[1] is before[0]

    for gone in ["a b/é+.0000", "c.0024", "b/new"]:
        (folder / gone).remove()
        names.remove(gone)
        assert [entry.relative for entry in listing.entries()] == sorted(names)
    assert listing.entries() == Lister(folder).entries()


def test_a_poll_makes_one_request_for_each_series_and_one_more(minio, proxied):
    proxy = proxied(minio)
    folder = Location(minio.url)
    put(folder, *series("a", range(40)), *series("b", range(40)))
    listing = Lister(folder)
    assert len(listing.entries()) == 80
    before = proxy.requests
    assert len(listing.entries()) == 80
    assert proxy.requests - before == 3
