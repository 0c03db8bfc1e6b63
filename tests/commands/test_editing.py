"""`repair` excludes, renames, thins and merges, into logs that stock TensorBoard shows rightly."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData

import summarystore as ss
from support import damage, logs
from support.command import run, run_json
from support.tensorboard import tensorboard

VERSION_1 = Path(__file__).parents[1] / "formats/version_1"


def foreign_job(folder, points, *, marker=None):
    """Adds a file of `(tag, step, value)`, later than those in the folders around it."""
    start = 1000.0 * (1 + len(list(folder.parent.rglob("*tfevents*"))))
    records = [damage.version(start)]
    if marker is not None:
        event = Event(wall_time=start, step=marker, session_log={"status": "START"})
        records.append(damage.frame(event.SerializeToString()))
    records += [damage.scalar(*point, start + n) for n, point in enumerate(points)]
    logs.saved(folder, b"".join(records), f"events.out.tfevents.{start:010.0f}.host")


def our_job(folder, points, *, marker=None):
    with ss.Writer(folder) as writer:
        if marker is not None:
            writer.mark_restart(marker)
        for tag, step, value in points:
            writer.write(step, {tag: np.float32(value)})


JOBS = {"ours": our_job, "foreign": foreign_job}
both = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


def line(tag, steps, value):
    return [(tag, step, value) for step in steps]


def points(log, **filters):
    return [(s.tag, s.step, float(s.read())) for s in ss.Reader(log).summaries(**filters)]


def restarted(job, folder):
    job(folder, line("loss", range(0, 160, 10), 9), marker=0)
    job(folder, line("loss", range(100, 130, 10), 1), marker=100)


def two_runs(first, second):
    def write(job, folder):
        job(folder / "a", first, marker=0)
        job(folder / "b", second, marker=0)

    return write


def one_run(*files):
    return lambda job, folder: [job(folder, file) for file in files]


def moved_in(job, folder):
    foreign_job(folder / "b", line("loss", [0, 1, 4], 1))
    job(folder / "a", line("loss", [2, 3, 5], 2))


LEFT = line("loss", range(0, 100, 10), 9) + line("loss", range(100, 130, 10), 1)
INTO = ["--into", "."]
# What to write, how to repair it, and what TensorBoard must then show.
CASES = {
    "kind": (restarted, ["--kind", "scalar", "--latest"], LEFT),
    "current": (restarted, ["--current"], LEFT),
    "stride": (restarted, ["--steps", "::70"], line("loss", [0, 70], 9)),
    "thinned": (restarted, ["--at-most", "3"], [*line("loss", [0, 60], 9), ("loss", 120, 1)]),
    "renamed": (restarted, ["--rename", "loss=cost"], [("cost", *point[1:]) for point in LEFT]),
    "later_steps_first": (
        two_runs(line("loss", [3, 4], 1), line("loss", [0, 1], 2)),
        INTO,
        line("loss", [0, 1], 2) + line("loss", [3, 4], 1),
    ),
    "interleaved": (
        two_runs(line("loss", [0, 2, 4], 1), line("loss", [1, 3], 2)),
        INTO,
        [("loss", step, 1 + step % 2) for step in range(5)],
    ),
    "overlapping": (
        two_runs(line("loss", range(4), 1), line("loss", [2, 3, 4], 2)),
        [*INTO, "--latest"],
        line("loss", [0, 1], 1) + line("loss", [2, 3, 4], 2),
    ),
    "merged_and_thinned": (
        two_runs(line("loss", range(5), 1), line("loss", range(5, 9), 2)),
        [*INTO, "--at-most", "3"],
        [*line("loss", [0, 4], 1), ("loss", 8, 2)],
    ),
    "other_tags": (
        two_runs(line("train", range(3), 1), line("val", [0, 2], 2)),
        INTO,
        line("train", range(3), 1) + line("val", [0, 2], 2),
    ),
    "joined_tags": (
        one_run(line("new", [1, 3], 2) + line("old", [0, 2], 1)),
        ["--rename", "old=new"],
        [("new", step, 1 + step % 2) for step in range(4)],
    ),
    "out_of_order": (
        one_run([*line("loss", [0, 20, 10, 30], 1), ("junk", 0, 0)]),
        ["--exclude", "junk"],
        line("loss", [0, 10, 20, 30], 1),
    ),
    "two_dialects": (
        moved_in,
        INTO,
        sorted(line("loss", [0, 1, 4], 1) + line("loss", [2, 3, 5], 2)),
    ),
}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    root = tmp_path_factory.mktemp("editing")
    for origin, job in JOBS.items():
        for name, (write, flags, _) in CASES.items():
            source = root / "in" / f"{origin}_{name}" / "log"
            write(job, source)
            assert run("repair", source, root / "out" / f"{origin}_{name}", *flags).status == 0
    return root / "out"


@pytest.mark.slow
@pytest.mark.parametrize("load_fast", ["true", "false"], ids=["rust", "python"])
def test_stock_tensorboard_shows_an_edited_log_rightly(edited, load_fast):
    with tensorboard(edited, f"--load_fast={load_fast}", plugin=False) as board:
        for name, (_, _, expected) in CASES.items():
            for origin in JOBS:
                for tag in {tag for tag, _, _ in expected}:
                    curve = [[step, value] for other, step, value in expected if other == tag]
                    board.wait_for(
                        "data/plugin/scalars/scalars",
                        lambda shown, curve=curve: [point[1:] for point in shown] == curve,
                        run=f"{origin}_{name}",
                        tag=tag,
                    )


def test_our_reader_agrees_and_finds_no_loss(edited):
    reader = ss.Reader(edited)
    assert reader.verify() == []
    for name, (_, _, expected) in CASES.items():
        for origin in JOBS:
            # Another writer's file is always a job of its own, which a later job can rewind.
            found = points(edited, run=f"{origin}_{name}", current=name != "two_dialects")
            assert sorted(found) == sorted(expected), (origin, name)


@both
def test_abandoned_steps_stay_if_they_stay_hidden_and_are_counted_if_not(job, tmp_path):
    restarted(job, tmp_path / "in")
    assert run_json("repair", tmp_path / "in", tmp_path / "a", "--steps", "90:")["abandoned"] == 0
    assert points(tmp_path / "a") == points(tmp_path / "in", steps=slice(90, None))
    text = run("repair", tmp_path / "in", tmp_path / "b", "--steps", "0,140,150").out
    assert "Left out 2 summaries that a restart abandoned" in text


@both
def test_merging_keeps_both_values_of_a_step_and_says_so(job, tmp_path):
    two_runs(line("loss", [0, 1], 1), line("loss", [1, 2], 2))(job, tmp_path / "in")
    text = run("repair", tmp_path / "in", tmp_path / "out", "--into", "all/runs").out
    assert "At 1 step, a tag now has values from several" in text
    expected = line("loss", [0, 1], 1) + line("loss", [1, 2], 2)
    assert points(tmp_path / "out", run="all/runs") == expected


@both
@pytest.mark.parametrize(
    ("rules", "tags"),
    [
        (["a/x=a/y", "a/y=a/x"], ["a/y", "a/x", "k=1"]),
        (["a/*=b/*/c"], ["b/x/c", "b/y/c", "k=1"]),
        (["k=1=k=2"], ["a/x", "a/y", "k=2"]),
    ],
)
def test_renames(job, tmp_path, rules, tags):
    job(tmp_path / "in", [("a/x", 0, 0), ("a/y", 1, 1), ("k=1", 2, 2)])
    run("repair", tmp_path / "in", tmp_path / "out", *(f"--rename={rule}" for rule in rules))
    assert points(tmp_path / "out") == [(tag, step, step) for step, tag in enumerate(tags)]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--rename", "los=x"], 1, "Did you mean 'loss'?"),
        (["--rename", "loss=a", "--rename", "loss=b"], 1, "both 'a' and 'b'"),
        (["--rename", "loss=image"], 1, "only one kind for a tag"),
        (["--rename", "l*=x"], 1, "one * on each side"),
        (["--rename", "loss=_summarystore/data"], 1, "cannot be a tag"),
        (["--exclude", "secrte"], 1, "No tag matches 'secrte'"),
        (["--exclude", "*"], 1, "Exclude less"),
        (["--rename", "loss"], 2, "expected OLD=NEW"),
        (["--into", "../up"], 2, "not a folder below DEST"),
        (["--at-most", "0"], 2, "above 0"),
    ],
)
def test_an_edit_that_does_not_fit_is_refused_and_writes_nothing(tmp_path, flags, status, message):
    result = run("repair", logs.saved(tmp_path / "in", logs.foreign(6)), tmp_path / "out", *flags)
    assert (result.status, message in result.err) == (status, True)
    assert not (tmp_path / "out").exists()


def test_arrays_previews_and_statistics_follow_an_edit(tmp_path):
    with ss.Writer(tmp_path / "in") as writer:
        for step in range(9):
            photo = ss.Image(
                np.full((1, 2, 2, 3), step, np.uint8), names=["a"], fields={"n": [step]}
            )
            writer.write(step, {"photo": photo, "secret": photo, "lanes": np.array([step + 0.5])})
            writer.write(
                step, {"act": np.full(3, step + 1.0), "secret2": 1.0}, stats_every=1, every=None
            )
    edits = "--exclude secret* --rename photo=pic --rename act=h --rename lanes=one --at-most 3"
    assert run("repair", tmp_path / "in", tmp_path / "out", *edits.split()).status == 0

    reader = ss.Reader(tmp_path / "out")
    assert (reader.tags(), reader.verify(), reader.done("pic")) == (["h", "one", "pic"], [], {"a"})
    assert reader.table("pic")["n"].tolist() == [0, 4, 8]
    assert reader.statistics("h")["max"].tolist() == [1, 5, 9]
    (data,) = (file.read_bytes() for file in (tmp_path / "out").iterdir())
    events = [Event.FromString(data[start + 12 : end - 4]) for start, end in damage.spans(data)]
    stock = [(v.tag, e.step) for e in events for v in e.summary.value if v.tag[0] != "_"]
    assert sorted(stock) == [(tag, step) for tag in ("one", "pic") for step in (0, 4, 8)]
    assert b"secret" not in data


def test_a_renamed_mesh_keeps_its_parts_together(tmp_path):
    values = []
    for name, part in [("VERTEX", 1), ("COLOR", 3)]:
        value = damage.tensor(f"cube_{name}", "DT_FLOAT", [1, 1, 3], "mesh", float_val=[1, 2, 3])
        content = MeshPluginData(name="cube", content_type=part, components=0b1010)
        value.metadata.plugin_data.content = content.SerializeToString()
        values.append(value)
    source = logs.saved(tmp_path / "in", damage.record(0, *values))
    run("repair", source, tmp_path / "out", "--rename", "cube=box")
    assert (
        ss.Reader(tmp_path / "out").get("box", 0).encoded()
        == ss.Reader(source).get("cube", 0).encoded()
    )


@pytest.mark.parametrize("flags", [[], ["--tag", "loss", "--tag", "act", "--steps", "1:"]])
def test_a_log_beside_its_own_repair_reads_once(tmp_path, flags):
    log = tmp_path / "log"
    with ss.Writer(log) as writer:
        for step in range(3):
            writer.write(step, {"loss": 0.5, "acc": 1.0, "w": np.ones(3), "note": "text"})
            writer.write(step, {"act": np.ones(3)}, stats_every=1, every=None)

    def seen(folder):
        reader = ss.Reader(folder)
        calls = [(s.tag, s.step, s.job, s.call) for s in reader.summaries()]
        return sorted(calls), reader.statistics("act")["step"].tolist(), reader.verify()

    before = seen(log)
    run("repair", log, tmp_path / "copy", *flags)
    shutil.copytree(tmp_path / "copy", log, dirs_exist_ok=True)
    assert len(list(log.iterdir())) == 2
    assert seen(log) == before
    run("repair", log, tmp_path / "again")
    assert seen(tmp_path / "again") == before


def test_a_call_that_was_torn_is_not_done_after_a_repair_and_is_reported_once(tmp_path):
    with ss.Writer(tmp_path / "in") as writer:
        for step, name in enumerate("ab"):
            photo = ss.Image(np.zeros((1, 2, 2, 3), np.uint8), names=[name])
            writer.write(step, {"photo": photo, "x": np.full(50, step + 7, np.uint8), "y": 1.0})
    (file,) = (tmp_path / "in").iterdir()
    file.write_bytes(file.read_bytes().replace(b"\x08" * 50, b"\x09" * 50))

    assert run("repair", tmp_path / "in", tmp_path / "out", "--exclude", "y").status == 3
    reader = ss.Reader(tmp_path / "out")
    assert (reader.done("photo"), reader.verify()) == ({"a"}, [])


def test_a_repair_verifies_whichever_record_of_a_call_with_fields_was_damaged(tmp_path):
    with ss.Writer(tmp_path / "in") as writer:
        for step, name in enumerate("ab"):
            photo = ss.Image(
                np.zeros((1, 2, 2, 3), np.uint8),
                names=[name],
                fields={"psnr": [20.0]},
                masks={"truth": np.ones((1, 2, 2), np.uint8)},
            )
            writer.write(step, {"photo": photo, "loss": 1.0})
    (file,) = (tmp_path / "in").iterdir()
    data, outcomes = file.read_bytes(), set()

    for _, end in damage.spans(data):
        file.write_bytes(data[: end - 1] + bytes([data[end - 1] ^ 1]) + data[end:])
        assert run("repair", tmp_path / "in", tmp_path / f"{end}").status == 3
        repaired = ss.Reader(tmp_path / f"{end}")
        assert repaired.verify() == []
        assert repaired.done("photo") == ss.Reader(tmp_path / "in").done("photo")
        outcomes.add("".join(sorted(repaired.done("photo"))))
    assert outcomes == {"a", "b", "ab"}


@pytest.mark.parametrize("value", [1.0, np.ones(2)], ids=["scalars", "arrays"])
def test_tags_of_one_write_are_not_joined_since_one_value_would_be_lost(tmp_path, value):
    with ss.Writer(tmp_path / "in") as writer:
        writer.write(3, {"cost": value, "loss": 2 * value})
    repair = ["repair", tmp_path / "in", tmp_path / "out", "--rename", "cost=loss"]

    refused = run(*repair)
    assert refused.status == 1
    assert "'cost' and 'loss' would both be 'loss'" in refused.err
    assert not (tmp_path / "out").exists()

    assert run(*repair, "--exclude", "loss").status == 0
    reader = ss.Reader(tmp_path / "out")
    np.testing.assert_array_equal(reader.get("loss", 3).read(), value)
    assert reader.verify() == []


def test_a_log_of_version_1_is_copied_whole(tmp_path):
    def described(folder):
        return [
            (repr(s), s.wall_time, s.names, s.attrs, s.stats, s.order, s.job, s.call)
            for s in ss.Reader(folder).summaries()
        ]

    assert run("repair", VERSION_1, tmp_path).status == 0
    assert described(tmp_path) == described(VERSION_1)
    assert logs.contents(tmp_path) == logs.contents(VERSION_1)


def test_the_segments_of_a_writer_become_one_file(s3, tmp_path):
    with ss.Writer(f"{s3.url}/log") as writer:
        for step in range(3):
            writer.write(step, {"loss": 1.0})
            writer.flush()
    assert run_json("repair", f"{s3.url}/log", tmp_path)["files"] == 1
    assert points(tmp_path) == line("loss", range(3), 1)


@pytest.mark.slow
def test_a_filtered_repair_holds_what_ls_lists_with_the_same_filters(tmp_path):
    rng = random.Random(0)
    for start, stop in [(0, 12), (6, 9)]:
        with ss.Writer(tmp_path / "in") as writer:
            for step in range(start, stop):
                for layer in rng.choices(range(2), k=3):
                    values = {"s/loss": rng.random(), "s/n": step, "w": np.full(3, rng.random())}
                    writer.write(step, values, at=layer, every=2, stats_every=3)
                writer.write(step, {"text": f"{rng.random()}"}, every=4)

    def listed(*arguments):
        rows = run_json("ls", *arguments)["tags"]
        return [{**row, "size_bytes": 0, "raw_bytes": 0} for row in rows]

    choices = [
        ["--tag", "s/*"],
        ["--exclude", "s/n"],
        ["--kind", "scalar", "--kind", "statistics"],
        ["--steps", "2:11"],
        ["--latest"],
        ["--current"],
    ]
    for number in range(15):
        filters = [word for choice in rng.sample(choices, rng.randint(1, 3)) for word in choice]
        dest = tmp_path / str(number)
        assert run("repair", tmp_path / "in", dest, *filters).status == 0
        assert listed(dest) == listed(tmp_path / "in", *filters), filters
        assert listed(dest, "--current") == listed(tmp_path / "in", *filters, "--current"), filters
        assert ss.Reader(dest).verify() == []
