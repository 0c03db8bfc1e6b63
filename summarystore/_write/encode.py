"""Turns a value on the host into the named arrays of a summary, ready to be cut into chunks."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from summarystore._format import codecs, dtypes, stats
from summarystore._format.records import Array, Call
from summarystore._kinds import classify
from summarystore._kinds.classify import Value
from summarystore._write import batches, chunks
from summarystore._write.batches import Items
from summarystore._write.chunks import Cutter, Task
from summarystore._write.parts import Part
from summarystore._write.reports import Reports

_CHECKED_ITEMS = 3


def number(part: Part) -> tuple[str, str, bytes, float] | None:
    """The part as one of `Scalars.values`, if it is one."""
    data = part.value.arrays[""]
    if data.ndim or not classify.is_number(part.value, data.shape, data.dtype):
        return None
    bits = dtypes.packed(data).tobytes()
    return part.value.tag, str(dtypes.name_of(data.dtype)), bits, float(data)


def tasks(call: Call, part: Part, reports: Reports) -> Iterator[Task]:
    value, content = part.value, part.value.content
    if content.reduce:
        vector = np.asarray(content.reduce(value.arrays[""]))
        part = part._replace(value=value._replace(arrays={"": vector}))
    if content.finish and content.item_ndim is None and part.shape is not None:
        # It must see a whole array, so each device's is a summary of its own.
        call, part = call._replace(host=part.start[0]), part._replace(shape=None)
    for items in batches.fold(part):
        if content.item_ndim is not None:
            _warn_of_values(value, items, reports)
        main = _main(call, part, items)
        reports.check_kind(value.tag, main.array.kind)
        main.members = [_member(main.array, name, part, items) for name in main.array.members]
        for cutter in (*main.members, main):
            yield from cutter.tasks()
        if main.array.curves:
            yield Task(functools.partial(_curve_points, main.array, main.data, main.origin), 0)


def _extents(value: Value, items: Items, name: str) -> np.ndarray | None:
    return items.arrays[value.content.crop[name]] if name in value.content.crop else None


def _warn_of_values(value: Value, items: Items, reports: Reports) -> None:
    if (key := (value.tag, "values")) not in reports.warned:
        extents = _extents(value, items, "")
        first = chunks.items(items.arrays[""], items.batch, extents, 0, _CHECKED_ITEMS)
        real = list(itertools.compress(first, items.labels or itertools.repeat(True)))
        if message := classify.warning(value, real):
            reports.warn_once(key, message)


def _main(call: Call, part: Part, items: Items) -> Cutter:
    value, content, given = part.value, part.value.content, items.arrays[""]
    data = given if content.finish is None else content.finish(given)
    shape, origin = items.place(data, 1 if content.finish else data.ndim)
    kind, dtype, is_measured = classify.stored_as(value, shape, data.dtype)
    described = call, value.tag, kind.kind, dtype, shape, items.batch, content.attrs
    curves = classify.curves(value, shape, part.lane_ndim, part.replicas)
    array = Array(*described, "", tuple(filter(None, items.arrays)), value.source, curves)
    cutter = Cutter(array, data, origin, items.labels, _extents(value, items, ""), content.codec)
    if content.stats:
        sources = [stats.Measures(content.stats(vector)) for vector in np.atleast_2d(given)]
        cutter.measure = functools.partial(_of_sources, array, sources)
    elif is_measured:
        cutter.measure = lambda box, _: stats.measures(box, ignores_inf=call.ignores_inf)
    if classify.has_preview(kind, data.size) and not any(origin):
        cutter.shown = kind
    return cutter


def _member(main: Array, name: str, part: Part, items: Items) -> Cutter:
    data = items.arrays[name]
    shape, origin = items.place(data, 1 if items.batch else part.lane_ndim)
    dtype, codec = dtypes.name_of(data.dtype), codecs.RAW
    if dtype is None:
        dtype, codec = dtypes.STRINGS, codecs.STRINGS
    array = Array(main.call, main.tag, main.kind, dtype, shape, items.batch, {}, name)
    return Cutter(array, data, origin, items.labels, _extents(part.value, items, name), codec)


def _of_sources(
    array: Array, sources: list[stats.Measures], box: np.ndarray, start: tuple[int, ...]
) -> stats.Measures | None:
    """The statistics of what the items that start in a box were reduced from."""
    if any(start[array.batch :]) or not sources or array.source is None:
        return None
    if not array.batch:
        return sources[0]
    return stats.stack(sources[start[0] : start[0] + len(box)], array.source.shape)


def _curve_points(array: Array, data: np.ndarray, origin: tuple[int, ...]) -> chunks.Records:
    previews = []
    for index in np.ndindex(data.shape):
        lane = int(np.ravel_multi_index(np.add(origin, index), array.shape))
        if lane < array.curves:
            previews.append(
                classify.curve_point(array.tag, data[(*index, ...)], lane, array.curves)
            )
    return chunks.stock_copies(array, previews)
