"""TEMPORARY: the final interface over the old insides."""

from typing import Any

from summarystore._errors import SummaryStoreError
from summarystore._read.filters import Filter
from summarystore._read.selection import require_matches
from summarystore._read.view import View


def rows_of(selection: Any, run: Any) -> View:
    tags = kinds = None
    if selection.tags is not None or selection.exclude:
        tags = list(filter(selection.has_tag, run.tags))
    if selection.kinds is not None:
        kinds = list(filter(selection.has_kind, ["statistics", *run.catalog.words.kinds.values]))
    options = {name: getattr(selection, name) for name in ("at", "job", "latest", "current")}
    view = View(run, Filter.of(tags, selection.steps, kinds, **options))
    view = view if selection.at_most is None else view.thinned(selection.at_most)
    view.selection = selection
    return view


def check_selection(self: Any, runs: Any) -> None:
    tags = {tag for run in runs for tag in run.tags}
    require_matches("tag", (*(self.tags or ()), *self.exclude), tags)
    if self.exclude and not any(map(self.has_tag, tags)):
        raise SummaryStoreError("Every selected tag is also excluded. Exclude less.")
    if self.kinds is None and self.steps is None:
        return
    infos = [i for run in runs for i in View(run, Filter()).infos if self.has_tag(i.tag)]
    require_matches("kind", self.kinds, {info.kind for info in infos})
    infos = [info for info in infos if self.has_kind(info.kind)]
    if infos and self.steps is not None and not any(self.rows(run).infos for run in runs):
        first = min(info.first_step for info in infos)
        last = max(info.last_step for info in infos)
        abandoned = ", or a restart abandoned it" if self.current else ""
        raise SummaryStoreError(
            f"Nothing was written at the selected steps{abandoned}. Steps run from {first} to "
            f"{last}, and a range leaves out its end."
        )


def describe(rows: View) -> Any:
    return rows.infos


def scalar_count(rows: View) -> int:
    return rows.scalar_count


def statistics_positions(rows: View) -> Any:
    return rows._statistics.positions


distinct_steps, last_summaries, list_summaries = View.steps, View.last, View.summaries
list_items, first_nonfinite, is_abandoned = View.items, View.first_nonfinite, View.is_abandoned
scalar_blocks, first_scalar = View.scalar_blocks, View.first_scalar
statistics_blocks, incomplete_summaries = View.statistics_blocks, View.incomplete
torn_calls = View.torn_calls
