"""Reads another writer's value from its record."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from summarystore import _foreign as foreign
from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError
from summarystore._foreign import Dashboard, Description, Unpacked
from summarystore._foreign.media import FRAMES, ArrayType
from summarystore._format import dtypes, npy, records
from summarystore._format.framing import Buffer
from summarystore._format.stats import Stats
from summarystore._kinds import dialects
from summarystore._read.body import Body
from summarystore._read.files import EventFile

_CACHED_BYTES = 8 << 20


def line_of(found: Description, other_bytes: int) -> bytes:
    """The description as the tables keep it, with the bytes of its record that are others'."""
    stats = found.stats and [getattr(found.stats, name) for name in Stats.__annotations__]
    fields = found.dashboard, found.dtype, found.shape, found.extensions, found.batch
    return records.to_json(
        [*fields, found.attrs, stats, found.attachments, found.part, other_bytes]
    )


class ValueRef(NamedTuple):
    """Where a value's record starts, its row's `size` and `slot`, and its description as JSON."""

    file: EventFile
    offset: int
    share: int
    slot: int
    line: bytes


class _Stored(NamedTuple):
    """A value, and the file, offset and size of its record."""

    description: Description
    span: tuple[EventFile, int, int]

    @classmethod
    def at(cls, tag: str, ref: ValueRef) -> "_Stored":
        dashboard, dtype, shape, extensions, batch, *rest = json.loads(ref.line)
        attrs, stats, attachments, part, other_bytes = rest
        found = Description(ref.slot, tag, Dashboard(dashboard), dtype, tuple(shape))
        found.extensions, found.attachments = tuple(extensions), tuple(attachments)
        found.batch, found.attrs, found.part = batch, attrs, part
        if stats:
            low, high, mean, nans, infs, first = stats
            found.stats = Stats(
                low, high, mean, nans, infs, None if first is None else tuple(first)
            )
        return cls(found, (ref.file, ref.offset, ref.share + other_bytes))


class _Recent:
    """Remembers the last record that was read, as parsed and as unpacked.

    An event can hold hundreds of values, and a value hundreds of items. Each is usually read right
    after its neighbour, and would otherwise parse the whole record again.
    """

    def __init__(self) -> None:
        self._event: tuple[object, Any] = None, None
        self._unpacked: tuple[object, Unpacked | None] = None, None

    def unpack(self, step: int, parts: Sequence[_Stored]) -> Unpacked:
        wanted = [(part.span, part.description.position) for part in parts]
        key, unpacked = self._unpacked
        if unpacked is None or key != wanted:
            self._unpacked = key, unpacked = None, None  # Never hold two large records at once.
            parsed = [(found, self._parse(span, step)) for found, span in parts]
            unpacked = foreign.unpack(parsed)
            found, event = parsed[-1]
            if found.batch or len(event.summary.value) > 1 or parts[-1].span[2] <= _CACHED_BYTES:
                self._unpacked = wanted, unpacked
            else:
                self._event = None, None
        return unpacked

    def _parse(self, span: tuple[EventFile, int, int], step: int) -> Any:
        key, event = self._event
        if key != span:
            self._event = key, event = None, None
            event = foreign.parse(span[0].payload(*span[1:]))
            self._event = span, event
        if event.step != step:
            raise CorruptDataError("the file has changed, and another record is there now")
        return event


_recent = _Recent()


class ForeignMember(Body):
    """A further array, from its owner's `read_member`. Without `array_type`, reading tells that."""

    def __init__(self, owner: Any, name: str, array_type: ArrayType | None = None) -> None:
        self._owner, self._name, self._type, self.batch = owner, name, array_type, owner.batch

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return dtypes.from_name(self._type.dtype) if self._type else self.read(...).dtype

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self._type.shape if self._type else self.read(...).shape

    def read(self, index: Any) -> Any:
        return self._owner.read_member(self._name, index)

    def spans(self, item: int) -> list[tuple[EventFile, int, int]]:
        return self._owner.spans(item)


class ForeignBody(Body):
    """One value; or the parts of a mesh, vertices first."""

    files_hold_members = True

    def __init__(
        self, step: int, series: tuple[str, str, str], refs: Sequence[ValueRef], complete: bool
    ) -> None:
        self._step, self._tag = step, series[0]
        self._refs, self.complete = tuple(refs), complete

    @cached_property
    def _parts(self) -> list[_Stored]:
        return [_Stored.at(self._tag, ref) for ref in self._refs]

    @property
    def _description(self) -> Description:
        return self._parts[0].description

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        name = self._description.dtype
        if name in (dtypes.TEXT, foreign.BYTE_STRINGS):
            return np.dtype(str if name == dtypes.TEXT else bytes)
        return dtypes.from_name(name)

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self._description.shape

    @property
    def attrs(self) -> Mapping[str, Any]:  # type: ignore[override]
        if not self._description.part:
            return self._description.attrs
        parts = [foreign.MESH_PARTS[found.part] for found, _ in self._parts]
        return {**self._description.attrs, "parts": parts}

    @property
    def stats(self) -> Stats | None:  # type: ignore[override]
        return self._description.stats

    @property
    def batch(self) -> bool:  # type: ignore[override]
        return self._description.batch

    @property
    def members(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self._member_types())

    def member(self, name: str) -> Body:
        return ForeignMember(self, name, self._member_types()[name])

    def _member_types(self) -> dict[str, ArrayType]:
        main = self._description
        if main.dashboard == Dashboard.IMAGES and FRAMES in main.attrs:
            shape = *main.shape[: main.batch], main.attrs[FRAMES], *main.shape[main.batch :]
            return {FRAMES: ArrayType(shape, main.dtype)}
        return {foreign.MESH_PARTS[d.part]: ArrayType(d.shape, d.dtype) for d, _ in self._parts[1:]}

    def read(self, index: Any) -> Any:
        return self.read_member("", index)

    def read_member(self, name: str, index: Any) -> Any:
        with self._unpacked() as unpacked:
            return unpacked.read(name, index)

    def files(self, item: int) -> tuple[str, ...]:
        found = self._description
        extensions = found.extensions or (dialects.KINDS[found.dashboard].extension,)
        return extensions[item % len(extensions)], *found.attachments

    def stream(self, item: int, extension: str) -> Iterator[Buffer]:
        found = self._description
        with self._unpacked() as unpacked:
            if extension in found.attachments:
                yield unpacked.attachment(extension)
            elif found.extensions:
                yield unpacked.file(item)
            elif extension == ".npy":
                array = unpacked.arrays[""]
                yield from npy.stream(array.shape, array.dtype, [array])
            else:
                arrays = unpacked.item(item)
                yield dialects.KINDS[found.dashboard].export(arrays.pop(""), self.attrs, **arrays)

    def spans(self, item: int) -> list[tuple[EventFile, int, int]]:
        return list(dict.fromkeys(part.span for part in self._parts))

    @contextlib.contextmanager
    def _unpacked(self) -> Iterator[Unpacked]:
        file, offset, size = self._parts[0].span
        try:
            yield _recent.unpack(self._step, self._parts)
        except CorruptDataError as error:
            raise file.damaged(offset, size, str(error), self._tag, self._step) from None
