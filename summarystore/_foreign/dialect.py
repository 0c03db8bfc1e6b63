"""Says what the values in another writer's events are, and takes them out.

TensorFlow 1 and 2, Keras, PyTorch and tensorboardX each store the same things differently. During a
scan, a `Dialect` turns each value of a parsed event into a `Number` or a `Description`, which is
small enough for the tables. When the value is read, `Unpacked` takes the description and the event
again, and gives the arrays or the stored files.
"""

import dataclasses
import enum
import json
import math
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
import numpy as np

from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError
from summarystore._foreign import media, tensors
from summarystore._format import dtypes, events, stats, wire
from summarystore._format.framing import Buffer
from summarystore._format.stats import Stats
from summarystore._salvage import evidence

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.histogram_pb2 import HistogramProto
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.compat.proto.tensor_pb2 import TensorProto

_SummaryValue: TypeAlias = "Summary.Value"

Plugin = tuple[str, bytes]
"""A plugin's name, and its content unless that is long."""

WHOLE_EVENT = -1
"""The position of something that is a field of the event itself, such as a graph."""

MESH_PARTS = {1: "vertices", 2: "faces", 3: "colors"}
BYTE_STRINGS = "bytes"
"""The dtype of a tensor of strings."""


_VERTICES = 1
_TAG_PATH = 5, 1, 1  # The numbers of an event's summary, of its values, and of their tags.
_KERAS_MODEL = "graph_keras_model"
_GRAPH_PLUGINS = (
    _KERAS_MODEL,
    "graph_run_metadata",
    "graph_run_metadata_graph",
    "graph_tagged_run_metadata",
)
_PLAIN_PLUGINS = ("", "tensor", "scalars", "histograms", "pr_curves", "mesh", "text")
_DATA_CLASS_SCALAR = 1
_SESSION_START = 1
_MAX_SMALL_FILL = 1 << 16
_MAX_ATTRIBUTE_CHARACTERS = 4096
_MAX_INHERITED_BYTES = 64 << 10
_FLOAT32 = struct.Struct("<f")


class Dashboard(enum.StrEnum):
    """Where stock TensorBoard shows a value, by the name of that plugin."""

    AUDIO = "audio"
    GRAPHS = "graphs"
    HISTOGRAMS = "histograms"
    HPARAMS = "hparams"
    IMAGES = "images"
    MESH = "mesh"
    PR_CURVES = "pr_curves"
    PROJECTOR = "projector"
    SCALARS = "scalars"
    TEXT = "text"
    NONE = ""
    """An array that no stock dashboard shows."""
    UNKNOWN = "?"
    """Something that is not even an array."""


@dataclasses.dataclass(kw_only=True, slots=True)
class Number:
    """A scalar. `position` is its place among the values of its event."""

    position: int
    tag: str
    dtype: str
    bits: bytes
    """Its own little-endian bytes."""
    finite: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Refused:
    """A value that contradicts itself, or claims more than the limits allow."""

    tag: str
    reason: str


class Description(msgspec.Struct, kw_only=True, array_like=True):
    """Any value but a scalar. The reader keeps it in a file's tables, as a line of JSON."""

    dashboard: Dashboard
    dtype: str
    shape: tuple[int, ...]
    tag: str = ""
    position: int = WHOLE_EVENT
    """Its place among the values of its event."""
    extensions: tuple[str, ...] = ()
    """If the items are stored as files: an extension for each, or one that all share."""
    batch: bool = False
    attrs: dict[str, Any] = msgspec.field(default_factory=dict)
    stats: Stats | None = None
    attachments: tuple[str, ...] = ()
    """The extensions of further files that come with each item."""
    part: int = 0
    """Which of `MESH_PARTS` this is. Only a mesh spans several values."""
    parts: int = 0
    """How many parts the writer said that there are, if it did."""


def parse(payload: Buffer) -> "Event":
    """Parse an `Event`, even if its tags are not UTF-8, which TensorFlow lets through."""
    try:
        return events.parse_event(payload)
    except CorruptDataError:
        return events.parse_event(_with_escaped_tags(bytes(payload), _TAG_PATH))


def _with_escaped_tags(message: bytes, path: Sequence[int]) -> bytes:
    if not path:
        return message.decode(errors="backslashreplace").encode()
    pieces, position = [], 0
    for field in evidence.fields_in(message):
        is_on_path = (field.number, field.wire_type) == (path[0], evidence.BYTES)
        if is_on_path and field.end <= len(message):
            inner = _with_escaped_tags(message[field.start : field.end], path[1:])
            pieces.append(wire.field(field.number, inner))
        else:
            pieces.append(message[position : field.end])
        position = field.end
    return b"".join(pieces) + message[position:]


