"""The masks, boxes and class names that `Image` takes: how they are checked, and their files.

A mask is the further array `masks/<name>`, and extracts as a label PNG for each item. Boxes are
`boxes/<name>`, with `boxes/<name>/labels` and `boxes/<name>/scores`, and extract as one JSON file
for the whole tag, in the layout of the COCO dataset.
"""

import dataclasses
import io
import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from summarystore._format import codecs, dtypes
from summarystore._format.framing import Buffer
from summarystore._kinds.arrays import (
    as_array,
    each_on_host,
    is_integer,
    is_list,
    is_real,
    padded,
    whole_number,
)
from summarystore._kinds.protocol import BOXES, MASKS, ArrayLike, Attrs

_MAX_LABEL = 1 << 53  # JavaScript, and so the tab, holds no larger integer exactly.
_MAX_PALETTE_LABEL = 255
_MAX_GREY_LABEL = 65535
_PADDING_LABEL = -1

# What follows `boxes/<name>` in the name of each part's array.
_BOX_SUFFIXES = {"boxes": "", "labels": "/labels", "scores": "/scores"}

# PASCAL VOC's colours: a label's bits are dealt to red, green and blue, from their top bits down.
_PALETTE = bytes(
    sum((label >> (3 * place + channel) & 1) << (7 - place) for place in range(3))
    for label in range(_MAX_PALETTE_LABEL + 1)
    for channel in range(3)
)


def checked_classes(classes: object, label: str) -> list[str] | dict[str, str]:
    """Return `classes` as an attribute: a list by label, or a dict whose keys JSON can hold."""
    if isinstance(classes, np.ndarray):
        classes = classes.tolist()
    if isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes):
        return list(classes)
    if isinstance(classes, Mapping) and all(isinstance(name, str) for name in classes.values()):
        labels = [whole_number(key, -_MAX_LABEL, _MAX_LABEL) for key in classes]
        if None not in labels:
            return dict(zip(map(str, labels), classes.values(), strict=True))
    raise TypeError(
        f"{label} has classes={classes!r:.80}. Pass a list with the name of each label from 0, "
        "or a mapping from label to name."
    )


def _checked_mapping(given: object, label: str, argument: str) -> Mapping[str, Any]:
    """Check `masks` or `boxes`, whose keys go into the names of arrays and the paths of files."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{label} has {argument} of type {type(given).__name__}. Pass a mapping, such as "
            f"{argument}={{'predicted': ...}}."
        )
    for name in given:
        if not (isinstance(name, str) and name) or "/" in name:
            raise ValueError(f"{label} has {argument} named {name!r}. Use a str without '/'.")
    return given


# Masks


def mask_arrays(
    masks: object, shape: tuple[int, ...], sizes: np.ndarray | None, label: str, tag: str
) -> dict[str, ArrayLike]:
    """Check `masks`, and return them as `Content.arrays`.

    `shape` is that of the pictures without their channels. If they came as a list and differ in
    size, `sizes` has each one's own.
    """
    arrays = {}
    for name, mask in _checked_mapping(masks, label, "masks").items():
        subject = f"{label} has a mask {name!r}"
        if sizes is not None and is_list(mask):
            items = each_on_host(mask, subject, tag)
            if [list(item.shape) for item in items] != sizes.tolist():
                raise ValueError(
                    f"{subject} whose {len(items)} item(s) do not have the sizes of the "
                    f"{len(sizes)} pictures. Pass one of shape (height, width) for each."
                )
            mask = padded(items)
        mask = as_array(mask, f"{tag}/{MASKS}{name}")
        if tuple(mask.shape) not in (shape, (*shape, 1)):
            raise ValueError(
                f"{subject} of shape {tuple(mask.shape)}; expected {shape}, a label for each "
                "pixel. For logits, pass logits.argmax(-1)."
            )
        if not (is_integer(mask.dtype) or mask.dtype == bool):
            raise TypeError(f"{subject} of dtype {mask.dtype}. Pass integer labels, or booleans.")
        arrays[MASKS + name] = mask
    return arrays


def mask_extensions(dtype: np.dtype, mask: np.ndarray | None) -> tuple[str, ...]:
    """List a mask's files: the PNG, and the array too unless its labels are known to fit a PNG."""
    if mask is not None and not mask.size:
        return (".npy",)
    fits = dtype.name in ("bool", "uint8", "uint16")
    if mask is not None and not fits:
        labels = dtypes.widen(mask)
        fits = int(labels.min()) >= 0 and int(labels.max()) <= _MAX_GREY_LABEL
    return (".png",) if fits else (".png", ".npy")


