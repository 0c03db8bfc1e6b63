"""Results as a dataset: items at their own sizes, their fields, and which are done."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image

import summarystore as ss
from support import damage, logs
from support.proxy import Proxy

PHOTOS = np.random.default_rng(0).integers(0, 256, (3, 8, 9, 3), np.uint8)
SIZES = np.array([[8, 9], [2, 5], [2, 5]])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_an_item_comes_back_at_its_own_size(tmp_path, dtype):
    photos = PHOTOS if dtype == np.uint8 else (PHOTOS / 255).astype(dtype)
    masks = PHOTOS[..., 0] % 4
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"x": ss.Image(photos, sizes=SIZES, masks={"truth": masks})})
        writer.write(1, {"x": ss.Image(photos[1:], sizes=SIZES[1:])})
    reader = ss.Reader(tmp_path)
    unequal, equal = reader.summaries()

    for item, (height, width) in enumerate(SIZES):
        np.testing.assert_array_equal(unequal.read(item), photos[item, :height, :width])
        np.testing.assert_array_equal(reader.items("x")[item], photos[item, :height, :width])
        for mask in unequal.arrays["masks/truth"][item], unequal.arrays.read("masks/truth", item):
            np.testing.assert_array_equal(mask, masks[item, :height, :width])
        assert Image.open(io.BytesIO(unequal.encoded(item))).size == (width, height)
    np.testing.assert_array_equal(unequal.arrays["sizes"], SIZES)
    np.testing.assert_array_equal(unequal.read(np.s_[-1, -1, 1:]), photos[2, 1, 1:5])
    np.testing.assert_array_equal(unequal.read(np.s_[1:]), photos[1:, :2, :5])
    np.testing.assert_array_equal(equal.read(), photos[1:, :2, :5])
    assert (unequal.shape, equal.shape) == ((3, 8, 9, 3), (2, 2, 5, 3))
    with pytest.raises(ValueError, match=r"differ in size.*read\(i\)"):
        unequal.read()
    with pytest.raises(IndexError):
        unequal.read((1, 2))
    with pytest.raises(KeyError, match="masks/truth"):
        unequal.arrays["masks/other"]


def write_scores(folder, **options):
    with ss.Writer(folder, **options) as writer:
        for step in range(3):
            ids = np.array([2 * step, -1, 2 * step + 1])
            fields = {"psnr": ids.astype(np.float32) / 2, "note": [f"n{i}" for i in ids], "n": ids}
            images = ss.Image(PHOTOS, ids=ids, names=lambda i: f"{i}.png", fields=fields)
            writer.write(step, {"out": images, "mark": np.full(8, 0x41 + step, np.uint8)})


def test_a_table_has_a_row_for_each_item_and_none_for_padding(tmp_path):
    write_scores(tmp_path)
    reader = ss.Reader(tmp_path)
    table = reader.table("out", steps=[0, 2])

    assert {name: column.tolist() for name, column in table.items()} == {
        "name": ["0.png", "1.png", "4.png", "5.png"],
        "step": [0, 0, 2, 2],
        "item": [0, 1, 0, 1],
        "psnr": [0, 0.5, 2, 2.5],
        "note": ["n0", "n1", "n4", "n5"],
        "n": [0, 1, 4, 5],
    }
    assert list(table)[3:] == ["psnr", "note", "n"] and table["psnr"].dtype == np.float32
    assert reader.get("out", 1).arrays["ids"].tolist() == [2, 3]
    items = pickle.loads(pickle.dumps(reader.items("out")))
    assert (items.fields["n"].tolist(), items.names[5]) == ([0, 1, 2, 3, 4, 5], "5.png")
    np.testing.assert_array_equal(items[5], PHOTOS[2])


def test_a_field_that_only_some_items_have_is_nan_or_none_for_the_rest(tmp_path):
    long = "x" * 5000
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"t": ss.Table({"a": [1, 2], "b": ["p", long], "c": [1, 2]})})
        writer.write(1, {"t": ss.Table({"c": [0.5]}, names=["last"])})
    table = ss.Reader(tmp_path).table("t")
    np.testing.assert_equal(table["a"], [1, 2, np.nan])
    assert (table["b"].tolist(), table["c"].tolist()) == (["p", long, None], [1, 2, 0.5])
    assert table["name"].tolist() == [None, None, "last"]


def test_a_name_is_done_only_if_all_that_its_call_wrote_is_there(tmp_path):
    write_scores(tmp_path / "whole")
    (file,) = (tmp_path / "whole").iterdir()
    data, names = file.read_bytes(), [f"{n}.png" for n in range(6)]
    counts = set()
    for _, end in damage.spans(data):
        logs.saved(tmp_path / "cut", data[:end])
        whole = sum(bytes([0x41 + step]) * 8 in data[:end] for step in range(3))
        for live in False, True:
            reader = ss.Reader(tmp_path / "cut", live=live)
            done = reader.done("out")
            assert done == set(names[: len(done)]) and len(done) in (2 * whole - 2, 2 * whole)
            if done:
                table, intact = reader.table("out"), reader.items("out").intact
                assert table["n"][intact].tolist() == list(range(len(done)))
            counts.add(len(done))
    assert counts == {0, 2, 4, 6}


def test_nothing_is_done_before_the_first_write_and_a_near_miss_warns(tmp_path):
    assert ss.Reader(tmp_path / "new", live=True).done("out") == set()
    write_scores(tmp_path)
    with pytest.warns(RuntimeWarning, match="Is it 'out'"):
        assert ss.Reader(tmp_path).done("outs") == set()


@pytest.mark.slow
def test_a_table_and_what_is_done_cost_no_request(s3):
    write_scores(s3.url, storage_options=s3.options)
    with Proxy(s3) as proxy:
        reader = ss.Reader(proxy.bucket.url, storage_options=proxy.bucket.options)
        before = proxy.requests
        assert (len(reader.done("out")), reader.table("out")["psnr"].max()) == (6, 2.5)
        assert proxy.requests == before


def test_the_intact_part_of_a_damaged_array_is_read_and_its_call_is_then_not_done(tmp_path):
    vectors = np.arange(3 << 20, dtype=np.int32).reshape(3, -1)
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"x": ss.Tensor(vectors, names=list("abc"))})
        writer.write(0, {"x": ss.Tensor(vectors[:1, :5], names=["d"])})
    (file,) = tmp_path.iterdir()
    with file.open("r+b") as opened:
        opened.seek(6 << 20)
        opened.write(b"damage")
    reader = ss.Reader(tmp_path)

    values, intact = reader.summaries()[0].read_intact(np.s_[:, 7])
    assert (values.tolist(), intact.tolist()) == ([7, 0, vectors[2, 7]], [True, False, True])
    assert reader.done("x") == {"d"}


def test_items_that_were_written_in_a_loop_say_their_position_in_it(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for at in (0, 4), (1, 5), 2:
            writer.write(9, {"heads": ss.Table({"entropy": [1.0, 2.0]})}, at=at)
    reader = ss.Reader(tmp_path)
    table = reader.table("heads")
    assert list(table) == ["name", "step", "item", "at0", "at1", "entropy"]
    assert table["at0"].tolist() == [0, 0, 1, 1, 2, 2]
    assert reader.items("heads").at[::2].tolist() == [[0, 4], [1, 5], [2, -1]]


def test_an_item_with_damaged_pixels_is_not_done_in_a_large_log(tmp_path):
    photos = np.random.default_rng(0).integers(0, 256, (3, 1, 1024, 1024, 3), np.uint8)
    with ss.Writer(tmp_path) as writer:
        for step, photo in enumerate(photos):
            writer.write(step, {"out": ss.Image(photo, names=[str(step)], format="raw")})
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[data.index(photos[1].tobytes()[:64])] ^= 1
    file.write_bytes(data)
    assert ss.Reader(tmp_path).done("out") == {"0", "2"}


def test_done_reads_only_the_writes_of_its_tag(tmp_path):
    arrays = np.random.default_rng(0).random((3, 1, 1 << 19))
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"out": ss.Tensor(np.ones((1, 2)), names=["a"]), "beside": arrays[0]})
        writer.write(1, {"other": arrays[1:]})
        writer.write(2, {"out": ss.Tensor(np.ones((1, 2)), names=["b"])})
    (file,) = tmp_path.iterdir()

    def after_damage_to(array):
        data = bytearray(file.read_bytes())
        data[data.index(array.tobytes()[:64])] ^= 1
        file.write_bytes(data)
        reader = ss.Reader(tmp_path)
        return reader.done("out"), bool(reader.losses)

    assert after_damage_to(arrays[2]) == ({"a", "b"}, False)
    assert after_damage_to(arrays[0]) == ({"b"}, True)
