"""Reads an embedding that was logged for the projector as a tensor with its labels and sprite."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from summarystore._cached import cached_property
from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._foreign import Dashboard, checkpoints, media, projector, tsv
from summarystore._format import dtypes
from summarystore._format.framing import Buffer
from summarystore._read.body import Body
from summarystore._read.foreign_body import ForeignMember
from summarystore._read.loss import Loss, error_for
from summarystore._read.projector import Embedding, ProjectorFile
from summarystore._read.sidecars import SidecarFile
from summarystore._storage import Location

_LABELS, _SPRITE = "labels", "sprite"
_LABELS_FILE = ".labels.tsv"
_EXTENSION = re.compile(r"\.[a-z0-9]{1,5}")
_CACHED_BYTES = 64 << 20
_COPIES = "embeddings"


def _parse_vectors(embedding: Embedding) -> np.ndarray:
    if embedding.span is None:
        vectors = tsv.vectors(embedding.vectors.read())
        if embedding.shape not in ((), vectors.shape):
            raise CorruptDataError(
                f"it has the shape {vectors.shape}, and {projector.CONFIG} says {embedding.shape}"
            )
        return vectors
    file, (offset, size) = embedding.vectors, embedding.span
    data = file.read() if size == file.size_bytes else file.location.read(offset, size)
    if len(data) != size:
        raise CorruptDataError("the file is shorter than it was when listed")
    if embedding.checksum is not None:
        checkpoints.check(data, embedding.checksum)
    return np.frombuffer(data, dtypes.from_name(embedding.dtype)).reshape(embedding.shape)


_recent_vectors = functools.lru_cache(1)(_parse_vectors)


@functools.lru_cache(4096)
def _shape_of_text(file: SidecarFile) -> tuple[int, int]:
    return tsv.vectors_shape(file.read())


@functools.lru_cache(1)
def _labels(file: SidecarFile, count: int) -> tsv.Labels:
    return tsv.labels(file.read(), count)


class EmbeddingBody(Body):
    """Damage to one of its three files spares the other two. `number` is its place in `config`."""

    files_hold_members = True

    def __init__(self, config: ProjectorFile, number: int) -> None:
        self._config, self._embedding = config, config.embeddings[number]

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return dtypes.from_name(self._embedding.dtype)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if self._embedding.span:
            return self._embedding.shape
        try:
            return _shape_of_text(self._embedding.vectors)
        except CorruptDataError:
            return 0, 0  # Reading says why.

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        # As for a graph, `event_field` marks what is no value of a summary. This is in no event.
        attrs: dict[str, Any] = {"plugin": Dashboard.PROJECTOR.value, "event_field": None}
        with contextlib.suppress(CorruptDataError):
            if (file := self._embedding.labels) and (found := _labels(file, self.shape[0]).columns):
                attrs["label_columns"] = found
        if self._embedding.sprite_size:
            attrs["sprite_size"] = list(self._embedding.sprite_size)
        return attrs

    @property
    def members(self) -> tuple[str, ...]:  # type: ignore[override]
        files = {_LABELS: self._embedding.labels, _SPRITE: self._embedding.sprite}
        return tuple(name for name, file in files.items() if file)

    def member(self, name: str) -> Body:
        return ForeignMember(self, name)

    def read(self, index: Any) -> Any:
        embedding = self._embedding
        parse = _recent_vectors if embedding.size_bytes <= _CACHED_BYTES else _parse_vectors
        with self._blaming(embedding.vectors):
            return np.array(parse(embedding)[index])

    def read_member(self, name: str, index: Any) -> Any:
        if name == _LABELS:
            return self._labels().array()[index]
        with self._blaming(self._embedding.sprite) as file:
            return media.decode_image(file.read())[index]

    def files(self, item: int) -> tuple[str, ...]:
        extensions = [".npy", *([_LABELS_FILE] if self._embedding.labels else ())]
        if sprite := self._embedding.sprite:
            extension = posixpath.splitext(sprite.name)[1].lower()
            extensions.append(".sprite" + (extension if _EXTENSION.fullmatch(extension) else ""))
        return tuple(extensions)

    def stream(self, item: int, extension: str) -> Iterator[Buffer]:
        if extension == ".npy":
            yield from super().stream(item, extension)
        elif extension == _LABELS_FILE:
            yield self._labels().encode()
        else:
            with self._blaming(self._embedding.sprite) as file:
                yield from file.blocks()

    def check(self) -> Iterator[Loss]:
        """Reads each of the files."""
        for extension in self.files(0):
            try:
                for _ in self.stream(0, extension):
                    pass
            except CorruptDataError as error:
                yield error.loss

    def copy(self, folder: Location, within: str, tag: str) -> projector.Declared | None:
        """Writes the intact files below `folder / within`; nothing, if the vectors are damaged."""
        embedding, paths = self._embedding, {}
        try:
            vectors = self.read(...)
        except CorruptDataError:
            return None
        name, shape = "tensors.tsv", ()
        if embedding.span is None:
            content: Iterable[Buffer] = embedding.vectors.blocks()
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
        return projector.Declared(
            projector.tensor_name(tag, embedding.step),
            f"{within}/{name}",
            shape,
            paths.get(_LABELS, ""),
            paths.get(_SPRITE, ""),
            embedding.sprite_size,
        )

    def _labels(self) -> tsv.Labels:
        assert self._embedding.labels is not None
        with contextlib.suppress(CorruptDataError):
            return _labels(self._embedding.labels, self.shape[0])
        count = len(self.read(...))  # It may be the vectors that are at fault.
        with self._blaming(self._embedding.labels) as file:
            return _labels(file, count)

    @contextlib.contextmanager
    def _blaming(self, file: SidecarFile | None) -> Iterator[SidecarFile]:
        assert file is not None
        try:
            yield file
        except CorruptDataError as error:
            tag, step = self._embedding.tag, self._embedding.step
            loss = Loss(self._config.run, file.name, 0, file.size_bytes, str(error), tag, step)
            self._config.noticed.add(loss)
            raise error_for(loss) from None


def copy_embeddings(
    chosen: Iterable[tuple[ProjectorFile, Iterable[int]]],
    folder: Location,
    rename: Callable[[str], str] = str,
) -> int:
    """Writes embeddings, given by their places, into one run's folder, for the projector to open.

    Returns how many. A folder that has a configuration already is left as it is.
    """
    target = folder / projector.CONFIG
    copies: list[projector.Declared] = []
    bodies = [(config, int(number)) for config, places in chosen for number in places]
    if not bodies or target.stat():
        return 0
    try:
        for count, (config, number) in enumerate(bodies):
            tag = rename(config.embeddings[number].tag)
            body = EmbeddingBody(config, number)
            copies += filter(None, [body.copy(folder, f"{_COPIES}/{count:05d}", tag)])
        if copies:
            target.write([projector.encode(copies)], overwrite=False, durable=True)
    except FileExistsError as error:
        raise SummaryStoreError(f"{error.filename} is in the way. Name a new folder.") from None
    return len(copies)
