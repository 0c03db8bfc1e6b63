"""The routes that say what there is: the runs, their tags, and one summary's description.

They read only the reader's index, and no array. types.d.ts gives the shape of each answer.
"""

import collections
import functools
import importlib.metadata
import json
import logging
import math
from pathlib import Path

from werkzeug.wrappers import Response

import summarystore as ss
from summarystore_tensorboard import arrays, web
from summarystore_tensorboard.library import (
    STATISTICS,
    Library,
    Located,
    RunSnapshot,
    TagState,
    layer_text,
)
from summarystore_tensorboard.web import Json, Query, RequestError

_logger = logging.getLogger(__name__)

_MAX_DAMAGE_LISTED = 100
_MAX_TIES = 20
_ORDERING_STEPS = 8


def serve_runs(library: Library, query: Query) -> Json:
    """Look for new data, and describe each run with its first NaN or Inf and its damage."""
    library.refresh()
    return {
        "logdirs": [logdir.path for logdir in library.logdirs],
        "problems": library.problems,
        "runs": [_describe_run(run) for run in library.runs().values()],
    }


def _describe_run(run: RunSnapshot) -> Json:
    first = _first_nonfinite(run)
    return {
        "label": run.label,
        "name": run.name,
        "logdir": run.logdir,
        "version": run.version,
        "nonfinite": [describe_summary(found) for found in first[:_MAX_TIES]],
        "nonfiniteCount": len(first),
        "losses": [_describe_damage(loss) for loss in run.losses[:_MAX_DAMAGE_LISTED]],
        "lossCount": len(run.losses),
        "end": run.status.end,
        "heldBack": [_describe_damage(loss) for loss in run.stalled[:_MAX_DAMAGE_LISTED]],
        "abandoned": run.status.abandoned,
    }


def _describe_damage(loss: ss.Loss) -> Json:
    return {
        "file": loss.file,
        "start": loss.start,
        "end": loss.end,
        "reason": loss.reason,
        "tag": loss.tag,
        "step": _text_or_none(loss.step),
    }


def _first_nonfinite(run: RunSnapshot) -> list[Located]:
    def locate(summary: ss.Summary) -> Located:
        writes = run.reader.summaries(run.name, summary.tag, summary.step, kind=_listed_as(summary))
        # A refresh in between may have taken the summary away.
        attempt = next((n for n, other in enumerate(writes) if other == summary), 0)
        return Located(run=run, summary=summary, attempt=attempt, attempts=len(writes))

    return run.remember(
        "first nonfinite", lambda: list(map(locate, run.reader.first_nonfinite(run.name)))
    )


def serve_growth(library: Library, query: Query) -> Json:
    """Say where magnitudes began to grow before the run's first NaN or Inf, if they did."""
    run = library.run(query.text("run"))
    # What is written after the first NaN cannot change the answer.
    stamp = tuple(found.id for found in _first_nonfinite(run))
    growth = run.remember("growth", lambda: run.reader.growth(run.name), stamp)
    if growth is None:
        return None
    return {"tag": growth.tag, "step": str(growth.step), "layer": layer_text(growth.at) or None}


def serve_tags(library: Library, query: Query) -> Json:
    """List a run's tags, in the order in which they were computed."""
    run = library.run(query.text("run"))
    return [
        {
            "name": tag.name,
            "kind": tag.kind,
            "layered": tag.is_layered,
            "watched": STATISTICS in tag.kinds,
            "curves": run.reader.curves(tag.name, run.name),
            "hasView": _view_of(tag.kind) is not None,
            "count": tag.count,
            "repeated": tag.repeated,
            "nonfinite": tag.nonfinite,
            "stamp": f"{tag.count}-{tag.size_bytes}-{tag.last_step}-{run.status.abandoned}",
        }
        for tag in run.remember("order", lambda: _in_execution_order(run))
    ]


