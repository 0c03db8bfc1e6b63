"""Turns the writes that the queue hands over into records, and appends those to the log in order.

`WriteAppender.add` is the entry. Scalars go from `_write_scalars` to `Log.add_scalars`, and rows of
statistics straight to `Log.add`. For any other value, `_value_tasks` takes three steps:

1. `_fold` makes one batch axis of its items, names them, and removes their padding.
2. `_main_cutter` and `_member_cutter` describe each of its named arrays as the log will store it.
3. `_Cutter` cuts an array into tasks, each of which makes the records of a few chunks.

A plain array has no items, members or preview, and so skips most of that. It goes from
`_main_cutter` to `_Cutter._raw`, and is one `Chunk` unless it is large.

A small task runs at once. Large ones run on a thread for each core, since statistics, compression,
PNGs and checksums release the GIL. They wait in a *window*, as do any small ones behind them, until
it is full or the queue has nothing else to do. `_write_oldest` hands their records to `Log.add` in
the order in which the tasks were made, and the path goes on in `log`.
"""

import collections
import concurrent.futures
import dataclasses
import functools
import itertools
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
import numpy as np

from summarystore import _kinds
from summarystore._errors import warn
from summarystore._format import boxes, codecs, dtypes, events, framing, stats
from summarystore._format.boxes import Shape
from summarystore._format.records import (
    Array,
    Box,
    Call,
    Chunk,
    Frozen,
    Note,
    Scalars,
    ScalarValue,
    StepStatistics,
    StockCopy,
)
from summarystore._kinds import Kind, Preview, Value
from summarystore._threads import Pool, usable_cores
from summarystore._write import model
from summarystore._write.failures import Failures
from summarystore._write.log import Log
from summarystore._write.model import HostValue, Write

Storable = Write | Scalars | Note
"""What the queue holds."""

_Records = list[Chunk | StockCopy]

_MAIN = ""  # The name of a value's main array.
# So many values go through each step together. That keeps the step's code and data in the
# processor's caches, which makes a small array a third cheaper.
_SCALAR_BATCH, _VALUE_BATCH = 128, 24
_MAX_THREADS = 32
_POOL_BYTES = 64 << 10  # A smaller task costs less than handing it to another thread.
_WINDOW_BYTES = 64 << 20  # This bounds the data of the tasks that are under way.
_IMAGE_TASK_BYTES = 1 << 20
_CHECKSUM_BYTES = 1 << 20  # Below this, joining two checksums saves the appending thread little.
_GIL_TURN_SECS = 0.0007
_CHECKED_ITEMS = 3


class _EncodeTask(msgspec.Struct, kw_only=True):
    """Work that makes a few records, and can run beside other such work.

    Attributes:
        run: Returns the records.
        array: The array that they are of.
        size_bytes: How much of it they cover.
        future: The result of `run`, if the task was handed to another thread.
        records: The result of `run`, if the task was small enough to run at once.
        afterwards: What to call once they are in the log.
    """

    run: Callable[[], _Records]
    array: Array
    size_bytes: int = 0
    future: concurrent.futures.Future[_Records] | None = None
    records: Sequence[Chunk | StockCopy] = ()
    afterwards: list[Callable[[], None]] = msgspec.field(default_factory=list)


class _TagKinds:
    """Keeps each tag to one kind in stock TensorBoard, whose dashboards fail on a mix of kinds."""

    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._first_stored: dict[str, str] = {}
        self._first_shown: dict[str, str] = {}

    def check(self, tag: str, kind: str) -> None:
        """Warn if a tag is stored as another kind than at first."""
        if (first := self._first_stored.setdefault(tag, kind)) != kind:
            self._failures.warn_once(
                (tag, "kind"),
                f"{tag!r} was written as {first} and now as {kind}. Both are stored under that "
                "tag. Stock TensorBoard takes one kind for a tag, so if it has a dashboard for "
                f"both, it shows the later as {f'{tag} ({kind})'!r}. Give each a tag of its own.",
            )

    def stock_tag(self, tag: str, kind: str) -> str:
        """Return the tag under which stock TensorBoard shows this kind. The first keeps `tag`."""
        return tag if self._first_shown.setdefault(tag, kind) == kind else f"{tag} ({kind})"


