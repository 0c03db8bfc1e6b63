"""What an extraction did."""

import dataclasses
from collections.abc import Mapping

from summarystore._errors import SummaryStoreError
from summarystore._read import Loss
from summarystore._storage import Location

_MAX_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of `extract`. DEST/manifest.jsonl, which is not counted, lists the files.

    Attributes:
        written: How many files were written.
        unchanged: How many were already there, from an earlier extraction.
        removed: How many earlier files went because they now have another name.
        partial: How many of the written and unchanged files are pieces of damaged arrays.
        size_bytes: The size of the written files.
        kinds: The written and unchanged files, counted by kind.
        scalars: How many points the CSV files hold.
        losses: The damaged or missing data, less what is known to lie outside the selection.
        copied: How many files were copied from beside the event files.
        beside: A line for each sort of thing that lies there, and was not copied.
    """

    written: int
    unchanged: int
    removed: int
    partial: int
    size_bytes: int
    kinds: Mapping[str, int]
    scalars: int
    losses: tuple[Loss, ...]
    copied: int = 0
    beside: tuple[str, ...] = ()


class BlockedError(SummaryStoreError):
    """The extraction finished, but for the files whose paths held something else."""

    def __init__(self, message: str, report: Report, paths: list[str]) -> None:
        super().__init__(message)
        self.report, self.paths = report, paths

    @classmethod
    def of(cls, root: Location, report: Report, reasons: Mapping[str, str]) -> "BlockedError":
        paths = sorted(reasons)
        shown = [f"  {path}: {reasons[path]}" for path in paths[:_MAX_SHOWN]]
        if len(paths) > _MAX_SHOWN:
            shown.append(f"  and {len(paths) - _MAX_SHOWN:,} more")
        message = [
            f"{len(paths):,} of the files for {root} could not be written "
            "without overwriting something:",
            *shown,
            "The rest is done. Move what is in the way and run it again, or use another folder.",
        ]
        return cls("\n".join(message), report, paths)

    def __reduce__(self) -> tuple[object, ...]:
        return BlockedError, (str(self), self.report, self.paths)
