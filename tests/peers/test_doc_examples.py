"""The manual's examples that need TensorFlow, torch or CLU."""

import pytest

from support.docs import PAGES, check, examples

pytestmark = pytest.mark.peers


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p, peers=True)[0]], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    check(*examples(page, peers=True), tmp_path)
