"""Indexing and lookup: from event files to summaries."""

from summarystore._reader.catalog import TagInfo
from summarystore._reader.loss import Loss
from summarystore._reader.reader import Reader
from summarystore._reader.summary import Summary

__all__ = ["Loss", "Reader", "Summary", "TagInfo"]
