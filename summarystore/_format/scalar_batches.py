"""TEMPORARY: the bulk scan moves to `_foreign`.

With the fields that vary blanked out, most records equal an earlier one. Only the first of each
such pattern is packed, or parsed, on its own.
"""

import collections
import functools
import itertools
import struct
from typing import NamedTuple

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._format import dtypes, events, records, scalars, tables
from summarystore._format.framing import FOOTER_BYTES, HEADER_BYTES
from summarystore._format.records import Scalars
from summarystore._format.tables import TableBuilder

_LEAST_RECORDS = 8
_MAX_PAYLOAD_BYTES = 1 << 17
_MAX_PATTERNS = 1 << 14
_TRIES_PER_LENGTH = 6
# Positions in `Layout.formats`.
_TIME, _STEP, _SEQ, _ID, _CLOCK, _ORDER, _BITS = 1, 2, 6, 7, 8, 9, 11


class Taken(NamedTuple):
    """Records that follow each other, in the bytes as in one writer's numbering."""

    first: int
    """Its position among the records that were given."""
    length: int
    writer: str
    first_seq: int


class _Geometry(NamedTuple):
    """Where the fields of a record lie."""

    formats: tuple[str, ...]
    dtypes: tuple[str, ...]
    has_order: bool
    ignores_inf: bool


@functools.lru_cache(maxsize=256)
def _places(geometry: _Geometry) -> tuple[list[int], np.ndarray]:
    """Where each field starts, and a mask that keeps the bits that records have in common."""
    sizes = [struct.calcsize("<" + code) for code in geometry.formats]
    starts = list(itertools.accumulate(sizes, initial=0))
    mask = np.full(starts[-1], 0xFF, np.uint8)
    for number, code in enumerate(geometry.formats):
        if code in "fdQ" or number == _BITS:
            mask[starts[number] : starts[number + 1]] = 0
    mask[starts[_STEP] + 1 : starts[_STEP + 1]] = 0x80
    mask[starts[_ORDER] : starts[_ORDER] + 8 * geometry.has_order] = 0
    return starts, mask


def _geometry(writer: str, record: Scalars) -> _Geometry:
    call, formats = record.call, scalars.layout_of(writer, record).formats
    types = tuple(value.dtype for value in record.values)
    return _Geometry(tuple(formats), types, bool(call.order), call.ignores_inf)


def _examine(payload: bytes) -> tuple[_Geometry, str, Scalars] | None:
    """What a payload holds, if it is laid out just as this release would have done it."""
    try:
        found = events.decode(events.parse_event(payload))
    except CorruptDataError:
        return None
    if found is None or found.type != "scalars" or not isinstance(found.record, Scalars):
        return None
    geometry = _geometry(found.writer, found.record)
    again = scalars.encode(found.writer, found.seq, [found.record])[0][HEADER_BYTES:-FOOTER_BYTES]
    if len(again) != len(payload):
        return None
    differences = np.frombuffer(again, np.uint8) ^ np.frombuffer(payload, np.uint8)
    return (
        None
        if (differences & _places(geometry)[1]).any()
        else (geometry, found.writer, found.record)
    )


