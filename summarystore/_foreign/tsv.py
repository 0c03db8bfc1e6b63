"""TEMPORARY: use projector.Labels."""

from summarystore._foreign import projector


def Labels(columns: list[str], rows: list[list[str]]) -> projector.Labels:
    return projector.Labels(columns=columns, rows=rows)
