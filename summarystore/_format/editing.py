"""TEMPORARY: this moves to `_repair`."""

from collections.abc import Callable

from summarystore._format import events, wire
from summarystore._format.events import Record
from summarystore._format.records import UNCOUNTED, Call, Chunk, Note, Scalars, StockCopy
from summarystore._format.statistics import Block
from summarystore._format.wire import field


def call_of(record: Record) -> Call | None:
    """The call of a record that has exactly one."""
    if isinstance(record, Chunk):
        return record.array.call
    return record.call if isinstance(record, Scalars | StockCopy) else None


def recounted(record: Record, count: int) -> Record:
    """The record as part of a call of `count` summaries. A call that has no count keeps none."""
    call = call_of(record)
    if call is None or call.count in (UNCOUNTED, count):
        return record
    call = call.replace(count=count)
    if isinstance(record, Chunk):
        return record.replace(array=record.array.replace(call=call))
    assert isinstance(record, Scalars | StockCopy)
    return record.replace(call=call)


def renamed(record: Record, rename: Callable[[str], str]) -> Record:
    """The record with each tag replaced by what `rename` gives for it."""
    if isinstance(record, Scalars):
        return record.replace(values=[each.replace(tag=rename(each.tag)) for each in record.values])
    if isinstance(record, Chunk):
        return record.replace(array=record.array.replace(tag=rename(record.array.tag)))
    if isinstance(record, Block):
        rows = tuple(row.replace(tag=rename(row.tag)) for row in record.rows)
        return record.replace(rows=rows)
    if isinstance(record, Note):
        return _renamed_note(record, rename)
    return _renamed_preview(record, rename(record.tag))


def _renamed_note(note: Note, rename: Callable[[str], str]) -> Note:
    fields = dict(note.fields)
    if note.tag is not None:
        fields["tag"] = rename(note.tag)
    if type(tags := fields.get("tags")) is list:
        fields["tags"] = [rename(tag) if type(tag) is str else tag for tag in tags]
    return note.replace(fields=fields)


def _renamed_preview(preview: StockCopy, tag: str) -> StockCopy:
    """The stock value lies under the tag, under `<tag>/<lane>`, or under a name of its plugin's."""
    event = events.parse_event(field(wire.SUMMARY, field(wire.VALUE, preview.value)))
    value = event.summary.value[0]
    if f"{value.tag}/".startswith(f"{preview.tag}/"):
        value.tag = tag + value.tag[len(preview.tag) :]
    return preview.replace(tag=tag, value=value.SerializeToString())
