"""The new names that a repair gives to tags and runs."""

import collections
import dataclasses
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from summarystore import _kinds
from summarystore._errors import SummaryStoreError
from summarystore._format import records
from summarystore._read import TagInfo
from summarystore._read.selection import require_matches


@dataclasses.dataclass(frozen=True)
class Edits:
    """Each of `rename` is `OLD=NEW`, and `into` is the run that all selected runs become."""

    rename: Sequence[str] = ()
    into: str | None = None

    def __post_init__(self) -> None:
        for rule in self.rename:
            if "=" not in rule[1:-1]:
                raise ValueError(f"cannot read --rename {rule!r}; expected OLD=NEW")
        if self.into is not None and (
            not self.into or self.into[0] == "/" or ".." in re.split(r"[/\\]", self.into)
        ):
            raise ValueError(
                f"--into {self.into!r} is not a folder below DEST; name a run, or . for DEST itself"
            )

    def run(self, old: str) -> str:
        return old if self.into is None else posixpath.normpath(self.into)

    def renames(self, tags: Collection[str]) -> dict[str, str]:
        """Gives the new name of each of `tags` that changes. All rules apply to the old names."""
        found: dict[str, str] = {}
        for rule in self.rename:
            for old, new in _apply(rule, tags).items():
                if found.setdefault(old, new) != new:
                    raise SummaryStoreError(
                        f"{old!r} is renamed to both {found[old]!r} and {new!r}. Keep one of them."
                    )
                if not new or f"{new}/".startswith(f"{records.MARKER_TAG}/"):
                    raise SummaryStoreError(f"{new!r} cannot be a tag. Choose another name.")
        return {old: new for old, new in found.items() if old != new}


def _apply(rule: str, tags: Collection[str]) -> dict[str, str]:
    # Tags may hold an equals sign themselves, so the log says where the rule splits.
    splits = [(rule[:at], rule[at + 1 :]) for at, sign in enumerate(rule) if sign == "="]
    for old, new in splits:
        if old in tags:
            return {old: new}
    for old, new in splits:
        if "*" not in old:
            continue
        if (old.count("*"), new.count("*")) != (1, 1):
            raise SummaryStoreError(
                f"Cannot rename {old!r} to {new!r}. Put one * on each side, as in 'train/*=tr/*'."
            )
        pattern = re.compile("(.*)".join(map(re.escape, old.split("*"))), re.DOTALL)
        matches = filter(None, map(pattern.fullmatch, tags))
        if found := {match[0]: new.replace("*", match[1]) for match in matches}:
            return found
    require_matches("tag", [splits[0][0]], tags)
    raise SummaryStoreError(f"{splits[0][0]!r} is not a tag. Of a glob, a rename knows only *.")


def require_one_kind(infos: Iterable[TagInfo], renames: Mapping[str, str]) -> None:
    """Refuses to join tags of different kinds, of which TensorBoard would show only the first."""
    kinds: dict[str, dict[tuple[str, str], set[str]]] = collections.defaultdict(dict)
    for info in infos:
        if info.kind != _kinds.STATISTICS:
            sources = kinds[renames.get(info.tag, info.tag)]
            sources.setdefault((info.run, info.tag), set()).add(info.kind)
    for tag, sources in kinds.items():
        (first, expected), *others = sources.items()
        for other, found in others:
            if found != expected:
                raise SummaryStoreError(
                    f"{tag!r} would join {first[1]!r} of run {first[0]!r} ({min(expected)}) and "
                    f"{other[1]!r} of run {other[0]!r} ({min(found)}), and TensorBoard shows only "
                    "one kind for a tag. Leave one out with --kind or --exclude."
                )
