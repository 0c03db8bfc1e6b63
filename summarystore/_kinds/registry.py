"""Finds a kind by its stored name, and says which files its items extract as.

This is the reader's door to the kinds. A log holds only a kind's name. That is either built in, or
the name of an entry point of an installed package: an "outside" kind. An outside kind may be
missing or faulty, and neither costs the data, because its items always extract as `.npy` too.
"""

import functools
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from summarystore._errors import SummaryStoreError, warn
from summarystore._format import codecs
from summarystore._kinds import annotations
from summarystore._kinds.audio import Audio
from summarystore._kinds.histogram import Histogram
from summarystore._kinds.hparams import HParams
from summarystore._kinds.image import Image, Video
from summarystore._kinds.mesh import Mesh
from summarystore._kinds.pr_curve import PrCurve
from summarystore._kinds.protocol import FIELDS, IDS, MASKS, Attrs, Kind
from summarystore._kinds.table import Table
from summarystore._kinds.tensor import Scalar, Statistics, Tensor
from summarystore._kinds.text import File, Graph, Raw, Text, Verbatim

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_BUILT_IN: dict[str, type[Kind]] = {
    kind.kind: kind
    for kind in (
        Audio,
        File,
        Graph,
        Histogram,
        HParams,
        Image,
        Mesh,
        PrCurve,
        Raw,
        Scalar,
        Statistics,
        Table,
        Tensor,
        Text,
        Video,
    )
}
_ENTRY_POINT_GROUP = "summarystore.kinds"
# An outside kind's extension goes into the paths of files, so it must not hold a separator.
_SAFE_EXTENSION = re.compile(r"(\.[A-Za-z0-9_-]{1,16}){1,2}")


class ExportError(SummaryStoreError):
    """An outside kind could not make its file. The array itself is intact."""


def find(name: str) -> type[Kind]:
    """Return the class of the kind that is stored as `name`.

    A kind that is not installed, or fails to load, is treated as a `Tensor`.
    """
    return _BUILT_IN.get(name) or _load(name)


def is_outside(name: str) -> bool:
    return name not in _BUILT_IN


def is_verbatim(name: str) -> bool:
    """Say whether an item's file is its array's bytes, which can be copied a block at a time."""
    return issubclass(_BUILT_IN.get(name, Kind), Verbatim)


def check(kind: type[Kind], tag: str) -> None:
    """Refuse to write a kind without a name, or one that would be read as a built-in kind."""
    name = getattr(kind, "kind", None)
    if not (isinstance(name, str) and name):
        raise TypeError(
            f"{kind.__name__} {tag!r} has no name to be stored under. Set `kind` in its class, "
            "as in kind = 'point_cloud'."
        )
    if name in _BUILT_IN and not issubclass(kind, _BUILT_IN[name]):
        raise TypeError(
            f"{kind.__name__} {tag!r} has kind = {name!r}, which is the name of a built-in kind. "
            "Choose another."
        )


@functools.cache
def _load(name: str) -> type[Kind]:
    """Import the one package that has the kind `name`, and no other."""
    for entry in _entry_points():
        if entry.name != name:
            continue
        try:
            kind = entry.load()
            if not (isinstance(kind, type) and issubclass(kind, Kind)):
                raise TypeError("it is not a subclass of summarystore.Kind")
            if kind.kind != name:
                raise ValueError(f"its class has kind = {kind.kind!r}")
            if not _SAFE_EXTENSION.fullmatch(kind.extension):
                raise ValueError(f"its extension is {kind.extension!r}, not one like '.ply'")
            return kind
        except (Exception, SystemExit) as error:
            warn(
                f"The kind {name!r} failed to load from {entry.value} ({error!r}), so its "
                "values are given as exact arrays. Upgrade or uninstall its package."
            )
    return Tensor


@functools.cache
def _entry_points() -> list["EntryPoint"]:
    import importlib.metadata  # It is slow to import, and most logs have no outside kind.

    try:
        entries = list(importlib.metadata.entry_points(group=_ENTRY_POINT_GROUP))
    except Exception as error:  # Any package's malformed metadata fails the whole listing.
        warn(f"Installed kinds cannot be listed ({error!r}), so they are given as exact arrays.")
        return []
    for entry in entries:
        if not is_outside(entry.name):
            warn(f"{entry.value} is ignored: {entry.name!r} is the name of a built-in kind.")
    return entries


# An item's own files


def extensions(name: str, shape: tuple[int, ...], dtype: np.dtype, attrs: Attrs) -> tuple[str, ...]:
    """List an item's files: its ordinary one, and the array too if that one may lose data."""
    kind = find(name)
    if kind is Table:  # Its rows are only fields, which go into the tag's CSV file.
        return ()
    is_empty_picture = kind in (Image, Video) and 0 in shape  # A PNG has at least one pixel.
    if kind.extension == ".npy" or is_empty_picture:
        return (".npy",)
    if not is_outside(name) and kind.exports_exactly(dtype, attrs):
        return (kind.extension,)
    return kind.extension, ".npy"


def exported_arrays(name: str) -> tuple[str, ...]:
    """List the further arrays that go into an item's ordinary file, which `export` then takes."""
    return ("faces", "colors") if name == Mesh.kind else ()


def export(
    name: str, extension: str, item: np.ndarray, attrs: Attrs, **arrays: np.ndarray
) -> bytes:
    """Make an item's ordinary file.

    Raises:
        ExportError: An outside kind failed, in whatever way.
    """
    kind = find(name)
    if not is_outside(name):
        return kind.export(item, attrs, **arrays)
    try:
        if kind.extension != extension:  # The file was planned by another process.
            raise LookupError("this process lacks the package that the others have")
        return bytes(memoryview(kind.export(item, attrs)))
    except (Exception, SystemExit) as error:
        raise ExportError(
            f"The kind {name!r} failed to export a {extension} file ({error!r}), so the exact "
            "array is given as .npy. Upgrade or uninstall the kind's package."
        ) from error


def decode_text(stored: np.ndarray) -> str:
    """Return the `str` that `Text` stored."""
    return stored.tobytes().decode(errors="surrogatepass")


# The files of an item's further arrays


def array_extensions(
    name: str, member: str, dtype: np.dtype, item: np.ndarray | None = None
) -> tuple[str, ...]:
    """List the files of an item's part of the further array `member`.

    Without `item` these are all that it may need. Given `item`, they are those that it does need.
    """
    if member in (IDS, *exported_arrays(name)) or member.startswith(FIELDS):
        return ()
    if name != Image.kind:
        return (".npy",)
    # An image's sizes are those of its files, and its boxes go into the `coco_files`.
    return annotations.mask_extensions(dtype, item) if member.startswith(MASKS) else ()


def export_array(extension: str, item: np.ndarray) -> bytes:
    """Make one of the files that `array_extensions` lists."""
    if extension == ".png":
        return annotations.export_mask(item)
    return codecs.encode_npy(item.astype(str) if item.dtype == object else item)


def coco_files(name: str, stored: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Name the files of a tag's boxes, each with the further arrays that it is made from."""
    return annotations.coco_files(stored) if name == Image.kind else {}
