"""The example in which a transformer diverges, and `check` and `explain` say why."""

import re
import subprocess
import sys

import numpy as np
import pytest

import summarystore as ss
from support.docs import ROOT


@pytest.mark.slow
def test_check_names_the_layer_whose_scores_overflowed_and_explain_the_line(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # It runs as a user's program does, with XLA's defaults.
    command = [sys.executable, ROOT / "examples/diverge.py", "--output", tmp_path]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    reader = ss.Reader(*tmp_path.iterdir())

    (finding,) = reader.check()
    assert finding.rule == "nonfinite"
    assert sorted(finding.kept) == [tag for tag in reader.tags() if tag.startswith("inputs/")] != []
    assert finding.tag.startswith("act/blocks/attention")
    scores = reader.statistics("act/blocks/attention/scores", steps=finding.step, at=finding.at)
    assert np.maximum(scores["max"], -scores["min"]) >= 40  # A gradient can overflow from 44.

    (layer,) = finding.at
    assert f"{finding.tag} at layer {layer}" in printed
    line = r"diverge.py:\d+ in Attention.__call__: weights /?= "
    assert re.search(rf"made the first Inf, .* at layer {layer}, .*\n .*{line}", printed)
    assert len(printed.splitlines()) < 24
