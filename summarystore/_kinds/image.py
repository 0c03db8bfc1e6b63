"""`Image` and `Video`, and what they share: how pictures become pixels, and how pixels are drawn.

Pixels are stored as they are given. "Drawing" maps them to 8 bits, which only previews, JPEG and
the PNG files of other dtypes need.
"""

import functools
import io
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._format import codecs, dtypes
from summarystore._kinds import annotations
from summarystore._kinds.arrays import (
    as_array,
    as_leaf,
    each_on_host,
    is_integer,
    is_list,
    is_real,
    padded,
)
from summarystore._kinds.protocol import SIZES, ArrayLike, Attrs, Content, Kind, Names, Preview
from summarystore._kinds.table import as_fields, checked_columns, field_arrays

_CHANNELS = (1, 3, 4)
_PNG_DTYPES = ("uint8", "uint16")
_JPEG_MAX_SIDE = 65500
_IMAGE_PREVIEW_MAX_SIDE = 2048

_MIN_FPS, _MAX_FPS = 0.001, 10_000
_VIDEO_PREVIEW_MAX_SIDE = 512
_VIDEO_PREVIEW_BYTES = 16 << 20
_VIDEO_PREVIEW_MAX_FPS = 60  # Browsers slow a frame of 10 ms or less down to 100 ms.

# PIL's other modes hold palette indices, other colour spaces, or colours multiplied by alpha.
_PLAIN_PIL_MODES = ("L", "RGB", "RGBA", "I", "F")
_CLIPPING_SAMPLE_SIZE = 1 << 16


