"""Reads the scalars in a batch of records with numpy, many at a time.

Most records of most logs hold only scalars, and parsing each with protobuf is several times
slower than this. After its time and step, such a record repeats the same bytes for every point of
its tags, except for the numbers themselves and, in ours, a few counters. With those blanked out,
what remains is the record's template. Each distinct template is parsed once in the ordinary way,
and the varying fields of all its records are then gathered as columns.

Nothing here has to be right about how writers lay out their records. Where the varying fields lie
is a guess, which is tested for each template: the blanks are filled with known bytes, and the
ordinary parser must find exactly those. A record that fails is left to the `Scanner`.
"""

import collections
import dataclasses
import itertools
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._foreign import Dashboard, Dialect, Number
from summarystore._format import dtypes, events, records, tables
from summarystore._format.framing import FOOTER_BYTES, HEADER_BYTES
from summarystore._format.records import Scalars
from summarystore._format.tables import Context, TableBuilder
from summarystore._salvage.evidence import fields_in
from summarystore._salvage.frames import Batch

_MIN_RECORDS = 8
_MIN_PAYLOAD_BYTES = 19
_MAX_PAYLOAD_BYTES = 1 << 17
_MAX_REMEMBERED_BYTES = 16 << 20
_TRIES_PER_LENGTH = 6
# The first bytes of an event's fields.
_TIME_KEY, _STEP_KEY, _SUMMARY_KEY = 0x09, 0x10, 0x2A
# The numbers of the fields that can hold a scalar, in a value and in its tensor.
_SIMPLE_VALUE, _TENSOR, _TENSOR_DATA = 2, 8, (4, 5, 6)
# The header of our scalars has these columns, of 8 bytes each, from this byte on.
_COUNTERS, _COUNTERS_AT = ("seq", "call", "clock", "order"), 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScalarRun:
    """Consecutive records of one of our writers, which lie from `start` to `end` in the file."""

    writer: str
    first_seq: int
    count: int
    start: int
    end: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class _VaryingFields:
    """Where the fields that vary lie, in the part of a payload that follows its time and step."""

    blanks: tuple[tuple[int, int], ...]
    """The start and end of every one of them."""
    numbers: tuple[tuple[int, str], ...]
    """The start and dtype of each scalar's exact bits."""
    counters: tuple[tuple[int, str], ...] = ()
    """The start and name of each of `_COUNTERS` that the record has. Only ours have any."""
    ignores_inf: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ParsedScalars:
    """What the ordinary parser found in a record. Another writer's has no `call` or `writer`."""

    varying: _VaryingFields
    tags: Sequence[str]
    call: records.Call | None = None
    writer: str = ""


