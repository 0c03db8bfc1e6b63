"""An array on screen, and the routes that serve its exact values.

A `StoredArray` is what a summary holds. A `ShownArray` is what the tensor view shows: a stored
array, less another if the user subtracts one. Both are read a box at a time, so an array of any
size takes bounded memory. `heatmap` draws them, and `media` reads pictures through them.
"""

import contextlib
import dataclasses
import io
import itertools
import json
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
from werkzeug.wrappers import Response

import summarystore as ss
from summarystore_tensorboard import web
from summarystore_tensorboard.library import STATISTICS, Library, Located
from summarystore_tensorboard.web import Json, Query, RequestError

Box = tuple[slice, ...]
"""A part of an array: a slice with both bounds for every axis."""

SIZES = "sizes"
"""The array of a summary whose items each have their own height and width."""

MAX_BLOCK_ELEMENTS = 2**24
"""The most values that one cell on screen may stand for."""

_LOST = "lost"
_COMPLEX_PARTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "abs": np.abs,
    "real": np.real,
    "imag": np.imag,
    "angle": np.angle,
}
_MAX_STRINGS = 2**14
_MAX_FLOATS = 2**24
_MAX_TRANSPOSED = 2**26
_KEEP_ARRAY_BYTES = 8 * 2**20
_KEEP_IMAGE_BYTES = 48 * 2**20
_PIECE_ELEMENTS = 2**20


def serve_values(library: Library, query: Query) -> Json:
    """Give the values at `index` as strings that lose nothing."""
    shown = ShownArray.requested(library, query)
    return shown.strings(_requested_box(query, shown, _MAX_STRINGS))


def serve_peak(library: Library, query: Query) -> Json:
    """Give the element that a zoomed-out cell stands for: its first NaN or hole, or its largest."""
    shown = ShownArray.requested(library, query)
    box = _requested_box(query, shown, MAX_BLOCK_ELEMENTS)
    if not math.prod(shape_of(box)):
        raise RequestError(400, "The index selects nothing.")
    peaks, places = [], []
    for piece in pieces(box):
        array, holes = shown.read(piece)
        magnitudes = np.abs(shown.floats(array))
        if holes is not None:
            magnitudes = np.where(holes, np.finfo(magnitudes.dtype).max, magnitudes)
        # argmax takes the first NaN for the maximum.
        at = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
        peaks.append(magnitudes[at])
        places.append([part.start + int(n) for part, n in zip(piece, at, strict=True)])
    index = places[int(np.argmax(peaks))]
    return {"index": index, "value": shown.strings(box_of(index))[0]}


def serve_find(library: Library, query: Query) -> Json:
    """Give the index of the next NaN or Inf after `after`. At the end, it starts again."""
    shown = ShownArray.requested(library, query)
    test = np.isnan if query.choice("value", ("NaN", "Inf")) == "NaN" else np.isinf

    def offset(box: Box) -> int:
        return int(np.ravel_multi_index([part.start for part in box], shown.shape)) if box else 0

    size = math.prod(shown.shape)
    start = (
        offset(box_of(query.index("after", shown.shape))) + 1 if size and "after" in query else 0
    )
    for low, high in (start, size), (0, start):
        for piece in pieces(whole(shown.shape)) if low < high else ():
            first = offset(piece)
            if first < high and first + math.prod(shape_of(piece)) > low:
                hits = first + np.flatnonzero(test(shown.floats(shown.read(piece)[0])))
                if len(hits := hits[hits >= low]):
                    return {"index": list(map(int, np.unravel_index(hits[0], shown.shape)))}
    return {"index": None}


def _requested_box(query: Query, shown: "ShownArray", max_size: int) -> Box:
    box = box_of(query.index("index", shown.shape))
    size = math.prod(shape_of(box))
    if size > max_size:
        raise RequestError(413, f"That index selects {size} values; ask for at most {max_size}.")
    return box


