"""Fixtures that give a test an open writer, and what it has stored so far."""

import numpy as np
import pytest

import summarystore as ss


@pytest.fixture
def writer(tmp_path):
    with ss.Writer(tmp_path) as writer:
        yield writer


@pytest.fixture
def read(writer, tmp_path):
    """Flushes, and gives a Reader of a log that has lost nothing."""

    def read():
        writer.flush()
        reader = ss.Reader(tmp_path)
        assert reader.losses == []
        return reader

    return read


@pytest.fixture
def stored(read):
    """Gives (step, value as nested lists) for every summary of a tag."""
    return lambda tag: [(s.step, np.asarray(s.read()).tolist()) for s in read().summaries(tag=tag)]