class WriteAppender:
    """Encodes writes and appends them to a log, in order. Only the queue's thread uses it.

    An error in one value costs that value alone. An error of storage is raised.

    Args:
        log: The log to append to.
        failures: Where errors and warnings go.
        is_awaited: Says whether the caller is waiting for a flush, and so has no use for the GIL.
    """

    def __init__(self, log: Log, failures: Failures, is_awaited: Callable[[], bool]) -> None:
        self.log, self._failures, self._is_awaited = log, failures, is_awaited
        self._tag_kinds = _TagKinds(failures)
        self._pool = Pool(min(usable_cores(), _MAX_THREADS), "summarystore-encode")
        # At most one of these two holds anything, which keeps the records in order.
        self._scalars: list[Scalars] = []
        self._window: collections.deque[_EncodeTask] = collections.deque()
        self._window_bytes = 0
        self._turn_ends = 0.0

    def open(self) -> None:
        self.log.open()

    def add(self, storables: Iterable[Storable]) -> None:
        """Start storing what the queue has handed over. Its tasks may still be under way after."""
        for storable in storables:
            if isinstance(storable, Scalars):
                self._add_scalars(storable)
            elif isinstance(storable, Write):
                self._add_write(storable)
            else:
                self._drain()
                self.log.add(storable)

    def after_writing(self, action: Callable[[], None]) -> None:
        """Call `action` once no task holds on to the arrays that have been added so far."""
        if self._window:
            self._window[-1].afterwards.append(action)
        else:
            action()

    def drain_while_idle(self, has_more: Callable[[], bool]) -> None:
        """Finish what is under way, unless more work comes to overlap it with."""
        self._write_scalars()
        while self._window and not has_more():
            self._write_oldest()
        if not self._window:
            self.log.push()

    def sync(self) -> None:
        """Make all that was added durable."""
        self._drain()
        self.log.sync()

    def start_sync(self) -> None:
        """Do as `sync`, but leave uploads to end in the background."""
        self._drain()
        self.log.sync(wait=False)

    def close(self) -> None:
        self._drain()
        self._pool.shutdown(wait=False)
        self.log.close()

    def abandon(self) -> None:
        """Let go of everything after a failure of storage."""
        while self._window:
            for action in self._window.popleft().afterwards:
                action()
        self._pool.shutdown(wait=False)
        self.log.abandon()

    def _add_write(self, write: Write) -> None:
        call = write.call
        if statistics := write.statistics:
            self._write_scalars()
            self.log.add(StepStatistics(call=call, rows=statistics.rows, values=statistics.values))
        for are_numbers, values in itertools.groupby(write.values, lambda v: v.value.is_number):
            if are_numbers:
                self._add_scalars(Scalars(call=call, values=[_number(v.value) for v in values]))
                continue
            self._write_scalars()
            while batch := list(itertools.islice(values, _VALUE_BATCH)):
                self._submit([task for each in batch for task in self._tasks(call, each)])
                self._share_the_gil()

    def _add_scalars(self, scalars: Scalars) -> None:
        while self._window:
            self._write_oldest()
        self._scalars.append(scalars)
        if len(self._scalars) >= _SCALAR_BATCH:
            self._write_scalars()

    def _write_scalars(self) -> None:
        if not self._scalars:
            return
        batch, self._scalars = _joined(self._scalars), []
        tags = {value.tag for scalars in batch for value in scalars.values}
        for tag in tags:
            self._tag_kinds.check(tag, _kinds.SCALAR)
        taken = {tag for tag in tags if self._tag_kinds.stock_tag(tag, _kinds.SCALAR) != tag}
        if not taken:
            self.log.add_scalars(batch)
            return
        # Stock TensorBoard reads a record of scalars directly. So a number whose tag another kind
        # has taken is stored as an array without axes, which has a preview under another tag.
        for scalars in batch:
            for number in scalars.values:
                if number.tag not in taken:
                    self.log.add_scalars([scalars.replace(values=[number])])
                    continue
                for task in self._tasks(scalars.call, _as_array(number)):
                    for record in self._records(task, task.run):
                        self.log.add(record)

    def _tasks(self, call: Call, held: HostValue) -> list[_EncodeTask]:
        """Return the tasks that store a value, or record why there are none."""
        compresses = self.log.compresses
        try:
            return list(_value_tasks(call, held, self._failures, self._tag_kinds, compresses))
        except (Exception, SystemExit) as error:  # An outside kind's code has run.
            self._failures.fail([held.value.tag], call.step, error)
            return []

    def _submit(self, tasks: Iterable[_EncodeTask]) -> None:
        for task in tasks:
            self._window.append(task)
            self._window_bytes += task.size_bytes
            if task.size_bytes < _POOL_BYTES:
                task.records = self._records(task, task.run)
            else:
                task.future = self._pool.submit(task.run)
                self._trim_window()
        self._trim_window()

    def _records(self, task: _EncodeTask, result: Callable[[], _Records]) -> _Records:
        try:
            return result()
        except Exception as error:
            self._failures.fail([task.array.tag], task.array.call.step, error)
            return []

    def _trim_window(self) -> None:
        """Write the tasks that have run at once, and wait for others while the window is full."""
        window, max_tasks = self._window, 4 * self._pool.size
        while window and (
            not window[0].future or len(window) > max_tasks or self._window_bytes > _WINDOW_BYTES
        ):
            self._write_oldest()

    def _write_oldest(self) -> None:
        # The task stays in the window, where `abandon` finds it, until it is done.
        task = self._window[0]
        for record in self._records(task, task.future.result) if task.future else task.records:
            self.log.add(record)
        self._window_bytes -= self._window.popleft().size_bytes
        for action in task.afterwards:
            action()

    def _drain(self) -> None:
        """Hand the log all that was added, and then the notes of what could not be."""
        self._write_scalars()
        while self._window:
            self._write_oldest()
        for note in self._failures.take_notes():
            self.log.add(note)

    def _share_the_gil(self) -> None:
        """Pause now and then: a callback needs the GIL, and Python would make it wait for 5 ms."""
        if time.monotonic() > self._turn_ends:
            if not self._is_awaited():
                time.sleep(1e-6)  # Zero would take the GIL back before the other thread has woken.
            self._turn_ends = time.monotonic() + _GIL_TURN_SECS


