"""Lists the files that a selection of a log comes to, each with its line of the manifest.

First come the files of items, or the shards that hold many, which workers write. Planning them
reads no item's data. Then come the tables, such as scalars.csv and metadata.csv. They are made from
the index, and come last because they must list only the items that did get a file.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence

import numpy as np

from summarystore import _kinds
from summarystore._errors import CorruptDataError
from summarystore._extract import choice, csv_text, curves, formats, names
from summarystore._extract.destination import Content
from summarystore._extract.earlier import EarlierFiles
from summarystore._extract.manifest import ManifestLine
from summarystore._kinds import registry
from summarystore._read.contents import describe, distinct_steps, last_summaries
from summarystore._read.files import EventFile, expecting
from summarystore._read.items import Items
from summarystore._read.losses import Loss
from summarystore._read.reader import Reader
from summarystore._read.rows import SelectedRows, select
from summarystore._read.scalars import first_scalar
from summarystore._read.selection import Selection, relevant
from summarystore._read.statistics import list_summaries
from summarystore._read.summary import Summary, body_of, place_of

_METADATA = "metadata.csv"
_TABLE = "table.csv"  # It takes the place of metadata.csv where the items are nothing but fields.
_ROW_KEY = ("step", "item", "at")  # The columns that tell the rows of table.csv apart.

_MAX_SHARD_ITEMS = 10_000
_ITEMS_ALWAYS_ALLOWED = 1 << 16  # A summary that claims more must have a byte for each.
_ITEMS_READ_AT_ONCE = 4096


@dataclasses.dataclass(kw_only=True, slots=True)
class PlannedFile:
    """A file that DEST should have.

    Attributes:
        line: Its line of the manifest, as far as that is known before it is written.
        log_bytes: About how much of the log it stands for.
        occupied, replaces: What the extraction found at its path. See `Destination.put`.
    """

    line: ManifestLine
    log_bytes: float
    occupied: bool = False
    replaces: str | None = None


@dataclasses.dataclass(kw_only=True, slots=True)
class ItemFile(PlannedFile):
    """One of an item's files. `array` names the further array that it holds, such as a mask."""

    summary: Summary
    item: int
    extension: str
    array: str

    @property
    def items(self) -> list[tuple[Summary, int]]:
        return [(self.summary, self.item)]


@dataclasses.dataclass(kw_only=True, slots=True)
class ShardFile(PlannedFile):
    """A TFRecord file of many items, each given by its summary and its position there."""

    items: list[tuple[Summary, int]]


@dataclasses.dataclass(kw_only=True, slots=True)
class TableFile(PlannedFile):
    """A file with a row for each of many values. The process that holds the index writes it."""

    content: Content


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """What decides the files of an extraction. With `shard_bytes`, items go into shards."""

    selection: Selection
    one_per_name: bool
    safetensors: bool
    shard_bytes: int | None


