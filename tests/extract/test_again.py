"""Extracting into a folder that already holds something."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import summarystore as ss
from support.extraction import manifest, names, photos, points, tree, write


@pytest.fixture
def log(tmp_path):
    values = {"loss": 1.0, "x": np.ones(3), "out": ss.Image(photos(2), names=["dog", "cat"])}
    return write(tmp_path / "log", (1, values))


def identities(folder):
    statuses = {name: (folder / name).stat() for name in tree(folder)}
    return {name: (status.st_ino, status.st_mtime_ns) for name, status in statuses.items()}


def assert_as_if_fresh(log, out, **options):
    fresh = out.with_name(f"fresh-{len(os.listdir(out.parent))}")
    ss.extract(log, fresh, **options)
    assert tree(out) == tree(fresh)
    assert {p.relative_to(out) for p in out.rglob("*")} == {
        p.relative_to(fresh) for p in fresh.rglob("*")
    }


def test_a_second_run_touches_nothing(log, out):
    first = ss.extract(log, out)
    before = identities(out)

    second = ss.extract(log, out)

    assert (second.written, second.unchanged) == (0, first.written)
    assert (second.kinds, second.scalars) == (first.kinds, first.scalars)
    assert identities(out) == before


def test_a_grown_log_costs_only_what_is_new(log, out):
    ss.extract(log, out)
    before = identities(out)
    write(log, (2, {"loss": 2.0, "x": np.zeros(3)}))

    report = ss.extract(log, out)

    changed = {name for name, identity in identities(out).items() if identity != before.get(name)}
    assert changed == {"manifest.jsonl", "scalars.csv", "x/00000002.npy"}
    assert (report.written, report.unchanged) == (2, 3)
    assert_as_if_fresh(log, out)


def test_a_log_that_is_being_written_can_be_followed(tmp_path, out):
    with ss.Writer(tmp_path / "live") as writer:
        for step in range(3):
            writer.write(step, {"loss": float(step), "x": np.full(3, step)})
            writer.flush()
            report = ss.extract(tmp_path / "live", out, live=True)
            assert (report.written, report.unchanged, report.losses) == (2, step, ())
    assert ss.extract(tmp_path / "live", out).written == 0


def test_a_name_that_gains_a_second_step_loses_its_plain_name(log, out):
    ss.extract(log, out)
    write(log, (2, {"out": ss.Image(photos(1, seed=2), names=["dog"])}))

    report = ss.extract(log, out)

    assert names(out / "out") == ["cat.png", "dog~00000001.png", "dog~00000002.png"]
    assert report.removed == 1
    assert_as_if_fresh(log, out)


@pytest.mark.parametrize(
    ("run", "step", "values"),
    [
        (".", 2, {"out": ss.Image(photos(1, 1), names=["dog.png/puppy"])}),
        (".", 0, {"out": ss.Image(photos(1, 1), names=["DOG"])}),
        (".", 2, {"out": ss.Image(photos(1, 1), names=["dog.png"])}),
        (".", 1, {"X": np.zeros(2)}),
        ("x", 1, {"loss": 3.0, "y": np.zeros(2)}),
    ],
    ids=["folder", "earlier twin", "exact name", "tag twin", "run"],
)
def test_files_make_way_when_a_log_grows_into_their_names(log, out, run, step, values):
    ss.extract(log, out)
    write(log / run, (step, values))
    ss.extract(log, out)
    assert_as_if_fresh(log, out)


def test_latest_can_be_turned_on_and_off_in_one_folder(log, out):
    write(log, (1, {"loss": 2.0, "x": np.zeros(3)}))
    for latest in (False, True, False):
        ss.extract(log, out, latest=latest)
        assert_as_if_fresh(log, out, latest=latest)


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 0)])
def test_a_file_that_was_deleted_or_left_empty_is_written_again(log, out, harm):
    ss.extract(log, out)
    harm(out / "out/dog.png")
    assert ss.extract(log, out).written == 1
    assert_as_if_fresh(log, out)


def test_files_without_their_manifest_are_recognised_by_content(log, out):
    ss.extract(log, out)
    (out / "manifest.jsonl").unlink()
    assert ss.extract(log, out).written == 0
    assert_as_if_fresh(log, out)


@pytest.mark.parametrize("path", ["out/dog.png", "scalars.csv", "x", "out/cat.png/inside"])
def test_someone_elses_file_is_kept_and_all_the_rest_is_written(log, out, path):
    (out / path).parent.mkdir(parents=True)
    (out / path).write_text("mine")

    for _ in range(2):
        with pytest.raises(ss.SummaryStoreError, match=r"1 of the files .* without overwriting"):
            ss.extract(log, out)

    assert (out / path).read_text() == "mine"
    assert len(manifest(out)) == 3


def test_a_file_that_the_user_changed_is_kept_even_at_the_same_size(log, out):
    ss.extract(log, out)
    np.save(out / "x/00000001.npy", np.full(3, 7.0))
    later = (out / "manifest.jsonl").stat().st_mtime_ns + 10**9
    os.utime(out / "x/00000001.npy", ns=(later, later))

    with pytest.raises(ss.SummaryStoreError, match=r"x/00000001.npy: it has been changed"):
        ss.extract(log, out)

    assert np.load(out / "x/00000001.npy").tolist() == [7, 7, 7]
    assert "x/00000001.npy" not in manifest(out)


def test_changed_files_are_neither_replaced_nor_removed_when_the_log_grows(log, out):
    ss.extract(log, out)
    (out / "scalars.csv").write_text("mine")
    (out / "out/dog.png").write_text("mine too")
    write(log, (2, {"loss": 2.0, "out": ss.Image(photos(1), names=["dog"])}))

    with pytest.raises(ss.SummaryStoreError, match=r"scalars.csv: it has been changed"):
        ss.extract(log, out)

    assert (out / "scalars.csv").read_text() == "mine"
    assert (out / "out/dog.png").read_text() == "mine too"
    assert "out/dog~00000001.png" in manifest(out)


def test_what_came_from_another_log_is_kept(tmp_path, log, out):
    ss.extract(log, out)
    before = tree(out)
    other = write(tmp_path / "other", (1, {"loss": 5.0, "x": np.zeros(3)}))

    with pytest.raises(ss.SummaryStoreError, match="it came from another log"):
        ss.extract(other, out)

    assert tree(out) == before


def test_a_log_that_has_moved_is_still_the_same_log(tmp_path, log, out):
    ss.extract(log, out)
    moved = write(log.rename(tmp_path / "moved"), (2, {"loss": 2.0}))
    assert ss.extract(moved, out).written == 1
    assert len(points(out / "scalars.csv")) == 2


@pytest.mark.parametrize("text", ['{"mine": 1}\n', "notes\n", "[]\n"])
def test_someone_elses_manifest_stops_the_extraction_before_it_starts(log, out, text):
    out.mkdir()
    (out / "manifest.jsonl").write_text(text)
    with pytest.raises(ss.SummaryStoreError, match=r"manifest.jsonl is not as summarystore"):
        ss.extract(log, out)
    assert tree(out) == {"manifest.jsonl": text.encode()}


def test_a_manifest_that_points_outside_dest_is_refused(log, out):
    ss.extract(log, out)
    file = out / "manifest.jsonl"
    file.write_text(file.read_text().replace("out/dog.png", "../dog.png"))
    with pytest.raises(ss.SummaryStoreError, match=r"manifest.jsonl is not as summarystore"):
        ss.extract(log, out)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("x", "."),
        ("scalars.csv", "new"),
        ("scalars.csv", "kept"),
        ("manifest.jsonl", "new"),
        ("manifest.jsonl", "kept"),
        (".summarystore-journal", "."),
    ],
)
def test_a_link_is_never_followed_out_of_dest(tmp_path, log, out, link, target):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "kept").write_text("")
    out.mkdir()
    (out / link).symlink_to(elsewhere / target)

    with pytest.raises(ss.SummaryStoreError, match=link):
        ss.extract(log, out)

    assert tree(elsewhere) == {"kept": b""}
    assert (out / link).is_symlink()


def test_dest_itself_may_be_a_link(tmp_path, log, out):
    out.mkdir()
    (tmp_path / "link").symlink_to(out)
    ss.extract(log, tmp_path / "link")
    assert len(manifest(out)) == 4


def test_two_extractions_at_once_share_the_manifest(log, out):
    def meanwhile(done, total):
        if done == total:
            ss.extract(log, out, tags="out")

    ss.extract(log, out, tags="x", progress=meanwhile)

    assert list(manifest(out)) == names(out) == ["out/cat.png", "out/dog.png", "x/00000001.npy"]


@pytest.fixture(scope="module")
def long_log(tmp_path_factory):
    steps = ((s, {"loss": float(s), "out": ss.Image(photos(50, s))}) for s in range(20))
    return write(tmp_path_factory.mktemp("long"), *steps)


def test_an_interruption_keeps_what_was_done(long_log, out):
    def interrupt(done, total):
        if done > total / 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ss.extract(long_log, out, progress=interrupt, jobs=2)
    done = len(names(out))

    assert list(manifest(out)) == names(out)
    assert 0 < done < 1001
    assert ss.extract(long_log, out).written == 1001 - done
    assert_as_if_fresh(long_log, out)


@pytest.mark.parametrize("speed", [1e9, 0], ids=["with journals", "before the first journal"])
def test_a_killed_extraction_resumes_without_rewriting(long_log, out, speed):
    script = f"""
import os, signal, sys, time
import summarystore as ss
time.monotonic = lambda real=time.monotonic: real() * {speed}
kill = lambda done, total: done > total / 2 and os.kill(os.getpid(), signal.SIGKILL)
ss.extract(*sys.argv[1:], progress=kill, jobs=2)
"""
    killed = subprocess.run([sys.executable, "-c", script, long_log, out])
    assert killed.returncode == -signal.SIGKILL
    assert (out / ".summarystore-journal").exists() == bool(speed)
    before = identities(out / "out")

    report = ss.extract(long_log, out)

    assert report.unchanged == len(before) > 0
    assert identities(out / "out").items() >= before.items()
    assert_as_if_fresh(long_log, out)


def test_a_folder_that_the_first_release_filled_is_resumed_and_its_manifest_completed(out):
    here = Path(__file__).parent
    log = here.parent / "formats/version_1"
    ss.extract(log, out)
    shutil.copyfile(here / "first_release_manifest.jsonl", out / "manifest.jsonl")
    listed = manifest(out)

    report = ss.extract(log, out)

    assert (report.written, report.unchanged) == (0, len(listed))
    assert_as_if_fresh(log, out)