def _number(value: Value) -> ScalarValue:
    data = value.data
    dtype, bits = str(dtypes.name_of(data.dtype)), dtypes.packed(data).tobytes()
    return ScalarValue(tag=value.tag, dtype=dtype, bits=bits, number=float(data))


def _as_array(number: ScalarValue) -> HostValue:
    data = np.frombuffer(number.bits, np.uint8).view(dtypes.from_name(number.dtype)).reshape(())
    return HostValue(value=_kinds.value_of(number.tag, data))


def _joined(batch: list[Scalars]) -> list[Scalars]:
    """Make one call of neighbours that differ in nothing but their tags.

    A record's header is several times the size of a scalar. `SummaryWriter` makes a call for each
    number, and gives those of one step the same `wall_time` so that they can share a header here.
    """
    if all(scalars.call.wall_time == scalars.call.clock for scalars in batch):
        return batch  # No call was given a `wall_time`, so none can share a header.
    calls: list[Scalars] = []
    tags: set[str] = set()
    first = 0
    for end, (earlier, later) in enumerate(itertools.pairwise(batch), 1):
        if _continues(earlier, later):
            tags.update(value.tag for value in earlier.values)
            if tags.isdisjoint(value.tag for value in later.values):  # A call has a tag only once.
                continue
        calls.append(_as_one_call(batch[first:end]))
        first = end
        tags.clear()
    return [*calls, _as_one_call(batch[first:])]


def _continues(earlier: Scalars, later: Scalars) -> bool:
    """Say whether two whole calls ran back to back, and were given the same time and position."""
    a, b = earlier.call, later.call
    return (
        a.wall_time == b.wall_time != b.clock
        and (a.job, a.step, a.at, a.ignores_inf) == (b.job, b.step, b.at, b.ignores_inf)
        and (a.count, b.count) == (len(earlier.values), len(later.values))
        and a.host == b.host == 0
        and b.order == (*a.order[:-1], a.order[-1] + 1)
    )


def _as_one_call(group: Sequence[Scalars]) -> Scalars:
    if len(group) == 1:
        return group[0]  # It may be a part of a call, and must keep that call's count.
    values = [value for scalars in group for value in scalars.values]
    return Scalars(call=group[0].call.replace(count=len(values)), values=values)


