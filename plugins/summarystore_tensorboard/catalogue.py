"""The routes that say what there is: the runs, with their damage and first NaN, and their tags.

They read only the reader's index, and no array. types.d.ts gives the shape of each answer.
"""

import collections

import summarystore as ss
from summarystore_tensorboard.library import STATISTICS, Library, RunSnapshot, TagState
from summarystore_tensorboard.summaries import describe_summary, text_or_none, view_of
from summarystore_tensorboard.web import Json, Query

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
    return {
        "label": run.label,
        "name": run.name,
        "logdir": run.logdir,
        "version": run.version,
        **describe_nonfinite(run, _first_nonfinite(run)),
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
        "step": text_or_none(loss.step),
    }


def describe_nonfinite(run: RunSnapshot, tied: list[ss.Summary]) -> dict[str, object]:
    """Describe the summaries that `Reader.first_nonfinite` gave, and count them."""
    listed = [describe_summary(run.locate(each), current=True) for each in tied[:_MAX_TIES]]
    return {"nonfinite": listed, "nonfiniteCount": len(tied)}


def _first_nonfinite(run: RunSnapshot) -> list[ss.Summary]:
    return run.remember("first nonfinite", lambda: run.reader.first_nonfinite(run.name))


def serve_tags(library: Library, query: Query) -> Json:
    """List a run's tags, in the order in which they were computed."""
    run = library.run(query.text("run"))
    return run.remember("described tags", lambda: _describe_tags(run))


def _describe_tags(run: RunSnapshot) -> Json:
    # A NaN that a restart abandoned does not mark its tag.
    nonfinite: collections.Counter[str] = collections.Counter()
    if _first_nonfinite(run):
        for info in run.reader.describe(run.name, current=bool(run.status.abandoned)):
            nonfinite[info.tag] += info.nonfinite
    return [
        {
            "name": tag.name,
            "kind": tag.kind,
            "layered": tag.is_layered,
            "watched": STATISTICS in tag.kinds,
            "curves": run.reader.curves(tag.name, run.name),
            "hasView": view_of(tag.kind) is not None,
            "count": tag.count,
            "repeated": tag.repeated,
            "nonfinite": nonfinite[tag.name],
            "stamp": f"{tag.count}-{tag.size_bytes}-{tag.last_step}-{run.status.abandoned}",
        }
        for tag in _in_execution_order(run)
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
        step = failed[0].step if failed and not turn else starts.most_common(1)[0][0]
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
