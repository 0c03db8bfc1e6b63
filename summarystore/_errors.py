"""The errors that the package raises for reasons other than a wrong call."""

import warnings
from typing import Any


class SummaryStoreError(Exception):
    """Storage failed, or a log cannot be used as asked."""

    __module__ = "summarystore"


class CorruptDataError(SummaryStoreError):
    """The value that was read is damaged, or part of it is missing."""

    __module__ = "summarystore"

    loss: Any = None
    """The `Loss` behind the error, where it is known."""


def warn(message: str) -> None:
    """Warns without ever raising, which inside a JAX callback would fail the step."""
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        import logging  # Slow to import, and the command starts without it.

        logging.getLogger("summarystore").warning(message)
