"""Files behave alike on a disk, on each bucket server and on other fsspec filesystems."""

import errno
import mmap
import os
import pickle
import sys
import uuid
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest

import summarystore as ss
from support import damage, internals, logs
from support.buckets import slow
from support.extraction import flip_a_bit, write

ABOVE_WHAT_IS_UPLOADED_FROM_MEMORY = 65 << 20


class Folder:
    """A path or URL, with fsspec's own view of the files below it."""

    def __init__(self, url, filesystem=None):
        self.url = url
        found, self._root = fsspec.url_to_fs(url.rstrip("/"), skip_instance_cache=True)
        self._filesystem = filesystem or found

    def names(self):
        """Every file but an extraction's manifest, also those that are hidden."""
        self._filesystem.invalidate_cache()
        found = {path.removeprefix(f"{self._root}/") for path in self._filesystem.find(self._root)}
        return sorted(found - {"manifest.jsonl"})

    def read(self, name):
        return self._filesystem.cat_file(f"{self._root}/{name}")

    def replace(self, name, data):
        self._filesystem.pipe_file(f"{self._root}/{name}", data)

    def remove(self, name):
        self._filesystem.rm_file(f"{self._root}/{name}")


def refuse_unnamed_files(monkeypatch):
    """As NFS does."""
    real_open, unnamed = os.open, getattr(os, "O_TMPFILE", -1)

    def refusing(path, flags, *arguments, **options):
        if flags & unnamed == unnamed:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        return real_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", refusing)


@pytest.fixture(
    params=["disk", "named-temporaries", "mounted", "memory", "dir", "minio", slow("moto"), "gcs"]
)
def folder(request, tmp_path, monkeypatch):
    if request.param == "memory":
        return Folder(f"memory://{uuid.uuid4().hex}")
    if request.param == "dir":
        return Folder(f"dir://logs::file://{tmp_path}")
    if request.param in ("minio", "moto", "gcs"):
        bucket = request.getfixturevalue(request.param)
        return Folder(f"{bucket.url}/logs/", bucket.filesystem())
    if request.param == "named-temporaries":
        refuse_unnamed_files(monkeypatch)
    if request.param == "mounted":
        internals.pretend_mounts(monkeypatch, tmp_path, f"b {tmp_path.resolve()}/logs fuse.gcsfuse")
    return Folder(str(tmp_path / "logs"))


def noise(size):
    return np.random.default_rng(0).bytes(size)


def one_summary_in(folder):
    return ss.Reader(write(folder.url, (0, {"x": ss.File(noise(1000), "x")}))).get("x", 0)


def test_a_read_that_reaches_past_the_end_of_a_file_is_damage(folder):
    summary = one_summary_in(folder)
    assert summary.encoded() == noise(1000)
    data = folder.read(summary.source)
    start, end = max(damage.spans(data), key=lambda span: span[1] - span[0])

    for size in (end - 1, start, start - 5):
        folder.replace(summary.source, data[:size])
        with pytest.raises(ss.CorruptDataError):
            summary.encoded()

    folder.replace(summary.source, data[:end] + damage.header(1 << 60))
    reader = ss.Reader(folder.url)
    assert reader.get("x", 0).encoded() == noise(1000)
    assert end in [loss.start for loss in reader.losses]


def test_a_listing_shows_new_files_with_their_own_names(folder, tmp_path):
    reader = ss.Reader(folder.url, live=True)
    assert reader.runs() == []
    names = [f"{name}.tfevents" for name in ["a b/cat (1)", "x#1", "[a]/100%20", "é/~ü+&"]]
    files = {name: damage.version() + damage.scalar(name, 0, 1.0) for name in names}
    for count, (name, data) in enumerate(files.items(), 1):
        ss.extract(write(tmp_path / "source", (0, {"t": ss.File(data, name)})), folder.url)
        reader.refresh()
        found = {summary.tag: summary.source for summary in reader.summaries()}
        assert found == {name: f"t/{name}" for name in names[:count]}

    ss.extract(write(tmp_path / "source", (0, {"t": ss.File(b"", "empty")})), folder.url)
    files["empty"] = b""
    assert {name[2:]: folder.read(name) for name in folder.names()} == files


def test_an_extraction_replaces_and_removes_only_its_own_files(folder, tmp_path):
    source = write(tmp_path / "source", (0, {"loss": 1.0, "t": ss.File(b"old", "own")}))
    ss.extract(source, folder.url)
    folder.replace("t/theirs", b"theirs")
    write(source, (1, {"loss": 2.0, "t": ss.File(b"new", "own")}))
    write(source, (1, {"t": ss.File(b"ours", "theirs")}))

    with pytest.raises(ss.SummaryStoreError, match="t/theirs"):
        ss.extract(source, folder.url)

    assert folder.names() == ["scalars.csv", "t/own~00000000", "t/own~00000001", "t/theirs"]
    assert len(folder.read("scalars.csv").splitlines()) == 3
    assert folder.read("t/theirs") == b"theirs"


def test_a_file_whose_source_fails_halfway_leaves_only_the_intact_parts(folder, tmp_path):
    data = noise(9 << 20)  # A log of this size is not checked on opening.
    source = write(tmp_path / "source", (0, {"t": ss.File(data, "file")}))
    flip_a_bit(source, data[-100:])
    assert ss.Reader(source).losses == []

    assert ss.extract(source, folder.url).losses
    assert [name for name in folder.names() if not name.startswith("t/file.partial/")] == []


