"""Answers questions about whole logs, for the public API and the commands.

`comparison` finds where two logs differ: `pairing` says which writes belong together, `gaps` how
far apart two of them are, and `jumps` which gap rounding does not explain. `nans`
gathers what is known of a run's first NaN or Inf. `sweep` sets runs' settings beside their results.
"""

from summarystore._analysis.comparison import (
    ComparedWrite,
    Comparison,
    Difference,
    Differences,
    Setting,
    Unmatched,
    diff,
)
from summarystore._analysis.gaps import Tolerance
from summarystore._analysis.nans import Diagnosis, NonfiniteValue, diagnose
from summarystore._analysis.sweep import Sweep, tabulate_sweep

__all__ = [
    "ComparedWrite",
    "Comparison",
    "Diagnosis",
    "Difference",
    "Differences",
    "NonfiniteValue",
    "Setting",
    "Sweep",
    "Tolerance",
    "Unmatched",
    "diagnose",
    "diff",
    "tabulate_sweep",
]
