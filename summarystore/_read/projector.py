"""Follows a projector's configuration to the files of its embeddings, never leaving SOURCE.

A path counts only if the listing of SOURCE has it, so nothing else is ever opened.
"""

import dataclasses
import functools
import hashlib
import math
import os
import posixpath
from collections.abc import Mapping
from typing import NamedTuple

from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._foreign import checkpoints, projector
from summarystore._foreign.projector import Declared
from summarystore._read import sidecars
from summarystore._read.files import EventFile
from summarystore._read.loss import Loss
from summarystore._read.sidecars import Bounds, Sidecar, SidecarFile
from summarystore._storage import Entry, Location
from summarystore._storage.archives import Member

_PLUGIN_FOLDER = "plugins/org_tensorflow_tensorboard_projector"
_TEXT_EXTENSIONS = (".tsv", ".txt", ".csv")
_BINARY_EXTENSIONS = (".bytes", ".bin")


class Embedding(NamedTuple):
    """Vectors, with what labels them. `shape` is empty if only a file of text can tell it."""

    tag: str
    step: int
    vectors: SidecarFile
    shape: tuple[int, ...]
    dtype: str = "float64"
    span: tuple[int, int] | None = None
    """The offset and size of the vectors, if they are binary."""
    checksum: int | None = None
    labels: SidecarFile | None = None
    sprite: SidecarFile | None = None
    sprite_size: tuple[int, ...] = ()

    @property
    def size_bytes(self) -> int:
        stored = self.span[1] if self.span else self.vectors.size_bytes
        return stored + sum(file.size_bytes for file in (self.labels, self.sprite) if file)


@dataclasses.dataclass(frozen=True)
class ProjectorFile(EventFile):
    """A configuration, which stands among its run's event files.

    Its size and version are those of all its embeddings' files.
    """

    is_event_file = False
    embeddings: tuple[Embedding, ...] = dataclasses.field(default=(), compare=False, repr=False)


@functools.lru_cache(1024)
def _config(file: SidecarFile) -> projector.Config:
    return projector.parse(_read(file, projector.MAX_CONFIG_BYTES))


@functools.lru_cache(1024)
def _latest_checkpoint(file: SidecarFile) -> str:
    return projector.latest_checkpoint(_read(file, projector.MAX_CONFIG_BYTES))


@functools.lru_cache(1024)
def _variables(file: SidecarFile, names: tuple[str, ...]) -> dict[str, checkpoints.Variable | str]:
    """Each variable, or why it cannot be read."""
    index = checkpoints.VariableIndex(_read(file, checkpoints.MAX_INDEX_BYTES))
    found: dict[str, checkpoints.Variable | str] = {}
    for name in names:
        try:
            found[name] = index.variable(name)
        except CorruptDataError as error:
            found[name] = str(error)
    return found


def _read(file: SidecarFile, max_bytes: int) -> bytes:
    if file.size_bytes > max_bytes:
        raise CorruptDataError(f"it has {file.size_bytes} bytes, beyond the limit of {max_bytes}")
    return file.read()