def test_a_removed_file_cannot_be_read(folder):
    summary = one_summary_in(folder)
    folder.remove(summary.source)
    with pytest.raises(ss.SummaryStoreError, match="Cannot read"):
        summary.read()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A log with one large file in it, and that file's bytes."""
    data = noise(ABOVE_WHAT_IS_UPLOADED_FROM_MEMORY)
    return write(tmp_path_factory.mktemp("large"), (0, {"t": ss.File(data, "large")})), data


@pytest.mark.slow
def test_a_large_file_arrives_whole(folder, large):
    """It goes by way of a temporary file, and to a bucket in several parts."""
    source, data = large
    ss.extract(source, folder.url)
    is_whole = folder.read("t/large") == data  # pytest would take minutes to show a difference.
    folder.remove("t/large")
    assert is_whole


def test_a_summary_survives_pickling(folder):
    summary = one_summary_in(folder)
    copy = pickle.loads(pickle.dumps(summary))
    assert (copy, copy.encoded()) == (summary, noise(1000))


def test_short_writes_and_thousands_of_buffers_lose_nothing(tmp_path, monkeypatch):
    real_write, counts = os.write, []

    def gather(file, buffers):
        counts.append(len(buffers))
        return real_write(file, b"".join(buffers)[:1001])

    monkeypatch.setattr(os, "writev", gather)
    monkeypatch.setattr(os, "write", lambda file, data: real_write(file, data[:30]))
    pixels = np.random.default_rng(0).integers(0, 256, (2000, 1, 1, 3), np.uint8)
    reader = ss.Reader(write(tmp_path, (0, {"x": ss.Image(pixels)})))

    assert max(counts) == 1024  # The most that the system takes in one call.
    np.testing.assert_array_equal(reader.get("x", 0).read(), pixels)
    assert reader.verify() == []


def test_a_reader_follows_links_once_and_prefers_real_names(tmp_path):
    root = tmp_path / "root"
    for folder in (root / "z/run", tmp_path / "elsewhere"):
        logs.saved(folder, logs.foreign(1))
    for name, target in [("latest", "z/run"), ("z/up", ".."), ("out", "../elsewhere")]:
        (root / name).symlink_to(target)
    (root / "dangling").symlink_to("nothing")
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe")

    reader = ss.Reader(root)
    assert (reader.runs(), reader.losses) == (["out", "z/run"], [])


def test_files_inside_an_archive_can_be_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.writestr("logs/run/events.out.tfevents.1.host", logs.foreign(1))
    for inside, run in [("logs", "run"), ("", "logs/run")]:
        summary = ss.Reader(f"zip://{inside}::{tmp_path}/logs.zip").get("image", 0)
        assert (summary.run, summary.encoded()) == (run, logs.png(0))


def test_two_colons_in_a_path_are_part_of_a_name(url):
    run = write(f"{url}/resnet::v2/a::b", (0, {"loss": 1.0}))
    assert ss.Reader(url).runs() == ["resnet::v2/a::b"]
    assert ss.Reader(run).get("loss", 0).read() == 1.0


def test_an_uploads_memory_is_unmapped_though_the_client_holds_the_request(bucket, monkeypatch):
    mapped, real_map = [], mmap.mmap

    def remembered(*arguments, **options):
        mapped.append(real_map(*arguments, **options))
        return mapped[-1]

    with ss.Writer(bucket.url) as writer:
        monkeypatch.setattr(mmap, "mmap", remembered)
        writer.write(0, {"x": ss.File(noise(400_000), "x")})
    assert mapped
    assert all(pages.closed for pages in mapped)


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc")
def test_a_large_upload_is_closed_before_the_client_opens_it(monkeypatch, tmp_path, large):
    def put_file(filesystem, path, target):
        held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        seen.append((os.path.realpath(path) in held, Path(path).read_bytes() == data))

    (source, data), seen = large, []
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.put_file", put_file)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    ss.extract(source, f"memory://{uuid.uuid4().hex}")
    assert seen == [(False, True)]
    assert list(tmp_path.iterdir()) == []


def test_a_local_path_does_not_move_with_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = ss.Reader(write("logs", (0, {"x": np.zeros(2)})))
    monkeypatch.chdir("/")
    write(f"file://{tmp_path}/logs/", (1, {"x": np.ones(2)}))
    assert reader.refresh()
    assert [summary.read().tolist() for summary in reader.summaries()] == [[0, 0], [1, 1]]


@pytest.mark.parametrize("path", [Path("s3://bucket/run"), os.path.abspath("gs://bucket/run")])
def test_a_url_that_lost_a_slash_is_refused(path):
    for opened in (ss.Reader, ss.Writer):
        with pytest.raises(ss.SummaryStoreError, match="as a string"):
            opened(path)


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
    text, representation = internals.shown(url)
    assert text == shown
    assert representation.endswith(f"({shown!r})")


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
    internals.pretend_mounts(monkeypatch, tmp_path, row.format(tmp_path.resolve()))
    (tmp_path / "my data").mkdir()
    (tmp_path / "link").symlink_to("my data")
    run = write(tmp_path / "link/run", (0, {"loss": 1.0}))
    assert (len(list(run.iterdir())) > 1) == is_bucket  # A bucket gets a segment on opening.
