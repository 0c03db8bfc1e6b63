"""Writes what is intact and selected of a log as new event files. Start reading at `repair`.

`plan` decides from the index which values stay and in what order, and `copying` reads the old
files and writes the new ones.
"""

from summarystore._repair.repair import RepairReport, repair

__all__ = ["RepairReport", "repair"]
