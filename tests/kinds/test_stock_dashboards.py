"""Stock TensorBoard, without this package, shows each kind, and a browser plays the media."""

import base64
import io
import json
import urllib.parse
import wave

import numpy as np
import pytest
from PIL import Image

import summarystore as ss
from support.browser import chromium
from support.scripts import eventually
from support.tensorboard import tensorboard

TONE = np.sin(np.arange(4000, dtype=np.float32) / 5)
FLASHES = np.broadcast_to(255 * np.eye(3, dtype=np.uint8)[:, None, None], (3, 32, 48, 3))


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("kinds")
    for number, run in enumerate("ab"):
        settings = {"lr": 10.0**-number, "net": {"bn": not number, "widths": [8, 8]}, "name": run}
        with ss.Writer(logdir / run) as writer:
            writer.write(0, {"config": ss.HParams({**settings, "seed": 2**60 + 1, "clip": np.inf})})
            for step in range(3):
                writer.write(step, {"loss": 10.0 * number + step})
    with ss.Writer(logdir / "a") as writer:
        for step, data in enumerate([[0, 1, 1, 4, np.nan], [], [2, 2], [-1e308, 1e308]]):
            writer.write(step, {"weights": ss.Histogram(data, buckets=2)})
        values = {
            "loud": ss.Audio(np.array([[[2], [np.nan], [-0.5]]] * 5), 8000),
            "long": ss.Audio(np.zeros(3_000_000, np.int16), 8000),
            "clip": ss.Video(FLASHES, 5),
            "large": ss.Video(np.zeros((8, 1030, 20), np.float32), 240),
            "file": ss.File("lr: 1 # <b>*x*</b>", "config_a_.yaml"),
        }
        writer.write(0, values)
    return logdir


@pytest.fixture(
    scope="module",
    params=["true", pytest.param("false", marks=pytest.mark.slow)],
    ids=["rust", "python"],
)
def board(request, logdir):
    with tensorboard(
        logdir, f"--load_fast={request.param}", "--reload_multifile=true", plugin=False
    ) as board:
        board.wait_for("data/plugin/text/tags", lambda runs: runs.get("a"))
        yield board


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield browser.new_page()


def series(board, route, tag, count=1, **query):
    route = f"data/plugin/{route}"
    return board.wait_for(route, lambda found: len(found) == count, run="a", tag=tag, **query)


def fetch(board, route, entry):
    query = dict(urllib.parse.parse_qsl(entry["query"]))
    return io.BytesIO(board.read(f"data/plugin/{route}", **query))


def test_histograms_and_distributions_are_shown(board):
    steps = [buckets for _, _, buckets in series(board, "histograms/histograms", "weights", 4)]
    assert steps[:3] == [[[0, 2, 3], [2, 4, 1]], [[0, 0, 0], [0, 0, 0]], [[2, 2, 0], [2, 2, 2]]]
    percentiles = series(board, "distributions/distributions", "weights", 4)
    assert np.isfinite(np.array([values for _, _, values in percentiles], float)).all()


def test_the_first_clips_are_shown_clipped_and_a_long_one_cut_short(board):
    assert board.wait_for("data/plugin/audio/tags")["a"]["loud"]["samples"] == 3
    (entry,) = series(board, "audio/audio", "loud", sample=2)
    assert entry["contentType"] == "audio/wav"
    with wave.open(fetch(board, "audio/individualAudio", entry)) as file:
        assert np.frombuffer(file.readframes(9), np.int16).tolist() == [32767, 0, -16384]
    (entry,) = series(board, "audio/audio", "long")
    with wave.open(fetch(board, "audio/individualAudio", entry)) as file:
        assert file.getnframes() == 2**21


def test_a_large_or_fast_video_is_thinned_and_keeps_its_length(board):
    (entry,) = series(board, "images/images", "large")
    shown = Image.open(fetch(board, "images/individualImage", entry))
    assert shown.size == (7, 344)
    assert shown.n_frames * shown.info["duration"] == pytest.approx(8 * 1000 / 240)


def test_a_file_is_shown_by_its_name_and_first_lines(board):
    (entry,) = series(board, "text/text", "file")
    assert "config_a_.yaml (18 bytes)\n\nlr: 1 # &lt;b&gt;*x*&lt;/b&gt;" in entry["text"]


def test_the_hparams_dashboard_has_each_run_with_its_metrics(board):
    request = json.dumps({"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10})
    groups = board.wait_for(
        "data/plugin/hparams/session_groups",
        lambda found: [len(g["metricValues"]) for g in found["sessionGroups"]] == [1, 1],
        request=request,
    )["sessionGroups"]
    common = {"net.widths": "[8, 8]", "seed": str(2**60 + 1), "clip": "inf"}
    assert [group["hparams"] for group in groups] == [
        {"lr": 1, "net.bn": True, "name": "a", **common},
        {"lr": 0.1, "net.bn": False, "name": "b", **common},
    ]
    metrics = [group["metricValues"][0] for group in groups]
    assert [(m["name"]["tag"], m["value"]) for m in metrics] == [("loss", 2), ("loss", 12)]


@pytest.mark.slow
def test_a_browser_shows_the_hparams_table_and_plays_the_video(board, page):
    page.goto(f"{board.url}#hparams")
    table = page.locator("tf-hparams-table-view")
    table.get_by_text("12.000").wait_for(timeout=120_000)
    table.get_by_text("[8, 8]").first.wait_for()

    page.goto(f"{board.url}#images")
    image = page.locator("tf-image-loader").filter(has_text="clip").locator("img").first
    seen = set()

    def has_shown_every_frame():
        shot = Image.open(io.BytesIO(image.screenshot(timeout=120_000))).convert("RGB")
        seen.add(shot.getpixel((shot.width // 2, shot.height // 2)))
        return seen >= {(255, 0, 0), (0, 255, 0), (0, 0, 255)}

    eventually(has_shown_every_frame)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "int32", "uint8"])
def test_a_browser_decodes_the_exported_wav(tmp_path, page, dtype):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"x": ss.Audio(np.stack([TONE, TONE], 1).astype(dtype), 8000)})
    wav = base64.b64encode(ss.Reader(tmp_path).get("x", 0).encoded()).decode()
    page.goto("about:blank")
    script = """async (wav) => {
        const bytes = Uint8Array.from(atob(wav), (c) => c.charCodeAt(0));
        const sound = await new OfflineAudioContext(1, 1, 8000).decodeAudioData(bytes.buffer);
        return [sound.numberOfChannels, sound.length];
    }"""
    assert page.evaluate(script, wav) == [2, 4000]
