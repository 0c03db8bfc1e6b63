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
from summarystore._storage import Location
from summarystore._writer import device, leaves, outlet, schedule
from summarystore._writer.pipeline import Pipeline

_pack_float = struct.Struct("<d").pack

_Tree = TypeVar("_Tree")


class Writer:
    """Writes summaries to event files in `logdir`, a folder or any fsspec URL.

    A jitted function can close over a writer, or take it as an argument. Then another writer can
    be passed without compiling again.

    Args:
        logdir: The run's folder. Any number of writers may share it.
        max_queue_bytes: How much data may wait for the background thread.
        on_full: Whether a write to a full queue waits ("block") or is counted and lost ("drop").
        flush_secs: Data this old is made durable without a call of `flush`.
        max_nonfinite: How many extra steps `on_nonfinite` keeps for each call site.
        handle_signals: Whether SIGTERM drains the queue before it takes effect.
        storage_options: Passed to fsspec.
    """

    # Set on the stand-in that JAX makes of a writer argument. Its one leaf names the real writer.
    _leaves: tuple[Any, ...] = ()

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
        self._folder = Location(logdir, storage_options)
        self._pipeline = Pipeline(
            self._folder, max_queue_bytes, on_full, flush_secs, handle_signals
        )
        # A writer that is collected unclosed gives back its thread and its file.
        weakref.finalize(self, self._pipeline.request, close=True).atexit = False
        self._outlet = outlet.Outlet(self, self._pipeline, str(self._folder), max_nonfinite)

    def write(
        self,
        step: Any,
        values: Mapping[str, Any],
        *,
        every: int = 1,
        when: Any = None,
        on_nonfinite: bool = False,
    ) -> None:
        """Records `values` at `step`, eagerly or under any JAX transformation.

        A write that is not due moves no array off the device, and an eager write does not wait
        for the device. Changing or donating an array afterwards does not change what is stored.

        Args:
            step: An integer, traced or not.
            values: A mapping of pytrees. The path to a leaf, joined by "/", is its tag.
            every: Only steps that are multiples of this are due.
            when: A bool, traced or not, without which nothing is due.
            on_nonfinite: Whether another step is due too if any value holds a NaN or Inf, for up
                to `max_nonfinite` steps at this call site.
        """
        if self._leaves:
            if not _jax.tracing():
                options = {"every": every, "when": when, "on_nonfinite": on_nonfinite}
                return self._real().write(step, values, **options)
        elif self._outlet.closed or self._pipeline.worker.failure:
            self._raise_if_unusable(values)
        plain = type(step) is type(every) is int and every == 1 and when is None
        if (
            plain
            and type(values) is dict
            and _are_plain_numbers(step, values)
            and not _jax.tracing()
        ):
            pipeline = self._pipeline
            now, order = time.time(), (_jax.next_dispatch(),)
            for tag, value in values.items():
                if type(value) is np.float32:
                    pipeline.submit_scalar(
                        (step, now, order, tag, "float32", value.tobytes(), float(value))
                    )
                else:
                    pipeline.submit_scalar(
                        (step, now, order, tag, "float64", _pack_float(value), value)
                    )
            return
        found = leaves.flatten(values)
        due = schedule.checked(step, every, when, on_nonfinite, values)
        if not found or due.is_never_due():
            return
        if _jax.tracing():
            from summarystore._writer import traced

            traced.write(self._target(), due, found)
        else:
            device.write(self._outlet, due, found)

    def tap(
        self,
        step: Any,
        tag: str,
        x: _Tree,
        *,
        every: int = 1,
        when: Any = None,
        on_nonfinite: bool = False,
        grad: bool = False,
    ) -> _Tree:
        """Records `x` as `write` would, and returns it, without any `Sharded` around it.

        With `grad`, the gradient that flows back through the result is recorded as `<tag>/grad`.
        So use the result in place of `x`.
        """
        self.write(step, {tag: x}, every=every, when=when, on_nonfinite=on_nonfinite)
        if grad and _jax.tracing():
            due = schedule.checked(step, every, when, on_nonfinite, [tag])
            if not due.is_never_due():
                from summarystore._writer import traced

                x = traced.tap_gradient(self._target(), due, tag, x)
        return _jax.without_marks(x)

    def flush(self) -> None:
        """Returns once everything written so far is fsynced or committed to the bucket."""
        self._real()._finish(close=False)

    def close(self) -> None:
        """Flushes, and ends the last file with its index. Closing again does nothing more."""
        self._real()._finish(close=True)

    @property
    def dropped(self) -> int:
        """How many summaries `on_full="drop"` has cost in this process."""
        return self._real()._pipeline.dropped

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
        if self._leaves:
            return f"<summarystore.Writer {self._leaves[0]!r}>"
        state = " (closed)" if self._outlet.closed else ""
        return f"<summarystore.Writer {str(self._folder)!r}{state}>"

    def _finish(self, *, close: bool) -> None:
        try:
            if self._outlet.is_exposed:
                _jax.barrier()
                self._pipeline.waiting_room.drain()
        finally:
            if close:
                self._outlet.close()
                self._pipeline.close()
            else:
                self._pipeline.flush()

    def _target(self) -> Any:
        return self._leaves[0] if self._leaves else self._outlet

    def _real(self) -> "Writer":
        """This writer, or the one that it stands in for after a jitted function returned it."""
        if not self._leaves:
            return self
        (handle,) = self._leaves
        if _jax.is_tracer(handle):
            raise SummaryStoreError(
                "A writer that is an argument of a traced function can only write and tap there. "
                "Flush or close it outside the function."
            )
        local = handle.addressable_data(0) if _jax.is_array(handle) else handle
        found = outlet.find(np.ravel(local)[0].item())
        if found is None:
            raise SummaryStoreError("This writer is closed. Open a new Writer.")
        return found.owner

    def _flatten(self) -> tuple[list[Any], None]:
        if self._leaves:
            return list(self._leaves), None
        self._outlet.expose()
        return [np.int32(self._outlet.handle)], None

    @classmethod
    def _unflatten(cls, _: None, children: Sequence[Any]) -> Any:
        (handle,) = children
        if type(handle) is np.int32 and (found := outlet.find(int(handle))):
            return found.owner
        stand_in = object.__new__(cls)
        stand_in._leaves = (handle,)
        return stand_in

    def _raise_if_unusable(self, values: Any) -> None:
        if self._outlet.closed:
            tags = leaves.describe(values if isinstance(values, Mapping) else ())
            raise SummaryStoreError(
                f"Cannot write {tags}: the writer for {self._folder} is closed. Write before "
                "close() or inside the `with` block, or open a new Writer."
            )
        self._pipeline.raise_if_failed()


_jax.register(Writer, Writer._flatten, Writer._unflatten)

_FLOATS = (float, np.float32, np.float64)


def _are_plain_numbers(step: int, values: Mapping[str, Any]) -> bool:
    """Whether a call can skip the general checks, which cost several times what a scalar does."""
    for tag, value in values.items():
        if not (type(value) in _FLOATS and type(tag) is str and tag and tag.isascii()):
            return False
    return 0 <= step < 1 << 63