class Image(Kind):
    """Wraps an image of shape HW or HWC, or a batch of shape NHWC, with 1, 3 or 4 channels.

    The pixels are stored exactly unless `format` is "jpeg": uint8 and uint16 as PNG, and other
    dtypes as arrays. Each item extracts as a `.png` or `.jpg`, with the `.npy` beside it if that
    file cannot hold the dtype. Stock TensorBoard shows the first three items of a batch, and the
    summarystore tab shows all. Axes that `vmap`, `pmap` or `shard_map` add join the batch.

    Args:
        data: The pixels, of any real dtype, where a fourth channel is alpha. It can also be a PIL
            image, a matplotlib figure, or a list of any of these, which outside jit may differ in
            size. A figure is drawn within `write` even if the write is not due, and stays open.
        names: What to call the items' files. With `ids` it is a sequence, a mapping or a function
            from id to name. Without them it has a name for each position, which is refused under
            jit because every batch would get the first one's names.
        ids: An integer for each item, traced or not, that picks from `names` or else is the name.
            -1 marks padding, which is not stored.
        fields: A mapping with a number (traced or not) or a string for each item, such as a score.
            `Reader.table` gives them without reading pixels, and `extract` filters and sorts by
            them. Under jit the strings are those of trace time. No field can be called "name",
            "step", "item" or "file_name".
        sizes: Integers of shape (N, 2): each item's true height and width in a padded batch. Only
            that top left corner of each picture and mask is stored.
        masks: A mapping from a name to integer or bool labels of shape (N, H, W). Each item's
            extracts as a label PNG.
        boxes: A mapping from a name to an array (N, K, 4) of x0, y0, x1, y1 in pixels, or to a
            mapping with that as "boxes", and "labels" and "scores" of shape (N, K). The label -1
            marks padding. Outside jit, lists may give each item its own number of boxes. They
            extract as one COCO JSON file for the tag.
        classes: The names of the labels in masks and boxes: a list from label 0, or a mapping
            from label to name.
        format: "png"; "raw", which is the quickest to write and the largest; or "jpeg", which
            stores the drawn 8-bit pixels at quality 95 and has no alpha.
        value_range: The values to draw as black and white. By default they are 0 and 1 for floats
            and bool, 0 and 65535 for uint16, and 0 and 255 for other integers. Values outside it
            are drawn clipped, with a warning if over a quarter are, and NaN is drawn black. It
            changes the stored data only for "jpeg".

    Raises:
        TypeError: From `write`, if the pixels are not real, or another argument has the wrong type.
        ValueError: From `write`, if the pixels have another shape, or another argument is wrong.

    Example:
        ```python
        photos = ss.Image(batch, names=file_names, ids=indices, fields={"psnr": psnr})
        writer.write(step, {"reconstruction": photos})
        ```
    """

    kind = "image"
    extension = ".png"
    arrays = ("data", "ids", "fields", "sizes", "masks", "boxes")

    def __init__(
        self,
        data: ArrayLike,
        *,
        names: Names | None = None,
        ids: ArrayLike | None = None,
        fields: Mapping[str, Any] | None = None,
        sizes: ArrayLike | None = None,
        masks: Mapping[str, ArrayLike] | None = None,
        boxes: Mapping[str, ArrayLike | Mapping[str, ArrayLike]] | None = None,
        classes: Sequence[str] | Mapping[int, str] | None = None,
        format: str = "png",
        value_range: tuple[float, float] | None = None,
    ) -> None:
        self.data = data
        self.names = names
        self.ids = as_leaf(ids)
        self.fields = as_fields(fields)
        self.sizes = as_leaf(sizes)
        self.masks = masks
        self.boxes = boxes
        self.classes = classes
        self.format = format
        self.value_range = value_range

    def content(self, tag: str) -> Content:
        label = f"Image {tag!r}"
        data, own_sizes = as_pixels(self.data, label, tag)
        if _lists_grey_images(self.data):
            data = data.reshape(*data.shape[:3], 1)
        shape = tuple(data.shape)
        self._check_pixels(shape, data.dtype, label)
        batch_shape, item_shape = shape[:-3], shape[-3:]

        attrs = _range_attrs(self.value_range, label)
        if self.classes is not None:
            attrs["classes"] = annotations.checked_classes(self.classes, label)
        codec, finish = self.format, None
        if codec == codecs.JPEG:
            # The stored pixels are already drawn, so a reader must not apply the range again.
            finish = functools.partial(draw, value_range=attrs.pop("value_range", None))
        elif data.dtype.name not in _PNG_DTYPES:
            codec = codecs.RAW

        sizes = self._size_arrays(own_sizes, batch_shape, label, tag)
        mask_shape = batch_shape + item_shape[:2]
        masks = annotations.mask_arrays(self.masks, mask_shape, own_sizes, label, tag)
        fields = field_arrays(checked_columns(self.fields, label, tag), batch_shape, label)
        boxes = annotations.box_arrays(self.boxes, batch_shape, label, tag)
        return Content(
            data,
            attrs,
            item_ndim=len(item_shape),
            ids=self.ids,
            names=self.names,
            arrays={**fields, **sizes, **masks, **boxes},
            crop=dict.fromkeys(["", *masks], SIZES) if sizes else {},
            codec=codec,
            finish=finish,
        )

    def _check_pixels(self, shape: tuple[int, ...], dtype: np.dtype, label: str) -> None:
        if len(shape) not in (2, 3, 4) or (len(shape) > 2 and shape[-1] not in _CHANNELS):
            raise ValueError(
                f"{label} has shape {shape}; expected HW, HWC or NHWC with 1, 3 or 4 channels. "
                "If channels come first, pass jnp.moveaxis(image, -3, -1); for a batch of grey "
                "images, pass images[..., None]."
            )
        if not is_real(dtype):
            raise TypeError(f"{label} has dtype {dtype}. Pass abs(image), or a bare array.")
        if self.format not in (codecs.PNG, codecs.JPEG, codecs.RAW):
            raise ValueError(f"{label} has format={self.format!r}. Use 'png', 'jpeg' or 'raw'.")
        item = shape[-3:]
        if self.format == codecs.JPEG and (item[2:] == (4,) or max(item[:2]) > _JPEG_MAX_SIDE):
            raise ValueError(
                f"{label} has shape {shape}, but JPEG has no alpha channel and no side "
                f"beyond {_JPEG_MAX_SIDE}. Use format='png'."
            )

    def _size_arrays(
        self, own_sizes: np.ndarray | None, batch_shape: tuple[int, ...], label: str, tag: str
    ) -> dict[str, ArrayLike]:
        if self.sizes is None:
            return {} if own_sizes is None else {SIZES: own_sizes}
        if own_sizes is not None:
            raise ValueError(f"{label} has pictures that differ in size, so leave out sizes=.")
        sizes = as_array(self.sizes, f"{tag}/{SIZES}")
        if tuple(sizes.shape) != (*batch_shape, 2):
            raise ValueError(
                f"{label} has sizes of shape {tuple(sizes.shape)}; expected {(*batch_shape, 2)}, "
                "a height and a width for each item."
            )
        if not is_integer(sizes.dtype):
            raise TypeError(f"{label} has sizes of dtype {sizes.dtype}. Pass integers.")
        return {SIZES: sizes}

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        items = [item for item in items if item.size]
        if not items:
            return ()
        strides = [math.ceil(max(item.shape[:2]) / _IMAGE_PREVIEW_MAX_SIDE) for item in items]
        shown = [item[::stride, ::stride] for item, stride in zip(items, strides, strict=True)]
        value_range = attrs.get("value_range")
        files_look_right = files and all(files) and max(strides) == 1 and value_range is None
        if not files_look_right:
            files = [codecs.encode_png(draw(item, value_range)) for item in shown]
        return [_images_preview(files, height=shown[0].shape[0], width=shown[0].shape[1])]

    @classmethod
    def warning(cls, tag: str, items: Sequence[np.ndarray], attrs: Attrs) -> str | None:
        return _clipping_warning(f"Image {tag!r}", items, attrs.get("value_range"))

    @classmethod
    def export(cls, item: np.ndarray, attrs: Attrs) -> bytes:
        if not cls.exports_exactly(item.dtype, attrs):
            item = draw(item, attrs.get("value_range"))
        return codecs.encode_png(item)

    @classmethod
    def exports_exactly(cls, dtype: np.dtype, attrs: Attrs) -> bool:
        return dtype.name in _PNG_DTYPES


