"""Indexing and lookup: from event files to summaries.

Users get a `Reader`. The rest of the package lists and selects with a `LogReader`, and streams a
selection through its `View` and a summary through its `Body`.
"""

from summarystore._read import grouping
from summarystore._read.body import Body
from summarystore._read.growth import Growth
from summarystore._read.growth import find as find_growth
from summarystore._read.interim import (
    check_selection,
    describe,
    distinct_steps,
    first_nonfinite,
    first_scalar,
    incomplete_summaries,
    is_abandoned,
    last_summaries,
    list_items,
    list_summaries,
    scalar_blocks,
    scalar_count,
    statistics_blocks,
    statistics_positions,
    torn_calls,
)
from summarystore._read.log import OpenLog
from summarystore._read.log_reader import LogReader, log_of
from summarystore._read.loss import TORN, Loss
from summarystore._read.measures import Columns
from summarystore._read.readahead import expecting
from summarystore._read.reader import Reader
from summarystore._read.run import Run as RunIndex
from summarystore._read.scalars import ScalarBlock
from summarystore._read.selection import (
    Patterns,
    Selection,
    Steps,
    matches,
    require_matches,
    spread,
)
from summarystore._read.sequences import Items, Summaries
from summarystore._read.source import open_log
from summarystore._read.status import RunStatus
from summarystore._read.summary import Summary, body_of, place_of
from summarystore._read.tag_info import TagInfo
from summarystore._read.view import View
from summarystore._read.view import View as SelectedRows
from summarystore._read.where import composed

__all__ = [
    "TORN",
    "Body",
    "Columns",
    "Growth",
    "Items",
    "LogReader",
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
    "View",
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
    "log_of",
    "matches",
    "open_log",
    "place_of",
    "require_matches",
    "scalar_blocks",
    "scalar_count",
    "spread",
    "statistics_blocks",
    "statistics_positions",
    "torn_calls",
]
