"""Every command takes every kind of URL, as SOURCE and as DEST."""

import functools
import http.server
import threading

import fsspec
import numpy as np
import pytest

import summarystore as ss
from support.buckets import slow
from support.command import run

IMAGES = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)


def write(logdir):
    with ss.Writer(logdir) as writer:
        for step in range(2):
            images = ss.Image(IMAGES, names=[f"album/cat ({step})", f"[dog] #{step}"])
            writer.write(step, {"loss": 0.5, "x": np.array([1.0, np.nan]), "image": images})
            writer.flush()


def files(folder):
    filesystem, root = fsspec.url_to_fs(str(folder), use_listings_cache=False)
    return {path[len(root) + 1 :]: filesystem.cat_file(path) for path in filesystem.find(root)}


@pytest.mark.parametrize("jobs", ["1", slow("2")])
def test_every_command_works_from_url_to_url(url, tmp_path, jobs):
    write(f"{url}/log/run")
    results = [run(command, f"{url}/log") for command in ("ls", "verify", "nans")]
    assert [result.status for result in results] == [0, 0, 0]
    assert "loss" in results[0].out

    assert run("repair", f"{url}/log", f"{url}/repaired").status == 0
    assert run("extract", f"{url}/repaired", f"{url}/out", "--jobs", jobs).status == 0
    assert run("extract", f"{url}/repaired", tmp_path, "--jobs", jobs).status == 0
    assert "run/image/[dog] #1.png" in files(tmp_path)
    assert files(f"{url}/out") == files(tmp_path)


def test_an_event_file_can_be_read_from_a_web_server_without_ranges(tmp_path):
    write(tmp_path)
    (file,) = tmp_path.iterdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            reader = ss.Reader(f"http://127.0.0.1:{server.server_port}/{file.name}?signature=x")
            np.testing.assert_array_equal(reader.get("image", 1).read(), IMAGES)
            assert reader.verify() == []
        finally:
            server.shutdown()
