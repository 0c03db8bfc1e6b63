"""`summarystore nans`: where each run first held a NaN or Inf, from stored statistics alone."""

from __future__ import annotations

import dataclasses
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from summarystore._cli import arguments, results
from summarystore._cli.results import Exit
from summarystore._cli.terminal import count, tag_at

if TYPE_CHECKING:
    from summarystore._read import LogReader, Summary, TagInfo, View
    from summarystore._read.selection import Selection

Diagnosis = dict[str, Any]

_MAX_TAGS_SHOWN = 20
_MAX_ON_A_LINE = 5


def add_to(commands: arguments.Commands) -> None:
    parser = arguments.command(
        commands,
        "nans",
        _execute,
        "find the first NaN or Inf of each run",
        "Names the step, tag, layer and index, first in the order in which the step ran,\n"
        "and the place and step where magnitudes began to grow.",
    )
    arguments.add_filters(parser, only={"--run", "--tag", "--exclude", "--steps", "--current"})


def _execute(options: Namespace) -> Exit:
    reader, selection = arguments.open_source(options), arguments.selection(options)
    diagnoses = [_find(reader, view, selection) for view in selection.views(reader).values()]
    losses = selection.relevant(reader.losses)
    return results.show(options, {"runs": diagnoses}, _lines(diagnoses), losses)


def _find(reader: LogReader, view: View, selection: Selection) -> Diagnosis:
    from summarystore._read import growth

    first, began = view.first_nonfinite(), growth.find(view)
    passed_over = _passed_over(reader.notes(view.run))
    return {
        "run": view.run,
        "step": first[0].step if first else None,
        "first": list(map(_describe, first)),
        "abandoned": bool(first) and view.is_abandoned(first[0]),
        "growth": began and dataclasses.asdict(began),
        "written_with": _written_with(reader, first[0]) if first else {},
        "nonfinite_summaries": _count_nonfinite(view.infos),
        "passed_over": [site for site in passed_over if any(map(selection.has_tag, site["tags"]))],
    }


def _count_nonfinite(infos: Iterable[TagInfo]) -> int:
    """A write that stored both an array and its statistics counts once."""
    from summarystore._kinds import STATISTICS

    rows: Counter[str] = Counter()
    arrays: Counter[str] = Counter()
    for info in infos:
        (rows if info.kind == STATISTICS else arrays)[info.tag] += info.nonfinite
    return (rows | arrays).total()


def _describe(summary: Summary) -> dict[str, Any]:
    stats = summary.stats
    assert stats is not None
    index = stats.first_nonfinite
    item = index[0] if summary.batch and index else 0
    shape, dtype = summary.shape, summary.dtype.name
    if summary.source_shape is not None:  # The statistics are those of what was reduced.
        shape = (*shape[: summary.batch], *summary.source_shape)
        dtype = str(summary.source_dtype)
    return {
        "tag": summary.tag,
        "at": summary.at,
        "kind": summary.kind,
        "dtype": dtype,
        "shape": shape,
        "index": index,
        "name": summary.names[item] if summary.names else None,
        "nan_count": stats.nan_count,
        "inf_count": stats.inf_count,
    }


def _written_with(reader: LogReader, culprit: Summary) -> dict[str, Any]:
    """Returns the finite scalars of the same call, such as the index of a scanned layer."""
    from summarystore._kinds import SCALAR

    if not culprit.order:
        return {}
    scalars = reader.summaries(culprit.run, steps=culprit.step, kind=SCALAR)
    same_call = (s for s in scalars if s.call == culprit.call)
    values = {s.tag: s.read().item() for s in same_call if s.complete and s.dtype.itemsize <= 8}
    return {tag: value for tag, value in values.items() if math.isfinite(value)}


