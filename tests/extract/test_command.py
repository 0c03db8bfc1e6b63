"""The command: its output, messages and exit statuses."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import summarystore as ss
from support import damage
from support.command import COMMAND, run
from support.extraction import flip_a_bit, names, photos, points, tree, write

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def log(tmp_path):
    steps = [(s, {"loss": float(s), "w": WEIGHTS + s}) for s in (-1, 0, 10, 20)]
    write(tmp_path / "log/train", *steps)
    write(tmp_path / "log/eval", (20, {"out": ss.Image(photos(2))}))
    return tmp_path / "log"


def every_command(source, dest):
    yield from (["ls", source], ["verify", source], ["nans", source])
    yield from (["extract", source, dest / "files"], ["repair", source, dest / "log"])


def imports_of(*arguments):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["extract", "--help"]])
def test_help_imports_neither_jax_nor_numpy(arguments):
    imported = imports_of(*arguments)
    assert "argparse" in imported
    assert not imported & {"jax", "numpy", "google", "fsspec"}


def test_a_local_extraction_imports_neither_jax_nor_fsspec(log, out):
    assert not imports_of("extract", log, out) & {"jax", "fsspec", "tensorflow", "tqdm"}


def test_extract_ends_with_a_count_of_what_it_wrote(log, out):
    status, text, errors = run("extract", log, out)

    assert (status, errors) == (0, "")
    assert text.startswith("Wrote 7 files (")
    assert text.splitlines()[1:] == [
        "  2  image files",
        "  1  scalar file (4 points)",
        "  4  tensor files",
    ]
    assert "7 were already there" in run("extract", log, out).out


def test_extract_gives_its_report_as_json(log, out):
    result = json.loads(run("extract", log, out, "--json", "--kind", "tensor", "-j", "3").out)
    assert (
        result.items()
        >= {"written": 4, "kinds": {"tensor": 4}, "losses": [], "blocked": []}.items()
    )


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        (["0:20"], [0, 10]),
        (["10:"], [10, 20]),
        ([":0"], [-1]),
        (["-1:1"], [-1, 0]),
        (["::20"], [0, 20]),
        (["10"], [10]),
        (["-1,20"], [-1, 20]),
        (["0", "--steps", "20:99999999999999999999"], [0, 20]),
    ],
)
def test_steps(log, out, arguments, steps):
    assert run("extract", log, out, "--tag", "loss", "--steps", *arguments).status == 0
    assert [int(row["step"]) for row in points(out / "train/scalars.csv")] == steps


def test_formats_are_chosen_by_flag(log, out):
    run("extract", log, out, "--steps=0", "--tag=w", "--tensor-format", "safetensors")
    run("extract", log, out, "--run=eval", "--format", "tfrecord", "--shard-size", "1")
    assert names(out) == ["eval/out/00000.tfrecord", "train/w/00000000.safetensors"]


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["unpack", "a"],
        ["extract", "a"],
        ["extract", "a", ""],
        ["extract", "a", "b", "--steps", "ten"],
        ["extract", "a", "b", "--steps", "5:5"],
        ["extract", "a", "b", "--steps", "1:9:0"],
        ["extract", "a", "b", "--steps", "1:2:3:4"],
        ["extract", "a", "b", "--jobs", "0"],
        ["extract", "a", "b", "--shard-size", "9"],
        ["ls", "a", "--storage-option", "anon"],
    ],
)
def test_wrong_usage_exits_2(arguments):
    status, text, errors = run(*arguments)
    assert (status, text) == (2, "")
    assert errors.startswith("usage: summarystore")


@pytest.mark.parametrize("live", [[], ["--live"]])
def test_a_missing_source_or_one_without_event_files_exits_1(tmp_path, out, live):
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/notes.txt").write_text("These are only notes, however long they get.")
    problems = {
        "absent": "does not exist",
        "plain": "no event files",
        "plain/notes.txt": "not an event file",
    }

    for source, problem in problems.items():
        for arguments in every_command(tmp_path / source, out):
            status, text, errors = run(*arguments, *live)
            assert (status, text) == (1, "")
            assert f"{source} " in errors
            assert problem in errors
    assert not out.exists()


def test_a_dest_that_is_a_file_exits_1(log, out):
    out.write_text("mine")
    for dest in (out, out / "below"):
        status, _, errors = run("extract", log, dest)
        assert (status, str(out) in errors) == (1, True)


def test_a_file_in_the_way_exits_1_after_the_count(log, out):
    (out / "train").mkdir(parents=True)
    (out / "train/scalars.csv").write_text("mine")

    status, text, errors = run("extract", log, out, "--json")

    assert status == 1
    assert (json.loads(text)["written"], json.loads(text)["blocked"]) == (6, ["train/scalars.csv"])
    assert "train/scalars.csv: something else is there" in errors


def test_damage_exits_3_from_every_command_and_is_named(log, out):
    flip_a_bit(log / "train", (WEIGHTS + 10).tobytes())
    before = tree(log)

    for arguments in every_command(log, out / "text"):
        status, text, errors = run(*arguments)
        assert status == 3
        assert "tag 'w', step 10" in (errors if arguments[0] in ("ls", "nans") else text)
    for arguments in every_command(log, out / "json"):
        (loss,) = json.loads(run(*arguments, "--json").out)["losses"]
        assert (loss["run"], loss["tag"], loss["step"]) == ("train", "w", 10)
        assert 0 < loss["start"] < loss["end"] < (log / loss["file"]).stat().st_size

    assert tree(log) == before
    assert run("verify", out / "text/log").status == 0


def test_a_cut_off_end_is_damage_unless_the_log_is_live(tmp_path, out):
    file = tmp_path / "events.out.tfevents.1"
    file.write_bytes(damage.version() + damage.scalar("a", 1, 1) + damage.scalar("a", 2, 2)[:-5])

    for arguments in every_command(file, out / "closed"):
        status, text, errors = run(*arguments)
        assert (status, "--live" in text + errors) == (3, True)
    for arguments in every_command(file, out / "live"):
        assert run(*arguments, "--live").status == 0


def test_verify_counts_what_it_checked(log):
    status, text, _ = run("verify", log)
    assert status == 0
    assert text.startswith("Checked 2 event files")
    assert text.endswith("of 2 runs: 9 summaries, no damage.\n")


def test_ls_shows_a_row_for_each_tag(log):
    status, text, _ = run("ls", log)

    assert status == 0
    assert [line.split()[:6] for line in text.splitlines()[:-1]] == [
        ["RUN", "TAG", "KIND", "COUNT", "STEPS", "LAST"],
        ["eval", "out", "image", "1", "20", "uint8[2,8,8,3]"],
        ["train", "loss", "scalar", "4", "-1..20", "float64"],
        ["train", "w", "tensor", "4", "-1..20", "float32[3,4]"],
    ]
    assert text.splitlines()[-1] == "9 summaries under 3 tags in 2 runs."


def test_ls_with_filters_counts_what_extract_would_take(log):
    write(log / "train", (10, {"w": np.zeros(2)}))

    def row(*filters):
        (row,) = json.loads(run("ls", log, "--json", "--tag", "w", *filters).out)["tags"]
        return [row[key] for key in ("count", "first_step", "last_step", "repeated", "shape")]

    assert row() == [5, -1, 20, 1, [3, 4]]
    assert row("--steps", "0:20") == [3, 0, 10, 1, [2]]
    assert row("--latest") == [4, -1, 20, 0, [3, 4]]


def test_a_tag_cannot_steer_the_terminal(tmp_path):
    log = write(tmp_path / "odd", (0, {"a\x1b[2J\nb": np.nan}))
    for arguments in (["ls"], ["nans"], ["ls", "--tag", "x"]):
        _, text, errors = run(*arguments, log)
        assert "a\\x1b[2J\\nb" in text + errors


def test_a_terminal_that_knows_only_ascii_gets_escapes(tmp_path):
    log = write(tmp_path / "cats", (0, {"猫": 1.0}))
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert b"\\u732b" in subprocess.check_output([*COMMAND, "ls", log], env=environment)


def test_a_reader_that_leaves_early_causes_no_traceback(log):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "ls", log], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_progress_goes_to_a_terminal_and_the_result_to_stdout(log, out):
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [*COMMAND, "extract", log, out, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True)

    assert b"Extracting" in os.read(screen, 4096)
    assert json.loads(done.stdout)["written"] == 7
    os.close(screen)
    os.close(terminal)


def test_nans_says_when_there_are_none(log):
    assert run("nans", log) == (0, "No NaN or Inf was recorded in 2 runs.\n", "")


def test_nans_names_the_first_in_order_of_execution(log):
    bad = WEIGHTS.copy()
    bad[1, 2], bad[2] = np.inf, np.nan
    write(log / "train", (75, {"z": bad, "layer": 2}), (75, {"a": bad}), (76, {"loss": np.nan}))

    assert run("nans", log).out.splitlines() == [
        "Run 'train': first NaN or Inf at step 75",
        "  z at index [1, 2]: 4 NaN and 1 Inf among 12 values of float32[3, 4]",
        "  Written with it: layer = 2",
        "  NaN or Inf is also in 2 later summaries.",
        "None in 1 other run.",
    ]
    (finding,) = json.loads(run("nans", log, "--json", "--run", "t*").out)["runs"]
    assert finding["step"] == 75
    assert [(v["tag"], v["index"], v["nan_count"]) for v in finding["first"]] == [("z", [1, 2], 4)]


def test_nans_lists_tags_whose_order_is_not_known_and_names_the_photo(tmp_path):
    pixels = np.zeros((2, 4, 4, 3), np.float32)
    pixels[1, 0, 3, 2] = np.nan
    log = write(tmp_path / "tie", (3, {"loss": np.inf, "out": ss.Image(pixels, names=["a", "b"])}))

    heading, *rows = run("nans", log).out.splitlines()

    assert heading.endswith("at step 3, in one of 2 tags whose order is not known")
    assert rows[0] == "  loss: Inf (float64)"
    assert rows[1].startswith("  out at index [1, 0, 3, 2] (item 'b'): 1 NaN and 0 Inf")


def test_nans_places_a_histograms_nan_in_the_data_that_it_counted(tmp_path):
    data = np.zeros((5, 7), np.float16)
    data[4, 6] = np.nan
    write(tmp_path, (0, {"h": ss.Histogram(data)}))
    expected = "h at index [4, 6]: 1 NaN and 0 Inf among 35 values of float16[5, 7]"
    assert expected in run("nans", tmp_path).out


def test_nans_tells_how_many_steps_were_passed_over(tmp_path):
    import jax

    with ss.Writer(tmp_path, max_nonfinite=2) as writer:
        step = jax.jit(lambda s, x: writer.write(s, {"h": x}, every=1000, on_nonfinite=True))
        for number in range(1, 30):
            step(number, np.full(3, np.nan if number >= 7 else 0, np.float32))

    text = run("nans", tmp_path).out

    assert "first NaN or Inf at step 7" in text
    assert "21 non-finite steps from 9 to 29 of h" in text


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("arguments", [["ls"], ["nans", "--json"], ["verify", "--help"]])
def test_stdout_on_a_full_disk_ends_in_a_message(log, arguments):
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*COMMAND, *arguments, log], stdout=full, stderr=subprocess.PIPE, env=environment
        )
    assert done.returncode == 1
    assert done.stderr.startswith(b"summarystore: Cannot write the result to stdout: ")
    assert done.stderr.count(b"\n") == 1


def test_a_command_works_with_its_output_closed(log, out):
    closed = ["sh", "-c", '"$@" >&- 2>&-', "sh"]
    assert subprocess.run([*closed, *COMMAND, "repair", log, out]).returncode == 0
    assert ss.Reader(out).tags() == ["loss", "out", "w"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "Out of memory"),
        (PermissionError(13, "Permission denied", "x"), "Permission denied: 'x'"),
        (UnicodeEncodeError("ascii", "猫", 0, 1, "too high"), "Set PYTHONUTF8=1"),
        (ZeroDivisionError("oops"), "Unexpected ZeroDivisionError: oops"),
    ],
)
def test_any_error_ends_in_a_message_unless_a_traceback_is_asked_for(
    log, monkeypatch, error, message
):
    def fail(*_):
        raise error

    monkeypatch.setattr(ss.Reader, "verify", fail)
    status, _, errors = run("verify", log)
    assert (status, message in errors) == (1, True)

    monkeypatch.setenv("SUMMARYSTORE_DEBUG", "1")
    with pytest.raises(type(error)):
        run("verify", log)


@pytest.mark.parametrize(
    ("option", "said"), [("--job", "There is no job '7'"), ("--at", "at the position (7,)")]
)
def test_a_job_or_layer_that_is_not_there_is_an_error(log, tmp_path, option, said):
    status, _, errors = run("extract", log, tmp_path / "out", option, "7")
    assert status == 1 and said in errors
