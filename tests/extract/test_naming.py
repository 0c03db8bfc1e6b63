"""The paths that runs, tags and names get."""

import random
import unicodedata
import uuid

import fsspec
import numpy as np
import pytest

import summarystore as ss
from support import second_writer
from support.extraction import manifest, names, photos, write

pytestmark = pytest.mark.filterwarnings("ignore:.*was written as:RuntimeWarning")

PHOTO = photos(1, side=2)


def named(name, step=0, tag="t", pixels=PHOTO, **options):
    return step, {tag: ss.Image(pixels, names=[name], **options)}


def unnamed(tag, step=0):
    return step, {tag: np.ones(2)}


def file(name, step=0, tag="t"):
    return step, {tag: ss.File(b"", name)}


@pytest.fixture
def paths_of(log, out):
    def extract(*writes):
        """The paths of all the files, in the order in which their values were written."""
        with ss.Writer(log) as writer:
            for number, (step, values) in enumerate(writes):
                writer.write(step, values, wall_time=number + 1)
        ss.extract(log, out)
        lines = manifest(out)
        return sorted(lines, key=lambda path: lines[path]["wall_time"])

    return extract


def test_an_ordinary_name_stays_as_it_is(paths_of):
    ordinary = [
        "a b.png",
        "album 2/猫 (1).png",
        "100% [x] #1 & co, 'ltd'.png",
        "IMG_1.PNG",
        ".hidden.png",
        "a~2.png",
        "console.png",
        "e\u0301.png",
        "x" * 251 + ".png",
        "dots..png",
    ]
    assert paths_of(*map(named, ordinary)) == [f"t/{name}" for name in ordinary]


def test_other_names_are_changed_as_documented(paths_of):
    cases = [
        (unnamed("act/mid", 120), ["act/mid/00000120.npy"]),
        ((120, {"t": ss.Image(photos(2))}), ["t/00000120_0.png", "t/00000120_1.png"]),
        (unnamed("t", -5), ["t/-0000005.npy"]),
        (named("cat.jpg"), ["t/cat.jpg.png"]),
        (named("cat.jpeg", format="jpeg"), ["t/cat.jpeg"]),
        (named("cat.png", pixels=PHOTO / 255), ["t/cat.npy", "t/cat.png"]),
        (file("notes.tar.gz"), ["t/notes.tar.gz"]),
        (named("../../x"), ["t/%2E%2E/%2E%2E/x.png"]),
        (named("/etc/x"), ["t/_/etc/x.png"]),
        (named("C:\\x?"), ["t/C%3A%5Cx%3F.png"]),
        (named("nul"), ["t/_nul.png"]),
        (named("album/"), ["t/album/_.png"]),
        (file("..", tag="f"), ["f/%2E%2E"]),
        (unnamed(".git/hooks"), ["_.git/hooks/00000000.npy"]),
    ]
    assert paths_of(*(write for write, _ in cases)) == [p for _, paths in cases for p in paths]


def test_a_name_at_several_steps_gets_each_step_and_never_the_plain_name(paths_of):
    assert paths_of(named("dog", 1), named("cat", 1), named("dog", 120), named("dog", 120)) == [
        "t/dog~00000001.png",
        "t/cat.png",
        "t/dog~00000120.png",
        "t/dog~00000120~2.png",
    ]


def test_twins_by_case_or_normalisation_are_told_apart(paths_of):
    twins = map(named, ["Cat.png", "cat.png", "é.png", "e\u0301.png"])
    assert paths_of(*twins, unnamed("loss"), unnamed("Loss")) == [
        "t/Cat.png",
        "t/cat~2.png",
        "t/é.png",
        "t/e\u0301~2.png",
        "loss~2/00000000.npy",
        "Loss/00000000.npy",
    ]


def test_a_name_that_needs_no_change_beats_one_that_was_changed_into_it(paths_of):
    items = map(named, ["a?", "a%3F.png", "b", "b", "b~2.png"])
    assert paths_of(*items) == ["t/a%3F~2.png", "t/a%3F.png", "t/b.png", "t/b~3.png", "t/b~2.png"]


def test_a_folder_beats_a_file(paths_of):
    assert paths_of(named("a.png"), named("a.png/b.png")) == ["t/a~2.png", "t/a.png/b.png"]


def test_tags_keep_clear_of_run_folders_and_our_own_files(log, out):
    write(log, *map(unnamed, ["train/x", "manifest.jsonl", "Scalars.csv"]))
    write(log / "train", unnamed("x"))

    ss.extract(log, out)

    assert {(x["run"], x["tag"]): p.rpartition("/")[0] for p, x in manifest(out).items()} == {
        (".", "train/x"): "train~2/x",
        (".", "manifest.jsonl"): "manifest.jsonl~2",
        (".", "Scalars.csv"): "Scalars.csv~2",
        ("train", "x"): "train/x",
    }


def test_a_run_keeps_clear_of_our_own_files(log, out):
    for run in ["scalars.csv", "a", "a/scalars.csv", "manifest.jsonl"]:
        write(log / run, (0, {"loss": 1.0}))

    ss.extract(log, out)

    assert {line["run"]: path for path, line in manifest(out).items()} == {
        "scalars.csv": "scalars.csv~2/scalars.csv",
        "a": "a/scalars.csv",
        "a/scalars.csv": "a/scalars.csv~2/scalars.csv",
        "manifest.jsonl": "manifest.jsonl~2/scalars.csv",
    }


