"""Opens the log that a command was given."""

import os
from collections.abc import Mapping
from typing import Any

from summarystore._errors import SummaryStoreError
from summarystore._read.log_reader import LogReader
from summarystore._storage import Location

_MAX_SHOWN = 10


def open_log(
    source: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None, live: bool
) -> LogReader:
    """Unlike `Reader`, which may be waiting for a log to appear, refuses one that is not there."""
    reader = LogReader(source, storage_options=storage_options, live=live)
    if not reader.runs():
        location = Location(source, storage_options)
        problem = "holds no event files" if location.stat() else "does not exist"
        unreadable = "".join(f" {loss.reason}" for loss in reader.losses[:1])
        beside = "".join(f"\n  {sidecar}" for sidecar in reader.sidecars[:_MAX_SHOWN])
        raise SummaryStoreError(
            f"{location} {problem}. Pass an event file, or a folder or URL with some below it."
            f"{unreadable}{beside}"
        )
    return reader
