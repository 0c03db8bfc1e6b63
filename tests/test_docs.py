"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import summarystore as ss
from support.docs import PAGES, ROOT, check, examples


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)[0]], ids=lambda p: p.name)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path):
    check(*examples(page), tmp_path)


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


def test_the_reference_pages_are_those_that_the_code_gives():
    done = subprocess.run(
        [sys.executable, ROOT / "tools/reference.py", "--check"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def public_callables():
    for name in ss.__all__:
        value = getattr(ss, name)
        if not inspect.isclass(value) or inspect.isfunction(vars(value).get("__init__")):
            yield name, value
        if inspect.isclass(value) and (value is ss.Kind or not issubclass(value, ss.Kind)):
            for member, function in inspect.getmembers(value, inspect.isfunction):
                if not member.startswith("_"):
                    yield f"{name}.{member}", function


def test_every_public_argument_is_in_its_docstring():
    missing = [
        f"{name}({argument})"
        for name, value in public_callables()
        for argument in inspect.signature(value).parameters
        if argument != "self" and not argument.startswith("_")
        if not re.search(rf"\b{argument}\b", inspect.getdoc(value) or "")
    ]
    assert missing == []


def test_the_readme_leads_to_every_page():
    links = re.findall(r"\]\(([^)#]+\.md)\)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert {ROOT / link for link in links} == set(PAGES) - {ROOT / "README.md"}