class ScalarScanner:
    """Adds rows of scalars to the tables of one file."""

    def __init__(self, builder: TableBuilder, dialect: Dialect) -> None:
        self._builder, self._dialect = builder, dialect
        self._writers = {"": 0}  # Writers are numbered so that a column can hold them.
        self._templates: dict[_VaryingFields, dict[bytes, list[int]]] = {}
        """What `_describe` gave for each template."""
        self._remembered_bytes = 0

    def take(self, batch: Batch) -> Sequence[int | ScalarRun]:
        """Add the rows of as many records as possible, and return what the caller must still see.

        That is, in file order, the number within the batch of each record that was not taken, and
        the runs of our own records that were, because their sequence numbers need following.
        """
        if len(batch.bounds) <= 2 * _MIN_RECORDS:
            return range(len(batch.bounds) - 1)
        data, bounds = np.frombuffer(batch.data, np.uint8), np.array(batch.bounds)
        starts, ends = bounds[:-1] + HEADER_BYTES, bounds[1:] - FOOTER_BYTES
        fits = (ends - starts >= _MIN_PAYLOAD_BYTES) & (ends - starts <= _MAX_PAYLOAD_BYTES)
        steps, rests = _read_steps(data, starts, fits & (data[starts] == _TIME_KEY))
        lengths = np.where(rests > 0, ends - rests, 0).clip(0)
        writers, seqs = np.full((2, len(starts)), -1)

        counts = np.bincount(lengths)
        for length in (np.flatnonzero(counts[1:] >= _MIN_RECORDS) + 1).tolist():
            left = np.flatnonzero(lengths == length)
            for _ in range(_TRIES_PER_LENGTH):
                if len(left) < _MIN_RECORDS:
                    break
                first = self._parse(batch.data[rests[left[0]] : ends[left[0]]])
                if first is None:
                    left = left[1:]
                    continue
                matrix = _gather(data, rests[left], f"V{length}").view(np.uint8).reshape(-1, length)
                described = self._match(first.varying, matrix)
                is_taken = described[:, 0] >= 0
                taken, described = left[is_taken], described[is_taken]

                rows = _rows(first.varying, data, rests[taken])
                rows["offset"] = batch.offset + bounds[taken, None]
                rows["size"] = bounds[taken + 1, None] - bounds[taken, None]
                rows["step"] = steps[taken, None]
                rows["wall_time"] = _gather(data, starts[taken] + 1, "<f8")[:, None]
                rows["context"], rows["series"] = described[:, 1:2], described[:, 2:]
                if not first.writer:
                    rows["seq"], rows["clock"] = tables.FOREIGN, rows["wall_time"]
                self._builder.add_scalar_rows(rows)
                writers[taken], seqs[taken] = described[:, 0], rows["seq"][:, 0]
                left = left[1:][~is_taken[1:]]
        return list(self._remainder(writers, seqs, batch.offset + bounds))

    def _match(self, varying: _VaryingFields, matrix: np.ndarray) -> np.ndarray:
        """Return what `_describe` says of each row's template, or -1 where it says nothing."""
        is_possible = np.ones(len(matrix), bool)
        for start, _ in varying.counters[:1]:
            is_possible = matrix[:, start + 7] < 0x40  # The ordinary parser bounds `seq`.
        for start, end in varying.blanks:
            matrix[:, start:end] = 0
        templates = matrix.view(f"V{matrix.shape[1]}")[:, 0].tolist()
        if self._remembered_bytes > _MAX_REMEMBERED_BYTES:
            self._templates, self._remembered_bytes = {}, 0
        known = self._templates.setdefault(varying, {})
        # Number the distinct templates as they come.
        numbers: dict[bytes, int] = collections.defaultdict(itertools.count().__next__)
        numbered = np.fromiter(map(numbers.__getitem__, templates), np.intp, len(templates))
        unknown = [-1] * (2 + len(varying.numbers))
        for template, repeats in zip(numbers, np.bincount(numbered).tolist(), strict=True):
            if template not in known and repeats > 1:  # Testing a lone record would save nothing.
                known[template] = self._describe(varying, template) or unknown
                self._remembered_bytes += len(template)
        described = np.array([known.get(template, unknown) for template in numbers])[numbered]
        described[~is_possible] = unknown
        return described

    def _describe(self, varying: _VaryingFields, template: bytes) -> list[int] | None:
        """Test a template, and return its writer's number, its context and each value's series."""
        probe = bytearray(template)
        for start, end in varying.blanks:
            # Bytes below 0x40 make a finite number and a possible `seq`.
            probe[start:end] = bytes(1 + position % 0x3F for position in range(start, end))
        parsed = self._parse(bytes(probe))
        if parsed is None or parsed.varying != varying:
            return None
        builder, call = self._builder, parsed.call
        return [
            self._writers.setdefault(parsed.writer, len(self._writers)),
            builder.context_of(call) if call else builder.context(Context(job=builder.foreign_job)),
            *map(builder.scalar_series, parsed.tags, (dtype for _, dtype in varying.numbers)),
        ]

    def _parse(self, rest: bytes) -> _ParsedScalars | None:
        """Parse the end of a payload, if it holds only scalars, and each where it is expected."""
        if rest[0] != _SUMMARY_KEY:
            return None
        try:
            event = events.parse_event(rest)
            ours = events.decode(event)
        except CorruptDataError:
            return None
        values = event.summary.value
        if len(event.ListFields()) != 1 or not values:
            return None
        # These are the numbers that stock TensorBoard reads. Ours have exact copies in the header.
        blanks = list(_stock_numbers(rest))
        if len(blanks) != len(values):
            return None
        plugin = values[0].metadata.plugin_data
        if ours is not None:
            if ours.type != "scalars" or not isinstance(ours.record, Scalars):
                return None
            return _locate_ours(rest, plugin.content, ours, ours.record, blanks)

        # A tensor that does not name its plugin depends on the records before it.
        names_itself = values[0].HasField("simple_value") or plugin.plugin_name == Dashboard.SCALARS
        if len(values) > 1 or not names_itself:
            return None
        (number,), ((start, end),) = self._dialect.describe(event), blanks
        if not isinstance(number, Number) or number.dtype not in ("float32", "float64"):
            return None
        varying = _VaryingFields(blanks=tuple(blanks), numbers=((start, number.dtype),))
        is_there = rest[start:end] == number.bits
        return _ParsedScalars(varying=varying, tags=[number.tag]) if is_there else None

    def _remainder(
        self, writers: np.ndarray, seqs: np.ndarray, offsets: np.ndarray
    ) -> Iterator[int | ScalarRun]:
        """`writers` is -1 for a record that was not taken, and 0 for another writer's that was."""
        follows = (writers[1:] > 0) & (writers[1:] == writers[:-1]) & (seqs[1:] == seqs[:-1] + 1)
        firsts = np.flatnonzero(np.append(True, ~follows))
        runs = np.stack([firsts, np.append(firsts[1:], len(seqs)), writers[firsts]], axis=1)
        names = list(self._writers)
        for first, end, writer in runs[writers[firsts] != 0].tolist():
            if writer < 0:
                yield first
            else:
                yield ScalarRun(
                    writer=names[writer],
                    first_seq=seqs.item(first),
                    count=end - first,
                    start=offsets.item(first),
                    end=offsets.item(end),
                )


