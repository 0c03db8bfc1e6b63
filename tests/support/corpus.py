"""Real logs from other writers, with the right answers. They lie beside the checkout."""

import json
from pathlib import Path

import pytest

from support import missing

ROOT = Path(__file__).resolve().parents[3] / "shared" / "corpus"
CASES = [
    path.parent.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("*/*/expected.json"))
]

each_case = pytest.mark.parametrize("case", CASES or ["absent"])


def logdir(case: str) -> Path:
    if not CASES:
        missing(f"the corpus at {ROOT}")
    return ROOT / case / "logdir"


def expected(case: str) -> dict:
    return json.loads((logdir(case).parent / "expected.json").read_text(encoding="utf-8"))
