"""Queueing and ordering: from a call of `write` to durable records."""

from summarystore._writer.writer import Writer

__all__ = ["Writer"]