def _stock_numbers(rest: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each field of a summary's values that could hold a number."""
    for summary in fields_in(rest):
        for value in fields_in(rest, summary.start, summary.end, limit=len(rest)):
            for field in fields_in(rest, value.start, value.end):
                if field.number == _SIMPLE_VALUE:
                    yield field.start, field.end
                elif field.number == _TENSOR:
                    inner = fields_in(rest, field.start, field.end)
                    yield from ((f.start, f.end) for f in inner if f.number in _TENSOR_DATA)


def _locate_ours(
    rest: bytes, header: bytes, ours: events.Decoded, record: Scalars, blanks: list[tuple[int, int]]
) -> _ParsedScalars | None:
    """Find the counters near the start of the header, and the scalars' bits at its end."""
    call, header_at = record.call, rest.find(header)
    counted = struct.pack("<QQd", ours.seq, call.id, call.clock)
    counted += struct.pack("<q", call.order[0]) if call.order else b""
    bits = b"".join(value.bits for value in record.values)
    counted_at, bits_at = header_at + _COUNTERS_AT, header_at + len(header) - len(bits)
    if not (rest.startswith(counted, counted_at) and rest.startswith(bits, bits_at)):
        return None
    numbers, position = [], bits_at
    for value in record.values:
        numbers.append((position, value.dtype))
        position += len(value.bits)
    varying = _VaryingFields(
        blanks=(*blanks, (counted_at, counted_at + len(counted)), (bits_at, position)),
        numbers=tuple(numbers),
        counters=tuple((counted_at + 8 * n, _COUNTERS[n]) for n in range(len(counted) // 8)),
        ignores_inf=call.ignores_inf,
    )
    tags = [value.tag for value in record.values]
    return _ParsedScalars(varying=varying, tags=tags, call=call, writer=ours.writer)


def _gather(data: np.ndarray, starts: np.ndarray, dtype: str | np.dtype) -> np.ndarray:
    """Copy the value of `dtype` that begins at each of these bytes."""
    count = len(data) - np.dtype(dtype).itemsize + 1
    return np.ndarray(count, dtype, data, strides=(1,))[starts]


def _read_steps(
    data: np.ndarray, starts: np.ndarray, has_time: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the step of each payload and where its next field begins, or 0 if that is unknown."""
    steps, rests = np.zeros(len(starts), np.uint64), np.where(has_time, starts + 9, 0)
    reading = np.flatnonzero(has_time & (data[rests] == _STEP_KEY))  # A step of 0 may be left out.
    rests[reading] += 1
    for shift in range(0, 70, 7):  # It is a varint: seven bits in each of up to ten bytes.
        byte = data[rests[reading]]
        steps[reading] |= (byte & 0x7F).astype(np.uint64) << np.uint64(shift)
        rests[reading] += 1
        reading = reading[byte >= 0x80]
    rests[reading] = 0
    return steps.view(np.int64), rests


def _rows(varying: _VaryingFields, data: np.ndarray, rests: np.ndarray) -> np.ndarray:
    """Make a row for each record and value, with the columns that the varying fields give."""
    rows = np.zeros((len(rests), len(varying.numbers)), tables.SCALAR_ROW)
    rows["slot"] = np.arange(len(varying.numbers))
    for start, name in varying.counters:
        rows[name] = _gather(data, rests + start, rows.dtype[name])[:, None]
    for slot, (start, name) in enumerate(varying.numbers):
        dtype = dtypes.from_name(name)
        bits = _gather(data, rests + start, f"<u{dtype.itemsize}")
        values = dtypes.widen(bits.view(dtype))
        nonfinite = np.isnan(values) if varying.ignores_inf else ~np.isfinite(values)
        rows["bits"][:, slot], rows["nonfinite"][:, slot] = bits, nonfinite
    return rows
