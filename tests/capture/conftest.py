import jax
import pytest

import summarystore as ss


@pytest.fixture
def recorded(read):
    """Gives each tag's arrays in the order of writing."""

    def recorded():
        reader = read()
        return {tag: [s.read() for s in reader.summaries(tag=tag)] for tag in reader.tags()}

    return recorded


@pytest.fixture(params=["jax.jit", "ss.jit"])
def compile(request):
    return jax.jit if request.param == "jax.jit" else ss.jit
