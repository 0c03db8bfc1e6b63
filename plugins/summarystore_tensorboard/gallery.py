"""The routes that list and find items: images, videos and the rows of tables.

A tag can have a million items, so they are kept as arrays with a row for each, and a `Summary` is
made only for those on the page. Their names are read only once someone searches or follows one.
`ss.Selection` filters and sorts them, so the page shows what its copied command extracts.
"""

import base64
import dataclasses
import math
import re
import unicodedata
from collections.abc import Sequence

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
    TagState,
    layer_text,
)
from summarystore_tensorboard.overview import describe_step, describe_summary
from summarystore_tensorboard.web import Json, Query, RequestError

_PICTURE_KINDS = {"image", "video"}
_MAX_PAGE = 256
_MAX_CONDITIONS = 16
_NAMES_AT_ONCE = 1 << 14
# An image this small travels in its page: a request of its own would cost more than its bytes.
_INLINE_VALUES = 128 * 128 * 4

_ITEM_ROW = np.dtype([("step", "i8"), ("tag", "i4"), ("attempt", "i4"), ("item", "i4")])
"""An item: its step, its tag's number in the gallery, its write of that step, and its position."""


def serve_items(library: Library, query: Query) -> Json:
    """Give `count` items of a gallery or table, from the one numbered `start`."""
    run = library.run(query.text("run"))
    tags, rows = _requested_gallery(run, query)
    start = query.optional_integer("start", range(2**62)) or 0
    page = rows[start : start + query.integer("count", range(_MAX_PAGE + 1))]
    levels = media.requested_levels(query)
    located = zip(_locate(run, tags, page), page["item"].tolist(), strict=True)
    return {"total": len(rows), "items": [_describe(found, n, levels) for found, n in located]}


def serve_offset(library: Library, query: Query) -> Json:
    """Say where in a gallery `at_step` starts, or with `at_tag`, where an item is, if anywhere."""
    run = library.run(query.text("run"))
    tags, rows = _requested_gallery(run, query)
    if "at_tag" not in query:
        later = rows["step"] >= query.integer("at_step")
        return int(later.argmax()) if later.any() else len(rows)
    found = library.find(query, "at_")
    tag = run.tag(found.summary.tag)
    if tag not in tags:
        return None
    hits = (rows["step"] == found.summary.step) & (rows["tag"] == tags.index(tag))
    hits &= rows["attempt"] == found.attempt
    hits &= rows["item"] == query.integer("at_item", range(2**31))
    return int(hits.argmax()) if hits.any() else None


def serve_fields(library: Library, query: Query) -> Json:
    """List the fields of a tag's first and last write, as choices to sort and filter by."""
    run = library.run(query.text("run"))
    writes = run.reader.summaries(run.name, run.tag(query.text("tag")).name)
    fields = media.read_fields(writes[0]) | media.read_fields(writes[-1]) if writes else {}
    return [{"name": name, "text": arrays.is_text(values.dtype)} for name, values in fields.items()]


def picture_tags(run: RunSnapshot) -> tuple[TagState, ...]:
    return tuple(tag for _, tag in sorted(run.tags().items()) if tag.kind in _PICTURE_KINDS)


