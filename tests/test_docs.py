"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import summarystore as ss
from support.docs import PAGES, ROOT, examples, run


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path):
    run(examples(page), tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = Path(page.parent, path) if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_api_page_covers_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in ss.__all__ if not re.search(rf"`(ss\.)?{name}\b", text)] == []
