"""The public `Writer`."""

import os
import struct
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np

from summarystore import _jax
from summarystore._errors import SummaryStoreError
from summarystore._storage import Location
from summarystore._writer import leaves
from summarystore._writer.pipeline import Pipeline

_pack_float = struct.Struct("<d").pack


class Writer:
    """Writes summaries to event files in `logdir`, a folder or any fsspec URL.

    Args:
        logdir: The run's folder. Any number of writers may share it.
        max_queue_bytes: How much data may wait for the background thread.
        on_full: Whether a write to a full queue waits ("block") or is counted and lost ("drop").
        flush_secs: Data this old is made durable without a call of `flush`.
        max_nonfinite: How many extra steps `on_nonfinite` keeps for each call site.
        handle_signals: Whether SIGTERM drains the queue before it takes effect.
        storage_options: Passed to fsspec.
    """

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
        self._max_nonfinite = max_nonfinite
        self._pipeline = Pipeline(self._folder, max_queue_bytes, on_full, flush_secs)
        self._closed = False

    def write(
        self,
        step: Any,
        values: Mapping[str, Any],
        *,
        every: int = 1,
        when: Any = None,
        on_nonfinite: bool = False,
    ) -> None:
        """Records `values` at `step`, eagerly or under any JAX transformation."""
        pipeline = self._pipeline
        if self._closed or pipeline.worker.failure:
            self._raise_if_unusable(values)
        plain = type(step) is int and type(values) is dict and every == 1 and when is None
        if plain and _are_plain_numbers(step, values) and not _jax.tracing():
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
        step = leaves.checked_step(step, values)
        if (when is None or when) and step % every == 0:
            pipeline.submit(step, (_jax.next_dispatch(),), found, copy=True)

    def flush(self) -> None:
        """Returns once everything written so far is fsynced or committed to the bucket."""
        self._pipeline.flush()

    def close(self) -> None:
        """Flushes, and ends the last file with its index. Closing again does nothing more."""
        self._closed = True
        self._pipeline.close()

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
        return f"<summarystore.Writer {str(self._folder)!r}{' (closed)' if self._closed else ''}>"

    def _raise_if_unusable(self, values: Any) -> None:
        if self._closed:
            tags = leaves.describe(values if isinstance(values, Mapping) else ())
            raise SummaryStoreError(
                f"Cannot write {tags}: the writer for {self._folder} is closed. Write before "
                "close() or inside the `with` block, or open a new Writer."
            )
        self._pipeline.raise_if_failed()


_FLOATS = (float, np.float32, np.float64)


def _are_plain_numbers(step: int, values: Mapping[str, Any]) -> bool:
    """Whether a call can skip the general checks, which cost several times what a scalar does."""
    for tag, value in values.items():
        if not (type(value) in _FLOATS and type(tag) is str and tag and tag.isascii()):
            return False
    return 0 <= step < 1 << 63
