"""TEMPORARY: use files."""

from summarystore._read.files import expecting  # noqa: F401
