"""Embeddings that other writers left for the projector."""

import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

import summarystore as ss
from support import command, corpus, logs

VECTORS = [[0.5, -1.0], [2.25, 1e-05], [3.0, 4.0]]
TENSOR = b"0.5\t-1.0\n2.25\t1e-05\n3.0\t4.0\n"
TABLE = [["word", "count"], ["café", "1"], ['say "hi"', "2"], ["a, b", ""]]
LABELS = "".join("\t".join(row) + "\n" for row in TABLE).encode()


def run(folder, tensor=TENSOR, labels=LABELS, **paths):
    paths = {"tensor_path": "7/tensors.tsv", "metadata_path": "7/metadata.tsv", **paths}
    fields = " ".join(f'{name}: "{path}"' for name, path in paths.items())
    sprite = 'sprite { image_path: "7/sprite.png" single_image_dim: 6 single_image_dim: 6 }'
    config = f'embeddings {{ tensor_name: "words:00007" {fields} {sprite} }}\n'
    logs.saved(folder, config.encode() * 2, "projector_config.pbtxt")
    for name, data in {
        "tensors.tsv": tensor,
        "metadata.tsv": labels,
        "sprite.png": logs.png(0),
    }.items():
        logs.saved(folder, data, f"7/{name}")
    return folder


def labels_of(folder):
    return ss.Reader(folder).get("words", 7).arrays["labels"].tolist()


@pytest.mark.parametrize("form", [None, "zip", "gztar"])
def test_an_embedding_is_a_tensor_with_its_labels_and_sprite(tmp_path, form):
    logs.saved(run(tmp_path / "logs/a"), logs.foreign(2))
    source = (
        shutil.make_archive(tmp_path / "x", form, tmp_path / "logs") if form else tmp_path / "logs"
    )
    reader = ss.Reader(source)
    (summary,) = pickle.loads(pickle.dumps(list(reader.summaries(tag="words"))))

    assert (summary.run, summary.kind, summary.step, summary.shape) == ("a", "tensor", 7, (3, 2))
    assert summary.read().tolist() == VECTORS
    assert [summary.attrs["label_columns"], *summary.arrays["labels"].tolist()] == TABLE
    assert np.array_equal(summary.arrays["sprite"], Image.open(tmp_path / "logs/a/7/sprite.png"))
    assert (summary.attrs["sprite_size"], reader.verify()) == ([6, 6], [])

    ss.extract(source, tmp_path / "out", tags="words")
    files = {p.name: p.read_bytes() for p in (tmp_path / "out/a/words").iterdir()}
    assert files == {
        "00000007.npy": summary.encoded(),
        "00000007.labels.tsv": LABELS,
        "00000007.sprite.png": logs.png(0),
    }


def test_binary_vectors_take_their_shape_from_the_configuration(tmp_path):
    vectors = np.array(VECTORS, np.float32)
    logs.saved(tmp_path, vectors.tobytes(), "v.bytes")
    line = 'embeddings {{ tensor_name: "{}" tensor_path: "v.bytes" tensor_shape: [{}, 2] }}\n'
    config = line.format("v", 3) + line.format("huge", 4_000_000_000)
    reader = ss.Reader(logs.saved(tmp_path, config.encode(), "projector_config.pbtxt").parent)

    assert reader.get("v", 0).read().tobytes() == vectors.tobytes()
    assert (reader.tags(), [loss.tag for loss in reader.losses]) == (["v"], ["huge"])


def test_a_variable_is_read_from_a_tensorflow_checkpoint(tmp_path):
    source = shutil.copytree(
        corpus.logdir("generated/tf-v2"), tmp_path / "logs", copy_function=shutil.copyfile
    )
    data = source / "embedding.ckpt.data-00000-of-00001"
    summary = ss.Reader(source).get("embedding", 0)
    assert (summary.shape, summary.read().tobytes()) == ((5, 3), data.read_bytes()[:60])
    assert summary.arrays["labels"].tolist() == (source / "metadata.tsv").read_text().split()

    data.write_bytes(b"?" + data.read_bytes()[1:])
    assert [loss.reason for loss in ss.Reader(source).verify()] == [
        "the checkpoint fails its checksum"
    ]


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + TENSOR.replace(b"\n", b"\r\n"),
        TENSOR.replace(b"\n", b"\r").rstrip(),
        TENSOR.replace(b"\n", b"\t\t\n") + b"\t\t\t\n\n",
        b'"0.5"\t"-1"\n\n2.25\t1.00E-05\n 3\t+4 \n',
    ],
)
def test_vectors_as_a_spreadsheet_saves_them_are_the_same(tmp_path, saved):
    summary = ss.Reader(run(tmp_path, tensor=saved)).get("words", 7)
    assert (summary.shape, summary.read().tolist()) == ((3, 2), VECTORS)


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + LABELS.replace(b"\n", b"\r\n"),
        LABELS.replace(b"\n", b"\t\t\n") + b"\t\t\t\n",
        b"\n" + LABELS.replace(b"\n", b"\n  \n").rstrip(),
        'word\tcount\ncafé\t1\n"say ""hi"""\t2\n"a, b"\t\n'.encode(),
        '"word"\t"count"\n"café"\t1\n"say ""hi"""\t2\n"a, b"\t\n'.encode(),
    ],
)
def test_labels_as_a_spreadsheet_saves_them_are_the_same(tmp_path, saved):
    assert labels_of(run(tmp_path, labels=saved)) == TABLE[1:]


