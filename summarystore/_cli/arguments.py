"""The command line's grammar and help."""

import argparse
import enum
import json
import re
from collections.abc import Sequence
from typing import Any

import summarystore


class Exit(enum.IntEnum):
    COMPLETE = 0
    FAILED = 1
    USAGE = 2
    DAMAGED = 3
    INTERRUPTED = 130
    BROKEN_PIPE = 141


_EPILOG = """\
SOURCE is an event file, a folder tree or a URL such as gs://bucket/runs.

exit status:
  0  complete
  1  failed
  2  wrong usage
  3  finished, but data was damaged or missing"""

_EXTRACT_EXAMPLES = """\
examples:
  summarystore extract logs out
  summarystore extract logs out --kind image --steps 1000:2000
  summarystore extract gs://bucket/runs out --run train --tag 'grad/*' --latest"""


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="summarystore",
        description="Get files out of TensorBoard logs, whoever wrote them.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {summarystore.__version__}"
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def command(name: str, summary: str, details: str, epilog: str = "") -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.\n{details}",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            usage=f"%(prog)s SOURCE{' DEST' if name in ('extract', 'repair') else ''} [options]",
            allow_abbrev=False,
        )
        _add_common(added)
        return added

    extract = command(
        "extract",
        "write every summary as an ordinary file",
        "Run it again to resume, or to add what a log has gained. It never overwrites\n"
        "a file that it did not write, or that has been changed since.",
        _EXTRACT_EXAMPLES,
    )
    extract.add_argument("dest", metavar="DEST", type=_path, help="the folder or URL to write to")
    _add_filters(extract)
    _add_extract_options(extract)

    _add_filters(
        command(
            "ls",
            "list the runs and tags of a log",
            "With filters, it shows what `extract` would take.",
        )
    )
    command("verify", "check every record of a log", "Reads everything and writes nothing.")

    repair = command(
        "repair",
        "copy the intact records to clean event files",
        "With filters, it shrinks a log. SOURCE is never changed.",
    )
    repair.add_argument("dest", metavar="DEST", type=_path, help="the folder or URL to write to")
    _add_filters(repair)

    nans = command(
        "nans",
        "find the first NaN or Inf of each run",
        "Names the step, tag and index, first in the order in which the step ran.",
    )
    nans.add_argument("--run", action="append", metavar="GLOB", help="only these runs")

    options = parser.parse_args(_join_negative_steps(argv))
    if options.command is None:
        parser.exit(Exit.USAGE, parser.format_help())
    if options.command == "extract" and options.shard_size and options.format != "tfrecord":
        extract.error("--shard-size goes with --format tfrecord")
    return options


def _add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", type=_path, help="an event file, a folder tree or a URL")
    add("--json", action="store_true", help="print the result as JSON")
    add(
        "--live",
        action="store_true",
        help="the log is still being written, so an unfinished end is not damage",
    )
    add(
        "--storage-option",
        action="append",
        default=[],
        type=_storage_option,
        metavar="KEY=VALUE",
        help="passed to fsspec for URLs, such as anon=true",
    )


def _add_filters(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("filters (each may be repeated)").add_argument
    add("--run", action="append", metavar="GLOB", help="only these runs; the root run is '.'")
    add("--tag", action="append", metavar="GLOB", help="only these tags; * also matches /")
    add("--kind", action="append", help="only this kind: scalar, tensor, image, text, ...")
    add(
        "--steps",
        action="extend",
        type=_steps,
        metavar="A:B",
        help="only steps from A up to, but not including, B; also A:, :B, A:B:STRIDE and A,B,C",
    )
    add("--latest", action="store_true", help="of a step written twice, keep only the last")


def _add_extract_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add(
        "--format",
        choices=["files", "tfrecord"],
        default="files",
        help="a file for each item (the default), or shards of tf.train.Example for each tag",
    )
    add(
        "--tensor-format",
        choices=["npy", "safetensors"],
        default="npy",
        help="npy (the default) widens bfloat16 and float8 exactly; safetensors keeps them",
    )
    add("--shard-size", type=_positive, metavar="MIB", help="of a TFRecord shard (default: 128)")
    add = parser.add_argument_group("workers").add_argument
    add("-j", "--jobs", type=_positive, metavar="N", help="how many (default: every core)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def _join_negative_steps(argv: Sequence[str]) -> list[str]:
    """Lets `--steps -5:0` through, which argparse would take for two options."""
    joined: list[str] = []
    for word in argv:
        if joined[-1:] == ["--steps"] and re.match(r"-\d", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _path(text: str) -> str:
    if not text:  # An unset shell variable must not mean the current folder.
        raise argparse.ArgumentTypeError("the path is empty; use . for the current folder")
    return text


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _steps(text: str) -> list[int | slice]:
    try:
        return [_step_range(part) if ":" in part else int(part) for part in text.split(",")]
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(
            f"cannot read {text!r}; expected steps such as 100, 100:200, 100:, ::10 or 1,5,9"
        ) from None


def _step_range(text: str) -> slice:
    steps = slice(*(int(bound) if bound else None for bound in text.split(":")))
    if steps.step is not None and steps.step < 1:
        raise argparse.ArgumentTypeError(f"the stride of {text} must be above 0")
    if steps.start is not None and steps.stop is not None and steps.start >= steps.stop:
        raise argparse.ArgumentTypeError(
            f"{text} holds no steps, since a range leaves out its end; "
            f"for one step, use --steps {steps.start}"
        )
    return steps


def _storage_option(text: str) -> tuple[str, Any]:
    # The messages leave the value out: it may be a secret.
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    if not value.startswith("{"):
        return key, value
    try:
        return key, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"the value of {key} is not valid JSON") from None
