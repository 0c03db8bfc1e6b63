"""The public `Reader`, where every read starts.

Opening a log indexes it, and reads no values:

1. `OpenLog.refresh` (runs.py) lists the files and gets a `FileIndex` of each, from the file's own
   index if it has one, and else from its records.
2. `RunIndex.extend` (run_index.py) joins a run's files into columns, with an entry per summary.

Each method then selects, and turns what it selected into its result:

3. `Selection.rows` (selection.py) picks the entries.
4. `summary_at` (summary.py) makes a `Summary` of an entry, and `Summary.read` fetches and decodes
   the chunks that it needs (chunks.py). Curves come from scalars.py, items from items.py,
   statistics from measures.py, and answers about a run as a whole from contents.py.
"""

from __future__ import annotations

import difflib
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from summarystore import _kinds
from summarystore._errors import SummaryStoreError
from summarystore._kinds import dialects
from summarystore._read import contents, grouping, growth, items, measures, notebook, scalars
from summarystore._read.contents import TagInfo
from summarystore._read.growth import Growth
from summarystore._read.items import Items
from summarystore._read.losses import Loss
from summarystore._read.run_index import RunIndex
from summarystore._read.runs import OpenLog, RunStatus
from summarystore._read.scalars import Curves
from summarystore._read.selection import At, Patterns, Selection, Steps, patterns
from summarystore._read.summary import Summaries, Summary, summary_at
from summarystore._storage import Location

if TYPE_CHECKING:
    import pandas as pd

_NAMES_SHOWN = 5
_SIDECARS_SHOWN = 10


