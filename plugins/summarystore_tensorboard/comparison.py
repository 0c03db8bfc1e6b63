"""The routes that find the other side for a tensor's Subtract menu and a picture's Compare with.

`similar` picks a run, and `counterpart` a write or item. static/lib/comparison.js asks for both.
"""

import difflib

import numpy as np

from summarystore_tensorboard import arrays
from summarystore_tensorboard.gallery import Listing
from summarystore_tensorboard.library import Library, Located, RunSnapshot, TagState, layer_text
from summarystore_tensorboard.summaries import describe_summary
from summarystore_tensorboard.sweep import settings_of
from summarystore_tensorboard.web import Json, Query, RequestError


def serve_similar(library: Library, query: Query) -> Json:
    """Name the other run that is most like a summary's own, as the one to compare it with.

    A run that has the same tag, step and layer comes first. Then the fewest settings should differ,
    and the names should be alike.
    """
    found = library.find(query)
    own, summary = found.run, found.summary
    settings = settings_of(own).items()

    def distance(run: RunSnapshot) -> tuple[bool, bool, int, float]:
        has_tag = summary.tag in run.tags()
        has_place = has_tag and run.reader.summaries(
            run.name, summary.tag, summary.step, at=summary.at, current=True
        )
        differing = {name for name, _ in settings ^ settings_of(run).items()}
        likeness = difflib.SequenceMatcher(None, own.label, run.label).quick_ratio()
        return not has_place, not has_tag, len(differing), -likeness

    others = [run for run in library.runs().values() if run.label != own.label]
    return {"run": min(others, key=distance).label if others else None}


def serve_counterpart(library: Library, query: Query) -> Json:
    """Find the counterpart of a summary, or with `item` of that item, in `vs_run` and `vs_tag`.

    `vs_step` is "same", "previous", "first", or a number, which means the last step up to it. Where
    there is no true counterpart, this says so and never settles for another.
    """
    mine, current = library.find(query), "current" in query
    run = library.run(query.optional("vs_run") or mine.run.label)
    tag = run.tag(query.optional("vs_tag") or mine.summary.tag)
    item = query.optional_integer("item", range(mine.summary.count))
    name, title = mine.name(item), f"{tag.name!r} of run {run.label!r}"
    if name is not None and (listing := Listing.of_tag(run, tag.name, query)).has_names:
        steps = listing.steps_of(name)
        step = _other_step(steps, mine, query, f"{title} has no item named {name!r}")
        theirs, item = listing.item_named(name, tag.name, step, mine.summary.at)
    else:
        steps = run.stored_steps(tag, current=current)
        step = _other_step(steps, mine, query, f"{title} has nothing")
        layer = query.layer("vs_layer")
        theirs, item = _same_place(mine, item, run, tag, step, layer, current=current)
    if theirs.id == mine.id:
        raise RequestError(404, "That is the one on screen. Choose another step, tag or run.")
    numeric = arrays.is_numeric(mine.summary) and arrays.is_numeric(theirs.summary)
    return {
        "summary": describe_summary(theirs, query.optional_integer("only_item"), current=current),
        "item": item,
        "name": theirs.name(item),
        "dtype": arrays.difference_dtype(mine.summary, theirs.summary).name if numeric else None,
    }


def _other_step(steps: np.ndarray, mine: Located, query: Query, complaint: str) -> int:
    here, mode = mine.summary.step, query.text("vs_step")
    if mode == "same":
        chosen, where = steps[steps == here], f" at step {here}"
    elif mode == "previous":
        chosen, where = steps[steps < here], f" before step {here}"
    elif mode == "first":
        chosen, where = steps[:1], ""
    else:
        last = query.integer("vs_step")
        chosen, where = steps[: max(1, np.count_nonzero(steps <= last))], ""
    if not len(chosen):
        raise RequestError(404, f"{complaint}{where}.")
    return int(chosen[-1])


def _same_place(
    mine: Located,
    item: int | None,
    run: RunSnapshot,
    tag: TagState,
    step: int,
    layer: tuple[int, ...] | None,
    *,
    current: bool,
) -> tuple[Located, int | None]:
    """Pair the repeats of a step in order of writing, and items by their place among all those."""
    summary = mine.summary
    at = summary.at if summary.at and tag.is_layered else None
    # A job that went back over a step has its own abandoned writes there.
    is_current = current and not mine.is_abandoned()
    ours = mine.run.writes_beside(summary, at=at, current=is_current, job=summary.job)
    earlier = ours[: ours.index(summary)]
    at = layer or at  # A renamed tag may have its layer in its name on one side.
    theirs = run.reader.summaries(run.name, tag.name, step, at=at, current=current)
    jobs = [other.job for other in theirs]
    job = summary.job if summary.job in jobs or not jobs else jobs[-1]
    place = len(earlier) if item is None else sum(other.count for other in earlier) + item
    for other in (other for other in theirs if other.job == job):
        size = 1 if item is None else other.count
        if place < size:
            return run.locate(other), None if item is None else place
        place -= size
    what = "such item" if item is not None else f"write {len(earlier) + 1}"
    of_layer = f" of layer {layer_text(at)}" if at else ""
    raise RequestError(
        404, f"{tag.name!r} of run {run.label!r} has no {what}{of_layer} at step {step}."
    )
