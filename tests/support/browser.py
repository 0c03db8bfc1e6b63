"""Headless Chromium and Firefox, and the summarystore tab as a person sees it."""

import contextlib
import io
import itertools
import json
import shlex
import shutil
import tempfile
import urllib.parse
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import summarystore as ss
from support import command, missing
from support.tensorboard import API

_DISABLED_FEATURES = [
    # Each window would load the popups of its address bar, which is a third of a short test's time.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup"),
    # Chromium heeds only the last such list, so this repeats Playwright's.
    *("AimEnabled", "AutoDeElevate", "AvoidCorsURLLoaderRestartOnRedirect"),
    *("AvoidUnnecessaryBeforeUnloadCheckSync", "BlockOriginHeaderModificationOnRedirect"),
    *("DestroyProfileOnBrowserClose", "DialMediaRouteProvider", "GlobalMediaControls"),
    *("HttpsUpgrades", "LensOverlay", "MediaRouter", "NetworkTimeServiceQuerying"),
    *("OptimizationHints", "PaintHolding", "ThirdPartyStoragePartitioning", "Translate"),
]
_FLAGS = [
    f"--disable-features={','.join(_DISABLED_FEATURES)}",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Without name resolution it reaches only the loopback address that it is given.
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.events.testing.asyncClipboard": True,
}
_TIMEOUT_MS = 45_000
_PREFIX = "p.summarystore."

# Notes what each canvas has written on it since it was last cleared.
_RECORD_CANVAS_TEXT = """{
  const context = CanvasRenderingContext2D.prototype;
  const { clearRect, fillText } = context;
  context.clearRect = function (...args) {
    this.canvas.written = [];
    clearRect.apply(this, args);
  };
  context.fillText = function (...args) {
    this.canvas.written?.push(args);
    fillText.apply(this, args);
  };
}"""

_CHOOSE_DARK_THEME = """if (location.protocol === "http:")
  localStorage.setItem("_tb_global_settings", '{"theme": "dark"}');"""

POINT_CLOUD = Path(__file__).resolve().parents[2] / "plugins" / "point-cloud"
RUNS = API + "runs"
SCREEN = (1400, 900)
SETTLED = "main[aria-busy=false]:not(:has([aria-busy=true]))"
NAN, INF, MINUS_INF = (255, 31, 206), (255, 230, 0), (0, 229, 192)

expect.set_options(timeout=_TIMEOUT_MS)


def where(pixels, colour):
    """The row and column of each pixel of that colour."""
    return np.argwhere((pixels == colour).all(axis=-1))


def chromium_command():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or missing("chromium")
    return [path, *_FLAGS]


@contextlib.contextmanager
def chromium():
    path, *flags = chromium_command()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextlib.contextmanager
def firefox():
    """The system's own Firefox, driven through WebDriver BiDi."""
    path = shutil.which("firefox-esr") or shutil.which("firefox") or missing("firefox")
    with sync_playwright() as playwright:
        yield playwright.firefox.launch(
            channel="moz-firefox", executable_path=path, firefox_user_prefs=_FIREFOX_PREFERENCES
        )


def link_to(server, *, alone=False, **state):
    """A link to `state`. `alone` leaves out TensorBoard's page, which is slow to load."""
    page = "data/plugin_entry.html?name=summarystore" if alone else ""
    return f"{server.url}{page}{_fragment(state)}"