def _value_tasks(
    call: Call, held: HostValue, failures: Failures, tag_kinds: _TagKinds, compresses: bool
) -> Iterator[_EncodeTask]:
    """Yield the tasks that store one value. The main array comes last, and so completes it."""
    value, content = held.value, held.value.content
    if content.reduce:  # The array was never on a device, where it would have been reduced.
        vector = np.asarray(content.reduce(value.data))
        held = dataclasses.replace(held, value=value.with_arrays({_MAIN: vector}))
    if content.finish and content.item_ndim is None and held.shape is not None:
        # `finish` must see a whole array, so each device's array is a summary of its own.
        call, held = call.replace(host=held.start[0]), dataclasses.replace(held, shape=None)
    for items in _fold(held):
        if content.item_ndim is not None:
            _warn_of_values(value, items, failures)
        main = _main_cutter(call, held, items)
        tag_kinds.check(value.tag, main.array.kind)
        if main.array.curves == 1:
            main.stock_tag = tag_kinds.stock_tag(value.tag, _kinds.SCALAR)
        elif main.previewer:
            main.stock_tag = tag_kinds.stock_tag(value.tag, main.array.kind)
        main.members = [_member_cutter(main.array, n, held, items) for n in main.array.members]
        for cutter in (*main.members, main):
            cutter.compresses = compresses
            yield from cutter.tasks()
        if main.array.curves:
            yield _EncodeTask(run=main.curve_points, array=main.array)


# Step 1: one batch axis, with a name for each item.


class _ItemSpan(Frozen, frozen=True, kw_only=True):
    """Items that are adjacent in their summary, or its only item.

    Attributes:
        arrays: The items' part of each of the value's arrays.
        is_batch: Whether the first axis of each array runs over the items.
        names: Each item's name, if they have any. None marks padding, which only a shard holds.
        shape: The shape of the whole main array, or None if this is all of it.
        start: Where these items start in the whole.
    """

    arrays: dict[str, np.ndarray]
    is_batch: bool
    names: list[str | None] | None
    shape: Shape | None
    start: Shape

    def place(self, array: np.ndarray, cut_ndim: int) -> tuple[Shape, Shape]:
        """Return the whole shape and the start of an array that is cut along its first axes."""
        if self.shape is None:
            return array.shape, (0,) * array.ndim
        own = array.shape[cut_ndim:]
        return (*self.shape[:cut_ndim], *own), (*self.start[:cut_ndim], *[0] * len(own))

    def extents(self, value: Value, name: str) -> np.ndarray | None:
        """Return each item's true lengths in one array, if that array is padded."""
        crop = value.content.crop
        return self.arrays[crop[name]] if name in crop else None


def _fold(held: HostValue) -> Iterator[_ItemSpan]:
    """Yield a value's items. A shard that is cut along an inner batch axis gives several spans."""
    value, shape = held.value, held.shape
    data, item_ndim = value.data, value.content.item_ndim
    batch_ndim = 0 if item_ndim is None else data.ndim - item_ndim
    cut_axes = shape and [i for i in range(1, batch_ndim) if data.shape[i] != shape[i]]
    if not cut_axes or not math.prod(data.shape[:batch_ndim]):
        yield _item_span(value, batch_ndim, shape, held.start)
        return
    for index in np.ndindex(*data.shape[: max(cut_axes)]):
        where = tuple(slice(i, i + 1) for i in index)
        part = value.with_arrays({name: array[where] for name, array in value.arrays.items()})
        start = tuple(map(sum, itertools.zip_longest(held.start, index, fillvalue=0)))
        yield _item_span(part, batch_ndim, shape, start)


def _item_span(value: Value, batch_ndim: int, shape: Shape | None, start: Shape) -> _ItemSpan:
    arrays, first, names = dict(value.arrays), 0, None
    count = math.prod(value.data.shape[:batch_ndim])
    if shape is not None and batch_ndim and all(shape[:batch_ndim]):
        first = int(np.ravel_multi_index(start[:batch_ndim], shape[:batch_ndim]))
    if _kinds.IDS in arrays:
        names = _names(value, model.listed(arrays[_kinds.IDS].reshape(count)))
    elif value.names is not None:
        names = _names(value, range(first, first + count))
    # A single item that is padding becomes an empty batch.
    is_batch = batch_ndim > 0 or names == [None]
    if is_batch:
        arrays = {name: x.reshape(count, *x.shape[batch_ndim:]) for name, x in arrays.items()}
        if shape is not None:  # A shard keeps its padding, since the other shards count it.
            shape = (math.prod(shape[:batch_ndim]), *shape[batch_ndim:])
            start = (first, *start[batch_ndim:])
        elif names and None in names:
            is_real = [name is not None for name in names]
            arrays = {name: array[is_real] for name, array in arrays.items()}
            names = list(itertools.compress(names, is_real))
    return _ItemSpan(arrays=arrays, is_batch=is_batch, names=names, shape=shape, start=start)


