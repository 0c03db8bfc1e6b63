"""Indexing and lookup: from event files to summaries.

Users get a `Reader`. The rest of the package lists and selects with a `LogReader`, and streams a
selection through its `View` and a summary through its `Body`.
"""

from summarystore._read.body import Body
from summarystore._read.growth import Growth
from summarystore._read.log_reader import LogReader, log_of
from summarystore._read.loss import Loss
from summarystore._read.readahead import expecting
from summarystore._read.reader import Reader
from summarystore._read.status import RunStatus
from summarystore._read.summary import Summary, body_of, place_of
from summarystore._read.tag_info import TagInfo
from summarystore._read.view import View

__all__ = [
    "Body",
    "Growth",
    "LogReader",
    "Loss",
    "Reader",
    "RunStatus",
    "Summary",
    "TagInfo",
    "View",
    "body_of",
    "expecting",
    "log_of",
    "place_of",
]
