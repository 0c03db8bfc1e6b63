"""Turns a file's damaged bytes into losses, with the tag and step of what was there."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from summarystore._format.framing import HEADER_BYTES
from summarystore._format.index import Index
from summarystore._format.tables import Tables
from summarystore._read.files import EventFile
from summarystore._read.loss import Loss
from summarystore._salvage import clues
from summarystore._salvage.scan import Damage

_SEARCHED_BYTES = 64 << 10
_MAX_SEARCHES = 1000
# In a record this long, a stray bit is unlikely to have hit the few bytes of the name.
_LONG_BYTES = 4096


class RecordNumber(NamedTuple):
    """One of our records."""

    writer: str
    seq: int


@dataclasses.dataclass
class _Gap:
    """Damage, and our records on either side of it."""

    damage: Damage
    before: RecordNumber | None = None
    after: RecordNumber | None = None
    names: list[tuple[str, int]] | None = None
    """The tag and step of each summary that was there, once that is known."""
    is_partly_named: bool = False


class FileDamage:
    """The damage in one file, in order."""

    def __init__(self) -> None:
        self._gaps: list[_Gap] = []
        self._unnamed: list[_Gap] = []

    def add(self, damage: Damage, before: RecordNumber | None) -> None:
        """`before` is the last of our records that came before the damage."""
        self._gaps.append(_Gap(damage, before, names=[] if damage.mended else None))

    def refuse(
        self, start: int, end: int, reason: str, tag: str | None = None, step: int = 0
    ) -> None:
        """Adds an intact record, or one value of it, that makes no sense."""
        last = self._gaps[-1] if self._gaps else None
        if (
            last
            and tag is None
            and not last.names
            and (last.damage.end, last.damage.reason) == (start, reason)
        ):
            start = self._gaps.pop().damage.start
        names = [] if tag is None else [(tag, step)]
        self._gaps.append(_Gap(Damage(start, end, reason), names=names))

    def reaches_past(self, offset: int) -> bool:
        return bool(self._gaps) and self._gaps[-1].damage.end > offset

    def close(self, after: RecordNumber) -> None:
        """Says which record ends a gap in the numbering. The latest damage made that gap."""
        last = self._gaps[-1] if self._gaps else None
        if last and last.names is None and last.after is None:
            last.after = after
            self._unnamed.append(last)

    def name_from(self, index: Index) -> None:
        """Looks up the numbers that are missing. Unlike offsets, they outlast inserted bytes."""
        for gap in self._unnamed:
            before, after = gap.before, gap.after
            if not after or after.writer != index.writer or after.seq <= index.own.first_seq:
                continue
            first = before.seq + 1 if before and before.writer == after.writer else 0
            gap.names = _names(index.own.tables, first, after.seq)
            # The bytes may also have held the end of another file, unknown to this index.
            gap.is_partly_named = before is not None and first < max(1, index.own.first_seq)
        self._unnamed.clear()

    def forget_from(self, offset: int) -> None:
        """Damage with no record after it is judged again when the file has grown."""
        while self._gaps and self._gaps[-1].damage.start >= offset:
            self._gaps.pop()

    def losses(
        self, file: EventFile, is_known: Callable[[str], bool]
    ) -> tuple[tuple[Loss, ...], Loss | None]:
        """A loss for each summary, or for each stretch of bytes; and the unfinished last record."""
        losses, cut_off, searches = [], None, 0
        for gap in self._gaps:
            damage = gap.damage
            is_ours = gap.before or gap.after
            if gap.names is None and is_ours and (searches := searches + 1) <= _MAX_SEARCHES:
                gap.names, gap.is_partly_named = _read_name(file, damage, is_known)
            loss = Loss(file.run, file.name, damage.start, damage.end, damage.reason)
            named = [dataclasses.replace(loss, tag=t, step=step) for t, step in gap.names or ()]
            if damage.cut_off:
                cut_off = named[0] if named else loss
                continue
            losses += named
            if not named or gap.is_partly_named:
                losses.append(loss)
        return tuple(losses), cut_off


def _names(tables: Tables, first_seq: int, end_seq: int) -> list[tuple[str, int]]:
    """The tags and steps in these records. A block of statistics goes by each tag's first step."""
    *values, blocks = (
        rows[slice(*np.searchsorted(rows["seq"], [first_seq, end_seq]))] for rows in tables.rows
    )
    lost = sorted(
        row for rows in values for row in rows[["seq", "slot", "series", "step"]].tolist()
    )
    names = [(tables.series(series).tag, step) for _, _, series, step in lost]
    for block in blocks:
        names += zip(
            tables.tags(block["tags"]), tables.tally(block)["first_step"].tolist(), strict=True
        )
    return list(dict.fromkeys(names))


def _read_name(
    file: EventFile, damage: Damage, is_known: Callable[[str], bool]
) -> tuple[list[tuple[str, int]], bool]:
    """With no index: the name that the first damaged record still gives, and if others follow."""
    data = file.read(damage.start, min(damage.end - damage.start, _SEARCHED_BYTES))
    found = clues.name_of(data)
    if found is None:
        return [], False
    tag, step, size = found
    believable = is_known(tag) or damage.cut_off or size >= _LONG_BYTES
    others = [each for each in _later_tags(data[:size]) if is_known(each) or damage.cut_off]
    names = [(each, step) for each in (tag, *others)] if believable else []
    return names, damage.end - damage.start > size


def _later_tags(frame: bytes) -> Iterator[str]:
    """The tags after the first in a record of scalars, as far as its bytes still give them."""

    def inside(start: int, end: int) -> list[clues.Field]:
        return list(clues.fields(lambda at, count: frame[at : at + count], start, end))

    for summary in inside(HEADER_BYTES, len(frame))[2:3]:
        for value in inside(summary.start, summary.end)[1:]:
            for tag in inside(value.start, value.end)[:1]:
                if tag.end <= len(frame):
                    yield frame[tag.start : tag.end].decode(errors="replace")