def _in_execution_order(run: RunSnapshot) -> list[TagState]:
    """Merge the orders of a few steps, since execution order is defined only within a step.

    The step of the first NaN goes first, because that is where the order matters most. After it
    comes, each time, the step at which most of the remaining tags begin.
    """
    tags = run.tags()
    kinds = {kind for tag in tags.values() for kind in tag.kinds}
    failed = _first_nonfinite(run)
    ordered: list[str] = []
    unplaced = dict(tags)
    for turn in range(_ORDERING_STEPS):
        if not unplaced:
            break
        starts = collections.Counter(tag.first_step for tag in unplaced.values())
        step = failed[0].summary.step if failed and not turn else starts.most_common(1)[0][0]
        written = run.reader.summaries(run.name, steps=step, kind=kinds, latest=True)
        in_order = sorted(written, key=lambda summary: summary.order)
        names = dict.fromkeys(summary.tag for summary in in_order if summary.tag in tags)
        # A new tag goes after the placed one that precedes it in this step. If the step has no
        # placed tag at all, its tags go at the end.
        anchor = ordered[-1] if ordered and names.keys() <= unplaced.keys() else None
        after: dict[str | None, list[str]] = collections.defaultdict(list)
        for name in names:
            if unplaced.pop(name, None):
                after[anchor].append(name)
            else:
                anchor = name
        ordered = after[None] + [name for old in ordered for name in (old, *after[old])]
    rest = sorted(unplaced.values(), key=lambda tag: (tag.first_step, tag.name))
    return [tags[name] for name in ordered] + rest


def serve_summary(library: Library, query: Query) -> Json:
    """Describe one summary, with the other writes of its step."""
    found = library.find(query)
    return describe_summary(found, query.optional_integer("only_item")) | describe_step(found)


def describe_summary(found: Located, only_item: int | None = None) -> dict[str, object]:
    """Return the `Summary` of types.d.ts.

    Items that have sizes of their own make no single array. For those, the shape is that of the
    item nearest to `only_item`.
    """
    summary, stats = found.summary, found.summary.stats
    if only_item is not None and arrays.SIZES in summary.arrays and summary.count:
        only_item = max(0, min(only_item, summary.count - 1))
    else:
        only_item = None
    return {
        **found.place(),
        "run": found.run.label,
        "kind": summary.kind,
        "abandoned": _is_abandoned(found),
        "arrays": list(summary.arrays),
        "onlyItem": only_item,
        "shape": arrays.StoredArray(found=found, item=only_item).shape,
        "dtype": arrays.dtype_name(summary),
        "numeric": arrays.is_numeric(summary),
        "batch": summary.batch,
        "count": summary.count,
        "complete": summary.complete,
        "wallTime": summary.wall_time if math.isfinite(summary.wall_time) else None,
        # JSON has no NaN, and an attribute may.
        "attrs": json.loads(json.dumps(dict(summary.attrs), default=str), parse_constant=str),
        "stats": stats
        and {
            "min": _text_or_none(stats.min),
            "max": _text_or_none(stats.max),
            "mean": _text_or_none(stats.mean),
            "nanCount": stats.nan_count,
            "infCount": stats.inf_count,
            "firstNonfinite": stats.first_nonfinite,
        },
    }


def describe_step(found: Located) -> dict[str, object]:
    """Return the layers that a summary's step has, and the writes that repeat its own layer."""
    run, summary = found.run, found.summary
    tag = run.tag(summary.tag)
    if not tag.is_layered:
        return {}
    _, repeats = run.writes(tag, summary.step, summary.at)
    writes = run.reader.summaries(run.name, tag.name, summary.step, kind=tag.kinds)
    layers = sorted({write.at for write in writes})
    return {"layers": list(map(layer_text, layers)), "repeats": repeats}


def _is_abandoned(found: Located) -> bool:
    run, s = found.run, found.summary
    return bool(run.status.abandoned) and s not in run.reader.summaries(
        run.name, s.tag, s.step, kind=_listed_as(s), at=s.at or None, current=True
    )


def _listed_as(summary: ss.Summary) -> str | None:
    """Return the `kind` to pass to `Reader.summaries`, which omits statistics unless asked."""
    return STATISTICS if summary.kind == STATISTICS else None


def _text_or_none(number: float | None) -> str | None:
    return None if number is None else str(number)


def serve_view(library: Library, query: Query) -> Response:
    """Serve the ES module with which an installed kind draws itself."""
    kind = query.text("kind")
    path = _view_of(kind)
    if path is None:
        raise RequestError(404, f"No installed package has a view for the kind {kind!r}.")
    try:
        return web.respond(path.read_bytes(), web.JAVASCRIPT)
    except OSError as error:
        raise RequestError(424, f"The view of the kind {kind!r} cannot be read: {error}") from error


@functools.cache
def _view_of(kind: str) -> Path | None:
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
