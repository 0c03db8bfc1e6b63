"""Items with fields, sizes, masks and boxes: what comes out, and choosing among them."""

import json

import numpy as np
import PIL.Image
import pytest

import summarystore as ss
from support.arrays import assert_same_bits
from support.command import run
from support.extraction import flip_a_bit, manifest, names, photos, points, tree, write

PSNR = np.array([30, 10, np.nan, 25, 10, 40], np.float32)
LABELS = ["cat", "dog", "cat", "a and b", "é", "cat"]
NAMES = ["a.png", "album/b.png", "c.png", "album/d[1].png", "cafe\u0301.png", "f.jpg"]
FILES = [*NAMES[:5], "f.jpg.png"]


@pytest.fixture
def scored(log):
    def values(part):
        fields = {"psnr": PSNR[part], "label": LABELS[part], "is sharp": PSNR[part] > 20}
        image = ss.Image(photos(6)[part], names=NAMES[part], fields=fields)
        return {"out": image, "loss": 1.0, "w": np.ones(2)}

    return write(log, (0, values(slice(3))), (1, values(slice(3, 6))))


def listed(folder):
    """The files of metadata.csv in its order, once they are seen to be all that are there."""
    found = [row["file_name"] for row in points(folder / "metadata.csv")]
    assert sorted([*found, "metadata.csv"]) == names(folder)
    return found


def test_metadata_has_each_file_with_its_fields(scored, out):
    report = ss.extract(scored, out)

    rows = points(out / "out/metadata.csv")
    assert list(rows[0].items()) == [
        ("file_name", "a.png"),
        ("psnr", "30.0"),
        ("label", "cat"),
        ("is sharp", "1"),
    ]
    assert listed(out / "out") == FILES
    assert_same_bits(np.array([row["psnr"] for row in rows], np.float32), PSNR)
    assert report.kinds == {"fields": 1, "image": 6, "scalar": 1, "tensor": 2}
    assert list(manifest(out)) == names(out)
    assert ss.extract(scored, out).written == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"names": "album/*"}, [1, 3]),
        ({"names": ["album/d[1].png", "caf\u00e9*"]}, [3, 4]),
        ({"where": "psnr < 25"}, [1, 4]),
        ({"where": "psnr>=25 AND label != 'cat'"}, [3]),
        ({"where": ['label == "a and b"', "step == 1"]}, [3]),
        ({"where": "label == 'e\u0301'"}, [4]),
        ({"where": "`is sharp` == true and psnr < 3.5e1"}, [0, 3]),
        ({"sort": "psnr"}, [1, 4, 3, 0, 5, 2]),
        ({"sort": "psnr", "descending": True}, [5, 0, 3, 1, 4, 2]),
        ({"sort": "label", "top": 3}, [3, 0, 2]),
        ({"sort": "psnr", "top": 1, "where": "label == 'cat'"}, [0]),
        ({"sort": "psnr", "top": 2, "steps": 1}, [4, 3]),
        ({"tags": "out", "top": 2}, [0, 1]),
    ],
)
def test_items_are_chosen_by_name_field_and_rank(scored, out, options, expected):
    ss.extract(scored, out, **options)

    assert listed(out / "out") == [FILES[number] for number in expected]
    assert {path.partition("/")[0] for path in names(out)} == {"out"}
    for number in expected:
        assert_same_bits(np.asarray(PIL.Image.open(out / "out" / FILES[number])), photos(6)[number])


def test_when_nothing_passes_the_metadata_is_empty(scored, out):
    assert ss.extract(scored, out, where="psnr > 99").kinds == {"fields": 1}
    assert (out / "out/metadata.csv").read_text() == "file_name,psnr,label,is sharp\n"


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--sort", "pnsr"], 1, "no field 'pnsr'. The fields are 'is sharp', 'label', 'psnr'"),
        (["--where", "ssim < 1"], 1, "no field 'ssim'"),
        (["--where", "label < 3"], 1, "holds text"),
        (["--where", "psnr == '3'"], 1, "holds numbers"),
        (["--name", "*.gif"], 1, "No name matches '*.gif'"),
        (["--where", "psnr = 3"], 2, "cannot be understood at 'psnr = 3'"),
        (["--where", "psnr < 3 or psnr > 9"], 2, "cannot be understood"),
        (["--where", "psnr < 3 and"], 2, "cannot be understood"),
        (["--where", "psnr < 20,5"], 2, "cannot be understood"),
        (["--where", "label == \u201ccat\u201d"], 2, "straight quotes"),
        (["--where", "psnr < print(1)"], 2, "cannot be understood"),
        (["--descending"], 2, "goes with --sort"),
        (["--top", "0"], 2, "--top"),
    ],
)
def test_a_wrong_choice_is_explained_before_anything_is_written(
    scored, out, flags, status, message
):
    found, _, said = run("extract", scored, out, *flags)
    assert (found, message in said, out.exists()) == (status, True, False), said


