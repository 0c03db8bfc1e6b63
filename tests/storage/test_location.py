"""Files behave alike on a disk, on each bucket server and on other fsspec filesystems."""

import hashlib
import os
import pickle
import sys
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pytest

from summarystore._errors import SummaryStoreError
from summarystore._storage import Location, disk, remote, store
from support.buckets import slow


@pytest.fixture(
    params=["disk", "named-temporaries", "mounted", "memory", "dir", "minio", slow("moto"), "gcs"]
)
def folder(request, tmp_path, monkeypatch):
    if request.param == "memory":
        return Location(f"memory://{uuid.uuid4().hex}")
    if request.param == "dir":
        return Location(f"dir://logs::file://{tmp_path}")
    if request.param in ("minio", "moto", "gcs"):
        return Location(request.getfixturevalue(request.param).url + "/logs/")
    if request.param == "named-temporaries":
        monkeypatch.setattr(disk, "_UNNAMED_FILES", False)
    if request.param == "mounted":
        (tmp_path / "mounts").write_text(f"b {tmp_path.resolve()} fuse.gcsfuse rw 0 0\n")
        monkeypatch.setattr(disk, "MOUNT_TABLE", str(tmp_path / "mounts"))
    return Location(tmp_path / "logs")


def test_ranges_are_short_only_at_the_end(folder):
    file = folder / "a/b"
    file.write([b"0123", memoryview(b"4567"), bytearray(b"8\r")], overwrite=False)

    assert file.read() == b"012345678\r"
    assert [file.read(*at) for at in [(2, 3), (8, 5), (10, 5), (99, 5), (3, 0), (7,), (11,)]] == [
        b"234", b"8\r", b"", b"", b"", b"78\r", b"",
    ]  # fmt: skip
    assert file.read(4, 1 << 60) == b"45678\r"


def test_a_listing_shows_new_files_with_their_own_names(folder):
    assert folder.stat() is None
    assert list(folder.walk()) == []
    names = ["a b/cat (1).png", "x#1", "[a]/100%20", "é/~ü+&", "empty"]
    for number, name in enumerate(names):
        (folder / name).write([b"x" * (4 - number)], overwrite=False)
        assert sorted(entry.relative for entry in folder.walk()) == sorted(names[: number + 1])

    assert folder.stat().is_folder
    for entry in folder.walk():
        assert entry.location == folder / entry.relative
        assert entry.location.read() == b"x" * entry.size_bytes
        assert entry.location.stat().version == entry.version
        assert list(entry.location.walk()) == []


def test_a_file_is_replaced_only_on_request(folder):
    file = folder / "file"
    file.write([b"old"], overwrite=False)
    with pytest.raises(FileExistsError):
        file.write([b"new"], overwrite=False)
    assert file.read() == b"old"

    file.write([b"newer"], overwrite=True, durable=True)
    assert file.read() == b"newer"
    assert [entry.relative for entry in folder.walk()] == ["file"]


def test_a_stream_that_fails_leaves_nothing(folder):
    def stream():
        yield b"x" * (2 << 20)
        raise KeyError("the source's own error")

    with pytest.raises(KeyError):
        (folder / "file").write(stream(), overwrite=False)
    assert list(folder.walk()) == []


def test_a_removed_file_cannot_be_read(folder):
    file = folder / "file"
    file.write([b"x"], overwrite=False)
    file.remove()
    file.remove()
    for size in (None, 1):
        with pytest.raises(SummaryStoreError, match="Cannot read"):
            file.read(0, size)


def test_a_large_stream_from_a_reused_buffer_arrives_whole(folder, monkeypatch):
    """It goes by way of a temporary file, and to a bucket in several parts."""
    monkeypatch.setattr(remote, "_IN_MEMORY_BYTES", 2 << 20)
    digest = hashlib.sha256()

    def stream():
        scratch = bytearray(np.random.default_rng(0).bytes(1 << 19))
        for number in range(70):
            scratch[0] = number
            digest.update(scratch)
            yield scratch

    (folder / "large").write(stream(), overwrite=False)
    assert hashlib.sha256((folder / "large").read()).digest() == digest.digest()


def test_a_location_survives_pickling(folder):
    (folder / "file").write([b"x"], overwrite=False)
    copy = pickle.loads(pickle.dumps(folder / "file"))
    assert (copy.parent, copy.name, copy.read()) == (folder, "file", b"x")


