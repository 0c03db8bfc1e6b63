"""Compression changes the size of a log, and nothing that is read from it."""

import io
import pickle
import struct
import tracemalloc
import uuid

import fsspec
import ml_dtypes
import numpy as np
import pytest
import zstandard

import summarystore as ss
from support import second_reader, second_writer
from support.arrays import DTYPES, assert_same_bits, few_bits, random_bits
from support.command import run, run_json
from support.tensorboard import TabRoutes

WEIGHTS = np.random.default_rng(0).normal(size=(96, 128)).astype(ml_dtypes.bfloat16)


def written(folder, values, compress=True):
    with ss.Writer(folder, compress=compress) as writer:
        writer.write(0, values)
    return ss.Reader(folder)


def headers_of(folder):
    return [header for _, header in second_reader.all_records(folder)]


def codecs_of(folder):
    return {header["box"]["codec"] for header in headers_of(folder) if "box" in header}


def versions_of(folder):
    return {header["v"] for header in headers_of(folder) if header["type"] in ("marker", "index")}


def test_every_dtype_comes_back_with_the_same_bits(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {dtype.name: few_bits(rng, dtype, (67, 75)) for dtype in DTYPES}
    arrays["every bfloat16"] = np.zeros(1 << 18, ml_dtypes.bfloat16)
    arrays["every bfloat16"].view(np.uint16)[: 1 << 16] = np.arange(1 << 16)
    reader = written(tmp_path, arrays)

    assert codecs_of(tmp_path) == {"planes"}
    for tag, array in arrays.items():
        assert_same_bits(reader.get(tag, 0).read(), array)
    for found in second_reader.read(tmp_path):
        assert_same_bits(found.value, arrays[found.tag])


def test_arrays_of_any_layout_and_every_kind_come_back(tmp_path):
    rng = np.random.default_rng(0)
    photos, scores = few_bits(rng, np.uint8, (2, 64, 64, 3)), np.arange(2000.0) % 5
    values = {
        "transposed": WEIGHTS.T,
        "big-endian": WEIGHTS.astype(">f4"),
        "text": "猫 and dog\n" * 1000,
        "file": ss.File(b"abc" * 5000, "a.txt"),
        "photos": ss.Image(photos, format="raw", sizes=[[64, 64], [50, 40]]),
        "items": ss.Tensor(np.zeros((2000, 3)), ids=np.arange(2000), fields={"score": scores}),
    }
    reader = written(tmp_path, values)

    assert_same_bits(reader.get("transposed", 0).read(), WEIGHTS.T)
    assert_same_bits(reader.get("big-endian", 0).read(), WEIGHTS.astype("<f4"))
    assert reader.get("text", 0).read() == values["text"]
    assert reader.get("file", 0).encoded() == b"abc" * 5000
    assert_same_bits(reader.get("photos", 0).read(1), photos[1, :50, :40])
    assert_same_bits(reader.table("items")["score"], scores)
    assert reader.losses == []
    assert codecs_of(tmp_path) == {"planes", "raw"}  # The photos' sizes are too few to compress.


def test_a_batch_of_more_items_than_compressed_bytes_is_not_taken_for_damage(tmp_path):
    pixels = np.zeros(((1 << 20) + 1000, 1, 1, 1), np.uint8)
    reader = written(tmp_path, {"pixels": ss.Image(pixels, format="raw")})
    assert reader.get("pixels", 0).count == len(reader.items("pixels")) == len(pixels)


def test_weights_in_bfloat16_shrink_by_nearly_a_third(tmp_path):
    (info,) = written(tmp_path, {"w": np.tile(WEIGHTS.T, 8)}).describe()
    assert info.size_bytes < 0.68 * 8 * WEIGHTS.nbytes


def test_noise_and_small_arrays_are_stored_raw(tmp_path):
    noise = random_bits(np.random.default_rng(0), np.float32, (100_000,))
    written(tmp_path, {"noise": noise, "small": np.zeros(100)})
    assert codecs_of(tmp_path) == {"raw"}


@pytest.mark.parametrize("compress", [None, True, False])
@pytest.mark.parametrize("is_remote", [False, True])
def test_by_default_only_remote_logs_are_compressed(tmp_path, compress, is_remote):
    url = f"memory://{uuid.uuid4().hex}"
    written(url if is_remote else tmp_path, {"w": WEIGHTS}, compress)
    if is_remote:
        fsspec.filesystem("memory").get(f"{url}/*", f"{tmp_path}/")

    # An older release reads the whole of a plain log, and refuses each file of a compressed one.
    is_compressed = is_remote if compress is None else compress
    assert codecs_of(tmp_path) == {"planes" if is_compressed else "raw"}
    assert versions_of(tmp_path) == {3 if is_compressed else 2}


def test_a_wrong_option_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Pass True, False or None"):
        ss.Writer(tmp_path, compress="no")


def test_a_damaged_chunk_costs_only_the_slices_that_touch_it(tmp_path):
    array = few_bits(np.random.default_rng(0), np.int32, (3, 1 << 20))
    written(tmp_path, {"x": array})
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    summary = pickle.loads(pickle.dumps(ss.Reader(tmp_path).get("x", 0)))

    assert_same_bits(summary.read(np.s_[::2, 5:9]), array[::2, 5:9])
    assert summary.read_intact()[1].all(axis=1).tolist() == [True, False, True]
    with pytest.raises(ss.CorruptDataError):
        summary.read(1)


COUNT = 5000
ZEROS = zstandard.compress(bytes(COUNT))


def frame_of_zeros(claimed, blocks):
    """A zstd frame that says it holds `claimed` bytes, and has this many blocks of 128 KiB."""
    header = struct.pack("<IBBQ", zstandard.MAGIC_NUMBER, 0xC0, 0x38, claimed)
    block, last = (struct.pack("<I", 1 << 20 | 2 | is_last) for is_last in (0, 1))
    return header + block * (blocks - 1) + last


def two_planes(first, second=ZEROS):
    return struct.pack("<II", len(first), len(second)) + first + second


def log_with(folder, data, count=COUNT):
    """A log of valid records, in which "bad" has a chunk of `count` int16 with this data."""
    call, chunks = second_writer.call(0, count=2), []
    for tag, length, planes in [("bad", count, data), ("good", COUNT, two_planes(ZEROS))]:
        sizes = {"about": {"shape": [length]}, "box": {"size": [length], "codec": "planes"}}
        chunk = second_writer.chunk(call, tag, np.zeros(0, np.int16), **sizes)
        chunks.append(chunk._replace(data=planes))
    second_writer.add_index(second_writer.write(folder, chunks, version=3))
    return ss.Reader(folder)


WRONG_SIZES = {
    "a box of a terabyte": (two_planes(frame_of_zeros(1 << 39, 1)), 1 << 39),
    "a box above a chunk's limit": (two_planes(*[frame_of_zeros(1 << 27, 1 << 10)] * 2), 1 << 27),
    "a frame that claims too much": (two_planes(frame_of_zeros(1 << 40, 1)), COUNT),
    "a frame that decodes to too much": (two_planes(frame_of_zeros(COUNT, 1000)), COUNT),
    "a frame that decodes to too little": (two_planes(frame_of_zeros(1 << 18, 1)), 1 << 18),
    "a frame that claims nothing": (
        two_planes(zstandard.ZstdCompressor(write_content_size=False).compress(bytes(COUNT))),
        COUNT,
    ),
    "a frame that is cut short": (two_planes(ZEROS[:-1]), COUNT),
    "two frames": (two_planes(ZEROS + ZEROS), COUNT),
    "no frame": (two_planes(b"nonsense"), COUNT),
    "an empty plane": (two_planes(b""), COUNT),
    "a plane that is too long": (two_planes(bytes(COUNT + 1)), COUNT),
    "bytes after the planes": (two_planes(ZEROS) + b"\0", COUNT),
    "too few sizes": (b"\0" * 5, COUNT),
    "no data": (b"", COUNT),
}


@pytest.mark.parametrize(("data", "count"), WRONG_SIZES.values(), ids=WRONG_SIZES)
def test_a_wrong_size_is_damage_and_takes_no_memory(tmp_path, data, count):
    reader = log_with(tmp_path, data, count)
    tracemalloc.start()
    try:
        with pytest.raises(ss.CorruptDataError, match="'bad'"):
            reader.get("bad", 0).read()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert [(loss.tag, loss.step) for loss in reader.losses] == [("bad", 0)]
    assert_same_bits(reader.get("good", 0).read(), np.zeros(COUNT, np.int16))


def test_ls_shows_the_raw_size_only_of_a_compressed_log(tmp_path):
    written(tmp_path / "plain", {"w": WEIGHTS, "loss": 0.5}, compress=False)
    written(tmp_path / "small", {"w": WEIGHTS, "loss": 0.5})
    loss, weights = run_json("ls", tmp_path / "small")["tags"]

    assert loss["raw_bytes"] == loss["size_bytes"]
    assert weights["size_bytes"] < weights["raw_bytes"] == WEIGHTS.nbytes
    assert run("ls", tmp_path / "small").out.splitlines()[0].split()[-2:] == ["SIZE", "RAW"]
    assert "RAW" not in run("ls", tmp_path / "plain").out


def test_repair_compresses_a_log_keeps_it_so_and_undoes_it(tmp_path):
    source = tmp_path / "source"
    written(source, {"w": WEIGHTS}, compress=False)
    turns = [(["--compress"], "planes", 3), ([], "planes", 3), (["--no-compress"], "raw", 2)]
    for number, (flags, codec, version) in enumerate(turns):
        copy = tmp_path / str(number)
        assert run("repair", source, copy, *flags).status == 0
        assert (codecs_of(copy), max(versions_of(copy))) == ({codec}, version)
        assert_same_bits(ss.Reader(copy).get("w", 0).read(), WEIGHTS)
        source = copy


def test_repair_takes_a_replaced_item_out_of_a_compressed_batch(tmp_path):
    with ss.Writer(tmp_path / "source", compress=True) as writer:
        writer.write(0, {"x": ss.Tensor(WEIGHTS.reshape(2, -1), names=["a", "b"])})
    with ss.Writer(tmp_path / "source", compress=True) as writer:
        writer.mark_restart(0)
        writer.write(0, {"x": ss.Tensor(WEIGHTS.reshape(2, -1)[:1], names=["a"])})
    assert run("repair", tmp_path / "source", tmp_path / "copy", "--current").status == 0

    left, _ = ss.Reader(tmp_path / "copy").summaries()
    assert_same_bits(left.read(), WEIGHTS.reshape(2, -1)[1:])
    assert "raw" not in codecs_of(tmp_path / "copy")


def test_repair_reports_a_chunk_that_it_cannot_decompress_and_copies_the_rest(tmp_path):
    log_with(tmp_path / "source", two_planes(b"nonsense"))
    report = run_json("repair", tmp_path / "source", tmp_path / "copy", "--no-compress")

    assert [loss["tag"] for loss in report["losses"]] == ["bad"]
    assert ss.Reader(tmp_path / "copy").tags() == ["good"]


def test_extract_diff_and_the_tab_see_the_same_values(tmp_path):
    plain, small, files = tmp_path / "plain", tmp_path / "small", tmp_path / "files"
    changed = WEIGHTS.copy()
    changed[5, 7] += 1
    written(plain, {"w": WEIGHTS}, compress=False)
    written(small, {"w": WEIGHTS})
    written(tmp_path / "changed", {"w": changed})

    assert run("extract", small, files).status == 0
    (file,) = files.rglob("*.npy")
    assert_same_bits(np.load(file), WEIGHTS.astype(np.float32))
    assert run("diff", plain, small).status == 0
    assert "[5, 7]" in run("diff", small, tmp_path / "changed").out
    served = TabRoutes(small).read("npy", run=".", tag="w", step=0)
    assert_same_bits(np.load(io.BytesIO(served)), WEIGHTS.astype(np.float32))


def test_shards_are_sized_by_what_they_hold_and_not_by_the_compressed_log(tmp_path):
    with ss.Writer(tmp_path / "log", compress=True) as writer:
        for step in range(6):
            writer.write(step, {"file": ss.File(bytes(100_000), "zeros.bin")})
    ss.extract(tmp_path / "log", tmp_path / "out", format="tfrecord", shard_bytes=200_000)
    assert len(list((tmp_path / "out").rglob("*.tfrecord"))) == 3
