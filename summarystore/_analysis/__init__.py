"""Compares two logs."""

from summarystore._analysis.diffing import diff
from summarystore._analysis.results import Difference

__all__ = ["Difference", "diff"]
