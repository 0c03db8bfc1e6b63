"""Walks through two logs side by side."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from summarystore._analysis import arrays, matching, measures
from summarystore._analysis.results import Difference, Unmatched
from summarystore._analysis.tolerance import Tolerance
from summarystore._errors import CorruptDataError
from summarystore._read import LogReader, Loss, Summary
from summarystore._read.measures import Columns
from summarystore._read.selection import Selection, require_matches

Finding = Difference | tuple[int, Unmatched]
"""A difference, or a write with the side that has it: 0 for a and 1 for b."""

_EXACT_IN_FLOAT64 = 2.0**53


class Comparison:
    """Matches runs by name, or only the two that `pair` names.

    Raises:
        SummaryStoreError: A filter matches nothing in either log.
    """

    def __init__(
        self,
        readers: tuple[LogReader, LogReader],
        selection: Selection,
        tolerance: Tolerance,
        pair: tuple[str, str] | None = None,
    ) -> None:
        self.compared = 0
        self._readers, self._selection, self._tolerance = readers, selection, tolerance
        self._unreadable: list[Loss] = []
        self._runs = [set(reader.runs()) for reader in readers]
        if pair:
            for run, reader in zip(pair, readers, strict=True):
                reader.tags(run)  # Raises the reader's own error for a run that is not there.
            self._pairs = [pair]
        else:
            names = sorted(self._runs[0] | self._runs[1])
            require_matches("run", selection.runs, names)
            self._pairs = [(run, run) for run in names if selection.has_run(run)]
        selection.check([side for pair in self._pairs for side in self._sides(pair) if side])

    def _sides(self, pair: tuple[str, str]) -> list[tuple[LogReader, str] | None]:
        sides = zip(self._readers, pair, self._runs, strict=True)
        return [(reader, run) if run in runs else None for reader, run, runs in sides]

    @property
    def losses(self) -> list[Loss]:
        """Those of both logs, each saying which it is in."""
        found, in_any_run = [], dataclasses.replace(self._selection, runs=None)
        for side, reader in enumerate(self._readers):
            runs = {pair[side] for pair in self._pairs}
            found += [
                dataclasses.replace(loss, reason=f"{loss.reason} (in {'AB'[side]})")
                for loss in in_any_run.relevant(reader.losses)
                if loss.run in runs
            ]
        known = {(loss.run, loss.tag, loss.step) for loss in found}
        found += [loss for loss in self._unreadable if (loss.run, loss.tag, loss.step) not in known]
        return list(dict.fromkeys(found))

    def findings(self) -> Iterator[Finding]:
        """Run by run, and step by step. Differences come in execution order."""
        for pair in self._pairs:
            views = [side and self._selection.view(*side) for side in self._sides(pair)]
            summaries = [view.summaries() if view else () for view in views]
            for window in matching.windows(*views):
                a, b = window
                paired = matching.pairs(a, b) if a and b else (np.zeros(0, np.intp),) * 2
                for side, rows in enumerate(window):
                    if rows and len(paired[side]) < len(rows["step"]):
                        rest = np.delete(np.arange(len(rows["step"])), paired[side])
                        yield from (
                            (side, w) for w in _writes(pair[side], matching.take(rows, rest))
                        )
                if a and b:
                    a, b = matching.take(a, paired[0]), matching.take(b, paired[1])
                    yield from self._differences(pair[0], a, b, summaries)

    def _differences(
        self, run: str, a: Columns, b: Columns, summaries: Sequence[Sequence[Summary]]
    ) -> Iterator[Difference]:
        distances = measures.distances(a, b, self._tolerance)
        has_arrays = ~a["alone"] & ~b["alone"]
        is_same_number = (
            a["scalar"] & b["scalar"] & (a["min"] == b["min"]) & (abs(a["min"]) < _EXACT_IN_FLOAT64)
        )
        suspects = np.flatnonzero(np.where(has_arrays, ~is_same_number, distances.any(axis=1)))
        before = self.compared
        writes = (_writes(run, matching.take(rows, suspects)) for rows in (a, b))
        for row, write, other in zip(suspects.tolist(), *writes, strict=True):
            self.compared = before + row + 1
            if has_arrays[row]:
                first, second = summaries[0][a["summary"][row]], summaries[1][b["summary"][row]]
                try:
                    gap = arrays.compare(first, second, self._tolerance)
                except CorruptDataError as error:
                    lost = Loss(run, None, None, None, str(error), write.tag, write.step)
                    self._unreadable.append(error.loss or lost)
                    continue
                # Equal histograms can come from data with other bounds, or with NaNs.
                if not gap and first.source_shape is not None:
                    gap = measures.gap(distances[row])
            else:
                gap = measures.gap(distances[row])
            if gap:
                yield Difference(run, write.tag, write.step, write.at or other.at, *gap)
        self.compared = before + len(distances)


def _writes(run: str, rows: Columns) -> Iterator[Unmatched]:
    for write in zip(
        rows["tag"].tolist(), rows["step"].tolist(), matching.positions(rows), strict=True
    ):
        yield Unmatched(run, *write)
