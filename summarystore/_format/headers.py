"""The JSON in which a record's header, and the lines of the index, describe what is stored.

Each JSON object is a type here, whose annotations are its specification: `parse` refuses whatever
does not fit them. Limits that involve several members are checked where a header becomes one of
the types of `records`, in the methods named `to_...`.
"""

import functools
import json
import math
import struct
import sys
from typing import Annotated, Any, NoReturn, Self, TypeVar

import msgspec
from msgspec import Meta

from summarystore._errors import CorruptDataError
from summarystore._format import records
from summarystore._format.boxes import Shape
from summarystore._format.dtypes import TEXT
from summarystore._format.framing import Buffer
from summarystore._format.records import UNCOUNTED, Array, Box, Call, Frozen, Note, Source
from summarystore._format.stats import Measures, Stats

_T = TypeVar("_T")

FEW_CURVES = 64
"""Up to so many curves of one array are copied into the index, and for stock TensorBoard."""

_MAX_RANK = 64
_MAX_ELEMENTS = 1 << 62
# No stored byte stands behind the shape of an empty array, so these bound what it may claim.
_MAX_EMPTY_PRODUCT = 1 << 56  # Beyond this, numpy cannot make even an empty array of every dtype.
_MAX_EMPTY_ITEMS = 1 << 16

Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Seq = Annotated[int, Meta(ge=0, lt=1 << 62)]
Host = Annotated[int, Meta(ge=0, lt=1 << 32)]
SummaryCount = Annotated[int, Meta(ge=UNCOUNTED, lt=1 << 31)]
HexId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
Ascii = Annotated[str, Meta(pattern=r"\A[\x00-\x7f]*\Z")]
Lengths = Annotated[tuple[Count, ...], Meta(max_length=_MAX_RANK)]

MALFORMED = ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error
"""What code that takes untrusted bytes apart can raise. `parsing` makes it one error."""


class parsing:
    """A context that turns each of `MALFORMED` into a `CorruptDataError` which blames `what`.

    Reading one chunk enters it several times, and a class is quicker than a generator.
    """

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, MALFORMED):
            raise CorruptDataError(f"{self._what} is malformed ({error!r:.300})") from None


def parse(text: Buffer, expected: type[_T]) -> _T:
    """Parse JSON as a value of the type `expected`.

    Raises:
        ValueError: It is not JSON, or does not fit the type.
    """
    try:
        try:
            return _decoder(expected).decode(text)  # type: ignore[arg-type]
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # msgspec refuses lone surrogates. Python uses them for file names that are not UTF-8,
            # so the names of items may have them.
            value = json.loads(str(text, "utf-8"), parse_constant=_refuse, parse_float=_finite)
            return msgspec.convert(value, expected)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from None


_decoder = functools.cache(msgspec.json.Decoder)


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text:.40} is not a finite number")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse(text)


def parse_json(text: Buffer) -> Any:
    """Parse JSON of no particular type, or raise `CorruptDataError`."""
    with parsing("a header"):
        return parse(text, object)


_encode_any = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def to_json(value: object) -> bytes:
    """Encode what a user chose, such as names or attributes, as ASCII JSON on one line.

    Unlike `dump`, this keeps lone surrogates, and refuses NaN and Inf.
    """
    return _encode_any(value).encode()


dump = msgspec.json.Encoder(enc_hook=lambda numpy_scalar: numpy_scalar.item()).encode
"""Encode one of the header types, ten times as fast as `to_json` would."""


def check_shape(shape: Shape) -> Shape:
    """Return `shape`, or raise ValueError if it has more elements than the format allows."""
    if math.prod(filter(None, shape)) > (_MAX_ELEMENTS if all(shape) else _MAX_EMPTY_PRODUCT):
        raise ValueError(f"the shape {shape!r:.80} is beyond the format's limit")
    return shape


class Header(Frozen, frozen=True, kw_only=True):
    """The members that the header of every type of record has."""

    v: int
    writer: Ascii
    seq: Seq
    type: str


def header(
    writer: str, seq: int, record_type: str, members: bytes = b"", version: int = records.VERSION
) -> bytes:
    """Return a record's header. `members` is a JSON object of what its type adds to `Header`."""
    return b'{"v":%d,"writer":"%b","seq":%d,"type":"%b"%b' % (
        version,
        writer.encode(),
        seq,
        record_type.encode(),
        b"," + members[1:] if members else b"}",
    )


