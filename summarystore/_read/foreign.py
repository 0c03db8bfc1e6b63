"""Puts other writers' values in a file's tables.

They share the tables of our own records. An array's `array` line describes it, and a value's `size`
is its share of the record.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from summarystore._foreign import Dashboard, Description, Dialect, Number, Refused, ScalarSieve
from summarystore._format import records
from summarystore._format.table_builder import TableBuilder
from summarystore._format.tables import NO_LINE, Tables
from summarystore._kinds import dialects
from summarystore._read import foreign_body
from summarystore._read.body import Body
from summarystore._read.embeddings import EmbeddingBody
from summarystore._read.files import EventFile
from summarystore._read.foreign_body import ValueRef
from summarystore._read.loss import Loss
from summarystore._read.projector import ProjectorFile
from summarystore._salvage.scan import Batch

_MAX_ROW_BYTES = (1 << 32) - 1
_SCALAR = dialects.KINDS[Dashboard.SCALARS].kind


class ForeignRows:
    """Adds the rows for one file."""

    def __init__(self, tables: TableBuilder, dialect: Dialect, file_name: str) -> None:
        self.dialect = dialect
        self._tables = tables
        self._sieve = ScalarSieve(dialect)
        self._sieve_lines = np.zeros(0, np.uint32)
        self._meshes: dict[str, tuple[int, int, set[int]]] = {}
        self._salt = int(tables.foreign_job, 16)

    def add_plain_scalars(self, batch: Batch) -> Sequence[int]:
        """Takes what it quickly can from the batch, and gives the numbers of the other records."""
        count, points = len(batch.bounds) - 1, self._sieve.sift(batch)
        if points is None:
            return range(count)
        if new := self._sieve.series[len(self._sieve_lines) :]:
            lines = [self._tables.series(tag, _SCALAR, dtype) for tag, dtype in new]
            self._sieve_lines = np.append(self._sieve_lines, np.array(lines, np.uint32))
        offsets, series = batch.offset + points.start, self._sieve_lines[points.series]
        sizes = np.diff(batch.bounds)[points.record]
        self._tables.add_foreign_scalars(
            offsets, 0, points.step, points.wall_time, series, ~points.finite, points.bits, sizes
        )
        left = np.ones(count, bool)
        left[points.record] = False
        return np.flatnonzero(left).tolist()

    def add(self, offset: int, size: int, event: Any) -> list[Refused]:
        """Adds the values of one event, and returns those that it could not."""
        tables, step, wall_time = self._tables, event.step, event.wall_time
        refused, shares = [], _shares(event, size)
        for found in self.dialect.describe(event):
            if isinstance(found, Number):
                series = tables.series(found.tag, _SCALAR, found.dtype)
                bits = int.from_bytes(found.bits, "little")
                shared = offset, found.position, step, wall_time
                tables.add_foreign_scalar(
                    *shared, series, not found.finite, bits, shares[found.position]
                )
            elif isinstance(found, Description):
                shared = offset, found.position, step, wall_time
                self._add_array(shared, size, shares[found.position], found)
            elif isinstance(found, Refused):
                refused.append(found)
            else:
                fields = {"event": records.RESTART, "step": step, "offset": offset}
                tables.add_note(records.Note(wall_time, fields, tables.foreign_job))
        return refused

    def _add_array(
        self, shared: tuple[int, int, int, float], size: int, share: int, found: Description
    ) -> None:
        offset, _, step, _ = shared
        group = self._salt ^ (offset + max(0, found.position))
        count = total = 1
        if found.part:
            group = self._mesh_group(found, step, group)
            # Where the writer does not say what belongs to a mesh, its vertices complete it.
            count, total = (1, found.parts) if found.parts else (int(found.part == 1), 1)
        # A mesh's parts differ in dtype, yet must share a series.
        kind = dialects.KINDS[found.dashboard].kind
        series = self._tables.series(found.tag, kind, "" if found.part else found.dtype)
        nonfinite = bool(found.stats and found.stats.nan_count + found.stats.inf_count)
        line = self._tables.line(foreign_body.line_of(found, size - share))
        row = (*shared, series, nonfinite, share, line, group, found.part, count, total)
        self._tables.add_foreign_value(*row)

    def _mesh_group(self, found: Description, step: int, fresh: int) -> int:
        """TensorFlow writes a mesh's parts as separate events. They are joined like chunks."""
        mesh = self._meshes.get(found.tag)
        if mesh is None or mesh[0] != step or found.part in mesh[2]:
            mesh = self._meshes[found.tag] = step, fresh, set()
        mesh[2].add(found.part)
        return mesh[1]


def _shares(event: Any, size: int) -> list[int]:
    """Divides the bytes of a record among its values, by the size of each."""
    values = event.summary.value
    if len(values) < 2:
        return [size]
    ends = list(itertools.accumulate((value.ByteSize() + 2 for value in values), initial=0))
    return [b - a for a, b in itertools.pairwise(size * end // ends[-1] for end in ends)]


def embedding_tables(config: EventFile, *, check: bool) -> tuple[Tables, tuple[Loss, ...]]:
    """A row for each embedding of a projector's configuration, with its number as its offset.

    With `check`, their files are read, and what is wrong with them is given too.
    """
    assert isinstance(config, ProjectorFile)
    tables = TableBuilder(config.name)
    losses: list[Loss] = []
    kind, salt = dialects.KINDS[Dashboard.PROJECTOR].kind, int(tables.foreign_job, 16)
    for number, embedding in enumerate(config.embeddings):
        series = tables.series(embedding.tag, kind, embedding.dtype)
        size = min(embedding.size_bytes, _MAX_ROW_BYTES)
        row = number, 0, embedding.step, 0.0, series, False, size, NO_LINE, salt ^ number
        tables.add_foreign_value(*row, 0, 1, 1)
        losses += EmbeddingBody(config, number).check() if check else ()
    return tables.build(), tuple(dict.fromkeys(losses))


def body(step: int, series: tuple[str, str, str], refs: Sequence[ValueRef], complete: bool) -> Body:
    """What reads the summary whose rows these are."""
    file, offset, *_ = refs[0]
    if isinstance(file, ProjectorFile):
        return EmbeddingBody(file, offset)
    return foreign_body.ForeignBody(step, series, refs, complete)
