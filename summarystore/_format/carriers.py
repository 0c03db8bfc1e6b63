"""TEMPORARY: use wire."""

from summarystore._format.wire import *  # noqa: F403