def export_mask(mask: np.ndarray) -> bytes:
    """Make a palette PNG whose indices are the labels, or a 16-bit grey one if any is above 255.

    A label that neither holds becomes the highest value, which by custom means "ignore".
    """
    import PIL.Image

    labels = dtypes.widen(mask).reshape(mask.shape[:2]).astype(np.int64)
    highest = _MAX_PALETTE_LABEL if labels.max() <= _MAX_PALETTE_LABEL else _MAX_GREY_LABEL
    labels[(labels < 0) | (labels > highest)] = highest
    if highest == _MAX_GREY_LABEL:
        return codecs.encode_png(labels.astype(np.uint16))
    picture = PIL.Image.fromarray(labels.astype(np.uint8))
    picture.putpalette(_PALETTE)
    file = io.BytesIO()
    picture.save(file, "png", compress_level=1)
    return file.getvalue()


# Boxes


def box_arrays(
    boxes: object, batch_shape: tuple[int, ...], label: str, tag: str
) -> dict[str, ArrayLike]:
    """Check `boxes`, and return their corners, labels and scores as `Content.arrays`."""
    arrays = {}
    for name, given in _checked_mapping(boxes, label, "boxes").items():
        subject = f"{label} has boxes {name!r}"
        parts = _box_parts(given, subject)
        if batch_shape and is_list(parts["boxes"]):
            parts = _padded_box_parts(parts, subject, tag)
        stored_as = {part: BOXES + name + _BOX_SUFFIXES[part] for part in parts}
        parts = {part: as_array(x, f"{tag}/{stored_as[part]}") for part, x in parts.items()}
        if not batch_shape and tuple(parts["boxes"].shape) == (0,):
            parts = {part: _empty_box_part(part) for part in parts}
        _check_box_parts(parts, batch_shape, subject)
        arrays.update({stored_as[part]: array for part, array in parts.items()})
    return arrays


