"""The writers behind one `SummaryWriter`: its run's, and those of the runs below it."""

import contextlib
from collections.abc import Mapping
from typing import Any

from summarystore._storage import Location
from summarystore._write import Writer


class Runs:
    """Opens a `Writer` for each folder on first use, and again after `close`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._writers: dict[Location, Writer] = {}

    def __getitem__(self, folder: Location) -> Writer:
        if (writer := self._writers.get(folder)) is None:
            opened = self.open(folder)
            if (writer := self._writers.setdefault(folder, opened)) is not opened:
                opened.close()  # Another thread was quicker.
        return writer

    def open(self, folder: Location) -> Writer:
        """A writer that is the caller's to close."""
        return Writer(folder, **self._options)  # type: ignore[arg-type]

    def flush(self) -> None:
        self._each("flush", self._writers)

    def close(self) -> None:
        writers, self._writers = self._writers, {}
        self._each("close", writers)

    @staticmethod
    def _each(method: str, writers: Mapping[Location, Writer]) -> None:
        with contextlib.ExitStack() as stack:  # One that fails does not cost the others' data.
            for writer in list(writers.values()):
                stack.callback(getattr(writer, method))
