"""Finds where two logs differ: `ss.diff`, and the `diff` command.

Two runs are walked side by side, a few whole steps at a time, so that memory stays bounded however
long they are. The walk is over rows of statistics, of which every write has one. `pairing` pairs
those rows, and they settle equal scalars in bulk. `gaps` then measures each pair that is left, and
`jumps` looks among those measures for the one that rounding does not explain.
"""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from summarystore import _kinds
from summarystore._analysis import gaps, pairing
from summarystore._analysis.gaps import Gap, Tolerance
from summarystore._analysis.jumps import JumpDetector
from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._format import dtypes
from summarystore._kinds import Histogram, dialects
from summarystore._read import grouping
from summarystore._read.contents import describe
from summarystore._read.grouping import Columns
from summarystore._read.lookup import check_selection, tags_of
from summarystore._read.losses import Loss
from summarystore._read.patterns import Patterns, escape_names, listed, require_matches
from summarystore._read.reader import Reader, open_log
from summarystore._read.rows import SelectedRows, select
from summarystore._read.selection import Selection, Steps, may_concern
from summarystore._read.statistics import list_summaries, statistics_blocks
from summarystore._read.summary import Summary

_EXACT_IN_FLOAT64 = 2.0**53


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class ComparedWrite:
    """A write that both logs have, and how far apart its two values are.

    Attributes:
        run: The run's name in the first log.
        tag: The write's tag in the second log.
        step: Its step.
        at: Its positions in the loops around it, such as its layer.
        tag_a: Its tag in the first log, which is `tag` unless `rename` changed it.
        at_a: Its `at` in the first log, which lacks any layer that was part of `tag_a`.
        relative: The relative error of the main array, `norm(a - b) / norm(b)`, whatever the
            tolerance. It is infinite between two shapes, between NaN and a number, and where `b` is
            all zero. Of statistics and histograms it is the least that their measures allow. It is
            None for what has no numbers, such as text.
    """

    run: str
    tag: str
    step: int
    at: tuple[int, ...]
    tag_a: str
    at_a: tuple[int, ...]
    relative: float | None


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Difference(ComparedWrite):
    """A write that both logs have, with values that differ.

    Attributes:
        run: The run's name in the first log.
        tag: The write's tag in the second log.
        step: Its step.
        at: Its positions in the loops around it, such as its layer.
        tag_a: Its tag in the first log, which is `tag` unless `rename` changed it.
        at_a: Its `at` in the first log, which lacks any layer that was part of `tag_a`.
        relative: The relative error of the main array, `norm(a - b) / norm(b)`. It is infinite
            between two shapes, between NaN and a number, and where `b` is all zero. Of statistics
            and histograms it is the least that their measures allow. For text it is None.
        count: How many elements differ; of statistics, how many measures.
        max_abs: The largest difference. It is infinite where there is no distance to measure, as
            between NaN and a number, two texts or two shapes.
        index: Where the largest difference first is. It is None unless elements were compared.
        detail: What differs, if that is not the array's elements.
    """

    count: int
    max_abs: float
    index: tuple[int, ...] | None
    detail: str = ""


class Unmatched(NamedTuple):
    """A write that only one log has. One of the first log is named as `rename` left it."""

    run: str
    tag: str
    step: int
    at: tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """A hyperparameter in which two runs differ.

    Attributes:
        run: The run's name in the first log.
        name: The setting's name, with nested names joined by dots.
        a: Its value in the first log, or None if it is not set there.
        b: The same for the second log.
    """

    run: str
    name: str
    a: object
    b: object