class Reader:
    """Reads event files, from summarystore or from any other writer. Threads may share a reader.

    Opening a log reads only its index. Data is fetched when a `Summary` is asked for it.

    The methods share some arguments. `run` names one of `runs()`, and can be left out if only one
    run would do. `current=True` leaves out what a restart abandoned. `job` keeps only what that
    one of `status(run).jobs` wrote. An unknown run is a `KeyError`, and a choice among several
    runs is a `ValueError`; both say what there is.

    Args:
        path: An event file, a folder tree or a URL. Each folder with event files is a run, named
            by its path from here. The run at the root is ".".
        storage_options: Passed to fsspec, for a URL.
        live: The log is still being written. An unfinished end is then held back instead of
            being reported in `losses`, and `path` need not exist yet.

    Raises:
        SummaryStoreError: `path` cannot be read, or is a file that is not an event file.

    Example:
        ```python
        reader = ss.Reader("runs/a")
        loss = reader.scalars("loss")
        weights = reader.get("params/w", step=100).read()
        ```
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        live: bool = False,
    ) -> None:
        # The package's own commands select and stream through `log`. It is not public.
        self.log = OpenLog(Location(path, storage_options), live=live)
        self.refresh()

    def refresh(self) -> bool:
        """Take in what was written since the last refresh, and return whether anything changed.

        Summaries and sequences that were given out earlier stay as they are.
        """
        return self.log.refresh()

    def runs(self) -> list[str]:
        """Return the names of the runs, sorted."""
        return list(self.log.runs)

    def tags(self, run: str | None = None) -> list[str]:
        """Return the tags of `run`, or of all runs, sorted."""
        return sorted(_tags_of(self._runs(run)))

    def describe(self, run: str | None = None) -> list[TagInfo]:
        """Return a `TagInfo`, with a count and a range of steps, for each run, tag and kind."""
        return [info for index in self._runs(run) for info in index.cached(contents.describe_run)]

    def status(self, run: str | None = None) -> RunStatus:
        """Return a run's jobs, how much they abandoned, and how the run ends."""
        return self.log.status(self._only(run))

    def steps(
        self, tag: str | None = None, run: str | None = None, *, current: bool = False
    ) -> np.ndarray:
        """Return the distinct steps of `tag`, or of all tags, sorted.

        An unknown tag gives no steps, and a warning with the nearest names.
        """
        runs, tags, selection = self._runs(run), patterns("tag", tag), Selection(current=current)
        _warn_of_unknown(tags, runs)
        return grouping.union(contents.distinct_steps(selection.rows(each, tags)) for each in runs)

    def get(self, tag: str, step: int, run: str | None = None, *, at: At = None) -> Summary:
        """Return the summary of a tag at a step. If it was written there several times, the last.

        Args:
            tag: The exact tag.
            step: The step.
            run: The run, if several have the tag.
            at: The positions in the loops around the write, such as a layer.

        Raises:
            KeyError: There is no such summary. The message says what there is.
            ValueError: No run is named, and several have the tag.

        Example:
            ```python
            attention = reader.get("act/attention", 100, at=3).read()
            ```
        """
        index = self._holding(tag, run)
        rows = Selection(steps=[step], at=at).rows(index, [tag])
        if not len(rows.entries):
            raise KeyError(_why_absent(index, tag, step, at))
        # A restart's write is the later one, even if its host's clock says otherwise.
        if len(rows.entries) > 1 and len((current := rows.current()).entries):
            rows = current
        return summary_at(index, rows.entries.item(-1))

    def summaries(
        self,
        run: Patterns = None,
        tag: Patterns = None,
        steps: Steps = None,
        *,
        kind: Patterns = None,
        latest: bool = False,
        at: At = None,
        current: bool = False,
        job: str | None = None,
    ) -> Sequence[Summary]:
        """Return the matching summaries by run, then step, then order of writing.

        Args:
            run: One exact name or several. By default, all runs.
            tag: One exact tag or several. An unknown one gives nothing, and a warning.
            steps: A step, a range or a slice, or several.
            kind: One kind or several. Rows of statistics are given only if it names "statistics".
            latest: Give only the last summary of each tag, step and `at`.
            at: The positions in the loops around the write.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            A lazy sequence, which makes each summary when it is asked for.

        Example:
            ```python
            for summary in reader.summaries(tag="params/w", steps=range(0, 1000, 100)):
                print(summary.step, summary.stats.max)
            ```
        """
        runs, tags = self._runs(run), patterns("tag", tag)
        wanted = Selection(steps=steps, kinds=kind, at=at, job=job, latest=latest, current=current)
        _warn_of_unknown(tags, runs)
        of_runs = (
            measures.list_summaries(
                wanted.rows(index, tags).of_named_kinds(), statistics=kind is not None
            )
            for index in runs
        )
        return Summaries([part for of_run in of_runs for part in of_run.parts])

    def curves(self, tag: str | None = None, run: str | None = None) -> list[str]:
        """Return the names that `scalars` takes: all of them, or those of what `tag` holds.

        A scalar's curve is named by its tag. A number that was written under `vmap`, `pmap` or
        `shard_map` has a curve `<tag>/<lane>` for each lane.
        """
        of_runs = [index.cached(Curves) for index in self._runs(run)]
        if tag is None:
            return sorted({name for curves in of_runs for name in curves.tags_of})
        return list({name: None for curves in of_runs for name in curves.of_tag.get(tag, ())})

    def scalars(
        self, tag: str, run: str | None = None, *, current: bool = False, job: str | None = None
    ) -> dict[str, np.ndarray]:
        """Return one curve.

        Args:
            tag: One of `curves()`.
            run: The run, if several have the curve.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            The arrays "step", "wall_time" and "value". Mixed dtypes are promoted as numpy does.

        Raises:
            KeyError: There is no such curve.

        Example:
            ```python
            plt.plot("step", "value", data=reader.scalars("loss"))
            ```
        """
        index = _holding_curve(self._runs(run), tag)
        rows = Selection(job=job, current=current).rows(index, index.cached(Curves).tags_of[tag])
        blocks = [block.take(block.tags == tag) for block in scalars.scalar_blocks(rows)]
        return scalars.as_columns(blocks)

    def frame(
        self, tags: Patterns = "*", runs: Patterns = "*", *, current: bool = False
    ) -> pd.DataFrame:
        """Return many curves as one pandas frame in long form.

        Args:
            tags: A name or glob of curves or tags, or several.
            runs: A name or glob of runs, or several.
            current: Leave out what a restart abandoned.

        Returns:
            The columns "run", "tag", "step", "wall_time" and "value". If nothing matches, the
            frame is empty and there is a warning.

        Raises:
            ImportError: pandas is not installed.
        """
        found, selection = self.log.runs, Selection(tags=tags, runs=runs, current=current)
        chosen = [index for name, index in found.items() if selection.has_run(name)]
        frame = notebook.frame(chosen, selection)
        if found and frame.empty and not (tags == runs == "*"):
            name, known, what = (tags, self.curves(), "curves") if chosen else (runs, found, "runs")
            _warn(f"Nothing matches {name!r}. {_hint(str(name), known, what)}")
        return frame

    def statistics(
        self,
        tag: str | Iterable[str],
        run: str | None = None,
        *,
        steps: Steps = None,
        current: bool = False,
        job: str | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the statistics of each executed write of a tag, without reading its arrays.

        Args:
            tag: One exact tag, or several, which are read in one pass.
            run: The run, if several have the tag.
            steps: A step, a range or a slice, or several.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            The arrays "step", "at" (padded with -1), "min", "max", "mean", "rms", "zero_fraction",
            "nan_count" and "inf_count", in the order of `summaries`. Several tags add "tag". A
            measure that the log lacks is NaN. Damaged rows are left out, with a warning.

        Raises:
            KeyError: There is no such tag.

        Example:
            ```python
            found = reader.statistics("act/attention")
            first_layer = found["rms"][found["at"][:, 0] == 0]
            ```
        """
        selection, tags = Selection(steps=steps, job=job, current=current), patterns("tag", tag)
        holders = {self._holding(name, run) for name in tags or ()}
        index = holders.pop() if len(holders) == 1 else self._only(run)
        names = measures.PUBLIC if isinstance(tag, str) else ("tag", *measures.PUBLIC)
        known = self.log.losses_of(index, live=self.log.live)
        found = measures.statistics_columns(selection.rows(index, tags), names)
        for loss in self.log.losses_of(index, live=self.log.live)[: len(known) + 1]:
            if loss not in known:
                _warn(f"{loss}. The rest is given; `losses` lists all that is known.")
        return found

    def items(self, tag: str, run: str | None = None, *, current: bool = False) -> Items:
        """Return a tag's items over all steps, as a sequence of arrays that suits a data loader.

        The sequence also has the items' `names`, `steps`, `at` and `fields`, and `locate(i)`.

        Raises:
            KeyError: There is no such tag.
        """
        return Items(Selection(current=current).rows(self._holding(tag, run), [tag]))

    def table(
        self, tag: str, run: str | None = None, steps: Steps = None, *, current: bool = False
    ) -> dict[str, np.ndarray]:
        """Return arrays with a row for each of a tag's items, without reading the items.

        Returns:
            The arrays "name", "step" and "item", and one for each field or column. Where an item
            lacks a field, a number is NaN and a string is None. Items that were written in a loop
            also have their `at`, as "at0", "at1" and so on.

        Raises:
            KeyError: There is no such tag.
        """
        selection = Selection(steps=steps, current=current)
        return Items(selection.rows(self._holding(tag, run), [tag])).table()

    def done(self, tag: str, run: str | None = None) -> set[str]:
        """Return the names of the items whose whole write is intact, for a restarted job to skip.

        The set is empty if the tag is yet to be written. Only a record's checksum shows that it is
        intact, so the first call reads the run's files once, without decoding them.

        Example:
            ```python
            done = ss.Reader("runs/eval", live=True).done("out")
            left = [name for name in names if name not in done]
            ```
        """
        runs = self._runs(run) if self.log.runs else []
        if not any(tag in index.tags for index in runs):
            if close := _nearest(tag, _tags_of(runs), cutoff=0.8):
                _warn(f"There is no tag {tag!r}, so nothing is done. Is it {close[0]!r}?")
            return set()
        name = _holding(runs, tag).name
        self.log.check_run(name)
        return items.intact_names(Selection().rows(self.log.runs[name], [tag]))

    def hparams(self, run: str | None = None) -> dict[str, Any]:
        """Return a run's settings, with nested names joined by dots. Later values win."""
        found: dict[str, Any] = {}
        texts = Selection(tags=list(dialects.TRAINER_TEXTS), kinds=_kinds.Text.kind)
        for each in measures.list_summaries(texts.rows(self._only(run))):
            found |= dialects.trainer_settings(each.tag, each.read())
        for each in measures.list_summaries(Selection(kinds=_kinds.HPARAMS).rows(self._only(run))):
            found |= dialects.settings(each.tag, each.read())
        return found

    def first_nonfinite(self, run: str | None = None, *, current: bool = True) -> list[Summary]:
        """Return where a NaN or Inf first shows: the earliest step, then the earliest to execute.

        Summaries whose order cannot be told apart are all given, and the list is empty if all
        values are finite. No array is read. Steps that a restart abandoned count only with
        `current=False`.
        """
        selected = (Selection(current=current).rows(index) for index in self._runs(run))
        found = [summary for rows in selected for summary in contents.first_nonfinite(rows)]
        step = min((summary.step for summary in found), default=None)
        return [summary for summary in found if summary.step == step]

    def growth(self, run: str | None = None, *, current: bool = True) -> Growth | None:
        """Return where magnitudes began to grow before the first NaN or Inf, or None."""
        return growth.find_growth(Selection(current=current).rows(self._only(run)))

    @property
    def losses(self) -> list[Loss]:
        """The damage that is known so far.

        A small log is checked whole when it is opened. In a larger one, a finished file is known
        by its index, and damage inside it shows when that value is read or in `verify`.
        """
        return self.log.losses()

    def verify(self, progress: Callable[[int, int], None] | None = None) -> list[Loss]:
        """Check every record of every file, and return `losses`.

        Args:
            progress: Is called now and then with the bytes done and the bytes to do in all.
        """
        self.log.verify(progress)
        return self.losses

    def __repr__(self) -> str:
        return f"<summarystore.Reader {self._title()}>"

    def _repr_html_(self) -> str:
        of_runs = (index.cached(contents.describe_run) for index in self._runs(None))
        return notebook.table(self._title(), (i for infos in of_runs for i in infos), self.losses)

    def _title(self) -> str:
        count = sum(len(index.listed) for index in self._runs(None))
        losses = f", {len(self.losses)} loss(es)" if self.losses else ""
        return (
            f"{str(self.log.root)!r}: {len(self.runs())} run(s), {len(self.tags())} tag(s), "
            f"{count} summaries{losses}"
        )

    def _runs(self, run: Patterns) -> list[RunIndex]:
        """The runs with these exact names, or all."""
        runs, names = self.log.runs, patterns("run", run)
        for name in names or ():
            if name not in runs:
                raise KeyError(f"There is no run {name!r}. {_hint(name, runs, 'runs')}")
        return [runs[name] for name in (runs if names is None else sorted(set(names)))]

    def _only(self, run: str | None) -> RunIndex:
        runs = self._runs(run)
        if len(runs) != 1:
            raise ValueError(f"The log has {len(runs)} runs. Name one of runs() with run=.")
        return runs[0]

    def _holding(self, tag: str, run: str | None) -> RunIndex:
        return _holding(self._runs(run), tag)


def open_log(
    source: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None, live: bool
) -> Reader:
    """Open the log that a command was given, and refuse one that is not there.

    A `Reader` itself accepts an empty folder, since it may be waiting for a log to appear.
    """
    reader = Reader(source, storage_options=storage_options, live=live)
    if not reader.runs():
        location = reader.log.root
        problem = "holds no event files" if location.stat() else "does not exist"
        unreadable = "".join(f" {loss.reason}" for loss in reader.losses[:1])
        beside = "".join(f"\n  {sidecar}" for sidecar in reader.log.sidecars[:_SIDECARS_SHOWN])
        raise SummaryStoreError(
            f"{location} {problem}. Pass an event file, or a folder or URL with some below it."
            f"{unreadable}{beside}"
        )
    return reader


# The rest finds runs by their tags, and says what there is when a name is not found.


def _tags_of(runs: Iterable[RunIndex]) -> set[str]:
    return set().union(*(index.tags for index in runs))


def _holding(runs: list[RunIndex], tag: str) -> RunIndex:
    """The one run that has the tag."""
    found = [index for index in runs if tag in index.tags]
    if not found:
        raise KeyError(f"There is no tag {tag!r}. {_hint(tag, _tags_of(runs), 'tags')}")
    return _the_one(found, tag)


def _holding_curve(runs: list[RunIndex], name: str) -> RunIndex:
    """The one run that has the curve."""
    if found := [index for index in runs if name in index.cached(Curves).tags_of]:
        return _the_one(found, name)
    if lanes := list(_holding(runs, name).cached(Curves).of_tag.get(name, ())):
        raise KeyError(
            f"{name!r} has a curve for each lane: ask for {lanes[0]!r} to {lanes[-1]!r}."
        )
    raise KeyError(f"{name!r} holds no scalars. Read it with get(), summaries() or statistics().")


def _the_one(found: list[RunIndex], tag: str) -> RunIndex:
    if len(found) > 1:
        names = ", ".join(repr(index.name) for index in found[:_NAMES_SHOWN])
        raise ValueError(f"{len(found)} runs have the tag {tag!r}: {names}. Name one with run=.")
    return found[0]


def _why_absent(index: RunIndex, tag: str, step: int, at: At) -> str:
    """What there is in place of a summary that `get` did not find."""
    of_tag = Selection().rows(index, [tag])
    there = measures.list_summaries(of_tag.narrow(steps=[step]), statistics=True)
    if at is not None and there and Selection(at=at).at not in (ats := {s.at for s in there}):
        span = f"`at` runs from {min(ats)} to {max(ats)}"
        return f"{tag!r} has nothing at {at} in step {step}, where {span}."
    if there:
        return f"Only statistics of {tag!r} were kept at step {step}. statistics(tag) gives them."
    steps = contents.distinct_steps(of_tag)
    span = f" from {steps[0]} to {steps[-1]}" if len(steps) else ""
    listed = f"Its {len(steps)} step(s) run{span}; steps(tag) lists them."
    return f"{tag!r} has nothing at step {step}. {listed}"


def _warn_of_unknown(tags: Iterable[str] | None, runs: list[RunIndex]) -> None:
    """A misspelt tag must not pass for an empty result. Call this from the public method."""
    unknown = {tag for tag in tags or () if not any(tag in index.tags for index in runs)}
    if unknown and (known := _tags_of(runs)):
        tag, others = min(unknown), len(unknown) - 1
        more = f", nor {others} other(s) that were asked for" if others else ""
        _warn(f"There is no tag {tag!r}{more}. {_hint(tag, known, 'tags')}", depth=2)


def _warn(message: str, depth: int = 1) -> None:
    """Warn at the line that called the public method, which is `depth` calls up."""
    warnings.warn(message, RuntimeWarning, stacklevel=depth + 2)


def _nearest(name: str, known: Collection[str], cutoff: float = 0.6) -> list[str]:
    below = sorted(each for each in known if each.startswith(f"{name}/"))[:_NAMES_SHOWN]
    return below or difflib.get_close_matches(str(name), known, _NAMES_SHOWN, cutoff)


def _hint(name: str, known: Collection[str], what: str) -> str:
    if not known:
        return f"The log has no {what}."
    close = _nearest(name, known) or sorted(known)[:_NAMES_SHOWN]
    return f"The {what} include {', '.join(map(repr, close))}; {what}() lists them all."