class ExtractionPlan:
    """The files for all the selected runs.

    Attributes:
        losses: The damage that planning has run into so far.

    Raises:
        SummaryStoreError: A filter matches nothing.
    """

    def __init__(self, reader: Reader, options: PlanOptions) -> None:
        self._selection = options.selection
        self.losses: set[Loss] = set()
        selected = reader.log.select(options.selection)
        # Folders follow from the whole log, so that different filters can share one DEST.
        statistics = Selection(kinds=_kinds.STATISTICS)
        indexes = reader.log.runs
        measured = {run for run, index in indexes.items() if describe(select(index, statistics))}
        folders = names.run_folders(indexes, measured)
        taken = [*folders.values(), *(folders[run] + names.STATISTICS for run in measured)]
        self._runs = {
            run: _RunFiles(reader, rows, options, folders[run], taken, self.losses)
            for run, rows in selected.items()
        }
        if choice.chooses_items(options.selection) or options.one_per_name:
            items = {run: files.items_by_tag() for run, files in self._runs.items()}
            every = [of_tag for of_run in items.values() for of_tag in of_run.values()]
            choice.check_names_and_fields(options.selection, every)
            for run, files in self._runs.items():
                files.choose(items[run])

    def log_bytes(self) -> int:
        """Return what the files' `log_bytes` add up to, if every item of their tags is chosen."""
        runs = self._runs.values()
        return sum(info.size_bytes for run in runs for info in run.infos if run.has_tag(info.tag))

    def item_files(self) -> Iterator[ItemFile | ShardFile]:
        """Yield the files for workers to write, in an order that keeps neighbours together."""
        for run in self._runs.values():
            yield from run.item_files()

    def tables(self, unwritten: Container[str], earlier: EarlierFiles) -> Iterator[TableFile]:
        """Yield the tables. `unwritten` has the paths from `item_files` that got no file."""
        for run in self._runs.values():
            yield from run.listings(unwritten, earlier)
            if not choice.chooses_items(self._selection):
                yield from run.curve_tables(earlier)

    def relevant(self, losses: Iterable[Loss]) -> list[Loss]:
        """Leave out the damage that is known to lie outside the plan."""
        return [
            loss
            for loss in relevant(self._selection, losses)
            if loss.tag is None
            or not choice.chooses_items(self._selection)
            or (loss.run in self._runs and self._runs[loss.run].has_tag(loss.tag))
        ]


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
        listings = list(registry.collections(kind, body.members))
        if any(name.startswith(_kinds.FIELDS) for name in body.members):
            listings.append(_METADATA if has_files else _TABLE)
        return cls(has_files=has_files, arrays=arrays, listings=listings)


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class _Surveyed:
    """A summary that waits for its paths. `items` has those that compete for one, by position."""

    entry: int
    summary: Summary
    contents: _Contents
    items: dict[int, names.NamedItem]


@dataclasses.dataclass(kw_only=True)
class _ListedItems:
    """What a tag's listings are made of.

    Attributes:
        first: For each listing, the first summary that has a part in it.
        paths: Each planned item's own paths, by its summary's entry and its position there.
    """

    first: dict[str, Summary] = dataclasses.field(default_factory=dict)
    paths: dict[tuple[int, int], Sequence[str]] = dataclasses.field(default_factory=dict)