def serve_npy(library: Library, query: Query) -> Response:
    """Stream any part of an array as a .npy file.

    With `as_drawn`, it has the `part` of complex values that is drawn, and the order of `axes`.
    """
    shown = ShownArray.requested(library, query)
    index = query.index("index", shown.shape)
    box, as_drawn = box_of(index), "as_drawn" in query
    kept = [axis for axis, part in enumerate(index) if isinstance(part, slice)]
    order = kept
    if as_drawn:
        order = [axis for axis in query.integers("axes", 3, range(-1, len(box))) if axis >= 0]
        if sorted(order) != kept:
            raise RequestError(400, "axes must name each axis that index leaves, once.")
    shape = tuple(shape_of(box)[axis] for axis in order)
    # Another order than that of storage cannot be streamed, so it is read at once.
    boxes = list(pieces(box)) if order == kept else [box]
    if order != kept and math.prod(shape) > _MAX_TRANSPOSED:
        raise RequestError(413, "This slice is too large to transpose here. Use its Python line.")

    def read(piece: Box) -> np.ndarray:
        array = shown.exact(piece)
        array = shown.floats(array) if as_drawn and array.dtype.kind == "c" else array
        dropped = [axis for axis in range(len(box)) if axis not in order]
        return array.transpose(dropped + order)

    # A failure must be met before the response starts, while it can still be explained.
    for piece in boxes[1:]:
        shown.exact(piece)
    arrays = map(read, boxes)
    first = next(arrays)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": first.dtype.str, "fortran_order": False, "shape": shape}
    )
    body = itertools.chain([header.getvalue(), first.tobytes()], (a.tobytes() for a in arrays))
    response = web.respond(body, web.BINARY)
    response.content_length = header.tell() + math.prod(shape) * first.itemsize
    summary = shown.stored.found.summary
    suffix = "_difference" if shown.baseline else ""
    name = query.optional("download") or f"{summary.tag}_{summary.step:08d}{suffix}.npy"
    return web.as_download(response, name)


