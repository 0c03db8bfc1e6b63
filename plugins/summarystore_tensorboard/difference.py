"""The route that says where two runs first differ."""

import summarystore as ss
from summarystore_tensorboard.library import Library, layer_text
from summarystore_tensorboard.web import Json, Query


def serve_difference(library: Library, query: Query) -> Json:
    """Give the first value, in execution order, in which `run` and `vs_run` differ."""
    ours, theirs = library.run(query.text("run")), library.run(query.text("vs_run"))
    found = ss.diff(
        ours.reader, theirs.reader, run_a=ours.name, run_b=theirs.name, limit=1, current=True
    )
    if not found:
        return {"first": None, "oneSided": bool(found.only_a or found.only_b)}
    first = found[0]
    stored = [run.reader.summaries(run.name, first.tag, first.step) for run in (ours, theirs)]
    return {
        "first": {
            "tag": first.tag,
            "step": str(first.step),
            "layer": layer_text(first.at) or None,
            "index": first.index,
            "detail": first.detail,
            "stored": all(stored),
        }
    }