class Projector:
    """What one configuration declares. `root` is None for an archive."""

    def __init__(
        self, name: str, root: Location | None, listed: Mapping[str, Entry | Member]
    ) -> None:
        self._config, self._root, self._listed = SidecarFile.of(listed[name]), root, listed
        self._folder = posixpath.dirname(name)
        self._run = self._folder.removesuffix(_PLUGIN_FOLDER).rstrip("/") or "."
        self._bounds = Bounds.of(root, self._run)
        self._files = {self._config: None}
        self._embeddings: list[Embedding] = []
        self._unread: list[str] = []
        self._has_bookmarks = False
        self.losses: list[Loss] = []
        try:
            self._follow(_config(self._find(projector.CONFIG)))
        except SummaryStoreError as error:
            self._lose(str(error).rstrip("."))

    def file(self) -> ProjectorFile | None:
        if not self._embeddings:
            return None
        versions = ascii([(file.name, file.version, file.size_bytes) for file in self._files])
        version, config = hashlib.sha256(versions.encode()).hexdigest(), self._config
        size = config.size_bytes + sum(embedding.size_bytes for embedding in self._embeddings)
        where = config.location, config.name, self._run, size, version
        return ProjectorFile(*where, embeddings=tuple(self._embeddings))

    def sidecar(self) -> Sidecar:
        notes = [f"{len(self._embeddings):,} read as tensor(s)"] if self._embeddings else []
        if self._unread:
            notes.append(f"{len(self._unread):,} not read, as {self._unread[0]}")
        files = tuple(self._files)
        is_read = bool(self._embeddings) and not (self._unread or self._has_bookmarks)
        return Sidecar(
            self._run, sidecars.PROJECTOR, files, self._bounds, "; ".join(notes), is_read
        )

    def _lose(self, reason: str, tag: str | None = None, step: int | None = None) -> None:
        self.losses.append(Loss(self._run, self._config.name, None, None, reason, tag, step))

    def _follow(self, config: projector.Config) -> None:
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
                self._lose(str(error), tag, step)
            labels, sprite = (
                self._optional(path, found) for path in (declared.labels, declared.sprite)
            )
            self._has_bookmarks |= bool(self._optional(declared.bookmarks, None))
            if found:
                size = declared.sprite_size if sprite else ()
                self._embeddings.append(
                    found._replace(labels=labels, sprite=sprite, sprite_size=size)
                )

    def _in_file(self, declared: Declared, tag: str, step: int) -> Embedding:
        file, shape = self._find(declared.tensor), declared.shape
        name, size = file.name.lower(), file.size_bytes
        fits = len(shape) == 2 and size == 4 * math.prod(shape) > 0
        if name.endswith(_TEXT_EXTENSIONS) or not (fits or name.endswith(_BINARY_EXTENSIONS)):
            return Embedding(tag, step, file, shape)
        if not fits:
            raise CorruptDataError(
                f"the {size} bytes of {file.name} are not float32 of the tensor_shape {shape!r:.80}"
            )
        return Embedding(tag, step, file, shape, "float32", (0, size))

    def _checkpoint(self, declared: str) -> str:
        """The path of the checkpoint that is named, or else of the latest here or one folder up."""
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
            index = self._find(checkpoint + checkpoints.INDEX)
        except CorruptDataError:
            # Keras 3 declares embeddings that it never stores so, and checkpoints are often pruned.
            self._unread.append(f"SOURCE has no TensorFlow checkpoint for {name!r:.200}")
            return None
        variable = _variables(index, names)[name]
        if isinstance(variable, str):
            self._unread.append(f"{variable} ({name!r:.200} in {index.name})")
            return None
        dtype, shape, suffix, offset, size, checksum = variable
        file = self._find(checkpoint + suffix)
        if offset + size > file.size_bytes:
            raise CorruptDataError(f"{file.name} ends before the variable does")
        return Embedding(tag, step, file, shape, dtype, (offset, size), checksum)

    def _optional(self, path: str, owner: Embedding | None) -> SidecarFile | None:
        try:
            return self._find(path) if path else None
        except CorruptDataError as error:
            if owner:
                self._lose(str(error), owner.tag, owner.step)
            return None

    def _find(self, path: str) -> SidecarFile:
        names = (self._name(spelling) for spelling in (path, path.replace("\\", "/")))
        name = next((name for name in names if name in self._listed), None)
        file = SidecarFile.of(self._listed[name]) if name else None
        if file is None or not self._bounds.hold(file):
            raise CorruptDataError(
                f"the path {path!r:.200} is missing or leads outside SOURCE, and is not followed; "
                "put the file in the run's folder, and give its path from there"
            )
        self._files[file] = None
        return file

    def _name(self, path: str) -> str:
        """What the listing would call the file at this path."""
        if self._root and path.startswith(f"{self._root}/"):
            return posixpath.normpath(path.removeprefix(f"{self._root}/"))
        name = posixpath.normpath(posixpath.join(self._folder, path))
        if name in self._listed or not self._bounds.folders or "\0" in name:
            return name
        # The listing has a folder under one name only, however many links lead to it.
        root = self._bounds.folders[0]
        return os.path.realpath(os.path.join(root, name)).removeprefix(root).replace(os.sep, "/")
