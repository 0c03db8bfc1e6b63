"""Servers, files and other real parts that several test modules share."""

import os

import pytest


def missing(what):
    """Skips the test for want of `what`, except in CI, where everything must be present."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI runs every test")
    pytest.skip(f"{what} is missing")