class CallHeader(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A `Call` without its step and wall time, which are the event's own."""

    job: HexId
    id: HexId
    count: SummaryCount
    order: tuple[Int64, ...]
    at: tuple[Int64, ...] = ()
    host: Host = 0
    clock: float | None = None
    ignores_inf: bool = False

    @classmethod
    def of(cls, call: Call) -> Self:
        has_own_clock = call.clock != call.wall_time and math.isfinite(call.clock)
        return cls(
            job=call.job,
            id=f"{call.id:016x}",
            count=call.count,
            order=call.order,
            at=call.at,
            host=call.host,
            clock=call.clock if has_own_clock else None,
            ignores_inf=bool(call.ignores_inf),
        )

    def to_call(self, step: int, wall_time: float) -> Call:
        return Call(
            job=self.job,
            id=int(self.id, 16),
            count=self.count,
            step=step,
            wall_time=wall_time,
            clock=wall_time if self.clock is None else self.clock,
            order=self.order,
            at=self.at,
            host=self.host,
            ignores_inf=self.ignores_inf,
        )


class Series(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """The fields of `Array` by which readers select."""

    tag: str
    kind: str
    dtype: str
    member: str = ""
    members: tuple[str, ...] = ()
    curves: Annotated[int, Meta(ge=0, le=FEW_CURVES)] = 0
    lanes: Annotated[int, Meta(ge=0, le=(1 << 31) - 1)] = 0
    """A count of curves that `curves` cannot hold. A reader that ignores it still has the array."""

    @property
    def curve_count(self) -> int:
        return self.curves or self.lanes

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(
            tag=array.tag,
            kind=array.kind,
            dtype=array.dtype,
            member=array.member,
            members=array.members,
            curves=array.curves if array.curves <= FEW_CURVES else 0,
            lanes=array.curves if array.curves > FEW_CURVES else 0,
        )


@functools.lru_cache(maxsize=1 << 14)
def series_json(series: Series) -> bytes:
    return to_json(msgspec.to_builtins(series))


class SourceHeader(Frozen, frozen=True, kw_only=True):
    shape: Lengths
    dtype: Ascii


class ArrayHeader(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """The fields of `Array` that are neither its call nor its `Series`."""

    shape: Lengths
    batch: bool = False
    attrs: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    source: SourceHeader | None = None

    def checked(self) -> Self:
        """Return the header as version 2 has it, or raise ValueError if it is beyond a limit."""
        check_shape(self.shape)
        if self.source is None and "source_shape" in self.attrs:  # Version 1 has the source there.
            attrs = dict(self.attrs)
            source = {"shape": attrs.pop("source_shape"), "dtype": attrs.pop("source_dtype", "")}
            return self.replace(attrs=attrs, source=parse(to_json(source), SourceHeader)).checked()
        if self.source is not None:
            check_shape(self.source.shape)
        return self

    def to_array(self, call: Call, series: Series) -> Array:
        checked, shape = self.checked(), self.shape
        if series.curve_count > math.prod(shape):
            raise ValueError(f"the shape {shape} cannot hold {series.curve_count} curves")
        batch = bool(self.batch and shape and series.dtype != TEXT)
        if batch and shape[0] > _MAX_EMPTY_ITEMS and not all(shape):
            raise ValueError(
                f"it claims {shape[0]} items in the empty shape {shape}, which is too many"
            )
        source = checked.source
        return Array(
            call=call,
            tag=series.tag,
            kind=series.kind,
            dtype=series.dtype,
            shape=shape,
            batch=batch,
            attrs=checked.attrs,
            member=series.member,
            members=series.members,
            source=None if source is None else Source(shape=source.shape, dtype=source.dtype),
            curves=series.curve_count,
        )


class StatsHeader(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """The `Measures` of a box. Integer bounds are strings, which JavaScript does not round."""

    min: float | int | str | None = None
    max: float | int | str | None = None
    mean: float | None = None
    rms: float | None = None
    zeros: Count | None = None
    nan: Count | None = None
    inf: Count | None = None
    first: tuple[Count, ...] | None = None

    @classmethod
    def of(cls, measures: Measures) -> Self:
        stats = measures.stats
        is_integer = isinstance(stats.min, int)
        has_nonfinite = stats.nan_count or stats.inf_count
        return cls(
            min=str(stats.min) if is_integer else stats.min,
            max=str(stats.max) if is_integer else stats.max,
            mean=stats.mean,
            rms=measures.rms,
            zeros=measures.zero_count,
            nan=stats.nan_count if has_nonfinite else None,
            inf=stats.inf_count if has_nonfinite else None,
            first=stats.first_nonfinite,
        )

    def to_measures(self) -> Measures:
        low = int(self.min) if isinstance(self.min, str) else self.min
        high = int(self.max) if isinstance(self.max, str) else self.max
        if (low, high, self.mean, self.rms) != (None, None, None, None):
            for number in low, high, self.mean:
                if number is None or abs(number) > sys.float_info.max:
                    raise ValueError("the statistics are not finite")
        stats = Stats(
            min=low,
            max=high,
            mean=self.mean,
            nan_count=self.nan or 0,
            inf_count=self.inf or 0,
            first_nonfinite=self.first,
        )
        return Measures(stats=stats, rms=self.rms, zero_count=self.zeros)


class BoxHeader(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A `Box` without its start and names, so that the images of a batch share a line."""

    size: Lengths
    codec: Ascii
    extent: Lengths | None = None
    stats: StatsHeader | None = None
    start: Lengths | None = None
    """Only version 1 has the start here."""
    names: tuple[str, ...] | None = None
    """Only version 1 has the names here."""
    data: bytes | None = None
    """In the index, a copy of the chunk's data if that is small."""

    @property
    def measures(self) -> Measures | None:
        """The box's statistics. Raises `CorruptDataError` if they are impossible."""
        with parsing("a chunk's header"):
            return None if self.stats is None else self.stats.to_measures()

    def to_box(self, array: Array, start: Shape, names: tuple[str, ...] | None) -> Box:
        size, extent = self.size, self.extent
        for first, length, limit in zip(start, size, array.shape, strict=True):
            if first < 0 or first + length > limit:
                raise ValueError(f"the box lies outside the shape {array.shape}")
        check_shape(size)
        items = size[0] if array.batch else 1
        if extent is not None:
            check_shape(extent)
            if items > 1 or any(part > whole for part, whole in zip(extent, size, strict=True)):
                raise ValueError("the extent is not a corner of one item's box")
        if names is not None and len(names) != items:
            raise ValueError("the names do not match the items")
        measures = None
        if self.stats is not None:
            if self.stats.first is not None and len(self.stats.first) != len(array.measured(size)):
                raise ValueError("the statistics do not match the shape")
            measures = self.stats.to_measures()
        return Box(
            start=start, size=size, codec=self.codec, names=names, stats=measures, extent=extent
        )


class ChunkHeader(Series, frozen=True, kw_only=True):
    """The header of a chunk. Version 1 has no `call`, and has `start` and `names` in `box`."""

    seq: Seq
    array: ArrayHeader
    box: BoxHeader
    call: CallHeader | None = None
    start: Lengths | None = None
    names: tuple[str, ...] | None = None


class ChunkLines(Frozen, frozen=True, kw_only=True):
    """The JSON that a chunk's header and its row in the index share, so that it is made once."""

    series: Series
    array: bytes
    box: bytes
    names: bytes | None

    @classmethod
    def of(cls, array: Array, box: Box) -> Self:
        source = array.source
        attrs: Any = msgspec.Raw(to_json(array.attrs)) if array.attrs else {}
        of_array = ArrayHeader(
            shape=array.shape,
            batch=bool(array.batch),
            attrs=attrs,
            source=None if source is None else SourceHeader(shape=source.shape, dtype=source.dtype),
        )
        stats = None if box.stats is None else StatsHeader.of(box.stats)
        return cls(
            series=Series.of(array),
            array=dump(of_array),
            box=dump(BoxHeader(size=box.size, codec=box.codec, extent=box.extent, stats=stats)),
            names=None if box.names is None else to_json(box.names),
        )

    def members(self, call: Call, start: Shape) -> bytes:
        """Return the members of the `ChunkHeader`, as `header` takes them."""
        return b'%b,"call":%b,"array":%b,"start":%b,"box":%b%b}' % (
            series_json(self.series)[:-1],
            dump(CallHeader.of(call)),
            self.array,
            dump(start),
            self.box,
            b"" if self.names is None else b',"names":' + self.names,
        )


def checked_note(*, wall_time: float, job: str, fields: dict[str, Any]) -> Note:
    """Return a note that was read. Raises ValueError if an index could not hold it."""
    note = Note(wall_time=wall_time, fields=fields, job=job)
    if not math.isfinite(wall_time) or not -(1 << 63) <= (note.step or 0) < 1 << 63:
        raise ValueError("the note's time or step is out of range")
    return note
