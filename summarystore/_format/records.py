"""What our records say, and the JSON that they say it in."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from summarystore._errors import CorruptDataError
from summarystore._format import stats as statistics
from summarystore._format.boxes import Shape
from summarystore._format.dtypes import TEXT
from summarystore._format.framing import Buffer
from summarystore._format.stats import Stats

VERSION = 1
PLUGIN = "summarystore"
MARKER_TAG = "_summarystore"
DATA_TAG = "_summarystore/data"

_MAX_RANK = 64
_MAX_ELEMENTS = 1 << 62

_encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def to_json(value: Any) -> bytes:
    """Compact ASCII JSON on one line."""
    return _encode_json(value).encode()


# Shapes and ids recur, and a pytree of small arrays spends its time on headers.
_spelled = functools.lru_cache(maxsize=4096)(to_json)


def parse_json(text: Buffer) -> Any:
    try:
        return json.loads(str(text, "utf-8"))
    except (RecursionError, ValueError) as error:
        raise CorruptDataError(f"a header is not JSON ({error!r})") from None


class Scalar(NamedTuple):
    """A real 0-d value of at most 8 bytes. Hot paths pass a plain tuple of these fields."""

    step: int
    wall_time: float
    order: tuple[int, ...]
    tag: str
    dtype: str
    bits: bytes
    """The value's own little-endian bytes."""
    value: float
    """The nearest float64, from which stock TensorBoard gets its float32."""


@dataclasses.dataclass(frozen=True)
class Array:
    """What all the chunks of one summary have in common."""

    step: int
    wall_time: float
    tag: str
    kind: str
    dtype: str
    shape: Shape
    batch: bool
    attrs: Mapping[str, Any]
    order: tuple[int, ...]
    job: str
    site: str
    occurrence: int

    @property
    def series_json(self) -> bytes:
        return series_json(self.tag, self.kind, self.dtype)

    @functools.cached_property
    def json(self) -> bytes:
        return b'{"shape":%b,"order":%b,"job":%b,"site":%b,"occurrence":%d%b%b}' % (
            _spelled(self.shape),
            _spelled(self.order),
            _spelled(self.job),
            _spelled(self.site),
            self.occurrence,
            b',"batch":true' if self.batch else b"",
            b',"attrs":' + to_json(self.attrs) if self.attrs else b"",
        )

    def measured(self, size: Shape) -> Shape:
        """The shape that a box's statistics cover: its own, or that of its items' sources."""
        source = self.attrs.get("source_shape")
        return size if source is None else (*size[: self.batch], *_shape(source))

    @functools.cached_property
    def group(self) -> int:
        """Tells this attempt at the tag and step from every other."""
        identity = f"{self.job}\0{self.site}\0{self.occurrence}".encode(errors="surrogatepass")
        return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest(), "little")

    @classmethod
    def from_json(
        cls, step: int, wall_time: float, series: tuple[str, str, str], fields: Any
    ) -> "Array":
        try:
            shape = _shape(fields["shape"])
            return cls(
                step,
                wall_time,
                *series,
                shape,
                bool(fields.get("batch") and shape and series[2] != TEXT),
                _typed(fields.get("attrs", {}), dict),
                integers(fields["order"]),
                _typed(fields["job"], str),
                _typed(fields["site"], str),
                _typed(fields["occurrence"], int),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise CorruptDataError(f"an array's header is malformed ({error!r})") from None


@functools.lru_cache(maxsize=1 << 14)
def series_json(tag: str, kind: str, dtype: str) -> bytes:
    return to_json({"tag": tag, "kind": kind, "dtype": dtype})


@functools.lru_cache(maxsize=1 << 14)
def parse_series(line: bytes) -> tuple[str, str, str]:
    return series_of(parse_json(line))


def series_of(fields: Any) -> tuple[str, str, str]:
    """The tag, kind and dtype among `fields`."""
    try:
        return _typed(fields["tag"], str), _typed(fields["kind"], str), _typed(fields["dtype"], str)
    except (KeyError, TypeError) as error:
        raise CorruptDataError(f"an array's header is malformed ({error!r})") from None


@dataclasses.dataclass(frozen=True)
class Box:
    """The part of its array that one chunk holds."""

    start: Shape
    size: Shape
    codec: str
    names: tuple[str, ...] | None = None
    """The names of the items that the box touches."""
    stats: Stats | None = None

    @functools.cached_property
    def json(self) -> bytes:
        return b'{"start":%b,"size":%b,"codec":%b%b%b}' % (
            _spelled(self.start),
            _spelled(self.size),
            _spelled(self.codec),
            b"" if self.names is None else b',"names":' + to_json(self.names),
            b"" if self.stats is None else b',"stats":' + statistics.to_json(self.stats),
        )

    @classmethod
    def from_json(cls, fields: Any, array: Array) -> "Box":
        try:
            start, size = integers(fields["start"]), _shape(fields["size"])
            for first, length, limit in zip(start, size, array.shape, strict=True):
                if first < 0 or first + length > limit:
                    raise ValueError(f"the box lies outside the shape {array.shape}")
            names, stats = fields.get("names"), fields.get("stats")
            if names is not None:
                names = tuple([_typed(name, str) for name in names])
                if len(names) != (size[0] if array.batch else 1):
                    raise ValueError("the names do not match the items")
            if stats is not None:
                stats = statistics.from_json(stats)
                ndim = len(array.measured(size))
                if stats.first_nonfinite is not None and len(stats.first_nonfinite) != ndim:
                    raise ValueError("the statistics do not match the shape")
            return cls(start, size, _typed(fields["codec"], str), names, stats)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CorruptDataError(f"a chunk's header is malformed ({error!r})") from None


class Chunk(NamedTuple):
    array: Array
    box: Box
    data: Buffer


class StockCopy(NamedTuple):
    """A preview of the summary at `tag` and `step`, for a stock dashboard."""

    step: int
    wall_time: float
    tag: str
    kind: str
    value: bytes
    """A serialised `Summary.Value`."""


class Note(NamedTuple):
    """Something that the writer knowingly did not store."""

    wall_time: float
    fields: Mapping[str, Any]


Content = Scalar | Chunk | StockCopy | Note


def integers(values: Any) -> tuple[int, ...]:
    if type(values) is not list or any(type(value) is not int for value in values):
        raise TypeError(f"expected a list of integers, got {values!r:.80}")
    return tuple(values)


def _shape(values: Any) -> Shape:
    shape = integers(values)
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0:
        raise ValueError(f"{shape!r:.80} is not a shape")
    if math.prod(length or 1 for length in shape) > _MAX_ELEMENTS:
        raise ValueError(f"the shape {shape!r:.80} is beyond the format's limit")
    return shape


def _typed(value: Any, expected: type) -> Any:
    if type(value) is not expected:
        raise TypeError(f"expected {expected.__name__}, got {value!r:.80}")
    return value