def is_restart(event: "Event") -> bool:
    """Whether the writer says here that what it wrote from the event's step on is abandoned."""
    return event.session_log.status == _SESSION_START


# Describing values.


class Dialect:
    """Describes the events of one file, in order, since only a tag's first value names its plugin.

    Attributes:
        plugins: The plugin that was last named for each tag.
        unclaimed: The tags of tensors that came before any plugin was named for them.
    """

    def __init__(self, plugins: Mapping[str, Plugin] | None = None) -> None:
        self.plugins = dict(plugins or {})
        self.unclaimed: set[str] = set()

    def describe(self, event: "Event") -> Iterator[Number | Description | Refused]:
        """Yield each value of the event. A file's version and a session's markers have none."""
        if event.WhichOneof("what") != "summary":
            yield from filter(None, [_whole_event(event)])
        for position, value in enumerate(event.summary.value):
            tag = value.tag or value.node_name
            try:
                yield self._describe_value(position, tag, value)
            except CorruptDataError as error:
                yield Refused(tag=tag, reason=str(error))

    def _describe_value(
        self, position: int, tag: str, value: _SummaryValue
    ) -> Number | Description:
        form = value.WhichOneof("value")
        if form == "simple_value":
            bits, finite = _FLOAT32.pack(value.simple_value), math.isfinite(value.simple_value)
            return Number(position=position, tag=tag, dtype="float32", bits=bits, finite=finite)

        plugin, content = self._plugin(tag, value)
        found: Description | None = None
        if form == "image":
            declared = value.image.height, value.image.width, 3
            found = _images([value.image.encoded_image_string], declared, batch=False)
        elif form == "audio":
            found = _clips([value.audio.encoded_audio_string], batch=False)
            found.attrs.setdefault("sample_rate", _json_number(value.audio.sample_rate))
        elif form == "histo":
            found = _legacy_histogram(value.histo)
        elif plugin == Dashboard.HPARAMS:
            found = _hparams(value.metadata.plugin_data.content)
        elif form == "tensor" and value.tensor.dtype == tensors.DT_STRING:
            found = _strings(plugin, value.tensor)
            if found and not plugin and found.dashboard != Dashboard.NONE:
                self.plugins[tag] = found.dashboard.value, b""  # The content gave it away.
                self.unclaimed.discard(tag)
        elif form == "tensor" and tensors.dtype_name(value.tensor):
            if value.metadata.data_class == _DATA_CLASS_SCALAR:
                plugin = Dashboard.SCALARS
            listed, shape = tensors.listed(value.tensor), tensors.shape_of(value.tensor)
            if plugin == Dashboard.SCALARS and math.prod(shape) == 1 and listed.dtype.kind != "c":
                one = tensors.filled(listed, (1,))
                dtype, bits = one.dtype.name, one.tobytes()
                finite = math.isfinite(dtypes.widen(one)[0])
                return Number(position=position, tag=tag, dtype=dtype, bits=bits, finite=finite)
            found = _numbers(plugin, content, listed, shape)

        if found is None:
            size = value.ByteSize()
            found = Description(dashboard=Dashboard.UNKNOWN, dtype="uint8", shape=(size,))
        found.position = position
        if found.dashboard != Dashboard.MESH:  # The parts of a mesh go by the mesh's name.
            found.tag = tag
        if found.dashboard == Dashboard.UNKNOWN or (
            found.dashboard == Dashboard.NONE and plugin not in _PLAIN_PLUGINS
        ):
            found.attrs["plugin"] = plugin[:_MAX_ATTRIBUTE_CHARACTERS]
            found.attachments = tuple(_attachments(value))
        if text := value.metadata.summary_description:
            found.attrs["description"] = text[:_MAX_ATTRIBUTE_CHARACTERS]
        return found

    def _plugin(self, tag: str, value: _SummaryValue) -> Plugin:
        plugin, content = value.metadata.plugin_data.plugin_name, value.metadata.plugin_data.content
        if plugin:
            self.plugins[tag] = plugin, content if len(content) <= _MAX_INHERITED_BYTES else b""
        elif value.HasField("tensor"):
            plugin, content = self.plugins.get(tag, ("", b""))
            if not plugin:
                self.unclaimed.add(tag)
        return plugin, content