def _requested_gallery(run: RunSnapshot, query: Query) -> tuple[tuple[TagState, ...], np.ndarray]:
    """Return `tag`, or every tag with pictures, and their items as `query` narrows and sorts them.

    The rows are cached, because the page asks again for each screen that the user scrolls to.
    """
    name, search = query.optional("tag"), query.optional("search")
    tags = picture_tags(run) if name is None else (run.tag(name),)
    step, sort = query.optional_integer("only_step"), query.optional("sort")
    where = tuple(query.strings("where", 3 * _MAX_CONDITIONS)) if "where" in query else ()
    descending = "descending" in query
    if len(where) % 3:
        raise RequestError(400, "where needs a field, a comparison and a value for each condition.")
    if name is None and (where or sort or descending):
        raise RequestError(400, "Sorting and filtering by field need a tag.")

    def choose() -> np.ndarray:
        columns = {sort or "step", *where[::3]}
        listed = _list_items(
            run,
            tags,
            with_names=bool(search) or "name" in columns,
            with_fields=bool(columns - {"step", "name"}),
        )
        rows = listed.rows
        kept = np.ones(len(rows), bool) if step is None else rows["step"] == step
        if search:
            # In a gallery of several tags, a search matches their names too.
            named = [len(tags) > 1 and _fold(search) in _fold(tag.name) for tag in tags]
            kept &= listed.containing(search) | np.array(named, bool)[rows["tag"]]
        table = {column: listed.column(column, name) for column in {"step", *columns}}
        conditions = [
            (field, sign, text if arrays.is_text(table[field].dtype) else _number(field, text))
            for field, sign, text in zip(where[::3], where[1::3], where[2::3], strict=True)
        ]
        try:
            selection = ss.Selection(where=conditions, sort=sort or "step", descending=descending)
            return rows[selection.choose_items(table, np.flatnonzero(kept))]
        except (ValueError, ss.SummaryStoreError) as error:
            raise RequestError(400, str(error)) from error

    stamp = (tags, search, step, where, sort, descending)
    return tags, run.remember(("gallery", name), choose, stamp)


def _number(field: str, text: str) -> float:
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        raise RequestError(400, f"{field!r} holds numbers, and {text!r} is not one.") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ItemList:
    """The items of some tags: one tag after another, and each in the order of `Reader.items`.

    Attributes:
        rows: An `_ITEM_ROW` for each item.
        name_hashes: The hash of each name, to find an exact one.
        folded_names: The names without case, each ended by a zero byte, to search in. With the
            hashes, this takes a third of the memory that as many strings would.
        fields: The fields of the items, if there is only one tag.
    """

    rows: np.ndarray
    name_hashes: np.ndarray
    folded_names: bytes
    fields: dict[str, np.ndarray]

    @property
    def nbytes(self) -> int:
        columns = self.rows, self.name_hashes, *self.fields.values()
        return sum(column.nbytes for column in columns) + len(self.folded_names)

    def column(self, name: str, tag: str | None) -> np.ndarray:
        if name == "step":
            return self.rows["step"]
        if name == "name":
            names = self.folded_names.decode(errors="surrogatepass").split("\0")[:-1]
            return np.array(names, object)
        if name not in self.fields:
            known = ", ".join(map(repr, self.fields)) or "none"
            raise RequestError(404, f"{tag!r} has no field {name!r}. Its fields: {known}.")
        return self.fields[name]

    def containing(self, text: str) -> np.ndarray:
        """Return a mask of the items that have `text` in their name, in any case."""
        pattern = re.escape(_fold(text)) + rb"[^\0]*"
        hits = np.fromiter((m.end() for m in re.finditer(pattern, self.folded_names)), np.int64)
        return np.isin(np.flatnonzero(np.frombuffer(self.folded_names, np.uint8) == 0), hits)


