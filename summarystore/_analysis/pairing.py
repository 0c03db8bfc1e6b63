"""Decides which write of one log is compared with which write of the other, for `comparison`.

Each side comes as blocks of rows, with a row for each write. A's rows first get the names that the
user's rules give them. The two streams are then cut at the same steps, and within those steps the
rows pair by tag and `at`.
"""

import collections
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._read import grouping
from summarystore._read.grouping import Columns
from summarystore._read.patterns import listed
from summarystore._read.renames import NewName, apply_rule


def new_names(rules: Mapping[str, str], tags: Collection[str]) -> dict[str, NewName]:
    """Return the new name of each of A's tags that a rule matches. The first such rule counts.

    Raises:
        TypeError: `rules` is not a mapping of strings.
        SummaryStoreError: A rule is malformed, or renames nothing.
    """
    if not isinstance(rules, Mapping) or not all(
        isinstance(name, str) for rule in rules.items() for name in rule
    ):
        raise TypeError(f"rename is {rules!r:.200}. Pass a dict such as {{'cost': 'loss'}}.")
    found: dict[str, NewName] = {}
    for old, new in rules.items():
        renamed = apply_rule(old, new, tags)
        if not renamed:
            raise SummaryStoreError(
                f"Cannot rename {old!r}, which matches no tag of A. A rule must match a whole tag."
                f"\n  Tags of A: {listed(sorted(tags))}"
            )
        if renamed.keys() <= found.keys():
            raise SummaryStoreError(
                f"Earlier rules have renamed every tag that {old!r} matches. The first rule that "
                "matches a tag counts, so put this one before them."
            )
        found = renamed | found
    return found


def prepared(blocks: Iterator[Columns], names: Mapping[str, NewName]) -> Iterator[Columns]:
    """Rename the rows, and add the columns that lead back to what was stored.

    Those are "own_tag" and "own_at", from before the renaming, and "summary": for a write that
    kept its array, which of the selected summaries it is.
    """
    done = 0
    for block in blocks:
        counts = done + np.cumsum(~block["alone"])
        done = int(counts[-1])
        block = {**block, "summary": counts - 1, "own_tag": block["tag"], "own_at": block["at"]}
        if names:
            new = [names.get(tag) or NewName(tag=tag) for tag in block["tag"].tolist()]
            ats = _with_layers(block, new)
            block["tag"] = np.array([name.tag for name in new], object)
            block["at"] = grouping.padded(ats, grouping.NO_POSITION)
        yield block


def _with_layers(block: Columns, names: list[NewName]) -> list[tuple[int, ...]]:
    """Return each row's `at` with its new layers, which go before an index from `stats_axis`."""
    keys = list(zip(*(block[name].tolist() for name in ("step", "call", "tag")), strict=True))
    counts, found = collections.Counter(keys), []
    rows = zip(grouping.unpadded(block["at"]), names, keys, block["alone"].tolist(), strict=True)
    for at, name, key, is_alone in rows:
        # Only `stats_axis` gives one write of a tag several rows.
        loops = at[:-1] if is_alone and counts[key] > 1 else at
        found.append(loops + name.layers + at[len(loops) :])
    return found


def same_steps(
    blocks_a: Iterator[Columns], blocks_b: Iterator[Columns]
) -> Iterator[tuple[Columns, Columns]]:
    """Cut two streams of blocks at the same steps. A side that has ended has no columns."""

    def split(rows: Columns, last_step: int) -> tuple[Columns, Columns]:
        end = int(np.searchsorted(rows["step"], last_step, side="right"))
        rest = grouping.take(rows, slice(end, None)) if end < len(rows["step"]) else {}
        return grouping.take(rows, slice(end)), rest

    a, b = next(blocks_a, {}), next(blocks_b, {})
    while a or b:
        if a and b:
            last_step = min(a["step"][-1], b["step"][-1])
            (head_a, a), (head_b, b) = split(a, last_step), split(b, last_step)
        else:
            head_a, head_b, a, b = a, b, {}, {}
        yield head_a, head_b
        a, b = a or next(blocks_a, {}), b or next(blocks_b, {})


def pair(a: Columns, b: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of the rows that belong together, in the order that `a` computed them."""
    if not (a and b):
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    if all(np.array_equal(a[name], b[name]) for name in ("step", "at", "tag")):
        # Two runs of one program, which is the usual case, need no Python for each write.
        in_a = in_b = np.arange(len(a["step"]))
    else:
        in_a, in_b = np.array(list(_pair_by_key(a, b)), np.intp).reshape(-1, 2).T
    order = np.lexsort((in_a, *a["order"][in_a].T[::-1], a["step"][in_a]))
    return in_a[order], in_b[order]


def _pair_by_key(a: Columns, b: Columns) -> Iterator[tuple[int, int]]:
    writes_a, writes_b = writes(a), writes(b)
    # Where only one side says which layer a write is of, the order of writing has to say it. That
    # holds only if both have as many: a single write could be of any layer, or of all of them.
    counts_a, counts_b = (collections.Counter(w[:2] for w in side) for side in (writes_a, writes_b))
    layered_a, layered_b = ({w[:2] for w in side if w[2]} for side in (writes_a, writes_b))
    by_order = {key for key in layered_a ^ layered_b if counts_a[key] == counts_b[key]}
    waiting = collections.defaultdict(list)
    for number, (step, tag, at) in reversed(list(enumerate(writes_b))):
        waiting[step, tag, () if (step, tag) in by_order else at].append(number)
    for number, (step, tag, at) in enumerate(writes_a):
        if partners := waiting.get((step, tag, () if (step, tag) in by_order else at)):
            yield number, partners.pop()


def unpaired(rows: Columns, paired: np.ndarray) -> list[tuple[int, str, tuple[int, ...]]]:
    """Return the step, tag and `at` of each row that is not among `paired`."""
    if not rows:
        return []
    return writes(grouping.take(rows, np.delete(np.arange(len(rows["step"])), paired)))


def writes(rows: Columns) -> list[tuple[int, str, tuple[int, ...]]]:
    """Return each row's step, tag and `at`."""
    ats = grouping.unpadded(rows["at"])
    return list(zip(rows["step"].tolist(), rows["tag"].tolist(), ats, strict=True))
