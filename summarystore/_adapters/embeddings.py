"""Writes the files from which stock TensorBoard's projector reads an embedding.

The projector reads no event files. It wants vectors and labels as TSV, a sprite of thumbnails as
PNG, and one file for the run that lists them all.
"""

import math
import re
import urllib.parse
from collections.abc import Iterable, Sequence

import numpy as np

from summarystore._adapters.conventions import as_picture, as_text, drawn_range, tile
from summarystore._foreign import projector
from summarystore._format import codecs, dtypes
from summarystore._kinds import ArrayLike
from summarystore._kinds.arrays import as_array, is_real
from summarystore._kinds.image import draw
from summarystore._storage import Location

_SEPARATORS = re.compile(r"[\t\r\n]+")


def write_embedding(
    folder: Location,
    *,
    tag: str,
    step: int,
    vectors: ArrayLike,
    labels: ArrayLike | None,
    header: Sequence[object] | None,
    images: ArrayLike | None,
) -> None:
    """Add an embedding to those of the run in `folder`, in place of one of that tag and step."""
    matrix = np.asarray(as_array(vectors, tag))
    if matrix.ndim != 2 or not is_real(matrix.dtype):
        raise ValueError(
            f"The embedding {tag!r} has dtype {matrix.dtype} and shape {matrix.shape}. Pass a row "
            "of real numbers for each point."
        )
    for name, each in (("metadata", labels), ("label_img", images)):
        if each is not None and len(each) != len(matrix):
            raise ValueError(
                f"The embedding {tag!r} has {len(matrix)} points, and {name} for {len(each)}. "
                "Pass one for each point."
            )
    # Slashes and dots are escaped, so that no tag leads out of the run's folder.
    within = f"{step:05d}/{urllib.parse.quote(tag, safe=' ').replace('.', '%2E')}"
    tensor_path, labels_path, sprite_path = f"{within}/tensors.tsv", "", ""
    sprite_size: tuple[int, ...] = ()
    files = {tensor_path: _vector_lines(dtypes.widen(matrix))}
    if labels is not None:
        labels_path = f"{within}/metadata.tsv"
        files[labels_path] = [_checked_labels(tag, labels, header).encode()]
    if images is not None and len(images):
        batch = np.asarray(as_picture(images, tag, "NCHW", "NHWC"))
        side = math.ceil(math.sqrt(len(batch)))
        sprite_path, sprite_size = f"{within}/sprite.png", (batch.shape[2], batch.shape[1])
        files[sprite_path] = [
            codecs.encode_png(draw(tile(list(batch), side, side), drawn_range(batch)))
        ]

    for path, content in files.items():
        (folder / path).write(content, overwrite=True, durable=True)
    declared = projector.Declared(
        name=projector.tensor_name(tag, step),
        tensor=tensor_path,
        labels=labels_path,
        sprite=sprite_path,
        sprite_size=sprite_size,
    )
    _declare(folder / projector.CONFIG, declared)


def _vector_lines(matrix: np.ndarray) -> Iterable[bytes]:
    numbers = matrix.astype(np.uint8) if matrix.dtype == bool else matrix
    return (("\t".join(map(repr, row.tolist())) + "\n").encode() for row in numbers)


def _checked_labels(
    tag: str, labels: ArrayLike, header: Sequence[object] | None
) -> projector.Labels:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if header is None or not len(header):
        return projector.Labels(columns=[], rows=[[_cell(label)] for label in labels])
    columns, rows = list(map(_cell, header)), [list(map(_cell, row)) for row in labels]
    if any(len(row) != len(columns) for row in rows):
        raise ValueError(
            f"The embedding {tag!r} has {len(columns)} names in metadata_header. Give each row of "
            "metadata as many columns."
        )
    # The projector would take the header of a single column for the first label.
    return projector.Labels(columns=columns if len(columns) > 1 else [], rows=rows)


def _cell(label: object) -> str:
    """The projector knows no quoting, so a tab or a line break would shift the later labels."""
    return _SEPARATORS.sub(" ", as_text(label) if isinstance(label, bytes) else str(label))


def _declare(config: Location, declared: projector.Declared) -> None:
    """List an embedding in the run's file. The text is kept, unless an entry must be replaced."""
    text = config.read() if config.stat() else b""
    earlier = projector.parse(text).embeddings
    if declared in earlier:
        return
    others = [each for each in earlier if each.name != declared.name]
    if len(others) < len(earlier):
        text = projector.encode(others)
    config.write([text, b"\n", projector.encode([declared])], overwrite=True, durable=True)
