"""The manual's pages, and the examples in them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# The examples of these are fragments: those of docstrings, and lines to change when upgrading.
WITHOUT_PROGRAMS = [ROOT / "docs/reference/api.md", ROOT / "CHANGELOG.md"]

_BLOCK = re.compile(r"^(?:<!-- ([^\n]*?) -->\n+)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def examples(page, *, peers=False):
    """Return a page's examples as one program, and the output that the page shows for them.

    The program has the `python` blocks, and the commands of the `console` blocks. A `text` block
    after the comment `output` is what the example before it prints. A comment `not run: why` leaves
    a block out, and with `needs peers` it runs only beside TensorFlow, torch and CLU.
    """
    blocks = _BLOCK.findall(page.read_text(encoding="utf-8"))
    if page in WITHOUT_PROGRAMS or (peers and all(mark != "needs peers" for mark, *_ in blocks)):
        return "", []
    program, shown = [], []
    for mark, language, text in blocks:
        if mark == "output":
            shown.append(text)
        elif mark and not (peers and mark == "needs peers"):
            continue
        elif language == "python":
            program.append(text)
        elif language == "console":
            for command, output in _COMMAND.findall(text):
                words = [sys.executable, "-m", *shlex.split(command)]
                program.append(f"__import__('subprocess').run({words!r}, stderr=1)\n")
                shown.append(output)
    return "\n".join(program), shown


def check(program, shown, folder):
    """Run a page's program, which must succeed and print what the page shows."""
    (folder / "example.py").write_text(program, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-u", "example.py"], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for output in shown:
        assert _without_figures(output) in _without_figures(done.stdout), done.stdout


def _without_figures(text):
    """Sizes, line numbers and the digits of a float depend on the machine. Whole numbers stay."""
    figure = r"[\d.,]+ (B|KiB|MiB)\b|(?<=\.py:)\d+|-?\d+\.\d+(e[-+]\d+)?|\de[-+]\d+"
    return " ".join(re.sub(figure, "N", text).split())
