"""What a run holds under each tag, in brief."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from summarystore._read import grouping
from summarystore._read.catalog import Catalog
from summarystore._read.grouping import LAST_STEP


@dataclasses.dataclass(frozen=True)
class TagInfo:
    """The summaries of one kind under one tag.

    Of the `count` summaries, `repeated` have the step and `at` of an earlier one, and `nonfinite`
    hold a NaN, or an Inf unless they were written to ignore it (`ignores_inf`). `size_bytes` is
    what they take in the log, and `at_ndim` the length of their longest `at`.
    """

    run: str
    tag: str
    kind: str
    count: int
    first_step: int
    last_step: int
    repeated: int
    nonfinite: int
    size_bytes: int
    at_ndim: int = 0
    ignores_inf: bool = False


class Totals:
    """Adds up tallies by the number of a group, which becomes one `TagInfo`."""

    def __init__(self, groups: int) -> None:
        self._columns = {
            "count": (np.add, np.zeros(groups, np.int64)),
            "first_step": (np.minimum, np.full(groups, LAST_STEP)),
            "last_step": (np.maximum, np.full(groups, ~LAST_STEP)),
            "repeated": (np.add, np.zeros(groups, np.int64)),
            "nonfinite": (np.add, np.zeros(groups, np.int64)),
            "size": (np.add, np.zeros(groups)),
            "at_ndim": (np.maximum, np.zeros(groups, np.int64)),
            "ignores_inf": (np.maximum, np.zeros(groups, np.int64)),
        }

    def add(self, groups: np.ndarray, tallies: Mapping[str, np.ndarray]) -> None:
        for name, (combine, totals) in self._columns.items():
            combine.at(totals, groups, tallies[name].astype(totals.dtype))

    def infos(self, run: str, tag_and_kind: Callable[[int], tuple[str, str]]) -> list[TagInfo]:
        used = np.flatnonzero(self._columns["count"][1])
        columns = [totals[used].astype(np.int64).tolist() for _, totals in self._columns.values()]
        return [
            TagInfo(run, *tag_and_kind(group), *numbers, ignores_inf=bool(ignores_inf))  # type: ignore[misc]
            for group, *numbers, ignores_inf in zip(used.tolist(), *columns, strict=True)
        ]


def of_entries(catalog: Catalog, numbers: np.ndarray) -> list[tuple[TagInfo, int]]:
    """For each tag and kind among these entries: its description, and its last entry."""
    words, entries = catalog.words, catalog.entries.take(numbers)
    steps, context = entries["step"], entries["context"]
    pairs, groups = grouping.distinct(words.tag_and_kind_of[entries["series"]])
    totals, last = Totals(len(pairs)), np.full(len(pairs), -1)
    tallies = {
        "count": np.ones(len(entries), bool),
        "first_step": steps,
        "last_step": steps,
        "repeated": ~grouping.firsts(groups, words.at_of[context], steps),
        "nonfinite": entries["nonfinite"],
        "size": entries["size"],
        "at_ndim": words.at_ndim_of[context],
        "ignores_inf": words.ignores_inf_of[context],
    }
    totals.add(groups, tallies)
    np.maximum.at(last, groups, numbers.astype(last.dtype))
    infos = totals.infos(catalog.run, lambda group: words.tags_and_kinds.values[pairs[group]])
    return list(zip(infos, last[last >= 0].tolist(), strict=True))
