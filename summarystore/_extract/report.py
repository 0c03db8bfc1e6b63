"""TEMPORARY: use summarystore._extract."""

from summarystore._extract.extraction import BlockedError

__all__ = ["BlockedError"]
