"""Reads the arrays, images and other values that other writers put in event files.

Such values share the tables of our own records. The scanner gives each a row of `tables.chunks`
whose `array` line holds its `Description`. A `ForeignBody` answers from that description, and
fetches the record only when the value itself is wanted.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from summarystore import _foreign as foreign
from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._foreign import MESH_PARTS, Dashboard, Description, media
from summarystore._foreign.media import FRAMES, ArrayType
from summarystore._format import codecs, dtypes, headers
from summarystore._format.framing import Buffer
from summarystore._format.tables import Tables
from summarystore._kinds import dialects
from summarystore._read.body import Body
from summarystore._read.files import EventFile

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_CACHED_BYTES = 8 << 20
_STRINGS: dict[str, np.dtype] = {dtypes.TEXT: np.dtype(str), foreign.BYTE_STRINGS: np.dtype(bytes)}


def description_line(found: Description, other_bytes: int) -> bytes:
    """Spell a description for the tables, with the bytes of its record that other values take."""
    return headers.dump((found, other_bytes))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueRef:
    """All that the tables say of one value. It pickles without them."""

    span: tuple[EventFile, int, int]
    """The file, offset and size of the value's whole record."""
    step: int
    description: Description

    @classmethod
    def of(cls, file: EventFile, tables: Tables, row_number: int) -> "ValueRef":
        row = tables.chunks[row_number]
        found, other_bytes = headers.parse(tables.lines[int(row["array"])], tuple[Description, int])
        span = file, int(row["offset"]), int(row["size"]) + other_bytes
        return cls(span=span, step=int(row["step"]), description=found)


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
            *_, size = refs[-1].span
            if has_neighbours or size <= _CACHED_BYTES:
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
        found, *others = (ref.description for ref in refs)
        self._description = found
        self.shape, self.batch, self.stats = found.shape, found.batch, found.stats
        is_string = found.dtype in _STRINGS
        self.dtype = _STRINGS[found.dtype] if is_string else dtypes.from_name(found.dtype)
        self.attrs = found.attrs
        if found.part:
            self.attrs = found.attrs | {"parts": [MESH_PARTS[d.part] for d in (found, *others)]}
        # A mesh has its faces and colours beside the main array, and an animation its frames.
        self._member_types = {
            MESH_PARTS[part.part]: ArrayType(shape=part.shape, dtype=part.dtype) for part in others
        }
        if found.dashboard == Dashboard.IMAGES and FRAMES in found.attrs:
            shape = *found.shape[: found.batch], found.attrs[FRAMES], *found.shape[found.batch :]
            self._member_types = {FRAMES: ArrayType(shape=shape, dtype=found.dtype)}
        self.members = tuple(self._member_types)

    def member(self, name: str) -> Body:
        return ForeignMember(self, functools.partial(self._read, name), self._member_types[name])

    def read(self, index: Any) -> Any:
        return self._read("", index)

    def _read(self, name: str, index: Any) -> Any:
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
            raise file.damaged(offset, size, str(error), self._description.tag, ref.step) from None


def _item_of(arrays: Mapping[str, np.ndarray], item: int) -> dict[str, np.ndarray]:
    """Take one item of each array that has it. An array of one item serves the whole batch."""
    return {
        name: array[item % len(array)]
        for name, array in arrays.items()
        if len(array) == 1 or item < len(array)
    }


class ForeignMember(Body):
    """An array beside the main one, which its owner reads. If no type is given, reading tells."""

    def __init__(
        self, owner: Body, read: Callable[[Any], Any], array_type: ArrayType | None = None
    ) -> None:
        self._owner, self._read, self._type, self.batch = owner, read, array_type, owner.batch

    @cached_property
    def dtype(self) -> np.dtype:
        return dtypes.from_name(self._type.dtype) if self._type else self.read(...).dtype

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self._type.shape if self._type else self.read(...).shape

    def read(self, index: Any) -> Any:
        return self._read(index)

    def spans(self, item: int) -> list[tuple[EventFile, int, int]]:
        return self._owner.spans(item)
