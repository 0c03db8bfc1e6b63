"""Writes docs/reference/api.md from the docstrings, and commands.md from the commands' `--help`.

Each fact then has one home, in the code. `tools/docs` runs this, and a test runs it with `--check`,
which exits with 1 if a committed page is stale.
"""

import argparse
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import summarystore as ss
from summarystore import _cli

FOLDER = Path(__file__).parents[1] / "docs/reference"
CHAPTERS = {
    "Writing": "Writer jit collect tap Sharded",
    "Kinds": "Tensor Image Audio Video Table Histogram File HParams",
    "Reading": "Reader Summary Stats Selection TagInfo RunStatus",
    "Finding what went wrong": "Finding Findings Growth explain Explanation",
    "Comparing": "diff Differences Difference ComparedWrite",
    "Extracting": "extract Report",
    "Other writers' interfaces": "SummaryWriter MetricWriter",
    "Adding a kind": "Kind Content Preview",
    "Errors and damage": "SummaryStoreError CorruptDataError Loss",
}
SECTION = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?:(?: {4}.*)?\n)+)", re.M
)
ENTRY = re.compile(r"^(\S[^:\n]*): ", re.M)


def api_page() -> Iterator[str]:
    listed = " ".join(CHAPTERS.values()).split()
    if unlisted := set(listed) ^ set(ss.__all__):
        sys.exit(f"CHAPTERS in {__file__} and summarystore.__all__ differ in {sorted(unlisted)}.")
    yield "# Python API"
    yield (
        "These names are the whole public API, after `import summarystore as ss`. Modules that "
        "start\nwith an underscore are private. `help(ss.Writer.write)` shows the same text as "
        "this page, which\n`tools/docs` makes from the docstrings."
    )
    rows = [
        f"| {title} | {', '.join(f'[`{name}`](#ss{name.lower()})' for name in names.split())} |"
        for title, names in CHAPTERS.items()
    ]
    yield "\n".join(["| For | Names |", "|---|---|", *rows])
    for title, names in CHAPTERS.items():
        yield f"## {title}"
        for name in names.split():
            yield from entry("###", f"ss.{name}", getattr(ss, name))
            for member, value in members(getattr(ss, name)):
                yield from entry("####", f"{name}.{member}", value)


def members(cls: Any) -> Iterator[tuple[str, Any]]:
    """Yield a class's methods and properties. Those of a built-in kind are described by `Kind`."""
    if not inspect.isclass(cls) or (issubclass(cls, ss.Kind) and cls is not ss.Kind):
        return
    for base in cls.__mro__:
        for name, value in vars(base).items() if base.__module__.startswith("summarystore") else ():
            is_member = inspect.isroutine(value) or isinstance(value, property)
            if (
                is_member
                and not name.startswith("_")
                and inspect.getattr_static(cls, name) is value
            ):
                yield name, getattr(cls, name)


def entry(level: str, name: str, value: Any) -> Iterator[str]:
    text = inspect.getdoc(value)
    if not text:
        sys.exit(f"{name} is public, and needs a docstring.")
    yield f"{level} `{name}`"
    if inspect.isfunction(value) or inspect.ismethod(value) or "\nArgs:" in text:
        call = textwrap.fill(name + signature(value), 100, subsequent_indent="    ")
        yield f"```text\n{call}\n```"
    yield SECTION.sub(section, text + "\n").strip()


def signature(value: Any) -> str:
    """Return the signature without its types, which the entries under `Args` give in words."""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(value).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return str(inspect.Signature(bare))


def section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title.startswith("Example"):
        return f"{body}\n\n"
    if title in ("Returns", "Yields") or not ENTRY.match(body):
        return f"**{title}:** {body}\n\n"
    items = ENTRY.sub(r"- `\1`: ", body).replace("\n    ", "\n  ")
    return f"**{title}:**\n\n{items}\n\n"


def commands_page() -> Iterator[str]:
    os.environ["COLUMNS"] = "100"
    parser = _cli.make_parser()
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    yield "# Commands"
    yield (
        "`python -m summarystore` is the same command. This page is what `--help` prints, and "
        "`tools/docs`\nmakes it from the parsers."
    )
    yield f"```text\n{parser.format_help()}```"
    for name, command in commands.choices.items():
        yield f"## {name}"
        yield f"```text\n{command.format_help()}```"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="only say whether a page is stale")
    check = parser.parse_args().check
    for name, parts in {"api.md": api_page(), "commands.md": commands_page()}.items():
        text, path = "\n\n".join(parts) + "\n", FOLDER / name
        if not check:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            sys.exit(f"docs/reference/{name} is stale. Run tools/docs, and commit the result.")


if __name__ == "__main__":
    main()
