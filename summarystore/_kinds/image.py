"""Images, one at a time or in batches, with names."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._format import codecs, png
from summarystore._kinds import pictures, pixels
from summarystore._kinds.arrays import as_array, is_real
from summarystore._kinds.protocol import Content, Kind, Names, Preview

_LOSSLESS_DTYPES = ("uint8", "uint16")
_JPEG_MAX_SIDE = 65500
_PREVIEW_MAX_SIDE = 2048


class Image(Kind):
    """An image of shape HW or HWC, or a batch of shape NHWC, with 1, 3 or 4 channels.

    Args:
        data: The pixels, of any real dtype; or a PIL image, a matplotlib figure, or a list of
            either. They are stored exactly, unless `format` is "jpeg".
        names: What to call the items' files: a sequence, a mapping or a function from id to name.
            It stays on the host, so under jit it needs `ids`.
        ids: An integer for each item, traced or not, that picks from `names` or else is the name.
            -1 marks padding, which is not stored.
        format: "png", "jpeg" (lossy) or "raw" (quickest to write, largest).
        value_range: The values to draw as black and white: 0 to 1 for floats unless given.
    """

    kind = "image"
    extension = ".png"
    arrays = ("data", "ids")

    def __init__(
        self,
        data: Any,
        *,
        names: Names | None = None,
        ids: Any = None,
        format: str = "png",
        value_range: tuple[float, float] | None = None,
    ) -> None:
        self.data = data
        self.names = names
        self.ids = ids
        self.format = format
        self.value_range = value_range

    def content(self, tag: str) -> Content:
        label = f"Image {tag!r}"
        data = as_array(pictures.as_pixels(self.data, label), tag)
        shape = tuple(data.shape)
        if len(shape) not in (2, 3, 4) or (len(shape) > 2 and shape[-1] not in (1, 3, 4)):
            raise ValueError(
                f"{label} has shape {shape}; expected HW, HWC or NHWC with 1, 3 or 4 channels. "
                "If channels come first, pass jnp.moveaxis(image, -3, -1); for a batch of grey "
                "images, pass images[..., None]."
            )
        if not is_real(data.dtype):
            raise TypeError(f"{label} has dtype {data.dtype}. Pass abs(image), or a bare array.")
        if self.format not in (codecs.PNG, codecs.JPEG, codecs.RAW):
            raise ValueError(f"{label} has format={self.format!r}. Use 'png', 'jpeg' or 'raw'.")
        item_shape = shape[-3:]
        attrs, codec, finish = {}, self.format, None
        if self.value_range is not None:
            attrs["value_range"] = pixels.checked_range(self.value_range, label)
        if codec == codecs.JPEG:
            if item_shape[2:] == (4,) or max(item_shape[:2]) > _JPEG_MAX_SIDE:
                raise ValueError(
                    f"{label} has shape {shape}, but JPEG has no alpha channel and no side "
                    f"beyond {_JPEG_MAX_SIDE}. Use format='png'."
                )
            finish = functools.partial(pixels.draw, value_range=attrs.pop("value_range", None))
        elif data.dtype.name not in _LOSSLESS_DTYPES:
            codec = codecs.RAW
        return Content(
            data,
            attrs,
            item_ndim=len(item_shape),
            ids=self.ids,
            names=self.names,
            codec=codec,
            finish=finish,
        )

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Mapping[str, Any], files: Sequence[bytes]
    ) -> Sequence[Preview]:
        height, width = items[0].shape[:2]
        stride = math.ceil(max(height, width) / _PREVIEW_MAX_SIDE)
        value_range = attrs.get("value_range")
        if not files or stride > 1 or value_range is not None:
            files = [png.encode(pixels.draw(x[::stride, ::stride], value_range)) for x in items]
        sides = [b"%d" % math.ceil(side / stride) for side in (width, height)]
        return [Preview("images", np.array([*sides, *files], dtype=object))]

    @classmethod
    def export(cls, item: np.ndarray, attrs: Mapping[str, Any]) -> bytes:
        if not cls.exports_exactly(item.dtype, attrs):
            item = pixels.draw(item, attrs.get("value_range"))
        return png.encode(item)

    @classmethod
    def exports_exactly(cls, dtype: np.dtype, attrs: Mapping[str, Any]) -> bool:
        return dtype.name in _LOSSLESS_DTYPES
