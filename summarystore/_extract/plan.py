"""Lists the files that a selection of a log comes to, without reading any item's data.

`plan_runs` gives a `RunFiles` for each run. That first yields the files of items, or the shards
that hold many, which workers write. Then it yields the tables, which `listings` and `curves` make.

An item's path must not depend on the filters, so that several extractions can fill one DEST. The
plan therefore gives paths to all the *competing* items, which are a tag's items at any step, and
yields files only for the *wanted* ones among them.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Container, Iterator, Mapping

from summarystore import _kinds
from summarystore._errors import CorruptDataError
from summarystore._extract import choice, curves, formats, listings, names, planned
from summarystore._extract.earlier import EarlierFiles
from summarystore._extract.planned import ItemFile, ShardFile, TableFile
from summarystore._kinds import registry
from summarystore._read.contents import describe, distinct_steps, last_summaries
from summarystore._read.items import Items
from summarystore._read.losses import Loss
from summarystore._read.reader import Reader
from summarystore._read.rows import SelectedRows, select
from summarystore._read.selection import Selection
from summarystore._read.summary import Summary, body_of, summary_at

_MAX_SHARD_ITEMS = 10_000
_ITEMS_ALWAYS_ALLOWED = 1 << 16  # A summary that claims more must have a byte for each.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """What decides the files of an extraction. With `shard_bytes`, items go into shards."""

    selection: Selection
    one_per_name: bool
    safetensors: bool
    shard_bytes: int | None


def plan_runs(reader: Reader, options: PlanOptions) -> dict[str, "RunFiles"]:
    """Return the plan of each selected run.

    Raises:
        SummaryStoreError: A filter matches nothing.
    """
    selected = reader.log.select(options.selection)
    # Folders follow from the whole log, so that different filters can share one DEST.
    statistics, indexes = Selection(kinds=_kinds.STATISTICS), reader.log.runs
    measured = {run for run, index in indexes.items() if describe(select(index, statistics))}
    folders = names.run_folders(indexes, measured)
    taken = [*folders.values(), *(folders[run] + names.STATISTICS for run in measured)]
    plans = {
        run: RunFiles(reader, rows, options, folders[run], taken) for run, rows in selected.items()
    }
    if choice.chooses_items(options.selection) or options.one_per_name:
        items = {run: plan.items_by_tag() for run, plan in plans.items()}
        every = [of_tag for of_run in items.values() for of_tag in of_run.values()]
        choice.check_names_and_fields(options.selection, every)
        for run, plan in plans.items():
            plan.choose(items[run])
    return plans


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class _Contents:
    """What a summary puts into its tag's folder.

    Attributes:
        has_files: Whether its items have files of their own. The rows of a Table don't.
        arrays: The further arrays that have files for each item, and their extensions.
        listings: The files that list its items, such as metadata.csv and boxes/found.json.
    """

    has_files: bool
    arrays: dict[str, tuple[str, ...]]
    listings: list[str]

    @classmethod
    def of(cls, summary: Summary) -> "_Contents":
        body, kind, arrays = body_of(summary), summary.kind, {}
        has_files = not body.members or bool(registry.extensions(kind, (), body.dtype, body.attrs))
        for name in () if body.files_hold_members else body.members:
            with contextlib.suppress(CorruptDataError):  # The reader reports a lost array.
                if extensions := registry.array_extensions(kind, name, body.member(name).dtype):
                    arrays[name] = extensions
        listed_in = list(registry.coco_files(kind, body.members))
        if any(name.startswith(_kinds.FIELDS) for name in body.members):
            listed_in.append(listings.METADATA if has_files else listings.TABLE)
        return cls(has_files=has_files, arrays=arrays, listings=listed_in)


class RunFiles:
    """Plans the files of one run.

    Args:
        folder, taken: As for `names.RunPaths`.

    Attributes:
        losses: The damage that planning has run into so far.
    """

    def __init__(
        self,
        reader: Reader,
        selected: SelectedRows,
        options: PlanOptions,
        folder: str,
        taken: Collection[str],
    ) -> None:
        self._reader, self._options, self._folder = reader, options, folder
        # An array that is selected only for its curves gets rows in scalars.csv, and no file.
        self._curves, self._selected = selected, selected.of_named_kinds()
        self._infos = {(info.tag, info.kind): info for info in describe(self._selected)}
        in_tables = _kinds.SCALAR, _kinds.STATISTICS
        self._tags = list(dict.fromkeys(tag for tag, kind in self._infos if kind not in in_tables))
        wider = dataclasses.replace(
            options.selection, steps=None, at=None, job=None, kinds=None, at_most=None
        )
        self._competing = select(selected.index, wider).arrays()
        self._sizes = {(i.tag, i.kind): i.size_bytes for i in describe(self._competing)}
        self._paths = names.RunPaths(folder, taken)
        self._choices: dict[str, choice.ItemChoice] = {}
        self._listings: dict[str, listings.TagListings] = {}
        self.losses: set[Loss] = set()

    def items_by_tag(self) -> dict[str, Items]:
        return {tag: Items(self._selected.narrow([tag]).arrays()) for tag in self._tags}

    def choose(self, items_by_tag: Mapping[str, Items]) -> None:
        """Narrow the plan down to the items that the options choose."""
        selection, run = self._options.selection, self._selected.run
        jobs = self._reader.status(run).jobs if self._options.one_per_name else None
        for tag, items in items_by_tag.items():
            if not choice.applies_to(selection, items):
                continue
            wider = self._competing.narrow([tag])
            every = items if len(wider.entries) == len(items.entries) else Items(wider)
            self._choices[tag] = choice.choose(selection, items, every, jobs)
            if len(items) and not len(self._choices[tag].rows):
                last, _ = items.locate(-1)  # An empty listing says that none passed.
                self._expect_listings(last, _Contents.of(last))

    def has_tag(self, tag: str) -> bool:
        """Tell whether choosing items leaves a selected tag in the plan."""
        return tag in self._choices or not choice.chooses_items(self._options.selection)

    def log_bytes(self) -> int:
        """Return what the files' `log_bytes` add up to, if every item of their tags is chosen."""
        return sum(info.size_bytes for info in self._infos.values() if self.has_tag(info.tag))

    # The files of items

    def item_files(self) -> Iterator[ItemFile | ShardFile]:
        """Yield the files for workers to write, in an order that keeps neighbours together."""
        if not (tags := list(filter(self.has_tag, self._tags))):
            return
        self._place_tags()
        if self._options.shard_bytes is None:
            yield from self._files(tags)
            return
        oversized: set[str] = set()
        for tag in tags:
            yield from self._shards(tag, self._options.shard_bytes, oversized)
        for file in self._files(oversized) if oversized else ():
            if formats.example_bytes(file.summary, file.item) > formats.MAX_EXAMPLE_BYTES:
                yield file

    def _place_tags(self) -> None:
        """Give every tag of the run its folder, and reserve what its last summary needs there."""
        arrays, contents = select(self._selected.index).arrays(), {}
        for summary in filter(None, last_summaries(arrays)):
            with contextlib.suppress(CorruptDataError):  # Planning its files reports it.
                if summary.arrays:
                    contents[summary.tag] = _Contents.of(summary)
        for tag in names.unchanged_first({info.tag for info in describe(arrays)}):
            self._paths.add_tag(tag)
            if tag in contents:
                self._reserve(tag, contents[tag])

    def _reserve(self, tag: str, contents: _Contents) -> None:
        for array in contents.arrays:
            self._paths.array_folder(tag, array)
        for listing in contents.listings:
            self._paths.tag_file(tag, listing)

    def _files(self, tags: Collection[str]) -> Iterator[ItemFile]:
        """Yield the files of these tags' wanted items.

        This takes two rounds, since a path can depend on a later item's name. The first keeps no
        summary for the second, because its parsed headers take a kilobyte for each item.
        """
        selected = set(self._selected.arrays().entries.tolist())
        steps = set(distinct_steps(self._selected).tolist())
        competing = {tag: each.competing for tag, each in self._choices.items()}
        surveyed: list[tuple[int, list[names.NamedItem], Collection[int]]] = []
        for entry, summary, positions in self._summaries(self._competing.narrow(tags), competing):
            contents = _Contents.of(summary)
            self._reserve(summary.tag, contents)
            # An item without a name competes for its path only with those of its own step.
            if not (summary.names or summary.step in steps):
                continue
            items = [self._named_item(summary, item) for item in positions]
            for named in items:
                self._paths.survey(named)
            wanted: Collection[int] = range(summary.count if entry in selected else 0)
            if chosen := self._choices.get(summary.tag):
                wanted = set(chosen.wanted.get(entry, ()))
            if wanted:
                self._expect_listings(summary, contents)
            surveyed.append((entry, items, wanted))
        for entry, items, wanted in surveyed:
            yield from self._files_of(entry, items, wanted)

    def _summaries(
        self, rows: SelectedRows, chosen: Mapping[str, Mapping[int, list[int]]]
    ) -> Iterator[tuple[int, Summary, list[int]]]:
        """Yield each entry that has items, with its summary and the items' positions.

        For a tag in `chosen`, that gives the positions by entry. Any other has all its items.
        """
        tags = rows.index.tag_names.values
        for entry, tag in zip(rows.entries.tolist(), rows.column("tag").tolist(), strict=True):
            by_entry = chosen.get(tags[tag])
            if by_entry is None or entry in by_entry:
                summary = summary_at(rows.index, entry)
                if positions := by_entry[entry] if by_entry else self._present(entry, summary):
                    yield entry, summary, positions

    def _present(self, entry: int, summary: Summary) -> list[int]:
        """Return the positions of a summary's items, less those that are replaced or lost."""
        try:
            size_bytes = self._sizes[summary.tag, summary.kind]
            if summary.count > max(_ITEMS_ALWAYS_ALLOWED, size_bytes):
                raise CorruptDataError(f"it claims {summary.count} items in {size_bytes} bytes")
            replaced = self._competing.replaced_items.get(entry, ()) if summary.names else ()
            items = [item for item in range(summary.count) if item not in replaced]
            return items if summary.complete else list(filter(body_of(summary).spans, items))
        except CorruptDataError as error:
            self.losses.add(planned.loss_of(error, summary))
            return []

    def _named_item(self, summary: Summary, item: int) -> names.NamedItem:
        body = body_of(summary)
        extensions = body.files(item)
        if self._options.safetensors and formats.safetensors_dtype(body.dtype) is not None:
            extensions = tuple(formats.SAFETENSORS if e == ".npy" else e for e in extensions)
        return names.NamedItem(
            tag=summary.tag,
            step=summary.step,
            at=summary.at,
            name=body.names[item] if body.names else None,
            position=item if body.batch else None,
            extensions=extensions,
        )

    def _files_of(
        self, entry: int, items: list[names.NamedItem], wanted: Collection[int]
    ) -> Iterator[ItemFile]:
        """Give each of a summary's competing items its paths, and yield the wanted ones' files."""
        summary = summary_at(self._selected.index, entry)
        contents, listed = _Contents.of(summary), self._listings.get(summary.tag)
        if wanted:
            shared, identity = planned.summary_line(summary), planned.identity_of(summary)
            item_bytes = self._item_bytes(summary)
        for named in items:
            item, paths, files = named.position or 0, [], []
            if contents.has_files:
                paths = self._paths.paths(named)
                files = [("", *pair) for pair in zip(paths, named.extensions, strict=True)]
                for array, extensions in contents.arrays.items():
                    mirrored = self._paths.array_paths(summary.tag, array, paths[0], extensions)
                    files += [(array, *pair) for pair in zip(mirrored, extensions, strict=True)]
            if item not in wanted:
                continue
            if listed:
                listed.item_paths[entry, item] = paths
            for array, path, extension in files:
                body = body_of(summary).member(array) if array else body_of(summary)
                line = shared.copy()
                line["path"], line["name"], line["item"] = path, named.name, named.position
                line["shape"] = body.item_shape(item)
                line["id"] = planned.short_hash(f"{identity} {item} {array}{extension}")
                if array:
                    line["kind"], line["dtype"] = planned.kind_of(array), body.dtype.name
                    line["array"] = array
                yield ItemFile(
                    line=line,
                    log_bytes=item_bytes / len(files),
                    summary=summary,
                    item=item,
                    extension=extension,
                    array=array,
                )

    def _item_bytes(self, summary: Summary) -> float:
        info = self._infos[summary.tag, summary.kind]
        return info.size_bytes / info.count / summary.count

    def _shards(self, tag: str, shard_bytes: int, oversized: set[str]) -> Iterator[ShardFile]:
        """Yield a tag's shards. If an item is too large for one, add the tag to `oversized`."""
        rows = self._selected.narrow([tag]).arrays()
        wanted = {tag: self._choices[tag].wanted} if tag in self._choices else {}
        items: list[tuple[Summary, int]] = []
        number, size = 0, 0
        for entry, summary, positions in self._summaries(rows, wanted):
            if not (contents := _Contents.of(summary)).has_files:  # A Table stays a CSV file.
                self._expect_listings(summary, contents)
                if listed := self._listings.get(tag):
                    listed.item_paths.update(((entry, item), ()) for item in positions)
                continue
            for item in positions:
                item_bytes = formats.example_bytes(summary, item)
                if item_bytes > formats.MAX_EXAMPLE_BYTES:
                    oversized.add(tag)
                    continue
                if items and (size + item_bytes > shard_bytes or len(items) == _MAX_SHARD_ITEMS):
                    yield self._shard(number, items)
                    items, number, size = [], number + 1, 0
                items.append((summary, item))
                size += item_bytes
        if items:
            yield self._shard(number, items)

    def _shard(self, number: int, items: list[tuple[Summary, int]]) -> ShardFile:
        first, _ = items[0]
        line = planned.new_line(
            # The name has no "of N", so that a log that grows leaves earlier shards as they are.
            path=f"{self._paths.tag_folders[first.tag]}{number:05d}{formats.TFRECORD}",
            run=first.run,
            kind=first.kind,
            source=first.source,
            identity=" ".join(f"{planned.identity_of(summary)} {item}" for summary, item in items),
        )
        line.update({"tag": first.tag, "count": len(items)})
        if filters := _item_filters(self._options.selection):
            line["filters"] = filters
        log_bytes = sum(self._item_bytes(summary) for summary, _ in items)
        return ShardFile(line=line, log_bytes=log_bytes, items=items)

    # The tables

    def _expect_listings(self, summary: Summary, contents: _Contents) -> None:
        """Note the listings that a wanted summary calls for."""
        if self._options.shard_bytes is not None and contents.has_files:
            return  # Its Examples hold the fields and the boxes.
        tag = summary.tag
        if contents.listings and tag not in self._listings:
            self._listings[tag] = listings.TagListings(
                tag,
                selected=self._selected.narrow([tag]).arrays(),
                chosen=self._choices.get(tag),
                allowed=self._competing.narrow([tag]),
            )
        for name in contents.listings:
            self._listings[tag].first.setdefault(name, summary)

    def tables(self, stored: Container[str], earlier: EarlierFiles) -> Iterator[TableFile]:
        """Yield the tables. `stored` has the paths from `item_files` that did get their file."""
        for listed in self._listings.values():
            yield from listed.files(self._paths, stored, earlier)
        if choice.chooses_items(self._options.selection):
            return
        for file in filter(None, [self._scalars(earlier), self._statistics(earlier)]):
            of_kind = (info for info in self._infos.values() if info.kind == file.line["kind"])
            file.log_bytes = sum(info.size_bytes for info in of_kind)
            yield file

    def _scalars(self, earlier: EarlierFiles) -> TableFile | None:
        try:
            return curves.scalars_file(self._curves, self._folder, earlier)
        except CorruptDataError as error:
            # A scalar too wide for the index has a record to read. A full check leaves it out.
            self.losses.update(filter(None, [error.loss]))
            self._reader.log.check(payloads=True)
            rows = select(self._reader.log.runs[self._selected.run], self._options.selection)
            return curves.scalars_file(rows, self._folder, earlier)

    def _statistics(self, earlier: EarlierFiles) -> TableFile | None:
        if not any(kind == _kinds.STATISTICS for _, kind in self._infos):
            return None
        return curves.statistics_file(self._selected, self._folder, earlier)


def _item_filters(selection: Selection) -> str:
    """Return a text that stands for the filters that leave out some of a tag's items, if any."""
    of_summaries = "steps", "at", "job", "at_most"
    of_items = "names", "search", "where", "sort", "descending", "top"
    given = {name: value for name in of_summaries + of_items if (value := getattr(selection, name))}
    return planned.short_hash(ascii(given)) if given else ""
