import io
import os
import shutil
import types

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import summarystore as ss
from support.browser import POINT_CLOUD, RUNS, Runs, Tab, chromium, firefox
from support.tensorboard import TabRoutes, tensorboard

MARKUP = "<img src=x onerror=top.ran=1><script>top.ran=1</script>"
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" onload="top.ran=1"><script>top.ran=1</script></svg>'


class Spectrum(ss.Kind):
    """A kind that TensorBoard's process has never heard of."""

    kind = "spectrum"

    def __init__(self, data):
        self.data = data

    def content(self, tag):
        return ss.Content(self.data)


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    """A log directory with something for every view, and the arrays that went into it."""
    random = np.random.default_rng(0)
    log = types.SimpleNamespace(path=tmp_path_factory.mktemp("logs"), markup=MARKUP, svg=SVG)
    log.steps = [0, 10, 20, 30]
    log.weights = random.standard_normal((4, 6, 9)).astype(np.float32)
    log.other_weights = random.standard_normal((6, 9)).astype(np.float32)
    log.volume = random.standard_normal((3, 4, 5, 7)).astype(ml_dtypes.bfloat16)
    log.ids = np.arange(6, dtype=np.int64).reshape(2, 3) + (2**63 - 100)
    log.names = [f"album/cat {n}.png" for n in range(299)] + ["album 2/猫 (1).png"]
    log.photos = random.integers(0, 256, (4, 300, 8, 12, 3), np.uint8)
    log.grey = random.integers(0, 256, (300, 8, 12, 1), np.uint8)
    log.depth = random.random((300, 500), np.float32) * 3
    log.sound = (np.sin(np.arange(16000) / 5) * 20000).astype(np.int16)
    log.frames = np.zeros((2, 16, 16, 3), np.uint8)
    log.frames[0, ..., 0] = log.frames[1, ..., 2] = 255
    log.hidden = random.standard_normal((64, 200)).astype(np.float32)
    log.hidden[7, 17] = np.nan
    log.large = random.standard_normal((2501, 2301), np.float32)
    log.large[1234, 567], log.large[2500, 2300], log.large[0, 1] = np.nan, np.inf, -np.inf
    log.large[2000, 2000] = 1e9
    png = io.BytesIO()
    Image.fromarray(log.photos[0, 0]).save(png, "PNG")

    with ss.Writer(log.path / "a") as writer:
        for n, step in enumerate(log.steps):
            # Each step has the photos in another order, so only a name can follow one.
            order = np.roll(np.arange(300), n)
            photos = ss.Image(log.photos[n][order], names=log.names, ids=order)
            writer.write(step, {"weights": log.weights[n], "loss": np.float64(1 / (3 + n))})
            writer.write(step, {"photos": {"out": photos}, "notes": f"note {step}"})
        writer.write(20, {"ids": log.ids - 3})
        writer.write(
            30,
            {
                "photos": {"in": ss.Image(log.grey, names=log.names)},
                "depth": ss.Image(log.depth, value_range=(0, 3)),
                "volume": ss.Tensor(log.volume, axes=["batch", "head", "query", "key"]),
                "ids": log.ids,
                "empty": np.zeros((0, 3)),
                "phase": np.array([1j, -2, 3 + 4j], np.complex64),
                "spectrum": Spectrum(np.array([[1.5, 2.5]])),
                "sound": ss.Audio(log.sound, 8000),
                "clip": ss.Video(log.frames, 5),
                "spread": ss.Histogram(np.array([0.0, 0, 0, 1, 4]), buckets=4),
                "hparams": ss.HParams({"optimiser": {"lr": 0.1}, "seed": 2**62 + 1}),
                "files": {
                    "config": ss.File(b"lr: 0.1\n", "conf/config.yaml"),
                    "blob": ss.File(bytes(range(256)), "blob.bin"),
                    "picture": ss.File(png.getvalue(), "plot.png"),
                    "page": ss.File(MARKUP, "page.html"),
                    "drawing": ss.File(SVG, "drawing.svg"),
                },
            },
        )
    with ss.Writer(log.path / "b") as writer:
        writer.write(30, {"weights": log.other_weights})
        writer.write(30, {"hparams": ss.HParams({"optimiser": {"lr": 0.5}, "seed": 2**62 + 1})})
        writer.write(30, {"weights twice": log.weights[0]})
        writer.write(30, {"weights twice": log.weights[1]})
        writer.write(2**62 + 1, {"far": np.array([1, 2])})
        writer.write(2**62 + 2, {"far": np.array([3, 4])})
    with ss.Writer(log.path / "diverged") as writer:
        for step in range(1000):
            # In execution order, which is neither that of the names nor its reverse.
            if step % 100 == 0 or step == 703:
                writer.write(step, {"m/first": np.full(3, 2.0)})
                writer.write(step, {"z/hidden": log.hidden if step == 703 else np.ones((64, 200))})
                writer.write(step, {"a/last": np.full(3, np.inf if step >= 703 else 1.0)})
            elif step > 703:  # It never recovers, which is what makes step 703 a finding.
                writer.write(step, {"a/last": np.full(3, np.inf)})
            writer.write(step, {"loss": np.nan if step == 851 else 1.0})
        writer.write(999, {"large": log.large})
    with ss.Writer(log.path / "markup") as writer:
        image = ss.Image(log.photos[0, :1], names=[MARKUP])
        tensor = ss.Tensor(np.zeros((2, 2)), axes=[MARKUP, "it's"])
        writer.write(0, {MARKUP: MARKUP, "image": image, "it's [a*]": tensor, "it's a": 1.0})
    return log


@pytest.fixture(scope="session")
def routes(log):
    return TabRoutes(log.path)


@pytest.fixture(scope="session")
def server(log):
    # The log never changes, so TensorBoard's own loader need not keep looking.
    with tensorboard(log.path, "--reload_interval=0") as running:
        yield running


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """A TensorBoard whose log directory starts empty, with the point cloud's package installed."""
    logdir, site = tmp_path_factory.mktemp("runs"), tmp_path_factory.mktemp("site")
    (site / "cloud-1.dist-info").mkdir()
    (site / "cloud-1.dist-info" / "METADATA").write_text("Name: cloud\nVersion: 1\n")
    (site / "cloud-1.dist-info" / "entry_points.txt").write_text(
        "[summarystore.kinds]\npoint_cloud = summarystore_point_cloud:PointCloud\n"
    )
    path = os.pathsep.join([str(site), str(POINT_CLOUD), os.environ.get("PYTHONPATH", "")])
    with tensorboard(logdir, "--reload_interval=0", env={"PYTHONPATH": path}) as running:
        yield running, logdir
        assert "summarystore route" not in running.log.read_text()


@pytest.fixture
def runs(shared_server, tab):
    """A test's own runs, in the shared TensorBoard."""
    server, logdir = shared_server
    yield Runs(server, logdir, tab)
    for path in logdir.iterdir():
        shutil.rmtree(path)
    server.wait_for(RUNS, lambda log: not log["runs"])


@pytest.fixture(scope="module")
def browser(request):
    # Not for the session: Playwright holds the thread's event loop, which other tests need.
    with firefox() if request.config.getoption("firefox") else chromium() as running:
        yield running


@pytest.fixture
def tab(browser):
    opened = Tab(browser)
    yield opened
    opened.close()
    assert opened.errors == []
