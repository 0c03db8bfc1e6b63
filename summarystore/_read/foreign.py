"""Reads the arrays, images and other values that other writers put in event files.

Such values share the tables of our own records. The scanner gives each a row of `tables.chunks`
(`add_value_row`), whose `array` line holds its `Description`. A `ForeignBody` answers from that
description, and fetches the record only when the value itself is wanted.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from summarystore import _foreign as foreign
from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._foreign import MESH_PARTS, Dashboard, Description, media
from summarystore._foreign.media import FRAMES, ArrayType
from summarystore._format import codecs, dtypes, headers
from summarystore._format.framing import Buffer
from summarystore._format.stats import Stats
from summarystore._format.tables import NO_LINE, TableBuilder, Tables
from summarystore._kinds import dialects
from summarystore._read.body import Body
from summarystore._read.files import EventFile

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_CACHED_BYTES = 8 << 20


def add_value_row(
    tables: TableBuilder,
    *,
    tag: str,
    kind: str,
    dtype: str,
    offset: int,
    size: int,
    step: int,
    group: int,
    slot: int = 0,
    wall_time: float = 0.0,
    nonfinite: bool = False,
    line: bytes | None = None,
    part: int = 0,
    count: int = 1,
    total: int = 1,
) -> None:
    """Add the row of another writer's value, whose `size` is its share of its record.

    The rows of one `group` within a file make one summary, which is complete once their `count`s
    add up to `total`. Only a mesh has more than one.
    """
    tables.add_foreign_value(
        offset=offset,
        slot=slot,
        step=step,
        wall_time=wall_time,
        series=tables.series(headers.Series(tag=tag, kind=kind, dtype=dtype)),
        nonfinite=nonfinite,
        size=size,
        line=tables.line(line) if line else NO_LINE,
        group=int(tables.foreign_job, 16) ^ group,  # This keeps the groups of two files apart.
        part=part,
        count=count,
        total=total,
    )


def description_line(found: Description, other_bytes: int) -> bytes:
    """Spell a description for the tables, with the bytes of its record that other values take.

    It leaves out what the row has, so that a tag's values of one shape share a line.
    """
    stats = found.stats and [getattr(found.stats, name) for name in Stats.__annotations__]
    array = found.dashboard, found.dtype, found.shape, found.batch, found.part
    files = found.extensions, found.attachments
    return headers.to_json([array, files, found.attrs, stats, other_bytes])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueRef:
    """All that the tables say of one value. It pickles, and parses its line on first use."""

    file: EventFile
    offset: int
    share: int
    slot: int
    tag: str
    step: int
    line: bytes

    @classmethod
    def of(cls, file: EventFile, tables: Tables, row_number: int) -> "ValueRef":
        row = tables.chunks[row_number]
        return cls(
            file=file,
            offset=int(row["offset"]),
            share=int(row["size"]),
            slot=int(row["slot"]),
            tag=tables.series(int(row["series"])).tag,
            step=int(row["step"]),
            line=tables.lines[int(row["array"])],
        )

    @cached_property
    def description(self) -> Description:
        array, (extensions, attachments), attrs, stats, _ = json.loads(self.line)
        dashboard, dtype, shape, batch, part = array
        if stats:
            named: dict[str, Any] = dict(zip(Stats.__annotations__, stats, strict=True))
            if named["first_nonfinite"] is not None:
                named["first_nonfinite"] = tuple(named["first_nonfinite"])
            stats = Stats(**named)
        return Description(
            position=self.slot,
            tag=self.tag,
            dashboard=Dashboard(dashboard),
            dtype=dtype,
            shape=tuple(shape),
            batch=batch,
            part=part,
            extensions=tuple(extensions),
            attachments=tuple(attachments),
            attrs=attrs,
            stats=stats,
        )

    @cached_property
    def span(self) -> tuple[EventFile, int, int]:
        """The file, offset and size of the value's whole record."""
        *_, other_bytes = json.loads(self.line)
        return self.file, self.offset, self.share + other_bytes


class _LastRecord:
    """Remembers the last event that was parsed, and the last value that was taken out of it.

    An event can hold hundreds of values, and a value hundreds of items. Each is usually read right
    after its neighbour, and would otherwise parse the whole record again. Each attribute is a key
    and a result, replaced together, so threads need no lock.
    """

    def __init__(self) -> None:
        self._event: tuple[object, Event | None] = None, None
        self._content: tuple[object, foreign.Unpacked | None] = None, None

    def event(self, ref: ValueRef) -> "Event":
        key, event = self._event
        if event is None or key != ref.span:
            self._event = key, event = None, None  # Never hold two large records at once.
            file, offset, size = ref.span
            event = foreign.parse(file.payload(offset, size))
            self._event = ref.span, event
        if event.step != ref.step:
            raise CorruptDataError("the file has changed, and another record is there now")
        return event

    def unpack(self, refs: Sequence[ValueRef]) -> foreign.Unpacked:
        key, content = self._content
        if content is None or key != refs:
            self._content = key, content = None, None
            parts = [(ref.description, self.event(ref)) for ref in refs]
            content = foreign.Unpacked(parts)
            description, event = parts[-1]
            has_neighbours = description.batch or len(event.summary.value) > 1
            if has_neighbours or refs[-1].share <= _CACHED_BYTES:
                self._content = refs, content
            else:
                self._event = None, None
        return content


