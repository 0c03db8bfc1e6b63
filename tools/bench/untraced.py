"""Headless Chromium with nothing watching it.

Playwright, which the tests use, has the browser report every request and script. On two cores
that makes TensorBoard's page load about a third slower than it does for a person.
"""

import contextlib
import itertools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any

_TIMEOUT_SECS = 120


class Page:
    """One page, driven through the DevTools protocol's pipe."""

    def __init__(self, commands: IO[bytes], answers: IO[bytes], size: tuple[int, int]) -> None:
        self._commands, self._answers, self._unread = commands, answers, b""
        self._ids = itertools.count(1)
        self._session: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Page.enable")
        screen = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)

    def call(self, method: str, **params: object) -> Any:
        number = next(self._ids)
        command = {"id": number, "method": method, "params": params, **self._session}
        self._commands.write(json.dumps(command).encode() + b"\0")
        while (answer := self._receive()).get("id") != number:
            pass
        if "error" in answer or "exceptionDetails" in answer["result"]:
            raise RuntimeError(f"{method} failed: {answer}")
        return answer["result"]

    def load(self, url: str) -> None:
        """Starts to load `url` as a new document, also if only its fragment differs."""
        self.call("Page.navigate", url="about:blank")
        self.call("Page.navigate", url=url)

    def evaluate(self, expression: str) -> Any:
        options = {"awaitPromise": True, "returnByValue": True}
        answer = self.call("Runtime.evaluate", expression=expression, **options)
        return answer["result"].get("value")

    def wait_for(self, expression: str, every_secs: float) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECS
        while not self.evaluate(f"Boolean({expression})"):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{expression} is still false after {_TIMEOUT_SECS} s.")
            time.sleep(every_secs)

    def _receive(self) -> Any:
        while b"\0" not in self._unread:
            if not (more := self._answers.read(1 << 16)):
                raise RuntimeError("Chromium has exited.")
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextlib.contextmanager
def open_page(chromium: Sequence[str], size: tuple[int, int]) -> Iterator[Page]:
    """A page in a new browser with an empty cache. `chromium` is the program and its flags."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = ["--headless", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        # Chromium takes commands on descriptor 3, answers on 4, and exits when they close.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        with subprocess.Popen(
            [*shell, *chromium, *flags], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as process:
            assert process.stdin and process.stdout
            yield Page(process.stdin, process.stdout, size)
