"""Says what went wrong in a run, for `Reader.check` and `Reader.growth`.

places.py reads a track for each tag and `at`, rules.py finds the signs in each track, and
nonfinite.py finds the NaN or Inf that matters. One fault shows at many places: a bad batch lifts
every layer after it, the loss and all gradients. So this joins the signs that begin together into
one event, names its first place in execution order, and puts it into words.
"""

import bisect
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from summarystore import _kinds
from summarystore._read import contents, nonfinite, places, rules
from summarystore._read.nonfinite import Failure
from summarystore._read.places import Place, Role, describe_place
from summarystore._read.rows import SelectedRows, select
from summarystore._read.rules import Rule, Sign
from summarystore._read.scalars import Curves, curve_columns
from summarystore._read.selection import Selection
from summarystore._read.summary import Summary

# Signs belong to one event if they lie within so many steps, and two writes, of each other.
_TOGETHER = 16
# Which rule names an event that has signs of several.
_PRECEDENCE: tuple[Rule, ...] = "dead", "growth", "spike", "range"
_KEPT_SHOWN, _SPIKES_SHOWN = 3, 10
_LINE_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Growth:
    """Says which values began to grow first before a NaN or Inf, and when.

    Attributes:
        tag: The tag of those values.
        at: Their positions in the loops around the write, such as a layer.
        step: The step at which they began to grow.
        before: Their usual largest magnitude until then.
        after: The largest magnitude that they reached while they were finite.
    """

    tag: str
    at: tuple[int, ...]
    step: int
    before: float
    after: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """Describes one thing that went wrong in a run. Its `str` is its `message`.

    Attributes:
        rule: "nonfinite" for a NaN or Inf; "spike" for a jump that came back; "growth" for a rise
            that did not; "dead" for values or gradients that stay zero; "range" for float16 or
            float8 within a factor of 2 of overflowing.
        run: The name of the run.
        tag: Where it began, which is the first place in execution order.
        at: That place's positions in the loops around the write, such as a layer.
        step: The step at which it began.
        end: The step by which it was over, or None.
        also: The other places that it touched, as pairs of a tag and an `at`.
        kept: For "nonfinite" and "spike", the tags whose tensors are stored at `step`, as `keep=`
            and `on_nonfinite` store them. `Reader.get` and `Reader.tree` read them.
        growth: For "nonfinite", where and when magnitudes began to grow before it, if they did.
        message: A sentence with the numbers.
    """

    rule: Rule
    run: str
    tag: str
    at: tuple[int, ...]
    step: int
    end: int | None
    also: tuple[tuple[str, tuple[int, ...]], ...]
    kept: tuple[str, ...]
    growth: Growth | None
    message: str

    def __str__(self) -> str:
        return self.message


class Findings(list[Finding]):
    """Lists what `Reader.check` found, by run and step. It prints as the command's report.

    An empty list means that the runs are healthy only if `too_short` is empty too.

    Attributes:
        runs: The runs that were checked.
        too_short: Those in which no loss, norm or statistic has enough steps to show its level.
            Only the rules "nonfinite" and "range" could be applied to them.
        abandoned: The NaNs and Infs of jobs whose steps were left out because of a restart.
    """

    def __init__(self) -> None:
        super().__init__()
        self.runs: list[str] = []
        self.too_short: list[str] = []
        self.abandoned: list[Finding] = []

    def __repr__(self) -> str:
        return "\n".join(report(self))


def check(selected: Iterable[SelectedRows]) -> Findings:
    """Return the findings of these runs."""
    result = Findings()
    for rows in selected:
        current = rows.current()
        found, is_judged = _examine(current)
        if rows.selection.current:
            for job, each in nonfinite.abandoned_failures(rows):
                if each.failure and each.failure.is_fault:
                    result.abandoned.append(_nonfinite_finding(job, each.failure, None, []))
        else:
            # Each job is judged by itself, since their steps overlap.
            for job in places.abandoned_jobs(rows):
                of_job, is_job_judged = _examine(job)
                known = {(each.rule, each.tag, each.at, each.step) for each in found}
                found += [f for f in of_job if (f.rule, f.tag, f.at, f.step) not in known]
                is_judged |= is_job_judged
        result += sorted(found, key=lambda finding: finding.step)
        result.runs.append(rows.run)
        if not is_judged:
            result.too_short.append(rows.run)
    return result


