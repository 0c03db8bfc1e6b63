"""The routes that describe one summary, and that serve the view of an installed kind.

They read only the reader's index, and no array. types.d.ts gives the shape of each answer.
"""

import functools
import importlib.metadata
import json
import logging
import math
from pathlib import Path

from werkzeug.wrappers import Response

from summarystore_tensorboard import arrays, web
from summarystore_tensorboard.library import Library, Located, layer_text
from summarystore_tensorboard.web import Json, Query, RequestError

_logger = logging.getLogger(__name__)

_MAX_NAMES = 4096


def serve_summary(library: Library, query: Query) -> Json:
    """Describe one summary, with the other writes of its step."""
    only_item = query.optional_integer("only_item")
    return describe_summary(library.find(query), only_item, current="current" in query)


def describe_summary(
    found: Located, only_item: int | None = None, *, current: bool = False
) -> dict[str, object]:
    """Return the `Summary` of types.d.ts.

    Items that have sizes of their own make no single array. For those, the shape is that of the
    item nearest to `only_item`. With `current`, its repeats and layers are the current job's.
    """
    summary, stats = found.summary, found.summary.stats
    if only_item is not None and arrays.SIZES in summary.arrays and summary.count:
        only_item = max(0, min(only_item, summary.count - 1))
    else:
        only_item = None
    is_abandoned = found.is_abandoned()
    return {
        **found.place(),
        **_describe_step(found, current=current and not is_abandoned),
        "job": summary.job,
        "abandoned": is_abandoned,
        "names": summary.names
        if summary.kind == "tensor" and summary.count <= _MAX_NAMES
        else None,
        "arrays": list(summary.arrays),
        "onlyItem": only_item,
        "shape": arrays.StoredArray(found=found, item=only_item).shape,
        "dtype": arrays.dtype_name(summary),
        "numeric": arrays.is_numeric(summary),
        "count": summary.count,
        "complete": summary.complete,
        "wallTime": summary.wall_time if math.isfinite(summary.wall_time) else None,
        # JSON has no NaN, and an attribute may.
        "attrs": json.loads(json.dumps(dict(summary.attrs), default=str), parse_constant=str),
        "stats": stats
        and {
            "min": text_or_none(stats.min),
            "max": text_or_none(stats.max),
            "mean": text_or_none(stats.mean),
            "nanCount": stats.nan_count,
            "infCount": stats.inf_count,
            "firstNonfinite": stats.first_nonfinite,
        },
    }


def _describe_step(found: Located, *, current: bool) -> dict[str, object]:
    """Return the layers that a summary's step has, and the writes that repeat its own layer."""
    run, summary = found.run, found.summary
    tag = run.tag(summary.tag)
    _, repeats = run.writes(tag, summary.step, summary.at, current=current)
    layers: set[tuple[int, ...]] = set()
    if tag.is_layered:
        writes = run.reader.summaries(
            run.name, tag.name, summary.step, kind=tag.kinds, current=current
        )
        layers = {write.at for write in writes}
    return {"layers": list(map(layer_text, sorted(layers))), "repeats": list(repeats)}


def text_or_none(number: float | None) -> str | None:
    return None if number is None else str(number)


def serve_view(library: Library, query: Query) -> Response:
    """Serve the ES module with which an installed kind draws itself."""
    kind = query.text("kind")
    path = view_of(kind)
    if path is None:
        raise RequestError(404, f"No installed package has a view for the kind {kind!r}.")
    try:
        return web.respond(path.read_bytes(), web.JAVASCRIPT)
    except OSError as error:
        raise RequestError(424, f"The view of the kind {kind!r} cannot be read: {error}") from error


@functools.cache
def view_of(kind: str) -> Path | None:
    """Find a kind's view. A log only names a kind: the code comes from an installed package."""
    try:
        for entry in _installed_kinds():
            if entry.name == kind and (view := entry.load().view) is not None:
                return Path(view)
    except (Exception, SystemExit):
        _logger.warning("The kind %r failed to load, so it shows as an array.", kind, exc_info=True)
    return None


@functools.cache
def _installed_kinds() -> list[importlib.metadata.EntryPoint]:
    return list(importlib.metadata.entry_points(group="summarystore.kinds"))