class ScalarScan:
    """Adds rows to the tables of one file."""

    def __init__(self, builder: TableBuilder) -> None:
        self._builder = builder
        self._writers: dict[str, int] = {}
        # For each pattern: the writer's number, the context, and the series of each value.
        self._patterns: dict[_Geometry, dict[bytes, list[int]]] = collections.defaultdict(dict)

    def take(self, data: bytes, bounds: np.ndarray, offset: int) -> list[Taken]:
        """Adds some or all of the scalars in the frames `data[bounds[i]:bounds[i + 1]]`.

        `offset` is where `data` starts in the file.
        """
        lengths = np.diff(bounds) - HEADER_BYTES - FOOTER_BYTES
        counts = np.bincount(lengths[lengths <= _MAX_PAYLOAD_BYTES], minlength=1)
        writers, seqs = np.full((2, len(lengths)), -1)
        for length in np.flatnonzero(counts >= _LEAST_RECORDS).tolist():
            left = np.flatnonzero(lengths == length)
            for _ in range(_TRIES_PER_LENGTH):
                if len(left) < _LEAST_RECORDS:
                    break
                starts = bounds[left] + HEADER_BYTES
                payload = data[starts[0] : starts[0] + length]
                if not (first := _may_hold_scalars(payload) and _examine(payload)):
                    left = left[1:]
                    continue
                octets = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, "u1"), length)
                found, *numbered = self._add(first[0], octets[starts], offset + bounds[left])
                writers[left[found]], seqs[left[found]] = numbered
                found[0] = True
                left = left[~found]
        return self._runs(writers, seqs)

    def _add(
        self, geometry: _Geometry, payloads: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of the payloads were added, and the writer and the number of each of those."""
        starts, mask = _places(geometry)
        keys = (payloads & mask).view(f"V{len(mask)}")[:, 0].tolist()
        known = self._patterns[geometry]
        if len(known) > _MAX_PATTERNS:
            known.clear()
        numbers, described = {}, [[-1] * (2 + len(geometry.dtypes))]
        examples = dict(zip(keys, itertools.count()))
        for key, repeats in collections.Counter(keys).items():
            if key not in known and repeats > 1:
                known[key] = self._describe(geometry, payloads[examples[key]].tobytes())
            numbers[key] = len(described) if known.get(key) else 0
            described.append(known.get(key) or described[0])
        lines = np.array(described)[np.fromiter(map(numbers.__getitem__, keys), np.intp, len(keys))]
        seqs = _column(payloads, starts[_SEQ], "<u8")
        found = (lines[:, 0] >= 0) & (seqs < 1 << 62)
        if not found.all():
            payloads, offsets, lines, seqs = (
                payloads[found],
                offsets[found],
                lines[found],
                seqs[found],
            )
        rows = _rows(geometry, payloads)
        rows["offset"], rows["seq"] = offsets[:, None], seqs[:, None]
        rows["context"], rows["series"] = lines[:, 1:2], lines[:, 2:]
        self._builder.add_scalar_rows(rows)
        return found, lines[:, 0], seqs

    def _describe(self, geometry: _Geometry, payload: bytes) -> list[int]:
        found = _examine(payload)
        if found is None or found[0] != geometry:
            return []
        _, writer, (call, values) = found
        series = [self._builder.scalar_series(tag, dtype) for tag, dtype, _, _ in values]
        number = self._writers.setdefault(writer, len(self._writers))
        return [number, self._builder.context_of(call), *series]

    def _runs(self, writers: np.ndarray, seqs: np.ndarray) -> list[Taken]:
        follows = (writers[1:] == writers[:-1]) & (seqs[1:] == seqs[:-1] + 1)
        firsts = np.flatnonzero(np.append(True, ~follows))
        runs = np.stack(
            [firsts, np.diff(firsts, append=len(seqs)), writers[firsts], seqs[firsts]], 1
        )
        names = list(self._writers)
        return [Taken(a, n, names[w], seq) for a, n, w, seq in runs[runs[:, 2] >= 0].tolist()]


def _may_hold_scalars(payload: bytes) -> bool:
    return records.PLUGIN.encode() in payload and b'{"v":' not in payload[:100]


def _column(payloads: np.ndarray, start: int, dtype: str | np.dtype) -> np.ndarray:
    return payloads[:, start : start + np.dtype(dtype).itemsize].copy().view(dtype)[:, 0]


def _rows(geometry: _Geometry, payloads: np.ndarray) -> np.ndarray:
    """A row for each record and value, with the columns that the varying fields give."""
    starts, mask = _places(geometry)
    rows = np.zeros((len(payloads), len(geometry.dtypes)), tables.SCALAR_ROW)
    rows["size"], rows["slot"] = len(mask) + HEADER_BYTES + FOOTER_BYTES, np.arange(rows.shape[1])
    step = np.zeros(len(payloads), np.uint64)
    for number, position in enumerate(range(starts[_STEP] + 1, starts[_STEP + 1])):
        step |= (payloads[:, position] & 0x7F).astype(np.uint64) << np.uint64(7 * number)
    rows["step"] = step.view(np.int64)[:, None]
    fields = [("wall_time", _TIME), ("call", _ID), ("clock", _CLOCK), ("order", _ORDER)]
    for name, field in fields[: 3 + geometry.has_order]:
        rows[name] = _column(payloads, starts[field], rows.dtype[name])[:, None]
    position = starts[_BITS]
    for slot, name in enumerate(geometry.dtypes):
        dtype = dtypes.from_name(name)
        bits = _column(payloads, position, f"<u{dtype.itemsize}")
        values = dtypes.widen(bits.view(dtype))
        rows["bits"][:, slot] = bits
        rows["nonfinite"][:, slot] = (
            np.isnan(values) if geometry.ignores_inf else ~np.isfinite(values)
        )
        position += dtype.itemsize
    return rows
