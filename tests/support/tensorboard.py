"""A real TensorBoard process on loopback, and the tab's routes without one."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

API = "data/plugin/summarystore/api/"

# TensorBoard's own entry point, less the plugins that it finds through entry points.
_STOCK_MAIN = (
    "from tensorboard import default, main; default.get_dynamic_plugins = list; main.run_main()"
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclasses.dataclass(frozen=True)
class TensorBoard:
    url: str
    """Ends in a slash, after any path prefix."""
    pid: int
    log: Path

    def get(self, route, headers=None, **query):
        """The response to `route`, whatever its status. It has `status`, `headers` and `read`."""
        url = f"{self.url}{route}?{urllib.parse.urlencode(query, doseq=True)}"
        try:
            return _DIRECT.open(urllib.request.Request(url, headers=headers or {}), timeout=120)
        except urllib.error.HTTPError as error:
            return error

    def read(self, route, **query):
        """The body of `route`, which must answer 200."""
        with self.get(route, **query) as response:
            body = response.read()
            assert response.status == 200, f"{route} answered {response.status}: {body[:500]}"
            return body

    def json(self, route, **query):
        return json.loads(self.read(route, **query))

    def wait_for(self, route, ready=bool, timeout_secs=120, **query):
        """Polls `route` until `ready(its JSON)`, as TensorBoard loads in the background."""
        deadline = time.monotonic() + timeout_secs
        while True:
            with self.get(route, **query) as response:
                body = response.read()
                if response.status == 200 and ready(answer := json.loads(body)):
                    return answer
            assert time.monotonic() < deadline, (
                f"{route} still answers {body[:500]}\n{self.log.read_text()}"
            )
            time.sleep(0.05)


class TabRoutes:
    """The tab's routes in this process, loaded the way TensorBoard loads them."""

    def __init__(self, logdir):
        from tensorboard.plugins.base_plugin import TBContext
        from werkzeug.test import Client

        from summarystore_tensorboard import Loader

        plugin = Loader().load(TBContext(logdir=str(logdir)))
        self._client = Client(plugin.get_plugin_apps()["/api/*"])

    def get(self, route, headers=None, **query):
        """The werkzeug response to `route`, whatever its status. A list travels as JSON."""
        query = {k: json.dumps(v) if isinstance(v, list) else v for k, v in query.items()}
        return self._client.get(f"/api/{route}", query_string=query, headers=headers)

    def read(self, route, **query):
        """The body of `route`, which must answer 200."""
        response = self.get(route, **query)
        assert response.status_code == 200, f"{route} answered {response.status}: {response.text}"
        return response.data

    def json(self, route, **query):
        return json.loads(self.read(route, **query))


@contextlib.contextmanager
def tensorboard(logdir, *flags, plugin=True, env=None):
    """Runs TensorBoard until the block ends.

    Args:
        logdir: A path or URL, or None if `flags` has `--logdir_spec`.
        flags: More flags, such as "--load_fast=false".
        plugin: False runs it as if this package were not installed.
        env: Variables to add to the environment.
    """
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "tensorboard.log")
        command = [
            sys.executable,
            *(("-m", "tensorboard.main") if plugin else ("-c", _STOCK_MAIN)),
            *(() if logdir is None else (f"--logdir={logdir}",)),
            *("--host=127.0.0.1", "--port=0", "--reload_interval=1"),
            *flags,
        ]
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                env={**os.environ, "TMPDIR": scratch, **(env or {})},
                # A group of its own, so that the Rust data server ends with it.
                process_group=0,
            )
        try:
            yield TensorBoard(_announced_url(process, log), process.pid, log)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _announced_url(process, log):
    deadline = time.monotonic() + 180
    while not (found := re.search(r"TensorBoard \S+ at (http://\S+/) ", log.read_text())):
        assert process.poll() is None and time.monotonic() < deadline, (
            f"TensorBoard did not start:\n{log.read_text()}"
        )
        time.sleep(0.02)
    return found[1]
