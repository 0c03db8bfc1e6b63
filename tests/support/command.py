"""Runs the `summarystore` command."""

import contextlib
import io
import json
import runpy
import sys
from typing import NamedTuple
from unittest import mock

COMMAND = [sys.executable, "-m", "summarystore"]


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    """Runs it in this process, as `python -m summarystore` does."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["summarystore", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        status = 0
        try:
            runpy.run_module("summarystore", run_name="__main__")
        except SystemExit as exit:
            status = exit.code
    return Result(status, out.getvalue(), err.getvalue())


def run_json(*arguments):
    """What it prints with `--json`, which must be strict JSON."""
    result = run(*arguments, "--json")
    assert result.out, result.err

    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(result.out, parse_constant=refuse)
