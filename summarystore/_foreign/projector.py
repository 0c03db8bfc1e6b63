"""The formats of the files that TensorBoard's projector reads.

A configuration says where a run's embeddings lie. Their vectors are in a file of tab-separated
text or of float32, or in a TensorFlow checkpoint, and their labels in another file of text. People
edit these by hand or in a spreadsheet, so an error says what is wrong and how to save the file.
This module only parses and encodes bytes; `_read.embeddings` finds and opens the files.
"""

import contextlib
import csv
import dataclasses
import io
import math
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from crc32c import crc32c

from summarystore._errors import CorruptDataError
from summarystore._foreign import tensors
from summarystore._format import dtypes
from summarystore._format.framing import mask
from summarystore._salvage import evidence

CONFIG = "projector_config.pbtxt"
CHECKPOINT_STATE = "checkpoint"
"""The file in which TensorFlow names a folder's latest checkpoint."""
MAX_CONFIG_BYTES = 4 << 20
MAX_INDEX_BYTES = 64 << 20

# PyTorch and tensorboardX pad the step to five characters. TensorFlow's "name:0" is no step.
_STEP = re.compile(r"(.+):(\d{5,18}|-\d{4,18})", re.DOTALL)
_CHECKPOINT_STEP = re.compile(r"-(\d{1,18})$")
_LATEST = re.compile(r'^model_checkpoint_path:\s*(".*")', re.MULTILINE)
_VARIABLE = "/.ATTRIBUTES/VARIABLE_VALUE"

_NEWLINE = re.compile(r"\r\n?|\n")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$')
_CELL = re.compile(r'(?:"((?:[^"]|"")*+)"|([^"\t\r\n]*+))(\t|\r\n?|\n|\Z)')
_MAX_ABSENT_CELLS = 1 << 22
_SAVE = "save it as tab-separated UTF-8 text"

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_MAX_KEY_BYTES = 4096
# Fields of BundleHeaderProto, and of BundleEntryProto.
_SHARDS, _BIG_ENDIAN = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CHECKSUM, _SLICES = range(1, 8)


# The configuration.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declared:
    """One embedding, with its paths as they are written. Without `tensor` it is in a checkpoint."""

    name: str
    tensor: str = ""
    shape: tuple[int, ...] = ()
    labels: str = ""
    sprite: str = ""
    sprite_size: tuple[int, ...] = ()
    bookmarks: str = ""

    def tag_and_step(self, checkpoint: str) -> tuple[str, int]:
        if not self.tensor:
            numbered = _CHECKPOINT_STEP.search(checkpoint)
            tag = self.name.removesuffix(":0").removesuffix(_VARIABLE)
            return tag, int(numbered[1]) if numbered else 0
        if stepped := _STEP.fullmatch(self.name):
            return stepped[1], int(stepped[2])
        return self.name or "embedding", 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProjectorConfig:
    embeddings: tuple[Declared, ...]
    checkpoint: str


def tensor_name(tag: str, step: int) -> str:
    """Return the name from which `Declared.tag_and_step` gets these back."""
    return f"{tag}:{step:05d}"


def parse(data: bytes) -> ProjectorConfig:
    from google.protobuf import text_format
    from tensorboard.plugins.projector import projector_config_pb2

    config = projector_config_pb2.ProjectorConfig()
    try:
        text_format.Merge(_text(data), config, allow_unknown_field=True)
    except (text_format.ParseError, RecursionError, ValueError) as error:
        raise CorruptDataError(f"it does not parse ({error!s:.200})") from None
    embeddings = (
        Declared(
            name=found.tensor_name,
            tensor=found.tensor_path,
            shape=tuple(found.tensor_shape),
            labels=found.metadata_path,
            sprite=found.sprite.image_path,
            sprite_size=tuple(found.sprite.single_image_dim),
            bookmarks=found.bookmarks_path,
        )
        for found in config.embeddings
    )
    # tensorboardX appends to the file, so an embedding that was written again stands there twice.
    distinct = tuple(dict.fromkeys(embeddings))
    return ProjectorConfig(embeddings=distinct, checkpoint=config.model_checkpoint_path)


def latest_checkpoint(state: bytes) -> str:
    """Return the path in a `CHECKPOINT_STATE` file, whose field a configuration has too."""
    line = _LATEST.search(_text(state))
    return parse(line[0].encode()).checkpoint if line else ""


def encode(embeddings: Iterable[Declared]) -> bytes:
    """Write the configuration of embeddings that each have a file of their own."""
    from tensorboard.plugins.projector import projector_config_pb2

    config = projector_config_pb2.ProjectorConfig()
    for declared in embeddings:
        added = config.embeddings.add(
            tensor_name=declared.name,
            tensor_path=declared.tensor,
            tensor_shape=declared.shape,
            metadata_path=declared.labels,
        )
        if declared.sprite:
            added.sprite.image_path = declared.sprite
            added.sprite.single_image_dim.extend(declared.sprite_size)
    return str(config).encode()


