"""What the index says of a run's blocks of statistics. Nothing here reads one."""

import numpy as np

from summarystore._format.statistics import TALLY
from summarystore._format.tables import Tables
from summarystore._read import grouping
from summarystore._read.rows import Rows
from summarystore._read.vocabulary import Vocabulary

_COPIED = [
    ("offset", "i8"),
    ("size", "i8"),
    ("first_step", "i8"),
    ("last_step", "i8"),
    ("first_clock", "f8"),
    ("last_clock", "f8"),
    ("nonfinite_step", "i8"),
]
BLOCK = np.dtype([*_COPIED, ("file", "i4"), ("job", "i4"), ("tags", "i4"), ("tally", "i4")])

Tallies = dict[str, np.ndarray]
"""The columns of `TALLY`, with "tag", and the share of the stored bytes as "size"."""


def describe(rows: Rows, words: Vocabulary) -> np.ndarray:
    """A `BLOCK` for each of these rows of the tables."""

    def tally(of_file: Tables, row: int) -> int:
        block = of_file.blocks[row]
        found = of_file.tally(block)
        found["first_step"] -= block["first_step"]
        found["last_step"] -= block["last_step"]
        return words.tallies.add(found.tobytes())

    blocks = np.zeros(len(rows), BLOCK)
    for name, _ in _COPIED:
        blocks[name] = rows[name]
    blocks["file"], blocks["tally"] = rows.refs()["file"], rows.described("tally", tally)
    blocks["job"] = rows.numbered("context", lambda of, line: words.jobs.add(of.context(line).job))
    blocks["tags"] = rows.numbered("tags", lambda of, line: words.add_tag_list(of.tags(line)))
    return blocks


class BlockIndex:
    """Finds the blocks that hold a tag."""

    def __init__(self, blocks: np.ndarray, words: Vocabulary) -> None:
        lists = words.tag_lists.values
        lengths = np.array(list(map(len, lists)), np.intp)
        counts = np.array([len(t) // TALLY.itemsize for t in words.tallies.values], np.intp)
        self._blocks = blocks
        self._tallies = np.frombuffer(b"".join(words.tallies.values), TALLY)
        self._first_tally = np.cumsum(counts) - counts
        totals = np.append(0, np.cumsum(self._tallies["count"]))
        self._row_counts = totals[self._first_tally + counts] - totals[self._first_tally]
        # A malformed index may give a block the tally of one with other tags.
        sound = np.flatnonzero(counts[blocks["tally"]] == lengths[blocks["tags"]])
        self._by_list = sound[grouping.order_by(blocks["tags"][sound])]
        self._list_bounds = np.searchsorted(blocks["tags"][self._by_list], range(len(lists) + 1))
        tags = words.tags.column(tag for tags in lists for tag in tags)
        order = grouping.order_by(tags)
        self._tag, self._list = tags[order], np.repeat(np.arange(len(lists)), lengths)[order]
        self._position = grouping.ranges(np.zeros_like(lengths), lengths)[order]
        self.tags = np.unique(tags)

    def tallies(self, tags: np.ndarray) -> Tallies:
        """A row for each of these tags in each block, with the block's number as "block"."""
        first, last = self._tag.searchsorted(tags), self._tag.searchsorted(tags, "right")
        listed = grouping.ranges(first, last - first)
        lists, bounds = self._list[listed], self._list_bounds
        counts = bounds[lists + 1] - bounds[lists]
        numbers = self._by_list[grouping.ranges(bounds[lists], counts)]
        blocks, listed = self._blocks[numbers], np.repeat(listed, counts)
        rows = self._tallies[self._first_tally[blocks["tally"]] + self._position[listed]]
        found = {name: rows[name] for name in TALLY.names or ()}
        for name in "first_step", "last_step":
            found[name] = found[name] + blocks[name]
        found["size"] = blocks["size"] * (rows["count"] / self._row_counts[blocks["tally"]].clip(1))
        shared = {name: blocks[name] for name in ("job", "first_clock", "last_clock")}
        return {**found, **shared, "tag": self._tag[listed], "block": numbers}
