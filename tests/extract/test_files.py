"""What a first extraction writes."""

import io
import json
import math

import ml_dtypes
import numpy as np
import PIL.Image
import pytest
import safetensors

import summarystore as ss
from support import command, damage
from support.arrays import DTYPES, assert_same_bits, random_bits
from support.extraction import manifest, names, photos, points, tree, write


def test_the_layout_is_as_documented(log, out):
    batch = photos(2)
    write(log, (120, {"loss": 0.5, "act": {"mid": np.ones(3)}, "note": "猫"}))
    write(
        log / "eval",
        (120, {"grid": ss.Image(batch), "float": ss.Image(np.zeros((4, 4), np.float32))}),
        (120, {"out": ss.Image(batch, names=["album/cat (1).png", "cat.jpg"])}),
    )

    report = ss.extract(log, out)

    assert names(out) == [
        "act/mid/00000120.npy",
        "eval/float/00000120.npy",
        "eval/float/00000120.png",
        "eval/grid/00000120_0.png",
        "eval/grid/00000120_1.png",
        "eval/out/album/cat (1).png",
        "eval/out/cat.jpg.png",
        "note/00000120.txt",
        "scalars.csv",
    ]
    assert list(manifest(out)) == names(out)
    assert (report.written, report.unchanged, report.scalars, report.losses) == (9, 0, 1, ())
    assert report.kinds == {"image": 6, "scalar": 1, "tensor": 1, "text": 1}
    assert report.size_bytes == sum((out / name).stat().st_size for name in names(out))
    assert (out / "note/00000120.txt").read_text(encoding="utf-8") == "猫"
    assert (out / "eval/out/cat.jpg.png").read_bytes() == ss.Reader(log).get("out", 120).encoded(1)
    assert (
        manifest(out)["eval/out/cat.jpg.png"].items()
        >= {
            "run": "eval",
            "tag": "out",
            "name": "cat.jpg",
            "step": 120,
            "item": 1,
            "kind": "image",
            "dtype": "uint8",
            "shape": [8, 8, 3],
            "source": ss.Reader(log).get("out", 120).source,
        }.items()
    )


def test_a_file_keeps_its_own_name_with_any_suffix_before_the_extension(log, out):
    steps = [(step, {"f": ss.File(b"%d" % step, "conf/run.yaml")}) for step in (1, 2)]
    write(log, *steps, (3, {"f": ss.File(b"", "LICENSE")}))

    ss.extract(log, out)

    assert tree(out / "f") == {
        "LICENSE": b"",
        "conf/run~00000001.yaml": b"1",
        "conf/run~00000002.yaml": b"2",
    }
    assert ss.extract(log, out).written == 0


def test_random_bits_of_every_dtype_load_with_plain_numpy(log, out):
    rng = np.random.default_rng(0)
    arrays = {dtype.name: random_bits(rng, dtype, (3, 50)) for dtype in DTYPES}
    write(log, (1, arrays))

    ss.extract(log, out)

    for name, array in arrays.items():
        loaded = np.load(out / name / "00000001.npy")
        assert manifest(out)[f"{name}/00000001.npy"]["dtype"] == name
        assert loaded.dtype.type.__module__ == "numpy"
        with np.errstate(all="ignore"):
            assert_same_bits(loaded, array.astype(loaded.dtype))


def test_500_photos_in_padded_batches_come_back_under_their_names(log, out):
    pixels = photos(512)
    filenames = ["a b.png", "a_b.png", "album 2/猫 (1).png", *(f"{i}.png" for i in range(497))]
    ids = np.append(np.arange(500), np.full(12, -1))
    batches = zip(np.split(pixels, 8), np.split(ids, 8), strict=True)
    write(log, *enumerate({"out": ss.Image(x, names=filenames, ids=i)} for x, i in batches))

    ss.extract(log, out)

    assert names(out / "out") == sorted(filenames)
    for filename, expected in zip(filenames, pixels, strict=False):
        assert_same_bits(np.asarray(PIL.Image.open(out / "out" / filename)), expected)


def test_hostile_tags_and_names_give_distinct_files_inside_dest(tmp_path, log, out):
    texts = ["../../up", f"{tmp_path}/abs", "CON", "con", "x" * 300, "x" * 301, "a\\..\\b", "a\n"]
    texts += ["manifest.jsonl", "scalars.csv", "line\u2028break", "..", "a/" * 3000 + "b"]
    tensors = {text: np.full(2, number) for number, text in enumerate(texts)}
    texts.append("\udcff")  # What os.listdir makes of a name that is not UTF-8.
    pixels = photos(len(texts))
    write(log, (0, {"loss": 1.0, "photos": ss.Image(pixels, names=texts), **tensors}))

    ss.extract(log, out)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "out"]
    lines = manifest(out).values()
    assert (
        len({name.casefold() for name in names(out)}) == len(lines) == len(texts) + len(tensors) + 1
    )
    for line in lines:
        if line["kind"] == "tensor":
            assert_same_bits(np.load(out / line["path"]), tensors[line["tag"]])
        elif line["kind"] == "image":
            found = np.asarray(PIL.Image.open(out / line["path"]))
            assert_same_bits(found, pixels[texts.index(line["name"])])
    assert ss.extract(log, out).written == 0