_last_record = _LastRecord()


class ForeignBody(Body):
    """One value of another writer, or the parts of a mesh with the vertices first."""

    files_hold_members = True

    def __init__(self, refs: Sequence[ValueRef], *, complete: bool) -> None:
        self._refs, self.complete = tuple(refs), complete

    @property
    def _description(self) -> Description:
        return self._refs[0].description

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
        parts = [MESH_PARTS[ref.description.part] for ref in self._refs]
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
        """An animation has its frames beside the main array, and a mesh its faces and colours."""
        main, *others = (ref.description for ref in self._refs)
        if main.dashboard == Dashboard.IMAGES and FRAMES in main.attrs:
            shape = *main.shape[: main.batch], main.attrs[FRAMES], *main.shape[main.batch :]
            return {FRAMES: ArrayType(shape=shape, dtype=main.dtype)}
        return {MESH_PARTS[d.part]: ArrayType(shape=d.shape, dtype=d.dtype) for d in others}

    def read(self, index: Any) -> Any:
        return self.read_member("", index)

    def read_member(self, name: str, index: Any) -> Any:
        with self._reporting_damage():
            content = _last_record.unpack(self._refs)
            if self._description.dashboard in (Dashboard.IMAGES, Dashboard.AUDIO):
                return self._decode(content.files, name, index)
            if self._description.dtype == dtypes.TEXT:
                return content.arrays[""].tobytes().decode(errors="replace")
            return np.array(content.arrays[name][index])

    def _decode(self, files: Sequence[bytes], name: str, index: Any) -> np.ndarray:
        """Decode only those of the images or clips that `index` picks."""
        found, decode = self._description, media.decode_audio
        if found.dashboard == Dashboard.IMAGES:
            decode = media.decode_frames if name else media.decode_image
        if not found.batch:
            return np.array(decode(files[0])[index])
        first, *rest = (index if isinstance(index, tuple) else (index,)) or (...,)
        if isinstance(first, int | np.integer) and not isinstance(first, bool):
            return np.array(decode(files[int(first)])[tuple(rest)])
        if isinstance(first, slice):
            files, first = files[first], slice(None)
        if found.dashboard == Dashboard.IMAGES:
            media.check_size(files, every_frame=bool(name))
        arrays = list(map(decode, files))
        if len({array.shape for array in arrays}) > 1:
            raise SummaryStoreError(
                f"The items of {found.tag!r} differ in shape. Read them one by one, with read(i)."
            )
        item_shape = (found.attrs[name], *found.shape[1:]) if name else found.shape[1:]
        stacked = np.stack(arrays) if arrays else np.zeros((0, *item_shape), found.dtype)
        return stacked[(first, *rest)]

    def files(self, item: int) -> tuple[str, ...]:
        found = self._description
        extensions = found.extensions or (dialects.KINDS[found.dashboard].extension,)
        return extensions[item % len(extensions)], *found.attachments

    def stream(self, item: int, extension: str) -> Iterator[Buffer]:
        found = self._description
        with self._reporting_damage():
            content = _last_record.unpack(self._refs)
            if extension in found.attachments:
                yield content.attachments[extension]
            elif found.extensions:
                yield content.files[item]
            elif extension == ".npy":
                array = content.arrays[""]
                yield from codecs.stream_npy(array.shape, array.dtype, [array])
            else:
                arrays = _item_of(content.arrays, item) if found.batch else dict(content.arrays)
                yield dialects.KINDS[found.dashboard].export(arrays.pop(""), self.attrs, **arrays)

    def spans(self, item: int) -> list[tuple[EventFile, int, int]]:
        return list(dict.fromkeys(ref.span for ref in self._refs))

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except CorruptDataError as error:
            ref = self._refs[0]
            file, offset, size = ref.span
            raise file.damaged(offset, size, str(error), ref.tag, ref.step) from None


def _item_of(arrays: Mapping[str, np.ndarray], item: int) -> dict[str, np.ndarray]:
    """Take one item of each array that has it. An array of one item serves the whole batch."""
    return {
        name: array[item % len(array)]
        for name, array in arrays.items()
        if len(array) == 1 or item < len(array)
    }


class _HasMembers(Protocol):
    @property
    def batch(self) -> bool: ...
    def read_member(self, name: str, index: Any) -> Any: ...
    def spans(self, item: int) -> list[tuple[EventFile, int, int]]: ...


class ForeignMember(Body):
    """An array beside the main one, which its owner reads. If no type is given, reading tells."""

    def __init__(self, owner: _HasMembers, name: str, array_type: ArrayType | None = None) -> None:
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
