"""What a reader gives a notebook: a data frame of scalars, and a table of itself."""

import html
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from summarystore._read import lookup, scalars
from summarystore._read.filters import Filter
from summarystore._read.loss import Loss
from summarystore._read.run import Run
from summarystore._read.tag_info import TagInfo
from summarystore._read.view import View

_HEADINGS = "run", "tag", "kind", "count", "steps", "bytes", "NaN or Inf"
_MAX_ROWS = 60
_MAX_LOSSES = 5


def frame(runs: Sequence[Run], patterns: Collection[str], *, current: bool) -> Any:
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError(
            "Reader.frame needs pandas: pip install 'summarystore[pandas]'. Reader.scalars gives "
            "the same numbers without it."
        ) from error
    blocks, of_runs = [], [np.zeros(0, object)]
    for run in runs:
        curves = run.curves
        names = set(lookup.matching(curves.tags_of, patterns))
        names.update(*(curves.of_tag[tag] for tag in lookup.matching(curves.of_tag, patterns)))
        tags = {tag for name in names for tag in curves.tags_of[name]}
        has_others = any(name not in names for tag in tags for name in curves.of_tag[tag])
        for block in View(run, Filter(tags, current=current)).scalar_blocks():
            if has_others:
                block = scalars.take(block, np.array([tag in names for tag in block.tags], bool))
            blocks.append(block)
            of_runs.append(np.full(len(block.tags), run.name, object))
    names_column = np.concatenate([of_runs[0], *(block.tags for block in blocks)])
    columns = {"run": np.concatenate(of_runs), "tag": names_column}
    return pd.DataFrame({**columns, **scalars.columns(blocks)})


def table(title: str, infos: Iterable[TagInfo], losses: Sequence[Loss]) -> str:
    """HTML in which every name is text."""
    shown = list(itertools.islice(infos, _MAX_ROWS + 1))
    rows = "".join(_row("td", _cells(info)) for info in shown[:_MAX_ROWS])
    notes = [f"Only the first {_MAX_ROWS} are shown; describe() gives all."] * (
        len(shown) > _MAX_ROWS
    )
    notes += [f"Lost: {loss}" for loss in losses[:_MAX_LOSSES]]
    return (
        f"<p><b>{_text(title)}</b></p><table><thead>{_row('th', _HEADINGS)}</thead>"
        f"<tbody>{rows}</tbody></table>{''.join(f'<p>{_text(note)}</p>' for note in notes)}"
    )


def _cells(info: TagInfo) -> list[str]:
    first, last = info.first_step, info.last_step
    steps = str(first) if first == last else f"{first} to {last}"
    counts = f"{info.count:,}", steps, f"{info.size_bytes:,}", f"{info.nonfinite or ''}"
    return [info.run, info.tag, info.kind, *counts]


def _row(element: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{element}>{_text(cell)}</{element}>" for cell in cells) + "</tr>"


def _text(text: str) -> str:
    """Jupyter would typeset what stands between dollar signs, unless they are in separate nodes."""
    return html.escape(text.encode(errors="backslashreplace").decode()).replace(
        "$", "<span>$</span>"
    )