def _box_parts(given: object, subject: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return {"boxes": given}
    if given.get("boxes") is None or not given.keys() <= _BOX_SUFFIXES.keys():
        raise ValueError(
            f"{subject} with the keys {list(given)}. Pass 'boxes', and 'labels' and 'scores' if "
            "there are any."
        )
    return {part: given[part] for part in _BOX_SUFFIXES if given.get(part) is not None}


def _empty_box_part(part: str) -> np.ndarray:
    """Return what `[]` stands for, which has neither the right shape nor the right dtype."""
    return np.zeros((0, 4) if part == "boxes" else 0, np.int32 if part == "labels" else np.float32)


def _padded_box_parts(parts: dict[str, Any], subject: str, tag: str) -> dict[str, np.ndarray]:
    """Stack lists with each picture's own boxes. The label -1 marks any padding."""
    lists = {}
    for part, items in parts.items():
        if not (is_list(items) or len(getattr(items, "shape", ())) > 0):
            raise ValueError(f"{subject} with {part} that are not a list. Pass one for each item.")
        arrays = each_on_host(items, subject, tag)
        lists[part] = [_empty_box_part(part) if x.shape == (0,) else x for x in arrays]
    counts = [corners.shape[:1] for corners in lists["boxes"]]
    for part, arrays in lists.items():
        shapes = [array.shape for array in arrays]
        if () in counts or shapes != [(*k, 4) if part == "boxes" else k for k in counts]:
            raise ValueError(
                f"{subject} with {part} of shapes {shapes!r:.200}. For each item, pass boxes of "
                "shape (K, 4), and K labels and scores."
            )
    if len(set(counts)) == 1:
        return {part: np.stack(arrays) for part, arrays in lists.items()}
    lists.setdefault("labels", [np.zeros(count, np.int32) for count in counts])
    return {
        part: padded(arrays, _PADDING_LABEL if part == "labels" else 0)
        for part, arrays in lists.items()
    }


def _check_box_parts(
    parts: Mapping[str, ArrayLike], batch_shape: tuple[int, ...], subject: str
) -> None:
    shape = tuple(parts["boxes"].shape)
    if len(shape) != len(batch_shape) + 2 or shape[:-2] != batch_shape or shape[-1] != 4:
        expected = ", ".join([*map(str, batch_shape), "K", "4"])
        raise ValueError(
            f"{subject} of shape {shape}; expected ({expected}): x0, y0, x1, y1 in pixels, for "
            "each of an item's K boxes."
        )
    for part, array in parts.items():
        if part != "boxes" and tuple(array.shape) != shape[:-1]:
            raise ValueError(
                f"{subject} with {part} of shape {tuple(array.shape)}; expected {shape[:-1]}, "
                "one for each box."
            )
        if part == "labels" and not is_integer(array.dtype):
            raise TypeError(f"{subject} with labels of dtype {array.dtype}. Pass integers.")
        if not is_real(array.dtype):
            raise TypeError(f"{subject} with {part} of dtype {array.dtype}. Pass real numbers.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportedItem:
    """An extracted image, as a COCO file needs it.

    Attributes:
        file_name: The name of the item's own file.
        shape: The item's shape.
        attrs: The attributes of its summary.
        arrays: Its part of the further arrays that the file is made from.
    """

    file_name: str
    shape: tuple[int, ...]
    attrs: Attrs
    arrays: Mapping[str, np.ndarray]


def coco_files(stored: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Name the COCO file of each set of boxes among `stored`, with the arrays that it needs."""
    return {
        f"{name}.json": tuple(name + end for end in _BOX_SUFFIXES.values() if name + end in stored)
        for name in stored
        if name.startswith(BOXES) and name.count("/") == 1
    }


def export_coco(file: str, items: Iterable[ExportedItem]) -> list[Buffer]:
    """Make one of the `coco_files`, in pieces. Its categories are the labels named or used."""
    # The lists are kept as JSON text, which takes a fraction of the memory of a dict for each box.
    images, annotations, categories = bytearray(), bytearray(), bytearray()
    box_ids = itertools.count(1)
    names: dict[int, str] = {}
    known_classes = None
    for image_id, item in enumerate(items, 1):
        size = {"height": item.shape[0], "width": item.shape[1]}
        _append(images, {"id": image_id, "file_name": item.file_name, **size})
        if item.attrs.get("classes") != known_classes:
            known_classes = item.attrs.get("classes")
            names.update(_classes_by_label(item.attrs))
        for box in _coco_boxes(file.removesuffix(".json"), item):
            names.setdefault(box["category_id"], "")
            _append(annotations, {"id": next(box_ids), "image_id": image_id, **box})
    for label in sorted(names):
        _append(categories, {"id": label, "name": names[label] or str(label)})
    return [
        *(b'{"info": {}, "images": [', images),
        *(b'], "annotations": [', annotations),
        *(b'], "categories": [', categories),
        b"]}\n",
    ]


def _append(elements: bytearray, value: object) -> None:
    """Add to the text of a JSON list's elements, on a line of its own."""
    elements += (b",\n" if elements else b"\n") + json.dumps(value).encode()


def _coco_boxes(name: str, item: ExportedItem) -> Iterator[dict[str, Any]]:
    """Describe each of an item's boxes that is not padding."""
    parts = {
        part: dtypes.widen(np.asarray(item.arrays[name + suffix])).tolist()
        for part, suffix in _BOX_SUFFIXES.items()
        if name + suffix in item.arrays
    }
    boxes = parts.get("boxes", [])
    labels = parts.get("labels", itertools.repeat(0))
    scores = parts.get("scores", itertools.repeat(None))
    for (x0, y0, x1, y1), label, score in zip(boxes, labels, scores, strict=False):
        if label == _PADDING_LABEL:
            continue
        box = {
            "category_id": label,
            "bbox": [_json_number(x) for x in (x0, y0, x1 - x0, y1 - y0)],
            "area": _json_number((x1 - x0) * (y1 - y0)),
            "iscrowd": 0,
        }
        yield box if score is None else box | {"score": _json_number(score)}


def _classes_by_label(attrs: Attrs) -> dict[int, str]:
    classes = attrs.get("classes") or ()
    pairs = classes.items() if isinstance(classes, Mapping) else enumerate(classes)
    return {int(label): name for label, name in pairs}


def _json_number(number: float) -> float | None:
    """JSON has no NaN or infinity, so those become null."""
    return float(number) if math.isfinite(number) else None
