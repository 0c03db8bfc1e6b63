"""The two ways in which a write leaves a compiled program, and marks that choose among them.

A test in tests/jax_contexts runs twice: once with `jit` meaning `jax.jit`, whose writes are
callbacks, and once with it meaning `summarystore.jit`, whose writes are outputs. Compiling is what
these tests spend their time on, so the marks here leave out the runs that would show nothing new.
"""

import os

import jax
import pytest

import summarystore as ss
from support import missing

WAYS = ["callbacks", "outputs"]

# For a script in a process of its own.
SOURCE = 'jit = lambda *a, **k: (ss if os.environ["WAY"] == "outputs" else jax).jit(*a, **k)'


def as_outputs():
    return os.environ["WAY"] == "outputs"


def jit(function, **options):
    return (ss if as_outputs() else jax).jit(function, **options)


def devices(count):
    """The first devices. The CPU has eight virtual ones, and an accelerator may have too few."""
    if jax.device_count() < count:
        missing(f"A backend with {count} devices")
    return jax.devices()[:count]


def cases(name, *, both=(), once=()):
    """Parametrizes the argument `name` by dicts from a case's id to its value.

    The cases in `both` run in both ways. The way has no bearing on those in `once`.
    """
    runs = [pytest.param(way, both[key], id=f"{way}-{key}") for key in both for way in WAYS]
    runs += [pytest.param(WAYS[0], once[key], id=key) for key in once]
    return pytest.mark.parametrize(("way", name), runs, indirect=["way"])


def listed(names, runs):
    """Parametrizes the way and the arguments `names` by runs that each begin with a way."""
    return pytest.mark.parametrize(("way", *names), runs, indirect=["way"])


# For a test on which the way has no bearing.
once = pytest.mark.parametrize("way", WAYS[:1], indirect=True, ids=["once"])

# Gives a test the argument `outer`, which compiles a function in either way, or leaves it as it is.
compiled_and_eager = cases("outer", both={"jit": jit}, once={"eager": lambda f: f})
