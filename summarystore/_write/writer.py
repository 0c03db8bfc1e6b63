"""The public `Writer`, where every write begins.

`Writer.write` has `check` make a `WriteSpec` of the call. Read `model` first: it has that type,
which says what is due, and the `Write` that the call becomes. The call then goes one of three ways:

- With everything on the host, `host` copies it into the queue. Plain floats skip `check` for that.
- With JAX arrays outside any trace, `_jax.eager` queues it without waiting for the device.
- Under a trace, `_jax.primitive` stages it into the program, and this module's part is over. When
  the program runs, the write leaves it by `_jax.jit`, or under `jax.jit` by `_jax.callback`.

Each way puts a `Write` in the writer's `queue.WriteQueue`, or a fetch that will make `Write`s once
the device is done, and there the caller's part ends. The queue's thread has `encode` turn a `Write`
into records, `log` frames those, and a sink from `_storage.sinks` uploads the bytes, or has
`_storage.disk` append them to a file.

Most modules of `_jax` import jax, so they are imported only once a JAX value has turned up.
"""

import os
import time
import weakref
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np

from summarystore import _arrays
from summarystore._errors import SummaryStoreError
from summarystore._format import records
from summarystore._format.records import Note
from summarystore._jax import hosts
from summarystore._storage import Location
from summarystore._write import check, host, queue
from summarystore._write.failures import describe
from summarystore._write.queue import QueueOptions, WriteQueue

_Tree = TypeVar("_Tree")


