"""What a record can say, apart from how it is stored.

The writer builds these types and `encoder` turns them into bytes. `events.decode` gives them back.
A file holds five types of record: `Scalars`, `Chunk`, `StockCopy`, `Note` and `statistics.Block`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from summarystore._format.boxes import Shape
from summarystore._format.framing import Buffer
from summarystore._format.stats import Measures

VERSION = 2
COMPRESSED_VERSION = 3
"""Only what has to do with compression says this version, so older releases read other logs."""

PLUGIN = "summarystore"
MARKER_TAG = "_summarystore"
DATA_TAG = "_summarystore/data"

UNCOUNTED = -1
"""The `count` of a call in a log that does not say which values were written together."""

# The events that a note can be about.
OPENED, RESTART = "opened", "restart"
DROPPED, PASSED_OVER = "dropped", "passed_over"
INCOMPLETE, TORN, SETTLED = "incomplete", "torn", "settled"


class Frozen(msgspec.Struct, frozen=True, gc=False):
    """The base of the format's immutable types.

    A write builds several of them for each value, and a Struct costs a tenth of what a frozen
    dataclass does. None can be part of a cycle, so the garbage collector need not track them. If
    it did, a long queue of them would make it go through all of the training program's objects.
    """

    def replace(self, **changes: object) -> Self:
        """Return a copy in which the named fields have new values."""
        return msgspec.structs.replace(self, **changes)


class Call(Frozen, frozen=True, kw_only=True):
    """One executed write, at one step.

    A summary's identity is its call's `id`, `host` and `step`, and its tag.
    """

    job: str
    """16 hex digits that name one opening of a writer. Hosts share them where they can."""
    id: int
    """A uint64, on which the hosts that write one call together agree."""
    count: int
    """How many summaries the whole call stores, over all hosts. Rows of statistics don't count."""
    step: int
    wall_time: float
    """The event's time, which the caller may set."""
    clock: float
    """The writer's own clock."""
    order: tuple[int, ...]
    """Within a step, calls ran in the lexicographic order of these."""
    at: tuple[int, ...] = ()
    """The position in each loop around the write, outermost first."""
    host: int = 0
    """Not 0 only for values that each process stores for itself, in a call that hosts share."""
    ignores_inf: bool = False
    """Whether only NaN counts as non-finite."""

    @property
    def key(self) -> str:
        """A text that is equal for the values of one executed write.

        Version 1 gives each summary an id of its own, so there only `order` tells the call.
        """
        if self.count == UNCOUNTED:
            return f"{self.job}/{self.step}/{','.join(map(str, self.order))}"
        return f"{self.id:016x}/{self.step}"


class ScalarValue(Frozen, frozen=True, kw_only=True):
    """A real 0-d value."""

    tag: str
    dtype: str
    bits: bytes
    """The value itself, in at most 8 little-endian bytes."""
    number: float
    """The nearest float64."""


class Scalars(Frozen, frozen=True, kw_only=True):
    """The scalars of one call, which share a record."""

    call: Call
    values: Sequence[ScalarValue]


class Source(Frozen, frozen=True, kw_only=True):
    """What each item of an array was reduced from, as the counts of a histogram are."""

    shape: Shape
    dtype: str


class Array(Frozen, frozen=True, kw_only=True):
    """One named array of a summary: what all its chunks have in common."""

    call: Call
    tag: str
    kind: str
    dtype: str
    shape: Shape
    batch: bool
    """Whether the first axis runs over items, such as images."""
    attrs: Mapping[str, Any]
    member: str = ""
    """Its name within the summary. The main array has none."""
    members: tuple[str, ...] = ()
    """The main array names the others, so that a reader notices if one is missing."""
    source: Source | None = None
    curves: int = 0
    """With 1, element 0 is a point of a curve under the tag. With more, each has its own curve."""

    def measured(self, size: Shape) -> Shape:
        """Return the shape that a box's statistics cover: its own, or its items' sources'."""
        return size if self.source is None else (*size[: self.batch], *self.source.shape)


class Box(Frozen, frozen=True, kw_only=True):
    """The part of its array that one chunk holds."""

    start: Shape
    size: Shape
    codec: str
    names: tuple[str, ...] | None = None
    """The names of the items that the box touches."""
    stats: Measures | None = None
    extent: Shape | None = None
    """If given, only a first corner of this shape is stored, and stands for all of `size`."""

    @property
    def stored(self) -> Shape:
        """The shape of the elements in the chunk's data."""
        return self.size if self.extent is None else self.extent


class Chunk(Frozen, frozen=True, kw_only=True):
    """One box of an array, with its encoded elements."""

    array: Array
    box: Box
    data: Buffer
    checksum: int | None = None
    """The CRC of `data`, if it was computed beforehand to spare the thread that appends records."""


class StockCopy(Frozen, frozen=True, kw_only=True):
    """A preview of the call's summary at `tag`, for one of TensorBoard's own dashboards."""

    call: Call
    tag: str
    kind: str
    value: bytes
    """A serialised `Summary.Value`."""


class Note(Frozen, frozen=True, kw_only=True):
    """Something that a log says of itself, such as what its writer knowingly did not store."""

    wall_time: float
    fields: Mapping[str, Any]
    job: str = ""
    """If this is empty, the note gets the job of the log that it is added to."""

    @property
    def event(self) -> str | None:
        return self._field("event", str)

    @property
    def tag(self) -> str | None:
        return self._field("tag", str)

    @property
    def step(self) -> int | None:
        return self._field("step", int)

    def _field(self, name: str, expected: type) -> Any:
        value = self.fields.get(name)
        return value if type(value) is expected else None


class Row(Frozen, frozen=True, kw_only=True):
    """The array that a row of statistics is about, and its place among the calls of a step."""

    tag: str
    dtype: str
    shape: Shape
    at: tuple[int, ...] = ()
    offset: int = 0
    ignores_inf: bool = False


class StepStatistics(Frozen, frozen=True, kw_only=True):
    """The rows of statistics of one step. `statistics.Gatherer` makes blocks of many of these."""

    call: Call
    """A row's call has this id and first order plus its `offset`, and this `at` before its own."""
    rows: tuple[Row, ...]
    values: np.ndarray
    """A float64 matrix with a line for each row, as `stats.row` gives it."""
