"""The example in which a transformer diverges."""

import subprocess
import sys

import numpy as np
import pytest

import summarystore as ss
from support.docs import ROOT


@pytest.mark.slow
def test_nans_and_diff_name_the_layer_whose_scores_overflowed(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # It runs as a user's program does, with XLA's defaults.
    command = [sys.executable, ROOT / "examples/diverge.py", "--output", tmp_path]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    (folder,) = tmp_path.iterdir()
    diverged, limited = ss.Reader(folder / "diverged"), ss.Reader(folder / "limited")
    assert limited.first_nonfinite() == []

    scores = diverged.statistics("act/blocks/attention/scores")
    is_large = np.maximum(scores["max"], -scores["min"]) >= 40
    large = set(zip(scores["step"][is_large], scores["at"][is_large, 0], strict=True))
    firsts = diverged.first_nonfinite()[0], ss.diff(folder / "diverged", folder / "limited")[0]
    for first, answer in zip(firsts, printed.split("\n$ ")[1:], strict=True):
        assert first.tag.startswith("act/blocks/attention")
        assert (first.step, *first.at) in large
        assert f"{first.tag} at layer {first.at[0]}" in answer
