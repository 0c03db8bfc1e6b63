"""A few seeded rounds of tools/kill_test.py."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools/kill_test.py"

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("signal", ["KILL", "TERM"])
def test_no_acknowledged_summary_is_lost_or_wrong_after_a_kill(signal):
    command = [sys.executable, TOOL, "--kills=4", f"--signal={signal}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| 0 | 0 | 0 |\n") == 2


def test_a_job_that_resumes_after_each_kill_ends_with_every_input_once():
    command = [sys.executable, TOOL, "--kills=3", "--resume"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| 160 | 0 | 0 | 0 | 0 |\n") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="Sets another process's limits")
def test_all_that_write_accepted_is_there_after_an_outage_or_a_full_disk():
    command = [sys.executable, TOOL, "--kills=1", "--outage"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| 0 | 0 | 0 |\n") == 2
