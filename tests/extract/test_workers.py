"""Extraction on other executors, among them a real Dask cluster."""

import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import summarystore as ss
from support import internals, missing
from support.command import run
from support.extraction import manifest, names, photos, tree, write
from support.servers import free_port


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    def values(step):
        return {"loss": float(step), "w": np.full(1000, step), "out": ss.Image(photos(60, step))}

    return write(tmp_path_factory.mktemp("log"), *((step, values(step)) for step in range(12)))


@pytest.fixture(scope="module")
def expected(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    ss.extract(log, folder, jobs=1)
    return tree(folder)


@pytest.fixture(scope="module")
def client():
    try:
        import distributed
    except ImportError:
        missing("Dask's `distributed`")
    with (
        distributed.LocalCluster(
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            n_workers=2,
            threads_per_worker=1,
            env={"AWS_EC2_METADATA_DISABLED": "true"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_the_number_of_threads_changes_nothing(log, out, expected):
    ss.extract(log, out, jobs=7)
    assert tree(out) == expected


@pytest.mark.slow
def test_dask_gives_the_same_files_each_time_it_is_asked(log, tmp_path, expected, client):
    for _ in range(2):
        result = run("extract", log, tmp_path / "out", "--scheduler", client.scheduler.address)
        assert result.status == 0
        assert tree(tmp_path / "out") == expected
        (tmp_path / "out").rename(tmp_path / os.urandom(4).hex())


@pytest.mark.slow
def test_dask_workers_read_and_write_the_bucket_themselves(s3, client, tmp_path):
    write(f"{s3.url}/log", *((step, {"out": ss.Image(photos(40, step))}) for step in range(3)))
    ss.extract(f"{s3.url}/log", tmp_path / "local")

    ss.extract(
        f"{s3.url}/log", f"{s3.url}/out", executor=client.get_executor(), storage_options=s3.options
    )

    s3.filesystem().get(f"{s3.url}/out", str(tmp_path / "out"), recursive=True)
    assert tree(tmp_path / "out") == tree(tmp_path / "local")


@pytest.mark.slow
def test_dask_gives_the_same_files_when_a_worker_is_killed_midway(log, out, expected, client):
    victims = [min(client.run(os.getpid).values())]

    def kill(done, total):
        if victims and done > total / 10:
            os.kill(victims.pop(), signal.SIGKILL)

    ss.extract(log, out, executor=client.get_executor(pure=False), jobs=4, progress=kill)

    assert not victims
    assert tree(out) == expected


def test_a_broken_pool_is_an_error_that_keeps_what_was_done(log, out, expected):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        victims = [executor.submit(os.getpid).result()]

        def kill(done, total):
            if victims and done > total / 10:
                os.kill(victims.pop(), signal.SIGKILL)

        with pytest.raises(ss.SummaryStoreError, match="run it again"):
            ss.extract(log, out, executor=executor, jobs=1, progress=kill)

    assert 0 < len(manifest(out)) <= len(names(out))
    ss.extract(log, out)
    assert tree(out) == expected


def test_workers_that_write_to_disks_of_their_own_are_noticed(log, out):
    class OtherMachine(ThreadPoolExecutor):
        def submit(self, *task):
            return super().submit(leave_nothing_here, *task)

    def leave_nothing_here(function, *arguments):
        result = function(*arguments)
        for path in [*out.glob("w/*.npy"), *out.glob("out/**/*.png")]:
            path.unlink()
        return result

    with OtherMachine(1) as executor, pytest.raises(ss.SummaryStoreError, match="shared file"):
        ss.extract(log, out, executor=executor)


@pytest.mark.slow
def test_workers_with_another_version_are_refused(log, out, monkeypatch, client):
    monkeypatch.setattr(ss, "__version__", "0.0.1")
    result = run("extract", log, out, "--scheduler", client.scheduler.address)
    assert result.status == 1
    assert "lacks summarystore 0.0.1" in result.err


@pytest.mark.slow
def test_a_scheduler_that_is_not_there_is_named(log, out, monkeypatch, client):
    internals.set_limit(monkeypatch, "seconds for a scheduler to answer", 0.5)
    address = f"tcp://127.0.0.1:{free_port()}"
    result = run("extract", log, out, "--scheduler", address)
    assert result.status == 1
    assert f"Cannot reach a Dask scheduler at {address}" in result.err


def test_without_dask_the_command_says_what_to_install(log, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    result = run("extract", log, out, "--scheduler", "tcp://127.0.0.1:1")
    assert result.status == 1
    assert "pip install" in result.err
