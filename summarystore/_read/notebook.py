"""What a reader gives a notebook: a data frame, and a table of itself in HTML."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from summarystore._read.contents import TagInfo
from summarystore._read.grouping import Columns, at_columns
from summarystore._read.losses import Loss

if TYPE_CHECKING:
    import pandas as pd

_HEADINGS = "run", "tag", "kind", "count", "steps", "bytes", "NaN or Inf"
_MAX_ROWS = 60
_MAX_LOSSES = 5


def frame(columns: Columns) -> pd.DataFrame:
    """Return the columns as a frame, with a matrix of `at` as a column for each loop."""
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError(
            "Reader.frame needs pandas: pip install 'summarystore[pandas]'. Reader.scalars and "
            "Reader.statistics give the same numbers without it."
        ) from error
    flat: Columns = {}
    for name, column in columns.items():
        flat |= at_columns(column) if name == "at" else {name: column}
    return pd.DataFrame(flat, copy=False)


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
