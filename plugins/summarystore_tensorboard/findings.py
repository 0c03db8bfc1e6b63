"""The routes that say what went wrong in a run, from `Reader.check`.

A check reads all of a run's statistics. So the page asks for it only after it has drawn the first
screen, and a run that is being written is checked again now and then, and not at each poll.
"""

import collections
import dataclasses
import re
import threading
import time
from collections.abc import Iterable

import summarystore as ss
from summarystore_tensorboard import catalogue
from summarystore_tensorboard.library import Library, RunSnapshot, layer_text
from summarystore_tensorboard.web import Json, Query

# After a check, a growing run rests for this many seconds, and this many times as long as it took.
_MIN_REST_SECS = 5
_REST_FACTOR = 10
_MAX_RUNS = 64
_MAX_FINDINGS = 100
_MAX_PLACES = 2000
_MAX_ARGUMENTS = 6
_INPUTS = re.compile(r"(.*?/)??inputs?(?=/|$)", re.IGNORECASE)
_MAY_BE_BAD_INPUT = re.compile(r"batch|data", re.IGNORECASE)


def serve_findings(library: Library, query: Query) -> Json:
    """Give the findings of a run's current job, and the NaN or Inf of each abandoned one."""
    check = _latest_check(library.run(query.text("run")))
    return check.run.remember("findings", lambda: _describe_check(check))


def serve_verdicts(library: Library, query: Query) -> Json:
    """Give the number of findings of each of `runs`."""
    runs = [library.run(label) for label in query.strings("runs", _MAX_RUNS)]
    # The runs that grow share the time for checking, however many they are.
    growing = sum(run.status.end == "writing" for run in library.runs().values())
    return [_verdict(_latest_check(run, sharing=max(1, growing))) for run in runs]


def serve_growth(library: Library, query: Query) -> Json:
    """Say where magnitudes began to grow before the run's NaN or Inf, if they did."""
    run = library.run(query.text("run"))
    growth = run.reader.growth(run.name)
    return _place(growth) if growth else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Check:
    """The findings of `run` as it was then. `ended` is by `time.monotonic`."""

    run: RunSnapshot
    findings: ss.Findings
    last_step: int
    ended: float
    took_secs: float


class _Checker:
    """Keeps one run's latest check. Requests that come during a check wait for it."""

    def __init__(self) -> None:
        self._latest: _Check | None = None
        self._lock = threading.Lock()

    def latest(self, run: RunSnapshot, sharing: int) -> _Check:
        with self._lock:
            last, started = self._latest, time.monotonic()
            if last is not None:
                rest = max(_MIN_REST_SECS, _REST_FACTOR * sharing * last.took_secs)
                if last.run.version == run.version or started < last.ended + rest:
                    return last
            steps = run.reader.steps(run=run.name, current=True)
            findings = run.reader.check(run.name)
            ended = time.monotonic()
            self._latest = _Check(
                run=run,
                findings=findings,
                last_step=steps.item(-1) if len(steps) else 0,
                ended=ended,
                took_secs=ended - started,
            )
            return self._latest


def _latest_check(run: RunSnapshot, sharing: int = 1) -> _Check:
    # These events do not wait for the rest to end: a new job, the end, and a tag's first NaN.
    bad_tags = sum(tag.nonfinite > 0 for tag in run.tags().values())
    events = (run.status.jobs, run.status.end == "finished", bad_tags)
    return run.remember("checker", _Checker, events).latest(run, sharing)


def _verdict(check: _Check) -> dict[str, object]:
    """Return the `Verdict` of types.d.ts."""
    return {
        "version": check.run.version,
        "count": len(check.findings),
        "rules": collections.Counter(finding.rule for finding in check.findings),
        "tooShort": bool(check.findings.too_short),
    }


def _describe_check(check: _Check) -> Json:
    """Return the `Findings` of types.d.ts."""
    run, findings = check.run, check.findings
    # If there are too many, it is the later spikes that go unlisted.
    listed = sorted(findings, key=lambda finding: finding.rule == "spike")[:_MAX_FINDINGS]
    return {
        **_verdict(check),
        "lastStep": str(check.last_step),
        "findings": [_describe(run, each) for each in sorted(listed, key=lambda each: each.step)],
        "abandoned": [
            _place(each) | _first_nonfinite(run, each, current=False)
            for each in findings.abandoned[-_MAX_FINDINGS:]
        ],
    }


def _place(found: ss.Finding | ss.Growth) -> dict[str, object]:
    return {"tag": found.tag, "layer": layer_text(found.at) or None, "step": str(found.step)}


def _describe(run: RunSnapshot, finding: ss.Finding) -> Json:
    """Return the `Finding` of types.d.ts."""
    described = {
        **_place(finding),
        "rule": finding.rule,
        "end": None if finding.end is None else str(finding.end),
        "message": finding.message,
        "also": [[tag, layer_text(at) or None] for tag, at in finding.also[:_MAX_PLACES]],
        "inputs": _inputs(run, finding),
    }
    if finding.rule != "nonfinite":
        return described
    growth = finding.growth and _place(finding.growth)
    return {**described, **_first_nonfinite(run, finding, current=True), "growth": growth}


def _first_nonfinite(run: RunSnapshot, finding: ss.Finding, *, current: bool) -> dict[str, object]:
    """Describe the write in which a finding's NaN or Inf began, and then those tied with it."""
    first = run.reader.first_nonfinite(run.name, steps=finding.step, current=current)
    # A NaN that passed can come before the finding's own in the same step.
    if not any(summary.tag == finding.tag for summary in first):
        first = run.reader.first_nonfinite(
            run.name, tag=finding.tag, steps=finding.step, current=current
        )
    first.sort(key=lambda summary: (summary.tag, summary.at) != (finding.tag, finding.at))
    return catalogue.describe_nonfinite(run, first)


def _inputs(run: RunSnapshot, finding: ss.Finding) -> Json:
    """Pick the trees that look like the step's inputs, among the arrays that it kept.

    The log does not say why an array was kept. A tree that is called "inputs" is taken at its word.
    Otherwise any may be an input, but for those that were written in a loop over layers, and those
    that the finding touched throughout, as it does the activations that `on_nonfinite` keeps.
    """
    named = next(filter(None, map(_INPUTS.match, finding.kept)), None)
    if named:
        root = named[0]
        below = (tag[len(root) + 1 :] for tag in finding.kept if tag.startswith(f"{root}/"))
        parts = _roots(below)
        return [{"tag": root, "parts": parts if len(parts) <= _MAX_ARGUMENTS else []}]
    touched = {finding.tag, *(tag for tag, _ in finding.also)}
    kept = run.reader.summaries(run.name, finding.kept, finding.step) if finding.kept else ()
    in_loops = set(_roots(summary.tag for summary in kept if summary.at))
    sound = _roots(t for t in finding.kept if t not in touched or _MAY_BE_BAD_INPUT.search(t))
    return [{"tag": root, "parts": []} for root in sound if root not in in_loops][:_MAX_ARGUMENTS]


def _roots(tags: Iterable[str]) -> list[str]:
    return sorted({tag.partition("/")[0] for tag in tags})