def _list_items(
    run: RunSnapshot, tags: tuple[TagState, ...], *, with_names: bool, with_fields: bool = False
) -> _ItemList:
    """List the items of `tags`. Names and fields cost far more than the rows, so they are optional.

    They come from the same call of `Reader.items` as the rows. From another call they might not
    line up, since a live run can grow in between.
    """

    def read() -> _ItemList:
        rows, fields = [np.empty(0, _ITEM_ROW)], {}
        names: list[str | None] = []
        for number, tag in enumerate(tags):
            items = run.reader.items(tag.name, run.name)
            # A write's attempt is its distance from the first write of its step. An empty batch
            # counts too, and has no item to tell its step.
            steps = np.zeros(len(items.summaries), np.int64)
            steps[items.numbers] = items.steps
            counts = np.bincount(items.numbers, minlength=len(steps))
            for empty in np.flatnonzero(counts == 0).tolist():
                steps[empty] = items.summaries[empty].step
            attempts = np.arange(len(steps)) - np.searchsorted(steps, steps)
            of_tag = np.empty(len(items), _ITEM_ROW)
            of_tag["step"], of_tag["tag"] = items.steps, number
            of_tag["attempt"], of_tag["item"] = attempts[items.numbers], items.positions
            rows.append(of_tag)
            names += items.names if with_names else ()
            fields = items.fields if with_fields else {}
        parts = (names[at : at + _NAMES_AT_ONCE] for at in range(0, len(names), _NAMES_AT_ONCE))
        return _ItemList(
            rows=np.concatenate(rows),
            name_hashes=np.fromiter(map(hash, names), np.int64, len(names)),
            folded_names=b"".join(_fold(*part, "") for part in parts),
            fields=fields,
        )

    key = ("items", tuple(tag.name for tag in tags), with_names, with_fields)
    return run.remember(key, read, tags)


def _fold(*texts: str | None) -> bytes:
    """Join texts by zero bytes, without case, and with accents composed: macOS saves them apart."""
    joined = "\0".join([(text or "").replace("\0", " ") for text in texts])
    return unicodedata.normalize("NFC", joined.casefold()).encode(errors="surrogatepass")


def _locate(run: RunSnapshot, tags: Sequence[TagState], rows: np.ndarray) -> list[Located]:
    """Return the summary that holds each item. Items of one summary share it, and its header."""
    places = rows[["tag", "step", "attempt"]].tolist()
    found = {
        (tag, step, attempt): run.locate(
            run.reader.summaries(run.name, tags[tag].name, step), attempt
        )
        for tag, step, attempt in set(places)
    }
    return [found[place] for place in places]


def _describe(found: Located, item: int, levels: media.Levels | None) -> Json:
    summary, stats = found.summary, found.summary.stats
    flags = 0 if summary.complete else DAMAGED
    if stats is not None:
        flags |= NAN * bool(stats.nan_count) | INF * bool(stats.inf_count)
    return {
        **found.place(),
        "item": item,
        "name": found.name(item),
        "flags": flags,
        "fields": media.describe_fields(found, item),
        "overlaid": any(member.startswith(("masks/", "boxes/")) for member in summary.arrays),
        "inline": _inline(found, item, levels) if summary.kind in _PICTURE_KINDS else None,
    }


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


# Items by name.


def _has_names(run: RunSnapshot, tag: TagState) -> bool:
    listed = _list_items(run, (tag,), with_names=True)
    return len(listed.folded_names) > len(listed.rows)


def _rows_named(run: RunSnapshot, tag: TagState, name: str) -> np.ndarray:
    listed = _list_items(run, (tag,), with_names=True)
    return listed.rows[listed.name_hashes == hash(name)]


def steps_of_name(run: RunSnapshot, tag: TagState, name: str) -> np.ndarray:
    return np.unique(_rows_named(run, tag, name)["step"])


def _item_named(run: RunSnapshot, tag: TagState, step: int, name: str) -> tuple[Located, int]:
    """Return the last item of that name among all the writes of a step."""
    rows = _rows_named(run, tag, name)
    last = rows[rows["step"] == step][-1:]
    if not len(last):
        raise RequestError(404, f"{tag.name!r} has no item named {name!r} at step {step}.")
    return _locate(run, (tag,), last)[0], last["item"].item()


def serve_item(library: Library, query: Query) -> Json:
    """Give the item called `name` at a step, or else the one numbered `item`, with its summary."""
    found = library.find(query)
    run, summary, name = found.run, found.summary, query.optional("name")
    tag, item = run.tag(summary.tag), query.optional_integer("item", range(2**31)) or 0
    names = summary.names
    if name is None or (names is None and not _has_names(run, tag)):
        if item >= summary.count:
            raise RequestError(404, f"{tag.name!r} has no item {item} at step {summary.step}.")
    elif not names or name not in names:
        found, item = _item_named(run, tag, summary.step, name)
    elif names[item : item + 1] != (name,):  # A batch may hold one name twice.
        item = names.index(name)
    return {
        "summary": describe_summary(found) | describe_step(found),
        "item": item,
        "name": found.name(item),
        "extension": found.summary.extension(item),
        "fields": media.describe_fields(found, item),
    }