def test_scalars_keep_their_full_precision(log, out):
    values = {
        "single": np.float32(0.1),
        "double": 0.1 + 2**-55,
        "big": np.int64(2**63 - 1),
        "unsigned": np.uint64(2**64 - 1),
        "brain": ml_dtypes.bfloat16(0.1),
        "flag": True,
        "low": -math.inf,
        "nan": math.nan,
        "zero": -0.0,
        "long": np.longdouble(1) / 3,
    }
    write(log, (-(2**40), values))

    ss.extract(log, out)

    rows = {row["tag"]: row for row in points(out / "scalars.csv")}
    assert np.longdouble(rows.pop("long")["value"]) == values["long"]
    assert {tag: row["value"] for tag, row in rows.items()} == {
        "single": "0.10000000149011612",
        "double": "0.10000000000000003",
        "big": "9223372036854775807",
        "unsigned": "18446744073709551615",
        "brain": "0.10009765625",
        "flag": "1",
        "low": "-inf",
        "nan": "nan",
        "zero": "-0.0",
    }
    assert list(rows["low"]) == ["tag", "step", "wall_time", "value"]
    assert int(rows["low"]["step"]) == -(2**40)
    assert float(rows["low"]["wall_time"]) == ss.Reader(log).get("low", -(2**40)).wall_time


def test_times_are_printed_as_python_prints_them(log, out):
    seconds = np.random.default_rng(0).uniform(2**30, 2**32, 20)
    times = np.concatenate([seconds, seconds.round(3), seconds.round(), [0.5, 0.5, 1e22]]).tolist()
    with ss.Writer(log) as writer:
        for step, wall_time in enumerate(times):
            writer.write(step, {"loss": 1.0}, wall_time=wall_time)

    ss.extract(log, out)

    assert [row["wall_time"] for row in points(out / "scalars.csv")] == list(map(repr, times))


def test_a_tag_that_a_spreadsheet_would_run_stays_text(log, out):
    formulas = ["=1+1", "+x", "-x", "@SUM(A1)", "\tx", "\rx", " =1", "'=1"]
    others = ["a-b", "it's", 'a,"b"\nc', "a;=1", "損失"]
    write(log, *((step, {tag: -1.0}) for step, tag in enumerate(formulas + others)))

    ss.extract(log, out)

    rows = points(out / "scalars.csv")
    assert [row["tag"] for row in rows] == ["'" + tag for tag in formulas] + others
    assert {row["value"] for row in rows} == {"-1.0"}


@pytest.fixture
def restarted(log):
    """Steps 0 to 3, then 2 and 3 again with other values, in two runs."""
    for run in ("train", "eval"):
        for steps, offset in ((range(4), 0), (range(2, 4), 10)):
            values = [
                {"loss": float(s + offset), "grad/w[0]": np.full(2, s + offset)} for s in steps
            ]
            write(log / run, *zip(steps, values, strict=True))
    return log


def test_a_repeated_step_is_kept_beside_the_first(restarted, out):
    ss.extract(restarted, out, runs="train")

    found = {
        name: np.load(out / "train/grad/w[0]" / name)[0] for name in names(out / "train/grad/w[0]")
    }
    assert found == {
        "00000000.npy": 0,
        "00000001.npy": 1,
        "00000002.npy": 2,
        "00000002~2.npy": 12,
        "00000003.npy": 3,
        "00000003~2.npy": 13,
    }
    assert [float(row["value"]) for row in points(out / "train/scalars.csv")] == [
        0,
        1,
        2,
        12,
        3,
        13,
    ]


def test_latest_keeps_the_last_of_each_step_under_the_plain_name(restarted, out):
    ss.extract(restarted, out, runs="train", latest=True)

    assert [np.load(out / name)[0] for name in names(out) if "~" not in name and "npy" in name] == [
        0,
        1,
        12,
        13,
    ]
    assert len(names(out)) == 5
    assert [float(row["value"]) for row in points(out / "train/scalars.csv")] == [0, 1, 12, 13]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"kinds": "scalar"}, ["eval/scalars.csv", "train/scalars.csv"]),
        ({"runs": "e*", "tags": ["loss"]}, ["eval/scalars.csv"]),
        ({"runs": ["eval"], "tags": "grad/w[0]", "steps": 1}, ["eval/grad/w[0]/00000001.npy"]),
        ({"runs": "eval", "tags": "g*", "steps": slice(1)}, ["eval/grad/w[0]/00000000.npy"]),
        (
            {"runs": "eval", "kinds": "tensor", "steps": [np.int64(0), range(1, 2)]},
            ["eval/grad/w[0]/00000000.npy", "eval/grad/w[0]/00000001.npy"],
        ),
    ],
)
def test_filters_select(restarted, out, filters, expected):
    ss.extract(restarted, out, **filters)
    assert names(out) == expected


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"runs": "trian"}, "No run matches 'trian'. Did you mean 'train'.*'eval', 'train'"),
        ({"tags": ["loss", "grad"]}, r"No tag matches 'grad'. Did you mean 'grad/\*'"),
        ({"kinds": "image"}, "The kinds are 'scalar', 'tensor'"),
        ({"steps": range(4, 9)}, "Steps run from 0 to 3"),
    ],
)
def test_a_filter_that_matches_nothing_says_what_exists(restarted, out, filters, message):
    with pytest.raises(ss.SummaryStoreError, match=message):
        ss.extract(restarted, out, **filters)
    assert not out.exists()


