"""Kinds from other packages: really installed, really absent, and broken in every way."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import summarystore as ss
from support import missing
from support.docs import ROOT
from support.tensorboard import tensorboard

POINTS = np.arange(24, dtype=np.float32).reshape(2, 4, 3) / 7
COLORS = np.arange(232, 256, dtype=np.uint8).reshape(2, 4, 3)


def python(*arguments, site=None):
    """Runs Python, with the packages in `site` installed, and returns its stdout and stderr."""
    env = {**os.environ, "PYTHONPATH": str(site or "")}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def extract(source, dest, site=None):
    """The files that the command makes, and its stderr."""
    _, errors = python("-m", "summarystore", "extract", source, dest, site=site)
    return files_in(dest), errors


def files_in(dest):
    """The files of an extraction, which its manifest must list."""
    files = sorted(str(p.relative_to(dest)) for p in dest.rglob("*") if p.is_file())
    files.remove("manifest.jsonl")
    lines = (dest / "manifest.jsonl").read_text().splitlines()
    assert sorted(json.loads(line)["path"] for line in lines) == files
    return files


@pytest.fixture(scope="module")
def point_cloud(tmp_path_factory):
    """A folder with the example package installed in it."""
    uv = shutil.which("uv", path=os.path.dirname(sys.executable)) or missing("uv")
    folder = tmp_path_factory.mktemp("point-cloud")
    source = shutil.copytree(ROOT / "plugins/point-cloud", folder / "source")
    options = ["--python", sys.executable, "--no-deps", "--target", folder / "site"]
    subprocess.run([uv, "pip", "install", *options, source], check=True)
    return folder / "site"


@pytest.fixture(scope="module")
def clouds(point_cloud, tmp_path_factory):
    logdir = tmp_path_factory.mktemp("clouds")
    script = f"""
        import jax, numpy as np, summarystore as ss
        from summarystore_point_cloud import PointCloud
        points, colors = np.float32({POINTS.tolist()}), np.uint8({COLORS.tolist()})
        with ss.Writer({str(logdir)!r}) as writer:
            jax.jit(writer.write)(0, {{"scan": PointCloud(points, colors)}})
            writer.write(0, {{"bare": PointCloud(np.float64(points[0]) / 3)}})
            writer.write(0, {{"none": PointCloud(points[0, :0], colors[0, :0])}})
    """
    python("-W", "error::RuntimeWarning", "-c", textwrap.dedent(script), site=point_cloud)
    return logdir


@pytest.mark.slow
def test_an_installed_kind_exports_its_own_files(point_cloud, clouds, tmp_path):
    files, errors = extract(clouds, tmp_path, site=point_cloud)
    stems = ["bare/00000000", "none/00000000", "scan/00000000_0", "scan/00000000_1"]
    assert files == [stem + end for stem in stems for end in (".npy", ".ply")]
    assert "Warning" not in errors
    header, _, body = (tmp_path / "scan/00000000_1.ply").read_bytes().partition(b"end_header\n")
    assert header.decode().splitlines() == [
        *("ply", "format binary_little_endian 1.0", "element vertex 4"),
        *(f"property float {name}" for name in "xyz"),
        *(f"property uchar {name}" for name in ("red", "green", "blue")),
    ]
    rows = np.frombuffer(body, [("point", "<f4", 3), ("color", "u1", 3)])
    assert (rows["point"] == POINTS[1]).all() and (rows["color"] == COLORS[1]).all()
    doubles = (np.float64(POINTS[0]) / 3).tobytes()
    assert (
        (tmp_path / "bare/00000000.ply").read_bytes().endswith(b"double z\nend_header\n" + doubles)
    )


@pytest.mark.slow
def test_without_its_package_a_kind_extracts_as_exact_arrays(clouds, tmp_path):
    files, errors = extract(clouds, tmp_path)
    assert len(files) == 4 and all(file.endswith(".npy") for file in files)
    assert "Warning" not in errors
    expected = np.concatenate([POINTS[1], COLORS[1]], axis=1)
    np.testing.assert_array_equal(np.load(tmp_path / "scan/00000000_1.npy"), expected, strict=True)
    assert ss.Reader(clouds).get("scan", 0).kind == "point_cloud"


@pytest.mark.slow
@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_the_stock_mesh_dashboard_gets_the_preview(clouds, load_fast):
    with tensorboard(clouds, f"--load_fast={load_fast}", plugin=False) as board:
        query = {"run": ".", "tag": "scan", "sample": 1}
        board.wait_for("data/plugin/mesh/tags", lambda runs: "bare" in runs.get(".", ()))
        assert len(board.json("data/plugin/mesh/meshes", **query)) == 2
        for part, expected in {"VERTEX": POINTS, "COLOR": COLORS}.items():
            data = board.read("data/plugin/mesh/data", content_type=part, step=0, **query)
            assert data == expected[1].tobytes()


def install(site, source, entries="odd = odd_kind:Odd"):
    """Lays a package out in `site` as an installer would."""
    info = site / "odd_kind-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: odd-kind\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[summarystore.kinds]\n{entries}\n")
    (site / "odd_kind.py").write_text(source)
    return site


def odd_source(export="return b'odd'", extension=".odd", kind="odd"):
    return textwrap.dedent(f"""
        import summarystore as ss
        class Odd(ss.Kind):
            kind, extension = {kind!r}, {extension!r}
            @classmethod
            def export(cls, item, attrs):
                {export}
            @classmethod
            def exports_exactly(cls, dtype, attrs):
                return True
    """)


class Odd(ss.Kind):
    kind = "odd"

    def __init__(self, data, **options):
        self.data, self.options = data, options

    def content(self, tag):
        return ss.Content(self.data, **self.options)


@pytest.fixture
def odd_log(tmp_path):
    with ss.Writer(tmp_path / "log") as writer:
        writer.write(0, {"x": Odd(POINTS), "image": ss.Image(COLORS)})
    return tmp_path / "log"


BROKEN = {
    "import raises": ("raise ImportError('no such library')",),
    "import exits": ("raise SystemExit(1)",),
    "syntax error": ("def",),
    "class is missing": ("",),
    "not a kind": ("Odd = 5",),
    "another name": (odd_source(kind="even"),),
    "extension is a path": (odd_source(extension="/../../x"),),
    "malformed entry points": (odd_source(), "no equals sign"),
    "export raises": (odd_source("raise KeyError('x')"),),
    "export exits": (odd_source("raise SystemExit(1)"),),
    "export returns no bytes": (odd_source("return 5"),),
}


QUICK = ("import raises", "export raises")


@pytest.mark.parametrize(
    "fault",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in BROKEN],
)
def test_a_broken_plugin_gives_a_warning_and_the_exact_array(odd_log, tmp_path, fault):
    site = install(tmp_path / "site", *BROKEN[fault])
    script = f"""
        import summarystore as ss
        summary = ss.Reader({str(odd_log)!r}).get("x", 0)
        print(summary.extension(), summary.encoded()[1:6].decode())
        ss.extract({str(odd_log)!r}, {str(tmp_path / "out")!r})
    """
    printed, errors = python("-W", "error", "-c", textwrap.dedent(script), site=site)
    assert printed == ".npy NUMPY\n"
    assert "exact" in errors and "Traceback" not in errors
    assert files_in(tmp_path / "out") == ["image/00000000.png", "x/00000000.npy"]
    np.testing.assert_array_equal(np.load(tmp_path / "out/x/00000000.npy"), POINTS, strict=True)


def test_a_plugin_cannot_take_a_built_in_name(odd_log, tmp_path):
    source = odd_source() + "class Thief(Odd): kind = 'image'"
    site = install(tmp_path / "site", source, "odd = odd_kind:Odd\nimage = odd_kind:Thief")
    files, errors = extract(odd_log, tmp_path / "out", site=site)
    assert files == ["image/00000000.png", "x/00000000.npy", "x/00000000.odd"]
    assert "odd_kind:Thief is ignored" in errors


def test_a_plugin_is_imported_only_to_export_its_own_kind(odd_log, tmp_path):
    script = f"""
        import sys, summarystore as ss
        reader = ss.Reader({str(odd_log)!r})
        reader.get("x", 0).read(), reader.get("image", 0).encoded(), reader.describe()
        print("odd_kind" in sys.modules, reader.get("x", 0).encoded(), "odd_kind" in sys.modules)
    """
    site = install(tmp_path / "site", odd_source())
    assert python("-c", textwrap.dedent(script), site=site)[0] == "False b'odd' True\n"


@pytest.mark.parametrize(
    "preview",
    [lambda items: 1 / 0, lambda items: sys.exit(), lambda items: [5], lambda i: i[0].fill(0)],
    ids=["raises", "exits", "returns nonsense", "changes the data"],
)
def test_a_broken_preview_gives_a_warning_and_costs_nothing(tmp_path, preview):
    class Faulty(Odd):
        @classmethod
        def preview(cls, items, attrs, files):
            return preview(items)

    with pytest.warns(RuntimeWarning, match="'x' is stored, but"), ss.Writer(tmp_path) as writer:
        writer.write(0, {"x": Faulty(POINTS)})
    reader = ss.Reader(tmp_path)
    np.testing.assert_array_equal(reader.get("x", 0).read(), POINTS)
    assert not reader.verify()


@pytest.mark.parametrize("name", ["image", "scalar", "mesh", "", None])
def test_a_kind_needs_a_name_of_its_own_to_be_written(tmp_path, name):
    named = type("Named", (Odd,), {"kind": name})
    with ss.Writer(tmp_path) as writer, pytest.raises(TypeError, match=r"Named 'x'.*kind"):
        writer.write(0, {"x": named(POINTS)})


def test_a_subclass_of_a_built_in_kind_is_that_kind(tmp_path):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"x": type("Photo", (ss.Image,), {})(COLORS)})
    assert ss.Reader(tmp_path).get("x", 0).extension() == ".png"


def test_an_outside_kind_can_reduce_on_the_device(tmp_path):
    def row_sums(data):
        return data.sum(axis=1)

    def write(step, data):
        writer.write(step, {"x": Odd(data, reduce=row_sums, finish=np.negative)})

    data = np.arange(6, dtype=np.float32).reshape(3, 2)
    with ss.Writer(tmp_path) as writer:
        write(0, data)
        jax.jit(write)(1, data)
        jax.jit(jax.vmap(write, (None, 0)))(2, data[None])
        with pytest.raises(ValueError, match="vector"):
            jax.jit(write)(3, jnp.zeros((2, 2, 2)))
    found = [summary.read().tolist() for summary in ss.Reader(tmp_path).summaries()]
    assert found == [[-1, -5, -9], [-1, -5, -9], [[-1, -5, -9]]]


def test_no_kind_needs_jax_torch_clu_or_matplotlib(tmp_path):
    script = f"""
        import sys
        sys.modules.update(dict.fromkeys(["jax", "torch", "clu", "matplotlib", "PIL"]))
        import numpy as np, summarystore as ss
        x = np.ones((2, 4, 3), np.float32)
        with ss.MetricWriter({str(tmp_path / "log")!r}) as metrics:
            metrics.write_histograms(0, {{"h": x}})
            metrics.write_audios(0, {{"a": x}}, sample_rate=8000)
            metrics.write_videos(0, {{"v": x}})
            metrics.write_hparams({{"lr": x}})
            metrics.write_summaries(0, {{"f": ss.File(b"", "f")}})
        ss.extract({str(tmp_path / "log")!r}, {str(tmp_path / "out")!r})
    """
    assert python("-W", "error", "-c", textwrap.dedent(script)) == ("", "")
    assert len(list((tmp_path / "out").glob("*/*"))) == 7