class Writer:
    """Write summaries to event files, eagerly or from inside jitted functions.

    A background thread encodes and stores the data, so a write costs the caller little. What
    `flush` or `close` has acknowledged survives the process. Any number of threads, writers and
    processes may share a folder.

    A writer outlives an outage of its bucket, and a full disk. It keeps what it has accepted and
    tries again until that is stored. Meanwhile `write` goes on while the queue has room. A call
    that has to wait raises once storage has been failing for 300 s, or for 15 s if storage refuses
    the data outright. The environment variable `SUMMARYSTORE_RETRY_SECS` replaces that deadline.
    A process exits with 120 if it ends while the writer still holds data, or with a lost write that
    no call has raised an error for.

    A jitted function can close over a writer, or take it as an argument. As an argument, another
    writer can be passed without compiling again. A copy of a writer is the writer itself, and so is
    a pickle in this process. In another process, a pickle opens the folder anew at its first write,
    with the credentials that it finds there: a pickle holds none.

    Args:
        logdir: The run's folder, as a path or any fsspec URL. It is created if it is missing.
        max_queue_bytes: How much data may wait for the background thread. A larger array goes
            through alone.
        on_full: What a write does when the queue is full. With "block" it waits. With "drop" it is
            left out, counted in `dropped` and noted in the log.
        flush_secs: Data this old is made durable without a call of `flush`.
        max_nonfinite: How many steps `keep` or `on_nonfinite` keeps of each stretch of bad steps,
            for each call site, meaning a line of code and its tags. Where bad steps are frequent,
            about one step in 100 is kept, and any stretch that outlasts the earlier ones.
        handle_signals: Whether SIGTERM, by which a scheduler preempts a job, is held back for up
            to 10 s while the writes so far are stored.
        compress: Whether tensors are compressed, without loss. By default they are if `logdir` is
            a URL or a mounted bucket, since the link is then slower than compression. Weights and
            activations in bfloat16 shrink by about a third.
        storage_options: What fsspec needs to reach a URL, such as an endpoint or a key.

    Raises:
        ValueError: An option is out of range.
        SummaryStoreError: The folder cannot be written to.

    Example:
        ```python
        with ss.Writer("runs/a") as writer:
            for step in range(100):
                writer.write(step, {"loss": 1 / (step + 1)})
        ```
    """

    # When a writer is an argument of a jitted function, JAX rebuilds it around a tracer. That
    # stand-in has no queue, only the handle by which the host will find one.
    _queue: WriteQueue | None = None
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
        compress: bool | None = None,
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
        if not (compress is None or isinstance(compress, bool)):
            raise ValueError(f"compress is {compress!r}. Pass True, False or None.")
        options = QueueOptions(
            max_bytes=max_queue_bytes,
            blocks=on_full == "block",
            flush_secs=flush_secs,
            max_nonfinite=max_nonfinite,
            handle_signals=handle_signals,
            compress=compress,
        )
        folder = Location(logdir, storage_options)
        opened = WriteQueue(folder, options, job=hosts.job_of_next_writer(str(folder)))
        opened.open()
        self._own(opened)

    def write(
        self,
        step: Any,
        values: Mapping[str, Any],
        *,
        at: Any = None,
        every: int | None = 1,
        stats_every: int | None = None,
        stats_axis: int | None = None,
        when: Any = None,
        keep: Any = False,
        on_nonfinite: bool | str = False,
        wall_time: float | None = None,
    ) -> None:
        """Record `values` at `step`, eagerly or under any JAX transformation.

        A write that is not due moves no array off the device, and an eager write does not wait
        for the device. Changing or donating an array afterwards does not change what is stored.
        Under jit, a numpy array is a constant: every run stores what it held at trace time.
        A wrong call raises at once, which under jit is at trace time, and none of it is stored.
        The data's values never make a write raise.

        Args:
            step: An integer, traced or not. It may repeat or go back: every write is kept.
            values: A mapping of pytrees. The path to a leaf, joined by "/", is its tag. A leaf is a
                number, an array, a str, or a wrapper such as `Image`. None stores nothing.
            at: A position within the step, such as a layer: an integer or a tuple, traced or not.
            every: The arrays are stored at steps that are multiples of this, and at none if None.
            stats_every: Each array's statistics are stored at steps that are multiples of this.
            stats_axis: Gives a row of statistics for each index of this axis, such as each layer of
                stacked parameters or each example of a batch, and adds the index to the row's `at`.
                The devices of a `shard_map` and the axes of `vmap` come first, as they are stored.
                A negative axis counts from the end. An array without the axis gets one row.
            when: A bool, traced or not, without which nothing is due.
            keep: A bool, traced or not. Where it is true the arrays are stored, whatever `every`
                says, within the writer's `max_nonfinite`. If it is traced, every step of
                `summarystore.jit` holds a copy of the arrays on the device until the flag is read.
            on_nonfinite: Whether a step is kept, as by `keep`, if one of the arrays holds a NaN or
                Inf. "nan" ignores infinities.
            wall_time: The time to record, in seconds since 1970, if it is not the present.

        Raises:
            TypeError: The step, a tag, a leaf or an option has the wrong type.
            ValueError: A shape, a tag or an option is wrong.
            SummaryStoreError: The writer is closed, an earlier write failed in the background, or
                the queue is full and storage has been failing for longer than the deadline.

        Example:
            ```python
            writer.write(step, {"loss": loss})
            writer.write(step, {"grad": grads}, every=100, stats_every=1, on_nonfinite=True)
            writer.write(step, {"inputs": (params, batch)}, every=None, keep=~jnp.isfinite(loss))
            ```
        """
        is_traced = _arrays.tracing()
        # A writer that is an argument of the function being traced has no queue, only a handle.
        target = self._queue if is_traced else self._resolved()
        if target is not None:
            _raise_if_unusable(target, values)
            # Plain floats that are written eagerly and with no option, as a loss is, skip the rest.
            if (
                not is_traced
                and (at is None and when is None and stats_every is None and stats_axis is None)
                and (type(every) is int and every == 1 and keep is False and on_nonfinite is False)
                and host.write_floats(target, step, values, wall_time)
            ):
                return
        # The step and the options are the call's controls. `device_controls` has those that are
        # JAX arrays, and the spec has the rest.
        spec, device_controls = check.check_call(
            target or self._handle,
            step,
            check.flatten(values),
            at=at,
            every=every,
            stats_every=stats_every,
            stats_axis=stats_axis,
            when=when,
            keep=keep,
            on_nonfinite=on_nonfinite,
            wall_time=wall_time,
        )
        if spec.is_never_due:
            return
        if is_traced:
            from summarystore._jax import primitive

            return primitive.stage(spec, device_controls)
        assert target is not None
        if device_controls or not spec.is_on_host:
            from summarystore._jax import eager

            eager.write(target, spec, device_controls)
        else:
            host.write(target, spec)

    def tap(
        self,
        step: Any,
        tag: str,
        x: _Tree,
        *,
        at: Any = None,
        every: int | None = 1,
        stats_every: int | None = None,
        stats_axis: int | None = None,
        when: Any = None,
        keep: Any = False,
        on_nonfinite: bool | str = False,
        wall_time: float | None = None,
        grad: bool = False,
    ) -> _Tree:
        """Record `x` under `tag` as `write` would, and return it, so that it fits in an expression.

        Args:
            step: An integer, traced or not.
            tag: The name to store `x` under.
            x: An array, a wrapper such as `Image`, or a pytree of them.
            at: A position within the step, such as a layer: an integer or a tuple, traced or not.
            every: The arrays are stored at steps that are multiples of this, and at none if None.
            stats_every: Each array's statistics are stored at steps that are multiples of this.
            stats_axis: Gives a row of statistics for each index of this axis, such as each layer of
                stacked parameters or each example of a batch, and adds the index to the row's `at`.
                The devices of a `shard_map` and the axes of `vmap` come first, as they are stored.
                A negative axis counts from the end. An array without the axis gets one row.
            when: A bool, traced or not, without which nothing is due.
            keep: A bool, traced or not. Where it is true `x` and its gradient are stored, whatever
                `every` says, within the writer's `max_nonfinite`.
            on_nonfinite: Whether `x` is stored at any other step too if it holds a NaN or Inf,
                within the writer's `max_nonfinite`. "nan" ignores infinities. The gradient gets a
                check of its own.
            wall_time: The time to record, in seconds since 1970, if it is not the present.
            grad: Whether the gradient that flows back through the result is recorded too, as
                `<tag>/grad`. There is one only if the result is used in place of `x`.

        Returns:
            `x`, without any `Sharded` around it.

        Raises:
            TypeError: The step, the tag, a leaf or an option has the wrong type.
            ValueError: A shape, the tag or an option is wrong.
            SummaryStoreError: The writer is closed or has failed, as for `write`.

        Example:
            ```python
            hidden = writer.tap(step, "hidden", jnp.tanh(x @ w), every=10, grad=True)
            ```
        """
        options = {"at": at, "every": every, "stats_every": stats_every, "when": when, "keep": keep}
        options |= {"on_nonfinite": on_nonfinite, "wall_time": wall_time, "stats_axis": stats_axis}
        self.write(step, {tag: x}, **options)
        if grad and _arrays.tracing():
            from summarystore._jax import primitive

            x, gradients = primitive.gradients_of(tag, x)
            writer = self._queue or self._handle
            spec, controls = check.check_call(writer, step, gradients, **options)
            if not spec.is_never_due:
                x = primitive.watch_gradients(spec, controls, x)
        return _arrays.without_marks(x)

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
        """Return a stand-in for `model` that taps each submodule's output as `<prefix>/<path>`.

        Args:
            step: An integer, traced or not.
            model: A flax linen, nnx, Equinox or torch module, or a function that calls
                `summarystore.tap`. It needs no editing, and is not changed.
            prefix: What the tags start with.
            include: One or more globs for the paths within the model that are recorded.
            exclude: One or more globs for the paths that are left out.
            grad: Whether each output's gradient is recorded too, as `<prefix>/<path>/grad`.
            **options: Those of `write`, such as `every`, `stats_every` and `stats_axis`.

        Returns:
            An object to call, or to `apply`, as you would the model. Give the model itself to
            `grad` and to an optimizer, and capture it inside the loss function.

        Raises:
            TypeError: The prefix, the step or an option has the wrong type, or is unknown.
            ValueError: An option is out of range.

        Example:
            ```python
            logits = writer.capture(step, model, every=None, stats_every=1)(x)
            ```
        """
        from summarystore._capture import stand_in

        _check_capture(step, prefix, options)

        def tap(path: str, x: Any) -> Any:
            return self.tap(step, f"{prefix}/{path}" if prefix else path, x, grad=grad, **options)

        return stand_in(model, tap, include=include, exclude=exclude, grad=grad)

    def mark_restart(self, step: int) -> None:
        """Say that this job abandons what earlier ones wrote from `step` on, under every tag.

        Nothing is deleted. Readers leave the abandoned steps out when asked for `current=True`.

        Args:
            step: The step that training resumes from.

        Raises:
            TypeError: The step is not an integer.
            SummaryStoreError: The writer is closed or has failed, as for `write`.
        """
        fields = {"event": records.RESTART, "step": int(check.check_controls((), step)["step"])}
        target = self._resolved()
        _raise_if_unusable(target, {"the restart": step})
        target.put(lambda: Note(wall_time=time.time(), fields=fields), 0)

    def flush(self) -> None:
        """Return once everything written so far is fsynced, or committed to the bucket.

        That includes the writes of compiled steps which have been dispatched and are still running.

        Raises:
            SummaryStoreError: Storage has been failing for longer than the deadline, or a write
                could not be stored. The message says what is safe. After an outage the writer
                still holds the rest and goes on trying, so a later `flush` can succeed.
        """
        self._resolved().finish(close=False)

    def close(self) -> None:
        """Flush, and end the last file with its index. A `with` block calls this at its end.

        Closing again is harmless.

        Raises:
            SummaryStoreError: Something is not stored, as for `flush`. The writer takes no more
                writes all the same. After an outage it goes on trying to store those that it has,
                and another `close` waits for that.
        """
        self._resolved().finish(close=True)

    @property
    def dropped(self) -> int:
        """How many summaries `on_full="drop"` has left out in this process."""
        return self._resolved().failures.dropped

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
        if self._queue is None:
            return f"<summarystore.Writer {self._handle!r}>"
        state = " (closed)" if self._queue.is_closed else ""
        return f"<summarystore.Writer {str(self._queue.folder)!r}{state}>"

    # The rest makes a writer a pickle and a pytree, and finds its queue again afterwards.

    def __reduce__(self) -> tuple[Any, ...]:
        found = self._queue or queue.by_handle(self._handle_number())
        if found is None:
            return Writer._unflatten, (None, [np.int32(self._handle_number())])
        return _unpickled, (found.job, found.folder, found.options)

    def _own(self, owned: WriteQueue) -> Self:
        _arrays.register_now()
        self._queue, owned.owner = owned, weakref.ref(self)
        owned.take_handle()
        weakref.finalize(self, owned.request, "close").atexit = False
        return self

    def _resolved(self) -> WriteQueue:
        """Return the queue, also of a stand-in that a jitted function has returned."""
        found = self._queue or queue.by_handle(self._handle_number())
        if found is None:
            raise SummaryStoreError(
                "This writer is closed, or was restored with a state that was saved while writing "
                "to another folder. Open a new Writer, and put it in the state."
            )
        return found

    def _handle_number(self) -> int:
        handle = self._handle
        if _arrays.is_tracer(handle):
            raise SummaryStoreError(
                "A writer that is an argument of a traced function can only write and tap there. "
                "Flush or close it outside the function."
            )
        if _arrays.is_array(handle):
            from summarystore._jax import sharding

            handle = sharding.whole(handle)
        return int(np.ravel(handle)[0])

    def _flatten(self) -> tuple[list[Any], WriteQueue | None]:
        if self._queue is None:
            return [self._handle], None
        if _arrays.guards_transfers():
            # The guard would refuse the handle. A static writer is not sent, but is compiled for.
            return [], self._queue
        return [np.int32(self._queue.handle)], None

    @staticmethod
    def _unflatten(static: WriteQueue | None, children: Sequence[Any]) -> "Writer":
        handle = children[0] if children else None
        found = queue.by_handle(int(handle)) if type(handle) is np.int32 else static
        writer = found.owner() if found else None
        if writer is None:
            writer = object.__new__(Writer)
            writer._queue, writer._handle = static, handle
        return writer


_arrays.register(Writer, Writer._flatten, Writer._unflatten)


def _raise_if_unusable(target: WriteQueue, values: object) -> None:
    if target.is_closed:
        raise SummaryStoreError(
            f"Cannot write {describe(values if isinstance(values, Mapping) else ())}: the writer "
            f"for {target.folder} is closed. Write before close() or inside the `with` block, "
            "or open a new Writer."
        )
    target.failures.raise_if_failed()


def _check_capture(step: Any, prefix: object, options: Mapping[str, Any]) -> None:
    """Raise for a wrong call at once, and not only when the model runs."""
    if not isinstance(prefix, str):
        raise TypeError(f"The prefix is {prefix!r}. Pass a str, such as 'act'.")
    if unknown := options.keys() - check.OPTIONS:
        raise TypeError(f"capture() has no option {min(unknown)!r}. Pass those of tap().")
    check.check_controls([prefix], step, **options)


def _unpickled(job: str, folder: Location, options: QueueOptions) -> Writer:
    """Return the pickled writer if it is from this process, and else one with a job of its own."""
    known = queue.by_job.get(job)
    writer = known.owner() if known else None
    return writer or object.__new__(Writer)._own(
        known or WriteQueue(folder, options, job=os.urandom(8).hex())
    )
