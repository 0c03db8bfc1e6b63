"""Several extractions into one DEST at the same time."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import fsspec
import numpy as np
import pytest

import summarystore as ss
from support.extraction import manifest, names, tree, write

RUNS = "abcd"


def grow(log, step):
    for run in RUNS:
        write(log / run, (step, {"loss": float(step), "acc": 0.5, "x": np.full(3, step)}))


def extract_each_run_at_once(log, dest):
    """They all wait for each other just before they save their manifests."""
    barrier = threading.Barrier(len(RUNS))

    def extract(run):
        waited = []

        def wait(done, total):
            if done == total and not waited:
                waited.append(barrier.wait(60))

        return ss.extract(log, dest, runs=run, progress=wait)

    with ThreadPoolExecutor(len(RUNS)) as pool:
        futures = [pool.submit(extract, run) for run in RUNS]
        for future in as_completed(futures):
            future.result()  # The first to fail is the cause; the others only miss it.
    return [future.result() for future in futures]


def test_they_leave_what_one_extraction_would_round_after_round(tmp_path, log, out):
    for step in range(4):
        grow(log, step)

        reports = extract_each_run_at_once(log, out)

        assert [report.written for report in reports] == [2] * len(RUNS)
        ss.extract(log, tmp_path / str(step))
        assert tree(out) == tree(tmp_path / str(step))
        assert not (out / ".summarystore-journal").exists()


@pytest.mark.slow
def test_they_share_a_bucket_too(url, log, out):
    for step in range(2):
        grow(log, step)
        extract_each_run_at_once(log, url)
    ss.extract(log, out)

    with fsspec.open(f"{url}/manifest.jsonl", skip_instance_cache=True) as file:
        assert file.read() == (out / "manifest.jsonl").read_bytes()


def test_a_file_that_another_removed_meanwhile_is_not_listed_again(log, out):
    dog = {"out": ss.Image(np.zeros((1, 2, 2, 3), np.uint8), names=["dog"])}
    write(log, (1, dog))
    ss.extract(log, out)
    write(log, (2, {**dog, "x": np.ones(2)}))

    def meanwhile(done, total):
        if done == total:
            ss.extract(log, out, tags="out")

    ss.extract(log, out, tags="x", progress=meanwhile)

    assert list(manifest(out)) == names(out)
    assert "out/dog.png" not in names(out)


@pytest.mark.parametrize("extracted_before", [False, True])
def test_of_two_that_want_one_file_the_later_says_so_and_can_run_again(log, out, extracted_before):
    grow(log, 0)
    if extracted_before:
        ss.extract(log, out)
        grow(log, 1)

    def meanwhile(done, total):
        if done == 0:
            ss.extract(log, out, runs="a", tags="acc")

    with pytest.raises(ss.SummaryStoreError, match="another extraction wrote it meanwhile"):
        ss.extract(log, out, runs="a", tags="loss", progress=meanwhile)

    assert "a/scalars.csv" in manifest(out)
    assert ss.extract(log, out, runs="a", tags="loss").written == 1


def test_the_lock_of_a_killed_extraction_is_broken(log, out, monkeypatch):
    grow(log, 0)
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() * 1000)
    (out / ".summarystore-journal").mkdir(parents=True)
    (out / ".summarystore-journal/0-killed.lock").write_text("claim")

    ss.extract(log, out)

    assert list(manifest(out)) == names(out)
