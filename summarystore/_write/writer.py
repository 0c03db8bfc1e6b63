"""The public `Writer`."""

import os
import struct
import time
import weakref
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np

from summarystore import _jax
from summarystore._errors import SummaryStoreError
from summarystore._format import records
from summarystore._jax import order
from summarystore._jax.arrays import guards_transfers
from summarystore._storage import Location
from summarystore._write import handles, pending, schedule
from summarystore._write.destination import ENTRY_BYTES, Destination, Options, by_job
from summarystore._write.values import describe, flatten

_pack_float = struct.Struct("<d").pack

_Tree = TypeVar("_Tree")


class Writer:
    """Writes summaries to event files in `logdir`, a folder or any fsspec URL.

    A jitted function can close over a writer, or take it as an argument. Then another writer can
    be passed without compiling again. A copy is the writer itself, and so is a pickle in this
    process; in another it opens the folder anew at its first write.

    Args:
        logdir: The run's folder. Any number of writers may share it.
        max_queue_bytes: How much data may wait for the background thread.
        on_full: Whether a write to a full queue waits ("block") or is counted and lost ("drop").
        flush_secs: Data this old is made durable without a call of `flush`.
        max_nonfinite: How many extra steps `on_nonfinite` keeps for each call site.
        handle_signals: Whether SIGTERM drains the queue before it takes effect.
        storage_options: Passed to fsspec.
    """

    # The stand-in that JAX makes of a writer argument has a handle in place of a destination.
    _destination: Destination | None = None
    _handle: Any = None

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        *,
        max_queue_bytes: int = 256 << 20,
        on_full: str = "block",
        flush_secs: float = 30.0,
        max_nonfinite: int = 3,
        handle_signals: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if on_full not in ("block", "drop"):
            raise ValueError(f"on_full is {on_full!r}. Use 'block' or 'drop'.")
        if not max_queue_bytes > 0:
            raise ValueError(f"max_queue_bytes is {max_queue_bytes!r}. Pass a positive number.")
        if not flush_secs >= 0:
            raise ValueError(f"flush_secs is {flush_secs!r}. Pass zero or more seconds.")
        if not max_nonfinite >= 0:
            raise ValueError(f"max_nonfinite is {max_nonfinite!r}. Pass zero or more.")
        options = Options(
            max_queue_bytes, on_full == "block", flush_secs, max_nonfinite, handle_signals
        )
        self._own(Destination(Location(logdir, storage_options), options))

    def _own(self, destination: Destination) -> Self:
        _jax.register_now()
        self._destination, destination.owner = destination, weakref.ref(self)
        handles.register(destination)
        weakref.finalize(self, destination.release).atexit = False
        return self

    def write(
        self,
        step: Any,
        values: Mapping[str, Any],
        *,
        at: Any = None,
        every: int | None = 1,
        stats_every: int | None = None,
        when: Any = None,
        on_nonfinite: bool | str = False,
        wall_time: float | None = None,
    ) -> None:
        """Records `values` at `step`, eagerly or under any JAX transformation.

        A write that is not due moves no array off the device, and an eager write does not wait
        for the device. Changing or donating an array afterwards does not change what is stored.

        Args:
            step: An integer, traced or not.
            values: A mapping of pytrees. The path to a leaf, joined by "/", is its tag.
            at: A position within the step, such as a layer: an integer or a tuple, traced or not.
            every: The arrays are stored at steps that are multiples of this; at none if None.
            stats_every: Each array's statistics are stored at multiples of this.
            when: A bool, traced or not, without which nothing is due.
            on_nonfinite: Whether the arrays are stored at another step too if any holds a NaN or
                Inf, for up to `max_nonfinite` steps at this call site. "nan" ignores infinities.
            wall_time: The time to record, in seconds since 1970, if not the present.
        """
        is_traced, destination = _jax.tracing(), self._destination
        if destination is None and not is_traced:
            destination = self._resolved()
        if destination is not None and (destination.is_closed or destination.reports.failure):
            _raise_if_unusable(destination, values)
        if (
            type(step) is type(every) is int
            and every == 1
            and at is when is stats_every is wall_time is None
            and on_nonfinite is is_traced is False
            and destination is not None
            and _queue_floats(destination, step, values)
        ):
            return
        found = flatten(values)
        due = schedule.checked(values, step, at, every, stats_every, when, on_nonfinite, wall_time)
        if not found or due.is_never_due():
            return
        if is_traced or destination is None:
            pending.write_traced(destination or self._handle, due, found)
        else:
            pending.write_eagerly(destination, due, found)

    def tap(
        self,
        step: Any,
        tag: str,
        x: _Tree,
        *,
        at: Any = None,
        every: int | None = 1,
        stats_every: int | None = None,
        when: Any = None,
        on_nonfinite: bool | str = False,
        wall_time: float | None = None,
        grad: bool = False,
    ) -> _Tree:
        """Records `x` as `write` would, and returns it, without any `Sharded` around it.

        With `grad`, the gradient that flows back through the result is recorded as `<tag>/grad`.
        So use the result in place of `x`.
        """
        options = {"at": at, "every": every, "stats_every": stats_every, "when": when}
        options |= {"on_nonfinite": on_nonfinite, "wall_time": wall_time}
        self.write(step, {tag: x}, **options)
        if grad and _jax.tracing():
            due = schedule.checked([tag], step, **options)
            if not due.is_never_due():
                x = pending.tap_gradient(self._destination or self._handle, due, tag, x)
        return _jax.without_marks(x)

    def capture(
        self,
        step: Any,
        model: Any,
        *,
        prefix: str = "act",
        include: str | Sequence[str] = "*",
        exclude: str | Sequence[str] | None = None,
        grad: bool = False,
        **options: Any,
    ) -> Any:
        """A stand-in for `model` that taps each submodule's output as `<prefix>/<path>`.

        Args:
            model: A flax linen, nnx or Equinox module, or a function that calls `summarystore.tap`.
            include, exclude: Globs for the paths within the model.
            grad, options: As for `tap`.
        """
        from summarystore._capture import stand_in

        if not isinstance(prefix, str):
            raise TypeError(f"The prefix is {prefix!r}. Pass a str, such as 'act'.")
        if unknown := options.keys() - schedule.OPTIONS:
            raise TypeError(f"capture() has no option {min(unknown)!r}. Pass those of tap().")
        schedule.checked([prefix], step, **options)

        def tap(path: str, x: Any) -> Any:
            return self.tap(step, f"{prefix}/{path}" if prefix else path, x, grad=grad, **options)

        return stand_in(model, tap, include=include, exclude=exclude, grad=grad)

    def mark_restart(self, step: int) -> None:
        """Says that this job abandons what earlier ones wrote from `step` on, under every tag."""
        step = schedule.checked((), step).controls["step"]
        note = records.Note(time.time(), {"event": records.RESTART, "step": int(step)})
        self._resolved().put(lambda: [note], 0)

    def flush(self) -> None:
        """Returns once everything written so far is fsynced or committed to the bucket."""
        self._resolved().finish(close=False)

    def close(self) -> None:
        """Flushes, and ends the last file with its index. Closing again does nothing more."""
        destination = self._resolved()
        try:
            destination.finish(close=True)
        finally:
            handles.release(destination)

    @property
    def dropped(self) -> int:
        """How many summaries `on_full="drop"` has cost in this process."""
        return self._resolved().reports.dropped

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._destination is None:
            return f"<summarystore.Writer {self._handle!r}>"
        state = " (closed)" if self._destination.is_closed else ""
        return f"<summarystore.Writer {str(self._destination.folder)!r}{state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        destination = self._destination or handles.find(self._number())
        if destination is None:
            return Writer._unflatten, (None, [np.int32(self._number())])
        return _unpickled, (destination.job, destination.folder, destination.options)

    def _number(self) -> int:
        """The handle of a stand-in that a jitted function has returned."""
        handle = self._handle
        if _jax.is_tracer(handle):
            raise SummaryStoreError(
                "A writer that is an argument of a traced function can only write and tap there. "
                "Flush or close it outside the function."
            )
        if _jax.is_array(handle):
            from summarystore._jax import eager

            handle = eager.local_copy(handle)
        return int(np.ravel(handle)[0])

    def _resolved(self) -> Destination:
        destination = self._destination or handles.find(self._number())
        if destination is None:
            raise SummaryStoreError(
                "This writer is closed, or was restored with a state that was saved while writing "
                "to another folder. Open a new Writer, and put it in the state."
            )
        return destination

    def _flatten(self) -> tuple[list[Any], Destination | None]:
        if self._destination is None:
            return [self._handle], None
        if guards_transfers():  # As a static argument it is not sent, but each is compiled for.
            return [], self._destination
        return [np.int32(self._destination.handle)], None

    @staticmethod
    def _unflatten(static: Destination | None, children: Sequence[Any]) -> Any:
        handle = children[0] if children else None
        destination = handles.find(int(handle)) if type(handle) is np.int32 else static
        writer = destination and destination.owner()
        if writer is None:
            writer = object.__new__(Writer)
            writer._destination, writer._handle = static, handle
        return writer


