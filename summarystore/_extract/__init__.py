"""Turns a log into ordinary files. Start reading at `extraction.extract`.

`plan` lists the files that a selection comes to, with `choice` to choose among items and `names`
to give them paths. `listings` and `curves` add the tables, which through `earlier` keep the rows of
earlier extractions. Each of these files is a `planned.PlannedFile`. `worker` writes those that are
missing, through `destination`, and `manifest` records them. `csv_text` and `formats` make the bytes
that no kind makes.
"""

from summarystore._extract import csv_text
from summarystore._extract.extraction import SHARD_BYTES, BlockedError, Report, extract

__all__ = ["SHARD_BYTES", "BlockedError", "Report", "csv_text", "extract"]
