"""The `summarystore` command: its arguments and its messages. The work is done by other packages.

A command's module has its name, except that `logs` has the three short ones: `ls`, `verify` and
`repair`. Each command is two functions: one declares it with `arguments`, and one runs it
and prints with `terminal`. To add one, write those two and list the first in `_COMMANDS`.

`--help` must be quick, so nothing here imports numpy until a command runs. That is why the other
packages are imported inside functions.
"""

import argparse
import os
import sys
from collections.abc import Sequence

import summarystore
from summarystore._cli import arguments, check, diff, extract, logs, nans, runs, terminal
from summarystore._cli.terminal import Exit
from summarystore._errors import SummaryStoreError

_COMMANDS = (
    extract.add_extract,
    logs.add_ls,
    logs.add_verify,
    logs.add_repair,
    check.add_check,
    nans.add_nans,
    diff.add_diff,
    runs.add_runs,
)
_DEBUG = "SUMMARYSTORE_DEBUG"

_EPILOG = """\
SOURCE is an event file, a folder tree or a URL such as gs://bucket/runs.

exit status:
  0  complete
  1  failed
  2  wrong usage
  3  finished, but data was damaged or missing
  4  there is a finding (check), or the logs differ (diff)

examples:
  summarystore ls logs
  summarystore extract logs out
  summarystore check logs"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Wrong usage raises SystemExit(2)."""
    options = argparse.Namespace(command=None)
    try:
        try:
            options = _parse(sys.argv[1:] if argv is None else argv)
            return options.execute(options)
        finally:
            terminal.write()  # This flushes what argparse printed, while a failure can be reported.
    except KeyboardInterrupt:
        resumes = " Run the same command to go on." if options.command == "extract" else ""
        terminal.complain(f"Interrupted.{resumes}")
        return Exit.INTERRUPTED
    except terminal.ReaderLeftError:
        return Exit.BROKEN_PIPE
    except Exception as error:
        if os.environ.get(_DEBUG):
            raise
        terminal.complain(_message(error))
        return Exit.FAILED


def _message(error: Exception) -> str:
    if isinstance(error, SummaryStoreError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Select less with --run or --tag, or use a larger machine."
    if isinstance(error, UnicodeEncodeError):
        return (
            f"{error.object[:200]!a} cannot be written in this system's encoding, "
            f"{error.encoding}. Set PYTHONUTF8=1, or use a UTF-8 locale."
        )
    return (
        f"Unexpected {type(error).__name__}: {error}\n"
        f"This may be a bug. To report it, set {_DEBUG}=1 and run the command again."
    )


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands, from which the manual's page on them is made too."""
    parser = argparse.ArgumentParser(
        prog="summarystore",
        description="Find what went wrong in any TensorBoard log, and get files out of it.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {summarystore.__version__}"
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for add_command in _COMMANDS:
        add_command(commands)
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args(arguments.join_negative_steps(argv))
    if options.command is None:
        parser.exit(Exit.USAGE, parser.format_help())
    return options
