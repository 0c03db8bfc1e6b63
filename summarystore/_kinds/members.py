"""TEMPORARY: use the same names from `summarystore._kinds`."""

from summarystore._kinds.protocol import BOXES, FIELDS, IDS, MASKS, SIZES  # noqa: F401