def find_growth(rows: SelectedRows, failure: Failure) -> Growth | None:
    """Return the growth that led up to a NaN or Inf, or None if there is none."""
    rises = [
        rise
        for track in places.tracks(rows.narrow(steps=slice(None, failure.step + 1)))
        if track.role is not Role.EXEMPT
        and (rise := _rise_until(track, rules.estimate(track, track.peak), failure.step))
    ]
    return _as_growth(_cause(rows, rises))


def _as_growth(rise: Sign | None) -> Growth | None:
    if rise is None:
        return None
    tag, at = rise.place
    return Growth(tag=tag, at=at, step=rise.step, before=rise.before, after=rise.after)


def _rise_until(track: places.Track, level: rules.Level, step: int) -> Sign | None:
    level = level.until(int(level.steps.searchsorted(step, "right")))
    rise = rules.growth(track, level, failed=True)
    # A place that had long stopped being written did not lead there.
    return rise if rise and step - level.steps.item(-1) <= _margin(rise) else None


def _cause(rows: SelectedRows, rises: list[Sign]) -> Sign | None:
    """Of the rises before a NaN or Inf, the one that began it."""
    if any(rise.is_strong for rise in rises):
        return _first_of_each(rows, [rises])[0]
    # Moderate values overflow too, in an exponential or in float16.
    large = [rise for rise in rises if rise.after >= rules.LARGE]
    return max(large, key=lambda rise: rise.after / rise.before, default=None)


def _examine(rows: SelectedRows) -> tuple[list[Finding], bool]:
    """The findings in one unbroken history of steps, and whether it was long enough to judge."""
    failure = nonfinite.find_nonfinite(rows).failure
    failure = failure if failure and failure.is_fault else None
    signs: list[Sign | None] = []
    rises: list[Sign | None] = []
    losses: set[Place] = set()
    is_judged = has_live_gradient = False
    for track in places.tracks(rows):
        signs.append(rules.near_limit(track))
        if track.role is Role.EXEMPT:
            continue
        is_judged |= len(track.steps) >= rules.WINDOW
        has_live_gradient |= track.role is Role.GRADIENT and bool((track.peak > 0).any())
        if track.role in (Role.LOSS, Role.SHIFTING_LOSS):
            losses.add(track.place)
        peak = rules.estimate(track, track.peak)
        rms = rules.estimate(track, track.rms) if rules.has_rms(track) else peak
        signs += [*rules.spikes(track, rms), rules.growth(track, peak), rules.dead(track)]
        if failure:
            rises.append(_rise_until(track, peak, failure.step))
    left = [s for s in signs if s and (s.rule != "dead" or s.before or has_live_gradient)]

    found = []
    if failure:
        cause = _cause(rows, [rise for rise in rises if rise])
        is_fatal = failure.end is None and bool(cause or losses.intersection(failure.places))
        joined = [s for s in left if _is_part_of(s, failure, cause, is_fatal=is_fatal)]
        found.append(_nonfinite_finding(rows, failure, cause, joined))
        left = [s for s in left if not _is_part_of(s, failure, cause, is_fatal=is_fatal)]
    events = _events(left)
    firsts = _first_of_each(rows, [_of_leading_rule(event) for event in events])
    found += [_finding(rows, first, event) for first, event in zip(firsts, events, strict=True)]
    return found, is_judged


def _is_part_of(sign: Sign, failure: Failure, cause: Sign | None, *, is_fatal: bool) -> bool:
    margin = _margin(sign)
    if sign.step > (failure.step if failure.end is None else failure.end) + margin:
        return is_fatal
    if cause and sign.rule == "growth":
        return True
    if cause and cause.is_strong and sign.step >= cause.clear_step:
        return True
    if sign.rule == "range" and sign.place in failure.places and failure.end is None:
        return True
    return (sign.end if sign.rule == "spike" and sign.end else sign.step) >= failure.step - margin


