"""Gathers what a run has lost, from its files and from its catalogue."""

import numpy as np

from summarystore._cached import cached_property
from summarystore._format import records
from summarystore._read import grouping, missing
from summarystore._read.catalog import Catalog
from summarystore._read.loss import INCOMPLETE, TORN, Loss


class RunLosses:
    def __init__(self, catalog: Catalog, *, is_whole: bool) -> None:
        self._catalog, self._is_whole = catalog, is_whole
        self._known: dict[bool, tuple[list[Loss], list[Loss]]] = {}

    def known(self, *, live: bool) -> list[Loss]:
        """With `live`, leaves out what may yet be written."""
        if live not in self._known:
            self._known[live] = self._from_the_index(live)
        damaged, absent = self._known[live]
        noticed = [loss for each in self._catalog.files for loss in tuple(each.file.noticed)]
        known = {(loss.file, loss.tag, loss.step) for loss in damaged} if noticed else ()
        noticed = [loss for loss in noticed if (loss.file, loss.tag, loss.step) not in known]
        noticed.sort(key=lambda loss: (loss.file, loss.start, loss.tag or ""))
        named = {(loss.tag, loss.step) for loss in noticed}
        absent = [x for x in absent if x.reason != INCOMPLETE or (x.tag, x.step) not in named]
        return [*damaged, *noticed, *absent]

    def _from_the_index(self, live: bool) -> tuple[list[Loss], list[Loss]]:
        run, files = self._catalog.run, self._catalog.files
        damaged = [loss for each in files for loss in each.losses]
        damaged += [each.cut_off for each in files if each.cut_off and not live]
        absent = [
            *missing.missing_records(run, files, live=live, whole=self._is_whole),
            *missing.dropped_writes(run, files),
        ]
        if live and self._catalog.hides_incomplete:
            return damaged, absent
        named = {(loss.tag, loss.step) for loss in damaged} | missing.known_to_be_incomplete(files)
        absent[:0] = [loss for loss in self._incomplete if (loss.tag, loss.step) not in named]
        steps = {loss.step for loss in damaged + absent}
        if None not in steps:  # A loss at an unknown step may be what tore any call.
            absent += [loss for loss in self._torn if loss.step not in steps]
        return damaged, absent

    @cached_property
    def _incomplete(self) -> list[Loss]:
        entries, series = self._catalog.all_entries, self._catalog.words.series.values
        found = entries[~entries["complete"]][["file", "series", "step"]].tolist()
        return [self._loss(file, INCOMPLETE, series[n].tag, step) for file, n, step in found]

    @cached_property
    def _torn(self) -> list[Loss]:
        catalog = self._catalog
        entries = catalog.all_entries[catalog.all_entries["torn"]]
        if not len(entries):
            return []
        (calls,) = catalog.columns(entries, "call")
        notes = (n for each in catalog.files for n in each.tables.notes if n.event == records.TORN)
        noted = {call for note in notes if type(call := note.fields.get("call")) is int}
        return [
            self._loss(entries["file"].item(at), TORN, None, entries["step"].item(at))
            for at in np.flatnonzero(grouping.firsts(entries["step"], calls))
            if calls.item(at) not in noted
        ]

    def _loss(self, file: int, reason: str, tag: str | None, step: int) -> Loss:
        name = self._catalog.files[file].file.name
        return Loss(self._catalog.run, name, None, None, reason, tag, step)
