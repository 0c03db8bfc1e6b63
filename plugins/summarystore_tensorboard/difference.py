"""The routes that set two runs side by side, each a call or a few of `ss.diff`.

`jump` searches the runs for the place to start at, `errors` lists the writes of one step, and
`difference` finds the next or the previous step that differs. All take the parameters of a `_Pair`.
"""

import collections
import dataclasses
import functools
import glob
import math

import numpy as np

import summarystore as ss
from summarystore_tensorboard import sweep
from summarystore_tensorboard.library import Library, RunSnapshot, layer_text
from summarystore_tensorboard.web import Json, Query, RequestError

# Two runs can differ at every write, and each difference is a read. So the search for a jump ends.
_MAX_DIFFERENCES = 5000
_MAX_NAMES = 10_000
_MAX_UNPAIRED_LISTED = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pair:
    """Two runs, and `ss.diff` of them with the request's filters, renames and tolerances."""

    a: RunSnapshot
    b: RunSnapshot
    tags: list[str] | None
    diff: functools.partial[ss.Differences]

    @classmethod
    def requested(cls, library: Library, query: Query) -> "_Pair":
        def exact(name: str) -> list[str] | None:
            return [*map(glob.escape, query.strings(name, _MAX_NAMES))] if name in query else None

        def tolerance(name: str) -> float:
            (value,) = query.numbers(name, 1) if name in query else (0.0,)
            if not 0 <= value < math.inf:
                raise RequestError(400, f"{name} must be 0 or more, and not {value}.")
            return value

        rules = query.optional_strings("rename", _MAX_NAMES) or []
        if len(rules) % 2:
            raise RequestError(400, "rename must list an old and a new name for each rule.")
        a, b = library.run(query.text("run")), library.run(query.text("vs_run"))
        tags = exact("tags")
        diff = functools.partial(
            ss.diff,
            a.reader,
            b.reader,
            run_a=a.name,
            run_b=b.name,
            tags=tags,
            exclude=exact("exclude"),
            rename=dict(zip(rules[::2], rules[1::2], strict=True)),
            rtol=tolerance("rtol"),
            atol=tolerance("atol"),
        )
        return cls(a=a, b=b, tags=tags, diff=diff)

    def shared_steps(self) -> np.ndarray:
        """Return the steps that both runs have. The tags are B's, so only B is filtered by them."""
        of_a = self.a.reader.steps(run=self.a.name, current=True)
        return np.intersect1d(of_a, self.b.reader.steps(self.tags, self.b.name, current=True))

    def first_among(self, steps: np.ndarray) -> ss.Difference | None:
        """Return the first difference in a stretch of `shared_steps`."""
        if not len(steps):
            return None
        try:
            found = self.diff(steps=range(steps.item(0), steps.item(-1) + 1), limit=1, common=True)
        except ss.SummaryStoreError as error:
            # These steps may have no write in common, though others do.
            if str(error).startswith("Nothing was compared"):
                return None
            raise
        return found[0] if found else None

    def last_among(self, steps: np.ndarray) -> ss.Difference | None:
        """Return the first difference of the last step that has one.

        `ss.diff` only goes forwards, so this bisects. An equal step is still read at most once.
        """
        last = None
        while len(steps):
            middle = len(steps) // 2
            found = self.first_among(steps[middle:])
            if found:
                last, steps = found, steps[steps > found.step]
            else:
                steps = steps[:middle]
        return last


def serve_jump(library: Library, query: Query) -> Json:
    """Give the jump in the error, the first difference, and the settings that differ."""
    pair = _Pair.requested(library, query)
    # The first difference is often the jump, and then nothing after it needs to be read.
    found = pair.diff(limit=1, common=True)
    if found and not found.jump:
        found = pair.diff(limit=_MAX_DIFFERENCES, common=True)
    ours, theirs = sweep.settings_of(pair.a), sweep.settings_of(pair.b)
    return {
        "jump": found.jump and _describe(found.jump),
        "first": _describe(found[0]) if found else None,
        "step": str(found.errors[0].step if found.errors else pair.shared_steps()[0]),
        "stoppedAt": str(found[-1].step) if len(found) == _MAX_DIFFERENCES else None,
        "compared": found.compared,
        "lossCount": len(found.losses),
        "settings": [
            {"name": name, "a": ours.get(name), "b": theirs.get(name)}
            for name in sorted({*ours, *theirs})
            if ours.get(name) != theirs.get(name)
        ],
    }


def serve_errors(library: Library, query: Query) -> Json:
    """List each write that both runs have at `step`, or at the last shared step before it."""
    pair = _Pair.requested(library, query)
    steps, step = pair.shared_steps(), query.integer("step")
    if len(steps):
        step = steps.item(max(0, int(steps.searchsorted(step, "right")) - 1))
    found = pair.diff(steps=step)
    # The differences are among the errors, and in the same order.
    left = collections.deque(found)
    earlier: collections.Counter[tuple[object, ...]] = collections.Counter()
    writes = []
    for write in found.errors:
        described = _describe(left.popleft() if left and _is_of(left[0], write) else write)
        # Which write of its place this is in A and in B, and which of its tag in B.
        places = [("A", write.tag_a, write.at_a), ("B", write.tag, write.at), (write.tag,)]
        writes.append(described | {"repeats": [earlier[place] for place in places]})
        earlier.update(places)
    return {
        "step": str(step),
        "writes": writes,
        "byStatistics": found.by_statistics,
        "lossCount": len(found.losses),
        "onlyA": _some_tags({write.tag for write in found.only_a}),
        "onlyB": _some_tags({write.tag for write in found.only_b}),
    }


def serve_difference(library: Library, query: Query) -> Json:
    """Give the first difference: of all, `after` a step, or in the last step `before` one."""
    pair = _Pair.requested(library, query)
    if "after" in query:
        steps = pair.shared_steps()
        first = pair.first_among(steps[steps > query.integer("after")])
    elif "before" in query:
        steps = pair.shared_steps()
        first = pair.last_among(steps[steps < query.integer("before")])
    elif found := pair.diff(limit=1):
        first = found[0]
    else:
        return {"first": None, "oneSided": bool(found.only_a or found.only_b)}
    if first is None:
        return {"first": None}
    sides = (pair.a, first.tag_a), (pair.b, first.tag)
    stored = all(run.reader.summaries(run.name, tag, first.step) for run, tag in sides)
    return {"first": _describe(first) | {"stored": stored}}


def _is_of(difference: ss.Difference, write: ss.ComparedWrite) -> bool:
    return all(
        getattr(difference, field.name) == getattr(write, field.name)
        for field in dataclasses.fields(ss.ComparedWrite)
    )


def _describe(write: ss.ComparedWrite) -> dict[str, object]:
    """Return the `ComparedWrite` of types.d.ts."""
    described = {
        "tag": write.tag,
        "step": str(write.step),
        "layer": layer_text(write.at) or None,
        "tagA": write.tag_a,
        "layerA": layer_text(write.at_a) or None,
        "relative": _as_text(write.relative),
    }
    if not isinstance(write, ss.Difference):
        return {**described, "count": 0}
    return {
        **described,
        "count": write.count,
        "maxAbs": _as_text(write.max_abs),
        "index": write.index,
        "detail": write.detail,
    }


def _as_text(number: float | None) -> str | None:
    """Spell a number as the other routes do, because JSON has no infinity."""
    return None if number is None else "Inf" if math.isinf(number) else repr(float(number))


def _some_tags(tags: set[str]) -> Json:
    return {"tags": sorted(tags)[:_MAX_UNPAIRED_LISTED], "count": len(tags)}
