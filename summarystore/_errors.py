"""The errors that the package raises for reasons other than a wrong call."""

from typing import Any


class SummaryStoreError(Exception):
    """Storage failed, or a log cannot be used as asked."""

    __module__ = "summarystore"


class CorruptDataError(SummaryStoreError):
    """The value that was read is damaged, or part of it is missing."""

    __module__ = "summarystore"

    loss: Any = None
    """The `Loss` behind the error, where it is known."""
