"""A bucket as SOURCE and as DEST."""

import fsspec
import numpy as np
import pytest

import summarystore as ss
from support.command import run
from support.extraction import photos, tree, write


def objects(url):
    filesystem, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    found = filesystem.find(root)
    return {path[len(root) + 1 :]: filesystem.cat_file(path) for path in found}


def steps(*numbers):
    names = ["dog", "album/猫 #1 (100%) [x]"]
    return [
        (s, {"loss": float(s), "x": np.full(3, s), "out": ss.Image(photos(2, s), names=names)})
        for s in numbers
    ]


def test_a_bucket_gives_the_same_files_as_a_disk_also_as_the_log_grows(url, tmp_path):
    for step, unchanged in ((1, 0), (2, 1)):
        write(f"{url}/log", *steps(step))

        report = ss.extract(f"{url}/log", f"{url}/out")

        ss.extract(f"{url}/log", tmp_path / str(step))
        assert objects(f"{url}/out") == tree(tmp_path / str(step))
        assert (report.unchanged, report.losses) == (unchanged, ())
    assert ss.extract(f"{url}/log", f"{url}/out").written == 0


def test_someone_elses_object_is_kept(url, log):
    write(log, *steps(1))
    with fsspec.open(f"{url}/out/dog.png", "wb") as file:
        file.write(b"mine")

    with pytest.raises(ss.SummaryStoreError, match=r"out/dog.png: something else is there"):
        ss.extract(log, url)

    assert objects(url)["out/dog.png"] == b"mine"


def test_small_neighbours_are_fetched_together(s3, proxied, out):
    values = {"out": ss.Image(photos(50)), "w": [np.ones(5)] * 50}
    write(s3.url, *((step, values) for step in range(10)))
    proxy = proxied(s3)

    assert ss.extract(s3.url, out).written == 1000

    assert proxy.requests < 50


def test_a_second_run_makes_no_request_for_each_file(s3, proxied, log):
    write(log, (0, {"out": ss.Image(photos(100))}))
    ss.extract(log, s3.url)
    proxy = proxied(s3)

    assert ss.extract(log, s3.url).unchanged == 100

    assert proxy.requests < 15


@pytest.mark.slow
def test_ls_reads_under_one_percent_and_a_filter_little_more_than_it_takes(s3, proxied, out):
    noise = np.random.default_rng(0).random(1 << 18, np.float32)
    write(s3.url, *((step, {"x": noise, "loss": 1.0}) for step in range(64)))
    proxy = proxied(s3)

    assert run("ls", s3.url).status == 0
    assert proxy.downloaded_bytes < 64 * noise.nbytes / 100
    assert run("extract", s3.url, out, "--steps", "9").status == 0
    assert proxy.downloaded_bytes < 2 * noise.nbytes


@pytest.mark.slow
def test_every_command_takes_urls_and_storage_options(s3, monkeypatch):
    write(f"{s3.url}/log", *steps(1))
    options = [f"--storage-option={key}={value}" for key, value in s3.options.items()]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")

    for command, *dest in (["ls"], ["verify"], ["nans"], ["extract", "out"], ["repair", "new"]):
        result = run(command, f"{s3.url}/log", *(f"{s3.url}/{d}" for d in dest), *options)
        assert result.status == 0
        assert s3.options["secret"] not in result.out + result.err

    stored = b"".join(
        s3.filesystem().cat(f"{s3.url}/out", recursive=True, on_error="omit").values()
    )
    assert b"sha256" in stored
    assert s3.options["secret"] not in stored.decode("latin-1")


@pytest.mark.slow
def test_a_log_of_many_segments_takes_about_one_request_for_each(s3, proxied, out):
    with ss.Writer(s3.url) as one, ss.Writer(s3.url) as other:
        for step in range(30):
            for writer in (one, other):
                image = ss.Image(photos(70 if step < 5 else 2))
                writer.write(step, {"out": image, "w": np.ones(5), "loss": 1.0})
                writer.flush()
    proxy = proxied(s3)
    ss.Reader(s3.url)
    to_open = proxy.requests

    assert ss.extract(s3.url, out).written == 800 + 60 + 1

    assert proxy.requests - 2 * to_open <= 66