def test_the_command_passes_each_flag_on(scored, out):
    flags = ["--name=*.png", "--where=psnr>10", "--sort=psnr", "--descending", "--top=1"]
    assert run("extract", scored, out, *flags, "--one-per-name")[0] == 0
    assert listed(out / "out") == ["a.png"]


@pytest.mark.parametrize("seed", range(8))
def test_a_chosen_item_has_the_path_that_it_has_among_all(tmp_path, log, seed):
    rng = np.random.default_rng(seed)
    parts = ["a", "A", "a", "/", ".png", "~2", "?", "%3F", " ", "_", "nul", "00000001_0"]

    def batch(step):
        texts = ["".join(rng.choice(parts, rng.integers(1, 4))) for _ in range(15)]
        fields = {"x": rng.random(15)}
        return {
            "t": ss.Image(photos(15, step, 2), names=texts if step != 1 else None, fields=fields)
        }

    write(log, *((step, batch(step)) for step in (0, 1, 2, 2)))
    ss.extract(log, tmp_path / "all")

    ss.extract(log, tmp_path / "some", sort="x", top=6, steps=slice(seed % 2, None))

    chosen = {f: data for f, data in tree(tmp_path / "some/t").items() if f != "metadata.csv"}
    assert len(chosen) == 6
    assert chosen.items() <= tree(tmp_path / "all/t").items()


def test_top_fetches_no_other_items_pixels(s3, proxied, out):
    pixels, scores = photos(200, side=128), np.random.default_rng(0).permutation(200)
    batches = zip(np.split(pixels, 4), np.split(scores, 4), strict=True)
    write(s3.url, *enumerate({"out": ss.Image(x, fields={"score": s})} for x, s in batches))
    proxy = proxied(s3)
    ss.Reader(s3.url).table("out")
    without_pixels = proxy.downloaded_bytes

    report = ss.extract(s3.url, out, sort="score", top=20)

    assert report.kinds["image"] == 20
    fetched = proxy.downloaded_bytes - 2 * without_pixels
    assert fetched < report.size_bytes + pixels[0].nbytes / 2


def test_text_stays_text_and_a_file_name_still_opens_its_file(log, out):
    fields = {"=SUM(A1)": ["=1+1", 'a,"b"\nc'], "n": np.array([-1, 2**63 - 1])}
    write(log, (0, {"out": ss.Image(photos(2), names=["-a.png", "b;c.png"], fields=fields)}))

    ss.extract(log, out)

    assert points(out / "out/metadata.csv") == [
        {"file_name": "./-a.png", "'=SUM(A1)": "'=1+1", "n": "-1"},
        {"file_name": "b;c.png", "'=SUM(A1)": 'a,"b"\nc', "n": str(2**63 - 1)},
    ]


def test_a_damaged_picture_gets_no_row(log, out):
    write(log, (0, {"out": ss.Image(photos(50, side=256), fields={"n": np.arange(50)})}))
    flip_a_bit(log, ss.Reader(log).get("out", 0).encoded(40)[1000:1040])

    ss.extract(log, out)

    assert listed(out / "out") == [f"00000000_{n}.png" for n in range(50) if n != 40]


def test_metadata_takes_its_name_only_where_it_is_written(log, out):
    with_fields = ss.Image(photos(1), names=["metadata.csv/x"], fields={"n": [1]})
    beneath = {"a/metadata.csv": np.ones(2), "b/metadata.csv": np.ones(2)}
    write(log, (0, {"a": with_fields, "b": ss.Image(photos(1)), **beneath}))

    ss.extract(log, out)

    assert names(out) == [
        "a/metadata.csv",
        "a/metadata.csv~2/00000000.npy",
        "a/metadata.csv~3/x.png",
        "b/00000000_0.png",
        "b/metadata.csv/00000000.npy",
    ]


