"""What the methods of `SummaryWriter` share: its folder, its writers and its defaults."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

from summarystore import _jax
from summarystore._adapters.runs import Runs
from summarystore._errors import warn
from summarystore._storage import Location
from summarystore._write import Writer


class BaseWriter:
    """`SummaryWriter` documents the arguments."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 30.0,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        *,
        logdir: str | os.PathLike[str] | None = None,
        auto_flush: bool = True,
        comet_config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        folder = logdir or log_dir
        if not folder:
            name = f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
            folder = os.path.join("runs", name)
        self.log_dir = self.logdir = folder
        self.purge_step, self.max_queue, self.flush_secs = purge_step, max_queue, flush_secs
        self.filename_suffix = filename_suffix
        self._folder = Location(folder, options.get("storage_options"))
        self._runs = Runs({**options, "flush_secs": flush_secs}) if write_to_disk else None
        self._nests_scalars = logdir is not None
        self._unexported: dict[str, tuple[str, int]] = {}
        self._defaults: tuple[Any, float | None] = 0, None
        self._warned: set[str] = set()
        if (writer := self.writer) is not None and purge_step is not None:
            writer.mark_restart(int(purge_step))
        if filename_suffix:
            self._leave_out("filename_suffix", "Event files have unique names without it.")
        if comet_config and not comet_config.get("disabled"):
            self._leave_out("comet_config", "Nothing is sent to Comet.")

    @property
    def writer(self) -> Writer | None:
        """The run's `Writer`, or None if nothing is stored."""
        return None if self._runs is None else self._runs[self._folder]

    def get_logdir(self) -> str | os.PathLike[str]:
        return self.log_dir

    @contextlib.contextmanager
    def use_metadata(
        self, *, global_step: int | None = None, walltime: float | None = None
    ) -> Iterator[Self]:
        """Within the block, these are the defaults of the `add_` methods."""
        outer, self._defaults = self._defaults, (global_step or 0, walltime)
        try:
            yield self
        finally:
            self._defaults = outer

    def flush(self) -> None:
        if self._runs is not None:
            self._runs.flush()

    def close(self) -> None:
        """As in torch, a later write opens a new file."""
        if self._runs is not None:
            self._runs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self, step: Any) -> Any:
        step = self._defaults[0] if step is None else step
        return step if type(step) is int or _jax.is_array(step) else int(step)

    def _write(
        self, tag: str, value: Any, step: Any, walltime: float | None = None, run: str = ""
    ) -> None:
        if self._runs is not None:
            wall_time = self._defaults[1] if walltime is None else walltime
            self._runs[self._folder / run].write(
                self._step(step), {tag: value}, wall_time=wall_time
            )

    def _leave_out(self, what: str, remedy: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            warn(f"SummaryWriter leaves out {what}. {remedy}")
