"""Headless Chromium, and the summarystore tab as a person sees it."""

import contextlib
import io
import shutil
import urllib.parse

import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support import missing

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_TIMEOUT_MS = 60_000
_PREFIX = "p.summarystore."

expect.set_options(timeout=_TIMEOUT_MS)


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or missing("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


class Tab:
    """A browser window with the tab in it. `frame` is where its elements are."""

    def __init__(self, browser, size=(1400, 900), dark=False):
        self.context = browser.new_context(
            viewport={"width": size[0], "height": size[1]},
            color_scheme="dark" if dark else "light",
            permissions=["clipboard-read", "clipboard-write"],
        )
        self.context.set_default_timeout(_TIMEOUT_MS)
        self.page = self.context.new_page()
        self.frame = None
        self.errors = []
        self.requests = []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("request", lambda request: self.requests.append(request.url))

    def open(self, server, *, alone=False, **state):
        """Opens a link to `state`. `alone` leaves out TensorBoard's page, which is slow to load."""
        page = "data/plugin_entry.html?name=summarystore" if alone else ""
        pairs = (f"&{_PREFIX}{k}={urllib.parse.quote(str(v), safe='')}" for k, v in state.items())
        return self.follow(f"{server.url}{page}#summarystore{''.join(pairs)}")

    def follow(self, link):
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
        self.frame.wait_for_selector("main[aria-busy=false]")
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
        self.labelled(label).fill(str(text))
        self.labelled(label).blur()
        return self.settle()

    def copy(self, what):
        self.click("button", f"Copy {what}")
        expect(self.frame.locator(".toast")).to_contain_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def download(self, what):
        with self.page.expect_download() as started:
            self.frame.get_by_role("link", name=f"Download {what}", exact=True).click()
        return started.value.suggested_filename, started.value.path().read_bytes()

    def pixels(self, selector):
        """What an element looks like on screen, as RGB."""
        png = self.frame.locator(selector).screenshot()
        return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))

    def close(self):
        self.context.close()
