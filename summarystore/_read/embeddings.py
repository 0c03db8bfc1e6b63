"""Reads the embeddings that were logged for TensorBoard's projector, as tensors.

Embeddings are not in event files. A run has a `projector_config.pbtxt`, which names files of
vectors, labels and sprites. `Projector` follows those names during discovery, and gives a
`ProjectorFile` that stands among the run's event files. Each embedding gets a row in that file's
tables, and an `EmbeddingBody` reads it.

A configuration may name any path. One counts only if the listing of the source has it, so nothing
outside the source is ever opened.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._foreign import Dashboard, media, projector
from summarystore._foreign.projector import Declared
from summarystore._format import dtypes
from summarystore._format.framing import Buffer
from summarystore._format.headers import Series
from summarystore._format.tables import NO_LINE, TableBuilder, Tables
from summarystore._kinds import dialects
from summarystore._read import sidecars
from summarystore._read.body import Body
from summarystore._read.files import EventFile
from summarystore._read.foreign import ForeignMember
from summarystore._read.losses import Loss, error_for
from summarystore._read.sidecars import Listed, Sidecar
from summarystore._storage import Location

_PLUGIN_FOLDER = "plugins/org_tensorflow_tensorboard_projector"
_TEXT_EXTENSIONS = (".tsv", ".txt", ".csv")
_BINARY_EXTENSIONS = (".bytes", ".bin")
_EXTENSION = re.compile(r"\.[a-z0-9]{1,5}")
_LABELS, _SPRITE = "labels", "sprite"
_LABELS_FILE = ".labels.tsv"
_CACHED_BYTES = 64 << 20
_MAX_ROW_BYTES = (1 << 32) - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Embedding:
    """Vectors, with what labels them. `shape` is empty if only a file of text can tell it."""

    tag: str
    step: int
    vectors: Listed
    shape: tuple[int, ...]
    dtype: str = "float64"
    span: tuple[int, int] | None = None
    """The offset and size of the vectors, if they are binary."""
    checksum: int | None = None
    labels: Listed | None = None
    sprite: Listed | None = None
    sprite_size: tuple[int, ...] = ()

    @property
    def size_bytes(self) -> int:
        stored = self.span[1] if self.span else self.vectors.size_bytes
        return stored + sum(file.size_bytes for file in (self.labels, self.sprite) if file)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProjectorFile(EventFile):
    """A configuration, which stands among its run's event files.

    Its size and version are those of all its embeddings' files.
    """

    is_event_file = False
    embeddings: tuple[Embedding, ...] = dataclasses.field(default=(), compare=False, repr=False)


# Finding the files. Every change in the folder repeats this, so unchanged files are cached.


@functools.lru_cache(1024)
def _config(file: Listed) -> projector.ProjectorConfig:
    return projector.parse(_read(file, projector.MAX_CONFIG_BYTES))


@functools.lru_cache(1024)
def _latest_checkpoint(file: Listed) -> str:
    return projector.latest_checkpoint(_read(file, projector.MAX_CONFIG_BYTES))


@functools.lru_cache(1024)
def _variables(file: Listed, names: tuple[str, ...]) -> dict[str, projector.Variable | str]:
    return projector.find_variables(_read(file, projector.MAX_INDEX_BYTES), names)


def _read(file: Listed, max_bytes: int) -> bytes:
    if file.size_bytes > max_bytes:
        raise CorruptDataError(f"it has {file.size_bytes} bytes, beyond the limit of {max_bytes}")
    return sidecars.read(file)


class Projector:
    """Follows the configuration called `name` to its files. `root` is None for an archive.

    Attributes:
        losses: What the configuration declares and the source lacks.
    """

    def __init__(self, name: str, root: Location | None, listed: Mapping[str, Listed]) -> None:
        self._config, self._root, self._listed = listed[name], root, listed
        self._folder = posixpath.dirname(name)
        self._run = self._folder.removesuffix(_PLUGIN_FOLDER).rstrip("/") or "."
        self._folders = sidecars.own_folders(root, self._run)
        self._files = {self._config: None}  # These are the files found so far, in order.
        self._embeddings: list[Embedding] = []
        self._unread: list[str] = []
        self._has_bookmarks = False
        self.losses: list[Loss] = []
        try:
            self._follow(_config(self._find(projector.CONFIG)))
        except SummaryStoreError as error:
            self._report(str(error).rstrip("."))

    def file(self) -> ProjectorFile | None:
        if not self._embeddings:
            return None
        versions = ascii([(file.relative, file.version, file.size_bytes) for file in self._files])
        return ProjectorFile(
            location=self._config.location,
            name=self._config.relative,
            run=self._run,
            size_bytes=self._config.size_bytes + sum(each.size_bytes for each in self._embeddings),
            version=hashlib.sha256(versions.encode()).hexdigest(),
            embeddings=tuple(self._embeddings),
        )

    def sidecar(self) -> Sidecar:
        notes = [f"{len(self._embeddings):,} read as tensor(s)"] if self._embeddings else []
        if self._unread:
            notes.append(f"{len(self._unread):,} not read, as {self._unread[0]}")
        return Sidecar(
            run=self._run,
            what=sidecars.PROJECTOR,
            files=tuple(self._files),
            folders=self._folders,
            note="; ".join(notes),
            is_read=bool(self._embeddings) and not (self._unread or self._has_bookmarks),
        )

    def _report(self, reason: str, tag: str | None = None, step: int | None = None) -> None:
        run, name = self._run, self._config.relative
        self.losses.append(
            Loss(run=run, file=name, start=None, end=None, reason=reason, tag=tag, step=step)
        )

    def _follow(self, config: projector.ProjectorConfig) -> None:
        names = tuple(declared.name for declared in config.embeddings if not declared.tensor)
        checkpoint = self._checkpoint(config.checkpoint) if names else ""
        for declared in config.embeddings:
            tag, step = declared.tag_and_step(checkpoint)
            found: Embedding | None = None
            try:
                if declared.tensor:
                    found = self._in_file(declared, tag, step)
                else:
                    found = self._in_checkpoint(declared.name, names, checkpoint, tag, step)
            except CorruptDataError as error:
                self._report(str(error), tag, step)
            labels, sprite = (
                self._optional(path, found) for path in (declared.labels, declared.sprite)
            )
            self._has_bookmarks |= bool(self._optional(declared.bookmarks, None))
            if found:
                size = declared.sprite_size if sprite else ()
                self._embeddings.append(
                    dataclasses.replace(found, labels=labels, sprite=sprite, sprite_size=size)
                )

    def _in_file(self, declared: Declared, tag: str, step: int) -> Embedding:
        file, shape = self._find(declared.tensor), declared.shape
        name, size = file.relative.lower(), file.size_bytes
        fits = len(shape) == 2 and size == 4 * math.prod(shape) > 0
        if name.endswith(_TEXT_EXTENSIONS) or not (fits or name.endswith(_BINARY_EXTENSIONS)):
            return Embedding(tag=tag, step=step, vectors=file, shape=shape)
        if not fits:
            raise CorruptDataError(
                f"the {size} bytes of {file.relative} are not float32 of the tensor_shape "
                f"{shape!r:.80}"
            )
        return Embedding(
            tag=tag, step=step, vectors=file, shape=shape, dtype="float32", span=(0, size)
        )

    def _checkpoint(self, declared: str) -> str:
        """Return the checkpoint that is named, or else the latest here or one folder up."""
        if declared:
            return declared
        for folder in "", "../":
            try:
                latest = _latest_checkpoint(self._find(folder + projector.CHECKPOINT_STATE))
            except CorruptDataError:
                continue
            # TensorFlow 1 writes the absolute path that the folder had then.
            return folder + posixpath.basename(latest.replace("\\", "/"))
        return ""

    def _in_checkpoint(
        self, name: str, names: tuple[str, ...], checkpoint: str, tag: str, step: int
    ) -> Embedding | None:
        try:
            index = self._find(checkpoint + ".index")
        except CorruptDataError:
            # Keras 3 declares embeddings that it never stores so, and checkpoints are often pruned.
            self._unread.append(f"SOURCE has no TensorFlow checkpoint for {name!r:.200}")
            return None
        variable = _variables(index, names)[name]
        if isinstance(variable, str):
            self._unread.append(f"{variable} ({name!r:.200} in {index.relative})")
            return None
        file = self._find(checkpoint + variable.suffix)
        if variable.offset + variable.size > file.size_bytes:
            raise CorruptDataError(f"{file.relative} ends before the variable does")
        return Embedding(
            tag=tag,
            step=step,
            vectors=file,
            shape=variable.shape,
            dtype=variable.dtype,
            span=(variable.offset, variable.size),
            checksum=variable.checksum,
        )

    def _optional(self, path: str, owner: Embedding | None) -> Listed | None:
        try:
            return self._find(path) if path else None
        except CorruptDataError as error:
            if owner:
                self._report(str(error), owner.tag, owner.step)
            return None

    def _find(self, path: str) -> Listed:
        names = (self._name(spelling) for spelling in (path, path.replace("\\", "/")))
        name = next((name for name in names if name in self._listed), None)
        file = self._listed[name] if name else None
        if file is None or not sidecars.lies_in(file, self._folders):
            raise CorruptDataError(
                f"the path {path!r:.200} is missing or leads outside SOURCE, and is not followed; "
                "put the file in the run's folder, and give its path from there"
            )
        self._files[file] = None
        return file

    def _name(self, path: str) -> str:
        """Return the name that the listing would have for the file at this path."""
        if self._root and path.startswith(f"{self._root}/"):
            return posixpath.normpath(path.removeprefix(f"{self._root}/"))
        name = posixpath.normpath(posixpath.join(self._folder, path))
        if name in self._listed or not self._folders or "\0" in name:
            return name
        # The listing has a folder under one name only, however many links lead to it.
        root = self._folders[0]
        return os.path.realpath(os.path.join(root, name)).removeprefix(root).replace(os.sep, "/")


# Reading the embeddings.


def tables_of(config: ProjectorFile) -> Tables:
    """Make a row for each embedding, with its number in place of an offset."""
    tables, kind = TableBuilder(config.name), dialects.KINDS[Dashboard.PROJECTOR].kind
    for number, embedding in enumerate(config.embeddings):
        tables.add_foreign_value(
            offset=number,
            slot=0,
            size=min(embedding.size_bytes, _MAX_ROW_BYTES),
            step=embedding.step,
            wall_time=0.0,
            series=tables.series(Series(tag=embedding.tag, kind=kind, dtype=embedding.dtype)),
            nonfinite=False,
            line=NO_LINE,
            group=int(tables.foreign_job, 16) ^ number,
            part=0,
            count=1,
            total=1,
        )
    return tables.build()


def _parse_vectors(embedding: Embedding) -> np.ndarray:
    if embedding.span is None:
        vectors = projector.parse_vectors(sidecars.read(embedding.vectors))
        if embedding.shape not in ((), vectors.shape):
            raise CorruptDataError(
                f"it has the shape {vectors.shape}, and {projector.CONFIG} says {embedding.shape}"
            )
        return vectors
    file, (offset, size) = embedding.vectors, embedding.span
    data = sidecars.read(file) if size == file.size_bytes else file.location.read(offset, size)
    if len(data) != size:
        raise CorruptDataError("the file is shorter than it was when listed")
    if embedding.checksum is not None:
        projector.check_checksum(data, embedding.checksum)
    return np.frombuffer(data, dtypes.from_name(embedding.dtype)).reshape(embedding.shape)


_recent_vectors = functools.lru_cache(1)(_parse_vectors)


@functools.lru_cache(4096)
def _shape_of_text(file: Listed) -> tuple[int, int]:
    return projector.vectors_shape(sidecars.read(file))


@functools.lru_cache(1)
def _labels(file: Listed, count: int) -> projector.Labels:
    return projector.parse_labels(sidecars.read(file), count)


class EmbeddingBody(Body):
    """The embedding with this `number` in `config`, with its labels and sprite as members.

    Damage to one of its three files spares the other two.
    """

    files_hold_members = True

    def __init__(self, config: ProjectorFile, number: int) -> None:
        self._config, self._embedding = config, config.embeddings[number]
        self.dtype = dtypes.from_name(self._embedding.dtype)
        files = {_LABELS: self._embedding.labels, _SPRITE: self._embedding.sprite}
        self.members = tuple(name for name, file in files.items() if file)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if self._embedding.span:
            return self._embedding.shape
        try:
            return _shape_of_text(self._embedding.vectors)
        except CorruptDataError:
            return 0, 0  # Reading the vectors raises the error.

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        # As on a graph, `event_field` marks what is not one of an event's summary values.
        attrs: dict[str, Any] = {"plugin": Dashboard.PROJECTOR.value, "event_field": None}
        with contextlib.suppress(CorruptDataError):
            if (file := self._embedding.labels) and (found := _labels(file, self.shape[0]).columns):
                attrs["label_columns"] = found
        if self._embedding.sprite_size:
            attrs["sprite_size"] = list(self._embedding.sprite_size)
        return attrs

    def member(self, name: str) -> Body:
        return ForeignMember(self, functools.partial(self._read_member, name))

    def read(self, index: Any) -> Any:
        embedding = self._embedding
        parse = _recent_vectors if embedding.size_bytes <= _CACHED_BYTES else _parse_vectors
        with self._reporting_damage(embedding.vectors):
            return np.array(parse(embedding)[index])

    def _read_member(self, name: str, index: Any) -> Any:
        if name == _LABELS:
            return self._labels().array()[index]
        with self._reporting_damage(self._embedding.sprite) as file:
            return media.decode_image(sidecars.read(file))[index]

    def files(self, item: int) -> tuple[str, ...]:
        extensions = [".npy", *([_LABELS_FILE] if self._embedding.labels else ())]
        if sprite := self._embedding.sprite:
            extension = posixpath.splitext(sprite.relative)[1].lower()
            extensions.append(".sprite" + (extension if _EXTENSION.fullmatch(extension) else ""))
        return tuple(extensions)

    def stream(self, item: int, extension: str) -> Iterator[Buffer]:
        if extension == ".npy":
            yield from super().stream(item, extension)
        elif extension == _LABELS_FILE:
            yield self._labels().encode()
        else:
            with self._reporting_damage(self._embedding.sprite) as file:
                yield from sidecars.stream(file)

    def copy(self, folder: Location, within: str, tag: str) -> Declared | None:
        """Write the intact files below `folder / within`, unless the vectors are damaged."""
        embedding, paths = self._embedding, {}
        try:
            vectors = self.read(...)
        except CorruptDataError:
            return None
        name, shape = "tensors.tsv", ()
        if embedding.span is None:
            content: Iterable[Buffer] = sidecars.stream(embedding.vectors)
        elif vectors.dtype == np.float32 and vectors.size:
            name, shape, content = "tensors.bytes", vectors.shape, [dtypes.as_bytes(vectors)]
        else:  # The projector's binary form is float32 alone.
            rows = (row.tolist() for row in dtypes.widen(vectors))
            content = (("\t".join(map(repr, row)) + "\n").encode() for row in rows)
        (folder / f"{within}/{name}").write(content, overwrite=False, durable=True)
        for extension in self.files(0)[1:]:
            path = f"{within}/{extension[1:]}"
            with contextlib.suppress(CorruptDataError):
                (folder / path).write(self.stream(0, extension), overwrite=False, durable=True)
                paths[_LABELS if extension == _LABELS_FILE else _SPRITE] = path
        return Declared(
            name=projector.tensor_name(tag, embedding.step),
            tensor=f"{within}/{name}",
            shape=shape,
            labels=paths.get(_LABELS, ""),
            sprite=paths.get(_SPRITE, ""),
            sprite_size=embedding.sprite_size,
        )

    def _labels(self) -> projector.Labels:
        assert self._embedding.labels is not None
        with contextlib.suppress(CorruptDataError):
            return _labels(self._embedding.labels, self.shape[0])
        count = len(self.read(...))  # It may be the vectors that are at fault.
        with self._reporting_damage(self._embedding.labels) as file:
            return _labels(file, count)

    @contextlib.contextmanager
    def _reporting_damage(self, file: Listed | None) -> Iterator[Listed]:
        assert file is not None
        try:
            yield file
        except CorruptDataError as error:
            loss = Loss(
                run=self._config.run,
                file=file.relative,
                start=0,
                end=file.size_bytes,
                reason=str(error),
                tag=self._embedding.tag,
                step=self._embedding.step,
            )
            self._config.noticed.add(loss)
            raise error_for(loss) from None


def check(config: ProjectorFile) -> tuple[Loss, ...]:
    """Read every file of every embedding, and return what is wrong with them."""
    losses = []
    for number in range(len(config.embeddings)):
        body = EmbeddingBody(config, number)
        for extension in body.files(0):
            try:
                for _ in body.stream(0, extension):
                    pass
            except CorruptDataError as error:
                losses.append(error.loss)
    return tuple(dict.fromkeys(losses))


def copy_embeddings(
    chosen: Iterable[tuple[ProjectorFile, Iterable[int]]],
    folder: Location,
    rename: Callable[[str], str] = str,
) -> int:
    """Write embeddings, given by their numbers, into one run's folder, for the projector to open.

    Returns how many. A folder that has a configuration already is left as it is.
    """
    target = folder / projector.CONFIG
    copies: list[Declared] = []
    bodies = [(config, int(number)) for config, places in chosen for number in places]
    if not bodies or target.stat():
        return 0
    try:
        for count, (config, number) in enumerate(bodies):
            tag = rename(config.embeddings[number].tag)
            body = EmbeddingBody(config, number)
            copies += filter(None, [body.copy(folder, f"embeddings/{count:05d}", tag)])
        if copies:
            target.write([projector.encode(copies)], overwrite=False, durable=True)
    except FileExistsError as error:
        raise SummaryStoreError(f"{error.filename} is in the way. Name a new folder.") from None
    return len(copies)