class Differences(list[Difference]):
    """The differences between two logs, run by run and in execution order.

    Attributes:
        jump: The first difference that rounding does not explain, or None. Its relative error is
            over ten times that of the writes before it in its step, and of the same write at
            earlier steps, and it is well above the precision of both dtypes.
        errors: A `ComparedWrite` for each write of one step, equal or not, in execution order. The
            step is that of `jump`, or else of the first difference, or else the first step. To get
            another, pass it as `steps`.
        settings: A `Setting` for each hyperparameter that differs. These are not in the list.
        only_a: The writes of the first log that the second lacks.
        only_b: The writes of the second log that the first lacks.
        compared: How many writes were compared.
        by_statistics: How many of those had only statistics to compare, which can be equal for
            arrays that are not.
        losses: The damage in either log. What it took could not be compared.
    """

    def __init__(self) -> None:
        super().__init__()
        self.jump: Difference | None = None
        self.errors: list[ComparedWrite] = []
        self.settings: list[Setting] = []
        self.only_a: list[Unmatched] = []
        self.only_b: list[Unmatched] = []
        self.compared = 0
        self.by_statistics = 0
        self.losses: list[Loss] = []


def diff(
    a: str | os.PathLike[str] | Reader,
    b: str | os.PathLike[str] | Reader,
    *,
    tags: Patterns = None,
    steps: Steps = None,
    rtol: float = 0,
    atol: float = 0,
    rename: Mapping[str, str] | None = None,
    common: bool = False,
    runs: Patterns = None,
    kinds: Patterns = None,
    exclude: Patterns = None,
    latest: bool = False,
    current: bool = True,
    run_a: str | None = None,
    run_b: str | None = None,
    limit: int | None = None,
    live: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Differences:
    """List where two logs differ, in execution order, and find where the error jumps.

    Writes are matched by run, tag, step and `at`. If each log has one run, their names do not
    matter. Repeats pair in order of writing. So do a step's writes of a tag where one side has no
    `at`, if both sides have as many. Values are compared whatever their dtypes, a chunk at a time,
    and NaN equals NaN. Where a side kept only statistics, those are compared.

    Args:
        a: A path, a URL or an open `Reader`.
        b: The log to compare it with.
        tags: Compare only these tags: a name or a glob, or several. Like `exclude`, it sees the
            tags of `a` as `rename` left them.
        steps: Compare only these steps: a step, a range or a slice, or several.
        rtol: A value of `a` may be `atol + rtol * abs(b)` away, as in `numpy.isclose`. The jump is
            found without a tolerance.
        atol: See `rtol`.
        rename: Maps tags of `a` to tags of `b`. A `*` on each side stands for the same text.
            `{at}` in a key matches a number and makes it the layer, so that
            `{"h/{at}/*": "blocks/*"}` pairs an unrolled model with a scanned one. If the new tag
            has `{at}` too, the number goes there instead. The first key that matches a tag counts.
        common: Ignore the writes and settings that only one log has.
        runs: Compare only these runs.
        kinds: Compare only these kinds.
        exclude: Leave out these tags.
        latest: Of a write that was repeated, compare only the last.
        current: Leave out what a restart abandoned. With False, every job's writes are compared.
        run_a: With `run_b`, compare this run of `a` with that run of `b`, whatever their names.
        run_b: See `run_a`.
        limit: Stop after this many differences. A jump that comes later is then not found.
        live: The logs are still being written, so an unfinished end is not damage.
        storage_options: Passed to fsspec.

    Returns:
        A list of `Difference`, with these attributes. `jump` is the first difference that rounding
        does not explain, or None. `errors` has the `relative` error of each write in the step of
        the jump, or else of the first difference, in execution order. `settings` has the `name`,
        `a` and `b` of each hyperparameter that differs. `only_a` and `only_b` list the writes that
        the other log lacks. `compared` counts the writes that were compared, and `by_statistics`
        those of them that had no array. `losses` lists any damage.

    Raises:
        SummaryStoreError: A log is not there, a filter or a key of `rename` matches nothing, or
            the logs have no write in common.
        KeyError: `run_a` or `run_b` is not a run of its log.
        ValueError: A tolerance is negative, or only one of `run_a` and `run_b` is given.

    Example:
        ```python
        found = ss.diff("runs/torch", "runs/flax", rename={"act/h/{at}*": "act/blocks*"})
        if found.jump:
            print(found.jump.tag, found.jump.at, found.jump.relative)
        ```
    """
    tolerance = Tolerance(rtol=rtol, atol=atol)
    selection = Selection(
        runs=runs,
        tags=tags,
        kinds=kinds,
        exclude=exclude,
        steps=steps,
        latest=latest,
        current=current,
    )
    pair = None if run_a is None or run_b is None else (run_a, run_b)
    if (run_a, run_b) != (None, None) and (not pair or runs is not None):
        raise ValueError("Pass run_a and run_b together, and then leave out runs.")
    if limit is not None and limit < 1:
        raise ValueError(f"limit is {limit}. Pass 1 or more, or None for every difference.")

    def opened(log: str | os.PathLike[str] | Reader) -> Reader:
        if isinstance(log, Reader):
            return log
        return open_log(log, storage_options=storage_options, live=live)

    comparison = Comparison(
        opened(a), opened(b), selection, tolerance, rename=rename or {}, common=common, pair=pair
    )
    found = Differences()
    differences = comparison.differences(only_a=found.only_a.append, only_b=found.only_b.append)
    found.extend(itertools.islice(differences, limit))
    found.jump, found.errors = comparison.jump, comparison.errors()
    found.compared, found.by_statistics = comparison.compared, comparison.by_statistics
    found.settings, found.losses = comparison.settings(), comparison.damage()
    return found


class Comparison:
    """One walk through two logs. It keeps no differences, so that the command can sum them up.

    The arguments are those of `diff`, and `pair` is its `run_a` and `run_b`.

    Attributes:
        run_names: For each pair of runs, its name in A and its name in B.
        jump: As in `Differences`, for the walk so far.
        compared: Likewise.
        by_statistics: Likewise.

    Raises:
        SummaryStoreError: A filter or a rule matches nothing.
    """

    def __init__(
        self,
        a: Reader,
        b: Reader,
        selection: Selection,
        tolerance: Tolerance,
        *,
        rename: Mapping[str, str],
        common: bool,
        pair: tuple[str, str] | None = None,
    ) -> None:
        self.jump: Difference | None = None
        self.compared = self.by_statistics = 0
        self._tolerance, self._common = tolerance, common
        self._unreadable: list[Loss] = []
        self._shown: tuple[_PairedRows, int] | None = None  # The rows and step of `errors`.
        self.run_names = _pair_runs(a, b, selection, pair)
        self._a = _Side("A", a, [name for name, _ in self.run_names], rename)
        self._b = _Side("B", b, [name for _, name in self.run_names], {})
        # The user's patterns are for the tags of both logs, after the renaming.
        tags = {*self._a.tags.values(), *self._b.tags.values()}
        require_matches("tag", (*(selection.tags or ()), *selection.exclude), tags)
        check_selection(
            dataclasses.replace(selection, tags=None, exclude=()),
            [*self._a.indexes.values(), *self._b.indexes.values()],
        )
        self._selection = dataclasses.replace(
            selection,
            tags=escape_names(selection.tags, tags),
            exclude=escape_names(selection.exclude, tags),
        )
        self._a.select(self._selection)
        self._b.select(self._selection)

    def differences(
        self, *, only_a: Callable[[Unmatched], None], only_b: Callable[[Unmatched], None]
    ) -> Iterator[Difference]:
        """Yield the differences in execution order, and report each write that has no partner.

        Raises:
            SummaryStoreError: No write has a partner.
        """
        has_differed = False
        for name_a, name_b in self.run_names:
            detector = JumpDetector()
            for rows in self._paired_rows(name_a, name_b, only_a, only_b):
                self._shown = self._shown or (rows, int(rows.a["step"][0]))
                for row, write, gap in self._measure(rows):
                    is_jump = (
                        self.jump is None
                        and gap.relative is not None
                        and detector.jumps(
                            write.step,
                            (write.tag, write.at),
                            gap.relative,
                            functools.partial(self._dtypes, rows, row),
                        )
                    )
                    if gap.count:
                        difference = _difference(write, gap)
                        if is_jump:
                            self.jump = difference
                        if is_jump or not has_differed:
                            self._shown, has_differed = (rows, write.step), True
                        yield difference
        if self._shown is None:
            raise SummaryStoreError(self._why_nothing_pairs())

    def errors(self) -> list[ComparedWrite]:
        """Return what `Differences.errors` has, for the walk so far."""
        if self._shown is None:
            return []
        rows, step = self._shown
        in_step = np.flatnonzero((rows.a["step"] == step) & rows.is_compared)
        return rows.writes(in_step)

    def settings(self) -> list[Setting]:
        """Return the selected hyperparameters that differ, by run and name."""
        found = []
        for name_a, name_b in self.run_names:
            if name_a in self._a.indexes and name_b in self._b.indexes:
                a, b = self._read_settings(self._a, name_a), self._read_settings(self._b, name_b)
                found += [
                    Setting(run=name_a, name=name, a=a.get(name), b=b.get(name))
                    for name in sorted(a.keys() & b.keys() if self._common else {*a, *b})
                    # In a list, the NaN that JSON gives equals itself.
                    if [a.get(name)] != [b.get(name)]
                ]
        return found

    def damage(self) -> list[Loss]:
        """Return the damage that is known in the selected parts, each saying which log it is in."""
        found = [*self._a.damage(self._selection), *self._b.damage(self._selection)]
        known = {(loss.run, loss.tag, loss.step) for loss in found}
        found += [loss for loss in self._unreadable if (loss.run, loss.tag, loss.step) not in known]
        return list(dict.fromkeys(found))

    def _read_settings(self, side: "_Side", run: str) -> dict[str, object]:
        found: dict[str, object] = {}
        for summary in side.settings[run]:
            try:
                found |= dialects.settings(summary.tag, summary.read())
            except CorruptDataError as error:
                self._unreadable.append(_damage(summary, error))
        return found

    def _paired_rows(
        self,
        name_a: str,
        name_b: str,
        only_a: Callable[[Unmatched], None],
        only_b: Callable[[Unmatched], None],
    ) -> Iterator["_PairedRows"]:
        for a, b in pairing.same_steps(self._a.blocks(name_a), self._b.blocks(name_b)):
            in_a, in_b = pairing.pair(a, b)
            if not self._common:
                for step, tag, at in pairing.unpaired(a, in_a):
                    only_a(Unmatched(run=name_a, tag=tag, step=step, at=at))
                for step, tag, at in pairing.unpaired(b, in_b):
                    only_b(Unmatched(run=name_b, tag=tag, step=step, at=at))
            if len(in_a):
                yield _PairedRows(name_a, name_b, grouping.take(a, in_a), grouping.take(b, in_b))

    def _measure(self, rows: "_PairedRows") -> Iterator[tuple[int, ComparedWrite, Gap]]:
        """Yield the number, the write and the gap of each pair that may not be equal."""
        a, b = rows.a, rows.b
        distances = gaps.statistics_distances(a, b, self._tolerance)
        least = gaps.least_relative_errors(a, b)
        has_arrays = ~a["alone"] & ~b["alone"]
        # A scalar's minimum is its value, so equal scalars need no reading.
        is_same_number = a["scalar"] & b["scalar"] & (a["min"] == b["min"])
        is_same_number &= abs(a["min"]) < _EXACT_IN_FLOAT64
        is_suspect = np.where(has_arrays, ~is_same_number, distances.any(axis=1) | (least > 0))
        suspects, done = np.flatnonzero(is_suspect), 0

        def count_as_compared(part: slice) -> None:
            rows.is_compared[part] = True
            self.compared += part.stop - part.start
            self.by_statistics += int(np.count_nonzero(~has_arrays[part]))

        for row, write in zip(suspects.tolist(), rows.writes(suspects), strict=True):
            gap, is_reduced = Gap(count=0), not has_arrays[row]
            if has_arrays[row]:
                first = self._a.summaries[rows.run_a][a["summary"][row]]
                second = self._b.summaries[rows.run_b][b["summary"][row]]
                try:
                    gap = gaps.between_summaries(first, second, self._tolerance)
                    is_reduced = first.source_shape is not None or first.kind == Histogram.kind
                except CorruptDataError as error:
                    self._unreadable.append(_damage(first, error))
                    count_as_compared(slice(done, row))
                    done = row + 1
                    continue
            if is_reduced:
                # Equal histograms can come from data with other bounds, or with NaNs. And their
                # counts say little of the data's error, since rounding moves values between bins.
                gap = gap if gap.count else gaps.between_statistics(distances[row])
                bound = least.item(row)
                gap = dataclasses.replace(gap, relative=None if math.isnan(bound) else bound)
            rows.relative[row] = math.nan if gap.relative is None else gap.relative
            count_as_compared(slice(done, row + 1))
            done = row + 1
            yield row, write, gap
        count_as_compared(slice(done, len(has_arrays)))

    def _dtypes(self, rows: "_PairedRows", row: int) -> tuple[np.dtype, np.dtype]:
        return self._a.dtype(rows.run_a, rows.a, row), self._b.dtype(rows.run_b, rows.b, row)

    def _why_nothing_pairs(self) -> str:
        a, b = self._a.outline(), self._b.outline()
        if not (a.runs and b.runs):
            empty = "neither log has a" if a.runs == b.runs else f"{'B' if a.runs else 'A'} has no"
            text = (
                f"Nothing was compared, because {empty} selected write, apart from any settings. "
                "`summarystore ls` shows what a log holds."
            )
        elif not any(run_a in a.runs and run_b in b.runs for run_a, run_b in self.run_names):
            text = (
                "Nothing was compared, because the logs have no run in common.\n"
                f"  Runs of A: {listed(a.runs)}\n  Runs of B: {listed(b.runs)}\n"
                "Runs match by name. Pass the folders of the two runs that you want compared."
            )
        elif not set(a.tags) & set(b.tags):
            text = (
                "Nothing was compared, because the logs have no tag in common.\n"
                f"  Tags of A: {listed(a.tags)}\n  Tags of B: {listed(b.tags)}\n"
                "Pair them with --rename OLD=NEW, or rename={OLD: NEW} in Python. For example, "
                "--rename 'h/{at}/*=blocks/*' pairs an unrolled model with a scanned one."
            )
        else:
            text = (
                "Nothing was compared, because no tag is at the same step and layer in both logs.\n"
                f"  Steps of A: {a.steps}\n  Steps of B: {b.steps}\n"
                "Record both runs at the same steps, and with the same `at` and `stats_axis`."
            )
        if self.damage():
            text += "\nThere is damage too, which `summarystore verify` lists."
        return text


def _pair_runs(
    a: Reader, b: Reader, selection: Selection, pair: tuple[str, str] | None
) -> list[tuple[str, str]]:
    if pair:
        for reader, run in zip((a, b), pair, strict=True):
            reader.tags(run)  # This raises the reader's own error for a run that is not there.
        return [pair]
    chosen = require_matches("run", selection.runs, {*a.runs(), *b.runs()})
    in_a, in_b = (list(chosen.intersection(reader.runs())) for reader in (a, b))
    if len(in_a) == len(in_b) == 1:  # A run's folder is often named for the time that it began.
        return [(in_a[0], in_b[0])]
    return [(run, run) for run in sorted({*in_a, *in_b})]


def _damage(summary: Summary, error: CorruptDataError) -> Loss:
    return error.loss or Loss(
        run=summary.run,
        file=None,
        start=None,
        end=None,
        reason=str(error),
        tag=summary.tag,
        step=summary.step,
    )


def _difference(write: ComparedWrite, gap: Gap) -> Difference:
    return Difference(
        run=write.run,
        tag=write.tag,
        step=write.step,
        at=write.at,
        tag_a=write.tag_a,
        at_a=write.at_a,
        **vars(gap),
    )


class _PairedRows:
    """Some whole steps of two runs. Each row of `a` belongs with the same row of `b`.

    Attributes:
        is_compared: Which pairs the walk has compared. It passes over those that are damaged.
        relative: Their relative errors, with NaN for a pair that has no numbers.
    """

    def __init__(self, run_a: str, run_b: str, a: Columns, b: Columns) -> None:
        self.run_a, self.run_b, self.a, self.b = run_a, run_b, a, b
        self.is_compared = np.zeros(len(a["step"]), bool)
        self.relative = np.zeros(len(a["step"]))

    def writes(self, chosen: np.ndarray) -> list[ComparedWrite]:
        a = grouping.take(self.a, chosen)
        columns = (
            pairing.writes(a),
            grouping.unpadded(self.b["at"][chosen]),
            a["own_tag"].tolist(),
            grouping.unpadded(a["own_at"]),
            self.relative[chosen].tolist(),
        )
        return [
            ComparedWrite(
                run=self.run_a,
                tag=tag,
                step=step,
                at=at or at_b,
                tag_a=tag_a,
                at_a=at_a,
                relative=None if math.isnan(relative) else relative,
            )
            for (step, tag, at), at_b, tag_a, at_a, relative in zip(*columns, strict=True)
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Outline:
    """What is selected of one log, for the error that says why nothing pairs."""

    runs: list[str]
    tags: list[str]
    steps: str


class _Side:
    """The selected part of one of the two logs.

    Attributes:
        indexes: Those of the wanted runs that this log has, by name.
        tags: For each tag of those runs, its name after the renaming.
        summaries: By run, the summaries that the column "summary" of `blocks` points to.
        settings: By run, the summaries of hyperparameters, which are not among those.
    """

    def __init__(
        self, label: str, reader: Reader, runs: Sequence[str], rename: Mapping[str, str]
    ) -> None:
        self._label, self._reader = label, reader
        self.indexes = {run: reader.log.runs[run] for run in runs if run in reader.log.runs}
        own = tags_of(self.indexes.values())
        self._names = pairing.new_names(rename, own)
        self.tags = {tag: self._names[tag].tag if tag in self._names else tag for tag in own}
        self._values: dict[str, SelectedRows] = {}
        self.summaries: dict[str, Sequence[Summary]] = {}
        self.settings: dict[str, Sequence[Summary]] = {}

    def select(self, selection: Selection) -> None:
        """Choose the writes to compare. The selection has the tags' new names."""
        own_tags = [old for old, new in self.tags.items() if selection.has_tag(new)]
        for run, index in self.indexes.items():
            rows = select(index, selection, own_tags)
            is_setting = rows.column("kind") == index.kinds.numbers.get(_kinds.HPARAMS, -1)
            self._values[run] = dataclasses.replace(rows, entries=rows.entries[~is_setting])
            self.summaries[run] = list_summaries(self._values[run])
            settings = dataclasses.replace(rows, entries=rows.entries[is_setting])
            self.settings[run] = list_summaries(settings)

    def blocks(self, run: str) -> Iterator[Columns]:
        """Yield a row for each write but the settings, some whole steps at a time."""
        if run in self._values:
            blocks = statistics_blocks(self._values[run], every_entry=True)
            yield from pairing.prepared(blocks, self._names)

    def dtype(self, run: str, rows: Columns, row: int) -> np.dtype:
        """Return the dtype in which the program had a row's value."""
        if rows["alone"][row]:
            own = self._values[run].narrow([rows["own_tag"][row]], int(rows["step"][row]))
            summary = list_summaries(own, statistics=True)[0]
        else:
            summary = self.summaries[run][rows["summary"][row]]
        return dtypes.from_name(summary.source_dtype) if summary.source_dtype else summary.dtype

    def damage(self, selection: Selection) -> list[Loss]:
        """Return the damage to the selected parts. The selection has the tags' new names."""
        found = []
        for loss in self._reader.losses:
            tag = None if loss.tag is None else self.tags.get(loss.tag, loss.tag)
            if loss.run in self.indexes and may_concern(selection, tag, loss.step):
                found.append(dataclasses.replace(loss, reason=f"{loss.reason} (in {self._label})"))
        return found

    def outline(self) -> _Outline:
        infos = [info for rows in self._values.values() for info in describe(rows)]
        first = min((info.first_step for info in infos), default=0)
        last = max((info.last_step for info in infos), default=0)
        return _Outline(
            runs=sorted({info.run for info in infos}),
            tags=sorted({self.tags[info.tag] for info in infos}),
            steps=str(first) if first == last else f"{first} to {last}",
        )
