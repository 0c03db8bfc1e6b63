"""Reads logs: from event files to summaries, curves, items and statistics.

Start at reader.py, which says how a read goes through the other files. Users get a `Reader`. The
commands open one with `open_log`, choose part of it with `reader.log.select(selection)`, and pass
the resulting `SelectedRows` to the functions that are exported here.
"""

from summarystore._read import grouping
from summarystore._read.blocks import statistics_positions
from summarystore._read.body import Body
from summarystore._read.contents import (
    TagInfo,
    describe,
    distinct_steps,
    first_nonfinite,
    incomplete_summaries,
    is_abandoned,
    last_summaries,
    saved_bytes,
    torn_calls,
)
from summarystore._read.files import expecting
from summarystore._read.findings import Finding, Findings, Growth, find_growth
from summarystore._read.grouping import Columns
from summarystore._read.items import Items
from summarystore._read.lookup import check_selection
from summarystore._read.losses import TORN, Loss
from summarystore._read.patterns import Patterns, listed, matches, require_matches
from summarystore._read.reader import Reader, open_log
from summarystore._read.rows import SelectedRows, select, spread
from summarystore._read.run_index import RunIndex
from summarystore._read.scalars import first_scalar, scalar_blocks
from summarystore._read.selection import At, Selection, Steps, relevant, takes_whole_runs
from summarystore._read.statistics import list_summaries, statistics_blocks
from summarystore._read.status import RunStatus
from summarystore._read.summary import Summary, body_of, place_of
from summarystore._read.where import composed, named

__all__ = [
    "TORN",
    "At",
    "Body",
    "Columns",
    "Finding",
    "Findings",
    "Growth",
    "Items",
    "Loss",
    "Patterns",
    "Reader",
    "RunIndex",
    "RunStatus",
    "SelectedRows",
    "Selection",
    "Steps",
    "Summary",
    "TagInfo",
    "body_of",
    "check_selection",
    "composed",
    "describe",
    "distinct_steps",
    "expecting",
    "find_growth",
    "first_nonfinite",
    "first_scalar",
    "grouping",
    "incomplete_summaries",
    "is_abandoned",
    "last_summaries",
    "list_summaries",
    "listed",
    "matches",
    "named",
    "open_log",
    "place_of",
    "relevant",
    "require_matches",
    "saved_bytes",
    "scalar_blocks",
    "select",
    "spread",
    "statistics_blocks",
    "statistics_positions",
    "takes_whole_runs",
    "torn_calls",
]