def _whole_event(event: "Event") -> Description | None:
    """Describe what an event holds in place of a summary, such as a graph."""
    from google.protobuf.unknown_fields import UnknownFieldSet

    what = event.WhichOneof("what")
    if what in ("file_version", "session_log") or (what is None and not UnknownFieldSet(event)):
        return None
    tag, dashboard = what or "unknown_event", Dashboard.GRAPHS
    if what == "tagged_run_metadata":
        tag = f"run_metadata/{event.tagged_run_metadata.tag}"
    elif what not in ("graph_def", "meta_graph_def"):
        dashboard = Dashboard.UNKNOWN
    shape, attrs = (len(_event_bytes(event)),), {"event_field": what or "unknown"}
    return Description(tag=tag, dashboard=dashboard, dtype="uint8", shape=shape, attrs=attrs)


def _extensions(items: Sequence[bytes], default: str) -> tuple[str, ...]:
    found = tuple(map(media.extension, items))
    return found if len(set(found)) > 1 else found[:1] or (default,)


def _images(items: Sequence[bytes], declared: tuple[int, ...], *, batch: bool) -> Description:
    """The shape that the writer `declared` is used only if the first image has no header."""
    array_type = media.image_type(items[0]) if items else None
    shape = array_type.shape if array_type else tuple(max(0, length) for length in declared)
    frames = max(map(media.frame_count, set(items)), default=1)
    return Description(
        dashboard=Dashboard.IMAGES,
        dtype=array_type.dtype if array_type else "uint8",
        shape=(len(items), *shape) if batch else shape,
        batch=batch,
        extensions=_extensions(items, ".png"),
        attrs={media.FRAMES: frames} if frames > 1 else {},
    )


def _clips(items: Sequence[bytes], *, batch: bool) -> Description:
    wav = media.wav_header(items[0]) if items else None
    shape = wav.shape if wav else (0, 1)
    return Description(
        dashboard=Dashboard.AUDIO,
        dtype=wav.dtype if wav else "int16",
        shape=(len(items), *shape) if batch else shape,
        batch=batch,
        extensions=_extensions(items, ".wav"),
        attrs={"sample_rate": wav.sample_rate} if wav else {},
    )


def _legacy_histogram(histogram: "HistogramProto") -> Description:
    if len(histogram.bucket) != len(histogram.bucket_limit):
        raise CorruptDataError("a histogram has different numbers of limits and counts")
    shape = len(histogram.bucket), 3
    found = Description(dashboard=Dashboard.HISTOGRAMS, dtype="float64", shape=shape)
    for name in "min", "max", "num", "sum", "sum_squares":
        found.attrs[name] = _json_number(getattr(histogram, name))
    mean = histogram.sum / histogram.num if histogram.num > 0 else math.nan
    if all(map(math.isfinite, (histogram.min, histogram.max, mean))):
        found.stats = Stats(min=histogram.min, max=histogram.max, mean=mean)
    return found


def _hparams(content: bytes) -> Description | None:
    try:
        _hparams_json(content)
    except CorruptDataError:
        return None
    return Description(dashboard=Dashboard.HPARAMS, dtype=dtypes.TEXT, shape=())


def _strings(plugin: str, tensor: "TensorProto") -> Description | None:
    """Describe a tensor of strings, in which TensorFlow 2 stores images, clips, text and graphs."""
    cells, shape = tensors.strings(tensor), tensors.shape_of(tensor)
    # Images follow their width and height, and each clip has a label. So they can be recognised
    # even where damage took the value that named the plugin.
    sized = len(cells) >= 2 and all(cell.isdigit() and len(cell) < 10 for cell in cells[:2])
    looks_like_images = not plugin and sized and len(cells) > 2 and media.is_image(cells[2])
    if (plugin == Dashboard.IMAGES and len(cells) >= 2) or looks_like_images:
        declared = (int(cells[1]), int(cells[0]), 3) if sized else (0, 0, 3)
        return _images(cells[2:], declared, batch=True)
    paired = len(shape) == 2 and shape[1] == 2 and len(cells) == 2 * shape[0]
    looks_like_clips = not plugin and paired and cells and media.wav_header(cells[0])
    if (plugin == Dashboard.AUDIO and paired) or looks_like_clips:
        found = _clips(cells[::2], batch=True)
        if any(cells[1::2]):
            found.attrs["labels"] = [label.decode(errors="replace") for label in cells[1::2]]
        return found
    if plugin == Dashboard.TEXT:
        attrs = {"table_shape": list(shape)} if len(cells) != 1 else {}
        return Description(dashboard=Dashboard.TEXT, dtype=dtypes.TEXT, shape=(), attrs=attrs)
    if plugin in _GRAPH_PLUGINS and len(cells) == 1:
        return Description(
            dashboard=Dashboard.GRAPHS,
            dtype="uint8",
            shape=(len(cells[0]),),
            attrs={"plugin": plugin},
            extensions=(".json",) if plugin == _KERAS_MODEL else (),
        )
    # numpy pads strings to one width, and drops their trailing zero bytes.
    padded = len(cells) * max(map(len, cells), default=0)
    exact = len(cells) == math.prod(shape) and not any(cell.endswith(b"\0") for cell in cells)
    if not plugin and exact and padded - sum(map(len, cells)) <= tensors.MAX_FILLED_BYTES:
        return Description(dashboard=Dashboard.NONE, dtype=BYTE_STRINGS, shape=shape)
    return None


