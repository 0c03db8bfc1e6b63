"""The `summarystore` command. Nothing heavy is imported until the arguments have been parsed."""

import io
import os
import sys
from collections.abc import Sequence

from summarystore._cli import arguments, terminal
from summarystore._cli.arguments import Exit
from summarystore._errors import SummaryStoreError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Bad usage raises SystemExit(2)."""
    options = arguments.parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can show every tag.
    try:
        from summarystore._cli.commands import BY_NAME

        status = BY_NAME[options.command](options)
        sys.stdout.flush()
    except SummaryStoreError as error:
        terminal.complain(str(error))
        return Exit.FAILED
    except KeyboardInterrupt:
        resumes = " Run the same command to go on." if options.command == "extract" else ""
        terminal.complain(f"Interrupted.{resumes}")
        return Exit.INTERRUPTED
    except BrokenPipeError:
        # As in `ls | head`. Python would complain again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.BROKEN_PIPE
    return status
