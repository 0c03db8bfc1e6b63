"""Logs that are read inside the zip or tar archive that people pass around."""

import gzip
import io
import pickle
import random
import tarfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import summarystore as ss
from support import cost, damage, logs

NAME = "events.out.tfevents.1.host"
ZIPS = {
    "stored": zipfile.ZIP_STORED,
    "deflated": zipfile.ZIP_DEFLATED,
    "bzip2": zipfile.ZIP_BZIP2,
    "lzma": zipfile.ZIP_LZMA,
}
TARS = ["tar", "gz", "bz2", "xz"]


def packed(files, form):
    out = io.BytesIO()
    if form in ZIPS:
        with zipfile.ZipFile(out, "w", ZIPS[form]) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return out.getvalue()
    with tarfile.open(fileobj=out, mode=f"w:{form}") as archive:
        for name, data in files.items():
            header = data if isinstance(data, tarfile.TarInfo) else tarfile.TarInfo()
            header.name, header.size = name, 0 if header is data else len(data)
            archive.addfile(header, None if header is data else io.BytesIO(data))
    return out.getvalue()


def by_run(path):
    reader = ss.Reader(path)
    return sorted((summary.run, identity) for summary, _, identity in logs.items(reader))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {
        f"logs/train/{NAME}": logs.foreign(),
        f"logs/val/{NAME}.gz": gzip.compress(logs.foreign(prefix="val/")),
        "logs/val/renamed": logs.foreign(7, "more/", 5000.0),
        f"logs/ours/{NAME}": logs.ours(tmp_path_factory.mktemp("ours"), 6),
        "logs/notes.txt": b"nothing to see here, in many words",
    }


@pytest.fixture(scope="module")
def unpacked(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    for name, data in files.items():
        logs.saved(folder, data, name)
    return by_run(folder)


@pytest.mark.parametrize("form", [*ZIPS, *TARS])
def test_an_archive_reads_like_the_folder_that_it_holds(tmp_path, files, unpacked, form):
    path = logs.saved(tmp_path, packed(files, form), "download")
    reader = ss.Reader(path)

    assert reader.runs() == ["logs/ours", "logs/train", "logs/val"]
    assert (reader.verify(), reader.refresh()) == ([], False)
    assert by_run(path) == unpacked
    assert list(tmp_path.iterdir()) == [path]


def test_a_tar_archive_of_the_oldest_format_is_read(tmp_path):
    data = bytearray(packed({f"run/{NAME}": logs.foreign(2)}, "tar"))
    data[257:265], data[148:156] = bytes(8), b" " * 8
    data[148:155] = b"%06o\0" % sum(data[:512])
    reader = ss.Reader(logs.saved(tmp_path, bytes(data), "old"))
    assert (reader.runs(), reader.verify()) == (["run"], [])


def test_summaries_of_an_archive_are_read_in_another_process(tmp_path, files):
    paths = [logs.saved(tmp_path, packed(files, form), form) for form in ("deflated", "gz", "xz")]
    summaries = [ss.Reader(path).get("val/image", 54) for path in paths]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert list(pool.map(ss.Summary.encoded, summaries)) == [logs.png(54)] * 3
    assert max(len(pickle.dumps(summary)) for summary in summaries) < 4000


def test_an_archive_in_a_bucket_is_read(tmp_path, s3, files, unpacked):
    for form in "deflated", "gz":
        logs.saved(tmp_path, packed(files, form), form)
    s3.upload(tmp_path, "archives")
    assert by_run(f"{s3.url}/archives/deflated") == by_run(f"{s3.url}/archives/gz") == unpacked


@pytest.mark.parametrize("form", ["deflated", "tar"])
def test_names_in_an_archive_stay_below_its_root(tmp_path, form):
    folders = ["./a/", "/b/", "../../c/", "d\\e\\", "C:\\f\\", "g/../../"]
    archive = packed({folder + NAME: logs.foreign(2) for folder in folders}, form)
    runs = ss.Reader(logs.saved(tmp_path, archive, "logs")).runs()
    assert runs == ["__", "__/__/c", "a", "b", "d/e", "f"]


def test_links_in_a_tar_archive_reach_only_its_own_files(tmp_path):
    def link(sort, target):
        header = tarfile.TarInfo()
        header.type, header.linkname = sort, target
        return header

    outside = logs.saved(tmp_path, logs.foreign(9))
    files = {
        f"a/{NAME}": logs.foreign(2),
        f"a/{NAME}.latest": link(tarfile.SYMTYPE, NAME),
        f"hard/{NAME}": link(tarfile.LNKTYPE, f"a/{NAME}"),
        f"soft/{NAME}": link(tarfile.SYMTYPE, f"../a/{NAME}"),
        f"outside/{NAME}": link(tarfile.SYMTYPE, str(outside)),
        f"loop/{NAME}": link(tarfile.SYMTYPE, NAME),
    }
    reader = ss.Reader(logs.saved(tmp_path, packed(files, "tar"), "logs.tar"))
    counts = {info.run: info.count for info in reader.describe() if info.tag == "loss"}
    assert counts == {"a": 2, "hard": 2, "soft": 2}


@pytest.mark.parametrize("form", ["tar", "gz", "xz"])
def test_a_cut_tar_archive_gives_what_came_before_and_says_so(tmp_path, files, unpacked, form):
    whole = packed(files, form)
    for share in 0.3, 0.5, 0.7:
        path = logs.saved(tmp_path, whole[: int(len(whole) * share)], f"cut{share}")
        found = by_run(path)
        assert found and set(found) < set(unpacked)
        assert any("cut off" in loss.reason for loss in ss.Reader(path).losses)


def test_a_damaged_tar_header_costs_only_its_own_file(tmp_path, files):
    data = packed(files, "tar").replace(b"logs/val/renamed", b"logs/val/rename?")
    reader = ss.Reader(logs.saved(tmp_path, data, "logs.tar"))
    assert reader.runs() == ["logs/ours", "logs/train", "logs/val"]
    assert "more/loss" not in reader.tags()
    (loss,) = reader.losses
    assert "no intact header" in loss.reason


@pytest.mark.parametrize("form", ["stored", "deflated", "lzma", "tar", "gz", "bz2"])
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 40), marks=pytest.mark.slow)])
def test_a_damaged_archive_gives_nothing_wrong_and_no_crash(tmp_path, form, seeds):
    files = {f"{run}/{NAME}": logs.foreign(8, run) for run in "abc"}
    whole = packed(files, form)
    everything = logs.contents(logs.saved(tmp_path, whole, "whole"))
    for seed in seeds:
        rng, data = random.Random(seed), bytearray(whole)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path = logs.saved(tmp_path, bytes(data), f"damaged{seed}")
        try:
            found = logs.contents(path)
        except ss.SummaryStoreError:
            continue
        assert set(found) <= set(everything)  # A false back-reference can repeat a whole record.
        assert found == everything or ss.Reader(path).verify()