class _RunFiles:
    """Plans the files of one run. It adds the damage that it runs into to `losses`."""

    def __init__(
        self,
        reader: Reader,
        selected: SelectedRows,
        options: PlanOptions,
        folder: str,
        taken: Collection[str],
        losses: set[Loss],
    ) -> None:
        self._reader, self._options = reader, options
        # An array that is selected only for its curves gets rows in scalars.csv, and no file.
        self._curves, self._selected = selected, selected.of_named_kinds()
        self._folder, self._losses = folder, losses
        self.infos = describe(self._selected)
        self._infos = {
            (info.tag, info.kind): info
            for info in self.infos
            if info.kind not in (_kinds.SCALAR, _kinds.STATISTICS)
        }
        self._tags = list(dict.fromkeys(tag for tag, _ in self._infos))
        # The items of all steps and kinds compete for paths, so that a filter changes no path.
        wider = dataclasses.replace(
            options.selection, steps=None, at=None, job=None, kinds=None, at_most=None
        )
        self._competing = select(selected.index, wider).arrays()
        self._sizes = {(i.tag, i.kind): i.size_bytes for i in describe(self._competing)}
        self._paths = names.RunPaths(folder, taken)
        self._choices: dict[str, choice.ItemChoice] = {}
        self._listed: dict[str, _ListedItems] = {}

    def items_by_tag(self) -> dict[str, Items]:
        return {tag: Items(self._selected.narrow([tag]).arrays()) for tag in self._tags}

    def choose(self, items_by_tag: Mapping[str, Items]) -> None:
        """Narrow the plan down to the items that the options choose."""
        selection, run = self._options.selection, self._selected.run
        jobs = self._reader.status(run).jobs if self._options.one_per_name else None
        for tag, items in items_by_tag.items():
            if choice.applies_to(selection, items):
                wider = self._competing.narrow([tag])
                every = items if len(wider.entries) == len(items.entries) else Items(wider)
                self._choices[tag] = choice.choose(selection, items, every, jobs)

    def has_tag(self, tag: str) -> bool:
        """Tell whether choosing items leaves a selected tag in the plan."""
        return tag in self._choices or not choice.chooses_items(self._options.selection)

    # The files of items.

    def item_files(self) -> Iterator[ItemFile | ShardFile]:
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
        """Yield the files of these tags' chosen items. Every name is seen before any is placed."""
        surveyed = collections.deque(self._survey(tags))
        selected = set(self._selected.arrays().entries.tolist())
        while surveyed:
            each = surveyed.popleft()  # So that a summary is freed once its files are written.
            if chosen := self._choices.get(each.summary.tag):
                yield from self._files_of(each, set(chosen.chosen.get(each.entry, ())))
            else:
                yield from self._files_of(each, each.items if each.entry in selected else ())

    def _survey(self, tags: Collection[str]) -> Iterator[_Surveyed]:
        rows, steps = self._competing.narrow(tags), set(distinct_steps(self._selected).tolist())
        summaries = list_summaries(rows)
        passed_over = set().union(*(chosen.passed_over for chosen in self._choices.values()))
        for number, entry in enumerate(rows.entries.tolist()):
            if entry in passed_over:
                continue
            summary = summaries[number]
            chosen = self._choices.get(summary.tag)
            positions = chosen.competing[entry] if chosen else self._present(entry, summary)
            if not positions:
                continue
            contents = _Contents.of(summary)
            self._reserve(summary.tag, contents)
            # An item without a name competes for its path only with those of its own step.
            if summary.names or summary.step in steps:
                items = {item: self._named_item(summary, item) for item in positions}
                for named in items.values():
                    self._paths.survey(named)
                yield _Surveyed(entry=entry, summary=summary, contents=contents, items=items)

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
            self._losses.add(loss_of(error, summary))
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

    def _files_of(self, surveyed: _Surveyed, wanted: Collection[int]) -> Iterator[ItemFile]:
        """Give each of a summary's competing items its paths, and yield the wanted ones' files."""
        summary, contents = surveyed.summary, surveyed.contents
        listed = self._expect_listings(summary, contents) if wanted else None
        if wanted:
            shared, identity = _item_line(summary), _identity(summary)
            item_bytes = self._item_bytes(summary)
        for item, named in surveyed.items.items():
            paths, files = [], []
            if contents.has_files:
                paths = self._paths.paths(named)
                files = [("", *pair) for pair in zip(paths, named.extensions, strict=True)]
                for array, extensions in contents.arrays.items():
                    mirrored = self._paths.array_paths(summary.tag, array, paths[0], extensions)
                    files += [(array, *pair) for pair in zip(mirrored, extensions, strict=True)]
            if item not in wanted:
                continue
            if listed:
                listed.paths[surveyed.entry, item] = paths
            for array, path, extension in files:
                body = body_of(summary).member(array) if array else body_of(summary)
                line = shared.copy()
                line["path"], line["name"], line["item"] = path, named.name, named.position
                line["shape"] = body.item_shape(item)
                line["id"] = _id(f"{identity} {item} {array}{extension}")
                if array:
                    line.update({"kind": _kind_of(array), "dtype": body.dtype.name, "array": array})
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
        rows, chosen = self._selected.narrow([tag]).arrays(), self._choices.get(tag)
        summaries = list_summaries(rows)
        items: list[tuple[Summary, int]] = []
        number, size = 0, 0
        for index, entry in enumerate(rows.entries.tolist()):
            if chosen and entry not in chosen.chosen:
                continue
            summary = summaries[index]
            positions = chosen.chosen[entry] if chosen else self._present(entry, summary)
            if positions and not (contents := _Contents.of(summary)).has_files:
                if listed := self._expect_listings(summary, contents):  # A Table stays a CSV file.
                    listed.paths.update(((entry, item), ()) for item in positions)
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
        # The name has no "of N", so that a log that grows leaves the earlier shards as they are.
        path = f"{self._paths.tag_folders[first.tag]}{number:05d}{formats.TFRECORD}"
        identity = " ".join(f"{_identity(summary)} {item}" for summary, item in items)
        line = _line(path, first.run, first.kind, first.source, identity)
        line.update({"tag": first.tag, "count": len(items)})
        if filters := _item_filters(self._options.selection):
            line["filters"] = filters
        log_bytes = sum(self._item_bytes(summary) for summary, _ in items)
        return ShardFile(line=line, log_bytes=log_bytes, items=items)

    def _expect_listings(self, summary: Summary, contents: _Contents) -> _ListedItems | None:
        """Note the listings that a summary calls for, and return its tag's, if that has any."""
        if self._options.shard_bytes is not None and contents.has_files:
            return None  # Its Examples hold the fields and the boxes.
        for listing in contents.listings:
            self._listed.setdefault(summary.tag, _ListedItems()).first.setdefault(listing, summary)
        return self._listed.get(summary.tag)

    # The tables.

    def listings(self, unwritten: Container[str], earlier: EarlierFiles) -> Iterator[TableFile]:
        """Yield the files that list each tag's items: their fields, and what their kind adds."""
        for chosen in self._choices.values():
            # An empty listing says that none passed.
            if len(chosen.items) and not len(chosen.rows):
                last, _ = chosen.items.locate(-1)
                self._expect_listings(last, _Contents.of(last))
        for tag, listed in self._listed.items():
            yield from self._listings_of(tag, listed, unwritten, earlier)

    def _listings_of(
        self, tag: str, listed: _ListedItems, unwritten: Container[str], earlier: EarlierFiles
    ) -> Iterator[TableFile]:
        """List the chosen items in their order, and then those of earlier extractions."""
        folder, chosen = self._paths.tag_folders[tag], self._choices.get(tag)
        items = chosen.items if chosen else Items(self._selected.narrow([tag]).arrays())
        planned = choice.item_keys(items, chosen.rows if chosen else np.arange(len(items)))
        old_rows = set()
        if _TABLE in listed.first:
            old_rows = set(earlier.columns(self._paths.tag_file(tag, _TABLE), _ROW_KEY))
        has_earlier_files = earlier.has_items(self._selected.run, tag)
        if old_rows or has_earlier_files:
            items = Items(select(self._selected.index, tags=[tag]).arrays())
        rows = {key: row for row, key in enumerate(choice.item_keys(items, np.arange(len(items))))}

        file_names: dict[int, str] = {}
        without_files: list[int] = []
        for key in filter(listed.paths.__contains__, planned):
            if not (paths := listed.paths[key]):
                without_files.append(rows[key])
            elif written := [path for path in paths if path not in unwritten]:
                file_names[rows[key]] = written[0].removeprefix(folder)
        for row in range(len(items)) if has_earlier_files else ():
            path = None if row in file_names else earlier.item_path(*items.locate(row))
            if path is not None and path.startswith(folder):
                file_names[row] = path.removeprefix(folder)

        for name, first in listed.first.items():
            if name == _TABLE:
                columns = self._table_columns(items)
                without_files += self._earlier_table_rows(
                    tag, old_rows, rows, without_files, columns
                )
                kind, count = first.kind, len(without_files)
                blocks = list(csv_text.fields(columns, without_files))
            elif name == _METADATA:
                kind, count = _kind_of(_kinds.FIELDS), len(file_names)
                blocks = list(csv_text.fields(items.fields, [*file_names], [*file_names.values()]))
            else:
                kind, count = _kind_of(name), len(file_names)
                exported = _ExportedItems(items, file_names, name)
                blocks = list(registry.export_collection(first.kind, name, exported))
            digest = hashlib.sha256()  # Only its content tells whether a listing has changed.
            for block in blocks:
                digest.update(block)
            path = self._paths.tag_file(tag, name)
            line = _line(path, first.run, kind, first.source, digest.hexdigest())
            line.update({"tag": tag, "count": count})
            yield TableFile(line=line, log_bytes=0, content=blocks.copy)

    def _table_columns(self, items: Items) -> dict[str, np.ndarray]:
        """Return the columns of table.csv. It has `at` only if it was written in a loop."""
        own = {"name": np.array(items.names, object), "step": items.steps, "item": items.positions}
        index = self._selected.index
        ats = np.array(list(map(csv_text.spell_at, index.ats.values)), object)
        if any(at := ats[index.column("at", items.entries[items.numbers])]):
            own["at"] = at
        # The writer refuses fields with the names of the other columns.
        fields = items.fields.items()
        return own | {_kinds.FIELDS + name if name in own else name: x for name, x in fields}

    def _earlier_table_rows(
        self,
        tag: str,
        old_rows: set[tuple[str, ...]],
        rows: Mapping[tuple[int, int], int],
        chosen: list[int],
        columns: Mapping[str, np.ndarray],
    ) -> list[int]:
        """Return the rows that table.csv had and that are not chosen, by their `_ROW_KEY`.

        `latest` and `current` apply to them as they do to the chosen ones.
        """
        if not old_rows:
            return []
        cells = [list(map(str, columns.get(name, [""] * len(rows)))) for name in _ROW_KEY]
        keys = list(zip(*cells, strict=True))
        missing = old_rows - {keys[row] for row in chosen}
        allowed = Items(self._competing.narrow([tag]))
        candidates = map(rows.__getitem__, choice.item_keys(allowed, np.arange(len(allowed))))
        return [row for row in candidates if keys[row] in missing]

    def curve_tables(self, earlier: EarlierFiles) -> Iterator[TableFile]:
        """Yield scalars.csv and statistics.csv, if the selection has rows for them."""
        try:
            yield from self._scalars(self._curves, earlier)
        except CorruptDataError as error:
            # A scalar too wide for the index has a record to read. A full check leaves it out.
            self._losses.update(filter(None, [error.loss]))
            self._reader.log.check(payloads=True)
            index = self._reader.log.runs[self._selected.run]
            yield from self._scalars(select(index, self._options.selection), earlier)

        if any(info.kind == _kinds.STATISTICS for info in self.infos):
            rows, source = self._selected, self._selected.index.files[0].file.name
            line = _line(self._folder + names.STATISTICS, rows.run, _kinds.STATISTICS, source, "")
            yield from self._curves_file(curves.STATISTICS, rows, line, earlier)

    def _scalars(self, rows: SelectedRows, earlier: EarlierFiles) -> Iterator[TableFile]:
        if (first := first_scalar(rows)) is not None:
            line = _line(self._folder + names.SCALARS, rows.run, _kinds.SCALAR, first.source, "")
            yield from self._curves_file(curves.SCALARS, rows, line, earlier)

    def _curves_file(
        self,
        format: curves.CurveFormat,
        rows: SelectedRows,
        line: ManifestLine,
        earlier: EarlierFiles,
    ) -> Iterator[TableFile]:
        table = format.table(rows)
        if not table.count:
            return
        path = line["path"]
        listed = earlier.table(path, unless_id=_id(table.fingerprint))
        if listed and (joined := format.joined(rows, functools.partial(earlier.read, path))):
            table, line["source"] = joined, listed["source"]
        line.update({"id": _id(table.fingerprint), "count": table.count})
        log_bytes = sum(info.size_bytes for info in self.infos if info.kind == line["kind"])
        yield TableFile(line=line, log_bytes=log_bytes, content=table.content)