def _numbers(
    plugin: str, content: bytes, listed: np.ndarray, shape: tuple[int, ...]
) -> Description:
    """Describe a numeric tensor: as its plugin's kind if it has that shape, else as an array."""
    dtype, is_real, found = listed.dtype.name, listed.dtype.kind != "c", None
    if is_real and plugin == Dashboard.HISTOGRAMS and shape[1:] == (3,):
        found = Description(dashboard=Dashboard.HISTOGRAMS, dtype="float64", shape=shape)
    elif is_real and plugin == Dashboard.PR_CURVES and shape[:-1] == (6,):
        found = Description(dashboard=Dashboard.PR_CURVES, dtype=dtype, shape=shape)
    elif is_real and plugin == Dashboard.MESH and shape[2:] == (3,) and shape[0] <= len(listed):
        found = _mesh_part(content, dtype, shape)
    is_spelled_out = math.prod(shape) - len(listed) <= _MAX_SMALL_FILL
    if found is None:
        measured = stats.measure(tensors.filled(listed, shape)) if is_spelled_out else None
        return Description(dashboard=Dashboard.NONE, dtype=dtype, shape=shape, stats=measured)
    if not is_spelled_out:  # These are exported as text, where each value takes many bytes.
        raise CorruptDataError(f"{len(listed)} values claim the shape {shape}, beyond the limit")
    return found


def _mesh_part(content: bytes, dtype: str, shape: tuple[int, ...]) -> Description | None:
    from google.protobuf.message import DecodeError
    from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData

    try:
        data = MeshPluginData.FromString(content)
    except DecodeError:
        return None
    if data.content_type not in MESH_PARTS:
        return None
    config = data.json_config[:_MAX_ATTRIBUTE_CHARACTERS]
    return Description(
        tag=data.name,
        dashboard=Dashboard.MESH,
        dtype=dtype,
        shape=shape,
        batch=True,
        attrs={"config": config} if config not in ("", "{}", "null") else {},
        part=data.content_type,
        parts=sum(data.components >> part & 1 for part in MESH_PARTS),
    )


# Taking a described value out of its event.


class Unpacked:
    """A value with its event at hand, or the parts of a mesh with theirs, vertices first."""

    def __init__(self, parts: Sequence[tuple[Description, "Event"]]) -> None:
        if any(found.position >= len(event.summary.value) for found, event in parts):
            raise CorruptDataError("the record has changed since it was indexed")
        self._parts = parts

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """The main array under "", and the others by name. Text is a vector of its bytes."""
        if self._parts[0][0].part > _VERTICES:
            raise CorruptDataError("the mesh's vertices are missing")
        return {
            MESH_PARTS[found.part] if found.part > _VERTICES else "": _array(found, event)
            for found, event in self._parts
        }

    @cached_property
    def files(self) -> list[bytes]:
        """The stored bytes of each item, where `Description.extensions` says that it is a file."""
        found, event = self._parts[0]
        value = event.summary.value[found.position]
        if found.dashboard == Dashboard.IMAGES:
            image = value.image.encoded_image_string
            return tensors.strings(value.tensor)[2:] if found.batch else [image]
        if found.dashboard == Dashboard.AUDIO:
            clip = value.audio.encoded_audio_string
            return tensors.strings(value.tensor)[::2] if found.batch else [clip]
        return [self.arrays[""].tobytes()]

    @cached_property
    def attachments(self) -> dict[str, bytes]:
        """The files that `Description.attachments` lists."""
        found, event = self._parts[0]
        return _attachments(event.summary.value[found.position])


