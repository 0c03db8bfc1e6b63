"""TEMPORARY: use embeddings."""

from summarystore._read.embeddings import ProjectorFile  # noqa: F401
