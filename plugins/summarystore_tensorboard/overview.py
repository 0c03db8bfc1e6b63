"""Routes that say what there is: runs, tags, steps, health, and one summary's description."""

import collections
import json
import sys
from typing import Any

import numpy as np

import summarystore as ss
from summarystore_tensorboard import gallery, history
from summarystore_tensorboard.library import Found, Library, Run, Tag
from summarystore_tensorboard.values import is_numeric
from summarystore_tensorboard.web import Query

_MAX_LOSSES = 100
_MAX_TIES = 20
_MAX_HEALTH_ROWS = 64
_MAX_COLUMNS = 1024
_ORDERING_STEPS = 8


def serve_runs(library: Library, query: Query) -> Any:
    library.refresh()
    return {
        "logdirs": [logdir.path for logdir in library.logdirs],
        "problems": library.problems,
        "runs": [_describe_run(run) for run in library.runs().values()],
    }


def serve_tags(library: Library, query: Query) -> Any:
    run = library.run(query.text("run"))
    tags = run.indexes.get(
        (run.label, "order"), lambda: _in_execution_order(run), sys.getsizeof, run.version
    )
    return [
        {
            "name": tag.name,
            "kind": tag.kinds[-1],
            "count": tag.count,
            "repeated": tag.repeated,
            "nonfinite": tag.nonfinite,
            "stamp": f"{tag.count}-{tag.size_bytes}-{tag.last_step}",
        }
        for tag in tags
    ]


def serve_steps(library: Library, query: Query) -> Any:
    """Steps as `[first, stride, count]` stretches, so that a million regular ones take a line."""
    run = library.run(query.text("run"))
    if "name" in query:
        steps = gallery.steps_of_name(run, run.tag(query.text("tag")), query.text("name"))
    else:
        steps = _steps(run, query)
    # Unsigned, because two int64 steps can be further apart than int64 holds.
    strides = np.diff(steps.astype(np.uint64))
    changes = np.flatnonzero(strides[1:] != strides[:-1]) + 1
    starts = [0, *(changes + 1).tolist()] if len(steps) else []
    return [
        [str(steps[start]), str(strides[start]) if stop - start > 1 else "1", stop - start]
        for start, stop in zip(starts, [*starts[1:], len(steps)], strict=False)
    ]


def serve_health(library: Library, query: Query) -> Any:
    run = library.run(query.text("run"))
    tags = [run.tag(name) for name in query.strings("tags", _MAX_HEALTH_ROWS)]
    steps = _steps(run, query)
    if "from" in query:
        steps = steps[steps >= query.integer("from")]
    if "to" in query:
        steps = steps[steps <= query.integer("to")]
    columns = history.Columns.over(steps, query.integer("columns", range(1, _MAX_COLUMNS + 1)))
    rows = [history.cells(run, tag, columns) for tag in tags]
    return {"first": _strings(columns.first), "last": _strings(columns.last), "rows": rows}


def serve_latest(library: Library, query: Query) -> Any:
    """Each tag's shape, dtype and statistics as of a step. Before its first, no statistics."""
    run, step = library.run(query.text("run")), query.integer("step")
    rows = []
    for tag in map(run.tag, query.strings("tags", _MAX_HEALTH_ROWS)):
        so_far = run.reader.summaries(run.name, tag.name, slice(max(step, tag.first_step) + 1))
        summary = so_far[-1]
        cell = history.cell_of(summary) if summary.step <= step else None
        rows.append({"shape": summary.shape, "dtype": _dtype_name(summary), "cell": cell})
    return rows


def serve_summary(library: Library, query: Query) -> Any:
    return _describe_summary(library.find(query))


def serve_item(library: Library, query: Query) -> Any:
    """The item with a `name`, or else a number, and the summary that holds it."""
    found, item = gallery.find_item(library, query)
    names = found.summary.names
    return {"summary": _describe_summary(found), "item": item, "name": names and names[item]}


def _steps(run: Run, query: Query) -> np.ndarray:
    if "tag" in query:
        return run.reader.steps(run.tag(query.text("tag")).name, run.name)
    if "gallery" in query:
        return gallery.steps_with_pictures(run)
    # A step of which nothing is left still needs its column, to show the damage in.
    lost = np.array([loss.step for loss in run.losses if loss.step is not None], np.int64)
    return run.indexes.get(
        (run.label, "steps"),
        lambda: np.union1d(run.reader.steps(run=run.name), lost),
        lambda steps: steps.nbytes,
        run.version,
    )


