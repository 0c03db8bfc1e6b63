"""The meshes that `SummaryWriter` and other writers store, and the PLY files that they become."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._format import dtypes
from summarystore._format.wire import field, varint
from summarystore._kinds.arrays import as_array, is_real
from summarystore._kinds.protocol import ArrayLike, Attrs, Content, Kind, Preview

_PLY_TYPES = {"float32": "float", "float64": "double", "uint8": "uchar"}

# TensorBoard's MeshPluginData has this number and name for each of a mesh's arrays.
_PARTS = {"": (1, "VERTEX"), "faces": (2, "FACE"), "colors": (3, "COLOR")}
# These are its field numbers, or for an integer field the whole key.
_NAME, _PART_KEY, _CONFIG, _SHAPE, _PARTS_KEY = 2, b"\x18", 5, 6, b"\x38"


class Mesh(Kind):
    """A batch of meshes, whose vertices, faces and colours each have shape (meshes, n, 3)."""

    kind = "mesh"
    extension = ".ply"
    arrays = ("vertices", "colors", "faces")
    preview_items = None
    preview_arrays = True

    def __init__(
        self,
        vertices: ArrayLike,
        *,
        colors: ArrayLike | None,
        faces: ArrayLike | None,
        config: Mapping[str, Any] | None,
    ) -> None:
        self.vertices = vertices
        self.colors = colors
        self.faces = faces
        self.config = config

    def content(self, tag: str) -> Content:
        data = as_array(self.vertices, tag)
        given = {"faces": self.faces, "colors": self.colors}
        arrays = {name: as_array(x, tag) for name, x in given.items() if x is not None}
        for name, array in {"vertices": data, **arrays}.items():
            shape = tuple(array.shape)
            if shape[2:] != (3,) or shape[0] != data.shape[0] or not is_real(array.dtype):
                raise ValueError(
                    f"Mesh {tag!r} has {name} of dtype {array.dtype} and shape {shape}. Pass "
                    "real numbers of shape (meshes, n, 3), with as many meshes in each array."
                )
        # The preview needs the tag, since the dashboard takes each array under a tag of its own.
        config = {"config": json.dumps(self.config, sort_keys=True)} if self.config else {}
        return Content(data, {"tag": tag, **config}, item_ndim=2, arrays=arrays)

    @classmethod
    def preview(
        cls,
        items: Sequence[np.ndarray],
        attrs: Attrs,
        files: Sequence[bytes],
        arrays: Mapping[str, Sequence[np.ndarray]] | None = None,
    ) -> Sequence[Preview]:
        parts = {"": items, **(arrays or {})}
        present = sum(1 << _PARTS[name][0] for name in parts)
        previews = []
        for name, part in parts.items():
            number, suffix = _PARTS[name]
            with np.errstate(over="ignore"):
                tensor = dtypes.widen(np.stack(part)).astype(np.float32)
            content = b"".join(
                [
                    field(_NAME, attrs["tag"].encode()),
                    _PART_KEY + varint(number),
                    field(_CONFIG, attrs.get("config", "{}").encode()),
                    field(_SHAPE, b"".join(map(varint, tensor.shape))),
                    _PARTS_KEY + varint(present),
                ]
            )
            tag = f"{attrs['tag']}_{suffix}"
            previews.append(Preview(plugin="mesh", tensor=tensor, content=content, tag=tag))
        return previews

    @classmethod
    def export(
        cls,
        item: np.ndarray,
        attrs: Attrs,
        *,
        faces: np.ndarray | None = None,
        colors: np.ndarray | None = None,
    ) -> bytes:
        with np.errstate(all="ignore"):
            return _binary_ply(item, faces, colors)

    @classmethod
    def exports_exactly(cls, dtype: np.dtype, attrs: Attrs) -> bool:
        return True


def _binary_ply(vertices: np.ndarray, faces: np.ndarray | None, colors: np.ndarray | None) -> bytes:
    vertices = dtypes.widen(vertices)
    points = vertices if vertices.dtype == np.float32 else vertices.astype(np.float64)
    elements = {"vertex": dict(zip("xyz", points.T, strict=True))}
    if colors is not None:
        colors = dtypes.widen(colors).astype(np.float64)
        whole = np.array_equal(colors, np.nan_to_num(colors).clip(0, 255).round())
        channels = colors.astype(np.uint8 if whole else np.float32).T
        # Colours that are not one to a vertex are still kept, as an element of their own.
        owner = "vertex" if len(colors) == len(points) else "color"
        elements.setdefault(owner, {}).update(zip(("red", "green", "blue"), channels, strict=True))
    lines, body = ["ply", "format binary_little_endian 1.0"], []
    for element, columns in elements.items():
        layout = [(name, column.dtype) for name, column in columns.items()]
        rows = np.rec.fromarrays(list(columns.values()), layout)
        lines.append(f"element {element} {len(rows)}")
        lines += [f"property {_PLY_TYPES[c.dtype.name]} {name}" for name, c in columns.items()]
        body.append(rows.tobytes())
    if faces is not None:
        triangles = np.empty(len(faces), [("corners", "u1"), ("vertices", "<i4", 3)])
        triangles["corners"], triangles["vertices"] = 3, dtypes.widen(faces)
        lines += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        body.append(triangles.tobytes())
    return b"".join(["\n".join([*lines, "end_header\n"]).encode(), *body])
