"""Reads the rules `OLD=NEW` by which `repair` and `diff` rename tags.

OLD is a tag, or a pattern of whole tags. A `*` on each side stands for the same text. `{at}` in OLD
matches a number, which goes where NEW has `{at}`, or else becomes a layer.
"""

import dataclasses
import re
from collections.abc import Collection

from summarystore._errors import SummaryStoreError

_AT = "{at}"
_WILDCARDS = {"*": "(?P<star>.*)", _AT: "(?<![0-9])([0-9]{1,18})(?![0-9])"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewName:
    """What a tag is renamed to. `layers` are the numbers that move from the tag into `at`."""

    tag: str
    layers: tuple[int, ...] = ()


def split_rule(rule: str, tags: Collection[str]) -> tuple[str, str]:
    """Split `OLD=NEW`. A tag may hold an equals sign itself, so the tags say where it splits."""
    splits = [(rule[:at], rule[at + 1 :]) for at, sign in enumerate(rule) if sign == "="]
    exact = [(old, new) for old, new in splits if old in tags]
    patterns = [(old, new) for old, new in splits if old.count("*") < 2 and _matches(old, tags)]
    return (exact or patterns or splits)[0]


def apply_rule(old: str, new: str, tags: Collection[str]) -> dict[str, NewName]:
    """Return the new name of each of the tags that a rule matches, or raise if it is malformed."""
    if old in tags:
        return {old: NewName(tag=new)}
    if old.count("*") != new.count("*") or old.count("*") > 1:
        raise SummaryStoreError(
            f"Cannot rename {old!r} to {new!r}. Put one * on each side, as in 'train/*=tr/*'. "
            "For a layer's number use {at}, as in 'h/{at}/*=layer{at}/*'."
        )
    if new.count(_AT) not in (0, old.count(_AT)):
        raise SummaryStoreError(
            f"Cannot rename {old!r} to {new!r}: each {{at}} on the right needs one on the left. "
            "If only B of a diff has the layers' numbers in its tags, swap the two logs."
        )
    found = {}
    for match in _matches(old, tags):
        numbers = list(match.groups())
        star = numbers.pop(match.re.groupindex["star"] - 1) if "*" in old else ""
        tag = new
        while _AT in tag:  # A number that the new tag spells is not a layer as well.
            tag = tag.replace(_AT, numbers.pop(0), 1)
        found[match[0]] = NewName(tag=tag.replace("*", star), layers=tuple(map(int, numbers)))
    return found


def _matches(old: str, tags: Collection[str]) -> list[re.Match[str]]:
    parts = re.split(r"(\*|\{at\})", old)
    pattern = re.compile("".join(_WILDCARDS.get(p) or re.escape(p) for p in parts), re.DOTALL)
    return list(filter(None, map(pattern.fullmatch, tags)))
