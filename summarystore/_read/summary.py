"""What a user holds: one value in a log, whose data is fetched only on request.

`summary_at` makes a `Summary` from an entry of a `RunIndex`. The summary passes every question
about its data to its `Body`. For an array of ours that is a `ChunkedBody`, in chunks.py.
"""

import bisect
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from summarystore import _kinds
from summarystore._errors import warn
from summarystore._format import tables
from summarystore._format.records import Call
from summarystore._format.stats import Stats
from summarystore._kinds import ExportError, registry
from summarystore._read.body import Body, ScalarBody
from summarystore._read.chunks import ChunkedBody
from summarystore._read.embeddings import EmbeddingBody, ProjectorFile
from summarystore._read.foreign import ForeignBody, ValueRef
from summarystore._read.run_index import RunIndex

_SHOWN = 5


def summary_at(index: RunIndex, entry: int) -> "Summary":
    """Return the summary of one entry. Nothing is read from storage.

    An entry names a file, and its own first row in that file's table of scalars or of chunks.
    """
    entries = index.entries
    series = index.series.values[entries["series"].item(entry)]
    indexed, row = index.files[entries["file"].item(entry)], entries["row"].item(entry)
    is_array = entries["chunk_count"].item(entry) > 0
    first_row = (indexed.tables.chunks if is_array else indexed.tables.scalars)[row]
    call, offset = indexed.tables.call(first_row), int(first_row["offset"])
    is_foreign = first_row["seq"] == tables.FOREIGN
    if is_foreign:  # Each of another writer's events counts as a call.
        call = call.replace(id=int(call.job, 16) ^ offset, count=1)

    complete = entries["complete"].item(entry)
    body: Body
    if not is_array:
        body = ScalarBody(series.dtype, int(first_row["bits"]))
    elif not is_foreign:
        body = ChunkedBody.of(index.chunks_by_file(entry), series.members, complete=complete)
    elif isinstance(indexed.file, ProjectorFile):
        body = EmbeddingBody(indexed.file, offset)
    else:
        chunks = index.chunks_by_file(entry)
        refs = [ValueRef.of(each.file, each.tables, n) for each, rows in chunks for n in rows]
        body = ForeignBody(refs, complete=complete)
    return Summary(
        run=index.name,
        tag=series.tag,
        step=call.step,
        wall_time=call.wall_time,
        kind=series.kind,
        source=indexed.file.name,
        _place=tables.place(offset, int(first_row["slot"])),
        _body=body,
        _call=call,
    )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Summary:
    """What was written under one tag at one step. It is frozen, and can be pickled.

    Only `read`, `read_intact`, `arrays`, `encoded`, `extension` and `np.asarray(summary)` may fetch
    data. The rest comes from the log's index.

    Attributes:
        run: The name of its run.
        tag: The name that it was written under.
        step: The step that it was written at.
        wall_time: When it was written, in seconds since 1970, unless the caller gave another time.
        kind: What it is, such as "scalar", "tensor" or "image".
        source: The event file that it starts in, relative to the reader's path.

    Example:
        ```python
        weights = ss.Reader("runs").get("params/w", step=2)
        print(weights.shape, weights.stats.max, weights.read(np.s_[0, :2]))
        ```
    """

    run: str
    tag: str
    step: int
    wall_time: float
    kind: str
    source: str
    _place: int
    _body: Body = dataclasses.field(compare=False)
    _call: Call = dataclasses.field(compare=False)

    @property
    def job(self) -> str:
        """An opaque name for the job: one opening of a writer, or another writer's event file."""
        return self._call.job

    @property
    def call(self) -> str:
        """An opaque name that is equal for the values of one executed write."""
        return self._call.key

    @property
    def at(self) -> tuple[int, ...]:
        """The positions in the loops around the write, outermost first."""
        return self._call.at

    @property
    def order(self) -> tuple[int, ...]:
        """A key that sorts the summaries of one step by execution. Equal keys are tied."""
        return self._call.order

    @property
    def ignores_inf(self) -> bool:
        """Whether it was written with `on_nonfinite="nan"`, so that an Inf in it is expected."""
        return self._call.ignores_inf

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the main array. Where its items differ in size, that of the padded batch."""
        return self._body.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the main array, in native byte order."""
        return self._body.dtype

    @property
    def source_shape(self) -> tuple[int, ...] | None:
        """The shape that each item was reduced from, as a histogram is; else None."""
        return source.shape if (source := self._body.source) else None

    @property
    def source_dtype(self) -> str | None:
        """The name of the dtype that each item was reduced from; else None."""
        return source.dtype if (source := self._body.source) else None

    @property
    def names(self) -> tuple[str | None, ...] | None:
        """The items' names, if they have any. An item that is lost has None."""
        return self._body.names

    @property
    def arrays(self) -> "Arrays":
        """The arrays beside the main one, such as "ids", "fields/psnr" and "masks/truth"."""
        return Arrays(self._body)

    @property
    def attrs(self) -> Mapping[str, Any]:
        """What the kind stored beside the array, such as `value_range` or `sample_rate`."""
        return dict(self._body.attrs)

    @property
    def stats(self) -> Stats | None:
        """The statistics that were stored with it. Text and media made of integers have None."""
        return self._body.stats

    @property
    def complete(self) -> bool:
        """False if parts are known to be lost. The other parts can still be read."""
        return self._body.complete

    @property
    def batch(self) -> bool:
        """Whether the first axis runs over items, such as images."""
        return self._body.batch

    @property
    def count(self) -> int:
        """The number of items: 1 unless this is a batch."""
        return self.shape[0] if self.batch else 1

    def read(self, index: Any = ...) -> Any:
        """Read the main array, or a part of it.

        Args:
            index: Any numpy index. Only the chunks that it touches are fetched.

        Returns:
            `array[index]`, bit for bit as it was written. Text comes back as a `str`.

        Raises:
            CorruptDataError: One of those chunks is damaged or missing.
            ValueError: The items that `index` picks differ in size. Read them one at a time.
            SummaryStoreError: This is a row of statistics, whose array was not kept, or another
                writer's file that is too large to decode or of an unknown format. `encoded` gives
                such a file.
        """
        return self._body.read(index)

    def read_intact(self, index: Any = ...) -> tuple[Any, np.ndarray]:
        """Read what is left of a damaged array.

        Args:
            index: Any numpy index.

        Returns:
            What `read` would give, with zeros where it is damaged, and a mask of what is intact.
        """
        return self._body.read_intact(index)

    def encoded(self, item: int | str = 0) -> bytes:
        """Return an item as the bytes of its ordinary file, such as a PNG.

        Args:
            item: The item's position in the batch, or its name.

        Raises:
            KeyError: No item has that name.
            IndexError: No item has that position.
            CorruptDataError: The item is damaged.
        """
        return self._ordinary_file(self._position(item))[1]

    def extension(self, item: int | str = 0) -> str:
        """Return the extension of the file that `encoded(item)` gives, such as ".png".

        Args:
            item: The item's position in the batch, or its name.
        """
        number = self._position(item)
        extension, *_ = self._body.files(number) or (".npy",)
        if extension != ".npy" and registry.is_outside(self.kind):
            return self._ordinary_file(number)[0]  # Only trying tells whether its export works.
        return extension

    def _ordinary_file(self, item: int) -> tuple[str, bytes]:
        extension, *_ = self._body.files(item) or (".npy",)
        try:
            return extension, b"".join(self._body.stream(item, extension))
        except ExportError as error:
            warn(str(error))
            return ".npy", b"".join(self._body.stream(item, ".npy"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def __repr__(self) -> str:
        what = f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"
        if self.kind == _kinds.SCALAR and self.complete:
            what = f"{self.dtype.name} {self.read()}"
        elif self.dtype.kind in "UO" and not self.shape:
            what = ""
        flaws = "" if self.complete else ", incomplete"
        if (found := self.stats) and self.shape and found.nan_count + found.inf_count:
            flaws += f", {found.nan_count} NaN, {found.inf_count} Inf"
        step = f"{self.step}@{','.join(map(str, self.at))}" if self.at else self.step
        head = f"<Summary {self.tag!r} at step {step} of run {self.run!r}: {self.kind}"
        return f"{head} {what}".rstrip() + f"{flaws}>"

    def _position(self, item: int | str) -> int:
        if isinstance(item, str):
            if item not in (self.names or ()):
                raise KeyError(f"{self.tag!r} has no item named {item!r} at step {self.step}.")
            return (self.names or ()).index(item)
        if not -self.count <= operator.index(item) < self.count:
            raise IndexError(
                f"{self.tag!r} has {self.count} item(s) at step {self.step}, not {item}."
            )
        return operator.index(item) % self.count


class Arrays(Mapping[str, np.ndarray]):
    """A summary's arrays beside the main one. Each is read when it is asked for."""

    def __init__(self, body: Body) -> None:
        self._body = body

    def __len__(self) -> int:
        return len(self._body.members)

    def __iter__(self) -> Iterator[str]:
        return iter(self._body.members)

    def __contains__(self, name: object) -> bool:
        return name in self._body.members

    def __getitem__(self, name: str) -> np.ndarray:
        """Items that differ in size come as an array of objects, each at its own size."""
        member = self._member(name)
        items = range(member.shape[0] if member.batch and len(member.shape) > 1 else 0)
        if all(member.item_shape(item) == member.shape[1:] for item in items):
            return member.read(...)
        return np.fromiter(map(member.read, items), object, len(items))

    def read(self, name: str, index: Any = ...) -> np.ndarray:
        """Read a part of one array, as `Summary.read` does of the main one.

        Args:
            name: One of this mapping's keys.
            index: Any numpy index. Only the chunks that it touches are fetched.
        """
        return self._member(name).read(index)

    def _member(self, name: str) -> Body:
        if name not in self:
            raise KeyError(f"There is no array {name!r}. The summary has {list(self)}.")
        return self._body.member(name)

    def __repr__(self) -> str:
        return f"<arrays {list(self)}>"


class Summaries(Sequence[Summary]):
    """A sequence that makes each summary when it is asked for. A `refresh` does not change it.

    Each of its `parts` is a function that makes a summary from a number, and the numbers.
    """

    def __init__(self, parts: Sequence[tuple[Callable[[int], Summary], np.ndarray]]) -> None:
        self.parts = parts
        self._starts = list(itertools.accumulate((len(numbers) for _, numbers in parts), initial=0))

    @classmethod
    def of(cls, index: RunIndex, entries: np.ndarray) -> "Summaries":
        """Return the summaries of these entries."""
        return cls([(functools.partial(summary_at, index), entries)])

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Summary: ...
    @overload
    def __getitem__(self, index: slice) -> list[Summary]: ...
    def __getitem__(self, index: int | slice) -> Summary | list[Summary]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        index = checked_index(index, len(self))
        part = bisect.bisect_right(self._starts, index) - 1
        make, numbers = self.parts[part]
        return make(numbers.item(index - self._starts[part]))

    def __iter__(self) -> Iterator[Summary]:
        for make, numbers in self.parts:
            yield from map(make, map(int, numbers))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Summaries):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        lines = [repr(summary) for summary in self[:_SHOWN]]
        if len(self) > _SHOWN:
            lines.append(f"... and {len(self) - _SHOWN} more")
        return "[" + ",\n ".join(lines) + "]"


def checked_index(index: int, length: int) -> int:
    """Return an index into a sequence as one that is not negative, or raise IndexError."""
    if not -length <= operator.index(index) < length:
        raise IndexError(f"The index {index} is out of range for a length of {length}.")
    return operator.index(index) % length


def body_of(summary: Summary) -> Body:
    """Return how the summary is stored, for the commands that stream it."""
    return summary._body


def place_of(summary: Summary) -> int:
    """Return a number that is the summary's own in its `source`, and sorts as it was written."""
    return summary._place
