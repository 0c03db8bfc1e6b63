"""Plans the files for one run's arrays: one for each item, or TFRecord shards of many."""

import math
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence

import numpy as np

from summarystore._errors import CorruptDataError
from summarystore._extract import naming, safetensors, tag_files, tfrecord
from summarystore._extract.choice import Choice
from summarystore._extract.manifest import Line
from summarystore._extract.planned import (
    Aggregate,
    Formats,
    PlannedFile,
    entries_of,
    identity_of,
    kind_of_member,
    line_for,
)
from summarystore._read import Loss, Summary, View, body_of

_MAX_SHARD_ITEMS = 10_000  # A shard's items wait in memory, as references, until it is written.
_MAX_KEPT_ITEMS = 20_000
_ITEMS_ALWAYS_ALLOWED = 1 << 16


class RunArrays:
    """Plans what is `selected`. `rivals` has that and all else that competes for its paths.

    Attributes:
        losses: The damage that planning ran into.
    """

    def __init__(
        self,
        selected: View,
        rivals: View,
        choices: Mapping[str, Choice],
        names: naming.RunNames,
        formats: Formats,
    ) -> None:
        self._selected, self._rivals, self._choices = selected, rivals, choices
        self._names, self._formats = names, formats
        self._infos = {(info.tag, info.kind): info for info in selected.array_infos}
        self._sizes = {(info.tag, info.kind): info.size_bytes for info in rivals.array_infos}
        self._tag_files: dict[str, tag_files.TagFiles] = {}
        self.losses: set[Loss] = set()

    def files(self, tags: Collection[str]) -> Iterator[PlannedFile]:
        if self._formats.shard_bytes is None:
            yield from self._item_files(tags)
            return
        oversized: set[str] = set()
        for tag in filter(tags.__contains__, dict.fromkeys(tag for tag, _ in self._infos)):
            yield from self._shards(tag, self._formats.shard_bytes, oversized)
        for file in self._item_files(oversized) if oversized else ():
            if tfrecord.estimate_bytes(*file.items[0]) > tfrecord.MAX_ITEM_BYTES:
                yield file

    def aggregates(self, unwritten: Callable[[], Container[str]]) -> Iterator[Aggregate]:
        """Plans the files that list what `files` gave."""
        for chosen in self._choices.values():
            if not len(chosen.rows) and len(chosen.items):  # An earlier list must not stay.
                self._listing(chosen.items.locate(-1)[0])
        for tag, files in self._tag_files.items():
            choice = self._choices.get(tag)
            items = choice.items if choice else self._selected.of_tag(tag).items()
            yield from files.plan(
                items, choice.rows if choice else np.arange(len(items)), unwritten()
            )

    def _item_files(self, tags: Collection[str]) -> Iterator[PlannedFile]:
        summaries = self._rivals.narrow(tags).summaries(scalars=False)
        entries = entries_of(summaries)
        passed_over = np.concatenate(
            [entries[:0], *(c.passed_over for c in self._choices.values())]
        )
        numbers = np.flatnonzero(~np.isin(entries, passed_over))
        is_selected = np.isin(entries, entries_of(self._selected.summaries(scalars=False)))
        # Keeping the first summaries saves parsing their headers twice; all would not fit.
        kept: dict[int, Summary] = {}
        surveyed = 0
        for number in map(int, numbers):
            entry, summary = entries.item(number), summaries[number]
            if items := self._rival_items(entry, summary):
                if (surveyed := surveyed + summary.count) <= _MAX_KEPT_ITEMS:
                    kept[number] = summary
                self._names.reserve(summary.tag, tag_files.contents(summary))
                for item, described in self._describe(summary, items if summary.names else ()):
                    self._names.survey((entry, item), described)
        steps = set(self._selected.steps().tolist())
        for number in map(int, numbers):
            entry = entries.item(number)
            summary = kept.pop(number) if number in kept else summaries[number]
            # An item without a name competes for its path only with those of its own step.
            if (items := self._rival_items(entry, summary)) and (
                summary.names or summary.step in steps
            ):
                wanted = self._wanted_items(entry, summary) if is_selected[number] else ()
                yield from self._files_of(entry, summary, items, wanted)

    def _files_of(
        self, entry: int, summary: Summary, items: Sequence[int], wanted: Sequence[int]
    ) -> Iterator[PlannedFile]:
        """Gives each of `items` its paths, and plans those of them that are wanted."""
        listing = self._listing(summary) if wanted else None
        if not tag_files.has_files(summary):
            if listing:
                for item in wanted:
                    listing.add(entry, summary, item, ())
            return
        body, is_wanted = body_of(summary), set(wanted).__contains__
        members = tag_files.member_extensions(summary)
        if wanted:
            identity, shared, item_bytes = (
                identity_of(summary),
                _about(summary),
                self._share(summary),
            )
        for item, described in self._describe(summary, items):
            paths = self._names.paths((entry, item), described)
            files = [("", *pair) for pair in zip(paths, described.extensions, strict=True)]
            for member, extensions in members.items():
                more = self._names.member_paths(
                    (entry, item), summary.tag, member, paths[0], extensions
                )
                files += [(member, *pair) for pair in zip(more, extensions, strict=True)]
            if not is_wanted(item):
                continue
            if listing:
                listing.add(entry, summary, item, paths)
            for member, path, extension in files:
                unique = f"{identity} {item} {member}{extension}"
                line = line_for(path, summary.run, summary.kind, summary.source, unique)
                line.update(shared, name=described.name, item=described.position)
                array = body.member(member) if member else body
                line["shape"] = array.item_shape(item)
                if member:
                    line.update(kind=kind_of_member(member), dtype=array.dtype.name, array=member)
                yield PlannedFile(
                    line, [(summary, item)], extension, item_bytes / len(files), member
                )

    def _listing(self, summary: Summary) -> tag_files.TagFiles | None:
        """Returns what is to list the summary's items, if anything is."""
        names = tag_files.contents(summary).files
        if self._formats.shard_bytes is not None and tag_files.has_files(summary):
            return None  # The Examples hold all of it.
        if names and summary.tag not in self._tag_files:
            self._tag_files[summary.tag] = tag_files.TagFiles(summary.tag, self._names)
        if listing := self._tag_files.get(summary.tag):
            listing.expect(summary, names)
        return listing

    def _shards(self, tag: str, shard_bytes: int, oversized: set[str]) -> Iterator[PlannedFile]:
        items: list[tuple[Summary, int]] = []
        number, size = 0, 0
        summaries, choice = self._selected.of_tag(tag).summaries(), self._choices.get(tag)
        for index, entry in enumerate(entries_of(summaries).tolist()):
            if choice and entry not in choice.chosen:
                continue
            summary = summaries[index]
            wanted = self._wanted_items(entry, summary)
            if wanted and not tag_files.has_files(summary):
                yield from self._files_of(entry, summary, wanted, wanted)
                continue
            for item in wanted:
                item_bytes = tfrecord.estimate_bytes(summary, item)
                if item_bytes > tfrecord.MAX_ITEM_BYTES:
                    oversized.add(tag)
                    continue
                if items and (size + item_bytes > shard_bytes or len(items) == _MAX_SHARD_ITEMS):
                    yield self._shard(number, items)
                    items, number, size = [], number + 1, 0
                items.append((summary, item))
                size += item_bytes
        if items:
            yield self._shard(number, items)

    def _shard(self, number: int, items: list[tuple[Summary, int]]) -> PlannedFile:
        first = items[0][0]
        # The name has no "of N", so that a log that grows leaves the earlier shards as they are.
        path = f"{self._names.tag_folder(first.tag)}{number:05d}{tfrecord.EXTENSION}"
        identity = " ".join(f"{identity_of(summary)} {item}" for summary, item in items)
        line = line_for(path, first.run, first.kind, first.source, identity)
        line.update(tag=first.tag, count=len(items))
        return PlannedFile(line, items, None, sum(self._share(summary) for summary, _ in items))

    def _share(self, summary: Summary) -> float:
        """Returns about how many bytes of the log each item takes."""
        info = self._infos[summary.tag, summary.kind]
        return info.size_bytes / info.count / summary.count

    def _wanted_items(self, entry: int, summary: Summary) -> Sequence[int]:
        choice = self._choices.get(summary.tag)
        return choice.chosen.get(entry, ()) if choice else self._present_items(summary)

    def _rival_items(self, entry: int, summary: Summary) -> Sequence[int]:
        choice = self._choices.get(summary.tag)
        return choice.rivals.get(entry, ()) if choice else self._present_items(summary)

    def _present_items(self, summary: Summary) -> Sequence[int]:
        """Returns the positions of the items, less those that are replaced or known to be lost."""
        try:
            size_bytes = self._sizes[summary.tag, summary.kind]
            if summary.count > max(_ITEMS_ALWAYS_ALLOWED, size_bytes):
                raise CorruptDataError(f"it claims {summary.count} items in {size_bytes} bytes")
            replaced = self._rivals.replaced(summary) if summary.names else ()
            items = [item for item in range(summary.count) if item not in replaced]
            return items if summary.complete else list(filter(body_of(summary).spans, items))
        except CorruptDataError as error:
            where = summary.run, summary.source, None, None
            self.losses.add(error.loss or Loss(*where, str(error), summary.tag, summary.step))
            return ()

    def _describe(
        self, summary: Summary, items: Sequence[int]
    ) -> Iterator[tuple[int, naming.Item]]:
        if not items:
            return
        tag, step, names, batch = summary.tag, summary.step, summary.names, summary.batch
        at, files = summary.at, body_of(summary).files
        converts = self._formats.safetensors and safetensors.dtype_for(summary.dtype) is not None
        for item in items:
            extensions = files(item)
            if converts:
                extensions = tuple(safetensors.EXTENSION if e == ".npy" else e for e in extensions)
            name = names[item] if names else None
            yield item, naming.Item(tag, step, name, item if batch else None, extensions, at)


def _about(summary: Summary) -> Line:
    """Returns what the lines of all of a summary's files say."""
    return {
        "tag": summary.tag,
        "step": summary.step,
        "at": summary.at,
        "job": summary.job,
        "call": summary.call,
        "wall_time": summary.wall_time if math.isfinite(summary.wall_time) else None,
        "dtype": summary.dtype.name,
        "attrs": summary.attrs,
    }
