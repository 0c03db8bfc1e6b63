"""How items are shared out among TFRecord shards. tests/peers has tf.data read them."""

import numpy as np

import summarystore as ss
from support import damage, internals
from support.extraction import manifest, names, tree, write

KIB = np.ones(1024, np.uint8)


def shards(log, out, **options):
    return ss.extract(log, out, format="tfrecord", shard_bytes=4096, **options)


def test_each_tag_gets_shards_of_about_the_size_asked_for(log, out):
    write(log, *((step, {"x": KIB, "y/z": "text", "loss": 1.0}) for step in range(10)))

    shards(log, out)

    counts = {path: line["count"] for path, line in manifest(out).items() if path.startswith("x/")}
    assert counts == {"x/00000.tfrecord": 4, "x/00001.tfrecord": 4, "x/00002.tfrecord": 2}
    assert [len(damage.spans((out / path).read_bytes())) for path in counts] == [4, 4, 2]
    assert {"scalars.csv", "y/z/00000.tfrecord"} < set(names(out))


def test_a_grown_log_rewrites_only_the_last_shard(tmp_path, log, out):
    write(log, *((step, {"x": KIB}) for step in range(10)))
    shards(log, out)
    write(log, *((step, {"x": KIB}) for step in range(10, 14)))

    report = shards(log, out)

    assert (report.written, report.unchanged) == (2, 2)
    shards(log, tmp_path / "fresh")
    assert tree(out) == tree(tmp_path / "fresh")


def test_a_shorter_series_leaves_no_shard_to_be_read_twice(log, out):
    write(log, *((step, {"x": KIB, "y": KIB}) for step in range(10)))
    shards(log, out)

    ss.extract(log, out, format="tfrecord", tags="x")

    assert names(out / "x") == ["00000.tfrecord"]
    assert len(names(out / "y")) == 3


def test_an_item_too_large_for_an_example_becomes_an_ordinary_file(log, out, monkeypatch):
    internals.set_limit(monkeypatch, "bytes of a tf.Example", 1000)
    write(log, (0, {"x": KIB[:10]}), (1, {"x": KIB}))
    shards(log, out)
    assert names(out) == ["x/00000.tfrecord", "x/00000001.npy"]
