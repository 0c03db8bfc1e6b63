"""The files that DEST should have, as the plan hands them to whoever writes them.

There are three sorts: one item's file, a shard of many items, and a table. Each carries its line of
the manifest, whose `id` stands for its content. A later extraction compares ids, and so knows that
a file is up to date without making it again.
"""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator

from summarystore import _kinds
from summarystore._errors import CorruptDataError
from summarystore._extract.destination import Content
from summarystore._extract.manifest import ManifestLine
from summarystore._read.files import EventFile
from summarystore._read.losses import Loss
from summarystore._read.summary import Summary, body_of, place_of

Span = tuple[EventFile, int, int]
"""The file, offset and size of a record."""


@dataclasses.dataclass(kw_only=True, slots=True)
class PlannedFile:
    """A file that DEST should have.

    Attributes:
        line: Its line of the manifest, as far as that is known before it is written.
        log_bytes: About how much of the log it stands for.
        occupied, replaces: What the extraction found at its path. See `Destination.put`.
    """

    line: ManifestLine
    log_bytes: float = 0
    occupied: bool = False
    replaces: str | None = None


@dataclasses.dataclass(kw_only=True, slots=True)
class ItemFile(PlannedFile):
    """One of an item's files. `array` names the further array that it holds, such as a mask."""

    summary: Summary
    item: int
    extension: str
    array: str

    @property
    def items(self) -> list[tuple[Summary, int]]:
        return [(self.summary, self.item)]

    def spans(self) -> Iterator[Span]:
        """Yield the records that writing it reads: its array's, and those of the item's id."""
        ids = [_kinds.IDS] if _kinds.IDS in body_of(self.summary).members else []
        return spans_of(self.summary, self.item, [self.array, *ids])


@dataclasses.dataclass(kw_only=True, slots=True)
class ShardFile(PlannedFile):
    """A TFRecord file of many items, each given by its summary and its position there."""

    items: list[tuple[Summary, int]]

    def spans(self) -> Iterator[Span]:
        """Yield the records that writing it reads: those of all the arrays of each item."""
        for summary, item in self.items:
            yield from spans_of(summary, item, ["", *body_of(summary).members])


@dataclasses.dataclass(kw_only=True, slots=True)
class TableFile(PlannedFile):
    """A file with a row for each of many values. The process that holds the index writes it."""

    content: Content


def new_line(*, path: str, run: str, kind: str, source: str, identity: str) -> ManifestLine:
    """Return what every line has. A file of many summaries gives the source of the first."""
    return {
        "path": path,
        "run": run,
        "tag": None,
        "name": None,
        "step": None,
        "at": None,
        "job": None,
        "call": None,
        "kind": kind,
        "dtype": None,
        "shape": None,
        "source": source,
        "id": short_hash(identity),
    }


def summary_line(summary: Summary) -> ManifestLine:
    """Return what the lines of all of a summary's files have in common."""
    return {
        **new_line(path="", run=summary.run, kind=summary.kind, source=summary.source, identity=""),
        "tag": summary.tag,
        "step": summary.step,
        "at": summary.at,
        "job": summary.job,
        "call": summary.call,
        "dtype": summary.dtype.name,
        "wall_time": summary.wall_time if math.isfinite(summary.wall_time) else None,
        "attrs": summary.attrs,
    }


def identity_of(summary: Summary) -> str:
    """Return a text that tells a summary from every other, and stays the same as its log grows.

    Manifests of earlier releases hold hashes of this very text, so it must not change.
    """
    where = summary.source, place_of(summary)
    return ascii((*where, summary.tag, summary.step, summary.wall_time, summary.shape))


def short_hash(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:24]


def kind_of(array: str) -> str:
    """Return the `kind` of a further array's file, so that a mask is not counted as an image."""
    return array.partition("/")[0]


def spans_of(summary: Summary, item: int, arrays: Iterable[str]) -> Iterator[Span]:
    """Yield each record that holds an item's part of these arrays.

    The main array is "". A damaged array has no records here; reading it will report the damage.
    """
    body = body_of(summary)
    for array in arrays:
        with contextlib.suppress(CorruptDataError):
            yield from (body.member(array) if array else body).spans(item)


def loss_of(error: CorruptDataError, summary: Summary) -> Loss:
    """Return the damage that an error from reading this summary stands for."""
    return error.loss or Loss(
        run=summary.run,
        file=summary.source,
        start=None,
        end=None,
        reason=str(error),
        tag=summary.tag,
        step=summary.step,
    )