def test_pictures_masks_and_boxes_come_out_at_each_items_own_size(log, out):
    sizes = np.array([[8, 5], [3, 8], [8, 8]])
    masks = np.random.default_rng(0).integers(3, size=(3, 8, 8), dtype=np.int32)
    masks[1, 0, 0] = 70_000
    boxes = {"boxes": np.tile([1.0, 0, 4, 2], (3, 2, 1)), "labels": np.tile([2, -1], (3, 1))}
    image = ss.Image(
        photos(3),
        names={7: "a.png", 9: "album/b.jpg"},
        ids=np.array([7, 9, -1]),
        sizes=sizes,
        masks={"seg": masks},
        boxes={"found": boxes},
        classes=["sky", "dog", "cat"],
    )
    write(log, (0, {"out": image}))

    ss.extract(log, out)

    assert names(out / "out") == [
        "a.png",
        "album/b.jpg.png",
        "boxes/found.json",
        "masks/seg/a.png",
        "masks/seg/album/b.jpg.npy",
        "masks/seg/album/b.jpg.png",
    ]
    assert_same_bits(np.asarray(PIL.Image.open(out / "out/a.png")), photos(3)[0, :, :5])
    with PIL.Image.open(out / "out/masks/seg/a.png") as mask:
        assert (mask.mode, np.asarray(mask).tolist()) == ("P", masks[0, :, :5].tolist())
    assert_same_bits(np.load(out / "out/masks/seg/album/b.jpg.npy"), masks[1, :3])
    coco = json.loads((out / "out/boxes/found.json").read_text())
    assert [(i["file_name"], i["height"], i["width"]) for i in coco["images"]] == [
        ("a.png", 8, 5),
        ("album/b.jpg.png", 3, 8),
    ]
    assert [(a["bbox"], a["category_id"]) for a in coco["annotations"]] == [([1, 0, 3, 2], 2)] * 2
    lines = manifest(out)
    assert (lines["out/a.png"]["shape"], lines["out/a.png"]["item_id"]) == ([8, 5, 3], 7)
    mask_line = {"kind": "masks", "array": "masks/seg", "name": "a.png", "dtype": "int32"}
    assert lines["out/masks/seg/a.png"].items() >= mask_line.items()
    assert ss.extract(log, out).written == 0


def test_an_outside_kinds_further_arrays_come_out_exactly(log, out):
    class Graph(ss.Kind):
        kind = "weighted_graph"

        def content(self, tag):
            return ss.Content(np.ones(3), arrays={"edges": np.arange(4).reshape(2, 2)})

    write(log, (5, {"g": Graph()}))

    ss.extract(log, out)

    assert names(out) == ["g/00000005.npy", "g/edges/00000005.npy"]
    assert np.load(out / "g/edges/00000005.npy").tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("format", ["files", "tfrecord"])
def test_a_table_is_one_csv_for_its_tag(tmp_path, log, out, format):
    def table(step):
        columns = {"answer": [f"={step}", "no"], "loss": np.array([0.5, step])}
        return {"eval": ss.Table(columns, names=["q1", "q2"])}

    write(log, (1, table(1)), (2, table(2)))

    ss.extract(log, out, format=format)
    ss.extract(log, tmp_path / "worst", format=format, sort="loss", descending=True, top=1)

    assert names(out) == ["eval/table.csv"]
    assert (out / "eval/table.csv").read_text().splitlines() == [
        "name,step,item,answer,loss",
        "q1,1,0,'=1,0.5",
        "q2,1,1,no,1.0",
        "q1,2,0,'=2,0.5",
        "q2,2,1,no,2.0",
    ]
    assert [row["loss"] for row in points(tmp_path / "worst/eval/table.csv")] == ["2.0"]


def test_a_search_finds_text_in_names_and_fields_in_any_case(scored, tmp_path):
    assert run("extract", scored, tmp_path / "found", "--search", "É").status == 0
    assert [path.stem[:3] for path in (tmp_path / "found").rglob("*.png")] == ["caf"]
    ss.extract(scored, tmp_path / "dogs", search="DOG")
    assert [path.name for path in (tmp_path / "dogs").rglob("*.png")] == ["b.png"]


def test_one_layer_or_one_job_can_be_extracted_alone(log, tmp_path):
    for base in 0, 10:
        with ss.Writer(log) as writer:
            for layer in range(2):
                writer.write(0, {"x": np.full(2, base + layer)}, at=layer)
    first, _ = ss.Reader(log).status().jobs
    assert run("extract", log, tmp_path / "part", "--at", "1", "--job", first).status == 0
    assert [np.load(path)[0] for path in (tmp_path / "part").rglob("*.npy")] == [1]