def _describe_run(run: Run) -> dict[str, Any]:
    first = _first_nonfinite(run)
    return {
        "label": run.label,
        "name": run.name,
        "logdir": run.logdir,
        "version": run.version,
        "nonfinite": [_describe_summary(found) for found in first[:_MAX_TIES]],
        "nonfiniteCount": len(first),
        "losses": [_describe_loss(loss) for loss in run.losses[:_MAX_LOSSES]],
        "lossCount": len(run.losses),
    }


def _first_nonfinite(run: Run) -> list[Found]:
    def locate(summary: ss.Summary) -> Found:
        attempts = run.reader.summaries(run.name, summary.tag, summary.step)
        # A refresh in between may have taken the summary away.
        attempt = next((n for n, other in enumerate(attempts) if other == summary), 0)
        return Found(run, summary, attempt, len(attempts))

    return run.indexes.get(
        (run.label, "first nonfinite"),
        lambda: [locate(summary) for summary in run.reader.first_nonfinite(run.name)],
        lambda found: 2000 * len(found),
        run.version,
    )


def _describe_loss(loss: ss.Loss) -> dict[str, Any]:
    return {
        "file": loss.file,
        "start": loss.start,
        "end": loss.end,
        "reason": loss.reason,
        "tag": loss.tag,
        "step": None if loss.step is None else str(loss.step),
    }


def _describe_summary(found: Found) -> dict[str, Any]:
    summary, stats = found.summary, found.summary.stats
    return {
        "id": found.id,
        "run": found.run.label,
        "tag": summary.tag,
        "step": str(summary.step),
        "attempt": found.attempt,
        "attempts": found.attempts,
        "kind": summary.kind,
        "shape": summary.shape,
        "dtype": _dtype_name(summary),
        "numeric": is_numeric(summary),
        "batch": summary.batch,
        "count": summary.count,
        "complete": summary.complete,
        "wallTime": summary.wall_time if np.isfinite(summary.wall_time) else None,
        # JSON has no NaN, and an attribute may.
        "attrs": json.loads(json.dumps(dict(summary.attrs), default=str), parse_constant=str),
        "stats": stats
        and {
            "min": None if stats.min is None else str(stats.min),
            "max": None if stats.max is None else str(stats.max),
            "mean": None if stats.mean is None else str(stats.mean),
            "nanCount": stats.nan_count,
            "infCount": stats.inf_count,
            "firstNonfinite": stats.first_nonfinite,
        },
    }


def _dtype_name(summary: ss.Summary) -> str:
    return summary.dtype.name if is_numeric(summary) else "text"


def _strings(steps: np.ndarray) -> list[str]:
    return [str(step) for step in steps.tolist()]


def _in_execution_order(run: Run) -> list[Tag]:
    """Order is defined only within a step, so this merges those of a few telling steps."""
    tags = run.tags()
    following: dict[str | None, str | None] = {None: None}  # A linked list, headed by None.
    step = next((found.summary.step for found in _first_nonfinite(run)), None)
    for _ in range(_ORDERING_STEPS):
        unplaced = collections.Counter(
            t.first_step for t in tags.values() if t.name not in following
        )
        if not unplaced:
            break
        if step is None:
            step = unplaced.most_common(1)[0][0]
        written = run.reader.summaries(run.name, steps=step, latest=True)
        names = [s.tag for s in sorted(written, key=lambda s: s.order) if s.tag in tags]
        # Tags that share no step with those placed so far go at the end.
        previous = None if any(name in following for name in names) else _last(following)
        for name in names:
            if name not in following:
                following[name], following[previous] = following[previous], name
            previous = name
        step = None
    ordered = []
    current = following[None]
    while current is not None:
        ordered.append(tags[current])
        current = following[current]
    rest = (tag for tag in tags.values() if tag.name not in following)
    return ordered + sorted(rest, key=lambda tag: (tag.first_step, tag.name))


def _last(following: dict[str | None, str | None]) -> str | None:
    return next(name for name, after in following.items() if after is None)
