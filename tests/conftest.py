import collections
import gc
import importlib.metadata
import os

import pytest

# The tests compile thousands of tiny programs and run each a few times, so they ask XLA for machine
# code that is quick to make. Fusion and partitioning, which decide what a program does, stay on.
_XLA_FLAGS = [
    "--xla_force_host_platform_device_count=8",
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
# This halves the time again. Later versions lack the flag, and an unknown flag ends the process.
if any(
    found.version.startswith(("0.8.", "0.9.", "0.10."))
    for found in importlib.metadata.distributions(name="jaxlib")
):
    _XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")

# Both must be set before jax starts.
os.environ.setdefault("XLA_FLAGS", " ".join(_XLA_FLAGS))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

pytest_plugins = ["support.buckets", "support.writing"]


def pytest_addoption(parser):
    parser.addoption("--firefox", action="store_true", help="test the tab in Firefox, not Chromium")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides what was imported from the garbage collector, which takes 0.4 s to go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """On several cores, starts the longest files first, so that none is left to run alone."""
    if hasattr(config, "workerinput"):
        slow = collections.Counter(item.path for item in items if item.get_closest_marker("slow"))
        every = collections.Counter(item.path for item in items)
        items.sort(key=lambda item: (-slow[item.path], -every[item.path], item.path))