def serve_floats(library: Library, query: Query) -> Response:
    """Give a kind's own view an array or its `member`, whole or of one `item`, as float64."""
    found = library.find(query)
    summary = found.summary
    item = query.optional_integer("item", range(summary.count))
    size = math.prod(summary.shape) // (1 if item is None else summary.count)
    if size > _MAX_FLOATS:
        raise RequestError(413, f"That is {size} values, and a view gets at most {_MAX_FLOATS}.")
    try:
        array = widen(read_member(found, query.optional("member") or "", item))
    except ValueError as error:  # This is how `read` refuses items that make no single array.
        message = f"{summary.tag!r} has items of their own sizes: pass item."
        raise RequestError(400, message) from error
    if array.dtype.kind not in "biuf":
        raise RequestError(400, f"That array of {summary.tag!r} holds no real numbers.")
    array = array[query.index("index", array.shape)]
    response = web.respond(array.astype("<f8").tobytes(), web.BINARY)
    response.headers["X-Shape"] = json.dumps(array.shape)
    return response


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShownArray:
    """A stored array, less a `baseline` if there is one.

    Attributes:
        part: What to draw of a complex number; or "lost", which is 1 in each hole and else 0.
        with_holes: Whether damaged values are holes, and not a failure.
        dtype: The dtype of a difference, if it is not to be made of 64-bit floats. `object`
            stands for integers that int64 may not hold, which are drawn as such floats.
    """

    stored: "StoredArray"
    baseline: "StoredArray | None"
    part: str
    with_holes: bool
    dtype: np.dtype | None

    @classmethod
    def requested(cls, library: Library, query: Query) -> "ShownArray":
        stored = StoredArray.requested(library, query)
        baseline = StoredArray.requested(library, query, "vs_") if "vs_step" in query else None
        dtype = None
        if baseline and baseline.shape != stored.shape:
            raise RequestError(
                400,
                f"A difference needs equal shapes, but these are {list(stored.shape)} "
                f"and, at step {baseline.found.summary.step}, {list(baseline.shape)}.",
            )
        if baseline and "native" in query:
            dtype = difference_dtype(stored.found.summary, baseline.found.summary)
        return cls(
            stored=stored,
            baseline=baseline,
            part=query.choice("part", [*_COMPLEX_PARTS, _LOST]),
            with_holes="holes" in query,
            dtype=dtype,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def key(self, box: Box) -> Hashable:
        """Return a key under which to cache what is computed from the values in `box`."""
        sides = tuple((side.found.id, side.item) for side in (self.stored, self.baseline) if side)
        bounds = tuple((part.start, part.stop) for part in box)
        return sides, bounds, self.part, self.with_holes, self.dtype

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values in a plain numpy dtype with 0 in holes, and a mask of any holes."""
        sides, holes = self._read_sides(box)
        if self.part == _LOST:
            return np.zeros(shape_of(box), bool) if holes is None else holes, None
        return _zeroed(self._subtract(sides), holes), holes

    def exact(self, box: Box) -> np.ndarray:
        """Return the values of `read`, but refuse to round the difference of huge integers."""
        if self.dtype is None or self.dtype.kind != "O" or self.part == _LOST:
            return self.read(box)[0]
        sides, holes = self._read_sides(box)
        try:
            return _zeroed(_integer_difference(sides), holes).astype(np.int64)
        except OverflowError:
            raise RequestError(
                413,
                "These differences do not fit in int64, so a .npy file would round them. The "
                "Python line gives them exactly.",
            ) from None

    def floats(self, array: np.ndarray) -> np.ndarray:
        """Convert what `read` gave to float32, or to float64 where it has more range or digits."""
        with np.errstate(all="ignore"):
            if array.dtype.kind == "c":
                array = np.asarray(_COMPLEX_PARTS[self.part](array.astype(np.complex128)))
            is_narrow = np.can_cast(array.dtype, np.float32)
            return array.astype(np.float32 if is_narrow else np.float64, copy=False)

    def strings(self, box: Box) -> list[str]:
        """Return each value with all its digits, and "lost" for a hole."""
        sides, holes = self._read_sides(box)
        if self.baseline and all(side.dtype.kind in "biu" for side in sides):
            texts = spell(_integer_difference(sides))
        else:
            texts = spell(self._subtract(sides))
        if holes is None:
            return texts
        return [_LOST if hole else text for text, hole in zip(texts, holes.flat, strict=True)]

    def _read_sides(self, box: Box) -> tuple[list[np.ndarray], np.ndarray | None]:
        sides = [
            side.read_intact(box) if self.with_holes else (side.read(box), None)
            for side in (self.stored, self.baseline)
            if side
        ]
        masks = [holes for _, holes in sides if holes is not None]
        return [widen(array) for array, _ in sides], np.any(masks, axis=0) if masks else None

    def _subtract(self, sides: list[np.ndarray]) -> np.ndarray:
        if self.baseline is None:
            return sides[0]
        mine, theirs = sides
        with np.errstate(all="ignore"):
            if self.dtype is not None and self.dtype.kind != "O":
                return np.asarray(mine.astype(self.dtype) - theirs.astype(self.dtype))
            if mine.dtype == theirs.dtype and mine.dtype.kind in "iu":
                # Converting first would hide a small difference between large integers.
                gap = np.subtract(
                    np.maximum(mine, theirs).astype(np.uint64),
                    np.minimum(mine, theirs).astype(np.uint64),
                ).astype(np.float64)
                return np.where(mine < theirs, -gap, gap)
            wide = np.result_type(mine, theirs, np.float64)
            return np.asarray(np.subtract(mine, theirs, dtype=wide))


def _integer_difference(sides: list[np.ndarray]) -> np.ndarray:
    """Subtract as Python's integers, which hold any difference exactly."""
    mine, theirs = sides
    return np.asarray(mine.astype(object) - theirs.astype(object), object)


def _zeroed(array: np.ndarray, holes: np.ndarray | None) -> np.ndarray:
    return array if holes is None else np.where(holes, array.dtype.type(0), array)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredArray:
    """A summary's main array, or one `item` of it at its own size."""

    found: Located
    item: int | None = None

    @classmethod
    def requested(cls, library: Library, query: Query, prefix: str = "") -> "StoredArray":
        found = library.find(query, prefix)
        summary = found.summary
        if summary.kind == STATISTICS:
            raise RequestError(404, f"{summary.tag!r} has only statistics at step {summary.step}.")
        if not is_numeric(summary):
            raise RequestError(400, f"{summary.tag!r} holds text, not numbers.")
        item = query.optional_integer(f"{prefix}only_item", range(summary.count))
        if item is None and SIZES in summary.arrays:
            raise RequestError(
                400, f"{summary.tag!r} has items of their own sizes: pass only_item."
            )
        return cls(found=found, item=item)

    @property
    def shape(self) -> tuple[int, ...]:
        summary = self.found.summary
        if self.item is None:
            return summary.shape
        shape = summary.shape[summary.batch :]
        if SIZES not in summary.arrays:
            return shape
        return (*read_member(self.found, SIZES, self.item).tolist(), *shape[2:])

    def read(self, box: Box) -> np.ndarray:
        """Read a box. A small array or a decoded image is kept whole for the next requests."""
        summary = self.found.summary
        is_image = summary.kind == "image"
        if is_image and summary.batch and self.item is None and shape_of(box)[0] == 1:
            return StoredArray(found=self.found, item=box[0].start).read(box[1:])[None]
        is_picture = is_image and (self.item is not None or not summary.batch)
        limit = _KEEP_IMAGE_BYTES if is_picture else _KEEP_ARRAY_BYTES
        if math.prod(self.shape) * summary.dtype.itemsize <= limit:
            # If the whole is damaged, the box may still be intact.
            with contextlib.suppress(ss.CorruptDataError):
                return np.asarray(read_member(self.found, "", self.item)[box])
        return np.asarray(summary.read(self._index(box)))

    def read_intact(self, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values with 0 where they are damaged, and a mask of any such holes."""
        try:
            return self.read(box), None
        except ss.CorruptDataError:
            array, intact = self.found.summary.read_intact(self._index(box))
            return np.asarray(array), ~np.asarray(intact)

    def _index(self, box: Box) -> tuple[int | slice, ...]:
        return (self.item, *box) if self.item is not None and self.found.summary.batch else box


def read_member(found: Located, member: str, item: int | None) -> np.ndarray:
    """Read one of a summary's arrays, or an item of it, through the cache. The main one is ""."""
    summary = found.summary
    if member and member not in summary.arrays:
        raise RequestError(404, f"{summary.tag!r} has no array {member!r} at step {summary.step}.")
    index = item if item is not None and summary.batch else ...
    return found.run.data_cache.get(
        ("array", found.id, member, item),
        lambda: np.asarray(summary.arrays.read(member, index) if member else summary.read(index)),
    )


def box_of(index: Sequence[int | slice]) -> Box:
    return tuple(part if isinstance(part, slice) else slice(part, part + 1) for part in index)


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def pieces(box: Box, multiples: Sequence[int] | None = None, axis: int = 0) -> Iterator[Box]:
    """Cut `box`, in storage order, into parts that are safe to hold in memory.

    Along each axis the cuts fall at `multiples` from the box's start.
    """
    shape = shape_of(box)
    size = math.prod(shape)
    if size <= _PIECE_ELEMENTS or axis == len(box):
        yield box
        return
    multiple = multiples[axis] if multiples else 1
    length = max(1, _PIECE_ELEMENTS // (size // shape[axis]) // multiple) * multiple
    for start in range(box[axis].start, box[axis].stop, length):
        part = slice(start, min(start + length, box[axis].stop))
        yield from pieces((*box[:axis], part, *box[axis + 1 :]), multiples, axis + 1)


def is_numeric(summary: ss.Summary) -> bool:
    return summary.kind not in ("text", "hparams") and not is_text(summary.dtype)


def is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "OSUT"


def dtype_name(summary: ss.Summary) -> str:
    return summary.dtype.name if is_numeric(summary) else "text"


def plain_dtype(dtype: np.dtype) -> np.dtype:
    """Return a dtype of numpy's own that holds every value of `dtype`, such as bfloat16."""
    if dtype.type.__module__ == "numpy":
        return dtype
    if "int" in dtype.name:
        return np.dtype(np.uint8 if dtype.name.startswith("u") else np.int8)
    return np.dtype(np.complex64 if "complex" in dtype.name else np.float32)


def widen(array: np.ndarray) -> np.ndarray:
    return array.astype(plain_dtype(array.dtype), copy=False)


def spell(array: np.ndarray) -> list[str]:
    """Return the values in storage order, each with the digits that identify it."""
    if is_text(array.dtype):
        return [str(value) for value in array.flat]
    return [
        str(value).strip("()").replace("nan", "NaN").replace("inf", "Inf")
        for value in widen(array).flat
    ]


def difference_dtype(*summaries: ss.Summary) -> np.dtype:
    """Return a dtype in which numpy subtracts these without overflow: `object` beyond int64."""
    known = [summary.stats for summary in summaries if summary.stats]
    ends = [end or 0 for stats in known for end in (stats.min, stats.max)]
    span = max(ends) - min(ends) if len(known) == len(summaries) else math.inf
    if all(summary.dtype == np.float32 for summary in summaries) and span < float(
        np.finfo(np.float32).max
    ):
        return np.dtype(np.float32)
    dtypes = [plain_dtype(summary.dtype) for summary in summaries]
    if any(dtype.kind not in "biu" for dtype in dtypes):
        return np.result_type(*dtypes, np.float64)
    is_huge = any(dtype.itemsize > 4 for dtype in dtypes) and span >= 2**63
    return np.dtype(object if is_huge else np.int64)