def _events(signs: list[Sign]) -> list[list[Sign]]:
    """Join the strong signs into events, and add to each the weak signs of the same time."""
    events: list[list[Sign]] = []
    untils: list[int] = []
    # Once values grow or near their limit, the same at another place later is no news.
    lasting: dict[Rule, int] = {}
    signs = sorted(signs, key=lambda sign: (sign.step, _PRECEDENCE.index(sign.rule)))
    for sign in (sign for sign in signs if sign.is_strong):
        until = (sign.end if sign.rule == "spike" and sign.end else sign.step) + _margin(sign)
        if sign.rule in lasting:
            number = lasting[sign.rule]
        elif "growth" in lasting and sign.rule != "spike":
            number = lasting["growth"]
        elif (
            events
            and sign.step - sign.stride < untils[-1]
            and (sign.before or not events[-1][0].before)
        ):
            number = len(events) - 1
            untils[-1] = max(untils[-1], until)
        else:
            number = len(events)
            events.append([])
            untils.append(until)
        events[number].append(sign)
        # The loss stays up after a layer died, and that must not swallow a later drift.
        is_aftermath = sign.role is Role.LOSS and any(s.rule == "dead" for s in events[number])
        if sign.rule in ("growth", "range") and not is_aftermath:
            lasting.setdefault(sign.rule, number)

    for sign in (sign for sign in signs if not sign.is_strong):
        if sign.rule == "growth":
            if "growth" in lasting:
                events[lasting["growth"]].append(sign)
            continue
        number = bisect.bisect_left(untils, sign.step)
        # A spike must still have been up when the event began.
        if number < len(events) and (sign.end is None or sign.end > events[number][0].step):
            events[number].append(sign)
    return events


def _margin(sign: Sign) -> int:
    return _TOGETHER + 2 * sign.stride


def _of_leading_rule(event: list[Sign]) -> list[Sign]:
    strong = [sign for sign in event if sign.is_strong]
    at_outset = {sign.rule for sign in strong if sign.step <= strong[0].step + _margin(sign)}
    rule = min(at_outset, key=_PRECEDENCE.index)
    return [sign for sign in event if sign.rule == rule]


