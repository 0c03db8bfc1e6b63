"""Decides which write of one log is compared with which write of the other, for `comparison`.

Each side comes as blocks of rows, with a row for each write. A's rows first get the names that the
user's rules give them. The two streams are then cut at the same steps, and within those steps the
rows pair by tag and `at`.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._read import Columns, grouping

_AT = "{at}"
_NO_POSITION = -1  # What pads the column "at".
_MAX_TAGS_SHOWN = 8
_WILDCARDS = {"*": "(?P<star>.*)", _AT: "(?<![0-9])([0-9]{1,18})(?![0-9])"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewName:
    """What a tag of A is called in B. `layers` are the numbers that move from the tag into `at`."""

    tag: str
    layers: tuple[int, ...] = ()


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
        renamed = {old: NewName(tag=new)} if old in tags else _apply(old, new, tags)
        if not renamed:
            raise SummaryStoreError(
                f"Cannot rename {old!r}, which matches no tag of A. A rule must match a whole tag."
                f"\n  Tags of A: {some_of(sorted(tags))}"
            )
        if renamed.keys() <= found.keys():
            raise SummaryStoreError(
                f"Earlier rules have renamed every tag that {old!r} matches. The first rule that "
                "matches a tag counts, so put this one before them."
            )
        found = renamed | found
    return found


def _apply(old: str, new: str, tags: Collection[str]) -> dict[str, NewName]:
    if old.count("*") != new.count("*") or old.count("*") > 1:
        raise SummaryStoreError(
            f"Cannot rename {old!r} to {new!r}. Put one * on each side, as in 'train/*=tr/*'. "
            "For a layer's number use {at}, as in 'h/{at}/*=blocks/*'."
        )
    if new.count(_AT) not in (0, old.count(_AT)):
        raise SummaryStoreError(
            f"Cannot rename {old!r} to {new!r}: each {{at}} on the right needs one on the left. "
            "If only B has the layers' numbers in its tags, swap the two logs."
        )
    pattern, found = _pattern(old), {}
    for match in filter(None, map(pattern.fullmatch, tags)):
        numbers = list(match.groups())
        star = numbers.pop(pattern.groupindex["star"] - 1) if "*" in old else ""
        tag = new
        while _AT in tag:  # A number that the new tag spells is not a layer as well.
            tag = tag.replace(_AT, numbers.pop(0), 1)
        found[match[0]] = NewName(tag=tag.replace("*", star), layers=tuple(map(int, numbers)))
    return found


def _pattern(old: str) -> re.Pattern[str]:
    parts = re.split(r"(\*|\{at\})", old)
    return re.compile("".join(_WILDCARDS.get(part) or re.escape(part) for part in parts), re.DOTALL)


def split_rule(rule: str, tags: Collection[str]) -> tuple[str, str]:
    """Split `OLD=NEW`. A tag may hold an equals sign itself, so A's tags say where it splits."""
    splits = [(rule[:at], rule[at + 1 :]) for at, sign in enumerate(rule) if sign == "="]
    for old, new in reversed(splits):
        if old in tags or (old.count("*") < 2 and any(map(_pattern(old).fullmatch, tags))):
            return old, new
    return splits[0]


def some_of(names: Collection[str]) -> str:
    """List the first few names, for an error."""
    shown = ", ".join(map(repr, itertools.islice(names, _MAX_TAGS_SHOWN))) or "none"
    rest = len(names) - _MAX_TAGS_SHOWN
    return f"{shown} and {rest:,} more" if rest > 0 else shown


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
            ats = [at + name.layers for at, name in zip(positions(block["at"]), new, strict=True)]
            block["tag"] = np.array([name.tag for name in new], object)
            block["at"] = grouping.padded(ats, _NO_POSITION)
        yield block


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
    ats = positions(rows["at"])
    return list(zip(rows["step"].tolist(), rows["tag"].tolist(), ats, strict=True))


def positions(column: np.ndarray) -> list[tuple[int, ...]]:
    """Return each row of a column such as "at" as a tuple, without its padding."""
    padded = list(map(tuple, column.tolist()))
    plain = {
        at: tuple(itertools.dropwhile(_NO_POSITION.__eq__, at[::-1]))[::-1] for at in set(padded)
    }
    return list(map(plain.__getitem__, padded))
