"""TEMPORARY: use summarystore._extract."""

from summarystore._extract.extraction import SHARD_BYTES

__all__ = ["SHARD_BYTES"]
