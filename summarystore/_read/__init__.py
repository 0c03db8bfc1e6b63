"""Reads logs: from event files to summaries, curves, items and statistics.

Start at reader.py, which follows one read through the files that it needs. The others are these:

- Selecting: selection.py says what is wanted, with patterns.py for globs and where.py for the
  fields of items. restarts.py says what a restart abandoned, and renames.py reads `OLD=NEW`.
- Results: scalars.py, items.py, tree.py, status.py and notebook.py. contents.py describes a
  selection as a whole, and losses.py its damage.
- Statistics: tallies.py finds their blocks, blocks.py reads them, and statistics.py merges their
  rows with the measures of arrays.
- `check` and `nans`: places.py makes a track of each tag and layer, rules.py and nonfinite.py judge
  the tracks, and findings.py joins what they find into events.
- Files without a usable index: scanner.py, which has scalar_scan.py read the scalars in bulk.
- What other tools wrote: foreign.py, embeddings.py and sidecars.py.
- Used throughout: files.py fetches bytes, body.py is what a `Summary` asks of any stored form,
  grouping.py works on columns, and slicing.py takes a numpy index apart.

Only the public names are exported here. The commands open a log with `reader.open_log`, choose part
of it with `reader.log.select(selection)`, and pass the `SelectedRows` to these files' functions.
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