def test_short_writes_and_thousands_of_buffers_lose_nothing(tmp_path, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "writev", lambda file, buffers: write(file, b"".join(buffers)[:1001]))
    monkeypatch.setattr(os, "write", lambda file, data: write(file, data[:3]))
    buffers = [str(number).encode() for number in range(5000)]
    Location(tmp_path / "file").write(buffers, overwrite=False)
    assert (tmp_path / "file").read_bytes() == b"".join(buffers)


def test_a_walk_follows_links_once_and_prefers_real_names(tmp_path):
    root = tmp_path / "root"
    for folder in (root / "z/run", tmp_path / "elsewhere"):
        folder.mkdir(parents=True)
        (folder / "file").touch()
    for name, target in [("latest", "z/run"), ("z/up", ".."), ("out", "../elsewhere")]:
        (root / name).symlink_to(target)
    (root / "dangling").symlink_to("nothing")
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe")

    assert [entry.relative for entry in Location(root).walk()] == ["z/run/file", "out/file"]


def test_files_inside_an_archive_can_be_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.writestr("logs/run/file", b"0123")
    for inside, relative in [("logs", "run/file"), ("", "logs/run/file")]:
        (entry,) = Location(f"zip://{inside}::{tmp_path}/logs.zip").walk()
        assert (entry.relative, entry.location.read(1, 2)) == (relative, b"12")


def test_two_colons_in_a_path_are_part_of_a_name(url):
    folder = Location(f"{url}/resnet::v2/a::b")
    (folder / "file").write([b"x"], overwrite=False)
    assert [entry.relative for entry in Location(url).walk()] == ["resnet::v2/a::b/file"]
    assert Location(f"{url}/resnet::v2/a::b/file").read() == b"x"


def test_staged_memory_is_unmapped_though_a_client_still_holds_the_request():
    staged = remote.Staged()
    staged.append(b"0123" * 100_000)
    pages = staged.view().obj
    request = store.RequestData(staged.view(), slice(2, 6))
    assert request.read() == b"2301"
    staged.discard()
    assert pages.closed


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc")
def test_a_large_upload_is_closed_before_the_client_opens_it(monkeypatch, tmp_path):
    def put_file(filesystem, source, target):
        held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        seen.append((os.path.realpath(source) in held, Path(source).read_bytes()))

    seen = []
    monkeypatch.setattr(remote, "_IN_MEMORY_BYTES", 3)
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.put_file", put_file)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Location("memory://large").write([b"01", b"23"], overwrite=True)
    assert seen == [(False, b"0123")]
    assert list(tmp_path.iterdir()) == []


def test_a_local_path_does_not_move_with_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    location = Location("logs")
    monkeypatch.chdir("/")
    assert location == Location(f"file://{tmp_path}/logs/")


@pytest.mark.parametrize("path", [Path("s3://bucket/run"), os.path.abspath("gs://bucket/run")])
def test_a_url_that_lost_a_slash_is_refused(path):
    with pytest.raises(SummaryStoreError, match="as a string"):
        Location(path)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:ab/cd@bucket/run", "s3://***@bucket/run"),
        ("s3://bucket/me@host:1/run", "s3://bucket/me@host:1/run"),
        ("sftp://me:word@host:22/run", "sftp://***@host:22/run"),
        ("sftp://host:22/me@run", "sftp://host:22/me@run"),
        ("abfs://container@account/run", "abfs://container@account/run"),
        ("https://token@host/run?signature=x", "https://***@host/run?***"),
        ("zip://run::ftp://me:word@host/a.zip", "zip://run::ftp://***@host/a.zip"),
    ],
)
def test_a_url_is_shown_without_its_credentials(url, shown):
    assert str(Location(url)) == shown
    assert repr(Location(url)) == f"Location({shown!r})"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the mount table")
@pytest.mark.parametrize(
    ("row", "is_bucket"),
    [
        ("b {}/my\\040data fuse.gcsfuse", True),
        ("s3fs {}/my\\040data fuse.s3fs", True),
        ("mountpoint-s3 {} fuse", True),
        ("b {}/my fuse.gcsfuse", False),
        ("/dev/sdb {} fuseblk", False),
        ("b {0} fuse.gcsfuse rw 0 0\n/dev/sdb {0}/my\\040data ext4", False),
    ],
)
def test_the_nearest_mount_decides_what_is_a_bucket(tmp_path, monkeypatch, row, is_bucket):
    (tmp_path / "mounts").write_text(row.format(tmp_path.resolve()) + " rw 0 0\n")
    monkeypatch.setattr(disk, "MOUNT_TABLE", str(tmp_path / "mounts"))
    (tmp_path / "link").symlink_to("my data")
    assert disk.is_bucket(str(tmp_path / "link/run")) == is_bucket