def _item_filters(selection: Selection) -> str:
    """Return a text that stands for the filters that leave out some of a tag's items, if any."""
    of_summaries = "steps", "at", "job", "at_most"
    of_items = "names", "search", "where", "sort", "descending", "top"
    given = {name: value for name in of_summaries + of_items if (value := getattr(selection, name))}
    return _id(ascii(given)) if given else ""


class _ExportedItems(Iterable[_kinds.ExportedItem]):
    """The items that have a part in one of a kind's listings, in the order of the log.

    This is a class and no generator because a kind may go through the items more than once.
    """

    def __init__(self, items: Items, file_names: Mapping[int, str], listing: str) -> None:
        self._items, self._file_names, self._listing = items, file_names, listing

    def __iter__(self) -> Iterator[_kinds.ExportedItem]:
        rows = sorted(self._file_names)
        for first in range(0, len(rows), _ITEMS_READ_AT_ONCE):
            some = rows[first : first + _ITEMS_READ_AT_ONCE]
            located = map(self._items.locate, some)
            spans = (s for each, i in located for s in spans_of(each, i, self._arrays(each)))
            with expecting(spans, gaps=False):
                exported = list(map(self._export, some))
            yield from filter(None, exported)

    def _arrays(self, summary: Summary) -> Sequence[str]:
        return registry.collections(summary.kind, body_of(summary).members).get(self._listing, ())

    def _export(self, row: int) -> _kinds.ExportedItem | None:
        summary, item = self._items.locate(row)
        index = item if summary.batch else ...
        try:
            arrays = {name: summary.arrays.read(name, index) for name in self._arrays(summary)}
        except CorruptDataError:
            return None  # The reader reports the damage.
        if not arrays:
            return None
        shape, file_name = body_of(summary).item_shape(item), self._file_names[row]
        return _kinds.ExportedItem(
            file_name=file_name, shape=shape, attrs=summary.attrs, arrays=arrays
        )


