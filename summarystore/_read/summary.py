"""One value in a log."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from summarystore import _kinds
from summarystore._errors import warn
from summarystore._format.records import Call
from summarystore._format.stats import Stats
from summarystore._kinds import ExportError, registry
from summarystore._read.body import Body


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
        """Part of an array, as `Summary.read` gives part of the main one."""
        return self._member(name).read(index)

    def _member(self, name: str) -> Body:
        if name not in self:
            raise KeyError(f"There is no array {name!r}. The summary has {list(self)}.")
        return self._body.member(name)

    def __repr__(self) -> str:
        return f"<arrays {list(self)}>"


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What was written under one tag at one step. Its data is fetched only on request.

    `source` is the event file that it starts in, relative to the reader's path.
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
        """Opaque: one opening of a writer, or another writer's event file."""
        return self._call.job

    @property
    def call(self) -> str:
        """Opaque: equal for the values of one executed write."""
        return self._call.key

    @property
    def at(self) -> tuple[int, ...]:
        """The positions in the loops around the write, outermost first."""
        return self._call.at

    @property
    def order(self) -> tuple[int, ...]:
        """Sorts the summaries of one step by execution. Equal orders are tied."""
        return self._call.order

    @property
    def ignores_inf(self) -> bool:
        """Whether it was written with `on_nonfinite="nan"`, so that an Inf in it is expected."""
        return self._call.ignores_inf

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the main array. Where its items differ in size, of the padded batch."""
        return self._body.shape

    @property
    def dtype(self) -> np.dtype:
        return self._body.dtype

    @property
    def source_shape(self) -> tuple[int, ...] | None:
        """The shape that each item was reduced from, as a histogram is; else None."""
        return (source := self._body.source) and source.shape

    @property
    def source_dtype(self) -> str | None:
        """The name of the dtype that each item was reduced from; else None."""
        return (source := self._body.source) and source.dtype

    @property
    def names(self) -> tuple[str | None, ...] | None:
        """The items' names, if they have any. An item that is lost has None."""
        return self._body.names

    @property
    def arrays(self) -> Arrays:
        """The arrays beside the main one, such as "ids", "fields/psnr" and "masks/truth"."""
        return Arrays(self._body)

    @property
    def attrs(self) -> Mapping[str, Any]:
        """What the kind stored beside the array, such as `value_range` or `sample_rate`."""
        return dict(self._body.attrs)

    @property
    def stats(self) -> Stats | None:
        """Stored statistics. None for text, and for media made of integers."""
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
        """The array, or `array[index]`, fetching only the chunks that it touches. Text is a str.

        Raises:
            CorruptDataError: One of those chunks is damaged or missing.
            ValueError: The items that `index` picks differ in size.
        """
        return self._body.read(index)

    def read_intact(self, index: Any = ...) -> tuple[Any, np.ndarray]:
        """What `read` would give, with zeros where it is damaged, and a mask of what is intact."""
        return self._body.read_intact(index)

    def encoded(self, item: int | str = 0) -> bytes:
        """An item, by position or name, as the bytes of its ordinary file."""
        return self._ordinary_file(self._position(item))[1]

    def extension(self, item: int | str = 0) -> str:
        """The extension of the file that `encoded` gives, such as ".png"."""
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


def body_of(summary: Summary) -> Body:
    """How the summary is stored, for the rooms that stream it."""
    return summary._body


def place_of(summary: Summary) -> int:
    """A number that is the summary's own within its `source`, and sorts by order of writing."""
    return summary._place
