"""Numbers that stand for writers where only an array can go, as in a jitted function's arguments.

A handle comes from the writer's folder. So all hosts agree on it, and one that is restored from a
checkpoint names the writer that is now open on that folder, and never one of another run.
"""

import zlib
from collections.abc import Sequence

from summarystore._errors import warn
from summarystore._write.destination import Destination
from summarystore._write.values import describe

_open: dict[int, Destination] = {}
_latest: list[Destination] = []
_warned: dict[int | str, object] = {}


def register(destination: Destination) -> None:
    if destination.handle >= 0:
        return
    folder = str(destination.folder).encode(errors="surrogatepass")
    handle = zlib.crc32(folder) >> 1
    while _open.setdefault(handle, destination) is not destination:
        handle = (handle + 1) % (1 << 31)
    destination.handle = handle
    _warned.pop(handle, None)


def release(destination: Destination) -> None:
    if _open.get(destination.handle) is destination:
        del _open[destination.handle]


def find(handle: int) -> Destination | None:
    return _open.get(handle)


def resolve(writer: Destination | int, tags: Sequence[str]) -> Destination | None:
    """The open destination of a compiled write. Warns, once for each writer, if there is none."""
    found = _open.get(writer) if isinstance(writer, int) else writer
    if found is not None and not found.is_closed:
        if isinstance(writer, int):
            _latest[:] = [found]
        return found
    key = writer if isinstance(writer, int) else writer.job
    if _warned.setdefault(key, mine := object()) is mine:
        warn(
            f"DATA IS BEING LOST: a compiled function wrote {describe(tags)} to a closed writer"
            f"{f' for {found.folder}' if found else ''}. A jitted function keeps the writer that "
            "it was traced with, and a restored state names that of the folder it was saved with. "
            "Pass the open writer as an argument, or put it in the state. This is the only warning."
        )
    return None


def likeliest() -> Destination | None:
    """For a write whose handle is still on the device: the queue that it waits in meanwhile."""
    return next((d for d in (*_latest, *_open.copy().values()) if not d.is_closed), None)


def smallest_queue_bytes() -> int:
    return min((d.options.max_queue_bytes for d in _open.copy().values()), default=1 << 62)
