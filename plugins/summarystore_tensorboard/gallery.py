"""The routes that list items, and find one by its name.

Items are the images, clips and rows of a batch. `Reader.items` lists them and `ss.Selection`
searches, filters and sorts them, so the page shows what its copied command extracts. A tag can
have a million, so a `Summary` is made only for those on the page.
"""

import base64
import functools
import math
from collections.abc import Hashable

import numpy as np

import summarystore as ss
from summarystore_tensorboard import arrays, media
from summarystore_tensorboard.library import (
    DAMAGED,
    INF,
    NAN,
    Library,
    Located,
    RunSnapshot,
)
from summarystore_tensorboard.summaries import describe_summary
from summarystore_tensorboard.web import Json, Query, RequestError

_PICTURE_KINDS = {"image", "video"}
_MAX_TAGS = 4096
_MAX_PAGE = 256
_MAX_CONDITIONS = 16
_MAX_SPELLED_VALUES = 16
_ITEM_BYTES = 40
_BOOLEANS = {"true": 1, "false": 0}
# An image this small travels in its page: a request of its own would cost more than its bytes.
_INLINE_VALUES = 128 * 128 * 4


def serve_items(library: Library, query: Query) -> Json:
    """Give `count` items of a gallery or table, from the one numbered `start`."""
    run = library.run(query.text("run"))
    listing, chosen = _choose(run, query)
    start = query.optional_integer("start", range(2**62)) or 0
    page = chosen[start : start + query.integer("count", range(_MAX_PAGE + 1))]
    levels = media.requested_levels(query)
    items = [_describe(found, item, levels) for found, item in listing.locate(page)]
    return {"total": len(chosen), "items": items}


def serve_offset(library: Library, query: Query) -> Json:
    """Say where in a gallery `at_step` starts, or with `at_tag`, where an item is, if anywhere."""
    listing, chosen = _choose(library.run(query.text("run")), query)
    items = listing.items
    if "at_tag" not in query:
        later = items.steps[chosen] >= query.integer("at_step")
        return int(later.argmax()) if later.any() else len(chosen)
    summary, item = library.find(query, "at_").summary, query.integer("at_item", range(2**31))
    alike = np.flatnonzero(((items.steps == summary.step) & (items.positions == item))[chosen])
    return next((n for n in alike.tolist() if items.locate(chosen.item(n))[0] == summary), None)


def serve_fields(library: Library, query: Query) -> Json:
    """List the fields of a tag's first and last write, as choices to sort and filter by."""
    run = library.run(query.text("run"))
    writes = run.reader.summaries(run.name, run.tag(query.text("tag")).name)
    fields = media.read_fields(writes[0]) | media.read_fields(writes[-1]) if writes else {}
    return [{"name": name, "text": arrays.is_text(values.dtype)} for name, values in fields.items()]


def serve_item(library: Library, query: Query) -> Json:
    """Give the item called `name` at a step, or else the one numbered `item`, with its summary."""
    found = library.find(query)
    summary, name = found.summary, query.optional("name")
    item, names = query.optional_integer("item", range(2**31)) or 0, summary.names
    # Listing the whole tag is slow, so it is done only if this batch lacks the name.
    of_tag = functools.partial(Listing.of_tag, found.run, summary.tag, query)
    if name is None or (names is None and not of_tag().has_names):
        if item >= summary.count:
            raise RequestError(404, f"{summary.tag!r} has no item {item} at step {summary.step}.")
    elif not names or name not in names:
        found, item = of_tag().item_named(name, summary.tag, summary.step, summary.at)
    elif names[item : item + 1] != (name,):  # A batch may hold one name twice.
        item = names.index(name)
    return {
        "summary": describe_summary(found, current="current" in query)
        | {"abandoned": found.is_abandoned(item)},
        "item": item,
        "name": found.name(item),
        "extension": found.summary.extension(item),
        "fields": media.describe_fields(found, item),
    }


def picture_tags(run: RunSnapshot) -> list[str]:
    """Return the tags that the gallery of a whole run shows."""
    return sorted(name for name, tag in run.tags().items() if tag.kind in _PICTURE_KINDS)


class Listing:
    """The reader's items for the tags, steps, layer and jobs of a selection.

    Attributes:
        stamp: The stamp for what is computed from these very items, which a live run outgrows.
    """

    def __init__(self, run: RunSnapshot, selection: ss.Selection, stamp: Hashable) -> None:
        self.run = run
        self.items = run.reader.items(
            selection.tags,
            run.name,
            steps=selection.steps,
            at=selection.at,
            current=selection.current,
        )
        self.nbytes = _ITEM_BYTES * len(self.items)
        self.stamp = (stamp, len(self.items))

    @classmethod
    def of(cls, run: RunSnapshot, selection: ss.Selection) -> "Listing":
        """Return the listing from the cache, which keeps any names and fields that it has read."""
        key = ("items", selection.tags, selection.current, selection.steps is None)
        # A write to any tag can change what a restart abandoned, which the status counts.
        stamp = (selection, tuple(map(run.tag, selection.tags or ())), run.status.abandoned)
        return run.remember(key, lambda: cls(run, selection, stamp), stamp)

    @classmethod
    def of_tag(cls, run: RunSnapshot, tag: str, query: Query) -> "Listing":
        """Return the listing of a tag over all its steps, in which to follow an item by name."""
        return cls.of(run, ss.Selection(tags=tag, current=run.wants_current(query)))

    def locate(self, numbers: np.ndarray) -> list[tuple[Located, int]]:
        """Return each item's summary and position. Items of one batch share it, and its headers."""
        batches, positions = self.items.numbers[numbers].tolist(), self.items.positions[numbers]
        found = {batch: self.run.locate(self.items.summaries[batch]) for batch in set(batches)}
        return list(zip(map(found.__getitem__, batches), positions.tolist(), strict=True))

    def steps_of(self, name: str) -> np.ndarray:
        """Return the steps at which there is an item of this name."""
        return np.unique(self.items.steps[self._names == name])

    def item_named(
        self, name: str, tag: str, step: int, layer: tuple[int, ...]
    ) -> tuple[Located, int]:
        """Return the last item of that name at a step, in `layer` if that has one."""
        of_step = np.flatnonzero(self.items.steps == step)
        found = self.locate(of_step[self._names[of_step] == name])
        if not found:
            raise RequestError(404, f"{tag!r} has no item named {name!r} at step {step}.")
        return ([each for each in found if each[0].summary.at == layer] or found)[-1]

    @functools.cached_property
    def _names(self) -> np.ndarray:
        return np.array(self.items.names, object)

    @functools.cached_property
    def has_names(self) -> bool:
        return any(name is not None for name in self.items.names)