def _passed_over(notes: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Adds up, for each call of `write`, the non-finite steps beyond its `max_nonfinite`."""
    # A set, because every host of a job notes the same steps.
    spans: dict[tuple[str, ...], set[tuple[Any, ...]]] = {}
    for note in notes:
        tags, span = note.get("tags"), tuple(map(note.get, ("count", "first_step", "last_step")))
        is_sound = isinstance(tags, list) and all(type(number) is int for number in span)
        if note.get("event") == "passed_over" and is_sound:
            spans.setdefault(tuple(map(str, note["tags"])), set()).add(span)
    return [
        {
            "tags": tags,
            "count": sum(steps for steps, _, _ in noted),
            "first_step": min(first for _, first, _ in noted),
            "last_step": max(last for _, _, last in noted),
        }
        for tags, noted in spans.items()
    ]


def _lines(diagnoses: Sequence[Diagnosis]) -> Iterator[str]:
    affected = [
        diagnosis for diagnosis in diagnoses if diagnosis["first"] or diagnosis["passed_over"]
    ]
    for diagnosis in affected:
        yield from _run_lines(diagnosis)
    if not affected:
        yield f"No NaN or Inf was recorded in {count(len(diagnoses), 'run')}."
    elif len(affected) < len(diagnoses):
        yield f"None in {count(len(diagnoses) - len(affected), 'other run')}."


def _run_lines(diagnosis: Diagnosis) -> Iterator[str]:
    run, first = f"Run {diagnosis['run']!r}", diagnosis["first"]
    if not first:
        yield f"{run}: no recorded value holds a NaN or Inf."
    else:
        tie = f", in one of {len(first):,} tags whose order is not known" if len(first) > 1 else ""
        yield f"{run}: first NaN or Inf at step {diagnosis['step']}{tie}"
        yield from (f"  {_value_line(value)}" for value in first[:_MAX_TAGS_SHOWN])
        if len(first) > _MAX_TAGS_SHOWN:
            yield f"  and {len(first) - _MAX_TAGS_SHOWN:,} more, which --json lists"
    if diagnosis["abandoned"]:
        yield "  A restart abandoned this step; --current leaves it out."
    if began := diagnosis["growth"]:
        yield (
            f"  Growing since step {began['step']}: {tag_at(began['tag'], began['at'])}, "
            f"whose largest magnitude went from {began['before']:.3g} to {began['after']:.3g}"
        )
    if beside := [f"{tag} = {value}" for tag, value in diagnosis["written_with"].items()]:
        yield f"  Written with it: {_some(beside)}"
    if later := diagnosis["nonfinite_summaries"] - len(first):
        yield f"  NaN or Inf is also in {count(later, 'later summary', 'later summaries')}."
    for site in diagnosis["passed_over"][:_MAX_TAGS_SHOWN]:
        yield (
            f"  Passed over, beyond max_nonfinite: {count(site['count'], 'non-finite step')} "
            f"from {site['first_step']} to {site['last_step']} of {_some(site['tags'])}"
        )
    if (hidden := len(diagnosis["passed_over"]) - _MAX_TAGS_SHOWN) > 0:
        yield f"  {count(hidden, 'more write')} passed over steps too, which --json lists."


def _some(texts: Sequence[str]) -> str:
    return ", ".join(texts[:_MAX_ON_A_LINE]) + (", ..." if len(texts) > _MAX_ON_A_LINE else "")


def _value_line(value: Mapping[str, Any]) -> str:
    where = tag_at(value["tag"], value["at"])
    if not value["shape"]:
        return f"{where}: {'NaN' if value['nan_count'] else 'Inf'} ({value['dtype']})"
    if value["index"] is not None:
        where += f"{',' if value['at'] else ''} at index {list(value['index'])}"
    name = "" if value["name"] is None else f" (item {value['name']!r})"
    return (
        f"{where}{name}: {value['nan_count']:,} NaN and {value['inf_count']:,} Inf among "
        f"{count(math.prod(value['shape']), 'value')} of {value['dtype']}{list(value['shape'])}"
    )
