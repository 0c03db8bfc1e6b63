"""Measures of work that, unlike time, are the same on a busy machine."""

import sys
from pathlib import Path

import pytest


def python_calls(work):
    """How many Python functions this thread calls during `work()`."""
    count, earlier = 0, sys.getprofile()

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(earlier)
    return count


def bytes_read():
    """How many bytes this process has read from files so far."""
    counters = Path("/proc/self/io")
    if not counters.exists():
        pytest.skip("Reads /proc")
    return int(counters.read_text().split("rchar:")[1].split()[0])