def _array(found: Description, event: "Event") -> np.ndarray:
    if found.position == WHOLE_EVENT:
        return np.frombuffer(_event_bytes(event), np.uint8)
    value = event.summary.value[found.position]
    if found.dashboard == Dashboard.UNKNOWN:
        return np.frombuffer(value.SerializeToString(), np.uint8)
    if value.HasField("histo"):
        return _bins(value.histo)
    if found.dashboard == Dashboard.HPARAMS:
        return np.frombuffer(_hparams_json(value.metadata.plugin_data.content), np.uint8)
    if found.dtype == BYTE_STRINGS:
        return np.array(tensors.strings(value.tensor), np.bytes_).reshape(found.shape)
    if value.tensor.dtype == tensors.DT_STRING:
        return np.frombuffer(tensors.text(value.tensor), np.uint8)
    array = tensors.numbers(value.tensor)
    return array if array.dtype.name == found.dtype else dtypes.widen(array).astype(found.dtype)


def _bins(histogram: "HistogramProto") -> np.ndarray:
    """Return rows of left, right and count. The open outer edges close at the data's range."""
    right = np.array(histogram.bucket_limit, np.float64)
    if not len(right):
        return np.zeros((0, 3))
    left = np.concatenate([[min(right[0], histogram.min)], right[:-1]])
    if right[-1] >= sys.float_info.max:
        right[-1] = max(left[-1], histogram.max)
    return np.stack([left, right, np.array(histogram.bucket, np.float64)], axis=1)


def _event_bytes(event: "Event") -> bytes:
    """Return the bytes of what an event holds in place of a summary."""
    what = event.WhichOneof("what")
    if what in ("graph_def", "meta_graph_def"):
        return getattr(event, what)
    if what == "tagged_run_metadata":
        return event.tagged_run_metadata.run_metadata
    return event.SerializeToString()


def _attachments(value: _SummaryValue) -> dict[str, bytes]:
    """Return the metadata of an unknown plugin's value, and the bytes that it holds, as files."""
    metadata = value.metadata
    described = {
        "tag": value.tag,
        "plugin": metadata.plugin_data.plugin_name,
        "display_name": metadata.display_name,
        "description": metadata.summary_description,
        "data_class": metadata.data_class,
    }
    files = {".metadata.json": _to_json(described)}
    held = {".content": metadata.plugin_data.content}
    if len(value.tensor.string_val) == 1:
        held[".data"] = value.tensor.string_val[0]
    for name, data in held.items():
        if data:
            is_json = data[:1] + data.rstrip()[-1:] in (b"{}", b"[]")
            files[name + (".json" if is_json else media.extension(data))] = data
    return files


def _hparams_json(content: bytes) -> bytes:
    """Spell an experiment, or the start or end of a session, as JSON."""
    from google.protobuf.message import DecodeError
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    try:
        data = HParamsPluginData.FromString(content)
    except DecodeError:
        raise CorruptDataError("the hparams do not parse") from None
    which = data.WhichOneof("data")
    if which is None:
        raise CorruptDataError("the hparams are empty")
    return _to_json(_plain(getattr(data, which)))


def _plain(value: Any, field: Any = None) -> Any:
    """Convert a message. Protobuf's own JSON refuses a NaN, and turns the integer 32 into 32.0."""
    if hasattr(value, "ListFields"):
        fields = {field.name: _plain(inner, field) for field, inner in value.ListFields()}
        name = value.DESCRIPTOR.full_name
        if name == "google.protobuf.Value":
            return None if "null_value" in fields else next(iter(fields.values()), None)
        if name == "google.protobuf.ListValue":
            return fields.get("values", [])
        return fields.get("fields", {}) if name == "google.protobuf.Struct" else fields
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**53 else _json_number(value)
    if isinstance(value, int):
        named = field and field.enum_type and field.enum_type.values_by_number.get(value)
        return named.name if named else value
    if isinstance(value, str):
        return value
    if hasattr(value, "items"):
        return {key: _plain(value[key]) for key in sorted(value)}
    return [_plain(inner, field) for inner in value]


def _json_number(value: float) -> float | str:
    """JSON has no NaN or infinity, so those are spelled out."""
    return value if math.isfinite(value) else repr(value)


def _to_json(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n"