def _names(value: Value, ids: Iterable[int]) -> list[str | None]:
    """Return a name for each id, or None for padding. An id without a name serves as its own."""
    names: list[str | None] = []
    nameless = []
    for number in ids:
        name = None
        if number != model.PADDING_ID:
            if value.names is not None and not (name := model.name_of(value.names, number)):
                nameless.append(number)
            name = name or str(number)
        names.append(name)
    if nameless:
        warn(
            f"{value.tag!r}: {len(nameless)} id(s), the first being {nameless[0]}, have no name "
            "and are stored under their numbers. Make `names` cover every id, or mark padding "
            "with -1."
        )
    return names


# Step 2: the arrays that the log stores.


def _warn_of_values(value: Value, items: _ItemSpan, failures: Failures) -> None:
    """Pass on, once for a tag, what the kind has to say about its first few items."""
    if (key := (value.tag, "values")) not in failures.warned:
        extents = items.extents(value, _MAIN)
        first = _cropped(items.arrays[_MAIN], items.is_batch, extents, range(_CHECKED_ITEMS))
        real = list(itertools.compress(first, items.names or itertools.repeat(True)))
        if message := value.warning(real):
            failures.warn_once(key, message)


def _main_cutter(call: Call, held: HostValue, items: _ItemSpan) -> "_Cutter":
    value, content, given = held.value, held.value.content, items.arrays[_MAIN]
    data = given if content.finish is None else content.finish(given)
    shape, origin = items.place(data, 1 if content.finish else data.ndim)
    stored = value.stored_as(shape, data.dtype)
    array = Array(
        call=call,
        tag=value.tag,
        kind=stored.kind.kind,
        dtype=stored.dtype,
        shape=shape,
        batch=items.is_batch,
        attrs=content.attrs,
        members=tuple(name for name in items.arrays if name != _MAIN),
        source=value.source,
        curves=value.curve_count(shape, held.lane_ndim, held.is_replicated),
    )
    cutter = _Cutter(
        array=array,
        data=data,
        origin=origin,
        names=items.names,
        extents=items.extents(value, _MAIN),
        codec=content.codec,
        is_measured=stored.is_measured,
    )
    if content.stats:
        cutter.sources = [stats.Measures(stats=content.stats(v)) for v in np.atleast_2d(given)]
    if _kinds.has_preview(stored.kind, data.size) and not any(origin):
        cutter.previewer = stored.kind
    return cutter


def _member_cutter(main: Array, name: str, held: HostValue, items: _ItemSpan) -> "_Cutter":
    data = items.arrays[name]
    shape, origin = items.place(data, 1 if items.is_batch else held.lane_ndim)
    dtype = dtypes.name_of(data.dtype)
    array = Array(
        call=main.call,
        tag=main.tag,
        kind=main.kind,
        dtype=dtype or dtypes.STRINGS,
        shape=shape,
        batch=items.is_batch,
        attrs={},
        member=name,
    )
    return _Cutter(
        array=array,
        data=data,
        origin=origin,
        names=items.names,
        extents=items.extents(held.value, name),
        codec=codecs.RAW if dtype else codecs.STRINGS,
    )


# Step 3: chunks.


