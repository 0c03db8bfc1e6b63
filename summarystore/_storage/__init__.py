"""Durable appends and ranged reads, on a disk or in a bucket.

The rest of the package sees a `Location`, which is a file or folder anywhere, and a `Sink`, which
takes a writer's files. A local path goes straight to `disk`. A URL goes to `remote`, which retries
under our own deadline and keeps credentials out of errors, and from there to a `store.Store`,
which makes one attempt at one request. `outage` is how a sink waits for storage to come back.

`Store` is the seam. Any fsspec filesystem works through it as it is. To support one better,
subclass it, as `s3` and `gcs` do, and name the subclass in `store.connect`.
"""

from summarystore._format.framing import Buffer
from summarystore._storage.credentials import WithCredentials
from summarystore._storage.location import Entry, Lister, Location
from summarystore._storage.outage import Outage
from summarystore._storage.sinks import DeletedError, Sink, is_remote, open_sink

__all__ = [
    "Buffer",
    "DeletedError",
    "Entry",
    "Lister",
    "Location",
    "Outage",
    "Sink",
    "WithCredentials",
    "is_remote",
    "open_sink",
]
