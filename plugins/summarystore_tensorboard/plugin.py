"""What TensorBoard sees of the tab: its name, its static files and the entry to its routes.

TensorBoard loads this at every start, whether or not anyone opens the tab. So summarystore, which
brings numpy and more, is imported only once there is a log to read.
"""

import functools
import itertools
import json
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING
from wsgiref.types import WSGIApplication

from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request, Response

from summarystore_tensorboard import web

if TYPE_CHECKING:
    from summarystore_tensorboard.library import Library

_STATIC = Path(__file__).parent / "static"
_OUR_FILE_NAME = re.compile(r"events\.out\.tfevents\.\d+\.\d+\.[0-9a-f]+\.\d{8}")
_MAX_FOLDERS_GLANCED_AT = 200
# As many as static/views/health.js asks for at once.
_FIRST_ROWS = 32
_STATIC_TYPES = {".js": web.JAVASCRIPT, ".css": "text/css; charset=utf-8"}
# In the order of the cascade. They travel as one, as each request delays the first screen.
_STYLES = "theme controls shell views health findings difference tensor gallery contents results"


class Plugin(base_plugin.TBPlugin):
    """Serves the page under /static/ and hands every request under /api/ to `routes`."""

    plugin_name = "summarystore"

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._logdir = context.logdir or ""
        self._logdir_spec = getattr(context.flags, "logdir_spec", None) or ""
        self._library: Library | None = None
        self._lock = threading.Lock()
        if os.path.isdir(self._logdir):
            threading.Thread(target=self._open_early, name="summarystore-tab", daemon=True).start()

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        # The tab watches for new data by itself, so TensorBoard's reload button has no part.
        return base_plugin.FrontendMetadata(es_module_path="/static/index.js", disable_reload=True)

    def data_plugin_names(self) -> tuple[str, ...]:
        """TensorBoard shows the tab as active once its own loader meets data of one of these."""
        return (self.plugin_name, "scalars", "images", "audio", "text", "histograms", "tensor")

    def is_active(self) -> bool:
        return self._library is not None and self._library.has_data()

    def get_plugin_apps(self) -> dict[str, WSGIApplication]:
        apps: dict[str, Callable[[Request], Response]] = {
            f"/static/{path.relative_to(_STATIC).as_posix()}": functools.partial(_serve_file, path)
            for path in _STATIC.rglob("*")
            if path.suffix in _STATIC_TYPES
        }
        apps |= {"/static/styles.css": _serve_styles, "/api/*": self._serve_data}
        return {route: Request.application(app) for route, app in apps.items()}

    def _serve_data(self, request: Request) -> Response:
        from summarystore_tensorboard import routes

        if request.method not in ("GET", "HEAD"):
            return web.respond_error(405, "The tab only reads: use GET.")
        return routes.answer(self._open(), request.path.rpartition("/")[2], request)

    def _open(self) -> "Library":
        from summarystore_tensorboard.library import Library

        with self._lock:
            if self._library is None:
                self._library = Library(self._logdir, self._logdir_spec)
            return self._library

    def _open_early(self) -> None:
        """Fill the caches for the first screen while the browser loads TensorBoard's own page.

        This is done only for our own logs, which have indexes. Another writer's log has to be read
        in full, and that waits until someone opens the tab.
        """
        folders = itertools.islice(os.walk(self._logdir), _MAX_FOLDERS_GLANCED_AT)
        names = [name for _, _, names in folders for name in names if "tfevents" in name]
        if not names or not all(map(_OUR_FILE_NAME.fullmatch, names)):
            return

        def ask(route: str, **query: object) -> Response:
            return self._serve_data(Request.from_values(f"/api/{route}", query_string=query))

        ask("runs")
        for run in itertools.islice(self._open().runs(), 1):
            ask("steps", run=run)
            tags = [tag["name"] for tag in ask("tags", run=run).json or ()][:_FIRST_ROWS]
            ask("latest", run=run, tags=json.dumps(tags), step=2**63 - 1, current="")


def _serve_file(path: Path, request: Request) -> Response:
    # No ETag: TensorBoard logs a warning for every 304, as it has no Content-Type.
    return web.respond(path.read_bytes(), _STATIC_TYPES[path.suffix])


def _serve_styles(request: Request) -> Response:
    sheets = (_STATIC / "styles" / f"{name}.css" for name in _STYLES.split())
    return web.respond(b"".join(map(Path.read_bytes, sheets)), _STATIC_TYPES[".css"])
