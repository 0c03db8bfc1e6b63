"""Other writers' conventions: how they take arguments, and what stock TensorBoard shows for them.

A program that has moved should see the dashboards that it saw before. The classes here are
built-in kinds with other buckets or another preview. They are stored under their base's name, so a
reader needs none of them.
"""

import dataclasses
import decimal
import fractions
import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._format import dtypes, stats
from summarystore._format.wire import field
from summarystore._kinds import (
    BOXES,
    ArrayLike,
    Attrs,
    Audio,
    Content,
    Histogram,
    Image,
    Preview,
    Text,
    Video,
)
from summarystore._kinds.arrays import as_array, is_integer
from summarystore._kinds.image import draw

# Arguments


def as_number(value: ArrayLike, tag: str) -> ArrayLike:
    """Return a number, or an array of one element, without axes."""
    if type(value) in (float, np.float32, np.float64):  # The writer has a quick path for these.
        return value
    is_huge = type(value) is int and not -(1 << 63) <= value < 1 << 64  # A count of FLOPs, say.
    if is_huge or type(value) in (fractions.Fraction, decimal.Decimal):
        return float(value)  # No dtype holds these, and torch takes them.
    array = as_array(value, tag)
    if math.prod(array.shape) != 1:
        raise ValueError(
            f"The scalar {tag!r} has shape {array.shape}. Pass its mean, or write it as a tensor."
        )
    return array.reshape(()) if array.shape else array


def as_text(value: str | bytes) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def as_histogram(values: ArrayLike, buckets: int | None) -> Histogram:
    return Histogram(values) if buckets is None else Histogram(values, buckets=buckets)


def channels_last(value: ArrayLike, tag: str, dataformats: str, axes: str) -> ArrayLike:
    """Put the axes that `dataformats` names in the order of `axes`. Only N may stay absent."""
    array, given = as_array(value, tag), dataformats.upper()
    if isinstance(value, list | tuple) and array.ndim == len(given) + 1:
        given = "N" + given  # tensorboardX takes a list of pictures, and the format of one.
    names_each_axis = len(given) == len(set(given)) == array.ndim
    if not (names_each_axis and set(axes) - {"N", "C"} <= set(given) <= set(axes)):
        raise ValueError(
            f"{tag!r} has shape {array.shape} and dataformats={dataformats!r}. Name each of its "
            f"axes once, with letters of {axes!r}."
        )
    array = array.transpose([given.index(axis) for axis in axes if axis in given])
    return array if "C" in given else array[..., None]


def as_picture(value: ArrayLike, tag: str, dataformats: str, axes: str) -> ArrayLike:
    """Return pixels as `channels_last` does. Grey with alpha, which no kind takes, becomes RGBA."""
    pixels = channels_last(value, tag, dataformats, axes)
    return pixels[..., np.array([0, 0, 0, 1])] if pixels.shape[-1] == 2 else pixels


def drawn_range(
    pixels: ArrayLike, given: tuple[float, float] | None = None
) -> tuple[float, float] | None:
    """Return the given range, or that of the other writers: 0 to 1 for every dtype but uint8."""
    if given is not None:
        return given
    return (0, 1) if is_integer(pixels.dtype) and pixels.dtype != np.uint8 else None


# Batches that are shown whole, though each item is stored by itself


def tile(items: Sequence[np.ndarray], rows: int, columns: int) -> np.ndarray:
    """Lay items of shape (..., height, width, channels) out row by row, on black."""
    *leading, height, width, channels = items[0].shape
    grid = np.zeros((*leading, rows * height, columns * width, channels), items[0].dtype)
    for number, item in enumerate(items):
        top, left = number // columns * height, number % columns * width
        grid[..., top : top + height, left : left + width, :] = item
    return grid


class TiledImage(Image):
    """A batch that is shown as one picture with eight items to a row, as torch shows it."""

    preview_items = None

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        columns = min(len(items), 8)
        return super().preview([tile(items, math.ceil(len(items) / columns), columns)], attrs, ())