def _requested(run: RunSnapshot, query: Query) -> ss.Selection:
    """Read `tag` or `tags`, `from` and `to` or `only_step`, `layer` and `current`."""
    tags = [query.text("tag")] if "tag" in query else query.optional_strings("tags", _MAX_TAGS)
    first, last = query.optional_integer("from"), query.optional_integer("to")
    if "only_step" in query:
        first = last = query.integer("only_step")
    steps = slice(first, None if last is None else last + 1)
    return ss.Selection(
        tags=picture_tags(run) if tags is None else tags,
        steps=None if steps == slice(None) else steps,
        at=query.layer("layer"),
        current=run.wants_current(query),
    )


def _choose(run: RunSnapshot, query: Query) -> tuple[Listing, np.ndarray]:
    """Return the items of the requested tags, and the numbers of the chosen ones in their order."""
    selection = _requested(run, query)
    listing = Listing.of(run, selection)
    words = query.optional_strings("where", 3 * _MAX_CONDITIONS) or []
    if len(words) % 3:
        raise RequestError(400, "where needs a field, a comparison and a value for each condition.")
    search, descending = query.optional("search") or None, "descending" in query
    sort = query.optional("sort") or ("step" if descending else None)
    top = query.optional_integer("top", range(1, 2**63))
    # Names and fields cost far more than the list itself, so they are read only if needed.
    if not (search or words or sort) or not len(listing.items):
        return listing, np.arange(len(listing.items))[:top]

    def choose() -> np.ndarray:
        table = listing.items.table()
        for field in filter(None, [sort, *words[::3]]):
            if field not in table:
                known = ", ".join(map(repr, table))
                raise RequestError(404, f"These items have no field {field!r}. They have {known}.")
        where = [
            (field, sign, text if arrays.is_text(table[field].dtype) else _number(field, text))
            for field, sign, text in zip(words[::3], words[1::3], words[2::3], strict=True)
        ]
        try:
            choice = ss.Selection(
                search=search, where=where, sort=sort, descending=descending, top=top
            )
            return choice.choose_items(table)
        except (ValueError, ss.SummaryStoreError) as error:
            raise RequestError(400, str(error)) from error

    # The page asks again for each screen that the user scrolls to.
    stamp = (listing.stamp, search, tuple(words), sort, descending, top)
    return listing, run.remember(("chosen", selection.tags), choose, stamp)


def _number(field: str, text: str) -> float:
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        raise RequestError(400, f"{field!r} holds numbers, and {text!r} is not one.") from None


def _describe(found: Located, item: int, levels: media.Levels | None) -> Json:
    """Return the `ListedItem` of types.d.ts."""
    summary, stats = found.summary, found.summary.stats
    flags = 0 if summary.complete else DAMAGED
    if stats is not None:
        flags |= NAN * bool(stats.nan_count) | INF * bool(stats.inf_count)
    is_picture = summary.kind in _PICTURE_KINDS
    return {
        **found.place(),
        "abandoned": found.is_abandoned(item),
        "item": item,
        "name": found.name(item),
        "shape": summary.shape,
        "flags": flags,
        "fields": media.describe_fields(found, item),
        "overlaid": any(member.startswith(("masks/", "boxes/")) for member in summary.arrays),
        "inline": _inline(found, item, levels) if is_picture else None,
        "range": media.batch_range(summary) if is_picture else None,
        "values": _spelled(found, item) if summary.kind == "tensor" else None,
    }


def _spelled(found: Located, item: int) -> str | None:
    """Return the values of a small tensor, as text."""
    if math.prod(found.summary.shape) > _MAX_SPELLED_VALUES * found.summary.count:
        return None
    try:
        values = arrays.read_member(found, "", None)
    except ss.CorruptDataError:
        return None  # The tensor view says what is wrong.
    return ", ".join(arrays.spell(values[item : item + 1] if found.summary.batch else values))


def _inline(found: Located, item: int, levels: media.Levels | None) -> str | None:
    """Return a small picture as a data URL."""
    if not 0 < math.prod(found.summary.shape) <= _INLINE_VALUES * found.summary.count:
        return None
    try:
        encoded = media.draw(found, item, levels)
    except (ss.SummaryStoreError, RequestError):
        return None  # The picture's own request will say what is wrong.
    if len(encoded) > _INLINE_VALUES:  # Another writer's batch may declare a wrong size.
        return None
    return f"data:{media.content_type(encoded)};base64,{base64.b64encode(encoded).decode()}"
