"""Makes the files that list one tag's items: metadata.csv, table.csv, and COCO files of boxes.

They are made after the items' own files, because they must list only the items that did get one.
The chosen items come first, in their order, and then those that earlier extractions put into DEST.
"""

import hashlib
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from summarystore import _kinds
from summarystore._errors import CorruptDataError
from summarystore._extract import choice, csv_text, names
from summarystore._extract.earlier import EarlierFiles
from summarystore._extract.planned import TableFile, kind_of, new_line, spans_of
from summarystore._kinds import annotations, registry
from summarystore._read.files import expecting
from summarystore._read.items import Items
from summarystore._read.rows import SelectedRows, select
from summarystore._read.summary import Summary, body_of
from summarystore._storage import Buffer

METADATA = "metadata.csv"
TABLE = "table.csv"  # It takes the place of metadata.csv where the items are nothing but fields.

_ROW_KEY = ("step", "item", "at")  # The columns that tell the rows of table.csv apart.
_ITEMS_READ_AT_ONCE = 4096


class TagListings:
    """The listings of one run's tag. The plan fills in both attributes as it goes.

    Args:
        selected: The tag's selected summaries.
        chosen: Which of their items are wanted, or None for all.
        allowed: The tag's summaries at any step, less what `latest` or `current` leaves out.

    Attributes:
        first: By the name of each listing to write, the first summary that has a part in it.
        item_paths: Each planned item's own paths, by its summary's entry and its position there.
            A row of a Table has none.
    """

    def __init__(
        self,
        tag: str,
        *,
        selected: SelectedRows,
        chosen: choice.ItemChoice | None,
        allowed: SelectedRows,
    ) -> None:
        self._tag, self._selected, self._chosen, self._allowed = tag, selected, chosen, allowed
        self.first: dict[str, Summary] = {}
        self.item_paths: dict[tuple[int, int], Sequence[str]] = {}

    def files(
        self, paths: names.RunPaths, stored: Container[str], earlier: EarlierFiles
    ) -> Iterator[TableFile]:
        """Yield the listings. `stored` has the planned paths that did get their file."""
        tag, run, folder = self._tag, self._selected.run, paths.tag_folders[self._tag]
        items = self._chosen.items if self._chosen else Items(self._selected)
        in_order = choice.item_keys(items, self._chosen.rows if self._chosen else None)
        old_rows = set()
        if TABLE in self.first:
            old_rows = set(earlier.columns(paths.tag_file(tag, TABLE), _ROW_KEY))
        has_earlier_files = earlier.has_items(run, tag)
        if old_rows or has_earlier_files:  # Those may lie outside the selection.
            items = Items(select(self._selected.index, tags=[tag]).arrays())
        rows = {key: row for row, key in enumerate(choice.item_keys(items))}

        file_names: dict[int, str] = {}
        table_rows: list[int] = []
        for key in filter(self.item_paths.__contains__, in_order):
            if not self.item_paths[key]:
                table_rows.append(rows[key])
            elif path := next(filter(stored.__contains__, self.item_paths[key]), None):
                file_names[rows[key]] = path.removeprefix(folder)
        for row in range(len(items)) if has_earlier_files else ():
            path = None if row in file_names else earlier.item_path(*items.locate(row))
            if path is not None and path.startswith(folder):
                file_names[row] = path.removeprefix(folder)

        blocks: list[Buffer]
        for name, first in self.first.items():
            if name == TABLE:
                columns = self._table_columns(items)
                table_rows += self._earlier_table_rows(old_rows, rows, table_rows, columns)
                kind, count = first.kind, len(table_rows)
                blocks = list(csv_text.fields(columns, table_rows))
            elif name == METADATA:
                kind, count = kind_of(_kinds.FIELDS), len(file_names)
                blocks = list(csv_text.fields(items.fields, [*file_names], [*file_names.values()]))
            else:
                kind, count = kind_of(name), len(file_names)
                blocks = annotations.export_coco(name, _with_boxes(items, file_names, name))
            digest = hashlib.sha256()  # Only its content tells whether a listing has changed.
            for block in blocks:
                digest.update(block)
            path, identity = paths.tag_file(tag, name), digest.hexdigest()
            line = new_line(path=path, run=run, kind=kind, source=first.source, identity=identity)
            line.update({"tag": tag, "count": count})
            yield TableFile(line=line, content=blocks.copy)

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
        candidates = (rows[key] for key in choice.item_keys(Items(self._allowed)))
        return [row for row in candidates if keys[row] in missing]


def _with_boxes(
    items: Items, file_names: Mapping[int, str], coco_file: str
) -> Iterator[annotations.ExportedItem]:
    """Yield the items that have a part in one COCO file, in the order of the log."""

    def arrays_of(summary: Summary) -> Sequence[str]:
        return registry.coco_files(summary.kind, body_of(summary).members).get(coco_file, ())

    def read(row: int) -> annotations.ExportedItem | None:
        summary, item = items.locate(row)
        index = item if summary.batch else ...
        try:
            arrays = {name: summary.arrays.read(name, index) for name in arrays_of(summary)}
        except CorruptDataError:
            return None  # The reader reports the damage.
        if not arrays:
            return None
        shape = body_of(summary).item_shape(item)
        return annotations.ExportedItem(
            file_name=file_names[row], shape=shape, attrs=summary.attrs, arrays=arrays
        )

    rows = sorted(file_names)
    for first in range(0, len(rows), _ITEMS_READ_AT_ONCE):
        some = rows[first : first + _ITEMS_READ_AT_ONCE]
        located = map(items.locate, some)
        spans = (span for each, item in located for span in spans_of(each, item, arrays_of(each)))
        with expecting(spans, gaps=False):
            found = list(map(read, some))
        yield from filter(None, found)