# What a run's folder can be made of, then a tag, and then an item's name.
RUN_PIECES = [
    *("a", "A", "b", " ", "~2", "~00000001", "_", ".png", ".PNG", ".npy", "é", "e\u0301", "ß"),
    *("SS", "ı", "I", "\u200d", "con", "NUL", "%3A", ":", "\\", "\n", "00000001", "scalars.csv"),
    "manifest.jsonl",
]
TAG_PIECES = [*RUN_PIECES, "/", "/", "/", ".", "..", "\0", "猫" * 100, "x" * 250, "a/" * 300]
NAME_PIECES = [*TAG_PIECES, "\udc80"]


def write_random_run(folder, rng):
    """Returns how many files it should come to."""

    def text(pieces):
        return "".join(rng.choices(pieces, k=rng.randint(1, 3)))

    tags, writes, count = [text(TAG_PIECES) for _ in range(4)], [(0, {"loss": 1.0})], 1
    for _ in range(60):
        step, tag, name = rng.randrange(3), rng.choice(tags), text(NAME_PIECES)
        values, files = rng.choice(
            [
                (unnamed(tag, step), 1),
                (named(name, step, tag), 1),
                (named(name, step, tag, PHOTO / 255), 2),
                (file(name, step, tag), 1),
            ]
        )
        writes.append(values)
        count += files
    write(folder, *writes)
    return count


def as_any_file_system_sees(path):
    return unicodedata.normalize("NFC", path.replace("\u200d", "").upper().casefold())


def assert_safe_and_distinct(files):
    folders = {path[:end] for path in files for end, c in enumerate(path) if c == "/"}
    seen = [as_any_file_system_sees(path) for path in [*files, *folders]]
    assert len(set(seen)) == len(seen)
    assert max(len(path.encode()) for path in files) <= 960
    for part in {part for path in files for part in path.split("/")}:
        assert 0 < len(part.encode()) <= 255
        assert not set(part) & set('<>:"\\|?*\0\n')
        assert part[-1] not in ". "
        assert part.split(".")[0].rstrip().upper() not in ("CON", "NUL")


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
)
def test_any_names_give_safe_and_distinct_paths(log, out, seed):
    rng = random.Random(seed)
    runs = [".", *("".join(rng.choices(RUN_PIECES, k=2)) for _ in range(2))]
    count = sum(write_random_run(log / run, rng) for run in runs)

    assert ss.extract(log, out).written == count

    assert len(names(out)) == count
    assert_safe_and_distinct([*manifest(out), "manifest.jsonl"])


@pytest.mark.parametrize("seed", range(2))
def test_paths_do_not_depend_on_which_other_tags_are_extracted(tmp_path, log, out, seed):
    write_random_run(log, random.Random(seed))
    ss.extract(log, tmp_path / "whole")

    for tag in ss.Reader(log).tags():
        ss.extract(log, out, tags=tag)

    assert manifest(out) == manifest(tmp_path / "whole")


# The same two properties, with the empty names, and the runs, that only another writer's log or a
# bucket can hold.


def random_text(rng):
    return "".join(rng.choices(NAME_PIECES, k=rng.randrange(4)))


def random_chunks(rng):
    """Yields chunks, each with how many files it should come to."""
    tags = ["".join(rng.choices(TAG_PIECES, k=rng.randrange(4))) for _ in range(4)]
    kinds = [("image", PHOTO, 1), ("tensor", PHOTO, 1), ("image", PHOTO / 255, 2)]
    for number in range(60):
        kind, array, files = rng.choice([*kinds, ("file", PHOTO.ravel(), 1)])
        name = rng.choice([None, random_text(rng), random_text(rng)])
        more = {} if name is None else {"names": [name]}
        if kind == "file":
            more["about"] = {"attrs": {"name": name or ""}}
        elif rng.random() < 0.5:
            more["about"] = {"batch": True}
        else:
            array = array[0]
        call, tag = second_writer.call(number), rng.choice(tags)
        yield second_writer.chunk(call, tag, array, step=rng.randrange(3), kind=kind, **more), files


@pytest.fixture
def bucket_with():
    """Gives the URL of a log in memory that has these chunks in each run."""
    memory, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"

    def store(runs):
        for run, chunks in runs.items():
            folder = url if run == "." else f"{url}/{run}"
            memory.pipe_file(f"{folder}/events.out.tfevents.1", second_writer.encode(chunks))
        return url

    yield store
    for path in [path for path in memory.store if url.removeprefix("memory://") in path]:
        del memory.store[path]


@pytest.mark.parametrize("seed", range(20))
def test_any_log_has_safe_and_distinct_paths(bucket_with, out, seed):
    rng = random.Random(seed)
    folders = [random_text(rng).replace("\0", "") or "." for _ in range(3)]
    runs = {run: [*random_chunks(rng)] for run in [".", *folders]}
    url = bucket_with({run: [chunk for chunk, _ in chunks] for run, chunks in runs.items()})

    count = sum(files for chunks in runs.values() for _, files in chunks)
    assert ss.extract(url, out).written == len(names(out)) == count
    assert_safe_and_distinct([*manifest(out), "manifest.jsonl"])


@pytest.mark.parametrize("seed", range(10))
def test_the_paths_of_one_tag_of_any_log_are_its_part_of_the_whole(
    bucket_with, tmp_path, out, seed
):
    url = bucket_with({".": [chunk for chunk, _ in random_chunks(random.Random(seed))]})
    ss.extract(url, tmp_path / "whole")

    for tag in ss.Reader(url).tags():
        ss.extract(url, out, tags=[tag])

    assert manifest(out) == manifest(tmp_path / "whole")
