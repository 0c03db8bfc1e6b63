"""Reads logs: from event files to summaries, curves, items and statistics.

Start at reader.py, which says how a read goes through the other files. Only the public names are
exported here. The commands open a log with `reader.open_log`, choose part of it with
`reader.log.select(selection)`, and pass the `SelectedRows` to the functions of the other files.
"""

from summarystore._read.contents import TagInfo
from summarystore._read.findings import Finding, Findings, Growth
from summarystore._read.losses import Loss
from summarystore._read.reader import Reader
from summarystore._read.selection import Selection
from summarystore._read.status import RunStatus
from summarystore._read.summary import Summary

__all__ = [
    "Finding",
    "Findings",
    "Growth",
    "Loss",
    "Reader",
    "RunStatus",
    "Selection",
    "Summary",
    "TagInfo",
]