_jax.register(Writer, Writer._flatten, Writer._unflatten)


def _unpickled(job: str, folder: Location, options: Options) -> Writer:
    known = by_job.get(job)
    writer = known and known.owner()
    return writer or object.__new__(Writer)._own(
        known or Destination(folder, options, is_copy=True)
    )


def _raise_if_unusable(destination: Destination, values: Any) -> None:
    if destination.is_closed:
        raise SummaryStoreError(
            f"Cannot write {describe(values if isinstance(values, Mapping) else ())}: the writer "
            f"for {destination.folder} is closed. Write before close() or inside the `with` block, "
            "or open a new Writer."
        )
    destination.reports.raise_if_failed()


def _queue_floats(destination: Destination, step: int, values: Any) -> bool:
    """Queues a call of plain floats without the general checks, which cost ten times as much."""
    if not (type(values) is dict and values and 0 <= step < 1 << 63):
        return False
    number = order.now()
    row: list[Any] = [order.call_id(number), step, time.time(), number]
    for tag, value in values.items():
        if not (type(tag) is str and tag and tag.isascii()):
            return False
        if type(value) is float or type(value) is np.float64:
            row += tag, "float64", _pack_float(value), value
        elif type(value) is np.float32:
            row += tag, "float32", value.tobytes(), float(value)
        else:
            return False
    return destination.pipeline.try_put(tuple(row), ENTRY_BYTES * len(values))
