"""The table of data routes, and the status that each kind of failure becomes.

A route is a function of the `Library` and a `Query`. To add one, write it in the module for its
subject, list it here and in docs/reference/routes.md, and give its answer a type in types.d.ts.
"""

import logging
from collections.abc import Callable

from werkzeug.exceptions import HTTPException
from werkzeug.wrappers import Request, Response

import summarystore as ss
from summarystore_tensorboard import (
    arrays,
    catalogue,
    comparison,
    curves,
    difference,
    findings,
    gallery,
    health,
    heatmap,
    media,
    steps,
    summaries,
    sweep,
    web,
)
from summarystore_tensorboard.library import Library
from summarystore_tensorboard.web import Json, Query, RequestError

_logger = logging.getLogger(__name__)

_ROUTES: dict[str, Callable[[Library, Query], Response | Json]] = {
    "runs": catalogue.serve_runs,
    "tags": catalogue.serve_tags,
    "findings": findings.serve_findings,
    "verdicts": findings.serve_verdicts,
    "growth": findings.serve_growth,
    "health": health.serve_health,
    "latest": health.serve_latest,
    "layers": health.serve_layers,
    "jump": difference.serve_jump,
    "errors": difference.serve_errors,
    "difference": difference.serve_difference,
    "summary": summaries.serve_summary,
    "view": summaries.serve_view,
    "steps": steps.serve_steps,
    "curves": curves.serve_curves,
    "sweep": sweep.serve_sweep,
    "hparams": sweep.serve_hparams,
    "settings": sweep.serve_settings,
    "values": arrays.serve_values,
    "peak": arrays.serve_peak,
    "find": arrays.serve_find,
    "npy": arrays.serve_npy,
    "floats": arrays.serve_floats,
    "slice": heatmap.serve_slice,
    "window": heatmap.serve_window,
    "content": media.serve_content,
    "preview": media.serve_preview,
    "waveform": media.serve_waveform,
    "picture": media.serve_picture,
    "thumbnail": media.serve_thumbnail,
    "drawing": media.serve_drawing,
    "overlays": media.serve_overlays,
    "mask": media.serve_mask,
    "items": gallery.serve_items,
    "offset": gallery.serve_offset,
    "fields": gallery.serve_fields,
    "item": gallery.serve_item,
    "similar": comparison.serve_similar,
    "counterpart": comparison.serve_counterpart,
}


def answer(library: Library, name: str, request: Request) -> Response:
    """Run the route `name`. A failure becomes a response in plain text that says why."""
    try:
        if name not in _ROUTES:
            raise RequestError(404, f"There is no route {name!r}; there are {', '.join(_ROUTES)}.")
        result = _ROUTES[name](library, Query(request.args))
        if not isinstance(result, Response):
            # A gallery's page is mostly pictures, which are compressed already.
            may_gzip = name != "items" and "gzip" in request.accept_encodings
            return web.respond_json(result, may_gzip=may_gzip)
        # A browser can seek in audio and video only if it may ask for ranges.
        return result.make_conditional(
            request, accept_ranges=True, complete_length=result.content_length
        )
    except RequestError as error:
        return web.respond_error(error.status, str(error))
    except HTTPException as error:
        return web.respond_error(error.code or 400, error.description or error.name)
    except ss.CorruptDataError as error:
        return web.respond_error(422, str(error))
    except ss.SummaryStoreError as error:
        return web.respond_error(424, str(error))
    except Exception as error:
        _logger.exception("The summarystore route %r failed.", name)
        return web.respond_error(500, f"summarystore failed ({error!r}); see TensorBoard's log.")
