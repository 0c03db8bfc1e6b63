"""What a reader gives a notebook: a data frame of curves, and a table of itself in HTML."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from summarystore._read import scalars
from summarystore._read.contents import TagInfo
from summarystore._read.losses import Loss
from summarystore._read.run_index import RunIndex
from summarystore._read.selection import Selection

if TYPE_CHECKING:
    import pandas as pd

_HEADINGS = "run", "tag", "kind", "count", "steps", "bytes", "NaN or Inf"
_MAX_ROWS = 60
_MAX_LOSSES = 5


def frame(runs: Sequence[RunIndex], selection: Selection) -> pd.DataFrame:
    """Return the curves whose own name, or whose tag, the selection has."""
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError(
            "Reader.frame needs pandas: pip install 'summarystore[pandas]'. Reader.scalars gives "
            "the same numbers without it."
        ) from error
    blocks, of_runs = [], [np.zeros(0, object)]
    for index in runs:
        curves = index.cached(scalars.Curves)
        names = set(filter(selection.has_tag, curves.tags_of))
        names.update(*(curves.of_tag[tag] for tag in filter(selection.has_tag, curves.of_tag)))
        tags = {tag for name in names for tag in curves.tags_of[name]}
        has_others = any(name not in names for tag in tags for name in curves.of_tag[tag])
        for block in scalars.scalar_blocks(Selection(current=selection.current).rows(index, tags)):
            if has_others:
                block = block.take(np.array([tag in names for tag in block.tags], bool))
            blocks.append(block)
            of_runs.append(np.full(len(block.tags), index.name, object))
    names_column = np.concatenate([of_runs[0], *(block.tags for block in blocks)])
    columns = {"run": np.concatenate(of_runs), "tag": names_column}
    return pd.DataFrame({**columns, **scalars.as_columns(blocks)})


def table(title: str, infos: Iterable[TagInfo], losses: Sequence[Loss]) -> str:
    """Return HTML in which every name is text."""
    shown = list(itertools.islice(infos, _MAX_ROWS + 1))
    rows = "".join(_row("td", _cells(info)) for info in shown[:_MAX_ROWS])
    notes = []
    if len(shown) > _MAX_ROWS:
        notes.append(f"Only the first {_MAX_ROWS} are shown; describe() gives all.")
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