@pytest.mark.parametrize(
    "wrong",
    [
        {"steps": "1:5"},
        {"steps": 1.5},
        {"steps": slice(0, 9, -1)},
        {"tags": 3},
        {"format": "zip"},
        {"tensor_format": "pt"},
        {"jobs": 0},
        {"shard_bytes": 0},
    ],
)
def test_a_wrong_argument_is_named(restarted, out, wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        ss.extract(restarted, out, **wrong)


def test_extractions_with_different_filters_add_up_to_the_whole(tmp_path, log, out):
    write(
        log,
        *(
            (s, {"a": ss.Image(photos(2, s), names=["dog", f"DOG{s}"]), "A": np.ones(2)})
            for s in (1, 2)
        ),
    )

    ss.extract(log, out, steps=2, tags="a")
    ss.extract(log, out, steps=1)
    ss.extract(log, out, tags="A")
    ss.extract(log, tmp_path / "whole")

    assert tree(out) == tree(tmp_path / "whole")


def test_a_log_with_only_a_header_gives_an_empty_manifest(log, out):
    write(log)
    assert ss.extract(log, out).written == 0
    assert tree(out) == {"manifest.jsonl": b""}


def test_a_time_that_is_not_a_number_leaves_the_manifest_valid_json(log, out):
    log.mkdir()
    value = damage.tensor("t", "DT_FLOAT", [1], float_val=[1.0])
    (log / "events.out.tfevents.1").write_bytes(damage.record(0, value, wall_time=math.nan))

    ss.extract(log, out)

    json.loads((out / "manifest.jsonl").read_text(), parse_constant=pytest.fail)


def test_dest_may_lie_inside_source(log):
    write(log, (0, {"x": np.ones(3)}))
    ss.extract(log, log / "out", format="tfrecord")
    assert ss.extract(log, log / "out", format="tfrecord").unchanged == 1


def test_progress_runs_from_nothing_to_the_total(restarted, out):
    seen = []
    ss.extract(restarted, out, steps=slice(1, None), progress=lambda *pair: seen.append(pair))
    assert seen == sorted(seen)
    assert (seen[0][0], seen[-1][0]) == (0, seen[-1][1])


def test_safetensors_keeps_bfloat16_and_float8_and_widens_only_what_it_lacks(log, out):
    rng = np.random.default_rng(0)
    arrays = {dtype.name: random_bits(rng, dtype, (3, 5)) for dtype in DTYPES}
    arrays["__metadata__"] = np.zeros((0, 2), np.float32)
    arrays["chunked"] = random_bits(rng, ml_dtypes.bfloat16, (3, 1 << 20))
    write(log, (7, arrays))

    ss.extract(log, out, tensor_format="safetensors")

    codes = {}
    for tag, array in arrays.items():
        ((name, data),) = tree(out / tag).items()
        if name == "00000007.npy":
            assert tag in (
                "complex128",
                np.dtype(np.longdouble).name,
                np.dtype(np.clongdouble).name,
            )
            assert_same_bits(np.load(io.BytesIO(data)), array)
            continue
        ((key, tensor),) = safetensors.deserialize(data)
        codes[tag] = tensor["dtype"]
        widened = {"F32": np.float32, "I8": np.int8, "U8": np.uint8, "C64": np.complex64}
        with np.errstate(all="ignore"):
            expected = array.astype(widened.get(tensor["dtype"], array.dtype))
        assert key.startswith(tag)
        assert (tuple(tensor["shape"]), bytes(tensor["data"])) == (array.shape, expected.tobytes())
    assert (
        codes.items()
        >= {
            "bfloat16": "BF16",
            "float8_e4m3fn": "F8_E4M3",
            "float8_e5m2": "F8_E5M2",
            "int4": "I8",
            "bool": "BOOL",
        }.items()
    )


def test_what_lies_beside_the_event_files_is_mentioned_or_copied(log, out):
    for run in ("a", "b"):
        write(log / run, (0, {"loss": 1.0}))
        (log / run / "plugins/profile/1").mkdir(parents=True)
        (log / run / "plugins/profile/1/host.xplane.pb").write_text(run)

    said = command.run("extract", log, out, "--run=a").out
    assert "a/plugins/profile" in said
    assert "b/plugins" not in said
    assert names(out) == ["a/scalars.csv"]

    report = ss.extract(log, out, runs="a", copy_beside=True)

    assert (report.copied, report.beside) == (1, ())
    assert names(out) == ["a/plugins/profile/1/host.xplane.pb", "a/scalars.csv"]