class TiledVideo(Video):
    """A batch that is shown as one clip, whose grid has a power of two on each side, as torch's."""

    preview_items = None

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        rows = 1 << (len(items).bit_length() - 1) // 2
        cells = 1 << (len(items) - 1).bit_length()
        return super().preview([tile(items, rows, cells // rows)], attrs, ())


class EveryImage(Image):
    """A batch whose every item is shown as a sample of its own, as TensorFlow shows it."""

    preview_items = None


class EveryClip(Audio):
    """A batch whose every item is played as a sample of its own, as TensorFlow plays it."""

    preview_items = None


class OutlinedImage(Image):
    """An HWC image whose boxes are drawn into its preview.

    It has one set of boxes, named "boxes". `classes` has a caption for each box, if there are any.
    """

    preview_arrays = True

    @classmethod
    def preview(
        cls,
        items: Sequence[np.ndarray],
        attrs: Attrs,
        files: Sequence[bytes],
        arrays: Mapping[str, Sequence[np.ndarray]] | None = None,
    ) -> Sequence[Preview]:
        import PIL.Image
        import PIL.ImageDraw

        assert arrays is not None
        drawn = draw(items[0], attrs.get("value_range"))
        picture = PIL.Image.fromarray(drawn.repeat(3, 2) if drawn.shape[2] == 1 else drawn).copy()
        pen = PIL.ImageDraw.Draw(picture)
        reach = 2 * max(picture.size)  # A corner this far away is out of sight.
        corners = np.nan_to_num(arrays[BOXES + "boxes"][0].astype(np.float64)).clip(-reach, reach)
        captions = attrs.get("classes", ())
        for number, (x0, y0, x1, y1) in enumerate(corners.tolist()):
            pen.line([(x0, y0), (x0, y1), (x1, y1), (x1, y0), (x0, y0)], "red", width=2)
            if captions:
                caption = captions[number]
                corner = x0 + 1, y1 - pen.textbbox((0, 0), caption)[3]
                pen.rectangle(pen.textbbox(corner, caption), "red")
                pen.text(corner, caption, "black")
        return super().preview([np.asarray(picture)], {}, ())


# Histograms with the buckets of torch and tensorboardX


class BinnedHistogram(Histogram):
    """A histogram in any `bins` that numpy takes, counted on the host and in the background.

    "tensorflow" stands for edges that grow by a tenth each. Neighbouring buckets are merged until
    there are about `max_bins`.
    """

    def __init__(self, data: ArrayLike, bins: str | int | ArrayLike, max_bins: int | None) -> None:
        super().__init__(data)
        self.bins = bins
        self.max_bins = max_bins

    def content(self, tag: str) -> Content:
        data = super().content(tag).data
        bins: Any = self.bins
        if not isinstance(bins, str | int | np.integer):
            bins = tuple(as_array(bins, tag).tolist())
        try:
            if bins != "tensorflow":
                np.histogram_bin_edges([0.0, 1.0], bins)
            if self.max_bins is not None and self.max_bins < 1:
                raise ValueError("max_bins must be positive")
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Histogram {tag!r} has wrong bins: {error}. Pass 'tensorflow', a count, rising "
                "edges or a rule of numpy's such as 'auto'."
            ) from None
        counter = _NumpyBins(bins=bins, max_bins=self.max_bins, shape=tuple(data.shape))
        return Content(data, reduce=_flat, stats=counter.stats, finish=counter.tables)


def _flat(data: ArrayLike) -> ArrayLike:
    """Stand in for a reduction. Only numpy has these bins, so every element goes to the host."""
    return data.reshape(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NumpyBins:
    """Counts the flattened elements of arrays of one shape."""

    bins: str | int | tuple[float, ...]
    max_bins: int | None
    shape: tuple[int, ...]

    def stats(self, vector: np.ndarray) -> stats.Stats:
        return stats.measure(vector.reshape(self.shape))

    def tables(self, vectors: np.ndarray) -> np.ndarray:
        batch_shape = vectors.shape[:-1]
        tables = [self._count(vectors[index]) for index in np.ndindex(batch_shape)]
        rows = max(map(len, tables), default=1)
        # Under vmap, the shorter tables get empty buckets at their end.
        padded = [np.vstack([t, *[[t[-1, 1], t[-1, 1], 0]] * (rows - len(t))]) for t in tables]
        return np.reshape(padded, (*batch_shape, rows, 3))

    def _count(self, vector: np.ndarray) -> np.ndarray:
        values = dtypes.widen(vector).astype(np.float64)
        values = values[np.isfinite(values)]
        if not values.size:
            return np.zeros((1, 3))
        low, high = values.min(), values.max()
        bins: Any = self.bins
        if bins == "tensorflow":
            bins = _tensorflow_edges()
            values = values.clip(bins[0], bins[-1])  # Values that have exploded are counted too.
        try:
            with np.errstate(all="ignore"):
                counts, edges = np.histogram(values, bins)
        except (ValueError, IndexError, MemoryError, OverflowError):
            # No such buckets fit these values, and a write must not raise because of its values.
            return np.array([[low, high, values.size]])
        merged = max(len(counts) // (self.max_bins or len(counts) or 1), 1)
        starts = np.arange(0, len(counts), merged)
        rights = np.append(edges[starts[1:]], edges[-1])
        return _bucket_rows(low, high, rights, np.add.reduceat(counts, starts))


@functools.cache
def _tensorflow_edges() -> np.ndarray:
    positive = 1e-12 * 1.1 ** np.arange(math.ceil(math.log(1e32, 1.1)))
    return np.concatenate([-positive[::-1], [0], positive])


class CountedHistogram(Histogram):
    """A histogram that the caller has counted, with each bucket given by its right edge."""

    def __init__(self, *, low: float, high: float, rights: ArrayLike, counts: ArrayLike) -> None:
        super().__init__((low, high, rights, counts))

    def content(self, tag: str) -> Content:
        low, high, rights, counts = (np.asarray(as_array(x, tag), np.float64) for x in self.data)
        if rights.ndim != 1 or rights.shape != counts.shape:
            raise ValueError(
                f"Histogram {tag!r} has limits of shape {rights.shape} and counts of shape "
                f"{counts.shape}. Pass a right edge for each count."
            )
        return Content(_bucket_rows(low.item(), high.item(), rights, counts), item_ndim=2)


def _bucket_rows(low: float, high: float, rights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Make rows as TensorBoard does: the outermost buckets with a count end at `low` and `high`."""
    (filled,) = np.nonzero(counts > 0)
    if not filled.size:
        return np.zeros((1, 3))
    edges = [low, *rights[filled[0] : filled[-1]], high]
    return np.stack([edges[:-1], edges[1:], counts[filled[0] : filled[-1] + 1]], axis=1)


# The Custom Scalars dashboard

# These are field numbers in its protocol buffers.
_CATEGORY = 2  # In Layout.
_TITLE, _CHART = 1, 2  # In Category. Chart has the same _TITLE.
_MULTILINE, _MARGIN = 2, 3  # In Chart.
_SERIES = 1  # In the content of either form of chart.


class ChartLayout(Text):
    """Says which curves share a chart: {category: {title: ["Multiline" or "Margin", tags]}}."""

    TAG = "custom_scalars__config__"

    def __init__(self, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        plain: dict[str, dict[str, tuple[str, list[str]]]] = {}
        for category, charts in layout.items():
            for title, (form, tags) in charts.items():
                if form == "Margin" and len(tags) != 3:
                    raise ValueError(
                        f"The margin chart {title!r} has {len(tags)} tags. Pass three: the "
                        "value, and its lower and upper bound."
                    )
                plain.setdefault(str(category), {})[str(title)] = form, list(map(str, tags))
        super().__init__(json.dumps(plain, indent=2))

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        layout = b""
        for category, charts in json.loads(items[0].tobytes()).items():
            content = field(_TITLE, category.encode())
            for title, (form, tags) in charts.items():
                content += field(_CHART, field(_TITLE, title.encode()) + _chart(form, tags))
            layout += field(_CATEGORY, content)
        return [Preview(plugin="custom_scalars", tensor=np.array(layout, dtype=object))]


def _chart(form: str, tags: Sequence[str]) -> bytes:
    if form == "Margin":  # The value and its lower and upper bound are the fields 1, 2 and 3.
        series = b"".join(field(number, tag.encode()) for number, tag in enumerate(tags, 1))
        return field(_MARGIN, field(_SERIES, series))
    return field(_MULTILINE, b"".join(field(_SERIES, tag.encode()) for tag in tags))