def test_a_cut_zip_archive_says_what_to_do(tmp_path, files):
    with pytest.raises(ss.SummaryStoreError, match="zip -FF"):
        ss.Reader(logs.saved(tmp_path, packed(files, "deflated")[:-100], "logs.zip"))


@pytest.mark.parametrize(
    ("at", "value", "reason"),
    [(8, b"\x01", "encrypted"), (10, b"\x09", "method 9"), (24, b"\xf0" * 4, "refused")],
)
def test_a_zip_member_that_cannot_be_read_is_a_loss(tmp_path, at, value, reason):
    data = bytearray(packed({f"{run}/{NAME}": logs.foreign(2) for run in "ab"}, "deflated"))
    at += data.rindex(b"PK\x01\x02")
    data[at : at + len(value)] = value
    reader = ss.Reader(logs.saved(tmp_path, bytes(data), "logs.zip"))

    assert reader.runs() == ["a"]
    assert [(loss.run, reason in loss.reason) for loss in reader.losses] == [("b", True)]


def test_an_archive_without_logs_says_so(tmp_path):
    np.savez(tmp_path / "arrays.npz", np.ones(9))
    with pytest.raises(ss.SummaryStoreError, match=r"not an event file.*archive"):
        ss.Reader(tmp_path / "arrays.npz")


def test_a_log_that_holds_an_archive_is_not_taken_for_one(tmp_path):
    padding = damage.tensor("x", "DT_STRING", [], string_val=[b"ustar\x0000" * 99 + b"x"])
    for shift in range(8):
        data = damage.version() + damage.scalar("t" * (shift + 1), 0, 1) + damage.record(0, padding)
        assert len(ss.Reader(logs.saved(tmp_path, data, f"log{shift}")).tags()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("form", ["folder", "deflated", "gz"])
def test_reading_many_compressed_files_by_turns_fetches_each_a_few_times(tmp_path, form):
    rng, files = np.random.default_rng(0), {}
    for host in range(24):
        contents = rng.integers(0, 16, (25, 100_000), np.uint8)
        values = [
            damage.tensor(f"h{host}", "DT_UINT8", [100_000], tensor_content=bytes(c))
            for c in contents
        ]
        files[f"{NAME}{host}"] = b"".join(map(damage.record, range(25), values))
    if form == "folder":
        for name, data in files.items():
            logs.saved(tmp_path, gzip.compress(data, 1), name)
    elif form == "gz":
        logs.saved(tmp_path, gzip.compress(packed(files, "tar"), 1), form)
    else:
        with zipfile.ZipFile(tmp_path / form, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as out:
            for name, data in files.items():
                out.writestr(name, data)
    before = cost.bytes_read()
    reader = ss.Reader(tmp_path if form == "folder" else tmp_path / form)
    assert sum(summary.read().size for summary in reader.summaries()) == 60_000_000
    fetched = cost.bytes_read() - before
    assert 1 < fetched / sum(path.stat().st_size for path in tmp_path.iterdir()) < 6
