"""The open writers behind one `SummaryWriter`.

The writers that it replaces spread a program's values over several runs: the main one, one for each
key of `add_scalars`, and one for each call of `add_hparams`. `RunFolder` decides which run a value
goes to, and opens and closes their writers. `summary_writer` only translates arguments.
"""

import contextlib
import dataclasses
import functools
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from summarystore import _arrays
from summarystore._errors import warn
from summarystore._kinds import ArrayLike, HParams
from summarystore._storage import Location
from summarystore._write import Writer

MAIN = ""
"""The main run. Any other is named by its path below that run's folder."""

# A leading slash or a ".." in a tag would lead out of the run's folder.
_LEADS_OUTWARDS = re.compile(r"^/+|(?<![^/])\.\.(?![^/])")
# The scalars of one step that come within this time get the same wall time, and so share a record.
_SAME_MOMENT_SECS = 0.05


@dataclasses.dataclass(kw_only=True)
class _KeyCurve:
    """Where `add_scalars` stores one key's points, and how many came since the last export."""

    run: str
    tag: str
    unexported: int = 0


class RunFolder:
    """Writes to a run and to the runs below it, each of which is opened on first use.

    Args:
        folder: The main run's folder.
        options: The arguments of every `Writer`.
        stores: With False, no writer is opened and every write is ignored.
        nests_keys: Whether a key's run is `<main_tag>/<key>` as in tensorboardX, and not
            `<main_tag>_<key>` as in torch.

    Attributes:
        writers: The open writers, by run.
    """

    def __init__(
        self, folder: Location, options: Mapping[str, Any], *, stores: bool, nests_keys: bool
    ) -> None:
        self.folder, self.stores = folder, stores
        self.writers: dict[str, Writer] = {}
        self._options, self._nests_keys = options, nests_keys
        self._key_curves: dict[tuple[str, str], _KeyCurve] = {}  # By main tag and key.
        self._moment: tuple[int | None, float] = None, 0.0  # The latest scalars' step and time.

    def writer(self, run: str = MAIN) -> Writer:
        """Return the writer of a run, which is opened on first use and again after `close`."""
        writer = self.writers.get(run)
        if writer is None:
            opened = self._open(run)
            writer = self.writers.setdefault(run, opened)
            if writer is not opened:  # Another thread was quicker.
                opened.close()
        return writer

    def _open(self, run: str) -> Writer:
        return Writer(self.folder / run, **self._options)  # type: ignore[arg-type]

    def flush(self) -> None:
        _call_each([writer.flush for writer in list(self.writers.values())])

    def close(self) -> None:
        writers, self.writers = self.writers, {}
        _call_each([writer.close for writer in list(writers.values())])

    def write(
        self, tag: str, value: object, step: ArrayLike, wall_time: float | None, run: str = MAIN
    ) -> None:
        if self.stores:
            self.writer(run).write(step, {tag: value}, wall_time=wall_time)

    def write_number(
        self, tag: str, number: ArrayLike, step: ArrayLike, wall_time: float | None, run: str = MAIN
    ) -> None:
        """Write a scalar at the time of its step's others, so that the log can join their calls."""
        # Under a trace, the present time would become a constant of the compiled program.
        if type(step) is int and wall_time is None and not _arrays.tracing():
            now = time.time()
            latest_step, wall_time = self._moment
            if step != latest_step or not 0 <= now - wall_time < _SAME_MOMENT_SECS:
                wall_time = now
                self._moment = step, now
        self.write(tag, number, step, wall_time, run)

    def write_trial(
        self, run: str, settings: HParams, metrics: Mapping[str, ArrayLike], step: ArrayLike
    ) -> None:
        """Write settings and their results to a run, whose path may also lead to the main run."""
        if not self.stores:
            return
        # Programs pass "." or an absolute path to keep the settings with the curves. A second file
        # in the main run would make stock TensorBoard stop following the first.
        is_main = os.path.normpath(str(self.folder / run)) == os.path.normpath(str(self.folder))
        with contextlib.nullcontext(self.writer()) if is_main else self._open(run) as writer:
            writer.write(step, {"hparams": settings})
            writer.write(step, metrics)

    # The curves of `add_scalars`

    def write_keys(
        self,
        main_tag: str,
        numbers: Mapping[str, ArrayLike],
        step: ArrayLike,
        wall_time: float | None,
    ) -> None:
        """Write each key's number to that key's curve."""
        if not self.stores:
            return
        if new := [key for key in numbers if (main_tag, key) not in self._key_curves]:
            self._place_curves(main_tag, new)
        for key, number in numbers.items():
            curve = self._key_curves[main_tag, key]
            self.write_number(curve.tag, number, step, wall_time, curve.run)
            curve.unexported += 1

    def _place_curves(self, main_tag: str, keys: list[str]) -> None:
        """Give each new key a run, or a tag in the main run if there are too few files for all."""
        # Windows has no such call, and its C runtime has a fixed limit.
        max_files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 8192
        if len(self.writers) + len(keys) <= max_files // 2:
            for key in keys:
                run = self._run_of_key(main_tag, key)
                self._key_curves[main_tag, key] = _KeyCurve(run=run, tag=main_tag)
            return
        is_warned = any(curve.run == MAIN for curve in self._key_curves.values())
        for key in keys:
            self._key_curves[main_tag, key] = _KeyCurve(run=MAIN, tag=f"{main_tag}/{key}")
        if not is_warned:
            warn(
                f"add_scalars({main_tag!r}) has too many keys to give each a run, since each run "
                f"keeps a file open and this process may open {max_files:,}. Keys that do not fit "
                "are stored in the main run, as '<main_tag>/<key>'. For one chart of them all, "
                "raise `ulimit -n`."
            )

    def _run_of_key(self, main_tag: str, key: str) -> str:
        run = f"{main_tag}/{key}" if self._nests_keys else f"{main_tag.replace('/', '_')}_{key}"
        return _LEADS_OUTWARDS.sub("_", run)

    def unexported_points(self) -> dict[str, list[tuple[float, int, float]]]:
        """Return each key's time, step and value since `mark_exported`, by the key's usual run."""
        from summarystore._read.reader import Reader

        # The points are read back from the log, so that a long job does not keep them in memory.
        self.flush()
        found: dict[str, list[tuple[float, int, float]]] = {}
        reader_of = functools.lru_cache(maxsize=1)(lambda run: Reader(self.folder / run))
        for (main_tag, key), curve in self._key_curves.items():
            if curve.unexported:
                stored = reader_of(curve.run).summaries(tag=curve.tag, run=".")
                points = sorted(stored, key=lambda point: point.wall_time)[-curve.unexported :]
                found.setdefault(self._run_of_key(main_tag, key), []).extend(
                    (point.wall_time, point.step, float(point.read())) for point in points
                )
        return found

    def mark_exported(self) -> None:
        for curve in self._key_curves.values():
            curve.unexported = 0


def _call_each(functions: Iterable[Callable[[], None]]) -> None:
    """Call them all even if one raises, so that one run's failure does not cost another's data."""
    with contextlib.ExitStack() as stack:
        for function in functions:
            stack.callback(function)