# Files of text.


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CorruptDataError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None


def _lines(data: bytes) -> list[str]:
    """Return the lines that hold something, without the empty columns at their ends."""
    lines = (line.rstrip() for line in _text(data).splitlines())
    return [line for line in lines if line.strip('\t "')]


def vectors_shape(data: bytes) -> tuple[int, int]:
    """Return the shape that `parse_vectors` gives if it succeeds, at a small part of the cost."""
    lines = _lines(data)
    return len(lines), lines[0].count("\t") + 1 if lines else 0


def parse_vectors(data: bytes) -> np.ndarray:
    """Return a row of float64 for each line."""
    if not (lines := _lines(data)):
        raise CorruptDataError("the file is empty")
    try:
        return _numbers(lines)
    except ValueError:
        raise CorruptDataError(_first_fault(data, lines)) from None


def _numbers(lines: Sequence[str]) -> np.ndarray:
    if any(line.count('"') % 2 for line in lines):
        raise ValueError("A line has a quotation mark that is not closed.")
    return np.loadtxt(lines, np.float64, comments=None, delimiter="\t", quotechar='"', ndmin=2)


def _are_numbers(line: str) -> bool:
    try:
        return bool(line.strip()) and _numbers([line]).size > 0
    except ValueError:
        return False


def _first_fault(data: bytes, lines: Sequence[str]) -> str:
    width, kept = lines[0].count("\t") + 1, set(lines)
    for number, line in enumerate(map(str.rstrip, _text(data).splitlines()), 1):
        cells = line.split("\t")
        if line in kept and not _are_numbers(line):
            column, cell = next(
                ((n, cell) for n, cell in enumerate(cells, 1) if not _are_numbers(cell)), (1, line)
            )
            return (
                f"line {number}, column {column} has {cell!r:.60}, which is not a number; the file "
                "must hold only numbers, with a decimal point, tabs between them and no header"
            )
        if line in kept and len(cells) != width:
            return f"line {number} has {len(cells)} numbers, and the first has {width}"
    return f"it is not a table of numbers; {_SAVE}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Labels:
    """A row for each vector. As in the projector, only a table of several columns has a header."""

    columns: list[str]
    rows: list[list[str]]

    def array(self) -> np.ndarray:
        table = np.array(self.rows, object).reshape(len(self.rows), len(self.columns) or 1)
        return table if self.columns else table[:, 0]

    def encode(self) -> bytes:
        """Write the table as writers do, without quotes unless it would then read back wrongly."""
        rows = [self.columns, *self.rows] if self.columns else self.rows
        plain = "".join("\t".join(row) + "\n" for row in rows)
        with contextlib.suppress(CorruptDataError):
            if parse_labels(plain.encode(), len(self.rows)) == self:
                return plain.encode()
        out = io.StringIO()
        csv.writer(out, delimiter="\t", lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(rows)
        return out.getvalue().encode()


def _unquoted(content: str) -> list[list[str]] | None:
    """Split the cells, if quotes are where spreadsheets put them: where needed, or on all text."""
    rows: list[list[str]] = [[]]
    position, has_needless_quotes, has_bare_text = 0, False, False
    while position < len(content):
        if not (cell := _CELL.match(content, position)):
            return None
        quoted, bare, end = cell.groups()
        has_needless_quotes |= quoted is not None and not _NEEDS_QUOTES.search(quoted)
        has_bare_text |= bool(bare) and not re.fullmatch(r"[-+.,\deE]+", bare)
        rows[-1].append(bare if quoted is None else quoted.replace('""', '"'))
        rows += [[]] if end != "\t" else []
        position = cell.end()
    return None if has_needless_quotes and has_bare_text else [row for row in rows if row]


def parse_labels(data: bytes, count: int) -> Labels:
    """Read the labels of `count` vectors. A table of another length would label them wrongly."""
    content = _text(data)
    if "\0" in content:
        raise CorruptDataError(f"it has zero bytes, as UTF-16 does; {_SAVE}")
    # Spreadsheets quote by CSV's rules. Writers never quote, and a label may be a lone quote.
    if '"' in content and (rows := _unquoted(content)):
        with contextlib.suppress(CorruptDataError):
            return _fitted(rows, count)
    lines = _NEWLINE.split(content)
    return _fitted([line.split("\t") for line in (lines if lines[-1] else lines[:-1])], count)


def _is_filled(row: list[str]) -> bool:
    return any(map(str.strip, row))


def _fitted(rows: list[list[str]], count: int) -> Labels:
    """Drop the empty rows and columns that an editor added, and check that `count` are left."""
    width = max((n for row in rows for n, cell in enumerate(row, 1) if cell.strip()), default=1)
    wanted, filled = count + (width > 1), list(filter(_is_filled, rows))
    # An empty line is an empty label if there is room for it, and otherwise was left by an editor.
    if len(rows) != wanted and len(filled) == wanted:
        rows = filled
    elif not any(map(_is_filled, rows[wanted:])) and all(map(_is_filled, rows[:1])):
        rows = rows[:wanted]
    if len(rows) != wanted:
        first = f", the first being {filled[0]!r:.80}" if filled else ""
        raise CorruptDataError(
            f"it has {len(filled)} rows of {width} column(s) for {count} vectors{first}; it needs "
            "a row for each, tabs between columns, and a header only if there are several columns"
        )
    if width * len(rows) > sum(map(len, rows)) + _MAX_ABSENT_CELLS:
        raise CorruptDataError(f"a row has {width} columns, and most have far fewer; {_SAVE}")
    rows = [row[:width] + [""] * (width - len(row)) for row in rows]
    return Labels(columns=rows[0], rows=rows[1:]) if width > 1 else Labels(columns=[], rows=rows)


# TensorFlow checkpoints.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variable:
    """Where a matrix lies in the data file whose name is the checkpoint's, plus `suffix`."""

    dtype: str
    shape: tuple[int, ...]
    suffix: str
    offset: int
    size: int
    checksum: int


def find_variables(index: bytes, names: Iterable[str]) -> dict[str, Variable | str]:
    """Look up variables in a checkpoint's `.index` file. A string says why one cannot be read.

    The file is a LevelDB table: its footer points to a block that points to the blocks of entries.
    """
    if len(index) < _FOOTER_BYTES or not index.endswith(_MAGIC):
        raise CorruptDataError("the checkpoint's index is cut off, or of another format")
    (_, _, start, size), _ = _varints(index, len(index) - _FOOTER_BYTES, 4)
    entries: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _block(index, start, size):
        (start, size), _ = _varints(handle, 0, 2)
        if start < end:
            raise CorruptDataError("the blocks of the checkpoint's index overlap")
        entries.update(_block(index, start, size))
        end = start + size
    found: dict[str, Variable | str] = {}
    for name in names:
        try:
            found[name] = _variable(entries, name)
        except CorruptDataError as error:
            found[name] = str(error)
    return found


def _variable(entries: Mapping[bytes, bytes], name: str) -> Variable:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.tensor_pb2 import TensorProto

    stored = entries.get(name.removesuffix(":0").encode()) if name else None
    if stored is None:
        raise CorruptDataError("the checkpoint has no variable of that name")
    header, entry = _message(entries.get(b"", b"")), _message(stored)
    if _SLICES in entry or _number(header, _BIG_ENDIAN):
        raise CorruptDataError("the variable is partitioned or big-endian")
    try:
        tensor = TensorProto(dtype=_number(entry, _DTYPE))
        tensor.tensor_shape.ParseFromString(entry.get(_SHAPE, b""))
    except (DecodeError, ValueError):
        raise CorruptDataError("the variable's entry does not parse") from None
    dtype, shape, size = tensors.dtype_name(tensor), tensors.shape_of(tensor), _number(entry, _SIZE)
    if not dtype or len(shape) != 2 or math.prod(shape) * dtypes.from_name(dtype).itemsize != size:
        raise CorruptDataError("the variable is not a matrix of numbers")
    return Variable(
        dtype=dtype,
        shape=shape,
        suffix=f".data-{_number(entry, _SHARD):05d}-of-{_number(header, _SHARDS):05d}",
        offset=_number(entry, _OFFSET),
        size=size,
        checksum=int.from_bytes(entry.get(_CHECKSUM, b""), "little"),
    )


def check_checksum(data: bytes, checksum: int) -> None:
    if mask(crc32c(data)) != checksum:
        raise CorruptDataError("the checkpoint fails its checksum")


def _varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        if (found := evidence.varint(data, position)) is None:
            raise CorruptDataError("the checkpoint's index is malformed")
        number, position = found
        numbers.append(number)
    return numbers, position


def _block(data: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield a block's keys and values. Each key gives only how it differs from the one before."""
    block = data[start : start + size + 1]
    check_checksum(block, int.from_bytes(data[start + size + 1 : start + size + 5], "little"))
    if block[-1:] != b"\0":
        raise CorruptDataError("the checkpoint's index is compressed")
    end = size - 4 * (1 + int.from_bytes(block[-5:-1], "little"))
    position, key = 0, b""
    while position < end:
        (shared, own, length), position = _varints(block, position, 3)
        key = (key[:shared] + block[position : position + own])[:_MAX_KEY_BYTES]
        position += own + length
        yield key, block[position - length : position]


def _message(data: bytes) -> dict[int, bytes]:
    return {field.number: data[field.start : field.end] for field in evidence.fields_in(data)}


def _number(message: dict[int, bytes], field: int) -> int:
    return _varints(message.get(field, b"\0"), 0, 1)[0][0]
