"""Runs small programs in processes of their own, to see how they end."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

_PRELUDE = """\
import os, signal, sys, threading, time
import numpy as np
import summarystore as ss
logdir = sys.argv[1]
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


@contextlib.contextmanager
def started(script, *arguments):
    """Runs `script`, which finds its first argument in `logdir`, until the block ends."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, status=0):
    """Waits for the process to end with `status`, and returns its stdout and stderr."""
    output, errors = process.communicate(timeout=180)
    assert process.returncode == status, f"{process.returncode}\n{output}\n{errors}"
    return output, errors


def run(script, *arguments, status=0):
    with started(script, *arguments) as process:
        return finish(process, status)


def eventually(condition):
    """Waits for what another thread or process is to bring about."""
    deadline = time.perf_counter() + 120  # A test may stop `time.monotonic`.
    while not condition():
        assert time.perf_counter() < deadline, "It never happened"
        time.sleep(0.05)
