"""The public `Reader`, where every read starts.

`Reader(path).get("x", 3).read()` goes through these files, in this order.
Opening the log indexes it. That decodes no array, though in a small log it tests every checksum:

1. log.py keeps the index up to date. It takes the next three steps.
2. discovery.py lists the event files.
3. file_index.py learns what each file holds, from the file's own index or else from its records.
4. run_index.py joins a run's files into columns, with an entry for each summary.

`get` describes what it wants as a `Selection`, and finds it:

5. lookup.py finds the runs and tags that were named.
6. rows.py picks their entries at the wanted steps. `get` requires one run, and takes its last.
7. summary.py makes a `Summary` of that entry.

`read` decodes the data:

8. chunks.py finds the chunks that are needed, fetches them and decodes them.

Most other methods share steps 1 to 6. `__init__.py` lists the files in which they go on.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from summarystore import _kinds
from summarystore._errors import SummaryStoreError
from summarystore._kinds import dialects
from summarystore._read import (
    contents,
    findings,
    grouping,
    items,
    lookup,
    nonfinite,
    notebook,
    scalars,
    statistics,
)
from summarystore._read.contents import TagInfo
from summarystore._read.findings import Findings, Growth
from summarystore._read.items import Items
from summarystore._read.log import OpenLog
from summarystore._read.lookup import only_run, select_named
from summarystore._read.losses import Loss
from summarystore._read.patterns import Patterns, listed, nearest
from summarystore._read.rows import SelectedRows, select
from summarystore._read.run_index import RunIndex
from summarystore._read.selection import At, Selection, Steps
from summarystore._read.status import RunStatus, run_status
from summarystore._read.summary import Summaries, Summary, summary_at
from summarystore._read.tree import read_tree
from summarystore._storage import Location

if TYPE_CHECKING:
    import pandas as pd

_SIDECARS_SHOWN = 10


class Reader:
    """Reads event files, from summarystore or from any other writer. Threads may share a reader.

    Opening a log reads its index, and scans only files that lack one. An array is fetched when a
    `Summary` is asked for it.

    The methods that give summaries, rows or curves all take the same selection:

    - `run` is one of `runs()`, a glob or several. It can be left out if only one run would do.
    - `tag` is one of `tags()`, a glob or several. A name that exists is never taken as a glob.
    - `steps` is a step, a range or a slice, or several.
    - `at` is the positions in the loops around the write: `3` for layer 3, or a tuple.
    - `current=True` leaves out what a restart abandoned.
    - `job` keeps only what that one of `status(run).jobs` wrote.

    An unknown run or job is a `KeyError`, and a choice among several runs is a `ValueError`. An
    unknown tag is a `KeyError` too, except in `summaries`, `steps`, `curves` and `frame`, which
    give nothing for it and warn. Each message says what there is.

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

    def refresh(self) -> bool:
        """Take in what was written since the last refresh, and return whether anything changed.

        Summaries and sequences that were given out earlier stay as they are.
        """
        return self.log.refresh()

    def runs(self) -> list[str]:
        """Return the names of the runs, sorted. Each is a folder's path from the reader's own."""
        return list(self.log.runs)

    def tags(self, run: Patterns = None) -> list[str]:
        """Return the tags, sorted. Those of which only statistics were kept are among them.

        Args:
            run: A run, a glob or several. By default, all runs.
        """
        return sorted(lookup.tags_of(self._runs(run)))

    def describe(self, run: Patterns = None, *, current: bool = False) -> list[TagInfo]:
        """Return a `TagInfo`, with a count and a range of steps, for each run, tag and kind.

        Args:
            run: A run, a glob or several. By default, all runs.
            current: Leave out what a restart abandoned.
        """
        of_runs = (contents.describe_run(index, current=current) for index in self._runs(run))
        return [info for infos in of_runs for info in infos]

    def status(self, run: str | None = None) -> RunStatus:
        """Return a run's jobs, how much they abandoned, and how the run ends.

        Args:
            run: The run, if there are several.

        Example:
            ```python
            first_attempt = reader.scalars("loss", job=reader.status().jobs[0])
            ```
        """
        return run_status(self.log, self._only(run))

    def steps(
        self,
        tag: Patterns = None,
        run: Patterns = None,
        *,
        steps: Steps = None,
        at: At = None,
        current: bool = False,
        job: str | None = None,
    ) -> np.ndarray:
        """Return the distinct steps that have an array, a scalar or statistics, sorted.

        Args:
            tag: A tag, a glob or several. By default, all tags.
            run: A run, a glob or several. By default, all runs.
            steps: A step, a range or a slice, or several.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.
        """
        selection = Selection(runs=run, tags=tag, steps=steps, at=at, current=current, job=job)
        selected = select_named(self.log.runs, selection, required=False)
        return grouping.union(map(contents.distinct_steps, selected))

    def get(
        self,
        tag: str,
        step: int,
        run: str | None = None,
        *,
        at: At = None,
        current: bool = False,
        job: str | None = None,
    ) -> Summary:
        """Return the summary of a tag at a step. If it was written there several times, the last.

        A write that a restart abandoned is returned only if the step has no other. For a tag with
        layers, choose one with `at`.

        Args:
            tag: The tag, or a glob that matches just one.
            step: The step.
            run: The run, if several have the tag.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Raises:
            KeyError: There is no such summary. The message says what there is.
            TypeError: `step` is not one step.
            ValueError: Several runs or tags would do.

        Example:
            ```python
            attention = reader.get("act/attention", 100, at=3).read()
            ```
        """
        if step is None or isinstance(step, range | slice):
            raise TypeError(f"get() takes one step, and not {step!r}. Use summaries(steps=...).")
        selection = Selection(runs=run, tags=tag, steps=[step], at=at, current=current, job=job)
        rows = only_run(select_named(self.log.runs, selection))
        if (count := len(rows.tags)) != 1:
            raise ValueError(f"get() takes one tag, and {tag!r} is {count}. Use summaries().")
        if not len(rows.entries):
            raise KeyError(lookup.why_absent(rows, tag, step))
        return summary_at(rows.index, rows.current_if_any().entries.item(-1))

    def tree(
        self,
        tag: str,
        step: int,
        run: str | None = None,
        *,
        like: Any = None,
        at: At = None,
        current: bool = False,
        job: str | None = None,
    ) -> Any:
        """Return the pytree that was written under a tag at a step, with the same bits.

        Args:
            tag: The key that the tree was written under, or the path to a part of it.
            step: The step. If the tree was written there several times, the last is given.
            run: The run, if several have the tag.
            like: A tree with the same paths and shapes, such as the live parameters or the result
                of `jax.eval_shape`. It may hold dataclasses, optax states, and flax or Equinox
                models. Its arrays are not read, so they may have been donated.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            Without `like`, nested dicts of numpy arrays, whose keys are strings also for a tuple.
            A tag that has both a value and tags below it has its value under the key "".

            With `like`, a tree of its structure. Where it has a JAX array the leaf is one, on the
            same devices, and where it has a Python number the leaf is one. What was not stored,
            such as functions and static fields, is taken from it. Dtypes are the stored ones.

            Typed PRNG keys come back as keys either way.

        Raises:
            KeyError: No array was kept at this step. The message says where some were.
            ValueError: `like` has other paths or shapes, or `at` or `run` is needed.
            CorruptDataError: A leaf is damaged.

        Example:
            ```python
            writer.write(step, {"inputs": (params, batch)})
            ...
            params, batch = ss.Reader("runs/a").tree("inputs", 8214, like=(params, batch))
            ```
        """
        if not isinstance(tag, str):
            raise TypeError(f"tag is {tag!r:.200}. Pass the key that the tree was written under.")
        tags = [name for name in self.tags(run) if f"{name}/".startswith(f"{tag}/")]
        if not tags:
            raise KeyError(lookup.no_such("tag", [tag], self.tags(run)))
        selection = Selection(runs=run, tags=tags, steps=[step], at=at, current=current, job=job)
        rows = only_run(select_named(self.log.runs, selection))
        if not len(rows.entries):
            raise KeyError(lookup.why_absent(rows, tag, step))
        return read_tree(rows, tag, like)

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
            run: A run, a glob or several. By default, all runs.
            tag: A tag, a glob or several. By default, all tags.
            steps: A step, a range or a slice, or several.
            kind: One kind or several. Rows of statistics are given only if it names "statistics".
            latest: Give only the last summary of each tag, step and `at`.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            A lazy sequence, which makes each summary when it is asked for.

        Example:
            ```python
            for summary in reader.summaries(tag="params/*", steps=range(0, 1000, 100)):
                print(summary.tag, summary.step, summary.stats.max)
            ```
        """
        selection = Selection(
            runs=run,
            tags=tag,
            steps=steps,
            kinds=kind,
            at=at,
            job=job,
            latest=latest,
            current=current,
        )
        of_runs = (
            statistics.list_summaries(rows.of_named_kinds(), statistics=kind is not None)
            for rows in select_named(self.log.runs, selection, required=False)
        )
        return Summaries([part for of_run in of_runs for part in of_run.parts])

    def curves(
        self,
        tag: Patterns = None,
        run: Patterns = None,
        *,
        steps: Steps = None,
        at: At = None,
        current: bool = False,
        job: str | None = None,
    ) -> list[str]:
        """Return the names that `scalars` takes: all of them, or those of what `tag` holds.

        A scalar's curve is named by its tag. A number that was written under `vmap`, `pmap` or
        `shard_map` has a curve `<tag>/<lane>` for each lane.

        Args:
            tag: A tag, a glob or several. The lanes of one tag come in order, and others sorted.
            run: A run, a glob or several. By default, all runs.
            steps: A step, a range or a slice, or several.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.
        """
        selection = Selection(runs=run, tags=tag, steps=steps, at=at, current=current, job=job)
        selected = select_named(self.log.runs, selection, required=False)
        names = dict.fromkeys(name for rows in selected for name in scalars.curve_names(rows))
        return list(names) if _is_one_tag(tag, selected) else sorted(names)

    def scalars(
        self,
        tag: Patterns = None,
        run: Patterns = None,
        *,
        steps: Steps = None,
        at: At = None,
        current: bool = False,
        job: str | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the points of a curve, or of several, in order of step.

        Args:
            tag: One of `curves()`. A glob or a list gives several, and all lanes of its tags.
            run: The run, if several have the curve. A glob or a list gives one after another.
            steps: A step, a range or a slice, or several.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            The arrays "step", "wall_time" and "value". Mixed dtypes are promoted as numpy does.
            A glob or a list adds "tag" or "run". Points that were written in a loop add their
            `at`, as "at0", "at1" and so on.

        Raises:
            KeyError: There is no such curve.

        Example:
            ```python
            plt.plot("step", "value", data=reader.scalars("loss"))
            ```
        """
        selection = Selection(runs=run, tags=tag, steps=steps, at=at, current=current, job=job)
        selected, names = lookup.select_curves(self.log.runs, selection, required=True)
        if names and not lookup.curves_among(selected, names):
            asked = listed(sorted(names))
            raise KeyError(f"{asked} holds no scalars. Use get(), summaries() or statistics().")
        labels = ["tag"]
        if isinstance(tag, str) and names == {tag}:
            selected, labels = lookup.with_curve(selected, tag), []
        if self._asks_for_runs(run, selected):
            return scalars.curve_columns(selected, names, ["run", *labels])
        return scalars.curve_columns([only_run(selected)], names, labels)

    def frame(
        self,
        tag: Patterns = None,
        run: Patterns = None,
        *,
        kind: Literal["scalar", "statistics"] | None = None,
        steps: Steps = None,
        at: At = None,
        current: bool = False,
        job: str | None = None,
        tags: Patterns = None,
        runs: Patterns = None,
    ) -> pd.DataFrame:
        """Return curves or statistics of any number of runs as one pandas frame in long form.

        Args:
            tag: A tag or curve, a glob or several. By default, all.
            run: A run, a glob or several. By default, all runs.
            kind: "scalar" for curves, or "statistics" for a row for each write. By default
                curves, unless `tag` names only arrays, which have none.
            steps: A step, a range or a slice, or several.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.
            tags: The same as `tag`, as `Selection` and `extract` spell it.
            runs: The same as `run`.

        Returns:
            The columns "run" and "tag", and those of `scalars` or of `statistics`. `at` becomes
            the columns "at0", "at1" and so on, with -1 where a write had fewer loops around it.

        Raises:
            ImportError: pandas is not installed.

        Example:
            ```python
            frame = reader.frame("act/attention", kind="statistics")
            frame.pivot(index="step", columns="at0", values="rms").plot()
            ```
        """
        if kind not in (None, _kinds.SCALAR, _kinds.STATISTICS):
            raise ValueError(f"kind is {kind!r}. Pass 'scalar' or 'statistics', or use table().")
        tag, run = tags if tag is None else tag, runs if run is None else run
        selection = Selection(runs=run, tags=tag, steps=steps, at=at, current=current, job=job)
        if kind == _kinds.STATISTICS:
            selected = select_named(self.log.runs, selection, required=False)
        else:
            selected, names = lookup.select_curves(self.log.runs, selection, required=False)
            if kind or tag == "*" or not names or lookup.curves_among(selected, names):
                return notebook.frame(scalars.curve_columns(selected, names, ["run", "tag"]))
        return notebook.frame(self._statistics(selected, ["run", "tag"]))

    def statistics(
        self,
        tag: Patterns = None,
        run: Patterns = None,
        *,
        steps: Steps = None,
        at: At = None,
        current: bool = False,
        job: str | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the statistics of each executed write, without reading its arrays.

        Args:
            tag: A tag, a glob or several, which are read in one pass. By default, all tags.
            run: The run, if several have the tag. A glob or a list gives one after another.
            steps: A step, a range or a slice, or several.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            The arrays "step", "at" (a row for each write, padded with -1), "min", "max", "mean",
            "rms", "zero_fraction", "nan_count" and "inf_count", in the order of `summaries`. A glob
            or a list adds "tag" or "run". "min" to "rms" are of the finite values, and a measure
            that the log lacks is NaN. Damaged rows are left out, with a warning.

        Raises:
            KeyError: There is no such tag.

        Example:
            ```python
            plt.plot("step", "rms", data=reader.statistics("act/attention", at=0))
            ```
        """
        selection = Selection(runs=run, tags=tag, steps=steps, at=at, current=current, job=job)
        selected = select_named(self.log.runs, selection)
        labels = [] if _is_one_tag(tag, selected) else ["tag"]
        if self._asks_for_runs(run, selected):
            return self._statistics(selected, ["run", *labels])
        return self._statistics([only_run(selected)], labels)

    def _statistics(self, selected: list[SelectedRows], labels: list[str]) -> dict[str, np.ndarray]:
        """Return the columns of `statistics`, and warn if reading them met damaged rows."""

        def losses() -> list[Loss]:
            of_runs = (self.log.losses_of(rows.index, live=self.log.live) for rows in selected)
            return [loss for of_run in of_runs for loss in of_run]

        known, columns = set(losses()), statistics.statistics_columns(selected, labels)
        if new := [loss for loss in losses() if loss not in known]:
            lookup.warn(f"{new[0]}. The rest is given; `losses` lists all that is known.")
        return columns

    def items(
        self,
        tag: Patterns,
        run: Patterns = None,
        *,
        steps: Steps = None,
        at: At = None,
        current: bool = False,
        job: str | None = None,
    ) -> Items:
        """Return a tag's items over all steps, as a sequence of arrays that suits a data loader.

        An item is one image, clip, row or file of a batch, or the whole of any other value.

        Args:
            tag: A tag, a glob or several.
            run: The run, if several have the tag.
            steps: A step, a range or a slice, or several.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            A sequence that reads an item when it is indexed. It also has the items' `names`,
            `tags`, `steps`, `at` and `fields`, and `locate(i)`.

        Raises:
            KeyError: There is no such tag.
            ValueError: Several runs would do.

        Example:
            ```python
            photos = reader.items("out")
            print(len(photos), photos.names[0], photos[0].shape)
            ```
        """
        selection = Selection(runs=run, tags=tag, steps=steps, at=at, current=current, job=job)
        return Items(only_run(select_named(self.log.runs, selection)))

    def table(
        self,
        tag: Patterns,
        run: Patterns = None,
        steps: Steps = None,
        *,
        at: At = None,
        current: bool = False,
        job: str | None = None,
    ) -> dict[str, np.ndarray]:
        """Return arrays with a row for each of a tag's items, without reading the items.

        Args:
            tag: A tag, a glob or several.
            run: The run, if several have the tag.
            steps: A step, a range or a slice, or several.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            The arrays "name", "step" and "item", and one for each field or column. Where an item
            lacks a field, a number is NaN and a string is None. A glob or a list adds "tag".
            Items that were written in a loop add their `at`, as "at0", "at1" and so on.

        Raises:
            KeyError: There is no such tag.
            ValueError: Several runs would do.

        Example:
            ```python
            worst = pd.DataFrame(reader.table("out")).nsmallest(5, "psnr")
            ```
        """
        selection = Selection(runs=run, tags=tag, steps=steps, at=at, current=current, job=job)
        selected = select_named(self.log.runs, selection)
        chosen = Items(only_run(selected))
        return ({} if _is_one_tag(tag, selected) else {"tag": chosen.tags}) | chosen.table()

    def done(self, tag: str, run: str | None = None) -> set[str]:
        """Return the names of the items whose whole write is intact, for a restarted job to skip.

        The set is empty if the tag is yet to be written. Only a record's checksum shows that it is
        intact, so this reads the records of those writes, without decoding them.

        Args:
            tag: The exact tag.
            run: The run, if several have the tag.

        Example:
            ```python
            done = ss.Reader("runs/eval", live=True).done("out")
            left = [name for name in names if name not in done]
            ```
        """
        runs = self._runs(run) if self.log.runs else []
        if not any(tag in index.tags for index in runs):
            if close := nearest(tag, lookup.tags_of(runs), cutoff=0.8):
                lookup.warn(f"There is no tag {tag!r}, so no item counts as done. Is it {close!r}?")
            return set()
        rows = only_run(select_named(self.log.runs, Selection(runs=run, tags=tag)))
        self.log.check_writes(rows)  # If that finds damage, the run gets a new index.
        return items.intact_names(select(self.log.runs[rows.run], tags=[tag]))

    def hparams(self, run: str | None = None) -> dict[str, Any]:
        """Return a run's settings, with nested names joined by dots. Later values win.

        They come from `HParams`, from other writers' hparams, and from the texts "args" and
        "model_config" that the Hugging Face trainer writes.

        Args:
            run: The run, if there are several.
        """
        index = self._only(run)
        texts = Selection(tags=list(dialects.TRAINER_TEXTS), kinds=_kinds.Text.kind)
        found: dict[str, Any] = {}
        for each in statistics.list_summaries(select(index, texts)):
            found |= dialects.trainer_settings(each.tag, each.read())
        for each in statistics.list_summaries(select(index, Selection(kinds=_kinds.HPARAMS))):
            found |= dialects.settings(each.tag, each.read())
        return found

    def check(
        self,
        run: Patterns = None,
        *,
        tag: Patterns = None,
        steps: Steps = None,
        at: At = None,
        current: bool = True,
        job: str | None = None,
    ) -> Findings:
        """Return what went wrong: a NaN or Inf, a spike, growth, a dead layer or a near overflow.

        It reads the curves and statistics of any writer, and no arrays. One event is one `Finding`,
        however many places it touched. Schedules, rewards, accuracies and a loss scaler's
        overflows are not faults.

        Args:
            run: A run, a glob or several. By default, all runs.
            tag: A tag, a glob or several. By default, all tags.
            steps: A step, a range or a slice, or several.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            A list by run and step, which prints as a report. Its `too_short` names the runs that
            have too few steps to be called healthy.

        Raises:
            KeyError: There is no such run, tag or job.

        Example:
            ```python
            for finding in ss.Reader("runs/a").check():
                print(finding.rule, finding.step, finding.tag, finding.at, finding.kept)
            ```
        """
        selection = Selection(runs=run, tags=tag, steps=steps, at=at, current=current, job=job)
        return findings.check(select_named(self.log.runs, selection))

    def first_nonfinite(
        self,
        run: Patterns = None,
        *,
        tag: Patterns = None,
        steps: Steps = None,
        at: At = None,
        current: bool = True,
        job: str | None = None,
    ) -> list[Summary]:
        """Return where a NaN or Inf first shows: the earliest step, then the earliest to execute.

        No array is read.

        Args:
            run: A run, a glob or several. By default, all runs.
            tag: A tag, a glob or several. By default, all tags.
            steps: A step, a range or a slice, or several.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.

        Returns:
            The summaries whose order cannot be told apart, or none if all values are finite. One
            of which only statistics were kept has `stats`, and cannot be read.
        """
        selection = Selection(runs=run, tags=tag, steps=steps, at=at, current=current, job=job)
        selected = select_named(self.log.runs, selection)
        found = [summary for rows in selected for summary in contents.first_nonfinite(rows)]
        step = min((summary.step for summary in found), default=None)
        return [summary for summary in found if summary.step == step]

    def growth(
        self,
        run: str | None = None,
        *,
        tag: Patterns = None,
        steps: Steps = None,
        at: At = None,
        current: bool = True,
        job: str | None = None,
    ) -> Growth | None:
        """Return where magnitudes began to grow before the NaN or Inf that `nans` names, or None.

        That is the first one that the run did not recover from, or else the first of all.

        Args:
            run: The run, if there are several.
            tag: A tag, a glob or several. By default, all tags.
            steps: A step, a range or a slice, or several.
            at: The positions in the loops around the write, such as a layer.
            current: Leave out what a restart abandoned.
            job: Keep only what this job wrote.
        """
        selection = Selection(runs=run, tags=tag, steps=steps, at=at, current=current, job=job)
        rows, found = nonfinite.leading(only_run(select_named(self.log.runs, selection)))
        return findings.find_growth(rows, found.failure) if found.failure else None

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
        infos = (info for index in self._runs(None) for info in contents.describe_run(index))
        return notebook.table(self._title(), infos, self.losses)

    def _title(self) -> str:
        count = sum(len(index.visible) for index in self._runs(None))
        losses = f", {len(self.losses)} loss(es)" if self.losses else ""
        return (
            f"{str(self.log.root)!r}: {len(self.runs())} run(s), {len(self.tags())} tag(s), "
            f"{count} summaries{losses}"
        )

    def _runs(self, run: Patterns) -> list[RunIndex]:
        return lookup.find_runs(self.log.runs, run)

    def _only(self, run: str | None) -> RunIndex:
        return only_run(select_named(self.log.runs, Selection(runs=run))).index

    def _asks_for_runs(self, run: Patterns, selected: list[SelectedRows]) -> bool:
        """Whether `run` is a glob or a list, so that the result needs the column "run".

        This goes by the argument's form, so that a result keeps its columns as the log grows.
        """
        is_one = run is None or (isinstance(run, str) and run in self.log.runs)
        return bool(selected) and not is_one


def _is_one_tag(tag: Patterns, selected: list[SelectedRows]) -> bool:
    """Whether `tag` is a tag's own name, and not a glob or a list."""
    return isinstance(tag, str) and any(tag in rows.tags for rows in selected)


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