@pytest.mark.parametrize(
    "words", [['"', "a", '"'], ['"a"', "b", "c"], ["", " ", "007"], ["a", "b\x85", ""]]
)
def test_the_labels_of_a_vocabulary_are_kept_as_written(tmp_path, words):
    assert labels_of(run(tmp_path, labels="".join(f"{word}\n" for word in words).encode())) == words


@pytest.mark.parametrize(
    ("file", "saved", "cause"),
    [
        ("tensor", TENSOR.replace(b".", b","), "line 1, column 1 has '0,5'"),
        ("tensor", TENSOR.replace(b"\t", b";"), "tabs between"),
        ("tensor", b"x\ty\n" + TENSOR, "no header"),
        ("tensor", TENSOR.replace(b"\t4.0", b"\t"), "line 3 has 1 numbers"),
        ("tensor", TENSOR.decode().encode("utf-16"), "UTF-8"),
        ("tensor", b"", "empty"),
        ("tensor", b'1\t"2\n3\n', "line 1, column 2"),
        ("labels", LABELS.decode().encode("cp1252"), "UTF-8"),
        ("labels", b"word\na\nb\nc\n", "4 rows of 1 column(s) for 3 vectors"),
        ("labels", b"My words\t\n" + LABELS, "5 rows"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_a_loss_that_names_the_cause(tmp_path, file, saved, cause):
    report = ss.extract(run(tmp_path / "logs", **{file: saved}), tmp_path / "out")
    loss = next(loss for loss in report.losses if cause in loss.reason)
    assert (loss.tag, loss.step, loss.file[:2]) == ("words", 7, "7/")
    assert (tmp_path / "out/words/00000007.sprite.png").exists()
    assert (tmp_path / "out/words/00000007.npy").exists() == (file == "labels")
    assert len(report.losses) == 1


@pytest.mark.parametrize("field", ["tensor_path", "metadata_path"])
@pytest.mark.parametrize(
    "path", ["../secret.tsv", "{}/secret.tsv", "file", "folder/secret.tsv", "file://{}/secret.tsv"]
)
def test_no_path_leads_outside_the_source(tmp_path, field, path):
    secret = logs.saved(tmp_path, b"11\n22\n33\n", "secret.tsv")
    source = run(tmp_path / "logs", **{field: path.format(tmp_path)})
    logs.saved(source, logs.foreign(2))
    (source / "file").symlink_to(secret)
    (source / "folder").symlink_to(tmp_path)
    report = ss.extract(source, tmp_path / "out", copy_beside=True)

    assert report.copied == 3
    assert [(loss.tag, "outside SOURCE" in loss.reason) for loss in report.losses] == [
        ("words", True)
    ]
    assert (tmp_path / "out/words/00000007.npy").exists() == (field == "metadata_path")
    assert not any(
        p.read_bytes() == secret.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file()
    )


def test_paths_that_stay_inside_the_source_are_followed(tmp_path):
    run(tmp_path / "logs/a", metadata_path=tmp_path / "logs/a/7/metadata.tsv")
    run(
        tmp_path / "logs/b",
        tensor=b"",
        tensor_path="../a/7/tensors.tsv",
        metadata_path="to/metadata.tsv",
    )
    (tmp_path / "logs/b/to").symlink_to("7")
    (tmp_path / "logs/c").symlink_to(run(tmp_path / "elsewhere", metadata_path=r"7\\metadata.tsv"))
    reader = ss.Reader(tmp_path / "logs")

    assert (reader.runs(), reader.losses) == (["a", "b", "c"], [])
    for summary in reader.summaries():
        assert (summary.read().tolist(), summary.arrays["labels"].tolist()) == (VECTORS, TABLE[1:])


def test_a_configuration_that_does_not_parse_spares_the_events(tmp_path):
    logs.saved(tmp_path, logs.foreign(2))
    reader = ss.Reader(
        logs.saved(tmp_path, b"embeddings { tensor_na", "projector_config.pbtxt").parent
    )
    assert "loss" in reader.tags()
    assert [loss.file for loss in reader.losses] == ["projector_config.pbtxt"]


def test_an_edited_file_is_read_again(tmp_path):
    reader = ss.Reader(run(tmp_path))
    run(tmp_path, labels=b"x\ny\nz\n")
    assert reader.refresh()
    assert reader.get("words", 7).arrays["labels"].tolist() == ["x", "y", "z"]


def test_a_copy_reads_the_same_under_its_new_name(tmp_path):
    source = run(tmp_path / "in")
    result = command.run_json("repair", source, tmp_path / "out", "--rename", "words=WORDS")
    assert result["beside"] == []  # The copy has all that the projector's files held.
    copy = ss.Reader(tmp_path / "out").get("WORDS", 7)
    assert (copy.read().tolist(), copy.arrays["labels"].tolist()) == (VECTORS, TABLE[1:])
    assert copy.arrays["sprite"].shape == (12, 13, 3)
