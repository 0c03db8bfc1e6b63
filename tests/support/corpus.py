"""Real logs from other writers, with the right answers. They lie beside the checkout."""

import json
from pathlib import Path

import pytest

from support import SHARED, missing_from_shared

ROOT = SHARED / "corpus"
CASES = [
    path.parent.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("*/*/expected.json"))
]

each_case = pytest.mark.parametrize("case", CASES or ["absent"])
_LARGE = {"public/keras-tf2-histograms"}
each_case_with_large_ones_slow = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.slow] if case in _LARGE else [])
        for case in CASES or ["absent"]
    ],
)


def logdir(case: str) -> Path:
    if not CASES:
        missing_from_shared("the corpus")
    return ROOT / case / "logdir"


def expected(case: str) -> dict:
    return json.loads((logdir(case).parent / "expected.json").read_text(encoding="utf-8"))
