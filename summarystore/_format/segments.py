"""TEMPORARY: use index."""

from summarystore._format.index import MAX_LINKS, ROUND, parse_name  # noqa: F401