class Tab:
    """A browser window with the tab in it. `frame` is where its elements are."""

    def __init__(self, browser, size=SCREEN, dark=False):
        self._is_firefox = browser.browser_type.name == "firefox"
        self.context = browser.new_context(
            viewport={"width": size[0], "height": size[1]},
            permissions=[] if self._is_firefox else ["clipboard-read", "clipboard-write"],
        )
        if dark:  # TensorBoard's own setting.
            self.context.add_init_script(_CHOOSE_DARK_THEME)
        self.context.set_default_timeout(_TIMEOUT_MS)
        self.context.add_init_script(_RECORD_CANVAS_TEXT)
        self.page = self.context.new_page()
        self.frame = None
        self.errors = []
        self.requests = []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))
        self.page.on("request", lambda request: self.requests.append(request.url))

    def open(self, server, **state):
        return self.follow(link_to(server, **state))

    def change(self, **state):
        """Edits the address to `state`, which loads no new page."""
        script = (
            "hash => new Promise(done => { onhashchange = () => done(); location.hash = hash })"
        )
        self.page.evaluate(script, _fragment(state))
        return self.settle()

    def follow(self, link):
        if self.frame:  # A link that differs only in its fragment would load nothing.
            self.page.goto("about:blank")
        self.page.goto(link, wait_until="commit")
        if "plugin_entry" in link:
            self.frame = self.page.main_frame
        else:
            iframe = self.page.wait_for_selector("iframe[src*=summarystore]")
            self.frame = iframe.content_frame()
        return self.settle()

    def settle(self):
        """Waits until the last change is on screen."""
        self.frame.wait_for_selector(SETTLED)
        return self

    def click(self, role, name):
        self.frame.get_by_role(role, name=name, exact=True).click()
        return self.settle()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.settle()
        return self

    def labelled(self, label):
        return self.frame.get_by_label(label, exact=True)

    def choose(self, label, option):
        self.labelled(label).select_option(label=option)
        return self.settle()

    def fill(self, label, text):
        field = self.labelled(label)
        if self._is_firefox:  # It reports no change of a field that was not typed in.
            field.select_text()
            field.press("Backspace")
            field.press_sequentially(str(text))
        else:
            field.fill(str(text))
        field.blur()
        return self.settle()

    def copy(self, what):
        self.click("button", f"Copy {what}")
        expect(self.frame.locator(".toast")).to_contain_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def evaluate_python(self):
        """What the copied Python line gives."""
        import pandas as pd

        return eval(self.copy("Python"), {"ss": ss, "np": np, "pd": pd})

    def run_command(self, folder, status=0):
        """Runs the copied command in `folder`, checks its status, and gives what it prints."""
        printed = ""
        for is_joint, words in itertools.groupby(shlex.split(self.copy("command")), "&&".__eq__):
            if not is_joint:
                program, *arguments = words
                with contextlib.chdir(folder):
                    result = command.run(*arguments)
                assert (program, result.status) == ("summarystore", status), result.err
                printed += result.out
        return printed

    def extracted(self, parent):
        """Runs the copied command in a new folder, and gives the manifest, with full paths."""
        folder = Path(tempfile.mkdtemp(dir=parent))
        self.run_command(folder)
        return [
            line | {"path": manifest.parent / line["path"]}
            for manifest in sorted(folder.glob("*/manifest.jsonl"))
            for line in map(json.loads, manifest.read_text(encoding="utf-8").splitlines())
        ]

    def downloaded_array(self, what):
        return np.load(io.BytesIO(self.download(what)[1]))

    def rows(self):
        """The texts of a table's cells, row by row."""
        script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
        return self.frame.locator("tbody tr").evaluate_all(script)

    def statistics(self):
        """The figures beside a tensor, by name."""
        words = self.labelled("Statistics").inner_text().split()
        return dict(zip(words[::2], words[1::2], strict=True))

    def download(self, what):
        with self.page.expect_download() as started:
            self.frame.get_by_role("link", name=f"Download {what}", exact=True).click()
        return started.value.suggested_filename, started.value.path().read_bytes()

    def pixels(self, selector):
        """What an element looks like on screen, as RGB."""
        png = self.frame.locator(selector).screenshot()
        return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))

    def canvas_text(self, selector):
        return [text for text, _, _ in self._written(selector)]

    def canvas_places(self, selector):
        """Where each text of `canvas_text` is, as x and y."""
        return [(round(x), round(y)) for _, x, y in self._written(selector)]

    def close(self):
        self.context.close()

    def _written(self, selector):
        return self.frame.locator(selector).evaluate("canvas => canvas.written")


class Runs:
    """The log directory of a running TensorBoard."""

    def __init__(self, server, path, tab):
        self.server, self.path, self._tab = server, path, tab

    def writer(self, run="run"):
        return ss.Writer(self.path / run)

    def write(self, steps, run="run"):
        """Writes one job. `steps` is a mapping, or pairs, of a step and its values."""
        with self.writer(run) as writer:
            for step, values in steps.items() if isinstance(steps, dict) else steps:
                writer.write(step, values)

    def open(self, run="run", **state):
        """Opens the tab once the server has seen what was written."""
        # The server looks for new data at most twice a second, so its first answer may be stale.
        reader = ss.Reader(self.path, live=True)
        written = {name: sum(i.count for i in reader.describe(name)) for name in reader.runs()}

        def count(label):
            return sum(tag["count"] for tag in self.server.json(API + "tags", run=label))

        self.server.wait_for(
            RUNS, lambda log: {run["label"]: count(run["label"]) for run in log["runs"]} == written
        )
        return self._tab.open(self.server, alone=True, **({"run": run} if run else {}), **state)


def _fragment(state):
    pairs = (f"&{_PREFIX}{k}={urllib.parse.quote(str(v), safe='')}" for k, v in state.items())
    return f"#summarystore{''.join(pairs)}"