class _Cutter(msgspec.Struct, kw_only=True):
    """Cuts this process's part of one array into chunks.

    Attributes:
        array: What all the chunks have in common.
        data: The part to store.
        origin: Where `data` starts in the array.
        names: Each item's name, or None for padding.
        extents: Each item's true lengths along its first axes, if items are padded.
        codec: The codec that was asked for. Items that it cannot hold are stored raw.
        compresses: Whether raw chunks are compressed, where that makes them smaller.
        is_measured: Whether each chunk gets the statistics of its elements.
        sources: For a reduced array, the statistics of what each item was reduced from.
        previewer: The kind that makes a preview of the first items for stock TensorBoard.
        stock_tag: The tag of that preview or of its curve, if that is not the array's.
        members: The cutters of the summary's other arrays, which a preview may need.
    """

    array: Array
    data: np.ndarray
    origin: Shape
    names: Sequence[str | None] | None
    extents: np.ndarray | None
    codec: str
    compresses: bool = False
    is_measured: bool = False
    sources: list[stats.Measures] | None = None
    previewer: type[Kind] | None = None
    stock_tag: str | None = None
    members: Sequence["_Cutter"] = ()

    def tasks(self) -> Iterator[_EncodeTask]:
        item_shape = self.data.shape[self._batch_ndim :]
        item_bytes = math.prod(item_shape) * self.data.itemsize
        is_whole = self.codec != codecs.RAW and item_shape == self.array.shape[self._batch_ndim :]
        are_images = is_whole and codecs.can_hold(self.codec, item_shape, self.data.dtype)
        # This is how many items the preview takes, or 0 once a task has made it.
        shown = (self.previewer.preview_items or self._count or 1) if self.previewer else 0

        for is_padding, items in self._stretches():
            if is_padding:
                yield self._task(0, self._padding, items)
            elif are_images and items:
                while items:
                    # The preview reuses the encoded files, so its items go in one task.
                    count = max(1, _IMAGE_TASK_BYTES // item_bytes, shown)
                    these, items = items[:count], items[count:]
                    yield self._task(len(these) * item_bytes, self._images, these, shown)
                    shown = 0
            else:
                for start, size in self._boxes(items):
                    yield self._task(math.prod(size) * self.data.itemsize, self._raw, start, size)
                if shown:
                    first = items[:shown]
                    yield self._task(len(first) * item_bytes, self._previews, first, [])
                shown = 0

    def _task(self, size_bytes: int, method: Callable[..., _Records], *args: object) -> _EncodeTask:
        run = functools.partial(method, *args)
        return _EncodeTask(run=run, array=self.array, size_bytes=size_bytes)

    @property
    def _batch_ndim(self) -> int:
        return 1 if self.array.batch else 0

    @property
    def _count(self) -> int:
        return len(self.data) if self.array.batch else 1

    def _stretches(self) -> Iterator[tuple[bool, range]]:
        """Yield each stretch of real items or of padding, and first whether it is padding."""
        if not self.names:
            yield False, range(self._count)
            return
        end = 0
        for is_padding, stretch in itertools.groupby(self.names, lambda name: name is None):
            start, end = end, end + len(list(stretch))
            yield is_padding, range(start, end)

    def _boxes(self, items: range) -> Iterator[tuple[Shape, Shape]]:
        """Yield the start and the size, within `data`, of each chunk of some items."""
        if not self.array.batch:
            yield from boxes.split(self.data.shape, self.data.itemsize)
            return
        # A cropped chunk never spans two items.
        is_cropped = self.extents is not None and items
        for these in [range(i, i + 1) for i in items] if is_cropped else [items]:
            for start, size in boxes.split((len(these), *self.data.shape[1:]), self.data.itemsize):
                yield (start[0] + these.start, *start[1:]), size

    def _raw(self, start: Shape, size: Shape) -> _Records:
        batch_ndim, data = self._batch_ndim, self.data
        if self.extents is not None and all(size[:batch_ndim]):
            (item,) = self._items(range(start[0], start[0] + 1) if batch_ndim else range(1))
            part = item[boxes.slices(start[batch_ndim:], size[batch_ndim:])][(None,) * batch_ndim]
        else:
            part = data if size == data.shape else data[boxes.slices(start, size)]
        part = dtypes.packed(part)
        codec = self.codec if self.codec == codecs.STRINGS else codecs.RAW
        box = self._box(start, size, codec, part.shape, self._measure(part, start))
        chunk = Chunk(array=self.array, box=box, data=codecs.encode(codec, part))
        if self.compresses:
            chunk = codecs.compressed(chunk)
        if len(chunk.data) >= _CHECKSUM_BYTES:
            chunk = chunk.replace(checksum=framing.checksum(chunk.data))
        return [chunk]

    def _measure(self, part: np.ndarray, start: Shape) -> stats.Measures | None:
        array = self.array
        if self.sources is None:
            ignores_inf = array.call.ignores_inf
            return stats.measures(part, ignores_inf=ignores_inf) if self.is_measured else None
        # An item's source is counted once, in the chunk where the item starts.
        if any(start[self._batch_ndim :]) or not self.sources or array.source is None:
            return None
        if not array.batch:
            return self.sources[0]
        return stats.stack(self.sources[start[0] : start[0] + len(part)], array.source.shape)

    def _images(self, items: range, shown: int) -> _Records:
        records: _Records = []
        files = []
        for number, item in zip(items, self._items(items), strict=True):
            start, size = self._item_box(range(number, number + 1))
            if not item.size:
                records += self._raw(start, size)
                continue
            files.append(bytes(codecs.encode(self.codec, item)))
            box = self._box(start, size, self.codec, size[: self._batch_ndim] + item.shape, None)
            records.append(Chunk(array=self.array, box=box, data=files[-1]))
        if shown:
            records += self._previews(items[:shown], files if len(files) == len(items) else [])
        return records

    def _padding(self, items: range) -> _Records:
        start, size = self._item_box(items)
        box = Box(start=self._in_array(start), size=size, codec=codecs.PADDING)
        return [Chunk(array=self.array, box=box, data=b"")]

    def _previews(self, items: range, files: Sequence[bytes]) -> _Records:
        assert self.previewer is not None
        array, more = self.array, {}
        if self.previewer.preview_arrays:
            more["arrays"] = {each.array.member: each._items(items) for each in self.members}
        try:
            return self._stock_copies(
                self.previewer.preview(self._items(items), array.attrs, files[: len(items)], **more)
            )
        except (Exception, SystemExit) as error:  # An outside kind's fault must not cost the data.
            warn(f"{array.tag!r} is stored, but the {array.kind} preview failed: {error!r}")
            return []

    def curve_points(self) -> _Records:
        """Return a stock scalar for each lane of an array that is one number in every lane."""
        array, tag, points = self.array, self.stock_tag or self.array.tag, []
        for index in np.ndindex(self.data.shape):
            lane = int(np.ravel_multi_index(self._in_array(index), array.shape))
            if lane < array.curves:
                number = self.data[(*index, ...)]
                points.append(_kinds.curve_point(tag, number, lane, array.curves))
        return self._stock_copies(points)

    def _stock_copies(self, previews: Iterable[Preview]) -> _Records:
        array, tag = self.array, self.stock_tag or self.array.tag
        values = [events.stock_value(p.tag or tag, p.plugin, p.content, p.tensor) for p in previews]
        return [StockCopy(call=array.call, tag=array.tag, kind=array.kind, value=v) for v in values]

    def _items(self, items: range) -> list[np.ndarray]:
        return _cropped(self.data, self.array.batch, self.extents, items)

    def _item_box(self, items: range) -> tuple[Shape, Shape]:
        if not self.array.batch:
            return (0,) * self.data.ndim, self.data.shape
        return (items.start, *[0] * (self.data.ndim - 1)), (len(items), *self.data.shape[1:])

    def _in_array(self, start: Shape) -> Shape:
        return tuple(map(operator.add, self.origin, start))

    def _box(
        self, start: Shape, size: Shape, codec: str, stored: Shape, measured: stats.Measures | None
    ) -> Box:
        names = None
        if self.names is not None and not self.array.member:
            mine = self.names[start[0] : start[0] + size[0]] if self.array.batch else self.names
            names = tuple(filter(None, mine))
        return Box(
            start=self._in_array(start),
            size=size,
            codec=codec,
            names=names,
            stats=measured,
            extent=None if stored == size else stored,
        )


def _cropped(
    data: np.ndarray, is_batch: bool, extents: np.ndarray | None, items: range
) -> list[np.ndarray]:
    """Return read-only views of those of the items that exist, each cropped to its extent."""
    chosen = slice(items.start, items.stop)
    found = [data[i, ...] for i in range(len(data))[chosen]] if is_batch else [data]
    if extents is not None:
        lengths = (extents[chosen] if is_batch else extents[None]).tolist()
        corners = [tuple(slice(max(0, int(n))) for n in each) for each in lengths]
        found = [item[corner] for item, corner in zip(found, corners, strict=True)]
    return [np.broadcast_to(item, item.shape) for item in found]
