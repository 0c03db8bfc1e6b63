"""The routes that serve arrays and files, and the refusals of all routes."""

import io
import itertools
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import summarystore as ss
from support.tensorboard import TabRoutes

WEIGHTS = {"run": "a", "tag": "weights", "step": 30}
LARGE = {"run": "diverged", "tag": "large", "step": 999, "axes": "-1,0,1"}
PHOTOS = {"run": "a", "tag": "photos/out", "step": 30}
DTYPES = [
    *["bool", "int8", "uint16", "int32", "int64", "uint64"],
    *["float16", "float32", "float64", "complex64", "complex128"],
    *["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"],
]


def window(routes, **query):
    response = routes.get("window", **query)
    assert response.status_code == 200, response.text
    return np.frombuffer(response.data, response.headers["X-Dtype"])


def extremes(array, down, across):
    """The value of largest magnitude in each block. argmax takes a NaN for the largest."""
    padded = np.pad(array, [(0, -array.shape[0] % down), (0, -array.shape[1] % across)])
    blocks = padded.reshape(len(padded) // down, down, -1, across).swapaxes(1, 2)
    blocks = blocks.reshape(-1, down * across)
    return blocks[np.arange(len(blocks)), np.abs(blocks).argmax(axis=1)]


@pytest.mark.parametrize(
    ("region", "block"),
    [("", (16, 32)), ("0,1216:,512:2296", (8, 8)), ("0,1200:1301,560:576", (1, 4))],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_window_keeps_the_most_extreme_value_of_each_block(
    routes, log, region, block, transposed
):
    query = {**LARGE, "axes": "-1,1,0" if transposed else "-1,0,1", "region": region}
    array = (log.large.T if transposed else log.large)[None]
    expected = extremes(eval(f"array[{region or 0}]", {"array": array}), *block)
    cells = window(routes, **query, block=",".join(map(str, block)))
    assert np.array_equal(cells, expected, equal_nan=True)


def test_blocks_keep_their_extremes_whichever_axes_are_panels_rows_and_columns(tmp_path):
    # Too large to be kept whole, so it is shrunk piece by piece as it is read.
    array = np.random.default_rng(0).standard_normal((12, 700, 262), np.float32)
    array[11, 699, 261], array[2, 4, 100] = np.nan, -np.inf
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"x": array})

    routes = TabRoutes(tmp_path)
    for axes in itertools.permutations(range(3)):
        expected = np.concatenate([extremes(panel, 4, 8) for panel in array.transpose(axes)])
        query = {"run": ".", "tag": "x", "step": 0, "axes": ",".join(map(str, axes))}
        assert np.array_equal(window(routes, **query, block="4,8"), expected, equal_nan=True)


def test_a_large_slice_has_exact_counts_and_downloads_whole(routes, log):
    facts = routes.json("slice", **LARGE)
    assert (facts["nanCount"], facts["infCount"], facts["finite"]["max"]) == (1, 2, 1e9)
    assert np.load(io.BytesIO(routes.read("npy", **LARGE))).tobytes() == log.large.tobytes()


@pytest.mark.filterwarnings("error")
def test_random_bits_of_every_dtype_are_drawn_and_spelled_exactly(tmp_path):
    random, arrays = np.random.default_rng(0), {}
    for name in DTYPES:
        dtype = np.dtype(getattr(ml_dtypes, name, name))
        limit = {"bool": 2, "int4": 16, "uint4": 16}.get(name, 256)
        arrays[name] = random.integers(0, limit, (4, 500 * dtype.itemsize), np.uint8).view(dtype)
    arrays["extremes"] = np.array([[1, -1, 0.5, 0]] * 4) * np.finfo(np.float64).max
    arrays["tiny"] = np.array([[5e-324, 0, 1e-323]] * 4)
    arrays["all NaN"], arrays["zeros"] = np.full((4, 2), np.nan), np.zeros((4, 2))
    with ss.Writer(tmp_path) as writer:
        writer.write(0, arrays)

    routes = TabRoutes(tmp_path)
    for tag, array in arrays.items():
        query = {"run": ".", "tag": tag, "step": 0, "axes": "-1,0,1"}
        strings = routes.json("values", **query)
        parse = {"b": "True".__eq__, "c": complex}.get(array.dtype.kind, float)
        with np.errstate(all="ignore"):
            back = np.array([(int if "int" in tag else parse)(s) for s in strings], array.dtype)
            assert np.array_equal(back, array.ravel(), equal_nan=array.dtype.kind != "b"), tag
            drawn = np.abs(array.astype(complex)) if "complex" in tag else array.astype(float)
        cells = window(routes, **query, block="1,1")
        assert np.array_equal(cells, drawn.ravel(), equal_nan=True), tag
        assert routes.json("slice", **query)["nanCount"] == np.isnan(drawn).sum()
        routes.json("slice", **query, vs_run=".", vs_tag=tag, vs_step=0)
    routes.json("health", run=".", tags=json.dumps(list(arrays)), columns=1)


