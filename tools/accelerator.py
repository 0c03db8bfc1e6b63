"""Runs the JAX tests and the benchmarks of a step on JAX's default backend, and prints a report.

`tools/test --accelerator` starts this. Only one process at a time can hold a TPU, so this one never
starts a backend, and each part runs in a process of its own.
"""

import collections
import contextlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[1]
LOG = Path(".cache/accelerator.log")

# Together these limits stay under ten minutes.
PROBE_SECS, TESTS_SECS, ONE_TEST_SECS, BENCHMARK_SECS = 30, 330, 60, 80
SHOWN_FAILURES = 10
REPORTED_PACKAGES = "jax", "jaxlib", "libtpu", "flax"  # With their plugins, as jax-cuda12-pjrt.

TESTS = ["tests/jax_contexts", "tests/capture", "tests/kinds/test_histogram.py"]
LEFT_OUT = [
    # These start JAX processes of their own.
    "tests/jax_contexts/test_hosts.py",
    "tests/jax_contexts/test_processes.py",
    "tests/jax_contexts/test_outputs.py::test_a_second_process_finds_both_programs",
    "tests/capture/test_example.py",
    # This needs scikit-image, which is large.
    "tests/jax_contexts/test_photos.py",
]
BENCHMARKS = {
    "A step that writes": ["outputs.py", "--leaves=100", "--turns=5", "--no-compile"],
    "Statistics of every module": ["watching.py", "--sizes=large", "--rounds=3", "--steps=5"],
}
PROBE = """
import jax, json
devices = jax.local_devices()
print(json.dumps([jax.default_backend(), len(devices), devices[0].device_kind]))
"""


class Tally:
    """A pytest plugin that counts the outcomes, and ends the run when its time is up."""

    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}
        self.failures: dict[str, str] = {}
        self.skips: collections.Counter[str] = collections.Counter()
        self.selected = 0
        self._deadline = time.monotonic() + TESTS_SECS

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.selected = len(ids)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.failures[report.nodeid] = _reason(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.failures.setdefault(report.nodeid, _reason(report))
        elif report.skipped and isinstance(report.longrepr, tuple):
            self.skips[report.longrepr[2].removeprefix("Skipped: ")] += 1
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome
        if time.monotonic() > self._deadline:
            pytest.exit("The time for the tests is up.")


def _reason(report: Any) -> str:
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message).strip().split("\n")[0][:160]
    return str(report.longrepr).strip().split("\n")[-1][:160]


def run_python(arguments: list[str], limit_secs: float) -> tuple[bool, str]:
    """Return whether a program ended well, and its output or else the reason."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, timeout=limit_secs
        )
    except subprocess.TimeoutExpired:
        return False, f"It did not end within {limit_secs} s."
    with LOG.open("a") as log:
        log.write(done.stdout + done.stderr)
    if done.returncode:
        last_line = done.stderr.strip().split("\n")[-1][:300]
        return False, f"It failed with status {done.returncode}: {last_line}"
    return True, done.stdout.strip()


@contextlib.contextmanager
def output_in_log() -> Iterator[None]:
    """Send this process's output to the log, and also the stacks of the workers that crash."""
    terminal = os.dup(2)
    with LOG.open("a", buffering=1) as log, contextlib.redirect_stdout(log):
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)


def describe_machine(backend: str, count: int, kind: str) -> list[str]:
    versions = {
        found.name: found.version
        for found in importlib.metadata.distributions()
        if (found.name or "").lower().replace("_", "-").split("-")[0] in REPORTED_PACKAGES
    }
    try:
        command = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        commit = ""
    devices = f"{backend}, {count} × {kind}"
    if backend == "cpu":
        devices = "the CPU. **JAX found no accelerator, so this says nothing about one.**"
    return [
        f"- Backend: {devices}",
        f"- Commit {commit or 'unknown'}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "- " + ", ".join(f"{name} {version}" for name, version in sorted(versions.items())),
    ]


def run_tests(backend: str, arguments: list[str]) -> tuple[bool, list[str]]:
    """Return whether no test failed, and the report's lines on them."""
    before = dict(os.environ)
    # The tests compare with numpy, which multiplies in full float32.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    if backend != "cpu":  # Otherwise tests/conftest.py would turn the compiler's optimisations off.
        os.environ.setdefault("XLA_FLAGS", "")
    os.environ.pop("CI", None)  # In CI a test fails if it lacks devices, and here it is skipped.
    # In a worker, a test that hangs or aborts the compiler fails alone, and the others go on.
    workers = 1 if backend == "tpu" else min(4, os.cpu_count() or 1)
    options = [f"--numprocesses={workers}", "--max-worker-restart=20", "-q"]
    options += ["-o", f"faulthandler_timeout={ONE_TEST_SECS}"]
    options += ["-o", "faulthandler_exit_on_timeout=true", "-o", f"testpaths={' '.join(TESTS)}"]
    options += [f"--deselect={name}" if "::" in name else f"--ignore={name}" for name in LEFT_OUT]
    tally = Tally()
    with output_in_log():
        status = pytest.main([*options, *arguments], plugins=[tally])
    os.environ.clear()
    os.environ.update(before)

    counts = collections.Counter(tally.outcomes.values())
    summary = (
        f"{counts['passed']} passed, {len(tally.failures)} failed, {counts['skipped']} skipped"
    )
    if (unreached := tally.selected - len(tally.outcomes)) > 0:
        summary += f", {unreached} not reached (the tests get {TESTS_SECS} s)"
    lines = [
        f"Tests: {summary}." if tally.outcomes else f"No test ran: pytest gave {status!r}.",
        "",
    ]
    lines += [f"- {count} skipped: {why}" for why, count in tally.skips.most_common(3)]
    failures = [f"- `{name}`: {why}" for name, why in tally.failures.items()]
    lines += failures[:SHOWN_FAILURES]
    if len(failures) > SHOWN_FAILURES:
        lines.append(f"- {len(failures) - SHOWN_FAILURES} more failures are in {LOG}.")
    return counts["passed"] > 0 and not failures, lines


def main() -> int:
    start = time.monotonic()
    os.chdir(ROOT)
    LOG.parent.mkdir(exist_ok=True)
    LOG.write_text("")
    # Otherwise the first process on a GPU takes most of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    is_good, found = run_python(["-c", PROBE], PROBE_SECS)
    if not is_good:
        sys.exit(f"JAX could not start its backend. {found} The details are in {LOG}.")
    backend, count, kind = json.loads(found.split("\n")[-1])
    report = ["### summarystore: `tools/test --accelerator`", ""]
    report += describe_machine(backend, count, kind)

    print(f"Running the tests on the {backend.upper()}. {LOG} has the details.", file=sys.stderr)
    is_good, lines = run_tests(backend, sys.argv[1:])
    report += ["", *lines]
    for title, (script, *options) in BENCHMARKS.items():
        print(f"Timing: {title}.", file=sys.stderr)
        has_ended, output = run_python([f"tools/bench/{script}", *options], BENCHMARK_SECS)
        is_good &= has_ended
        report += ["", f"**{title}**", "", output]
    report += ["", f"This took {time.monotonic() - start:.0f} s."]
    print("\n" + "\n".join(report).replace("\n\n\n", "\n\n"))
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
