"""A file that is yet to be written, with its line of the manifest as far as that is known."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._extract.manifest import Line
from summarystore._read import Summary, body_of, place_of
from summarystore._read.files import EventFile
from summarystore._read.sequences import Summaries
from summarystore._storage import Buffer

SHARD_BYTES = 128 << 20

Span = tuple[EventFile, int, int]


@dataclasses.dataclass(frozen=True)
class Formats:
    """The form that items take. With `shard_bytes` they go into TFRecord shards."""

    safetensors: bool = False
    shard_bytes: int | None = None


@dataclasses.dataclass
class PlannedFile:
    """A file of one item, or a shard of many, for a worker to write.

    Attributes:
        extension: Which of the one item's files this is; None for a shard.
        log_bytes: About how much of the log it stands for.
        member: Which of the summary's arrays it holds; "" is the main one.
        occupied, replaces: See `Destination.put`.
    """

    line: Line
    items: Sequence[tuple[Summary, int]]
    extension: str | None
    log_bytes: float
    member: str = ""
    occupied: bool = False
    replaces: str | None = None


class Aggregate(NamedTuple):
    """A file with a row for each of many values. The process that holds the index writes it."""

    line: Line
    content: Callable[[], Iterable[Buffer]]
    log_bytes: float = 0


def line_for(path: str, run: str, kind: str, source: str, identity: str) -> Line:
    """Returns what every line has. A file of many summaries gives the source of the first."""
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
        "id": hashlib.sha256(identity.encode()).hexdigest()[:24],
    }


def identity_of(summary: Summary) -> str:
    """Tells a summary from every other, and stays the same as its log grows.

    Manifests of earlier releases hold hashes of this very text.
    """
    return ascii(
        (
            summary.source,
            place_of(summary),
            summary.tag,
            summary.step,
            summary.wall_time,
            summary.shape,
        )
    )


def kind_of_member(member: str) -> str:
    """Returns the `kind` of a further array's file, so that a mask is not counted as an image."""
    return member.partition("/")[0]


def entries_of(summaries: Sequence[Summary]) -> np.ndarray:
    """Returns each summary's number within its run. Making a large batch's Summary is dear."""
    assert isinstance(summaries, Summaries)
    return np.concatenate([np.zeros(0, np.int64), *(numbers for _, numbers in summaries.parts)])


def spans_of(summary: Summary, item: int, members: Iterable[str]) -> Iterator[Span]:
    """Yields the records that hold an item's part of these arrays. "" is the main one."""
    body = body_of(summary)
    for member in members:
        with contextlib.suppress(CorruptDataError):  # Reading it will say so.
            yield from (body.member(member) if member else body).spans(item)
