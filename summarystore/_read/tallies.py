"""Finds the blocks of statistics that hold a tag, and what the index says of the tag in each.

A block has the rows of a few tags over many steps. For each of its tags the index has a tally: how
many rows, over which steps, and how many of them with a NaN or Inf. Most questions about
statistics are answered from the tallies, without reading a block.
"""

import numpy as np

from summarystore._format.statistics import TALLY
from summarystore._read import grouping
from summarystore._read.grouping import Columns
from summarystore._read.run_index import RunIndex


class TallyIndex:
    """The tallies of one run, by tag. Get it with `index.cached(TallyIndex)`.

    A long run has millions of pairs of a tag and a block, but few distinct lists of tags and of
    tallies. So this goes from a tag to the lists that have it, and from a list to its blocks.
    """

    def __init__(self, index: RunIndex) -> None:
        self._blocks, tag_lists = index.blocks, index.tag_lists.values
        list_lengths = np.array(list(map(len, tag_lists)), np.intp)

        # The distinct lists of tallies, one after another.
        self._tallies = np.frombuffer(b"".join(index.tallies.values), TALLY)
        lengths = np.array([len(each) // TALLY.itemsize for each in index.tallies.values], np.intp)
        self._first_tally = np.cumsum(lengths) - lengths
        rows_before = np.append(0, np.cumsum(self._tallies["count"]))
        self._row_counts = rows_before[self._first_tally + lengths] - rows_before[self._first_tally]

        # The blocks by their list of tags. A malformed index may give one a tally of other tags.
        tag_list = self._blocks["tag_list"]
        sound = np.flatnonzero(lengths[self._blocks["tally"]] == list_lengths[tag_list])
        self._by_list = sound[grouping.order_by(tag_list[sound])]
        self._list_bounds = tag_list[self._by_list].searchsorted(np.arange(len(tag_lists) + 1))

        # Each mention of a tag in a list, by tag.
        numbers = index.tag_names.numbers
        mentions: Columns = {
            "tag": np.array([numbers[tag] for tags in tag_lists for tag in tags], np.int32),
            "list": np.repeat(np.arange(len(tag_lists)), list_lengths),
            "position": grouping.ranges(np.zeros_like(list_lengths), list_lengths),
        }
        self._mentions = grouping.take(mentions, grouping.order_by(mentions["tag"]))

    def of_tags(self, tags: np.ndarray) -> Columns:
        """Return a row for each of these tags in each block that holds it.

        The columns are those of `TALLY`; "tag" and "block", as numbers; the block's "job",
        "first_clock" and "last_clock"; and "size", the tag's share of the block's bytes.
        """
        first, end = (self._mentions["tag"].searchsorted(tags, side) for side in ("left", "right"))
        mentions = grouping.take(self._mentions, grouping.ranges(first, end - first))
        first, end = self._list_bounds[mentions["list"]], self._list_bounds[mentions["list"] + 1]
        numbers = self._by_list[grouping.ranges(first, end - first)]
        blocks, position = self._blocks, np.repeat(mentions["position"], end - first)
        tally = blocks["tally"][numbers]
        rows = self._tallies[self._first_tally[tally] + position]
        return {name: rows[name] for name in TALLY.names or ()} | {
            "tag": np.repeat(mentions["tag"], end - first),
            "block": numbers,
            "first_step": rows["first_step"] + blocks["first_step"][numbers],
            "last_step": rows["last_step"] + blocks["last_step"][numbers],
            "job": blocks["job"][numbers],
            "first_clock": blocks["first_clock"][numbers],
            "last_clock": blocks["last_clock"][numbers],
            "size": blocks["size"][numbers] * (rows["count"] / self._row_counts[tally].clip(1)),
        }