def _line(path: str, run: str, kind: str, source: str, identity: str) -> ManifestLine:
    """Return what every line has. A file of many summaries gives the source of the first."""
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
        "id": _id(identity),
    }


def _item_line(summary: Summary) -> ManifestLine:
    """Return what the lines of all of a summary's files have in common."""
    return {
        **_line("", summary.run, summary.kind, summary.source, ""),
        "tag": summary.tag,
        "step": summary.step,
        "at": summary.at,
        "job": summary.job,
        "call": summary.call,
        "dtype": summary.dtype.name,
        "wall_time": summary.wall_time if math.isfinite(summary.wall_time) else None,
        "attrs": summary.attrs,
    }


def _identity(summary: Summary) -> str:
    """Return a text that tells a summary from every other, and stays the same as its log grows.

    Manifests of earlier releases hold hashes of this very text, so it must not change.
    """
    where = summary.source, place_of(summary)
    return ascii((*where, summary.tag, summary.step, summary.wall_time, summary.shape))


def _id(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:24]


def _kind_of(array: str) -> str:
    """Return the `kind` of a further array's file, so that a mask is not counted as an image."""
    return array.partition("/")[0]


def spans_of(
    summary: Summary, item: int, arrays: Iterable[str]
) -> Iterator[tuple[EventFile, int, int]]:
    """Yield the file, offset and size of each record that holds an item's part of these arrays.

    The main array is "". A damaged array has no records here; reading it will report the damage.
    """
    body = body_of(summary)
    for array in arrays:
        with contextlib.suppress(CorruptDataError):
            yield from (body.member(array) if array else body).spans(item)


def loss_of(error: CorruptDataError, summary: Summary) -> Loss:
    """Return the damage that an error from reading this summary stands for."""
    return error.loss or Loss(
        run=summary.run,
        file=summary.source,
        start=None,
        end=None,
        reason=str(error),
        tag=summary.tag,
        step=summary.step,
    )
