"""The public `Reader`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore import _kinds
from summarystore._kinds import dialects, registry
from summarystore._read import filters, growth, lookup, measures, notebook, scalars, status
from summarystore._read.filters import At, Filter, Names, Steps
from summarystore._read.growth import Growth
from summarystore._read.log import OpenLog
from summarystore._read.loss import Loss
from summarystore._read.run import Run
from summarystore._read.sequences import Items, Summaries
from summarystore._read.status import RunStatus
from summarystore._read.summary import Summary
from summarystore._read.tag_info import TagInfo
from summarystore._read.view import View
from summarystore._storage import Location


class Reader:
    """Reads the event files at `path`: one file, a folder tree or a URL. Threads may share it.

    Where a method takes `current`, that leaves out what a restart abandoned; `job` keeps only what
    that one of `status(run).jobs` wrote.

    Args:
        path: Each folder with event files is a run, named by its path; the root is ".".
        storage_options: Passed to fsspec.
        live: The log is still being written. An unfinished end is then held back instead of
            being reported as a loss, and `path` need not exist yet.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        live: bool = False,
    ) -> None:
        self.log = self._log = OpenLog(Location(path, storage_options), live=live)
        self.refresh()

    def refresh(self) -> bool:
        """Takes in what was written since, and says whether anything changed."""
        return self._log.refresh()

    def runs(self) -> list[str]:
        return list(self._log.runs)

    def tags(self, run: str | None = None) -> list[str]:
        """The tags of `run`, or of all runs, sorted."""
        return sorted(lookup.tags_of(self._runs(run)))

    def describe(self, run: str | None = None) -> list[TagInfo]:
        """A count and a range of steps for each run, tag and kind."""
        return [info for each in self._runs(run) for info in _infos(each)]

    def status(self, run: str | None = None) -> RunStatus:
        """A run's jobs, what they abandoned, and how it ends."""
        return status.of_run(self._only(run), live=self._log.live)

    def steps(
        self, tag: str | None = None, run: str | None = None, *, current: bool = False
    ) -> np.ndarray:
        """The distinct steps of `tag`, or of all tags, sorted."""
        runs, wanted = self._runs(run), Filter.of(tag, current=current)
        lookup.warn_of_unknown(runs, wanted.tags)
        columns = [View(each, wanted).steps() for each in runs]
        return np.unique(np.concatenate([np.zeros(0, np.int64), *columns]))

    def summaries(
        self,
        run: Names = None,
        tag: Names = None,
        steps: Steps = None,
        *,
        kind: Names = None,
        latest: bool = False,
        at: At = None,
        current: bool = False,
        job: str | None = None,
    ) -> Sequence[Summary]:
        """The matching summaries by run, then step, then order of writing.

        `run`, `tag` and `kind` each take one exact name or several. `steps` takes a step, a range
        or slice, or several. With `latest`, only the last summary of each step and `at` is given.
        Rows of statistics are given only if `kind` names them.
        """
        runs = self._runs(run)
        wanted = Filter.of(tag, steps, kind, at=at, job=job, latest=latest, current=current)
        lookup.warn_of_unknown(runs, wanted.tags)
        found = (View(each, wanted).summaries(statistics=kind is not None) for each in runs)
        return Summaries([part for of_run in found for part in of_run.parts])

    def get(self, tag: str, step: int, run: str | None = None, *, at: At = None) -> Summary:
        """The summary at `tag` and `step`, and `at` if that is given: the latest, of several.

        Raises:
            KeyError: There is none.
            ValueError: No run is named, and several have the tag.
        """
        holder = self._holding(tag, run)
        if found := View(holder, Filter.of(tag, [step], at=at)).summaries():
            return found[-1]
        raise KeyError(lookup.why_absent(holder, tag, step, at))

    def curves(self, tag: str | None = None, run: str | None = None) -> list[str]:
        """The names that `scalars` takes: all of them, or those of what is stored under `tag`."""
        of_runs = [each.curves for each in self._runs(run)]
        if tag is None:
            return sorted({name for curves in of_runs for name in curves.tags_of})
        return list({name: None for curves in of_runs for name in curves.of_tag.get(tag, ())})

    def scalars(
        self, tag: str, run: str | None = None, *, current: bool = False, job: str | None = None
    ) -> dict[str, np.ndarray]:
        """A curve as the arrays "step", "wall_time" and "value", fit for a DataFrame."""
        holder = lookup.holding_curve(self._runs(run), tag)
        view = View(holder, Filter(holder.curves.tags_of[tag], job=job, current=current))
        return scalars.columns([scalars.take(b, b.tags == tag) for b in view.scalar_blocks()])

    def frame(self, tags: Names = "*", runs: Names = "*", *, current: bool = False) -> Any:
        """The curves that match these names or globs, as a pandas frame in long form."""
        found = self._log.runs
        patterns, of_runs = filters.names(tags), filters.names(runs)
        chosen = [
            found[name] for name in lookup.matching(found, ["*"] if of_runs is None else of_runs)
        ]
        frame = notebook.frame(chosen, ["*"] if patterns is None else patterns, current=current)
        if found and frame.empty and not (tags == runs == "*"):
            name, known, what = (tags, self.curves(), "curves") if chosen else (runs, found, "runs")
            lookup.warn(f"Nothing matches {name!r}. {lookup.hint(str(name), known, what)}")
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
        """Arrays with a row for each executed write of the tag, in the order of `summaries`.

        They are "step", "at" (padded with -1), "min", "max", "mean", "rms", "zero_fraction",
        "nan_count" and "inf_count". Several tags are read in one pass, and add the column "tag".
        """
        wanted = Filter.of(tag, steps, job=job, current=current)
        holders = {self._holding(name, run) for name in wanted.tags or ()}
        holder = holders.pop() if len(holders) == 1 else self._only(run)
        names = measures.PUBLIC if isinstance(tag, str) else ("tag", *measures.PUBLIC)
        known = holder.losses.known(live=self._log.live)
        found = View(holder, wanted).statistics(names)
        for loss in holder.losses.known(live=self._log.live)[: len(known) + 1]:
            if loss not in known:
                lookup.warn(f"{loss}. The rest is given; `losses` lists all that is known.")
        return found

    def items(self, tag: str, run: str | None = None, *, current: bool = False) -> Items:
        """A tag's items over all steps as a sequence of arrays, fit for a data loader."""
        return View(self._holding(tag, run), Filter.of(tag, current=current)).items()

    def table(
        self, tag: str, run: str | None = None, steps: Steps = None, *, current: bool = False
    ) -> dict[str, np.ndarray]:
        """Arrays with a row for each item: "name", "step", "item" and each field or column."""
        items = View(self._holding(tag, run), Filter.of(tag, steps, current=current)).items()
        found = {
            "name": np.array(items.names, object),
            "step": items.steps,
            "item": items.positions,
        }
        return found | {key: values for key, values in items.fields.items() if key not in found}

    def done(self, tag: str, run: str | None = None) -> set[str]:
        """The names of the items whose whole call is intact. Empty, if the tag is yet to come."""
        runs = self._runs(run) if self._log.runs else []
        if not any(tag in each.catalog.tags for each in runs):
            if close := lookup.nearest(tag, lookup.tags_of(runs), cutoff=0.8):
                lookup.warn(f"There is no tag {tag!r}, so nothing is done. Is it {close[0]!r}?")
            return set()
        return View(lookup.holding(runs, tag), Filter.of(tag)).intact_names()

    def hparams(self, run: str | None = None) -> dict[str, Any]:
        """A run's settings, with nested names joined by dots. Later values replace earlier ones."""
        found: dict[str, Any] = {}
        for each in View(self._only(run), Filter(kinds=[_kinds.HPARAMS])).summaries():
            if (text := dialects.settings_json(each.tag, each.read())) is not None:
                found |= registry.settings(text)
        return found

    def first_nonfinite(self, run: str | None = None, *, current: bool = False) -> list[Summary]:
        """Where NaN or Inf first shows: the earliest step, then the earliest in execution order.

        Summaries whose order cannot be told apart are all given. No array is read.
        """
        views = (View(each, Filter(current=current)) for each in self._runs(run))
        found = [summary for view in views for summary in view.first_nonfinite()]
        step = min((summary.step for summary in found), default=None)
        return [summary for summary in found if summary.step == step]

    def growth(self, run: str | None = None, *, current: bool = False) -> Growth | None:
        """Where magnitudes began to grow before the first NaN or Inf, if they did."""
        return growth.find(View(self._only(run), Filter(current=current)))

    @property
    def losses(self) -> list[Loss]:
        """The damage that is known so far.

        A small log is checked whole when it is opened. In a larger one, a finished file is known
        by its index, and damage inside it shows when that value is read or in `verify`.
        """
        return self._log.losses()

    def verify(self, progress: Callable[[int, int], None] | None = None) -> list[Loss]:
        """Checks every record of every file, and returns `losses`.

        `progress` is called now and then with the bytes done and the bytes to do in all.
        """
        self._log.verify(progress)
        return self.losses

    def __repr__(self) -> str:
        return f"<summarystore.Reader {self._title()}>"

    def _repr_html_(self) -> str:
        infos = (info for each in self._runs(None) for info in _infos(each))
        return notebook.table(self._title(), infos, self.losses)

    def _title(self) -> str:
        count = sum(len(each.catalog.entries) for each in self._runs(None))
        losses = f", {len(self.losses)} loss(es)" if self.losses else ""
        return (
            f"{str(self._log.root)!r}: {len(self.runs())} run(s), {len(self.tags())} tag(s), "
            f"{count} summaries{losses}"
        )

    def _runs(self, run: Names) -> list[Run]:
        return lookup.runs_named(self._log.runs, run)

    def _only(self, run: str | None) -> Run:
        runs = self._runs(run)
        if len(runs) != 1:
            raise ValueError(f"The log has {len(runs)} runs. Name one of runs() with run=.")
        return runs[0]

    def _holding(self, tag: str, run: str | None) -> Run:
        return lookup.holding(self._runs(run), tag)


def _infos(run: Run) -> list[TagInfo]:
    if run.infos is None:
        run.infos = View(run, Filter()).infos
    return run.infos
