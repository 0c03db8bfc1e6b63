"""TEMPORARY: use projector.Labels."""

from summarystore._foreign.projector import Labels  # noqa: F401