def _first_of_each(rows: SelectedRows, events: list[list[Sign]]) -> list[Sign]:
    """Of the places that may have begun by the time one surely had, the first to be computed."""
    choices = []
    for signs in events:
        clear = sorted(sign.clear_step for sign in signs if sign.is_strong)
        # A place that was already growing as the model learnt must not set the time for the rest.
        step = clear[len(clear) // 3 if signs[0].rule == "growth" else 0]
        began = min(sign.step for sign in signs if sign.is_strong)
        # A weak sign that was clear long before the strong ones began is not their cause.
        near = [s for s in signs if s.step <= step and s.clear_step >= began - _margin(s)]
        choices.append((step, near))
    tags = {sign.place[0] for _, near in choices for sign in near}
    orders = places.execution_orders(rows, tags, {step for step, _ in choices}) if tags else {}

    def rank(step: int, sign: Sign) -> tuple[object, ...]:
        order = orders.get((step, sign.place))
        # Where the order is not known, the one that was clear first, and then moved most.
        factor = sign.after / sign.before if sign.before else 0
        return order is None, order, not sign.is_strong, sign.clear_step, -factor, sign.place

    return [min(near, key=lambda sign: rank(step, sign)) for step, near in choices]


# The rest puts findings into words.


def _finding(rows: SelectedRows, first: Sign, event: list[Sign]) -> Finding:
    own = [sign for sign in event if sign.rule == first.rule]
    ends = [sign.end for sign in own if sign.is_strong or sign is first]
    end = None if None in ends else max(end for end in ends if end is not None)
    where, sizes = describe_place(*first.place), _sizes(first)
    losses = [sign for sign in own if sign.role is Role.LOSS and sign.place != first.place]
    loss = min(losses, key=_detail, default=None)
    match first.rule:
        case "spike":
            back = "not back by the last step" if end is None else f"back by step {end:,}"
            clauses = [f"{where} jumped ({sizes}, {back})"]
            if loss and (first.role is not Role.LOSS or _detail(loss) < _detail(first)):
                clauses = [f"{describe_place(*loss.place)} jumped from {_sizes(loss)}"]
                clauses.append(f"first in {where} ({sizes}, {back})")
        case "growth":
            clauses = [f"{where} began to grow ({sizes})"]
            if loss:
                clauses.append(f"{describe_place(*loss.place)} rose from {_sizes(loss)}")
        case "dead" if first.before:
            clauses = [f"{where} became zero for good ({sizes})"]
        case "dead":
            clauses = [f"{where} is zero at every step, though other gradients are not"]
        case _:
            clauses = [f"{where} neared overflow ({_share_of_limit(first)})"]
    near = next((sign for sign in event if sign.rule == "range"), None)
    if near and first.rule != "range":
        clauses.append(f"{describe_place(*near.place)} neared overflow ({_share_of_limit(near)})")
    also = [sign.place for sign in sorted(event, key=lambda sign: sign.step)]
    return _worded(rows, first.rule, first.place, first.step, end, also, clauses)


def _detail(sign: Sign) -> tuple[bool, int]:
    """Sorts the curve that people watch before its arrays and rows."""
    return bool(sign.measure), len(sign.place[1])


def _nonfinite_finding(
    rows: SelectedRows, failure: Failure, cause: Sign | None, joined: list[Sign]
) -> Finding:
    first = _first_place(rows, failure)
    nans, infs = (first.stats.nan_count, first.stats.inf_count) if first.stats else (0, 0)
    counts = [f"{count:,} {name}" for count, name in ((nans, "NaN"), (infs, "Inf")) if count]
    holds = (
        f"held {' and '.join(counts)}"
        if first.shape or first.source_shape
        else f"was {'NaN' if nans else 'Inf'}"
    )
    over = "did not recover" if failure.end is None else f"recovered by step {failure.end:,}"
    clauses = [f"{describe_place(first.tag, first.at)} {holds}, and the run {over}"]
    if cause:
        where = describe_place(*cause.place)
        clauses.append(f"growth began at step {cause.step:,} in {where} ({_sizes(cause)})")
    also = [*failure.places, *(sign.place for sign in joined if sign.is_strong)]
    place = first.tag, first.at
    found = _worded(rows, "nonfinite", place, failure.step, failure.end, also, clauses)
    return dataclasses.replace(found, growth=_as_growth(cause))


def _first_place(rows: SelectedRows, failure: Failure) -> Summary:
    """An array that was stored whole gives way to its first bad row along `stats_axis`."""
    first = failure.first[0]
    if (first.tag, first.at) in failure.places:
        return first
    of_rows = dataclasses.replace(rows.narrow(first.tag, first.step), entries=rows.entries[:0])
    return min(contents.first_nonfinite(of_rows), key=lambda row: row.at, default=first)


def _worst_lane(rows: SelectedRows, tag: str, step: int) -> str | None:
    """Return the curve with the largest value, if the tag is a number under `vmap` or `pmap`."""
    if len(rows.index.cached(Curves).of_tag.get(tag, ())) < 2:
        return None
    curves = curve_columns([rows.narrow(tag, step)], None, ["tag"])
    return curves["tag"][np.abs(curves["value"]).argmax()] if len(curves["tag"]) else None


def _worded(
    rows: SelectedRows,
    rule: Rule,
    place: Place,
    step: int,
    end: int | None,
    touched: list[Place],
    clauses: list[str],
) -> Finding:
    also = tuple(other for other in dict.fromkeys(touched) if other != place)
    kept = _kept_tags(rows, step) if rule in ("nonfinite", "spike") else ()
    if rule in ("nonfinite", "spike") and (lane := _worst_lane(rows, place[0], step)):
        clauses = [*clauses, f"the worst lane is {lane}"]
    if len(also) > 1:
        clauses = [*clauses, f"it reached {len(also):,} other places"]
    elif also and not any(clause.startswith(f"{describe_place(*also[0])} ") for clause in clauses):
        clauses = [*clauses, f"it also reached {describe_place(*also[0])}"]
    if roots := _roots(kept):
        more = f" and {len(roots) - _KEPT_SHOWN:,} more" if roots[_KEPT_SHOWN:] else ""
        names = ", ".join(f'"{root}"' for root in roots[:_KEPT_SHOWN])
        clauses = [*clauses, f"this step's arrays were kept under {names}{more}"]
    return Finding(
        rule=rule,
        run=rows.run,
        tag=place[0],
        at=place[1],
        step=step,
        end=end,
        also=also,
        kept=kept,
        growth=None,
        message=f"{_opening(step)}{'; '.join(clauses)}.",
    )


def _kept_tags(rows: SelectedRows, step: int) -> tuple[str, ...]:
    """The filters on tags do not apply, because what was kept explains the selected places too."""
    chosen = rows.selection
    wanted = Selection(steps=step, kinds=_kinds.Tensor.kind, job=chosen.job, current=chosen.current)
    tags = (info.tag for info in contents.describe(select(rows.index, wanted)))
    return tuple(tag for tag in tags if tag not in rows.index.cached(Curves).of_tag)


def _roots(tags: Sequence[str]) -> list[str]:
    """The tags that the pytrees were written under, of which these are the leaves."""
    trees: dict[str, list[list[str]]] = {}
    for parts in (tag.split("/") for tag in tags):
        trees.setdefault(parts[0], []).append(parts)
    shared = (
        itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
        for paths in trees.values()
    )
    return ["/".join(names[0] for names in levels) for levels in shared]


def _opening(step: int) -> str:
    return f"At step {step:,}, "


def _sizes(sign: Sign) -> str:
    return f"{sign.measure} {_number(sign.before)} to {_number(sign.after)}".lstrip()


def _share_of_limit(sign: Sign) -> str:
    return f"up to {_number(sign.after)}, where {sign.dtype} ends at {_number(sign.before)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.{3 if 1 <= value < 100 else 2}g}"


def report(findings: Findings) -> Iterator[str]:
    """Yield the lines that the `check` command prints."""
    is_one = len(findings.runs) == 1
    width = max((len(f"{finding.step:,}") for finding in findings), default=0)
    by_run: dict[str, list[str]] = {run: [] for run in findings.runs}
    spikes: Counter[str] = Counter()
    for finding in findings:
        spikes[finding.run] += finding.rule == "spike"
        if finding.rule != "spike" or spikes[finding.run] <= _SPIKES_SHOWN:
            by_run[finding.run] += _table_row(finding, width)
    for run, count in spikes.items():
        if count > _SPIKES_SHOWN:
            by_run[run].append(
                f"These are the first {_SPIKES_SHOWN} of {count:,} spikes; --json lists all."
            )
    for run in findings.too_short:
        by_run[run].append(
            f"Too short to judge for spikes, growth or dead layers: no loss, norm or statistic has "
            f"{rules.WINDOW} steps."
        )
    quiet = [run for run, lines in by_run.items() if not lines]
    for each in findings.abandoned:
        where = describe_place(each.tag, each.at)
        by_run[each.run].append(
            f"Before a restart, a job had NaN or Inf at step {each.step:,}: {where}"
        )
    for run, lines in by_run.items():
        if lines and not is_one:
            yield f"Run {run!r}:"
        yield from (line if is_one else f"  {line}" for line in lines)
    if not findings.runs:
        yield "There is no run to judge."
    elif quiet:
        other = "other " if len(quiet) < len(findings.runs) else ""
        runs = "" if is_one else f" in {len(quiet):,} {other}run{'s' * (len(quiet) > 1)}"
        yield f"No findings{runs}: nothing turned NaN for good, spiked, grew or died."


def _table_row(finding: Finding, width: int) -> list[str]:
    """The finding's clauses, on as few lines as they fit on."""
    head = f"step {finding.step:>{width},}  {finding.rule:<9}  "
    first, *rest = finding.message.removeprefix(_opening(finding.step))[:-1].split("; ")
    lines = [head + first]
    for clause in rest:
        if len(lines[-1]) + len(clause) + 2 <= _LINE_WIDTH:
            lines[-1] += f"; {clause}"
        else:
            lines.append(" " * len(head) + clause)
    return lines
