"""TEMPORARY: use summarystore._repair."""

from summarystore._repair.repair import Edits

__all__ = ["Edits"]
