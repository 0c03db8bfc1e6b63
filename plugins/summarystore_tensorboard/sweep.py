"""The routes that set runs side by side, by their settings and their results."""

import collections
import json
from collections.abc import Mapping

import numpy as np

import summarystore as ss
from summarystore_tensorboard.arrays import spell
from summarystore_tensorboard.library import Library, RunSnapshot
from summarystore_tensorboard.web import Json, Query, RequestError

_MAX_RUNS = 100_000
_MAX_METRICS = 32
_DEFAULT_METRICS = 4


def serve_sweep(library: Library, query: Query) -> Json:
    """Give the settings of `runs`, and the last, least and greatest value of some curves.

    Without `metrics`, the curves are those that most of the runs have, and losses before others.
    The values are the current job's, unless `abandoned` is given.
    """
    labels = set(query.strings("runs", _MAX_RUNS)) if "runs" in query else library.runs()
    runs = [run for run in library.runs().values() if run.label in labels]
    current = "abandoned" not in query
    curves = {run.label: run.reader.curves(run=run.name) for run in runs}
    counts = collections.Counter(name for names in curves.values() for name in names)
    if "metrics" in query:
        metrics = query.strings("metrics", _MAX_METRICS)
    else:
        ranked = sorted(counts, key=lambda name: (-counts[name], "loss" not in name.lower(), name))
        metrics = ranked[:_DEFAULT_METRICS]
    return {
        "curves": sorted(counts),
        "metrics": metrics,
        "runs": [
            {
                "label": run.label,
                "settings": settings_of(run),
                "results": [
                    _result(run, name, current=current) if name in curves[run.label] else None
                    for name in metrics
                ],
            }
            for run in runs
        ],
    }


def settings_of(run: RunSnapshot) -> dict[str, str]:
    """Return a run's hyperparameters as JSON text, with nested names joined by dots."""

    def read() -> dict[str, str]:
        try:
            return _flattened(run.reader.hparams(run.name))
        except ss.CorruptDataError:
            return {}  # The failed read has added this to the run's `losses`.

    return run.remember("settings", read)


def _result(run: RunSnapshot, name: str, *, current: bool) -> Json:
    def read() -> Json:
        points = run.reader.scalars(name, run.name, current=current)
        values = points["value"]
        if not len(values):
            return None
        known = values[~np.isnan(values.astype(np.float64))]
        ends = (known.min(), known.max()) if len(known) else values[[-1, -1]]
        last, least, greatest = spell(np.array([values[-1], *ends], values.dtype))
        return {"step": str(points["step"][-1]), "last": last, "min": least, "max": greatest}

    return run.remember(("result", name, current), read)


def serve_hparams(library: Library, query: Query) -> Json:
    """Give the settings under a tag. Without `step` they are the run's latest, or null."""
    if "step" not in query:
        return _latest_hparams(library.run(query.text("run")), query.text("tag"))
    summary = library.find(query).summary
    if summary.kind != "hparams":
        raise RequestError(400, f"{summary.tag!r} is of kind {summary.kind}, not hparams.")
    return _flattened(json.loads(summary.read()))


def serve_settings(library: Library, query: Query) -> Json:
    """Give the latest settings under a tag, for every run."""
    return [[run.label, _latest_hparams(run, query.text("tag"))] for run in library.runs().values()]


def _latest_hparams(run: RunSnapshot, tag: str) -> Json:
    summaries = (
        run.reader.summaries(run.name, tag, kind="hparams", current=True)
        if tag in run.tags()
        else ()
    )
    return _flattened(json.loads(summaries[-1].read())) if summaries else None


def _flattened(settings: Mapping[str, object], prefix: str = "") -> dict[str, str]:
    flat = {}
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            flat.update(_flattened(value, f"{prefix}{name}."))
        else:
            # As JSON text, because JavaScript would round a large integer, such as a seed.
            flat[prefix + name] = json.dumps(value, ensure_ascii=False)
    return flat