class Video(Kind):
    """Wraps a clip of shape THW or THWC, or a batch of shape NTHWC, with 1, 3 or 4 channels.

    The frames are stored exactly and uncompressed, so a long clip takes its full size, and
    `Summary.read(t)` fetches only the chunks that hold frame `t`. A clip extracts as `.npy` and as
    a looping animated PNG with 8 bits a channel, which needs no video encoder. Stock TensorBoard's
    Images dashboard plays a copy of the same duration, thinned to 512 pixels a side, 60 frames a
    second and about 16 MiB of pixels.

    Args:
        frames: The pixels, of any real dtype, or a list of PIL images or matplotlib figures that
            have one size.
        fps: Frames a second, as a Python number from 0.001 to 10,000.
        names: What to call the clips' files, as for `Image`.
        ids: An integer for each clip, as for `Image`. -1 marks padding, which is not stored.
        fields: A mapping with a number or a string for each clip, as for `Image`.
        value_range: The values to draw as black and white, as for `Image`: 0 and 1 for floats
            unless it is given. It never changes the stored data.

    Raises:
        TypeError: From `write`, if the pixels are not real.
        ValueError: From `write`, if the frames have another shape, or `fps` is out of range.

    Example:
        ```python
        writer.write(step, {"rollout": ss.Video(frames, fps=30)}, every=1000)
        ```
    """

    kind = "video"
    extension = ".png"
    arrays = ("frames", "ids", "fields")

    def __init__(
        self,
        frames: ArrayLike,
        fps: float,
        *,
        names: Names | None = None,
        ids: ArrayLike | None = None,
        fields: Mapping[str, Any] | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        self.frames = frames
        self.fps = fps
        self.names = names
        self.ids = as_leaf(ids)
        self.fields = as_fields(fields)
        self.value_range = value_range

    def content(self, tag: str) -> Content:
        label = f"Video {tag!r}"
        data, own_sizes = as_pixels(self.frames, label, tag)
        if own_sizes is not None:
            raise ValueError(f"{label} has frames that differ in size. Resize or pad them.")
        shape = tuple(data.shape)
        if len(shape) not in (3, 4, 5) or (len(shape) > 3 and shape[-1] not in _CHANNELS):
            raise ValueError(
                f"{label} has shape {shape}; expected THW, THWC or NTHWC with 1, 3 or 4 channels. "
                "If channels come first, pass jnp.moveaxis(frames, -3, -1); for a batch of grey "
                "clips, pass clips[..., None]."
            )
        if not is_real(data.dtype):
            raise TypeError(f"{label} has dtype {data.dtype}. Pass abs(frames), or a bare array.")
        return Content(
            data,
            {"fps": self._checked_fps(label), **_range_attrs(self.value_range, label)},
            item_ndim=min(len(shape), 4),
            ids=self.ids,
            names=self.names,
            arrays=field_arrays(checked_columns(self.fields, label, tag), shape[:-4], label),
        )

    def _checked_fps(self, label: str) -> float:
        try:
            rate = math.nan if isinstance(self.fps, str | bool) else float(self.fps)
        except (TypeError, ValueError, OverflowError):
            rate = math.nan
        if not _MIN_FPS <= rate <= _MAX_FPS:
            raise ValueError(
                f"{label} has fps={self.fps!r}. Pass a Python number from {_MIN_FPS} to {_MAX_FPS}."
            )
        return int(rate) if rate.is_integer() else rate

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        stride = math.ceil(max(items[0].shape[1:3]) / _VIDEO_PREVIEW_MAX_SIDE)
        clips = [clip[:, ::stride, ::stride] for clip in items]
        fps = attrs["fps"]
        skip = math.ceil(max(clips[0].size / _VIDEO_PREVIEW_BYTES, fps / _VIDEO_PREVIEW_MAX_FPS))
        files = [cls.export(clip[::skip], {**attrs, "fps": fps / skip}) for clip in clips]
        return [_images_preview(files, height=clips[0].shape[1], width=clips[0].shape[2])]

    @classmethod
    def warning(cls, tag: str, items: Sequence[np.ndarray], attrs: Attrs) -> str | None:
        return _clipping_warning(f"Video {tag!r}", items, attrs.get("value_range"))

    @classmethod
    def export(cls, item: np.ndarray, attrs: Attrs) -> bytes:
        frames = (draw(frame, attrs.get("value_range")) for frame in item)
        return codecs.animate_png(frames, len(item), attrs["fps"])


def _images_preview(files: Sequence[bytes], *, height: int, width: int) -> Preview:
    tensor = np.array([b"%d" % width, b"%d" % height, *files], dtype=object)
    return Preview(plugin="images", tensor=tensor)


# From pictures to pixels


def as_pixels(value: Any, label: str, tag: str) -> tuple[ArrayLike, np.ndarray | None]:
    """Turn an array, a PIL image, a matplotlib figure or a list of them into one array.

    Returns:
        The array, and None. If the pictures of a list differ in size, they are padded, and the
        second result has each one's height and width.
    """
    if _is_picture(value):
        return _picture_pixels(value), None
    if is_list(value) and all(map(_is_picture, value)):
        images = [np.atleast_3d(_picture_pixels(picture)) for picture in value]
        channels = max(image.shape[2] for image in images)
        images = [_with_channels(image, channels) for image in images]
    elif is_list(value) and _are_unequal_images(value):
        images = [np.atleast_3d(x) for x in each_on_host(value, f"{label} has its pixels", tag)]
    else:
        return as_array(value, tag), None
    forms = {(image.shape[2], image.dtype.name) for image in images}
    if len(forms) > 1:
        raise ValueError(
            f"{label} has pictures that differ in channels or dtype: {sorted(forms)[:3]}. "
            "Make them alike, or write them one at a time."
        )
    sizes = np.array([image.shape[:2] for image in images], np.int32)
    return padded(images), (sizes if (sizes != sizes[0]).any() else None)


def _are_unequal_images(values: Sequence[object]) -> bool:
    shapes = {tuple(getattr(value, "shape", ())) for value in values}
    return len(shapes) > 1 and all(len(shape) in (2, 3) for shape in shapes)


def _lists_grey_images(value: Any) -> bool:
    """Say whether `value` lists arrays of shape HW that cannot be the rows of one HWC image."""
    if not (is_list(value) and all(len(getattr(x, "shape", ())) == 2 for x in value)):
        return False
    return value[0].shape[1] not in _CHANNELS


def _is_picture(value: object) -> bool:
    # This imports neither library. If the user has not, the value cannot be one of theirs.
    pil_image = getattr(sys.modules.get("PIL.Image"), "Image", ())
    return isinstance(value, pil_image) or hasattr(type(value), "savefig")


def _picture_pixels(picture: Any) -> np.ndarray:
    if hasattr(type(picture), "savefig"):
        return _figure_pixels(picture)
    if picture.mode.startswith("I;16"):
        return np.asarray(picture).astype(np.uint16)
    if picture.mode == "La":  # Pillow converts it to nothing else.
        picture = picture.convert("LA")
    if picture.has_transparency_data and picture.mode not in ("I", "F"):
        picture = picture.convert("RGBA")
    elif picture.mode not in _PLAIN_PIL_MODES:
        picture = picture.convert("L" if picture.mode == "1" else "RGB")
    return np.asarray(picture)


def _figure_pixels(figure: Any) -> np.ndarray:
    """Draw a figure by `savefig`, which works with any backend and leaves the figure as it was."""
    import PIL.Image

    file = io.BytesIO()
    figure.savefig(file, format="png", pil_kwargs={"compress_level": 0})
    rgba = np.asarray(PIL.Image.open(file).convert("RGBA"))
    return rgba[..., :3] if rgba[..., 3].min() == 255 else rgba


def _with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    """Widen grey to RGB, and RGB to opaque RGBA, as far as `channels` needs."""
    if image.shape[2] == 1 and channels > 1:
        image = image.repeat(3, axis=2)
    if image.shape[2] < channels:
        image = np.pad(image, ((0, 0), (0, 0), (0, 1)), constant_values=255)
    return image


# Drawing


def _range_attrs(value_range: Any, label: str) -> dict[str, Any]:
    """Check `value_range`, and return the attribute for it if it is given."""
    if value_range is None:
        return {}
    try:
        low, high = map(float, value_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (low < high and math.isfinite(high - low)):
        raise ValueError(
            f"{label} has value_range={value_range!r}. Pass two finite Python numbers, the "
            "lower first, such as (-1, 1)."
        )
    return {"value_range": [low, high]}


def draw(image: np.ndarray, value_range: Sequence[float] | None) -> np.ndarray:
    """Map `value_range` to uint8's 0 to 255, and clip what lies outside. NaN is drawn as 0."""
    if value_range is None and image.dtype == np.uint8:
        return image
    low, high = value_range or _default_range(image.dtype)
    with np.errstate(all="ignore"):
        scaled: np.ndarray = image.astype(np.float64 if image.itemsize > 4 else np.float32)
        scaled -= low
        scaled *= 255 / (high - low)
        np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled)  # Unlike `clip`, these drop NaN.
        return np.rint(scaled, out=scaled).astype(np.uint8)


def _default_range(dtype: np.dtype) -> tuple[int, int]:
    if dtype.name == "uint16":
        return 0, 65535
    return (0, 255) if is_integer(dtype) else (0, 1)


def _clipping_warning(
    label: str, items: Sequence[np.ndarray], value_range: Sequence[float] | None
) -> str | None:
    """Return a warning if over a quarter of the values are drawn clipped."""
    if not items or (value_range is None and items[0].dtype.name in ("bool", "uint8", "uint16")):
        return None
    low, high = value_range or _default_range(items[0].dtype)
    values = dtypes.widen(np.concatenate([_sample(item) for item in items]))
    with np.errstate(all="ignore"):
        clipped = np.count_nonzero(values < low) + np.count_nonzero(values > high)
    if 4 * clipped <= values.size:
        return None
    return (
        f"{label} has values from {np.nanmin(values):.3g} to {np.nanmax(values):.3g} and is drawn "
        f"from {low:g} to {high:g}, so {clipped / values.size:.0%} of them are drawn clipped. "
        "Scale them to that range, or pass value_range=(low, high) with the values that stand "
        "for black and white."
    )


def _sample(item: np.ndarray) -> np.ndarray:
    stride = item.size // _CLIPPING_SAMPLE_SIZE + 1
    # A stride that shares a factor with the size could keep to one channel or column.
    while math.gcd(stride, item.size or 1) > 1:
        stride += 1
    return item.ravel()[::stride]
