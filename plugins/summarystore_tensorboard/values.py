"""The array on screen, as floats to draw and as strings that lose nothing."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

import summarystore as ss
from summarystore_tensorboard.library import Found, Library
from summarystore_tensorboard.web import Query, Refusal

Box = tuple[slice, ...]
"""A slice with both bounds for every axis."""

_PARTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "abs": np.abs,
    "real": np.real,
    "imag": np.imag,
    "angle": np.angle,
}
_KEEP_ARRAY_BYTES = 8 * 2**20
_KEEP_IMAGE_BYTES = 48 * 2**20
_PIECE_ELEMENTS = 2**20


def is_numeric(summary: ss.Summary) -> bool:
    return summary.kind not in ("text", "hparams") and summary.dtype.kind not in "OSUT"


def box_of(index: Sequence[int | slice]) -> Box:
    return tuple(part if isinstance(part, slice) else slice(part, part + 1) for part in index)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def pieces(box: Box, multiples: Sequence[int] | None = None, axis: int = 0) -> Iterator[Box]:
    """Cuts `box`, in storage order, into parts that are safe to hold in memory.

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


def read(found: Found, box: Box) -> np.ndarray:
    """Reads `box`, keeping a small array or a decoded image for the requests that will follow."""
    summary = found.summary
    size_bytes = math.prod(summary.shape) * summary.dtype.itemsize

    def kept(*outer: slice) -> np.ndarray:
        return found.run.arrays.get(
            ("array", found.id, *(part.start for part in outer)),
            lambda: np.asarray(summary.read(outer) if outer else summary.read()),
            lambda array: array.nbytes,
        )

    image = summary.kind == "image"
    if image and summary.batch and shape_of(box)[0] == 1:
        if size_bytes <= _KEEP_IMAGE_BYTES * summary.count:
            return kept(box[0])[(slice(None), *box[1:])]
    elif size_bytes <= (_KEEP_IMAGE_BYTES if image and not summary.batch else _KEEP_ARRAY_BYTES):
        try:
            return np.asarray(kept()[box])
        except ss.CorruptDataError:
            pass  # The damage may lie outside the box.
    return np.asarray(summary.read(box))


def widen(array: np.ndarray) -> np.ndarray:
    """The same values in a dtype that plain numpy has."""
    dtype = array.dtype
    if dtype.type.__module__ == "numpy":
        return array
    if "int" in dtype.name:
        return array.astype(np.uint8 if dtype.name.startswith("u") else np.int8)
    return array.astype(np.complex64 if "complex" in dtype.name else np.float32)


@dataclasses.dataclass(frozen=True)
class Values:
    """A summary's values, less those of a `baseline` if there is one."""

    found: Found
    baseline: Found | None
    part: str
    """What to draw of a complex number."""

    @classmethod
    def requested(cls, library: Library, query: Query) -> "Values":
        found = library.find(query)
        baseline = library.find(query, "vs_") if "vs_step" in query else None
        for summary in (each.summary for each in (found, baseline) if each):
            if not is_numeric(summary):
                raise Refusal(400, f"{summary.tag!r} holds text, not numbers.")
            if summary.shape != found.summary.shape:
                raise Refusal(
                    400,
                    f"A difference needs equal shapes, but these are {list(found.summary.shape)} "
                    f"and, at step {summary.step}, {list(summary.shape)}.",
                )
        return cls(found, baseline, query.choice("part", list(_PARTS)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.found.summary.shape

    @property
    def key(self) -> Hashable:
        return (self.found.id, self.baseline and self.baseline.id, self.part)

    def array(self, box: Box) -> np.ndarray:
        """The values in a plain numpy dtype. A difference has 64-bit floats."""
        mine = widen(read(self.found, box))
        if self.baseline is None:
            return mine
        theirs = widen(read(self.baseline, box))
        with np.errstate(all="ignore"):
            if mine.dtype == theirs.dtype and mine.dtype.kind in "iu":
                # Converting first would hide a small difference between large integers.
                gap = np.subtract(
                    np.maximum(mine, theirs).astype(np.uint64),
                    np.minimum(mine, theirs).astype(np.uint64),
                ).astype(np.float64)
                return np.where(mine < theirs, -gap, gap)
            wide = np.result_type(mine, theirs, np.float64)
            return np.asarray(np.subtract(mine, theirs, dtype=wide))

    def floats(self, box: Box) -> np.ndarray:
        """The values as float32, or as float64 where that has more range or digits."""
        array = self.array(box)
        with np.errstate(all="ignore"):
            if array.dtype.kind == "c":
                array = np.asarray(_PARTS[self.part](array.astype(np.complex128)))
            narrow = np.can_cast(array.dtype, np.float32)
            return array.astype(np.float32 if narrow else np.float64, copy=False)

    def strings(self, box: Box) -> list[str]:
        """The values in storage order, each with the digits that identify it."""
        if self.baseline is not None:
            mine, theirs = (widen(read(each, box)) for each in (self.found, self.baseline))
            if mine.dtype.kind in "biu" and theirs.dtype.kind in "biu":
                return [str(int(a) - int(b)) for a, b in zip(mine.flat, theirs.flat, strict=True)]
        return [
            str(value).strip("()").replace("nan", "NaN").replace("inf", "Inf")
            for value in self.array(box).flat
        ]
