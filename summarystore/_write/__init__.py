"""Queueing and ordering: from a call of `write` to durable records."""

from summarystore._write.writer import Writer

__all__ = ["Writer"]