# What to compare an array or an item with.


def serve_counterpart(library: Library, query: Query) -> Json:
    """Find the counterpart of a summary, or with `item` of that item, in `vs_run` and `vs_tag`.

    `vs_step` is "same", "previous", "first", or a number, which means the last step up to it. Where
    there is no true counterpart, this says so and never settles for another.
    """
    mine = library.find(query)
    run = library.run(query.optional("vs_run") or mine.run.label)
    tag = run.tag(query.optional("vs_tag") or mine.summary.tag)
    item = query.optional_integer("item", range(mine.summary.count))
    name, title = mine.name(item), f"{tag.name!r} of run {run.label!r}"
    if name is not None and _has_names(run, tag):
        steps = steps_of_name(run, tag, name)
        step = _other_step(steps, mine, query, f"{title} has no item named {name!r}")
        theirs, item = _item_named(run, tag, step, name)
    else:
        step = _other_step(run.stored_steps(tag), mine, query, f"{title} has nothing")
        theirs, item = _same_place(mine, item, run, tag, step)
    if theirs.id == mine.id:
        raise RequestError(404, "That is the one on screen. Choose another step, tag or run.")
    numeric = arrays.is_numeric(mine.summary) and arrays.is_numeric(theirs.summary)
    return {
        "summary": describe_summary(theirs, query.optional_integer("only_item")),
        "item": item,
        "name": theirs.name(item),
        "dtype": arrays.difference_dtype(mine.summary, theirs.summary).name if numeric else None,
    }


def _other_step(steps: np.ndarray, mine: Located, query: Query, complaint: str) -> int:
    here, mode = mine.summary.step, query.text("vs_step")
    if mode == "same":
        chosen, where = steps[steps == here], f" at step {here}"
    elif mode == "previous":
        chosen, where = steps[steps < here], f" before step {here}"
    elif mode == "first":
        chosen, where = steps[:1], ""
    else:
        last = query.integer("vs_step")
        chosen, where = steps[: max(1, np.count_nonzero(steps <= last))], ""
    if not len(chosen):
        raise RequestError(404, f"{complaint}{where}.")
    return int(chosen[-1])


def _same_place(
    mine: Located, item: int | None, run: RunSnapshot, tag: TagState, step: int
) -> tuple[Located, int | None]:
    """Pair the repeats of a step in order of writing, and items by their place among all those."""
    summary = mine.summary
    ours = mine.run.reader.summaries(mine.run.name, summary.tag, summary.step)
    theirs = run.reader.summaries(run.name, tag.name, step)
    is_layered = bool(summary.at) and tag.is_layered

    def is_peer(other: ss.Summary, job: str) -> bool:
        return other.job == job and (not is_layered or other.at == summary.at)

    earlier = [other for other in ours[: mine.attempt] if is_peer(other, summary.job)]
    jobs = [other.job for other in theirs]
    job = summary.job if summary.job in jobs else jobs[-1]
    place = len(earlier) if item is None else sum(other.count for other in earlier) + item
    for attempt, other in enumerate(theirs):
        if is_peer(other, job):
            size = 1 if item is None else other.count
            if place < size:
                return run.locate(theirs, attempt), None if item is None else place
            place -= size
    what = "such item" if item is not None else f"write {len(earlier) + 1}"
    layer = f" of layer {layer_text(summary.at)}" if is_layered else ""
    raise RequestError(
        404, f"{tag.name!r} of run {run.label!r} has no {what}{layer} at step {step}."
    )