@pytest.mark.parametrize(
    ("route", "query", "status", "why"),
    [
        ("nothing", {}, 404, "no route"),
        ("tags", {}, 400, "'run' is required"),
        ("tags", {"run": ".."}, 404, "no run"),
        ("summary", {**WEIGHTS, "tag": "../b/weights"}, 404, "no tag"),
        ("summary", {**WEIGHTS, "step": 31}, 404, "at step 31"),
        ("summary", {**WEIGHTS, "step": "1e3"}, 400, "needs an integer"),
        ("summary", {**WEIGHTS, "step": 2**63}, 400, "out of range"),
        ("summary", {**WEIGHTS, "attempt": 1}, 400, "0 to 0"),
        ("values", {**WEIGHTS, "index": "6"}, 400, "0 to 5"),
        ("values", {**WEIGHTS, "index": "0,0,0"}, 400, "too many axes"),
        ("values", {**WEIGHTS, "index": "0:6:2"}, 400, "needs an integer"),
        ("values", {**WEIGHTS, "tag": "notes"}, 400, "holds text"),
        ("values", LARGE, 413, "at most"),
        ("peak", {**WEIGHTS, "index": "0:0"}, 400, "selects nothing"),
        ("slice", {**WEIGHTS, "axes": "-1,0,0"}, 400, "different axes"),
        ("slice", {**WEIGHTS, "axes": "-1,-1,0"}, 400, "pick one place"),
        ("slice", {**LARGE, "axes": "0,1,-1"}, 413, "panels"),
        ("window", {**LARGE, "block": "1,1"}, 413, "larger block"),
        ("window", {**LARGE, "block": "3,4"}, 400, "powers of two"),
        ("window", {**LARGE, "block": "4,4", "region": ":,1:9"}, 400, "multiple"),
        ("health", {"run": "a", "tags": "weights", "columns": 5}, 400, "JSON list"),
        ("health", {"run": "a", "tags": json.dumps(["ids"] * 65), "columns": 5}, 413, "at most"),
        ("items", {"run": "a", "count": 10**6}, 400, "0 to 256"),
        ("item", {**PHOTOS, "name": "dog"}, 404, "no item named"),
        ("content", {**PHOTOS, "item": 300}, 400, "0 to 299"),
        ("thumbnail", {**WEIGHTS, "side": 64}, 422, "no picture"),
        ("drawing", {**WEIGHTS, "tag": "notes"}, 400, "holds text"),
        ("items", {**PHOTOS, "count": 1, "sort": "psnr"}, 404, "no field 'psnr'"),
        ("items", {**PHOTOS, "count": 1, "where": ["step", "<"]}, 400, "where needs"),
        ("items", {**PHOTOS, "count": 1, "where": ["step", "~", "1"]}, 400, "<= > >="),
        ("items", {**PHOTOS, "count": 1, "where": ["step", "<", "x"]}, 400, "holds numbers"),
        ("hparams", WEIGHTS, 400, "not hparams"),
    ],
)
def test_a_bad_or_oversized_request_is_refused_with_the_reason(routes, route, query, status, why):
    response = routes.get(route, **query)
    assert (response.status_code, response.mimetype) == (status, "text/plain")
    assert why in response.text


@pytest.mark.parametrize("tag", ["files/page", "files/drawing", "notes"])
def test_stored_markup_is_only_ever_a_download(routes, tag):
    response = routes.get("content", run="a", tag=tag, step=30)
    assert response.headers["Content-Type"] == "application/octet-stream"
    assert response.headers["Content-Disposition"].startswith("attachment")
    assert "sandbox" in response.headers["Content-Security-Policy"]


def test_a_large_file_is_streamed_and_can_be_read_from_the_middle(tmp_path):
    data = np.random.default_rng(0).bytes(33 * 2**20)
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"weights": ss.File(data, "weights.bin")})
    routes = TabRoutes(tmp_path)
    query = {"run": ".", "tag": "weights", "step": 0}
    assert routes.read("content", **query) == data
    response = routes.get("content", {"Range": "bytes=5000000-5000009"}, **query)
    assert (response.status_code, response.data) == (206, data[5_000_000:5_000_010])
    assert routes.json("preview", **query)["hex"] == data[:1024].hex()


def test_loading_the_plugin_imports_nothing_heavy():
    script = (
        "import sys, summarystore_tensorboard as p; from tensorboard.plugins import base_plugin;"
        "p.Loader().load(base_plugin.TBContext()).get_plugin_apps();"
        "print({'summarystore', 'jax', 'PIL', 'fsspec'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
