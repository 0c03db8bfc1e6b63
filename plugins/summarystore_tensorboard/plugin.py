"""What TensorBoard sees of the tab: its name, its static files and the door to its data."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request, Response

from summarystore_tensorboard import web

if TYPE_CHECKING:
    from summarystore_tensorboard.library import Library

_STATIC = Path(__file__).parent / "static"
_STATIC_TYPES = {".js": "text/javascript; charset=utf-8", ".css": "text/css; charset=utf-8"}


class Plugin(base_plugin.TBPlugin):
    plugin_name = "summarystore"

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._logdir = context.logdir or ""
        self._logdir_spec = getattr(context.flags, "logdir_spec", None) or ""
        self._library: Library | None = None
        self._lock = threading.Lock()

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        # The tab watches for new data by itself, so TensorBoard's reload button has no part.
        return base_plugin.FrontendMetadata(es_module_path="/static/index.js", disable_reload=True)

    def data_plugin_names(self) -> tuple[str, ...]:
        """TensorBoard lights the tab when its own loader meets data of one of these."""
        return (self.plugin_name, "scalars", "images", "audio", "text", "histograms", "tensor")

    def is_active(self) -> bool:
        return self._library is not None and self._library.has_data()

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        apps = {
            f"/static/{path.relative_to(_STATIC).as_posix()}": functools.partial(_serve_file, path)
            for path in _STATIC.rglob("*")
            if path.suffix in _STATIC_TYPES
        }
        routes: dict[str, Callable[[Request], Response]] = {**apps, "/api/*": self._serve_data}
        return {route: Request.application(app) for route, app in routes.items()}

    def _serve_data(self, request: Request) -> Response:
        from summarystore_tensorboard import library, routes

        if request.method not in ("GET", "HEAD"):
            return web.respond_error(405, "The tab only reads: use GET.")
        with self._lock:
            if self._library is None:
                logdirs = library.parse_logdirs(self._logdir, self._logdir_spec)
                self._library = library.Library(logdirs)
        return routes.answer(self._library, request.path.rpartition("/")[2], request)


def _serve_file(path: Path, request: Request) -> Response:
    response = web.respond(path.read_bytes(), _STATIC_TYPES[path.suffix])
    response.add_etag()
    return response.make_conditional(request)
