"""Reads logs: from event files to summaries, curves, items and statistics.

Start at reader.py, which says how a read goes through the other files. Users get a `Reader`. The
commands open one with `open_log`, choose part of it with `reader.log.select(selection)`, and pass
the resulting `SelectedRows` to the functions that are exported here.
"""

from summarystore._read import grouping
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
from summarystore._read.items import Items, list_items
from summarystore._read.losses import TORN, Loss
from summarystore._read.measures import list_summaries, statistics_blocks
from summarystore._read.reader import Reader, open_log
from summarystore._read.run_index import RunIndex
from summarystore._read.runs import OpenLog, RunStatus, check_selection
from summarystore._read.scalars import ScalarBlock, first_scalar, scalar_blocks, scalar_count
from summarystore._read.selection import (
    At,
    Patterns,
    SelectedRows,
    Selection,
    Steps,
    matches,
    require_matches,
    spread,
)
from summarystore._read.statistics import statistics_positions
from summarystore._read.summary import Summaries, Summary, body_of, place_of
from summarystore._read.where import composed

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
    "OpenLog",
    "Patterns",
    "Reader",
    "RunIndex",
    "RunStatus",
    "ScalarBlock",
    "SelectedRows",
    "Selection",
    "Steps",
    "Summaries",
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
    "list_items",
    "list_summaries",
    "matches",
    "open_log",
    "place_of",
    "require_matches",
    "saved_bytes",
    "scalar_blocks",
    "scalar_count",
    "spread",
    "statistics_blocks",
    "statistics_positions",
    "torn_calls",
]
