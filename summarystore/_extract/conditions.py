"""TEMPORARY: use Selection(where=...)."""

from summarystore._read.where import conditions as parse

__all__ = ["parse"]
